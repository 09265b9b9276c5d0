package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// maxDatagrams bounds those that wait for one peer. More are dropped.
const maxDatagrams = 256

// A peer is the session of an agent or a client.
type peer struct {
	*moqt.Session
	relay        *Relay
	identity     acp.Identity
	isAuthorized atomic.Bool // it serves an authority, or an agent has attached it

	links     moqt.Table[tracks.Link, *link]
	linkCount atomic.Int32
	gate      tracks.Gate[struct{}]

	queued    atomic.Int64 // bytes of entries that wait for it
	datagrams chan func()
}

func newPeer(r *Relay, s *moqt.Session, identity acp.Identity) *peer {
	p := &peer{Session: s, relay: r, identity: identity, datagrams: make(chan func(), maxDatagrams)}
	go func() {
		for {
			select {
			case send := <-p.datagrams:
				send()
			case <-s.Context().Done():
				return
			}
		}
	}()
	return p
}

// sendDatagram never blocks, so that one slow peer holds up no other.
func (p *peer) sendDatagram(to *moqt.Publication, g *wire.Datagram) {
	select {
	case p.datagrams <- func() { _ = to.SendDatagram(*g) }:
	default:
	}
}

// A candidate is an agent's session that is ready to serve an authority.
type candidate struct {
	agent *peer
	watch *moqt.Request
}

// A term is the time for which one candidate serves. Every link belongs to one.
type term struct {
	candidate
	ctx           context.Context
	end           context.CancelFunc
	links, assets *quota
	blocked       blockedStreams

	mu     sync.Mutex
	shared map[tracks.Name]*shared
}

// elect changes the candidates for an authority, and has the newest serve it. That is what lets
// a restarted agent take over at once, while its dead session still seems alive.
func (r *Relay) elect(authority string, change func([]candidate) []candidate) {
	r.mu.Lock()
	defer r.mu.Unlock()
	candidates := change(r.standby[authority])
	var newest candidate
	if delete(r.standby, authority); len(candidates) > 0 {
		r.standby[authority], newest = candidates, candidates[len(candidates)-1]
	}
	if t := r.terms.Get(authority); t != nil {
		if t.candidate == newest {
			return
		}
		r.terms.Remove(authority, t)
		t.end()
	}
	if newest.agent != nil {
		t := &term{candidate: newest, shared: make(map[tracks.Name]*shared),
			links: newQuota("dialogs", tracks.MaxRelayedLinks), assets: newQuota("asset transfers", maxAssets)}
		t.ctx, t.end = context.WithCancel(newest.watch.Context())
		r.terms.Add(authority, t)
	}
}

// asAgent checks that a request is for the prefix of an authority that p may serve.
func (p *peer) asAgent(r *moqt.Request, prefix func(string) wire.Namespace) (authority string, err error) {
	n := r.Track.Namespace
	if len(n) == 0 || !slices.Equal(n, prefix(n[0])) || !p.relay.mayServe(p.identity, n[0]) {
		return "", moqt.Refuse(wire.Unauthorized, fmt.Sprintf("the identity %q is not the agent of that namespace", p.identity))
	}
	p.isAuthorized.Store(true)
	return n[0], r.Accept()
}

func (p *peer) watch(r *moqt.Request) error {
	authority, err := p.asAgent(r, tracks.ClientPrefix)
	if err != nil {
		return err
	}
	self := candidate{p, r}
	p.relay.elect(authority, func(all []candidate) []candidate { return append(all, self) })
	p.relay.opts.Logger.Info("agent connected", "authority", authority, "agent", p.identity)
	<-r.Context().Done()
	p.relay.elect(authority, func(all []candidate) []candidate {
		return slices.DeleteFunc(all, func(c candidate) bool { return c == self })
	})
	p.relay.opts.Logger.Info("agent gone", "authority", authority, "agent", p.identity)
	return nil
}

// A link is a client's namespace.
type link struct {
	client *peer
	term   *term
	ctx    context.Context
}

// agentTimeout lets an agent that is just connecting arrive, and still tells a client soon that there is none.
const agentTimeout = time.Second

