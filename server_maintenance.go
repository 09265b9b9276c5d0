package acp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/disconnect"
	"github.com/acp/acp/internal/lease"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/wait"
)

// The work that any server of a store does in the background: expiry, recovery after a jump of the clock, applying
// disconnections, and what follows a closed turn until it succeeds, which is calling OnTurnClosed and terminating orphaned children.

// getDueTime returns when some server must next look at the dialog.
func (s *Server) getDueTime(tx *serverTransaction) clock.Instant {
	record := &tx.record
	if due := record.callbacks.due; !record.hasAgentTurn() && due != 0 { // a clock that is ahead must not postpone them
		return min(record.getBackgroundTime(), s.clock.GetEarliest(tx.now).Add(max(0, due.Sub(tx.now))))
	} else if !record.hasAgentTurn() && preventsExpiry(record) {
		return record.getBackgroundTime()
	} else if len(record.log.open) == 0 {
		return clock.Earliest(s.getExpiryTime(record), record.orphansDue)
	}
	earliest := s.clock.GetEarliest(tx.now) // a clock that is ahead must not postpone the turn
	if record.turn.lease.Holder == 0 {
		return min(tx.now, earliest)
	}
	return min(record.turn.lease.Until, earliest.Add(lease.TurnDuration))
}

// getDefaultTTL returns the Session-TTL of a dialog that asks for none. A person expects to find a conversation again after a holiday.
func (s *Server) getDefaultTTL(account Account) time.Duration {
	if account.IsZero() {
		return DefaultTTL
	}
	return s.opts.Limits.TTL
}

// getExpiryTime returns when Session-TTL runs out. For a dialog that was attached when
// a server died, it runs from the start of this one.
func (s *Server) getExpiryTime(record *serverRecord) clock.Instant {
	if record.presence.isAttached {
		return max(record.presence.ttlStart, s.startTime).Add(record.ttl)
	}
	return record.presence.ttlStart.Add(record.ttl)
}

// preventsExpiry reports whether a dialog has an open turn, or a timer, a deadline or a callback ahead.
func preventsExpiry(record *serverRecord) bool {
	return len(record.log.open) > 0 || record.runs.GetDueTime() != 0 || record.callbacks.due != 0
}

// isExpired reports whether a dialog may be purged. A jump of the clock
// purges nothing until it has lasted, and neither does a clock that may have been wrong since the start.
func (s *Server) isExpired(record *serverRecord, now clock.Instant) bool {
	expiry := s.getExpiryTime(record)
	if now < expiry || preventsExpiry(record) {
		return false
	}
	if expiry <= s.startTime {
		expiry = s.startTime.Add(min(clock.ConfirmationPeriod, record.ttl/8))
	}
	earliest, _ := s.clock.ReadBounds()
	return earliest >= expiry
}

// needsMaintenance reports whether a head that is due needs an actor. That is not so while its expiry is unconfirmed.
func (s *Server) needsMaintenance(head Head) bool {
	var record serverRecord
	if decodeHead(head, &record) != nil || len(record.log.open) > 0 || record.getBackgroundTime() != 0 {
		return true
	}
	now := s.store.getTime()
	return s.isExpired(&record, now) || s.getExpiryTime(&record) > now
}

// presence keeps Session-TTL from running while a client is attached.
type presence struct {
	isMarked bool // this server has marked the dialog as attached
}

func getHeartbeatInterval(record *serverRecord) time.Duration { return min(record.ttl/8, time.Hour) }

// markAttached postpones the start of Session-TTL by two heartbeats.
func markAttached(tx *serverTransaction) {
	record := &tx.record
	if interval := getHeartbeatInterval(record); !record.presence.isAttached || record.presence.ttlStart <= tx.now.Add(interval) {
		record.presence.ttlStart, record.presence.isAttached = tx.now.Add(2*interval), true
		tx.markDurable()
	}
}

