package mailbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"
)

// GracePeriod is how long a caller whose context has ended still waits for a job that is running.
// It covers a normal commit, so that only a stalled store leaves the outcome unknown.
const GracePeriod = 100 * time.Millisecond

// ErrAbandoned means that the caller stopped waiting while its job was running.
var ErrAbandoned = errors.New("the store is still busy with the call")

const (
	callPending int32 = iota
	callRunning
	callFinished
	callAbandoned
)

// A Call is a job with a result. Its caller can stop waiting at any time, so the job must
// return what it finds, and not write to the caller's variables.
type Call[A, T any] struct {
	// Job does the work. It does not start after the caller has stopped waiting, unless IsMandatory is set.
	Job         func(A) (T, error)
	IsMandatory bool
	// Undo, unless nil, gets the result of a Job that finished after the caller stopped waiting.
	Undo func(A, T)

	state  atomic.Int32
	done   chan struct{} // nil unless Submit waits
	result T
	err    error
}

// Run is the function to post, for a caller that waits by other means than Submit.
func (c *Call[A, T]) Run(actor A) {
	if !c.state.CompareAndSwap(callPending, callRunning) && !c.IsMandatory {
		return
	}
	c.result, c.err = c.Job(actor)
	if !c.state.CompareAndSwap(callRunning, callFinished) && c.Undo != nil {
		c.Undo(actor, c.result)
	}
	if c.done != nil {
		close(c.done)
	}
}

func (c *Call[A, T]) wait(ctx context.Context) (result T, err error) {
	select {
	case <-c.done:
		return c.result, c.err
	case <-ctx.Done():
	}
	select {
	case <-c.done:
	case <-time.After(GracePeriod):
	}
	return c.Abandon(context.Cause(ctx))
}

// Abandon returns the result of the job if that has finished, and otherwise fails with cause.
// That error also matches [ErrAbandoned] unless the job will never run.
func (c *Call[A, T]) Abandon(cause error) (result T, err error) {
	wasPending := c.state.CompareAndSwap(callPending, callAbandoned)
	switch {
	case wasPending && !c.IsMandatory:
		return result, cause
	case wasPending || c.state.CompareAndSwap(callRunning, callAbandoned):
		return result, fmt.Errorf("%w: %w", cause, ErrAbandoned)
	}
	return c.result, c.err
}

// Submit posts a call and returns its result. Soon after ctx ends, it abandons the call.
func (r *Registry[K, A]) Submit[T any](ctx context.Context, key K, call *Call[A, T]) (result T, err error) {
	call.done = make(chan struct{})
	if !r.Post(key, call.Run) {
		return result, r.errClosed
	}
	return call.wait(ctx)
}

// Call runs a job and returns its result, as Submit does.
func (r *Registry[K, A]) Call[T any](ctx context.Context, key K, job func(A) (T, error)) (T, error) {
	return r.Submit(ctx, key, &Call[A, T]{Job: job})
}

// Do is Call for a job that returns only an error.
func (r *Registry[K, A]) Do(ctx context.Context, key K, job func(A) error) error {
	_, err := r.Call(ctx, key, func(actor A) (struct{}, error) { return struct{}{}, job(actor) })
	return err
}

// RunIfIdle runs a job on the caller's goroutine, if its actor is in memory and has no other job, and reports whether it did.
// That saves waking a worker. The job must not block, and must change nothing that needs Reconcile, which does not follow.
func (r *Registry[K, A]) RunIfIdle(key K, job func(A)) bool {
	r.mu.Lock()
	m := r.mailboxes[key]
	if r.closed || m == nil || m.running {
		r.mu.Unlock()
		return false
	}
	m.running = true
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if m.running = len(m.jobs) > 0; m.running {
			r.Pool.Go(m.drain)
		}
	}()
	job(m.actor)
	return true
}

// A Waiter reports whether it has finished waiting for an actor.
type Waiter[A any] interface{ Check(actor A) (finished bool) }

// WaiterFunc makes a function a [Waiter].
type WaiterFunc[A any] func(A) bool

// Check calls f.
func (f WaiterFunc[A]) Check(actor A) bool { return f(actor) }

// Waiters wait for an actor's state to meet their conditions.
type Waiters[A any] []Waiter[A]

// Check removes those that have finished.
func (ws *Waiters[A]) Check(actor A) {
	*ws = slices.DeleteFunc(*ws, func(w Waiter[A]) bool { return w.Check(actor) })
}

// A Condition inspects an actor. It ends the wait by reporting done, or with an error.
type Condition[A, T any] func(A) (result T, done bool, err error)

type conditionWaiter[A, T any] struct {
	condition Condition[A, T]
	expired   atomic.Bool // the next evaluation is the last
	done      chan struct{}
	satisfied bool
	result    T
	err       error
}

func (w *conditionWaiter[A, T]) Check(actor A) bool {
	isLast := w.expired.Load()
	result, done, err := w.condition(actor)
	if done || err != nil {
		w.satisfied, w.result, w.err = true, result, err
	} else if !isLast {
		return false
	}
	close(w.done)
	return true
}

// Await runs first, unless it is nil, and then evaluates a condition whenever the actor reconciles.
// It returns the condition's result, or else fails when ctx ends or the registry has closed.
// Like the job of a [Call], the condition must not write to the caller's variables.
func (r *Registry[K, A]) Await[T any](ctx context.Context, key K, first func(A), condition Condition[A, T]) (result T, err error) {
	w := &conditionWaiter[A, T]{condition: condition, done: make(chan struct{})}
	if !r.Post(key, func(actor A) {
		if first != nil {
			first(actor)
		}
		waiters := actor.GetWaiters()
		*waiters = append(*waiters, w)
	}) {
		return result, r.errClosed
	}
	select {
	case <-w.done:
	case <-r.done:
		if !w.satisfied {
			return result, r.errClosed
		}
	case <-ctx.Done():
		// One more evaluation lets a condition that already holds take precedence over the context.
		w.expired.Store(true)
		r.Wake(key)
		select {
		case <-w.done:
		case <-time.After(GracePeriod):
			return result, context.Cause(ctx)
		}
	}
	if !w.satisfied {
		return result, context.Cause(ctx)
	}
	return w.result, w.err
}
