package disconnect

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

const maxRecords = 250_000

// The errors of the log, besides those of its Storage.
var (
	ErrDamaged = errors.New("the log of disconnections")
	ErrFull    = fmt.Errorf("a store may have %d disconnections within %v", maxRecords, Lifetime)
)

// A Storage keeps the head and the records of a log.
type Storage interface {
	// ReadHead returns the head. Its version is 0 if there is none.
	ReadHead(ctx context.Context) (head []byte, version uint64, err error)
	// VisitRecords passes the records in a range to visit, until that returns false.
	VisitRecords(ctx context.Context, r Range, visit func(seq uint64, data []byte) bool) error
	// Write replaces the head if that has expectedVersion, drops the records before r, and adds the last record of r.
	Write(expectedVersion uint64, head []byte, r Range, record []byte) error
}

func readRange(ctx context.Context, s Storage) (r Range, version uint64, err error) {
	head, version, err := s.ReadHead(ctx)
	switch {
	case err != nil:
		return r, 0, err
	case version == 0:
		return Range{First: 1, End: 1}, 0, nil
	case !codec.Decode(head, 0, &r):
		return r, 0, ErrDamaged
	}
	return r, version, nil
}

// readRecords passes those in a range to visit, until that returns false.
func readRecords(ctx context.Context, s Storage, r Range, visit func(seq uint64, d Record) bool) error {
	if r.First >= r.End {
		return nil
	}
	isIntact := true
	err := s.VisitRecords(ctx, r, func(seq uint64, data []byte) bool {
		var d Record
		isIntact = codec.Decode(data, seq, &d)
		return isIntact && visit(seq, d)
	})
	if !isIntact {
		return ErrDamaged
	}
	return err
}

// Append adds the disconnection of id, and drops those that have expired. It fails as Storage.Write does if another call was faster.
func Append(ctx context.Context, s Storage, id string, getTime func() clock.Instant) error {
	r, version, err := readRange(ctx, s)
	if err != nil {
		return err
	}
	now := getTime()
	err = readRecords(ctx, s, r, func(seq uint64, d Record) bool {
		if now.Sub(d.Time) > Lifetime {
			r.First = seq + 1
		}
		return r.First > seq
	})
	if err := cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	if r.End-r.First >= maxRecords {
		return ErrFull
	}
	record := new(codec.Codec).Encode(r.End, &Record{ID: id, Time: now})
	r.End++
	return s.Write(version, new(codec.Codec).Encode(0, &r), r, record)
}

// A Reader follows the log. The zero value has read nothing.
type Reader struct {
	version, end uint64 // of the head that was last read
}

// ReadNew returns the records that it has not returned before, and whether the head has changed.
func (reader *Reader) ReadNew(ctx context.Context, s Storage) (records []Record, hasChanged bool, err error) {
	r, version, err := readRange(ctx, s)
	if err != nil || version == reader.version {
		return nil, false, err
	}
	if r.End > reader.end { // or else the store was restored from a backup
		r.First = max(r.First, reader.end)
	}
	if err := readRecords(ctx, s, r, func(_ uint64, d Record) bool { records = append(records, d); return true }); err != nil {
		return nil, false, err
	}
	*reader = Reader{version, r.End}
	return records, true, nil
}
