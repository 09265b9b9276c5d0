package acptest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp"
)

// What one channel may have on its way. Past that, Send waits for the receiver.
const (
	windowBytes    = 1 << 20
	windowMessages = 128
)

// A memConn is one end of a connection.
type memConn struct {
	net       *Network
	listener  *memListener // nil at the client's end
	endpoints acp.Endpoints
	peer      *memConn
	broken    *atomic.Bool // nothing more gets through, though an end may not know yet

	ctx          context.Context // ends when this end knows
	cancel       context.CancelFunc
	control, log inbox
	receiver     acp.Receiver
	receiving    chan struct{} // closed once receiver is set
}

// An inbox is the receiving side of a channel.
type inbox struct {
	window  *semaphore.Weighted
	packets chan *packet
}

type packet struct {
	data []byte // nil: the peer has closed
	due  time.Time
}

func (p *packet) cost() int64 {
	return int64(min(max(len(p.data), windowBytes/windowMessages), windowBytes/2))
}

func (n *Network) connect(principal acp.Identity, l *memListener) (near, far *memConn) {
	broken := new(atomic.Bool)
	end := func(local, peer acp.Identity) *memConn {
		c := &memConn{net: n, endpoints: acp.Endpoints{Local: local, Peer: peer}, broken: broken, receiving: make(chan struct{})}
		c.ctx, c.cancel = context.WithCancel(context.Background())
		for _, in := range []*inbox{&c.control, &c.log} {
			*in = inbox{semaphore.NewWeighted(windowBytes), make(chan *packet, windowMessages+1)}
		}
		return c
	}
	near, far = end(principal, l.agent), end(l.agent, principal)
	near.peer, far.peer, far.listener = far, near, l
	n.mu.Lock()
	defer n.mu.Unlock()
	n.conns = append(n.conns, near, far)
	return near, far
}

func (c *memConn) Endpoints() acp.Endpoints { return c.endpoints }

func (c *memConn) end() {
	c.cancel()
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	c.net.conns = slices.DeleteFunc(c.net.conns, func(other *memConn) bool { return other == c })
}

// breakConn breaks the connection, and lets each end notice in its own time.
func (c *memConn) breakConn() {
	if c.broken.Swap(true) {
		return
	}
	for _, end := range []*memConn{c, c.peer} {
		if f := c.net.decideFaults(); f.delay+f.notice > 0 {
			time.AfterFunc(f.delay+f.notice, end.end)
		} else {
			end.end()
		}
	}
}

// Close reaches the peer behind what was sent on the control channel, or a second later if that is not read.
func (c *memConn) Close() error {
	if !c.broken.Swap(true) {
		f := c.net.decideFaults()
		c.peer.control.packets <- &packet{due: time.Now().Add(f.delay + f.notice)}
		timer := time.AfterFunc(f.delay+f.notice+time.Second, c.peer.end)
		context.AfterFunc(c.peer.ctx, func() { timer.Stop() })
	}
	c.end()
	return nil
}

var errLost = errors.New("acptest: the connection was lost")

func (c *memConn) Receive(r acp.Receiver) error {
	c.receiver = r
	close(c.receiving)
	go c.deliver(acp.LogChannel)
	go c.deliver(acp.ControlChannel)
	<-c.ctx.Done()
	return errLost
}

func (c *memConn) inbox(ch acp.Channel) inbox {
	if ch == acp.LogChannel {
		return c.log
	}
	return c.control
}

// deliver parses what arrives on a channel, and passes it on.
func (c *memConn) deliver(ch acp.Channel) {
	in, reader := c.inbox(ch), acp.NewReader(nil)
	reader.MaxBody = c.receiver.MaxBody
	for m := new(acp.Message); ; {
		select {
		case <-c.ctx.Done():
			return
		case p := <-in.packets:
			if !sleep(c.ctx, time.Until(p.due)) {
				return
			}
			if p.data == nil {
				c.end()
				return
			}
			if ch == acp.LogChannel && len(p.data) > windowBytes/windowMessages {
				c.receiver.Arriving()
			}
			reader.Reset(bytes.NewReader(p.data))
			err := reader.ReadInto(m)
			if bad, ok := errors.AsType[*acp.MessageError](err); ok {
				c.receiver.Malformed(ch, bad)
			} else if err == nil {
				c.receiver.Message(ch, m)
			}
			in.window.Release(p.cost())
		}
	}
}

