package acptest

import (
	"bytes"
	"errors"
	"iter"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// TestStore checks a store against the contract of [acp.Store], and against those of [acp.BlobStore], [acp.Indexer],
// [acp.ChangeLister], [acp.Bus], [acp.AddressedBus] and [acp.HealthChecker] if it has their methods. Each subtest calls open
// for a new, empty store, and open arranges its cleanup. It does not test durability, or that deleted data leaves the disk.
func TestStore(t *testing.T, open func(t *testing.T) acp.Store) {
	for _, test := range []struct {
		name string
		run  func(storeTest)
	}{
		{"Heads", storeTest.checkHeads},
		{"Conflicts", storeTest.checkConflicts},
		{"RacingWriters", storeTest.checkRacingWriters},
		{"Ranges", storeTest.checkRanges},
		{"LargeValues", storeTest.checkLargeValues},
		{"KeepsNoSlice", storeTest.checkSliceOwnership},
		{"Drops", storeTest.checkDrops},
		{"Items", storeTest.checkItems},
		{"Purge", storeTest.checkPurge},
		{"Lists", storeTest.checkLists},
		{"Indexes", storeTest.checkIndexes},
		{"IndexesFollowWrites", storeTest.checkIndexWrites},
		{"ZeroADID", storeTest.checkZeroADID},
		{"Usage", storeTest.checkUsage},
		{"WritesWhileIterating", storeTest.checkWritesWhileIterating},
		{"Clock", storeTest.checkClock},
		{"RandomWrites", storeTest.checkRandomWrites},
		{"Blobs", storeTest.checkBlobs},
		{"BlobsKeepWhatArrived", storeTest.checkInterruptedBlobs},
		{"BlobsArePurged", storeTest.checkPurgedBlobs},
		{"Bus", storeTest.checkBus},
		{"AddressedBus", storeTest.checkAddressedBus},
		{"Changes", storeTest.checkChanges},
		{"Health", storeTest.checkHealth},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(storeTest{t, open(t)}) })
	}
}

// A storeTest is one subtest and its store.
type storeTest struct {
	*testing.T
	store acp.Store
}

const (
	storeMaxSeq              = 1<<53 - 1
	storeOwner  acp.Identity = "did:key:owner"
)

var storeAll = acp.Range{To: storeMaxSeq}

func newStoreVersion() uint64 { return 1 + rand.Uint64N(storeMaxSeq) }

// storeData returns bytes that depend on a seed.
func storeData(seed uint64, size int) []byte {
	data := make([]byte, size)
	var key [32]byte
	copy(key[:], strconv.FormatUint(seed, 10))
	_, _ = rand.NewChaCha8(key).Read(data)
	return data
}

func newStoreRecords(from, to uint64, size int) (records []acp.Record) {
	for seq := from; seq <= to; seq++ {
		records = append(records, acp.Record{Seq: seq, Data: storeData(seq, size)})
	}
	return records
}

func collectAll[T any](t storeTest, seq iter.Seq2[T, error]) (all []T) {
	t.Helper()
	for v, err := range seq {
		require.NoError(t, err)
		all = append(all, v)
	}
	return all
}

func (t storeTest) commit(writes ...acp.Write) {
	t.Helper()
	require.Equal(t, make([]error, len(writes)), t.store.Commit(t.Context(), writes))
}

// create commits w as the first write of a new dialog.
func (t storeTest) create(w acp.Write) acp.ADID {
	t.Helper()
	id := acp.NewADID()
	t.change(id, w)
	return id
}

// change commits w on top of whatever a dialog has.
func (t storeTest) change(id acp.ADID, w acp.Write) {
	t.Helper()
	w.Expect, w.Head.ID, w.Head.Version, w.Head.Owner = t.load(id).Version, id, newStoreVersion(), storeOwner
	t.commit(w)
}

func (t storeTest) load(id acp.ADID) acp.Head {
	t.Helper()
	h, err := t.store.Load(t.Context(), id)
	require.NoError(t, err)
	return h
}

func (t storeTest) list(f acp.Filter) []acp.Head {
	t.Helper()
	return collectAll(t, t.store.List(t.Context(), f))
}

func (t storeTest) requireHeads(expected []acp.Head, got ...acp.Head) {
	t.Helper()
	require.Equal(t, len(expected), len(got), "number of heads")
	for i, g := range got {
		w := expected[i]
		require.True(t, w.Due.Equal(g.Due), "head %d is due at %v, not %v", i, g.Due, w.Due)
		require.True(t, bytes.Equal(w.State, g.State), "head %d has another State", i)
		g.Due, g.State = w.Due, w.State
		require.Equal(t, w, g, "head %d", i)
	}
}

