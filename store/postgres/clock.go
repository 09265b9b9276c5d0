package postgres

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/wait"
)

// clockInterval is how often the database's clock is read.
const clockInterval = time.Second

// A clock runs on this machine's monotonic clock, and is set by the database's.
type clock struct{ last atomic.Pointer[reading] }

type reading struct{ local, database time.Time }

func (c *clock) getTimeAt(local time.Time) time.Time {
	r := c.last.Load()
	if r == nil {
		return local.Round(0)
	}
	return r.database.Add(local.Sub(r.local))
}

// observe takes a time that the database returned between two local times. It moves the
// clock only as far as that proves it wrong, so an answer that was slow does no harm.
func (c *clock) observe(requestTime, responseTime, databaseTime time.Time) {
	if c.getTimeAt(responseTime).Before(databaseTime) {
		c.last.Store(&reading{responseTime, databaseTime})
	} else if c.getTimeAt(requestTime).After(databaseTime) {
		c.last.Store(&reading{requestTime, databaseTime})
	} else {
		c.last.Store(&reading{responseTime, c.getTimeAt(responseTime)})
	}
}

// Now returns the time on the database's clock, to within a round trip.
func (s *Store) Now() time.Time { return s.clock.getTimeAt(time.Now()) }

func (s *Store) readClock(ctx context.Context) error {
	var databaseTime time.Time
	var readOnly bool
	requestTime := time.Now()
	err := s.query(ctx, "SELECT clock_timestamp(), current_setting('transaction_read_only')::boolean", nil, []any{&databaseTime, &readOnly}, nil)
	if readOnly { // a process that only reads must follow a switchover too
		s.reconnect()
	}
	if err == nil {
		s.clock.observe(requestTime, time.Now(), databaseTime)
	}
	return err
}

func (s *Store) syncClock() {
	for wait.For(s.open, clockInterval) {
		_ = s.readClock(s.open) // without the database the clock runs on
	}
}
