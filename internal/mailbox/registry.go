// Package mailbox gives each dialog one owner: an actor whose jobs run one at a time, on a shared pool of goroutines.
// An idle actor holds no goroutine, and one that has nothing to keep leaves memory.
package mailbox

import (
	"sync"
)

// An Actor is state that only its jobs touch. A is the implementing type.
type Actor[A any] interface {
	// Reconcile runs after each batch of jobs, and does whatever the state now requires.
	// It returns the stored version that the actor knows, and whether it stays in memory.
	Reconcile() (version uint64, stay bool)
	// GetWaiters returns the callers that wait for the actor. Reconcile checks them.
	GetWaiters() *Waiters[A]
}

// A Registry holds the actors that are in memory, by key. Mailboxes are unbounded:
// a connection limits what it posts by its budget, and any other caller by waiting.
type Registry[K comparable, A Actor[A]] struct {
	// Pool runs the jobs, and any other work of the registry's owner.
	Pool Pool

	create    func(K) A
	errClosed error
	done      chan struct{} // closed when the last actor of a closed registry has left

	mu        sync.Mutex
	mailboxes map[K]*mailbox[A]
	closed    bool

	unverified []K // the queue of the Poller
}

type mailbox[A any] struct {
	actor    A
	jobs     []func(A)
	firstJob [1]func(A) // backs jobs, which mostly come one at a time
	drain    func()     // made once, and not for each wake-up
	version  uint64

	running      bool
	isUnverified bool // its key is in Registry.unverified
}

// New returns a registry that makes actors with create. Calls fail with errClosed once it is closed.
func New[K comparable, A Actor[A]](create func(K) A, errClosed error) *Registry[K, A] {
	return &Registry[K, A]{create: create, errClosed: errClosed, done: make(chan struct{}), mailboxes: map[K]*mailbox[A]{}}
}

// Post queues a job for an actor, which it creates if need be. It reports false if the registry is closed.
func (r *Registry[K, A]) Post(key K, job func(A)) bool { return r.deliver(key, job, true) }

// Notify is Post for a job that matters only to an actor that is in memory.
func (r *Registry[K, A]) Notify(key K, job func(A)) bool { return r.deliver(key, job, false) }

// Wake has an actor reconcile, if it is in memory.
func (r *Registry[K, A]) Wake(key K) { r.deliver(key, func(A) {}, false) }

func (r *Registry[K, A]) deliver(key K, job func(A), create bool) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.mailboxes[key]
	if r.closed || m == nil && !create {
		return false
	}
	if m == nil {
		m = r.addMailbox(key)
	}
	r.enqueue(m, job)
	return true
}

func (r *Registry[K, A]) addMailbox(key K) *mailbox[A] {
	m := &mailbox[A]{actor: r.create(key)}
	m.drain = func() { r.drain(key, m) }
	r.mailboxes[key] = m
	return m
}

func (r *Registry[K, A]) enqueue(m *mailbox[A], job func(A)) {
	m.jobs = append(m.jobs, job)
	if !m.running {
		m.running = true
		r.Pool.Go(m.drain)
	}
}

func (r *Registry[K, A]) drain(key K, m *mailbox[A]) {
	var jobs []func(A)
	stay := true
	r.mu.Lock()
	for len(m.jobs) > 0 {
		jobs, m.jobs = m.jobs, jobs[:0]
		r.mu.Unlock()
		for _, job := range jobs {
			job(m.actor)
		}
		clear(jobs)
		var version uint64
		version, stay = m.actor.Reconcile()
		r.mu.Lock()
		if m.version != version {
			m.version = version
			r.markUnverified(key, m)
		}
	}
	m.running, m.jobs, m.firstJob[0] = false, m.firstJob[:0], nil
	if !stay {
		delete(r.mailboxes, key)
		r.signalIfDone()
	}
	r.mu.Unlock()
}

func (r *Registry[K, A]) signalIfDone() {
	if r.closed && len(r.mailboxes) == 0 {
		close(r.done)
	}
}

// Close gives every actor a last job, after which it must not stay, and waits until all have left. Call it once.
func (r *Registry[K, A]) Close(lastJob func(A)) {
	r.mu.Lock()
	r.closed = true
	for _, m := range r.mailboxes {
		r.enqueue(m, lastJob)
	}
	r.signalIfDone()
	r.mu.Unlock()
	r.Pool.Close()
	<-r.done
}

// IsClosed reports whether Close has been called.
func (r *Registry[K, A]) IsClosed() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.closed
}