// requireRecords checks a range in both directions.
func (t storeTest) requireRecords(id acp.ADID, r acp.Range, expected []acp.Record) {
	t.Helper()
	for _, r.Reverse = range []bool{false, true} {
		got := collectAll(t, t.store.Records(t.Context(), id, r))
		if r.Reverse {
			slices.Reverse(got)
		}
		require.Equal(t, len(expected), len(got), "number of records in %+v", r)
		for i, w := range expected {
			if got[i].Seq != w.Seq || !bytes.Equal(got[i].Data, w.Data) {
				t.Fatalf("in %+v, record %d of %d bytes is not record %d as it was written", r, got[i].Seq, len(got[i].Data), w.Seq)
			}
		}
	}
}

func (t storeTest) requireItems(id acp.ADID, prefix string, expected ...acp.Item) {
	t.Helper()
	got := collectAll(t, t.store.Items(t.Context(), id, prefix))
	require.Equal(t, len(expected), len(got), "number of items with the prefix %q", prefix)
	for i, w := range expected {
		require.Equal(t, w.Key, got[i].Key)
		require.True(t, bytes.Equal(w.Value, got[i].Value), "item %q has another value", w.Key)
	}
}

func (t storeTest) checkHeads() {
	id := acp.NewADID()
	assert.Zero(t, t.load(id).Version)
	assert.Empty(t, t.store.Commit(t.Context(), nil))
	var expect uint64
	for i, h := range []acp.Head{
		{Version: storeMaxSeq, Due: time.UnixMilli(1_900_000_000_123), Size: 1 << 40, State: []byte("\x00\xff'state")},
		{Version: 1},
		{Version: 7, Due: time.Date(2400, 1, 1, 0, 0, 0, 0, time.UTC), State: storeData(1, 100_000)},
	} {
		h.ID, h.Owner = id, `spiffe://example.org/o'brien\"é%`
		t.commit(acp.Write{Expect: expect, Head: h, Lazy: i == 1})
		t.requireHeads([]acp.Head{h}, t.load(id))
		expect = h.Version
	}
}

func (t storeTest) checkConflicts() {
	records, item := newStoreRecords(1, 30, 400), acp.Item{Key: "k", Value: []byte("v")}
	id := t.create(acp.Write{Records: records, Items: []acp.Item{item}})
	head, missing := t.load(id), acp.NewADID()
	next := acp.Head{ID: id, Version: newStoreVersion(), Owner: storeOwner, Size: 5}
	for _, stale := range []acp.Write{
		{Head: next, Records: newStoreRecords(31, 31, 10)},
		{Expect: head.Version ^ 2, Head: next, DropBelow: 5, DropFrom: 20, Items: []acp.Item{{Key: "k"}}},
		{Expect: head.Version ^ 2, Head: acp.Head{ID: id}, Purge: true},
		{Expect: 1, Head: acp.Head{ID: missing, Version: 2, Owner: storeOwner}, Records: records},
	} {
		beside := acp.Write{Head: acp.Head{ID: acp.NewADID(), Version: 1, Owner: "another"}, Records: records}
		errs := t.store.Commit(t.Context(), []acp.Write{stale, beside})
		require.Len(t, errs, 2)
		require.ErrorIs(t, errs[0], acp.ErrConflict)
		require.NoError(t, errs[1], "a conflict spares the other writes")
		t.requireRecords(beside.Head.ID, storeAll, records)
	}
	t.requireHeads([]acp.Head{head}, t.list(acp.Filter{Owner: storeOwner})...)
	t.requireRecords(id, storeAll, records)
	t.requireItems(id, "", item)
	t.requireRecords(missing, storeAll, nil)
	t.requireUsage(storeOwner, 1, 0)
}

