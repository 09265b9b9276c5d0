package acp

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/progress"
)

type clientTransaction = transaction[clientRecord]

// A clientActor is a dialog on the client, while it is open or has work to finish. Only its jobs touch it.
// It runs transactions on the replica, and connects its components, none of which knows the actor.
type clientActor struct {
	snapshot[clientRecord]
	client *Client

	session     clientSession
	alignment   alignmentState
	queue       sendQueue
	slots       requestSlots
	outcomes    outcomeTracker
	abandoned   []*submission // queued after their callers had stopped waiting, and not yet withdrawn
	subscribers subscriberSet
	drafts      progress.Set
	transfers   clientTransfers
	failure     failureState
	status      publishedStatus

	waiters     mailbox.Waiters[*clientActor]
	timer       clock.DeadlineTimer
	now         time.Time // when Reconcile last began
	handleCount int32     // of open Dialog values
	isClaimed   bool      // the application has said that the dialog is for the client's current user
	isClosed    bool      // the client is
}

func (c *Client) newActor(id ADID) *clientActor {
	return &clientActor{snapshot: snapshot[clientRecord]{store: c.store, id: id}, client: c}
}

// GetWaiters implements mailbox.Actor.
func (a *clientActor) GetWaiters() *mailbox.Waiters[*clientActor] { return &a.waiters }

// Wake has the actor reconcile.
func (a *clientActor) Wake() { a.client.dialogs.Wake(a.id) }

// errReplicaGone rolls back a write that would bring back a replica that has been removed.
var errReplicaGone = errors.New("acp: the replica has been removed")

// update commits a transaction. fill may also change the send queue, which is reloaded after any rollback.
func (a *clientActor) update(fill func(*clientTransaction) error) error {
	err := a.transact(a, trustSnapshot, func(tx *clientTransaction) error {
		if err := fill(tx); err != nil || !tx.isDirty {
			return err
		}
		if tx.record.role == 0 {
			return errReplicaGone
		}
		var due clock.Instant
		tx.record.pendingCount = int32(len(a.queue.pending))
		if tx.record.hasWork() {
			due = tx.now.Add(T1) // then any process on the store may finish it
		} else if tx.record.log.id != a.id {
			due = replacedIDDue
		}
		tx.setHead(formatUserOwner(tx.record.user), due, 0)
		if !tx.isRemoved && !tx.record.isDeleted() {
			tx.updateSummary(&a.record.summary, &a.store.lists.ranker, a.getActivity(tx))
		}
		return nil
	})
	if errors.Is(err, errReplicaGone) {
		return nil
	} else if err != nil && isStoreError(err) {
		return fmt.Errorf("acp: %w", err)
	}
	return err
}

// handleCommit implements snapshotOwner.
func (a *clientActor) handleCommit(tx *clientTransaction, previous *clientRecord) {
	isRolledBack := a.record.rollbacks.count != previous.rollbacks.count
	if isRolledBack {
		a.handleRollback(a.record.rollbacks.lastKept)
	}
	a.outcomes.handleMinSeq(&a.record.log)
	a.reportMetadata(previous.summary.metadata)
	for _, e := range tx.entries {
		a.handleEntry(e)
	}
	a.subscribers.cacheEntries(tx.entries)
	a.reportFailures(isRolledBack || tx.isPurge())
}

func (a *clientActor) handleEntry(e *Entry) {
	a.drafts.Finish(e.Cursor, e.Target)
	a.outcomes.handleEntry(e)
}

func (a *clientActor) handleRollback(lastKept uint64) {
	a.drafts = nil
	a.subscribers.rollBack(lastKept)
	a.outcomes.handleRollback(lastKept, a.client.opts.Discard)
}

