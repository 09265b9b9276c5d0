package sim

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
)

// A disk is a store with a journal of its writes, so that it can go back: to its last sync, or to a backup.
type disk struct {
	mu      sync.Mutex
	store   acp.Store
	journal journal
	synced  int    // writes that a power cut cannot undo
	replays uint64 // how often it has gone back
	faults  diskFaults
	onWrite func(*journalEntry) // sees each write, under mu

	clockOffset atomic.Int64 // a time.Duration
}

type diskFaults struct {
	Latency time.Duration
	// The chances that a call fails, that a commit fails but takes effect,
	// that a call takes longer than a lease, and that the process dies in a commit.
	Fail, Unknown, Stall, Crash float64
}

type journal []*journalEntry

type journalEntry struct {
	acp.Write
	at      time.Time
	entries []acp.Entry
}

func newDisk() *disk { return &disk{store: acp.NewMemoryStore()} }

func (d *disk) setFaults(f diskFaults) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.faults = f
}

// getSnapshot returns the store as it is, without faults, and how it came to be so.
func (d *disk) getSnapshot() (acp.Store, journal) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.store, slices.Clip(d.journal)
}

// commit applies a write, unless the context of the process that makes it has ended.
func (d *disk) commit(alive context.Context, w acp.Write) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if alive.Err() != nil {
		return errDisk
	}
	if err := d.store.Commit(alive, []acp.Write{w})[0]; err != nil {
		return err
	}
	entry := &journalEntry{Write: w, at: time.Now()}
	if d.journal = append(d.journal, entry); !w.Lazy {
		d.synced = len(d.journal)
	}
	if d.onWrite != nil {
		d.onWrite(entry)
	}
	return nil
}

// cutPower undoes some of the writes since the last sync, and returns them.
func (d *disk) cutPower(random *lockedRand) (undone journal) {
	d.mu.Lock()
	defer d.mu.Unlock()
	keep := d.synced + pickOne(random, 0, random.nextInt(len(d.journal)-d.synced+1))
	if undone = d.journal[keep:]; len(undone) > 0 {
		d.replay(d.journal[:keep])
	}
	return undone
}

func (d *disk) restore(backup journal) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.replay(backup)
}

func (d *disk) replay(j journal) {
	d.store, d.journal, d.synced = acp.NewMemoryStore(), slices.Clip(j), len(j)
	d.replays++
	for _, w := range j {
		d.store.Commit(context.Background(), []acp.Write{w.Write})
	}
}

// getLog returns every entry that a server's journal has for a dialog, also those that were discarded or purged.
func (j journal) getLog(id acp.ADID) (log []acp.Entry, exists bool) {
	for _, w := range j {
		if w.Head.ID == id {
			log, exists = append(log, w.entries...), w.Head.Version != 0
		}
	}
	return log, exists
}

var errDisk = errors.New("the simulated disk failed")

// A mount is a disk as one process sees it. A dead process can neither read nor write.
type mount struct {
	*process
	disk *disk
}

// access takes the time of a call, and may fail it.
func (m mount) access() (acp.Store, diskFaults, error) {
	m.sim.countCall(m.process)
	m.disk.mu.Lock()
	f := m.disk.faults
	m.disk.mu.Unlock()
	if m.sim.random.chance(f.Stall) {
		m.recordEvent("stall", "its disk stalls")
		sleep(m.ctx, 8*time.Second)
	} else if f.Latency > 0 && m.sim.random.chance(0.5) {
		sleep(m.ctx, m.sim.random.pickDuration(f.Latency))
	}
	if m.isDead() {
		return nil, f, errDisk
	}
	if m.sim.random.chance(f.Fail) {
		m.recordEvent("failed call", "its disk fails")
		return nil, f, errDisk
	}
	store, _ := m.disk.getSnapshot()
	return store, f, nil
}

func (m mount) Commit(_ context.Context, writes []acp.Write) []error {
	errs := make([]error, len(writes))
	_, f, failure := m.access()
	random := m.sim.random
	for i, w := range writes {
		switch w := cloneWrite(w); {
		case failure != nil:
			errs[i] = failure
		case random.chance(f.Crash):
			if errs[i] = errDisk; random.chance(0.5) {
				_ = m.disk.commit(m.ctx, w)
			}
			m.recordEvent("crash in a commit", "dies in a commit")
			m.kill()
		case random.chance(f.Unknown * 0.8):
			m.recordEvent("unknown outcome", "commits, and is told that it failed")
			_, errs[i] = m.disk.commit(m.ctx, w), errDisk
		case random.chance(f.Unknown * 0.2):
			m.recordEvent("late commit", "is told that a commit failed, which is still on its way")
			errs[i] = errDisk
			time.AfterFunc(random.pickDuration(50*time.Millisecond), func() { _ = m.disk.commit(m.ctx, w) })
		default:
			errs[i] = m.disk.commit(m.ctx, w)
		}
	}
	if f.Latency > 0 {
		sleep(m.ctx, random.pickDuration(f.Latency)) // others see the write before its writer knows of it
	}
	return errs
}

