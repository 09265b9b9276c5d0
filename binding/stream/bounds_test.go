//go:build !js

package stream_test

import (
	"context"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/libp2p/go-yamux/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/stream"
	bt "github.com/acp/acp/internal/bindingtest"
)

// A counter is a receiver that counts. It takes no log message until gate is closed.
type counter struct {
	gate                           chan struct{}
	messages, malformed, datagrams atomic.Int64
}

func (c *counter) Message(ch acp.Channel, _ *acp.Message) {
	if ch == acp.LogChannel {
		<-c.gate
	}
	c.messages.Add(1)
}

func (c *counter) Malformed(acp.Channel, *acp.MessageError) { c.malformed.Add(1) }
func (c *counter) Datagram([]byte)                          { <-c.gate; c.datagrams.Add(1) }
func (c *counter) Arriving()                                {}
func (c *counter) Asset(r io.ReadCloser)                    { _, _ = io.Copy(io.Discard, r) }
func (c *counter) MaxBody() int                             { return 1 << 20 }

// receive serves one end of a pipe, and returns the other.
func receive(t *testing.T) (far net.Conn, c *counter, lost <-chan error) {
	near, far := net.Pipe()
	conn, c := stream.Server(near, acp.Endpoints{}), &counter{gate: make(chan struct{})}
	t.Cleanup(func() { conn.Close(); far.Close() })
	return far, c, bt.Go(func() error { return conn.Receive(c) })
}

// opener returns a function that opens a raw stream and writes to it.
func opener(t *testing.T, conn net.Conn) func(text string) *yamux.Stream {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	mux, err := yamux.Client(conn, config, nil)
	require.NoError(t, err)
	return func(text string) *yamux.Stream {
		s, err := mux.OpenStream(t.Context())
		require.NoError(t, err)
		_, err = io.WriteString(s, text)
		require.NoError(t, err)
		return s
	}
}

func timeUntilReset(s *yamux.Stream) time.Duration {
	start := time.Now()
	_ = s.SetReadDeadline(start.Add(time.Hour))
	_, _ = io.Copy(io.Discard, s)
	return time.Since(start)
}

const head = "LIST https://a/ ACP/1.0\r\nContent-Length: 4\r\n\r\n"

func TestSilenceInMidMessage(t *testing.T) {
	log := acp.LogChannel.Preamble()
	for text, expected := range map[string]time.Duration{
		"":                                   acp.T2,
		"ACP/1.0 l":                          acp.T2,
		log + "APP":                          acp.T2,
		log + head + "bo":                    acp.T2,
		"ACP/1.0 asset\r\nADID":              acp.T2,
		"ACP/1.0 datagram\r\n\x00\x05abc":    acp.T2,
		log + head + "body":                  time.Hour, // a run may rest between messages
		"ACP/1.0 datagram\r\n\x00\x03abc":    time.Hour,
		"ACP/1.0 datagram\r\n\xff\xffabc":    0,
		"ACP/1.0 gossip\r\n":                 0,
		"GET / HTTP/1.1\r\n":                 0,
		acp.ControlChannel.Preamble() + head: 0, // a second one
	} {
		synctest.Test(t, func(t *testing.T) {
			far, c, lost := receive(t)
			close(c.gate)
			open := opener(t, far)
			open(acp.ControlChannel.Preamble())
			assert.Equal(t, expected, timeUntilReset(open(text)), "%q", text)
			assert.Empty(t, lost, "the connection goes on")
		})
	}
}

func TestTrickleIsNotSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		far, c, lost := receive(t)
		control := opener(t, far)(acp.ControlChannel.Preamble())
		for _, b := range []byte(head + "body" + "L") {
			time.Sleep(acp.T2 - time.Second)
			_, err := control.Write([]byte{b})
			require.NoError(t, err)
		}
		start := time.Now()
		assert.ErrorContains(t, <-lost, "silent")
		assert.Equal(t, acp.T2, time.Since(start))
		assert.EqualValues(t, 1, c.messages.Load())
	})
}

