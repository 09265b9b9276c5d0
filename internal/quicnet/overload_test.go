package quicnet_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/fallback"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/quicnet/virtualnet"
)

// A fixture is a server of both QUIC bindings that counts its handshakes.
type fixture struct {
	*testing.T
	network        *virtualnet.Network
	newBinding     func() acp.Binding
	conf           *tls.Config
	store          acp.Store
	server         *acp.Server
	address        acp.Address
	handshakeCount atomic.Int32
}

func runOnEachBinding(t *testing.T, test func(*fixture)) {
	for name, newBinding := range map[string]func() acp.Binding{
		"WebTransport": func() acp.Binding { return webtransport.New(auth.Generate().TLS()) },
		"MoQ":          func() acp.Binding { return moq.New(auth.Generate().TLS()) },
	} {
		t.Run(name, func(t *testing.T) {
			virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
				f := &fixture{T: t, network: n, newBinding: newBinding, conf: auth.Generate().TLS(), store: acp.NewMemoryStore()}
				f.conf.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
					f.handshakeCount.Add(1)
					return nil, nil
				}
				f.startServer()
				test(f)
			})
		})
	}
}

func (f *fixture) startServer() {
	ln, err := webtransport.Listen("127.0.0.1:4433", f.conf)
	require.NoError(f, err)
	f.Cleanup(func() { ln.Close() })
	f.server, f.address = bt.Serve(f, bt.Echo, acp.ServerOptions{Store: f.store}, ln, moq.Share(ln)), ln.Address("/agent")
}

// crashServer stops the server without a packet, calls whileDown, and starts it again after the downtime.
func (f *fixture) crashServer(downtime time.Duration, whileDown func()) {
	f.network.IsDown.Store(true)
	f.server.Close()
	whileDown()
	time.Sleep(downtime)
	f.handshakeCount.Store(0)
	f.startServer()
	f.network.IsDown.Store(false)
}

func (f *fixture) initiate() *acp.Dialog {
	return bt.Initiate(f, bt.Client(f, f.newBinding(), acp.ClientOptions{}), f.address)
}

func TestRestartOfASlowServerCostsOneHandshakeForEachClient(t *testing.T) {
	const clientCount = 100
	runOnEachBinding(t, func(f *fixture) {
		dialogs := make([]*acp.Dialog, clientCount)
		for i := range dialogs {
			dialogs[i] = f.initiate()
		}
		var turns sync.WaitGroup
		f.crashServer(time.Second, func() {
			for _, d := range dialogs {
				turns.Go(func() { bt.RequireEcho(f, d, "again") })
			}
		})
		f.network.SetRTT(1200 * time.Millisecond)
		turns.Wait()
		assert.EqualValues(f, clientCount, f.handshakeCount.Load())
	})
}

func TestAPausedServerGetsNoHandshake(t *testing.T) {
	runOnEachBinding(t, func(f *fixture) {
		d := f.initiate()
		f.network.Pause(4 * time.Second)
		bt.RequireEcho(f, d, "slowly")
		time.Sleep(time.Second)
		assert.EqualValues(f, 1, f.handshakeCount.Load())
	})
}

func TestAwaitingClientReturnsWithinThreeSeconds(t *testing.T) {
	for _, downtime := range []time.Duration{100 * time.Millisecond, 7 * time.Second, 33500 * time.Millisecond, 2 * time.Minute} {
		t.Run(fmt.Sprint(downtime), func(t *testing.T) {
			runOnEachBinding(t, func(f *fixture) {
				d := f.initiate()
				time.Sleep(20 * time.Second)
				var sent *acp.Outgoing
				f.crashServer(downtime, func() {
					var err error
					sent, err = d.Send(f.Context(), acp.Text("again"))
					require.NoError(f, err)
				})
				start := time.Now()
				_, err := sent.Answer(bt.Context(f))
				require.NoError(f, err)
				assert.Less(f, time.Since(start), 3*time.Second)
			})
		})
	}
}

// A manualBinding leaves the calls of SetAwaiting to the test.
type manualBinding struct {
	acp.Binding
	conn acp.Conn
}

func (b *manualBinding) Dial(ctx context.Context, address acp.Address) (_ acp.Conn, err error) {
	b.conn, err = b.Binding.Dial(ctx, address)
	return struct{ acp.Conn }{b.conn}, err
}

func TestAnIdleConnectionSendsFewPackets(t *testing.T) {
	runOnEachBinding(t, func(f *fixture) {
		binding := &manualBinding{Binding: f.newBinding()}
		bt.Initiate(f, bt.Client(f, binding, acp.ClientOptions{}), f.address)
		countPackets := func(awaiting bool) int64 {
			binding.conn.(interface{ SetAwaiting(bool) }).SetAwaiting(awaiting)
			time.Sleep(5 * time.Minute) // until path MTU discovery has ended
			before := f.network.PacketCount.Load()
			time.Sleep(140 * time.Second)
			return f.network.PacketCount.Load() - before
		}
		assert.LessOrEqual(f, countPackets(false), int64(22), "a probe and its acknowledgement every 14 s")
		assert.GreaterOrEqual(f, countPackets(true), int64(200))
	})
}

type dialCounter struct{ dialCount atomic.Int32 }

func (c *dialCounter) Dial(ctx context.Context, _ acp.Address) (acp.Conn, error) {
	c.dialCount.Add(1)
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestFallbackWaitsForAServerThatIsOnlySlow(t *testing.T) {
	runOnEachBinding(t, func(f *fixture) {
		conf := f.conf.Clone()
		conf.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			time.Sleep(2 * time.Second)
			return nil, nil
		}
		f.conf = conf
		f.crashServer(0, func() {})
		second := new(dialCounter)
		conn, err := fallback.New(f.newBinding(), second).Dial(bt.Context(f), f.address)
		require.NoError(f, err)
		conn.Close()
		assert.Zero(f, second.dialCount.Load())
	})
}

func TestABurstOfDialsIsPaced(t *testing.T) {
	const clientCount = 300 // more than may connect in a second without a Retry
	runOnEachBinding(t, func(f *fixture) {
		var dials sync.WaitGroup
		for range clientCount {
			dials.Go(func() {
				conn, err := f.newBinding().Dial(bt.Context(f), f.address)
				if assert.NoError(f, err) {
					conn.Close()
				}
			})
		}
		synctest.Wait()
		assert.EqualValues(f, 1+64, f.network.SocketCount.Load(), "the listener, and one for each handshake in flight")
		dials.Wait()
		assert.EqualValues(f, clientCount, f.handshakeCount.Load())
	})
}

func TestAHandshakeThatWaitsAtTheServerIsNotReplaced(t *testing.T) {
	runOnEachBinding(t, func(f *fixture) {
		f.conf = f.conf.Clone()
		f.conf.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			f.handshakeCount.Add(1)
			time.Sleep(6 * time.Second)
			return nil, nil
		}
		f.crashServer(0, func() {})
		bt.RequireEcho(f, f.initiate(), "late")
		assert.EqualValues(f, 1, f.handshakeCount.Load())
	})
}
