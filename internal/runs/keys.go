package runs

import "strings"

// maxCachedKeys bounds a KeyCache. A run that writes more can afford to list its items.
const maxCachedKeys = 1024

// A KeyCache has the keys of one run's items, so that finishing the run need not list them. It must see every
// commit since the run's first input, so its owner drops it when another process has written. A nil one knows no run.
type KeyCache struct {
	run    uint64
	prefix string
	keys   []string
}

// NewKeyCache returns the cache for a run that has no items yet.
func NewKeyCache(run uint64) *KeyCache { return &KeyCache{run: run} }

// Add records a key that a commit has written, if it belongs to the run.
func (c *KeyCache) Add(key string) {
	if c == nil || len(c.keys) > maxCachedKeys {
		return
	}
	if c.prefix == "" {
		c.prefix = FormatItem(c.run, "")
	}
	if strings.HasPrefix(key, c.prefix) {
		c.keys = append(c.keys, key)
	}
}

// List returns the keys of a run's items, which may repeat, if the cache has them all.
func (c *KeyCache) List(run uint64) (keys []string, isComplete bool) {
	if c == nil || c.run != run || len(c.keys) > maxCachedKeys {
		return nil, false
	}
	return c.keys, true
}
