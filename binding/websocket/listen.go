//go:build !js

package websocket

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"

	"github.com/coder/websocket"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/stream"
	"github.com/acp/acp/internal/accept"
	"github.com/acp/acp/internal/tlsid"
)

// An Option changes a [Handler] or a [Listener].
type Option func(*Handler)

// WithOrigins lets web pages of these origins, such as "https://app.example.com", connect.
// "*" admits all. Pages of the server's own host name always may.
func WithOrigins(origins ...string) Option {
	return func(h *Handler) { h.origins = append(h.origins, origins...) }
}

// A Handler is both an [http.Handler] and the [acp.Listener] of the WebSockets that it takes.
// It belongs behind TLS, that of a proxy or of your own server. It trusts no certificate and
// no header about the client, so clients authenticate in band.
type Handler struct {
	queue   *accept.Queue
	origins accept.Origins
	conf    *tls.Config // only in a Listener
}

// NewHandler returns a Handler. Mount it at the agent's path, and give it to [acp.Server.Serve].
func NewHandler(opts ...Option) (*Handler, error) {
	h := &Handler{queue: accept.NewQueue()}
	for _, opt := range opts {
		opt(h)
	}
	if err := h.origins.Check(); err != nil {
		return nil, err
	}
	return h, nil
}

// ServeHTTP upgrades the request, and returns once its connection has been accepted.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if h.queue.Context().Err() != nil {
		http.Error(w, "the agent has stopped listening", http.StatusServiceUnavailable)
		return
	}
	if !h.origins.Allow(r.Header.Get("Origin"), r.Host) {
		http.Error(w, "pages of this origin may not connect", http.StatusForbidden)
		return
	}
	var ends acp.Endpoints
	if h.conf != nil {
		ends = tlsid.Endpoints(h.conf, *r.TLS)
		w.Header().Set(headerClient, string(ends.Peer))
	}
	ws, err := websocket.Accept(w, r, &websocket.AcceptOptions{
		Subprotocols:       []string{subprotocol},
		InsecureSkipVerify: true, // of the origin, which was checked above
	})
	if err != nil {
		return // Accept has answered
	}
	if ws.Subprotocol() != subprotocol {
		ws.Close(websocket.StatusProtocolError, "the subprotocol must be "+subprotocol)
		return
	}
	var rw io.ReadWriteCloser = newSocket(ws)
	if h.conf != nil {
		rw = tlsid.MonitorStream(h.conf, *r.TLS, rw)
	}
	h.queue.Offer(stream.Server(rw, ends))
}

// Accept implements [acp.Listener].
func (h *Handler) Accept(ctx context.Context) (acp.Conn, error) { return h.queue.Accept(ctx) }

// Close makes h refuse further requests. Connections that were accepted stay open.
func (h *Handler) Close() error { return h.queue.Close() }

// A Listener is a TCP port with its own TLS. It takes WebSockets at every path.
type Listener struct {
	handler *Handler
	server  *http.Server
	ln      net.Listener
	asked   string
}

// Listen opens a TCP port, such as ":4433". It proves the identity in conf, and checks clients by it.
// A client without a certificate, as a browser is, must then authenticate in band.
func Listen(addr string, conf *tls.Config, opts ...Option) (*Listener, error) {
	if conf == nil {
		return nil, errors.New("acp: a listener needs a TLS configuration")
	}
	h, err := NewHandler(opts...)
	if err != nil {
		return nil, err
	}
	h.conf = conf
	ln, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("acp: %w", err)
	}
	server := &http.Server{
		Handler:        h,
		ReadTimeout:    accept.Timeout, // of the request only: the upgrade clears deadlines
		WriteTimeout:   accept.Timeout,
		MaxHeaderBytes: 32 << 10,
		ErrorLog:       log.New(io.Discard, "", 0),
	}
	alpn := conf.Clone()
	alpn.NextProtos = []string{"http/1.1"}
	go func() {
		h.queue.Fail(server.Serve(tls.NewListener(ln, accept.NewHandshakeLimiter().Apply(tlsid.Server(alpn)))))
	}()
	return &Listener{h, server, ln, addr}, nil
}

// Accept implements [acp.Listener].
func (l *Listener) Accept(ctx context.Context) (acp.Conn, error) { return l.handler.Accept(ctx) }

// Close frees the port. Connections that were accepted stay open.
func (l *Listener) Close() error {
	l.handler.Close()
	defer l.ln.Close() // in case Serve has not begun
	return l.server.Close()
}

// Addr returns the TCP address.
func (l *Listener) Addr() net.Addr { return l.ln.Addr() }

// Address returns what a client needs to reach the agent at path.
// Its host is the one given to [Listen], or localhost if that named none.
func (l *Listener) Address(path string) acp.Address {
	return accept.Address(l.asked, l.Addr(), path, tlsid.Local(l.handler.conf))
}
