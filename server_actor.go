package acp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/lease"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/quota"
	"github.com/acp/acp/internal/relay"
)

// maintenanceRetryDelay is the wait before an actor tries its store again.
const maintenanceRetryDelay = 250 * time.Millisecond

type serverTransaction = transaction[serverRecord]

// A serverActor is a dialog on the server, while it is active. Only its jobs touch it.
// It runs transactions, and connects its components, none of which knows the actor.
type serverActor struct {
	snapshot[serverRecord]
	server *Server

	attachments attachmentSet
	presence    presence
	hold        holdTracker
	turns       turnRunner
	progress    relay.Relay
	feeds       feedSet
	uploads     inboundAssets
	openTurns   openTurnCount

	parked          []operation // that wait for a hold to end
	waiters         mailbox.Waiters[*serverActor]
	timer           clock.DeadlineTimer
	maintenanceTime time.Time // when the timer is due for maintenance, or zero
	retryAt         time.Time // of maintenance that has failed

	isClosed         bool
	frameReaderCount int32 // of ServerDialog.Frames, if the server must watch the dialog to receive them
}

func (s *Server) newActor(id ADID) *serverActor {
	return &serverActor{snapshot: snapshot[serverRecord]{store: s.store, id: id}, server: s, turns: turnRunner{server: s, id: id}}
}

// GetWaiters implements mailbox.Actor.
func (a *serverActor) GetWaiters() *mailbox.Waiters[*serverActor] { return &a.waiters }

// Wake has the actor reconcile.
func (a *serverActor) Wake() { a.server.dialogs.Wake(a.id) }

// An operation is a transaction that may have to wait for a hold.
type operation interface {
	// getRequester returns the ID of the connection that asks, or agentRequester.
	getRequester() uint64
	fill(*serverActor, *serverTransaction) error
	finish(*serverActor, error)
}

const agentRequester = 0

// submit runs op now, or when the hold that excludes it has ended.
func (a *serverActor) submit(op operation) {
	if err := a.update(func(tx *serverTransaction) error { return op.fill(a, tx) }); errors.Is(err, errHeld) {
		a.parked = append(a.parked, op)
	} else {
		op.finish(a, err)
	}
}

// submitParked runs the operations that no longer have to wait, in order.
func (a *serverActor) submitParked() {
	parked := a.parked
	a.parked = nil
	for _, op := range parked {
		if a.record.hold.Excludes(op.getRequester(), a.store.getTime()) {
			a.parked = append(a.parked, op)
		} else {
			a.submit(op)
		}
	}
}

// update commits a transaction, if the dialog exists and the turn, if any, still has its lease.
func (d *ServerDialog) update(ctx context.Context, fill func(*serverActor, *serverTransaction) error) error {
	return d.retry(ctx, func() error {
		return d.submit(ctx, func(a *serverActor, tx *serverTransaction) error {
			if err := d.checkWritable(ctx, a); err != nil {
				return err
			}
			return fill(a, tx)
		})
	})
}

// query is update for a transaction with a result.
func (d *ServerDialog) query[T any](ctx context.Context, fill func(*serverActor, *serverTransaction) (T, error)) (T, error) {
	var result T
	if err := d.update(ctx, func(a *serverActor, tx *serverTransaction) (err error) {
		result, err = fill(a, tx)
		return err
	}); err != nil {
		return *new(T), err // the actor may still be using result
	}
	return result, nil
}

// An agentOperation is an operation whose caller waits for it.
type agentOperation struct {
	fillFunc func(*serverActor, *serverTransaction) error
	result   chan error
}

func (op *agentOperation) getRequester() uint64 { return agentRequester }
func (op *agentOperation) fill(a *serverActor, tx *serverTransaction) error {
	return op.fillFunc(a, tx)
}
func (op *agentOperation) finish(_ *serverActor, err error) { op.result <- err }

// submit has the actor run one transaction, and waits for the outcome until shortly after ctx ends.
func (d *ServerDialog) submit(ctx context.Context, fill func(*serverActor, *serverTransaction) error) error {
	op := &agentOperation{fill, make(chan error, 1)}
	if !d.server.dialogs.Post(d.id, func(a *serverActor) { a.submit(op) }) {
		return ErrClosed
	}
	select {
	case err := <-op.result:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-op.result:
		return err
	case <-time.After(mailbox.GracePeriod):
		return fmt.Errorf("%w: %w", context.Cause(ctx), mailbox.ErrAbandoned)
	}
}

