package acp

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/recency"
	"github.com/acp/acp/internal/wait"
)

// An actor's view of its stored dialog: how it learns of changes, reads the dialog and writes it.

const (
	pollInterval  = 250 * time.Millisecond
	pollPageSize  = 1000
	sweepInterval = 500 * time.Millisecond
	sweepWidth    = 64 // dialogs at once
)

// pollVersions finds the commits of other processes, a page of the actors in memory at a time, until ctx ends.
func (s *storage) pollVersions[A mailbox.Actor[A]](ctx context.Context, actors *mailbox.Registry[ADID, A], invalidate func(A)) {
	var cursor uint64
	mailbox.Poller[ADID, A]{
		Interval: pollInterval, PageSize: pollPageSize, Invalidate: invalidate,
		RemoveCurrent: func(versions map[ADID]uint64) error {
			for head, err := range s.List(ctx, Filter{IDs: slices.Collect(maps.Keys(versions))}) {
				if err != nil {
					return s.wrapError(err)
				} else if versions[head.ID] == head.Version {
					delete(versions, head.ID)
				}
			}
			return nil
		},
		ListChanges: func() ([]ADID, bool) {
			if lister, ok := StoreAs[ChangeLister](s.Store); ok {
				if changes, err := lister.ListChanges(ctx, cursor); err == nil {
					cursor = changes.Cursor
					return changes.IDs, changes.IsComplete
				}
			}
			return nil, false
		},
	}.Run(ctx, actors)
}

// sweepDue posts a job to each dialog that is due and passes a filter, until ctx ends.
func (s *storage) sweepDue[A mailbox.Actor[A]](ctx context.Context, actors *mailbox.Registry[ADID, A], filter func(Head) bool, handleDueTime func(A), logger *errorLogger) {
	slots := semaphore.NewWeighted(sweepWidth)
	job := func(actor A) {
		handleDueTime(actor)
		slots.Release(1)
	}
	for interval := time.Duration(0); wait.For(ctx, interval); {
		start, skippedCount := time.Now(), 0
		for head, err := range s.List(ctx, Filter{DueBy: s.Now()}) {
			if err != nil && ctx.Err() == nil {
				logger.reportError(s.wrapError(err))
			}
			if err == nil && !filter(head) {
				skippedCount++
			} else if err != nil || slots.Acquire(ctx, 1) != nil || !actors.Post(head.ID, job) {
				break
			}
		}
		interval = sweepInterval
		if skippedCount > pollPageSize { // they will all be listed again
			interval = max(interval, 2*time.Since(start))
		}
	}
}

// A snapshot is one process's view of a stored dialog, whose head is an R: serverRecord or clientRecord.
// Another process may write to the dialog at any time. Then a read through the snapshot that does
// not fit its head fails with errStaleSnapshot, and a commit with ErrConflict.
type snapshot[R any] struct {
	store    *storage
	id       ADID
	version  uint64 // 0 if the dialog does not exist
	record   R
	isLoaded bool // false after a failed commit, or a notice of another writer
}

var errStaleSnapshot = errors.New("acp: another process has changed the dialog")

func asHeadRecord[R any](record *R) headRecord { return any(record).(headRecord) }

func (s *snapshot[R]) exists() bool { return s.version != 0 }

func (s *snapshot[R]) invalidate() { s.isLoaded = false }

func (s *snapshot[R]) getLog() *Log { return &asHeadRecord(&s.record).getDialog().log }

// readLatest returns a snapshot of the stored head.
func (s *snapshot[R]) readLatest() (snapshot[R], error) {
	latest := snapshot[R]{store: s.store, id: s.id}
	head, err := s.store.Load(context.Background(), s.id)
	if err != nil || head.Version == 0 {
		return latest, s.store.wrapError(err)
	}
	latest.version = head.Version
	err = decodeHead(head, asHeadRecord(&latest.record))
	return latest, err
}

// classifyError turns ErrDamaged into errStaleSnapshot if the head has changed since the snapshot was taken.
func (s *snapshot[R]) classifyError(err error) error {
	if err == nil || !errors.Is(err, ErrDamaged) {
		return err
	}
	return cmp.Or(s.checkVersion(), err)
}

// checkVersion returns errStaleSnapshot if the head has changed since the snapshot was taken.
func (s *snapshot[R]) checkVersion() error {
	head, err := s.store.Load(context.Background(), s.id)
	if err == nil && head.Version != s.version {
		return errStaleSnapshot
	}
	return s.store.wrapError(err)
}

// newMismatchError returns the error for an entry that is not what the head implies.
func (s *snapshot[R]) newMismatchError(seq uint64) error {
	return s.classifyError(newMissingEntryError(s.id, seq))
}

// isTransientReadError reports whether a failed read says nothing about the dialog, and should be repeated after a reload.
func isTransientReadError(err error) bool {
	return errors.Is(err, errStaleSnapshot) || isStoreError(err)
}

