package main

import (
	"context"
	"crypto/tls"
	"path/filepath"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

// A setup says what our side runs on. The zero value is WebTransport and memory stores, with default options.
type setup struct {
	transport      transport
	server, client func(*env) acp.Store
	signed         bool
}

// A transport listens on loopback, and returns the address and how to make a binding that reaches it.
type transport func(e *env, server *tls.Config) (acp.Listener, acp.Address, func(client *tls.Config) acp.Binding)

func overWebTransport(opts ...webtransport.Option) transport {
	return func(_ *env, server *tls.Config) (acp.Listener, acp.Address, func(*tls.Config) acp.Binding) {
		ln := must(webtransport.Listen("127.0.0.1:0", server, opts...))
		return ln, ln.Address("/bench"), func(client *tls.Config) acp.Binding { return webtransport.New(client, opts...) }
	}
}

func memoryStore(*env) acp.Store { return acp.NewMemoryStore() }

func sqliteStore(e *env) acp.Store {
	store := must(sqlite.Open(filepath.Join(e.tempDir(), "acp.db")))
	e.closeAtEnd(store)
	return store
}

var (
	agentKey     = auth.Generate()
	principalKey = auth.Generate()
)

var echo = acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
	_, err := t.Reply(t.Input.ContentType).Write(t.Input.Body)
	return err
})

// A testServer is a server that runs in this process.
type testServer struct {
	setup
	srv     *acp.Server
	store   acp.Store
	address string
	binding func(*tls.Config) acp.Binding
}

func (s setup) serve(e *env, agent acp.Agent) *testServer {
	if s.transport == nil {
		s.transport = overWebTransport()
	}
	if s.server == nil {
		s.server = memoryStore
	}
	if s.client == nil {
		s.client = memoryStore
	}
	opts := &acp.ServerOptions{Store: s.server(e), Authorize: auth.Allow(principalKey.Identity()), Signatures: s.signatures(agentKey)}
	srv := must(acp.NewServer(agent, opts))
	ln, address, binding := s.transport(e, agentKey.TLS())
	go func() { _ = srv.Serve(ln) }() // it ends with the server
	e.closeAtEnd(srv)
	return &testServer{s, srv, opts.Store, address.String(), binding}
}

func (s setup) signatures(key *auth.Key) (signatures acp.Signatures) {
	if s.signed {
		signatures = key.Signatures()
		signatures.Require = true
	}
	return signatures
}

func (s *testServer) newClient(e *env, store acp.Store) *acp.Client {
	client := must(acp.NewClient(s.binding(principalKey.TLS()), &acp.ClientOptions{Store: store, Signatures: s.signatures(principalKey)}))
	e.closeAtEnd(client)
	return client
}

// dialogs returns n new dialogs of one new client.
func (s *testServer) dialogs(e *env, n int) []*acp.Dialog {
	client := s.newClient(e, s.client(e))
	dialogs := make([]*acp.Dialog, n)
	runParallel(n, func(i int) { dialogs[i] = must(client.Initiate(e.ctx, s.address, nil)) })
	return dialogs
}