func TestDeadPeerIsFound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, far) }()
		conn, err := stream.Client(t.Context(), near, acp.Endpoints{})
		require.NoError(t, err)
		start := time.Now()
		assert.ErrorContains(t, conn.Receive(new(counter)), "keepalive")
		assert.LessOrEqual(t, time.Since(start), 40*time.Second)
	})
}

func connect(t *testing.T) (acp.Conn, *counter) {
	far, c, _ := receive(t)
	conn, err := stream.Client(t.Context(), far, acp.Endpoints{})
	require.NoError(t, err)
	return conn, c
}

func TestSlowReceiverSlowsLargeEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 100
		conn, c := connect(t)
		var sent atomic.Int64
		m := &acp.Message{Method: "LIST", URI: "https://a/", Entry: acp.Entry{Body: []byte(strings.Repeat("x", 1<<20))}}
		for range n {
			go func() {
				assert.NoError(t, conn.Send(acp.LogChannel, m))
				sent.Add(1)
			}()
		}
		time.Sleep(5 * acp.T2)
		assert.Less(t, sent.Load(), int64(16), "the budget is eight bodies")
		close(c.gate)
		time.Sleep(time.Minute)
		assert.EqualValues(t, n, c.messages.Load())
		assert.Zero(t, c.malformed.Load(), "an honest sender is never refused")
	})
}

func TestProgressIsDroppedWhenItBacksUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 5000
		conn, c := connect(t)
		for range n {
			require.NoError(t, conn.SendDatagram(acp.ADID{}, make([]byte, 1000)))
			synctest.Wait()
		}
		require.NoError(t, conn.Send(acp.ControlChannel, &acp.Message{Status: 200}))
		synctest.Wait()
		assert.EqualValues(t, 1, c.messages.Load(), "control does not wait for progress")

		close(c.gate)
		synctest.Wait()
		kept := c.datagrams.Load()
		assert.True(t, kept > 0 && kept < n/4, "%d were kept", kept)
		require.NoError(t, conn.SendDatagram(acp.ADID{}, []byte("later")))
		synctest.Wait()
		assert.Equal(t, kept+1, c.datagrams.Load())
	})
}

func TestDatagramsContinuePastTheWindowOfTheirStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const datagramCount = 3000 // three times the largest window
		conn, c := connect(t)
		close(c.gate)
		for range datagramCount {
			require.NoError(t, conn.SendDatagram(acp.ADID{}, make([]byte, 1000)))
			require.NoError(t, conn.Send(acp.ControlChannel, &acp.Message{Status: 200}))
			synctest.Wait()
		}
		assert.EqualValues(t, datagramCount, c.datagrams.Load())
		assert.EqualValues(t, datagramCount, c.messages.Load())
	})
}

// A pipeListener is a listener in memory.
type pipeListener struct {
	net.Listener
	ctx   context.Context
	conns chan net.Conn
}

func (l pipeListener) Close() error { return nil }

func (l pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l pipeListener) dial(context.Context, acp.Address) (net.Conn, error) {
	near, far := net.Pipe()
	l.conns <- far
	return near, nil
}

func TestFiveQuietMinutesBesideASilentHandshake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pipes, agent := pipeListener{ctx: t.Context(), conns: make(chan net.Conn)}, auth.Generate()
		address := acp.Address{URI: "https://localhost/agent", Agent: agent.Identity()}
		bt.Serve(t, bt.Echo, acp.ServerOptions{}, stream.Listen(pipes, stream.ServerTLS(agent.TLS())))
		start := time.Now()
		silent, _ := pipes.dial(t.Context(), address)

		counter := &bt.Counter{Binding: stream.ClientTLS(auth.Generate().TLS(), pipes.dial)}
		d := bt.Initiate(t, bt.Client(t, counter, acp.ClientOptions{}), address)
		assert.Less(t, time.Since(start), time.Second)
		_, _ = io.Copy(io.Discard, silent)
		assert.Equal(t, 10*time.Second, time.Since(start))

		time.Sleep(5 * time.Minute)
		assert.Equal(t, acp.Active, d.State())
		bt.RequireEcho(t, d, "after")
		assert.EqualValues(t, 1, counter.Conns.Load())
	})
}
