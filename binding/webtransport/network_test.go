package webtransport_test

import (
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/udpproxy"
)

// A proxied is an active dialog through a proxy, on real sockets.
type proxied struct {
	*acp.Dialog
	proxy   *udpproxy.Proxy
	binding *webtransport.Binding
	counter *bt.Counter
	server  *acp.Server
}

func newProxied(t *testing.T, agent acp.Agent) proxied {
	ln := listen(t)
	p := proxied{proxy: udpproxy.New(t, ln.Address("/agent")), binding: webtransport.New(auth.Generate().TLS())}
	p.server = bt.Serve(t, agent, acp.ServerOptions{}, ln)
	p.counter = &bt.Counter{Binding: p.binding, IsAlwaysAwaiting: true} // an idle client shows its new port only after 14 s
	p.Dialog = bt.Initiate(t, bt.Client(t, p.counter, acp.ClientOptions{}), p.proxy.Address())
	return p
}

// requireUninterrupted shows that the agent still reaches the client, which has sent nothing but its INITIATE.
func (p proxied) requireUninterrupted(t *testing.T) {
	t.Helper()
	ctx := bt.Context(t)
	written, err := p.server.Dialog(p.ID()).Append(ctx, acp.Text("still there?"))
	require.NoError(t, err)
	for event, err := range p.Events(ctx, written.Seq-1) {
		require.NoError(t, err)
		if _, ok := event.(acp.Entry); ok {
			break
		}
	}
	assert.Equal(t, acp.Active, p.State())
	assert.EqualValues(t, 1, p.counter.Conns.Load(), "connections")
	assert.EqualValues(t, 1, p.counter.Messages.Load(), "messages")
}

func TestMigration(t *testing.T) {
	p := newProxied(t, bt.Echo)
	for range 8 { // more than the connection IDs that a server hands out at once
		before := p.proxy.Clients()
		require.NoError(t, p.binding.Migrate(bt.Context(t)))
		assert.Greater(t, p.proxy.Clients(), before)
		p.requireUninterrupted(t)
	}
	bt.RequireEcho(t, p.Dialog, strings.Repeat("moved ", 100_000))
}

func TestFailedMigrationKeepsTheConnection(t *testing.T) {
	p := newProxied(t, bt.Echo)
	p.proxy.Set(udpproxy.Faults{Loss: 1})
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, p.binding.Migrate(ctx), context.DeadlineExceeded)
	p.proxy.Set(udpproxy.Faults{})
	p.requireUninterrupted(t)
}

func TestNATRebinding(t *testing.T) {
	p := newProxied(t, bt.Echo)
	for range 2 {
		p.proxy.Rebind()
		p.requireUninterrupted(t)
	}
	p.proxy.Rebind()
	bt.RequireEcho(t, p.Dialog, "from a new port")
	assert.EqualValues(t, 1, p.counter.Conns.Load())
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

// Twice the agent waits until the client has shown something, so the answer cannot come in one piece.
func TestStreamingOnABadNetwork(t *testing.T) {
	const words = 20
	shown := make(chan struct{}, words)
	p := newProxied(t, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		w := t.Reply("text/plain")
		for i := range words {
			_, _ = io.WriteString(w, "word ")
			if i%10 == 4 {
				select {
				case <-shown:
				case <-ctx.Done():
				}
			}
			time.Sleep(2 * time.Millisecond)
		}
		return nil
	}))
	bad := udpproxy.Faults{Loss: 0.2, Delay: time.Millisecond, Jitter: 5 * time.Millisecond}
	p.proxy.Set(bad)
	out, err := p.Send(bt.Context(t), acp.Text("go"))
	require.NoError(t, err)
	var seen []byte
	answer, err := out.Stream(bt.Context(t), writerFunc(func(b []byte) {
		if len(seen) == 0 {
			p.proxy.Set(udpproxy.Faults{Loss: 1})
			time.AfterFunc(200*time.Millisecond, func() { p.proxy.Set(bad) })
		}
		seen = append(seen, b...)
		shown <- struct{}{}
	}))
	require.NoError(t, err)
	assert.Equal(t, strings.Repeat("word ", words), string(seen))
	assert.Equal(t, seen, answer.Body)
	assert.NotZero(t, p.proxy.Stats().Dropped)
}
