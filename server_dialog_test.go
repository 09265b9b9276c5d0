package acp_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

var alice = acp.Caller{Address: acp.Address{URI: "https://localhost/a", Agent: "spiffe://example.org/agent"}, Account: acp.Account{Subject: "alice"}}

// startSlowEcho starts a server whose agent writes its input at once, and returns a minute later.
func startSlowEcho(t *testing.T, opts acp.ServerOptions) *acp.Server {
	if opts.Store == nil {
		opts.Store = acp.NewMemoryStore()
	}
	if opts.Authorize == nil {
		opts.Authorize = func(context.Context, acp.Request) error { return nil }
	}
	server, err := acp.NewServer(acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		err := turn.ReplyWith(acp.Text(string(turn.Input.Body)))
		select {
		case <-time.After(time.Minute):
		case <-ctx.Done():
		}
		return err
	}), &opts)
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	return server
}

func createDialog(t *testing.T, server *acp.Server, caller acp.Caller) *acp.CallerDialog {
	dialog := server.DialogForCaller(caller, caller.DeriveADID("name"))
	require.NoError(t, dialog.Create(t.Context(), time.Hour))
	return dialog
}

// pullEvents returns a function that describes the next event or error.
func pullEvents(t *testing.T, events iter.Seq2[acp.Event, error]) func() string {
	next, stop := iter.Pull2(events)
	t.Cleanup(stop)
	return func() string {
		event, err, _ := next()
		switch event := event.(type) {
		case acp.Entry:
			return fmt.Sprint(event.Seq, " ", event.Type)
		case acp.Progress:
			return "progress " + string(event.Data)
		case nil:
			return fmt.Sprint(err)
		}
		return fmt.Sprintf("%T", event)
	}
}

func TestDeriveADIDDependsOnOwnerPathAndName(t *testing.T) {
	otherHost, otherPath, bob := alice, alice, alice
	otherHost.Address.URI, otherHost.Device, otherPath.Address.URI, bob.Account.Subject = "https://other/a", "did:key:z", "https://localhost/b", "bob"
	id := alice.DeriveADID("name")
	assert.Equal(t, id, otherHost.DeriveADID("name"))
	assert.NotContains(t, []acp.ADID{otherPath.DeriveADID("name"), bob.DeriveADID("name"), alice.DeriveADID("other")}, id)
	_, err := acp.ParseADID(id.String())
	assert.NoError(t, err)
}

func TestOperatorStartsFollowsCancelsAndDeletes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, ctx := startSlowEcho(t, acp.ServerOptions{}), t.Context()
		dialog := server.Dialog(createDialog(t, server, alice).ID())
		input, err := dialog.Start(ctx, acp.Text("hello"))
		require.NoError(t, err)
		assert.Equal(t, alice.Address.Agent, input.Author)
		next := pullEvents(t, dialog.EventsAfter(ctx, acp.Position{}))
		assert.Equal(t, []string{"1 input", "progress hello"}, []string{next(), next()})
		require.NoError(t, dialog.Cancel(ctx, input.Seq, "by the operator"))
		assert.Equal(t, "2 abort", next())
		require.NoError(t, dialog.UpdateMetadata(ctx, acp.MetadataUpdate{Title: new("title")}))
		assert.Equal(t, "acp.Metadata", next())
		require.NoError(t, dialog.Delete(ctx))
		assert.Contains(t, next(), "404")
	})
}

func TestSteadyWriterIsFollowedAtOnceAndKeepsItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const tokenCount = 500 // which take longer than a lease
		store, ctx := acp.NewMemoryStore(), t.Context()
		server, err := acp.NewServer(acp.AgentFunc(func(_ context.Context, turn *acp.Turn) (err error) {
			for i := 0; i < tokenCount && err == nil; i++ {
				_, err = fmt.Fprint(turn.Reply("text/plain"), time.Now().UnixMicro())
				time.Sleep(20 * time.Millisecond)
			}
			return err
		}), &acp.ServerOptions{Store: store, Authorize: func(context.Context, acp.Request) error { return nil }})
		require.NoError(t, err)
		defer server.Close()
		dialog := server.Dialog(createDialog(t, server, alice).ID())
		_, err = dialog.Start(ctx, acp.Text("hello"))
		require.NoError(t, err)
		next := pullEvents(t, dialog.EventsAfter(ctx, acp.Position{}))
		require.Equal(t, "1 input", next())
		for range tokenCount {
			event := next()
			require.Equal(t, fmt.Sprint("progress ", time.Now().UnixMicro()), event)
			head, err := store.Load(ctx, dialog.ID())
			require.NoError(t, err)
			require.Greater(t, time.Until(head.Due), 3*time.Second, "the lease ends at Head.Due")
		}
		assert.Equal(t, "2 output", next())
	})
}

func TestOnlyACallerThatFollowsCountsAsAttached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		isAttached := make(chan bool, 1)
		server := startSlowEcho(t, acp.ServerOptions{OnTurnClosed: func(_ context.Context, closed acp.ClosedTurn) error {
			isAttached <- closed.IsAttached
			return nil
		}})
		dialog := createDialog(t, server, alice)
		for i, events := range []iter.Seq2[acp.Event, error]{server.Dialog(dialog.ID()).EventsAfter(t.Context(), acp.Position{}), dialog.EventsAfter(t.Context(), acp.Position{})} {
			_, err := dialog.Append(t.Context(), acp.Text("hello"))
			require.NoError(t, err)
			pullEvents(t, events)()
			assert.Equal(t, i == 1, <-isAttached)
		}
	})
}

