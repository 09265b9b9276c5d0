package datagram

import (
	"slices"
	"sync"
)

// MaxQueuedFrames is how many frames may wait, for each track and for each subscriber. More are dropped.
const MaxQueuedFrames = 128

// A Hub passes frames to the subscribers of their dialog. It bypasses the dialog's mailbox, where they would wait for commits.
type Hub struct {
	mu          sync.Mutex
	subscribers map[[16]byte][]chan Datagram
}

// Publish gives a frame to each subscriber of a dialog. A full queue drops its oldest.
func (h *Hub) Publish(id [16]byte, frame Datagram) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, queue := range h.subscribers[id] {
		if len(queue) == cap(queue) {
			select {
			case <-queue:
			default:
			}
		}
		queue <- frame
	}
}

// Subscribe returns the frames of a dialog from now until unsubscribe is called.
func (h *Hub) Subscribe(id [16]byte) (frames <-chan Datagram, unsubscribe func()) {
	queue := make(chan Datagram, MaxQueuedFrames)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.subscribers == nil {
		h.subscribers = map[[16]byte][]chan Datagram{}
	}
	h.subscribers[id] = append(h.subscribers[id], queue)
	return queue, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.subscribers[id] = slices.DeleteFunc(h.subscribers[id], func(other chan Datagram) bool { return other == queue })
		if len(h.subscribers[id]) == 0 {
			delete(h.subscribers, id)
		}
	}
}
