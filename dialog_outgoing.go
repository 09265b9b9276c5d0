package acp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/progress"
)

// An Outgoing is an event that a client has stored, on its way into the log.
type Outgoing struct {
	// Cursor is the [Entry.Cursor] that it will have.
	Cursor  string
	Content Content
	// Err is why it had failed when [Dialog.Pending] listed it, or nil.
	Err error

	dialog  *Dialog
	outcome *outcome // belongs to the actor
}

// A submissionResult says what became of the job that queues an event.
type submissionResult uint8

const (
	submissionNotRun submissionResult = iota
	submissionRefused
	submissionAccepted // the event is queued or committed, perhaps by an earlier call with its key
)

// A submission is an event on its way from a caller into the send queue.
type submission struct {
	call      mailbox.Call[*clientActor, submissionResult]
	event     pendingEvent
	outgoing  Outgoing
	id        uint64      // the submissionID that it has given a keyed event
	onDone    func(error) // from Hooks.Send
	wasClosed bool        // the Dialog was closed before the call
}

// newSubmission checks an event.
func (d *Dialog) newSubmission(ctx context.Context, content Content) (*submission, error) {
	e, err := content.toEntry(Input, d.client.opts.MaxBody)
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return nil, err
	}
	s := &submission{outgoing: Outgoing{Cursor: e.Cursor, Content: e.getContent(), dialog: d}, wasClosed: d.isClosed.Load()}
	s.event.Entry, s.event.needsSignature = e, d.client.opts.Signatures.Signer != nil
	if content.Key != "" {
		s.id = newRandomID()
		s.event.submissionID = s.id
	}
	if hook := d.client.opts.Hooks.Send; hook != nil {
		s.event.traceParent, s.onDone = hook(ctx, d.ID())
		s.event.traceParent = cleanTraceParent(s.event.traceParent)
	}
	s.call.Job, s.call.Undo = s.run, s.undo
	return s, nil
}

// run is the job that queues the event.
func (s *submission) run(a *clientActor) (result submissionResult, err error) {
	if s.wasClosed {
		return submissionNotRun, ErrClosed
	}
	o := &s.outgoing
	o.outcome, result, err = a.enqueue(&s.event)
	switch {
	case s.onDone == nil:
	case o.outcome == nil:
		s.onDone(err)
	case o.outcome.isFinal():
		s.onDone(o.outcome.getFailure())
	default:
		o.outcome.callbacks = append(o.outcome.callbacks, s.onDone)
	}
	return result, err
}

// undo is for a caller that has got an error that is not ErrQueued, and so may send the event again.
func (s *submission) undo(a *clientActor, result submissionResult) {
	if result == submissionAccepted {
		a.abandoned = append(a.abandoned, s)
		if err := a.withdrawAbandoned(); err != nil {
			a.handleLocalError(err)
		}
	}
}

// reportIfNotRun tells the hook of an event whose job will never run, and passes its arguments on.
func (s *submission) reportIfNotRun(result submissionResult, err error) (submissionResult, error) {
	if result == submissionNotRun && s.onDone != nil && !errors.Is(err, mailbox.ErrAbandoned) {
		s.onDone(err)
	}
	return result, err
}

// withdrawAbandoned withdraws the events whose callers have stopped waiting. Nothing is queued or sent until it succeeds.
func (a *clientActor) withdrawAbandoned() error {
	for len(a.abandoned) > 0 {
		if err := a.update(func(tx *clientTransaction) error {
			s := a.abandoned[0]
			if p := a.queue.find(s.outgoing.Cursor); s.id != 0 && (p == nil || p.submissionID != s.id) {
				return nil // another call with the key may rely on it
			}
			return s.outgoing.withdraw(a, tx)
		}); err != nil {
			return err
		}
		a.abandoned = slices.Delete(a.abandoned, 0, 1)
	}
	return nil
}

