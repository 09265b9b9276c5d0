package integration

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
)

// A resultMappingStore passes the result of each commit through mapResult. Its commits take time, so that they are batched.
type resultMappingStore struct {
	acp.Store
	mapResult        func([]error) []error
	hasBatchedWrites atomic.Bool
}

func (s *resultMappingStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if len(writes) > 1 {
		s.hasBatchedWrites.Store(true)
	}
	time.Sleep(time.Millisecond)
	return s.mapResult(s.Store.Commit(ctx, writes))
}

func TestCommitMayReturnNilOnSuccess(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := &resultMappingStore{Store: acp.NewMemoryStore(), mapResult: func(errs []error) []error {
			if errors.Join(errs...) == nil {
				return nil
			}
			return errs
		}}
		client := f.newClient(acp.ClientOptions{Store: store})
		var callers errgroup.Group
		for range 16 {
			callers.Go(func() error {
				d, err := client.Initiate(f.ctx, address, nil)
				if err == nil {
					_, err = d.Ask(f.ctx, acp.Text("hello"))
				}
				return err
			})
		}
		require.NoError(f, callers.Wait())
		assert.True(f, store.hasBatchedWrites.Load())
	})
}

func TestCommitThatReturnsTooFewErrorsFailsEveryWrite(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := &resultMappingStore{Store: acp.NewMemoryStore(), mapResult: func([]error) []error { return []error{} }}
		client := f.newClient(acp.ClientOptions{Store: store})
		const callerCount = 16
		results := make(chan error)
		for range callerCount {
			go func() {
				_, err := client.Compose(f.ctx, address, nil)
				results <- err
			}()
		}
		for range callerCount {
			assert.ErrorContains(f, <-results, "Store.Commit returned 0 errors")
		}
		assert.True(f, store.hasBatchedWrites.Load())
	})
}

// An opaqueStore hides the optional interfaces of the store in it.
type opaqueStore struct{ acp.Store }

// A wrappingStore exposes them through Unwrap.
type wrappingStore struct{ acp.Store }

func (s wrappingStore) Unwrap() acp.Store { return s.Store }

func TestStoreAsFollowsUnwrap(t *testing.T) {
	inner := acp.NewMemoryStore()
	blobs, ok := acp.StoreAs[acp.BlobStore](wrappingStore{wrappingStore{inner}})
	require.True(t, ok)
	assert.Same(t, inner, blobs)

	for name, store := range map[string]acp.Store{"no Unwrap": wrappingStore{opaqueStore{inner}}, "Unwrap returns nil": wrappingStore{}} {
		_, ok := acp.StoreAs[acp.BlobStore](store)
		assert.False(t, ok, name)
	}
}

func TestWrappedClientStoreHoldsAssets(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		sender := f.initiate(f.newClient(acp.ClientOptions{Store: wrappingStore{acp.NewMemoryStore()}}))
		asset, err := sender.Attach(f.ctx, strings.NewReader("asset bytes"), acp.Asset{})
		require.NoError(f, err)
		_, err = sender.Append(f.ctx, acp.Text("see the asset").With(asset))
		require.NoError(f, err)

		receiver, err := f.newClient(acp.ClientOptions{Store: wrappingStore{acp.NewMemoryStore()}}).Resume(f.ctx, address, sender.ID())
		require.NoError(f, err)
		reader, err := receiver.OpenAsset(f.ctx, asset)
		require.NoError(f, err)
		defer reader.Close()
		data, err := io.ReadAll(reader)
		require.NoError(f, err)
		assert.Equal(f, "asset bytes", string(data))

		_, err = f.initiate(f.newClient(acp.ClientOptions{Store: opaqueStore{acp.NewMemoryStore()}})).Attach(f.ctx, strings.NewReader("x"), acp.Asset{})
		assert.ErrorContains(f, err, "BlobStore")
	})
}
