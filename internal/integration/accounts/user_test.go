package accounts

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

func TestUsersOfOneClientSeeOnlyTheirOwnDialogs(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		ctx, backend := f.Context(), f.newBackend(nil)
		ids := map[string]acp.ADID{}
		for _, user := range []string{"alice", "bob"} {
			d := f.initiate(backend.ForUser(user))
			require.Equal(f, "x for "+user, askText(f.T, d, "x"))
			require.NoError(f, backend.ForUser(user).Close())
			ids[user] = d.ID()
		}
		for user, other := range map[string]string{"alice": "bob", "bob": "alice"} {
			view := backend.ForUser(user)
			require.Equal(f, []acp.ADID{ids[user]}, collectIDs(f.T, view.Dialogs(ctx)))
			require.Equal(f, []acp.ADID{ids[user]}, collectIDs(f.T, view.Discover(ctx, acptest.Address)))
			_, err := view.Open(ctx, ids[other])
			require.ErrorIs(f, err, acp.ErrNotFound)
			_, err = view.Resume(ctx, acptest.Address, ids[other])
			require.ErrorIs(f, err, acp.ErrNotFound)
			require.Equal(f, "y for "+user, askText(f.T, f.resume(backend, ids[user]), "y"), "the client itself uses the token of the dialog's user")
		}
		require.Len(f, collectIDs(f.T, backend.Dialogs(ctx)), 2)

		remote := f.initiate(f.signIn(phone, alice)).ID()
		_, err := backend.ForUser("bob").Resume(ctx, acptest.Address, remote)
		require.ErrorIs(f, err, acp.ErrForbidden)
		require.Equal(f, "z for alice", askText(f.T, f.resume(backend.ForUser("alice"), remote), "z"))
	})
}

func TestInterruptedResumeOfAnotherUserDoesNotBlockTheOwner(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		id, store := f.initiate(f.signIn(phone, alice)).ID(), acp.NewMemoryStore()
		f.setOffline(true)
		interrupted := f.newBackend(store)
		go func() { _, _ = interrupted.ForUser("bob").Resume(f.Context(), acptest.Address, id) }()
		synctest.Wait()
		require.NoError(f, interrupted.Close())
		require.Len(f, collectIDs(f.T, acp.Dialogs(f.Context(), store)), 1)
		f.setOffline(false)
		f.resume(f.newBackend(store).ForUser("alice"), id)
	})
}

func TestInvalidUserFindsNothing(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		ctx, backend := f.Context(), f.newBackend(nil)
		id := f.initiate(backend.ForUser("alice")).ID()
		for _, user := range []string{"", strings.Repeat("x", 2049)} {
			view := backend.ForUser(user)
			_, openErr := view.Open(ctx, id)
			_, composeErr := view.Compose(ctx, acptest.Address, nil)
			errs := []error{openErr, composeErr, view.EraseLocal(ctx)}
			for _, err := range view.Dialogs(ctx) {
				errs = append(errs, err)
			}
			for _, err := range view.Discover(ctx, acptest.Address) {
				errs = append(errs, err)
			}
			require.Len(f, errs, 5)
			for _, err := range errs {
				require.ErrorContains(f, err, "must have 1 to 2048 bytes")
			}
		}
	})
}

func TestQueuesOfAllUsersAreSentAfterARestart(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		store := acp.NewMemoryStore()
		backend := f.newBackend(store)
		f.setOffline(true)
		for _, user := range []string{"alice", "bob"} {
			d, err := backend.ForUser(user).Compose(f.Context(), acptest.Address, nil)
			require.NoError(f, err)
			_, err = d.Send(f.Context(), acp.Text(user))
			require.NoError(f, err)
		}
		require.NoError(f, backend.Close())
		f.setOffline(false)
		time.Sleep(time.Minute) // the tokens change
		f.newBackend(store)
		time.Sleep(time.Minute)
		var replies []string
		for _, id := range collectIDs(f.T, acp.Dialogs(f.Context(), f.options.Store)) {
			replies = append(replies, string(collectAll(f.T, acp.History(f.Context(), f.options.Store, id, acp.Range{}))[1].Body))
		}
		require.ElementsMatch(f, []string{"alice for alice", "bob for bob"}, replies)
	})
}

func TestSlowTokenOfOneUserDelaysNoOther(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		backend := newClient(f.T, f.network.Binding(laptop), acp.ClientOptions{Token: func(ctx context.Context, _ acp.Address) (string, error) {
			if acp.TokenRequestFromContext(ctx).User == "bob" {
				<-ctx.Done()
				return "", ctx.Err()
			}
			return issueToken("alice"), nil
		}})
		_, err := backend.ForUser("bob").Compose(f.Context(), acptest.Address, &acp.DialogOptions{Subject: "bob"})
		require.NoError(f, err)
		synctest.Wait()
		d, err := backend.ForUser("alice").Compose(f.Context(), acptest.Address, nil)
		require.NoError(f, err)
		_, err = d.Send(f.Context(), acp.Text("x"))
		require.NoError(f, err)
		time.Sleep(time.Second)
		require.EqualValues(f, 2, f.getInfo(d).Tail.Seq)
	})
}

func TestEraseLocalSignsOneUserOut(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		f.restartServer(func(o *acp.ServerOptions) { o.Limits.IdentityAttachments = 1 })
		ctx, store := f.Context(), acp.NewMemoryStore()
		backend := f.newBackend(store)
		view, kept := backend.ForUser("alice"), f.initiate(backend.ForUser("bob"))
		d := f.initiate(view)
		askText(f.T, d, "private")
		queued, err := view.Compose(ctx, acptest.Address, nil) // past the limit of attachments
		require.NoError(f, err)
		synctest.Wait()
		out, err := queued.Send(ctx, acp.Text("unsent"))
		require.NoError(f, err)

		require.NoError(f, view.EraseLocal(ctx))
		synctest.Wait()
		require.Len(f, collectAll(f.T, store.List(ctx, acp.Filter{})), 1)
		for _, id := range []acp.ADID{d.ID(), queued.ID()} {
			require.Empty(f, collectAll(f.T, store.Records(ctx, id, acp.Range{From: 1, To: 100})))
			require.Empty(f, collectAll(f.T, store.Items(ctx, id, "")))
		}
		_, err = out.Wait(newTimeoutContext(f.T))
		require.ErrorIs(f, err, acp.ErrNotFound)
		_, err = d.Ask(newTimeoutContext(f.T), acp.Text("x"))
		require.ErrorIs(f, err, acp.ErrNotFound)
		require.Equal(f, "x for bob", askText(f.T, kept, "x"))

		f.resume(f.signIn(phone, alice), d.ID()).Close() // the server has the dialog, and has detached it
		synctest.Wait()
		require.EqualValues(f, 2, f.getInfo(f.resume(view, d.ID())).Tail.Seq)
	})
}
