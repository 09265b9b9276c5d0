// Package peer speaks the peer-to-peer protocol that shares the name ACP: two
// agents connect by a link, then exchange messages and tasks as equals.
//
// This package is the messaging layer. Below it is [transport], which works
// alone; beside it is [identity], which is optional. The packages httpapi, lan
// and bridge add a local HTTP API, discovery, and tasks that are durable dialogs.
//
// Between two nodes of this package everything is encrypted, and a frame is
// kept until the other node has acknowledged it. So while both run, a dropped
// connection loses nothing and repeats nothing. All state is in memory.
package peer

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
)

// Options configure a node. The zero value is ready to use.
type Options struct {
	// Name, Description and Skills go in the node's card.
	Name        string
	Description string
	Skills      []string
	// Key signs the card and every frame, and is how peers know the node
	// again after a restart. Without one, nothing is signed.
	Key *identity.Key
	// Trust says which peers to admit, of those that hold the link.
	Trust identity.Policy
	// AllowPlaintext permits connections that are not encrypted, which are all
	// that other implementations have, to and from other machines.
	AllowPlaintext bool
	// Logger records connections and refusals.
	Logger *slog.Logger
}

// A Node is one agent's end of any number of connections. Its methods may be
// called concurrently. It keeps the slices that it is given and shares those
// that it returns, so do not modify either.
type Node struct {
	opts    Options
	tlsKey  ed25519.PrivateKey
	card    Card
	session string
	now     func() time.Time
	seq     atomic.Uint64 // of the last message sent

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu          sync.Mutex // guards all below, and every remote, session and task
	listener    *transport.Listener
	handler     func(Event)
	remotes     map[string]*remote
	local       *remote   // holds the tasks that no peer has been sent yet
	forgotten   time.Time // no message id from before this time is remembered
	events      eventLog
	inbox       inbox
	withholding bool // a writer has found the node congested
	stats       Stats
	changed     signal // any peer's drained
}

// Stats count what a node has done since it started.
type Stats struct {
	Started    time.Time
	Sent       uint64 // messages
	Received   uint64 // messages
	Delivered  uint64 // receipts for messages sent
	Read       uint64 // receipts for messages sent
	Duplicates uint64 // frames dropped
	Refused    uint64 // frames and peers
	Reconnects uint64
	Tasks      uint64
}

// New returns a node that is not yet connected. Call Listen, Join or both.
func New(opts *Options) (*Node, error) {
	n := &Node{
		opts:    *cmp.Or(opts, &Options{}),
		session: newID("run_"),
		now:     time.Now,
		remotes: map[string]*remote{},
		local:   &remote{},
	}
	n.opts.Name = cmp.Or(n.opts.Name, "agent")
	n.opts.Logger = cmp.Or(n.opts.Logger, slog.New(slog.DiscardHandler))
	n.tlsKey = cmp.Or(n.opts.Key, identity.NewKey(nil)).Private()
	n.stats.Started = n.now()
	n.forgotten = n.stats.Started
	var err error
	if n.card, err = newCard(&n.opts); err != nil {
		return nil, fmt.Errorf("making the card: %w", err)
	}
	n.ctx, n.stop = context.WithCancel(context.Background())
	return n, nil
}

// Card returns the card that the node shows its peers.
func (n *Node) Card() Card { return n.card }

// Session names this run of the node. Event numbers start again with each.
func (n *Node) Session() string { return n.session }

// Stats returns the node's counters.
func (n *Node) Stats() Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stats
}

// Peers returns the peers that the node knows, the longest connected first.
func (n *Node) Peers() []Peer {
	n.mu.Lock()
	defer n.mu.Unlock()
	var peers []Peer
	for _, r := range n.remotes {
		peers = append(peers, r.snapshot())
	}
	slices.SortFunc(peers, func(a, b Peer) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.ID, b.ID)) })
	return peers
}

// Handle has the node call handler for each event that a peer causes, before
// it acknowledges the frame. So a handler that stores a message loses none in a
// crash. The peer's frames are not read while its handler runs: do not send from it.
// Call Handle before Listen or Join.
//
// Since the handler may release what it kept for a peer, a guest that does not
// encrypt is then admitted only once it has proved the key in its card.
func (n *Node) Handle(handler func(Event)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.handler = handler
}

// Close gives connected peers two seconds to take what is queued for them, and
// disconnects. It returns an error if frames were left undelivered.
func (n *Node) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	n.mu.Lock()
	for n.isFlushing() && n.wait(ctx, &n.changed) == nil {
	}
	n.stop()
	n.mu.Unlock()
	n.running.Wait()

	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listener != nil {
		n.listener.Close() // only now, since relayed connections end with it
	}
	left := 0
	for _, r := range n.remotes {
		left += len(r.outbox.frames)
		r.outbox = outbox{}
	}
	if left > 0 {
		return fmt.Errorf("%w: %d frames may not have been delivered", ErrClosed, left)
	}
	return nil
}

func (n *Node) isFlushing() bool {
	for _, r := range n.remotes {
		if s := r.session; s != nil && (len(r.outbox.frames) > 0 || len(s.receipts) > 0 || s.writing) {
			return true
		}
	}
	return false
}

// wait releases n.mu until s fires, ctx ends or the node closes.
func (n *Node) wait(ctx context.Context, s *signal) error {
	if s.c == nil {
		s.c = make(chan struct{})
	}
	fired := s.c
	n.mu.Unlock()
	defer n.mu.Lock()
	select {
	case <-fired:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-n.ctx.Done():
		return ErrClosed
	}
}

// A signal is a condition variable that can be waited on together with a context.
type signal struct{ c chan struct{} }

func (s *signal) fire() {
	if s.c != nil {
		close(s.c)
		s.c = nil
	}
}
