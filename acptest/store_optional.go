package acptest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func (t storeTest) getBlobStore() acp.BlobStore {
	blobs, ok := acp.StoreAs[acp.BlobStore](t.store)
	if !ok {
		t.Skip("not a BlobStore")
	}
	return blobs
}

func (t storeTest) writeBlob(id acp.ADID, name string, offset int, data []byte) {
	t.Helper()
	written, err := t.getBlobStore().WriteBlob(t.Context(), id, name, int64(offset), iotest.HalfReader(bytes.NewReader(data)))
	require.NoError(t, err)
	require.EqualValues(t, len(data), written)
}

// requireBlob checks a blob's size, and reads it from its start, middle and end. For a missing one, expected is nil.
func (t storeTest) requireBlob(id acp.ADID, name string, expected []byte) {
	t.Helper()
	size, err := t.getBlobStore().BlobSize(t.Context(), id, name)
	require.NoError(t, err)
	require.EqualValues(t, len(expected), size)
	for _, offset := range []int{0, len(expected) * 2 / 3, len(expected)} {
		r, err := t.getBlobStore().OpenBlob(t.Context(), id, name, int64(offset))
		if expected == nil {
			require.ErrorIs(t, err, fs.ErrNotExist)
			return
		}
		require.NoError(t, err)
		got, err := io.ReadAll(r)
		require.NoError(t, errors.Join(err, r.Close()))
		require.True(t, bytes.Equal(expected[offset:], got), "from offset %d it has %d other bytes", offset, len(got))
	}
}

func (t storeTest) checkBlobs() {
	id, other, name := t.create(acp.Write{}), t.create(acp.Write{}), strings.Repeat("z9", 32)
	t.requireBlob(id, name, nil)
	t.writeBlob(id, "empty", 0, nil)
	t.requireBlob(id, "empty", []byte{})

	data := storeData(1, 3<<20+17)
	t.writeBlob(id, name, 0, data[:1000])
	t.writeBlob(id, name, 1000, data[1000:2<<20])
	t.writeBlob(id, name, 1<<20+5, data[1<<20+5:]) // a sender may repeat what had arrived
	t.requireBlob(id, name, data)
	t.requireBlob(other, name, nil)

	patch := storeData(2, 1<<20)
	t.writeBlob(id, name, 77, patch)
	data = slices.Concat(data[:77], patch, data[77+len(patch):])
	_, err := t.getBlobStore().WriteBlob(t.Context(), id, name, int64(len(data)+1), strings.NewReader("x"))
	require.Error(t, err, "a blob has no holes")
	t.requireBlob(id, name, data)

	for range 2 {
		require.NoError(t, t.getBlobStore().RemoveBlob(t.Context(), id, name))
	}
	require.NoError(t, t.getBlobStore().RemoveBlob(t.Context(), other, name))
	t.requireBlob(id, name, nil)
	t.requireBlob(id, "empty", []byte{})
}

// A storeReader calls a function when it is read.
type storeReader func() error

func (r storeReader) Read([]byte) (int, error) { return 0, r() }

// A lastReadErrorReader returns err together with its last bytes, and [io.EOF] after that.
type lastReadErrorReader struct {
	data *bytes.Reader
	err  error
}

func (r *lastReadErrorReader) Read(p []byte) (int, error) {
	n, err := r.data.Read(p)
	if err == nil && r.data.Len() == 0 {
		err = r.err
	}
	return n, err
}

func (t storeTest) checkInterruptedBlobs() {
	id, data, lost := t.create(acp.Write{}), storeData(1, 1<<20+100), errors.New("connection lost")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	written, err := t.getBlobStore().WriteBlob(ctx, id, "a", 0, io.MultiReader(bytes.NewReader(data), storeReader(func() error {
		t.change(id, acp.Write{}) // a slow sender blocks no commit
		cancel()                  // as a lost connection would
		return lost
	})))
	require.ErrorIs(t, err, lost)
	assert.EqualValues(t, len(data), written)
	t.requireBlob(id, "a", data)

	// The failure comes once, together with the last bytes of a round number.
	_, err = t.getBlobStore().WriteBlob(t.Context(), id, "b", 0, &lastReadErrorReader{bytes.NewReader(data[:1<<20]), lost})
	require.ErrorIs(t, err, lost)
	t.requireBlob(id, "b", data[:1<<20])
}

