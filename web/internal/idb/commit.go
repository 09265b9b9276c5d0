//go:build js

package idb

import (
	"context"
	"slices"
	"syscall/js"

	"github.com/acp/acp"
	"github.com/acp/acp/web/internal/browser"
)

// Commit implements [acp.Store]. IndexedDB runs the transactions of all tabs on a
// table one after another, so no version can change between its check and its write.
func (s *Store) Commit(ctx context.Context, writes []acp.Write) []error {
	m, tables := relaxedWrite, []any{heads, records, items}
	if slices.ContainsFunc(writes, needsSync) {
		m = strictWrite
	}
	if slices.ContainsFunc(writes, func(w acp.Write) bool { return w.Purge }) {
		tables = append(tables, blobs)
	}
	if slices.ContainsFunc(writes, func(w acp.Write) bool { return w.Purge || len(w.IndexKeys) > 0 }) {
		tables = append(tables, indexKeys)
	}
	errs := make([]error, len(writes))
	err := s.transact(ctx, m, tables, func(t *transaction) {
		for i, w := range writes {
			t.then(t.table(heads).Call("get", w.Head.ID.String()), func(head js.Value) {
				var version uint64
				if !head.IsUndefined() {
					version = uint64(head.Get("version").Float())
				}
				if version == w.Expect {
					t.apply(w)
				} else {
					errs[i] = acp.ErrConflict
				}
				if i == len(writes)-1 {
					t.Call("commit") // avoids waiting for each request's result
				}
			})
		}
	})
	if err != nil {
		return slices.Repeat([]error{err}, len(writes))
	}
	return errs
}

// maxInline is the most data that a row may have and stay in the database's own log. Chromium gives one of
// 64 KiB a file, which only its own transaction can sync. Without that, a power cut could keep the row and lose the file.
const maxInline = 60 << 10

func needsSync(w acp.Write) bool {
	return !w.Lazy || len(w.Head.State) > maxInline ||
		slices.ContainsFunc(w.Records, func(r acp.Record) bool { return len(r.Data) > maxInline }) ||
		slices.ContainsFunc(w.Items, func(item acp.Item) bool { return len(item.Value) > maxInline })
}

func (t *transaction) apply(w acp.Write) {
	id := js.ValueOf(w.Head.ID.String())
	if h := w.Head; h.Version == 0 {
		t.table(heads).Call("delete", id)
	} else {
		row := browser.Object{"id": id, "version": h.Version, "owner": string(h.Owner), "size": h.Size, "data": browser.FromBytes(h.State)}
		if !h.Due.IsZero() {
			row["due"] = h.Due.UnixMilli()
		}
		t.table(heads).Call("put", row)
	}
	if w.Purge {
		for _, table := range []string{records, items, blobs, indexKeys} {
			t.table(table).Call("delete", newPrefixRange(id))
		}
	}

	log, values := t.table(records), t.table(items)
	if w.DropBelow != 0 {
		log.Call("delete", newKeyRange([]any{id}, []any{id, w.DropBelow - 1}))
	}
	if w.DropFrom != 0 {
		log.Call("delete", newKeyRange([]any{id, w.DropFrom}, []any{id, maxKey}))
	}
	for _, r := range w.Records {
		log.Call("put", browser.Object{"seq": r.Seq, "data": browser.FromBytes(r.Data)}, []any{id, r.Seq})
	}
	for _, key := range w.IndexKeys {
		if key.Rank == 0 {
			t.table(indexKeys).Call("delete", []any{id, key.Name})
		} else {
			t.table(indexKeys).Call("put", browser.Object{"id": id, "name": key.Name, "rank": key.Rank})
		}
	}
	for _, item := range w.Items {
		if key := []any{id, item.Key}; item.Value == nil {
			values.Call("delete", key)
		} else {
			values.Call("put", browser.Object{"key": item.Key, "data": browser.FromBytes(item.Value)}, key)
		}
	}
}
