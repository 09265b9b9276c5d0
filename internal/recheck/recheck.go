// Package recheck has a table whose members are checked again at an interval, with one timer for all.
package recheck

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// A Table is a concurrent map with the timer for the next pass over it. The zero value is empty, and has no timer.
// The timer keeps the first runPass, so every call must pass the same function.
type Table[K comparable, V any] struct {
	mu       sync.Mutex
	members  map[K]V
	timer    *time.Timer
	deadline time.Time // of the timer, or zero
	isClosed bool
}

// Get returns the member with a key, or the zero value.
func (t *Table[K, V]) Get(key K) V {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.members[key]
}

// List returns the members, in any order.
func (t *Table[K, V]) List() []V {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.members))
}

// Add sets a member, and has runPass called within interval.
func (t *Table[K, V]) Add(key K, member V, interval time.Duration, runPass func()) {
	t.mu.Lock()
	if t.members == nil {
		t.members = map[K]V{}
	}
	t.members[key] = member
	t.mu.Unlock()
	t.SchedulePass(interval, runPass)
}

// Remove removes the member with a key.
func (t *Table[K, V]) Remove(key K) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.members, key)
}

// SchedulePass has runPass called within a delay, if there are members.
func (t *Table[K, V]) SchedulePass(delay time.Duration, runPass func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	deadline := time.Now().Add(delay)
	if t.isClosed || len(t.members) == 0 || !t.deadline.IsZero() && t.deadline.Before(deadline) {
		return
	}
	t.deadline = deadline
	if t.timer == nil {
		t.timer = time.AfterFunc(delay, runPass)
	} else {
		t.timer.Reset(delay)
	}
}

// StartPass schedules the next pass, and returns the members for this one. runPass calls it first.
func (t *Table[K, V]) StartPass(interval time.Duration, runPass func()) []V {
	t.mu.Lock()
	t.deadline = time.Time{}
	t.mu.Unlock()
	t.SchedulePass(interval, runPass)
	return t.List()
}

// Close stops the timer, and returns the members.
func (t *Table[K, V]) Close() []V {
	t.mu.Lock()
	t.isClosed = true
	if t.timer != nil {
		t.timer.Stop()
	}
	t.mu.Unlock()
	return t.List()
}
