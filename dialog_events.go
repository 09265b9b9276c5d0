package acp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"sync"

	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/syntax"
)

// How an application reads a dialog: forwards with Events, and backwards with ReadBefore.

// A StateChange tells the dialog's new state, and what is wrong if anything is.
// While [Active], that is why the server defers the next event, as with a full disk.
type StateChange struct {
	State State
	Err   error
}

// A Refusal reports an event of this device that will not enter the log, or whose outcome is unknown.
// It is reported to each new reader until [Outgoing.Wait] has returned its error, or it is cancelled.
type Refusal struct {
	Cursor  string
	Content Content
	Err     error
}

// A Transfer tells how much of an asset has been sent or fetched.
type Transfer struct {
	Ref        Digest
	Done, Size int64
}

// A TurnQueued reports that the turn of an input waits because the server is busy, or, if IsQueued is false, that it no longer waits.
type TurnQueued struct {
	Input    uint64
	IsQueued bool
}

func (StateChange) isEvent() {}
func (Refusal) isEvent()     {}
func (Transfer) isEvent()    {}
func (TurnQueued) isEvent()  {}

// Events yields the entries after a Sequence, and then what happens, starting with the present state.
// It is a cursor over the replica: a slow reader delays nobody, and misses no entry.
// It ends after a terminated dialog's last entry, and with an error when ctx ends or the dialog is closed or gone.
//
// If after lies in a range that was ever rolled back, the reader may have missed that [Rollback], and gets it first,
// unless it continues where the reader that last got it has stopped. [Dialog.EventsAfter] is exact.
func (d *Dialog) Events(ctx context.Context, after uint64) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		last, hasRolledBack := d.client.resumePoints.take(d.ID(), after)
		defer func() {
			if hasRolledBack {
				d.client.resumePoints.put(d.ID(), last)
			}
		}()
		for event, err := range d.EventsAfter(ctx, last) {
			if entry, ok := event.(Entry); ok {
				last = entry.Position()
			} else if rollback, ok := event.(Rollback); ok {
				last, hasRolledBack = Position{Seq: rollback.First - 1}, true
			}
			if !yield(event, err) {
				return
			}
		}
	}
}

const maxResumePoints = 1024

// A resumePointSet holds, for each dialog, the last entry of the last reader that stopped after it had got a Rollback.
type resumePointSet struct {
	mu       sync.Mutex
	byDialog map[ADID]Position
}

func (s *resumePointSet) put(id ADID, last Position) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byDialog == nil || len(s.byDialog) >= maxResumePoints { // a lost point only repeats a Rollback
		s.byDialog = map[ADID]Position{}
	}
	s.byDialog[id] = last
}

// take returns the position with a Sequence, which has a digest only if a reader has stopped there.
func (s *resumePointSet) take(id ADID, seq uint64) (last Position, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last, found = s.byDialog[id]; !found || last.Seq != seq {
		return Position{Seq: seq}, false
	}
	delete(s.byDialog, id)
	return last, true
}

// EventsAfter is [Dialog.Events] for a reader that knows the digest of its last entry.
// It starts with a [Rollback] exactly if the log no longer has that entry. A zero Hash means that it is unknown.
func (d *Dialog) EventsAfter(ctx context.Context, last Position) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		s := &subscriber{nextSeq: min(last.Seq, syntax.MaxNumber-1) + 1}
		if last.Hash != (Digest{}) {
			s.previous, s.isStartUnverified = last, true
		}
		subscribe := func(a *clientActor) {
			if s.isStartUnverified && last != a.record.log.tail {
				a.invalidate() // the reader may have the position from another process
			}
			a.subscribers.add(s, &a.record, &a.queue, a.status.get())
			if input := a.alignment.queuedInput; input != 0 {
				s.notify(TurnQueued{Input: input, IsQueued: true})
			}
		}
		defer d.client.dialogs.Notify(d.ID(), func(a *clientActor) { a.subscribers.remove(s) })
		for ; ; subscribe = nil {
			batch, err := d.client.dialogs.Await(ctx, d.ID(), subscribe, func(a *clientActor) (eventBatch, bool, error) {
				if d.isClosed.Load() || a.isClosed {
					return eventBatch{}, true, ErrClosed
				}
				batch, err := a.readEvents(s)
				return batch, len(batch.events) > 0 || batch.isLast, err
			})
			for _, event := range batch.events {
				if !yield(event, nil) {
					return
				}
			}
			if err == nil && !batch.isLast {
				err = context.Cause(ctx)
			}
			if err != nil {
				yield(nil, err)
			}
			if err != nil || batch.isLast {
				return
			}
		}
	}
}