// enqueue stores an event, unless its key is already queued or committed, and returns its outcome.
func (a *clientActor) enqueue(p *pendingEvent) (*outcome, submissionResult, error) {
	if err := a.withdrawAbandoned(); err != nil {
		return nil, submissionRefused, err
	}
	e := &p.Entry
	var committed Entry
	err := a.update(func(tx *clientTransaction) (err error) {
		record := &tx.record
		if record.isDeleted() {
			return errDeleted
		}
		if e.Key() != "" {
			var isKnown bool
			if committed, isKnown, err = a.queue.resubmitKeyed(tx, &a.snapshot, p); isKnown || err != nil {
				return err
			}
		}
		switch {
		case record.log.terminated || record.queued.ending == endingTerminate:
			return ErrTerminated
		case record.isExpired:
			return a.getGoneError()
		}
		p.lowestSeq = 0
		if a.alignment.phase == phaseActive {
			p.lowestSeq = record.log.tail.Seq + 1
		}
		return a.queue.push(tx, p)
	})
	if err != nil && isStoreError(err) && a.load(a) == nil {
		if committed, isAccepted := a.queue.findAccepted(&a.snapshot, p); isAccepted {
			// The write may not be durable, but it will be sent: the caller must not think that it will not.
			return a.trackOutcome(e, &committed), submissionAccepted, markQueued(err)
		}
	}
	if err != nil {
		return nil, submissionRefused, err
	}
	return a.trackOutcome(e, &committed), submissionAccepted, nil
}

// trackOutcome returns the outcome of e. committed is its entry in the replica, or zero.
func (a *clientActor) trackOutcome(e, committed *Entry) *outcome {
	o := a.outcomes.track(e)
	if committed.Seq != 0 {
		a.outcomes.handleEntry(new(*committed))
		if err := a.outcomes.resolveReply(&a.snapshot, o); err != nil {
			a.handleLocalError(err)
		}
	}
	return o
}

// Wait returns the entry once the server has committed it, or else why it never will.
// If the wait ends for another reason the event stays queued, and the error matches [ErrQueued].
func (o *Outgoing) Wait(ctx context.Context) (Entry, error) { return o.awaitEntry(ctx, nil, false) }

// Answer waits for the entry that closes the input's turn. If that is an
// [Abort] it comes with an [*AbortError]. Other errors are those of Wait.
// If another turn has taken the input, it returns that turn's reply.
func (o *Outgoing) Answer(ctx context.Context) (Entry, error) {
	if o.Content.Meta {
		return Entry{}, errNoTurn
	}
	return o.awaitEntry(ctx, nil, true)
}

// An entryResult is an entry, or why there is none.
type entryResult struct {
	entry *Entry
	err   error
}

// awaitEntry waits for the event's entry or its reply. Unless s is nil, that runs first, and the caller does not wake in between.
func (o *Outgoing) awaitEntry(ctx context.Context, s *submission, needsReply bool) (Entry, error) {
	var first func(*clientActor)
	if s != nil {
		first = s.call.Run
	}
	result, err := o.dialog.await(ctx, first, func(*clientActor) (entryResult, bool, error) {
		if o.outcome == nil {
			return entryResult{}, true, nil
		}
		result := entryResult{o.outcome.getEntry(needsReply), o.outcome.err}
		return result, result.entry != nil || result.err != nil, nil
	})
	if s != nil {
		if submitted, err := s.reportIfNotRun(s.call.Abandon(err)); submitted < submissionAccepted {
			return Entry{}, err
		}
	}
	if err == nil && needsReply && errors.Is(result.err, ErrOutcomeUnknown) && o.outcome.entry.Seq != 0 { // a final outcome does not change
		input := o.outcome.entry.Seq // a key has named an input whose turn closed before the replica
		closing, err := o.dialog.fetchEntry(ctx, input, func(e Entry) bool { return e.Target == input })
		if err != nil {
			return Entry{}, err
		}
		result.entry = &closing
	}
	switch {
	case err != nil:
		return Entry{}, markQueued(err)
	case result.entry != nil && result.entry.Link().Kind == LinkSharedReply:
		return o.readSharedReply(ctx, result.entry)
	case result.entry != nil:
		return *result.entry, result.entry.Err()
	}
	_, _ = o.dialog.storeRequest(ctx, o.dismissFailure) // if that fails, the failure is only reported again
	return Entry{}, result.err
}

