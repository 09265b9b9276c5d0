//go:build !js

package stream_test

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/stream"
)

func setup(t *testing.T) (acp.Binding, acp.Listener, acp.Address) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	agent := auth.Generate()
	dialer := stream.ClientTLS(auth.Generate().TLS(), func(ctx context.Context, _ acp.Address) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", ln.Addr().String())
	})
	return dialer, stream.Listen(ln, stream.ServerTLS(agent.TLS())), acp.Address{URI: "https://localhost/agent", Agent: agent.Identity()}
}

func TestConn(t *testing.T) { acptest.TestConn(t, setup) }

func TestBinding(t *testing.T) { acptest.TestBinding(t, setup) }
