package moq

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/internal/accept"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
	"github.com/acp/acp/internal/quicnet"
)

// A Listener is the server's side. It gives the server one connection for each dialog of each client.
type Listener struct {
	queue    *accept.Queue
	port     *quicnet.Listener // nil at a relay
	ownsPort bool
	address  acp.Address // at a relay

	source atomic.Pointer[acp.LogSource]
	bound  chan struct{} // closed once source is set

	clients, unattached atomic.Int32
	invalidatedLogs     sync.Map // the ADIDs whose entries a relay may hold in another form

	mu       sync.Mutex // orders additions to sessions before Close
	sessions sync.WaitGroup
}

func newListener(port *quicnet.Listener) *Listener {
	l := &Listener{queue: accept.NewQueue(), port: port, bound: make(chan struct{})}
	if port != nil {
		port.Handle(quicnet.RawMOQT, l.serveClient)
		port.Handle(quicnet.MOQT, l.serveClient)
		context.AfterFunc(port.Queue().Context(), func() { l.queue.Fail(context.Cause(port.Queue().Context())) })
	}
	return l
}

// Listen opens a UDP port, such as ":4433", for MoQ alone. It proves the identity in conf, and checks
// clients by it. A client without a certificate, as a browser is, must then authenticate in band.
func Listen(addr string, conf *tls.Config, opts ...Option) (*Listener, error) {
	port, err := quicnet.Listen(addr, conf, apply(opts).origins)
	if err != nil {
		return nil, err
	}
	l := newListener(port)
	l.ownsPort = true
	return l, nil
}

// Share serves MoQ on the port of a WebTransport listener, with its identity and origins. Serve both listeners.
func Share(ln *webtransport.Listener) *Listener { return newListener((*quicnet.Listener)(ln)) }

// ListenAtRelay takes the clients that ask a relay for the agent at address, and opens no port.
// It proves the identity in conf to the relay, and connects again whenever it must.
//
// The relay can read and forge every message, so it must be one that you trust.
// The server needs [acp.ServerOptions.VerifyProof], because a client's TLS identity ends there.
func ListenAtRelay(relay, address acp.Address, conf *tls.Config, opts ...Option) (*Listener, error) {
	for _, a := range []acp.Address{relay, address} {
		if _, err := acp.ParseAddress(a.String()); err != nil {
			return nil, err
		}
	}
	l, o := newListener(nil), apply(opts)
	l.address = address
	l.sessions.Go(func() {
		var last string
		for pause := minRelayPause; l.awaitSource(); pause = min(2*pause, maxRelayPause) {
			var reached atomic.Bool
			start := time.Now()
			err := l.serveRelay(relay, conf, o.protocol, func() {
				reached.Store(true)
				o.log.Info("serving through the relay", "relay", relay.URI)
			})
			if reached.Load() {
				pause, last, start = minRelayPause, "", time.Now()
			}
			if l.queue.Context().Err() == nil && err.Error() != last {
				last = err.Error()
				o.log.Warn("not serving through the relay, and trying again", "relay", relay.URI, "cause", err)
			}
			select {
			case <-time.After(pause/2 + rand.N(pause/2) - time.Since(start)): // a slow dial counts as the pause
			case <-l.queue.Context().Done():
			}
		}
	})
	return l, nil
}

const minRelayPause, maxRelayPause = 50 * time.Millisecond, 2 * time.Second

// awaitSource reports whether a server has taken the listener, which is still open.
func (l *Listener) awaitSource() bool {
	select {
	case <-l.bound:
	case <-l.queue.Context().Done():
	}
	return l.queue.Context().Err() == nil
}

func (l *Listener) serveRelay(relay acp.Address, conf *tls.Config, p quicnet.Protocol, reached func()) error {
	ctx, cancel := context.WithTimeout(l.queue.Context(), accept.Timeout)
	defer cancel()
	// The connection's window covers every stream, so that dialogs under backpressure block no other.
	windows := quicnet.WithReceiveWindows(tracks.RelayStreamWindow, tracks.RelayStreams*tracks.RelayStreamWindow)
	session, transport, err := dial(ctx, conf, relay, p, tracks.RelayStreams, windows)
	if err != nil {
		return err
	}
	defer session.Close()
	endpoints := transport.Endpoints
	tracks.Expire(session, endpoints)
	// The relay's certificate is never a principal's identity.
	s := &serverSession{Session: session, listener: l, relayed: true, endpoints: acp.Endpoints{Local: endpoints.Local, Signer: endpoints.Signer}}
	authority, ended := tracks.Authority(l.address.URI), make(chan error, 3)
	go func() { ended <- s.serve() }()
	go func() { ended <- s.Announce(l.queue.Context(), tracks.ServerPrefix(authority), nil) }()
	go func() { ended <- s.watch(authority, reached) }()
	err = <-ended
	if refusal, ok := errors.AsType[*wire.RequestError](err); ok {
		return fmt.Errorf("acp: the relay refuses to serve %s: %q", authority, refusal.Reason)
	}
	return err
}

func (l *Listener) serveClient(from *quicnet.Session) {
	l.mu.Lock()
	open := l.queue.Context().Err() == nil
	if open {
		l.sessions.Add(1)
		defer l.sessions.Done()
	}
	l.mu.Unlock()
	defer l.clients.Add(-1)
	if l.clients.Add(1) > tracks.MaxSessions || !open {
		from.Close()
		return
	}
	session, err := tracks.Start(l.queue.Context(), from, moqt.Config{Authority: from.Host, StallTimeout: acp.T2, Streams: tracks.ClientStreams})
	if err != nil {
		return
	}
	defer session.Close()
	defer context.AfterFunc(l.queue.Context(), session.Close)()
	s := &serverSession{Session: session, listener: l, endpoints: from.Endpoints}
	// Like any connection, a session must lead to an authorized request.
	defer time.AfterFunc(acp.T2, func() {
		if !s.isAuthorized.Load() {
			s.Close()
		}
	}).Stop()
	// A client may announce unasked, as ours does, so this request is free to fail.
	go func() { _ = s.watch(tracks.Authority("https://"+s.Authority()), nil) }()
	_ = s.serve()
}

// Bind implements [acp.LogPublisher].
func (l *Listener) Bind(source acp.LogSource) {
	if l.source.Swap(&source) == nil {
		close(l.bound)
	}
}

// logs is for links that the server has accepted, so there is a source.
func (l *Listener) logs() acp.LogSource { return *l.source.Load() }

// Accept implements [acp.Listener].
func (l *Listener) Accept(ctx context.Context) (acp.Conn, error) {
	select {
	case <-l.bound:
		return l.queue.Accept(ctx)
	default:
		return nil, errors.New("acp: a MoQ listener needs the server's logs; a wrapper must pass Bind on to it")
	}
}

// Close ends every MoQ session. It frees the port only if [Listen] opened it.
func (l *Listener) Close() error {
	l.mu.Lock()
	l.queue.Close()
	l.mu.Unlock()
	l.sessions.Wait()
	if l.ownsPort {
		return l.port.Close()
	}
	return nil
}

// Addr returns the UDP address, or nil at a relay.
func (l *Listener) Addr() net.Addr {
	if l.port == nil {
		return nil
	}
	return l.port.Addr()
}

// Address returns what a client needs to reach the agent at path.
// Its host is the one that was listened on, or localhost if that named none.
func (l *Listener) Address(path string) acp.Address {
	if l.port == nil {
		return acp.Address{URI: "https://" + tracks.Authority(l.address.URI) + "/" + strings.TrimPrefix(path, "/"), Agent: l.address.Agent}
	}
	return l.port.Address(path)
}
