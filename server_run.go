package acp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"mime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/runs"
)

// How the agent's entries commit, and how entries begin, continue, suspend and end runs.
// Package runs has the rules that need no log.

// An entryCommit gets an entry into the log in the agent's name: once, however many tries have an unknown outcome.
type entryCommit struct {
	dialog *ServerDialog
	ctx    context.Context
	// turnIndex, unless "", is the key of the turn's item that keeps a later attempt from committing the entry again.
	turnIndex string
	waits     []runs.Wait   // on which the run suspends with the entry
	staleItem string        // of the state, whose change has aborted the run
	failure   *runs.Failure // for which the entry aborts the run

	// These belong to the actor during a try.
	entry          *Entry // a separate object, or its delivery would keep the turn in memory
	lowestSeq      uint64 // that any try has given it
	mayBeCommitted bool   // a try has failed in the store
	result         *Entry
}

// run tries until the outcome is known.
func (c *entryCommit) run() (Entry, error) {
	if err := c.dialog.retry(c.ctx, func() error {
		err := c.dialog.submit(c.ctx, c.fill)
		if isStoreError(err) {
			c.mayBeCommitted = true
		}
		return err
	}); err != nil {
		return Entry{}, err // the actor may still be using c
	}
	return *c.result, nil
}

func (c *entryCommit) fill(a *serverActor, tx *serverTransaction) error {
	e := c.entry
	e.Author = tx.record.agent
	if c.mayBeCommitted && c.lowestSeq != 0 {
		if found, err := c.findEarlierTry(a); found || err != nil {
			return err
		}
	}
	if err := c.dialog.checkWritable(c.ctx, a); err != nil {
		return err
	}
	switch seq, err := c.lookUpCommitted(a); {
	case err != nil:
		return err
	case seq != 0 && e.Key() == "": // an event of an earlier attempt
		committed, err := a.readEntry(seq)
		c.result = new(committed.cloneForUser(0))
		return err
	case seq != 0:
		committed, err := a.readCommitted(*e, seq)
		c.result = &committed
		return err
	}
	return c.append(a, tx)
}

func (c *entryCommit) append(a *serverActor, tx *serverTransaction) error {
	e := c.entry
	if c.isVoidQuestion(&tx.record) {
		e.ContentType = markVoid(e.ContentType)
	}
	err := checkModality(tx.record.modalities, e)
	switch {
	case err != nil:
	case e.Target != 0:
		err = c.closeTurn(a, tx)
	case e.Type == Input:
		if err = cmp.Or(a.checkOpenTurns(e), a.server.checkLogQuota(&tx.record, e.estimateSize(), 1)); err == nil {
			err = a.appendAgentEntry(tx, agentRequester, e)
		}
	default:
		err = a.appendAgentEntry(tx, agentRequester, e)
	}
	if errors.Is(err, runs.ErrSettled) {
		tx.record.hasTurnItems = true // it may have taken a signal
		releaseLease(tx)
		c.result = e
		return nil
	} else if err != nil {
		return err
	}
	if c.turnIndex != "" {
		tx.record.hasTurnItems = true
		c.dialog.turn.saveStreamCount(tx)
	}
	tx.putIndex(cmp.Or(c.turnIndex, tx.record.formatKeyItem(e)), e, e.Seq)
	// These are set before the commit, since they matter most if its outcome is unknown.
	c.result, c.lowestSeq = e, min(cmp.Or(c.lowestSeq, e.Seq), e.Seq)
	if e.Target != 0 {
		c.dialog.turn.closingPosition = e.Position()
	}
	return nil
}

// isVoidQuestion reports whether the entry is a question of AskPrincipal, with another run's input queued behind it.
func (c *entryCommit) isVoidQuestion(record *serverRecord) bool {
	if len(record.log.open) < 2 || len(c.waits) > 0 || !c.entry.IsQuestion() {
		return false
	}
	run, _ := record.runs.FindByInput(c.entry.Target)
	return len(record.log.open) > len(run.Inputs)
}