// errTurnOver stops the writes of a turn that is closed, or runs elsewhere.
var errTurnOver = errors.New("acp: the turn is over")

func (d *ServerDialog) checkWritable(ctx context.Context, a *serverActor) error {
	switch t := d.turn; {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case t != nil && t.ctx.Err() != nil:
		return fmt.Errorf("%w: %w", errTurnOver, context.Cause(t.ctx))
	case t != nil && t.leaseID != a.record.turn.lease.Holder:
		return fmt.Errorf("%w: %w", errTurnOver, t.getEndCause(&a.snapshot))
	case !a.exists():
		return errNoDialog
	}
	return nil
}

// retry calls try until the store and the signer work: outside a turn for T1,
// and in a turn for as long as it lasts, so that an outage costs no reply.
func (d *ServerDialog) retry(ctx context.Context, try func() error) error {
	var storeFailure error // after which a write may have happened
	for retry := (backoff.Backoff{}); ; {
		err := try()
		if err == nil {
			return nil
		}
		if d.turn != nil && d.server.dialogs.IsClosed() {
			<-d.turn.ctx.Done() // the actor's last job ends it, and the agent must see that cause
		}
		switch isInterrupted := errors.Is(err, errTurnOver) || ctx.Err() != nil || d.server.dialogs.IsClosed(); {
		case isStoreError(err):
			storeFailure = err
		case isDependencyError(err):
		case isInterrupted && storeFailure != nil:
			return fmt.Errorf("acp: the outcome is unknown: %w: %w", err, storeFailure)
		default:
			return err
		}
		d.server.logger.reportError(err)
		isOver := d.turn == nil && retry.HasFailedFor(T1) || d.turn != nil && d.turn.ctx.Err() != nil
		if isOver || !retry.Wait(ctx) {
			return fmt.Errorf("acp: the outcome is unknown: %w", err)
		}
	}
}

// update commits a transaction, along with any maintenance that is due. If the dialog has expired, it removes it first.
func (a *serverActor) update(fill func(*serverTransaction) error) error {
	for {
		var isExpired bool
		err := a.transact(a, verifySnapshot, func(tx *serverTransaction) error {
			isExpired = a.exists() && len(a.attachments) == 0 && a.server.isExpired(&tx.record, tx.now)
			if isExpired {
				tx.removeDialog()
			} else if err := fill(tx); err != nil {
				return err
			}
			if tx.record.role == serverRole && !tx.isRemoved {
				a.applyMaintenance(tx)
			}
			usage := tx.record.getUsage()
			tx.setHead(tx.record.getOwner(), a.server.getDueTime(tx), usage.AssetBytes+usage.LogBytes)
			if tx.isDirty && !tx.isRemoved && !tx.record.summary.isUnfinishedFork {
				var activity clock.Instant
				if tx.getLastActivity() != nil {
					activity = tx.now
				}
				tx.updateSummary(&a.record.summary, &a.store.lists.ranker, activity)
				if len(tx.record.log.open) > 0 && tx.record.turn.since == 0 {
					tx.record.turn.since = tx.now
				}
				tx.record.runs.VisitChangedRanks(&a.record.runs, tx.putIndexKey)
			}
			return nil
		})
		if err != nil || !isExpired {
			return err
		}
	}
}

func fillNothing(*serverTransaction) error { return nil }

// handleCommit implements snapshotOwner.
func (a *serverActor) handleCommit(tx *serverTransaction, previous *serverRecord) {
	a.presence.isMarked = a.presence.isMarked && a.record.presence.isAttached
	change := quota.Usage{LogBytes: a.record.getUsage().LogBytes - previous.getUsage().LogBytes} // the rest was reserved
	if tx.isRemoved {
		change = previous.getUsage().Negate()
	}
	if change != (quota.Usage{}) {
		a.server.quota.Add(string(previous.getOwner()), change)
		a.server.quota.Add(allOwners, change)
	}
	if tx.isRemoved {
		a.attachments.detachAll(errNoDialog.Reason)
		a.uploads.stopAll()
	}
	if open := previous.log.open; len(open) > 0 && !tx.isRemoved && !a.record.log.isOpen(open[0]) {
		a.server.totals.Closed.Add(1)
		a.server.totals.Duration.Add(int64(max(0, tx.now.Sub(cmp.Or(previous.turn.since, tx.now)))))
	}
	a.turns.recordCommit(tx)
	a.attachments.advance(&a.record.log, tx.entries)
	for _, e := range tx.entries {
		a.progress.Drafts.Finish(e.Cursor, e.Target)
	}
	isHoldLifted, hasNewWatchers := previous.hold.Holder != 0 && a.record.hold.Holder == 0, !slices.Equal(previous.watchers, a.record.watchers)
	if len(tx.entries) > 0 || isHoldLifted || hasNewWatchers || tx.isRemoved || previous.summary.revision != a.record.summary.revision {
		a.server.bus.Publish(a.id, notice.Commit, nil)
	}
	if hasNewWatchers { // after the notice, which is for those of the previous head
		a.server.bus.SetRoute(a.id, a.record.watchers)
	}
}

