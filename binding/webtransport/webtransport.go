// Package webtransport carries ACP over WebTransport, the protocol's first choice.
//
// One session carries many dialogs. Control, each large entry and each asset have streams
// of their own, and progress travels in datagrams, so none of them waits for another.
// A connection survives a change of the client's address.
package webtransport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/quicnet"
	"github.com/acp/acp/internal/streams"
)

// An Option changes a [Binding] or a [Listener].
type Option func(*options)

type options struct {
	noLogRun bool
	origins  []string
}

// WithoutLogRun gives every entry a stream of its own, as with a peer that lacks [acp.LogRun].
func WithoutLogRun() Option { return func(o *options) { o.noLogRun = true } }

// WithOrigins lets web pages of these origins, such as "https://app.example.com", connect
// to a [Listener]. "*" admits all. Pages of the server's own host name always may.
func WithOrigins(origins ...string) Option {
	return func(o *options) { o.origins = append(o.origins, origins...) }
}

func apply(opts []Option) (o options) {
	for _, opt := range opts {
		opt(&o)
	}
	return o
}

func (o options) config(s *quicnet.Session) streams.Config {
	return streams.Config{Endpoints: s.Endpoints, NoLogRun: o.noLogRun}
}

// A Binding is the client's side.
type Binding struct {
	conf     *tls.Config
	options  options
	sessions sync.Map // the open ones, as keys
}

// New returns a Binding that proves the identity in conf, and checks servers by it.
func New(conf *tls.Config, opts ...Option) *Binding {
	return &Binding{conf: conf, options: apply(opts)}
}

// Dial implements [acp.Binding].
func (b *Binding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	s, err := quicnet.Dial(ctx, b.conf, address, quicnet.ACP)
	if err != nil {
		return nil, err
	}
	go s.MonitorLiveness(streams.LivenessProbe[:])
	b.sessions.Store(s, nil)
	context.AfterFunc(s.QUIC.Context(), func() { b.sessions.Delete(s) })
	return streams.Client(ctx, session{s}, b.options.config(s))
}

// Migrate moves every open connection to a new UDP socket. Call it when the device has
// changed networks. Dialogs do not notice, and a connection that cannot move stays where it is.
func (b *Binding) Migrate(ctx context.Context) error {
	var errs []error
	for key := range b.sessions.Range {
		s := key.(*quicnet.Session)
		if err := s.Migrate(ctx); err != nil && s.QUIC.Context().Err() == nil {
			errs = append(errs, fmt.Errorf("acp: moving the connection to %s: %w", s.QUIC.RemoteAddr(), err))
		}
	}
	return errors.Join(errs...)
}

// A Listener is the server's side. It takes sessions at every path.
type Listener quicnet.Listener

// Listen opens a UDP port, such as ":4433". It proves the identity in conf, and checks clients by it.
// A client without a certificate, as a browser is, must then authenticate in band.
func Listen(addr string, conf *tls.Config, opts ...Option) (*Listener, error) {
	o := apply(opts)
	l, err := quicnet.Listen(addr, conf, o.origins)
	if err != nil {
		return nil, err
	}
	l.Handle(quicnet.ACP, func(s *quicnet.Session) { l.Queue().Offer(streams.Server(session{s}, o.config(s))) })
	return (*Listener)(l), nil
}

func (l *Listener) port() *quicnet.Listener { return (*quicnet.Listener)(l) }

// Accept implements [acp.Listener].
func (l *Listener) Accept(ctx context.Context) (acp.Conn, error) { return l.port().Queue().Accept(ctx) }

// Close ends every connection and frees the port.
func (l *Listener) Close() error { return l.port().Close() }

// Addr returns the UDP address.
func (l *Listener) Addr() net.Addr { return l.port().Addr() }

// Address returns what a client needs to reach the agent at path.
// Its host is the one given to [Listen], or localhost if that named none.
func (l *Listener) Address(path string) acp.Address { return l.port().Address(path) }
