//go:build js

package idb_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"syscall"
	"syscall/js"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/web/internal/idb"
)

// These need a browser. web/test/kit.test.ts runs them in one.

func openStore(t *testing.T, name string) *idb.Store {
	store, err := idb.Open(t.Context(), name)
	require.NoError(t, err)
	t.Cleanup(store.Close)
	return store
}

func TestStore(t *testing.T) {
	acptest.TestStore(t, func(t *testing.T) acp.Store { return openStore(t, rand.Text()) })
}

// recordDurabilities returns that of each transaction that f begins.
func recordDurabilities(f func()) (seen []string) {
	prototype := js.Global().Get("IDBDatabase").Get("prototype")
	begin := prototype.Get("transaction")
	spy := js.FuncOf(func(db js.Value, args []js.Value) any {
		transaction := begin.Call("call", db, args[0], args[1], args[2])
		seen = append(seen, transaction.Get("durability").String())
		return transaction
	})
	defer spy.Release()
	prototype.Set("transaction", spy)
	defer prototype.Set("transaction", begin)
	f()
	return seen
}

func TestOnlySmallLazyWritesSkipTheSync(t *testing.T) {
	store, small, large := openStore(t, rand.Text()), []byte("small"), make([]byte, 64<<10)
	commit := func(w acp.Write) []string {
		w.Head.ID, w.Head.Version = acp.NewADID(), 1
		return recordDurabilities(func() { require.NoError(t, store.Commit(t.Context(), []acp.Write{w})[0]) })
	}
	require.Equal(t, []string{"relaxed"}, commit(acp.Write{Lazy: true, Records: []acp.Record{{Seq: 1, Data: small}}}))
	for i, w := range []acp.Write{
		{},
		{Lazy: true, Head: acp.Head{State: large}},
		{Lazy: true, Records: []acp.Record{{Seq: 1, Data: small}, {Seq: 2, Data: large}}},
		{Lazy: true, Items: []acp.Item{{Key: "k", Value: large}}},
	} {
		require.Equal(t, []string{"strict"}, commit(w), i)
	}
	require.Equal(t, []string{"strict", "strict", "strict"}, recordDurabilities(func() {
		_, err := store.WriteBlob(t.Context(), acp.NewADID(), "a", 0, bytes.NewReader(make([]byte, 2<<20+1)))
		require.NoError(t, err)
	}))
}

func TestFullQuotaMatchesENOSPC(t *testing.T) {
	store, prototype := openStore(t, rand.Text()), js.Global().Get("IDBObjectStore").Get("prototype")
	defer prototype.Set("put", prototype.Get("put"))
	for name, expected := range map[string]bool{"QuotaExceededError": true, "UnknownError": false} {
		prototype.Set("put", js.Global().Get("Function").New(`throw new DOMException("injected", "`+name+`")`))
		err := store.Commit(t.Context(), []acp.Write{{Head: acp.Head{ID: acp.NewADID(), Version: 1}}})[0]
		require.ErrorContains(t, err, name)
		require.Equal(t, expected, errors.Is(err, syscall.ENOSPC), name)
	}
}

func TestFirstSettingWins(t *testing.T) {
	name := rand.Text()
	for _, offered := range []string{"first", "second"} {
		actual, err := openStore(t, name).LoadOrStore(t.Context(), "key", js.ValueOf(offered))
		require.NoError(t, err)
		require.Equal(t, "first", actual.String())
	}
}

func TestNewerFormatIsRefused(t *testing.T) {
	name := rand.Text()
	older := openStore(t, name)
	js.Global().Get("indexedDB").Call("open", name, 99)
	_, err := idb.Open(t.Context(), name)
	require.ErrorIs(t, err, idb.ErrReplaced)
	require.ErrorContains(t, err, "VersionError")
	_, err = older.Load(t.Context(), acp.NewADID())
	require.ErrorIs(t, err, idb.ErrReplaced)
}

func TestClosedStoreIsNotReopened(t *testing.T) {
	store := openStore(t, rand.Text())
	store.Close()
	_, err := store.Load(t.Context(), acp.NewADID())
	require.ErrorIs(t, err, acp.ErrClosed)
}

func TestLocalListUsesTheIndex(t *testing.T) {
	store := openStore(t, rand.Text())
	client, err := acp.NewClient(acptest.NewNetwork(1).Binding(acptest.Principal), &acp.ClientOptions{Store: store})
	require.NoError(t, err)
	defer client.Close()
	var last acp.ADID
	for range 3 {
		d, err := client.Compose(t.Context(), acptest.Address, nil)
		require.NoError(t, err)
		last = d.ID()
	}
	page, err := client.ListLocal(t.Context(), &acp.ListOptions{Limit: 2})
	require.NoError(t, err)
	require.Len(t, page.Dialogs, 2)
	require.Equal(t, last, page.Dialogs[0].ID)
	page, err = client.ListLocal(t.Context(), &acp.ListOptions{Cursor: page.Next})
	require.NoError(t, err)
	require.Len(t, page.Dialogs, 1)
}
