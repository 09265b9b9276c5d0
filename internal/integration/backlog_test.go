package integration

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// A slowStore delays each commit by 10 ms.
type slowStore struct {
	acp.Store
	commits atomic.Int32
}

func (s *slowStore) Commit(ctx context.Context, writes []acp.Write) []error {
	time.Sleep(10 * time.Millisecond)
	s.commits.Add(1)
	return s.Store.Commit(ctx, writes)
}

func TestSlowStoreKeepsUpWithAReplay(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, entry := f.newDialog(), acp.Text(strings.Repeat("x", 16<<10))
		require.NoError(t, d.Close())
		for range 4096 { // 64 MiB
			_, err := f.server.Dialog(d.ID()).Append(f.ctx, entry)
			require.NoError(t, err)
		}
		store := &slowStore{Store: acp.NewMemoryStore()}
		_, err := f.newClient(acp.ClientOptions{Store: store}).Resume(f.ctx, address, d.ID())
		require.NoError(t, err)
		require.Less(t, int(store.commits.Load()), 32, "too many commits: the received entries accumulate in memory")
	})
}
