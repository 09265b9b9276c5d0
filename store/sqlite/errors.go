package sqlite

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/acp/acp"
)

var errBusy = errors.New("another process holds a lock on the database")

// getResultCode returns SQLite's extended result code in err, or 0. Its low byte is the primary code.
func getResultCode(err error) int {
	if e, ok := errors.AsType[*sqlite.Error](err); ok {
		return e.Code()
	}
	return 0
}

func isDamaged(err error) bool {
	return errors.Is(err, acp.ErrDamaged) || getResultCode(err)&0xff == sqlite3.SQLITE_CORRUPT
}

func isDiskFull(err error) bool {
	code := getResultCode(err)
	return code == sqlite3.SQLITE_FULL || code == sqlite3.SQLITE_IOERR_SHMSIZE || errors.Is(err, syscall.ENOSPC)
}

func isBusy(err error) bool {
	return errors.Is(err, errBusy) || getResultCode(err)&0xff == sqlite3.SQLITE_BUSY
}

// retryWhileBusy calls f again while another process holds a lock that it needs, up to a limit.
func retryWhileBusy(ctx context.Context, limit time.Duration, f func() error) error {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		switch err := f(); {
		case !isBusy(err):
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case time.Since(start) > limit:
			return fmt.Errorf("%w (waited %v)", errBusy, limit)
		}
	}
}

// wrapError names the store in an error, and the cause where SQLite's message does not.
func (s *Store) wrapError(err error) error {
	switch c := getResultCode(err); {
	case err == nil:
		return nil
	case errors.Is(err, syscall.ENOSPC):
		err = fmt.Errorf("the disk is full: %w", err)
	case isDiskFull(err):
		err = fmt.Errorf("the disk is full: %w", syscall.ENOSPC)
	case c&0xff == sqlite3.SQLITE_CORRUPT:
		err = fmt.Errorf("%w: %w", acp.ErrDamaged, err)
	}
	return fmt.Errorf("sqlite store %s: %w", s.path, err)
}
