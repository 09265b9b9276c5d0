// Package disconnect holds the disconnections that a server's application has ordered, and decides what they end.
package disconnect

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

const (
	// Delay is the time within which every server applies a disconnection. It also covers the resolution of a token's iat.
	Delay = time.Second
	// Lifetime is how long a disconnection is kept, which must exceed the lifetime of a token.
	Lifetime = 7 * 24 * time.Hour
)

// A Range is the head of the stored log of disconnections: it has the records in [First, End).
type Range struct{ First, End uint64 }

// Code implements codec.Value.
func (r *Range) Code(c *codec.Codec) {
	c.Number(&r.First)
	c.Number(&r.End)
}

// A Record is the disconnection of an owner or a device.
type Record struct {
	ID   string
	Time clock.Instant
}

// Code implements codec.Value.
func (r *Record) Code(c *codec.Codec) {
	c.Text(&r.ID)
	c.Number(&r.Time)
}

// A Cache is a server's copy of the log. The zero value is empty.
type Cache struct {
	epoch atomic.Uint64
	mu    sync.RWMutex
	byID  map[string]cached
}

type cached struct {
	time  clock.Instant
	epoch uint64
}

// GetEpoch returns the number of calls of Add. A disconnection ends what was admitted at an earlier epoch than its own.
func (c *Cache) GetEpoch() uint64 { return c.epoch.Load() }

// Add applies records, and forgets those that have expired.
func (c *Cache) Add(records []Record, now clock.Instant) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byID == nil {
		c.byID = map[string]cached{}
	}
	epoch := c.epoch.Add(1)
	for _, r := range records {
		c.byID[r.ID] = cached{max(r.Time, c.byID[r.ID].time), epoch}
	}
	maps.DeleteFunc(c.byID, func(_ string, d cached) bool { return now.Sub(d.time) > Lifetime })
}

// Check reports whether one of ids was disconnected after an epoch, and whether
// one was since a token was issued. issued is zero if that time is unknown.
func (c *Cache) Check(epoch uint64, issued time.Time, ids ...string) (isAdmissionEnded, isTokenEnded bool) {
	if c.GetEpoch() == 0 {
		return false, false
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, id := range ids {
		if d, ok := c.byID[id]; ok {
			isAdmissionEnded = isAdmissionEnded || epoch < d.epoch
			isTokenEnded = isTokenEnded || !issued.IsZero() && clock.FromTime(issued) <= d.time
		}
	}
	return isAdmissionEnded, isTokenEnded
}