// readSharedReply returns the reply that closing refers to.
func (o *Outgoing) readSharedReply(ctx context.Context, closing *Entry) (Entry, error) {
	seq := closing.Link().Seq
	for retry := (backoff.Backoff{}); ; { // like any other wait for an answer, it outlasts a failure of the store
		reply, err := o.dialog.client.store.findEntry(o.dialog.ID(), Range{From: seq, To: seq}, func(e *Entry) bool { return e.Target != 0 })
		if err == nil && reply.Seq == 0 {
			break
		} else if !isStoreError(err) {
			return reply.cloneForUser(0), err
		} else if o.dialog.isClosed.Load() || o.dialog.client.ctx.Err() != nil || !retry.Wait(ctx) {
			return Entry{}, markQueued(err)
		}
	}
	return o.dialog.fetchEntry(ctx, seq-1, func(e Entry) bool { return e.Seq == seq })
}

// dismissFailure forgets a failed event, now that the application is being told.
func (o *Outgoing) dismissFailure(a *clientActor) (struct{}, error) {
	return struct{}{}, a.update(func(tx *clientTransaction) error {
		if p := a.queue.findEvent(o.outcome.entry); p != nil && p.failure != nil && !errors.Is(p.failure, ErrWithdrawn) {
			a.queue.remove(tx, p)
		}
		return nil
	})
}

// Stream is Answer that also writes the reply to w as it is produced: in order, exactly, and once, across any loss.
// Of an aborted turn it writes the part that was kept.
//
// What is written cannot be taken back. If the turn runs again and its reply does not
// continue that, Stream writes no more, and returns the reply with [ErrRewritten].
// If the run suspends, the entry that lists its waits is returned and not written: see [Entry.Waits].
func (o *Outgoing) Stream(ctx context.Context, w io.Writer) (Entry, error) {
	var written []byte
	for cursor := new(replyCursor); !o.Content.Meta; {
		prefix, err := o.dialog.await(ctx, nil, func(a *clientActor) ([]byte, bool, error) {
			if o.outcome.isFinal() {
				return nil, true, nil
			}
			prefix := cursor.advance(a.drafts, o.outcome.entry.Seq, &a.alignment)
			return prefix, prefix != nil, nil
		})
		if err != nil {
			return Entry{}, markQueued(err)
		}
		if prefix == nil {
			break
		}
		if err := writeReply(w, prefix[len(written):]); err != nil {
			return Entry{}, err
		}
		written = prefix
	}

	reply, err := o.Answer(ctx)
	if err == nil && reply.Link().Kind == LinkWaiting {
		return reply, nil
	}
	whole := reply.Body
	if abort, ok := errors.AsType[*AbortError](err); ok {
		whole = abort.Shown.Body
	}
	rest, isContinuation := bytes.CutPrefix(whole, written)
	switch {
	case isContinuation:
		return reply, errors.Join(err, writeReply(w, rest))
	case err == nil:
		err = ErrRewritten
	}
	return reply, err
}

// A replyCursor follows the reply to an input across attempts, as long as each continues what has been read.
type replyCursor struct {
	prefix             []byte
	matching, diverged *progress.Draft // the last drafts that are known to start with prefix, and not to
}

// advance returns a longer prefix of the reply, or nil.
func (c *replyCursor) advance(drafts progress.Set, input uint64, alignment *alignmentState) []byte {
	for _, d := range slices.Backward(drafts) {
		if !alignment.isConfirmed(input) || d.Input != input || !d.IsReply() || len(d.Data) == 0 {
			continue
		}
		data := d.GetDisplayable()
		if d == c.diverged || len(data) <= len(c.prefix) {
			return nil
		}
		if d != c.matching && !bytes.HasPrefix(data, c.prefix) {
			c.diverged = d
			return nil
		}
		c.prefix, c.matching = data, d
		return data
	}
	return nil
}

func writeReply(w io.Writer, p []byte) error {
	if len(p) > 0 {
		if _, err := w.Write(p); err != nil {
			return fmt.Errorf("acp: writing the reply: %w", err)
		}
	}
	return nil
}

// Cancel withdraws the event if it is not in the log, and otherwise stops its turn. It returns once that
// request is stored, so it works offline. Answer then tells what came of it: [ErrWithdrawn], an [*AbortError],
// or the reply, if that came first. For an event that has failed, Cancel takes it off the pending list.
func (o *Outgoing) Cancel(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	_, err := o.dialog.storeRequest(ctx, func(a *clientActor) (struct{}, error) {
		return struct{}{}, a.update(func(tx *clientTransaction) error { return o.withdraw(a, tx) })
	})
	return err
}

