package window

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRunStopsAtAGapOrTheSizeLimit(t *testing.T) {
	w := Window[string]{SharedBytes: new(atomic.Int64)}
	first, second := Slot[string]{1, 10, "a"}, Slot[string]{2, 20, "b"}
	for _, slot := range []Slot[string]{{4, 40, "d"}, {2, 5, "replaced"}, first, second} {
		w.Insert(slot, 1)
	}
	assert.EqualValues(t, 70, w.SharedBytes.Load())

	run, more := w.GetRun(1, 100)
	assert.Equal(t, []Slot[string]{first, second}, run)
	assert.False(t, more)
	run, more = w.GetRun(1, 10)
	assert.Equal(t, []Slot[string]{first}, run)
	assert.True(t, more)

	w.RemoveThrough(2)
	assert.EqualValues(t, 40, w.SharedBytes.Load())
	run, _ = w.GetRun(3, 100)
	assert.Empty(t, run)
}

func TestOnlyTheNextItemPassesTheLimits(t *testing.T) {
	for name, fill := range map[string]func(*Window[int]){
		"bytes": func(w *Window[int]) {
			(&Window[int]{SharedBytes: w.SharedBytes}).Insert(Slot[int]{Seq: 9, Size: maxBytes}, 1)
		},
		"items": func(w *Window[int]) {
			for i := range uint64(maxItems) {
				w.Insert(Slot[int]{Seq: 10 + i}, 1)
			}
		},
	} {
		w := Window[int]{SharedBytes: new(atomic.Int64)}
		fill(&w)
		for _, seq := range []uint64{1, 2, 4} {
			w.Insert(Slot[int]{Seq: seq}, 1)
			_, found := w.Get(seq)
			assert.Equal(t, seq != 4, found, "limit of %s, sequence %d", name, seq)
		}
	}
}
