package acptest

import (
	"bytes"
	"slices"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

var storeEpoch = time.UnixMilli(1_900_000_000_000)

func sortHeadsByID(heads []acp.Head) []acp.Head {
	return slices.SortedFunc(slices.Values(heads), func(a, b acp.Head) int { return bytes.Compare(a.ID[:], b.ID[:]) })
}

// populate makes more dialogs than a page is likely to hold, of two owners.
// A third are never due, and the others share three due times. It returns them by ADID.
func (t storeTest) populate() []acp.Head {
	writes, heads := make([]acp.Write, 1500), make([]acp.Head, 1500)
	for i := range writes {
		heads[i] = acp.Head{ID: acp.NewADID(), Version: newStoreVersion(), Owner: storeOwner, State: storeData(uint64(i), 20)}
		if i%2 == 0 {
			heads[i].Owner += "2"
		}
		if i >= 500 {
			heads[i].Due = storeEpoch.Add(time.Duration(i%3) * time.Millisecond)
		}
		writes[i].Head = heads[i]
	}
	t.commit(writes...)
	return sortHeadsByID(heads)
}

func (t storeTest) checkLists() {
	assert.Empty(t, t.list(acp.Filter{}))
	all := t.populate()
	where := func(keep func(acp.Head) bool) []acp.Head {
		return slices.DeleteFunc(slices.Clone(all), func(h acp.Head) bool { return !keep(h) })
	}
	t.requireHeads(all, t.list(acp.Filter{})...)
	t.requireHeads(all[701:], t.list(acp.Filter{After: all[700].ID})...)

	owned := where(func(h acp.Head) bool { return h.Owner == storeOwner })
	t.requireHeads(owned, t.list(acp.Filter{Owner: storeOwner})...)
	t.requireHeads(owned[11:], t.list(acp.Filter{Owner: storeOwner, After: owned[10].ID})...)
	assert.Empty(t, t.list(acp.Filter{Owner: "nobody"}))

	ids := []acp.ADID{acp.NewADID()}
	for _, h := range slices.Backward(all[:999]) {
		ids = append(ids, h.ID)
	}
	t.requireHeads(all[:999], sortHeadsByID(t.list(acp.Filter{IDs: ids}))...)
	assert.Empty(t, t.list(acp.Filter{IDs: []acp.ADID{}}), "no IDs is not the same as no filter")

	for _, after := range []time.Duration{-time.Microsecond, 0, 1500 * time.Microsecond, time.Hour} {
		by := storeEpoch.Add(after)
		got := t.list(acp.Filter{DueBy: by})
		assert.True(t, slices.IsSortedFunc(got, func(a, b acp.Head) int { return a.Due.Compare(b.Due) }), "the earliest comes first")
		t.requireHeads(where(func(h acp.Head) bool { return !h.Due.IsZero() && !h.Due.After(by) }), sortHeadsByID(got)...)
	}
}

func (t storeTest) requireUsage(owner acp.Identity, dialogs int, size int64) {
	t.Helper()
	gotDialogs, gotSize, err := t.store.Usage(t.Context(), owner)
	require.NoError(t, err)
	require.Equal(t, dialogs, gotDialogs, "number of dialogs")
	require.Equal(t, size, gotSize, "their size")
}

func (t storeTest) checkUsage() {
	t.requireUsage(storeOwner, 0, 0)
	t.commit(acp.Write{Head: acp.Head{ID: acp.NewADID(), Version: 1, Owner: "another", Size: 9}})
	a, b := t.create(acp.Write{Head: acp.Head{Size: 1 << 40}}), t.create(acp.Write{})
	t.requireUsage(storeOwner, 2, 1<<40)
	t.change(a, acp.Write{Head: acp.Head{Size: 100}})
	t.change(b, acp.Write{Head: acp.Head{Size: 20}, Purge: true})
	t.requireUsage(storeOwner, 2, 120)
	t.commit(acp.Write{Expect: t.load(a).Version, Head: acp.Head{ID: a}, Purge: true})
	t.requireUsage(storeOwner, 1, 20)
	t.commit(acp.Write{Expect: t.load(b).Version, Head: acp.Head{ID: b}, Purge: true})
	t.requireUsage(storeOwner, 0, 0)
	t.requireUsage("another", 1, 9)
}

// A server works through what is due like this, and must meet each dialog once.
func (t storeTest) checkWritesWhileIterating() {
	t.populate()
	due, seen := acp.Filter{DueBy: storeEpoch.Add(time.Second)}, 0
	var batch []acp.Write
	for h, err := range t.store.List(t.Context(), due) {
		require.NoError(t, err)
		w := acp.Write{Expect: h.Version, Head: h}
		w.Head.Version, w.Head.Due = newStoreVersion(), storeEpoch.Add(time.Hour)
		if batch, seen = append(batch, w), seen+1; seen%50 == 0 {
			t.commit(batch...)
			batch = nil
		}
	}
	assert.Equal(t, 1000, seen)
	assert.Empty(t, t.list(due))

	id := t.create(acp.Write{Records: newStoreRecords(1, 2, 10), Items: []acp.Item{{Key: "k", Value: []byte("v")}}})
	var nest func(depth int)
	nest = func(depth int) { // deeper than any pool of connections
		if depth == 100 {
			t.change(id, acp.Write{})
			return
		}
		for _, err := range t.store.Records(t.Context(), id, acp.Range{From: 1, To: 1}) {
			require.NoError(t, err)
			for _, err := range t.store.Items(t.Context(), id, "") {
				require.NoError(t, err)
				nest(depth + 1)
			}
		}
	}
	nest(0)
}