// reportFailures reports the events that have left the queue without entering the log.
// With searchReplica it also resolves those that left no trace there, as after anything but an ordinary write.
func (a *clientActor) reportFailures(searchReplica bool) {
	for _, p := range a.queue.failed {
		a.outcomes.fail(p.Cursor, p.failure)
		if !p.isReported {
			p.isReported = true
			a.subscribers.notify(p.toRefusal())
		}
	}
	if searchReplica {
		if err := a.outcomes.resolveAll(&a.snapshot, &a.queue); err != nil {
			a.handleLocalError(err)
		}
	}
}

// reload implements snapshotOwner.
func (a *clientActor) reload() error {
	latest, queue, err := a.readReplica()
	if err != nil {
		return err
	}
	old, record := &a.record, &latest.record
	isRecreated := a.exists() && latest.exists() && record.created != old.created // after it was deleted
	if isRecreated {
		a.outcomes.failAll(errDeleted)
	}
	lastKept, isRolledBack := old.log.tail.Seq, isRecreated || a.exists() && record.rollbacks.count != old.rollbacks.count
	if isRolledBack && !isRecreated && record.rollbacks.count == old.rollbacks.count+1 {
		lastKept = min(lastKept, record.rollbacks.lastKept)
	} else if isRolledBack {
		lastKept = 0
	}
	if isRolledBack {
		a.handleRollback(lastKept)
	}
	if isRolledBack || a.alignment.phase != phaseActive && record.log.base != old.log.base {
		a.detach() // the server's response is about a replica that has changed
	}
	if err := a.handleForeignEntries(&latest, lastKept); err != nil {
		return err
	}
	queue.copyReported(&a.queue)
	defer a.reportMetadata(old.summary.metadata)
	a.version, a.record, a.queue, a.isLoaded = latest.version, latest.record, queue, true // other goroutines read a.id
	a.reportFailures(true)
	return nil
}

// readReplica returns the stored head, with the queue of the same version.
func (a *clientActor) readReplica() (latest snapshot[clientRecord], queue sendQueue, err error) {
	if latest, err = a.readLatest(); err != nil {
		return latest, queue, err
	}
	if queue, err = readSendQueue(a.store, a.id); err != nil {
		return latest, queue, latest.classifyError(err)
	}
	again, err := a.readLatest()
	if err == nil && again.version != latest.version {
		err = errStaleSnapshot
	}
	return latest, queue, err
}

// handleForeignEntries acts on the entries after a Sequence that another process has stored, as far as they matter here.
// It first checks that they lead to the snapshot's tail, since that process may have changed them again.
func (a *clientActor) handleForeignEntries(latest *snapshot[clientRecord], after uint64) error {
	if a.outcomes.isEmpty() && len(a.drafts) == 0 {
		return nil
	}
	inputs := map[uint64]bool{}
	for _, o := range a.outcomes.unanswered {
		inputs[o.entry.Seq] = true
	}
	for _, d := range a.drafts {
		inputs[d.Input] = true
	}
	log := &latest.record.log
	from := max(after+1, log.MinSeq())
	last := Position{Seq: from - 1}
	var relevant []Entry
	for e, err := range latest.listEntries(Range{From: from, To: log.tail.Seq}) {
		if err != nil {
			return err
		} else if e.Seq != last.Seq+1 || e.Seq > from && e.Prev != last.Hash {
			break
		}
		last = e.Position()
		if inputs[e.Target] || a.outcomes.uncommitted[e.Cursor] != nil || a.drafts.Find(e.Cursor) != nil {
			relevant, inputs[e.Seq] = append(relevant, e.Entry), true
		}
	}
	if from <= log.tail.Seq && last != log.tail {
		return latest.newMismatchError(last.Seq + 1)
	}
	a.outcomes.handleMinSeq(log)
	for i := range relevant {
		a.handleEntry(&relevant[i])
	}
	return nil
}