// restartTTL is for activity that need not come from an attached connection.
func restartTTL(tx *serverTransaction) {
	if tx.record.presence.ttlStart < tx.now {
		tx.record.presence.ttlStart = tx.now
		tx.markDurable()
	}
}

func (p *presence) maintain(tx *serverTransaction, hasAttachments bool, server *Server) {
	switch record := &tx.record; {
	case hasAttachments:
		markAttached(tx)
	case p.isMarked:
		_, latest := server.clock.ReadBounds() // a clock that has gone back must not shorten the TTL
		record.presence.ttlStart, record.presence.isAttached = latest, false
		tx.markDirty()
	case record.presence.isAttached && tx.now >= record.presence.ttlStart.Add(record.ttl): // the server that marked it has died
		record.presence.ttlStart, record.presence.isAttached = max(record.presence.ttlStart, server.startTime), false
		tx.markDirty()
	}
}

func (p *presence) getNextTime(record *serverRecord, now clock.Instant, hasAttachments bool) clock.Instant {
	switch {
	case hasAttachments && record.presence.isAttached:
		return record.presence.ttlStart.Add(-getHeartbeatInterval(record))
	case hasAttachments || p.isMarked:
		return now
	}
	return 0
}

func (s *Server) handleClockJump(step time.Duration) {
	s.logger.Warn("the store's clock has jumped; expiry ignores that until it has lasted", "step", step, "period", clock.ConfirmationPeriod)
	if step < 0 {
		select {
		case s.clockWentBack <- struct{}{}:
		default:
		}
	}
}

// monitorClock samples the store's clock, and recovers the turns that a jump back delays: at the start,
// after each such jump, and every T2, since a restore can bring back times from a clock that was ahead.
func (s *Server) monitorClock() {
	ticker := time.NewTicker(sweepInterval)
	defer ticker.Stop()
	for lastRecovery := (time.Time{}); ; {
		if time.Since(lastRecovery) >= T2 && s.recoverFutureTurns() {
			lastRecovery = time.Now()
		}
		select {
		case <-ticker.C:
			s.clock.ReadBounds()
		case <-s.clockWentBack:
			lastRecovery = time.Time{}
		case <-s.ctx.Done():
			return
		}
	}
}

// recoverFutureTurns wakes the dialogs with an open turn or a callback that are due later than any lease allows, and reports whether the store answered.
// They were due within seconds when the clock went back, so they come early in the order of Head.Due.
func (s *Server) recoverFutureTurns() bool {
	const maxIdleHeads, maxStep = 64, 100 * 365 * 24 * time.Hour
	now, idleCount := s.store.getTime(), 0
	for head, err := range s.store.List(s.ctx, Filter{DueBy: now.Add(maxStep).Time()}) {
		if err != nil {
			return false
		}
		var record serverRecord
		switch due := clock.FromTime(head.Due); {
		case due <= now: // the sweep has it
		case decodeHead(head, &record) != nil || len(record.log.open) == 0 && record.callbacks.from == 0:
			idleCount++
		case len(record.log.open) > 0 && (lease.Lease{Until: due}).IsImplausible(now), record.callbacks.isImplausible(now):
			idleCount = 0
			s.dialogs.Post(head.ID, (*serverActor).handleDueTime)
		}
		if idleCount == maxIdleHeads {
			break
		}
	}
	return true
}

// pollDisconnections keeps the cache current until the server stops.
func (s *Server) pollDisconnections() {
	for interval := time.Duration(0); wait.For(s.ctx, interval); interval = pollInterval {
		if err := s.refreshDisconnections(); errors.Is(err, ErrDamaged) { // other failures of the store are reported elsewhere
			s.logger.reportError(err)
		}
	}
}

// refreshDisconnections reads and applies the new ones.
func (s *Server) refreshDisconnections() error {
	cache := &s.disconnections
	_, err, _ := cache.refreshing.Do("", func() (any, error) {
		records, hasChanged, err := cache.reader.ReadNew(s.ctx, disconnectionStorage{s.store})
		if hasChanged {
			cache.Add(records, s.store.getTime())
			s.revokeAccess(records)
		}
		if err == nil {
			cache.lastRefreshTime.SetNow()
		}
		return nil, wrapDisconnectionError(err)
	})
	return err
}

