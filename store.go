package acp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/groupcommit"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/memstore"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/syntax"
)

// ErrConflict is a [Store]'s answer to a [Write] whose Expect is not the stored version.
var ErrConflict = errors.New("acp: the dialog was changed by another writer")

// A Store keeps the records of dialogs, and knows no rule of the protocol. A client and a server
// each need their own; several processes of one role may share one. Package acptest has a kit
// that proves a Store right.
//
// Its methods may be called concurrently, and time out by themselves if the storage hangs.
// It neither changes nor keeps the slices in a [Write]. The caller may keep those that it returns, and does not change them.
// An iterator reads a bounded page at a time, and holds no lock while it yields. The error for a full disk matches [syscall.ENOSPC].
//
// The zero ADID names no dialog, but a server stores its own records under it. Listing all skips it, as it is above no [Filter.After].
//
// A Store that wraps another should have the method Unwrap() Store: see [StoreAs].
type Store interface {
	// Load returns the head of a dialog. Its Version is 0 if there is none.
	Load(ctx context.Context, id ADID) (Head, error)
	// Commit applies writes to distinct dialogs, each one atomically, and returns an error for each, or nil if all succeed.
	// After [ErrConflict] that write changed nothing; after another error its outcome is unknown.
	// Unless all are Lazy, they and all earlier writes are durable when it returns: one sync serves them all.
	Commit(ctx context.Context, writes []Write) []error
	// Records yields the records that exist in a range of a dialog's log.
	Records(ctx context.Context, id ADID, r Range) iter.Seq2[Record, error]
	// Item returns the value of an item, or nil if there is none.
	Item(ctx context.Context, id ADID, key string) ([]byte, error)
	// Items yields the items of a dialog whose keys have a prefix, in the order of the keys' bytes.
	Items(ctx context.Context, id ADID, prefix string) iter.Seq2[Item, error]
	// List yields the heads that match a filter.
	List(ctx context.Context, f Filter) iter.Seq2[Head, error]
	// Usage returns how many dialogs have an owner, and the sum of their Size.
	Usage(ctx context.Context, owner Identity) (dialogs int, size int64, err error)
	// Now returns the time on the clock that all users of the store share. It does no I/O.
	Now() time.Time
}

// A Head is the one record that every write to a dialog replaces.
type Head struct {
	ID ADID
	// Version is a random number below 2^53, new with each write. Unlike a
	// count it does not repeat after a restore from a backup.
	Version uint64
	// Owner never changes.
	Owner Identity
	// Due is when the dialog next has scheduled work, or zero for never. It has whole milliseconds.
	Due time.Time
	// Size is about the space that the dialog's assets and, on a server, its log take.
	Size  int64
	State []byte
}

// A Record is a stored entry.
type Record struct {
	Seq  uint64
	Data []byte
}

// An Item is any other value that belongs to a dialog. Its key is ASCII, and its value not empty.
type Item struct {
	Key   string
	Value []byte
}

// A Range selects the records with From <= Seq <= To. Both are below 2^53.
type Range struct {
	From, To uint64
	Reverse  bool // yield the last one first
}

// A Filter selects heads by one of IDs, DueBy and Owner. With none, it selects all.
type Filter struct {
	// IDs selects those of these dialogs that exist, in any order.
	IDs []ADID
	// DueBy selects the dialogs that are due at or before a time, the earliest first.
	DueBy time.Time
	// Owner selects a principal's dialogs, in the order of the ADIDs' bytes.
	Owner Identity
	// After skips to the ADIDs above it, when listing by Owner or listing all.
	After ADID
}

// A Write changes one dialog. Its parts apply in the order of its fields.
type Write struct {
	// Expect is the Version that the stored head must have, or 0 if there must be none.
	Expect uint64
	// Head replaces the head. With Version 0, which comes only with Purge, it removes it.
	Head Head
	// Purge erases all records, items, index keys and blobs of the dialog, from every file that the store controls.
	Purge bool
	// DropBelow, unless 0, removes the records with a lower Seq.
	DropBelow uint64
	// DropFrom, unless 0, removes the records with that Seq or a higher one.
	DropFrom uint64
	// Records are added. They are consecutive, and above all that remain.
	Records []Record
	// Items are set, in order. One with a nil Value is removed.
	Items []Item
	// IndexKeys are set, and have distinct names. A store that is no [Indexer] ignores them.
	IndexKeys []IndexKey
	// Lazy means that a power cut may undo this write, along with all that came after it.
	Lazy bool
}

