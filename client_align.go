package acp

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/fingerprint"
	"github.com/acp/acp/internal/succession"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/window"
	"github.com/acp/acp/internal/wirejson"
)

// How a replica attaches to the server's log, and takes its entries.

// A connectionPhase says how far a dialog is attached to its connection.
type connectionPhase uint8

const (
	phaseDetached    connectionPhase = iota
	phaseHandshaking                 // INITIATE, RESUME, PROBE or DELETE is outstanding
	phaseReplaying                   // the server delivers, and the replica has not reached the announced tail
	phaseActive
)

// A connectionEvent changes a connectionPhase.
type connectionEvent uint8

const (
	eventHandshakeSent connectionEvent = iota
	eventHandshakeAnswered
	eventAttached
	eventCaughtUp
	eventDetached
)

// An alignmentState is what a client knows of its attachment.
type alignmentState struct {
	phase        connectionPhase
	isRefreshing bool         // it was active, and aligns again only to show the server newer credentials
	replay       *replayState // set by each handshake; nil in phaseActive

	confirmed  Position              // the last position known to be on the server's chain
	window     window.Window[*Entry] // the entries above confirmed
	highestSeq uint64                // that was delivered or announced

	gapStartTime time.Time
	queuedInput  uint64 // whose turn waits for a slot at the server, or 0
}

// A replayState is what a handshake has established for the replay that follows it.
type replayState struct {
	namedSeq      uint64   // our tail, in the request
	announcedTail Position // the server's, in the response
	restartPoint  Position // the checkpoint to continue from, after StatusResync
	attachTime    time.Time
}

// transition is the only function that changes s.phase.
func (s *alignmentState) transition(event connectionEvent) {
	switch event {
	case eventHandshakeSent:
		s.phase, s.replay = phaseHandshaking, new(replayState)
	case eventHandshakeAnswered: // entries that have overtaken the response stay
		s.phase = phaseDetached
	case eventAttached:
		s.phase, s.replay.attachTime, s.gapStartTime = phaseReplaying, time.Now(), time.Now()
	case eventCaughtUp:
		s.phase, s.isRefreshing, s.replay = phaseActive, false, nil
	case eventDetached:
		s.window.RemoveThrough(syntax.MaxNumber)
		*s = alignmentState{}
	}
}

func (s *alignmentState) isAttached() bool { return s.phase >= phaseReplaying }

// isRestarting reports whether the next entry is a checkpoint at which the chain begins again.
func (s *alignmentState) isRestarting() bool {
	return s.replay != nil && s.replay.restartPoint.Seq != 0
}

// isConfirmed reports whether the server means the replica's entry by a Sequence.
// Past what it has confirmed, another process may have stored entries that the server has since lost.
func (s *alignmentState) isConfirmed(seq uint64) bool {
	return s.phase == phaseActive && seq <= s.confirmed.Seq
}

// expectSeq records that the server's log reaches a Sequence.
func (s *alignmentState) expectSeq(seq uint64) {
	if seq > s.highestSeq {
		if s.highestSeq <= s.confirmed.Seq {
			s.gapStartTime = time.Now()
		}
		s.highestSeq = seq
	}
}

// bufferEntry puts a verified entry in the window. One that does not fit is dropped, and leaves a gap.
func (s *alignmentState) bufferEntry(e *Entry, conn *clientConn) {
	var next uint64
	if s.isAttached() {
		next = s.confirmed.Seq + 1
	}
	if e.Seq >= next {
		s.expectSeq(e.Seq)
		s.window.SharedBytes = &conn.windowBytes
		s.window.Insert(window.Slot[*Entry]{Seq: e.Seq, Size: e.estimateSize(), Item: e}, next)
	}
}

// getGapDeadline returns when a gap will have lasted too long, or zero. A gap does not age while
// log bytes arrive, but as those may be another dialog's, only for ten minutes.
func (s *alignmentState) getGapDeadline(conn *clientConn) time.Time {
	if s.highestSeq <= s.confirmed.Seq {
		return time.Time{}
	}
	return clock.EarlierTime(clock.LaterTime(s.gapStartTime, conn.lastLogReceiveTime.Load()).Add(T1), s.gapStartTime.Add(10*T2))
}

// getReplayDeadline returns when T2 ends a replay, or zero. It waits for an entry that is still arriving.
func (s *alignmentState) getReplayDeadline(conn *clientConn) time.Time {
	if s.phase != phaseReplaying {
		return time.Time{}
	}
	deadline := s.replay.attachTime.Add(T2)
	if s.gapStartTime.Before(deadline) {
		return clock.LaterTime(deadline, s.getGapDeadline(conn))
	}
	return deadline
}

