package jwt

import (
	"crypto/sha256"
	"sync"
	"time"
)

// maxCached bounds a cache. A full one starts afresh, which costs only time.
const maxCached = 1 << 14

// A cache keeps values for a while, under the digest of the token that they come from.
type cache[V any] struct {
	mu      sync.RWMutex
	entries map[[sha256.Size]byte]cached[V]
}

type cached[V any] struct {
	value V
	until time.Time
}

func (c *cache[V]) get(key [sha256.Size]byte) (V, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	entry := c.entries[key]
	return entry.value, time.Now().Before(entry.until)
}

func (c *cache[V]) put(key [sha256.Size]byte, value V, keep time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil || len(c.entries) >= maxCached {
		c.entries = map[[sha256.Size]byte]cached[V]{}
	}
	// Tokens expire by the wall clock, which continues while a laptop sleeps.
	c.entries[key] = cached[V]{value, time.Now().Round(0).Add(keep)}
}