// StoreAs returns the first store that implements T, such as [BlobStore], [Bus] or [HealthChecker],
// among s and the stores that its method Unwrap() Store leads to.
func StoreAs[T any](s Store) (found T, ok bool) {
	for s != nil {
		found, ok = s.(T)
		if ok {
			break
		}
		wrapper, isWrapper := s.(interface{ Unwrap() Store })
		if !isWrapper {
			break
		}
		s = wrapper.Unwrap()
	}
	return found, ok
}

// A BlobStore is a [Store] that can hold assets, in constant memory.
// A blob belongs to a dialog. Its name has up to 64 of the characters a-z and 0-9.
type BlobStore interface {
	// WriteBlob writes what src yields to a blob, which it creates if necessary, from an offset no
	// greater than its size. It keeps what it got even if src fails, and that is durable on return.
	WriteBlob(ctx context.Context, id ADID, name string, offset int64, src io.Reader) (written int64, err error)
	// OpenBlob reads a blob from an offset. The error for a missing one matches [io/fs.ErrNotExist].
	OpenBlob(ctx context.Context, id ADID, name string, offset int64) (io.ReadCloser, error)
	// BlobSize returns the size of a blob, which is 0 for a missing one.
	BlobSize(ctx context.Context, id ADID, name string) (int64, error)
	// RemoveBlob removes a blob, if it exists.
	RemoveBlob(ctx context.Context, id ADID, name string) error
}

// An IndexKey is the position of a dialog in a named index. A dialog has at most one in each.
type IndexKey struct {
	Name string // UTF-8 of up to 2,500 bytes, without control characters
	Rank int64  // below 2^53; 0 removes the dialog from the index
}

// An IndexEntry is a dialog in an index.
type IndexEntry struct {
	ID   ADID
	Rank int64
}

// MigrationIndex names the index into which a store puts all its dialogs, with Rank 1, when it becomes an [Indexer].
// A client or server then writes their keys, and removes them from it.
const MigrationIndex = "migration"

// An Indexer is a [Store] that keeps the IndexKeys of each [Write]. Without one, a list of dialogs reads every head of their owner.
type Indexer interface {
	// ListIndex returns up to limit entries of an index, in descending order of Rank and then of the ADIDs' bytes.
	// It starts below an entry, which need not exist.
	ListIndex(ctx context.Context, name string, below IndexEntry, limit int) ([]IndexEntry, error)
}

// A HealthChecker is a [Store] that can test whether commits would succeed. [Server.Ready] calls it.
type HealthChecker interface {
	// CheckHealth fails if the store cannot commit now: it is unreachable, read-only, full or without its standby.
	CheckHealth(ctx context.Context) error
}

// A ChangeLister is a [Store] that knows which dialogs were written. Without one, clients and servers
// keep reading the heads of all their dialogs in memory, to find the commits of other processes.
type ChangeLister interface {
	// ListChanges returns the dialogs that any process has written since the call that returned cursor. The first call passes 0.
	ListChanges(ctx context.Context, cursor uint64) (Changes, error)
}

// Changes is the result of [ChangeLister.ListChanges].
type Changes struct {
	IDs    []ADID // may have duplicates, and dialogs that did not change
	Cursor uint64 // for the next call
	// IsComplete guarantees that no head outside IDs has changed, not even by a restore from a backup.
	// If it is false, the caller reads the heads of all its dialogs in memory.
	IsComplete bool
}

// MaxNotice is the size of the largest notice that a [Bus] is given: 4,096 bytes.
const MaxNotice = notice.MaxSize

