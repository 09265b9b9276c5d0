package mailbox

import (
	"runtime"
	"sync"
)

// An Outbox passes its items to a flush function in batches, one batch at a time, on a [Pool].
type Outbox[T any] struct {
	pool  *Pool
	flush func([]T)
	drain func() // bound once, and not for each wake-up
	limit int

	mu           sync.Mutex
	items, spare []T
	running      bool
}

// Init prepares o. Items past limit are dropped; 0 means that the callers of Put bound them.
func (o *Outbox[T]) Init(pool *Pool, limit int, flush func([]T)) {
	o.pool, o.limit, o.flush, o.drain = pool, limit, flush, o.flushAll
}

// Put queues an item. It never blocks.
func (o *Outbox[T]) Put(item T) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.limit > 0 && len(o.items) >= o.limit {
		return
	}
	o.items = append(o.items, item)
	if !o.running {
		o.running = true
		o.pool.Go(o.drain)
	}
}

func (o *Outbox[T]) flushAll() {
	if o.pool.LastCommitWasBatched.Load() {
		runtime.Gosched() // the other writers of that commit add their items
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.items) > 0 {
		batch := o.items
		o.items = o.spare[:0]
		o.mu.Unlock()
		o.flush(batch)
		clear(batch)
		o.mu.Lock()
		o.spare = batch
	}
	o.running = false
}
