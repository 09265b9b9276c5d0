package moq

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	"github.com/acp/acp/binding/moq/internal/tracks"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt/wire"
)

func serve(t *testing.T) (*Listener, acp.Address) {
	ln, err := Listen("127.0.0.1:0", auth.Generate().TLS())
	require.NoError(t, err)
	moqtest.Serve(t, acp.ServerOptions{}, ln.Address("/"), ln)
	return ln, ln.Address("/")
}

func TestSessionsAreCapped(t *testing.T) {
	t.Parallel()
	ln, address := serve(t)
	ln.clients.Add(tracks.MaxSessions)
	binding := New(auth.Generate().TLS())
	_, err := binding.Dial(bt.Context(t), address)
	require.Error(t, err)

	ln.clients.Add(-1)
	bt.RequireEcho(t, bt.Initiate(t, bt.Client(t, binding, acp.ClientOptions{}), address), "a slot is free again")
}

func TestUnauthorizedPeersCannotTakeEveryNamespace(t *testing.T) {
	t.Parallel()
	ln, address := serve(t)
	ln.unattached.Add(maxUnattached)

	id := acp.NewADID()
	unauthorizedPeer := moqtest.NewRawClient(t, auth.Generate(), address, address, id)
	require.Equal(t, 404, unauthorizedPeer.Request("RESUME", id).Status)
	var refusal *wire.RequestError
	require.ErrorAs(t, unauthorizedPeer.Announce(bt.Context(t), tracks.NewLink(unauthorizedPeer.Dialog).Namespace(), nil), &refusal)
	assert.Equal(t, wire.ExcessiveLoad, refusal.Code)

	client := bt.Client(t, New(auth.Generate().TLS()), acp.ClientOptions{})
	for range 2 {
		bt.RequireEcho(t, bt.Initiate(t, client, address), "one at a time")
	}
}

func TestOffersWithoutAnAnswerAreForgotten(t *testing.T) {
	var a assets
	for request := range uint64(3 * maxExpected) {
		a.expect(&acp.Message{CSeq: acp.CSeq{Number: request}})
	}
	assert.LessOrEqual(t, len(a.expected), maxExpected)
}

func TestOnlyAnAssetThatWillComeIsSubscribedTo(t *testing.T) {
	cseq := acp.CSeq{Number: 1, Method: methodRetrieve}
	for held, expected := range map[string]bool{"0": true, "9": true, "10": false} {
		offer, answer := &acp.Message{CSeq: cseq}, &acp.Message{CSeq: cseq, Status: 200}
		offer.Set("Asset-Size", "10")
		answer.Set("Offset", held)
		var a assets
		a.expect(offer)
		assert.Equal(t, expected, a.follows(answer), "with %s bytes held", held)
		assert.False(t, a.follows(answer), "twice")
	}
}