// revokeAccess closes the connections of the devices that are disconnected, and ends the attachments of the owners.
func (s *Server) revokeAccess(records []disconnect.Record) {
	ids := map[Identity]bool{}
	for _, record := range records {
		ids[Identity(record.ID)] = true
	}
	s.mu.Lock()
	conns := slices.Collect(maps.Keys(s.conns))
	s.mu.Unlock()
	for _, c := range conns {
		if ids[c.credential.getIdentity()] {
			c.close(errDisconnected)
		}
		for _, a := range c.attachments.List() { // the connection may serve other accounts too
			admitted := a.getAdmission()
			if refusal := asRefusal(s.disconnections.check(&admitted)); refusal != nil {
				a.revoke(refusal)
			}
		}
	}
}

// A ClosedTurn is the argument of [ServerOptions.OnTurnClosed].
type ClosedTurn struct {
	Dialog ADID
	// Entry has closed the turn: a reply, an [Abort], or an entry that lists waits. A repeated call has the same Hash.
	Entry Entry
	// IsAttached says that a device is attached, and so gets the entry. After another server has crashed, its devices count for up to two hours.
	IsAttached bool
}

const (
	// A server has the callbacks of a dialog for callbackLease, and stops making them after callbackTimeout.
	callbackLease   = 30 * time.Second
	callbackTimeout = 20 * time.Second
	// The delay after a failure doubles from minCallbackDelay to maxCallbackDelay, so maxCallbackFailures take about a day.
	minCallbackDelay    = time.Second
	maxCallbackDelay    = 5 * time.Minute
	maxCallbackFailures = 400
	// maxCallbackDialogs is for how many dialogs a server makes callbacks at once.
	maxCallbackDialogs = 1024
)

// getCallbackTime returns when maintainCallbacks will have something to do, or 0 for never.
func (a *serverActor) getCallbackTime(record *serverRecord, now clock.Instant) clock.Instant {
	switch {
	case record.callbacks.from == 0 || !a.mayRunTurns():
		return 0
	case record.callbacks.isImplausible(now):
		return now
	}
	return record.callbacks.due
}

// isImplausible reports whether q is due later than any delay allows, because the clock has gone back.
func (q callbackQueue) isImplausible(now clock.Instant) bool {
	return q.due > now.Add(maxCallbackDelay+callbackLease)
}

// maintainCallbacks takes the callbacks that are due, and has them made once that has committed.
func (a *serverActor) maintainCallbacks(tx *serverTransaction) {
	s, record := a.server, &tx.record
	if due := a.getCallbackTime(record, tx.now); due == 0 || due > tx.now {
		return
	}
	tx.markDirty()
	if s.callbackCount.Load() >= maxCallbackDialogs {
		record.callbacks.due = tx.now.Add(minCallbackDelay)
		return
	}
	record.callbacks.due = tx.now.Add(callbackLease)
	markTime := record.presence.ttlStart.Add(-2 * getHeartbeatInterval(record))
	isAttachedElsewhere := record.presence.isAttached && record.presence.ttlStart > tx.now && markTime >= s.startTime
	id, taken, tail, isAttached := a.id, record.callbacks, record.log.tail, len(a.attachments) > 0 || isAttachedElsewhere
	tx.afterCommit(func() {
		s.callbackCount.Add(1)
		s.startWorker(func() {
			defer s.callbackCount.Add(-1)
			next, err := s.runCallbacks(ClosedTurn{Dialog: id, IsAttached: isAttached}, Range{From: taken.from, To: tail.Seq})
			s.finishCallbacks(id, taken, next, err)
		})
	})
}

