package integration

import (
	"context"
	"iter"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestShutdownMeetsItsDeadlineWhileTheStoreStalls(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		if turn.Attempt == 1 {
			<-ctx.Done()
		}
		return echoAgent(ctx, turn)
	})
	store := newUnreliableStore()
	runWithFixture(t, agent, acp.ServerOptions{Store: store}, func(f *fixture) {
		out := f.send(f.newDialog(), "hello")
		synctest.Wait()
		store.commitDelay.Store(int64(time.Minute))

		ctx, cancel := context.WithTimeout(f.ctx, 100*time.Millisecond)
		defer cancel()
		start := time.Now()
		require.ErrorIs(f, f.server.Shutdown(ctx), context.DeadlineExceeded)
		assert.Less(f, time.Since(start), time.Second)

		store.commitDelay.Store(0)
		f.restartServer()
		assert.Equal(f, "hello", string(f.waitForAnswer(out).Body))
	})
}

func TestFailedCommitReleasesTheDialogQuota(t *testing.T) {
	store := newUnreliableStore()
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store, Limits: acp.Limits{IdentityDialogs: 1}}, func(f *fixture) {
		c := f.newRawClient(principal)
		initiate := acp.Message{To: agentIdentity}
		store.commitFailures.Store(1)
		c.expectStatus(acp.StatusUnavailable, c.sendRequest(acp.MethodInitiate, initiate))
		c.id = acp.NewADID()
		c.expectStatus(acp.StatusOK, c.sendRequest(acp.MethodInitiate, initiate))
		c.id = acp.NewADID()
		c.expectStatus(acp.StatusOverLimit, c.sendRequest(acp.MethodInitiate, initiate))
	})
}

func TestFailedCommitReleasesTheAssetQuota(t *testing.T) {
	store := newUnreliableStore()
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store, Limits: acp.Limits{IdentityAssets: 1_000_000}}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.expectStatus(acp.StatusOK, c.sendRequest(acp.MethodInitiate, acp.Message{To: agentIdentity}))
		offerAsset := func(ref acp.Digest) *acp.Message {
			return c.sendRequest(acp.MethodRetrieve, acp.Message{}, "Asset-Ref", ref.String(), "Asset-Size", "600000")
		}
		store.commitFailures.Store(1)
		c.expectStatus(acp.StatusUnavailable, offerAsset(acp.Digest{1}))
		c.expectStatus(acp.StatusOK, offerAsset(acp.Digest{1}))
		c.expectStatus(acp.StatusOverLimit, offerAsset(acp.Digest{2}))
	})
}

func TestAgentsAssetCountsOnceAfterAFailedCommit(t *testing.T) {
	store := newUnreliableStore()
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store, Limits: acp.Limits{IdentityAssets: 1_000_000}}, func(f *fixture) {
		d := f.server.Dialog(f.newDialog().ID())
		store.commitFailures.Store(1)
		asset, err := d.Attach(f.ctx, newRandomReader(1, 600_000), acp.Asset{})
		require.NoError(f, err)
		assert.Zero(f, store.commitFailures.Load())
		require.NoError(f, readAsset(f.ctx, d, asset))
		_, err = d.Attach(f.ctx, newRandomReader(2, 600_000), acp.Asset{})
		assert.ErrorIs(f, err, acp.ErrLimit)
	})
}

func TestTurnHistoryContinuesAfterAFailedRead(t *testing.T) {
	for name, test := range map[string]struct {
		entryRange acp.Range
		expected   []uint64
	}{
		"forward": {acp.Range{}, []uint64{1, 2, 3, 4}},
		"reverse": {acp.Range{Reverse: true}, []uint64{4, 3, 2, 1}},
		"bounded": {acp.Range{From: 2, To: 3}, []uint64{2, 3}},
	} {
		t.Run(name, func(t *testing.T) {
			store := newUnreliableStore()
			var sequences []uint64
			agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
				for range 3 {
					if _, err := turn.Append(ctx, acp.Text("tool call")); err != nil {
						return err
					}
				}
				synctest.Wait()
				store.loadFailures.Store(1)
				store.recordFailures.Store(2)
				for e, err := range turn.History(ctx, test.entryRange) {
					if err != nil {
						return err
					}
					sequences = append(sequences, e.Seq)
				}
				return nil
			})
			runWithFixture(t, agent, acp.ServerOptions{Store: store}, func(f *fixture) {
				f.ask(f.newDialog(), "hello")
				assert.Equal(f, test.expected, sequences)
				assert.Zero(f, store.loadFailures.Load()+store.recordFailures.Load())
			})
		})
	}
}

// A slowListStore takes a second to list the dialogs of an owner, whatever its context.
type slowListStore struct {
	*unreliableStore
	activeCount atomic.Int32
}

func (s *slowListStore) List(ctx context.Context, filter acp.Filter) iter.Seq2[acp.Head, error] {
	if filter.Owner != "" {
		s.activeCount.Add(1)
		defer s.activeCount.Add(-1)
		time.Sleep(time.Second)
	}
	return s.Store.List(ctx, filter)
}

// The application closes the store after Close, so no LIST may still be reading it.
func TestCloseWaitsForAListInProgress(t *testing.T) {
	store := &slowListStore{unreliableStore: newUnreliableStore()}
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		conn := f.newRawClient(principal).conn
		request := &acp.Message{Method: acp.MethodList, URI: uri, CSeq: acp.CSeq{Number: 1, Method: acp.MethodList}, From: principal}
		require.NoError(f, conn.Send(acp.ControlChannel, request))
		synctest.Wait()
		require.EqualValues(f, 1, store.activeCount.Load())
		require.NoError(f, f.server.Close())
		assert.Zero(f, store.activeCount.Load())
	})
}