func (s *snapshot[R]) listEntries(r Range) iter.Seq2[*storedEntry, error] {
	return func(yield func(*storedEntry, error) bool) {
		for e, err := range s.store.listEntries(context.Background(), s.id, r) {
			if !yield(e, s.classifyError(err)) {
				return
			}
		}
	}
}

func (s *snapshot[R]) findEntry(r Range, matches func(*Entry) bool) (Entry, error) {
	e, err := s.store.findEntry(s.id, r, matches)
	return e, s.classifyError(err)
}

func (s *snapshot[R]) readEntry(seq uint64) (Entry, error) {
	e, err := s.store.readEntry(s.id, seq)
	return e, s.classifyError(err)
}

// readDigest is the DigestSource of the snapshot's log.
func (s *snapshot[R]) readDigest(seq uint64) (Digest, error) {
	e, err := s.readEntry(seq)
	return e.Hash, err
}

// contains reports whether p is on the chain.
func (s *snapshot[R]) contains(p Position) (bool, error) { return s.getLog().Contains(p, s.readDigest) }

// readInput returns the input entry at a Sequence.
func (s *snapshot[R]) readInput(seq uint64) (Entry, error) {
	e, err := s.findEntry(Range{From: seq, To: seq}, func(e *Entry) bool { return e.Type == Input })
	if log := s.getLog(); err == nil && e.Seq == 0 {
		err = newRefusal(StatusInvalid, "Target-Seq %d is not an input entry in the retained range [%d, %d]", seq, log.MinSeq(), log.tail.Seq)
	}
	return e, err
}

// findClosingEntry returns the entry that closed the turn of an input. Its Seq is 0 if the log has none,
// or if the chain does not reach the input: after a restore, another input may have had that Sequence.
func (s *snapshot[R]) findClosingEntry(input uint64) (Entry, error) {
	log := s.getLog()
	if input < log.MinSeq() && !log.isPartial {
		return Entry{}, nil
	}
	return s.findEntry(Range{From: max(input+1, log.MinSeq()), To: log.tail.Seq}, func(e *Entry) bool { return e.Target == input })
}

// findRecentEntry searches the last recentEntryCount entries, as far as they lie above a Sequence. Its Seq is 0 if none matches.
func (s *snapshot[R]) findRecentEntry(above uint64, matches func(*Entry) bool) (Entry, error) {
	tail := s.getLog().tail.Seq
	return s.findEntry(Range{From: max(above, tail-min(tail, recentEntryCount)) + 1, To: tail}, matches)
}

// lookUpKey returns the Sequence at which an event with the author and key of e is committed, or 0.
func (s *snapshot[R]) lookUpKey(e *Entry) (uint64, error) {
	return s.lookUpIndex(asHeadRecord(&s.record).getDialog().formatKeyItem(e), e)
}

// lookUpIndex returns the Sequence in a keyIndex item, or 0 if there is none. It fails if that is for other content than e's.
func (s *snapshot[R]) lookUpIndex(itemKey string, e *Entry) (uint64, error) {
	if itemKey == "" {
		return 0, nil
	}
	var index keyIndex
	found, err := s.store.readItem(s.id, itemKey, &index)
	if err == nil && found && index.content != e.sumContent() {
		return 0, newKeyReusedError(e)
	}
	return index.seq, err
}

// readCommitted returns the entry at seq, which an index names for e. If it was discarded, e stands in for it.
func (s *snapshot[R]) readCommitted(e Entry, seq uint64) (Entry, error) {
	switch log := s.getLog(); {
	case seq > log.tail.Seq:
		return Entry{}, s.newMismatchError(seq) // the index is newer than the snapshot
	case seq >= log.MinSeq():
		stored, err := s.readEntry(seq)
		if err == nil && stored.Cursor != e.Cursor {
			err = s.newMismatchError(seq) // it was replaced after the index was read
		}
		return stored, err
	}
	e.Seq, e.Prev, e.Hash, e.Unverified = seq, Digest{}, Digest{}, true
	return e, nil
}

// A snapshotOwner is the role-specific part of [snapshot.transact].
type snapshotOwner[R any] interface {
	// reload brings the snapshot up to date, and acts on what other processes have done.
	reload() error
	// handleCommit acts on a transaction that was written. previous is the record before it.
	handleCommit(tx *transaction[R], previous *R)
}

// A readPolicy says when a transaction that writes nothing may end. One that writes is checked by its commit.
type readPolicy uint8

const (
	trustSnapshot  readPolicy = iota // its result may come from a stale snapshot
	verifySnapshot                   // its result counts only from a snapshot that has just been loaded
)

