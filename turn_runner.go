package acp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/lease"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/scheduler"
)

// How turns get a slot and a lease, run, and close.

const (
	// maxAttempts is how many attempts in a row may crash. Storing a new step resets that count, up to maxCrashes in all.
	maxAttempts = 4
	maxCrashes  = 100
	// freeTurnBytes is how much of an input, and of each output, does not count against Limits.TurnBytes.
	freeTurnBytes = 16 << 10
)

// A slotState says whether a dialog has a slot of the scheduler for its next turn.
type slotState uint8

const (
	slotNone     slotState = iota
	slotQueued             // it waits for one
	slotReserved           // it has one, and the turn has not started
)

// A slotEvent changes a slotState.
type slotEvent uint8

const (
	slotRequested slotEvent = iota
	slotGranted             // by the scheduler, after a wait
	slotConsumed            // by a turn that starts, which releases it later
	slotUnneeded
	slotWithdrawn // the input that waits is no longer open
)

// A turnRunner is this server's part in the turns of one dialog. Whoever has the lease runs the first open turn.
// Every write compares the head's version, so a server that has lost the lease can commit nothing.
type turnRunner struct {
	server     *Server
	id         ADID
	slot       slotState
	ticket     *scheduler.Ticket // unless slot is slotNone
	ticketCost int64
	claimID    uint64 // the lease that this server last tried to take

	current         *Turn
	lastQueuedInput uint64          // that it has been told of
	lastReturned    <-chan struct{} // closed when the agent has returned from the turn before

	// The input that was just committed, which saves reading it back.
	newInput  *Entry
	newOrigin *inputOrigin   // nil if it is empty
	itemKeys  *runs.KeyCache // of the run that began last with no other input open
}

// inputOrigin is what came with an input, besides the entry.
type inputOrigin struct {
	grant       Grant
	traceParent string
}

// The names of a run's items.
const (
	originItem      = "origin"
	streamCountItem = "streams" // how many it has ended outside steps
)

// Code implements codec.Value.
func (o *inputOrigin) Code(c *codec.Codec) {
	expires, issued := clock.FromTime(o.grant.Expires), clock.FromTime(o.grant.Issued)
	c.Text(&o.grant.Workload)
	c.Text(&o.grant.Subject)
	c.Text(&o.grant.Scope)
	c.Text(&o.traceParent)
	c.Text(&o.grant.Issuer)
	c.Number(&expires)
	c.Number(&issued)
	if c.IsReading() {
		o.grant.Expires, o.grant.Issued = expires.Time(), issued.Time()
	}
}

// transition is the only function that changes r.slot. Only slotRequested needs the record.
func (r *turnRunner) transition(event slotEvent, record *serverRecord) {
	switch {
	case event == slotRequested && r.slot == slotNone:
		var isGranted bool
		r.slot, r.ticketCost = slotQueued, getTurnCost(record)
		r.ticket, isGranted = r.server.scheduler.Acquire(string(record.getOwner()), r.ticketCost, r.postGrant)
		if isGranted {
			r.slot = slotReserved
		}
	case event == slotGranted && r.server.isDraining.Load():
		r.ticket.Release()
	case event == slotGranted:
		r.slot = slotReserved
	case event == slotConsumed, event == slotWithdrawn && r.slot == slotQueued && r.ticket.Withdraw():
		r.slot, r.ticket = slotNone, nil
	case event == slotUnneeded && r.slot == slotReserved:
		r.ticket.Release()
		r.slot, r.ticket = slotNone, nil
	}
}

func (r *turnRunner) postGrant() bool {
	return r.server.dialogs.Post(r.id, (*serverActor).handleSlotGranted)
}

// getTurnCost returns what the first open input counts for in Limits.TurnBytes.
func getTurnCost(record *serverRecord) int64 {
	if len(record.sizes.largeInputs) > 0 && record.sizes.largeInputs[0].seq == record.log.open[0] {
		return record.sizes.largeInputs[0].cost
	}
	return 0
}