type eventBatch struct {
	events []Event
	isLast bool
}

// readEvents returns what s has not seen.
func (a *clientActor) readEvents(s *subscriber) (batch eventBatch, err error) {
	batch.events, err = s.readEntries(&a.snapshot, a.alignment.phase == phaseActive)
	switch {
	case errors.Is(err, errStaleSnapshot) && a.isLoaded:
		a.invalidate()
		a.Wake()
	case errors.Is(err, errStaleSnapshot): // the actor is waiting for its store, and will reload
	case isStoreError(err): // the reader waits for the store, as the actor does
		a.handleLocalError(err)
	case err != nil:
		return batch, err
	}
	log, isTerminated := &a.record.log, a.status.get().State == Terminated
	if s.nextSeq <= log.tail.Seq && isTerminated {
		return batch, nil // the end is reported after the entries
	}
	batch.events, s.notices = append(batch.events, s.notices...), nil
	switch batch.isLast = isTerminated; {
	case isTerminated && !log.terminated:
		return batch, a.getGoneError()
	case !isTerminated && s.nextSeq > log.tail.Seq:
		batch.events = s.appendProgress(batch.events, a.drafts, log, &a.alignment)
	}
	return batch, nil
}

const (
	// A subscriber takes so many entries from the store, or so many bytes, at a time.
	eventPageLength = 512
	eventPageSize   = 1 << 20
	// maxQueuedStateChanges is how many are kept for a slow subscriber. It gets the newest.
	maxQueuedStateChanges = 32
)

// A subscriber is the cursor of one reader of events. It belongs to the actor.
type subscriber struct {
	nextSeq           uint64
	previous          Position // of the entry before nextSeq, if it is known
	isStartUnverified bool     // previous comes from the reader, and may not be in the log
	isForked          bool     // by a rollback: only previous can show that nextSeq follows from what was read

	rollback Rollback // to report next
	notices  []Event
	tracker  progress.Tracker

	// cached are the entries from nextSeq on, as this process has stored them. They save reading the store.
	cached      []*Entry
	cachedBytes int
}

// A subscriberSet is the readers of a dialog's events.
type subscriberSet []*subscriber

func (set *subscriberSet) add(s *subscriber, record *clientRecord, queue *sendQueue, status StateChange) {
	if !s.isStartUnverified {
		// A Sequence does not tell whether the reader saw that entry before a rollback or after it, so assume before.
		s.applyRollbacks(record.rollbacks.ranges)
	}
	s.notices = append(s.notices, status)
	if record.summary.metadata != "" {
		s.notify(Metadata(metadata.Decode(record.summary.metadata)))
	}
	for _, p := range queue.failed {
		s.notify(p.toRefusal())
	}
	*set = append(*set, s)
}

func (set *subscriberSet) remove(s *subscriber) {
	*set = slices.DeleteFunc(*set, func(other *subscriber) bool { return other == s })
}

func (set subscriberSet) notify(event Event) {
	for _, s := range set {
		s.notify(event)
	}
}

func (set subscriberSet) rollBack(lastKept uint64) {
	for _, s := range set {
		if s.isStartUnverified { // verifyStart will apply it
			s.cached, s.cachedBytes = nil, 0
		} else {
			s.rollBack(lastKept)
		}
	}
}

func (set subscriberSet) cacheEntries(entries []*Entry) {
	for _, s := range set {
		s.cacheEntries(entries)
	}
}