// lookUpCommitted returns the Sequence at which the event is in the log already, or 0.
func (c *entryCommit) lookUpCommitted(a *serverActor) (uint64, error) {
	if c.turnIndex == "" {
		return a.lookUpKey(c.entry)
	}
	if c.entry.Key() == "" && !c.dialog.turn.mayHaveItems.Load() {
		return 0, nil
	}
	seq, err := a.lookUpIndex(c.turnIndex, c.entry)
	if err != nil || seq != 0 {
		return seq, err
	}
	// Format 1 indexed the keys of a turn with those of the dialog.
	if seq, err = a.lookUpKey(c.entry); seq > c.dialog.turn.runID || err != nil && asRefusal(err) == nil {
		return seq, err
	}
	return 0, nil
}

func (c *entryCommit) findEarlierTry(a *serverActor) (found bool, err error) {
	e, log := c.entry, &a.record.log
	committed, err := a.findEntry(Range{From: c.lowestSeq, To: log.tail.Seq}, func(other *Entry) bool {
		return other.Cursor == e.Cursor && a.record.isAgent(other.Author) && other.hasSameContent(e)
	})
	if err == nil && committed.Seq == 0 && c.lowestSeq < log.MinSeq() && c.dialog.turn == nil && e.Key() == "" {
		err = ErrOutcomeUnknown
	}
	c.result = &committed
	return committed.Seq != 0, err
}

// closeTurn appends the entry with which a turn closes itself.
func (c *entryCommit) closeTurn(a *serverActor, tx *serverTransaction) error {
	t, e := c.dialog.turn, c.entry
	switch {
	case e.Type == Abort:
		if c.staleItem != "" {
			defer tx.deleteItem(runs.FormatReadItem(t.runID, c.staleItem)) // a retry reads it again
		}
		t.saveReads(a, tx)
		return a.failTurn(tx, e, c.failure)
	case len(c.waits) > 0:
		t.saveReads(a, tx)
		t.saveStreamCount(tx)
		return a.suspendRun(tx, e, c.waits)
	default:
		if err := a.applyWrites(tx, t.stage.List(), 2); err != nil {
			return err
		}
	}
	return a.endTurn(tx, agentRequester, e)
}

// tryReply is the job with the first try to commit a reply. That mostly succeeds, so no goroutine waits for it.
func (c *entryCommit) tryReply(a *serverActor) {
	err := a.update(func(tx *serverTransaction) error { return c.fill(a, tx) })
	if err == nil {
		c.dialog.turn.finish(nil)
		return
	}
	c.mayBeCommitted = isStoreError(err)
	if c.mayBeCommitted {
		a.server.logger.reportError(err)
	}
	a.server.dialogs.Pool.Go(c.retryReply)
}

func (c *entryCommit) retryReply() {
	t := c.dialog.turn
	defer func() {
		if p := recover(); p != nil { // in a function that was passed to UpdateState
			t.finish(fmt.Errorf("panic: %v\n%s", p, debug.Stack()))
		}
	}()
	err := runs.RetryConflicts(func() error {
		_, err := c.run()
		return err
	}, func(rebased runs.Write) { t.stage.Add(rebased) })
	if _, isConflict := errors.AsType[*runs.ConflictError](err); isConflict {
		err = fmt.Errorf("%w: %w", &AbortError{Reason: "the dialog's state was changed while the run was in progress"}, err)
	} else if refusal := asRefusal(err); refusal != nil && refusal.Status == StatusOverLimit {
		err = &AbortError{Reason: refusal.Reason}
	}
	t.finish(err)
}

// transactionItems implements runs.Items.
type transactionItems struct {
	store *storage
	tx    *serverTransaction
}

func (items transactionItems) Get(key string, v codec.Value) (bool, error) {
	for _, item := range slices.Backward(items.tx.write[0].Items) {
		if item.Key == key && item.Value == nil {
			return false, nil
		} else if item.Key == key {
			return true, decodeItem(items.tx.id, Item{key, slices.Clone(item.Value)}, v) // the transaction's buffer is reused
		}
	}
	return items.store.readItem(items.tx.id, key, v)
}

func (items transactionItems) Put(key string, v codec.Value) {
	items.tx.putItem(key, v)
	items.tx.markDurable()
}

func (items transactionItems) Delete(key string) {
	items.tx.deleteItem(key)
	items.tx.markDurable()
}

