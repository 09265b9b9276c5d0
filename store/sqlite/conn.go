package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"io"
	"net/url"
	"path/filepath"
	"strings"
	"sync"

	"modernc.org/sqlite"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// The busy timeout is short because SQLite's own backoff lets a busy process starve another: see [retryWhileBusy].
const settings = `PRAGMA busy_timeout = 3; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
	PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON;
	PRAGMA wal_autocheckpoint = 2000; PRAGMA journal_size_limit = 33554432`

// A reader's cache is emptied by every commit, and is quicker to fill if it is small.
const (
	readerSettings = "PRAGMA cache_size = 64"
	writerSettings = "PRAGMA cache_size = 2000"
)

// A conn is a connection that prepares each statement once. It uses the driver directly:
// through database/sql each blob is copied again, and each transaction starts a goroutine.
type conn struct {
	db    driver.Conn
	stmts map[string]statement

	// The driver copies the parameters of a statement, so the next one reuses the buffer.
	params     []driver.NamedValue
	buffer     [8 << 10]byte
	bufferUsed int
}

// allocateParameter returns a buffer for a parameter of the next statement.
func (c *conn) allocateParameter(size int) []byte {
	if size > len(c.buffer)-c.bufferUsed {
		return make([]byte, size)
	}
	c.bufferUsed += size
	return c.buffer[c.bufferUsed-size : c.bufferUsed]
}

func (c *conn) bind(a args) []driver.NamedValue {
	for i, v := range a {
		c.params = append(c.params, driver.NamedValue{Ordinal: i + 1, Value: v})
	}
	return c.params
}

func (c *conn) unbind() {
	clear(c.params)
	c.params, c.bufferUsed = c.params[:0], 0
}

type statement interface {
	driver.Stmt
	driver.StmtExecContext
	driver.StmtQueryContext
}

// args are the parameters of a statement, each an int64, a string or a []byte.
type args []driver.Value

func connect(path, more string) (*conn, error) {
	uri := url.URL{Scheme: "file", Path: "/" + strings.TrimPrefix(filepath.ToSlash(path), "/"), RawQuery: "mode=rw"}
	db, err := new(sqlite.Driver).Open(uri.String())
	if err != nil {
		return nil, err
	}
	c := &conn{db: db, stmts: map[string]statement{}}
	if err := c.execScript(settings + ";" + more); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return c, nil
}

func (c *conn) close() error {
	for _, stmt := range c.stmts {
		_ = stmt.Close() // it can only repeat the error of its last run
	}
	return c.db.Close()
}

// execScript runs statements without keeping them.
func (c *conn) execScript(sql string) error {
	_, err := c.db.(driver.ExecerContext).ExecContext(context.Background(), sql, nil)
	return err
}

func (c *conn) prepareStatement(sql string) (statement, error) {
	if c.stmts[sql] == nil {
		stmt, err := c.db.Prepare(sql)
		if err != nil {
			return nil, err
		}
		c.stmts[sql] = stmt.(statement)
	}
	return c.stmts[sql], nil
}

func (c *conn) execResult(sql string, a ...driver.Value) (driver.Result, error) {
	stmt, err := c.prepareStatement(sql)
	if err != nil {
		return nil, err
	}
	defer c.unbind()
	return stmt.ExecContext(context.Background(), c.bind(a))
}

func (c *conn) exec(sql string, a ...driver.Value) error {
	_, err := c.execResult(sql, a...)
	return err
}

// scanRows reads the rows of a query into columns, and calls more after each until it returns false.
func (c *conn) scanRows(sql string, a args, columns []any, more func() (bool, error)) error {
	stmt, err := c.prepareStatement(sql)
	if err != nil {
		return err
	}
	rows, err := stmt.QueryContext(context.Background(), c.bind(a))
	if c.unbind(); err != nil {
		return err
	}
	defer rows.Close()
	values := make([]driver.Value, len(columns))
	for {
		if err := rows.Next(values); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for i, column := range columns {
			if !assign(column, values[i]) {
				return acp.ErrDamaged
			}
		}
		if ok, err := more(); !ok || err != nil {
			return err
		}
	}
}

// scanRow reads the first row of a query into columns. If there is none, it leaves them alone.
func (c *conn) scanRow(sql string, a args, columns ...any) error {
	return c.scanRows(sql, a, columns, func() (bool, error) { return false, nil })
}

func assign(column any, v driver.Value) (ok bool) {
	switch column := column.(type) {
	case *int64:
		*column, ok = v.(int64)
	case *string:
		*column, ok = v.(string)
	case *[]byte:
		*column, ok = v.([]byte)
	case *acp.ADID:
		b, _ := v.([]byte)
		ok = copy(column[:], b) == len(column)
	}
	return ok
}

// transact runs f in a transaction that starts with the statement begin.
func (c *conn) transact(begin string, f func() error) error {
	if err := c.exec(begin); err != nil {
		return err
	}
	err := f()
	if err == nil {
		err = c.exec("COMMIT")
	}
	if err != nil {
		_ = c.exec("ROLLBACK") // after some errors SQLite has done so already
	}
	return err
}

// transactWrite runs f in a transaction that holds the write lock.
func (c *conn) transactWrite(f func() error) error { return c.transact("BEGIN IMMEDIATE", f) }

// truncateLog copies the write-ahead log into the database, and empties it.
func (c *conn) truncateLog() error {
	var blocked, frames int64
	if err := c.scanRow("PRAGMA wal_checkpoint(TRUNCATE)", nil, &blocked, &frames, &frames); err != nil || blocked == 0 {
		return err
	}
	return errBusy
}

// A pool holds connections, and opens them on demand.
type pool struct {
	path  string
	more  string     // settings
	idle  chan *conn // nil for one that is not open yet
	close func() error
}

func newPool(path string, size int, more string) pool {
	idle := make(chan *conn, size)
	for range size {
		idle <- nil
	}
	return pool{path, more, idle, sync.OnceValue(func() (err error) {
		for range size {
			if c := <-idle; c != nil {
				err = errors.Join(err, c.close())
			}
		}
		close(idle)
		return err
	})}
}

func (p *pool) use(ctx context.Context, f func(*conn) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case c, ok := <-p.idle:
		if !ok {
			return acp.ErrClosed
		}
		defer func() { p.idle <- c }()
		if c == nil {
			err := retryWhileBusy(ctx, sqlstore.Timeout, func() (err error) {
				c, err = connect(p.path, p.more)
				return err
			})
			if err != nil {
				return err
			}
		}
		return f(c)
	}
}
