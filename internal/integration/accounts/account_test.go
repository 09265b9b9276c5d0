package accounts

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

func TestDevicesOfAnAccountShareADialog(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		first := f.initiate(f.signIn(phone, alice))
		require.Equal(f, "one for alice", askText(f.T, first, "one"))
		f.restartServer(func(*acp.ServerOptions) {})

		store := acp.NewMemoryStore()
		client := newClient(f.T, f.network.Binding(laptop), acp.ClientOptions{Store: store, Token: newFixedSource(issueToken("alice"))})
		require.Equal(f, []acp.ADID{first.ID()}, collectIDs(f.T, client.Discover(f.Context(), acptest.Address)))
		second := f.resume(client, first.ID())
		require.Equal(f, "two for alice", askText(f.T, second, "two"))
		require.Equal(f, "three for alice", askText(f.T, first, "three"))
		require.Equal(f, f.getInfo(first).Tail, f.getInfo(second).Tail)
		require.Equal(f, alice, f.getInfo(second).Account)

		info, err := acp.Inspect(f.Context(), f.options.Store, first.ID())
		require.NoError(f, err)
		require.Equal(f, []any{alice, alice.Identity(), phone}, []any{info.Account, info.Owner, info.Principal})
		for _, store := range []acp.Store{store, f.options.Store} {
			text := exportTranscript(f.T, store, first.ID())
			transcript, err := acp.VerifyTranscript(bytes.NewReader(text), acp.Signatures{})
			require.NoError(f, err)
			require.Equal(f, alice, transcript.Account)
			require.Equal(f, []acp.Identity{phone, acptest.Agent, laptop}, transcript.Authors)

			undeclared := regexp.MustCompile("Account: .*\n").ReplaceAll(text, nil)
			_, err = acp.VerifyTranscript(bytes.NewReader(undeclared), acp.Signatures{})
			require.ErrorContains(f, err, "entry 3: its author")
		}
	})
}

func TestDevicesWriteConcurrentlyOverALossyNetwork(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		first := f.initiate(f.signIn(phone, alice))
		f.network.SetFaults(acptest.Faults{Jitter: 50 * time.Millisecond})
		dialogs := []*acp.Dialog{first}
		for i := range 8 { // each replay may overtake the response that names the account
			for _, d := range dialogs {
				_, err := d.Send(f.Context(), acp.Text("x"))
				require.NoError(f, err)
			}
			dialogs = append(dialogs, f.resume(f.signIn(acp.Identity(fmt.Sprint("did:key:", i)), alice), first.ID()))
			f.network.Break()
		}
		time.Sleep(time.Minute)
		for _, d := range dialogs {
			require.EqualValues(f, 2*36, f.getInfo(d).Tail.Seq)
			require.Equal(f, f.getInfo(first).Tail, f.getInfo(d).Tail)
		}
	})
}

func TestKeyIsScopedToTheAccount(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		first := f.initiate(f.signIn(phone, alice))
		dialogs := []*acp.Dialog{first, f.resume(f.signIn(laptop, alice), first.ID())}
		content := acp.Text("pay")
		content.Key = "order-7"
		f.setOffline(true)
		var sent []*acp.Outgoing
		for _, d := range dialogs {
			out, err := d.Send(f.Context(), content)
			require.NoError(f, err)
			sent = append(sent, out)
		}
		f.setOffline(false)
		for _, out := range sent {
			answer, err := out.Answer(newTimeoutContext(f.T))
			require.NoError(f, err)
			require.EqualValues(f, 2, answer.Seq)
		}
		third := f.resume(f.signIn(tablet, alice), first.ID())
		answer, err := third.Ask(f.Context(), content)
		require.NoError(f, err)
		require.EqualValues(f, 2, answer.Seq)
		for _, d := range append(dialogs, third) {
			require.Zero(f, f.getInfo(d).Pending)
			require.EqualValues(f, 2, f.getInfo(d).Tail.Seq)
		}

		content.Body = []byte("refund")
		_, err = third.Ask(f.Context(), content)
		require.ErrorIs(f, err, acp.ErrInvalid)
		entry, err := f.server.Dialog(first.ID()).Append(f.Context(), content)
		require.NoError(f, err, "the agent has keys of its own")
		require.EqualValues(f, 3, entry.Seq)
	})
}