// getQueuedInput returns the input whose turn waits for a slot, or 0.
func (r *turnRunner) getQueuedInput(record *serverRecord) uint64 {
	if r.slot != slotQueued || !record.hasAgentTurn() || record.turn.lease.Excludes(0, r.server.store.getTime()) {
		return 0
	}
	return record.log.open[0]
}

func (r *turnRunner) isBusy() bool { return r.current != nil || r.slot != slotNone }

// ownsLease reports whether a lease is that of the turn that runs here, or is about to.
func (r *turnRunner) ownsLease(l lease.Lease) bool {
	return l.Holder != 0 && (r.slot == slotReserved && l.Holder == r.claimID || r.current != nil && l.Holder == r.current.leaseID)
}

func (r *turnRunner) recordInput(tx *serverTransaction, input *Entry, origin inputOrigin) {
	if cost := int64(len(input.Body) - freeTurnBytes); cost > 0 {
		tx.record.sizes.largeInputs = append(slices.Clip(tx.record.sizes.largeInputs), largeInput{input.Seq, cost})
	}
	isFirst, stored := len(tx.record.log.open) == 0, putOrigin(tx, input.Seq, origin)
	tx.afterCommit(func() {
		if r.newInput, r.newOrigin = input, stored; isFirst {
			r.itemKeys = runs.NewKeyCache(input.Seq)
		}
	})
}

// putOrigin stores and returns the origin of an input, unless it is empty.
func putOrigin(tx *serverTransaction, input uint64, origin inputOrigin) *inputOrigin {
	if origin == (inputOrigin{}) {
		return nil
	}
	stored := new(origin)
	putTurnItem(tx, runs.FormatItem(input, originItem), stored)
	return stored
}

// recordCommit keeps what a commit of this server proves, which saves reading it.
func (r *turnRunner) recordCommit(tx *serverTransaction) {
	if len(tx.record.log.open) == 0 {
		r.itemKeys = nil
	}
	for _, item := range tx.write[0].Items {
		r.itemKeys.Add(item.Key)
	}
	if t, l := r.current, tx.record.turn.lease; t != nil && t.leaseID == l.Holder {
		t.confirmation.Record(l, tx.now)
	} else if t != nil {
		t.confirmation.Revoke()
	}
}

// forgetCommits is for a head that is not the one that this server wrote last.
func (r *turnRunner) forgetCommits() {
	r.itemKeys = nil
	if r.current != nil {
		r.current.confirmation.Revoke()
	}
}

// getLeaseTime returns when maintainLease will have something to do, or 0 for never.
// mayRun says whether this server's agent is the dialog's.
func (r *turnRunner) getLeaseTime(record *serverRecord, now clock.Instant, mayRun func() bool) clock.Instant {
	switch l := record.turn.lease; {
	case !record.hasAgentTurn():
		return 0
	case l.IsImplausible(now):
		return now
	case r.ownsLease(l):
		return l.GetRenewalTime()
	case r.slot == slotQueued || !mayRun():
		return 0
	default:
		lastFailure := clock.Instant(r.server.store.lastFailureTime.Load())
		if lastFailure > now.Add(lease.TurnDuration) { // the clock has gone back
			lastFailure = 0
		}
		return max(now, l.GetTakeoverTime(lastFailure))
	}
}

// maintainLease renews our lease, or takes the lease of a turn that nobody is running.
//
// The slot and the claim outlive a failed commit, which may yet have stored the lease.
// supervise returns the slot once it sees that the lease is not ours.
func (r *turnRunner) maintainLease(tx *serverTransaction, mayRun func() bool) {
	turn := &tx.record.turn
	if due := r.getLeaseTime(&tx.record, tx.now, mayRun); due == 0 || due > tx.now {
		return
	}
	if r.ownsLease(turn.lease) || turn.lease.IsImplausible(tx.now) { // a holder that is alive continues renewing it
		turn.lease = lease.ForTurn(turn.lease.Holder, tx.now)
		tx.markDirty()
		return
	}
	if r.ticketCost < getTurnCost(&tx.record) { // the slot was for an input that has been cancelled
		r.transition(slotUnneeded, nil)
	}
	r.transition(slotRequested, &tx.record)
	if r.slot == slotReserved {
		r.claimID = newRandomID()
		turn.lease = lease.ForTurn(r.claimID, tx.now)
		turn.attempts++
		tx.markDurable()
	}
}

