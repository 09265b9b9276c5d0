package clock

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// ConfirmationPeriod is how long a jump must last before it is believed.
	ConfirmationPeriod = 10 * time.Minute
	// jumpTolerance is the largest step that counts as drift.
	jumpTolerance = 2 * time.Second
)

// A Monitor compares a store's clock with the monotonic one, to notice when it jumps.
type Monitor struct {
	read   func() Instant
	onJump func(step time.Duration)
	start  time.Time

	steadyOrigin atomic.Int64 // origin, unless a jump is unconfirmed

	mu         sync.Mutex
	origin     Instant   // the believed reading at start
	lastOrigin Instant   // the one that the last reading implied
	jumpTime   time.Time // since when the two have differed, or zero
}

// NewMonitor returns a Monitor of a clock. onJump must not call it.
func NewMonitor(read func() Instant, onJump func(step time.Duration)) *Monitor {
	now := read()
	return &Monitor{read: read, onJump: onJump, start: time.Now(), origin: now, lastOrigin: now}
}

// ReadBounds returns the clock's reading and the time that is believed, the lower one first. They differ only after a jump.
func (m *Monitor) ReadBounds() (earliest, latest Instant) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now, elapsed := m.read(), time.Since(m.start)
	origin := now.Add(-elapsed)
	if step := origin.Sub(m.lastOrigin); step.Abs() > jumpTolerance {
		m.jumpTime = time.Now()
		m.onJump(step)
	}
	m.lastOrigin = origin
	if origin.Sub(m.origin).Abs() <= jumpTolerance || time.Since(m.jumpTime) >= ConfirmationPeriod {
		m.origin, m.jumpTime = origin, time.Time{}
	}
	if m.jumpTime.IsZero() {
		m.steadyOrigin.Store(int64(m.origin))
	} else {
		m.steadyOrigin.Store(0)
	}
	believed := m.origin.Add(elapsed)
	return min(now, believed), max(now, believed)
}

// GetEarliest is the first result of ReadBounds, given a recent reading. It takes no lock while the clock is steady.
func (m *Monitor) GetEarliest(now Instant) Instant {
	if drift := now.Add(-time.Since(m.start)).Sub(Instant(m.steadyOrigin.Load())); drift > -jumpTolerance && drift < jumpTolerance {
		return now
	}
	earliest, _ := m.ReadBounds()
	return earliest
}
