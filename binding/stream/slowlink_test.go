//go:build !js

package stream_test

import (
	"bytes"
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/stream"
	bt "github.com/acp/acp/internal/bindingtest"
)

// throttle returns a connection that leads to conn through a proxy with unlimited buffers.
func throttle(conn net.Conn, bitsPerSecond int, rtt time.Duration) net.Conn {
	type segment struct {
		data    []byte
		arrival time.Time
	}
	forward := func(from, to net.Conn) {
		link, queue := bt.Bottleneck{BitsPerSecond: bitsPerSecond}, make(chan segment, 1<<16)
		defer close(queue)
		go func() {
			defer to.Close()
			for s := range queue {
				time.Sleep(time.Until(s.arrival))
				if _, err := to.Write(s.data); err != nil {
					return
				}
			}
		}()
		for buffer := make([]byte, 1400); ; {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			queue <- segment{bytes.Clone(buffer[:n]), time.Now().Add(link.Enqueue(n) + rtt/2)}
		}
	}
	near, far := net.Pipe()
	go forward(far, conn)
	go forward(conn, far)
	return near
}

func TestLargeEntryOnASlowLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Hour) }) // for the proxy to drain
		pipes, agent := pipeListener{ctx: t.Context(), conns: make(chan net.Conn)}, auth.Generate()
		bt.Serve(t, bt.Echo, acp.ServerOptions{}, stream.Listen(pipes, stream.ServerTLS(agent.TLS())))
		binding := stream.ClientTLS(auth.Generate().TLS(), func(ctx context.Context, address acp.Address) (net.Conn, error) {
			conn, err := pipes.dial(ctx, address)
			return throttle(conn, bt.SlowLinkRate, 100*time.Millisecond), err
		})
		bt.CheckSlowLink(t, binding, acp.Address{URI: "https://localhost/agent", Agent: agent.Identity()}, 2)
	})
}

func TestSendReturnsWhenALargeEntryHasArrived(t *testing.T) {
	const size = 1 << 20
	for _, link := range []struct {
		bitsPerSecond int
		rtt, overhead time.Duration // the most that a send may take beyond the link's own time
	}{
		{32_000, 300 * time.Millisecond, time.Minute},
		{128_000, 100 * time.Millisecond, 10 * time.Second},
		{10_000_000, 600 * time.Millisecond, 8 * time.Second},
		{1_000_000_000, 50 * time.Millisecond, time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			t.Cleanup(func() { time.Sleep(time.Hour) })
			far, receiver, lost := receive(t)
			close(receiver.gate)
			conn, err := stream.Client(t.Context(), throttle(far, link.bitsPerSecond, link.rtt), acp.Endpoints{})
			require.NoError(t, err)
			defer conn.Close()
			time.Sleep(time.Second)

			start := time.Now()
			require.NoError(t, conn.Send(acp.LogChannel, &acp.Message{Method: "LIST", URI: "https://a/", Body: make([]byte, size)}))
			overhead := time.Since(start) - size*8*time.Second/time.Duration(link.bitsPerSecond)
			synctest.Wait()
			assert.EqualValues(t, 1, receiver.messages.Load(), "%+v", link)
			assert.Less(t, overhead, link.overhead, "%+v", link)
			assert.Empty(t, lost)
			t.Log(link, overhead)
		})
	}
}
