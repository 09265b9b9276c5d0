// Package bindingtest runs a real client and server over a binding, for tests.
package bindingtest

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// Timeout bounds every wait. It is long, so that a busy machine passes.
const Timeout = 60 * time.Second

// Echo is an agent that answers with its input.
var Echo = acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
	_, err := t.Reply(t.Input.ContentType).Write(t.Input.Body)
	return err
})

// Context returns a context that ends with the test, or after 3 times Timeout: under the race detector, some tests take 30 s on an idle machine.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 3*Timeout)
	t.Cleanup(cancel)
	return ctx
}

// Serve runs a server that admits everyone, until the test ends. The store defaults to memory.
func Serve(t testing.TB, agent acp.Agent, opts acp.ServerOptions, listeners ...acp.Listener) *acp.Server {
	t.Helper()
	if opts.Store == nil {
		opts.Store = acp.NewMemoryStore()
	}
	opts.Authorize = func(context.Context, acp.Request) error { return nil }
	srv, err := acp.NewServer(agent, &opts)
	require.NoError(t, err)
	t.Cleanup(func() { srv.Close() })
	for _, ln := range listeners {
		go func() { _ = srv.Serve(ln) }()
	}
	return srv
}

// Client returns a client that is closed when the test ends. The store defaults to memory.
func Client(t testing.TB, binding acp.Binding, opts acp.ClientOptions) *acp.Client {
	t.Helper()
	if opts.Store == nil {
		opts.Store = acp.NewMemoryStore()
	}
	client, err := acp.NewClient(binding, &opts)
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

// Initiate returns an active dialog.
func Initiate(t testing.TB, client *acp.Client, address acp.Address) *acp.Dialog {
	t.Helper()
	d, err := client.Initiate(Context(t), address.String(), nil)
	require.NoError(t, err)
	return d
}

// RequireEcho has a turn with [Echo].
func RequireEcho(t testing.TB, d *acp.Dialog, text string) {
	t.Helper()
	answer, err := d.Ask(Context(t), acp.Text(text))
	require.NoError(t, err)
	require.True(t, text == string(answer.Body), "the answer is %.80q", answer.Body)
}

// Go runs f in a goroutine, for [Next] to wait on.
func Go[T any](f func() T) <-chan T {
	result := make(chan T, 1)
	go func() { result <- f() }()
	return result
}

// Next receives from c, or fails the test after Timeout.
func Next[T any](t testing.TB, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(Timeout):
		require.FailNow(t, "timed out")
	}
	return v
}

// WaitUntil polls condition, and fails the test if it is still false after Timeout.
func WaitUntil(t testing.TB, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !condition(); time.Sleep(2 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the condition was still false after %v", Timeout)
	}
}

// Heap returns the bytes of live objects and stacks.
func Heap() int64 {
	runtime.GC()
	runtime.GC() // the second empties pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

// A Counter is a binding that counts its connections, and the messages that they send.
type Counter struct {
	acp.Binding
	Conns, Messages atomic.Int64
	// IsAlwaysAwaiting keeps from the connections that the client is idle.
	IsAlwaysAwaiting bool
}

// Dial implements [acp.Binding].
func (c *Counter) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := c.Binding.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	c.Conns.Add(1)
	return counted{conn, conn.(acp.Extender), c}, nil
}

type counted struct {
	acp.Conn
	acp.Extender
	counter *Counter
}

func (c counted) SetAwaiting(awaiting bool) {
	if conn, ok := c.Conn.(interface{ SetAwaiting(bool) }); ok && !c.counter.IsAlwaysAwaiting {
		conn.SetAwaiting(awaiting)
	}
}

func (c counted) Send(ch acp.Channel, messages ...*acp.Message) error {
	c.counter.Messages.Add(int64(len(messages)))
	return c.Conn.Send(ch, messages...)
}