// supervise makes what runs here agree with the stored lease. A restore can
// bring back the lease of a turn that is over, which must then be left to lapse.
func (r *turnRunner) supervise(s *snapshot[serverRecord]) {
	l := s.record.turn.lease
	if t := r.current; t != nil && (t.leaseID != l.Holder || t.isFinished.Load()) {
		r.stopTurn(t.getEndCause(s))
	}
	if r.current == nil && r.ownsLease(l) {
		r.startTurn(&s.record)
	}
	r.transition(slotUnneeded, nil)
	if !s.record.hasAgentTurn() || getTurnCost(&s.record) < r.ticketCost {
		r.transition(slotWithdrawn, nil)
	}
	r.newInput, r.newOrigin = nil, nil
}

// reportQueuedInputs tells the running turn of new inputs that it could take.
func (r *turnRunner) reportQueuedInputs(record *serverRecord) {
	if open := record.log.open; r.current == nil || len(open) < 2 || open[len(open)-1] == r.lastQueuedInput {
		return
	}
	if inputs := record.listQueuedInputs(); len(inputs) > 0 && inputs[len(inputs)-1] > r.lastQueuedInput {
		r.current.notifyQueued()
	}
	r.lastQueuedInput = record.log.open[len(record.log.open)-1]
}

// releaseLease has the turn start again, on any server. That does not count as a crash.
func releaseLease(tx *serverTransaction) {
	turn := &tx.record.turn
	turn.lease, turn.attempts, turn.releases = lease.Lease{}, turn.attempts-1, turn.releases+1
	tx.markDurable()
}

func (r *turnRunner) stopTurn(cause error) {
	t := r.current
	r.current = nil
	t.cancel(cause)
	stopTimer(t.timeoutTimer)
	select {
	case <-t.returned:
	default:
		go t.reclaimIfStuck()
	}
}

// reclaimIfStuck takes the slot back from an agent that does not return within T1 after its context has ended.
func (t *Turn) reclaimIfStuck() {
	select {
	case <-t.returned:
	case <-t.server.stopped:
	case <-time.After(T1):
		t.ticket.Release()
		t.server.logger.Error("the agent ignores the end of its turn; its slot is reclaimed", "dialog", t.id, "input", t.inputSeq, "cause", context.Cause(t.ctx))
		if hook := t.server.opts.Hooks.AgentStuck; hook != nil {
			hook(t.id, t.inputSeq)
		}
	}
}

func (r *turnRunner) startTurn(record *serverRecord) {
	t := &Turn{
		Attempt: record.turn.attempts + record.turn.releases + record.turn.resets, Parent: record.parent, Account: record.account,
		inputSeq: record.log.open[0], uri: record.uri, modalities: record.modalities,
		leaseID: record.turn.lease.Holder, ticket: r.ticket, returned: make(chan struct{}),
	}
	run, _ := record.runs.FindByInput(t.inputSeq)
	t.runID, t.steps.Kind, t.waits.Kind, t.takes.Kind = run.ID, "step", "wait", "take"
	isNew := r.newInput != nil && r.newInput.Seq == t.runID
	// Format 1 did not count an attempt that a shutdown had ended.
	t.mayHaveItems.Store(t.Attempt > 1 || t.isContinuation() || record.hasTurnItems && !isNew)
	t.confirmation.Record(record.turn.lease, record.turn.lease.GetGrantTime())
	t.ServerDialog = ServerDialog{server: r.server, id: r.id, turn: t}
	t.ctx, t.cancel = context.WithCancelCause(context.Background())
	if crashes := record.turn.attempts - 1 + record.turn.resets; record.turn.attempts > maxAttempts || crashes >= maxCrashes {
		t.startError = &AbortError{Reason: fmt.Sprintf("the server failed %d times in this turn", crashes)}
	}
	if r.server.opts.Hooks.FirstOutput != nil {
		t.startTime.Store(new(time.Now()))
	}
	if timeout := r.server.opts.TurnTimeout; timeout > 0 {
		t.timeoutTimer = time.AfterFunc(timeout, t.abortAfterTimeout)
	}
	if isNew {
		t.setInput(r.newInput, r.newOrigin)
	}
	previous := r.lastReturned
	r.current, r.lastReturned, r.lastQueuedInput = t, t.returned, 0
	r.transition(slotConsumed, nil)
	r.server.dialogs.Pool.Go(func() { t.run(previous) })
}

