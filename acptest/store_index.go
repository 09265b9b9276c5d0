package acptest

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

var storeIndexTop = acp.IndexEntry{Rank: 1 << 53}

func (t storeTest) listIndex(name string, below acp.IndexEntry, limit int) []acp.IndexEntry {
	t.Helper()
	indexer, ok := acp.StoreAs[acp.Indexer](t.store)
	if !ok {
		t.Skip("the store is no acp.Indexer")
	}
	page, err := indexer.ListIndex(t.Context(), name, below, limit)
	require.NoError(t, err)
	return append([]acp.IndexEntry{}, page...)
}

func (t storeTest) checkIndexes() {
	const name = `list spiffe://example.org/o'brien\"é%`
	assert.Empty(t, t.listIndex(name, storeIndexTop, 10))
	writes, expected := make([]acp.Write, 600), make([]acp.IndexEntry, 600)
	for i := range writes {
		expected[i] = acp.IndexEntry{ID: acp.NewADID(), Rank: []int64{1, 9, 10, storeMaxSeq - 1, storeMaxSeq}[i%5]}
		writes[i].Head = acp.Head{ID: expected[i].ID, Version: newStoreVersion(), Owner: storeOwner}
		writes[i].IndexKeys = []acp.IndexKey{{Name: name, Rank: expected[i].Rank}, {Name: name + "2", Rank: 5}, {Name: "list", Rank: 5}}
	}
	t.commit(writes...)
	slices.SortFunc(expected, func(a, b acp.IndexEntry) int {
		return cmp.Or(cmp.Compare(b.Rank, a.Rank), bytes.Compare(b.ID[:], a.ID[:]))
	})
	assert.Equal(t, expected, t.listIndex(name, storeIndexTop, 1000))
	assert.Equal(t, expected[:1], t.listIndex(name, storeIndexTop, 1))
	assert.Equal(t, expected[101:401], t.listIndex(name, expected[100], 300))
	assert.Equal(t, expected[360:], t.listIndex(name, acp.IndexEntry{Rank: 10}, 300), "the start need not exist")
	assert.Empty(t, t.listIndex(name, expected[599], 10))
	assert.Empty(t, t.listIndex("lis", storeIndexTop, 10))
	assert.Empty(t, t.listIndex(acp.MigrationIndex, storeIndexTop, 10))
}

func (t storeTest) checkIndexWrites() {
	requireRanks := func(name string, expected ...int64) {
		t.Helper()
		var ranks []int64
		for _, entry := range t.listIndex(name, storeIndexTop, 10) {
			ranks = append(ranks, entry.Rank)
		}
		require.Equal(t, expected, ranks, "the ranks in index %q", name)
	}
	t.create(acp.Write{IndexKeys: []acp.IndexKey{{Name: "a", Rank: 5}}})
	id := t.create(acp.Write{IndexKeys: []acp.IndexKey{{Name: "a", Rank: 1}, {Name: "b", Rank: 2}}})
	t.change(id, acp.Write{}) // it keeps the keys
	requireRanks("a", 5, 1)
	t.change(id, acp.Write{IndexKeys: []acp.IndexKey{{Name: "a", Rank: 7}, {Name: "never"}}})
	requireRanks("a", 7, 5)
	requireRanks("b", 2)

	stale := acp.Write{Expect: t.load(id).Version ^ 2, Head: t.load(id), IndexKeys: []acp.IndexKey{{Name: "a"}, {Name: "b", Rank: 9}}}
	require.ErrorIs(t, t.store.Commit(t.Context(), []acp.Write{stale})[0], acp.ErrConflict)
	requireRanks("a", 7, 5)
	requireRanks("b", 2)

	t.change(id, acp.Write{IndexKeys: []acp.IndexKey{{Name: "a"}}})
	requireRanks("a", 5)
	t.change(id, acp.Write{Purge: true, IndexKeys: []acp.IndexKey{{Name: "a", Rank: 3}}})
	requireRanks("a", 5, 3)
	requireRanks("b")
	t.commit(acp.Write{Expect: t.load(id).Version, Head: acp.Head{ID: id}, Purge: true})
	requireRanks("a", 5)
}
