package runs

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

// FormatStateItem returns the key of the item with a value of the private state.
func FormatStateItem(key string) string { return stateItems + key }

// FormatTimerItem returns the key of the item with the content of a timer.
func FormatTimerItem(key string) string { return timerItems + key }

// An Update computes a value from the one before it.
type Update func(Content) (Content, error)

// A Write changes a value of the private state, or a timer.
type Write struct {
	Item  string
	Value Content       // zero removes it
	Due   clock.Instant // of a timer

	// Base is the value that the writer has read, if HasBase. The write must not replace another.
	Base    Content
	HasBase bool
	// Updates compute Value from Base, if the write can be computed again from another value. They are not stored.
	Updates []Update
}

// Rebase returns w computed from another value.
func (w Write) Rebase(base Content) (_ Write, err error) {
	w.Base, w.HasBase, w.Value = base, true, base
	for _, update := range w.Updates {
		if w.Value, err = update(w.Value); err != nil {
			break
		}
	}
	return w, err
}

// Writes is a list of writes to distinct items.
type Writes []Write

// Code implements codec.Value.
func (list *Writes) Code(c *codec.Codec) {
	for i := range c.List(list) {
		w := &(*list)[i]
		c.Text(&w.Item)
		w.Value.Code(c)
		c.Number(&w.Due)
		w.Base.Code(c)
		c.Bool(&w.HasBase)
	}
}

// A ConflictError says that a write would replace a value that has changed since it was read.
type ConflictError struct {
	Write   Write
	Current Content
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("the state key %q has changed since it was read", strings.TrimPrefix(e.Write.Item, stateItems))
}

// RetryConflicts calls commit again for as long as it fails on a write that can be computed again.
// Before each repetition it passes replace that write, computed from the value that the other writer has left.
func RetryConflicts(commit func() error, replace func(rebased Write)) error {
	for {
		err := commit()
		conflict, isConflict := errors.AsType[*ConflictError](err)
		if !isConflict || conflict.Write.Updates == nil {
			return err
		}
		rebased, err := conflict.Write.Rebase(conflict.Current)
		if err != nil {
			return err
		}
		replace(rebased)
	}
}

// Read returns the content of an item, which is zero if there is none.
func (e Editor) Read(item string) (value Content, err error) {
	_, err = e.Items.Get(item, &value)
	return value, err
}

// replace sets or removes an item that counts as state, and returns the content that it had.
func (e Editor) replace(item string, value Content) (previous Content, err error) {
	if previous, err = e.Read(item); err != nil {
		return previous, err
	}
	if value.IsZero() {
		e.Items.Delete(item)
	} else {
		e.Items.Put(item, &value)
	}
	e.StateBytes += value.getStoredSize(item) - previous.getStoredSize(item)
	return previous, nil
}

// recentUpdateCount is how many updates may commit while the outcome of one is unknown.
const recentUpdateCount = 64

// MarkUpdate records the random ID of an update from outside a run, unless it is 0,
// and reports whether that has committed before: it is repeated after a failure of the store.
func (e Editor) MarkUpdate(id uint64) (isRepeated bool, err error) {
	if id == 0 {
		return false, nil
	}
	const item = "updates"
	var recent Sequences
	if _, err := e.Items.Get(item, &recent); err != nil || slices.Contains(recent, id) {
		return err == nil, err
	}
	e.Items.Put(item, new(append(recent[max(0, len(recent)+1-recentUpdateCount):], id)))
	return false, nil
}

// Apply makes writes. The error for a changed value is a [*ConflictError].
func (e Editor) Apply(writes Writes) error {
	before := e.StateBytes
	for _, w := range writes {
		if key, isTimer := strings.CutPrefix(w.Item, timerItems); isTimer {
			if err := e.schedule(timer{key, w.Due}, w.Value); err != nil {
				return err
			}
		} else if current, err := e.replace(w.Item, w.Value); err != nil {
			return err
		} else if w.HasBase && !current.Equal(w.Base) {
			return &ConflictError{w, current}
		}
	}
	delta := e.StateBytes - before // the limit is for the result, whatever the order of the writes
	e.StateBytes = before
	return e.addStateBytes(delta)
}