// A Bus is a [Store] that carries notices between the servers that share it: wake-ups and progress.
// It may lose any. Without one, servers find each other's commits by polling.
type Bus interface {
	// Publish sends a notice to all subscribers, and owns it from then on. It never blocks.
	Publish(notice []byte)
	// Subscribe passes notices to handle, which never blocks and owns them, until ctx ends.
	Subscribe(ctx context.Context, handle func(notice []byte))
}

// An AddressedBus is a [Bus] that can carry a notice to one server. A server then receives
// only the notices of the dialogs that it serves, however many other servers there are.
// Either all servers that share a store use an AddressedBus, or none does.
type AddressedBus interface {
	Bus
	// PublishTo is like Publish, but sends only to the subscriber at address, which is never 0.
	PublishTo(address uint64, notice []byte)
	// SubscribeAt is like Subscribe, but also receives the notices that PublishTo sends to address.
	SubscribeAt(ctx context.Context, address uint64, handle func(notice []byte))
}

// NewMemoryStore returns a [Store] and [BlobStore] that loses its contents when the process ends.
func NewMemoryStore() Store { return &memoryStore{memstore.New[ADID, Identity]()} }

// A memoryStore adds to package memstore the methods that have types of this package.
type memoryStore struct {
	*memstore.Store[ADID, Identity]
}

type memoryHead = memstore.Head[ADID, Identity]

func (s *memoryStore) Now() time.Time { return time.Now() }

func (s *memoryStore) Load(_ context.Context, id ADID) (Head, error) { return Head(s.GetHead(id)), nil }

func (s *memoryStore) Commit(_ context.Context, writes []Write) []error {
	errs := make([]error, len(writes))
	for i := range writes {
		if w := &writes[i]; !s.Update(w.Expect, (*memoryHead)(&w.Head), w.Purge, w.applyToMemory) {
			errs[i] = ErrConflict
		}
	}
	return errs
}

func (w *Write) applyToMemory(contents *memstore.Contents) {
	if w.DropBelow != 0 || w.DropFrom != 0 {
		contents.Records.Retain(w.DropBelow, cmp.Or(w.DropFrom, syntax.MaxNumber+1)-1)
	}
	for _, r := range w.Records {
		contents.Records.Append(r.Seq, r.Data)
	}
	for _, item := range w.Items {
		contents.SetItem(item.Key, item.Value)
	}
}

func (s *memoryStore) Records(_ context.Context, id ADID, r Range) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		records := s.GetRecords(id)
		for seq, data := range records.ListRecords(r.From, r.To, r.Reverse) {
			if !yield(Record{seq, data}, nil) {
				return
			}
		}
	}
}

func (s *memoryStore) Items(_ context.Context, id ADID, prefix string) iter.Seq2[Item, error] {
	return func(yield func(Item, error) bool) {
		for _, item := range s.ListItems(id, prefix) {
			if !yield(Item(item), nil) {
				return
			}
		}
	}
}

func (s *memoryStore) List(_ context.Context, f Filter) iter.Seq2[Head, error] {
	return func(yield func(Head, error) bool) {
		for _, head := range s.selectHeads(f) {
			if !yield(Head(head), nil) {
				return
			}
		}
	}
}

func (s *memoryStore) selectHeads(f Filter) []memoryHead {
	switch {
	case f.IDs != nil:
		return s.ListByID(f.IDs)
	case !f.DueBy.IsZero():
		return s.ListDue(f.DueBy)
	}
	return s.ListByOwner(f.Owner, f.After)
}

// newRandomID returns a number that no other writer will choose.
func newRandomID() uint64 { return 1 + rand.Uint64N(syntax.MaxNumber) }

// How a client or a server reads and writes its Store.

// storage wraps a Store: it batches commits, decodes what it reads, and marks the store's errors.
type storage struct {
	Store
	committer    groupcommit.Committer[Write]
	transactions *sync.Pool // they are large, and a turn takes five
	lists        listState

	commitCount     atomic.Uint64
	commitFailure   atomic.Pointer[commitFailure] // of the last batch, or nil
	lastFailureTime atomic.Int64                  // a clock.Instant, of any operation
}

type commitFailure struct {
	err  error
	time time.Time
}

