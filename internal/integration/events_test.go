package integration

import (
	"context"
	"iter"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

type readCountingStore struct {
	acp.Store
	reads atomic.Int32
}

func (s *readCountingStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	s.reads.Add(1)
	return s.Store.Records(ctx, id, r)
}

func TestReaderUsesTheStoreOnlyWhenFarBehind(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := &readCountingStore{Store: acp.NewMemoryStore()}
		d, err := f.newClient(acp.ClientOptions{Store: store}).Initiate(f.ctx, address, nil)
		require.NoError(t, err)
		next, stop := iter.Pull2(d.Events(f.ctx, 0))
		defer stop()
		_, _, _ = next() // the state

		var seq uint64
		readWithLag := func(entries, size int) (reads int32) {
			before, body := store.reads.Load(), strings.Repeat("x", size)
			for range entries {
				_, err := f.server.Dialog(d.ID()).Append(f.ctx, acp.Text(body))
				require.NoError(t, err)
			}
			synctest.Wait()
			for range entries {
				ev, err, _ := next()
				require.NoError(t, err)
				seq++
				require.Equal(t, seq, ev.(acp.Entry).Seq)
				require.Equal(t, body, string(ev.(acp.Entry).Body))
				clear(ev.(acp.Entry).Body) // which must not reach the replica
			}
			return store.reads.Load() - before
		}
		require.Zero(t, readWithLag(10, 100))
		require.NotZero(t, readWithLag(30, 100<<10))
		require.Zero(t, readWithLag(10, 100))
		require.Equal(t, f.getLogTexts(f.options.Store, d.ID()), f.getLogTexts(store, d.ID()))
	})
}
