package acp

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"slices"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wirejson"
)

// What a replica stores until the server has it: events, cancels, the end of the dialog and metadata updates.

const (
	// maxPendingEvents and maxPendingBytes bound the events of one dialog that are not yet in the log.
	maxPendingEvents = 10_000
	maxPendingBytes  = 256 << 20
	// firstOrder leaves numbers free on both sides: rolled back entries return to the front.
	firstOrder = 1 << 52
)

// A pendingEvent is an event of this device that is not in the replica. It has no position in the log yet.
type pendingEvent struct {
	storedEntry    // lowestSeq is 0 as long as it cannot have been sent
	order          uint64
	traceParent    string
	isWithdrawn    bool // the application has cancelled it, but it may have been sent
	needsSignature bool // the client that queued it signs

	// submissionID names the one call that has sent a keyed event, and so may withdraw it when its caller stops waiting.
	// It is 0 once a second call has sent it, in any process.
	submissionID uint64

	// failure, once set, takes it out of the queue. It stays stored until the application has been told.
	// A withdrawn one stays until the tail has passed failureSeq, in case an APPEND was still in flight.
	failure    error
	failureSeq uint64

	// These are not stored.
	isReported       bool   // to the subscribers in this process
	assetWaitVersion uint64 // the version at which it was found to wait for an asset
}

// localFailures are stored by their index, and a refusal by its status.
var localFailures = [...]error{nil, ErrWithdrawn, ErrOutcomeUnknown, ErrRolledBack}

// Code implements codec.Value.
func (p *pendingEvent) Code(c *codec.Codec) {
	failure := Error{Status: slices.Index(localFailures[:], p.failure)}
	if refusal, ok := errors.AsType[*Error](p.failure); ok {
		failure = *refusal
	}
	codeEntry(c, &p.Entry, &p.lowestSeq)
	c.Number(&p.order)
	c.Text(&p.traceParent)
	c.Bool(&p.isWithdrawn)
	c.Number(&p.failureSeq)
	c.Number(&failure.Status)
	c.Text(&failure.Reason)
	c.Bool(&p.needsSignature)
	c.Number(&p.submissionID)
	if c.IsReading() && uint(failure.Status) < uint(len(localFailures)) {
		p.failure = localFailures[failure.Status]
	} else if c.IsReading() {
		p.failure = &Error{failure.Status, failure.Reason}
	}
}

// formatItemKey returns the order as 14 hexadecimal digits, so that items sort by it.
func (p *pendingEvent) formatItemKey() string {
	var order [8]byte
	binary.BigEndian.PutUint64(order[:], p.order)
	return string(hex.AppendEncode(append(make([]byte, 0, 16), pendingItems...), order[1:]))
}

// toRefusal returns the event that reports a failure, or nil if the application withdrew p.
func (p *pendingEvent) toRefusal() Event {
	if errors.Is(p.failure, ErrWithdrawn) {
		return nil
	}
	return Refusal{Cursor: p.Cursor, Content: p.getContent(), Err: p.failure}
}

// A sendQueue is a dialog's pending events. Each change to it goes into the same transaction as its cause.
type sendQueue struct {
	pending     []*pendingEvent // in order
	failed      []*pendingEvent
	front, back uint64 // the orders in use lie in [front, back)
	bodyBytes   int
}

func newSendQueue() sendQueue { return sendQueue{front: firstOrder, back: firstOrder} }

func readSendQueue(store *storage, id ADID) (sendQueue, error) {
	q := newSendQueue()
	for item, err := range store.listItems(id, pendingItems) {
		p := new(pendingEvent)
		if err == nil {
			err = decodeItem(id, item, p)
		}
		if err != nil {
			return q, err
		}
		q.front, q.back, q.bodyBytes = min(q.front, p.order), max(q.back, p.order+1), q.bodyBytes+len(p.Body)
		if p.failure == nil {
			q.pending = append(q.pending, p)
		} else {
			q.failed = append(q.failed, p)
		}
	}
	return q, nil
}

// copyReported keeps what is known only in memory.
func (q *sendQueue) copyReported(old *sendQueue) {
	for _, p := range q.failed {
		previous := old.find(p.Cursor)
		p.isReported = previous != nil && previous.isReported
	}
}

func (q *sendQueue) isEmpty() bool { return len(q.pending)+len(q.failed) == 0 }

func (q *sendQueue) find(cursor string) *pendingEvent {
	for _, list := range [...][]*pendingEvent{q.pending, q.failed} {
		for _, p := range list {
			if p.Cursor == cursor {
				return p
			}
		}
	}
	return nil
}

// findEvent returns the event that an APPEND carried, or a caller gave. Its key may have passed to another event since.
func (q *sendQueue) findEvent(e *Entry) *pendingEvent {
	if p := q.find(e.Cursor); p != nil && p.hasSameContent(e) {
		return p
	}
	return nil
}

