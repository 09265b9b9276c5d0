package main

import (
	"bufio"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/wait"
)

const (
	// A history of this size is kept for the next turn, for so long. A smaller one is cheap to write again.
	minKeptHistorySize = 32 << 10
	historyIdleTimeout = 10 * time.Minute
	// maxKeptHistories bounds the files that are kept between turns.
	maxKeptHistories = 1000
	sweepInterval    = time.Second
)

// histories are the files behind $ACP_HISTORY. A long dialog's file is extended
// from turn to turn, so that a turn costs what it adds, not all that came before.
type histories struct {
	dir  string
	mu   sync.Mutex
	kept map[acp.ADID]*history // of dialogs that have no turn running
}

type history struct {
	id        acp.ADID
	path      string
	tail      acp.Position
	written   os.FileInfo // to notice a program that has changed the file
	expiresAt time.Time
}

func newHistories(dir string) *histories {
	return &histories{dir: dir, kept: map[acp.ADID]*history{}}
}

// take returns a file with the log of a turn's dialog. It belongs to the turn until release.
func (hs *histories) take(ctx context.Context, t *acp.Turn) (*history, error) {
	if h := hs.removeKept(t.ID()); h != nil {
		if h.isUnmodified() && h.extend(ctx, t) == nil {
			return h, nil
		}
		os.Remove(h.path)
	}
	file, err := os.CreateTemp(hs.dir, t.ID().String()+"-history-*.jsonl")
	if err != nil {
		return nil, err
	}
	h := &history{id: t.ID(), path: file.Name()}
	if err = errors.Join(file.Close(), h.extend(ctx, t)); err != nil {
		os.Remove(h.path)
	}
	return h, err
}

// release takes back the file of the turn that had the context ctx.
func (hs *histories) release(ctx context.Context, h *history) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	dialogContinues := ctx.Err() == nil || errors.Is(context.Cause(ctx), acp.ErrCancelled)
	if !dialogContinues || h.written.Size() < minKeptHistorySize || hs.kept[h.id] != nil || len(hs.kept) >= maxKeptHistories {
		os.Remove(h.path)
		return
	}
	hs.kept[h.id], h.expiresAt = h, time.Now().Add(historyIdleTimeout)
}

func (hs *histories) removeKept(id acp.ADID) *history {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h := hs.kept[id]
	delete(hs.kept, id)
	return h
}

func (hs *histories) removeFile(id acp.ADID) {
	if h := hs.removeKept(id); h != nil {
		os.Remove(h.path)
	}
}

// startSweeper removes, until stop is called, the files that have expired or whose dialog is no longer in store.
// Another server or "acp rm" may have deleted it.
func (hs *histories) startSweeper(store acp.Store) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for wait.For(ctx, sweepInterval) {
			hs.sweep(ctx, store)
		}
	})
	return func() { cancel(); running.Wait() }
}

func (hs *histories) sweep(ctx context.Context, store acp.Store) {
	hs.mu.Lock()
	ids := slices.Collect(maps.Keys(hs.kept))
	isLive := map[acp.ADID]bool{}
	unexpired := slices.DeleteFunc(slices.Clone(ids), func(id acp.ADID) bool { return time.Now().After(hs.kept[id].expiresAt) })
	hs.mu.Unlock()
	if len(unexpired) > 0 {
		// After an error the remaining files are removed too: the next turn writes them again.
		for head, err := range store.List(ctx, acp.Filter{IDs: unexpired}) {
			isLive[head.ID] = err == nil
		}
	}
	for _, id := range ids {
		if !isLive[id] {
			hs.removeFile(id)
		}
	}
}

// removeOnDelete wraps an authorizer, which sees every request, so that a deleted dialog leaves no file behind.
func (hs *histories) removeOnDelete(authorize acp.Authorizer) acp.Authorizer {
	return func(ctx context.Context, r acp.Request) error {
		err := authorize(ctx, r)
		if err == nil && r.Method == acp.MethodDelete {
			hs.removeFile(r.ADID)
		}
		return err
	}
}

func (h *history) isUnmodified() bool {
	now, err := os.Stat(h.path)
	return err == nil && now.Size() == h.written.Size() && now.ModTime().Equal(h.written.ModTime())
}

// extend adds the entries that the file lacks. It fails if the log no longer has the file's last entry.
func (h *history) extend(ctx context.Context, t *acp.Turn) error {
	file, err := os.OpenFile(h.path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	w, joined := bufio.NewWriter(file), h.tail.Seq == 0
	for e, err := range t.History(ctx, acp.Range{From: h.tail.Seq}) {
		if err == nil && joined {
			h.tail, err = e.Position(), writeEntryJSON(w, e)
		}
		if err != nil {
			return err
		}
		if joined = e.Position() == h.tail; !joined {
			break
		}
	}
	if !joined {
		return acp.ErrRolledBack
	}
	if err := w.Flush(); err != nil {
		return err
	}
	h.written, err = file.Stat()
	return err
}
