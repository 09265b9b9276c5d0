// Package virtualnet carries real QUIC in virtual time, for tests.
package virtualnet

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quic-go/quic-go/testutils/simnet"

	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/quicnet"
)

// A Network connects listeners on 127.0.0.1 and clients on 127.0.0.2. Set its plain fields before it is used.
type Network struct {
	simnet.PerfectRouter
	RTT           time.Duration
	MaxPacketSize int // of a UDP payload; larger ones are dropped, unless this is 0
	// Uplink and Downlink limit what clients send and receive.
	Uplink, Downlink bt.Bottleneck

	IsDown      atomic.Bool
	SocketCount atomic.Uint32
	PacketCount atomic.Int64

	mu          sync.Mutex
	pausedUntil time.Time
}

// SetRTT changes RTT while the network is in use.
func (n *Network) SetRTT(rtt time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.RTT = rtt
}

// Pause holds back every packet for a while, as a stopped server process does.
func (n *Network) Pause(duration time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.pausedUntil = time.Now().Add(duration)
}

// SendPacket implements [simnet.Router].
func (n *Network) SendPacket(p simnet.Packet) error {
	n.PacketCount.Add(1)
	if n.IsDown.Load() || n.MaxPacketSize > 0 && len(p.Data) > n.MaxPacketSize {
		return nil
	}
	link := &n.Downlink
	if p.To.(*net.UDPAddr).IP.Equal(net.IPv4(127, 0, 0, 1)) {
		link = &n.Uplink
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	delay := max(time.Until(n.pausedUntil), link.Enqueue(len(p.Data))) + n.RTT/2
	time.AfterFunc(delay, func() { _ = n.PerfectRouter.SendPacket(p) })
	return nil
}

// Run runs a test in virtual time, with every QUIC socket on one Network. It must not run in parallel.
func Run(t *testing.T, test func(*testing.T, *Network)) {
	listenPacket := quicnet.ListenPacket
	defer func() { quicnet.ListenPacket = listenPacket }()
	synctest.Test(t, func(t *testing.T) {
		n := &Network{RTT: 40 * time.Millisecond}
		quicnet.ListenPacket = func(addr string) (net.PacketConn, error) {
			switch port := 10_000 + n.SocketCount.Add(1); addr {
			case ":0":
				addr = fmt.Sprint("127.0.0.2:", port)
			case "127.0.0.1:0":
				addr = fmt.Sprint("127.0.0.1:", port)
			}
			// The other kind drops a burst of over 32 packets if its reader is not scheduled in time.
			return simnet.NewBlockingSimConn(net.UDPAddrFromAddrPort(netip.MustParseAddrPort(addr)), n), nil
		}
		t.Cleanup(func() { time.Sleep(2 * time.Minute) }) // for the last packets and timers
		test(t, n)
	})
}
