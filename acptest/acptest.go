// Package acptest helps to test agents, applications, bindings and stores.
//
// [Start] gives an agent's unit test a server and a client. They talk over a [Network], which is
// in memory and fails as it is told to. Both work under [testing/synctest], where timers cost nothing.
//
// [TestBinding], [TestConn] and [TestStore] prove that an implementation keeps its contract.
package acptest

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// Who and where the two sides of a [Rig] are.
const (
	Principal = acp.Identity("spiffe://example.org/principal")
	Agent     = acp.Identity("spiffe://example.org/agent")
	Address   = "https://example.org/#" + string(Agent)
)

// A Rig is a server and a client on a network of their own. They are closed when the test ends.
type Rig struct {
	Network *Network
	Server  *acp.Server
	Client  *acp.Client

	t testing.TB
}

// Start serves an agent at [Address], and connects a client as [Principal].
// opts may be nil. Without a Store the server keeps its dialogs in memory, and without Authorize it allows every request.
func Start(t testing.TB, agent acp.Agent, opts *acp.ServerOptions) *Rig {
	t.Helper()
	var o acp.ServerOptions
	if opts != nil {
		o = *opts
	}
	if o.Store == nil {
		o.Store = acp.NewMemoryStore()
	}
	if o.Authorize == nil {
		o.Authorize = func(context.Context, acp.Request) error { return nil }
	}
	r := &Rig{Network: NewNetwork(1), t: t}
	var err error
	r.Server, err = acp.NewServer(agent, &o)
	require.NoError(t, err)
	t.Cleanup(func() { r.Server.Close() })
	ln := r.Network.Listen(Agent)
	go func() { _ = r.Server.Serve(ln) }() // until the server is closed

	r.Client, err = acp.NewClient(r.Network.Binding(Principal), &acp.ClientOptions{Store: acp.NewMemoryStore()})
	require.NoError(t, err)
	t.Cleanup(func() { r.Client.Close() })
	return r
}

// Dialog initiates a dialog with the agent.
func (r *Rig) Dialog() *acp.Dialog {
	r.t.Helper()
	d, err := r.Client.Initiate(r.t.Context(), Address, nil)
	require.NoError(r.t, err)
	return d
}
