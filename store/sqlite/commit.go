package sqlite

import (
	"cmp"
	"context"
	"errors"
	"math"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

const (
	// maxCachedRows is how many rows the writer caches, at up to 5 KB each.
	maxCachedRows      = 1024
	syncsPerCheckpoint = 256
)

// A row is what a write needs to know of a row of dialogs. It holds while that has the same version.
type row struct {
	n, version, due, size int64
	owner                 string
	key                   key
	tail                  []byte
}

// Commit implements [acp.Store], with one transaction unless the disk is full.
func (s *Store) Commit(ctx context.Context, writes []acp.Write) []error {
	errs := make([]error, len(writes))
	err := s.writer.use(ctx, func(c *conn) error {
		s.changes.add(writes) // also those that fail, as their outcome may be unknown
		if err := s.setLazy(c, sqlstore.IsLazyBatch(writes)); err != nil {
			return err
		}
		err := s.retryAfterCheckpoint(c, func() error {
			if err := s.reserveSpace(c, estimateGrowth(writes)); err != nil {
				return err
			}
			return s.applyAll(ctx, c, writes, errs)
		})
		if isDiskFull(err) {
			s.applyPurgesOnly(ctx, c, writes, errs, err)
		} else if err != nil {
			return err
		}
		s.checkpointPeriodically(c)
		var started bool
		for i := range writes {
			if writes[i].Purge && errs[i] == nil {
				if !started {
					started, err = true, s.startPurges(c)
				}
				errs[i] = s.wrapError(err)
			}
		}
		return nil
	})
	if err = s.wrapError(err); err != nil {
		for i := range errs {
			errs[i] = cmp.Or(errs[i], err)
		}
	}
	return errs
}

// checkpointPeriodically lets the write-ahead log start over after so many syncs, long before it is full.
// A sync that grows a file takes twice as long as one that overwrites it.
func (s *Store) checkpointPeriodically(c *conn) {
	if s.lazy {
		return
	}
	if s.syncs++; s.syncs%syncsPerCheckpoint == 0 {
		_ = c.execScript("PRAGMA wal_checkpoint(PASSIVE)") // the commit stands, and the log only grows on
	}
}

// applyPurgesOnly commits each purge of a batch in its own transaction, and fails the other writes with diskFull.
func (s *Store) applyPurgesOnly(ctx context.Context, c *conn, writes []acp.Write, errs []error, diskFull error) {
	for i := range writes {
		err := diskFull
		if writes[i].Purge {
			err = s.retryWithReserve(c, func() error { return s.applyAll(ctx, c, writes[i:i+1], errs[i:i+1]) })
		}
		errs[i] = cmp.Or(errs[i], s.wrapError(err))
	}
}

func (s *Store) setLazy(c *conn, lazy bool) (err error) {
	switch {
	case lazy == s.lazy:
	case lazy:
		err = c.execScript("PRAGMA synchronous = NORMAL")
	default:
		err = c.execScript("PRAGMA synchronous = FULL")
	}
	if err == nil {
		s.lazy = lazy
	}
	return err
}

// applyAll commits the writes, and puts in errs why it left one out.
// A write that meets damage fails alone: the transaction starts again without it.
func (s *Store) applyAll(ctx context.Context, c *conn, writes []acp.Write, errs []error) error {
	for {
		again := false
		err := retryWhileBusy(ctx, sqlstore.Timeout, func() error {
			return c.transactWrite(func() error {
				for i := range writes {
					if errs[i] != nil {
						continue
					}
					switch err := s.apply(c, &writes[i]); {
					case err == nil:
					case errors.Is(err, acp.ErrConflict):
						errs[i] = err
					case isDamaged(err):
						errs[i], again = s.wrapError(err), true
						return err
					default:
						return err
					}
				}
				return nil
			})
		})
		if err != nil {
			clear(s.rows)
		}
		if !again {
			return err
		}
	}
}

// apply makes one write. It finds a conflict before it changes anything.
func (s *Store) apply(c *conn, w *acp.Write) (err error) {
	id := w.Head.ID
	r := s.rows[id]
	delete(s.rows, id)
	if r == nil || r.version != int64(w.Expect) || w.Purge {
		if r, err = loadRow(c, id); err != nil {
			return err
		}
		if r.version != int64(w.Expect) {
			return acp.ErrConflict
		}
	}
	if w.Purge {
		if err := purge(c, id, r); err != nil {
			return err
		}
		r = new(row)
	}
	if w.Head.Version == 0 {
		return nil
	}
	if r.n == 0 {
		if r.n, r.key, err = newKey(c); err != nil {
			return err
		}
	}
	if w.DropBelow != 0 || w.DropFrom != 0 {
		kept, err := trimChunk(r.tail, acp.Range{From: w.DropBelow, To: cmp.Or(w.DropFrom, math.MaxInt64) - 1})
		if err != nil {
			return err
		}
		r.tail = kept.data
	}
	var chunks []chunk
	r.tail, chunks = extendTail(r.tail, w.Records, rowSize-len(w.Head.Owner)-len(w.Head.State))
	if err := r.putHead(c, &w.Head); err != nil {
		return err
	}
	if w.DropBelow != 0 {
		if err := r.dropChunks(c, w.DropBelow, "last <= ?", acp.Range{From: w.DropBelow, To: math.MaxInt64}); err != nil {
			return err
		}
	}
	if w.DropFrom != 0 {
		if err := r.dropChunks(c, w.DropFrom, "last >= ?", acp.Range{To: w.DropFrom - 1}); err != nil {
			return err
		}
	}
	if err := r.putChunks(c, chunks...); err != nil {
		return err
	}
	if err := r.putItems(c, w.Items); err != nil {
		return err
	}
	if err := r.putIndexKeys(c, id, w.IndexKeys); err != nil {
		return err
	}
	if len(s.rows) >= maxCachedRows {
		clear(s.rows)
	}
	s.rows[id] = r
	return nil
}

// loadRow returns the row of a dialog, which is zero if there is none.
func loadRow(c *conn, id acp.ADID) (*row, error) {
	r := new(row)
	var secret []byte
	err := c.scanRow("SELECT n, head_version, due, size, owner, key, tail FROM dialogs JOIN keys USING (n) WHERE id = ?",
		args{id[:]}, &r.n, &r.version, &r.due, &r.size, &r.owner, &secret, &r.tail)
	if err != nil || r.n == 0 {
		return r, err
	}
	if r.key, err = parseKey(secret); err != nil {
		return nil, err
	}
	r.tail = r.key.open(r.tail)
	return r, nil
}

// putHead stores h and the tail, unless another process has changed the row since r was read.
func (r *row) putHead(c *conn, h *acp.Head) error {
	version, due, state, tail := int64(h.Version), sqlstore.EncodeDue(h.Due), r.key.seal(c, h.State), r.key.seal(c, r.tail)
	var added int64
	if r.version == 0 {
		added, r.owner = 1, string(h.Owner)
		if err := c.exec("INSERT INTO dialogs VALUES (?, ?, ?, ?, ?, ?, ?, ?)", r.n, h.ID[:], r.owner, version, due, h.Size, state, tail); err != nil {
			return err
		}
	} else {
		// OR FAIL spares SQLite a journal for the statement: after an error the whole transaction is undone.
		const update, where = "UPDATE OR FAIL dialogs SET head_version = ?, size = ?, state = ?, tail = ?", " WHERE n = ? AND head_version = ? AND id = ?"
		sql, a := update+where, args{version, h.Size, state, tail}
		if due != r.due { // setting it rewrites a page of its index, changed or not
			sql, a = update+", due = ?"+where, append(a, due)
		}
		result, err := c.execResult(sql, append(a, r.n, r.version, h.ID[:])...)
		if err != nil {
			return err
		}
		if changed, err := result.RowsAffected(); err != nil || changed == 0 {
			return cmp.Or(err, acp.ErrConflict)
		}
	}
	grown := h.Size - r.size
	r.version, r.due, r.size = version, due, h.Size
	return addUsage(c, r.owner, added, grown)
}

// addUsage adds to an owner's usage.
func addUsage(c *conn, owner string, dialogs, size int64) error {
	if dialogs == 0 && size == 0 {
		return nil
	}
	err := c.exec(`INSERT INTO owners VALUES (?, ?, ?)
		ON CONFLICT DO UPDATE SET dialogs = dialogs + excluded.dialogs, size = size + excluded.size`, owner, dialogs, size)
	if err != nil || dialogs >= 0 {
		return err
	}
	return c.exec("DELETE FROM owners WHERE owner = ? AND dialogs = 0", owner)
}

// dropChunks removes the chunk that may have records on both sides of cut, and those
// that are beyond it by a condition. Then it puts back the records of that one that are in keep.
func (r *row) dropChunks(c *conn, cut uint64, beyond string, keep acp.Range) error {
	last := int64(cut)
	var data []byte
	if err := c.scanRow("SELECT last, data FROM chunks WHERE dialog = ? AND last >= ? ORDER BY last", args{r.n, last}, &last, &data); err != nil {
		return err
	}
	kept, err := trimChunk(r.key.open(data), keep)
	if err != nil {
		return err
	}
	if err := c.exec("DELETE FROM chunks WHERE dialog = ? AND "+beyond, r.n, last); err != nil || kept.data == nil {
		return err
	}
	return r.putChunks(c, kept)
}

// putChunks stores chunks, and overwrites their data.
func (r *row) putChunks(c *conn, chunks ...chunk) error {
	for _, chunk := range chunks {
		if err := c.exec("INSERT INTO chunks VALUES (?, ?, ?)", r.n, int64(chunk.last), r.key.sealInPlace(c, chunk.data)); err != nil {
			return err
		}
	}
	return nil
}

func (r *row) putItems(c *conn, items []acp.Item) (err error) {
	for _, item := range items {
		if item.Value == nil {
			err = c.exec("DELETE FROM items WHERE dialog = ? AND key = ?", r.n, []byte(item.Key))
		} else {
			err = c.exec("INSERT INTO items VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value", r.n, []byte(item.Key), r.key.seal(c, item.Value))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *row) putIndexKeys(c *conn, id acp.ADID, keys []acp.IndexKey) (err error) {
	for _, key := range keys {
		if key.Rank == 0 {
			err = c.exec("DELETE FROM index_keys WHERE dialog = ? AND name = ?", r.n, key.Name)
		} else {
			err = c.exec("INSERT INTO index_keys VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET rank = excluded.rank", r.n, key.Name, key.Rank, id[:])
		}
		if err != nil {
			return err
		}
	}
	return nil
}