// Reconcile implements mailbox.Actor.
func (a *clientActor) Reconcile() (version uint64, stay bool) {
	a.now = time.Now()
	if isWaitingForStore := !a.isLoaded && !a.failure.retry.IsDue(a.now) && a.failure.isLocal(); !a.isClosed && !isWaitingForStore {
		if err := a.advance(); err != nil {
			a.handleLocalError(err)
		}
	}
	a.publishStatus()
	a.waiters.Check(a)
	if a.isClosed || a.handleCount == 0 && len(a.waiters) == 0 && !a.record.hasWork() {
		a.retire()
		return 0, false
	}
	a.session.setAwaiting(a.isAwaiting())
	if deadline := a.getNextDeadline(); !deadline.IsZero() {
		a.timer.Set(a.now, deadline, a)
	}
	return a.version, true
}

// advance stores the entries that have arrived, and sends the next requests.
func (a *clientActor) advance() error {
	if err := a.load(a); err != nil {
		return err
	}
	if err := a.withdrawAbandoned(); err != nil {
		return err
	}
	a.followLink()
	if err := a.commitReorderBuffer(); err != nil {
		return err
	}
	a.checkTimeouts()
	a.followLink() // the dialog may have just ended
	return a.sendRequests()
}

func (a *clientActor) retire() {
	a.version, a.record, a.isLoaded = 0, clientRecord{}, false // a job may still come before the actor is dropped
	if a.session.link != nil {
		a.switchLink()
	}
	a.timer.Stop()
	a.transfers.stopAll()
	a.outcomes.failAll(ErrClosed)
}

// needsLink reports whether there is any reason to talk to the server.
func (a *clientActor) needsLink() bool {
	if !a.exists() || a.isClosed {
		return false
	}
	return a.record.hasWork() || !a.record.isExpired && (a.handleCount > 0 && !a.record.log.terminated || a.transfers.downloadCount > 0)
}

// followLink joins or leaves the link, and notices when its connection changes.
func (a *clientActor) followLink() {
	s := &a.session
	if s.link != nil && (!a.needsLink() || s.link.Address != a.record.getAddress() || s.wireID != a.record.log.id) {
		a.switchLink()
	}
	if s.link == nil && a.needsLink() && (!a.failure.isPermanent || a.failure.retry.IsDue(a.now)) {
		a.joinLink()
	}
	if s.link == nil || s.isConnected() {
		return
	}
	conn, err := s.link.GetStatus()
	if conn != s.conn {
		a.detach()
		s.conn = conn
		if !a.failure.isLocal() {
			a.failure.isPermanent = false
			a.failure.retry.SetRetryTime(time.Time{})
		}
	}
	if err != nil {
		a.failure.cause, a.failure.isPermanent = err, errors.Is(err, ErrIdentity)
	}
}

func (a *clientActor) joinLink() {
	if err := a.session.join(a.client.links, a.id, &a.record); err != nil {
		a.fail(err, true)
	}
}

// switchLink leaves the link. It joins the right one, if any, before it releases the old one, so that a shared connection is kept.
func (a *clientActor) switchLink() {
	if a.session.conn != nil && a.session.mayBeAttached && !a.isClosed {
		a.sendSuspend()
	}
	a.detach()
	old := a.session.leave()
	if a.needsLink() {
		a.joinLink()
	}
	a.client.links.Release(old)
}

// handleInbound takes what clientConn.route has for the dialog.
func (a *clientActor) handleInbound(event any) {
	switch event := event.(type) {
	case *inboundEntry:
		a.handleDelivery(&event.Entry, event.hasValidDigest)
	case *datagram.Datagram:
		a.handleFragment(*event)
	case *MessageError:
		a.fail(wrapServerMessageError(event), event.Err.Status == StatusTooLarge)
	case *Message:
		a.handleControl(event)
	}
}

func (a *clientActor) handleControl(m *Message) {
	switch {
	case m.Method == MethodNotify:
		if a.alignment.isAttached() {
			a.setQueuedInput(m.Target)
		}
	case m.Method == MethodUpdate:
		a.handleMetadataRequest(m)
	case m.Method != MethodSuspend:
		if r := a.session.matchResponse(m); r != nil {
			if m.HasTail && a.alignment.isAttached() {
				a.alignment.expectSeq(m.Tail.Seq)
			}
			r.onResponse(m)
		}
	case m.Get(fieldAction) == actionResume && a.alignment.phase == phaseActive:
		a.detach()
		a.alignment.isRefreshing = true
	default:
		a.fail(fmt.Errorf("acp: the server suspended the dialog: %s", m.Get(fieldReason)), false)
	}
}