func (q *sendQueue) save(tx *clientTransaction, p *pendingEvent) {
	tx.putItem(p.formatItemKey(), p)
	tx.markDurable()
}

func (q *sendQueue) push(tx *clientTransaction, p *pendingEvent) error {
	if len(q.pending)+len(q.failed) >= maxPendingEvents || q.bodyBytes > 0 && q.bodyBytes+len(p.Body) > maxPendingBytes {
		return newRefusal(StatusOverLimit, "a dialog may have %d events and %d bytes pending", maxPendingEvents, maxPendingBytes)
	}
	p.order, q.back, q.bodyBytes = q.back, q.back+1, q.bodyBytes+len(p.Body)
	q.pending = append(q.pending, p)
	q.save(tx, p)
	return nil
}

// requeue returns rolled back entries, given last first, to the front.
func (q *sendQueue) requeue(tx *clientTransaction, rolledBack []*pendingEvent) {
	var resent []*pendingEvent
	for _, p := range rolledBack {
		p.needsSignature = p.Signature != ""
		p.Entry = Entry{Type: p.Type, Timestamp: p.Timestamp, ContentType: p.ContentType, Body: p.Body, Cursor: p.Cursor}
		q.front, q.bodyBytes = q.front-1, q.bodyBytes+len(p.Body)
		p.order = q.front
		q.save(tx, p)
		if p.failure == nil {
			resent = append(resent, p)
		} else {
			q.failed = append(q.failed, p)
		}
	}
	slices.Reverse(resent)
	q.pending = append(resent, q.pending...)
}

func removeEvent(list []*pendingEvent, p *pendingEvent) []*pendingEvent {
	if len(list) > 1 && list[0] == p {
		list[0] = nil
		return list[1:]
	}
	return slices.DeleteFunc(list, func(other *pendingEvent) bool { return other == p })
}

func (q *sendQueue) remove(tx *clientTransaction, p *pendingEvent) {
	if p.failure == nil {
		q.pending = removeEvent(q.pending, p)
	} else {
		q.failed = removeEvent(q.failed, p)
	}
	q.bodyBytes -= len(p.Body)
	tx.deleteItem(p.formatItemKey())
}

// fail takes p out of the queue, to be reported.
func (q *sendQueue) fail(tx *clientTransaction, p *pendingEvent, failure error) {
	q.pending, q.failed = removeEvent(q.pending, p), append(q.failed, p)
	p.failure, p.failureSeq = failure, tx.record.log.tail.Seq
	q.save(tx, p)
}

// removeCommitted removes the event that the entry e is, if any, and returns its lowest Sequence.
func (q *sendQueue) removeCommitted(tx *clientTransaction, e *Entry) (lowestSeq uint64) {
	if !tx.record.isOwnerDevice(e.Author) || e.Type != Input && e.Type != Meta {
		return 0
	}
	p := q.find(e.Cursor)
	switch {
	case p == nil:
		return 0
	case !p.hasSameContent(e):
		if p.failure == nil {
			q.fail(tx, p, newKeyReusedError(e))
		}
		return 0
	case p.isWithdrawn && e.Type == Input:
		tx.record.queued.cancels = append(slices.Clip(tx.record.queued.cancels), e.Position())
	}
	q.remove(tx, p)
	return min(cmp.Or(p.lowestSeq, e.Seq), e.Seq)
}

// removeWithdrawn forgets the withdrawn events that can no longer be in flight.
func (q *sendQueue) removeWithdrawn(tx *clientTransaction) {
	for _, p := range slices.Clone(q.failed) {
		if errors.Is(p.failure, ErrWithdrawn) && p.failureSeq < tx.record.log.tail.Seq {
			q.remove(tx, p)
		}
	}
}

// markSendable records, in one write for all, that the pending events may be sent from a Sequence on.
func (q *sendQueue) markSendable(tx *clientTransaction, seq uint64) {
	for _, p := range q.pending {
		if p.lowestSeq == 0 || p.lowestSeq > seq {
			p.lowestSeq = seq
			q.save(tx, p)
		}
	}
}

