package transport

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/acp/acp/internal/wait"
	"github.com/acp/acp/peer/internal/reconnect"
)

// Hole punching. The relay tells each end the address at which it sees the
// other, and joins a stream of each. The host then sends probes, which open its
// NAT to the guest; the guest dials QUIC, which opens its own to the host. If
// that handshake does not finish, the guest uses the joined stream instead.

const probeInterval = 100 * time.Millisecond

// probe starts with a byte that no QUIC packet starts with.
var probe = []byte("\x00acp")

func (g guest) dialThroughRelay(ctx context.Context) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, routeTimeout+handshakeTimeout)
	defer cancel()
	anonymous, err := newTLS(nil) // the relay need not know who the guest is
	if err != nil {
		return nil, err
	}
	sock, err := openSocket(g.link.Relay)
	if err != nil {
		return nil, err
	}
	st, hostAddr, err := sock.sendRequest(ctx, anonymous, "join "+encodeKey(g.link.Key))
	if err != nil {
		sock.close()
		return nil, err
	}
	route := Relayed
	if punched, err := g.punch(ctx, sock, hostAddr); err == nil {
		st.Close()
		st, route = punched, Punched
	}
	st.socket = sock
	return g.upgrade(ctx, st, route)
}

func (g guest) punch(ctx context.Context, sock *socket, hostAddr string) (*stream, error) {
	addr, err := netip.ParseAddrPort(hostAddr)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, routeTimeout)
	defer cancel()
	conn, err := sock.Dial(ctx, net.UDPAddrFromAddrPort(addr), withALPN(g.tls, punchedALPN), quicConfig(-1))
	if err != nil {
		return nil, err
	}
	return openStream(ctx, conn)
}

// useRelay registers the host, and keeps it registered until Close.
func (l *Listener) useRelay(ctx context.Context) error {
	if err := checkAddr(l.link.Relay); err != nil {
		return fmt.Errorf("relay: %w", err)
	}
	sock, err := openSocket(l.link.Relay)
	if err != nil {
		return fmt.Errorf("relay: %w", err)
	}
	punched, err := sock.Listen(withALPN(l.tls, punchedALPN), quicConfig(1))
	if err != nil {
		sock.close()
		return err
	}
	registration, _, err := sock.sendRequest(ctx, l.tls, "host")
	if err != nil {
		sock.close()
		return fmt.Errorf("registering at the relay %s: %w", l.link.Relay, err)
	}
	l.running.Go(func() {
		defer sock.close()
		done := make(chan struct{})
		go func() {
			defer close(done)
			serveQUIC(l.ctx, punched, l.servePunched)
		}()
		l.stayRegistered(sock, registration)
		<-done
	})
	return nil
}

func (l *Listener) servePunched(conn *quic.Conn) {
	if st, err := acceptStream(l.ctx, conn); err == nil {
		st.shared = true
		l.admit(st, Punched)
		st.linger()
	}
}

func (l *Listener) stayRegistered(sock *socket, registration *stream) {
	for delays := reconnect.NewBackoff(); ; {
		registeredAt := time.Now()
		err := l.acceptRelayed(sock, registration.conn)
		registration.Close()
		if time.Since(registeredAt) > reconnect.MaxDelay {
			delays.Reset()
		}
		for err != nil {
			if l.ctx.Err() == nil {
				l.log.Warn("no relay; trying again", "relay", l.link.Relay, "error", err)
			}
			if !wait.For(l.ctx, delays.NextBackOff()) {
				return
			}
			registration, _, err = sock.sendRequest(l.ctx, l.tls, "host")
		}
	}
}

// acceptRelayed serves the guests that the relay brings, until it is lost.
func (l *Listener) acceptRelayed(sock *socket, relay *quic.Conn) error {
	for {
		s, err := relay.AcceptStream(l.ctx)
		if err != nil {
			return err
		}
		l.running.Go(func() {
			st := &stream{Stream: s, conn: relay, shared: true}
			line, _ := readLine(st)
			guestAddr, err := netip.ParseAddrPort(line)
			if err != nil {
				st.Close()
				return
			}
			l.admit(st, Relayed)
			// The guest closes this stream as soon as it has punched through.
			ctx, cancel := context.WithTimeout(s.Context(), routeTimeout)
			defer cancel()
			for more := true; more; more = wait.For(ctx, probeInterval) {
				_, _ = sock.WriteTo(probe, net.UDPAddrFromAddrPort(guestAddr))
			}
		})
	}
}