func newStorage(store Store, hooks *Hooks, pool *mailbox.Pool) *storage {
	s := &storage{Store: store, transactions: new(sync.Pool)}
	s.committer.Apply = func(writes []Write) []error {
		if isBatched := len(writes) > 1; pool.LastCommitWasBatched.Load() != isBatched {
			pool.LastCommitWasBatched.Store(isBatched)
		}
		if hooks.Commit != nil {
			defer func(start time.Time) { hooks.Commit(len(writes), time.Since(start)) }(time.Now())
		}
		return s.commitBatch(writes)
	}
	return s
}

func (s *storage) commitBatch(writes []Write) []error {
	errs := s.Commit(context.Background(), writes)
	if errs == nil {
		errs = make([]error, len(writes))
	} else if len(errs) != len(writes) {
		errs = slices.Repeat([]error{fmt.Errorf("Store.Commit returned %d errors for %d writes", len(errs), len(writes))}, len(writes))
	}
	var failure *commitFailure
	for i, err := range errs {
		if err = s.wrapError(err); err != nil && isStoreError(err) {
			if failure == nil {
				errs = slices.Clone(errs) // the store's slice is not changed
			}
			errs[i], failure = err, &commitFailure{err, time.Now()}
		}
	}
	if failure != nil || s.commitFailure.Load() != nil {
		s.commitFailure.Store(failure)
	}
	s.commitCount.Add(1)
	return errs
}

// wrapError marks an error of the Store, unless it concerns only one dialog.
func (s *storage) wrapError(err error) error {
	if err == nil || errors.Is(err, ErrConflict) || errors.Is(err, ErrDamaged) {
		return err
	}
	s.lastFailureTime.Store(int64(s.getTime()))
	return &storeError{err}
}

// wrapReadError is wrapError for a read that ctx may have ended, which is no failure of the Store.
func (s *storage) wrapReadError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return err
	}
	return s.wrapError(err)
}

func (s *storage) getTime() clock.Instant { return clock.Instant(s.Now().UnixMilli()) }

// commitFailureLifetime is how long a failed commit counts if no other follows it. A server
// that is taken out of rotation gets no more writes, and must still be able to return.
const commitFailureLifetime = 10 * time.Second

// checkHealth fails if the store does not answer, or cannot commit.
func (s *storage) checkHealth(ctx context.Context) error {
	if failure := s.commitFailure.Load(); failure != nil && time.Since(failure.time) < commitFailureLifetime {
		return failure.err
	}
	if checker, ok := StoreAs[HealthChecker](s.Store); ok {
		return checker.CheckHealth(ctx)
	}
	_, err := s.Load(ctx, ADID{})
	return err
}

// listEntries yields the entries in a range. Each overwrites the one before it.
func (s *storage) listEntries(ctx context.Context, id ADID, r Range) iter.Seq2[*storedEntry, error] {
	return func(yield func(*storedEntry, error) bool) {
		if r.From > r.To {
			return
		}
		var e storedEntry
		for record, err := range s.Records(ctx, id, r) {
			if err != nil {
				err = s.wrapReadError(ctx, err)
			} else {
				err = e.decode(id, record)
			}
			if !yield(&e, err) || err != nil {
				return
			}
		}
	}
}

// findEntry returns the first entry in a range that matches. Its Seq is 0 if none does.
func (s *storage) findEntry(id ADID, r Range, matches func(*Entry) bool) (Entry, error) {
	for e, err := range s.listEntries(context.Background(), id, r) {
		if err != nil {
			return Entry{}, err
		}
		if matches(&e.Entry) {
			return e.Entry, nil
		}
	}
	return Entry{}, nil
}

// readEntry returns an entry that should exist.
func (s *storage) readEntry(id ADID, seq uint64) (Entry, error) {
	e, err := s.findEntry(id, Range{From: seq, To: seq}, func(*Entry) bool { return true })
	if err == nil && e.Seq == 0 {
		err = newMissingEntryError(id, seq)
	}
	return e, err
}

func newMissingEntryError(id ADID, seq uint64) error {
	return fmt.Errorf("%w: entry %d of dialog %s is missing", ErrDamaged, seq, id)
}

