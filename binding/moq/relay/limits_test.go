package relay

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	"github.com/acp/acp/binding/moq/internal/tracks"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt/wire"
)

// acquireSlots acquires slots for an identity, and returns what frees the last.
func (r *fixture) acquireSlots(q *quota, identity acp.Identity, capacity int) (release func()) {
	for range capacity {
		var err error
		release, err = q.acquire(identity)
		require.NoError(r.t, err)
	}
	return release
}

func (r *fixture) dial(key *auth.Key) error {
	conn, err := moq.New(key.TLS(), moq.ThroughRelay(r.relay.Address())).Dial(r.ctx, r.address)
	if err == nil {
		r.t.Cleanup(func() { conn.Close() })
	}
	return err
}

func TestSessionsAreCapped(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.relay.clients.Add(tracks.MaxSessions)
	require.Error(t, r.dial(r.alice))
	r.startServer(r.store) // an agent needs no slot

	r.relay.clients.Add(-1)
	bt.RequireEcho(t, r.initiate(r.client(nil)), "a slot is free again")
}

func TestOneClientCannotTakeEverySlot(t *testing.T) {
	t.Parallel()
	r, heavyUser := newFixture(t), auth.Generate()
	r.acquireSlots(r.term().links, heavyUser.Identity(), tracks.MaxRelayedLinks/2)
	assert.ErrorContains(t, r.dial(heavyUser), "one client may have 750 dialogs")
	bt.RequireEcho(t, r.initiate(r.client(nil)), "others are served")
}

func TestSlotsAreCapped(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.acquireSlots(r.term().links, "a", tracks.MaxRelayedLinks/2)
	release := r.acquireSlots(r.term().links, "b", tracks.MaxRelayedLinks/2)
	assert.ErrorContains(t, r.dial(r.alice), "at most 1500 dialogs")
	release()
	assert.NoError(t, r.dial(r.alice))
}

// The agent waits for the RETRIEVE of each, and a session on which too many requests wait refuses everybody's.
func TestAssetTracksAreCapped(t *testing.T) {
	t.Parallel()
	r, id := newFixture(t), acp.NewADID()
	b := moqtest.NewRawClient(t, r.alice, r.relay.Address(), r.address, id)
	require.Equal(t, 404, b.Request("RESUME", id).Status)
	r.acquireSlots(r.term().assets, r.alice.Identity(), maxAssets/2)
	assert.Equal(t, wire.ExcessiveLoad, b.Read(b.Track(tracks.Asset), false))
}
