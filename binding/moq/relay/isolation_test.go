package relay

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	"github.com/acp/acp/binding/moq/internal/tracks"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
	"github.com/acp/acp/internal/quicnet/virtualnet"
)

// checkTurnsAreFast has turns for 5 s, which is less than any of the relay's timeouts.
func checkTurnsAreFast(t *testing.T, d *acp.Dialog) {
	for range 10 {
		time.Sleep(500 * time.Millisecond)
		start := time.Now()
		bt.RequireEcho(t, d, strings.Repeat("x", 10_000))
		require.Less(t, time.Since(start), time.Second)
	}
}

// stallReplay subscribes to a link's replay track and reads nothing. It returns why that ends.
func stallReplay(ctx context.Context, b *moqtest.RawClient) <-chan error {
	return bt.Go(func() error {
		return b.Subscribe(ctx, b.Track(tracks.Replay), wire.Params{}, moqt.Sink{Subgroup: func(ctx context.Context, _ *moqt.Reader) error {
			<-ctx.Done()
			return nil
		}})
	})
}

func TestStalledReadersDelayNoOtherClient(t *testing.T) {
	const stalledCount = 72 // their unread bytes exceed the window of the agent's connection
	defer func(limit int) { maxBlockedStreams = limit }(maxBlockedStreams)
	maxBlockedStreams = 24
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		n.RTT = 2 * time.Millisecond
		r := newFixture(t, func(r *fixture) { r.serverOptions.Limits.DialogDevices = stalledCount + 1 })
		healthy := r.initiate(r.client(nil))
		attach := func(key *auth.Key, method string, id acp.ADID) *moqtest.RawClient {
			b := moqtest.NewRawClient(t, key, r.relay.Address(), r.address, id)
			require.Equal(t, 2, b.Request(method, id).Status/100)
			return b
		}
		singleID, manyID, manyKey := acp.NewADID(), acp.NewADID(), auth.Generate()
		single, many := attach(auth.Generate(), "INITIATE", singleID), []*moqtest.RawClient{attach(manyKey, "INITIATE", manyID)}
		for len(many) < stalledCount {
			many = append(many, attach(manyKey, "RESUME", manyID))
		}
		for _, id := range []acp.ADID{singleID, manyID} {
			moqtest.AppendEntries(t, r.server, id, strings.Repeat("x", 1<<20), 1)
		}
		singleEnded := stallReplay(r.ctx, single)
		time.Sleep(time.Second)
		for _, b := range many {
			stallReplay(r.ctx, b)
		}
		checkTurnsAreFast(t, healthy)
		assert.Empty(t, singleEnded, "only the identity with the most blocked streams loses any")
	})
}

// openGroups begins a dialog, and passes its entries groups from 1 on to write. Group 0 never comes.
func (r *fixture) openGroups(groupCount uint64, write func(*moqt.Writer) error) *moqtest.RawClient {
	id := acp.NewADID()
	b := moqtest.NewRawClient(r.t, auth.Generate(), r.relay.Address(), r.address, id)
	require.Equal(r.t, 200, b.Request("INITIATE", id).Status)
	entries := bt.Next(r.t, b.Entries)
	go func() {
		for group := range groupCount {
			if w, err := entries.OpenSubgroup(tracks.Subgroup(tracks.Entries, group+1)); err != nil || write(w) != nil {
				return
			}
		}
	}()
	return b
}

func TestOpenStreamsDelayNoOtherClient(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		n.RTT = 2 * time.Millisecond
		r := newFixture(t)
		for range 3 { // together they open more streams than the agent allows
			r.openGroups(1500, (*moqt.Writer).Flush)
		}
		time.Sleep(500 * time.Millisecond)
		start := time.Now()
		healthy := r.initiate(r.client(nil))
		assert.Less(t, time.Since(start), time.Second)
		checkTurnsAreFast(t, healthy)
	})
}

func TestWaitingGroupsAreLimited(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, n *virtualnet.Network) {
		n.RTT = 2 * time.Millisecond
		r := newFixture(t)
		start := time.Now()
		lossTime := r.openGroups(300, (*moqt.Writer).Close).AwaitLoss()
		assert.Less(t, lossTime.Sub(start), moqt.ReorderTimeout/2, "the link must end before the wait for group 0 does")
	})
}
