package acp

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/quota"
	"github.com/acp/acp/internal/syntax"
)

// A handler decides a request for a dialog. It puts the effect in tx, and the outcome in r.response.
type handler func(a *serverActor, tx *serverTransaction, r *request) error

func getHandler(method string) handler {
	switch method {
	case MethodAppend:
		return (*serverActor).handleAppend
	case MethodInitiate:
		return (*serverActor).handleInitiate
	case MethodResume, MethodProbe:
		return (*serverActor).handleAlign
	case MethodCheckpoint:
		return (*serverActor).handleCheckpoint
	case MethodCancel:
		return (*serverActor).handleCancel
	case MethodTerminate:
		return (*serverActor).handleTerminate
	case MethodRetrieve:
		return (*serverActor).handleRetrieve
	case MethodSuspend:
		return (*serverActor).handleSuspend
	case MethodDelete:
		return (*serverActor).handleDelete
	case MethodUpdate:
		return (*serverActor).handleUpdate
	}
	return nil
}

// errConnectionClosed drops a request whose connection has ended.
var errConnectionClosed = errors.New("acp: the connection has ended")

// handle is the job that responds to r.
func (r *request) handle(a *serverActor) {
	if attached := a.attachments.find(r.conn); attached != nil && !r.hasWaited && attached.isRepeatedCSeq(r.CSeq.Number) {
		r.credit.release()
	} else if !a.deferCancel(r) {
		if r.Method == MethodRetrieve && r.Seq != 0 {
			a.invalidate() // or else the page would be read again to verify the snapshot
		}
		a.submit(r)
	}
}

func (r *request) getRequester() uint64 { return r.conn.id }

func (r *request) fill(a *serverActor, tx *serverTransaction) error {
	r.response = newResponse(&r.Message, StatusOK)
	if err := cmp.Or(r.checkAccess(&a.snapshot), a.server.disconnections.check(&r.admission)); err != nil {
		return err
	}
	return getHandler(r.Method)(a, tx, r)
}

func (r *request) finish(a *serverActor, err error) {
	if errors.Is(err, errConnectionClosed) {
		r.credit.release()
		return
	}
	if err != nil {
		r.response = newErrorResponse(&r.Message, a.server.toRefusal(err))
	} else if attached := a.attachments.find(r.conn); attached != nil && attached.admission.token != r.admission.token && r.isFromOwner(&a.record) {
		attached.setAdmission(r.admission, attached.admission.URI)
	}
	status := r.response.Status
	namesTail := r.response.isSuccess() || status == StatusConflict || status == StatusTerminated || status == StatusResync
	if namesTail && a.exists() && r.isFromOwner(&a.record) {
		r.response.Tail, r.response.HasTail, r.response.MinSeq = a.record.log.tail, true, a.record.log.MinSeq()
	}
	r.respond(r.response)
}

func (r *request) checkAccess(s *snapshot[serverRecord]) error {
	switch record := &s.record; {
	case r.conn.isClosed():
		return errConnectionClosed
	case r.To != "" && !r.conn.servesAgent(r.To):
		return newForgeryError("To is not the identity of this server")
	case r.Method == MethodInitiate:
		return nil
	case !s.exists():
		return errNoDialog
	case !r.isFromOwner(record):
		return newRefusal(StatusForbidden, "the dialog belongs to another principal")
	case !r.conn.servesAgent(record.agent):
		return errNoDialog
	case r.URI != record.uri && getURIPath(r.URI) != getURIPath(record.uri): // the host may differ between replicas
		return newRefusal(StatusBadRequest, "the dialog began at the path %s", syntax.Quote(getURIPath(record.uri)))
	case record.summary.isUnfinishedFork:
		return errForkUnfinished
	}
	return nil
}

func (r *request) setConflict(action, reason string) {
	r.response.Status = StatusConflict
	r.response.Set(fieldAction, action)
	r.response.Set(fieldReason, reason)
}