// readItem decodes an item into v, and reports whether it exists.
func (s *storage) readItem(id ADID, key string, v codec.Value) (bool, error) {
	value, err := s.Item(context.Background(), id, key)
	if err != nil || value == nil {
		return false, s.wrapError(err)
	}
	return true, decodeItem(id, Item{key, value}, v)
}

// listItems yields the items of a dialog whose keys have a prefix.
func (s *storage) listItems(id ADID, prefix string) iter.Seq2[Item, error] {
	return func(yield func(Item, error) bool) {
		for item, err := range s.Items(context.Background(), id, prefix) {
			if !yield(item, s.wrapError(err)) || err != nil {
				return
			}
		}
	}
}

const migrationStepLength = 256

// prepareIndexes reports whether every dialog has its index keys. Those that the store's
// migration has left without them get them now or, if they are many, in the background.
func (s *storage) prepareIndexes(ctx context.Context, indexer Indexer, startWorker func(func(context.Context)) bool) (bool, error) {
	if s.lists.isIndexed.Load() || s.lists.isMigrating.Load() {
		return s.lists.isIndexed.Load(), nil
	}
	below, err := indexTop, error(nil)
	for try := 0; try < maxListReads && err == nil && below == indexTop; try++ { // a step that meets another writer does not advance
		below, err = s.migrateHeads(ctx, indexer, below)
	}
	if err != nil || below.Rank == 0 || s.lists.isMigrating.Swap(true) {
		return s.lists.isIndexed.Load(), err
	}
	startWorker(func(ctx context.Context) {
		defer s.lists.isMigrating.Store(false) // after an error, the next list starts again
		for err := error(nil); err == nil && below.Rank != 0 && ctx.Err() == nil; {
			below, err = s.migrateHeads(ctx, indexer, below)
		}
	})
	return false, nil
}

// migrateHeads indexes some dialogs of the MigrationIndex. It returns where to continue, or zero once none is left but damaged ones.
func (s *storage) migrateHeads(ctx context.Context, indexer Indexer, below IndexEntry) (IndexEntry, error) {
	entries, err := indexer.ListIndex(ctx, MigrationIndex, below, migrationStepLength)
	if err != nil {
		return below, err
	}
	var writes []Write
	for head, err := range s.List(ctx, Filter{IDs: listIndexedIDs(entries)}) {
		if err != nil {
			return below, err
		}
		if w, err := s.buildMigration(head); err == nil {
			writes = append(writes, w)
		} else if isStoreError(err) {
			return below, err
		}
	}
	if len(writes) > 0 {
		if err := errors.Join(s.commitBatch(writes)...); errors.Is(err, ErrConflict) {
			return below, nil // the next step reads those heads again
		} else if err != nil {
			return below, err
		}
	}
	if len(entries) == migrationStepLength {
		return entries[len(entries)-1], nil
	}
	s.lists.isIndexed.Store(true)
	return IndexEntry{}, nil
}

func (s *storage) buildMigration(head Head) (Write, error) {
	record, isHidden, err := decodeRecord(head)
	if err != nil {
		return Write{}, err
	}
	w, r := Write{Expect: head.Version, Head: head, IndexKeys: []IndexKey{{Name: MigrationIndex}}, Lazy: true}, record.getDialog()
	if !isHidden {
		if r.summary.preview, err = s.findPreview(head.ID, &r.log); isStoreError(err) {
			return Write{}, err
		}
		r.summary.activity, r.summary.rank = r.getActivity(), r.getRank()
		w.IndexKeys = appendListKeys(w.IndexKeys, head.Owner, r.summary.isArchived, r.summary.rank)
	}
	w.Head.Version, w.Head.State = newRandomID(), new(codec.Codec).Encode(head.ID.getSalt(), record)
	return w, nil
}

// findPreview looks for the preview among the last entries of a log.
func (s *storage) findPreview(id ADID, log *Log) (string, error) {
	recent := Range{From: log.tail.Seq - min(log.tail.Seq, recentEntryCount) + 1, To: log.tail.Seq, Reverse: true}
	e, err := s.findEntry(id, recent, func(e *Entry) bool { return e.getPreview() != "" })
	return e.getPreview(), err
}
