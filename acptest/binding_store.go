package acptest

import (
	"bytes"
	"context"
	"encoding/binary"
	"iter"
	"slices"

	"github.com/acp/acp"
)

// A compactStore is a memory store that omits one run of spaces from each record. The padded
// entries of a test then take little heap, which leaves the buffers of the client, the server
// and the binding to be measured.
type compactStore struct {
	acp.Store
	beforeCommit func() // may be nil
}

func newCompactStore() *compactStore { return &compactStore{Store: acp.NewMemoryStore()} }

// compactHeaderSize is the size of the index and the length of the omitted run.
const compactHeaderSize = 8

func (s *compactStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if s.beforeCommit != nil {
		s.beforeCommit()
	}
	writes = slices.Clone(writes)
	for i := range writes {
		records := slices.Clone(writes[i].Records)
		for j, record := range records {
			index := max(0, bytes.Index(record.Data, []byte("        ")))
			suffix := bytes.TrimLeft(record.Data[index:], " ")
			header := binary.BigEndian.AppendUint32(nil, uint32(index))
			header = binary.BigEndian.AppendUint32(header, uint32(len(record.Data)-index-len(suffix)))
			records[j].Data = slices.Concat(header, record.Data[:index], suffix)
		}
		writes[i].Records = records
	}
	return s.Store.Commit(ctx, writes)
}

func (s *compactStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return func(yield func(acp.Record, error) bool) {
		for record, err := range s.Store.Records(ctx, id, r) {
			if err == nil {
				index, length := binary.BigEndian.Uint32(record.Data), binary.BigEndian.Uint32(record.Data[4:])
				data := record.Data[compactHeaderSize:]
				record.Data = slices.Concat(data[:index], bytes.Repeat([]byte(" "), int(length)), data[index:])
			}
			if !yield(record, err) {
				return
			}
		}
	}
}