func (a *serverActor) handleInitiate(tx *serverTransaction, r *request) error {
	s := a.server
	ttlSeconds, hasTTL := r.getNumber(fieldTTL)
	if !hasTTL {
		ttlSeconds = uint64(s.getDefaultTTL(r.admission.Account) / time.Second)
	}
	ttlSeconds = min(ttlSeconds, uint64(s.opts.Limits.TTL/time.Second))
	requested, err := joinModalities(syntax.SplitList(r.Get(fieldModalities)))
	switch {
	case err != nil:
		return err
	case r.To == "":
		return newRefusal(StatusBadRequest, "To is missing")
	case ttlSeconds == 0:
		return newBadValueError(fieldTTL, "0")
	case a.exists():
		return newRefusal(StatusConflict, "the ADID is in use")
	case !s.servesURI(r.URI):
		return newRefusal(StatusNotFound, "no agent is at the path %s", syntax.Quote(getURIPath(r.URI)))
	case s.isDraining.Load():
		return errDraining
	}
	agreed, err := negotiateModalities(requested, s.modalities)
	if err != nil {
		return err
	}
	parent, _ := ParseADID(r.Get(fieldParent)) // zero if there is none
	if err := cmp.Or(r.checkMayCreate(a.id), r.checkParent(parent)); err != nil {
		return err
	}
	tx.record = serverRecord{dialogRecord: dialogRecord{
		role: serverRole, uri: r.URI, agent: r.To, parent: parent,
		created: tx.now, updated: tx.now, ttl: time.Duration(ttlSeconds) * time.Second, modalities: agreed, log: *NewLog(a.id),
	}}
	if r.To == r.conn.agent {
		tx.record.agent = r.conn.agent // one copy serves all dialogs
	}
	r.setOwner(&tx.record)
	if agreed != requested {
		r.response.Set(fieldModalities, agreed)
	}
	if err := a.attach(tx, r, 1); err != nil {
		return err
	}
	return s.reserveQuota(tx, quota.Usage{Dialogs: 1})
}

// attach has delivery to the connection of r start at a Sequence once tx commits.
func (a *serverActor) attach(tx *serverTransaction, r *request, from uint64) error {
	if err := cmp.Or(r.announceTerms(&tx.record), a.attachments.checkCapacity(r, &tx.record)); err != nil {
		return err
	}
	markAttached(tx)
	a.updateWatchers(tx, true)
	r.response.setSubject(r.admission.Grant.Subject)
	r.response.setNumber(fieldTTL, uint64(tx.record.ttl/time.Second))
	tx.afterCommit(func() {
		r.response.Set(fieldExtensions, r.conn.negotiateExtensions(&r.Message))
		a.presence.isMarked = true
		if attached := a.attachments.attach(r, &a.record, from); attached != nil {
			a.announceProgress(attached)
		}
	})
	return nil
}

// handleAlign responds to RESUME and PROBE.
func (a *serverActor) handleAlign(tx *serverTransaction, r *request) error {
	alignment, err := a.computeAlignment(r)
	if err != nil {
		return err
	}
	start, log := (*Log)(nil), &tx.record.log
	if count, _ := r.getNumber(fieldCount); r.Tail == (Position{}) && count > 0 && count < log.tail.Seq-log.base.Seq {
		recent, err := findRecentStart(&a.snapshot, min(count, maxRecentCount))
		if err != nil {
			return err
		}
		start, alignment = &recent, Alignment{StatusReplay, recent.tail.Seq + 1}
	}
	r.response.Status = alignment.Status
	if alignment.Status == StatusConflict {
		r.setConflict(actionProbe, fmt.Sprintf("the server's log does not have that digest at Sequence %d", r.Tail.Seq))
		return nil
	}
	if alignment.Status != StatusOK {
		// Reading the first entry now reports a damaged one in the response, where delivery could only stop.
		first, err := a.readEntry(alignment.From)
		if err != nil {
			return err
		}
		r.announceReplay(first.Position())
	}
	liftHold(tx, r.conn.id) // a client that aligns again may have nothing left to send
	r.response.Set(fieldModalities, tx.record.modalities)
	if start != nil || slices.Contains(syntax.SplitList(r.Get(fieldExtensions)), metadataExtension) {
		r.response.setState(&tx.record.dialogRecord, start)
	}
	return a.attach(tx, r, alignment.From)
}

