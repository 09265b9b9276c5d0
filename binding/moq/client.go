package moq

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
	"github.com/acp/acp/internal/quicnet"
)

// A Binding is the client's side.
type Binding struct {
	conf    *tls.Config
	options options
}

// New returns a Binding that proves the identity in conf, and checks servers by it.
func New(conf *tls.Config, opts ...Option) *Binding { return &Binding{conf, apply(opts)} }

// Dial implements [acp.Binding].
func (b *Binding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	c := &clientConn{binding: b, address: address, receiving: make(chan struct{}), links: make(map[acp.ADID]*clientLink)}
	c.ctx, c.fail = context.WithCancelCause(context.Background())
	var err error
	if c.endpoints, err = c.addSession(ctx); err == nil && b.options.relay != nil {
		err = checkRelay(ctx, c.sessions[0].Session, address)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// checkRelay announces a namespace and withdraws it, so that Dial can say why a relay does not lead to the agent.
func checkRelay(ctx context.Context, s *moqt.Session, address acp.Address) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var accepted bool
	trial := tracks.NewLink(tracks.Dialog{Authority: tracks.Authority(address.URI), ID: acp.NewADID()})
	err := s.Announce(ctx, trial.Namespace(), func() { accepted = true; cancel() })
	switch refusal, refused := errors.AsType[*wire.RequestError](err); {
	case accepted:
		return nil
	case refused && refusal.Code == wire.Unauthorized:
		return fmt.Errorf("%w: %q", acp.ErrIdentity, refusal.Reason)
	case refused:
		return fmt.Errorf("acp: %q", refusal.Reason)
	}
	return err
}

// linksPerSession leaves most of a session's streams for entries and assets.
const linksPerSession = tracks.MaxLinks / 2

// A clientConn gives each dialog a link, and spreads the links over as many sessions as they need.
type clientConn struct {
	binding   *Binding
	address   acp.Address
	endpoints acp.Endpoints
	ctx       context.Context
	fail      context.CancelCauseFunc

	receiver   acp.Receiver
	receiving  chan struct{} // closed once receiver is set
	delivering sync.Mutex    // the control channel is one queue to the receiver
	notices    uint64        // the CSeq number of the last SUSPEND that we made up

	dialling     sync.Mutex
	sessions     []*clientSession
	dialErr      error // of the last dial for a further session
	nextDialTime time.Time

	mu         sync.Mutex
	isIdle     bool
	transports []*quicnet.Session
	links      map[acp.ADID]*clientLink // those that new messages go to
	byName     moqt.Table[tracks.Link, *clientLink]
}

type clientSession struct {
	*moqt.Session
	links atomic.Int32
}

func (c *clientConn) addSession(ctx context.Context) (acp.Endpoints, error) {
	o, peer := c.binding.options, c.address
	if o.relay != nil {
		peer = *o.relay
	}
	s, transport, err := dial(ctx, c.binding.conf, peer, o.protocol, tracks.ClientStreams)
	if err != nil {
		return acp.Endpoints{}, err
	}
	c.mu.Lock()
	c.transports = append(c.transports, transport)
	transport.SetAwaiting(!c.isIdle)
	c.mu.Unlock()
	endpoints := transport.Endpoints
	if o.relay != nil {
		tracks.Expire(s, endpoints)
		endpoints = acp.Endpoints{} // they are the relay's, and prove nothing to the agent
	}
	c.sessions = append(c.sessions, &clientSession{Session: s})
	context.AfterFunc(c.ctx, s.Close)
	go func() { c.fail(fmt.Errorf("acp: connection lost: %w", s.Serve(moqt.Handler{Subscribe: c.publish}))) }()
	return endpoints, nil
}

// acquireSession returns a session with capacity for one more link, and counts that link.
func (c *clientConn) acquireSession() (*clientSession, error) {
	c.dialling.Lock()
	defer c.dialling.Unlock()
	for i := 0; ; i++ {
		if i == len(c.sessions) {
			if time.Now().Before(c.nextDialTime) {
				return nil, c.dialErr // or each dialog that waits would start a handshake of its own
			}
			ctx, cancel := context.WithTimeout(c.ctx, acp.T1)
			_, c.dialErr = c.addSession(ctx)
			if cancel(); c.dialErr != nil {
				c.nextDialTime = time.Now().Add(time.Second)
				return nil, c.dialErr
			}
		}
		if s := c.sessions[i]; s.links.Load() < linksPerSession {
			s.links.Add(1)
			return s, nil
		}
	}
}

func (c *clientConn) publish(p *moqt.Publication) error {
	name, err := tracks.Parse(p.Track)
	if l := c.byName.Get(name.Link); err == nil && name.Up && l != nil {
		return l.publish(p, name)
	}
	return tracks.ErrNoTrack
}

// link returns the link for the messages of a dialog, or nil if it has none and none is to be made.
func (c *clientConn) link(id acp.ADID, create bool) *clientLink {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.links[id]
	if l == nil && create {
		l = newClientLink(c, id)
		c.links[id] = l
	}
	return l
}

// retire stops messages from going to l, and reports whether they did until now.
func (c *clientConn) retire(l *clientLink) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	current := c.links[l.id] == l
	if current {
		delete(c.links, l.id)
	}
	return current
}

