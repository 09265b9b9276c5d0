//go:build !js

package stream

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/accept"
	"github.com/acp/acp/internal/tlsid"
)

// ClientTLS returns a Dialer that runs TLS on the connections of dial, proves the identity
// in conf, and checks the server's as the other bindings do.
func ClientTLS(conf *tls.Config, dial func(context.Context, acp.Address) (net.Conn, error)) Dialer {
	return func(ctx context.Context, address acp.Address) (io.ReadWriteCloser, acp.Endpoints, error) {
		conn, err := dial(ctx, address)
		if err != nil {
			return nil, acp.Endpoints{}, err
		}
		return handshakeTLS(ctx, tls.Client(conn, tlsid.Client(conf, address)), conf)
	}
}

// ServerTLS returns the Handshake that answers [ClientTLS].
func ServerTLS(conf *tls.Config) Handshake {
	checked := tlsid.Server(conf)
	checked.SessionTicketsDisabled = true // writing one would block on a pipe that nobody reads yet
	checked = accept.NewHandshakeLimiter().Apply(checked)
	return func(ctx context.Context, conn net.Conn) (io.ReadWriteCloser, acp.Endpoints, error) {
		return handshakeTLS(ctx, tls.Server(conn, checked), conf)
	}
}

func handshakeTLS(ctx context.Context, conn *tls.Conn, conf *tls.Config) (io.ReadWriteCloser, acp.Endpoints, error) {
	if err := conn.HandshakeContext(ctx); err != nil {
		conn.Close()
		return nil, acp.Endpoints{}, fmt.Errorf("acp: TLS handshake: %w", err)
	}
	state := conn.ConnectionState()
	return tlsid.MonitorStream(conf, state, noAlertConn{conn}), tlsid.Endpoints(conf, state), nil
}

// A noAlertConn closes without TLS's alert, which can wait for seconds on a
// peer that does not read. The frames above it show where each stream ends.
type noAlertConn struct{ *tls.Conn }

func (c noAlertConn) Close() error { return c.NetConn().Close() }
