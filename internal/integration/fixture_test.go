package integration

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

const (
	principal     = acp.Identity("spiffe://example.org/ns/agent/client-1")
	agentIdentity = acp.Identity("spiffe://example.com/ns/agent/travel")
	uri           = "https://agent.example.com/travel"
	address       = uri + "#" + string(agentIdentity)
)

// A fixture is a server and its clients on pipes, in virtual time. A test can also send raw text to the server.
type fixture struct {
	*testing.T
	ctx         context.Context
	agent       acp.Agent
	options     acp.ServerOptions
	server      *acp.Server
	serverStore *failingStore // the running server's view of options.Store

	mu            sync.Mutex
	acceptedConns chan acp.Conn
	isOffline     bool
	pipes         []*pipeConn

	restarts sync.WaitGroup // a test may see its last event while a timer is still restarting the server
}

var echoAgent = acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
	_, err := t.Reply(t.Input.ContentType).Write(t.Input.Body)
	return err
})

// runWithFixture runs a test in a bubble, which also fails it if a goroutine is left over.
func runWithFixture(t *testing.T, a acp.Agent, opts acp.ServerOptions, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, a, opts)
		test(f)
		f.restarts.Wait()
	})
}

// newFixture starts a server. It must be called in a bubble.
func newFixture(t *testing.T, agent acp.Agent, options acp.ServerOptions) *fixture {
	if options.Store == nil {
		options.Store = acp.NewMemoryStore()
	}
	if options.Authorize == nil {
		options.Authorize = func(context.Context, acp.Request) error { return nil }
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*acp.T2)
	t.Cleanup(cancel)
	f := &fixture{T: t, ctx: ctx, agent: agent, options: options, acceptedConns: make(chan acp.Conn)}
	f.startServer()
	return f
}

func (f *fixture) startServer() {
	f.serverStore = &failingStore{Store: f.options.Store, BlobStore: f.options.Store.(acp.BlobStore)}
	options := f.options
	options.Store = f.serverStore
	srv, err := acp.NewServer(f.agent, &options)
	require.NoError(f, err)
	f.server = srv
	go func() { _ = srv.Serve(f) }()
	f.Cleanup(func() { srv.Close() })
}

func (f *fixture) restartServer() {
	f.restarts.Add(1)
	defer f.restarts.Done()
	f.server.Close()
	f.startServer()
}

