// Package lease has the rules of the two rights that lapse unless they are renewed: a server's lease on
// a turn, and a connection's hold on a log. They are functions of values, with no clock and no I/O.
package lease

import (
	"time"

	"github.com/acp/acp/internal/clock"
)

// A Lease is a right that its holder has until an instant. The zero value is held by nobody.
type Lease struct {
	Holder uint64
	Until  clock.Instant
}

// Excludes reports whether another than holder has l at now.
func (l Lease) Excludes(holder uint64, now clock.Instant) bool {
	return l.Holder != 0 && l.Holder != holder && now < l.Until && !l.IsImplausible(now)
}

const (
	// TurnDuration is how long a turn stays with a server that has stopped renewing its lease.
	TurnDuration = 5 * time.Second
	// turnRenewalMargin is how much of that is left when the lease is renewed.
	turnRenewalMargin = TurnDuration * 2 / 3
	// renewalGrid makes the renewals of many turns coincide, so that they share commits.
	renewalGrid = 50 * time.Millisecond
	// outageGrace is the time that other servers get to renew their leases after the store has failed.
	outageGrace = 2 * time.Second
)

// ForTurn returns a new or renewed lease on a turn.
func ForTurn(holder uint64, now clock.Instant) Lease { return Lease{holder, now.Add(TurnDuration)} }

// IsImplausible reports whether l ends later than any lease that is granted at now, because the clock has gone back.
func (l Lease) IsImplausible(now clock.Instant) bool { return l.Until > now.Add(2*TurnDuration) }

// GetGrantTime returns when a lease on a turn was taken or last renewed.
func (l Lease) GetGrantTime() clock.Instant { return l.Until.Add(-TurnDuration) }

// GetRenewalTime returns when the holder renews its lease on a turn. That is rounded down to renewalGrid.
func (l Lease) GetRenewalTime() clock.Instant {
	latest := l.Until.Add(-turnRenewalMargin)
	return latest - latest%clock.Instant(renewalGrid.Milliseconds())
}

// GetTakeoverTime returns when another server may take a turn, given when its store last failed.
func (l Lease) GetTakeoverTime(lastStoreFailure clock.Instant) clock.Instant {
	if l.Holder == 0 {
		return 0
	}
	return max(l.Until, lastStoreFailure.Add(outageGrace))
}

// HoldMargin is how long before its end a hold is renewed, so that other servers see that in time.
const HoldMargin = time.Second

// A Hold is what the granting server knows of a hold, besides its stored [Lease].
type Hold struct {
	// Timeout is how long it lasts after the client's last progress.
	Timeout time.Duration
	// Deadline is when it ends at the latest.
	Deadline clock.Instant
}

// Renew returns the end of a hold that is stored with the end until, whose client last made progress idle ago.
// An extension that is too short to justify a write is skipped.
func (h Hold) Renew(until, now clock.Instant, idle time.Duration) clock.Instant {
	if renewed := min(now.Add(h.Timeout-idle), h.Deadline); renewed > until.Add(HoldMargin/4) {
		return renewed
	}
	return until
}