var (
	errGapTimeout    = fmt.Errorf("acp: an entry did not arrive within %v", T1)
	errReplayTimeout = fmt.Errorf("acp: the replay took more than %v", T2)
)

// checkReplayTimeouts aligns again after a gap or a slow replay. What the replay has not confirmed
// is truncated, so that the next one starts further on.
func (a *clientActor) checkReplayTimeouts() {
	s := &a.alignment
	if !s.isAttached() {
		return
	}
	if deadline := s.getReplayDeadline(a.session.conn); !deadline.IsZero() && !a.now.Before(deadline) {
		err := a.update(func(tx *clientTransaction) error {
			if s.phase == phaseReplaying && !s.isRestarting() && s.replay.namedSeq > s.confirmed.Seq {
				return a.truncateReplica(tx, s.confirmed.Seq+1)
			}
			return nil
		})
		a.fail(cmp.Or(err, errReplayTimeout), false)
	} else if deadline := s.getGapDeadline(a.session.conn); !deadline.IsZero() && !a.now.Before(deadline) {
		a.fail(errGapTimeout, false)
	}
}

func (a *clientActor) sendResume() {
	initiation := a.record.initiation // another process may complete it before this is answered
	m := &Message{Method: MethodResume, Tail: a.record.log.tail, HasTail: true}
	if a.mayStartRecent(&a.record) {
		m.setNumber(fieldCount, a.record.opening.recentCount)
	}
	a.sendHandshake(m, func(response *Message) error {
		switch {
		case response.Status == StatusConflict:
			return a.sendProbe()
		case response.Status == StatusNotFound && initiation != initiationComplete:
			return a.replaceWireID()
		}
		return a.handleAlignment(response)
	})
}

func (a *clientActor) sendProbe() error {
	proof, err := a.record.log.BuildProof(a.readDigest)
	if err != nil {
		return err
	}
	m := &Message{Method: MethodProbe, Tail: a.record.log.tail, HasTail: true}
	m.Set(fieldProof, formatProof(proof))
	a.sendHandshake(m, a.handleAlignment)
	return nil
}

// handleAlignment takes the last response to RESUME or PROBE.
func (a *clientActor) handleAlignment(response *Message) error {
	replayFrom, _ := response.getNumber(fieldReplayFrom)
	checkpoint, hasCheckpoint := response.getCheckpoint()
	switch status := response.Status; {
	case status == StatusOK:
		return a.attach(response, response.Tail)
	case status == StatusReplay && replayFrom != 0:
		hash, _, err := a.record.log.getDigest(replayFrom-1, a.readDigest)
		if err != nil {
			return err
		}
		return a.attach(response, Position{replayFrom - 1, hash})
	case status == StatusResync && hasCheckpoint:
		if isStored, err := a.contains(checkpoint); err != nil {
			return err
		} else if isStored {
			return a.attach(response, checkpoint)
		}
		a.alignment.replay.restartPoint = checkpoint
		return a.attach(response, Position{Seq: checkpoint.Seq - 1})
	case status == StatusReplay || status == StatusResync:
		a.fail(fmt.Errorf("acp: the server's %d does not say where delivery starts", status), false)
	case status == StatusNotFound:
		return a.markExpired(response.getRefusal())
	default:
		a.failWithResponse(response)
	}
	return nil
}

// markExpired takes a 404. The replica and the pending events stay.
func (a *clientActor) markExpired(refusal *Error) error {
	a.fail(refusal, false)
	return a.update(func(tx *clientTransaction) error {
		if a.exists() {
			tx.record.isExpired = true
			tx.markDirty()
		}
		return nil
	})
}

