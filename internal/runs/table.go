// Package runs has the durable rules of runs: their waits, signals, timers and private state.
// They are functions of a dialog's head and items, with no clock and no I/O of their own.
package runs

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

// The limits of one dialog.
const (
	MaxName          = 128
	MaxWaitingRuns   = 64
	MaxAbortedRuns   = 8 // that can be retried; older ones are erased
	MaxWaits         = 64
	MaxQuestionBytes = 128 << 10 // of the open waits of a run
	MaxSignals       = 256       // that no wait has taken
	MaxTimers        = 256
)

// The prefixes of item keys.
const (
	RunItems     = "t/" // then a run's ID and a slash: whatever lasts as long as the run
	stateItems   = "v/"
	timerItems   = "m/"
	signalItems  = "g/"
	listingItems = "q/" // then the digest of an entry that lists waits
	markerItems  = "f/" // a timer that has fired, or a signal that was accepted

	// itemOverhead is about what a store needs for an item, besides its key and value.
	itemOverhead = 64
)

// FormatItem returns the key of an item of a run.
func FormatItem(run uint64, name string) string {
	return RunItems + strconv.FormatUint(run, 10) + "/" + name
}

// A Run is the work for one input, over one or more turns. It waits while it has no Inputs.
type Run struct {
	ID        uint64   // the Sequence of its first input
	Inputs    []uint64 // that are open, in order; of an aborted run, those that the abort closed
	IsAborted bool
	Deadline  clock.Instant // the earliest of its open waits, or 0
	Bytes     int64         // of its items, when its last turn closed
	TurnCost  int64         // the memory that its first input takes in each turn
	IsFailed  bool          // it was aborted by a Failure that nobody has dismissed
	Since     clock.Instant // when it last suspended or failed
}

// A Table is the part of a dialog's head that describes its runs. A run in the first turn of a
// principal's input is left out, unless it has taken other inputs. The slices are never changed in place.
type Table struct {
	Runs        []Run // in the order of their IDs
	TimerDue    clock.Instant
	SignalCount int
	StateBytes  int64 // of state, timers and signals that no wait has taken
	IndexBytes  int64 // of listings and markers, which last as long as the dialog
	Takeover    Takeover
}

// Code implements codec.Value.
func (t *Table) Code(c *codec.Codec) {
	for i := range c.List(&t.Runs) {
		run := &t.Runs[i]
		c.Number(&run.ID)
		(*Sequences)(&run.Inputs).Code(c)
		c.Bool(&run.IsAborted)
		c.Number(&run.Deadline)
		c.Number(&run.Bytes)
		c.Number(&run.TurnCost)
		c.Bool(&run.IsFailed)
		c.Number(&run.Since)
	}
	c.Number(&t.TimerDue)
	c.Number(&t.SignalCount)
	c.Number(&t.StateBytes)
	c.Number(&t.IndexBytes)
	c.Text(&t.Takeover.Operator)
	c.Number(&t.Takeover.Since)
}

// Sequences is a list of positions in a log.
type Sequences []uint64

// Code implements codec.Value.
func (s *Sequences) Code(c *codec.Codec) {
	for i := range c.List(s) {
		c.Number(&(*s)[i])
	}
}

// FindByInput returns the run of an open input, and whether the table has it.
func (t *Table) FindByInput(input uint64) (run Run, isListed bool) {
	for _, run := range t.Runs {
		if !run.IsAborted && slices.Contains(run.Inputs, input) {
			return run, true
		}
	}
	return Run{ID: input, Inputs: []uint64{input}}, false
}

func (t *Table) findActive(id uint64) (Run, bool) {
	i := slices.IndexFunc(t.Runs, func(run Run) bool { return run.ID == id && !run.IsAborted })
	if i < 0 {
		return Run{}, false
	}
	return t.Runs[i], true
}

// Put adds or replaces a run.
func (t *Table) Put(run Run) {
	t.Remove(run.ID)
	i, _ := slices.BinarySearchFunc(t.Runs, run.ID, func(other Run, id uint64) int { return int(other.ID) - int(id) })
	t.Runs = slices.Insert(slices.Clip(t.Runs), i, run)
}

// Remove removes a run.
func (t *Table) Remove(id uint64) {
	t.Runs = slices.DeleteFunc(slices.Clone(t.Runs), func(run Run) bool { return run.ID == id })
}

// AddInputs makes open inputs part of a run.
func (t *Table) AddInputs(run Run, inputs ...uint64) {
	run.Inputs = slices.Concat(run.Inputs, inputs)
	t.Put(run)
}

