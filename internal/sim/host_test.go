package sim

import (
	"context"
	"iter"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// Fixtures for the scripted tests.

var echoAgent = acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
	_, err := t.Reply("text/plain").Write(t.Input.Body)
	return err
})

func authorizeEveryone(context.Context, acp.Request) error { return nil }

// runScripted runs a test in virtual time, with a store for its servers and a context that ends if it hangs.
func runScripted(t *testing.T, test func(t *testing.T, ctx context.Context, store acp.Store)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		test(t, ctx, acp.NewMemoryStore())
	})
}

// A host is a server on a network of its own, so that a test can choose among servers.
type host struct {
	*acp.Server
	t   *testing.T
	net *acptest.Network
}

func newHost(t *testing.T, store acp.Store, agent acp.Agent, opts acp.ServerOptions) *host {
	opts.Store, opts.Authorize = store, authorizeEveryone
	h := &host{Server: must(acp.NewServer(agent, &opts)), t: t}
	t.Cleanup(func() { h.Close() })
	return h.listenOn(acptest.NewNetwork(1))
}

// listenOn returns the host as it is reached over another network.
func (h *host) listenOn(net *acptest.Network) *host {
	ln := net.Listen(acptest.Agent)
	go func() { _ = h.Serve(ln) }()
	return &host{h.Server, h.t, net}
}

func (h *host) withLatency(latency time.Duration) *host {
	net := acptest.NewNetwork(1)
	net.SetFaults(acptest.Faults{Latency: latency})
	return h.listenOn(net)
}

func (h *host) newClient(opts acp.ClientOptions) *acp.Client {
	return h.newClientOn(h.net.Binding(acptest.Principal), opts)
}

func (h *host) newClientOn(binding acp.Binding, opts acp.ClientOptions) *acp.Client {
	if opts.Store == nil {
		opts.Store = acp.NewMemoryStore()
	}
	c := must(acp.NewClient(binding, &opts))
	h.t.Cleanup(func() { c.Close() })
	return c
}

func (h *host) newDialog(ctx context.Context) *acp.Dialog {
	return must(h.newClient(acp.ClientOptions{}).Initiate(ctx, acptest.Address, nil))
}

func (h *host) resumeOnNewClient(ctx context.Context, d *acp.Dialog) *acp.Dialog {
	return must(h.newClient(acp.ClientOptions{}).Resume(ctx, acptest.Address, d.ID()))
}

// getLogTexts returns the entries of all dialogs in a store as "type body", without the system's.
func getLogTexts(t *testing.T, store acp.Store) (all []string) {
	for info, err := range acp.Dialogs(t.Context(), store) {
		for e, err := range acp.History(t.Context(), store, must(info, err).ID, acp.Range{}) {
			if must(e, err).Type == acp.Abort {
				all = append(all, "abort")
			} else if e.Type != acp.System {
				all = append(all, string(e.Type)+" "+string(e.Body))
			}
		}
	}
	return all
}

func expectEcho(t *testing.T, ctx context.Context, d *acp.Dialog, text string) {
	t.Helper()
	answer, err := d.Ask(ctx, acp.Text(text))
	require.NoError(t, err)
	require.Equal(t, text, string(answer.Body))
}

// collectEvents returns the events of one type that a reader gets from now on.
func collectEvents[E acp.Event](ctx context.Context, d *acp.Dialog) <-chan E {
	events := make(chan E, 1000)
	go func() {
		for ev, err := range d.Events(ctx, 0) {
			if ev, ok := ev.(E); err == nil && ok {
				events <- ev
			}
		}
	}()
	synctest.Wait()
	return events
}

// An interceptedStore is a store whose calls a test can fail or block.
type interceptedStore struct {
	acp.Store
	interceptor atomic.Pointer[func(step string) error] // the steps are load, records, commit, and committed
}

func (g *interceptedStore) setInterceptor(interceptor func(step string) error) {
	g.interceptor.Store(&interceptor)
}

func (g *interceptedStore) intercept(step string) error {
	if interceptor := g.interceptor.Load(); interceptor != nil && *interceptor != nil {
		return (*interceptor)(step)
	}
	return nil
}

func (g *interceptedStore) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	if err := g.intercept("load"); err != nil {
		return acp.Head{}, err
	}
	return g.Store.Load(ctx, id)
}

func (g *interceptedStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	if err := g.intercept("records"); err != nil {
		return func(yield func(acp.Record, error) bool) { yield(acp.Record{}, err) }
	}
	return g.Store.Records(ctx, id, r)
}

func (g *interceptedStore) Commit(ctx context.Context, writes []acp.Write) (errs []error) {
	for _, w := range writes {
		err := g.intercept("commit")
		if err == nil {
			err = g.Store.Commit(ctx, []acp.Write{w})[0]
		}
		if err == nil {
			err = g.intercept("committed")
		}
		errs = append(errs, err)
	}
	return errs
}

// A delayingBinding is a binding that delays the requests of one method until it is released.
type delayingBinding struct {
	acp.Binding
	method  string
	release chan struct{}
}

func (h *host) newDelayingBinding(method string) delayingBinding {
	return delayingBinding{h.net.Binding(acptest.Principal), method, make(chan struct{})}
}

func (d delayingBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := d.Binding.Dial(ctx, address)
	return delayedConn{conn, d}, err
}

type delayedConn struct {
	acp.Conn
	delayingBinding
}

func (c delayedConn) Send(ch acp.Channel, messages ...*acp.Message) error {
	for _, m := range messages {
		if late := *m; m.Method == c.method {
			go func() {
				<-c.release
				_ = c.Conn.Send(ch, &late)
			}()
		} else if err := c.Conn.Send(ch, m); err != nil {
			return err
		}
	}
	return nil
}