func (t storeTest) checkPurgedBlobs() {
	id, other, data := t.create(acp.Write{}), t.create(acp.Write{}), []byte("asset")
	t.writeBlob(id, "a", 0, data)
	t.writeBlob(other, "a", 0, data)
	errs := t.store.Commit(t.Context(), []acp.Write{{Head: acp.Head{ID: id}, Purge: true}})
	require.ErrorIs(t, errs[0], acp.ErrConflict)
	t.requireBlob(id, "a", data)

	t.change(id, acp.Write{Purge: true})
	t.requireBlob(id, "a", nil)
	t.writeBlob(id, "b", 0, data)
	t.commit(acp.Write{Expect: t.load(id).Version, Head: acp.Head{ID: id}, Purge: true})
	t.requireBlob(id, "b", nil)
	t.requireBlob(other, "a", data)
}

func (t storeTest) checkBus() {
	bus, ok := acp.StoreAs[acp.Bus](t.store)
	if !ok {
		t.Skip("not a Bus")
	}
	notices := [][]byte{{0}, []byte("wake'\\"), storeData(1, acp.MaxNotice), storeData(2, acp.MaxNotice)}
	for range 10_000 { // it never blocks, whether or not anyone listens
		bus.Publish(slices.Clone(notices[0]))
	}
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	var seen [2]atomic.Uint32 // for each subscriber, a bit for each notice
	for i := range seen {
		wg.Go(func() {
			bus.Subscribe(ctx, func(notice []byte) {
				n := slices.IndexFunc(notices, func(sent []byte) bool { return bytes.Equal(sent, notice) })
				if assert.NotEqual(t, -1, n, "a notice of %d bytes that nobody sent", len(notice)) {
					seen[i].Or(1 << n)
				}
				clear(notice) // it is ours
			})
		})
	}
	t.waitUntil("every subscriber has every kind of notice", func() bool { // any may be lost, but not for ever
		for _, notice := range notices {
			bus.Publish(slices.Clone(notice))
		}
		return seen[0].Load()&seen[1].Load() == 1<<len(notices)-1
	})
}

func (t storeTest) checkAddressedBus() {
	bus, ok := acp.StoreAs[acp.AddressedBus](t.store)
	if !ok {
		t.Skip("not an AddressedBus")
	}
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	addresses := [...]uint64{1, storeMaxSeq}
	var seen [len(addresses)]atomic.Uint32 // for each subscriber, the union of its notices
	for i, address := range addresses {
		wg.Go(func() { bus.SubscribeAt(ctx, address, func(notice []byte) { seen[i].Or(uint32(notice[0])) }) })
	}
	const toFirst, toSecond, toAll = 1, 2, 4
	t.waitUntil("each subscriber has the notices for its address and for all, and no other", func() bool {
		bus.PublishTo(addresses[0], []byte{toFirst})
		bus.PublishTo(addresses[1], []byte{toSecond})
		bus.Publish([]byte{toAll})
		return seen[0].Load() == toFirst|toAll && seen[1].Load() == toSecond|toAll
	})
}

func (t storeTest) checkHealth() {
	checker, ok := acp.StoreAs[acp.HealthChecker](t.store)
	if !ok {
		t.Skip("not a HealthChecker")
	}
	require.NoError(t, checker.CheckHealth(t.Context()))
	assert.Empty(t, t.list(acp.Filter{}), "a health check leaves no dialog")
}

func (t storeTest) checkChanges() {
	lister, ok := acp.StoreAs[acp.ChangeLister](t.store)
	if !ok {
		t.Skip("not a ChangeLister")
	}
	var cursors [2]uint64 // of two independent readers
	requireListed := func(id acp.ADID) {
		for i := range cursors {
			var changes acp.Changes
			t.waitUntil("ListChanges succeeds", func() bool {
				var err error
				changes, err = lister.ListChanges(t.Context(), cursors[i])
				return err == nil
			})
			if cursors[i] = changes.Cursor; changes.IsComplete {
				require.Contains(t, changes.IDs, id, "a complete list has every dialog that was written")
			}
		}
	}
	for range 3 {
		id := t.create(acp.Write{})
		requireListed(id)
		t.change(id, acp.Write{Lazy: true})
		requireListed(id)
		t.commit(acp.Write{Expect: t.load(id).Version, Head: acp.Head{ID: id}, Purge: true})
		requireListed(id)
	}
}