// Abort keeps a run for a retry, and returns the ID of the oldest aborted run if that has to be erased, or else 0.
func (t *Table) Abort(run Run) (evicted uint64) {
	aborted := slices.DeleteFunc(slices.Clone(t.Runs), func(other Run) bool { return !other.IsAborted })
	if len(aborted) >= MaxAbortedRuns {
		evicted = slices.MinFunc(aborted, func(a, b Run) int { return int(a.Inputs[0]) - int(b.Inputs[0]) }).ID
		t.Remove(evicted)
	}
	run.IsAborted, run.Deadline = true, 0
	t.Put(run)
	return evicted
}

// Retry has an input continue the aborted run that included the input closed. Entries below minSeq are gone.
func (t *Table) Retry(closed, input, minSeq uint64) error {
	for _, run := range t.Runs {
		if run.IsAborted && slices.Contains(run.Inputs, closed) && run.ID >= minSeq {
			run.IsAborted, run.IsFailed, run.Inputs = false, false, []uint64{input}
			t.Put(run)
			return nil
		}
	}
	return newInvalidError("the run of input %d cannot be retried: it was retried already, its input was discarded, or it is not among the last %d aborted runs", closed, MaxAbortedRuns)
}

// GetDueTime returns when the next timer or deadline is due, or 0 for never.
func (t *Table) GetDueTime() clock.Instant {
	due := t.TimerDue
	for i := range t.Runs {
		due = clock.Earliest(due, t.Runs[i].Deadline)
	}
	return due
}

// GetBytes returns the space that the items of this package take.
func (t *Table) GetBytes() int64 {
	size := t.StateBytes + t.IndexBytes
	for i := range t.Runs {
		size += t.Runs[i].Bytes
	}
	return size
}

// Needs reports whether a run that is not aborted needs an entry below a Sequence.
func (t *Table) Needs(seq uint64) bool {
	return slices.ContainsFunc(t.Runs, func(run Run) bool { return !run.IsAborted && run.ID < seq })
}

// Items are a dialog's items within one transaction. Get sees what that has put and deleted.
type Items interface {
	Get(key string, v codec.Value) (found bool, err error)
	Put(key string, v codec.Value)
	Delete(key string)
}

// An Editor changes a dialog's runs within one transaction. After an error, that must not commit.
type Editor struct {
	*Table
	Items Items
	Now   clock.Instant
	// Tail is the log's last Sequence, and OpenInputs are its open inputs in order. The Table lacks the run of a plain turn.
	Tail       uint64
	OpenInputs []uint64
	// MaxStateBytes bounds Table.StateBytes.
	MaxStateBytes int64
}

// addStateBytes counts a change of size, and refuses growth past the limit.
func (e Editor) addStateBytes(delta int64) error {
	e.StateBytes += delta
	if delta > 0 && e.StateBytes > e.MaxStateBytes {
		return newLimitError("the state, timers and signals of a dialog may have %d bytes (Limits.DialogStateBytes)", e.MaxStateBytes)
	}
	return nil
}

func (e Editor) putIndex(key string, v codec.Value) {
	e.Items.Put(key, v)
	e.IndexBytes += int64(len(key) + itemOverhead)
}

// A Content is bytes with their media type. The zero value is no content.
type Content struct {
	Type string
	Body []byte
}

// Code implements codec.Value.
func (v *Content) Code(c *codec.Codec) {
	c.Text(&v.Type)
	c.Bytes(&v.Body)
}

// IsZero reports whether v stands for no value.
func (v Content) IsZero() bool { return v.Type == "" && len(v.Body) == 0 }

// Equal reports whether two contents are the same.
func (v Content) Equal(other Content) bool {
	return v.Type == other.Type && string(v.Body) == string(other.Body)
}

// getStoredSize returns what v counts for under a key.
func (v Content) getStoredSize(key string) int64 {
	if v.IsZero() {
		return 0
	}
	return int64(len(key) + len(v.Type) + len(v.Body) + itemOverhead)
}

// An Error is a refusal.
type Error struct {
	IsLimit bool
	Reason  string
}

func (e *Error) Error() string { return e.Reason }

func newInvalidError(format string, args ...any) error {
	return &Error{Reason: fmt.Sprintf(format, args...)}
}

func newLimitError(format string, args ...any) error {
	return &Error{IsLimit: true, Reason: fmt.Sprintf(format, args...)}
}

// ErrSettled means that a run cannot suspend, because one of its waits has been settled since it looked.
var ErrSettled = errors.New("a wait was settled while the turn ran")