func (a *serverActor) editRuns(tx *serverTransaction) runs.Editor {
	return runs.Editor{
		Table: &tx.record.runs, Items: transactionItems{a.store, tx}, Now: tx.now,
		Tail: tx.record.log.tail.Seq, OpenInputs: tx.record.log.open, MaxStateBytes: a.server.opts.Limits.DialogStateBytes,
	}
}

// toRunRefusal makes a refusal of an error from package runs.
func toRunRefusal(err error) error {
	switch refusal, ok := errors.AsType[*runs.Error](err); {
	case !ok:
		return err
	case refusal.IsLimit:
		return newRefusal(StatusOverLimit, "%s", refusal.Reason)
	default:
		return newRefusal(StatusInvalid, "%s", refusal.Reason)
	}
}

// confirmRefusal is toRunRefusal within a transaction. Items are not part of the snapshot, so a refusal
// that rests on them counts only if nothing has committed meanwhile, such as another try of the same request.
func (a *serverActor) confirmRefusal(err error) error {
	if err == nil || isStoreError(err) {
		return err
	}
	return cmp.Or(a.checkVersion(), toRunRefusal(err))
}

// routeInput gives an input to the run that it begins or continues, or refuses it.
func (a *serverActor) routeInput(tx *serverTransaction, e *Entry, link Link) (err error) {
	editor := a.editRuns(tx)
	ref := runs.Reference{Digest: mediatype.GetParam(e.ContentType, paramAnswers), Run: link.Run, Wait: link.Wait}
	if _, badDigest := ParseDigest(ref.Digest); badDigest != nil {
		ref.Digest = Digest{}.String() // it becomes part of an item's key
	}
	switch link.Kind {
	case LinkStarted:
		editor.Put(runs.Run{ID: e.Seq, Inputs: []uint64{e.Seq}})
	case LinkAnswer:
		err = editor.Answer(ref, e.Seq, string(e.Author), runs.Content{Type: removeMarks(e.ContentType), Body: e.Body})
	case LinkCancel:
		err = editor.Cancel(ref, e.Seq)
	case LinkRetry:
		err = a.retryRun(tx, e.Seq, link.Seq, ref.Digest)
	default:
	}
	if run, _ := editor.FindByInput(e.Seq); err == nil && run.TurnCost > 0 {
		others := slices.DeleteFunc(slices.Clone(tx.record.sizes.largeInputs), func(input largeInput) bool { return input.seq == e.Seq })
		tx.record.sizes.largeInputs = append(others, largeInput{e.Seq, run.TurnCost + int64(len(e.Body))})
	}
	return a.confirmRefusal(err)
}

// removeMarks returns the content type of an answer without the parameters that bind it.
func removeMarks(contentType string) string {
	kind, params, _ := mime.ParseMediaType(contentType)
	for _, name := range [...]string{paramAnswers, paramRun, paramWait} {
		delete(params, name)
	}
	return cmp.Or(mime.FormatMediaType(kind, params), kind)
}

func (a *serverActor) retryRun(tx *serverTransaction, input, abortSeq uint64, digest string) error {
	abort, err := a.findEntry(Range{From: abortSeq, To: abortSeq}, func(e *Entry) bool { return e.Type == Abort && e.Hash.String() == digest })
	if err == nil && abort.Seq == 0 {
		err = newRefusal(StatusInvalid, "the log has no abort entry with that digest at Sequence %d", abortSeq)
	}
	if err != nil {
		return err
	}
	return tx.record.runs.Retry(abort.Target, input, tx.record.log.MinSeq())
}

// endTurn appends the entry that closes a turn, and with it finishes or aborts the run.
func (a *serverActor) endTurn(tx *serverTransaction, requester uint64, closing *Entry) (err error) {
	run, isListed := tx.record.runs.FindByInput(closing.Target)
	switch hasItems := isListed || tx.record.hasTurnItems; {
	case closing.Type == Abort:
		err = a.abortRun(tx, run, hasItems)
	case hasItems:
		tx.record.runs.Remove(run.ID)
		err = a.deleteRunItems(tx, run.ID)
	}
	if err != nil {
		return err
	}
	return a.closeInputs(tx, requester, run, closing)
}

