package accounts

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/postgres"
	"github.com/acp/acp/store/sqlite"
)

const revokedCause = "issued before this account or device was disconnected"

// startReplica returns a second server on the store, which has no Bus. No client reaches it.
func (f *fixture) startReplica() *acp.Server {
	return startServer(f.T, f.options, acptest.NewNetwork(2).Listen(acptest.Agent))
}

// requireDelivery checks which replicas get an entry that the agent appends now.
func (f *fixture) requireDelivery(expected map[*acp.Dialog]bool) {
	f.Helper()
	for d, isExpected := range expected {
		e, err := f.server.Dialog(d.ID()).Append(f.Context(), acp.Text("news"))
		require.NoError(f, err)
		time.Sleep(10 * time.Second)
		require.Equal(f, isExpected, f.getInfo(d).Tail.Seq == e.Seq)
	}
}

func TestDisconnectedAccountNeedsANewToken(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		backend, oldSession := f.newBackend(nil), f.signIn(tablet, alice)
		onPhone, onBackend, ofBob := f.initiate(f.signIn(phone, alice)), f.initiate(backend.ForUser("alice")), f.initiate(backend.ForUser("bob"))
		go func() { assert.NoError(f, f.startReplica().Disconnect(f.Context(), alice.Identity())) }()
		time.Sleep(time.Second)
		synctest.Wait()
		require.Equal(f, []acp.State{acp.Suspended, acp.Suspended, acp.Active}, []acp.State{onPhone.State(), onBackend.State(), ofBob.State()})
		newSession := f.resume(f.signIn(phone, alice), onPhone.ID())
		f.requireDelivery(map[*acp.Dialog]bool{onPhone: false, onBackend: false, ofBob: true, newSession: true})

		f.restartServer(func(*acp.ServerOptions) {})
		_, err := oldSession.Initiate(f.Context(), acptest.Address, nil)
		require.ErrorIs(f, err, acp.ErrUnauthenticated)
		require.ErrorContains(f, err, revokedCause)
		require.Equal(f, "x for alice", askText(f.T, newSession, "x"))
	})
}

func TestDisconnectedDeviceLeavesItsAccountConnected(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		lost := f.initiate(f.signIn(phone, alice))
		kept := f.resume(f.signIn(laptop, alice), lost.ID())
		require.NoError(f, f.startReplica().Disconnect(f.Context(), phone))
		f.requireDelivery(map[*acp.Dialog]bool{lost: false, kept: true})
	})
}

func TestWithoutTokensTheAuthorizerKeepsADeviceOut(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		var isBlocked atomic.Bool
		f.restartServer(func(o *acp.ServerOptions) {
			o.VerifyToken, o.ResolveAccount = nil, nil
			o.Authorize = func(context.Context, acp.Request) error {
				if isBlocked.Load() {
					return errors.New("the device is blocked")
				}
				return nil
			}
		})
		d := f.initiate(f.signIn(phone, alice))
		require.NoError(f, f.server.Disconnect(f.Context(), phone))
		require.Equal(f, "x for ", askText(f.T, d, "x"))
		isBlocked.Store(true)
		require.NoError(f, f.server.Disconnect(f.Context(), phone))
		f.requireDelivery(map[*acp.Dialog]bool{d: false})
	})
}

func TestConcurrentDisconnectsAllApply(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		var clients []*acp.Client
		var calls sync.WaitGroup
		for i, server := range []*acp.Server{f.server, f.server, f.startReplica(), f.startReplica()} {
			account := acp.Account{Issuer: issuer, Subject: fmt.Sprint(i)}
			clients = append(clients, f.signIn(phone, account))
			calls.Go(func() { assert.NoError(f, server.Disconnect(f.Context(), account.Identity())) })
		}
		calls.Wait()
		for _, client := range clients {
			_, err := client.Initiate(f.Context(), acptest.Address, nil)
			require.ErrorContains(f, err, revokedCause)
		}
		require.ErrorContains(f, f.server.Disconnect(f.Context(), acp.Account{}.Identity()), "must have 1 to")
		require.ErrorContains(f, f.server.Erase(f.Context(), ""), "must have 1 to")
	})
}

// A faultyStore has a clock that can be set ahead, and can fail to load the log of disconnections.
type faultyStore struct {
	acp.Store
	offset    atomic.Int64
	isFailing atomic.Bool
}

func (s *faultyStore) Now() time.Time { return s.Store.Now().Add(time.Duration(s.offset.Load())) }

func (s *faultyStore) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	if id.IsZero() && s.isFailing.Load() {
		return acp.Head{}, errors.New("injected failure")
	}
	return s.Store.Load(ctx, id)
}

func TestServerThatCannotReadTheDisconnectionsAdmitsNoToken(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		store := &faultyStore{Store: f.options.Store}
		store.isFailing.Store(true)
		f.restartServer(func(o *acp.ServerOptions) { o.Store = store })
		client := f.signIn(phone, alice)
		_, err := client.Initiate(newTimeoutContext(f.T), acptest.Address, nil)
		require.ErrorIs(f, err, acp.ErrUnavailable)
		store.isFailing.Store(false)
		f.initiate(client)
	})
}

func TestExpiredDisconnectionsLeaveTheStore(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		store := &faultyStore{Store: f.options.Store}
		f.restartServer(func(o *acp.ServerOptions) { o.Store = store })
		for _, step := range []struct{ day, recordCount int }{{0, 1}, {6, 2}, {8, 2}, {30, 1}} {
			store.offset.Store(int64(time.Duration(step.day) * 24 * time.Hour))
			require.NoError(f, f.server.Disconnect(f.Context(), phone))
			require.Len(f, collectAll(f.T, store.Records(f.Context(), acp.ADID{}, acp.Range{From: 1, To: 100})), step.recordCount)
		}
	})
}

