package postgres

import (
	"context"
	"fmt"
	"iter"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// A page of records or items ends at the first of these bounds.
const (
	pageSize = 256 << 10
	pageRows = 512
)

var (
	recordsAscending  = buildPageQuery("seq", "data", "acp_records WHERE dialog = $1 AND seq BETWEEN $2 AND $3"+notPurged, "ASC")
	recordsDescending = buildPageQuery("seq", "data", "acp_records WHERE dialog = $1 AND seq BETWEEN $2 AND $3"+notPurged, "DESC")
	itemsAscending    = buildPageQuery("key", "value", "acp_items WHERE dialog = $1 AND key >= $2 AND key < $3"+notPurged, "ASC")
)

// buildPageQuery selects a page of keys and values. The length of a large value is known without reading it.
func buildPageQuery(key, value, from, direction string) string {
	return fmt.Sprintf(`SELECT k, v FROM (
		SELECT k, v, sum(octet_length(v)) OVER (ORDER BY k %[4]s ROWS UNBOUNDED PRECEDING) - octet_length(v) AS before
		FROM (SELECT %[1]s AS k, %[2]s AS v FROM %[3]s ORDER BY k %[4]s LIMIT %[5]d) AS found
	) AS sized WHERE before < %[6]d ORDER BY k %[4]s`, key, value, from, direction, pageRows, pageSize)
}

// toUUID gives pgx an ADID in the form that it sends without a detour through text.
func toUUID(id acp.ADID) [16]byte { return id }

// readHeads returns the heads that the end of a query selects.
func (s *Store) readHeads(ctx context.Context, where string, args ...any) (page []acp.Head, err error) {
	return s.scanHeads(ctx, "SELECT id, head_version, due, size, owner, state FROM acp_dialogs WHERE "+where, args...)
}

func (s *Store) scanHeads(ctx context.Context, sql string, args ...any) (page []acp.Head, err error) {
	var h acp.Head
	var version, due int64
	columns := []any{(*[16]byte)(&h.ID), &version, &due, &h.Size, (*string)(&h.Owner), &h.State}
	err = s.query(ctx, sql, args, columns, func() {
		h.Version, h.Due = uint64(version), sqlstore.DecodeDue(due)
		page = append(page, h)
	})
	return page, err
}

// loadHead selects a head. With a synchronous standby its transaction also writes, so its commit waits until all that
// it has read is replicated. A commit whose wait was interrupted is visible before that, and must not be acknowledged.
// The barrier is materialized and on the left of the join, so that it also runs for a missing head.
const loadHead = `WITH barrier AS MATERIALIZED (
		SELECT CASE WHEN current_setting('synchronous_standby_names') <> '' AND current_setting('synchronous_commit') <> 'local'
			AND current_setting('transaction_read_only') = 'off' THEN setval('acp_write_probe', 1) END
	) SELECT $1::uuid, coalesce(head_version, 0), coalesce(due, 0), coalesce(size, 0), coalesce(owner, ''), state
	FROM barrier LEFT JOIN acp_dialogs ON id = $1`

// Load implements [acp.Store].
func (s *Store) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	page, err := s.scanHeads(ctx, loadHead, toUUID(id))
	if err != nil {
		return acp.Head{ID: id}, err
	}
	return page[0], nil
}

// List implements [acp.Store].
func (s *Store) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	byID := func(ids []acp.ADID) ([]acp.Head, error) {
		uuids := make([][16]byte, len(ids))
		for i, id := range ids {
			uuids[i] = id
		}
		return s.readHeads(ctx, "id = ANY ($1)", uuids)
	}
	limit := fmt.Sprint(" LIMIT ", sqlstore.PageRows)
	return sqlstore.PaginateHeads(f, byID, func(after acp.Head) ([]acp.Head, error) {
		switch {
		case !f.DueBy.IsZero():
			return s.readHeads(ctx, "(due, id) > ($1, $2) AND due <= $3 AND due <> 0 ORDER BY due, id"+limit,
				sqlstore.EncodeDue(after.Due), toUUID(after.ID), sqlstore.EncodeDue(f.DueBy))
		case f.Owner != "":
			return s.readHeads(ctx, "owner = $1 AND id > $2 ORDER BY id"+limit, string(f.Owner), toUUID(after.ID))
		}
		return s.readHeads(ctx, "id > $1 ORDER BY id"+limit, toUUID(after.ID))
	})
}

// ListIndex implements [acp.Indexer].
func (s *Store) ListIndex(ctx context.Context, name string, below acp.IndexEntry, limit int) (page []acp.IndexEntry, err error) {
	const query = "SELECT dialog, rank FROM acp_index_keys WHERE name = $1 AND (rank, dialog) < ($2, $3) AND rank <> 0 ORDER BY rank DESC, dialog DESC LIMIT $4"
	var entry acp.IndexEntry
	err = s.query(ctx, query, []any{name, below.Rank, toUUID(below.ID), limit}, []any{(*[16]byte)(&entry.ID), &entry.Rank}, func() { page = append(page, entry) })
	return page, err
}

// Usage implements [acp.Store].
func (s *Store) Usage(ctx context.Context, owner acp.Identity) (dialogs int, size int64, err error) {
	err = s.query(ctx, "SELECT dialogs, size FROM acp_owners WHERE owner = $1", []any{string(owner)}, []any{&dialogs, &size}, nil)
	return dialogs, size, err
}

// Records implements [acp.Store].
func (s *Store) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	sql := recordsAscending
	if r.Reverse {
		sql = recordsDescending
	}
	return sqlstore.PaginateRecords(r, func(r acp.Range) (page []acp.Record, more bool, err error) {
		var seq int64
		var data []byte
		size := 0
		err = s.query(ctx, sql, []any{toUUID(id), int64(r.From), int64(r.To)}, []any{&seq, &data}, func() {
			page, size = append(page, acp.Record{Seq: uint64(seq), Data: data}), size+len(data)
		})
		return page, len(page) == pageRows || size >= pageSize, err
	})
}

// Item implements [acp.Store].
func (s *Store) Item(ctx context.Context, id acp.ADID, key string) (value []byte, err error) {
	err = s.query(ctx, "SELECT value FROM acp_items WHERE dialog = $1 AND key = $2"+notPurged, []any{toUUID(id), []byte(key)}, []any{&value}, nil)
	return value, err
}

// Items implements [acp.Store].
func (s *Store) Items(ctx context.Context, id acp.ADID, prefix string) iter.Seq2[acp.Item, error] {
	return sqlstore.PaginateItems(prefix, func(from, below []byte) (page []acp.Item, more bool, err error) {
		var key, value []byte
		size := 0
		err = s.query(ctx, itemsAscending, []any{toUUID(id), from, below}, []any{&key, &value}, func() {
			page, size = append(page, acp.Item{Key: string(key), Value: value}), size+len(value)
		})
		return page, len(page) == pageRows || size >= pageSize, err
	})
}
