package sqlite

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
	"github.com/acp/acp/internal/wait"
)

// A commit does a bounded part of its purges. The rest runs in the background, so that it delays no other write.
const (
	// purgeStepBytes is how much of the chunks and items of purged dialogs one transaction deletes.
	purgeStepBytes = 256 << 10
	// purgeFileBytes is how much of their blobs one commit removes.
	purgeFileBytes = 16 << 20
	// truncateTimeout is how long a commit waits for other processes to stop reading the old write-ahead log.
	truncateTimeout = 50 * time.Millisecond
	// purgeRetryDelay is the time between background attempts while a reader, such as a backup, needs that log.
	purgeRetryDelay = 250 * time.Millisecond
)

// purge removes the head and the key of a dialog, and records the work that is left for [Store.finishPurges].
func purge(c *conn, id acp.ADID, r *row) error {
	if err := c.exec("INSERT INTO purges (id) VALUES (?)", id[:]); err != nil || r.n == 0 {
		return err
	}
	if err := c.exec("DELETE FROM dialogs WHERE n = ?", r.n); err != nil {
		return err
	}
	if err := c.exec("DELETE FROM index_keys WHERE dialog = ?", r.n); err != nil {
		return err
	}
	// Without its key the dialog's data is unreadable. The row is not free until that data is deleted.
	if err := c.exec("UPDATE keys SET key = randomblob(length(key)) WHERE n = ?", r.n); err != nil {
		return err
	}
	if err := c.exec("INSERT INTO purged_keys VALUES (?)", r.n); err != nil {
		return err
	}
	return addUsage(c, r.owner, -1, -r.size)
}

// deletePurgedRows deletes about purgeStepBytes of the chunks and items of purged dialogs, and reports whether more may remain.
func deletePurgedRows(c *conn) (more bool, err error) {
	// Zeroing the overflow pages of sealed values would write their size again to the write-ahead log.
	if err := c.execScript("PRAGMA secure_delete = FAST"); err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, c.execScript("PRAGMA secure_delete = ON")) }()
	for budget := int64(purgeStepBytes); ; {
		var n int64
		if err := c.scanRow("SELECT n FROM purged_keys", nil, &n); err != nil || n == 0 {
			return false, err
		}
		for _, table := range [][2]string{{"chunks", "data"}, {"items", "value"}} {
			var rowID, size int64
			var rowIDs []int64
			err := c.scanRows("SELECT rowid, length("+table[1]+") FROM "+table[0]+" WHERE dialog = ?", args{n}, []any{&rowID, &size}, func() (bool, error) {
				rowIDs, budget = append(rowIDs, rowID), budget-max(size, databasePageSize) // each row may be on its own page
				return budget > 0, nil
			})
			for i := 0; i < len(rowIDs) && err == nil; i++ {
				err = c.exec("DELETE FROM "+table[0]+" WHERE rowid = ?", rowIDs[i])
			}
			if err != nil || budget <= 0 {
				return true, err
			}
		}
		if err := c.exec("UPDATE keys SET key = "+noKey+" WHERE n = ?", n); err != nil {
			return true, err
		}
		if err := c.exec("DELETE FROM purged_keys WHERE n = ?", n); err != nil {
			return true, err
		}
	}
}

// startPurges does what must precede the next commit of a purged dialog, and as much more as is quick.
func (s *Store) startPurges(c *conn) error {
	defer s.requestPurge()
	if err := retryWhileBusy(context.Background(), sqlstore.Timeout, func() error { return s.runPurgeStep(c) }); err != nil {
		return err
	}
	if s.truncateBlocked {
		return nil
	}
	if err := s.erasePurgedPages(c); isBusy(err) {
		s.readMutex.Lock() // this process's reads are short, so they are waited for
		defer s.readMutex.Unlock()
		_ = retryWhileBusy(context.Background(), truncateTimeout, func() error { return s.erasePurgedPages(c) })
	}
	return nil
}