// notify queues a notice. Of those that only give a current value, a slow subscriber gets the newest.
func (s *subscriber) notify(event Event) {
	switch event := event.(type) {
	case nil:
		return
	case Transfer:
		s.notices = slices.DeleteFunc(s.notices, func(old Event) bool {
			t, ok := old.(Transfer)
			return ok && t.Ref == event.Ref
		})
	case Metadata:
		s.notices = slices.DeleteFunc(s.notices, func(old Event) bool { _, ok := old.(Metadata); return ok })
	case TurnQueued:
		// A wait that has ended before the subscriber saw it begin is not reported.
		if i := slices.IndexFunc(s.notices, func(old Event) bool {
			queued, ok := old.(TurnQueued)
			return ok && queued == TurnQueued{event.Input, !event.IsQueued}
		}); i >= 0 {
			s.notices = slices.Delete(s.notices, i, i+1)
			return
		}
	case StateChange:
		isStateChange := func(old Event) bool { _, ok := old.(StateChange); return ok }
		if i := slices.IndexFunc(s.notices, isStateChange); i >= 0 && len(s.notices) >= maxQueuedStateChanges {
			s.notices = slices.Delete(s.notices, i, i+1)
		}
	}
	s.notices = append(s.notices, event)
}

func (s *subscriber) cacheEntries(entries []*Entry) {
	last := s.previous
	if len(s.cached) > 0 {
		last = s.cached[len(s.cached)-1].Position()
	}
	for _, e := range entries {
		if e.getPrevious() != last || e.Seq != s.nextSeq+uint64(len(s.cached)) || s.cachedBytes >= eventPageSize {
			return
		}
		s.cached, s.cachedBytes, last = append(s.cached, e), s.cachedBytes+e.estimateSize(), e.Position()
	}
}

func (s *subscriber) rollBack(lastKept uint64) {
	s.cached, s.cachedBytes = nil, 0
	if s.nextSeq > lastKept+1 {
		s.rollback = Rollback{First: lastKept + 1, Last: max(s.rollback.Last, s.nextSeq-1)}
		s.nextSeq, s.previous, s.tracker = lastKept+1, Position{}, progress.Tracker{}
	}
	if s.nextSeq == lastKept+1 { // also for a reader that resumes here, having got the Rollback in another process
		s.isForked = lastKept > 0
	}
}

// applyRollbacks applies, in order, those past rollbacks that cover the cursor.
func (s *subscriber) applyRollbacks(ranges []Rollback) {
	for _, rollback := range ranges {
		if s.nextSeq-1 <= rollback.Last {
			s.rollBack(rollback.First - 1)
		}
	}
}

// verifyStart rolls the subscriber back if the log lacks the position that it started from.
func (s *subscriber) verifyStart(replica *snapshot[clientRecord], isAligned bool) error {
	start, log := s.previous, &replica.record.log
	isKept, err := replica.contains(start)
	if err != nil {
		return err
	}
	if !isKept && start.Seq >= log.base.Seq {
		s.applyRollbacks(replica.record.rollbacks.ranges)
		if s.previous == start && start.Seq > log.tail.Seq && !isAligned {
			return nil // the replica may only be behind, after a power cut
		} else if s.previous == start {
			s.rollBack(0)
		}
	}
	s.isStartUnverified = false
	return nil
}

// advance moves the cursor past an entry, and appends the events for it.
func (s *subscriber) advance(events []Event, e *Entry, minSeq uint64) []Event {
	s.nextSeq, s.previous = e.Seq+1, e.Position()
	return append(appendUpdates(events, trackEntry(&s.tracker, e)), e.cloneForUser(minSeq))
}

// readEntries returns the next rollback, gaps and entries, also along with an error.
func (s *subscriber) readEntries(replica *snapshot[clientRecord], isAligned bool) (events []Event, err error) {
	if s.isStartUnverified && !replica.isLoaded {
		return nil, errStaleSnapshot
	} else if s.isStartUnverified {
		if err := s.verifyStart(replica, isAligned); err != nil {
			return nil, err
		}
	}
	if s.rollback.First != 0 {
		events, s.rollback = append(events, s.rollback), Rollback{}
	}
	log := &replica.record.log
	if s.nextSeq > log.tail.Seq {
		return events, nil
	}
	cached := s.cached
	s.cached, s.cachedBytes = nil, 0
	if len(cached) == 0 || cached[0].Seq < log.MinSeq() {
		return s.readStored(replica, events)
	}
	events = slices.Grow(events, len(cached))
	for _, e := range cached {
		events = s.advance(events, e, 0)
	}
	return events, nil
}

