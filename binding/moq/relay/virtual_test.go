package relay

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/quicnet/virtualnet"
)

// runDirectAndRelayed runs a test in virtual time, on paths with a round trip of 600 ms: once directly, once through the relay.
func runDirectAndRelayed(t *testing.T, test func(r *fixture, peer acp.Address, opts ...moq.Option)) {
	for _, relayed := range []bool{false, true} {
		t.Run(fmt.Sprint("relayed=", relayed), func(t *testing.T) {
			virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
				n.RTT = 600 * time.Millisecond
				if relayed {
					r := newFixture(t)
					test(r, r.relay.Address(), moq.ThroughRelay(r.relay.Address()))
					return
				}
				r := newUnstartedFixture(t)
				ln, err := moq.Listen("127.0.0.1:0", r.agent.TLS())
				require.NoError(t, err)
				r.address, r.meter = ln.Address("/"), &moqtest.Meter{Listener: ln}
				moqtest.Serve(t, acp.ServerOptions{}, r.address, r.meter)
				test(r, r.address)
			})
		})
	}
}

func TestFiveQuietMinutesOnALongPath(t *testing.T) {
	runDirectAndRelayed(t, func(r *fixture, _ acp.Address, opts ...moq.Option) {
		d := r.initiate(bt.Client(r.t, moq.New(r.alice.TLS(), opts...), acp.ClientOptions{Prover: r.alice.Prover()}))
		bt.RequireEcho(r.t, d, "before")
		time.Sleep(5 * time.Minute)
		bt.RequireEcho(r.t, d, "after")
		assert.EqualValues(r.t, 1, r.meter.Follows.Load(), "it never had to align again")
	})
}

func TestAnUnauthorizedPeerIsDisconnected(t *testing.T) {
	runDirectAndRelayed(t, func(r *fixture, peer acp.Address, _ ...moq.Option) {
		start, id := time.Now(), acp.NewADID()
		b := moqtest.NewRawClient(r.t, auth.Generate(), peer, r.address, id)
		require.Equal(r.t, 404, b.Request("RESUME", id).Status)
		assert.InDelta(r.t, 18, b.AwaitLoss().Sub(start).Seconds(), 3, "the namespace")
		<-b.Context().Done()
		assert.InDelta(r.t, 61, time.Since(start).Seconds(), 2, "the session")
	})
}

func TestLargeEntryOnASlowLink(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		n.Uplink.BitsPerSecond, n.Downlink.BitsPerSecond = bt.SlowLinkRate, bt.SlowLinkRate
		ln, err := moq.Listen("127.0.0.1:0", auth.Generate().TLS())
		require.NoError(t, err)
		moqtest.Serve(t, acp.ServerOptions{}, ln.Address("/"), ln)
		bt.CheckSlowLink(t, moq.New(auth.Generate().TLS()), ln.Address("/"), 3) // the log track returns the input too
	})
}
