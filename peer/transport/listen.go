package transport

import (
	"bufio"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/accept"
	"github.com/acp/acp/internal/wait"
)

const (
	maxConns      = 1024 // of one listener or relay, in any state
	maxHandshakes = 128  // TLS handshakes in progress, at one listener or relay
	maxHeader     = 16 << 10
)

// ListenOptions configure a host. The zero value is ready to use.
type ListenOptions struct {
	// Key and Token make up the link. Each is new by default; give the same
	// again to keep a link good across a restart.
	Key   ed25519.PrivateKey
	Token string
	// Advertise is the HOST:PORT to put in the link, if it is not the one
	// listened on, as behind a forwarded port.
	Advertise string
	// Relay is the HOST:PORT of a [Relay] to be reachable through.
	Relay string
	// AllowPlaintext admits guests on other machines that do not encrypt.
	AllowPlaintext bool
	// Logger records refused guests and a lost relay.
	Logger *slog.Logger
}

// A Listener accepts the guests that hold its link.
type Listener struct {
	link           Link
	tls            *tls.Config
	allowPlaintext bool
	log            *slog.Logger

	ctx     context.Context
	running sync.WaitGroup
	tcp     net.Listener
	tunnels sync.Map // the *tunnel of each ID

	connSlots, handshakeSlots *semaphore.Weighted

	secured  *accept.QueueOf[net.Conn] // for the HTTP server
	upgraded *accept.QueueOf[*Conn]    // for Accept
}

// Listen listens on the TCP address addr, and registers at the relay if opts
// name one. The context bounds only this call.
func Listen(ctx context.Context, addr string, opts *ListenOptions) (*Listener, error) {
	opts = cmp.Or(opts, &ListenOptions{})
	config, err := newTLS(opts.Key)
	if err != nil {
		return nil, err
	}
	tcp, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	l := newListener(tcp, config, opts)
	l.link.Addr = cmp.Or(l.link.Addr, getReachableAddr(l.tcp.Addr().(*net.TCPAddr)))
	err = errors.Join(checkAddr(l.link.Addr), checkToken(l.link.Token))
	if err == nil && opts.Relay != "" {
		err = l.useRelay(ctx)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	l.serve()
	return l, nil
}

func newListener(tcp net.Listener, config *tls.Config, opts *ListenOptions) *Listener {
	l := &Listener{
		link:           Link{Addr: opts.Advertise, Token: cmp.Or(opts.Token, NewToken()), Key: getOwnKey(config), Relay: opts.Relay},
		tls:            config,
		allowPlaintext: opts.AllowPlaintext,
		log:            cmp.Or(opts.Logger, slog.New(slog.DiscardHandler)),
		tcp:            tcp,
		connSlots:      semaphore.NewWeighted(maxConns),
		handshakeSlots: semaphore.NewWeighted(maxHandshakes),
		secured:        accept.NewQueueOf[net.Conn](),
		upgraded:       accept.NewQueueOf[*Conn](),
	}
	l.ctx = l.upgraded.Context()
	return l
}

func (l *Listener) serve() {
	mux := http.NewServeMux()
	mux.HandleFunc("/", l.upgrade)
	l.registerTunnelRoutes(mux)
	server := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: handshakeTimeout,
		ReadTimeout:       handshakeTimeout,
		MaxHeaderBytes:    maxHeader,
		ErrorLog:          slog.NewLogLogger(l.log.Handler(), slog.LevelDebug),
		ConnContext:       withConn,
	}
	l.running.Go(func() {
		_ = server.Serve(securedListener{l}) // until Close
		server.Close()
	})
	l.running.Go(l.acceptTCP)
}

// Link returns what a guest needs to connect.
func (l *Listener) Link() Link { return l.link }

// Addr returns the TCP address listened on.
func (l *Listener) Addr() net.Addr { return l.tcp.Addr() }

// Accept returns the next guest that showed the token. After Close it returns
// [net.ErrClosed]. A guest that is not accepted within 10 seconds is disconnected.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) { return l.upgraded.Accept(ctx) }

// Close stops listening. All connections but the direct ones end with it.
func (l *Listener) Close() error {
	l.upgraded.Close()
	l.secured.Close()
	err := l.tcp.Close()
	l.running.Wait()
	return err
}