func (s *subscriber) readStored(replica *snapshot[clientRecord], events []Event) ([]Event, error) {
	log, from := &replica.record.log, s.nextSeq
	if s.previous.Seq+1 != from {
		from-- // to see whether the first one follows
	}
	size := 0
	for e, err := range replica.listEntries(Range{From: from, To: log.tail.Seq}) {
		if err != nil {
			return events, err
		}
		if e.Seq < s.nextSeq {
			// If another process has rolled back since the snapshot, this is not the entry that the reader was given.
			if err := replica.checkVersion(); err != nil {
				return events, err
			}
			s.previous = e.Position()
			continue
		}
		switch isPreviousKnown := s.previous.Seq+1 == e.Seq; {
		case e.Seq == log.tail.Seq && e.Seq >= log.MinSeq() && e.Hash != log.tail.Hash:
			return events, replica.newMismatchError(e.Seq)
		case e.Seq == s.nextSeq && (isPreviousKnown && s.previous.Hash == e.Prev || !isPreviousKnown && !s.isForked):
		case e.Seq > log.MinSeq():
			return events, replica.newMismatchError(s.nextSeq)
		default:
			events = append(events, Gap{s.nextSeq - 1, e.Seq})
		}
		events = s.advance(events, &e.Entry, log.MinSeq())
		size += e.estimateSize()
		if size >= eventPageSize || len(events) >= eventPageLength {
			return events, nil
		}
	}
	switch tail := log.tail; {
	case s.nextSeq > tail.Seq:
	case tail == log.base: // a rollback has removed all that a discard had left
		events = append(events, Gap{s.nextSeq - 1, tail.Seq + 1})
		s.nextSeq, s.previous = tail.Seq+1, tail
	default:
		return events, replica.newMismatchError(s.nextSeq)
	}
	return events, nil
}

func (s *subscriber) appendProgress(events []Event, drafts progress.Set, log *Log, alignment *alignmentState) []Event {
	return appendUpdates(events, s.tracker.Advance(drafts, func(input uint64) bool { return alignment.isConfirmed(input) && log.isOpen(input) }))
}

// ReadBefore returns the count entries (1 to 1,000) before next, oldest first, once it has verified that they lead to next.
// It stops early at the start of the log, where the server has discarded it, and after about 16 MiB: so repeat until there are none.
//
// Entries that the replica lacks are fetched and not stored, and for those it waits for the server.
// If the log no longer leads to next, the error matches [ErrRolledBack].
func (d *Dialog) ReadBefore(ctx context.Context, next Entry, count int) (entries []Entry, err error) {
	if count < 1 || count > maxPageLength || next.Seq == 0 {
		return nil, fmt.Errorf("acp: ReadBefore needs an entry of the log and a count of 1 to %d, got Seq %d and count %d", maxPageLength, next.Seq, count)
	}
	for last, size := next.getPrevious(), 0; last.Seq > 0 && len(entries) < count && size < maxPageBytes; {
		page, err := d.readPage(ctx, last, uint64(count-len(entries)))
		if err != nil {
			return nil, err
		} else if len(page) == 0 {
			break
		}
		for _, e := range page {
			entries, last, size = append(entries, e), e.getPrevious(), size+e.estimateSize()
		}
	}
	slices.Reverse(entries)
	return entries, nil
}

// readPage returns up to count entries from last backwards, from the replica or else from the server.
func (d *Dialog) readPage(ctx context.Context, last Position, count uint64) (page []Entry, err error) {
	info, err := d.Info(ctx)
	if err != nil {
		return nil, err
	} else if last.Seq < info.MinSeq {
		return d.fetchPage(ctx, last, count)
	}
	size := 0
	for e, err := range d.History(ctx, Range{From: max(info.MinSeq, last.Seq-min(last.Seq, count)+1), To: last.Seq, Reverse: true}) {
		if err != nil {
			return nil, err
		} else if e.Position() != last || size >= eventPageSize {
			break
		}
		page, last, size = append(page, e), e.getPrevious(), size+e.estimateSize()
	}
	if len(page) == 0 {
		return nil, ErrRolledBack
	}
	return page, nil
}