// reload implements snapshotOwner.
func (a *serverActor) reload() error {
	latest, err := a.readLatest()
	if err != nil {
		return err
	}
	knownTail, isIntact := a.record.log.tail, latest.exists()
	if isIntact && knownTail.Seq >= latest.record.log.base.Seq && knownTail.Seq > 0 {
		if isIntact, err = latest.contains(knownTail); err != nil {
			return err
		}
	}
	if latest.exists() && latest.record.succession != a.record.succession { // the clients must learn of the new key before its entries
		for len(a.attachments) > 0 {
			a.attachments.detach(a.attachments[0], "the server has rotated its key", actionResume)
		}
	}
	if latest.version != a.version {
		a.turns.forgetCommits()
	}
	a.version, a.record, a.isLoaded = latest.version, latest.record, true
	a.server.bus.SetRoute(a.id, a.record.watchers)
	a.turns.newInput = nil // a restore may have replaced it
	if !isIntact && a.exists() {
		a.attachments.closeConnections(ErrRolledBack) // only that stops the lost entries that are still in flight
	}
	if !isIntact {
		a.attachments.detachAll("the server's log has changed")
	}
	if a.turns.current == nil {
		a.removeCommittedDrafts(knownTail.Seq)
	}
	a.attachments.advance(&a.record.log, nil)
	return nil
}

func (s *Server) handleNotice(n notice.Notice) {
	switch n.Kind {
	case notice.Commit:
		s.dialogs.Notify(n.Dialog, (*serverActor).invalidate)
	case notice.Frame:
		if frame, ok := datagram.Parse(n.Payload); ok {
			s.frames.Publish(n.Dialog, frame)
		}
	case notice.Subscribe:
		s.dialogs.Notify(n.Dialog, func(a *serverActor) {
			if a.turns.current != nil {
				a.progress.HandleSubscribe(s.bus, n)
			}
		})
	case notice.Fragment:
		s.dialogs.Notify(n.Dialog, func(a *serverActor) { a.handleRemoteFragment(n.Payload) })
	}
}

// needsNotices reports whether this server must learn at once what others do in the dialog.
func (a *serverActor) needsNotices(record *serverRecord) bool {
	return len(a.attachments) > 0 || len(a.feeds) > 0 || a.frameReaderCount > 0 || len(a.parked) > 0 || a.turns.ownsLease(record.turn.lease)
}

// updateWatchers makes the head say whether this server needs the dialog's notices, unless it says so already.
func (a *serverActor) updateWatchers(tx *serverTransaction, isWatching bool) {
	// The list is the snapshot's, so that maintenance does not undo an attachment that tx is about to make.
	if due := a.server.bus.GetUpdateTime(a.record.watchers, isWatching, tx.now); due != 0 && due <= tx.now {
		tx.record.watchers = a.server.bus.Update(a.record.watchers, isWatching, tx.now)
		tx.markDirty()
	}
}

// applyMaintenance adds to tx whatever time has made due.
func (a *serverActor) applyMaintenance(tx *serverTransaction) {
	a.presence.maintain(tx, len(a.attachments) > 0, a.server)
	a.hold.maintain(tx)
	if !a.isClosed {
		a.turns.maintainLease(tx, a.mayRunTurns)
		a.maintainOrphans(tx)
		a.maintainCallbacks(tx)
	}
	if tx.isDirty { // a read must succeed on a store that cannot commit
		a.updateWatchers(tx, a.needsNotices(&tx.record))
	}
}