// resubmitKeyed takes event as a repetition of the one with its key, and reports whether the replica or the queue has that.
// committed.Seq is 0 unless the replica has it.
func (q *sendQueue) resubmitKeyed(tx *clientTransaction, replica *snapshot[clientRecord], event *pendingEvent) (committed Entry, isKnown bool, err error) {
	e := event.Entry
	e.Author = tx.record.principal
	seq, err := replica.lookUpKey(&e)
	if err != nil {
		return Entry{}, false, err
	}
	if seq != 0 {
		committed, err = replica.readCommitted(e, seq)
		return committed, true, err
	}
	switch p := q.find(e.Cursor); {
	case p == nil:
		return Entry{}, false, nil
	case p.failure != nil:
		q.remove(tx, p) // this is the next try
		return Entry{}, false, nil
	case !p.hasSameContent(&e):
		return Entry{}, false, newKeyReusedError(&e)
	case p.isWithdrawn: // it is requested again before the withdrawal has taken effect
		p.isWithdrawn, p.submissionID = false, event.submissionID
		q.save(tx, p)
	case p.submissionID != 0:
		p.submissionID = 0
		q.save(tx, p)
	}
	return Entry{}, true, nil
}

// findAccepted reports whether an event is among the last entries of the replica, or in the queue where no other call
// can withdraw it. committed.Seq is 0 unless the replica has it.
func (q *sendQueue) findAccepted(replica *snapshot[clientRecord], event *pendingEvent) (committed Entry, isAccepted bool) {
	isSame := func(other *Entry) bool { return other.Cursor == event.Cursor && other.hasSameContent(&event.Entry) }
	switch p := q.find(event.Cursor); {
	case p == nil:
		found, _ := replica.findRecentEntry(0, isSame)
		return found, found.Seq != 0
	case event.Key() == "":
		return Entry{}, true
	default: // a failure or a withdrawal may be that of an earlier try
		return Entry{}, isSame(&p.Entry) && p.failure == nil && !p.isWithdrawn && (p.submissionID == 0 || p.submissionID == event.submissionID)
	}
}

// requestCancel stores the request to stop a turn, if it is open.
func requestCancel(tx *clientTransaction, input Position, drafts progress.Set) {
	if tx.record.log.isOpen(input.Seq) && !slices.Contains(tx.record.queued.cancels, input) {
		tx.record.queued.cancels = append(slices.Clip(tx.record.queued.cancels), input)
		saveShown(tx, input, drafts)
		tx.markDurable()
	}
}

func formatShownItem(input Position) string { return shownItems + input.Hash.String() }

// saveShown stores what has been shown of a turn that is being stopped, since a server that crashes loses it.
func saveShown(tx *clientTransaction, input Position, drafts progress.Set) {
	if shown := getShownContent(drafts, input.Seq); len(shown.Body) > 0 {
		tx.putItem(formatShownItem(input), (*storedContent)(&shown))
	}
}

// restoreShown adds to the Abort entry e what saveShown has stored, if e has less.
func (a *clientActor) restoreShown(tx *clientTransaction, e *Entry) error {
	e.shown = nil
	isCancelled := func(input Position) bool { return input.Seq == e.Target }
	if e.Type != Abort || tx.record.queued.ending != endingTerminate && !slices.ContainsFunc(tx.record.queued.cancels, isCancelled) {
		return nil
	}
	hash, isStored, err := a.record.log.getDigest(e.Target, a.readDigest)
	if !isStored {
		return err
	}
	key := formatShownItem(Position{e.Target, hash})
	var shown Content
	if found, err := a.store.readItem(a.id, key, (*storedContent)(&shown)); !found || err != nil {
		return err
	}
	if !bytes.HasPrefix(e.getShown().Body, shown.Body) {
		e.shown = &shown
	}
	tx.deleteItem(key)
	return nil
}

// removeCancels removes the cancel requests that match.
func removeCancels(tx *clientTransaction, matches func(Position) bool) {
	for _, input := range tx.record.queued.cancels {
		if matches(input) {
			tx.deleteItem(formatShownItem(input))
			tx.record.queued.cancels = slices.DeleteFunc(slices.Clone(tx.record.queued.cancels), func(other Position) bool { return other == input })
		}
	}
}

// removeResolvedRequests forgets what the entries in tx have made unnecessary.
func (a *clientActor) removeResolvedRequests(tx *clientTransaction) {
	removeCancels(tx, func(input Position) bool { return !tx.record.log.isOpen(input.Seq) })
	a.queue.removeWithdrawn(tx)
}

func (a *clientActor) requestTermination(reason string) error {
	return a.update(func(tx *clientTransaction) error {
		record := &tx.record
		if record.isDeleted() {
			return errDeleted
		}
		if record.log.terminated {
			return nil
		}
		if record.queued.ending == endingNone && len(record.log.open) > 0 && len(a.drafts) > 0 {
			input := record.log.open[0]
			hash, _, err := record.log.getDigest(input, a.readDigest)
			if err != nil {
				return err
			}
			saveShown(tx, Position{input, hash}, a.drafts)
		}
		record.queued.ending, record.queued.terminationReason = endingTerminate, syntax.FormatReason(reason)
		tx.markDurable()
		return nil
	})
}

