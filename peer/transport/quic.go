package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/acp/acp/internal/wait"
)

const (
	relayALPN   = "acp-peer-relay/1"
	punchedALPN = "acp-peer/1"
	maxLine     = 256
)

// quicConfig lets the other end open so many streams.
func quicConfig(streams int64) *quic.Config {
	return &quic.Config{
		InitialPacketSize:          1200, // fits the minimum MTU of IPv6
		MaxIncomingStreams:         streams,
		MaxIncomingUniStreams:      -1,
		MaxConnectionReceiveWindow: 8 << 20,
		KeepAlivePeriod:            10 * time.Second, // also holds the NAT's mapping open
	}
}

type releaseHandshakeKey struct{}

// newQUICTransport returns a transport that refuses connections while maxHandshakes are in progress.
func newQUICTransport(udp net.PacketConn) *quic.Transport {
	slots := semaphore.NewWeighted(maxHandshakes)
	// A spoofed source holds its slot for the 5 s handshake timeout. At this rate they cannot hold all.
	unverified := rate.NewLimiter(maxHandshakes/16, maxHandshakes/4)
	return &quic.Transport{
		Conn:                udp,
		VerifySourceAddress: func(net.Addr) bool { return !unverified.Allow() },
		ConnContext: func(ctx context.Context, _ *quic.ClientInfo) (context.Context, error) {
			if !slots.TryAcquire(1) {
				return nil, fmt.Errorf("%d handshakes are in progress", maxHandshakes)
			}
			release := sync.OnceFunc(func() { slots.Release(1) })
			context.AfterFunc(ctx, release)
			return context.WithValue(ctx, releaseHandshakeKey{}, release), nil
		},
	}
}

// acceptQUIC returns the next connection of a listener from [newQUICTransport].
func acceptQUIC(ctx context.Context, ln *quic.Listener) (*quic.Conn, error) {
	conn, err := ln.Accept(ctx)
	if err == nil {
		conn.Context().Value(releaseHandshakeKey{}).(func())()
	}
	return conn, err
}

// A socket is the one UDP port on which an end talks both to the relay and to
// the other end, so that the address the relay sees is the one to punch.
type socket struct {
	*quic.Transport
	relay *net.UDPAddr
}

func openSocket(relay string) (*socket, error) {
	addr, err := net.ResolveUDPAddr("udp", relay)
	if err != nil {
		return nil, err
	}
	local := &net.UDPAddr{}
	if addr.IP.IsLoopback() {
		local.IP = addr.IP
	}
	udp, err := net.ListenUDP("udp", local)
	if err != nil {
		return nil, err
	}
	return &socket{newQUICTransport(udp), addr}, nil
}

func (s *socket) close() {
	s.Close()
	s.Conn.Close()
}

// sendRequest makes a request of the relay, on a connection of its own. The relay's
// key is not checked, since nothing that it says is trusted.
func (s *socket) sendRequest(ctx context.Context, config *tls.Config, request string) (_ *stream, answer string, err error) {
	conn, err := s.Dial(ctx, s.relay, withALPN(config, relayALPN), quicConfig(maxCircuits))
	if err != nil {
		return nil, "", err
	}
	st, err := openStream(ctx, conn)
	if err != nil {
		return nil, "", err
	}
	defer context.AfterFunc(ctx, func() { st.Close() })()
	if err = writeLine(st, request); err == nil {
		answer, err = readLine(st)
	}
	if err != nil {
		st.Close()
		if refusal, ok := errors.AsType[*quic.ApplicationError](err); ok && refusal.Remote {
			err = fmt.Errorf("refused: %q", refusal.ErrorMessage)
		}
		return nil, "", err
	}
	return st, answer, nil
}

// A stream is a QUIC stream as a net.Conn.
type stream struct {
	*quic.Stream
	conn   *quic.Conn
	shared bool    // conn outlives this stream
	socket *socket // if not nil, it exists for this stream alone
}

// openStream returns the only stream of conn, or closes conn.
func openStream(ctx context.Context, conn *quic.Conn) (*stream, error) {
	s, err := conn.OpenStreamSync(ctx)
	if err != nil {
		closeQUIC(conn, "")
		return nil, err
	}
	return &stream{Stream: s, conn: conn}, nil
}

// acceptStream is openStream for the other end.
func acceptStream(ctx context.Context, conn *quic.Conn) (*stream, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	s, err := conn.AcceptStream(ctx)
	if err != nil {
		closeQUIC(conn, "")
		return nil, err
	}
	return &stream{Stream: s, conn: conn}, nil
}

func (s *stream) LocalAddr() net.Addr  { return s.conn.LocalAddr() }
func (s *stream) RemoteAddr() net.Addr { return s.conn.RemoteAddr() }

func (s *stream) Close() error {
	if s.shared {
		s.CancelRead(0)
		_ = s.SetWriteDeadline(time.Now()) // frees a blocked Write
		return s.Stream.Close()
	}
	closeQUIC(s.conn, "")
	if s.socket != nil {
		s.socket.close()
	}
	return nil
}

// linger returns once s is closed and the other end has had time to read the rest.
func (s *stream) linger() {
	<-s.Context().Done()
	wait.For(s.conn.Context(), routeTimeout)
}

func closeQUIC(conn *quic.Conn, why string) { _ = conn.CloseWithError(0, why) }

func writeLine(w io.Writer, line string) error {
	_, err := io.WriteString(w, line+"\n")
	return err
}

// readLine reads no byte past the line, since what follows is another protocol's.
func readLine(s *stream) (string, error) {
	_ = s.SetReadDeadline(time.Now().Add(handshakeTimeout))
	defer func() { _ = s.SetReadDeadline(time.Time{}) }()
	var line strings.Builder
	for b := make([]byte, 1); line.Len() < maxLine; line.Write(b) {
		if _, err := io.ReadFull(s, b); err != nil {
			return "", err
		}
		if b[0] == '\n' {
			return line.String(), nil
		}
	}
	return "", errors.New("line too long")
}