func (a *serverActor) computeAlignment(r *request) (Alignment, error) {
	if !r.HasTail {
		return Alignment{}, newRefusal(StatusBadRequest, "Tail-Seq is missing")
	}
	if r.Method == MethodResume {
		return a.record.log.AnswerResume(r.Tail, a.readDigest)
	}
	proof, err := parseProof(r.Get(fieldProof))
	if err != nil {
		return Alignment{}, err
	}
	return a.record.log.AnswerProbe(r.Tail, proof, a.readDigest)
}

func (r *request) announceReplay(first Position) {
	if r.response.Status == StatusReplay {
		r.response.Set(fieldAction, actionReplay)
		r.response.setNumber(fieldReplayFrom, first.Seq)
		return
	}
	r.response.Set(fieldAction, actionResync)
	r.response.Set(fieldReason, fmt.Sprintf("the entries before %d were discarded", first.Seq))
	r.response.setCheckpoint(first)
}

func (a *serverActor) handleAppend(tx *serverTransaction, r *request) error {
	e, log, attached := &r.Entry, &tx.record.log, a.attachments.find(r.conn)
	if err := a.checkPrincipalEntry(e); err != nil {
		return err
	}
	if attached == nil && !log.terminated && !r.admission.isLocal {
		r.setConflict(actionResume, "the dialog is not attached to this connection: send RESUME first")
		return nil
	}
	liftHold(tx, r.conn.id)

	if e.Seq >= log.MinSeq() && e.Seq <= log.tail.Seq {
		stored, err := a.readEntry(e.Seq)
		if err != nil || stored.Hash == e.Hash && stored.Cursor == e.Cursor {
			r.response.Seq, r.response.Hash = e.Seq, e.Hash
			return err
		}
	}
	if seq, err := a.lookUpKey(e); err != nil || seq != 0 {
		r.response.Seq = seq
		return err
	}
	if log.terminated {
		return ErrTerminated
	}
	if isOnChain, err := a.contains(e.getPrevious()); !isOnChain {
		r.setConflict(actionProbe, fmt.Sprintf("the server's log does not have that Prev-Hash at Sequence %d", e.Seq-1))
		return err
	}
	if err := cmp.Or(checkHold(tx, r.conn.id), a.checkOpenTurns(e)); err != nil {
		return err
	}
	if err := a.server.checkLogQuota(&tx.record, e.estimateSize(), 1); err != nil {
		return err
	}
	if e.getPrevious() != log.tail {
		r.setConflict(actionRebase, fmt.Sprintf("the log has grown to %d", log.tail.Seq))
		a.hold.grant(tx, attached)
		return nil
	}

	r.response.Seq, r.response.Hash = e.Seq, e.Hash
	if attached != nil {
		attached.ownEntry = e
	}
	if e.Type == Input {
		a.turns.recordInput(tx, e, inputOrigin{r.admission.Grant, cleanTraceParent(r.Get(fieldTraceParent))})
	}
	tx.putIndex(tx.record.formatKeyItem(e), e, e.Seq)
	return a.appendEntry(tx, e)
}

const (
	maxSignature = 256
	maxTimestamp = 64
)