// attach takes a response that starts delivery after a position.
func (a *clientActor) attach(response *Message, after Position) error {
	s, wireID := &a.alignment, a.session.wireID
	isRestart := s.isRestarting()
	state, err := parseState(response)
	if err != nil {
		a.fail(err, false)
		return nil
	} else if state.Start != nil {
		after = toPosition(state.Start.Tail)
	}
	var isConsistent, startsAgain bool
	s.transition(eventAttached) // a reload undoes it if the replica has changed
	err = a.update(func(tx *clientTransaction) (err error) {
		record := &tx.record
		isConsistent = s.isAttached() && !record.isDeleted() && record.log.id == wireID && response.HasTail && after.Seq <= response.Tail.Seq
		switch {
		case !isConsistent:
			return nil
		case isRestart:
		case after == Position{} && record.log.base.Seq > 0: // the server has lost our whole chain
			wasPartial := record.log.isPartial
			err = a.truncateReplica(tx, 1)
			startsAgain = wasPartial && a.mayStartRecent(record)
		case state.Start != nil && a.mayStartRecent(record):
		default:
			isConsistent, err = a.contains(after)
		}
		a.adoptStart(tx, &state, response.Tail.Seq)
		adoptMetadata(tx, &state)
		adoptParticipants(tx, response)
		adoptTerms(tx, response, a.session.conn.endpoints.Local)
		adoptSubject(tx, response, a.isClaimed)
		return err
	})
	if err != nil {
		return err
	}
	if startsAgain && isConsistent { // with the last entries only
		a.detach()
		return nil
	} else if !isConsistent {
		a.fail(fmt.Errorf("acp: alignment failed: replay starts after sequence %d, server tail is %d, local tail is %d", after.Seq, response.Tail.Seq, a.record.log.tail.Seq), false)
		return nil
	} else if !s.isAttached() { // a read after the commit has failed
		return nil
	}
	a.session.conn.negotiateExtensions(response)
	s.replay.announcedTail, s.confirmed, s.highestSeq = response.Tail, after, max(s.highestSeq, response.Tail.Seq)
	s.window.RemoveThrough(after.Seq)
	for _, slot := range s.window.GetSlots() { // they have overtaken the response
		if !a.acceptAuthor(slot.Item) {
			break
		}
	}
	return nil
}

// adoptTerms stores the TTL and the modalities that the server has granted.
func adoptTerms(tx *clientTransaction, response *Message, principal Identity) {
	record := &tx.record
	ttl, modalities := record.ttl, cmp.Or(response.Get(fieldModalities), record.modalities)
	if seconds, ok := response.getNumber(fieldTTL); ok {
		ttl = time.Duration(min(seconds, math.MaxInt64/uint64(time.Second))) * time.Second
	}
	if record.initiation != initiationComplete || record.principal != principal || record.ttl != ttl || record.modalities != modalities {
		record.initiation, record.principal, record.ttl, record.modalities = initiationComplete, principal, ttl, modalities
		record.opening.parentProof = ""
		tx.markDurable()
	}
}

// adoptSubject takes the subject from a response that attaches. A client that only finishes
// queued work, with no fingerprint to go by, must not make the dialog its own user's.
func adoptSubject(tx *clientTransaction, response *Message, isClaimed bool) {
	record := &tx.record
	subject, kept := record.subject, record.fingerprint
	if subject == "" && (isClaimed || kept != "" || record.user != "") {
		subject = response.getSubject()
	}
	if subject != "" || !fingerprint.IsStable(kept) {
		kept = ""
	}
	if subject != record.subject || kept != record.fingerprint {
		record.subject, record.fingerprint = subject, kept
		tx.markDurable()
	}
}

// adoptParticipants takes the account and the agent's keys from a response that attaches.
func adoptParticipants(tx *clientTransaction, response *Message) {
	record := &tx.record
	// A dialog never changes its owner, so a replica that was attached without an account keeps its two authors.
	isFixed := record.account.IsZero() && record.principal != "" && record.log.tail.Seq > 0
	if account := response.getAccount(); account != record.account && !isFixed {
		record.account = account
		tx.markDurable()
	}
	adoptSuccession(tx, response)
}

func adoptSuccession(tx *clientTransaction, response *Message) {
	record := &tx.record
	if keys := response.Get(fieldSuccession); len(keys) > len(record.succession) && succession.Contains(keys, record.agent) && succession.Verify(keys) == nil {
		record.succession = keys
		tx.markDurable()
	}
}

// mayStartRecent reports whether the replica can begin in the middle of the log: no event that may have been sent can lie before that.
func (a *clientActor) mayStartRecent(record *clientRecord) bool {
	mayBeSent := func(p *pendingEvent) bool { return p.lowestSeq != 0 }
	return record.opening.recentCount > 0 && record.log.tail.Seq == 0 && !slices.ContainsFunc(a.queue.pending, mayBeSent) && !slices.ContainsFunc(a.queue.failed, mayBeSent)
}

// adoptStart gives an empty replica its origin, and the start of its chain.
func (a *clientActor) adoptStart(tx *clientTransaction, state *wirejson.State, serverTail uint64) {
	record := &tx.record
	if origin := toForkPoint(state.Origin); record.log.tail.Seq == 0 && record.summary.getOrigin() != origin && origin.Last.Seq < serverTail {
		record.summary.setOrigin(origin)
		tx.markDirty()
	}
	if start := state.Start; start != nil && a.mayStartRecent(record) {
		record.log = toPartialLog(record.log.id, start)
		record.partialBase = record.log.base.Seq
		tx.markDirty()
	}
}

