// Package bridge serves an [acp.Agent] to the peers of a [peer.Node]. Each task
// that a peer starts is a dialog in a store, so it survives a restart.
//
// A message of the task is an input, and is stored before it is acknowledged.
// Each of the agent's outputs becomes an artifact. A reply completes the task,
// unless it is a question ([acp.Turn.AskPrincipal]), which makes the task
// require input. An abort fails it. Messages outside tasks stay in the node's inbox.
package bridge

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/identity"
)

const (
	// storeTimeout bounds a store operation, during which the peer's frames are not read.
	storeTimeout = 30 * time.Second
	// peerTimeout is how long a task waits for its peer to answer or to take a result.
	peerTimeout = acp.DefaultTTL
)

// A Bridge works on the tasks of a node's peers.
type Bridge struct {
	node   *peer.Node
	server *acp.Server
	store  acp.Store
	pipes  *pipes
	log    *slog.Logger

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu    sync.Mutex
	tasks map[header]*task // those that have not ended, by Peer and Task
}

// New serves agent to the peers of node, and resumes the tasks in opts.Store,
// which no other server may use. Call it before the node listens or joins, and
// give the node a Key, by which its peers know it again after a restart.
//
// The principal of a dialog is the peer's did:key or, if it does not sign,
// spiffe://peer.invalid/ and its ID. Without opts.Authorize, all the peers that
// the node admits are served.
func New(node *peer.Node, agent acp.Agent, opts acp.ServerOptions) (*Bridge, error) {
	if opts.Authorize == nil {
		opts.Authorize = func(context.Context, acp.Request) error { return nil }
	}
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	if opts.Discard {
		return nil, errors.New("a bridge rebuilds tasks from whole dialogs, and cannot Discard")
	}
	server, err := acp.NewServer(agent, &opts)
	if err != nil {
		return nil, err
	}
	b := &Bridge{node: node, server: server, store: opts.Store, pipes: newPipes(), log: opts.Logger, tasks: map[header]*task{}}
	b.ctx, b.stop = context.WithCancel(context.Background())
	b.running.Go(func() { _ = server.Serve(b.pipes) }) // until the server is closed
	if err := b.restore(); err != nil {
		b.shutDown()
		return nil, fmt.Errorf("taking up the stored tasks: %w", err)
	}
	node.Handle(b.handle)
	return b, nil
}

// Close closes the node, so that it acknowledges nothing that is not stored,
// and stops the agent. Turns that were running run again at the next start.
func (b *Bridge) Close() error {
	_ = b.node.Close() // what it could not deliver is in the store
	b.shutDown()
	return nil
}

func (b *Bridge) shutDown() {
	b.stop()
	b.server.Close()
	b.running.Wait()
}

// handle stores what a peer has said, before the node acknowledges it.
func (b *Bridge) handle(e peer.Event) {
	b.mu.Lock()
	t := b.tasks[header{Peer: e.Peer, Task: e.TaskID}]
	b.mu.Unlock()
	switch {
	case e.Type == peer.EventStatus && e.State.Final() && t != nil:
		t.finish()
	case e.Type == peer.EventStatus && e.State == peer.Working && t != nil:
		t.resumed()
	case e.Type != peer.EventMessage || e.TaskID == "":
	case t != nil:
		t.input(e.Message)
	default:
		if asked, err := b.node.Task(e.Peer, e.TaskID); err == nil && asked.Inbound && !asked.State.Final() {
			b.begin(e.Message)
		}
	}
}

// begin makes the dialog for a task's first message.
func (b *Bridge) begin(m *peer.Message) {
	t := b.newTask(header{Peer: m.Peer, Task: m.TaskID, Context: m.ContextID, First: m.ID})
	ctx, cancel := context.WithTimeout(b.ctx, storeTimeout)
	defer cancel()
	err := t.connect(b.principal(m.Peer))
	if err == nil {
		t.dialog, err = t.client.Initiate(ctx, address, nil)
	}
	if err == nil {
		_, err = t.dialog.Send(ctx, newMetaContent(headerType, t.header))
	}
	if err != nil {
		t.cancel(err)
	} else {
		t.input(m)
	}
	b.start(t, 0)
}

func (b *Bridge) principal(peerID string) acp.Identity {
	for _, p := range b.node.Peers() {
		if p.ID == peerID && p.Key != nil {
			return acp.Identity(identity.DID(p.Key))
		}
	}
	return acp.Identity(trustDomain + peerID)
}

// start passes on the entries of t's dialog after told, until the task ends.
func (b *Bridge) start(t *task, deliveredSeq uint64) {
	key := header{Peer: t.Peer, Task: t.Task}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.tasks[key] = t
	b.running.Go(t.watch)
	b.running.Go(func() {
		t.run(deliveredSeq)
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.tasks, key)
	})
}
