package acp

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/reconnect"
	"github.com/acp/acp/internal/wirejson"
)

// The requests that a client sends by itself, for what the application has stored, and how it matches their responses.

// A clientSession is one dialog's use of a link. It matches responses to requests, and belongs to the actor.
type clientSession struct {
	link   *link
	wireID ADID // under which the link knows the dialog
	conn   *clientConn

	cseq          uint64
	outstanding   []*clientRequest
	constraint    tokenConstraint // of the last request, for a SUSPEND after the replica has gone
	mayBeAttached bool            // a request has been sent
	isAwaiting    bool            // and counted by the link
}

func (s *clientSession) setAwaiting(isAwaiting bool) {
	if s.link == nil || s.isAwaiting == isAwaiting {
		return
	}
	s.isAwaiting = isAwaiting
	if isAwaiting {
		s.link.AddAwaiting(1)
	} else {
		s.link.AddAwaiting(-1)
	}
}

// join registers the dialog with the link for its address.
func (s *clientSession) join(pool *reconnect.Pool[Address, *clientConn], id ADID, record *clientRecord) error {
	l := pool.Acquire(record.getAddress())
	if other, ok := l.RegisterDialog(record.log.id, id); !ok {
		pool.Release(l)
		return newRefusal(StatusConflict, "this client already has the dialog open as %s", ADID(other))
	}
	if s.wireID != record.log.id {
		s.cseq = 0
	}
	if record.initiation != initiationUnsent {
		s.cseq = max(s.cseq, l.GetHighestCSeq())
	}
	s.link, s.wireID = l, record.log.id
	return nil
}

// leave unregisters the dialog, and returns the link for the caller to release.
func (s *clientSession) leave() *link {
	s.setAwaiting(false)
	l := s.link
	l.UnregisterDialog(s.wireID, s.cseq)
	s.link, s.conn, s.mayBeAttached = nil, nil, false
	return l
}

func (s *clientSession) isConnected() bool { return s.conn != nil && !s.conn.isClosed() }

func (s *clientSession) send(r *clientRequest) {
	s.cseq++
	r.message.ADID, r.message.CSeq.Number = s.wireID, s.cseq
	s.outstanding, s.mayBeAttached = append(s.outstanding, r), true
	s.conn.enqueue(r)
}

// matchResponse returns the request that m ends, or nil. One that m challenges is sent again with a proof.
func (s *clientSession) matchResponse(m *Message) *clientRequest {
	i := slices.IndexFunc(s.outstanding, func(r *clientRequest) bool { return r.message.CSeq == m.CSeq })
	if i < 0 || m.Status < StatusOK {
		return nil
	}
	r := s.outstanding[i]
	s.outstanding = slices.Delete(s.outstanding, i, i+1)
	s.conn.client.opts.Hooks.finishRequest(m.CSeq.Method, m.Status, r.startTime)
	if nonce := s.conn.takeChallenge(m); nonce != "" && r.challenge == "" && m.CSeq.Method != MethodAppend {
		s.send(&clientRequest{message: new(*r.message), challenge: nonce, constraint: r.constraint, onResponse: r.onResponse})
		return nil
	}
	return r
}

// dropRequests tells each outstanding request that it will get no response.
func (s *clientSession) dropRequests() {
	outstanding := s.outstanding
	s.outstanding = nil
	for _, r := range outstanding {
		r.onResponse(nil)
	}
}

// getDeadline returns when to look next for a request that has timed out, or zero.
func (s *clientSession) getDeadline(now time.Time) (deadline time.Time) {
	for _, r := range s.outstanding {
		next := s.conn.getResponseDeadline(r)
		if next.IsZero() {
			next = now.Add(T1)
		}
		deadline = clock.EarlierTime(deadline, next)
	}
	return deadline
}

// isSilent reports whether nothing has arrived since the oldest outstanding request was written.
func (s *clientSession) isSilent() bool {
	lastReceiveTime := clock.LaterTime(s.conn.lastControlReceiveTime.Load(), s.conn.lastLogReceiveTime.Load())
	return lastReceiveTime.Before(s.outstanding[0].writeTime.Load())
}

// A requestSlot lets one request of a kind be outstanding.
type requestSlot struct {
	isBusy      bool
	requiredSeq uint64 // the tail that the last response named: the next request waits for it
	retry       backoff.Backoff
	refusal     error // the last, while it keeps the slot waiting
}