func TestEraseFindsEverySubjectOfAWorkload(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		f.restartServer(func(o *acp.ServerOptions) {
			o.ResolveAccount, o.Authorize = nil, allowAll
			o.VerifyToken = func(ctx context.Context, token string) (acp.Grant, error) {
				return acp.Grant{Workload: acp.SenderFromContext(ctx), Subject: token}, nil
			}
		})
		f.initiate(f.signIn(phone, alice))
		f.initiate(f.signIn(phone, bob))
		kept := f.initiate(f.signIn(phone+"2", alice))
		require.NoError(f, f.server.Erase(f.Context(), phone))
		require.Equal(f, []acp.ADID{kept.ID()}, collectIDs(f.T, acp.Dialogs(f.Context(), f.options.Store)))
	})
}

func TestEraseRemovesADamagedDialog(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		head := acp.Head{ID: acp.NewADID(), Version: 1, Owner: alice.Identity(), State: []byte("damaged")}
		require.NoError(f, errors.Join(f.options.Store.Commit(f.Context(), []acp.Write{{Head: head}})...))
		require.NoError(f, f.server.Erase(f.Context(), alice.Identity()))
		require.Empty(f, collectAll(f.T, f.options.Store.List(f.Context(), acp.Filter{})))
	})
}

func TestDisconnectAndEraseAcrossReplicas(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"SQLite", "PostgreSQL"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, location := newTimeoutContext(t), filepath.Join(t.TempDir(), "server.db")
			if name == "PostgreSQL" {
				location = pgtest.URL(t)
			}
			startReplica := func() *fixture {
				f := &fixture{T: t, network: acptest.NewNetwork(1)}
				f.options = acp.ServerOptions{Store: openStore(t, location), VerifyToken: verifyToken, ResolveAccount: acp.TokenAccount, Authorize: auth.AllowAccounts}
				f.restartServer(func(*acp.ServerOptions) {})
				return f
			}
			first, second := startReplica(), startReplica()
			d, ofBob := second.initiate(second.signIn(phone, alice)), second.initiate(second.signIn(laptop, bob))
			_, err := first.server.Dialog(d.ID()).Attach(ctx, strings.NewReader("private file"), acp.Asset{})
			require.NoError(t, err)
			_, err = d.Append(ctx, acp.Text(blockingInput))
			require.NoError(t, err)

			start, result := time.Now(), make(chan error, 1)
			go func() { result <- first.server.Disconnect(ctx, alice.Identity()) }()
			awaitEvent(t, d, func(change acp.StateChange) bool { return strings.Contains(fmt.Sprint(change.Err), revokedCause) })
			t.Logf("the client on the other replica was refused after %v", time.Since(start))
			require.NoError(t, <-result)

			require.NoError(t, first.server.Erase(ctx, alice.Identity()))
			store := second.options.Store
			require.Equal(t, []acp.ADID{ofBob.ID()}, collectIDs(t, acp.Dialogs(ctx, store)))
			require.Empty(t, collectAll(t, store.Records(ctx, d.ID(), acp.Range{From: 1, To: 100})))
			require.Empty(t, collectAll(t, store.Items(ctx, d.ID(), "")))
			dialogCount, size, err := store.Usage(ctx, alice.Identity())
			require.NoError(t, err)
			require.Zero(t, int64(dialogCount)+size)
			require.Equal(t, "x for bob", askText(t, ofBob, "x"))
			_, err = second.signIn(phone, alice).Resume(ctx, acptest.Address, d.ID())
			require.ErrorIs(t, err, acp.ErrNotFound)
		})
	}
}

func openStore(t *testing.T, location string) acp.Store {
	var store interface {
		acp.Store
		Close() error
	}
	var err error
	if strings.HasPrefix(location, "postgres") {
		store, err = postgres.Open(t.Context(), location)
	} else {
		store, err = sqlite.Open(location)
	}
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

// A listHookStore reads a whole listing by owner, and calls afterList before it yields the heads.
type listHookStore struct {
	acp.Store
	afterList func()
}

func (s *listHookStore) List(ctx context.Context, filter acp.Filter) iter.Seq2[acp.Head, error] {
	if filter.Owner == "" {
		return s.Store.List(ctx, filter)
	}
	return func(yield func(acp.Head, error) bool) {
		var heads []acp.Head
		for head, err := range s.Store.List(ctx, filter) {
			if err != nil {
				yield(head, err)
				return
			}
			heads = append(heads, head)
		}
		s.afterList()
		for _, head := range heads {
			if !yield(head, nil) {
				return
			}
		}
	}
}

func TestEraseRemovesAForkThatBeginsMeanwhile(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		store := &listHookStore{Store: f.options.Store, afterList: func() {}}
		f.restartServer(func(o *acp.ServerOptions) { o.Store = store })
		d := f.initiate(f.signIn(phone, alice))
		askText(f.T, d, "private")
		source, forkCount := f.server.Dialog(d.ID()), 0
		store.afterList = func() {
			if forkCount++; forkCount <= 2 { // the second is a fork of the first
				var err error
				source, err = source.Fork(f.Context(), acp.NewADID(), 2)
				require.NoError(f, err)
			}
		}
		require.NoError(f, f.server.Erase(f.Context(), alice.Identity()))
		require.Empty(f, collectIDs(f.T, acp.Dialogs(f.Context(), f.options.Store)))
	})
}