// checkPrincipalEntry checks what does not depend on the log.
func (a *serverActor) checkPrincipalEntry(e *Entry) error {
	switch limit := a.server.opts.Limits.Body; {
	case e.Type != Input && e.Type != Meta:
		return newRefusal(StatusForbidden, "a principal writes only input and meta entries, not %s", e.Type)
	case e.Target != 0:
		return newRefusal(StatusBadRequest, "a principal's entry has no Target-Seq, got %d", e.Target)
	case len(e.Body) > limit:
		return newBodyTooLargeError(uint64(len(e.Body)), limit)
	case len(e.ContentType) > syntax.MaxContentType || len(e.Signature) > maxSignature || len(e.Timestamp) > maxTimestamp:
		return newRefusal(StatusTooLarge, "Content-Type may have %d bytes, Signature %d and Timestamp %d", syntax.MaxContentType, maxSignature, maxTimestamp)
	case e.Link().Kind == LinkStarted:
		return newRefusal(StatusInvalid, "only the server sets the parameter %s of a content type", paramStarted)
	}
	if err := cmp.Or(checkUnmarked(e.ContentType), checkModality(a.record.modalities, e)); err != nil {
		return err
	}
	if err := e.checkDigest(); err != nil {
		return newRefusal(StatusInvalid, "%s", err.Reason)
	}
	err := a.server.opts.Signatures.verifyEntry(a.id, e)
	if invalid, ok := errors.AsType[*ChainError](err); ok && !isDependencyError(err) {
		return newRefusal(StatusInvalid, "the entry is refused: %s", invalid.Reason)
	}
	return err
}

func (a *serverActor) checkOpenTurns(e *Entry) error {
	switch limits, open := &a.server.opts.Limits, len(a.record.log.open); {
	case e.Type != Input:
	case open >= limits.DialogTurns:
		return a.server.refuseOverLimit("DialogTurns", "a dialog may have %d unanswered inputs", limits.DialogTurns)
	case a.server.openTurnCounts.Get(a.record.getQuotaOwner())-a.openTurns.count+open >= limits.IdentityTurns:
		return a.server.refuseOverLimit("IdentityTurns", "an identity may have %d unanswered inputs", limits.IdentityTurns)
	}
	return nil
}

// appendAgentEntry gives e the next position, in the agent's name.
func (a *serverActor) appendAgentEntry(tx *serverTransaction, requester uint64, e *Entry) error {
	if tx.record.log.terminated {
		return ErrTerminated
	}
	if err := checkHold(tx, requester); err != nil {
		return err
	}
	e.Author = a.server.selectAuthor(&tx.record)
	tx.record.log.link(e)
	if err := a.server.opts.Signatures.signEntry(a.id, e); err != nil {
		return err
	}
	return a.appendEntry(tx, e)
}

// appendEntry adds an entry that follows the tail, and then a checkpoint if one is due.
func (a *serverActor) appendEntry(tx *serverTransaction, e *Entry) error {
	log := &tx.record.log
	if tx.record.summary.isUnfinishedFork {
		return errForkUnfinished
	}
	var link Link
	if e.Target != 0 {
		a.closeTurn(tx, e)
	} else if e.Type == Input {
		link = e.Link()
	}
	if link.Kind != LinkNone {
		if err := a.routeInput(tx, e, link); err != nil {
			return err
		}
	}
	if err := log.appendVerified(e); err != nil {
		return err
	}
	tx.record.countEntry(e)
	tx.putEntry(e, 0)
	tx.markDurable()
	restartTTL(tx)
	if link.Kind == LinkCancel {
		return a.endTurn(tx, tx.record.hold.Holder, a.newAbortEntry(e.Seq, causeCancel, reasonCancelled))
	}
	if log.terminated || e.Seq-log.checkpoint < uint64(a.server.opts.CheckpointEvery) {
		return nil
	}
	return a.appendAgentEntry(tx, tx.record.hold.Holder, new(log.Checkpoint(tx.record.agent)))
}