// requestSlots are what a dialog has outstanding while it is active.
type requestSlots struct {
	log, control, update requestSlot
	isRetrieving         bool   // progress
	hasHold              bool   // the server holds the dialog for this connection
	fencedCursor         string // of a withdrawn event that can no longer commit
	// lastSentCursor is that of the last APPEND, on any connection.
	lastSentCursor string
}

func (s *requestSlots) reset() { *s = requestSlots{lastSentCursor: s.lastSentCursor} }

func (s *requestSlot) isFree(confirmedSeq uint64, now time.Time) bool {
	return !s.isBusy && confirmedSeq >= s.requiredSeq && s.retry.IsDue(now)
}

// sendRequest sends a message of this dialog. onResponse gets its response, or nil after a loss.
func (a *clientActor) sendRequest(m *Message, onResponse func(*Message)) {
	if record := &a.record; a.exists() {
		a.session.constraint = tokenConstraint{TokenRequest{a.id, record.subject, record.user}, record.fingerprint, a.isClaimed || record.user != ""}
	}
	m.setSubject(a.session.constraint.Subject)
	a.session.send(&clientRequest{message: m, constraint: a.session.constraint, onResponse: onResponse})
}

func (a *clientActor) sendSuspend() {
	a.sendRequest(&Message{Method: MethodSuspend}, func(*Message) {})
}

// sendInSlot sends m. onResponse gets only the responses that a retry would not change.
func (a *clientActor) sendInSlot(slot *requestSlot, m *Message, onResponse func(*Message) error) {
	slot.isBusy = true
	a.sendRequest(m, func(response *Message) {
		if response == nil {
			return
		}
		slot.isBusy, slot.requiredSeq = false, response.Tail.Seq
		switch status := response.Status; {
		case status == StatusUnauthenticated || status == StatusNotFound:
			a.fail(response.getRefusal(), false) // RESUME will tell what is wrong
		case isRetryableStatus(status):
			slot.refusal = response.getRefusal()
			slot.retry.Fail()
		default:
			slot.refusal = nil
			slot.retry.Reset()
			a.failure.retry.Reset()
			if err := onResponse(response); err != nil {
				a.handleLocalError(err)
			}
		}
	})
}

func (a *clientActor) sendRequests() error {
	switch record, phase := &a.record, a.alignment.phase; {
	case !a.session.isConnected() || phase == phaseHandshaking || !a.failure.retry.IsDue(a.now):
	case record.queued.ending == endingDelete:
		a.sendDelete()
	case record.log.terminated:
		a.sendMetadataUpdate()
	case record.initiation == initiationUnsent:
		return a.sendInitiate()
	case phase == phaseDetached:
		a.sendResume()
	case phase == phaseActive:
		a.retrieveProgress()
		a.startUpload()
		a.sendMetadataUpdate()
		return errors.Join(a.sendNextEvent(), a.sendControlRequest())
	}
	return nil
}

// sendHandshake sends a request that must be answered before the dialog can be attached.
func (a *clientActor) sendHandshake(m *Message, onResponse func(*Message) error) {
	if m.Method != MethodDelete {
		m.Set(fieldExtensions, a.session.conn.extensions)
	}
	a.alignment.transition(eventHandshakeSent)
	a.alignment.replay.namedSeq = m.Tail.Seq
	a.sendRequest(m, func(response *Message) {
		if response == nil {
			return
		}
		a.alignment.transition(eventHandshakeAnswered)
		if err := onResponse(response); err != nil {
			a.handleLocalError(err)
		}
	})
}

