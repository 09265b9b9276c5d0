//go:build !js

package stream_test

import (
	"bytes"
	"io"
	"net"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/stream"
)

func countGoroutinesIn(function string) int {
	stacks := make([]byte, 1<<20)
	return bytes.Count(stacks[:runtime.Stack(stacks, true)], []byte(function+"("))
}

func TestIdleStreamsHoldNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const streamRead = "(*Stream).Read"
		otherCount := countGoroutinesIn(streamRead)
		conn, c := connect(t)
		close(c.gate)
		conn.(acp.Extender).Agree([]string{acp.LogRun})
		go func() { _ = conn.Receive(new(counter)) }()
		m := &acp.Message{Method: "LIST", URI: "https://a/", Body: make([]byte, 20<<10)}
		for i := range int64(40) { // more than a stream's window
			require.NoError(t, conn.Send(acp.ControlChannel, m))
			require.NoError(t, conn.Send(acp.LogChannel, m))
			synctest.Wait()
			require.Equal(t, 2*(i+1), c.messages.Load())
			time.Sleep(time.Duration(i%4) * 500 * time.Millisecond) // before, at and after the idle timeout
		}
		assert.LessOrEqual(t, countGoroutinesIn(streamRead), otherCount)
	})
}

func TestIdleStreamsReleaseTheirSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		far, c, _ := receive(t)
		close(c.gate)
		open := opener(t, far)
		open(acp.ControlChannel.Preamble())
		const streamCount = 200 // more than are read at once
		for i := range streamCount {
			s := open(acp.LogChannel.Preamble() + head + "body")
			time.Sleep(2 * time.Second)
			if i%2 == 0 {
				require.NoError(t, s.Reset())
			} else {
				require.NoError(t, s.CloseWrite())
				require.Zero(t, timeUntilReset(s))
			}
		}
		assert.EqualValues(t, streamCount, c.messages.Load())
		assert.Zero(t, c.malformed.Load())
	})
}

// A lossyConn counts its writes, and discards them once isDown is set.
type lossyConn struct {
	io.ReadWriteCloser
	isDown     *atomic.Bool
	writeCount atomic.Int64
}

func (c *lossyConn) Write(p []byte) (int, error) {
	if c.writeCount.Add(1); c.isDown.Load() {
		return len(p), nil
	}
	return c.ReadWriteCloser.Write(p)
}

// Close tells the peer nothing.
func (c *lossyConn) Close() error { return c.ReadWriteCloser.(net.Conn).SetDeadline(time.Now()) }

func TestKeepAliveTimes(t *testing.T) {
	for _, test := range []struct {
		isAwaiting                  bool
		pingInterval, clientTimeout time.Duration
	}{{true, 15 * time.Second, 35 * time.Second}, {false, 25 * time.Second, 50 * time.Second}} {
		synctest.Test(t, func(t *testing.T) {
			near, far := net.Pipe()
			var isDown atomic.Bool
			serverEnd := &lossyConn{ReadWriteCloser: far, isDown: &isDown}
			server := stream.Server(serverEnd, acp.Endpoints{})
			client, err := stream.Client(t.Context(), &lossyConn{ReadWriteCloser: near, isDown: &isDown}, acp.Endpoints{})
			require.NoError(t, err)
			client.(acp.AwaitObserver).SetAwaiting(test.isAwaiting)
			var lossTimes [2]<-chan time.Time
			for i, conn := range []acp.Conn{client, server} {
				lossTime := make(chan time.Time, 1)
				lossTimes[i] = lossTime
				go func() {
					assert.ErrorContains(t, conn.Receive(new(counter)), "keepalive")
					lossTime <- time.Now()
				}()
			}
			synctest.Wait()
			serverEnd.writeCount.Store(0)
			time.Sleep(10 * test.pingInterval)
			synctest.Wait()
			assert.EqualValues(t, 10, serverEnd.writeCount.Load(), "only one end sends pings")

			isDown.Store(true)
			start := time.Now()
			assert.LessOrEqual(t, (<-lossTimes[1]).Sub(start), 45*time.Second)
			assert.LessOrEqual(t, (<-lossTimes[0]).Sub(start), test.clientTimeout)
		})
	}
}