// handleDelivery checks an entry by itself, and buffers it until those before it have arrived.
func (a *clientActor) handleDelivery(e *Entry, hasValidDigest bool) {
	s := &a.alignment
	switch buffered, isBuffered := s.window.Get(e.Seq); {
	case s.phase == phaseDetached || a.record.queued.ending == endingDelete:
	case s.isAttached() && e.Seq <= s.confirmed.Seq:
		if e.Seq == s.confirmed.Seq && e.Hash != s.confirmed.Hash && !s.isRestarting() {
			a.fail(newChainError(e.Seq, "the server now has the digest %s there, not %s", e.Hash, s.confirmed.Hash), false)
		}
	case isBuffered && buffered.Hash == e.Hash && buffered.Cursor == e.Cursor:
	case !hasValidDigest:
		a.fail(e.checkDigest(), false)
	case !s.isAttached() || a.acceptAuthor(e): // until the response has named the participants, attach checks them
		s.bufferEntry(e, a.session.conn)
	}
}

// acceptAuthor checks the role and the signature of an entry's author. If it returns false, the attachment has failed.
func (a *clientActor) acceptAuthor(e *Entry) bool {
	err := a.client.checkAuthor(&a.record, e)
	if err != nil {
		a.fail(err, !isDependencyError(err))
	}
	return err == nil
}

// replayWriteSize is about how many bytes of entries go into one write, so that readers can keep up.
// If the store falls behind, a write takes half of what is buffered, which keeps that bounded.
const replayWriteSize = 256 << 10

// commitReorderBuffer moves the entries that follow the confirmed position from the window to the store, in one write.
func (a *clientActor) commitReorderBuffer() error {
	s := &a.alignment
	if !s.isAttached() {
		return nil
	}
	run, hasMore := s.window.GetRun(s.confirmed.Seq+1, max(replayWriteSize, int(a.session.conn.windowBytes.Load()/2)))
	if hasMore {
		a.Wake() // for the rest, once the readers have had these
	}
	if len(run) == 0 && (s.phase == phaseActive || s.confirmed.Seq < s.replay.announcedTail.Seq) {
		return nil
	}
	var reached Position
	err := a.update(func(tx *clientTransaction) (err error) {
		if s.isAttached() && !tx.record.isDeleted() { // a reload may have changed that
			reached, err = a.applyEntries(tx, run)
		}
		return err
	})
	if broken, ok := errors.AsType[*ChainError](err); ok {
		a.fail(broken, false)
		return nil
	}
	if err != nil || !s.isAttached() {
		return err
	}
	s.confirmed, s.gapStartTime = reached, a.now
	s.window.RemoveThrough(reached.Seq)
	a.slots.log.retry.SetRetryTime(time.Time{}) // a turn may have closed, and freed capacity
	if s.phase == phaseActive {
		s.window.Shrink()
		return nil
	}
	s.replay.restartPoint = Position{}
	if reached.Seq >= s.replay.announcedTail.Seq {
		s.transition(eventCaughtUp)
		a.failure.cause = nil
		a.failure.resetRetry()
	}
	return nil
}

// applyEntries adds consecutive entries to tx, and returns the position that they confirm.
func (a *clientActor) applyEntries(tx *clientTransaction, run []window.Slot[*Entry]) (Position, error) {
	s := &a.alignment
	last, replay := s.confirmed, s.replay
	for i, slot := range run {
		var err error
		switch e := slot.Item; {
		case replay != nil && e.Seq == replay.announcedTail.Seq && e.Hash != replay.announcedTail.Hash:
			err = newChainError(e.Seq, "the server announced the tail %s, and delivered %s", replay.announcedTail.Hash, e.Hash)
		case i == 0 && s.isRestarting():
			err = a.restartChain(tx, e)
		case e.Prev != last.Hash:
			err = newLinkError(e, last.Hash)
		default:
			err = a.applyEntry(tx, e)
		}
		if err != nil {
			return last, err
		}
		last = slot.Item.Position()
	}
	if replay != nil && last.Seq >= replay.announcedTail.Seq && min(replay.namedSeq, tx.record.log.tail.Seq) > last.Seq {
		return last, a.truncateReplica(tx, last.Seq+1) // the replica has more than the server
	}
	a.removeResolvedRequests(tx)
	return last, nil
}

