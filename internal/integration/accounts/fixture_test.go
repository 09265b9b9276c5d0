package accounts

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
)

const (
	issuer = "https://login.example"

	phone  acp.Identity = "did:key:phone"
	laptop acp.Identity = "did:key:laptop"
	tablet acp.Identity = "did:key:tablet"

	// blockingInput starts a turn that streams privateProgress, and runs until it is stopped.
	blockingInput   = "block"
	privateProgress = "private progress"
)

var alice, bob = acp.Account{Issuer: issuer, Subject: "alice"}, acp.Account{Issuer: issuer, Subject: "bob"}

// respond replies with the input and the subject of the turn's account.
func respond(ctx context.Context, t *acp.Turn) error {
	if string(t.Input.Body) != blockingInput {
		return t.ReplyWith(acp.Text(fmt.Sprintf("%.20s for %s", t.Input.Body, t.Account.Subject)))
	}
	_, _ = io.WriteString(t.Reply("text/plain"), privateProgress)
	<-ctx.Done()
	return ctx.Err()
}

// newTimeoutContext has a long timeout, which only a failing test waits for.
func newTimeoutContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func startServer(t *testing.T, options acp.ServerOptions, ln acp.Listener) *acp.Server {
	server, err := acp.NewServer(acp.AgentFunc(respond), &options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	go func() { _ = server.Serve(ln) }()
	return server
}

func newClient(t *testing.T, binding acp.Binding, options acp.ClientOptions) *acp.Client {
	if options.Store == nil {
		options.Store = acp.NewMemoryStore()
	}
	client, err := acp.NewClient(binding, &options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func newFixedSource(token string) acp.TokenSource {
	return func(context.Context, acp.Address) (string, error) { return token, nil }
}

func initiateDialog(t *testing.T, client *acp.Client, address string) *acp.Dialog {
	t.Helper()
	d, err := client.Initiate(newTimeoutContext(t), address, nil)
	require.NoError(t, err)
	return d
}

func resumeDialog(t *testing.T, client *acp.Client, address string, id acp.ADID) *acp.Dialog {
	t.Helper()
	d, err := client.Resume(newTimeoutContext(t), address, id)
	require.NoError(t, err)
	return d
}

func askText(t *testing.T, d *acp.Dialog, text string) string {
	t.Helper()
	answer, err := d.Ask(newTimeoutContext(t), acp.Text(text))
	require.NoError(t, err)
	return string(answer.Body)
}

func collectAll[T any](t *testing.T, values iter.Seq2[T, error]) (all []T) {
	t.Helper()
	for value, err := range values {
		require.NoError(t, err)
		all = append(all, value)
	}
	return all
}

func collectIDs(t *testing.T, dialogs iter.Seq2[acp.DialogInfo, error]) (ids []acp.ADID) {
	t.Helper()
	for _, info := range collectAll(t, dialogs) {
		ids = append(ids, info.ID)
	}
	return ids
}

// awaitEvent returns the first event of a type that matches.
func awaitEvent[E acp.Event](t *testing.T, d *acp.Dialog, matches func(E) bool) (found E) {
	t.Helper()
	for event, err := range d.Events(newTimeoutContext(t), 0) {
		require.NoError(t, err)
		if found, ok := event.(E); ok && matches(found) {
			return found
		}
	}
	require.FailNow(t, "the events have ended")
	return found
}

func exportTranscript(t *testing.T, store acp.Store, id acp.ADID) []byte {
	var transcript bytes.Buffer
	require.NoError(t, acp.WriteTranscript(t.Context(), &transcript, store, id))
	return transcript.Bytes()
}

// A fixture is a server with accounts, in virtual time. Its tokens are opaque: a subject and the time of issue.
type fixture struct {
	*testing.T
	server  *acp.Server
	network *acptest.Network
	options acp.ServerOptions
}

func issueToken(subject string) string { return fmt.Sprint(subject, "@", time.Now().Unix()) }

func verifyToken(_ context.Context, token string) (acp.Grant, error) {
	subject, issued, _ := strings.Cut(token, "@")
	seconds, err := strconv.ParseInt(issued, 10, 64)
	if err != nil {
		return acp.Grant{}, errors.New("the token has no time of issue")
	}
	return acp.Grant{Issuer: issuer, Subject: subject, Issued: time.Unix(seconds, 0)}, nil
}

func allowAll(context.Context, acp.Request) error { return nil }

func runWithServer(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t, network: acptest.NewNetwork(1)}
		f.options = acp.ServerOptions{Store: acp.NewMemoryStore(), VerifyToken: verifyToken, ResolveAccount: acp.TokenAccount, Authorize: auth.AllowAccounts}
		f.restartServer(func(*acp.ServerOptions) {})
		test(f)
	})
}

// restartServer replaces the server by one on the same store, with the default options as configure changes them.
func (f *fixture) restartServer(configure func(*acp.ServerOptions)) {
	if f.server != nil {
		require.NoError(f, f.server.Close())
	}
	options := f.options
	configure(&options)
	f.server = startServer(f.T, options, f.network.Listen(acptest.Agent))
}

// signIn returns a client on a device, with a token that is issued now.
func (f *fixture) signIn(device acp.Identity, account acp.Account) *acp.Client {
	return newClient(f.T, f.network.Binding(device), acp.ClientOptions{Token: newFixedSource(issueToken(account.Subject))})
}

// newBackend returns a client whose users are subjects. Their tokens are issued now.
func (f *fixture) newBackend(store acp.Store) *acp.Client {
	suffix := issueToken("")
	return newClient(f.T, f.network.Binding(laptop), acp.ClientOptions{Store: store, Token: func(ctx context.Context, _ acp.Address) (string, error) {
		return acp.TokenRequestFromContext(ctx).User + suffix, nil
	}})
}

func (f *fixture) initiate(client *acp.Client) *acp.Dialog {
	f.Helper()
	return initiateDialog(f.T, client, acptest.Address)
}

func (f *fixture) resume(client *acp.Client, id acp.ADID) *acp.Dialog {
	f.Helper()
	return resumeDialog(f.T, client, acptest.Address, id)
}

func (f *fixture) setOffline(isOffline bool) {
	f.network.SetFaults(acptest.Faults{Offline: isOffline})
	if isOffline {
		f.network.Break()
	}
	synctest.Wait()
}

// getInfo returns what a replica has once nothing more happens.
func (f *fixture) getInfo(d *acp.Dialog) acp.DialogInfo {
	synctest.Wait()
	info, err := d.Info(f.Context())
	require.NoError(f, err)
	return info
}