// requestDeletion erases the replica, and leaves only the request for the server.
func (a *clientActor) requestDeletion() error {
	a.transfers.stopAll()
	a.detach()
	a.failure.resetRetry()
	return a.update(func(tx *clientTransaction) error {
		switch record := &tx.record; {
		case record.isDeleted():
			return nil
		case record.initiation == initiationUnsent:
			tx.removeDialog()
		default:
			*record = clientRecord{
				dialogRecord: record.dialogRecord, initiation: record.initiation, fingerprint: record.fingerprint, user: record.user,
				queued: queuedRequests{ending: endingDelete}, rollbacks: rollbackHistory{count: record.rollbacks.count},
			}
			record.log, record.summary = *NewLog(record.log.id), summary{}
			tx.purgeContents()
		}
		a.queue = newSendQueue()
		return nil
	})
}

func (a *clientActor) queueMetadataUpdate(tx *clientTransaction, update metadata.Update) error {
	record := &tx.record
	if record.isDeleted() || record.isExpired {
		return a.getGoneError()
	}
	updated, badValue := metadata.Apply(record.summary.metadata, update)
	pending, badUpdate := metadata.Merge(record.queued.metadataSync.pending, update)
	if err := cmp.Or(badValue, badUpdate); err != nil {
		return toMetadataRefusal(err)
	}
	if record.queued.metadataSync.pending == "" {
		record.queued.metadataSync.confirmed = record.summary.metadata
	}
	record.summary.metadata, record.queued.metadataSync.pending = updated, pending
	tx.afterCommit(func() { a.failure.updateRefusal = nil })
	tx.markDurable()
	return nil
}

func (a *clientActor) resolveMetadataUpdate(sent string, response *Message) error {
	state, refusal := parseState(response)
	if !response.isSuccess() {
		refusal = response.getRefusal()
	}
	return a.update(func(tx *clientTransaction) error {
		record := &tx.record
		if record.isDeleted() {
			return nil
		}
		if queued := record.queued.metadataSync; queued.pending == sent { // or else it is sent again, with what was added
			record.summary.metadata, record.queued.metadataSync = queued.confirmed, metadataSync{}
			tx.afterCommit(func() { a.failure.updateRefusal = refusal })
			tx.markDurable() // sent again after a power cut, it could undo a later update
		}
		if refusal == nil {
			adoptMetadata(tx, &state)
		}
		return nil
	})
}

// handleMetadataRequest takes an UPDATE, with which the server reports a change.
func (a *clientActor) handleMetadataRequest(m *Message) {
	if !a.alignment.isAttached() { // it may be for an earlier user of the connection; the response that attaches has the metadata
		return
	}
	if state, err := parseState(m); err != nil {
		a.fail(err, false)
	} else if err := a.storeMetadata(&state, false); err != nil {
		a.handleLocalError(err)
	}
}

// storeMetadata stores what the server has reported. mayBeStale is for a report that did not come in order with the others.
func (a *clientActor) storeMetadata(state *wirejson.State, mayBeStale bool) error {
	return a.update(func(tx *clientTransaction) error {
		if !tx.record.isDeleted() && (!mayBeStale || state.Revision > tx.record.summary.revision) {
			adoptMetadata(tx, state)
		}
		return nil
	})
}

func adoptMetadata(tx *clientTransaction, state *wirejson.State) {
	record, confirmed := &tx.record, state.EncodeMetadata()
	summary, queued := record.summary, record.queued.metadataSync
	summary.metadata, summary.revision = metadata.Overlay(confirmed, queued.pending), state.Revision
	if queued.pending != "" {
		queued.confirmed = confirmed
	}
	if summary != record.summary || queued != record.queued.metadataSync {
		record.summary, record.queued.metadataSync = summary, queued
		tx.markDirty()
	}
}

// reportMetadata tells the subscribers if the metadata is no longer what it was.
func (a *clientActor) reportMetadata(previous string) {
	if current := a.record.summary.metadata; current != previous {
		for _, s := range a.subscribers {
			s.notify(Metadata(metadata.Decode(current))) // each gets a map of its own
		}
	}
}

// getActivity returns the time of what tx adds to the replica, or 0.
// The entries of a replay count by their Timestamp, so that fetching an old dialog does not make it recent.
func (a *clientActor) getActivity(tx *clientTransaction) clock.Instant {
	e, previous := tx.getLastActivity(), &a.record
	switch {
	case tx.record.pendingCount > previous.pendingCount || e != nil && a.alignment.phase == phaseActive:
		return tx.now
	case e == nil:
		return 0
	}
	activity := min(max(clock.FromTime(e.Time()), 1), tx.now)
	if previous.log.tail == previous.log.base && previous.pendingCount == 0 { // its first entries
		return activity
	}
	return max(activity, previous.summary.activity)
}