func (f *fixture) Accept(ctx context.Context) (acp.Conn, error) {
	select {
	case conn := <-f.acceptedConns:
		return conn, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (f *fixture) Close() error { return nil }

// setOffline cuts all connections and refuses new ones, or ends that.
func (f *fixture) setOffline(offline bool) {
	f.mu.Lock()
	f.isOffline = offline
	for _, p := range f.pipes {
		p.Close()
	}
	f.pipes = nil
	f.mu.Unlock()
	synctest.Wait()
}

func (f *fixture) connect(ctx context.Context, identity acp.Identity) (*pipeConn, error) {
	clientConn, serverConn := newPipeConns(identity)
	f.mu.Lock()
	offline := f.isOffline
	f.pipes = append(f.pipes, clientConn)
	f.mu.Unlock()
	if offline {
		return nil, errors.New("the network is down")
	}
	select {
	case f.acceptedConns <- serverConn:
		return clientConn, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

type dialer struct {
	*fixture
	identity acp.Identity
}

func (d dialer) Dial(ctx context.Context, _ acp.Address) (acp.Conn, error) {
	return d.connect(ctx, d.identity)
}

func (f *fixture) newClient(opts acp.ClientOptions) *acp.Client {
	if opts.Store == nil {
		opts.Store = acp.NewMemoryStore()
	}
	c, err := acp.NewClient(dialer{f, principal}, &opts)
	require.NoError(f, err)
	f.Cleanup(func() { c.Close() })
	return c
}

// newDialog returns a new dialog of a new client.
func (f *fixture) newDialog() *acp.Dialog { return f.initiate(f.newClient(acp.ClientOptions{})) }

func (f *fixture) initiate(client *acp.Client) *acp.Dialog {
	f.Helper()
	d, err := client.Initiate(f.ctx, address, nil)
	require.NoError(f, err)
	return d
}

func (f *fixture) send(d *acp.Dialog, text string) *acp.Outgoing {
	f.Helper()
	out, err := d.Send(f.ctx, acp.Text(text))
	require.NoError(f, err)
	return out
}

func (f *fixture) waitForAnswer(out *acp.Outgoing) acp.Entry {
	f.Helper()
	answer, err := out.Answer(f.ctx)
	require.NoError(f, err)
	return answer
}

func (f *fixture) getAbort(entry acp.Entry) (abort *acp.AbortError) {
	f.Helper()
	require.ErrorAs(f, entry.Err(), &abort)
	return abort
}

func (f *fixture) ask(d *acp.Dialog, text string) string {
	f.Helper()
	answer, err := d.Ask(f.ctx, acp.Text(text))
	require.NoError(f, err)
	return string(answer.Body)
}

// getLogTexts returns the entries of a stored dialog as "type body".
func (f *fixture) getLogTexts(store acp.Store, id acp.ADID) (texts []string) {
	f.Helper()
	for e, err := range acp.History(f.ctx, store, id, acp.Range{}) {
		require.NoError(f, err)
		if e.Type == acp.System || e.Type == acp.Abort {
			e.Body = []byte(e.ContentType)
		}
		texts = append(texts, string(e.Type)+" "+string(e.Body))
	}
	return texts
}

// A pipeConn is an acp.Conn on one net.Pipe for each channel.
type pipeConn struct {
	endpoints  acp.Endpoints
	streams    map[acp.Channel]net.Conn
	peer       *pipeConn
	ctx        context.Context
	cancel     context.CancelFunc
	deliveries chan func(acp.Receiver)
}

func newPipeConns(client acp.Identity) (clientConn, serverConn *pipeConn) {
	ctx, cancel := context.WithCancel(context.Background())
	end := func(local, peer acp.Identity) *pipeConn {
		return &pipeConn{acp.Endpoints{Local: local, Peer: peer}, map[acp.Channel]net.Conn{}, nil, ctx, cancel, make(chan func(acp.Receiver), 64)}
	}
	clientConn, serverConn = end(client, agentIdentity), end(agentIdentity, client)
	clientConn.peer, serverConn.peer = serverConn, clientConn
	for _, ch := range []acp.Channel{acp.ControlChannel, acp.LogChannel} {
		a, b := net.Pipe()
		clientConn.streams[ch], serverConn.streams[ch] = a, b
		context.AfterFunc(ctx, func() { a.Close(); b.Close() })
	}
	return clientConn, serverConn
}

func (p *pipeConn) Endpoints() acp.Endpoints { return p.endpoints }

func (p *pipeConn) Close() error {
	p.cancel()
	return nil
}

func (p *pipeConn) Receive(r acp.Receiver) error {
	for ch, stream := range p.streams {
		go func() {
			in := acp.NewReader(stream)
			in.MaxBody = r.MaxBody
			for {
				m, err := in.ReadMessage()
				if bad, ok := errors.AsType[*acp.MessageError](err); ok {
					if r.Malformed(ch, bad); !bad.Fatal {
						continue
					}
				}
				if err != nil {
					return
				}
				r.Message(ch, m)
			}
		}()
	}
	for {
		select {
		case deliver := <-p.deliveries:
			deliver(r)
		case <-p.ctx.Done():
			return net.ErrClosed
		}
	}
}

func (p *pipeConn) Send(ch acp.Channel, messages ...*acp.Message) (err error) {
	var b []byte
	for _, m := range messages {
		if b, err = m.AppendBinary(b); err != nil {
			return err
		}
	}
	_, err = p.streams[ch].Write(b)
	return err
}

func (p *pipeConn) SendDatagram(_ acp.ADID, b []byte) error {
	b = append([]byte(nil), b...)
	select {
	case p.peer.deliveries <- func(r acp.Receiver) { r.Datagram(b) }:
	default:
	}
	return nil
}

func (p *pipeConn) OpenAsset(ctx context.Context, _ acp.ADID, _ uint64) (io.WriteCloser, error) {
	out, in := io.Pipe()
	context.AfterFunc(ctx, func() { in.CloseWithError(net.ErrClosed) })
	p.peer.deliveries <- func(r acp.Receiver) { go r.Asset(out) }
	return in, nil
}
