// Package quota counts what each owner uses.
package quota

import (
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

// A Counter holds a count for each key. The zero value is ready to use.
type Counter[K comparable] struct {
	mu     sync.Mutex
	counts map[K]int
}

// Add changes a count, and returns the new one.
func (c *Counter[K]) Add(key K, delta int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := c.counts[key] + delta
	if n == 0 {
		delete(c.counts, key)
		return 0
	}
	if c.counts == nil {
		c.counts = map[K]int{}
	}
	c.counts[key] = n
	return n
}

// Get returns a count.
func (c *Counter[K]) Get(key K) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts[key]
}

// TryAdd adds delta, unless the count would then exceed limit.
func (c *Counter[K]) TryAdd(key K, delta, limit int) bool {
	if c.Add(key, delta) > limit {
		c.Add(key, -delta)
		return false
	}
	return true
}

// Usage is what an owner has in a store.
type Usage struct {
	Dialogs              int
	AssetBytes, LogBytes int64
}

// Plus returns the sum of u and v.
func (u Usage) Plus(v Usage) Usage {
	return Usage{u.Dialogs + v.Dialogs, u.AssetBytes + v.AssetBytes, u.LogBytes + v.LogBytes}
}

// Negate returns the usage that cancels u.
func (u Usage) Negate() Usage { return Usage{-u.Dialogs, -u.AssetBytes, -u.LogBytes} }

const (
	measurementLifetime = time.Minute
	// minRefusalLifetime is the age up to which a measurement may lead to a refusal. A slow one lasts longer.
	minRefusalLifetime = time.Second
)

// A Tracker bounds the usage of each owner. Measuring it in the store is slow, so the Tracker adds
// this server's changes to a recent measurement. Those of other servers show at the next one.
type Tracker struct {
	// Measure reads an owner's usage from the store. Unless isExact is set, upper bounds will do for the bytes.
	Measure func(owner string, isExact bool) (Usage, error)

	measuring    singleflight.Group
	mu           sync.Mutex
	measurements map[string]*measurement
	lastPruned   time.Time
}

type measurement struct {
	usage           Usage
	time            time.Time
	refusalLifetime time.Duration
	isExact         bool
}

// Reserve adds to an owner's usage, unless a part that grows would exceed limit. It returns the usage before that.
func (t *Tracker) Reserve(owner string, delta, limit Usage) (used Usage, ok bool, err error) {
	return t.decide(owner, delta, limit, true)
}

// Check is Reserve that adds nothing.
func (t *Tracker) Check(owner string, delta, limit Usage) (used Usage, ok bool, err error) {
	return t.decide(owner, delta, limit, false)
}

func (t *Tracker) decide(owner string, delta, limit Usage, shouldReserve bool) (used Usage, ok bool, err error) {
	for {
		t.mu.Lock()
		m := t.measurements[owner]
		var isCurrent, needsExact, isRefused bool
		if m != nil {
			age, total := time.Since(m.time), m.usage.Plus(delta)
			needsExact = delta.AssetBytes > 0 && total.AssetBytes > limit.AssetBytes || delta.LogBytes > 0 && total.LogBytes > limit.LogBytes
			used, isCurrent = m.usage, age <= measurementLifetime
			ok = isCurrent && !needsExact && (delta.Dialogs <= 0 || total.Dialogs <= limit.Dialogs)
			isRefused = !ok && age < m.refusalLifetime && (m.isExact || !needsExact)
			if ok && shouldReserve {
				m.usage = total
			}
		}
		t.mu.Unlock()
		if ok || isRefused {
			return used, ok, nil
		}
		if _, err, _ := t.measuring.Do(owner, func() (any, error) { return nil, t.refresh(owner, needsExact) }); err != nil {
			return Usage{}, false, err
		}
	}
}

// Add changes an owner's usage without a check, as when something is released.
func (t *Tracker) Add(owner string, delta Usage) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if m := t.measurements[owner]; m != nil {
		m.usage = m.usage.Plus(delta)
	}
}

// Forget makes the next decision measure again, as after a write whose outcome is unknown.
func (t *Tracker) Forget(owner string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.measurements, owner)
}

func (t *Tracker) refresh(owner string, isExact bool) error {
	start := time.Now()
	usage, err := t.Measure(owner, isExact)
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Since(t.lastPruned) > measurementLifetime {
		t.lastPruned = time.Now()
		maps.DeleteFunc(t.measurements, func(_ string, m *measurement) bool { return time.Since(m.time) > measurementLifetime })
	}
	if t.measurements == nil {
		t.measurements = map[string]*measurement{}
	}
	t.measurements[owner] = &measurement{usage, time.Now(), min(max(minRefusalLifetime, 10*time.Since(start)), measurementLifetime), isExact}
	return nil
}
