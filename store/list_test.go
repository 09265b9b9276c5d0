package store_test

import (
	"context"
	"flag"
	"fmt"
	"iter"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/internal/pgtest"
)

var (
	dialogCount = flag.Int("dialogs", 600, "the larger number of dialogs in TestListCost")
	entryCount  = flag.Int("entries", 1200, "the larger number of entries in TestResumeRecentCost")
)

var listAgent = acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
	return turn.ReplyWith(acp.Text("re:\n" + string(turn.Input.Body)))
})

func forEachSQLStore(t *testing.T, test func(t *testing.T, open func() acp.Store)) {
	t.Run("SQLite", func(t *testing.T) {
		test(t, func() acp.Store { return openStore(t, filepath.Join(t.TempDir(), "store.db")) })
	})
	t.Run("Postgres", func(t *testing.T) { test(t, func() acp.Store { return openStore(t, pgtest.URL(t)) }) })
}

func newListClient(t *testing.T, started *acptest.Rig, identity acp.Identity, opts acp.ClientOptions) *acp.Client {
	client, err := acp.NewClient(started.Network.Binding(identity), &opts)
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

type listFunc func(context.Context, *acp.ListOptions) (acp.DialogPage, error)

func listRemote(client *acp.Client) listFunc {
	return func(ctx context.Context, opts *acp.ListOptions) (acp.DialogPage, error) {
		return client.List(ctx, acptest.Address, opts)
	}
}

func readAllPages(t *testing.T, list listFunc, opts acp.ListOptions) (all []acp.DialogInfo) {
	t.Helper()
	for {
		page, err := list(t.Context(), &opts)
		require.NoError(t, err)
		require.LessOrEqual(t, len(page.Dialogs), opts.Limit)
		if all, opts.Cursor = append(all, page.Dialogs...), page.Next; page.Next == "" {
			return all
		}
	}
}

// describeList returns "title/preview" for each dialog.
func describeList(t *testing.T, list listFunc, isArchived bool) (lines []string) {
	t.Helper()
	for _, info := range readAllPages(t, list, acp.ListOptions{Archived: isArchived, Limit: 2}) {
		lines = append(lines, info.Metadata.Title+"/"+info.Preview)
	}
	return lines
}

func TestLists(t *testing.T) {
	forEachSQLStore(t, checkLists)
	t.Run("WithoutIndexer", func(t *testing.T) {
		checkLists(t, func() acp.Store { return struct{ acp.Store }{acp.NewMemoryStore()} })
	})
}

// checkLists has two accounts on one device, and one of them on a second.
func checkLists(t *testing.T, open func() acp.Store) {
	ctx := t.Context()
	started := acptest.Start(t, listAgent, &acp.ServerOptions{
		Store: open(), ResolveAccount: acp.TokenAccount,
		VerifyToken: func(_ context.Context, token string) (acp.Grant, error) { return acp.Grant{Subject: token}, nil },
	})
	getToken := func(ctx context.Context, _ acp.Address) (string, error) {
		return acp.TokenRequestFromContext(ctx).User, nil
	}
	shared := newListClient(t, started, acptest.Principal, acp.ClientOptions{Store: open(), Token: getToken})
	alice, bob := shared.ForUser("alice"), shared.ForUser("bob")
	phone := newListClient(t, started, "spiffe://example.org/phone", acp.ClientOptions{Store: acp.NewMemoryStore(), Token: getToken}).ForUser("alice")
	dialogs := map[string]*acp.Dialog{}
	for _, title := range []string{"a", "b", "c", "d", "bob"} {
		d, err := map[bool]*acp.Client{false: alice, true: bob}[title == "bob"].Initiate(ctx, acptest.Address, nil)
		require.NoError(t, err)
		require.NoError(t, d.UpdateMetadata(ctx, acp.MetadataUpdate{Title: &title}))
		dialogs[title] = d
	}
	listOwned := func(ctx context.Context, opts *acp.ListOptions) (acp.DialogPage, error) {
		return started.Server.List(ctx, acp.Account{Subject: "alice"}.Identity(), opts)
	}
	requireLists := func(current, archived []string) {
		t.Helper()
		for i, list := range []listFunc{listOwned, listRemote(phone), listRemote(alice), alice.ListLocal} {
			require.Equal(t, current, describeList(t, list, false), "list %d", i)
			require.Equal(t, archived, describeList(t, list, true), "list %d", i)
		}
	}
	requireLists([]string{"d/", "c/", "b/", "a/"}, nil)

	_, err := dialogs["b"].Ask(ctx, acp.Text("hello"))
	require.NoError(t, err)
	_, err = dialogs["a"].Checkpoint(ctx) // neither that nor the metadata is an activity
	require.NoError(t, err)
	require.NoError(t, dialogs["c"].UpdateMetadata(ctx, acp.MetadataUpdate{Archived: new(true)}))
	requireLists([]string{"b/re: hello", "d/", "a/"}, []string{"c/"})

	dialogs["a"].Close() // the list brings its replica the new title
	require.NoError(t, started.Server.Dialog(dialogs["a"].ID()).UpdateMetadata(ctx, acp.MetadataUpdate{Title: new("A")}))
	require.NoError(t, dialogs["c"].UpdateMetadata(ctx, acp.MetadataUpdate{Archived: new(false)}))
	require.NoError(t, dialogs["d"].Delete(ctx))
	requireLists([]string{"b/re: hello", "c/", "A/"}, nil)

	_, err = dialogs["b"].Fork(ctx, acp.NewADID(), 1)
	require.NoError(t, err)
	requireLists([]string{"b/hello", "b/re: hello", "c/", "A/"}, nil)
	for _, list := range []listFunc{listRemote(bob), bob.ListLocal} {
		assert.Equal(t, []string{"bob/"}, describeList(t, list, false))
	}
	for _, list := range []listFunc{started.Server.ListAll, shared.ListLocal} {
		assert.Equal(t, []string{"b/hello", "b/re: hello", "bob/", "c/", "A/"}, describeList(t, list, false))
	}
	_, err = alice.ListLocal(ctx, &acp.ListOptions{Limit: 201})
	require.ErrorContains(t, err, "Limit must be 0 to 200")
	_, err = started.Server.List(ctx, "", nil)
	require.ErrorContains(t, err, "needs an owner")

	started.Server.Close()
	_, err = dialogs["c"].Send(ctx, acp.Text("offline"))
	require.NoError(t, err)
	assert.Equal(t, "c/", describeList(t, alice.ListLocal, false)[0])
}

func TestFormat1DialogsAreListed(t *testing.T) {
	for name, load := range map[string]func(*testing.T, string) string{"SQLite": copySQLiteFixture, "Postgres": restorePostgresFixture} {
		t.Run(name, func(t *testing.T) {
			stores := map[string]*rowCountingStore{}
			for _, role := range []string{"server", "client"} {
				store := openStore(t, load(t, role))
				stores[role] = &rowCountingStore{Store: offsetClockStore{store, time.Until(time.Date(2020, 1, 1, 1, 0, 0, 0, time.UTC))}, Indexer: store.(acp.Indexer)}
			}
			waiting := acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error { <-ctx.Done(); return ctx.Err() })
			started := acptest.Start(t, waiting, &acp.ServerOptions{Store: stores["server"]})
			offline, err := acp.NewClient(acptest.NewNetwork(1).Binding(acptest.Principal), &acp.ClientOptions{Store: stores["client"]})
			require.NoError(t, err)
			defer offline.Close()
			for role, list := range map[string]listFunc{"server": started.Server.ListAll, "client": offline.ListLocal} {
				var expected, listed []acp.ADID
				for info, err := range acp.Dialogs(t.Context(), stores[role]) {
					require.NoError(t, err)
					expected = append(expected, info.ID)
				}
				infos := readAllPages(t, list, acp.ListOptions{Limit: 1})
				for _, info := range infos {
					listed = append(listed, info.ID)
					assert.NotEmpty(t, info.Preview)
					assert.Equal(t, 2020, info.LastActivity.UTC().Year())
				}
				assert.NotEmpty(t, listed)
				assert.ElementsMatch(t, expected, listed, role)
				assert.Empty(t, listMigrationIndex(t, stores[role]))
			}
			assert.NotEmpty(t, readAllPages(t, listRemote(started.Client), acp.ListOptions{Limit: 1}))
		})
	}
}

