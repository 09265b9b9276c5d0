package integration

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// In these tests two processes share a store. Between two polls of the first,
// the second deletes a replica and recreates it from a server that was restored.

// startRestoredServer returns a second server, whose store has a dialog as it is now.
func startRestoredServer(f *fixture, id acp.ADID) *fixture {
	restored := &fixture{T: f.T, ctx: f.ctx, agent: echoAgent, options: f.options, acceptedConns: make(chan acp.Conn)}
	restored.options.Store = copyDialog(f, id)
	restored.startServer()
	return restored
}

func recreateReplica(restored *fixture, shared acp.ClientOptions, id acp.ADID) *acp.Dialog {
	time.Sleep(10 * time.Millisecond)
	head, err := shared.Store.Load(restored.ctx, id)
	require.NoError(restored, err)
	removal := acp.Write{Expect: head.Version, Head: acp.Head{ID: id}, Purge: true}
	require.NoError(restored, shared.Store.Commit(restored.ctx, []acp.Write{removal})[0])
	d, err := restored.newClient(shared).Resume(restored.ctx, address, id)
	require.NoError(restored, err)
	return d
}

func TestAskIgnoresAnswerInRecreatedReplica(t *testing.T) {
	blockingAgent := acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error { <-ctx.Done(); return ctx.Err() })
	runWithFixture(t, blockingAgent, acp.ServerOptions{}, func(f *fixture) {
		shared := acp.ClientOptions{Store: acp.NewMemoryStore()}
		d, err := f.newClient(shared).Initiate(f.ctx, address, nil)
		require.NoError(f, err)
		restored := startRestoredServer(f, d.ID())
		asked := make(chan error, 1)
		go func() {
			_, err := d.Ask(f.ctx, acp.Text("mine"))
			asked <- err
		}()
		synctest.Wait()
		f.setOffline(true)
		f.ask(recreateReplica(restored, shared, d.ID()), "theirs")
		require.ErrorContains(f, <-asked, "deleted")
	})
}

func TestDeleteReturnsAfterTheReplicaIsRecreated(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		shared := acp.ClientOptions{Store: acp.NewMemoryStore()}
		d, err := f.newClient(shared).Initiate(f.ctx, address, nil)
		require.NoError(f, err)
		restored := startRestoredServer(f, d.ID())
		f.setOffline(true)
		deleted := make(chan error, 1)
		go func() { deleted <- d.Delete(f.ctx) }()
		recreateReplica(restored, shared, d.ID())
		require.NoError(f, <-deleted)
	})
}

func TestLateDeleteResponseKeepsRecreatedReplica(t *testing.T) {
	const delay = 100 * time.Millisecond
	authorizeWithDelay := func(_ context.Context, r acp.Request) error {
		if r.Method == "DELETE" {
			time.Sleep(delay)
		}
		return nil
	}
	runWithFixture(t, echoAgent, acp.ServerOptions{Authorize: authorizeWithDelay}, func(f *fixture) {
		shared := acp.ClientOptions{Store: acp.NewMemoryStore()}
		d, err := f.newClient(shared).Initiate(f.ctx, address, nil)
		require.NoError(f, err)
		restored := startRestoredServer(f, d.ID())
		deleted := make(chan error, 1)
		go func() { deleted <- d.Delete(f.ctx) }()
		recreated := recreateReplica(restored, shared, d.ID())
		restored.setOffline(true)
		_, err = recreated.Send(f.ctx, acp.Text("accepted"))
		require.NoError(f, err)
		require.NoError(f, <-deleted)
		info, err := recreated.Info(f.ctx)
		require.NoError(f, err)
		require.Equal(f, 1, info.Pending)
	})
}
