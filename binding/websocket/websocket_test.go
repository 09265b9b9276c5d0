//go:build !js

package websocket_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	coder "github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/websocket"
	bt "github.com/acp/acp/internal/bindingtest"
)

func listen(t testing.TB, opts ...websocket.Option) *websocket.Listener {
	ln, err := websocket.Listen("127.0.0.1:0", auth.Generate().TLS(), opts...)
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func setup(t *testing.T) (acp.Binding, acp.Listener, acp.Address) {
	ln := listen(t)
	return websocket.New(auth.Generate().TLS()), ln, ln.Address("/agent")
}

func TestConn(t *testing.T) { acptest.TestConn(t, setup) }

func TestBinding(t *testing.T) { acptest.TestBinding(t, setup) }

func BenchmarkBinding(b *testing.B) {
	bt.Benchmark(b, func(b *testing.B) (acp.Binding, acp.Listener, acp.Address) {
		ln := listen(b)
		return websocket.New(auth.Generate().TLS()), ln, ln.Address("/agent")
	})
}

func TestHandlerChecksRequests(t *testing.T) {
	_, err := websocket.NewHandler(websocket.WithOrigins("app.example.com"))
	require.ErrorContains(t, err, "not an origin")
	handler, err := websocket.NewHandler(websocket.WithOrigins("https://app.example.com"))
	require.NoError(t, err)
	bt.Serve(t, bt.Echo, acp.ServerOptions{}, handler)
	site := httptest.NewServer(handler)
	defer site.Close()
	status := func(origin string) int {
		ws, response, err := coder.Dial(bt.Context(t), site.URL, &coder.DialOptions{HTTPHeader: http.Header{"Origin": {origin}}, Subprotocols: []string{"acp-yamux"}})
		if err == nil {
			_ = ws.CloseNow()
		}
		return response.StatusCode
	}
	assert.Equal(t, 101, status("https://app.example.com"))
	assert.Equal(t, 101, status("http://127.0.0.1:8080"))
	assert.Equal(t, 403, status("https://other.example.com"))

	ws, _, err := coder.Dial(bt.Context(t), site.URL, nil)
	require.NoError(t, err)
	_, _, err = ws.Read(bt.Context(t))
	assert.ErrorContains(t, err, "the subprotocol must be")

	handler.Close()
	assert.Equal(t, 503, status("https://app.example.com"))
}

func TestConnectionOutlivesTheServersTimeouts(t *testing.T) {
	handler, err := websocket.NewHandler()
	require.NoError(t, err)
	site := httptest.NewUnstartedServer(handler)
	site.Config.ReadTimeout, site.Config.WriteTimeout = 500*time.Millisecond, 500*time.Millisecond
	site.StartTLS()
	defer site.Close()
	agentKey := auth.Generate()
	address := acp.Address{URI: site.URL, Agent: agentKey.Identity()}
	bt.Serve(t, bt.Echo, acp.ServerOptions{Identity: address.Agent, IdentityKey: agentKey, VerifyProof: jwt.ProofVerifier(nil, address.URI)}, handler)

	counter := &bt.Counter{Binding: websocket.New(site.Client().Transport.(*http.Transport).TLSClientConfig)}
	d := bt.Initiate(t, bt.Client(t, counter, acp.ClientOptions{Prover: auth.Generate().Prover()}), address)
	conns := counter.Conns.Load()
	time.Sleep(700 * time.Millisecond)
	bt.RequireEcho(t, d, "on the same connection")
	assert.Equal(t, conns, counter.Conns.Load())
}

func TestRefusedCertificateIsAnIdentityFailure(t *testing.T) {
	conf := auth.Generate().TLS()
	conf.VerifyConnection = func(tls.ConnectionState) error { return errors.New("not authorized") }
	ln, err := websocket.Listen("127.0.0.1:0", conf)
	require.NoError(t, err)
	defer ln.Close()
	_, err = websocket.New(auth.Generate().TLS()).Dial(bt.Context(t), ln.Address("/"))
	assert.ErrorIs(t, err, acp.ErrIdentity)
}

func TestServerThatNeverAnswers(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = websocket.New(nil).Dial(ctx, acp.Address{URI: "https://" + ln.Addr().String(), Agent: "anyone"})
	require.ErrorIs(t, err, context.DeadlineExceeded)

	conn, err := ln.Accept()
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(bt.Timeout)))
	_, err = io.Copy(io.Discard, conn)
	assert.NoError(t, err, "the client must close its socket")
}