func listMigrationIndex(t *testing.T, indexer acp.Indexer) []acp.IndexEntry {
	entries, err := indexer.ListIndex(t.Context(), acp.MigrationIndex, acp.IndexEntry{Rank: 2}, 1)
	require.NoError(t, err)
	return entries
}

// A rowCountingStore counts the heads and the records that lists and replays read.
type rowCountingStore struct {
	acp.Store
	acp.Indexer
	rowCount atomic.Int64
}

func countRows[T any](count *atomic.Int64, rows iter.Seq2[T, error]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for row, err := range rows {
			if count.Add(1); !yield(row, err) {
				return
			}
		}
	}
}

func (s *rowCountingStore) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	if ctx.Value(s) == nil { // it is the server's own polling
		return s.Store.List(ctx, f)
	}
	return countRows(&s.rowCount, s.Store.List(ctx, f))
}

func (s *rowCountingStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return countRows(&s.rowCount, s.Store.Records(ctx, id, r))
}

// forkDialogs adds dialogs with a large title.
func forkDialogs(t *testing.T, started *acptest.Rig, count int) {
	var forks errgroup.Group
	forks.SetLimit(64)
	source := started.Dialog()
	require.NoError(t, source.UpdateMetadata(t.Context(), acp.MetadataUpdate{Title: new(strings.Repeat("x", 256))}))
	for range count - 1 {
		forks.Go(func() error {
			_, err := started.Server.Dialog(source.ID()).Fork(t.Context(), acp.NewADID(), 0)
			return err
		})
	}
	require.NoError(t, forks.Wait())
}

func measureMedian(count int, run func()) time.Duration {
	times := make([]time.Duration, count)
	for i := range times {
		start := time.Now()
		run()
		times[i] = time.Since(start)
	}
	slices.Sort(times)
	return times[count/2]
}

