package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/acp/acp/internal/wait"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/internal/reconnect"
	"github.com/acp/acp/peer/transport"
)

// ListenOptions configure a host. The zero value is ready to use. The fields
// are those of [transport.ListenOptions] that the node does not fill in.
type ListenOptions struct {
	Token     string // with Options.Key, the same token keeps the link good across a restart
	Advertise string // HOST:PORT for the link, if not the address listened on
	Relay     string // HOST:PORT of a relay to be reachable through
}

// Listen makes the node a host on the TCP address addr, and returns the link
// for its guests. The context bounds only this call.
func (n *Node) Listen(ctx context.Context, addr string, opts *ListenOptions) (transport.Link, error) {
	opts = cmp.Or(opts, &ListenOptions{})
	ln, err := transport.Listen(ctx, addr, &transport.ListenOptions{
		Key:            n.tlsKey,
		Token:          opts.Token,
		Advertise:      opts.Advertise,
		Relay:          opts.Relay,
		AllowPlaintext: n.opts.AllowPlaintext,
		Logger:         n.opts.Logger,
	})
	if err != nil {
		return transport.Link{}, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() != nil || n.listener != nil {
		ln.Close()
		return transport.Link{}, invalid("the node is closed, or listens already")
	}
	n.listener = ln
	n.running.Go(func() {
		for {
			conn, err := ln.Accept(n.ctx)
			if err != nil {
				return
			}
			n.running.Go(func() { n.host(conn) })
		}
	})
	return ln.Link(), nil
}

// Link returns the node's link, and false if it does not listen.
func (n *Node) Link() (transport.Link, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listener == nil {
		return transport.Link{}, false
	}
	return n.listener.Link(), true
}

// Join connects to the host of link. From then on the node reconnects by
// itself. The context bounds only this call.
func (n *Node) Join(ctx context.Context, link transport.Link) (Peer, error) {
	conn, err := transport.Dial(ctx, link, &transport.DialOptions{Key: n.tlsKey, AllowPlaintext: n.opts.AllowPlaintext})
	if err != nil {
		return Peer{}, fmt.Errorf("%w: %w", ErrNotConnected, err)
	}
	s := newSession(n, conn, &link)
	if err := s.open(ctx); err != nil {
		conn.Close()
		return Peer{}, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return s.remote.snapshot(), nil
}

func (n *Node) host(conn *transport.Conn) {
	s := newSession(n, conn, nil)
	err := s.open(n.ctx)
	if err == nil {
		return
	}
	if n.ctx.Err() == nil {
		n.reportRefusal("", "", fmt.Errorf("guest refused: %w", err))
		if conn.PeerKey() != nil { // one of ours, which expects the reason
			ctx, cancel := context.WithTimeout(n.ctx, cardTimeout)
			defer cancel()
			_ = s.sendNow(ctx, &frame{Type: frameError, Code: Code(err), Error: err.Error()})
		}
	}
	conn.Close()
}

// redial brings back the connection to a host, unless the host refuses permanently.
// One goroutine runs it for each remote, so one attempt is in flight.
func (n *Node) redial(r *remote) {
	for delays := reconnect.NewBackoff(); wait.For(n.ctx, delays.NextBackOff()); {
		n.mu.Lock()
		id, link := r.ID, r.link
		r.redialing = link != nil && r.session == nil
		needed := r.redialing
		n.mu.Unlock()
		if !needed {
			return
		}
		_, err := n.Join(n.ctx, *link)
		switch {
		case err == nil:
		case errors.Is(err, transport.ErrBadToken), errors.Is(err, identity.ErrUntrusted), errors.Is(err, identity.ErrSignature):
			n.reportRefusal(id, "", fmt.Errorf("no longer reconnecting: %w", err))
			n.mu.Lock()
			if r.link == link && r.session == nil {
				n.abandon(r, "the link is no longer good")
			}
			n.mu.Unlock()
		default:
			n.opts.Logger.Debug("cannot reconnect yet", "peer", id, "error", err)
		}
	}
}