// transact commits what fill puts in a transaction. It is the one loop that repeats work on a stale snapshot.
// So fill may run many times: it changes only tx, and leaves other effects to tx's callbacks.
func (s *snapshot[R]) transact(owner snapshotOwner[R], policy readPolicy, fill func(*transaction[R]) error) error {
	tx, ok := s.store.transactions.Get().(*transaction[R])
	if !ok {
		tx = newTransaction[R]()
	}
	defer s.store.transactions.Put(tx)
	for {
		isVerified := !s.isLoaded || policy == trustSnapshot
		if err := s.load(owner); err != nil {
			return err
		}
		tx.begin(s)
		err := s.classifyError(fill(tx))
		if tx.isDirty && err == nil {
			isVerified, err = true, s.commit(tx)
		}
		isStale := !isVerified || err != nil && (errors.Is(err, errStaleSnapshot) || errors.Is(err, ErrConflict) && tx.isSubmitted)
		if err == nil && !isStale {
			tx.finishCommit(owner)
			return nil
		}
		if isStale || tx.isDirty {
			s.invalidate()
		}
		tx.finishRollback()
		if !isStale {
			return err
		}
	}
}

// load has the owner reload the snapshot if need be, until that sees a consistent state.
func (s *snapshot[R]) load(owner snapshotOwner[R]) (err error) {
	if s.isLoaded {
		return nil
	}
	for err = errStaleSnapshot; errors.Is(err, errStaleSnapshot); {
		err = owner.reload()
	}
	return err
}

func (s *snapshot[R]) commit(tx *transaction[R]) error {
	head := &tx.write[0].Head
	if tx.isRemoved {
		tx.record = *new(R)
	} else {
		head.Version, head.State = newRandomID(), tx.encoder.Encode(s.id.getSalt(), tx.head)
	}
	tx.isSubmitted = true
	if err := s.store.committer.Commit(&tx.write); err != nil {
		return err
	}
	tx.previous = s.record
	s.version, s.record = head.Version, tx.record
	return nil
}

// A transaction is the next write to a dialog, with the record that it will leave.
type transaction[R any] struct {
	changeSet
	record   R
	previous R // the record that it has replaced
}

// A changeSet is the part of a transaction that is the same for both roles.
type changeSet struct {
	head    headRecord    // points to the transaction's record
	dialog  *dialogRecord // likewise
	now     clock.Instant
	entries []*Entry // those that it adds

	id      ADID
	write   [1]Write
	encoder codec.Codec // holds what the write points to

	isDirty, isRemoved, isSubmitted bool
	commitCallbacks                 []func()
	rollbackCallbacks               []func()
}

func newTransaction[R any]() *transaction[R] {
	tx := new(transaction[R])
	tx.head = asHeadRecord(&tx.record)
	tx.dialog = tx.head.getDialog()
	return tx
}

// maxPooledBuffer bounds the buffer that a transaction keeps for its next use.
const maxPooledBuffer = 1 << 20

func (tx *transaction[R]) begin(s *snapshot[R]) {
	tx.record, tx.id, tx.now = s.record, s.id, s.store.getTime()
	w := &tx.write[0]
	w.Expect, w.Head.ID, w.Lazy = s.version, s.id, true
}

// afterCommit has f run if the transaction succeeds, also if it writes nothing.
func (tx *changeSet) afterCommit(f func()) { tx.commitCallbacks = append(tx.commitCallbacks, f) }

// afterRollback has f run if the transaction fails or is repeated. After a store error it may yet have been written.
func (tx *changeSet) afterRollback(f func()) {
	tx.rollbackCallbacks = append(tx.rollbackCallbacks, f)
}

func (tx *transaction[R]) finishCommit(owner snapshotOwner[R]) {
	for _, f := range tx.commitCallbacks {
		f()
	}
	if tx.isDirty {
		owner.handleCommit(tx, &tx.previous)
	}
	tx.reset()
}

func (tx *changeSet) finishRollback() {
	for _, f := range tx.rollbackCallbacks {
		f()
	}
	tx.reset()
}

// reset empties the transaction, and keeps its buffers.
func (tx *changeSet) reset() {
	w := &tx.write[0]
	*w = Write{Records: clearSlice(w.Records), Items: clearSlice(w.Items), IndexKeys: clearSlice(w.IndexKeys)}
	tx.encoder.Reset(maxPooledBuffer)
	tx.entries, tx.commitCallbacks, tx.rollbackCallbacks = clearSlice(tx.entries), clearSlice(tx.commitCallbacks), clearSlice(tx.rollbackCallbacks)
	tx.isDirty, tx.isRemoved, tx.isSubmitted = false, false, false
}

func clearSlice[T any](s []T) []T {
	clear(s)
	return s[:0]
}

// setHead sets the fields by which a store indexes the dialog.
func (tx *changeSet) setHead(owner Identity, due clock.Instant, size int64) {
	head := &tx.write[0].Head
	if head.Owner = owner; !tx.isRemoved {
		head.Due, head.Size = due.Time(), size
	}
}

