package disconnect

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/clock"
)

type testStorage struct {
	head    []byte
	version uint64
	records map[uint64][]byte
}

func (s *testStorage) ReadHead(context.Context) ([]byte, uint64, error) {
	return s.head, s.version, nil
}

func (s *testStorage) VisitRecords(_ context.Context, r Range, visit func(uint64, []byte) bool) error {
	for seq := r.First; seq < r.End; seq++ {
		if !visit(seq, s.records[seq]) {
			break
		}
	}
	return nil
}

func (s *testStorage) Write(expectedVersion uint64, head []byte, r Range, record []byte) error {
	s.head, s.version, s.records[r.End-1] = head, expectedVersion+1, record
	return nil
}

func TestReaderGetsEachRecordOnceAndNoExpiredOne(t *testing.T) {
	s, reader := &testStorage{records: map[uint64][]byte{}}, new(Reader)
	later := clock.Instant(2).Add(Lifetime)
	for _, expected := range []Record{{"ann", 1}, {"bob", 2}, {"eve", later}} {
		require.NoError(t, Append(t.Context(), s, expected.ID, func() clock.Instant { return expected.Time }))
		records, _, err := reader.ReadNew(t.Context(), s)
		require.NoError(t, err)
		assert.Equal(t, []Record{expected}, records)
	}
	_, hasChanged, _ := reader.ReadNew(t.Context(), s)
	assert.False(t, hasChanged)
	records, _, _ := new(Reader).ReadNew(t.Context(), s)
	assert.Equal(t, []Record{{"bob", 2}, {"eve", later}}, records)

	s.records[3][0] ^= 1
	_, _, err := new(Reader).ReadNew(t.Context(), s)
	assert.ErrorIs(t, err, ErrDamaged)
}
