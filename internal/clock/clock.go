// Package clock has the time values and the timer of the engine.
package clock

import (
	"sync/atomic"
	"time"
)

// An Instant is a time on a store's clock, in Unix milliseconds. Zero means never.
type Instant int64

// FromTime returns the Instant of t, or zero for the zero time.
func FromTime(t time.Time) Instant {
	if t.IsZero() {
		return 0
	}
	return Instant(t.UnixMilli())
}

// Add returns t plus d.
func (t Instant) Add(d time.Duration) Instant { return t + Instant(d.Milliseconds()) }

// Sub returns t minus u.
func (t Instant) Sub(u Instant) time.Duration { return time.Duration(t-u) * time.Millisecond }

// Time returns t as a time, which is zero for never.
func (t Instant) Time() time.Time {
	if t == 0 {
		return time.Time{}
	}
	return time.UnixMilli(int64(t))
}

// Earliest returns the first of some instants, any of which may be never.
func Earliest(instants ...Instant) (earliest Instant) {
	for _, t := range instants {
		if earliest == 0 || t != 0 && t < earliest {
			earliest = t
		}
	}
	return earliest
}

// EarlierTime returns the first of two times, either of which may be zero for never.
func EarlierTime(t, u time.Time) time.Time {
	if t.IsZero() || !u.IsZero() && u.Before(t) {
		return u
	}
	return t
}

// LaterTime returns the last of two times.
func LaterTime(t, u time.Time) time.Time {
	if u.After(t) {
		return u
	}
	return t
}

// An AtomicTime is a time that one goroutine sets and another reads.
type AtomicTime struct{ sinceEpoch atomic.Int64 }

var epoch = time.Now()

// SetNow sets t to the current time.
func (t *AtomicTime) SetNow() { t.sinceEpoch.Store(int64(time.Since(epoch)) | 1) }

// Load returns the zero time if t was never set.
func (t *AtomicTime) Load() time.Time {
	if d := t.sinceEpoch.Load(); d != 0 {
		return epoch.Add(time.Duration(d &^ 1))
	}
	return time.Time{}
}

// A DeadlineTimer wakes its target no later than asked, and perhaps earlier.
// Set never postpones it, so a busy target seldom touches the runtime's timer.
type DeadlineTimer struct {
	timer    *time.Timer
	deadline time.Time
}

// Set has target woken by deadline. now is any time since target last began to work.
func (t *DeadlineTimer) Set(now, deadline time.Time, target interface{ Wake() }) {
	if !t.deadline.After(now) || t.deadline.After(deadline) {
		t.reset(deadline, target)
	}
}

// Move has target woken at deadline, and not before. That costs less than a needless wake-up.
func (t *DeadlineTimer) Move(deadline time.Time, target interface{ Wake() }) {
	if !deadline.Equal(t.deadline) { // or else frequent calls would postpone one that is near
		t.reset(deadline, target)
	}
}

func (t *DeadlineTimer) reset(deadline time.Time, target interface{ Wake() }) {
	delay := max(time.Until(deadline), time.Millisecond)
	if t.timer == nil {
		t.timer = time.AfterFunc(delay, target.Wake)
	} else {
		t.timer.Reset(delay)
	}
	t.deadline = deadline
}

// Stop cancels the wake-up.
func (t *DeadlineTimer) Stop() {
	if t.timer != nil {
		t.timer.Stop()
		*t = DeadlineTimer{}
	}
}