// abortRun keeps a run for a retry.
func (a *serverActor) abortRun(tx *serverTransaction, run runs.Run, hasItems bool) error {
	if hasItems {
		tx.deleteItem(runs.FormatItem(run.ID, runs.WaitsItem))
		if err := a.retainItems(tx, &run, func(item Item) { a.keepOrphan(tx, item) }); err != nil {
			return err
		}
	}
	if evicted := tx.record.runs.Abort(run); evicted != 0 {
		return a.deleteRunItems(tx, evicted)
	}
	return nil
}

// failTurn is endTurn for an abort that an operator should see.
func (a *serverActor) failTurn(tx *serverTransaction, abort *Entry, failure *runs.Failure) error {
	run, _ := tx.record.runs.FindByInput(abort.Target)
	if err := a.endTurn(tx, agentRequester, abort); err != nil {
		return err
	}
	a.editRuns(tx).MarkFailed(run.ID, *failure)
	tx.afterCommit(func() { a.server.totals.Failed.Add(1) })
	return nil
}

// suspendRun closes a turn with an entry that lists the waits of its run. It fills in closing.
func (a *serverActor) suspendRun(tx *serverTransaction, closing *Entry, waits []runs.Wait) error {
	editor := a.editRuns(tx)
	run, _ := editor.FindByInput(closing.Target)
	open, err := editor.PrepareSuspension(run.ID, waits)
	if err != nil {
		return toRunRefusal(err)
	}
	content := formatWaits(listWaits(run.ID, open)).withParams(paramWaiting, formatNumber(run.ID))
	if open.GetSoleQuestion() != "" { // so that a client without the extension can answer it
		content = content.withParams(paramQuestion, "1")
	}
	closing.ContentType, closing.Body = content.ContentType, content.Body
	if err := a.retainItems(tx, &run, func(Item) {}); err != nil {
		return err
	}
	if err := a.closeInputs(tx, agentRequester, run, closing); err != nil {
		return err
	}
	open.Hash = closing.Hash
	editor.Suspend(run, open, closing.Hash.String())
	return nil
}

// retainItems measures what a run keeps beyond its turn, and visits its stored items.
func (a *serverActor) retainItems(tx *serverTransaction, run *runs.Run, visit func(Item)) error {
	prefix := runs.FormatItem(run.ID, "")
	run.Bytes = 0
	for _, item := range tx.write[0].Items {
		if strings.HasPrefix(item.Key, prefix) {
			run.Bytes += int64(len(item.Value))
		}
	}
	if i := slices.IndexFunc(tx.record.sizes.largeInputs, func(input largeInput) bool { return input.seq == run.ID }); i >= 0 {
		run.TurnCost = tx.record.sizes.largeInputs[i].cost
	}
	return a.visitRunItems(run.ID, func(item Item) {
		run.Bytes += int64(len(item.Key) + len(item.Value))
		visit(item)
	})
}

func (a *serverActor) visitRunItems(run uint64, visit func(Item)) error {
	for item, err := range a.store.listItems(a.id, runs.FormatItem(run, "")) {
		if err != nil {
			return err
		}
		visit(item)
	}
	return nil
}

func (a *serverActor) deleteRunItems(tx *serverTransaction, run uint64) error {
	keys, isComplete := a.turns.itemKeys.List(run)
	if !isComplete {
		return a.visitRunItems(run, func(item Item) { tx.deleteItem(item.Key) })
	}
	for _, key := range keys {
		tx.deleteItem(key)
	}
	return nil
}

// closeInputs appends closing, and for each other open input of the run an entry that shares its outcome.
func (a *serverActor) closeInputs(tx *serverTransaction, requester uint64, run runs.Run, closing *Entry) error {
	mayHaveOrigins := tx.record.hasTurnItems // closing the last open input clears it
	err := a.appendAgentEntry(tx, requester, closing)
	for _, input := range run.Inputs {
		if mayHaveOrigins && input != run.ID {
			tx.deleteItem(runs.FormatItem(input, originItem))
		}
		if err != nil || input == closing.Target {
			continue
		}
		e := newSharedReply(input, closing.Seq)
		if closing.Type == Abort {
			cause, reason := closing.getAbortCause()
			e = a.newAbortEntry(input, cause, reason)
		}
		err = a.appendAgentEntry(tx, requester, e)
	}
	return err
}

