package quicnet

import (
	"context"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/quic-go/webtransport-go"
	"golang.org/x/time/rate"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/accept"
	"github.com/acp/acp/internal/tlsid"
)

const (
	// Past so many handshakes a second, a client must first show that its address is its own.
	maxUnverifiedHandshakeRate = 200
	retryPeriod                = 5 * time.Second
	// quic-go refuses a finished handshake if 32 wait to be accepted, which one
	// goroutine cannot prevent while many others are runnable.
	acceptorCount = 64
	// unlimited is the value of each WebTransport session limit, since QUIC's own limits apply.
	unlimited = 1 << 60
)

// A Listener is a UDP port. It passes each session to the handler of its protocol.
type Listener struct {
	queue         *accept.Queue
	limiter       *accept.HandshakeLimiter
	requestedAddr string
	conf          *tls.Config
	options       []Option
	socket        socket
	web           *webtransport.Server
	handlers      sync.Map // Protocol to func(*Session)
	serving       sync.WaitGroup
	close         func() error
}

// setupKey is the context key of the timer that ends a connection on which no session begins.
type setupKey struct{}

// Listen opens a UDP port. conf is as the user gave it.
func Listen(addr string, conf *tls.Config, origins accept.Origins, opts ...Option) (*Listener, error) {
	if conf == nil {
		return nil, errors.New("acp: a listener needs a TLS configuration")
	}
	if err := origins.Check(); err != nil {
		return nil, err
	}
	sock, err := openSocket(addr)
	if err != nil {
		return nil, fmt.Errorf("acp: %w", err)
	}
	sock.StatelessResetKey = deriveResetKey(conf, sock.Conn.LocalAddr())
	sock.VerifySourceAddress = newRetryPolicy()
	alpn := conf.Clone()
	alpn.NextProtos = []string{http3.NextProtoH3, RawMOQT.Name}
	l := &Listener{queue: accept.NewQueue(), limiter: accept.NewHandshakeLimiter(), requestedAddr: addr, conf: conf, options: opts, socket: sock}
	ln, err := sock.Listen(l.limiter.Apply(tlsid.Server(alpn)), &quic.Config{GetConfigForClient: l.config})
	if err != nil {
		sock.Close()
		return nil, fmt.Errorf("acp: %w", err)
	}
	l.web = &webtransport.Server{
		H3:                   &http3.Server{Handler: http.HandlerFunc(l.upgrade), MaxHeaderBytes: 8 << 10, ConnContext: awaitSession},
		ApplicationProtocols: []string{MOQT.Name},
		// A server that allows several sessions must send these three settings.
		Config:      &webtransport.Config{MaxIncomingStreams: unlimited, MaxIncomingUniStreams: unlimited, MaxIncomingData: unlimited},
		CheckOrigin: func(r *http.Request) bool { return origins.Allow(r.Header.Get("Origin"), r.Host) },
	}
	l.close = sync.OnceValue(func() error {
		l.queue.Close()
		l.serving.Wait() // until each peer has been told
		l.web.Close()
		return sock.Close()
	})
	for range acceptorCount {
		l.serving.Go(func() {
			defer ln.Close()
			for {
				conn, err := ln.Accept(l.queue.Context())
				if err != nil {
					l.queue.Fail(err)
					return
				}
				l.serving.Go(func() { l.serve(conn) })
			}
		})
	}
	return l, nil
}

// newRetryPolicy returns the function that says whether a client must prove its address.
// quic-go calls it on one goroutine. Past the rate, all clients must for retryPeriod: admitting
// some would also admit their packets from before a Retry, each as a second handshake.
func newRetryPolicy() func(net.Addr) bool {
	limiter := rate.NewLimiter(maxUnverifiedHandshakeRate, maxUnverifiedHandshakeRate)
	var retryUntil time.Time
	return func(net.Addr) bool {
		if !limiter.Allow() {
			retryUntil = time.Now().Add(retryPeriod)
		}
		return time.Now().Before(retryUntil)
	}
}

