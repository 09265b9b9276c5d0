package integration

import (
	"context"
	"iter"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// A logSourceListener accepts no connection, and receives the server's LogSource.
type logSourceListener chan acp.LogSource

func (s logSourceListener) Bind(source acp.LogSource) { s <- source }
func (logSourceListener) Close() error                { return nil }

func (logSourceListener) Accept(ctx context.Context) (acp.Conn, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestFollowNoticesARestore(t *testing.T) {
	for name, rewritten := range map[string]int{"a shorter log": 0, "as long": 1, "a longer log": 2} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, store, listener := t.Context(), acp.NewMemoryStore(), make(logSourceListener)
				harness := acptest.Start(t, acp.AgentFunc(func(context.Context, *acp.Turn) error { return nil }), &acp.ServerOptions{Store: store})
				go func() { _ = harness.Server.Serve(listener) }()
				id := harness.Dialog().ID()
				write := func(text string) {
					_, err := harness.Server.Dialog(id).Append(ctx, acp.Text(text))
					require.NoError(t, err)
				}
				write("kept")
				backup, err := store.Load(ctx, id)
				require.NoError(t, err)
				write("lost")

				next, stop := iter.Pull2((<-listener).Follow(ctx, id, 0))
				defer stop()
				for _, expected := range []string{"kept", "lost"} {
					m, err, _ := next()
					require.NoError(t, err)
					require.Equal(t, expected, string(m.Body))
				}
				require.NoError(t, harness.Client.Close())
				synctest.Wait()
				head, err := store.Load(ctx, id)
				require.NoError(t, err)
				require.NoError(t, store.Commit(ctx, []acp.Write{{Expect: head.Version, Head: backup, DropFrom: 2}})[0])
				time.Sleep(time.Second)
				for range rewritten {
					write("new")
				}
				_, err, _ = next()
				assert.ErrorIs(t, err, acp.ErrRolledBack)
			})
		})
	}
}

func TestFollowKeepsUpWithAnotherReplica(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, store, listener := t.Context(), acp.NewMemoryStore(), make(logSourceListener)
		localReplica, remoteReplica := acptest.Start(t, echoAgent, &acp.ServerOptions{Store: store}), acptest.Start(t, echoAgent, &acp.ServerOptions{Store: store})
		go func() { _ = localReplica.Server.Serve(listener) }()
		source, id := <-listener, localReplica.Dialog().ID()
		synctest.Wait()
		_, err := remoteReplica.Server.Dialog(id).Append(ctx, acp.Text("not yet polled by localReplica"))
		require.NoError(t, err)

		held, err := source.Range(ctx, id)
		require.NoError(t, err)
		require.EqualValues(t, 1, held.To)
		time.AfterFunc(time.Second, func() { _, _ = localReplica.Server.Dialog(id).Append(ctx, acp.Text("next")) })
		for m, err := range source.Follow(ctx, id, held.To) {
			require.NoError(t, err, "being behind the store is no rollback")
			assert.Equal(t, "next", string(m.Body))
			break
		}
		_, err = source.Range(ctx, acp.NewADID())
		assert.ErrorIs(t, err, acp.ErrNotFound)
	})
}
