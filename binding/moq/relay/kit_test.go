package relay

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/binding/moq"
)

// The kit expects identities on the channel, which a relay does not carry, so these wrappers supply them.
// The other tests of this package authenticate in band.
func TestBindingThroughTheRelay(t *testing.T) {
	acptest.TestBinding(t, func(t *testing.T) (acp.Binding, acp.Listener, acp.Address) {
		r := newUnstartedFixture(t)
		r.startRelay("127.0.0.1:0")
		ln, err := moq.ListenAtRelay(r.relay.Address(), r.address, r.agent.TLS())
		require.NoError(t, err)
		alice, agent := r.alice.Identity(), r.agent.Identity()
		return namedBinding{moq.New(r.alice.TLS(), moq.ThroughRelay(r.relay.Address())), acp.Endpoints{Local: alice, Peer: agent}},
			namedListener{ln, acp.Endpoints{Local: agent, Peer: alice}}, r.address
	})
}

type namedBinding struct {
	acp.Binding
	endpoints acp.Endpoints
}

func (b namedBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := b.Binding.Dial(ctx, address)
	return namedConn{Conn: conn, endpoints: b.endpoints}, err
}

type namedListener struct {
	*moq.Listener
	endpoints acp.Endpoints
}

func (l namedListener) Accept(ctx context.Context) (acp.Conn, error) {
	conn, err := l.Listener.Accept(ctx)
	follower, _ := conn.(acp.Follower)
	return namedConn{conn, follower, l.endpoints}, err
}

type namedConn struct {
	acp.Conn
	acp.Follower
	endpoints acp.Endpoints
}

func (c namedConn) Endpoints() acp.Endpoints { return c.endpoints }