// setQueuedInput records which input's turn waits for a slot at the server, or for 0 that none is known to.
func (a *clientActor) setQueuedInput(input uint64) {
	if previous := a.alignment.queuedInput; previous != input && previous != 0 {
		a.subscribers.notify(TurnQueued{Input: previous})
	}
	if a.alignment.queuedInput != input && input != 0 {
		a.subscribers.notify(TurnQueued{Input: input, IsQueued: true})
	}
	a.alignment.queuedInput = input
}

// isAwaiting reports whether anything is expected from the server soon. A reader of events alone expects nothing.
func (a *clientActor) isAwaiting() bool {
	return len(a.session.outstanding) > 0 || len(a.record.log.open) > 0 || a.record.hasWork() ||
		a.alignment.phase == phaseReplaying || len(a.waiters) > len(a.subscribers)
}

// checkTimeouts applies T1 and T2.
func (a *clientActor) checkTimeouts() {
	if deadline := a.session.getDeadline(a.now); deadline.IsZero() || a.now.Before(deadline) {
		a.checkReplayTimeouts()
		return
	}
	if !a.alignment.isAttached() && a.session.isSilent() && a.failure.retry.HasFailedFor(T2) {
		a.session.conn.close(errResponseTimeout) // not sooner: a new handshake would add load to a server that is only slow
	}
	a.fail(errResponseTimeout, false)
}

func (a *clientActor) getNextDeadline() time.Time {
	deadline := a.session.getDeadline(a.now)
	for _, retry := range [...]backoff.Backoff{a.failure.retry, a.slots.log.retry, a.slots.control.retry, a.slots.update.retry, a.transfers.uploadRetry} {
		if !retry.IsDue(a.now) {
			deadline = clock.EarlierTime(deadline, retry.GetRetryTime())
		}
	}
	if a.alignment.isAttached() {
		deadline = clock.EarlierTime(deadline, a.alignment.getGapDeadline(a.session.conn))
		deadline = clock.EarlierTime(deadline, a.alignment.getReplayDeadline(a.session.conn))
	}
	return deadline
}

// permanentFailureDelay is the wait before a client retries what a server has refused for good.
const permanentFailureDelay = 30 * time.Second

// A failureState is what keeps a dialog from being attached.
type failureState struct {
	cause       error
	isPermanent bool // calls fail with cause, and do not wait
	retry       backoff.Backoff

	cancelRefusal, updateRefusal error // why the last CANCEL or UPDATE failed
}

func (f *failureState) record(cause error, isPermanent bool) {
	f.cause, f.isPermanent = cause, isPermanent
	f.retry.Fail()
	if isPermanent && errors.Is(cause, ErrUnauthenticated) {
		f.retry.SetRetryTime(time.Now().Add(T1)) // the next credential may be a fresh one
	} else if isPermanent {
		f.retry.SetRetryTime(time.Now().Add(permanentFailureDelay))
	}
}

func (f *failureState) resetRetry() {
	f.isPermanent = false
	f.retry.Reset()
}

// isLocal reports whether the cause lies in the client's store.
func (f *failureState) isLocal() bool { return isStoreError(f.cause) || errors.Is(f.cause, ErrDamaged) }

// handleLocalError takes a failure of this side: its store, or its signer.
func (a *clientActor) handleLocalError(err error) {
	err = a.classifyError(err)
	a.invalidate()
	if !errors.Is(err, errStaleSnapshot) {
		a.client.logger.reportError(err)
	}
	a.fail(err, errors.Is(err, ErrDamaged))
}

