package sqlite

import (
	"encoding/binary"
	"slices"

	"github.com/acp/acp"
)

const (
	// rowSize is how much owner, state and tail a row of dialogs may have, and still fit a page of 4096 bytes.
	rowSize = 3900
	// chunkSize bounds a chunk of several records, and so what it costs to read one of them.
	chunkSize = 16000
)

// packRecord adds a record to a tail or chunk: its Seq and its length as varints, and its data.
func packRecord(b []byte, r acp.Record) []byte {
	b = binary.AppendUvarint(b, r.Seq)
	b = binary.AppendUvarint(b, uint64(len(r.Data)))
	return append(b, r.Data...)
}

// unpackRecords adds those records of a tail or chunk to page that are in a range, in its order.
func unpackRecords(page []acp.Record, b []byte, r acp.Range) ([]acp.Record, error) {
	start := len(page)
	for least := uint64(0); len(b) > 0; {
		seq, i := binary.Uvarint(b)
		size, j := binary.Uvarint(b[max(i, 0):])
		if i <= 0 || j <= 0 || seq < least || size > uint64(len(b)-i-j) {
			return page[:start], acp.ErrDamaged
		}
		b, least = b[i+j:], seq+1
		if r.From <= seq && seq <= r.To {
			page = append(page, acp.Record{Seq: seq, Data: b[:size:size]})
		}
		b = b[size:]
	}
	if r.Reverse {
		slices.Reverse(page[start:])
	}
	return page, nil
}

// A chunk is packed records, and the Seq of the last.
type chunk struct {
	last uint64
	data []byte
}

// trimChunk returns those records of a tail or chunk that are in a range.
func trimChunk(b []byte, keep acp.Range) (kept chunk, err error) {
	records, err := unpackRecords(nil, b, keep)
	for _, r := range records {
		kept = chunk{r.Seq, packRecord(kept.data, r)}
	}
	return kept, err
}

// extendTail adds records to a tail. If that makes it longer than capacity, all of it goes into chunks.
func extendTail(tail []byte, records []acp.Record, capacity int) (_ []byte, chunks []chunk) {
	for i, r := range records {
		if i > 0 && len(tail)+len(r.Data) > chunkSize {
			chunks = append(chunks, chunk{records[i-1].Seq, tail})
			tail = make([]byte, 0, chunkSize)
		}
		tail = packRecord(tail, r)
	}
	if len(records) > 0 && len(tail) > capacity {
		return make([]byte, 0, rowSize), append(chunks, chunk{records[len(records)-1].Seq, tail})
	}
	return tail, chunks
}
