// Package moq carries ACP over Media over QUIC Transport, draft 18, on native QUIC or WebTransport.
//
// A dialog's log is a track with one entry in each group, so a relay can cache it and serve
// many readers from one subscription. Package [github.com/acp/acp/binding/moq/relay] is such a relay.
package moq

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/url"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
	"github.com/acp/acp/internal/quicnet"
)

// An Option changes a [Binding] or a [Listener].
type Option func(*options)

type options struct {
	protocol quicnet.Protocol
	relay    *acp.Address
	origins  []string
	log      *slog.Logger
}

// OverWebTransport makes [New] and [ListenAtRelay] dial WebTransport, not native QUIC. A port accepts both.
func OverWebTransport() Option { return func(o *options) { o.protocol = quicnet.MOQT } }

// ThroughRelay makes a [Binding] reach every agent through a relay, whose identity is in the address.
// The relay can read and forge every message, so it must be one that you trust.
// The client needs [acp.ClientOptions.Prover], because its TLS identity ends there.
func ThroughRelay(relay acp.Address) Option { return func(o *options) { o.relay = &relay } }

// WithOrigins lets web pages of these origins, such as "https://app.example.com", connect
// to the port of [Listen]. "*" admits all. Pages of the server's own host name always may.
func WithOrigins(origins ...string) Option {
	return func(o *options) { o.origins = append(o.origins, origins...) }
}

// WithLogger has [ListenAtRelay] report when it reaches the relay, and why it does not.
func WithLogger(log *slog.Logger) Option { return func(o *options) { o.log = log } }

func apply(opts []Option) options {
	o := options{protocol: quicnet.RawMOQT}
	for _, opt := range opts {
		opt(&o)
	}
	if o.log == nil {
		o.log = slog.New(slog.DiscardHandler)
	}
	return o
}

// probeSize makes a liveness probe large enough for a stateless reset in response.
const probeSize = 64

// dial begins a session with a server or a relay.
func dial(ctx context.Context, conf *tls.Config, address acp.Address, p quicnet.Protocol, streams int, opts ...quicnet.Option) (*moqt.Session, *quicnet.Session, error) {
	u, err := url.Parse(address.URI)
	if err != nil {
		return nil, nil, fmt.Errorf("acp: %w", err)
	}
	transport, err := quicnet.Dial(ctx, conf, address, p, opts...)
	if err != nil {
		return nil, nil, err
	}
	session, err := tracks.Start(ctx, transport, moqt.Config{Client: true, Authority: u.Host, Path: u.EscapedPath(), StallTimeout: acp.T2, Streams: streams})
	if err != nil {
		return nil, nil, fmt.Errorf("acp: %s began no MoQ session: %w", u.Host, err)
	}
	go transport.MonitorLiveness(wire.NewPaddingDatagram(probeSize))
	return session, transport, nil
}