// withdraw takes the event back.
func (o *Outgoing) withdraw(a *clientActor, tx *clientTransaction) error {
	q, e := &a.queue, o.outcome.entry
	switch p := q.findEvent(e); {
	case p == nil:
		isCommitted, err := a.contains(e.Position())
		if isCommitted || a.record.log.isPartial && e.Seq < a.record.log.MinSeq() {
			requestCancel(tx, e.Position(), a.drafts)
		}
		return err
	case p.failure == nil && o.outcome.err != nil: // it has failed, and its key names another event now
	case p.failure == nil && p.lowestSeq == 0: // it cannot have been sent
		q.remove(tx, p)
		tx.markDurable()
		tx.afterCommit(func() { a.outcomes.fail(o.Cursor, ErrWithdrawn) })
	case p.failure == nil:
		p.isWithdrawn = true
		if a.alignment.phase == phaseActive && p != q.pending[0] && p.Cursor != a.slots.lastSentCursor {
			q.fail(tx, p, ErrWithdrawn)
		} else {
			q.save(tx, p)
		}
	case !errors.Is(p.failure, ErrWithdrawn):
		q.remove(tx, p)
		tx.markDurable()
	}
	return nil
}

// An outcome is what has become of an event that this process was given. Its entries are never changed in place.
type outcome struct {
	entry     *Entry // with a Seq once it is committed
	reply     *Entry // that closed its turn, or nil
	err       error
	callbacks []func(error) // from Hooks.Send
	// isHistoryLost means that the whole chain was lost since. Another process may have committed and discarded the event before that.
	isHistoryLost bool
}

func (o *outcome) finish(err error) {
	o.err = cmp.Or(err, o.err)
	for _, callback := range o.callbacks {
		callback(o.getFailure())
	}
	o.callbacks = nil
}

// getFailure returns why the event failed, or its turn was aborted.
func (o *outcome) getFailure() error {
	if o.err == nil && o.reply != nil {
		return o.reply.Err()
	}
	return o.err
}

// getEntry returns the reply or the committed entry, or nil while there is none.
func (o *outcome) getEntry(needsReply bool) *Entry {
	if needsReply || o.entry.Seq == 0 {
		return o.reply
	}
	return o.entry
}

func (o *outcome) isFinal() bool {
	return o.err != nil || o.reply != nil || o.entry.Seq != 0 && o.entry.Type != Input
}

// An outcomeTracker follows the outcomes that are not yet final. Its methods that
// read the replica return only errors after which they must be called again.
type outcomeTracker struct {
	uncommitted map[string]*outcome // by Event-Cursor
	unanswered  []*outcome          // inputs whose turn is open
	lastReply   *Entry              // which those may share; the replica may discard it before a caller asks
}

func (t *outcomeTracker) isEmpty() bool { return len(t.uncommitted)+len(t.unanswered) == 0 }

// track returns the outcome of a queued event.
func (t *outcomeTracker) track(e *Entry) *outcome {
	if t.uncommitted == nil {
		t.uncommitted = map[string]*outcome{}
	}
	o := t.uncommitted[e.Cursor]
	if o == nil {
		o = &outcome{entry: e}
		t.uncommitted[e.Cursor] = o
	}
	return o
}

// fail ends the outcome of an event that is not committed, if it is tracked.
func (t *outcomeTracker) fail(cursor string, err error) {
	if o := t.uncommitted[cursor]; o != nil {
		delete(t.uncommitted, cursor)
		o.finish(err)
	}
}

func (t *outcomeTracker) failAll(err error) {
	for _, o := range t.uncommitted {
		o.finish(err)
	}
	for _, o := range t.unanswered {
		o.finish(err)
	}
	*t = outcomeTracker{}
}

// handleEntry takes an entry that has been stored in the replica.
func (t *outcomeTracker) handleEntry(e *Entry) {
	if e.Target != 0 {
		reply := e
		if t.lastReply != nil && e.Link() == (Link{Kind: LinkSharedReply, Seq: t.lastReply.Seq}) {
			reply = new(t.lastReply.cloneForUser(0))
		}
		t.unanswered = slices.DeleteFunc(t.unanswered, func(o *outcome) bool {
			if o.entry.Seq == e.Target {
				o.reply = reply
				o.finish(nil)
			}
			return o.entry.Seq == e.Target
		})
		if t.lastReply = nil; len(t.unanswered) > 0 {
			t.lastReply = reply
		}
	} else if o := t.uncommitted[e.Cursor]; o != nil && o.entry.hasSameContent(e) {
		delete(t.uncommitted, e.Cursor)
		o.entry = e
		if e.Type == Input {
			t.unanswered = append(t.unanswered, o)
		} else {
			o.finish(nil)
		}
	}
}