// markDirty has the transaction written, though a power cut may undo it.
func (tx *changeSet) markDirty() { tx.isDirty = true }

// markDurable has the transaction written and synced.
func (tx *changeSet) markDurable() { tx.isDirty, tx.write[0].Lazy = true, false }

// putEntry stores e, which the record's log already has as its tail.
func (tx *changeSet) putEntry(e *Entry, lowestSeq uint64) {
	w := &tx.write[0]
	w.Records = append(w.Records, encodeEntry(&tx.encoder, tx.id, e, lowestSeq))
	tx.entries = append(tx.entries, e)
	tx.dialog.updated = tx.now
	tx.markDirty()
}

// putIndex records under itemKey, unless that is "", that the event e is committed at seq.
func (tx *changeSet) putIndex(itemKey string, e *Entry, seq uint64) {
	if itemKey != "" {
		tx.putItem(itemKey, &keyIndex{seq, e.sumContent()})
	}
}

func (tx *changeSet) putItem(key string, v codec.Value) {
	tx.write[0].Items = append(tx.write[0].Items, Item{key, tx.encoder.Encode(tx.id.getSalt(), v)})
	tx.markDirty()
}

func (tx *changeSet) deleteItem(key string) {
	tx.write[0].Items = append(tx.write[0].Items, Item{Key: key})
	tx.markDirty()
}

// discardBefore drops the entries below a checkpoint that both sides have, and reports whether the log allows it.
func (tx *changeSet) discardBefore(checkpoint Entry) bool {
	if !tx.dialog.log.Discard(checkpoint) {
		return false
	}
	tx.write[0].DropBelow = checkpoint.Seq
	tx.markDirty()
	return true
}

// dropEntriesFrom removes the entries from a Sequence on.
func (tx *changeSet) dropEntriesFrom(seq uint64) {
	tx.write[0].DropFrom = seq
	tx.markDurable()
}

// purgeContents erases the dialog's entries, items and blobs.
func (tx *changeSet) purgeContents() {
	tx.write[0].Purge = true
	tx.markDurable()
}

func (tx *changeSet) isPurge() bool { return tx.write[0].Purge }

// removeDialog erases the dialog with its head.
func (tx *changeSet) removeDialog() {
	tx.isRemoved = true
	tx.purgeContents()
}

// putIndexKey sets the dialog's rank in a named index, or for 0 removes it from there.
func (tx *changeSet) putIndexKey(name string, rank int64) {
	tx.write[0].IndexKeys = append(tx.write[0].IndexKeys, IndexKey{name, rank})
	tx.markDirty()
}

// getLastActivity returns the last entry that tx adds, other than a checkpoint, or nil.
func (tx *changeSet) getLastActivity() *Entry {
	for _, e := range slices.Backward(tx.entries) {
		if !e.isCheckpoint() {
			return e
		}
	}
	return nil
}

func (tx *changeSet) updatePreview() {
	for _, e := range slices.Backward(tx.entries) {
		if preview := e.getPreview(); preview != "" {
			tx.dialog.summary.preview = preview
			return
		}
	}
}

// updateSummary follows setHead in a transaction that writes a listed dialog. activity is the time of what it adds, or 0.
func (tx *changeSet) updateSummary(previous *summary, ranker *recency.Ranker, activity clock.Instant) {
	current, w := &tx.dialog.summary, &tx.write[0]
	tx.updatePreview()
	rank, isArchived := current.rank, current.isArchived
	if activity != 0 || rank == 0 {
		current.activity = cmp.Or(activity, tx.dialog.getActivity())
		rank = ranker.GetRank(rank, toRank(current.activity), toRank(tx.now))
	}
	if current.metadata != previous.metadata {
		isArchived = metadata.Decode(current.metadata).Archived
	}
	if isArchived != current.isArchived {
		w.IndexKeys = appendListKeys(w.IndexKeys, w.Head.Owner, current.isArchived, 0)
	}
	if isArchived != current.isArchived || rank != current.rank {
		w.IndexKeys = appendListKeys(w.IndexKeys, w.Head.Owner, isArchived, rank)
	}
	current.rank, current.isArchived = rank, isArchived
}

// updateMetadata applies an update to the dialog in tx.
func updateMetadata(tx *transaction[serverRecord], update metadata.Update) error {
	updated, err := metadata.Apply(tx.record.summary.metadata, update)
	if err == nil {
		setMetadata(tx, updated)
	}
	return toMetadataRefusal(err)
}

func setMetadata(tx *transaction[serverRecord], updated string) {
	if s := &tx.record.summary; s.metadata != updated {
		s.metadata, s.revision = updated, max(uint64(tx.now), s.revision+1) // a restore does not take it back for long
		tx.markDurable()
	}
}