// fail gives up the attachment, and retries after a delay.
func (a *clientActor) fail(cause error, isPermanent bool) {
	a.detach()
	a.failure.record(cause, isPermanent)
}

// failWithResponse is fail for a refusal.
func (a *clientActor) failWithResponse(response *Message) {
	refusal := response.getRefusal()
	a.fail(refusal, a.client.isPermanent(refusal, &a.failure.retry))
}

// detach forgets all that depended on the attachment.
func (a *clientActor) detach() {
	a.session.dropRequests()
	a.setQueuedInput(0)
	if a.alignment.phase != phaseDetached {
		// By the next attachment the server may have been restored, and have other inputs at these Sequences.
		a.drafts.Remove(func(d *progress.Draft) bool { return d.Input > a.alignment.confirmed.Seq })
	}
	a.alignment.transition(eventDetached)
	a.slots.reset()
}

// computeState derives the State.
func (a *clientActor) computeState() State {
	switch record, phase := &a.record, a.alignment.phase; {
	case record.isDeleted() || record.log.terminated || record.isExpired:
		return Terminated
	case a.isClosed:
		return Suspended
	case phase == phaseActive || a.alignment.isRefreshing:
		return Active
	case phase == phaseDetached && record.initiation == initiationUnsent:
		return Idle
	case phase == phaseDetached:
		return Suspended
	case record.initiation != initiationComplete:
		return Initiating
	}
	return Aligning
}

// A publishedStatus is what goroutines outside the actor may read.
type publishedStatus struct {
	mu       sync.Mutex
	reported StateChange // the last one
	cause    error       // of any delay
}

func (s *publishedStatus) get() StateChange {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reported
}

func (s *publishedStatus) getCause() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cause
}

// set stores a status, and reports whether its state has changed, and whether subscribers should get it.
func (s *publishedStatus) set(status StateChange, cause error) (isNewState, isNew bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.reported
	isRecovered := status.State == Active && status.Err == nil && old.Err != nil
	isNewError := status.Err != nil && (old.Err == nil || status.Err.Error() != old.Err.Error())
	isNewState = status.State != old.State
	isNew = isNewState || isRecovered || isNewError
	s.cause = cause
	if isNew {
		s.reported = status
	}
	return isNewState, isNew
}

func (a *clientActor) publishStatus() {
	status := StateChange{State: a.computeState()}
	switch {
	case status.State == Terminated && !a.record.log.terminated:
		status.Err = a.getGoneError()
	case status.State == Active:
		status.Err = a.slots.log.refusal
	case status.State == Suspended || status.State == Idle:
		status.Err = a.failure.cause
	}
	isNewState, isNew := a.status.set(status, cmp.Or(a.failure.cause, a.slots.log.refusal, a.slots.control.refusal, a.slots.update.refusal))
	if hook := a.client.opts.Hooks.State; isNewState && hook != nil {
		hook(a.id, status.State)
	}
	if isNew {
		a.subscribers.notify(status)
	}
}

// getTerminalError returns why waiting for the server is of no use, or nil.
func (a *clientActor) getTerminalError() error {
	switch {
	case a.isClosed:
		return ErrClosed
	case a.failure.isPermanent:
		return a.failure.cause
	case !a.exists() || a.record.isExpired && a.record.queued.ending != endingDelete:
		return a.getGoneError()
	}
	return nil
}

var errDeleted = newRefusal(StatusNotFound, "the dialog was deleted")

// getGoneError returns why a dialog that was never terminated cannot continue.
func (a *clientActor) getGoneError() error {
	switch refusal := asRefusal(a.failure.cause); {
	case !a.record.isExpired:
		return errDeleted
	case refusal != nil && refusal.Status == StatusNotFound && *refusal != *errNoDialog: // the authorizer has given its own reason
		return refusal
	case a.record.ttl == 0:
		return errNoDialog
	}
	return newRefusal(StatusNotFound, "the dialog has expired (the server keeps it for %v without a client) or was deleted there; its history is still readable here", a.record.ttl)
}
