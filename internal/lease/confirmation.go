package lease

import (
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/clock"
)

// A commit proves the lease as well as a read does, but only if the agent starts its step at once. So the commit
// must be recent, and the agent must have done next to nothing since it was resumed: it could have waited for a cancel.
const (
	// ConfirmationLifetime is counted from the start of the commit.
	ConfirmationLifetime = 50 * time.Millisecond
	// MaxAgentDelay is counted from when the agent was resumed. It is less than a round trip to a database.
	MaxAgentDelay = 100 * time.Microsecond
)

// A Confirmation records the holder's last commit, which has proved that it had the lease.
// The zero value confirms nothing. Its methods may be called concurrently.
type Confirmation struct {
	until      atomic.Int64 // a clock.Instant
	resumeTime atomic.Int64 // in Unix nanoseconds
}

// Record notes a commit that began at start and has stored l.
func (c *Confirmation) Record(l Lease, start clock.Instant) {
	c.until.Store(int64(min(start.Add(ConfirmationLifetime), l.Until)))
}

// RecordResume notes that the agent runs from now on, after a commit that it has waited for.
func (c *Confirmation) RecordResume() { c.resumeTime.Store(time.Now().UnixNano()) }

// Revoke forgets the last commit.
func (c *Confirmation) Revoke() { c.until.Store(0) }

// IsValid reports whether the holder may act at now without reading the lease. It may not after the clock has gone back.
func (c *Confirmation) IsValid(now clock.Instant) bool {
	until := clock.Instant(c.until.Load())
	delay := time.Duration(time.Now().UnixNano() - c.resumeTime.Load()) // 0 if the clock is too coarse to tell
	return now < until && until <= now.Add(ConfirmationLifetime) && 0 < delay && delay <= MaxAgentDelay
}