func (l *Listener) acceptTCP() {
	for l.ctx.Err() == nil {
		c, err := l.tcp.Accept()
		if err == nil {
			l.admit(c, Direct)
		} else if wait.For(l.ctx, 100*time.Millisecond) { // for example, out of file descriptors
			l.log.Warn("cannot accept a guest", "error", err)
		}
	}
}

// admit takes a byte stream from any route through to the HTTP server.
func (l *Listener) admit(c net.Conn, route Route) {
	if !l.connSlots.TryAcquire(1) {
		l.log.Warn("guest refused: too many connections", "limit", maxConns)
		c.Close()
		return
	}
	l.running.Go(func() {
		w := &batchingConn{Conn: c, route: route, closed: sync.OnceFunc(func() { l.connSlots.Release(1) })}
		if err := l.secure(w); err != nil {
			l.log.Debug("no handshake", "guest", c.RemoteAddr(), "error", err)
			w.Close()
			return
		}
		l.secured.Offer(w)
	})
}

// secure runs the TLS handshake if the guest opens with one.
func (l *Listener) secure(w *batchingConn) error {
	const tlsHandshake = 22 // the type of the first record

	ctx, cancel := context.WithTimeout(l.ctx, handshakeTimeout)
	defer cancel()
	raw := peekableConn{w.Conn, bufio.NewReaderSize(w.Conn, 16)}
	defer context.AfterFunc(ctx, func() { raw.Close() })()
	w.Conn = raw
	if first, err := raw.r.Peek(1); err != nil || first[0] != tlsHandshake {
		return err
	}
	if err := l.handshakeSlots.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("%d handshakes are in progress: %w", maxHandshakes, err)
	}
	defer l.handshakeSlots.Release(1)
	secured := tls.Server(raw, l.tls)
	if err := secured.Handshake(); err != nil {
		return err
	}
	w.Conn, w.key = secured, getPeerKey(secured.ConnectionState())
	return nil
}

// upgrade checks the token and opens the WebSocket.
func (l *Listener) upgrade(rw http.ResponseWriter, r *http.Request) {
	w := r.Context().Value(connKey{}).(*batchingConn)
	refuse := func(status int, why error) {
		l.log.Warn("guest refused", "guest", r.RemoteAddr, "error", why)
		rw.Header().Set("Connection", "close")
		http.Error(rw, why.Error(), status)
	}
	switch token := strings.Trim(r.URL.Path, "/"); {
	case w.key == nil && !l.allowPlaintext && !isLocal(w):
		refuse(http.StatusUpgradeRequired, ErrPlaintext)
		return
	case subtle.ConstantTimeCompare([]byte(token), []byte(l.link.Token)) != 1:
		refuse(http.StatusUnauthorized, ErrBadToken)
		return
	case r.Header.Get("Origin") != "":
		refuse(http.StatusForbidden, errors.New("web pages may not connect"))
		return
	}
	ws, err := websocket.Accept(rw, r, nil)
	if err != nil {
		return // Accept has answered
	}
	l.upgraded.Offer(newConn(ws, w))
}

type connKey struct{}

func withConn(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, c)
}

// securedListener shows the secured wires to an http.Server.
type securedListener struct{ *Listener }

func (s securedListener) Close() error { return nil }

func (s securedListener) Accept() (net.Conn, error) { return s.secured.Accept(context.Background()) }

type peekableConn struct {
	net.Conn
	r *bufio.Reader
}

func (p peekableConn) Read(b []byte) (int, error) { return p.r.Read(b) }

// getReachableAddr returns addr, with an address of this machine in place of a wildcard.
func getReachableAddr(addr *net.TCPAddr) string {
	if !addr.IP.IsUnspecified() {
		return addr.String()
	}
	own, _ := net.InterfaceAddrs()
	for _, a := range own {
		if n, ok := a.(*net.IPNet); ok && n.IP.To4() != nil && n.IP.IsGlobalUnicast() {
			return net.JoinHostPort(n.IP.String(), strconv.Itoa(addr.Port))
		}
	}
	return fmt.Sprintf("127.0.0.1:%d", addr.Port)
}