var forkLimits = acp.Limits{OutboundBytes: 1 << 30, IdentityOutboundBytes: 1 << 30}

func TestListCost(t *testing.T) {
	forEachSQLStore(t, func(t *testing.T, open func() acp.Store) {
		inner := open()
		store := &rowCountingStore{Store: inner, Indexer: inner.(acp.Indexer)}
		started := acptest.Start(t, listAgent, &acp.ServerOptions{Store: store, Limits: forkLimits})
		total := 0
		for _, count := range []int{100, *dialogCount} {
			forkDialogs(t, started, count-total)
			total = count
			store.rowCount.Store(0)
			page, err := started.Server.List(context.WithValue(t.Context(), store, true), acptest.Principal, nil)
			require.NoError(t, err)
			assert.Len(t, page.Dialogs, 50)
			assert.EqualValues(t, 51, store.rowCount.Load())
			for name, list := range map[string]listFunc{"Client.List": listRemote(started.Client), "Server.ListAll": started.Server.ListAll} {
				t.Logf("%s, %d dialogs: %v", name, count, measureMedian(21, func() { _, _ = list(t.Context(), nil) }))
			}
		}
		assert.Len(t, readAllPages(t, listRemote(started.Client), acp.ListOptions{Limit: 200}), total, "a page that is cut to its size loses nothing")
	})
}

// A hiddenIndexStore is a store from before it kept indexes.
type hiddenIndexStore struct{ acp.Store }

func (s hiddenIndexStore) Commit(ctx context.Context, writes []acp.Write) []error {
	writes = slices.Clone(writes)
	for i := range writes {
		writes[i].IndexKeys = []acp.IndexKey{{Name: acp.MigrationIndex, Rank: 1}}
	}
	return s.Store.Commit(ctx, writes)
}

func TestListIsCompleteDuringALongMigration(t *testing.T) {
	store := openStore(t, filepath.Join(t.TempDir(), "store.db"))
	before := acptest.Start(t, listAgent, &acp.ServerOptions{Store: hiddenIndexStore{store}, Limits: forkLimits})
	forkDialogs(t, before, 600)
	listIDs := func(server *acp.Server) (ids []acp.ADID) {
		for _, info := range readAllPages(t, server.ListAll, acp.ListOptions{Limit: 200}) {
			ids = append(ids, info.ID)
		}
		return ids
	}
	expected := listIDs(before.Server)
	require.Len(t, expected, 600)
	before.Server.Close()

	after := acptest.Start(t, listAgent, &acp.ServerOptions{Store: store})
	assert.Equal(t, expected, listIDs(after.Server))
	for deadline := time.Now().Add(time.Minute); len(listMigrationIndex(t, store.(acp.Indexer))) > 0; time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the migration has not finished")
	}
	assert.Equal(t, expected, listIDs(after.Server))
}

// fillLongDialog gives a store a dialog that is written in memory, which is faster.
func fillLongDialog(t *testing.T, store acp.Store, count int) acp.ADID {
	ctx, memory := t.Context(), acp.NewMemoryStore()
	started := acptest.Start(t, listAgent, &acp.ServerOptions{Store: memory})
	id := started.Dialog().ID()
	started.Client.Close()
	for i := range count {
		_, err := started.Server.Dialog(id).Append(ctx, acp.Text(fmt.Sprint("output ", i)))
		require.NoError(t, err)
	}
	started.Server.Close()
	head, err := memory.Load(ctx, id)
	require.NoError(t, err)
	w := acp.Write{Head: head}
	commit := func() {
		require.NoError(t, store.Commit(ctx, []acp.Write{w})[0])
		w.Expect, w.Head.Version, w.Records = w.Head.Version, w.Head.Version^1, nil
	}
	for record, err := range memory.Records(ctx, id, acp.Range{From: 1, To: 1 << 40}) {
		require.NoError(t, err)
		if w.Records = append(w.Records, record); len(w.Records) == 10_000 {
			commit()
		}
	}
	commit()
	return id
}

func TestResumeRecentCost(t *testing.T) {
	forEachSQLStore(t, func(t *testing.T, open func() acp.Store) {
		store := &rowCountingStore{Store: open()}
		started := acptest.Start(t, listAgent, &acp.ServerOptions{Store: store})
		for _, count := range []int{1000, *entryCount} {
			id := fillLongDialog(t, store, count)
			t.Logf("the last 50 of %d entries, and a page before them: %v", count, measureMedian(11, func() {
				store.rowCount.Store(0)
				client := newListClient(t, started, acptest.Principal, acp.ClientOptions{Store: acp.NewMemoryStore()})
				defer client.Close()
				d, err := client.ResumeRecent(t.Context(), acptest.Address, id, 50)
				require.NoError(t, err)
				for first, err := range d.History(t.Context(), acp.Range{}) {
					require.NoError(t, err)
					page, err := d.ReadBefore(t.Context(), first, 50)
					require.NoError(t, err)
					require.Len(t, page, 50)
					break
				}
				assert.Less(t, store.rowCount.Load(), int64(250))
			}))
		}
	})
}
