// Package quicnet sets up QUIC for the bindings that run on it, so that they dial
// in one way and can share a UDP port.
package quicnet

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/quic-go/webtransport-go"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/accept"
)

// A Protocol is what a session speaks, and how it is chosen.
type Protocol struct {
	Name string // a WebTransport subprotocol, or with Raw an ALPN token
	Raw  bool   // on QUIC itself
}

// The protocols that a [Listener] can serve.
var (
	ACP     = Protocol{}
	MOQT    = Protocol{Name: "moqt-18"}
	RawMOQT = Protocol{Name: MOQT.Name, Raw: true}
)

// A Session is an authenticated QUIC connection that serves one protocol.
type Session struct {
	// QUIC is the connection. On a raw one, call ReleaseStreamCredit for each accepted stream.
	QUIC *quic.Conn
	// Web is the connection's only WebTransport session, or nil if the protocol is raw.
	Web       *webtransport.Session
	Endpoints acp.Endpoints
	// Host is the authority in the request for Web, on the side that listens.
	Host string

	// These are used only on the side that dialled.
	paths    *paths
	isIdle   atomic.Bool
	awaiting chan struct{} // signalled when isIdle becomes false
}

// Close ends the connection and tells the peer.
func (s *Session) Close() error {
	if s.Web == nil {
		return s.QUIC.CloseWithError(0, "")
	}
	return s.QUIC.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "")
}

// closeAfterWebSession closes the connection after its session, once the session's error code has had time to leave.
func (s *Session) closeAfterWebSession() {
	context.AfterFunc(s.Web.Context(), func() {
		select {
		case <-s.QUIC.Context().Done():
		case <-time.After(250 * time.Millisecond):
			s.Close()
		}
	})
}

const (
	idleTimeout = 30 * time.Second
	// A server sends the keep-alives of an idle connection, which costs it half as many wake-ups
	// as to acknowledge those of the client. A client sends one only if the server's is late.
	serverKeepAlivePeriod = clientKeepAlivePeriod - time.Second
	clientKeepAlivePeriod = idleTimeout / 2
	// initialPacketSize is the minimum that QUIC allows. It fits an IP packet of 1280 bytes,
	// and path MTU discovery raises it afterwards.
	initialPacketSize = 1200
)

// An Option changes the QUIC configuration of a listener or a dial.
type Option func(*quic.Config)

// WithReceiveWindows sets fixed flow-control windows, in bytes.
func WithReceiveWindows(stream, connection uint64) Option {
	return func(c *quic.Config) {
		c.InitialStreamReceiveWindow, c.MaxStreamReceiveWindow = stream, stream
		c.InitialConnectionReceiveWindow, c.MaxConnectionReceiveWindow = connection, connection
	}
}

func newConfig(p Protocol, keepAlivePeriod time.Duration, opts []Option) *quic.Config {
	twoWay, oneWay := int64(16), int64(512) // streams that the peer may have open
	if p != ACP {
		twoWay, oneWay = 8192, 4096 // MOQT holds several for each dialog
	}
	config := &quic.Config{
		HandshakeIdleTimeout:  accept.Timeout, // a handshake may wait in the server's queue
		MaxIdleTimeout:        idleTimeout,
		KeepAlivePeriod:       keepAlivePeriod,
		InitialPacketSize:     initialPacketSize,
		MaxIncomingStreams:    twoWay,
		MaxIncomingUniStreams: oneWay,

		// The connection's window is many times a stream's, so that unread assets leave credit for control.
		InitialStreamReceiveWindow:     256 << 10,
		MaxStreamReceiveWindow:         2 << 20,
		InitialConnectionReceiveWindow: 16 << 20,
		MaxConnectionReceiveWindow:     16 << 20,

		EnableDatagrams:                  true,
		EnableStreamResetPartialDelivery: true,
		RequireStreamCreditRelease:       true,
	}
	for _, opt := range opts {
		opt(config)
	}
	return config
}
