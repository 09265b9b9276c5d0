package acptest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/acp/acp"
)

// Faults say how a [Network] behaves. The zero value is instant and loses nothing.
type Faults struct {
	// Latency delays everything, and Jitter each message by up to that much more.
	// So entries overtake each other and the control channel, and datagrams are reordered.
	Latency, Jitter time.Duration
	// Rate is how many bytes of an entry are sent in a second, or 0 for no limit.
	Rate int
	// Break is the chance that a connection breaks at a message, which is then lost.
	Break float64
	// Notice is how long each end may take to learn that its connection is gone.
	Notice time.Duration
	// DatagramLoss is the chance that a datagram is lost.
	DatagramLoss float64
	// Offline refuses new connections. [Network.Break] ends the others.
	Offline bool
}

// A Network is a binding in memory. Its messages go through the real serializer and parser.
// Its methods may be called concurrently.
type Network struct {
	mu        sync.Mutex
	rand      *rand.Rand
	faults    Faults
	listeners []*memListener
	conns     []*memConn // the ends that are open
}

// NewNetwork returns a network without faults. The seed decides which messages later faults affect.
func NewNetwork(seed uint64) *Network { return &Network{rand: rand.New(rand.NewPCG(seed, 0))} }

// SetFaults changes how the network behaves, also on the connections that it has.
func (n *Network) SetFaults(f Faults) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults = f
}

// Break breaks every connection. Messages in flight may still arrive, until the loss is detected.
func (n *Network) Break() {
	for _, c := range n.getOpenConns() {
		c.breakConn()
	}
}

func (n *Network) getOpenConns() []*memConn {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.conns)
}

// A faultDecision holds the random faults of one message.
type faultDecision struct {
	Faults
	delay, notice time.Duration
	randomValue   float64 // in [0, 1), to compare with a probability
}

func (n *Network) decideFaults() faultDecision {
	n.mu.Lock()
	defer n.mu.Unlock()
	f := n.faults
	upTo := func(d time.Duration) time.Duration { return time.Duration(n.rand.Float64() * float64(d)) }
	return faultDecision{f, f.Latency + upTo(f.Jitter), upTo(f.Notice), n.rand.Float64()}
}

// Listen returns a listener for an agent. If an agent has several, each connection goes to any of them.
// Closing it closes its connections.
func (n *Network) Listen(agent acp.Identity) acp.Listener {
	l := &memListener{net: n, agent: agent, conns: make(chan *memConn), closed: make(chan struct{})}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.listeners = append(n.listeners, l)
	return l
}

// Binding returns a binding that connects as a principal. It finds a listener by the address's Agent alone.
func (n *Network) Binding(principal acp.Identity) acp.Binding { return memBinding{n, principal} }

type memBinding struct {
	net       *Network
	principal acp.Identity
}

var errRefused = errors.New("acptest: the connection was refused")

func (b memBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	if !sleep(ctx, 2*b.net.decideFaults().delay) {
		return nil, context.Cause(ctx)
	}
	l, err := b.net.pickListener(address.Agent)
	if err != nil {
		return nil, err
	}
	near, far := b.net.connect(b.principal, l)
	select {
	case l.conns <- far:
		return near, nil
	case <-l.closed:
		err = errRefused
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	near.end()
	far.end()
	return nil, err
}

func (n *Network) pickListener(agent acp.Identity) (*memListener, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.faults.Offline || len(n.listeners) == 0 {
		return nil, errRefused
	}
	candidates := slices.DeleteFunc(slices.Clone(n.listeners), func(l *memListener) bool { return l.agent != agent })
	if len(candidates) == 0 {
		return nil, fmt.Errorf("%w: no listener is %s", acp.ErrIdentity, agent)
	}
	return candidates[n.rand.IntN(len(candidates))], nil
}

type memListener struct {
	net     *Network
	agent   acp.Identity
	conns   chan *memConn
	closed  chan struct{}
	closing sync.Once
}

func (l *memListener) Accept(ctx context.Context) (acp.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (l *memListener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	l.net.mu.Lock()
	l.net.listeners = slices.DeleteFunc(l.net.listeners, func(other *memListener) bool { return other == l })
	l.net.mu.Unlock()
	for _, c := range l.net.getOpenConns() {
		if c.listener == l {
			c.Close()
		}
	}
	return nil
}

// sleep waits, and reports false if ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		timer := time.NewTimer(d)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
