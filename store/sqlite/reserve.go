package sqlite

import (
	"context"
	"errors"
	"os"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// Deleting needs disk space: for its own pages in the write-ahead log, and for the checkpoint that lets that log be emptied.
// A reserve file holds that space. Only purges may use it, and other writes fail until it is allocated again.
const (
	databasePageSize = 4096
	// minReserveBytes covers one step of a purge.
	minReserveBytes = 1 << 20
	// reserveIntervalBytes is how much is written between adjustments of the reserve. That is an estimate, so the reserve covers twice as much.
	reserveIntervalBytes = 256 << 10
	// healthProbeBytes is the free space without which the store reports a full disk.
	healthProbeBytes = 256 << 10
)

func (s *Store) getReservePath() string { return s.path + "-reserve" }

// estimateGrowth returns by how many bytes the writes other than purges may grow the database.
func estimateGrowth(writes []acp.Write) (size int64) {
	const rowOverhead = 256
	for i := range writes {
		w := &writes[i]
		if w.Purge {
			continue
		}
		size += rowOverhead + int64(len(w.Head.State))
		for _, record := range w.Records {
			size += int64(len(record.Data))
		}
		size += rowOverhead * int64(len(w.IndexKeys))
		for _, item := range w.Items {
			size += rowOverhead + int64(len(item.Value))
		}
	}
	return size
}

// reserveSpace makes sure that the reserve covers a commit that grows the database by so many bytes.
func (s *Store) reserveSpace(c *conn, growth int64) error {
	if s.reserveCredit -= growth; s.reserveCredit >= 0 || growth == 0 {
		return nil
	}
	if err := s.allocateReserve(c, growth); err != nil {
		return err
	}
	s.reserveCredit = reserveIntervalBytes
	return nil
}

// allocateReserve sets the size of the reserve to cover a purge, and what a checkpoint would add to the database's file after growth more bytes.
func (s *Store) allocateReserve(c *conn, growth int64) error {
	var pageCount, freePageCount int64
	if err := errors.Join(c.scanRow("PRAGMA page_count", nil, &pageCount), c.scanRow("PRAGMA freelist_count", nil, &freePageCount)); err != nil {
		return err
	}
	database, err := os.Stat(s.path)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(s.getReservePath(), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	reserve, err := f.Stat()
	if err != nil {
		return err
	}
	pending := max(0, pageCount*databasePageSize-database.Size())
	size := minReserveBytes + pending + max(0, growth+2*reserveIntervalBytes-freePageCount*databasePageSize)
	switch {
	case size > reserve.Size():
		return growFile(f, reserve.Size(), size)
	case size < reserve.Size()-16*minReserveBytes: // it does not shrink at each checkpoint
		return f.Truncate(size)
	}
	return nil
}

// writeZeros fills a file between two offsets.
func writeZeros(f *os.File, from, to int64) (err error) {
	for zeros := make([]byte, pieceSize); from < to && err == nil; from += pieceSize {
		_, err = f.WriteAt(zeros[:min(pieceSize, to-from)], from)
	}
	return err
}

// retryAfterCheckpoint calls f, and on a full disk again after it has emptied the write-ahead log.
func (s *Store) retryAfterCheckpoint(c *conn, f func() error) error {
	if err := f(); !isDiskFull(err) {
		return err
	}
	s.shrinkReserve(minReserveBytes) // the rest is there for this checkpoint
	_ = c.truncateLog()              // a reader may prevent it
	return f()
}

// retryWithReserve calls f, and on a full disk again with the space of the reserve.
func (s *Store) retryWithReserve(c *conn, f func() error) error {
	if err := f(); !isDiskFull(err) {
		return err
	}
	s.shrinkReserve(0)
	_ = c.truncateLog() // a reader may prevent it, and f may succeed without it
	err := f()
	_ = s.allocateReserve(c, 0) // as much as fits, before another program takes the space
	return err
}

func (s *Store) shrinkReserve(size int64) {
	s.reserveCredit = 0
	if reserve, err := os.Stat(s.getReservePath()); err == nil && reserve.Size() > size {
		_ = os.Truncate(s.getReservePath(), size) // if this fails, the retry reports the full disk
	}
}

// CheckHealth implements [acp.HealthChecker]. It takes the write lock and allocates some disk space, but syncs nothing.
func (s *Store) CheckHealth(ctx context.Context) error {
	return s.wrapError(s.writer.use(ctx, func(c *conn) error {
		return retryWhileBusy(ctx, sqlstore.Timeout, func() error {
			return s.retryAfterCheckpoint(c, func() error {
				return c.transactWrite(func() error {
					if _, err := inspectFormat(c); err != nil {
						return err
					}
					return s.probeFreeSpace(c)
				})
			})
		})
	}))
}

func (s *Store) probeFreeSpace(c *conn) error {
	if err := s.allocateReserve(c, 0); err != nil {
		return err
	}
	f, err := os.OpenFile(s.getReservePath(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	reserve, err := f.Stat()
	if err != nil {
		return err
	}
	return errors.Join(growFile(f, reserve.Size(), reserve.Size()+healthProbeBytes), f.Truncate(reserve.Size()))
}
