// Package udpproxy is a bad network for tests: a UDP proxy on loopback that loses,
// delays and reorders packets, has outages, and changes ports as a NAT does.
package udpproxy

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"net/url"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// Faults apply to packets in both directions. The zero value is a perfect network.
type Faults struct {
	Loss   float64       // the share that is dropped; 1 is an outage
	Delay  time.Duration // of every packet
	Jitter time.Duration // the most that a packet is delayed further, which reorders them
}

// Stats counts packets in both directions.
type Stats struct{ Passed, Dropped int }

// A Proxy stands between any number of clients and one server.
type Proxy struct {
	front   *net.UDPConn
	server  *net.UDPAddr
	address acp.Address
	running sync.WaitGroup

	mu              sync.Mutex
	faults          Faults
	random          *rand.Rand
	stats           Stats
	upstreamSockets map[netip.AddrPort]*net.UDPConn // for each client, the socket that the server sees
}

// New starts a proxy for the server at an address on loopback. It stops when the test ends.
func New(t testing.TB, server acp.Address) *Proxy {
	t.Helper()
	u, err := url.Parse(server.URI)
	require.NoError(t, err)
	p := &Proxy{random: rand.New(rand.NewPCG(1, 2)), upstreamSockets: map[netip.AddrPort]*net.UDPConn{}}
	p.server, err = net.ResolveUDPAddr("udp4", u.Host)
	require.NoError(t, err)
	p.front, err = listen()
	require.NoError(t, err)
	u.Host = p.front.LocalAddr().String()
	p.address = acp.Address{URI: u.String(), Agent: server.Agent}

	var front sync.WaitGroup
	front.Go(func() {
		p.relay(p.front, func(client netip.AddrPort, packet []byte) {
			if upstream := p.getUpstreamSocket(client); upstream != nil {
				_, _ = upstream.WriteToUDP(packet, p.server)
			}
		})
	})
	t.Cleanup(func() {
		p.front.Close()
		front.Wait()
		p.Rebind()
		p.running.Wait()
	})
	return p
}

// Address returns the server's address by way of the proxy.
func (p *Proxy) Address() acp.Address { return p.address }

// Set changes the network from now on.
func (p *Proxy) Set(f Faults) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.faults = f
}

// Rebind forgets every mapping: clients come from new ports, and the old ones lead nowhere.
func (p *Proxy) Rebind() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, upstream := range p.upstreamSockets {
		upstream.Close()
	}
	clear(p.upstreamSockets)
}

// Clients returns how many client sockets have sent a packet through since the last Rebind.
func (p *Proxy) Clients() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.upstreamSockets)
}

// Stats returns the counts so far.
func (p *Proxy) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

func listen() (*net.UDPConn, error) {
	conn, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err == nil {
		_ = conn.SetReadBuffer(4 << 20)
	}
	return conn, err
}

func (p *Proxy) getUpstreamSocket(client netip.AddrPort) *net.UDPConn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.upstreamSockets[client] == nil {
		upstream, err := listen()
		if err != nil {
			return nil
		}
		p.upstreamSockets[client] = upstream
		p.running.Go(func() {
			p.relay(upstream, func(_ netip.AddrPort, packet []byte) { _, _ = p.front.WriteToUDPAddrPort(packet, client) })
		})
	}
	return p.upstreamSockets[client]
}

// relay passes what conn receives through the faults, until conn is closed.
func (p *Proxy) relay(conn *net.UDPConn, send func(from netip.AddrPort, packet []byte)) {
	var late sync.WaitGroup
	defer late.Wait()
	buf := make([]byte, 64<<10)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(buf)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		switch delay, lost := p.decideFault(); {
		case lost || err != nil:
		case delay == 0:
			send(from, buf[:n])
		default:
			packet := bytes.Clone(buf[:n])
			late.Go(func() {
				time.Sleep(delay)
				send(from, packet)
			})
		}
	}
}

func (p *Proxy) decideFault() (delay time.Duration, lost bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.random.Float64() < p.faults.Loss {
		p.stats.Dropped++
		return 0, true
	}
	p.stats.Passed++
	return p.faults.Delay + time.Duration(p.random.Float64()*float64(p.faults.Jitter)), false
}