func (a *clientActor) applyEntry(tx *clientTransaction, e *Entry) error {
	log := &tx.record.log
	if e.Seq < log.MinSeq() {
		return nil // another process on the store is further on
	}
	if e.Seq <= log.tail.Seq {
		stored, err := a.readEntry(e.Seq)
		if err == nil && e.Seq == log.tail.Seq && stored.Hash != log.tail.Hash {
			err = a.newMismatchError(e.Seq)
		}
		if err != nil || stored.Hash == e.Hash && stored.Cursor == e.Cursor {
			return err
		}
		if a.alignment.phase == phaseActive {
			return newChainError(e.Seq, "the replica has another entry there, with the digest %s", stored.Hash)
		}
		if err := a.truncateReplica(tx, e.Seq); err != nil {
			return err
		}
	}
	if err := cmp.Or(log.appendVerified(e), a.restoreShown(tx, e)); err != nil {
		return err
	}
	a.storeEntry(tx, e)
	return nil
}

// storeEntry stores an entry that the log has accepted, and resolves what it resolves.
func (a *clientActor) storeEntry(tx *clientTransaction, e *Entry) {
	tx.putEntry(e, a.queue.removeCommitted(tx, e))
	tx.putIndex(tx.record.formatKeyItem(e), e, e.Seq)
	switch {
	case e.isCheckpoint():
		tx.markDurable() // it is about to be acknowledged
	case e.isTermination():
		tx.record.queued.ending = endingNone
		for len(a.queue.pending) > 0 {
			a.queue.fail(tx, a.queue.pending[0], ErrTerminated)
		}
	}
}

// restartChain begins the chain again at a checkpoint. The entries before it stay, unverified.
func (a *clientActor) restartChain(tx *clientTransaction, checkpoint *Entry) error {
	expected := a.alignment.replay.restartPoint
	if checkpoint.Hash != expected.Hash {
		return newChainError(checkpoint.Seq, "CP-Hash mismatch: expected %s, got %s", expected.Hash, checkpoint.Hash)
	}
	if isStored, err := a.contains(expected); isStored || err != nil {
		return err // another process has done it
	}
	if err := a.truncateReplica(tx, checkpoint.Seq); err != nil {
		return err
	}
	if err := tx.record.log.Restart(*checkpoint); err != nil {
		return err
	}
	for _, p := range slices.Clone(a.queue.pending) {
		if mayBeDiscarded := p.lowestSeq != 0 && p.lowestSeq < checkpoint.Seq; mayBeDiscarded {
			a.queue.fail(tx, p, ErrOutcomeUnknown)
		}
	}
	a.storeEntry(tx, checkpoint)
	return nil
}

// truncateReplica removes the entries from a Sequence on. Those that this device made return to the queue,
// except an input that is removed along with its abort: sending that again would undo a cancel.
func (a *clientActor) truncateReplica(tx *clientTransaction, from uint64) error {
	record, log := &tx.record, &tx.record.log
	if from > log.tail.Seq {
		return nil
	}
	record.rollbacks.add(Rollback{from, log.tail.Seq})
	aborted := map[uint64]bool{}
	var own []*pendingEvent
	for e, err := range a.listEntries(Range{From: from, To: log.tail.Seq, Reverse: true}) {
		if err != nil {
			return err
		}
		if e.Seq >= log.MinSeq() && log.Truncate(e.Entry) != nil {
			return a.newMismatchError(log.tail.Seq)
		}
		if key := record.formatKeyItem(&e.Entry); key != "" {
			tx.deleteItem(key)
		}
		if e.Type == Abort {
			aborted[e.Target] = true
		}
		if e.lowestSeq != 0 {
			own = append(own, &pendingEvent{storedEntry: *e, isWithdrawn: slices.Contains(record.queued.cancels, e.Position())})
			if aborted[e.Seq] {
				own[len(own)-1].failure = ErrRolledBack
			}
		}
	}
	if from <= log.base.Seq { // nothing of the chain is left
		*log, record.partialBase = *NewLog(log.id), 0
		if err := a.deleteKeysFrom(tx, from); err != nil {
			return err
		}
	}
	a.queue.requeue(tx, own)
	record.acknowledgedCheckpoint = min(record.acknowledgedCheckpoint, log.checkpoint)
	removeCancels(tx, func(input Position) bool { return input.Seq >= from })
	tx.dropEntriesFrom(from)
	var err error
	record.summary.preview, err = a.store.findPreview(a.id, log)
	return err
}

// deleteKeysFrom forgets the keys from a Sequence on, also those whose entries were discarded.
func (a *clientActor) deleteKeysFrom(tx *clientTransaction, from uint64) error {
	for item, err := range a.store.listItems(a.id, keyItems) {
		var index keyIndex
		if err == nil {
			err = decodeItem(a.id, item, &index)
		}
		if err != nil {
			return err
		}
		if index.seq >= from {
			tx.deleteItem(item.Key)
		}
	}
	return nil
}