func TestCallerEventsEndWithTheGrantAndTheAuthorization(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, expiring := time.Now(), alice
		expiring.Grant.Expires = start.Add(time.Second)
		server := startSlowEcho(t, acp.ServerOptions{Authorize: func(context.Context, acp.Request) error {
			if time.Since(start) > 30*time.Second {
				return errors.New("no longer a customer")
			}
			return nil
		}})
		assert.Contains(t, pullEvents(t, createDialog(t, server, expiring).EventsAfter(t.Context(), acp.Position{}))(), "expired")
		assert.Contains(t, pullEvents(t, createDialog(t, server, alice).EventsAfter(t.Context(), acp.Position{}))(), "no longer a customer")
	})
}

func TestCallerOwnsOnlyItsDialogs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, ctx := startSlowEcho(t, acp.ServerOptions{}), t.Context()
		device := acp.Caller{Address: alice.Address, Device: "spiffe://example.org/phone"}
		id := createDialog(t, server, device).ID()
		assert.Equal(t, id, createDialog(t, server, device).ID())
		assert.ErrorIs(t, server.DialogForCaller(alice, id).Create(ctx, 0), &acp.Error{Status: acp.StatusConflict})
		assert.ErrorIs(t, server.DialogForCaller(alice, id).Delete(ctx), acp.ErrForbidden)
		for caller, expectedCount := range map[acp.Caller]int{device: 1, alice: 0} {
			page, err := server.ListForCaller(ctx, caller, nil)
			require.NoError(t, err)
			assert.Len(t, page.Dialogs, expectedCount)
		}
		for _, invalid := range []acp.Caller{{Account: alice.Account}, {Address: alice.Address}, {Address: alice.Address, Device: alice.Address.Agent}} {
			assert.Error(t, server.DialogForCaller(invalid, acp.NewADID()).Create(ctx, 0))
		}
	})
}

func TestUnfinishedUploadsOfAnOwnerAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dialog := createDialog(t, startSlowEcho(t, acp.ServerOptions{Limits: acp.Limits{IdentityAssets: 100_000}}), alice)
		stalled, writer := io.Pipe()
		defer writer.Close()
		go func() { _, _ = dialog.Attach(t.Context(), stalled, acp.Asset{}) }()
		_, err := writer.Write(make([]byte, 60_000))
		require.NoError(t, err)
		synctest.Wait()
		_, err = dialog.Attach(t.Context(), bytes.NewReader(make([]byte, 60_000)), acp.Asset{})
		require.ErrorContains(t, err, "100000 bytes of unfinished uploads")

		writer.CloseWithError(io.ErrUnexpectedEOF)
		synctest.Wait()
		_, err = dialog.Attach(t.Context(), bytes.NewReader(make([]byte, 60_000)), acp.Asset{})
		assert.NoError(t, err)
	})
}

// A restorableStore has its contents replaced under a running server.
type restorableStore struct {
	acp.Store // has the clock
	current   atomic.Pointer[acp.Store]
}

func (s *restorableStore) getCurrent() acp.Store { return *s.current.Load() }

func (s *restorableStore) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	return s.getCurrent().Load(ctx, id)
}

func (s *restorableStore) Commit(ctx context.Context, writes []acp.Write) []error {
	return s.getCurrent().Commit(ctx, writes)
}

func (s *restorableStore) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	return s.getCurrent().List(ctx, f)
}

func (s *restorableStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return s.getCurrent().Records(ctx, id, r)
}

func TestEventsReportARestoreAsARollback(t *testing.T) {
	for backupLength := 1; backupLength <= 3; backupLength++ {
		synctest.Test(t, func(t *testing.T) {
			fillDialog := func(store acp.Store, text string, entryCount int) (*acp.Server, *acp.CallerDialog) {
				server := startSlowEcho(t, acp.ServerOptions{Store: store})
				dialog := createDialog(t, server, alice)
				for range entryCount {
					_, err := dialog.Append(t.Context(), acp.Content{ContentType: "text/plain", Body: []byte(text), Meta: true})
					require.NoError(t, err)
				}
				return server, dialog
			}
			backup, store := acp.NewMemoryStore(), &restorableStore{Store: acp.NewMemoryStore()}
			store.current.Store(&store.Store)
			fillDialog(backup, "restored", backupLength)
			server, dialog := fillDialog(store, "lost", 2)
			readers := []func() string{pullEvents(t, dialog.EventsAfter(t.Context(), acp.Position{})), pullEvents(t, server.Dialog(dialog.ID()).EventsAfter(t.Context(), acp.Position{}))}
			for _, next := range readers {
				assert.Equal(t, []string{"1 meta", "2 meta"}, []string{next(), next()})
			}
			store.current.Store(&backup)
			for _, next := range readers {
				assert.Equal(t, []string{"acp.Rollback", "1 meta"}, []string{next(), next()})
			}
		})
	}
}
