package sim

import (
	"context"
	"flag"
	"fmt"
	"iter"
	"path/filepath"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/store/sqlite"
)

var growth = flag.Int("growth", 5*defaultSeeds, "how many entries, and how many dialogs, TestGrowth stores")

// TestGrowth compares a small store with a large one. It asserts on what is read and held, and only logs the times.
func TestGrowth(t *testing.T) {
	for name, fill := range map[string]func(*testing.T, int, acp.Store, acp.Store) acp.ADID{
		"entries": fillDialog,
		"dialogs": fillServer,
	} {
		t.Run(name, func(t *testing.T) {
			var small, large sample
			for s, size := range map[*sample]int{&small: 100, &large: *growth} {
				s.dir = t.TempDir()
				server, client := openStores(t, s.dir)
				s.id = fill(t, size, server, client)
				require.NoError(t, server.Close())
				require.NoError(t, client.Close())
			}
			for range 11 { // in turn, so that both meet the same noise
				small.measureLifecycle(t)
				large.measureLifecycle(t)
			}
			t.Logf("%7d %s: %v", 100, name, &small)
			t.Logf("%7d %s: %v", *growth, name, &large)
			assert.LessOrEqual(t, large.rowsRead, small.rowsRead+100)
			assert.Less(t, large.heap, small.heap+512<<10)
		})
	}
}

func openStores(t *testing.T, dir string) (server, client *sqlite.Store) {
	server, err := sqlite.Open(filepath.Join(dir, "server.db"))
	require.NoError(t, err)
	client, err = sqlite.Open(filepath.Join(dir, "client.db"))
	require.NoError(t, err)
	return server, client
}

// A sample is a dialog in a pair of stores, with what it has cost.
type sample struct {
	dir string
	id  acp.ADID

	starts, resumes, appends []time.Duration
	rowsRead, heap           int64 // the maximum of one run
}

// measureLifecycle starts a server and a client, resumes the dialog, and appends to it.
func (s *sample) measureLifecycle(t *testing.T) {
	timed := func(times *[]time.Duration, f func()) {
		start := time.Now()
		f()
		*times = append(*times, time.Since(start))
	}
	before := measureHeap()
	var server, client *sqlite.Store
	var rows atomic.Int64
	var h *host
	var d *acp.Dialog
	timed(&s.starts, func() {
		server, client = openStores(t, s.dir)
		h = newHost(t, rowCountingStore{server, &rows}, echoAgent, acp.ServerOptions{})
	})
	device := h.newClient(acp.ClientOptions{Store: rowCountingStore{client, &rows}})
	timed(&s.resumes, func() { d = must(device.Resume(t.Context(), acptest.Address, s.id)) })
	for range 5 {
		timed(&s.appends, func() { must(d.Append(t.Context(), acp.Content{Meta: true})) })
	}
	s.rowsRead, s.heap = max(s.rowsRead, rows.Load()), max(s.heap, measureHeap()-before)
	device.Close()
	h.Close()
	require.NoError(t, server.Close())
	require.NoError(t, client.Close())
}

func (s *sample) String() string {
	median := func(times []time.Duration) time.Duration {
		return slices.Sorted(slices.Values(times))[len(times)/2].Round(10 * time.Microsecond)
	}
	return fmt.Sprintf("start %v, resume %v, append %v, %d rows read, %d KiB of heap",
		median(s.starts), median(s.resumes), median(s.appends), s.rowsRead, s.heap>>10)
}

func measureHeap() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

// rowCountingStore counts the rows that a store yields, but for the polling of open dialogs, which goes by the clock.
type rowCountingStore struct {
	acp.Store
	rows *atomic.Int64
}

func (s rowCountingStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return countRows(s.rows, s.Store.Records(ctx, id, r))
}

func (s rowCountingStore) Items(ctx context.Context, id acp.ADID, prefix string) iter.Seq2[acp.Item, error] {
	return countRows(s.rows, s.Store.Items(ctx, id, prefix))
}

func (s rowCountingStore) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	if f.IDs != nil {
		return s.Store.List(ctx, f)
	}
	return countRows(s.rows, s.Store.List(ctx, f))
}

func countRows[T any](n *atomic.Int64, rows iter.Seq2[T, error]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		rows(func(row T, err error) bool {
			n.Add(1)
			return yield(row, err)
		})
	}
}

// The stores are filled from memory, as a sync for each entry would take hours.

func fillDialog(t *testing.T, entries int, server, client acp.Store) (id acp.ADID) {
	t.Run("fill", func(t *testing.T) {
		log, replica := acp.NewMemoryStore(), acp.NewMemoryStore()
		h := newHost(t, log, echoAgent, acp.ServerOptions{})
		device := h.newClient(acp.ClientOptions{Store: replica})
		id = must(device.Initiate(t.Context(), acptest.Address, nil)).ID()
		device.Close()
		for e := (acp.Entry{}); e.Seq < uint64(entries); {
			e = must(h.Dialog(id).Append(t.Context(), acp.Text("a line of about the length that a tool's result may have")))
		}
		device = h.newClient(acp.ClientOptions{Store: replica})
		must(device.Resume(t.Context(), acptest.Address, id))
		device.Close()
		h.Close()
		copyStore(t, server, log)
		copyStore(t, client, replica)
	})
	return id
}

// fillServer leaves suspended dialogs, 5,000 for each principal.
func fillServer(t *testing.T, dialogs int, server, client acp.Store) acp.ADID {
	const batch = 5000
	for done := 0; done < dialogs; done += batch {
		log := acp.NewMemoryStore()
		srv := must(acp.NewServer(echoAgent, &acp.ServerOptions{Store: log, Authorize: authorizeEveryone}))
		net := acptest.NewNetwork(1)
		ln := net.Listen(acptest.Agent)
		go func() { _ = srv.Serve(ln) }()
		principal := acp.Identity(fmt.Sprint(acptest.Principal, done))
		device := must(acp.NewClient(net.Binding(principal), &acp.ClientOptions{Store: acp.NewMemoryStore()}))
		var group errgroup.Group
		group.SetLimit(64)
		for range min(batch, dialogs-done) {
			group.Go(func() error { return must(device.Initiate(t.Context(), acptest.Address, nil)).Close() })
		}
		require.NoError(t, group.Wait())
		device.Close()
		srv.Close()
		copyStore(t, server, log)
	}
	return fillDialog(t, 10, server, client)
}

// copyStore copies the heads and the records of all dialogs.
func copyStore(t *testing.T, to, from acp.Store) {
	var writes []acp.Write
	commit := func() {
		for _, err := range to.Commit(t.Context(), writes) {
			require.NoError(t, err)
		}
		writes = nil
	}
	for head, err := range from.List(t.Context(), acp.Filter{}) {
		w := acp.Write{Head: must(head, err)}
		for record, err := range from.Records(t.Context(), head.ID, acp.Range{To: 1 << 50}) {
			if w.Records = append(w.Records, must(record, err)); len(w.Records) == 10_000 {
				writes = append(writes, w)
				commit()
				w = acp.Write{Expect: head.Version, Head: head}
			}
		}
		writes = append(writes, w)
	}
	commit()
}
