package notice

import (
	"cmp"
	"slices"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

const (
	// maxWatchers bounds the list in a head. The notices of a dialog whose list is full go to all servers.
	maxWatchers = 16
	// watchDuration is how long a server that has died stays in a list. One that lives renews its entry after half of that.
	watchDuration = 2 * time.Hour
)

type watcher struct {
	address uint64
	until   clock.Instant
}

// Watchers is the part of a dialog's head that lists the servers that need its notices. It is never changed in place.
// A server adds itself with a commit, so each other commit either is in its snapshot or has seen it in the list.
type Watchers []watcher

// Code implements codec.Value.
func (list *Watchers) Code(c *codec.Codec) {
	for i := range c.List(list) {
		c.Number(&(*list)[i].address)
		c.Number(&(*list)[i].until)
	}
}

func (list Watchers) isFull() bool { return len(list) >= maxWatchers }

// GetUpdateTime returns when this server must next call Update, or 0 for never.
func (b *Bus) GetUpdateTime(list Watchers, isWatching bool, now clock.Instant) clock.Instant {
	if !b.IsAddressed() {
		return 0
	}
	switch i := slices.IndexFunc(list, func(w watcher) bool { return w.address == b.address }); {
	case i >= 0 && isWatching:
		return list[i].until.Add(-watchDuration / 2)
	case i >= 0 || isWatching && !list.isFull():
		return now
	case isWatching: // the list is full until its first entry expires
		return slices.MinFunc(list, func(a, b watcher) int { return cmp.Compare(a.until, b.until) }).until
	}
	return 0
}

// Update returns list with a new entry for this server if it is watching, and otherwise without one. It drops the entries that have expired.
func (b *Bus) Update(list Watchers, isWatching bool, now clock.Instant) Watchers {
	list = slices.DeleteFunc(slices.Clone(list), func(w watcher) bool { return w.address == b.address || w.until <= now })
	if isWatching {
		list = append(list, watcher{b.address, now.Add(watchDuration)})
	}
	return list
}
