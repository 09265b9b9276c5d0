package sqlite

import (
	"context"
	"database/sql/driver"
	"iter"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// pageSize is the number of bytes at which a page of records or items ends.
const pageSize = 256 << 10

// read runs f on one snapshot of the database.
func (s *Store) read(ctx context.Context, f func(*conn) error) error {
	return s.wrapError(s.readers.use(ctx, func(c *conn) error {
		s.readMutex.RLock()
		defer s.readMutex.RUnlock()
		return retryWhileBusy(ctx, sqlstore.Timeout, func() error { // only the first statement can find it locked
			return c.transact("BEGIN", func() error { return f(c) })
		})
	}))
}

// appendHeads adds to page the heads that a query selects, until it has a page of them.
func appendHeads(c *conn, page []acp.Head, query string, a ...driver.Value) ([]acp.Head, error) {
	var h acp.Head
	var version, due int64
	var secret []byte
	columns := []any{&h.ID, (*string)(&h.Owner), &version, &due, &h.Size, &h.State, &secret}
	err := c.scanRows(query, a, columns, func() (bool, error) {
		k, err := parseKey(secret)
		if err != nil {
			return false, err
		}
		h.Version, h.Due, h.State = uint64(version), sqlstore.DecodeDue(due), k.open(h.State)
		page = append(page, h)
		return len(page) < sqlstore.PageRows, nil
	})
	return page, err
}

const selectHeads = "SELECT id, owner, head_version, due, size, state, key FROM dialogs CROSS JOIN keys USING (n) "

// Load implements [acp.Store].
func (s *Store) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	page, err := s.readHeadsByID(ctx, []acp.ADID{id})
	if len(page) == 0 {
		return acp.Head{ID: id}, err
	}
	return page[0], err
}

func (s *Store) readHeadsByID(ctx context.Context, ids []acp.ADID) (page []acp.Head, err error) {
	err = s.read(ctx, func(c *conn) (err error) {
		for i := 0; i < len(ids) && err == nil; i++ {
			page, err = appendHeads(c, page, selectHeads+"WHERE id = ?", ids[i][:])
		}
		return err
	})
	return page, err
}

// List implements [acp.Store].
func (s *Store) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	byID := func(ids []acp.ADID) ([]acp.Head, error) { return s.readHeadsByID(ctx, ids) }
	return sqlstore.PaginateHeads(f, byID, func(after acp.Head) (page []acp.Head, err error) {
		err = s.read(ctx, func(c *conn) (err error) {
			switch {
			case !f.DueBy.IsZero():
				page, err = appendHeads(c, nil, selectHeads+"WHERE (due, id) > (?, ?) AND due <= ? AND due != 0 ORDER BY due, id",
					sqlstore.EncodeDue(after.Due), after.ID[:], sqlstore.EncodeDue(f.DueBy))
			case f.Owner != "":
				page, err = appendHeads(c, nil, selectHeads+"WHERE owner = ? AND id > ? ORDER BY id", string(f.Owner), after.ID[:])
			default:
				page, err = appendHeads(c, nil, selectHeads+"WHERE id > ? ORDER BY id", after.ID[:])
			}
			return err
		})
		return page, err
	})
}

// ListIndex implements [acp.Indexer].
func (s *Store) ListIndex(ctx context.Context, name string, below acp.IndexEntry, limit int) (page []acp.IndexEntry, err error) {
	const query = "SELECT id, rank FROM index_keys WHERE name = ? AND (rank, id) < (?, ?) ORDER BY rank DESC, id DESC LIMIT ?"
	var entry acp.IndexEntry
	err = s.read(ctx, func(c *conn) error {
		return c.scanRows(query, args{name, below.Rank, below.ID[:], int64(limit)}, []any{&entry.ID, &entry.Rank}, func() (bool, error) {
			page = append(page, entry)
			return true, nil
		})
	})
	return page, err
}

// Usage implements [acp.Store].
func (s *Store) Usage(ctx context.Context, owner acp.Identity) (dialogs int, size int64, err error) {
	var n int64
	err = s.read(ctx, func(c *conn) error {
		return c.scanRow("SELECT dialogs, size FROM owners WHERE owner = ?", args{string(owner)}, &n, &size)
	})
	return int(n), size, err
}

// Records implements [acp.Store].
func (s *Store) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return sqlstore.PaginateRecords(r, func(r acp.Range) (page []acp.Record, more bool, err error) {
		err = s.read(ctx, func(c *conn) error {
			row, err := loadRow(c, id)
			if err == nil && row.n != 0 {
				page, more, err = row.readRecords(c, r)
			}
			return err
		})
		return page, more, err
	})
}

// readRecords returns the first page of a range.
func (r *row) readRecords(c *conn, requested acp.Range) (page []acp.Record, more bool, err error) {
	query := "SELECT last, data FROM chunks WHERE dialog = ?1 AND last >= ?2 AND last <= " +
		"coalesce((SELECT min(last) FROM chunks WHERE dialog = ?1 AND last >= ?3), ?3) ORDER BY last"
	if requested.Reverse {
		query += " DESC"
		if page, err = unpackRecords(page, r.tail, requested); err != nil {
			return nil, false, err
		}
	}
	var last int64
	var data []byte
	size := 0
	err = c.scanRows(query, args{r.n, int64(requested.From), int64(requested.To)}, []any{&last, &data}, func() (_ bool, err error) {
		page, err = unpackRecords(page, r.key.open(data), requested)
		size += len(data)
		more = size >= pageSize && len(page) > 0
		return !more, err
	})
	if err == nil && !more && !requested.Reverse && uint64(last) < max(requested.To, 1) {
		page, err = unpackRecords(page, r.tail, requested)
	}
	return page, more, err
}

// Item implements [acp.Store].
func (s *Store) Item(ctx context.Context, id acp.ADID, key string) ([]byte, error) {
	page, _, err := s.readItems(ctx, id, []byte(key), []byte(key+"\x00"))
	if len(page) == 0 {
		return nil, err
	}
	return page[0].Value, err
}

// Items implements [acp.Store].
func (s *Store) Items(ctx context.Context, id acp.ADID, prefix string) iter.Seq2[acp.Item, error] {
	return sqlstore.PaginateItems(prefix, func(from, below []byte) ([]acp.Item, bool, error) { return s.readItems(ctx, id, from, below) })
}

func (s *Store) readItems(ctx context.Context, id acp.ADID, from, below []byte) (page []acp.Item, more bool, err error) {
	const query = `SELECT items.key, value, keys.key FROM dialogs CROSS JOIN keys USING (n) CROSS JOIN items ON dialog = n
		WHERE id = ? AND items.key >= ? AND items.key < ? ORDER BY items.key`
	var name, value, secret []byte
	size := 0
	err = s.read(ctx, func(c *conn) error {
		return c.scanRows(query, args{id[:], from, below}, []any{&name, &value, &secret}, func() (bool, error) {
			k, err := parseKey(secret)
			if err != nil {
				return false, err
			}
			page = append(page, acp.Item{Key: string(name), Value: k.open(value)})
			size += len(value)
			more = size >= pageSize || len(page) == sqlstore.PageRows
			return !more, nil
		})
	})
	return page, more, err
}
