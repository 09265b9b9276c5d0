package acptest

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/acp/acp"
)

// A storeModel is what a store should hold of one dialog.
type storeModel struct {
	head    acp.Head
	records []acp.Record
	items   map[string][]byte
}

// randomWrite returns any valid write, and applies it to the model.
func (m *storeModel) randomWrite(rng *rand.Rand) acp.Write {
	size := func() int { return 1 + rng.IntN([]int{20, 600, 600, 600, 5000, 40_000}[rng.IntN(6)]) }
	last := func() uint64 {
		if len(m.records) == 0 {
			return 0
		}
		return m.records[len(m.records)-1].Seq
	}
	w := acp.Write{Expect: m.head.Version, Lazy: rng.IntN(2) == 0, Purge: rng.IntN(60) == 0}
	if w.Purge {
		m.records = nil
		clear(m.items)
		if rng.IntN(2) == 0 {
			m.head = acp.Head{ID: m.head.ID}
			w.Head = m.head
			return w
		}
	}
	m.head = acp.Head{ID: m.head.ID, Version: newStoreVersion(), Owner: storeOwner, State: storeData(rng.Uint64(), size())}
	w.Head = m.head
	if rng.IntN(8) == 0 {
		w.DropBelow = rng.Uint64N(last() + 3)
	}
	if rng.IntN(8) == 0 {
		w.DropFrom = last() + 2 - rng.Uint64N(min(last()+2, 40))
	}
	m.records = slices.DeleteFunc(m.records, func(r acp.Record) bool { return r.Seq < w.DropBelow || w.DropFrom != 0 && r.Seq >= w.DropFrom })
	next := last() + []uint64{1, 1, 1, 1, 9}[rng.IntN(5)]
	for i := range []uint64{0, 1, 1, 1, 2, 20}[rng.IntN(6)] {
		w.Records = append(w.Records, acp.Record{Seq: next + i, Data: storeData(rng.Uint64(), size())})
	}
	m.records = append(m.records, w.Records...)
	for range rng.IntN(3) {
		item := acp.Item{Key: strconv.Itoa(rng.IntN(5))}
		delete(m.items, item.Key)
		if rng.IntN(3) > 0 {
			item.Value = storeData(rng.Uint64(), size())
			m.items[item.Key] = item.Value
		}
		w.Items = append(w.Items, item)
	}
	return w
}

func (t storeTest) checkRandomWrites() {
	rng := rand.New(rand.NewPCG(1, 2))
	models := make([]storeModel, 4)
	for i := range models {
		models[i] = storeModel{head: acp.Head{ID: acp.NewADID()}, items: map[string][]byte{}}
	}
	for round := range 200 {
		var writes []acp.Write
		for i := range models {
			writes = append(writes, models[i].randomWrite(rng))
		}
		t.commit(writes...)

		m := &models[round%len(models)]
		id := m.head.ID
		if h := t.load(id); h.Version != 0 || m.head.Version != 0 {
			t.requireHeads([]acp.Head{m.head}, h)
		}
		t.requireRecords(id, storeAll, m.records)
		if n := len(m.records); n > 0 {
			from := rng.IntN(n)
			to := from + rng.IntN(n-from)
			t.requireRecords(id, acp.Range{From: m.records[from].Seq, To: m.records[to].Seq}, m.records[from:to+1])
		}
		var items []acp.Item
		for _, key := range slices.Sorted(maps.Keys(m.items)) {
			items = append(items, acp.Item{Key: key, Value: m.items[key]})
		}
		t.requireItems(id, "", items...)
	}
}