func (c *clientConn) awaitReceiver() bool {
	select {
	case <-c.receiving:
		return c.ctx.Err() == nil
	case <-c.ctx.Done():
		return false
	}
}

func (c *clientConn) deliver(m *acp.Message) {
	c.delivering.Lock()
	defer c.delivering.Unlock()
	c.receiver.Message(acp.ControlChannel, m)
}

// suspend tells the receiver, as a server would, that a dialog must be resumed.
func (c *clientConn) suspend(id acp.ADID, cause error) {
	if id.IsZero() || !c.awaitReceiver() {
		return
	}
	c.delivering.Lock()
	defer c.delivering.Unlock()
	c.notices++
	m := &acp.Message{Method: methodSuspend, URI: c.address.URI, ADID: id, From: c.address.Agent, CSeq: acp.CSeq{Number: c.notices, Method: methodSuspend}}
	m.Set("Reason", cause.Error())
	c.receiver.Message(acp.ControlChannel, m)
}

func (c *clientConn) Endpoints() acp.Endpoints { return c.endpoints }

// SetAwaiting tells each session whether the client waits for the server.
func (c *clientConn) SetAwaiting(awaiting bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isIdle = !awaiting
	for _, transport := range c.transports {
		transport.SetAwaiting(awaiting)
	}
}

func (c *clientConn) Receive(r acp.Receiver) error {
	c.receiver = r
	close(c.receiving)
	<-c.ctx.Done()
	return context.Cause(c.ctx)
}

func (c *clientConn) Send(ch acp.Channel, messages ...*acp.Message) error {
	for len(messages) > 0 && c.ctx.Err() == nil {
		first, n := messages[0], 1
		for ch == acp.LogChannel && n < len(messages) && messages[n].ADID == first.ADID {
			n++
		}
		// Without a link there is nothing to suspend. A client responds only to SUSPEND, whose link is gone.
		needsLink := first.Method != "" && first.Method != methodSuspend
		if l := c.link(first.ADID, needsLink); l != nil && first.Method != "" {
			if err := l.send(ch, messages[:n]); errors.As(err, new(*acp.Error)) {
				c.fail(err) // no link could carry that message
			} else if err != nil {
				l.fail(err)
			}
		}
		messages = messages[n:]
	}
	c.mu.Lock()
	transport := c.transports[0] // all sessions share a path
	c.mu.Unlock()
	transport.WaitForQueue(c.ctx)
	return context.Cause(c.ctx)
}

func (c *clientConn) SendDatagram(id acp.ADID, datagram []byte) error {
	if l := c.link(id, false); l != nil {
		return l.media.send(datagram)
	}
	return context.Cause(c.ctx)
}

func (c *clientConn) OpenAsset(ctx context.Context, id acp.ADID, request uint64) (io.WriteCloser, error) {
	if l := c.link(id, false); l != nil {
		return l.openAsset(ctx, request)
	}
	return nil, errors.New("acp: the dialog lost its MoQ tracks")
}

// Close returns once the peer has been told, so that a program may exit right after it.
func (c *clientConn) Close() error {
	c.fail(net.ErrClosed)
	c.dialling.Lock()
	defer c.dialling.Unlock()
	for _, s := range c.sessions {
		s.Close()
	}
	return nil
}