// cloneWrite returns a write that the journal may keep.
func cloneWrite(w acp.Write) acp.Write {
	w.Head.State, w.Records, w.Items = slices.Clone(w.Head.State), slices.Clone(w.Records), slices.Clone(w.Items)
	w.IndexKeys = slices.Clone(w.IndexKeys)
	for i, r := range w.Records {
		w.Records[i].Data = slices.Clone(r.Data)
	}
	for i, item := range w.Items {
		w.Items[i].Value = slices.Clone(item.Value)
	}
	return w
}

func (m mount) Now() time.Time { return time.Now().Add(time.Duration(m.disk.clockOffset.Load())) }

func (m mount) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	store, _, err := m.access()
	if err != nil {
		return acp.Head{}, err
	}
	return store.Load(ctx, id)
}

func (m mount) Item(ctx context.Context, id acp.ADID, key string) ([]byte, error) {
	store, _, err := m.access()
	if err != nil {
		return nil, err
	}
	return store.Item(ctx, id, key)
}

func (m mount) Usage(ctx context.Context, owner acp.Identity) (int, int64, error) {
	store, _, err := m.access()
	if err != nil {
		return 0, 0, err
	}
	return store.Usage(ctx, owner)
}

func (m mount) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return scan(m, func(s acp.Store) iter.Seq2[acp.Record, error] { return s.Records(ctx, id, r) })
}

func (m mount) Items(ctx context.Context, id acp.ADID, prefix string) iter.Seq2[acp.Item, error] {
	return scan(m, func(s acp.Store) iter.Seq2[acp.Item, error] { return s.Items(ctx, id, prefix) })
}

func (m mount) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	return scan(m, func(s acp.Store) iter.Seq2[acp.Head, error] { return s.List(ctx, f) })
}

// ListChanges reads the journal. A cursor has an index into it, and in its high half the number of replays.
func (m mount) ListChanges(_ context.Context, cursor uint64) (acp.Changes, error) {
	if !m.sim.ListsChanges {
		return acp.Changes{}, nil
	}
	if _, _, err := m.access(); err != nil {
		return acp.Changes{}, err
	}
	d := m.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	changes := acp.Changes{Cursor: d.replays<<32 | uint64(len(d.journal)), IsComplete: cursor>>32 == d.replays}
	if changes.IsComplete {
		for _, w := range d.journal[uint32(cursor):] {
			changes.IDs = append(changes.IDs, w.Head.ID)
		}
	}
	return changes, nil
}

func scan[T any](m mount, read func(acp.Store) iter.Seq2[T, error]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		if store, _, err := m.access(); err != nil {
			yield(*new(T), err)
		} else {
			read(store)(yield)
		}
	}
}

// A busMount is a mount with a bus that loses, delays and reorders notices.
type busMount struct{ mount }

func (m busMount) Publish(notice []byte) { m.publishTo(0, notice) }

// A subscriber has the address 0 if the bus only broadcasts.
type subscriber struct {
	address uint64
	take    func([]byte)
}

func (m busMount) publishTo(address uint64, notice []byte) {
	m.sim.subscribers.Range(func(_, value any) bool {
		if s := value.(subscriber); (address == 0 || address == s.address) && !m.isDead() && !m.sim.random.chance(m.sim.BusLoss) {
			time.AfterFunc(m.sim.random.pickDuration(10*time.Millisecond), func() { s.take(slices.Clone(notice)) })
		}
		return true
	})
}

func (m busMount) Subscribe(ctx context.Context, take func([]byte)) {
	addressedBusMount{m}.SubscribeAt(ctx, 0, take)
}

// An addressedBusMount has the servers list themselves in the heads of the dialogs that they watch.
type addressedBusMount struct{ busMount }

func (m addressedBusMount) PublishTo(address uint64, notice []byte) { m.publishTo(address, notice) }

func (m addressedBusMount) SubscribeAt(ctx context.Context, address uint64, take func([]byte)) {
	m.sim.subscribers.Store(m.process, subscriber{address, take})
	<-ctx.Done()
	m.sim.subscribers.Delete(m.process)
}
