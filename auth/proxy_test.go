package auth_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/webtransport"
)

// proxiedListener hides the client's certificate from the server, as a proxy that ends TLS does.
type proxiedListener struct{ acp.Listener }

type proxiedConn struct{ acp.Conn }

func (l proxiedListener) Accept(ctx context.Context) (acp.Conn, error) {
	conn, err := l.Listener.Accept(ctx)
	return proxiedConn{conn}, err
}

func (c proxiedConn) Endpoints() acp.Endpoints { return acp.Endpoints{Local: c.Conn.Endpoints().Local} }

func TestClientWithACertificateBehindAProxy(t *testing.T) {
	agent, alice := auth.Generate(), auth.Generate()
	ln, err := webtransport.Listen("127.0.0.1:0", agent.TLS())
	require.NoError(t, err)
	h := &testServer{address: ln.Address("/")}
	h.Server, err = acp.NewServer(echo, &acp.ServerOptions{
		Store: acp.NewMemoryStore(), Authorize: auth.Allow(alice.Identity()), VerifyProof: jwt.ProofVerifier(nil, h.address.URI),
	})
	require.NoError(t, err)
	defer h.Close()
	go func() { _ = h.Serve(proxiedListener{ln}) }()
	require.Equal(t, "hello", askText(t, h.initiateDialog(t, alice.TLS(), acp.ClientOptions{Prover: alice.Prover()}), "hello"))
}