func (c *memConn) Send(ch acp.Channel, messages ...*acp.Message) error {
	for _, m := range messages {
		if err := c.send(ch, m); err != nil {
			c.Close()
			return err
		}
	}
	return nil
}

func (c *memConn) send(ch acp.Channel, m *acp.Message) error {
	data, err := m.AppendBinary(make([]byte, 0, 512+len(m.Body)))
	if err != nil {
		return err
	}
	p, in, f := &packet{data: data}, c.peer.inbox(ch), c.net.decideFaults()
	if in.window.Acquire(c.ctx, p.cost()) != nil {
		return errLost
	}
	if ch == acp.LogChannel && f.Rate > 0 {
		c.simulateTransmission(time.Duration(len(data)) * time.Second / time.Duration(f.Rate))
	}
	switch {
	case c.ctx.Err() != nil:
		return errLost
	case f.randomValue < f.Break || c.broken.Load():
		c.breakConn()
	case ch == acp.LogChannel && f.Jitter > 0:
		time.AfterFunc(f.delay, func() { in.packets <- p })
	default:
		p.due = time.Now().Add(f.delay)
		in.packets <- p
	}
	return nil
}

// simulateTransmission waits for as long as an entry needs, and lets the peer see its bytes arrive.
func (c *memConn) simulateTransmission(remaining time.Duration) {
	const step = 500 * time.Millisecond
	for ; remaining > 0 && sleep(c.ctx, min(remaining, step)); remaining -= step {
		if r := c.getPeerReceiver(); r != nil {
			r.Arriving()
		}
	}
}

// getPeerReceiver returns the peer's Receiver, or nil if nothing gets there now.
func (c *memConn) getPeerReceiver() acp.Receiver {
	select {
	case <-c.peer.receiving:
		if !c.broken.Load() {
			return c.peer.receiver
		}
	default:
	}
	return nil
}

func (c *memConn) SendDatagram(_ acp.ADID, datagram []byte) error {
	f, r := c.net.decideFaults(), c.getPeerReceiver()
	datagram = bytes.Clone(datagram)
	switch {
	case c.ctx.Err() != nil:
		return errLost
	case r == nil || f.randomValue < f.DatagramLoss:
	case f.delay == 0:
		r.Datagram(datagram)
	default:
		time.AfterFunc(f.delay, func() {
			if c.peer.ctx.Err() == nil {
				r.Datagram(datagram)
			}
		})
	}
	return nil
}

func (c *memConn) OpenAsset(ctx context.Context, _ acp.ADID, _ uint64) (io.WriteCloser, error) {
	select {
	case <-c.peer.receiving:
	case <-c.ctx.Done():
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if c.ctx.Err() != nil {
		return nil, errLost
	}
	out, in := io.Pipe()
	s := &assetStream{PipeWriter: in}
	for _, ctx := range []context.Context{ctx, c.ctx, c.peer.ctx} {
		s.stops = append(s.stops, context.AfterFunc(ctx, func() { in.CloseWithError(net.ErrClosed) }))
	}
	go c.peer.receiver.Asset(out)
	return s, nil
}

// An assetStream is reset if its context or its connection ends before it is closed.
type assetStream struct {
	*io.PipeWriter
	stops []func() bool
}

func (s *assetStream) Close() error {
	for _, stop := range s.stops {
		if !stop() {
			s.CloseWithError(net.ErrClosed)
		}
	}
	return s.PipeWriter.Close()
}