// Writers create the same dialogs and count up in them, each in another order.
func (t storeTest) checkRacingWriters() {
	const writers, count = 4, 25
	ids := []acp.ADID{acp.NewADID(), acp.NewADID(), acp.NewADID()}
	var wg sync.WaitGroup
	commitCounts := make([]int, writers)
	for writer := range writers {
		wg.Go(func() {
			for {
				var writes []acp.Write
				for _, i := range rand.Perm(len(ids)) {
					h, err := t.store.Load(t.Context(), ids[i])
					if !assert.NoError(t, err) {
						return
					}
					if seq := uint64(h.Size + 1); seq <= count {
						next := acp.Head{ID: ids[i], Version: newStoreVersion(), Owner: storeOwner, Size: h.Size + 1}
						writes = append(writes, acp.Write{Expect: h.Version, Head: next, Records: newStoreRecords(seq, seq, 400)})
					}
				}
				if writes == nil {
					return
				}
				for _, err := range t.store.Commit(t.Context(), writes) {
					if err == nil {
						commitCounts[writer]++
					} else if !assert.ErrorIs(t, err, acp.ErrConflict) {
						return
					}
				}
			}
		})
	}
	wg.Wait()
	total := 0
	for _, n := range commitCounts {
		total += n
	}
	assert.Equal(t, count*len(ids), total, "one writer wins each version")
	for _, id := range ids {
		t.requireRecords(id, storeAll, newStoreRecords(1, count, 400))
	}
	t.requireUsage(storeOwner, len(ids), int64(count*len(ids)))
}

func (t storeTest) checkRanges() {
	records := newStoreRecords(1, 3000, 300)
	id := t.create(acp.Write{Records: records[:2970], Lazy: true})
	for i := 2970; i < len(records); i++ {
		t.change(id, acp.Write{Records: records[i : i+1]})
	}
	t.requireRecords(id, storeAll, records)
	for _, r := range [][2]uint64{{1, 1}, {2, 1500}, {1234, 1234}, {2960, 2990}, {2999, 3000}, {3000, 3000}} {
		t.requireRecords(id, acp.Range{From: r[0], To: r[1]}, records[r[0]-1:r[1]])
	}
	for _, r := range []acp.Range{{}, {From: 5, To: 4}, {From: 3001, To: storeMaxSeq}} {
		t.requireRecords(id, r, nil)
	}
	t.requireRecords(acp.NewADID(), storeAll, nil)

	seq := t.store.Records(t.Context(), id, storeAll)
	for range 100 { // an iterator may be left early, keeps nothing, and starts again
		for r, err := range seq {
			require.NoError(t, err)
			require.EqualValues(t, 1, r.Seq)
			break
		}
	}

	high := newStoreRecords(storeMaxSeq-2, storeMaxSeq, 10)
	t.change(id, acp.Write{Records: high})
	t.requireRecords(id, acp.Range{From: 2999, To: storeMaxSeq}, slices.Concat(records[2998:], high))
	t.requireRecords(id, acp.Range{From: 4000, To: 5000}, nil)
}

func (t storeTest) checkLargeValues() {
	large := storeData(1, 16<<20+32<<10)
	records := slices.Concat(newStoreRecords(1, 2, 100), []acp.Record{{Seq: 3, Data: large}}, newStoreRecords(4, 5, 100))
	items := []acp.Item{{Key: "a", Value: large}, {Key: "b", Value: []byte("small")}}
	id := t.create(acp.Write{Records: records, Items: items})
	t.requireRecords(id, storeAll, records)
	t.requireItems(id, "", items...)
}

// checkSliceOwnership uses the slices of a write again, as the next write does, and a head after it was replaced.
func (t storeTest) checkSliceOwnership() {
	write := func() acp.Write {
		return acp.Write{Head: acp.Head{State: storeData(1, 50)}, Records: newStoreRecords(1, 3, 50), Items: []acp.Item{{Key: "a", Value: storeData(2, 50)}}}
	}
	used, expected := write(), write()
	id := t.create(used)
	for _, b := range [][]byte{used.Head.State, used.Records[0].Data, used.Items[0].Value} {
		clear(b)
	}
	clear(used.Records)
	clear(used.Items)
	head := t.load(id)
	t.change(id, acp.Write{Head: acp.Head{State: storeData(3, 50)}})
	require.Equal(t, expected.Head.State, head.State, "the store keeps the slice of a State, or changes one that it has returned")
	t.requireRecords(id, storeAll, expected.Records)
	t.requireItems(id, "", expected.Items...)
}

func (t storeTest) checkDrops() {
	records := newStoreRecords(1, 500, 300)
	other := t.create(acp.Write{Records: records})
	id := t.create(acp.Write{Records: records})
	t.change(id, acp.Write{DropBelow: 100})
	t.requireRecords(id, storeAll, records[99:])
	t.change(id, acp.Write{DropFrom: 401})
	t.requireRecords(id, storeAll, records[99:400])

	fork := newStoreRecords(300, 310, 50)
	t.change(id, acp.Write{DropBelow: 298, DropFrom: 300, Records: fork})
	t.requireRecords(id, storeAll, slices.Concat(records[297:299], fork))
	t.change(id, acp.Write{DropFrom: 1, Records: records[:3]})
	t.requireRecords(id, storeAll, records[:3])
	t.change(id, acp.Write{DropBelow: 1000, Records: records[:1]}) // the drops come first
	t.requireRecords(id, storeAll, records[:1])
	t.requireRecords(other, storeAll, records)
}

