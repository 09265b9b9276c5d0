package runs

import (
	"slices"
	"strings"
	"sync/atomic"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/syntax"
)

// What runs keep for an operator: why they failed, who has taken them over, their ranks in the store's indexes, and totals.

// The names of the indexes of the dialogs that have such a run, or that a person has taken over.
const (
	WaitingIndex  = "waiting"
	FailedIndex   = "failed"
	TakeoverIndex = "taken-over"
)

// A Takeover names the person who answers a dialog in the agent's place, or is zero.
type Takeover struct {
	Operator string
	Since    clock.Instant
}

// IsTakenOver reports whether a person answers the dialog.
func (t *Table) IsTakenOver() bool { return t.Takeover.Operator != "" }

// Totals count the turns that a server has closed.
type Totals struct {
	Closed, Failed atomic.Int64
	Duration       atomic.Int64 // a time.Duration, summed over the closed turns
}

// IsWaiting reports whether the run is suspended.
func (r *Run) IsWaiting() bool { return !r.IsAborted && len(r.Inputs) == 0 }

// RankOldestFirst returns a rank that puts earlier times first in an index, or 0 for the zero time.
func RankOldestFirst(t clock.Instant) int64 {
	if t == 0 {
		return 0
	}
	return syntax.MaxNumber - int64(t)
}

// GetWaitingRank returns the dialog's rank in the WaitingIndex, or 0 if no run waits.
func (t *Table) GetWaitingRank() (rank int64) {
	for i := range t.Runs {
		if t.Runs[i].IsWaiting() {
			rank = max(rank, RankOldestFirst(t.Runs[i].Since))
		}
	}
	return rank
}

// GetFailedRank returns the dialog's rank in the FailedIndex, or 0 if no run has failed.
func (t *Table) GetFailedRank() (rank int64) {
	for i := range t.Runs {
		if t.Runs[i].IsFailed {
			rank = max(rank, int64(t.Runs[i].Since))
		}
	}
	return rank
}

// VisitChangedRanks calls visit for each index in which the dialog's rank is not what it was with an earlier table.
// A turn that neither waits nor fails changes none.
func (t *Table) VisitChangedRanks(previous *Table, visit func(index string, rank int64)) {
	compare := func(index string, previousRank, rank int64) {
		if rank != previousRank {
			visit(index, rank)
		}
	}
	compare(WaitingIndex, previous.GetWaitingRank(), t.GetWaitingRank())
	compare(FailedIndex, previous.GetFailedRank(), t.GetFailedRank())
	compare(TakeoverIndex, RankOldestFirst(previous.Takeover.Since), RankOldestFirst(t.Takeover.Since))
}

// MaxText bounds the cause of a failure, and the result of a step in a report.
const MaxText = 4 << 10

// TruncateText returns s as valid UTF-8, with an ellipsis in place of what exceeds MaxText bytes.
func TruncateText(s string) string {
	if len(s) > MaxText {
		s = s[:MaxText-len("…")] + "…"
	}
	return strings.ToValidUTF8(s, "")
}

// A Failure says why a run was aborted.
type Failure struct {
	Attempt int
	Cause   string // for the operator
	Reason  string // for the principal
}

const failureItem = "failure"

// Code implements codec.Value.
func (f *Failure) Code(c *codec.Codec) {
	c.Number(&f.Attempt)
	c.Text(&f.Cause)
	c.Text(&f.Reason)
}

// MarkFailed records why a run has just been aborted.
func (e Editor) MarkFailed(id uint64, f Failure) {
	f.Cause, f.Reason = TruncateText(f.Cause), syntax.FormatReason(f.Reason)
	run := e.Runs[slices.IndexFunc(e.Runs, func(run Run) bool { return run.ID == id })]
	run.IsFailed, run.Since = true, e.Now
	run.Bytes += int64(len(f.Cause) + len(f.Reason))
	e.Put(run)
	e.Items.Put(FormatItem(id, failureItem), &f)
}

// ReadFailure returns what MarkFailed has last recorded for a run.
func (e Editor) ReadFailure(run uint64) (f Failure, err error) {
	_, err = e.Items.Get(FormatItem(run, failureItem), &f)
	return f, err
}

// Dismiss makes the failed run of an input a merely aborted one, and reports whether there is one.
func (t *Table) Dismiss(input uint64) bool {
	for _, run := range t.Runs {
		if run.IsFailed && slices.Contains(run.Inputs, input) {
			run.IsFailed = false
			t.Put(run)
			return true
		}
	}
	return false
}

// FormatNames returns the names of the waits as a list.
func (o *OpenWaits) FormatNames() string {
	names := make([]string, len(o.Waits))
	for i, w := range o.Waits {
		names[i] = w.Name
	}
	return strings.Join(names, ", ")
}

// VisitTimers calls visit for each timer, the earliest first.
func (e Editor) VisitTimers(visit func(key string, due clock.Instant)) error {
	var list timerList
	_, err := e.Items.Get(timersItem, &list)
	for _, t := range list {
		visit(t.key, t.due)
	}
	return err
}
