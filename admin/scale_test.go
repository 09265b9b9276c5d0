package admin_test

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

var dialogCount = flag.Int("dialogs", 0, "measure the pages with this many dialogs on SQLite, such as 1000000")

func collectAll[T any](t *testing.T, values iter.Seq2[T, error]) (all []T) {
	for value, err := range values {
		require.NoError(t, err)
		all = append(all, value)
	}
	return all
}

// createTemplates runs 100 dialogs of 10 owners, of which one fails and one waits, and returns each as a write.
func createTemplates(t *testing.T) (writes []acp.Write) {
	ctx, store := t.Context(), openStore(t)
	f := newFixture(t, store)
	for i := range 100 {
		dialog := f.createDialog(fmt.Sprint("user-", i%10), []string{"fail", "wait", "hello"}[min(i, 2)])
		for event, err := range dialog.EventsAfter(ctx, acp.Position{}) {
			require.NoError(t, err)
			if e, ok := event.(acp.Entry); ok && e.Target != 0 {
				break
			}
		}
	}
	f.server.Close()
	for _, head := range collectAll(t, store.List(ctx, acp.Filter{})) {
		w := acp.Write{Head: head, Lazy: true, Records: collectAll(t, store.Records(ctx, head.ID, acp.Range{From: 1, To: 2})), Items: collectAll(t, store.Items(ctx, head.ID, ""))}
		for _, name := range []string{"current/", "current/" + string(head.Owner), "failed", "waiting"} {
			entries, err := store.ListIndex(ctx, name, acp.IndexEntry{Rank: 1 << 53}, 100)
			require.NoError(t, err)
			if i := slices.IndexFunc(entries, func(entry acp.IndexEntry) bool { return entry.ID == head.ID }); i >= 0 {
				w.IndexKeys = append(w.IndexKeys, acp.IndexKey{Name: name, Rank: entries[i].Rank})
			}
		}
		writes = append(writes, w)
	}
	return writes
}

func TestMeasurePagesWithManyDialogs(t *testing.T) {
	if *dialogCount == 0 {
		t.Skip("needs -dialogs")
	}
	templates, store := createTemplates(t), openStore(t)
	var batch []acp.Write
	for i := range *dialogCount {
		w := templates[i%len(templates)]
		binary.BigEndian.PutUint32(w.Head.ID[:], uint32(i)) // the checksums depend only on the last 8 bytes
		if batch = append(batch, w); len(batch) == 20_000 || i == *dialogCount-1 {
			require.NoError(t, errors.Join(store.Commit(t.Context(), batch)...))
			batch = batch[:0]
		}
	}
	f := newFixture(t, store)
	for range 100 {
		f.createDialog("active", "stream", "queued")
	}
	failed := f.getJSON[acp.TurnPage]("/turns/failed")
	paths := []string{"/", "/dialogs", "/dialogs?owner=user-3", "/dialogs?archived", "/dialogs/" + failed.Turns[0].Dialog.String(),
		"/turns/failed", "/turns/failed?cursor=" + failed.Next, "/turns/waiting", "/turns/running", "/turns/queued"}
	for _, path := range paths {
		time.Sleep(2 * time.Second) // so that the first request counts the turns
		var durations []time.Duration
		for range 11 {
			start := time.Now()
			f.getPage(path)
			durations = append(durations, time.Since(start).Round(100*time.Microsecond))
		}
		t.Logf("%-24.24s first %8v, median %8v", path, durations[0], slices.Sorted(slices.Values(durations))[5])
	}
}
