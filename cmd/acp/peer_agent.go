package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"github.com/gofrs/flock"

	"github.com/acp/acp"
	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/bridge"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/store/sqlite"
)

// peerTurns is how many programs run at once.
const peerTurns = 64

// servePeers has a program work on the tasks of the node's peers.
func servePeers(ctx context.Context, node *peer.Node, key *identity.Key, args []string, log *slog.Logger) (stop func(), err error) {
	path, err := getPeerPath(getPeerStateName(key) + ".db")
	if err != nil {
		return nil, err
	}
	// A second node would resume the tasks of the first, and run its own program on them.
	lock := flock.New(path + ".lock")
	if alone, err := lock.TryLock(); !alone {
		return nil, cmp.Or(err, errors.New("another node serves a program with this key; give each its own --identity"))
	}
	defer func() {
		if err != nil {
			lock.Close()
		}
	}()
	agent, err := newProgram(ctx, args)
	if err != nil {
		return nil, err
	}
	store, err := sqlite.Open(path)
	if err != nil {
		agent.Close()
		return nil, err
	}
	stopSweeper := agent.histories.startSweeper(store)
	release := func() {
		stopSweeper()
		agent.Close()
		store.Close()
	}
	b, err := bridge.New(node, agent, acp.ServerOptions{Store: store, Limits: acp.Limits{Turns: peerTurns}, Logger: log})
	if err != nil {
		release()
		return nil, err
	}
	return func() {
		b.Close()
		release()
		lock.Close()
	}, nil
}