// fillWatcherUpdate has tx written if the list of watchers is out of date, which applyMaintenance then corrects.
func (a *serverActor) fillWatcherUpdate(tx *serverTransaction) error {
	if due := a.getWatcherUpdateTime(tx.now); a.exists() && due != 0 && due <= tx.now {
		tx.markDirty()
	}
	return nil
}

func (a *serverActor) getWatcherUpdateTime(now clock.Instant) clock.Instant {
	return a.server.bus.GetUpdateTime(a.record.watchers, a.needsNotices(&a.record), now)
}

// getNextMaintenanceTime returns when applyMaintenance will have something to do, or 0 for never.
func (a *serverActor) getNextMaintenanceTime(now clock.Instant) clock.Instant {
	if !a.isLoaded && (a.isBusy() || a.presence.isMarked) {
		return now
	}
	if !a.isLoaded || !a.exists() {
		return 0
	}
	return clock.Earliest(
		a.presence.getNextTime(&a.record, now, len(a.attachments) > 0),
		a.hold.getNextTime(a.record.hold, now, len(a.parked) > 0),
		a.turns.getLeaseTime(&a.record, now, a.mayRunTurns),
		a.record.orphansDue,
		a.getWakeTime(&a.record, now),
		a.getCallbackTime(&a.record, now),
		a.getWatcherUpdateTime(now),
	)
}

// runMaintenance does the maintenance that no operation has carried along.
func (a *serverActor) runMaintenance() {
	if err := a.update(func(tx *serverTransaction) error { return cmp.Or(a.startDueTurns(tx), a.fillWatcherUpdate(tx)) }); err != nil {
		if !isStoreError(err) {
			_ = a.update(a.fillWatcherUpdate) // a timer that cannot fire must not stop the leases
		}
		a.server.logger.reportError(err)
		a.retryAt = time.Now().Add(maintenanceRetryDelay)
	}
}

func (a *serverActor) handleDueTime() {
	if a.turns.slot != slotQueued {
		a.runMaintenance()
	}
}

func (a *serverActor) handleSlotGranted() { a.turns.transition(slotGranted, nil) }

// mayRunTurns reports whether this server's agent is the dialog's.
func (a *serverActor) mayRunTurns() bool {
	return len(a.attachments) > 0 || a.server.servesURI(a.record.uri)
}

func (a *serverActor) isBusy() bool {
	return len(a.attachments) > 0 || len(a.parked) > 0 || len(a.waiters)+len(a.feeds) > 0 || a.frameReaderCount > 0 || a.turns.isBusy() || len(a.uploads) > 0
}

// Reconcile implements mailbox.Actor.
func (a *serverActor) Reconcile() (version uint64, stay bool) {
	if a.isClosed {
		return 0, false
	}
	now := a.store.getTime()
	if next := a.getNextMaintenanceTime(now); next != 0 && next <= now && time.Until(a.retryAt) <= 0 {
		a.runMaintenance()
	}
	a.submitParked()
	if a.isLoaded {
		a.turns.supervise(&a.snapshot)
		a.turns.reportQueuedInputs(&a.record)
		a.progress.FollowLease(a.record.turn.lease.Holder)
		a.attachments.reportQueuedInput(a.turns.getQueuedInput(&a.record))
		a.attachments.reportMetadata(&a.record)
		a.waiters.Check(a)
		a.feeds.publishChanges(&a.snapshot, a.progress.Drafts)
	}
	if !a.isBusy() {
		a.timer.Stop()
		a.server.bus.RemoveRoute(a.id)
		a.openTurns.set(&a.server.openTurnCounts, a.record.getQuotaOwner(), 0)
		return 0, false
	}
	a.openTurns.set(&a.server.openTurnCounts, a.record.getQuotaOwner(), len(a.record.log.open))
	localNow := time.Now()
	a.maintenanceTime = time.Time{}
	if next := a.getNextMaintenanceTime(now); next != 0 {
		a.maintenanceTime = clock.LaterTime(localNow.Add(next.Sub(now)), a.retryAt)
	}
	if deadline := clock.EarlierTime(a.sendProgress(localNow), a.maintenanceTime); !deadline.IsZero() {
		a.timer.Set(localNow, deadline, a)
	}
	return a.version, true
}

