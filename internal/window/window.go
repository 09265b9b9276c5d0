// Package window reorders items that arrive out of sequence.
package window

import (
	"cmp"
	"slices"
	"sync/atomic"
)

// An item waits for earlier ones only while its window has fewer than maxItems,
// and all windows that share its byte count hold fewer than maxBytes.
const (
	maxItems = 16384
	maxBytes = 64 << 20
)

// A Slot is an item with its sequence number and its size in bytes.
type Slot[T any] struct {
	Seq  uint64
	Size int
	Item T
}

// A Window holds items in order of sequence number.
type Window[T any] struct {
	// SharedBytes counts the bytes in all windows of a connection. It must be set before Insert.
	SharedBytes *atomic.Int64

	slots []Slot[T]
}

func (w *Window[T]) search(seq uint64) (index int, found bool) {
	if n := len(w.slots); n == 0 || w.slots[n-1].Seq < seq {
		return n, false
	}
	return slices.BinarySearchFunc(w.slots, seq, func(s Slot[T], seq uint64) int { return cmp.Compare(s.Seq, seq) })
}

// Get returns the item with a sequence number.
func (w *Window[T]) Get(seq uint64) (item T, found bool) {
	index, found := w.search(seq)
	if found {
		item = w.slots[index].Item
	}
	return item, found
}

// Insert adds or replaces an item. Past the limits it is dropped, unless it
// continues the run from next: then it does not wait. next is 0 if it is unknown.
func (w *Window[T]) Insert(slot Slot[T], next uint64) {
	switch index, found := w.search(slot.Seq); {
	case found:
		w.SharedBytes.Add(int64(slot.Size - w.slots[index].Size))
		w.slots[index] = slot
	case next != 0 && slot.Seq == next+uint64(index) || len(w.slots) < maxItems && w.SharedBytes.Load() < maxBytes:
		w.SharedBytes.Add(int64(slot.Size))
		w.slots = slices.Insert(w.slots, index, slot)
	}
}

// GetRun returns the consecutive items from next on, until they reach sizeLimit, and whether more follow.
func (w *Window[T]) GetRun(next uint64, sizeLimit int) (run []Slot[T], more bool) {
	count := 0
	for size := 0; count < len(w.slots) && w.slots[count].Seq == next+uint64(count); count++ {
		if size >= sizeLimit {
			return w.slots[:count], true
		}
		size += w.slots[count].Size
	}
	return w.slots[:count], false
}

// GetSlots returns all items, in order. The result is valid until the window changes.
func (w *Window[T]) GetSlots() []Slot[T] { return w.slots }

// RemoveThrough removes the items up to a sequence number.
func (w *Window[T]) RemoveThrough(seq uint64) {
	count, _ := w.search(seq + 1)
	size := 0
	for _, slot := range w.slots[:count] {
		size += slot.Size
	}
	if count > 0 {
		w.SharedBytes.Add(-int64(size))
	}
	w.slots = slices.Delete(w.slots, 0, count)
}

// Shrink frees the memory that a burst has left in an empty window.
func (w *Window[T]) Shrink() {
	if len(w.slots) == 0 && cap(w.slots) > 4 {
		w.slots = nil
	}
}