func (t storeTest) checkItems() {
	item := func(key string) acp.Item { return acp.Item{Key: key, Value: []byte("\x00\xff" + key)} }
	var sorted []acp.Item
	for _, key := range []string{"A", "B", "a", "a\x00", "a ", "a%", "a/1", "a/10", "a/2", "a\\", "a_", "aa", "a\x7f", "b"} {
		sorted = append(sorted, item(key))
	}
	backward := slices.Clone(sorted)
	slices.Reverse(backward)
	other, id := t.create(acp.Write{Items: sorted}), t.create(acp.Write{Items: backward})
	t.requireItems(id, "", sorted...)
	t.requireItems(id, "a", sorted[2:13]...)
	t.requireItems(id, "a/1", item("a/1"), item("a/10"))
	for _, key := range []string{"a%", "a_", "a\\", "a\x7f"} {
		t.requireItems(id, key, item(key))
	}
	t.requireItems(id, "c")
	t.requireItems(acp.NewADID(), "")

	one, two := []byte("1"), []byte("2")
	t.change(id, acp.Write{Items: []acp.Item{
		{Key: "A", Value: one}, {Key: "A", Value: two}, {Key: "B"}, {Key: "B", Value: one},
		{Key: "a", Value: one}, {Key: "a"}, {Key: "never"},
	}})
	for key, expected := range map[string][]byte{"A": two, "B": one, "a": nil, "a/": nil, "never": nil, "b": item("b").Value} {
		got, err := t.store.Item(t.Context(), id, key)
		require.NoError(t, err)
		assert.Equal(t, expected, got, key)
	}
	t.requireItems(other, "", sorted...)

	var many []acp.Item
	for i := 1000; i < 2100; i++ {
		many = append(many, item("n"+strconv.Itoa(i)))
	}
	t.change(id, acp.Write{Items: many})
	t.requireItems(id, "n", many...)
}

func (t storeTest) checkPurge() {
	full := acp.Write{Records: newStoreRecords(1, 100, 400), Items: []acp.Item{{Key: "k", Value: []byte("v")}}}
	other, id := t.create(full), t.create(full)
	fresh := acp.Write{Purge: true, Records: newStoreRecords(7, 7, 10), Items: []acp.Item{{Key: "new", Value: []byte("v")}}}
	t.change(id, fresh)
	t.requireRecords(id, storeAll, fresh.Records)
	t.requireItems(id, "", fresh.Items...)

	t.commit(acp.Write{Expect: t.load(id).Version, Head: acp.Head{ID: id}, Purge: true})
	t.commit(acp.Write{Head: acp.Head{ID: acp.NewADID()}, Purge: true}) // of a dialog that never was
	assert.Zero(t, t.load(id).Version)
	t.requireHeads([]acp.Head{t.load(other)}, t.list(acp.Filter{})...)
	for _, id := range []acp.ADID{t.create(acp.Write{}), id} {
		t.change(id, acp.Write{})
		t.requireRecords(id, storeAll, nil)
		t.requireItems(id, "")
	}
	t.requireRecords(other, storeAll, full.Records)
	t.requireItems(other, "", full.Items...)
}

func (t storeTest) checkClock() {
	first := t.store.Now()
	assert.WithinDuration(t, time.Now(), first, time.Hour)
	t.waitUntil("Now advances", func() bool { return t.store.Now().After(first) })
}

func (t storeTest) waitUntil(description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timeout waiting until %s", description)
	}
}

func (s storeTest) checkZeroADID() {
	head, record := acp.Head{Version: 1, State: []byte("head")}, acp.Record{Seq: 1, Data: []byte("record")}
	require.NoError(s, errors.Join(s.store.Commit(s.Context(), []acp.Write{{Head: head, Records: []acp.Record{record}}})...))
	loaded, err := s.store.Load(s.Context(), acp.ADID{})
	require.NoError(s, err)
	require.Equal(s, head, loaded)
	var records []acp.Record
	for stored, err := range s.store.Records(s.Context(), acp.ADID{}, acp.Range{From: 1, To: 1}) {
		require.NoError(s, err)
		records = append(records, stored)
	}
	require.Equal(s, []acp.Record{record}, records)
	for listed, err := range s.store.List(s.Context(), acp.Filter{}) {
		require.Fail(s, "listing all must skip the zero ADID", "got %v, %v", listed, err)
	}
}