// newSharedReply returns the entry that closes the turn of an input with the reply at another Sequence.
func newSharedReply(input, reply uint64) *Entry {
	e := new(newEntry(Output, mediatype.SetParam("text/plain", paramReply, formatNumber(reply)), nil))
	e.Target, e.Body = input, fmt.Appendf(nil, "The reply in entry %d answers this too.", reply)
	return e
}

// eraseRuns removes the runs and timers of a dialog that ends, after its open turns have been aborted. The state stays.
func (a *serverActor) eraseRuns(tx *serverTransaction) error {
	for _, run := range tx.record.runs.Runs {
		if err := a.visitRunItems(run.ID, func(item Item) {
			tx.deleteItem(item.Key)
			if !run.IsAborted {
				a.keepOrphan(tx, item)
			}
		}); err != nil {
			return err
		}
	}
	tx.record.runs.Runs, tx.record.runs.Takeover = nil, runs.Takeover{}
	return a.editRuns(tx).RemoveTimers()
}

// resumeRun starts a turn for a run whose wait has been settled without an input, unless the run has an open input.
func (a *serverActor) resumeRun(tx *serverTransaction, run runs.Run, wait, text string) error {
	if run.ID == 0 || len(run.Inputs) > 0 {
		return nil
	}
	content := Text(text).withParams(paramResume, formatNumber(run.ID), paramWait, wait)
	tx.record.runs.AddInputs(run, tx.record.log.tail.Seq+1)
	return a.appendAgentEntry(tx, agentRequester, new(newEntry(Input, content.ContentType, content.Body)))
}

// getWakeTime returns when this server can next act on a timer or a deadline, or 0 for never.
func (a *serverActor) getWakeTime(record *serverRecord, now clock.Instant) clock.Instant {
	due := record.runs.GetDueTime()
	switch {
	case due == 0 || a.isClosed || !a.mayRunTurns() || len(record.log.open) >= a.server.opts.Limits.DialogTurns:
		return 0
	case record.hold.Excludes(agentRequester, now):
		return max(due, record.hold.Until)
	}
	return due
}

// startDueTurns fires the timers and the deadlines that are due.
func (a *serverActor) startDueTurns(tx *serverTransaction) error {
	for {
		if due := a.getWakeTime(&tx.record, tx.now); due == 0 || due > tx.now {
			return nil
		}
		if err := a.startDueTurn(tx); err != nil {
			return err
		}
	}
}

func (a *serverActor) startDueTurn(tx *serverTransaction) error {
	editor := a.editRuns(tx)
	if run, wait, err := editor.Expire(); err != nil {
		return err
	} else if wait != "" {
		return a.resumeRun(tx, run, wait, "The deadline of "+wait+" has passed.")
	}
	cursor, content, err := editor.Fire()
	if err != nil {
		return err
	}
	e := newEntry(Input, content.Type, content.Body)
	e.Cursor = cursor
	return a.appendAgentEntry(tx, agentRequester, &e)
}

// readWaits returns the open waits of all runs.
func (a *serverActor) readWaits(tx *serverTransaction) (waits []Wait, err error) {
	for _, run := range tx.record.runs.Runs {
		if run.IsAborted {
			continue
		}
		open, err := a.editRuns(tx).ReadWaits(run.ID)
		if err != nil {
			return nil, err
		}
		waits = append(waits, listWaits(run.ID, open)...)
	}
	return waits, nil
}

func (a *serverActor) handleRetrieveWaits(tx *serverTransaction, r *request) error {
	waits, err := a.readWaits(tx)
	content := formatWaits(waits)
	r.response.Cursor, r.response.ContentType, r.response.Body = waitsCursor, content.ContentType, content.Body
	return err
}

// applyWrites changes the state and the timers. Growth is refused past a multiple of the owner's quota.
func (a *serverActor) applyWrites(tx *serverTransaction, writes runs.Writes, quotaMultiple int64) error {
	if len(writes) == 0 {
		return nil
	}
	before := tx.record.runs.StateBytes
	if err := a.editRuns(tx).Apply(writes); err != nil {
		return a.confirmRefusal(err)
	}
	if tx.record.log.terminated && tx.record.runs.TimerDue != 0 {
		return ErrTerminated
	}
	if growth := tx.record.runs.StateBytes - before; growth > 0 {
		return a.server.checkLogQuota(&tx.record, int(growth), quotaMultiple)
	}
	return nil
}
