package runs

import (
	"cmp"
	"slices"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

// A Wait is a point at which a run waits for an answer, a signal or a deadline.
type Wait struct {
	Name     string
	Question Content // zero unless the principal may answer
	Device   string  // that alone may answer, or ""
	Problem  string  // with the last answer
	Deadline clock.Instant
	since    uint64 // the first entry that listed this question

	// These two come from the running turn, and are not stored.
	Timeout  time.Duration
	Rejected *Answer // that the agent could not decode
}

// OpenWaits are the waits of a run that are not settled, with the last entry that has listed them.
type OpenWaits struct {
	Seq   uint64
	Hash  [32]byte
	Waits []Wait
}

// Code implements codec.Value.
func (o *OpenWaits) Code(c *codec.Codec) {
	c.Number(&o.Seq)
	c.Fixed(o.Hash[:])
	for i := range c.List(&o.Waits) {
		w := &o.Waits[i]
		c.Text(&w.Name)
		w.Question.Code(c)
		c.Text(&w.Device)
		c.Text(&w.Problem)
		c.Number(&w.Deadline)
		c.Number(&w.since)
	}
}

func (o *OpenWaits) find(name string) int {
	return slices.IndexFunc(o.Waits, func(w Wait) bool { return w.Name == name })
}

// GetSoleQuestion returns the name of the only wait that the principal may answer, or "".
func (o *OpenWaits) GetSoleQuestion() string {
	questions := slices.DeleteFunc(slices.Clone(o.Waits), func(w Wait) bool { return w.Question.Type == "" })
	if len(questions) != 1 {
		return ""
	}
	return questions[0].Name
}

// An Answer is what has settled a wait.
type Answer struct {
	Content
	IsTimeout bool
	deadline  clock.Instant // of the wait, in case that opens again
}

// Code implements codec.Value.
func (a *Answer) Code(c *codec.Codec) {
	a.Content.Code(c)
	c.Bool(&a.IsTimeout)
	c.Number(&a.deadline)
}

// A listing leads from an entry that lists waits to its run. It outlasts the run, so that a late answer is refused.
type listing struct {
	run, seq     uint64
	soleQuestion string
}

func (l *listing) Code(c *codec.Codec) {
	c.Number(&l.run)
	c.Number(&l.seq)
	c.Text(&l.soleQuestion)
}

// WaitsItem is the name of the item of a run that holds its OpenWaits.
const WaitsItem = "waits"

// FormatAnswerItem returns the key of the item with the Answer to a wait.
func FormatAnswerItem(run uint64, name string) string { return FormatItem(run, "answer/"+name) }

// ReadWaits returns the open waits of a run.
func (e Editor) ReadWaits(run uint64) (open OpenWaits, err error) {
	_, err = e.Items.Get(FormatItem(run, WaitsItem), &open)
	return open, err
}

func (e Editor) putWaits(run Run, open OpenWaits) Run {
	run.Deadline = 0
	for _, w := range open.Waits {
		run.Deadline = clock.Earliest(run.Deadline, w.Deadline)
	}
	e.Items.Put(FormatItem(run.ID, WaitsItem), &open)
	e.Put(run)
	return run
}

// FindAnswer returns what has settled a wait, or nil. It takes a signal that came before the wait.
func (e Editor) FindAnswer(run uint64, name string) (*Answer, error) {
	var answer Answer
	found, err := e.Items.Get(FormatAnswerItem(run, name), &answer)
	if !found && err == nil {
		if answer.Content, found, err = e.takeSignal(name); found {
			e.Items.Put(FormatAnswerItem(run, name), &answer)
		}
	}
	if !found || err != nil {
		return nil, err
	}
	return &answer, nil
}

// PrepareSuspension returns the waits that the next entry must list for a run to suspend.
// After [ErrSettled] the transaction may commit, and the agent must be called again.
func (e Editor) PrepareSuspension(run uint64, waits []Wait) (OpenWaits, error) {
	previous, err := e.ReadWaits(run)
	if err != nil {
		return OpenWaits{}, err
	}
	for _, w := range waits { // first, since a rejected answer must stay until its wait is listed again
		if w.Rejected == nil {
			if answer, err := e.FindAnswer(run, w.Name); err != nil || answer != nil {
				return OpenWaits{}, cmp.Or(err, ErrSettled)
			}
		}
	}
	open, size := OpenWaits{Seq: e.Tail + 1, Waits: slices.Clone(waits)}, 0
	for i := range open.Waits {
		w := &open.Waits[i]
		if w.Rejected != nil {
			w.Deadline = w.Rejected.deadline
			e.Items.Delete(FormatAnswerItem(run, w.Name))
			if answer, err := e.FindAnswer(run, w.Name); err != nil || answer != nil {
				return OpenWaits{}, cmp.Or(err, ErrSettled)
			}
		}
		w.since, size = open.Seq, size+len(w.Question.Body)
		if j := previous.find(w.Name); j >= 0 {
			old := previous.Waits[j]
			w.Deadline, w.Problem = old.Deadline, old.Problem
			if old.Question.Equal(w.Question) { // an answer to another question must not count
				w.since = old.since
			}
		} else if w.Deadline == 0 && w.Timeout != 0 {
			w.Deadline = e.Now.Add(w.Timeout)
		}
	}
	waitingCount := 0
	for _, other := range e.Runs {
		if len(other.Inputs) == 0 {
			waitingCount++
		}
	}
	switch {
	case len(waits) > MaxWaits:
		err = newLimitError("a run may have %d open waits, got %d", MaxWaits, len(waits))
	case size > MaxQuestionBytes:
		err = newLimitError("the open questions of a run may have %d bytes, got %d", MaxQuestionBytes, size)
	case waitingCount >= MaxWaitingRuns:
		err = newLimitError("a dialog may have %d runs that wait", MaxWaitingRuns)
	}
	return open, err
}

// Suspend makes a run wait. digest is the text form of open.Hash.
func (e Editor) Suspend(run Run, open OpenWaits, digest string) {
	e.putIndex(listingItems+digest, &listing{run.ID, open.Seq, open.GetSoleQuestion()})
	run.Inputs, run.Since = nil, e.Now
	e.putWaits(run, open)
}

// A Reference is how an input names a wait.
type Reference struct {
	Digest string // of the entry that lists it
	Run    uint64 // or 0
	Wait   string // or "" for the entry's only question
}

// findListed returns the run that an entry has listed the waits of. Its ID is 0 if the
// entry lists none and the reference claims nothing else, as for an answer to a plain question.
func (e Editor) findListed(ref Reference) (Run, listing, error) {
	var listed listing
	found, err := e.Items.Get(listingItems+ref.Digest, &listed)
	run, isActive := e.findActive(listed.run)
	switch {
	case err != nil || !found && ref == Reference{Digest: ref.Digest}:
	case !found || ref.Run != 0 && ref.Run != listed.run:
		err = newInvalidError("no entry of this dialog with the digest %s lists waits of run %d", ref.Digest, ref.Run)
	case !isActive:
		err = newInvalidError("run %d has ended, so it has no open wait", listed.run)
	}
	return run, listed, err
}

// Cancel makes an input part of the run that it names, so that aborting the input aborts the run.
func (e Editor) Cancel(ref Reference, input uint64) error {
	run, _, err := e.findListed(ref)
	if err == nil && run.ID == 0 {
		err = newInvalidError("the request to cancel names no run")
	}
	if err == nil {
		e.AddInputs(run, input)
	}
	return err
}

// Answer settles a wait with an input, which then continues the run. It does nothing for an answer to a plain question.
func (e Editor) Answer(ref Reference, input uint64, author string, content Content) error {
	run, listed, err := e.findListed(ref)
	if err != nil || run.ID == 0 {
		return err
	}
	open, err := e.ReadWaits(run.ID)
	name := cmp.Or(ref.Wait, listed.soleQuestion)
	switch i := open.find(name); {
	case err != nil:
		return err
	case name == "":
		return newInvalidError("the answer names no wait, and entry %d does not list exactly one question", listed.seq)
	case i < 0:
		return newInvalidError("the wait %q of run %d is not open: it is settled already, or never existed", name, run.ID)
	case open.Waits[i].Question.Type == "":
		return newInvalidError("the wait %q is for the server's application, and takes no answer", name)
	case open.Waits[i].since > listed.seq:
		return newInvalidError("the question of the wait %q has changed since entry %d", name, listed.seq)
	case open.Waits[i].Device != "" && open.Waits[i].Device != author:
		return newInvalidError("the wait %q is for the device %s", name, open.Waits[i].Device)
	case open.Waits[i].Deadline != 0 && open.Waits[i].Deadline <= e.Now:
		return newInvalidError("the deadline of the wait %q has passed", name)
	}
	e.AddInputs(e.settle(run, open, name, Answer{Content: content}), input)
	return nil
}

func (e Editor) settle(run Run, open OpenWaits, name string, answer Answer) Run {
	i := open.find(name)
	answer.deadline = open.Waits[i].Deadline
	e.Items.Put(FormatAnswerItem(run.ID, name), &answer)
	open.Waits = slices.Delete(open.Waits, i, i+1)
	return e.putWaits(run, open)
}

// Signal settles the oldest open wait with a name, and returns its run. If there is none, the ID is 0 and the
// signal is kept for the next such wait. A second signal with the same key does nothing.
func (e Editor) Signal(name, key string, content Content) (Run, error) {
	marker := markerItems + "signal:" + key
	if found, err := e.Items.Get(marker, new(Content)); found || err != nil {
		return Run{}, err
	}
	e.putIndex(marker, new(Content))
	var refusal error
	for _, run := range e.Runs {
		open, err := e.ReadWaits(run.ID)
		if err != nil {
			return Run{}, err
		}
		if i := open.find(name); i >= 0 && (open.Waits[i].Deadline == 0 || open.Waits[i].Deadline > e.Now) {
			return e.settle(run, open, name, Answer{Content: content}), nil
		}
		isSettled, err := e.Items.Get(FormatAnswerItem(run.ID, name), new(Answer))
		if err != nil {
			return Run{}, err
		}
		if isSettled && !run.IsAborted || open.find(name) >= 0 {
			refusal = newInvalidError("the wait %q of run %d is settled already", name, run.ID)
		}
	}
	if refusal != nil {
		return Run{}, refusal
	}
	return Run{}, e.keepSignal(name, content)
}

// Expire settles one wait whose deadline has passed, and returns it with its run. The name is "" if there is none.
func (e Editor) Expire() (_ Run, name string, _ error) {
	for _, run := range e.Runs {
		if run.Deadline == 0 || run.Deadline > e.Now {
			continue
		}
		open, err := e.ReadWaits(run.ID)
		i := slices.IndexFunc(open.Waits, func(w Wait) bool { return w.Deadline == run.Deadline })
		if err != nil || i < 0 {
			return Run{}, "", cmp.Or(err, newInvalidError("run %d has no wait with its deadline", run.ID))
		}
		name = open.Waits[i].Name
		return e.settle(run, open, name, Answer{IsTimeout: true}), name, nil
	}
	return Run{}, "", nil
}