func (a *clientActor) sendInitiate() error {
	var isOurs bool
	err := a.update(func(tx *clientTransaction) error {
		isOurs = a.exists() && tx.record.initiation == initiationUnsent && tx.record.log.id == a.session.wireID
		if isOurs {
			tx.record.initiation = initiationUnanswered // from here on this ADID is never sent in another INITIATE
			tx.markDurable()
		}
		return nil
	})
	if err != nil || !isOurs {
		a.Wake()
		return err
	}
	m := &Message{Method: MethodInitiate, To: a.record.agent}
	m.Set(fieldModalities, a.record.modalities)
	if a.record.ttl != 0 {
		m.setNumber(fieldTTL, uint64((a.record.ttl-1)/time.Second+1))
	}
	if !a.record.parent.IsZero() {
		m.Set(fieldParent, a.record.parent.String())
		m.Set(fieldParentProof, a.record.opening.parentProof)
	}
	a.sendHandshake(m, func(response *Message) error {
		switch response.Status {
		case StatusOK:
			return a.attach(response, Position{})
		case StatusConflict:
			return a.replaceWireID()
		case StatusOverLimit:
			a.fail(response.getRefusal(), true)
		default:
			a.failWithResponse(response)
		}
		return nil
	})
	return nil
}

// replaceWireID gives a dialog whose INITIATE had no effect a new ADID on the wire.
func (a *clientActor) replaceWireID() error {
	used := a.session.wireID
	return a.update(func(tx *clientTransaction) error {
		if record := &tx.record; a.exists() && record.initiation == initiationUnanswered && record.log.id == used {
			record.initiation, record.log = initiationUnsent, *NewLog(NewADID())
			tx.markDurable()
		}
		return nil
	})
}

var errNeedsSigner = errors.New("acp: the next event was queued by a client that signs, and this one has no Signatures.Signer")

// sendNextEvent sends the first pending event, numbered from the tail.
func (a *clientActor) sendNextEvent() error {
	if !a.slots.log.isFree(a.alignment.confirmed.Seq, a.now) {
		return nil
	}
	p, err := a.prepareNextEvent()
	switch {
	case err != nil || a.alignment.phase != phaseActive:
		return err
	case p == nil && a.slots.hasHold: // nothing is left to append, and detaching releases the hold
		a.sendSuspend()
		a.detach()
		a.sendResume()
	case p == nil:
	case p.isWithdrawn:
		a.sendFence(p)
	case p.needsSignature && a.client.opts.Signatures.Signer == nil:
		a.slots.log.refusal = errNeedsSigner
	default:
		return a.sendAppend(p)
	}
	return nil
}