// runPurgeStep removes the blobs of all committed purges, also for a process that died, and deletes some of their rows.
func (s *Store) runPurgeStep(c *conn) error {
	return s.retryWithReserve(c, func() error {
		return c.transactWrite(func() (err error) {
			var id acp.ADID
			budget := int64(purgeFileBytes)
			err = c.scanRows("SELECT id FROM purges WHERE id NOT NULL", nil, []any{&id}, func() (bool, error) {
				return true, s.removeBlobs(id, &budget)
			})
			if err == nil {
				err = c.exec("UPDATE purges SET id = NULL WHERE id NOT NULL")
			}
			if err == nil {
				s.purgedRowsRemain, err = deletePurgedRows(c)
			}
			return err
		})
	})
}

// erasePurgedPages empties the write-ahead log, which has old copies of the pages that purges have changed.
func (s *Store) erasePurgedPages(c *conn) error {
	var last int64
	if err := c.scanRow("SELECT n FROM purges ORDER BY n DESC", nil, &last); err != nil || last == 0 {
		s.truncateBlocked = false
		return err
	}
	rewriteErr := rewriteKeysAfterVacuum(c)
	err := s.retryWithReserve(c, c.truncateLog)
	if s.truncateBlocked = isBusy(err); err != nil || rewriteErr != nil {
		return cmp.Or(err, rewriteErr)
	}
	return s.retryWithReserve(c, func() error { return c.exec("DELETE FROM purges WHERE n <= ? AND id IS NULL", last) })
}

func (s *Store) requestPurge() {
	select {
	case s.purgeRequests <- struct{}{}:
	default:
	}
}

// runPurges finishes purges when asked, and until that succeeds. After ctx has ended it makes one last attempt.
func (s *Store) runPurges(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			_ = s.finishPurges() // if this fails, the next Open does it
			return
		case <-s.purgeRequests:
			for s.finishPurges() != nil && wait.For(ctx, purgeRetryDelay) {
			}
		}
	}
}

// finishPurges completes all committed purges. It releases the writer between steps.
func (s *Store) finishPurges() error {
	err := s.emptyTrash()
	for more := true; more; {
		stepErr := s.writer.use(context.Background(), func(c *conn) error {
			var pending int64
			if err := c.scanRow("SELECT EXISTS (SELECT 1 FROM purges) OR EXISTS (SELECT 1 FROM purged_keys)", nil, &pending); err != nil || pending == 0 {
				more, s.truncateBlocked = false, false
				return err
			}
			if err := s.runPurgeStep(c); err != nil {
				return err
			}
			if more = s.purgedRowsRemain; more {
				return nil
			}
			return s.erasePurgedPages(c)
		})
		if stepErr != nil {
			return stepErr
		}
		if more {
			time.Sleep(time.Millisecond) // lets other processes take the write lock
		}
	}
	return errors.Join(err, s.emptyTrash())
}

func (s *Store) getTrashDirectory() string { return filepath.Join(s.path+"-assets", "purged") }

// removeBlobs removes the blobs of a dialog if they fit in a budget of bytes, and otherwise moves them to the trash directory.
func (s *Store) removeBlobs(id acp.ADID, budget *int64) error {
	const minFileCost = 64 << 10
	directory := s.getBlobDirectory(id)
	files, err := os.ReadDir(directory)
	if err != nil {
		return ignoreNotExist(err)
	}
	for i := 0; i < len(files) && *budget > 0; i++ {
		if info, err := files[i].Info(); err == nil {
			*budget -= max(info.Size(), minFileCost)
		}
	}
	trash := s.getTrashDirectory()
	if *budget > 0 || os.MkdirAll(trash, 0o700) != nil || os.Rename(directory, filepath.Join(trash, rand.Text())) != nil {
		err = os.RemoveAll(directory)
	}
	return errors.Join(err, syncDirs(filepath.Dir(directory)))
}

func (s *Store) emptyTrash() error {
	directories, err := os.ReadDir(s.getTrashDirectory())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, directory := range directories {
		err = errors.Join(err, os.RemoveAll(filepath.Join(s.getTrashDirectory(), directory.Name())))
	}
	return err
}