// runCallbacks calls OnTurnClosed for the closing entries in a range, and returns the Sequence from which that remains to be done.
func (s *Server) runCallbacks(closed ClosedTurn, r Range) (next uint64, err error) {
	ctx, cancel := context.WithTimeout(s.ctx, callbackTimeout)
	defer cancel()
	next = r.From
	for e, err := range s.store.listEntries(ctx, closed.Dialog, r) {
		if err == nil && e.Target != 0 {
			closed.Entry = e.cloneForUser(0)
			err = s.callOnTurnClosed(ctx, closed)
		}
		if err != nil {
			return next, err
		}
		next = e.Seq + 1
	}
	return r.To + 1, nil
}

// callOnTurnClosed waits for one call until ctx ends, so that a callback that hangs cannot keep the server from stopping.
func (s *Server) callOnTurnClosed(ctx context.Context, closed ClosedTurn) error {
	if s.opts.OnTurnClosed == nil {
		return errors.New("another server on this store has set ServerOptions.OnTurnClosed, and this one has not")
	}
	result := make(chan error, 1)
	go func() {
		defer func() {
			if p := recover(); p != nil {
				result <- fmt.Errorf("panic: %v\n%s", p, debug.Stack())
			}
		}()
		result <- s.opts.OnTurnClosed(ctx, closed)
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// finishCallbacks stores how far the calls have got, unless another server has taken them since. If this fails, they are repeated.
func (s *Server) finishCallbacks(id ADID, taken callbackQueue, next uint64, failure error) {
	queue, delay := callbackQueue{from: next}, time.Duration(0)
	if failure != nil && s.ctx.Err() == nil {
		if next == taken.from {
			queue.failures = taken.failures
		}
		delay = backoff.ComputeDelayFrom(minCallbackDelay, queue.failures, maxCallbackDelay)
		queue.failures++
		s.logger.Warn("OnTurnClosed has failed", "dialog", id, "entry", next, "failures", queue.failures, "error", failure)
	}
	if queue.failures >= maxCallbackFailures {
		s.logger.Error("OnTurnClosed is not called again for an entry", "dialog", id, "entry", next)
		queue = callbackQueue{from: next + 1}
		if s.opts.OnTurnClosed == nil { // no server has it any more, and a day for each entry would hold up Discard and expiry without end
			queue.from = math.MaxUint64
		}
	}
	_ = s.Dialog(id).update(s.ctx, func(_ *serverActor, tx *serverTransaction) error {
		if record := &tx.record; record.callbacks == taken {
			record.callbacks, queue.due = callbackQueue{}, tx.now.Add(delay)
			if queue.from <= record.log.tail.Seq {
				record.callbacks = queue
			}
			tx.markDirty()
		}
		return nil
	})
}

const (
	// childItems, after the prefix of a turn's items, starts the key of a childRecord.
	childItems = "child/"
	// An orphan is a child whose turn was aborted while no attempt watched it. The time between
	// attempts to terminate one grows with the age of the last entry, within these bounds.
	minOrphanInterval  = T1
	maxOrphanInterval  = 5 * time.Minute
	maxDelegateClients = 64
)

// A childRecord locates a child dialog.
type childRecord struct {
	id      ADID
	address string
}

// Code implements codec.Value.
func (r *childRecord) Code(c *codec.Codec) {
	c.Fixed(r.id[:])
	c.Text(&r.address)
}

// A delegate is a registered client.
type delegate interface {
	terminateChild(context.Context, childRecord) error
	isStopped() bool
}

type delegateSet struct {
	mu      sync.Mutex
	clients []delegate // never changed in place
}

// terminate ends a child through whichever client owns it, and reports whether no further attempt is needed.
func (d *delegateSet) terminate(ctx context.Context, child childRecord) bool {
	d.mu.Lock()
	clients := d.clients
	d.mu.Unlock()
	finished := len(clients) > 0
	for _, c := range slices.Backward(clients) {
		ctx, cancel := context.WithTimeout(ctx, T1)
		err := c.terminateChild(ctx, child)
		cancel()
		if err == nil {
			return true
		}
		finished = finished && errors.Is(err, ErrNotFound)
	}
	return finished
}

// watchChild says whether this attempt passes a cancel on to a child by itself.
func (t *Turn) watchChild(id ADID, isWatched bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.children = slices.DeleteFunc(t.children, func(other ADID) bool { return other == id })
	if isWatched {
		t.children = append(t.children, id)
	}
}

// isWatching reports whether the attempt t, which may be nil, passes a cancel on to a child by itself.
func (t *Turn) isWatching(id ADID) bool {
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Contains(t.children, id)
}

// parseOrphan reads an item of a turn, and reports whether it is a child that no attempt here watches.
func (a *serverActor) parseOrphan(item Item) (child childRecord, isOrphan bool) {
	if path := strings.SplitN(item.Key, "/", 3); !strings.HasPrefix(item.Key, orphanItems) && !strings.HasPrefix(path[2], childItems) {
		return child, false
	}
	if err := decodeItem(a.id, item, &child); err != nil {
		a.server.logger.reportError(err) // a damaged record must not keep a turn open, or a dialog stored
		return child, false
	}
	return child, !a.turns.current.isWatching(child.id)
}

// keepOrphan stores the child in an item of an aborted turn, if it is an orphan.
func (a *serverActor) keepOrphan(tx *serverTransaction, item Item) {
	if child, isOrphan := a.parseOrphan(item); isOrphan {
		tx.putItem(orphanItems+child.id.String(), &child)
		tx.record.orphansDue = tx.now
	}
}

func (a *serverActor) listOrphans(prefix string) (orphans []childRecord, err error) {
	for item, err := range a.store.listItems(a.id, prefix) {
		if err != nil {
			return nil, err
		}
		if child, isOrphan := a.parseOrphan(item); isOrphan {
			orphans = append(orphans, child)
		}
	}
	return orphans, nil
}

// maintainOrphans starts an attempt to terminate the orphans when that is due, and schedules the next.
func (a *serverActor) maintainOrphans(tx *serverTransaction) {
	record := &tx.record
	if record.orphansDue == 0 || tx.now < record.orphansDue || len(tx.entries) > 0 { // a write with entries may add orphans
		return
	}
	orphans, err := a.listOrphans(orphanItems)
	record.orphansDue = tx.now.Add(min(max(tx.now.Sub(record.updated)/4, minOrphanInterval), maxOrphanInterval))
	if err == nil && len(orphans) == 0 {
		record.orphansDue = 0
	}
	tx.markDirty()
	tx.afterCommit(func() { a.server.terminateOrphans(a.id, orphans, 0) })
}

// terminateChildrenAfterDelete has the orphans terminated from memory, as their records go with the dialog.
func (a *serverActor) terminateChildrenAfterDelete(tx *serverTransaction) error {
	for prefix, mayExist := range map[string]bool{runs.RunItems: tx.record.hasTurnItems || len(tx.record.runs.Runs) > 0, orphanItems: tx.record.orphansDue != 0} {
		if !mayExist {
			continue
		}
		orphans, err := a.listOrphans(prefix)
		if err != nil {
			return err
		}
		tx.afterCommit(func() { a.server.terminateOrphans(a.id, orphans, time.Hour) })
	}
	return nil
}

// terminateOrphans tries for a duration, and at least once, to terminate children and remove their records.
func (s *Server) terminateOrphans(parent ADID, orphans []childRecord, duration time.Duration) {
	for _, child := range orphans {
		s.startWorker(func() {
			for deadline := time.Now().Add(duration); !s.delegates.terminate(s.ctx, child); {
				if !time.Now().Before(deadline) || !wait.For(s.ctx, minOrphanInterval) {
					return
				}
			}
			_ = s.Dialog(parent).update(s.ctx, func(_ *serverActor, tx *serverTransaction) error { // if this fails, the next attempt repeats it
				tx.deleteItem(orphanItems + child.id.String())
				return nil
			})
		})
	}
}