var errAgentGone = errors.New("acp: the agent's session has ended or was replaced")

func (p *peer) announce(r *moqt.Request) error {
	ctx := r.Context()
	name, ok := tracks.ParseLink(r.Track.Namespace)
	if !ok {
		_, err := p.asAgent(r, tracks.ServerPrefix)
		if err == nil {
			<-ctx.Done()
		}
		return err
	}
	if p.relay.opts.Authorize(ctx, acp.Request{From: p.identity}) != nil {
		return moqt.Refuse(wire.Unauthorized, "the relay does not admit "+cmp.Or(string(p.identity), "a client without a certificate"))
	}
	defer p.linkCount.Add(-1)
	if p.linkCount.Add(1) > tracks.MaxLinks {
		return moqt.Refuse(wire.ExcessiveLoad, fmt.Sprintf("a session may have %d namespaces", tracks.MaxLinks))
	}
	t := p.relay.terms.Await(ctx, name.Authority, agentTimeout)
	if t == nil {
		return moqt.Refuse(wire.DoesNotExist, "the relay has no agent for "+name.Authority)
	}
	release, err := t.links.acquire(p.identity)
	if err != nil {
		return err
	}
	defer release()
	tracks.Bound(t.ctx, r, errAgentGone)
	l := &link{p, t, ctx}
	if p.relay.links.Add(name, l) != l {
		return moqt.Refuse(wire.NotSupported, "a namespace has one publisher")
	}
	defer p.relay.links.Remove(name, l)
	p.links.Add(name, l)
	defer p.links.Remove(name, l)
	if err := r.Accept(); err != nil {
		return err
	}
	if err := t.watch.NotifyNamespace(r.Track.Namespace, false); err != nil {
		t.watch.Cancel(err)
		return err
	}
	<-ctx.Done()
	if err := t.watch.NotifyNamespace(r.Track.Namespace, true); err != nil {
		t.watch.Cancel(err)
	}
	return nil
}

func (p *peer) subscribe(to *moqt.Publication) error {
	name, err := tracks.Parse(to.Track)
	switch {
	case err != nil:
		return err
	case name.Shared():
		track, err := p.join(to.Request, name)
		if err != nil {
			return err
		}
		defer track.leave()
		return track.serve(p, to)
	case name.Up:
		l := p.relay.links.Get(name.Link)
		if l == nil || l.term.agent != p {
			return tracks.ErrNoTrack
		}
		// An agent subscribes to entries only once it has authenticated the client as the dialog's
		// principal, and cancels when that ends. So the relay need not know who owns a dialog.
		if name.Kind == tracks.Entries {
			l.client.isAuthorized.Store(true)
			_, release := l.client.gate.Hold(name.Dialog)
			context.AfterFunc(to.Context(), release)
		}
		return p.forward(to, name.Kind, l, l.client)
	}
	l := p.links.Await(to.Context(), name.Link, moqt.ReorderTimeout)
	if l == nil {
		return tracks.ErrNoTrack
	}
	return p.forward(to, name.Kind, l, l.term.agent)
}

func (p *peer) fetch(f *moqt.Fetch) error {
	name, err := tracks.Parse(f.Track)
	if err != nil || name.Kind != tracks.Log {
		return tracks.ErrNoTrack
	}
	track, err := p.join(f.Request, name)
	if err != nil {
		return err
	}
	defer track.leave()
	return track.fetch(f)
}

// join checks that p may read a shared track, and returns it once the agent has accepted it.
func (p *peer) join(r *moqt.Request, name tracks.Name) (*shared, error) {
	if _, err := p.gate.Pass(r, name.Dialog); err != nil {
		return nil, err
	}
	t := p.relay.terms.Get(name.Authority)
	if t == nil {
		return nil, tracks.ErrNoTrack
	}
	track := t.share(name, p.relay.cache)
	select {
	case <-track.accepted:
		return track, nil
	case <-track.ctx.Done():
	case <-r.Context().Done():
	}
	defer track.leave()
	return nil, cmp.Or(context.Cause(track.ctx), r.Context().Err())
}
