package runs

import (
	"slices"
	"sync"

	"github.com/acp/acp/internal/codec"
)

// A take is a call that has added queued inputs to a run.
type take struct {
	name  string
	point uint64 // how many steps and waits had succeeded, outside steps
}

type takeList []take

func (list *takeList) Code(c *codec.Codec) {
	for i := range c.List(list) {
		c.Text(&(*list)[i].name)
		c.Number(&(*list)[i].point)
	}
}

const takesItem = "takes"

// A TakeTracker says when a replay reaches a point at which its run has taken inputs. Those are no longer queued,
// so an agent that takes inputs only when it is told of some would miss them. Its methods may be called concurrently.
type TakeTracker struct {
	mu      sync.Mutex
	point   uint64
	pending takeList // of earlier attempts, and not yet repeated
}

// Load reads the takes of a run, and reports whether one is due at the start.
func (t *TakeTracker) Load(run uint64, read func(key string, v codec.Value) (bool, error)) (isDue bool, err error) {
	var stored takeList
	_, err = read(FormatItem(run, takesItem), &stored)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pending = stored
	return t.hasTakeHere(), err
}

// Store records a take at the current point.
func (t *TakeTracker) Store(run uint64, name string, items Items) error {
	var stored takeList
	_, err := items.Get(FormatItem(run, takesItem), &stored)
	t.mu.Lock()
	defer t.mu.Unlock()
	items.Put(FormatItem(run, takesItem), new(append(stored, take{name, t.point})))
	return err
}

// Advance counts a step or a wait, and reports whether a take is due after it.
func (t *TakeTracker) Advance() (isDue bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.point++
	return t.hasTakeHere()
}

// Finish notes that this attempt has the inputs of a take, and reports whether another is due.
func (t *TakeTracker) Finish(name string) (isDue bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pending = slices.DeleteFunc(t.pending, func(other take) bool { return other.name == name })
	return slices.ContainsFunc(t.pending, func(other take) bool { return other.point <= t.point })
}

func (t *TakeTracker) hasTakeHere() bool {
	return slices.ContainsFunc(t.pending, func(other take) bool { return other.point == t.point })
}
