// Package backoff is the one retry schedule of the engine: exponential, with jitter.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/acp/acp/internal/wait"
)

const (
	initialDelay = 25 * time.Millisecond
	// MaxDelay is short, so that the recovery of a peer or a store is soon noticed.
	MaxDelay = time.Second
)

// ComputeDelay returns the delay after a number of earlier failures in a row: between half and all of a bound that doubles up to limit.
func ComputeDelay(failures int, limit time.Duration) time.Duration {
	return ComputeDelayFrom(initialDelay, failures, limit)
}

// ComputeDelayFrom is ComputeDelay with another first bound.
func ComputeDelayFrom(initial time.Duration, failures int, limit time.Duration) time.Duration {
	bound := initial
	for ; failures > 0 && 0 < bound && bound < limit; failures-- {
		bound += min(bound, limit-bound)
	}
	bound = max(min(bound, limit), 2)
	return bound/2 + rand.N(bound/2)
}

// A Backoff tracks consecutive failures of one operation. The zero value has had none, and takes one word.
type Backoff struct{ history *failureHistory }

type failureHistory struct {
	failureCount            int
	firstFailure, retryTime time.Time
}

// Fail counts a failure, and schedules the next attempt.
func (b *Backoff) Fail() {
	now := time.Now()
	if b.history == nil {
		b.history = &failureHistory{firstFailure: now}
	}
	b.history.retryTime = now.Add(ComputeDelay(b.history.failureCount, MaxDelay))
	b.history.failureCount++
}

// Wait counts a failure and sleeps until the next attempt is due. It reports false if ctx ends first.
func (b *Backoff) Wait(ctx context.Context) bool {
	b.Fail()
	return wait.For(ctx, time.Until(b.history.retryTime))
}

// GetRetryTime returns when the next attempt may start, or zero for at once.
func (b *Backoff) GetRetryTime() time.Time {
	if b.history == nil {
		return time.Time{}
	}
	return b.history.retryTime
}

// SetRetryTime moves the attempt that Fail has scheduled, if any.
func (b *Backoff) SetRetryTime(t time.Time) {
	if b.history != nil {
		b.history.retryTime = t
	}
}

// IsDue reports whether the next attempt may start at now.
func (b *Backoff) IsDue(now time.Time) bool {
	return b.history == nil || !now.Before(b.history.retryTime)
}

// GetFailureCount returns the number of failures in a row.
func (b *Backoff) GetFailureCount() int {
	if b.history == nil {
		return 0
	}
	return b.history.failureCount
}

// HasFailedFor reports whether the first of the failures is at least d ago.
func (b *Backoff) HasFailedFor(d time.Duration) bool {
	return b.history != nil && time.Since(b.history.firstFailure) >= d
}

// Reset forgets the failures.
func (b *Backoff) Reset() { b.history = nil }
