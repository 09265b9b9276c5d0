package integration

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// A skewedStore has a clock that a test can set.
type skewedStore struct {
	*unreliableStore
	offset atomic.Int64
}

func newSkewedStore() *skewedStore { return &skewedStore{unreliableStore: newUnreliableStore()} }

func (s *skewedStore) Now() time.Time { return time.Now().Add(time.Duration(s.offset.Load())) }

func (s *skewedStore) setOffset(offset time.Duration) { s.offset.Store(int64(offset)) }

func TestClockThatJumpsAheadPurgesOnlyOnceTheJumpHasLasted(t *testing.T) {
	for name, restarts := range map[string]bool{"while running": false, "across a restart": true} {
		t.Run(name, func(t *testing.T) {
			store, log := newSkewedStore(), new(strings.Builder)
			runWithFixture(t, echoAgent, acp.ServerOptions{Store: store, Logger: slog.New(slog.NewTextHandler(log, nil))}, func(f *fixture) {
				d := f.newDialog()
				f.ask(d, "hello")
				d.Close()
				time.Sleep(time.Minute)

				store.setOffset(acp.DefaultTTL + time.Hour)
				if restarts {
					f.restartServer()
				}
				time.Sleep(2 * time.Minute)
				store.setOffset(0)
				time.Sleep(time.Hour)
				_, err := acp.Inspect(t.Context(), store, d.ID())
				assert.NoError(f, err)

				store.setOffset(acp.DefaultTTL + time.Hour)
				time.Sleep(15 * time.Minute)
				_, err = acp.Inspect(t.Context(), store, d.ID())
				assert.ErrorIs(f, err, acp.ErrNotFound)
			})
			assert.Contains(t, log.String(), "clock")
		})
	}
}

func TestClockThatIsSetBackBlocksNoTurn(t *testing.T) {
	for name, isClientConnected := range map[string]bool{"with a client": true, "without a client": false} {
		t.Run(name, func(t *testing.T) {
			store := newSkewedStore()
			runWithFixture(t, durationAgent, acp.ServerOptions{Store: store, Logger: slog.New(slog.DiscardHandler)}, func(f *fixture) {
				d := f.newDialog()
				f.send(d, "5s")
				time.Sleep(time.Second)
				f.crashServer()
				f.setOffline(!isClientConnected)
				store.setOffset(-time.Hour)
				f.startServer()
				time.Sleep(20 * time.Second)
				assert.Equal(f, []string{"input 5s", "output 5s"}, f.getLogTexts(store, d.ID()))
			})
		})
	}
}

func TestDeliveryContinuesAfterAStoreFailureAndABackwardJump(t *testing.T) {
	store := newSkewedStore()
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		other := newFixture(f.T, echoAgent, acp.ServerOptions{Store: store})
		d := f.newDialog()
		appendReminder := func() {
			_, err := other.server.Dialog(d.ID()).Append(f.ctx, acp.Text("reminder"))
			require.NoError(f, err)
			synctest.Wait()
		}
		appendReminder()
		store.loadFailures.Store(1)
		time.Sleep(time.Second)
		require.Zero(f, store.loadFailures.Load())
		store.setOffset(-time.Hour)
		appendReminder()
		time.Sleep(time.Minute)
		info, err := d.Info(f.ctx)
		require.NoError(f, err)
		assert.EqualValues(f, 2, info.Tail.Seq)
	})
}

func TestTurnLeasedDuringAForwardJumpResumes(t *testing.T) {
	var lastAttempt atomic.Int32
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		lastAttempt.Store(int32(turn.Attempt))
		<-ctx.Done()
		return nil
	})
	store := newSkewedStore()
	runWithFixture(t, agent, acp.ServerOptions{Store: store}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		for range 100 {
			f.initiate(client).Close()
		}
		d := f.initiate(client)
		store.setOffset(100 * time.Hour)
		f.send(d, "hello")
		synctest.Wait()
		client.Close()
		f.crashServer()
		store.setOffset(0)
		f.startServer()
		time.Sleep(time.Minute)
		assert.EqualValues(f, 2, lastAttempt.Load())
	})
}

func TestClientCountsOnlyAReplayedEntryByItsTimestamp(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		getLastActivity := func(d *acp.Dialog) time.Time {
			info, err := d.Info(f.ctx)
			require.NoError(f, err)
			return info.LastActivity
		}
		store := newSkewedStore()
		store.setOffset(10 * time.Minute) // the server's Timestamps are behind by that much
		live := f.initiate(f.newClient(acp.ClientOptions{Store: store}))
		time.Sleep(time.Second)
		entry, err := f.server.Dialog(live.ID()).Append(f.ctx, acp.Text("news"))
		require.NoError(f, err)
		synctest.Wait()
		assert.WithinDuration(f, store.Now(), getLastActivity(live), 0)

		time.Sleep(time.Second)
		replayed, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, live.ID())
		require.NoError(f, err)
		assert.WithinDuration(f, entry.Time(), getLastActivity(replayed), 0)
	})
}