// abandon stops the turn at shutdown, and returns the lease that may be ours, or 0.
func (r *turnRunner) abandon() (leaseID uint64) {
	switch {
	case r.current != nil:
		leaseID = r.current.leaseID
		r.stopTurn(ErrClosed)
	case r.slot == slotReserved:
		leaseID = r.claimID
	}
	return leaseID
}

// getEndCause returns why t no longer has the lease in a snapshot.
func (t *Turn) getEndCause(s *snapshot[serverRecord]) error {
	closedItself, _ := s.contains(t.closingPosition) // if that is unreadable, another cause will do
	switch log := &s.record.log; {
	case t.isTimedOut.Load():
		return ErrTurnTimeout
	case closedItself && t.closingPosition.Seq != 0:
		return context.Canceled
	case !s.exists() || log.terminated:
		return ErrTerminated
	case !log.isOpen(t.inputSeq):
		if closing, _ := s.findClosingEntry(t.inputSeq); closing.Type == Abort {
			return ErrCancelled
		}
	}
	return ErrLeaseLost
}

// setInput sets the public fields. origin may be nil.
func (t *Turn) setInput(input *Entry, origin *inputOrigin) {
	if origin != nil {
		t.Grant, t.TraceParent = origin.grant, origin.traceParent
	}
	t.Input = *input
	t.Input.Body = bytes.Clone(input.Body) // the agent may change it
	t.inputName = input.Cursor
	if t.inputName == "" {
		t.inputName = input.Timestamp + input.sumContent().String()
	}
	if input.Link().Kind == LinkStarted { // the principal may use the same key, and no cursor has a space
		t.inputName = "started " + t.inputName
	}
}

var errAgentExited = errors.New("the agent's goroutine exited")

// run calls the agent, and closes the turn with the result.
func (t *Turn) run(previous <-chan struct{}) {
	t.confirmation.RecordResume()
	err := errAgentExited
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
		}
		close(t.returned)
		t.commitResult(err)
	}()
	if notReady := t.prepare(previous); notReady != nil {
		err = notReady
		return
	}
	err = t.server.agent.Respond(context.WithValue(t.ctx, parentProverKey{}, t), t)
}

// prepare waits for the agent to return from a turn that was cancelled, and reads the input if need be.
func (t *Turn) prepare(previous <-chan struct{}) error {
	if t.startError != nil {
		return t.startError
	}
	if previous != nil {
		select {
		case <-previous: // the usual case needs no timer
		default:
			select {
			case <-previous:
			case <-t.ctx.Done():
			case <-time.After(T1): // an agent that ignores its context must not block the dialog
			}
		}
	}
	if t.Input.Seq != 0 {
		return t.ctx.Err()
	}
	if t.mayHaveItems.Load() {
		var count runs.Sequences
		if err := t.retry(t.ctx, func() error {
			read := func(key string, v codec.Value) (bool, error) { return t.server.store.readItem(t.id, key, v) }
			isTakeDue, err := t.journal.Takes.Load(t.runID, read)
			if isTakeDue {
				t.notifyQueued()
			}
			if err == nil {
				_, err = read(runs.FormatItem(t.runID, streamCountItem), &count)
			}
			return err
		}); err != nil {
			return err
		} else if len(count) > 0 {
			t.replayedStreamCount = count[0]
		}
	}
	return t.retry(t.ctx, func() error {
		var origin inputOrigin
		if _, err := t.server.store.readItem(t.id, runs.FormatItem(t.runID, originItem), &origin); err != nil {
			return err
		}
		input, err := t.server.store.readEntry(t.id, t.runID)
		if err == nil && input.Type != Input {
			return errTurnOver // the store was restored
		}
		t.setInput(&input, &origin)
		return err
	})
}

