//go:build js

package idb

import (
	"context"
	"iter"
	"math"
	"slices"
	"syscall/js"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/web/internal/browser"
)

// An iterator reads at most pageRows rows, or about pageSize bytes, in one transaction.
const (
	pageRows = 256
	pageSize = 1 << 20
	// maxGetAllRecords are fetched in one request, whatever their size. A cursor takes a round trip for each.
	maxGetAllRecords = 4
)

// A decoder reads a row, and says how many bytes it holds.
type decoder[T any] func(row js.Value) (T, int)

func decodeData(row js.Value) ([]byte, int) {
	b := browser.Bytes(row.Get("data"))
	return b, len(b)
}

func decodeHead(row js.Value) (acp.Head, int) {
	h := acp.Head{
		Version: uint64(row.Get("version").Float()),
		Owner:   acp.Identity(row.Get("owner").String()),
		Size:    int64(row.Get("size").Float()),
	}
	h.ID, _ = acp.ParseADID(row.Get("id").String()) // package acp rejects a state that does not match the ID
	if due := row.Get("due"); !due.IsUndefined() {
		h.Due = time.UnixMilli(int64(due.Float()))
	}
	h.State, _ = decodeData(row)
	return h, len(h.State)
}

func decodeRecord(row js.Value) (acp.Record, int) {
	b, size := decodeData(row)
	return acp.Record{Seq: uint64(row.Get("seq").Float()), Data: b}, size
}

func decodeItem(row js.Value) (acp.Item, int) {
	b, size := decodeData(row)
	return acp.Item{Key: row.Get("key").String(), Value: b}, size
}

// getAll returns the rows that have one of some keys, or lie in one of some ranges.
func getAll[T any](ctx context.Context, s *Store, table string, decode decoder[T], keys ...any) ([]T, error) {
	var found []T
	if err := s.transact(ctx, readOnly, []any{table}, func(t *transaction) {
		source := t.table(table)
		for i, key := range keys {
			t.then(source.Call("getAll", key), func(rows js.Value) {
				for j := range rows.Length() {
					value, _ := decode(rows.Index(j))
					found = append(found, value)
				}
				if i == len(keys)-1 {
					t.finishRead()
				}
			})
		}
	}); err != nil {
		return nil, err
	}
	return found, nil
}

func getOne[T any](ctx context.Context, s *Store, table string, decode decoder[T], key any) (value T, err error) {
	found, err := getAll(ctx, s, table, decode, key)
	if len(found) > 0 {
		value = found[0]
	}
	return value, err
}

// A query selects the rows whose key, in a table or in one of its indexes, lies between two others.
type query struct {
	table, index string
	from, to     any
	reverse      bool
}

// scan yields the rows of a query, a page at a time.
func scan[T any](ctx context.Context, s *Store, q query, decode decoder[T]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for q, more := q, true; more; {
			var page []T
			err := s.transact(ctx, readOnly, []any{q.table}, func(t *transaction) {
				size := 0
				t.then(q.open(t), func(cursor js.Value) {
					if more = !cursor.IsNull(); more && len(page) < pageRows && size < pageSize {
						value, n := decode(cursor.Get("value"))
						page, size = append(page, value), size+n
						cursor.Call("continue")
						return
					}
					if more && q.reverse {
						q.to = cursor.Get("key")
					} else if more {
						q.from = cursor.Get("key")
					}
					t.finishRead()
				})
			})
			if !yieldAll(yield, page, err) {
				return
			}
		}
	}
}

func (q query) open(t *transaction) js.Value {
	source, direction := t.table(q.table), "next"
	if q.index != "" {
		source = source.Call("index", q.index)
	}
	if q.reverse {
		direction = "prev"
	}
	return source.Call("openCursor", newKeyRange(q.from, q.to), direction)
}

// yieldAll yields a page or its error, and reports whether to continue.
func yieldAll[T any](yield func(T, error) bool, page []T, err error) bool {
	if err != nil {
		yield(*new(T), err)
		return false
	}
	return !slices.ContainsFunc(page, func(value T) bool { return !yield(value, nil) })
}

