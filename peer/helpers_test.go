package peer

import (
	"context"
	"encoding/json/v2"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
)

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func newNode(t testing.TB, opts *Options) *Node {
	n, err := New(opts)
	require.NoError(t, err)
	t.Cleanup(func() { n.Close() })
	return n
}

func listen(t testing.TB, n *Node) transport.Link {
	link, err := n.Listen(testContext(t), "127.0.0.1:0", nil)
	require.NoError(t, err)
	return link
}

func join(t testing.TB, n *Node, link transport.Link) Peer {
	p, err := n.Join(testContext(t), link)
	require.NoError(t, err)
	return p
}

func pair(t testing.TB, hostOpts, guestOpts *Options) (host, guest *Node) {
	host, guest = newNode(t, hostOpts), newNode(t, guestOpts)
	join(t, guest, listen(t, host))
	return host, guest
}

func signed() *Options { return &Options{Key: identity.NewKey(nil)} }

func newTextMessage(text string) Message { return Message{Parts: []Part{Text(text)}} }

func send(t testing.TB, n *Node, m Message) Sent {
	sent, err := n.Send(t.Context(), m)
	require.NoError(t, err)
	return sent
}

// await returns the first count events of a type that n has had or will have.
func await(t testing.TB, n *Node, kind EventType, count int) (events []Event) {
	t.Helper()
	for e, err := range n.Events(testContext(t), 0) {
		require.NoError(t, err, "waiting for %s event %d", kind, len(events)+1)
		if e.Type == kind {
			if events = append(events, e); len(events) == count {
				break
			}
		}
	}
	return events
}

// A rawClient is another implementation: it speaks plaintext, frame by frame.
type rawClient struct {
	*testing.T
	conn *transport.Conn
}

func dialRawClient(t *testing.T, link transport.Link, card []byte) rawClient {
	link.Key = nil
	conn, err := transport.Dial(testContext(t), link, nil)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	s := rawClient{t, conn}
	require.Equal(t, frameCard, s.read()["type"])
	if card != nil {
		s.write(`{"type":"acp.agent_card","card":` + string(card) + `}`)
	}
	return s
}

func (s rawClient) write(frame string) { require.NoError(s, s.conn.Send(s.Context(), []byte(frame))) }

func (s rawClient) read() (frame map[string]any) {
	text, err := s.conn.Receive(testContext(s))
	require.NoError(s, err)
	require.NoError(s, json.Unmarshal(text, &frame))
	return frame
}

func (s rawClient) requireDropped() {
	_, err := s.conn.Receive(testContext(s))
	require.ErrorContains(s, err, "close frame")
}

// A tcpProxy carries TCP connections to a host, and can close them.
type tcpProxy struct {
	mu     sync.Mutex
	conns  []net.Conn
	broken bool
}

func newTCPProxy(t *testing.T, link transport.Link) (*tcpProxy, transport.Link) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	c, target := new(tcpProxy), link.Addr
	go func() {
		for near, err := ln.Accept(); err == nil; near, err = ln.Accept() {
			far, err := net.Dial("tcp", target)
			if err != nil {
				near.Close()
				continue
			}
			c.mu.Lock()
			c.conns = append(c.conns, near, far)
			if c.broken {
				near.Close()
			}
			c.mu.Unlock()
			go func() { _, _ = io.Copy(near, far); near.Close() }()
			go func() { _, _ = io.Copy(far, near); far.Close() }()
		}
	}()
	link.Addr = ln.Addr().String()
	return c, link
}

// cut ends the present connections, and with broken also those that follow.
func (c *tcpProxy) cut(broken bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.conns {
		conn.Close()
	}
	c.conns, c.broken = nil, broken
}