func TestCallbackNamesTheAccount(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		accounts := make(chan map[acp.Identity]acp.Account, 1)
		accounts <- map[acp.Identity]acp.Account{phone: alice, laptop: alice, tablet: {}, "did:key:unnamed": {Issuer: issuer}, "did:key:long": {Subject: strings.Repeat("x", 2049)}}
		f.restartServer(func(o *acp.ServerOptions) {
			o.VerifyToken, o.Authorize = nil, allowAll
			o.ResolveAccount = func(_ context.Context, r acp.Request) (acp.Account, error) {
				byDevice := <-accounts
				defer func() { accounts <- byDevice }()
				if account, ok := byDevice[r.From]; ok {
					return account, nil
				}
				return acp.Account{}, errors.New("the device is not enrolled")
			}
		})
		connect := func(device acp.Identity) *acp.Client {
			return newClient(f.T, f.network.Binding(device), acp.ClientOptions{})
		}
		first := f.initiate(connect(phone))
		second := f.resume(connect(laptop), first.ID())
		require.Equal(f, "x for alice", askText(f.T, second, "x"))
		require.Equal(f, "x for ", askText(f.T, f.initiate(connect(tablet)), "x"))
		for device, cause := range map[acp.Identity]string{
			tablet: "403", alice.Identity(): "not enrolled", "did:key:unnamed": "needs a Subject", "did:key:long": "at most 2048 bytes",
		} {
			_, err := connect(device).Resume(f.Context(), acptest.Address, first.ID())
			require.ErrorContains(f, err, cause)
		}

		<-accounts
		accounts <- map[acp.Identity]acp.Account{phone: alice, laptop: bob}
		time.Sleep(21 * time.Second)
		askText(f.T, first, "private")
		require.EqualValues(f, 2, f.getInfo(second).Tail.Seq, "a device that has changed its account must get nothing more")
	})
}

func TestStoredDialogsKeepTheirOwnerWhenTheOptionChanges(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		f.restartServer(func(o *acp.ServerOptions) { o.VerifyToken, o.ResolveAccount, o.Authorize = nil, nil, allowAll })
		ofDevice := f.initiate(f.signIn(phone, alice)).ID()
		withoutAccounts := func(o *acp.ServerOptions) {
			o.ResolveAccount, o.Authorize = nil, allowAll
			o.VerifyToken = func(ctx context.Context, token string) (acp.Grant, error) {
				grant, err := verifyToken(ctx, token)
				grant.Workload = acp.SenderFromContext(ctx)
				return grant, err
			}
		}
		f.restartServer(withoutAccounts)
		ofSubject := f.initiate(f.signIn(phone, alice)).ID()
		f.restartServer(func(*acp.ServerOptions) {})
		ofAccount := f.initiate(f.signIn(phone, alice)).ID()

		requireAccess := func(client *acp.Client, expected ...acp.ADID) {
			require.ElementsMatch(f, expected, collectIDs(f.T, client.Discover(f.Context(), acptest.Address)))
			var resumed []acp.ADID
			for _, id := range []acp.ADID{ofDevice, ofSubject, ofAccount} {
				if _, err := client.Resume(f.Context(), acptest.Address, id); !errors.Is(err, acp.ErrForbidden) {
					require.NoError(f, err)
					resumed = append(resumed, id)
				}
			}
			require.Equal(f, expected, resumed)
		}
		requireAccess(f.signIn(phone, alice), ofDevice, ofSubject, ofAccount)
		requireAccess(f.signIn(laptop, alice), ofAccount)
		requireAccess(f.signIn(phone, bob), ofDevice)
		f.restartServer(withoutAccounts)
		requireAccess(f.signIn(phone, alice), ofDevice, ofSubject)
	})
}

func TestUnboundTokenNeedsAnAccount(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		for _, resolver := range []acp.AccountResolver{nil, func(context.Context, acp.Request) (acp.Account, error) { return acp.Account{}, nil }} {
			f.restartServer(func(o *acp.ServerOptions) { o.ResolveAccount, o.Authorize = resolver, allowAll })
			_, err := f.signIn(phone, alice).Initiate(f.Context(), acptest.Address, nil)
			require.ErrorIs(f, err, acp.ErrForbidden)
			require.ErrorContains(f, err, "the token is not for")
		}
	})
}