// deriveResetKey returns a key that is the same after a restart, so that the new process can
// tell the clients of the old one at their first packet. It differs between replicas,
// for otherwise one of them could be made to end the connections of another.
func deriveResetKey(conf *tls.Config, addr net.Addr) *quic.StatelessResetKey {
	secret := []byte(rand.Text()) // for a private key that cannot be read, or that rotates
	var cert *tls.Certificate
	if len(conf.Certificates) > 0 {
		cert = &conf.Certificates[0]
	} else if conf.GetClientCertificate != nil { // where auth.ForBrowsers leaves the identity
		cert, _ = conf.GetClientCertificate(new(tls.CertificateRequestInfo))
	}
	if cert != nil {
		if der, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey); err == nil {
			secret = der
		}
	}
	host, _ := os.Hostname()
	key, err := hkdf.Key(sha256.New, secret, nil, "ACP stateless reset "+host+" "+addr.String(), len(quic.StatelessResetKey{}))
	if err != nil {
		return nil
	}
	return (*quic.StatelessResetKey)(key)
}

// Handle has each new session of a protocol passed to handler, in a goroutine of its own.
// The session outlives that call. A nil handler refuses the protocol again.
func (l *Listener) Handle(p Protocol, handler func(*Session)) { l.handlers.Store(p, handler) }

func (l *Listener) handler(p Protocol) func(*Session) {
	stored, _ := l.handlers.Load(p)
	handler, _ := stored.(func(*Session))
	return handler
}

// config is chosen before a connection names its protocol, so it suits all that are served.
func (l *Listener) config(*quic.ClientInfo) (*quic.Config, error) {
	if l.limiter.IsFull() {
		return nil, accept.ErrOverloaded // CONNECTION_REFUSED, before any state is allocated
	}
	if l.handler(MOQT) != nil || l.handler(RawMOQT) != nil {
		return newConfig(MOQT, serverKeepAlivePeriod, l.options), nil
	}
	return newConfig(ACP, serverKeepAlivePeriod, l.options), nil
}

func (l *Listener) dispatch(p Protocol, s *Session) {
	handler := l.handler(p)
	if handler == nil {
		s.Close()
		return
	}
	s.Endpoints = tlsid.Endpoints(l.conf, s.QUIC.ConnectionState().TLS)
	context.AfterFunc(s.QUIC.Context(), tlsid.MonitorTrust(l.conf, s.QUIC.ConnectionState().TLS, func() { s.Close() }))
	go handler(s)
}

// serve returns when the connection has ended, or has been told that the listener has.
func (l *Listener) serve(conn *quic.Conn) {
	closeConn := func() { _ = conn.CloseWithError(0, "the server stopped listening") }
	defer context.AfterFunc(l.queue.Context(), closeConn)()
	if alpn := conn.ConnectionState().TLS.NegotiatedProtocol; alpn != http3.NextProtoH3 {
		l.dispatch(Protocol{Name: alpn, Raw: true}, &Session{QUIC: conn})
	} else {
		_ = l.web.ServeQUICConn(conn)
	}
	<-conn.Context().Done()
}

type pendingSession struct {
	conn  *quic.Conn
	timer *time.Timer
}

func awaitSession(ctx context.Context, conn *quic.Conn) context.Context {
	timer := time.AfterFunc(accept.Timeout, func() { _ = conn.CloseWithError(0, "no WebTransport session began") })
	context.AfterFunc(conn.Context(), func() { timer.Stop() })
	return context.WithValue(ctx, setupKey{}, pendingSession{conn, timer})
}

func (l *Listener) upgrade(w http.ResponseWriter, r *http.Request) {
	if !l.web.CheckOrigin(r) {
		http.Error(w, "pages of this origin may not connect", http.StatusForbidden)
		return
	}
	web, err := l.web.Upgrade(w, r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	p := r.Context().Value(setupKey{}).(pendingSession)
	p.timer.Stop()
	s := &Session{QUIC: p.conn, Web: web, Host: r.Host}
	s.closeAfterWebSession()
	l.dispatch(Protocol{Name: web.SessionState().ApplicationProtocol}, s)
}

// Queue returns the queue that ends with the listener.
func (l *Listener) Queue() *accept.Queue { return l.queue }

// Addr returns the UDP address.
func (l *Listener) Addr() net.Addr { return l.socket.Conn.LocalAddr() }

// Address returns the address of the agent at path.
func (l *Listener) Address(path string) acp.Address {
	return accept.Address(l.requestedAddr, l.Addr(), path, tlsid.Local(l.conf))
}

// Close ends every connection and frees the port.
func (l *Listener) Close() error { return l.close() }
