package streams

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
)

const (
	minBudget = 512 << 10
	// budgetTimeout is how long a stream waits for a budget that nobody is about to give back.
	budgetTimeout = time.Second
)

// A budget bounds the bytes that a connection's log streams have brought, and
// that the receiver has not yet taken. Past it, streams wait for a slow receiver.
// If unfinished messages alone use it up, they are refused.
type budget struct {
	held       atomic.Int64
	delivering atomic.Int32 // whole messages that the receiver is taking
	contended  atomic.Bool  // the fields below are in use

	mu          sync.Mutex
	overdrawing *inbound      // may overdraw, so that one message can always finish
	released    chan struct{} // closed at the next release
}

// acquire counts n bytes that in has read, and waits while the budget is exhausted.
func (b *budget) acquire(in *inbound, n int) error {
	in.held += int64(n)
	limit := max(minBudget, maxBufferedBodies*int64(in.conn.receiver.MaxBody()))
	if b.held.Add(int64(n)) <= limit {
		return nil
	}
	for {
		released := b.wait(in, limit)
		if released == nil {
			return nil
		}
		select {
		case <-released:
		case <-in.conn.ctx.Done():
			return context.Cause(in.conn.ctx)
		case <-time.After(budgetTimeout):
			if b.delivering.Load() == 0 && b.wait(in, limit) == released {
				return &acp.Error{Status: 429, Reason: fmt.Sprintf("the connection's unfinished messages have more than %d bytes", limit)}
			}
		}
	}
}

// wait returns what in must wait for, or nil if it may continue.
func (b *budget) wait(in *inbound, limit int64) <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.contended.Store(true)
	if b.held.Load() <= limit {
		return nil
	}
	if b.overdrawing == nil || b.overdrawing == in {
		b.overdrawing = in
		return nil
	}
	if b.released == nil {
		b.released = make(chan struct{})
	}
	return b.released
}

// release gives back all that in holds.
func (b *budget) release(in *inbound) {
	if in.held == 0 {
		return
	}
	b.held.Add(-in.held)
	in.held = 0
	if !b.contended.Load() {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.overdrawing == in {
		b.overdrawing = nil
	}
	if b.released != nil {
		close(b.released)
		b.released = nil
	}
	b.contended.Store(b.overdrawing != nil)
}
