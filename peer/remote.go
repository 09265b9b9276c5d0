package peer

import (
	"cmp"
	"crypto/ed25519"
	"fmt"
	"sync"
	"time"

	"github.com/acp/acp/peer/transport"
)

// A Peer is another node, connected now or earlier.
type Peer struct {
	// ID is the same whenever the peer can be told to be the same: by the key
	// that it encrypts or signs with, or by the link on which it was reached.
	// A name is only a claim, and never decides anything.
	ID        string
	Card      Card
	Key       ed25519.PublicKey // that signs its frames, or nil; it cannot change
	Subject   string            // of its certificate, if Options.Trust verified one
	Proven    bool              // it has shown on this connection that it holds Key
	Connected bool
	Encrypted bool
	Route     transport.Route
	Since     time.Time // when it last connected
	Queued    int       // frames that it has not yet taken
}

// A remote is all that is kept about one peer. Nothing is shared between two.
type remote struct {
	Peer
	session   *session        // nil while it is away
	link      *transport.Link // to dial again, if we are the guest
	redialing bool
	left      time.Time
	// receiving is held for a whole frame, and is taken before Node.mu. Without it
	// a new connection could acknowledge what the old one's handler has not stored.
	receiving sync.Mutex

	outbox    outbox
	drained   signal  // the outbox has shrunk, or the peer has left
	abandoned int     // how often the outbox was thrown away
	seen      idCache // IDs received
	sent      idCache // IDs that callers chose
	calls     map[string]chan Message
	tasks     taskTable
}

func (r *remote) snapshot() Peer {
	p := r.Peer
	p.Connected, p.Queued = r.session != nil, len(r.outbox.frames)
	return p
}

// remote returns the record for id, which it makes if need be.
func (n *Node) remote(id string) (*remote, error) {
	if r := n.remotes[id]; r != nil {
		return r, nil
	}
	if len(n.remotes) >= maxPeers {
		var evicted *remote
		for _, r := range n.remotes {
			if r.session == nil && (evicted == nil || cmp.Or(cmp.Compare(r.getEvictionCost(), evicted.getEvictionCost()), r.left.Compare(evicted.left)) < 0) {
				evicted = r
			}
		}
		if evicted == nil {
			return nil, fmt.Errorf("%w: %d peers are connected", ErrLimit, maxPeers)
		}
		n.abandon(evicted, "the peer was disconnected, and was evicted at the limit on peers")
		delete(n.remotes, evicted.ID)
		if evicted.Key != nil && !evicted.Encrypted {
			n.forgotten = n.now()
		}
	}
	r := &remote{Peer: Peer{ID: id}, calls: map[string]chan Message{}}
	n.remotes[id] = r
	return r, nil
}

// getEvictionCost is 1 if forgetting the peer would lose something, and otherwise 0.
func (r *remote) getEvictionCost() int {
	if r.link != nil || r.tasks.open > 0 || len(r.outbox.frames) > 0 {
		return 1
	}
	return 0
}

// abandon gives up all that waits for a peer which will not come back.
func (n *Node) abandon(r *remote, why string) {
	for _, out := range r.outbox.frames {
		out.settled.fire()
		n.emit(Event{Type: EventError, Peer: r.ID, MessageID: out.id, Err: fmt.Errorf("%w: %s", ErrNotConnected, why)})
	}
	r.outbox, r.link = outbox{}, nil
	r.abandoned++
	for _, t := range r.tasks.order {
		if !t.State.Final() {
			n.setTaskState(r, t, Failed, why)
		}
	}
	n.drained(r)
}

// drained wakes those who wait on the outbox of r.
func (n *Node) drained(r *remote) {
	r.drained.fire()
	n.changed.fire()
}

// findPeer returns the peer with the id or, if that is empty, the only one that matches.
func (n *Node) findPeer(id string, matches func(*remote) bool) (*remote, error) {
	if id != "" {
		if r := n.remotes[id]; r != nil {
			return r, nil
		}
		return nil, fmt.Errorf("peer %.60q %w", id, ErrNotFound)
	}
	var found *remote
	for _, r := range n.remotes {
		if !matches(r) {
			continue
		}
		if found != nil {
			return nil, fmt.Errorf("%w: name one", ErrAmbiguous)
		}
		found = r
	}
	return found, nil
}
