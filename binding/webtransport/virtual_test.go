package webtransport_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/quicnet"
	"github.com/acp/acp/internal/quicnet/virtualnet"
)

func serveVirtually(t *testing.T, conf *tls.Config, store acp.Store) (*acp.Server, acp.Address) {
	ln, err := webtransport.Listen("127.0.0.1:4433", conf)
	require.NoError(t, err)
	return bt.Serve(t, bt.Echo, acp.ServerOptions{Store: store}, ln), ln.Address("/agent")
}

func TestFiveQuietMinutes(t *testing.T) {
	for _, rtt := range []time.Duration{time.Millisecond, 700 * time.Millisecond, 2 * time.Second} {
		virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
			n.RTT = rtt
			_, address := serveVirtually(t, auth.Generate().TLS(), nil)
			counter := &bt.Counter{Binding: webtransport.New(auth.Generate().TLS())}
			d := bt.Initiate(t, bt.Client(t, counter, acp.ClientOptions{}), address)
			bt.RequireEcho(t, d, "before")
			sockets := n.SocketCount.Load()
			time.Sleep(5 * time.Minute)
			assert.Equal(t, acp.Active, d.State())
			bt.RequireEcho(t, d, "after")
			assert.EqualValues(t, 1, counter.Conns.Load(), rtt)
			assert.EqualValues(t, 3, counter.Messages.Load(), rtt)
			assert.Equal(t, sockets, n.SocketCount.Load(), "a slow path (%v) is taken for a dead server", rtt)
		})
	}
}

func TestAnIdleConnectionHasOneKeepAliveExchangeEvery14Seconds(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		_, address := serveVirtually(t, auth.Generate().TLS(), nil)
		d := bt.Initiate(t, bt.Client(t, webtransport.New(auth.Generate().TLS()), acp.ClientOptions{}), address)
		bt.RequireEcho(t, d, "before")
		time.Sleep(5 * time.Minute) // for path MTU discovery to end
		n.PacketCount.Store(0)
		time.Sleep(10 * 14 * time.Second)
		assert.InDelta(t, 2*10, n.PacketCount.Load(), 2)
	})
}

func TestActiveSoonAfterAKilledServerReturns(t *testing.T) {
	for _, client := range []string{"idle", "waiting", "sending"} {
		for _, resets := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s, stateless resets %v", client, resets), func(t *testing.T) {
				var worst time.Duration
				for _, ms := range []time.Duration{0, 300, 1700, 4100, 13_300, 31_000, 33_900, 38_600, 40_900} {
					worst = max(worst, timeToReturn(t, client, resets, ms*time.Millisecond))
				}
				t.Log("at worst", worst)
				if client == "idle" {
					assert.Less(t, worst, time.Minute)
				} else {
					assert.Less(t, worst, 3*time.Second)
				}
			})
		}
	}
}

func timeToReturn(t *testing.T, client string, resets bool, downtime time.Duration) (took time.Duration) {
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		conf, store := auth.Generate().TLS(), acp.NewMemoryStore()
		if cert := &conf.Certificates[0]; !resets { // as with a certificate that rotates
			conf.Certificates = nil
			conf.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return cert, nil }
			conf.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
		}
		srv, address := serveVirtually(t, conf, store)
		active := make(chan struct{}, 8)
		hooks := acp.Hooks{State: func(_ acp.ADID, s acp.State) {
			if s == acp.Active {
				active <- struct{}{}
			}
		}}
		d := bt.Initiate(t, bt.Client(t, webtransport.New(auth.Generate().TLS()), acp.ClientOptions{Hooks: hooks}), address)
		<-active
		time.Sleep(time.Second)

		n.IsDown.Store(true) // so that the server stops without a packet
		srv.Close()
		if size := map[string]int{"waiting": 1, "sending": 200 << 10}[client]; size > 0 {
			_, err := d.Send(t.Context(), acp.Text(strings.Repeat("x", size)))
			require.NoError(t, err)
		}
		time.Sleep(downtime)
		serveVirtually(t, conf, store)
		n.IsDown.Store(false)
		start := time.Now()
		bt.Next(t, active)
		took = time.Since(start)
		bt.RequireEcho(t, d, "again")
	})
	return took
}

func TestDialWithoutAnAnswer(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, _ *virtualnet.Network) {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		start := time.Now()
		_, err := webtransport.New(nil).Dial(ctx, acp.Address{URI: "https://127.0.0.1:4433/", Agent: auth.Generate().Identity()})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorContains(t, err, "does the network pass UDP")
		assert.Equal(t, 3*time.Second, time.Since(start))
	})
}

func TestConnectionsThatBeginNothingAreClosed(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, _ *virtualnet.Network) {
		_, address := serveVirtually(t, auth.Generate().TLS(), nil)
		for _, p := range []quicnet.Protocol{{Name: "h3", Raw: true}, quicnet.ACP} { // no session, and no control stream
			s, err := quicnet.Dial(t.Context(), nil, address, p)
			require.NoError(t, err)
			start := time.Now()
			bt.Next(t, s.QUIC.Context().Done())
			assert.InDelta(t, 10, time.Since(start).Seconds(), 0.2)
		}
	})
}

func TestPathWithAnMTUOf1280(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		n.MaxPacketSize = 1280 - 40 - 8 // less the IPv6 and UDP headers
		_, address := serveVirtually(t, auth.Generate().TLS(), nil)
		d := bt.Initiate(t, bt.Client(t, webtransport.New(auth.Generate().TLS()), acp.ClientOptions{}), address)
		bt.RequireEcho(t, d, strings.Repeat("x", 100_000))
	})
}

func TestLargeEntryOnASlowLink(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		n.Uplink.BitsPerSecond, n.Downlink.BitsPerSecond = bt.SlowLinkRate, bt.SlowLinkRate
		_, address := serveVirtually(t, auth.Generate().TLS(), nil)
		bt.CheckSlowLink(t, webtransport.New(auth.Generate().TLS()), address, 2)
	})
}
