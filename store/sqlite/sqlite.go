// Package sqlite keeps dialogs in an SQLite database, and their assets in files beside it.
// It needs no cgo and no server, and several processes on one machine may share a store.
package sqlite

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"time"

	"modernc.org/sqlite"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// readers is how many reads may run at once.
const readers = 4

// A Store is an [acp.Store], an [acp.BlobStore], an [acp.Indexer], an [acp.ChangeLister] and an [acp.HealthChecker].
type Store struct {
	path      string
	readers   pool
	readMutex sync.RWMutex // a purge locks it to keep reads off the write-ahead log

	purgeRequests chan struct{}
	stop          context.CancelFunc
	background    sync.WaitGroup

	writer           pool // of one connection, whose holder owns the fields below
	lazy             bool // the writer does not sync
	syncs            int
	rows             map[acp.ADID]*row // cache of recently written rows
	changes          changeLog
	reserveCredit    int64 // bytes of growth that the reserve still covers
	purgedRowsRemain bool  // after the last purge step
	truncateBlocked  bool  // a reader kept the last purge from emptying the write-ahead log
}

var (
	_ acp.Store         = (*Store)(nil)
	_ acp.BlobStore     = (*Store)(nil)
	_ acp.ChangeLister  = (*Store)(nil)
	_ acp.Indexer       = (*Store)(nil)
	_ acp.HealthChecker = (*Store)(nil)
)

// Open opens the store in a file, which it creates with mode 0600 if it is missing.
// The path is taken literally, not as a URI. Its directory must exist, on a local disk.
// The store also uses the names path-wal, path-shm, path-reserve and path-assets. A store in an older format is migrated.
//
// Open makes all of modernc.org/sqlite in this process sync with fdatasync, where there is one.
func Open(path string) (*Store, error) {
	_, _ = sqlite.Fdatasync(true)
	file, err := createFile(path)
	if err != nil {
		return nil, fmt.Errorf("sqlite store: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Store{
		path: file, writer: newPool(file, 1, writerSettings), readers: newPool(file, readers, readerSettings),
		rows: map[acp.ADID]*row{}, purgeRequests: make(chan struct{}, 1), stop: stop,
		changes: changeLog{start: 1 + rand.Uint64N(1<<62)}, // so that the cursor of another Store does not fit
	}
	if err = s.writer.use(ctx, s.initialize); isDiskFull(err) { // a store must open for its dialogs to be deleted
		s.shrinkReserve(0)
		err = s.writer.use(ctx, s.initialize)
	}
	if err != nil {
		return nil, errors.Join(s.wrapError(err), s.Close())
	}
	s.background.Go(func() { s.runPurges(ctx) })
	return s, nil
}

// initialize prepares the schema, and resumes the purges that a crash has interrupted.
func (s *Store) initialize(c *conn) error {
	var purges int64
	err := retryWhileBusy(context.Background(), sqlstore.Timeout, func() error {
		if err := prepareSchema(c); err != nil {
			return err
		}
		return c.scanRow("SELECT count(*) FROM purges", nil, &purges)
	})
	if err != nil {
		return err
	}
	// Errors from here on do not prevent reading. A commit or the background purge tries again.
	_ = rewriteKeysAfterVacuum(c)
	if purges > 0 {
		_ = s.startPurges(c)
	}
	_ = s.allocateReserve(c, 0)
	s.requestPurge()
	return nil
}

// createMutex keeps a file from being closed while this process opens it as a database,
// for that would drop SQLite's locks.
var createMutex sync.Mutex

// createFile makes a private file unless there is one, and returns the one name that all its users agree on.
// SQLite gives its other files the same permissions.
func createFile(path string) (string, error) {
	if path == "" {
		return "", errors.New("the path is empty")
	}
	createMutex.Lock()
	defer createMutex.Unlock()
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		var f *os.File
		if f, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
			err = f.Close()
		}
	case err != nil:
	case !info.Mode().IsRegular():
		err = fmt.Errorf("%s is not a regular file", path)
	case info.Size() == 0:
		err = os.Chmod(path, 0o600)
	}
	if err != nil {
		return "", err
	}
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

// Close waits for purges and for the calls that are using the database, and closes it.
// Later calls that need it fail with [acp.ErrClosed]. Close the client or server first.
func (s *Store) Close() error {
	s.stop()
	s.background.Wait()
	return s.wrapError(errors.Join(s.readers.close(), s.writer.close()))
}

// Now returns the time of this machine.
func (s *Store) Now() time.Time { return time.Now() }