// commitResult commits the open streams and the reply, suspends the run, or aborts it if the agent returned another error.
func (t *Turn) commitResult(err error) {
	t.mu.Lock()
	streams := slices.Clone(t.streams)
	t.mu.Unlock()
	for _, s := range streams {
		if err == nil {
			err = s.Close()
		}
	}
	t.mu.Lock()
	reply := t.reply
	t.mu.Unlock()
	commit := &entryCommit{dialog: &t.ServerDialog, ctx: t.ctx, entry: new(Entry)}
	if errors.Is(err, ErrSuspended) {
		if commit.waits = t.journal.ListWaits(); len(commit.waits) > 0 {
			reply, err = nil, nil // the next turn writes the reply and the open streams again
		}
	}
	if reply == nil {
		*commit.entry = newEntry(Output, "", nil)
	} else if err == nil {
		*commit.entry, err = reply.finish()
	}
	commit.entry.Target = t.inputSeq
	if err != nil {
		t.finish(err)
	} else if !t.server.dialogs.Post(t.id, commit.tryReply) {
		commit.retryReply()
	}
}

// restartAfterCrash ends the lease so that the attempt counts as a crash. It reports false if no attempt is left.
func (t *Turn) restartAfterCrash() bool {
	mayRestart, err := t.query(t.ctx, func(_ *serverActor, tx *serverTransaction) (bool, error) {
		turn := &tx.record.turn
		if turn.attempts >= maxAttempts || turn.attempts+turn.resets >= maxCrashes {
			return false, nil
		}
		turn.lease = lease.Lease{}
		tx.markDurable()
		return true, nil
	})
	return mayRestart || err != nil // an error means that the attempt is over
}

// finish aborts the turn if it has failed, and releases its slot.
func (t *Turn) finish(err error) {
	if errors.Is(err, ErrAgentCrashed) && t.restartAfterCrash() {
		err = nil
	}
	if err != nil && t.ctx.Err() == nil && !errors.Is(err, errTurnOver) {
		t.abort(err)
	}
	t.isFinished.Store(true)
	t.ticket.Release()
}

func (t *Turn) abortAfterTimeout() {
	t.isTimedOut.Store(true)
	t.abort(&AbortError{Reason: fmt.Sprintf("the turn did not finish within its timeout of %v", t.server.opts.TurnTimeout)})
}

func (t *Turn) abort(err error) {
	t.server.logger.Error("a turn failed", "dialog", t.id, "input", t.inputSeq, "attempt", t.Attempt, "error", err)
	reason := t.getAbortReason(err)
	for retry := (backoff.Backoff{}); t.ctx.Err() == nil; retry.Wait(t.ctx) {
		e := newAbortEntry(t.inputSeq, causeOther, reason, t.getShown(), t.server.opts.Limits.Body)
		commit := &entryCommit{dialog: &t.ServerDialog, ctx: t.ctx, entry: &e, failure: &runs.Failure{Attempt: t.Attempt, Cause: err.Error(), Reason: reason}}
		if conflict, ok := errors.AsType[*runs.ConflictError](err); ok {
			commit.staleItem = conflict.Write.Item
		}
		if _, err := commit.run(); err == nil {
			return
		}
	}
}

// getAbortReason returns what the principal may know of the error that failed a turn.
func (t *Turn) getAbortReason(err error) string {
	if abort, ok := errors.AsType[*AbortError](err); ok && abort.Reason != "" {
		return abort.Reason
	}
	if asset, ok := errors.AsType[*assetError](err); ok {
		return asset.getReason()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.reply != nil {
		if _, refusal := t.reply.getState(); refusal != nil {
			return "the reply was refused: " + refusal.Reason
		}
	}
	return "the agent failed"
}