// handleMinSeq gives up on the inputs that the chain no longer reaches, before an entry can be taken for their reply.
// A partial replica tracks the open ones.
func (t *outcomeTracker) handleMinSeq(log *Log) {
	if log.isPartial {
		return
	}
	minSeq := log.MinSeq()
	t.unanswered = slices.DeleteFunc(t.unanswered, func(o *outcome) bool {
		if o.entry.Seq < minSeq {
			o.finish(ErrOutcomeUnknown)
		}
		return o.entry.Seq < minSeq
	})
}

// handleRollback takes a truncation above a Sequence. An input that is sent again keeps its outcome.
func (t *outcomeTracker) handleRollback(lastKept uint64, mayDiscard bool) {
	t.lastReply = nil
	for _, o := range t.uncommitted {
		o.isHistoryLost = o.isHistoryLost || lastKept == 0 && mayDiscard
	}
	t.unanswered = slices.DeleteFunc(t.unanswered, func(o *outcome) bool {
		if o.entry.Seq <= lastKept {
			return false
		}
		o.entry = new(*o.entry)
		o.entry.Seq = 0
		t.fail(o.entry.Cursor, ErrRolledBack) // another caller with the same key, under which the log changes
		t.uncommitted[o.entry.Cursor] = o
		return true
	})
}

// resolveAll looks up the turns that have closed, and the events that have left the queue, unseen by this process.
func (t *outcomeTracker) resolveAll(replica *snapshot[clientRecord], queue *sendQueue) (err error) {
	for _, o := range slices.Clone(t.unanswered) {
		err = cmp.Or(t.resolveReply(replica, o), err)
	}
	if len(t.uncommitted) == 0 {
		return err
	}
	queued := make(map[string]*pendingEvent, len(queue.pending))
	for _, p := range queue.pending {
		queued[p.Cursor] = p
	}
	for cursor, o := range t.uncommitted {
		if p := queued[cursor]; p == nil || !p.hasSameContent(o.entry) { // another process may have given its key to another event
			err = cmp.Or(t.resolveMissingEvent(replica, o), err)
		}
	}
	return err
}

// resolveReply looks up the reply to an input whose turn is no longer open.
func (t *outcomeTracker) resolveReply(replica *snapshot[clientRecord], o *outcome) error {
	input, log := o.entry.Seq, &replica.record.log
	if o.isFinal() || input == 0 || log.isOpen(input) {
		return nil
	}
	reply, err := replica.findClosingEntry(input)
	switch {
	case err != nil:
	case reply.Seq != 0:
		_, err = replica.readCommitted(*o.entry, input) // another process may have put another input there meanwhile
	case replica.record.isDeleted():
		err = errDeleted
	case input < log.MinSeq():
		err = ErrOutcomeUnknown
	default:
		err = replica.newMismatchError(input)
	}
	if isTransientReadError(err) {
		return err
	}
	t.unanswered = slices.DeleteFunc(t.unanswered, func(other *outcome) bool { return other == o })
	if err == nil {
		o.reply = &reply
	}
	o.finish(err)
	return nil
}

// resolveMissingEvent finds out what became of an event that is no longer in the queue.
func (t *outcomeTracker) resolveMissingEvent(replica *snapshot[clientRecord], o *outcome) error {
	e := *o.entry
	e.Author = replica.record.principal
	seq, err := replica.lookUpKey(&e)
	if err == nil && seq != 0 {
		if e, err = replica.readCommitted(e, seq); err == nil {
			t.handleEntry(&e)
			return t.resolveReply(replica, o)
		}
	}
	switch err = replica.classifyError(err); {
	case isTransientReadError(err):
		return err
	case err != nil:
	case replica.record.isDeleted():
		err = errDeleted
	case e.Hash != Digest{}:
		err = ErrRolledBack
	case replica.record.log.base.Seq > replica.record.partialBase || o.isHistoryLost:
		err = ErrOutcomeUnknown
	default:
		err = ErrWithdrawn // by another process, which may also have taken its failure
	}
	t.fail(o.entry.Cursor, err)
	return nil
}
