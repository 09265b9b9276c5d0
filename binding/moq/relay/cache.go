package relay

import (
	"bytes"
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

const (
	// overhead is about what an entry takes in memory besides its bytes.
	overhead = 320
	// maxRun bounds what one reader takes from the cache at a time, and so keeps alive after eviction.
	maxRun = 1 << 20
)

// An entry is an object of a log track. It never changes.
type entry struct {
	wire.Object
	payload []byte
}

func (e *entry) cost() int64 { return int64(len(e.payload)+len(e.Properties)) + overhead }

func (e *entry) writeTo(w *moqt.Writer) error {
	w.Begin(e.Object)
	_, err := w.Write(e.payload)
	return err
}

// A cache holds the entries that arrived last, up to a size and an age.
type cache struct {
	limit int64

	mu   sync.Mutex
	size int64
	logs map[tracks.Dialog]*cachedLog
	// items is read only with Peek, so it stays in order of arrival, which is also that of expiry.
	items *simplelru.LRU[cacheKey, cacheItem]
}

// A cachedLog is the index of one dialog's items.
type cachedLog struct {
	dialog    tracks.Dialog
	sequences map[uint64]struct{}
	highest   uint64 // no item is above it
}

type cacheKey struct {
	log *cachedLog
	seq uint64
}

type cacheItem struct {
	*entry
	expires time.Time
}

func newCache(limit int64) *cache {
	c := &cache{limit: limit, logs: make(map[tracks.Dialog]*cachedLog)}
	c.items, _ = simplelru.NewLRU(math.MaxInt, c.onEvict) // fails only for a size below 1
	return c
}

func (c *cache) onEvict(key cacheKey, item cacheItem) {
	c.size -= item.cost()
	if delete(key.log.sequences, key.seq); len(key.log.sequences) == 0 {
		delete(c.logs, key.log.dialog)
	}
}

// put keeps e for a while. It reports false if the cache holds another entry with its Sequence.
func (c *cache) put(d tracks.Dialog, e *entry, keepFor time.Duration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	if held := c.get(c.logs[d], e.Group, now); held != nil {
		return bytes.Equal(held.payload, e.payload) && held.Priority == e.Priority
	}
	if e.cost() > c.limit {
		return true
	}
	for c.size += e.cost(); c.size > c.limit; {
		c.items.RemoveOldest()
	}
	log := c.logs[d]
	if log == nil {
		log = &cachedLog{dialog: d, sequences: make(map[uint64]struct{})}
		c.logs[d] = log
	}
	log.sequences[e.Group], log.highest = struct{}{}, max(log.highest, e.Group)
	c.items.Add(cacheKey{log, e.Group}, cacheItem{e, now.Add(keepFor)})
	return true
}

func (c *cache) get(log *cachedLog, seq uint64, now time.Time) *entry {
	item, found := c.items.Peek(cacheKey{log, seq})
	if found && !now.Before(item.expires) {
		c.items.Remove(cacheKey{log, seq})
		return nil
	}
	return item.entry
}

// run returns entries from first on, without a gap.
func (c *cache) run(d tracks.Dialog, first, last uint64) (run []*entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	log, now := c.logs[d], time.Now()
	for size := int64(0); first <= last && size < maxRun; first++ {
		e := c.get(log, first, now)
		if e == nil {
			break
		}
		run, size = append(run, e), size+e.cost()
	}
	return run
}

// nextHeld returns the first Sequence from first on that is cached, or end.
func (c *cache) nextHeld(d tracks.Dialog, first, end uint64) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	for log, now := c.logs[d], time.Now(); first < end && c.get(log, first, now) == nil; {
		first++
	}
	return first
}

// last returns the cached entry with the highest Sequence, or nil.
func (c *cache) last(d tracks.Dialog) *entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	log := c.logs[d]
	if log == nil {
		return nil
	}
	if _, found := log.sequences[log.highest]; !found {
		log.highest = slices.Max(slices.Collect(maps.Keys(log.sequences)))
	}
	item, _ := c.items.Peek(cacheKey{log, log.highest})
	return item.entry
}

func (c *cache) purge(d tracks.Dialog) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if log := c.logs[d]; log != nil {
		for seq := range log.sequences {
			c.items.Remove(cacheKey{log, seq})
		}
	}
}

// expire removes old entries that nobody asks for, so that a deleted dialog leaves memory too.
func (c *cache) expire(ctx context.Context) {
	for tick := time.Tick(time.Second); ; {
		select {
		case <-ctx.Done():
			return
		case now := <-tick:
			c.mu.Lock()
			for _, item, found := c.items.GetOldest(); found && !now.Before(item.expires); _, item, found = c.items.GetOldest() {
				c.items.RemoveOldest()
			}
			c.mu.Unlock()
		}
	}
}
