package sqlstore_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

func TestReverseRangeStartsWithAShortPageAndMissesNoRecord(t *testing.T) {
	const storedCount = 500
	for _, pageLength := range []int{1, 63, 64, 65, 1000} {
		for _, to := range []uint64{100, 130, storedCount, storedCount + 10, storedCount + 64, 1 << 62} {
			var pageLengths []int
			var seqs []uint64
			for record, err := range sqlstore.PaginateRecords(acp.Range{From: 1, To: to, Reverse: true}, func(r acp.Range) (page []acp.Record, more bool, _ error) {
				for seq := min(r.To, storedCount); seq >= r.From && len(page) < pageLength; seq-- {
					page = append(page, acp.Record{Seq: seq})
				}
				pageLengths = append(pageLengths, len(page))
				return page, len(page) == pageLength, nil
			}) {
				require.NoError(t, err)
				seqs = append(seqs, record.Seq)
			}
			slices.Reverse(seqs)
			require.Len(t, seqs, int(min(to, storedCount)))
			for i, seq := range seqs {
				require.EqualValues(t, i+1, seq)
			}
			if to > 100 {
				assert.LessOrEqual(t, pageLengths[0], 64)
			}
		}
	}
}
