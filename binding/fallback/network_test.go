//go:build !js

package fallback_test

import (
	"context"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/fallback"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/udpproxy"
)

// A switched binding dials only while it is on, and is silent otherwise.
type switched struct {
	acp.Binding
	off atomic.Bool
}

func (s *switched) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	if s.off.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return s.Binding.Dial(ctx, address)
}

func TestUDPIsBlockedAndThenWorks(t *testing.T) {
	agent, principal := auth.Generate(), auth.Generate()
	udp, err := webtransport.Listen("127.0.0.1:0", agent.TLS())
	require.NoError(t, err)
	var proxy *udpproxy.Proxy
	var tcp *websocket.Listener
	for tries := 0; tcp == nil; tries++ { // the proxy's port may be taken for TCP
		require.Less(t, tries, 20, err)
		proxy = udpproxy.New(t, udp.Address("/agent"))
		u, _ := url.Parse(proxy.Address().URI)
		tcp, err = websocket.Listen(u.Host, agent.TLS())
	}
	bt.Serve(t, bt.Echo, acp.ServerOptions{}, udp, tcp)
	overUDP := &bt.Counter{Binding: webtransport.New(principal.TLS())}
	overTCP := &switched{Binding: websocket.New(principal.TLS())}
	binding := fallback.New(overUDP, overTCP)

	proxy.Set(udpproxy.Faults{Loss: 1})
	start := time.Now()
	d := bt.Initiate(t, bt.Client(t, binding, acp.ClientOptions{}), proxy.Address())
	bt.RequireEcho(t, d, "over TCP")
	t.Log("the first answer took", time.Since(start)) // TestOrder pins the delay
	assert.Zero(t, overUDP.Conns.Load())
	assert.NotZero(t, proxy.Stats().Dropped)

	proxy.Set(udpproxy.Faults{})
	overTCP.off.Store(true) // or it could win on a busy machine
	d, err = bt.Client(t, binding, acp.ClientOptions{}).Resume(bt.Context(t), proxy.Address().String(), d.ID())
	require.NoError(t, err)
	bt.RequireEcho(t, d, "over QUIC")
	assert.EqualValues(t, 1, overUDP.Conns.Load())
}

func TestDialErrorNamesTheAddressOnce(t *testing.T) {
	agent, principal := auth.Generate(), auth.Generate()
	udp, err := webtransport.Listen("127.0.0.1:0", agent.TLS())
	require.NoError(t, err)
	tcp, err := websocket.Listen("127.0.0.1:0", agent.TLS())
	require.NoError(t, err)
	bt.Serve(t, bt.Echo, acp.ServerOptions{}, udp, tcp)

	for transport, test := range map[string]struct {
		binding acp.Binding
		uri     string
	}{
		"QUIC":      {webtransport.New(principal.TLS()), udp.Address("/agent").URI},
		"WebSocket": {websocket.New(principal.TLS()), tcp.Address("/agent").URI},
	} {
		wrongAddress := acp.Address{URI: test.uri, Agent: auth.Generate().Identity()}
		_, err := bt.Client(t, test.binding, acp.ClientOptions{}).Initiate(bt.Context(t), wrongAddress.String(), nil)
		require.ErrorIs(t, err, acp.ErrIdentity)
		assert.ErrorContains(t, err, "acp: connecting to "+test.uri+": over "+transport+": ")
	}
}
