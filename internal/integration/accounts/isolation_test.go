package accounts

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
)

func newCaller(t *testing.T, account acp.Account) acp.Caller {
	address, err := acp.ParseAddress(acptest.Address)
	require.NoError(t, err)
	return acp.Caller{Address: address, Account: account}
}

func TestClientCannotCreateADerivedADID(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		ctx, caller := f.Context(), newCaller(f.T, alice)
		id := caller.DeriveADID("ticket-17")
		_, err := f.initiate(f.signIn(laptop, bob)).Fork(ctx, id, 0)
		require.ErrorIs(f, err, &acp.Error{Status: acp.StatusConflict})

		require.NoError(f, f.server.DialogForCaller(caller, id).Create(ctx, 0))
		require.Equal(f, "x for alice", askText(f.T, f.resume(f.signIn(phone, alice), id), "x"))
	})
}

func TestSubjectsOfAWorkloadDeriveDifferentADIDs(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		f.restartServer(func(o *acp.ServerOptions) { o.Authorize = allowAll })
		for _, subject := range []string{"alice", "bob"} {
			caller := newCaller(f.T, acp.Account{})
			caller.Device, caller.Grant = laptop, acp.Grant{Workload: laptop, Subject: subject}
			require.NoError(f, f.server.DialogForCaller(caller, caller.DeriveADID("inbox")).Create(f.Context(), 0))
		}
	})
}

func TestEraseNeedsNoTokenVerifier(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		f.restartServer(func(o *acp.ServerOptions) {
			o.ResolveAccount, o.Authorize = nil, allowAll
			o.VerifyToken = func(context.Context, string) (acp.Grant, error) {
				return acp.Grant{Workload: phone, Subject: "alice"}, nil
			}
		})
		f.initiate(f.signIn(phone, alice))
		f.restartServer(func(o *acp.ServerOptions) { o.VerifyToken = nil }) // as an operator's program would be
		require.NoError(f, f.server.Erase(f.Context(), phone))
		require.Empty(f, collectIDs(f.T, acp.Dialogs(f.Context(), f.options.Store)))
	})
}

func TestNextUserGetsNoMetadataFromAnEarlierAttachment(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		ctx := f.Context()
		var isSignedOut atomic.Bool
		client := newClient(f.T, f.network.Binding(laptop), acp.ClientOptions{Token: func(ctx context.Context, _ acp.Address) (string, error) {
			user := acp.TokenRequestFromContext(ctx).User
			if user == "alice" && isSignedOut.Load() {
				return "", errors.New("signed out")
			}
			return issueToken(user), nil
		}})
		f.initiate(client.ForUser("carol")) // keeps the connection open
		id := f.initiate(client.ForUser("alice")).ID()
		isSignedOut.Store(true) // so the server is not told to stop delivery
		require.NoError(f, client.ForUser("alice").EraseLocal(ctx))
		synctest.Wait()

		f.network.SetFaults(acptest.Faults{Latency: time.Second})
		view, resumeErrors := client.ForUser("bob"), make(chan error, 1)
		go func() {
			_, err := view.Resume(ctx, acptest.Address, id)
			resumeErrors <- err
		}()
		synctest.Wait()
		require.NoError(f, f.server.Dialog(id).UpdateMetadata(ctx, acp.MetadataUpdate{Title: new("private")}))
		time.Sleep(1500 * time.Millisecond) // the update has arrived, and the refusal has not
		page, err := view.ListLocal(ctx, nil)
		require.NoError(f, err)
		require.Len(f, page.Dialogs, 1)
		require.Empty(f, page.Dialogs[0].Metadata.Title)
		require.ErrorIs(f, <-resumeErrors, acp.ErrForbidden)
	})
}

func TestOnlyTheNewestKeyOfTheAgentMayNameAParent(t *testing.T) {
	t.Parallel()
	ctx, store, oldKey := newTimeoutContext(t), acp.NewMemoryStore(), auth.Generate()
	newKey := rotateKey(t, oldKey)
	before := startWithKey(t, "WebSocket", store, oldKey)
	options := &acp.DialogOptions{Parent: initiateDialog(t, before.newClient(auth.Generate(), nil), before.getAddress(oldKey)).ID()}

	after := startWithKey(t, "WebSocket", store, newKey)
	_, err := after.newClient(oldKey, nil).Initiate(ctx, after.getAddress(newKey), options)
	require.ErrorIs(t, err, acp.ErrForbidden)
	_, err = after.newClient(newKey, nil).Initiate(ctx, after.getAddress(newKey), options)
	require.NoError(t, err)
}
