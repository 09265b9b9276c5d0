package peer

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"time"
)

// An EventType says what happened.
type EventType string

// The types of event.
const (
	EventMessage      EventType = "message"      // Message came from Peer
	EventStatus       EventType = "status"       // a task moved to State
	EventArtifact     EventType = "artifact"     // a task gained Artifact; this precedes its status
	EventDelivered    EventType = "delivered"    // Peer has the frame MessageID
	EventRead         EventType = "read"         // Peer's application has read MessageID
	EventError        EventType = "error"        // a frame or a peer was refused, by either side
	EventConnected    EventType = "connected"    // Peer came
	EventDisconnected EventType = "disconnected" // Peer went
)

// An Event is something that happened at a node. Its type says which fields are set.
type Event struct {
	Seq       uint64 // from 1, without gaps
	Time      time.Time
	Type      EventType
	Peer      string
	MessageID string
	TaskID    string
	ContextID string
	State     State
	Message   *Message
	Artifact  *Artifact
	Err       error // also the reason why a task failed

	end          int64          // the size of all events up to and including this
	outsideTasks messageCounter // the messages outside tasks, likewise
}

// Events yields the events with a Seq above after, and then waits for more. It
// ends with an error: that of ctx, ErrClosed, or ErrEventsLost if the next event
// is no longer kept. It never skips one.
//
// While a loop is far behind, or many messages outside tasks have come that
// neither Events nor Receive has yielded, the peers of this package must wait.
func (n *Node) Events(ctx context.Context, after uint64) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		c := &cursor{seq: after}
		n.mu.Lock()
		n.events.readers = append(n.events.readers, c)
		n.mu.Unlock()
		defer func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.events.readers = slices.DeleteFunc(n.events.readers, func(other *cursor) bool { return other == c })
			n.releaseReceipts()
		}()
		for {
			batch, err := n.nextEvents(ctx, c)
			if err != nil {
				yield(Event{}, err)
				return
			}
			for _, e := range batch {
				if !yield(e, nil) {
					return
				}
			}
		}
	}
}

func (n *Node) nextEvents(ctx context.Context, c *cursor) ([]Event, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	l := &n.events
	for c.seq == l.last {
		if err := n.wait(ctx, &l.grew); err != nil && c.seq == l.last {
			return nil, err
		}
	}
	if c.seq < l.dropped() || c.seq > l.last {
		return nil, fmt.Errorf("%w: cannot go on after %d, only after %d to %d", ErrEventsLost, c.seq, l.dropped(), l.last)
	}
	batch := l.after(c.seq, 256)
	c.seq += uint64(len(batch))
	n.inbox.shown(&batch[len(batch)-1])
	n.releaseReceipts()
	return batch, ctx.Err()
}

// KeptEvents returns the lowest and the highest value of after that Events
// would take now. The highest yields only what is still to happen.
func (n *Node) KeptEvents() (oldest, latest uint64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.events.dropped(), n.events.last
}

func (n *Node) emit(e Event) Event {
	e.Time = n.now()
	n.events.add(&e)
	n.inbox.add(&e)
	return e
}

// isCongested reports whether the application is so far behind that peers should wait.
func (n *Node) isCongested() bool {
	behind := n.inbox.isCongested() && n.handler == nil || n.events.isCongested()
	n.withholding = n.withholding || behind
	return behind
}

// releaseReceipts wakes the writers if they withhold receipts and need not any more.
func (n *Node) releaseReceipts() {
	if n.withholding && !n.isCongested() {
		n.withholding = false
		for _, r := range n.remotes {
			if r.session != nil {
				r.session.wakeWriter()
			}
		}
	}
}

// An eventLog keeps the latest events.
type eventLog struct {
	kept       []*Event
	last       uint64 // Seq of the latest
	start, end int64  // the size of all events dropped, and of all added
	grew       signal
	readers    []*cursor
}

type cursor struct{ seq uint64 }

func (l *eventLog) dropped() uint64 { return l.last - uint64(len(l.kept)) }

func (l *eventLog) add(e *Event) {
	l.last++
	l.end += int64(overhead + e.Message.size() + e.Artifact.size())
	if e.Err != nil {
		l.end += int64(len(e.Err.Error()))
	}
	e.Seq, e.end = l.last, l.end
	l.kept = append(l.kept, e)
	for len(l.kept) > maxEvents || l.end-l.start > maxEventBytes {
		l.start, l.kept[0], l.kept = l.kept[0].end, nil, l.kept[1:]
	}
	l.grew.fire()
}

// after copies at most limit events that follow seq.
func (l *eventLog) after(seq uint64, limit int) []Event {
	rest := l.kept[max(seq, l.dropped())-l.dropped():]
	events := make([]Event, min(len(rest), limit))
	for i := range events {
		events[i] = *rest[i]
	}
	return events
}

// isCongested reports whether a reader that can still continue is behind by half of what is kept.
func (l *eventLog) isCongested() bool {
	return slices.ContainsFunc(l.readers, func(c *cursor) bool {
		return c.seq >= l.dropped() && c.seq < l.last &&
			(l.last-c.seq > maxEvents/2 || l.end-l.kept[c.seq-l.dropped()].end > maxEventBytes/2)
	})
}
