package peer

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// WaitSettled returns once the message or update with the ID is not queued for
// a peer: the peer has answered it or, if it sends no answers, it was written.
func (n *Node) WaitSettled(ctx context.Context, peer, messageID string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	r := n.remotes[peer]
	if r == nil {
		return fmt.Errorf("peer %.60q %w", peer, ErrNotFound)
	}
	for before := r.abandoned; r.abandoned == before; {
		if n.ctx.Err() != nil {
			return ErrClosed
		}
		i := slices.IndexFunc(r.outbox.frames, func(out outgoing) bool { return out.id == messageID })
		if i < 0 {
			return nil
		}
		if err := n.wait(ctx, &r.outbox.frames[i].settled); err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: %s will not come back", ErrNotConnected, peer)
}

// An outbox holds the frames for one peer until that peer has them.
type outbox struct {
	frames  []outgoing
	written int // how many of them went out on the present connection
	size    int
}

type outgoing struct {
	id      string
	taskID  string
	text    []byte
	stamped time.Time
	message bool
	settled signal
}

func (o *outbox) hasCapacity(size int) bool {
	return len(o.frames) < maxOutbox && o.size+size <= maxOutboxBytes
}

func (o *outbox) add(out outgoing) {
	o.frames = append(o.frames, out)
	o.size += len(out.text)
}

func (o *outbox) takeUnwritten() []outgoing {
	frames := append([]outgoing(nil), o.frames[o.written:]...)
	o.written = len(o.frames)
	return frames
}

// removeWritten removes the written frame with the id, which is nearly always the first.
func (o *outbox) removeWritten(id string) (out outgoing, ok bool) {
	for i, out := range o.frames[:o.written] {
		if out.id == id {
			o.remove(i)
			return out, true
		}
	}
	return outgoing{}, false
}

func (o *outbox) remove(i int) {
	o.frames[i].settled.fire()
	o.size -= len(o.frames[i].text)
	copy(o.frames[1:], o.frames[:i])
	o.frames[0] = outgoing{}
	o.frames = o.frames[1:]
	o.written--
}
