package integration

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

var restartKinds = map[string]func(*fixture){
	"graceful restart": (*fixture).restartServer,
	"crash":            func(f *fixture) { f.crashServer(); f.startServer() },
}

var errDiskFull = errors.New("the disk is full")

// A failingStore fails every commit while isFailing is set. Reads continue.
type failingStore struct {
	acp.Store
	acp.BlobStore
	isFailing atomic.Bool
}

func (s *failingStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if s.isFailing.Load() {
		return slices.Repeat([]error{errDiskFull}, len(writes))
	}
	return s.Store.Commit(ctx, writes)
}

// crashServer stops the server without letting it write to its store or its connections.
func (f *fixture) crashServer() {
	f.serverStore.isFailing.Store(true)
	f.setOffline(true)
	f.server.Close()
	f.setOffline(false)
}

func TestReadyFailsWhileCommitsFail(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		require.NoError(f, f.server.Ready(f.ctx))
		f.serverStore.isFailing.Store(true)
		out := f.send(d, "hello")
		for range 30 {
			time.Sleep(time.Second)
			err := f.server.Ready(f.ctx)
			require.ErrorIs(f, err, acp.ErrUnavailable)
			require.ErrorIs(f, err, errDiskFull)
		}
		f.serverStore.isFailing.Store(false)
		f.waitForAnswer(out)
		assert.NoError(f, f.server.Ready(f.ctx))
	})
}

// A server that is not ready gets no clients, and so no commit that could succeed.
func TestReadyRecoversWithoutACommit(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		f.serverStore.isFailing.Store(true)
		_, err := client.Compose(f.ctx, address, nil)
		require.NoError(f, err)
		synctest.Wait()
		client.Close()
		require.ErrorIs(f, f.server.Ready(f.ctx), errDiskFull)
		f.serverStore.isFailing.Store(false)
		time.Sleep(30 * time.Second)
		assert.NoError(f, f.server.Ready(f.ctx))
	})
}

type unhealthyStore struct{ acp.Store }

func (unhealthyStore) CheckHealth(context.Context) error { return errDiskFull }

func TestReadyCallsTheHealthChecker(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		server, err := acp.NewServer(echoAgent, &acp.ServerOptions{Store: unhealthyStore{acp.NewMemoryStore()}, Authorize: f.options.Authorize})
		require.NoError(f, err)
		defer server.Close()
		go func() { _ = server.Serve(f) }()
		synctest.Wait()
		assert.ErrorIs(f, server.Ready(f.ctx), errDiskFull)
	})
}
