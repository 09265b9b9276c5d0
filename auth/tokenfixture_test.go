package auth_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/authtest"
)

const (
	// tokenLifetime is not a multiple of the server's interval for checking again.
	tokenLifetime = 125 * time.Second
	otherIssuer   = "https://other-sts.example"
	opaquePrefix  = "opaque:"
)

// A tokenFixture is a server in virtual time that verifies tokens, and whose agent replies with the subject of its turn.
type tokenFixture struct {
	*testing.T
	*acp.Server
	network  *acptest.Network
	options  acp.ServerOptions
	services map[string]*authtest.TokenService // by issuer
	revoked  atomic.Bool                       // makes the authorizer refuse every request

	mu    sync.Mutex
	turns []string // the replies, in order
}

func runWithTokenServer(t *testing.T, test func(*tokenFixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &tokenFixture{T: t, network: acptest.NewNetwork(1), services: map[string]*authtest.TokenService{}}
		var issuers []jwt.Issuer
		for _, name := range []string{authtest.IssuerName, otherIssuer} {
			f.services[name] = authtest.NewTokenService(t)
			issuers = append(issuers, jwt.Issuer{Name: name, JWKS: name + "/jwks", Client: &http.Client{Transport: f.services[name]}, Audience: string(acptest.Agent)})
		}
		verifyJWT, err := jwt.TokenVerifier(issuers...)
		require.NoError(t, err)
		f.options = acp.ServerOptions{
			Store: acp.NewMemoryStore(),
			Authorize: func(context.Context, acp.Request) error {
				if f.revoked.Load() {
					return errors.New("access is revoked")
				}
				return nil
			},
			VerifyToken: func(ctx context.Context, token string) (acp.Grant, error) {
				if strings.HasPrefix(token, opaquePrefix) {
					return acp.Grant{Workload: acptest.Principal, Subject: strings.Split(token, ":")[1]}, nil
				}
				return verifyJWT(ctx, token)
			},
		}
		f.restartServer(func(*acp.ServerOptions) {})
		test(f)
	})
}

// restartServer replaces the server by one on the same store, with the default options as configure changes them.
func (f *tokenFixture) restartServer(configure func(*acp.ServerOptions)) {
	if f.Server != nil {
		require.NoError(f, f.Close())
	}
	options := f.options
	configure(&options)
	server, err := acp.NewServer(acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		reply := fmt.Sprintf("%s as %s", t.Input.Body, t.Grant.Subject)
		f.mu.Lock()
		f.turns = append(f.turns, reply)
		f.mu.Unlock()
		_, err := t.Reply("text/plain").Write([]byte(reply))
		return err
	}), &options)
	require.NoError(f, err)
	f.Server = server
	f.Cleanup(func() { _ = server.Close() })
	ln := f.network.Listen(acptest.Agent)
	go func() { _ = server.Serve(ln) }()
}

func (f *tokenFixture) getTurns() []string {
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.turns
}

// newJWTSource returns a source that signs a new token for each request.
func (f *tokenFixture) newJWTSource(issuer, subject string) acp.TokenSource {
	return func(context.Context, acp.Address) (string, error) {
		changes := authtest.Claims{"iss": issuer, "sub": subject, "exp": time.Now().Add(tokenLifetime).Unix()}
		return f.services[issuer].Sign("at+jwt", authtest.ExchangedClaims(acptest.Principal, string(acptest.Agent)).With(changes)), nil
	}
}

// newOpaqueSource returns a source whose token changes every minute.
func newOpaqueSource(subject string) acp.TokenSource {
	return func(context.Context, acp.Address) (string, error) {
		return fmt.Sprint(opaquePrefix, subject, ":", time.Now().Minute()), nil
	}
}

// newClient takes a nil store for a new one.
func (f *tokenFixture) newClient(store acp.Store, tokens acp.TokenSource) *acp.Client {
	if store == nil {
		store = acp.NewMemoryStore()
	}
	client, err := acp.NewClient(f.network.Binding(acptest.Principal), &acp.ClientOptions{Store: store, Token: tokens})
	require.NoError(f, err)
	f.Cleanup(func() { _ = client.Close() })
	return client
}

func (f *tokenFixture) initiateDialog(client *acp.Client) *acp.Dialog {
	d, err := client.Initiate(newTimeoutContext(f.T), acptest.Address, nil)
	require.NoError(f, err)
	return d
}

func (f *tokenFixture) setOffline(offline bool) {
	f.network.SetFaults(acptest.Faults{Offline: offline})
	if offline {
		f.network.Break()
	}
	synctest.Wait()
}

func collectIDs(t *testing.T, dialogs iter.Seq2[acp.DialogInfo, error]) (ids []acp.ADID) {
	for info, err := range dialogs {
		require.NoError(t, err)
		ids = append(ids, info.ID)
	}
	return ids
}

// recordEvents returns a function that returns the entry bodies and state changes since its last call.
func recordEvents(t *testing.T, d *acp.Dialog) func() ([]string, []acp.StateChange) {
	var mu sync.Mutex
	var bodies []string
	var changes []acp.StateChange
	go func() {
		for event, err := range d.Events(t.Context(), 0) {
			if err != nil { // the test has ended
				return
			}
			mu.Lock()
			switch event := event.(type) {
			case acp.Entry:
				bodies = append(bodies, string(event.Body))
			case acp.StateChange:
				changes = append(changes, event)
			}
			mu.Unlock()
		}
	}()
	takeEvents := func() ([]string, []acp.StateChange) {
		synctest.Wait()
		mu.Lock()
		defer mu.Unlock()
		defer func() { bodies, changes = nil, nil }()
		return bodies, changes
	}
	takeEvents()
	return takeEvents
}