func (d *Dialog) fetchPage(ctx context.Context, last Position, count uint64) (page []Entry, err error) {
	var body []byte
	for size := uint64(1); uint64(len(body)) < size; {
		m := Message{Method: MethodRetrieve, Entry: Entry{Seq: last.Seq, Hash: last.Hash}}
		m.setNumber(fieldCount, count)
		m.setNumber(fieldOffset, uint64(len(body)))
		response, err := d.roundTrip(ctx, m)
		if errors.Is(err, &Error{Status: StatusConflict}) {
			return nil, ErrRolledBack
		} else if err != nil {
			return nil, err
		}
		if size, _ = response.getNumber(fieldPageSize); size > uint64(max(d.client.opts.MaxBody, largeBody)+maxHead) {
			return nil, newBodyTooLargeError(size, d.client.opts.MaxBody)
		} else if size > 0 && len(response.Body) == 0 {
			return nil, errors.New("acp: the server's page of entries ends before its Page-Size")
		}
		body = append(body, response.Body...)
	}
	in := NewReader(bytes.NewReader(body))
	in.MaxBody = func() int { return len(body) }
	for m := new(Message); uint64(len(page)) < count; last = m.getPrevious() {
		switch err := in.ReadInto(m); {
		case errors.Is(err, io.EOF):
			return page, d.checkAuthors(ctx, page)
		case err != nil:
			return nil, newChainError(last.Seq, "the server's page of entries is malformed: %v", err)
		case m.Position() != last || m.Sum() != last.Hash || m.Seq == 1 && m.Prev != Digest{}:
			return nil, newChainError(last.Seq, "the server's entry does not have the digest %s, which the next one names", last.Hash)
		}
		page = append(page, m.cloneForUser(0))
	}
	return page, d.checkAuthors(ctx, page)
}

func (d *Dialog) checkAuthors(ctx context.Context, entries []Entry) error {
	record, err := d.call(ctx, func(a *clientActor) (clientRecord, error) { return a.record, nil })
	for i := 0; i < len(entries) && err == nil; i++ {
		err = d.client.checkAuthor(&record, &entries[i])
	}
	return err
}

// checkAuthor checks the role and the signature of an entry's author. It requires less of the principal's own entries:
// another device may not sign, and in the prefix of a fork the agent's next entry vouches for them.
func (c *Client) checkAuthor(record *clientRecord, e *Entry) error {
	signatures, isAgent := c.opts.Signatures, record.isAgent(e.Author)
	isVoucher := record.summary.origin != nil && e.Seq == record.summary.origin.Last.Seq+1
	if !isAgent && (isVoucher || !record.isOwnerDevice(e.Author) || e.Type != Input && e.Type != Meta) {
		return newAuthorError(e)
	}
	if !isAgent || e.Type == Input && e.Author == record.principal {
		signatures.Require = signatures.Require && signatures.Signer != nil && e.Seq > record.summary.getOrigin().Last.Seq
	}
	return signatures.verifyEntry(record.log.id, e)
}

// fetchEntry searches backwards from the start of a partial replica, down to the entry after a Sequence.
// It fails with ErrOutcomeUnknown if none matches.
func (d *Dialog) fetchEntry(ctx context.Context, above uint64, matches func(Entry) bool) (Entry, error) {
	last, err := d.call(ctx, func(a *clientActor) (start Position, _ error) {
		if a.record.log.isPartial {
			start = a.record.log.base
		}
		return start, nil
	})
	for err == nil && last.Seq > above {
		var page []Entry
		if page, err = d.fetchPage(ctx, last, min(last.Seq-above, maxPageLength)); err != nil || len(page) == 0 {
			break
		}
		if i := slices.IndexFunc(page, matches); i >= 0 {
			return page[i], nil
		}
		last = page[len(page)-1].getPrevious()
	}
	return Entry{}, cmp.Or(err, ErrOutcomeUnknown)
}