// Load implements [acp.Store].
func (s *Store) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	head, err := getOne(ctx, s, heads, decodeHead, id.String())
	head.ID = id
	return head, err
}

// Item implements [acp.Store].
func (s *Store) Item(ctx context.Context, id acp.ADID, key string) ([]byte, error) {
	return getOne(ctx, s, items, decodeData, []any{id.String(), key})
}

// Items implements [acp.Store].
func (s *Store) Items(ctx context.Context, id acp.ADID, prefix string) iter.Seq2[acp.Item, error] {
	const aboveASCII = "\u0080"
	return scan(ctx, s, query{table: items, from: []any{id.String(), prefix}, to: []any{id.String(), prefix + aboveASCII}}, decodeItem)
}

// Records implements [acp.Store].
func (s *Store) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	q := query{table: records, from: []any{id.String(), r.From}, to: []any{id.String(), r.To}, reverse: r.Reverse}
	return func(yield func(acp.Record, error) bool) {
		switch {
		case r.From > r.To:
		case r.To-r.From < maxGetAllRecords:
			page, err := getAll(ctx, s, records, decodeRecord, newKeyRange(q.from, q.to))
			if r.Reverse {
				slices.Reverse(page)
			}
			yieldAll(yield, page, err)
		default:
			scan(ctx, s, q, decodeRecord)(yield)
		}
	}
}

// List implements [acp.Store].
func (s *Store) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	after := f.After.String() + "\x00"
	switch {
	case f.IDs != nil:
		return s.listIDs(ctx, f.IDs)
	case !f.DueBy.IsZero():
		return scan(ctx, s, query{table: heads, index: "due", from: math.Inf(-1), to: []any{f.DueBy.UnixMilli(), maxKey}}, decodeHead)
	case f.Owner != "":
		return scan(ctx, s, query{table: heads, index: "owner", from: []any{string(f.Owner), after}, to: []any{string(f.Owner), maxKey}}, decodeHead)
	}
	return scan(ctx, s, query{table: heads, from: after, to: maxKey}, decodeHead)
}

func (s *Store) listIDs(ctx context.Context, ids []acp.ADID) iter.Seq2[acp.Head, error] {
	return func(yield func(acp.Head, error) bool) {
		for batch := range slices.Chunk(ids, pageRows) {
			keys := make([]any, len(batch))
			for i, id := range batch {
				keys[i] = id.String()
			}
			if page, err := getAll(ctx, s, heads, decodeHead, keys...); !yieldAll(yield, page, err) {
				return
			}
		}
	}
}

// ListIndex implements [acp.Indexer].
func (s *Store) ListIndex(ctx context.Context, name string, below acp.IndexEntry, limit int) ([]acp.IndexEntry, error) {
	var page []acp.IndexEntry
	if err := s.transact(ctx, readOnly, []any{indexKeys}, func(t *transaction) {
		keys := keyRange.Call("bound", []any{name}, []any{name, below.Rank, below.ID.String()}, false, true)
		t.then(t.table(indexKeys).Call("index", "rank").Call("openKeyCursor", keys, "prev"), func(cursor js.Value) {
			if cursor.IsNull() || len(page) >= limit {
				t.finishRead()
				return
			}
			key := cursor.Get("key")
			id, _ := acp.ParseADID(key.Index(2).String()) // a damaged one names no dialog
			page = append(page, acp.IndexEntry{ID: id, Rank: int64(key.Index(1).Float())})
			cursor.Call("continue")
		})
	}); err != nil {
		return nil, err
	}
	return page, nil
}

// Usage implements [acp.Store]. It adds up heads, since only a server asks often.
func (s *Store) Usage(ctx context.Context, owner acp.Identity) (dialogs int, size int64, err error) {
	for head, err := range s.List(ctx, acp.Filter{Owner: owner}) {
		if err != nil {
			return 0, 0, err
		}
		if head.Owner == owner {
			dialogs, size = dialogs+1, size+head.Size
		}
	}
	return dialogs, size, nil
}
