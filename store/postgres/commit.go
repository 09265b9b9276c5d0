package postgres

import (
	"bytes"
	"context"
	"slices"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// maxBatch is the number of bytes at which a statement takes no more writes.
const maxBatch = 16 << 20

const commitStatement = "SELECT acp_commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24)"

// Commit implements [acp.Store], with one statement unless the writes are large.
func (s *Store) Commit(ctx context.Context, writes []acp.Write) []error {
	errs, order := make([]error, len(writes)), make([]int, len(writes))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(i, j int) int { return bytes.Compare(writes[i].Head.ID[:], writes[j].Head.ID[:]) })
	lazy := sqlstore.IsLazyBatch(writes)
	for len(order) > 0 {
		var b batch
		for len(b.ids) < len(order) && b.size < maxBatch {
			b.add(&writes[order[len(b.ids)]])
		}
		var applied []bool
		err := s.query(ctx, commitStatement, []any{
			format, lazy, purgeStepBytes, b.ids, b.expects, b.versions, b.dues, b.sizes, b.owners, b.states, b.purges, b.dropBelows, b.dropFroms,
			b.recordWrites, b.recordSeqs, b.recordData, b.itemWrites, b.itemKeys, b.itemValues, b.removalWrites, b.removalKeys,
			b.indexWrites, b.indexNames, b.indexRanks,
		}, []any{&applied}, nil)
		if slices.Contains(b.purges, true) {
			s.requestPurge()
		}
		if err != nil {
			for _, i := range order {
				errs[i] = err
			}
			break
		}
		for n, ok := range applied {
			if !ok {
				errs[order[n]] = acp.ErrConflict
			}
		}
		order = order[len(b.ids):]
	}
	return errs
}

// A batch is the arguments of acp_commit.
type batch struct {
	size int

	ids                            [][16]byte
	expects, versions, dues, sizes []int64
	owners                         []string
	states                         [][]byte
	purges                         []bool
	dropBelows, dropFroms          []int64

	recordWrites []int32
	recordSeqs   []int64
	recordData   [][]byte

	itemWrites           []int32
	itemKeys, itemValues [][]byte

	removalWrites []int32
	removalKeys   [][]byte

	indexWrites []int32
	indexNames  []string
	indexRanks  []int64
}

func (b *batch) add(w *acp.Write) {
	h := w.Head
	if h.Version == 0 {
		h = acp.Head{ID: h.ID}
	}
	b.ids = append(b.ids, h.ID)
	b.expects = append(b.expects, int64(w.Expect))
	b.versions = append(b.versions, int64(h.Version))
	b.dues = append(b.dues, sqlstore.EncodeDue(h.Due))
	b.sizes = append(b.sizes, h.Size)
	b.owners = append(b.owners, string(h.Owner))
	b.states = append(b.states, h.State)
	b.purges = append(b.purges, w.Purge)
	b.dropBelows = append(b.dropBelows, int64(w.DropBelow))
	b.dropFroms = append(b.dropFroms, int64(w.DropFrom))
	b.size += len(h.State)

	n := int32(len(b.ids))
	for _, r := range w.Records {
		b.recordWrites = append(b.recordWrites, n)
		b.recordSeqs = append(b.recordSeqs, int64(r.Seq))
		b.recordData = append(b.recordData, r.Data)
		b.size += len(r.Data)
	}
	for _, key := range w.IndexKeys {
		b.indexWrites = append(b.indexWrites, n)
		b.indexNames = append(b.indexNames, key.Name)
		b.indexRanks = append(b.indexRanks, key.Rank)
	}
	seen := map[string]bool{}
	for _, item := range slices.Backward(w.Items) { // the last value for a key counts
		if seen[item.Key] {
			continue
		}
		if seen[item.Key] = true; item.Value == nil {
			b.removalWrites = append(b.removalWrites, n)
			b.removalKeys = append(b.removalKeys, []byte(item.Key))
		} else {
			b.itemWrites = append(b.itemWrites, n)
			b.itemKeys = append(b.itemKeys, []byte(item.Key))
			b.itemValues = append(b.itemValues, item.Value)
			b.size += len(item.Value)
		}
	}
}
