package auth_test

import (
	"context"
	"crypto"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/binding/stream"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/internal/authtest"
)

// All cases share one wait for the 30 s check.
func TestRemovedRootEndsOpenConnections(t *testing.T) {
	t.Parallel()
	a, ctx := authtest.NewDomain(t, "a.example"), newTimeoutContext(t)
	shrinking := a.Bundle.Clone()
	dialogs := map[string]*acp.Dialog{}
	for side, bundles := range map[string][2]*spiffebundle.Bundle{"client": {shrinking, a.Bundle}, "server": {a.Bundle, shrinking}} {
		clientConf, serverConf := spiffe.TLS(a.SVID(aliceID, time.Hour), bundles[0]), spiffe.TLS(a.SVID(agentID, time.Hour), bundles[1])
		server, err := acp.NewServer(echo, &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.Allow(aliceID)})
		require.NoError(t, err)
		defer server.Close()
		connect := func(name string, ln acp.Listener, addr net.Addr, binding acp.Binding) {
			go func() { _ = server.Serve(ln) }()
			client, err := acp.NewClient(binding, &acp.ClientOptions{Store: acp.NewMemoryStore()})
			require.NoError(t, err)
			t.Cleanup(func() { _ = client.Close() })
			dialogs[side+" on "+name], err = client.Initiate(ctx, "https://"+addr.String()+"/#"+string(agentID), nil)
			require.NoError(t, err)
		}
		quic, err := webtransport.Listen("127.0.0.1:0", serverConf)
		require.NoError(t, err)
		connect("WebTransport", quic, quic.Addr(), webtransport.New(clientConf))
		ws, err := websocket.Listen("127.0.0.1:0", serverConf)
		require.NoError(t, err)
		connect("WebSocket", ws, ws.Addr(), websocket.New(clientConf))
		tcp, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		connect("TCP", stream.Listen(tcp, stream.ServerTLS(serverConf)), tcp.Addr(), stream.ClientTLS(clientConf, func(ctx context.Context, _ acp.Address) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", tcp.Addr().String())
		}))
	}
	shrinking.RemoveX509Authority(a.Root)
	for name, d := range dialogs {
		for event, err := range d.Events(ctx, 0) {
			require.NoError(t, err, name)
			if change, ok := event.(acp.StateChange); ok && change.State != acp.Active && change.Err != nil && strings.Contains(change.Err.Error(), "certificate") {
				break
			}
		}
	}
}

func TestRemovedWITKeyStopsDelivery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, key, network := authtest.NewDomain(t, "a.example"), authtest.NewKey(t), acptest.NewNetwork(1)
		address, err := acp.ParseAddress(acptest.Address)
		require.NoError(t, err)
		server, err := acp.NewServer(echo, &acp.ServerOptions{
			Store: acp.NewMemoryStore(), Authorize: auth.Allow(aliceID), VerifyProof: jwt.ProofVerifier(a.Bundle, address.URI),
		})
		require.NoError(t, err)
		defer server.Close()
		ln := network.Listen(acptest.Agent)
		go func() { _ = server.Serve(proxiedListener{ln}) }()
		wit := a.WIT(aliceID, key, 24*time.Hour, nil)
		client, err := acp.NewClient(network.Binding(aliceID), &acp.ClientOptions{
			Store:  acp.NewMemoryStore(),
			Prover: jwt.WITProver(aliceID, func(context.Context) (string, crypto.Signer, error) { return wit, key, nil }),
		})
		require.NoError(t, err)
		defer client.Close()
		d, err := client.Initiate(t.Context(), acptest.Address, nil)
		require.NoError(t, err)
		takeEvents := recordEvents(t, d)
		appendAndReceive := func(text string) []string {
			_, err := server.Dialog(d.ID()).Append(t.Context(), acp.Text(text))
			require.NoError(t, err)
			time.Sleep(time.Second)
			bodies, _ := takeEvents()
			return bodies
		}

		time.Sleep(12 * time.Minute)
		require.Equal(t, []string{"before"}, appendAndReceive("before"))
		a.Bundle.RemoveWITAuthority("a.example")
		time.Sleep(5 * time.Minute)
		require.Empty(t, appendAndReceive("after"))
	})
}