// closeTurn updates the head for an entry that closes a turn. endTurn or suspendRun has dealt with the run.
func (a *serverActor) closeTurn(tx *serverTransaction, closing *Entry) {
	record := &tx.record
	if closing.Target == record.log.open[0] {
		record.turn = turnRecord{}
	}
	if len(record.sizes.largeInputs) > 0 {
		record.sizes.largeInputs = slices.DeleteFunc(slices.Clone(record.sizes.largeInputs), func(input largeInput) bool { return input.seq == closing.Target })
	}
	record.hasTurnItems = record.hasTurnItems && len(record.log.open) > 1
	if a.server.opts.OnTurnClosed != nil && record.callbacks.from == 0 {
		record.callbacks = callbackQueue{from: closing.Seq, due: tx.now}
	}
}

func (a *serverActor) handleCheckpoint(tx *serverTransaction, r *request) error {
	restartTTL(tx)
	seq, isAcknowledgement := r.getNumber(fieldCPSeq)
	if !isAcknowledgement {
		return a.createCheckpoint(tx, r)
	}
	if seq != 0 && seq < tx.record.log.MinSeq() {
		return nil
	}
	checkpoint, err := a.findEntry(Range{From: seq, To: seq}, (*Entry).isCheckpoint)
	if err != nil {
		return err
	}
	if named, ok := r.getCheckpoint(); !ok || named != checkpoint.Position() {
		return newRefusal(StatusInvalid, "the log has no checkpoint with that CP-Hash at %d", seq)
	}
	if attached := a.attachments.find(r.conn); attached != nil {
		attached.storedSeq = max(attached.storedSeq, seq) // true whether or not tx commits
	}
	// If a device may still need an entry, its own CHECKPOINT will discard.
	if a.server.opts.Discard && !a.attachments.mayNeed(seq) && tx.record.mayDiscardBefore(seq) && tx.discardBefore(checkpoint) {
		return a.subtractDiscarded(tx)
	}
	return nil
}

// subtractDiscarded corrects logBytes for a discard. It reads the dropped or the retained entries, whichever are fewer.
func (a *serverActor) subtractDiscarded(tx *serverTransaction) error {
	log := &tx.record.log
	r, sign := Range{From: a.record.log.MinSeq(), To: log.base.Seq}, int64(-1)
	if log.tail.Seq-log.base.Seq <= r.To-r.From {
		r, sign, tx.record.sizes.logBytes = Range{From: log.MinSeq(), To: log.tail.Seq}, 1, 0
	}
	for e, err := range a.listEntries(r) {
		if err != nil {
			return err
		}
		tx.record.sizes.logBytes = max(0, tx.record.sizes.logBytes+sign*int64(e.estimateSize())) // format 1 did not count
	}
	return nil
}

// mayBeRepeated reports whether r may have been sent on an earlier connection. A client that has
// started to count again, as after a restart, numbers its requests above its RESUME.
func (r *request) mayBeRepeated(attachments attachmentSet) bool {
	attached := attachments.find(r.conn)
	return attached == nil || r.CSeq.Number < attached.firstCSeq
}

func (a *serverActor) createCheckpoint(tx *serverTransaction, r *request) error {
	var earlier checkpointRequests
	if _, err := a.store.readItem(a.id, checkpointRequestsItem, &earlier); err != nil {
		return err
	}
	hasCSeq := func(old checkpointRequest) bool { return old.cseq == r.CSeq.Number }
	if i := slices.IndexFunc(earlier, hasCSeq); i >= 0 && !r.HasTail && r.mayBeRepeated(a.attachments) {
		r.response.setCheckpoint(earlier[i].result)
		return nil
	}
	log := &tx.record.log
	isNeeded := log.tail.Seq == 0 || log.checkpoint != log.tail.Seq
	if r.HasTail { // the client only needs the log to move past that tail
		isNeeded = r.Tail == log.tail
	}
	if isNeeded {
		// A principal that is over its quota still needs checkpoints, to discard and to withdraw an event.
		checkpoint := log.Checkpoint(tx.record.agent)
		if err := a.server.checkLogQuota(&tx.record, checkpoint.estimateSize(), 2); err != nil {
			return err
		}
		if err := a.appendAgentEntry(tx, r.conn.id, &checkpoint); err != nil {
			return err
		}
	}
	if log.checkpoint == log.tail.Seq {
		r.response.setCheckpoint(log.tail)
	}
	if !r.HasTail {
		earlier = append(slices.DeleteFunc(earlier, hasCSeq), checkpointRequest{r.CSeq.Number, log.tail})
		tx.putItem(checkpointRequestsItem, new(earlier[max(0, len(earlier)-maxCheckpointRequests):]))
	}
	return nil
}