// prepareNextEvent returns the first pending event, once the store knows that it may be sent at the tail.
// It returns nil if there is none, or if it waits for an asset.
func (a *clientActor) prepareNextEvent() (*pendingEvent, error) {
	for q := &a.queue; len(q.pending) > 0 && a.alignment.phase == phaseActive; {
		p, nextSeq := q.pending[0], a.record.log.tail.Seq+1
		hasAssets, failure, err := a.checkAssetsUploaded(p)
		switch {
		case err != nil:
			return nil, err
		case p.isWithdrawn && a.slots.fencedCursor != p.Cursor:
			return p, nil
		case p.isWithdrawn:
			failure = ErrWithdrawn // the replica is aligned and lacks it
		case failure != nil:
		case !hasAssets:
			return nil, nil
		case p.lowestSeq != 0 && p.lowestSeq <= nextSeq:
			return p, nil
		}
		if err := a.update(func(tx *clientTransaction) error {
			switch {
			case len(q.pending) == 0 || q.pending[0] != p: // reloaded: look again
			case failure != nil:
				q.fail(tx, p, failure)
				tx.afterCommit(func() { a.slots.fencedCursor = "" })
			default:
				q.markSendable(tx, nextSeq)
			}
			return nil
		}); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

func (a *clientActor) sendAppend(p *pendingEvent) error {
	m := &Message{Method: MethodAppend, Entry: p.Entry}
	m.Author = a.session.conn.endpoints.Local
	a.record.log.link(&m.Entry)
	if err := a.client.opts.Signatures.signEntry(a.session.wireID, &m.Entry); err != nil {
		return err
	}
	m.Set(fieldTraceParent, p.traceParent)
	a.slots.lastSentCursor, a.slots.fencedCursor = p.Cursor, ""
	a.sendInSlot(&a.slots.log, m, func(response *Message) error { return a.handleAppendResponse(&m.Entry, response) })
	return nil
}

// sendFence moves the server's tail on before an event is reported as withdrawn.
// Until then an APPEND of it, on a lost connection or from another process, could still commit.
func (a *clientActor) sendFence(p *pendingEvent) {
	a.sendInSlot(&a.slots.log, &Message{Method: MethodCheckpoint, Tail: a.record.log.tail, HasTail: true}, func(*Message) error {
		a.slots.fencedCursor = p.Cursor
		return nil
	})
}

func (a *clientActor) handleAppendResponse(sent *Entry, response *Message) error {
	isSuccess, status := response.isSuccess(), response.Status
	a.slots.hasHold = status == StatusConflict && response.Get(fieldAction) == actionRebase
	switch {
	case isSuccess && (response.Seq == 0 || response.Hash == sent.Hash):
		a.alignment.bufferEntry(sent, a.session.conn) // no need to wait for its delivery
	case isSuccess && response.Seq < a.record.log.MinSeq():
		return a.resolveDiscardedEvent(sent, response.Seq)
	case isSuccess && response.Seq >= sent.Seq || (a.slots.hasHold || status == StatusTerminated) && response.Tail.Seq >= sent.Seq:
		// Delivery brings the entry that resolves it, refuses it, or lets it be sent again.
	case isSuccess || status == StatusConflict || status == StatusTerminated:
		a.fail(fmt.Errorf("acp: the server's log has changed: %s", response.Get(fieldReason)), false)
	default:
		return a.update(func(tx *clientTransaction) error {
			if p := a.queue.findEvent(sent); p != nil && p.failure == nil {
				a.queue.fail(tx, p, response.getRefusal())
			}
			return nil
		})
	}
	return nil
}

// resolveDiscardedEvent resolves a keyed event that the server has in a part of the log that the replica lacks.
func (a *clientActor) resolveDiscardedEvent(sent *Entry, seq uint64) error {
	err := a.update(func(tx *clientTransaction) error {
		if p := a.queue.findEvent(sent); p != nil {
			a.queue.remove(tx, p)
			tx.putIndex(tx.record.formatKeyItem(sent), sent, seq)
		}
		return nil
	})
	if err == nil {
		a.reportFailures(true)
	}
	return err
}

// sendControlRequest sends what the application has requested besides entries, and acknowledges checkpoints.
func (a *clientActor) sendControlRequest() error {
	switch record := &a.record; {
	case a.alignment.phase != phaseActive || !a.slots.control.isFree(a.alignment.confirmed.Seq, a.now):
	case len(record.queued.cancels) > 0:
		a.sendCancel(record.queued.cancels[0])
	case record.queued.ending == endingTerminate && (len(a.queue.pending) == 0 || a.slots.log.refusal != nil):
		a.sendTerminate()
	case record.log.isPartial && !a.client.opts.Discard: // an acknowledgement would let the server discard what this device never had
	case record.log.checkpoint > max(record.acknowledgedCheckpoint, record.log.base.Seq):
		return a.acknowledgeCheckpoint()
	}
	return nil
}

func (a *clientActor) sendCancel(input Position) {
	m := &Message{Method: MethodCancel, Entry: Entry{Target: input.Seq, Hash: input.Hash}}
	a.sendInSlot(&a.slots.control, m, func(response *Message) error {
		if response.isSuccess() && response.Tail.Seq > a.alignment.confirmed.Seq {
			return nil // the entry that closes the turn will remove the request
		}
		if !response.isSuccess() {
			a.failure.cancelRefusal = response.getRefusal()
		}
		return a.update(func(tx *clientTransaction) error {
			removeCancels(tx, func(other Position) bool { return other == input })
			return nil
		})
	})
}

func (a *clientActor) sendTerminate() {
	m := &Message{Method: MethodTerminate}
	m.Set(fieldReason, a.record.queued.terminationReason)
	a.sendInSlot(&a.slots.control, m, func(response *Message) error {
		if !response.isSuccess() && response.Status != StatusTerminated {
			a.failWithResponse(response)
		} else if response.Tail.Seq <= a.alignment.confirmed.Seq && !a.record.log.terminated {
			a.fail(fmt.Errorf("acp: the server's log has changed: it ends at %d", response.Tail.Seq), false)
		}
		return nil
	})
}

// acknowledgeCheckpoint tells the server that the last checkpoint is durable here, and then discards if asked to.
func (a *clientActor) acknowledgeCheckpoint() error {
	checkpoint, err := a.readEntry(a.record.log.checkpoint)
	if err != nil {
		return err
	}
	m := &Message{Method: MethodCheckpoint}
	m.setCheckpoint(checkpoint.Position())
	a.sendInSlot(&a.slots.control, m, func(response *Message) error {
		return a.update(func(tx *clientTransaction) error {
			if isStored, err := a.contains(checkpoint.Position()); !isStored {
				return err
			}
			tx.record.acknowledgedCheckpoint = checkpoint.Seq
			tx.markDirty()
			if response.isSuccess() && a.client.opts.Discard {
				tx.discardBefore(checkpoint)
			}
			return nil
		})
	})
	return nil
}

func (a *clientActor) sendDelete() {
	a.detach() // if another process has requested it, this one may be attached
	a.sendHandshake(&Message{Method: MethodDelete}, func(response *Message) error {
		if !response.isSuccess() && response.Status != StatusNotFound {
			a.failWithResponse(response)
			return nil
		}
		return a.update(func(tx *clientTransaction) error {
			if tx.record.queued.ending == endingDelete { // or another process has done it, and may have created a new replica since
				tx.removeDialog()
			}
			return nil
		})
	})
}

// sendMetadataUpdate sends what is queued. A terminated dialog does so without an attachment.
func (a *clientActor) sendMetadataUpdate() {
	slot, sent := &a.slots.update, a.record.queued.metadataSync.pending
	if sent == "" || a.record.isExpired || !slot.isFree(0, a.now) {
		return
	}
	slot.isBusy = true
	a.sendRequest(&Message{Method: MethodUpdate, Entry: Entry{ContentType: wirejson.UpdateType, Body: []byte(sent)}}, func(response *Message) {
		if response == nil {
			return
		}
		var err error
		switch slot.isBusy = false; {
		case response.Status == StatusNotFound:
			err = a.markExpired(response.getRefusal())
		case response.Status == StatusUnauthenticated:
			a.failWithResponse(response)
		case isRetryableStatus(response.Status):
			slot.refusal = response.getRefusal()
			slot.retry.Fail()
		default:
			*slot = requestSlot{}
			err = a.resolveMetadataUpdate(sent, response)
		}
		if err != nil {
			a.handleLocalError(err)
		}
	})
}

func (a *clientActor) handleFragment(f datagram.Datagram) {
	isClosed := f.Input <= a.record.log.tail.Seq && !a.record.log.isOpen(f.Input)
	if a.alignment.phase != phaseDetached && !isClosed && !a.isStreamCommitted(f) {
		a.drafts.AddFragment(f, a.client.opts.MaxBody)
	}
}

// isStreamCommitted reports whether a fragment is late, for an event before the reply that is an entry by now.
func (a *clientActor) isStreamCommitted(f datagram.Datagram) bool {
	if !strings.HasPrefix(f.Name, progress.IntermediatePrefix) || a.drafts.Find(f.Name) != nil {
		return false
	}
	var readCount uint64
	e, err := a.findRecentEntry(f.Input, func(e *Entry) bool { readCount++; return e.Cursor == f.Name })
	tail := a.record.log.tail.Seq
	if a.record.log.isPartial {
		f.Input = max(f.Input, a.record.log.base.Seq)
	}
	isStale := readCount < min(tail-min(tail, f.Input), recentEntryCount) // another process has discarded entries
	return e.Seq != 0 || err != nil || isStale                            // progress may be lost
}

// retrieveProgress asks for the bytes that a draft lacks.
func (a *clientActor) retrieveProgress() {
	i := slices.IndexFunc(a.drafts, (*progress.Draft).HasGap)
	if i < 0 || a.slots.isRetrieving {
		return
	}
	d := a.drafts[i]
	f := d.NewFragment(a.session.wireID, len(d.Data), len(d.Data))
	m := &Message{Method: MethodRetrieve, Entry: Entry{Cursor: d.Cursor}}
	m.setNumber(fieldOffset, f.Number)
	a.slots.isRetrieving = true
	a.sendRequest(m, func(response *Message) {
		a.slots.isRetrieving = false
		switch {
		case response == nil || !slices.Contains(a.drafts, d):
		case response.Status == StatusNotFound:
			a.drafts.Remove(func(other *progress.Draft) bool { return other == d })
		case response.isSuccess() && len(response.Body) > 0:
			f.Data = response.Body
			a.handleFragment(f)
		default:
			d.KnownLength = 0 // until the next fragment shows a gap
		}
	})
}
