package quicnet

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/quic-go/webtransport-go"
	"golang.org/x/sync/semaphore"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/race"
	"github.com/acp/acp/internal/tlsid"
)

const (
	nextAddressDelay = 250 * time.Millisecond // a host's addresses are tried this far apart
	// QUIC retransmits the first packet after 0.2, 0.6, 1.4, 3 and 6.2 s. A handshake is replaced if a
	// version query after reachabilityCheckTime is not answered, so a restarted server is found within 1.6 s.
	reachabilityCheckTime = 3 * time.Second
	versionQueryTimeout   = time.Second
	maxHandshakeAttempts  = 3
	// A handshake that takes longer than slowHandshakeTime is checked with a version query.
	slowHandshakeTime = 50 * time.Millisecond

	badCertificate = 0x100 + 42 // the TLS alert, as a QUIC error code
)

// Dial connects to an agent and authenticates it. conf is as the user gave it.
// The context bounds only the dialling.
func Dial(ctx context.Context, conf *tls.Config, address acp.Address, p Protocol, opts ...Option) (*Session, error) {
	u, err := url.Parse(address.URI)
	if err != nil {
		return nil, fmt.Errorf("acp: %w", err)
	}
	s, err := dial(ctx, conf, newConfig(p, clientKeepAlivePeriod, opts), address, u, p)
	if e, ok := errors.AsType[*quic.TransportError](err); ok && e.Remote && e.ErrorCode == badCertificate {
		err = fmt.Errorf("%w: the server refuses our certificate: %w", acp.ErrIdentity, err)
	}
	if err != nil {
		return nil, fmt.Errorf("over QUIC: %w", err)
	}
	return s, nil
}

func dial(ctx context.Context, conf *tls.Config, quicConfig *quic.Config, address acp.Address, u *url.URL, p Protocol) (*Session, error) {
	port, err := net.DefaultResolver.LookupPort(ctx, "udp", cmp.Or(u.Port(), "443"))
	if err != nil {
		return nil, err
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", u.Hostname())
	if err != nil {
		return nil, err
	}
	checked := tlsid.Client(conf, address)
	checked.ServerName = cmp.Or(checked.ServerName, u.Hostname())
	checked.NextProtos = []string{http3.NextProtoH3}
	if p.Raw {
		checked.NextProtos = []string{p.Name}
	}
	isIdentity := func(err error) bool { return errors.Is(err, acp.ErrIdentity) }
	s, err := race.First(ctx, len(ips), nextAddressDelay, isIdentity, func(ctx context.Context, i int) (*Session, error) {
		return connect(ctx, net.UDPAddrFromAddrPort(netip.AddrPortFrom(ips[i].Unmap(), uint16(port))), checked, quicConfig)
	})
	if err != nil {
		return nil, err
	}
	s.Endpoints = tlsid.Endpoints(conf, s.QUIC.ConnectionState().TLS)
	if !p.Raw {
		if err := s.upgrade(ctx, address.URI, p); err != nil {
			s.Close()
			return nil, err
		}
	}
	context.AfterFunc(s.QUIC.Context(), tlsid.MonitorTrust(conf, s.QUIC.ConnectionState().TLS, func() { s.Close() }))
	return s, nil
}

// connect makes a QUIC connection, with one handshake in flight at a time.
func connect(ctx context.Context, server net.Addr, conf *tls.Config, quicConfig *quic.Config) (*Session, error) {
	release, err := race.AcquireDialSlot(ctx, "udp "+server.String())
	if err != nil {
		return nil, err
	}
	defer release()
	// A server that is slow but reachable must not get a second handshake by another route.
	if postpone := race.GetPostponeFunc(ctx); postpone != nil {
		defer time.AfterFunc(slowHandshakeTime, func() {
			if answersVersionQuery(ctx, server, versionQueryTimeout) {
				postpone()
			}
		}).Stop()
	}
	for attempt := 1; ; attempt++ {
		s, err := runHandshake(ctx, server, conf, quicConfig)
		if timeout, ok := errors.AsType[net.Error](err); !ok || !timeout.Timeout() {
			return s, err
		}
		if ctx.Err() != nil || attempt == maxHandshakeAttempts {
			return nil, fmt.Errorf("no answer (is the server running, and does the network pass UDP?): %w", cmp.Or(ctx.Err(), err))
		}
	}
}

// runHandshake dials on a new socket, which is closed with the connection.
func runHandshake(ctx context.Context, server net.Addr, conf *tls.Config, quicConfig *quic.Config) (*Session, error) {
	sock, err := openSocket(":0")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(reachabilityCheckTime, func() {
		if !answersVersionQuery(ctx, server, versionQueryTimeout) {
			cancel(os.ErrDeadlineExceeded)
		}
	}).Stop()
	conn, err := sock.Dial(ctx, server, conf, quicConfig)
	if err != nil {
		sock.Close()
		return nil, err
	}
	context.AfterFunc(conn.Context(), func() { sock.Close() })
	return &Session{QUIC: conn, paths: &paths{busy: semaphore.NewWeighted(1)}, awaiting: make(chan struct{}, 1)}, nil
}

// upgrade begins the WebTransport session.
func (s *Session) upgrade(ctx context.Context, uri string, p Protocol) error {
	var transport webtransport.Transport
	if p.Name != "" {
		transport.ApplicationProtocols = []string{p.Name}
	}
	client, err := transport.NewClientConn(s.QUIC)
	if err != nil {
		return err
	}
	defer transport.Close()
	stop := context.AfterFunc(ctx, func() { s.Close() }) // the wait for the response ignores ctx
	_, web, err := client.Dial(ctx, uri, nil)
	switch {
	case !stop():
		return fmt.Errorf("the server took the handshake, but began no WebTransport session: %w", context.Cause(ctx))
	case err != nil:
		return err
	case web.SessionState().ApplicationProtocol != p.Name:
		return fmt.Errorf("the server does not speak %s", p.Name)
	}
	s.Web = web
	s.closeAfterWebSession()
	return nil
}