// shutDown is the actor's last job. It gives up its lease and its hold. A dialog
// that is attached stays marked so, and its TTL runs from the next start of a server.
func (a *serverActor) shutDown() {
	a.isClosed = true
	a.timer.Stop()
	for _, op := range a.parked {
		op.finish(a, errDraining)
	}
	a.parked = nil
	leaseID, holder := a.turns.abandon(), a.hold.getHolder(a.record.hold)
	if leaseID == 0 && holder == nil {
		return
	}
	err := a.update(func(tx *serverTransaction) error {
		if leaseID != 0 && tx.record.turn.lease.Holder == leaseID {
			releaseLease(tx)
		}
		if holder != nil {
			liftHold(tx, holder.conn.id)
		}
		return nil
	})
	if err != nil && leaseID != 0 {
		a.server.logger.Warn("a turn could not be released; it runs again when its lease ends", "dialog", a.id, "error", err)
	}
}

// An openTurnCount is a dialog's share of its owner's open turns.
type openTurnCount struct {
	owner Identity
	count int
}

func (c *openTurnCount) set(counter *quota.Counter[Identity], owner Identity, count int) {
	if c.count == 0 {
		c.owner = owner
	}
	if count != c.count {
		counter.Add(c.owner, count-c.count)
		c.count = count
	}
}

var errHeld = errors.New("acp: the dialog is held for another connection")

// A holdTracker renews the hold of a client that was told to rebase: nobody else appends until it has tried again.
// Without that, an agent that appends faster than the round trip would starve the client.
type holdTracker struct {
	holder       *attachment
	terms        lease.Hold
	checkedUntil clock.Instant // the end of the hold, when its renewal was last considered
}

// checkHold returns errHeld if a requester has to wait.
func checkHold(tx *serverTransaction, requester uint64) error {
	if tx.record.hold.Excludes(requester, tx.now) {
		return errHeld
	}
	return nil
}

// liftHold ends the hold of a connection, if it has one.
func liftHold(tx *serverTransaction, connID uint64) {
	if tx.record.hold.Holder == connID {
		tx.record.hold = lease.Lease{}
		tx.markDirty()
	}
}

// getHolder returns the attachment that has the stored hold, or nil if it is none of ours.
func (h *holdTracker) getHolder(hold lease.Lease) *attachment {
	if h.holder != nil && h.holder.conn.id == hold.Holder {
		return h.holder
	}
	return nil
}

func (h *holdTracker) grant(tx *serverTransaction, holder *attachment) {
	if time.Since(holder.lastHoldExpiryTime.Load()) >= T2 {
		if h.holder != holder {
			h.holder = nil // an earlier attachment of the connection must not end the new hold
		}
		tx.record.hold = lease.Lease{Holder: holder.conn.id, Until: tx.now.Add(T1)}
		tx.markDirty()
		tx.afterCommit(func() { h.holder, h.terms = holder, lease.Hold{Timeout: T1, Deadline: tx.now.Add(T2)} })
	}
}

func (h *holdTracker) maintain(tx *serverTransaction) {
	hold := &tx.record.hold
	switch holder := h.getHolder(*hold); {
	case holder == nil:
		if tx.now >= hold.Until || hold.IsImplausible(tx.now) {
			*hold = lease.Lease{}
		}
	case holder.isDetached || hold.IsImplausible(tx.now):
		liftHold(tx, holder.conn.id)
	case tx.now >= hold.Until.Add(-lease.HoldMargin):
		checked := hold.Until
		tx.afterCommit(func() { h.checkedUntil = checked })
		idle := min(time.Since(clock.LaterTime(holder.conn.lastLogReceiveTime.Load(), holder.getLastProgressTime())), T2)
		if until := h.terms.Renew(hold.Until, tx.now, idle); until != hold.Until {
			hold.Until = until
			tx.markDirty()
		} else if tx.now >= hold.Until {
			tx.afterCommit(holder.lastHoldExpiryTime.SetNow)
			liftHold(tx, holder.conn.id)
		}
	}
}

func (h *holdTracker) getNextTime(hold lease.Lease, now clock.Instant, hasParked bool) clock.Instant {
	switch holder := h.getHolder(hold); {
	case holder != nil && (holder.isDetached || hold.IsImplausible(now)):
		return now
	case holder != nil && h.checkedUntil != hold.Until:
		return hold.Until.Add(-lease.HoldMargin)
	case holder != nil || hasParked && now < hold.Until:
		return min(hold.Until, now.Add(T1))
	}
	return 0
}