func TestLimitsCountByAccount(t *testing.T) {
	initiate := func(ctx context.Context, client *acp.Client) error {
		_, err := client.Initiate(ctx, acptest.Address, nil)
		return err
	}
	appendContent := func(content acp.Content) func(context.Context, *acp.Client) error {
		return func(ctx context.Context, client *acp.Client) error {
			d, err := client.Initiate(ctx, acptest.Address, nil)
			if err == nil {
				_, err = d.Append(ctx, content)
			}
			return err
		}
	}
	for cause, c := range map[string]struct {
		limits acp.Limits
		use    func(context.Context, *acp.Client) error
	}{
		"1 dialogs":           {acp.Limits{IdentityDialogs: 1}, initiate},
		"1 dialogs attached":  {acp.Limits{IdentityAttachments: 1}, initiate},
		"1 connections":       {acp.Limits{IdentityConnections: 1}, initiate},
		"1 unanswered inputs": {acp.Limits{IdentityTurns: 1}, appendContent(acp.Text(blockingInput))},
		"bytes of logs":       {acp.Limits{IdentityLogBytes: 30_000}, appendContent(acp.Text(strings.Repeat("x", 20_000)))},
	} {
		t.Run(cause, func(t *testing.T) {
			runWithServer(t, func(f *fixture) {
				f.restartServer(func(o *acp.ServerOptions) { o.Limits = c.limits })
				require.NoError(f, c.use(newTimeoutContext(f.T), f.signIn(phone, alice)))
				require.ErrorContains(f, c.use(newTimeoutContext(f.T), f.signIn(laptop, alice)), cause, "another device must not add to the limit")
				require.NoError(f, c.use(newTimeoutContext(f.T), f.signIn(phone, bob)), "another account on the device has its own")
			})
		})
	}
}

func TestTranscriptAcceptsAnInputOfTheAgent(t *testing.T) {
	type authored struct {
		acp.EntryType
		author acp.Identity
	}
	for name, c := range map[string]struct {
		account string
		entries []authored
		isValid bool
	}{
		"the agent starts":            {"", []authored{{acp.Input, acptest.Agent}, {acp.Output, acptest.Agent}, {acp.Input, phone}}, true},
		"a third author":              {"", []authored{{acp.Input, phone}, {acp.Input, laptop}, {acp.Output, acptest.Agent}}, false},
		"an output of the principal":  {"", []authored{{acp.Output, acptest.Agent}, {acp.Output, phone}}, false},
		"two devices of an account":   {"/alice", []authored{{acp.Input, phone}, {acp.Meta, laptop}, {acp.Input, acptest.Agent}}, true},
		"an output of another device": {"/alice", []authored{{acp.Input, phone}, {acp.Output, acptest.Agent}, {acp.Output, laptop}}, false},
	} {
		id := acp.NewADID()
		log := acp.NewLog(id)
		var text []byte
		for _, e := range c.entries {
			m := acp.Message{Method: acp.MethodAppend, URI: "https://agent.invalid/", ADID: id}
			m.Entry = log.Next(acp.Entry{Type: e.EntryType, Author: e.author, Timestamp: "2027-01-01T00:00:00Z", ContentType: "text/plain", Cursor: "c"})
			m.Set("Account", c.account)
			require.NoError(t, log.Append(m.Entry))
			var err error
			text, err = m.AppendBinary(text)
			require.NoError(t, err)
		}
		if _, err := acp.VerifyTranscript(bytes.NewReader(text), acp.Signatures{}); c.isValid {
			require.NoError(t, err, name)
		} else {
			require.ErrorContains(t, err, "does not have that role", name)
		}
	}
}

func TestDialogOfAnAccountOutlastsTheDefaultTTL(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		client := f.signIn(phone, alice)
		require.Equal(f, 366*24*time.Hour, f.getInfo(f.initiate(client)).TTL)
		short, err := client.Initiate(f.Context(), acptest.Address, &acp.DialogOptions{TTL: acp.DefaultTTL})
		require.NoError(f, err)
		require.Equal(f, acp.DefaultTTL, f.getInfo(short).TTL)
	})
}