func (a *serverActor) handleCancel(tx *serverTransaction, r *request) error {
	if r.Target == 0 {
		return newRefusal(StatusBadRequest, "Target-Seq is missing")
	}
	switch input, err := a.readInput(r.Target); {
	case err != nil:
		return err
	case r.Hash != Digest{} && r.Hash != input.Hash:
		return newRefusal(StatusInvalid, "Entry-Hash mismatch at Target-Seq %d: expected %s, got %s", r.Target, input.Hash, r.Hash)
	case !tx.record.log.isOpen(r.Target):
		closing, err := a.findClosingEntry(r.Target)
		r.response.Seq = closing.Seq
		return err
	}
	r.response.Seq = tx.record.log.tail.Seq + 1
	return a.endTurn(tx, r.conn.id, a.newAbortEntry(r.Target, causeCancel, cmp.Or(r.Get(fieldReason), reasonCancelled)))
}

func (a *serverActor) handleTerminate(tx *serverTransaction, r *request) error {
	return a.terminate(tx, r.conn.id, r.From, r.Get(fieldReason))
}

// terminate aborts the open turns and ends the log.
func (a *serverActor) terminate(tx *serverTransaction, requester uint64, from Identity, reason string) error {
	if tx.record.log.terminated {
		return nil
	}
	for len(tx.record.log.open) > 0 {
		if err := a.endTurn(tx, requester, a.newAbortEntry(tx.record.log.open[0], causeOther, ErrTerminated.Reason)); err != nil {
			return err
		}
	}
	if err := a.eraseRuns(tx); err != nil {
		return err
	}
	return a.appendAgentEntry(tx, requester, new(newTerminationEntry(from, reason)))
}

// detachAfterCommit detaches the connection of r, which the response tells.
func (a *serverActor) detachAfterCommit(tx *serverTransaction, r *request) {
	tx.afterCommit(func() { a.attachments.detach(a.attachments.find(r.conn), "", "") })
}

func (a *serverActor) handleSuspend(tx *serverTransaction, r *request) error {
	if !r.mayBeRepeated(a.attachments) {
		a.detachAfterCommit(tx, r)
	}
	return nil
}

func (a *serverActor) handleDelete(tx *serverTransaction, r *request) error {
	a.detachAfterCommit(tx, r)
	tx.removeDialog()
	return a.terminateChildrenAfterDelete(tx)
}

func (a *serverActor) handleUpdate(tx *serverTransaction, r *request) error {
	update, err := metadata.ParseUpdate(string(r.Body))
	if err != nil {
		return toMetadataRefusal(err)
	}
	err = updateMetadata(tx, update)
	r.response.setState(&tx.record.dialogRecord, nil)
	return err
}

func (a *serverActor) handleRetrieve(tx *serverTransaction, r *request) error {
	switch {
	case r.Get(fieldAssetRef) != "":
		return a.handleRetrieveAsset(tx, r)
	case r.Cursor == waitsCursor:
		return a.handleRetrieveWaits(tx, r)
	case r.Cursor != "":
		return a.handleRetrieveProgress(r)
	case r.Seq != 0:
		return a.handleRetrieveEntries(tx, r)
	}
	return newRefusal(StatusBadRequest, "RETRIEVE needs Asset-Ref, Event-Cursor or Sequence")
}
