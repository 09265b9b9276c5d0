package mailbox

import (
	"context"
	"time"

	"github.com/acp/acp/internal/wait"
)

// A Poller finds the actors whose stored version another process has changed. It compares an actor with the store
// after each change that the store lists, and after each change of the actor's own version: a
// load that was under way when a change was listed may have returned the version before it.
type Poller[K comparable, A Actor[A]] struct {
	Interval time.Duration
	PageSize int // the most actors to compare in one Interval
	// ListChanges returns the keys that were written since its last call, or false if it does not know them all.
	ListChanges func() (keys []K, isComplete bool)
	// RemoveCurrent removes from versions those that the store still has.
	RemoveCurrent func(versions map[K]uint64) error
	// Invalidate is the job for an actor whose version is stale.
	Invalidate func(A)
}

// Run polls for the actors of r until ctx ends. A registry has one Poller.
func (p Poller[K, A]) Run(ctx context.Context, r *Registry[K, A]) {
	needsScan, scanRemaining := false, 0 // a scan of all actors starts only after the one before it
	for wait.For(ctx, p.Interval) {
		r.Pool.StopIdleWorkers()
		keys, isComplete := p.ListChanges()
		needsScan = needsScan || !isComplete

		r.mu.Lock()
		for _, key := range keys {
			r.markUnverified(key, r.mailboxes[key])
		}
		if needsScan && scanRemaining <= 0 {
			for key, m := range r.mailboxes {
				r.markUnverified(key, m)
			}
			needsScan, scanRemaining = false, len(r.unverified)
		}
		versions, takenCount := r.takeUnverified(p.PageSize)
		r.mu.Unlock()

		scanRemaining = max(0, scanRemaining-takenCount)
		if len(versions) > 0 {
			err := p.RemoveCurrent(versions)
			r.requeue(versions, err == nil, p.Invalidate)
		}
	}
}

// markUnverified queues an actor for comparison with the store, unless m is nil. It is called with r.mu held.
func (r *Registry[K, A]) markUnverified(key K, m *mailbox[A]) {
	if m != nil && m.version != 0 && !m.isUnverified {
		m.isUnverified, r.unverified = true, append(r.unverified, key)
	}
}

// takeUnverified dequeues keys until it has the versions of pageSize actors. It is called with r.mu held.
func (r *Registry[K, A]) takeUnverified(pageSize int) (versions map[K]uint64, takenCount int) {
	versions = make(map[K]uint64, min(pageSize, len(r.unverified)))
	for ; takenCount < len(r.unverified) && len(versions) < pageSize; takenCount++ {
		key := r.unverified[takenCount]
		if m := r.mailboxes[key]; m != nil && m.isUnverified {
			if m.isUnverified = false; m.version != 0 {
				versions[key] = m.version
			}
		}
	}
	r.unverified = r.unverified[takenCount:]
	return versions, takenCount
}

// requeue has the actors in versions compared again. If isStale, those that still have that version also get a job.
func (r *Registry[K, A]) requeue(versions map[K]uint64, isStale bool, job func(A)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for key, version := range versions {
		m := r.mailboxes[key]
		r.markUnverified(key, m)
		if isStale && m != nil && m.version == version && !r.closed {
			r.enqueue(m, job)
		}
	}
}
