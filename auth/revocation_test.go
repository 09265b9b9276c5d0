package auth_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/authtest"
)

func (f *tokenFixture) appendEntry(d *acp.Dialog, text string) {
	_, err := f.Dialog(d.ID()).Append(f.Context(), acp.Text(text))
	require.NoError(f, err)
}

func TestRevocationStopsDelivery(t *testing.T) {
	for name, trigger := range map[string]func(*tokenFixture, *acp.Dialog){
		"within 30 s": func(*tokenFixture, *acp.Dialog) { time.Sleep(30 * time.Second) },
		"at the first refusal": func(f *tokenFixture, d *acp.Dialog) {
			_, err := d.Append(f.Context(), acp.Text("refused"))
			require.ErrorIs(f, err, acp.ErrForbidden)
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithTokenServer(t, func(f *tokenFixture) {
				d := f.initiateDialog(f.newClient(nil, f.newJWTSource(authtest.IssuerName, "a")))
				takeEvents := recordEvents(f.T, d)
				time.Sleep(time.Second)
				f.revoked.Store(true)
				trigger(f, d)
				f.appendEntry(d, "secret")
				time.Sleep(time.Minute)
				bodies, changes := takeEvents()
				require.Empty(f, bodies)
				require.NotEmpty(f, changes)
				require.ErrorIs(f, changes[len(changes)-1].Err, acp.ErrForbidden)

				f.revoked.Store(false)
				time.Sleep(time.Minute)
				bodies, _ = takeEvents()
				require.Contains(f, bodies, "secret")
			})
		})
	}
}

func TestDeliveryStopsWhenTheTokenExpires(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		token, _ := f.newJWTSource(authtest.IssuerName, "a")(f.Context(), acp.Address{})
		d := f.initiateDialog(f.newClient(nil, func(context.Context, acp.Address) (string, error) { return token, nil }))
		takeEvents := recordEvents(f.T, d)
		time.Sleep(tokenLifetime - time.Millisecond)
		f.appendEntry(d, "before")
		time.Sleep(2 * time.Millisecond)
		f.appendEntry(d, "after")
		time.Sleep(time.Minute)
		bodies, changes := takeEvents()
		require.Equal(f, []string{"before"}, bodies)
		require.NotEmpty(f, changes)
		require.ErrorIs(f, changes[len(changes)-1].Err, acp.ErrUnauthenticated)
	})
}

func TestFreshTokenGoesOnWithoutStateChange(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		f.network.SetFaults(acptest.Faults{Latency: 50 * time.Millisecond})
		d := f.initiateDialog(f.newClient(nil, f.newJWTSource(authtest.IssuerName, "a")))
		takeEvents := recordEvents(f.T, d)
		var expected []string
		for i := range 10 {
			time.Sleep(tokenLifetime / 2)
			expected = append(expected, fmt.Sprint(i))
			f.appendEntry(d, expected[i])
		}
		time.Sleep(time.Second)
		bodies, changes := takeEvents()
		require.Equal(f, expected, bodies)
		require.Empty(f, changes)
	})
}

func TestDownloadOutlivesItsToken(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		ctx, content := f.Context(), bytes.Repeat([]byte("0123456789abcdef"), 1<<18)
		d := f.initiateDialog(f.newClient(nil, f.newJWTSource(authtest.IssuerName, "a")))
		asset, err := f.Dialog(d.ID()).Attach(ctx, bytes.NewReader(content), acp.Asset{})
		require.NoError(f, err)
		reader, err := d.OpenAsset(ctx, asset)
		require.NoError(f, err)
		defer reader.Close()
		var received bytes.Buffer
		for err == nil {
			_, err = io.CopyN(&received, reader, 64<<10)
			time.Sleep(5 * time.Second)
		}
		require.ErrorIs(f, err, io.EOF)
		require.True(f, bytes.Equal(content, received.Bytes()))
	})
}

func TestCallsWaitForTheTokenSource(t *testing.T) {
	for name, getBadToken := range map[string]func(*tokenFixture) (string, error){
		"error": func(*tokenFixture) (string, error) { return "", errors.New("the token service is unreachable") },
		"stale token": func(f *tokenFixture) (string, error) {
			changes := authtest.Claims{"sub": "a", "exp": 1}
			return f.services[authtest.IssuerName].Sign("at+jwt", authtest.ExchangedClaims(acptest.Principal, string(acptest.Agent)).With(changes)), nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithTokenServer(t, func(f *tokenFixture) {
				var isFailing atomic.Bool
				var failureCount atomic.Int32
				client := f.newClient(nil, func(ctx context.Context, agent acp.Address) (string, error) {
					if isFailing.Load() {
						failureCount.Add(1)
						return getBadToken(f)
					}
					return f.newJWTSource(authtest.IssuerName, "a")(ctx, agent)
				})
				var d *acp.Dialog
				for _, call := range []func(){
					func() { d = f.initiateDialog(client) },
					func() { require.Equal(f, "x as a", askText(f.T, d, "x")) },
					func() { require.Len(f, collectIDs(f.T, client.Discover(f.Context(), acptest.Address)), 1) },
				} {
					start := time.Now()
					failureCount.Store(0)
					isFailing.Store(true)
					time.AfterFunc(10*time.Second, func() { isFailing.Store(false) })
					call()
					require.WithinRange(f, time.Now(), start.Add(10*time.Second), start.Add(20*time.Second))
					require.Less(f, failureCount.Load(), int32(40), "retries must back off")
				}

				isFailing.Store(true)
				start := time.Now()
				_, err := d.Ask(newTimeoutContext(f.T), acp.Text("y"))
				require.ErrorIs(f, err, acp.ErrUnauthenticated)
				require.WithinRange(f, time.Now(), start.Add(30*time.Second), start.Add(45*time.Second))
			})
		})
	}
}

type oauth2Func func() (*oauth2.Token, error)

func (f oauth2Func) Token() (*oauth2.Token, error) { return f() }

func TestCachedTokenServesOnlyItsSubject(t *testing.T) {
	for name, wrap := range map[string]func(*tokenFixture, oauth2.TokenSource) (source acp.TokenSource, subject string){
		"FromOAuth2": func(_ *tokenFixture, source oauth2.TokenSource) (acp.TokenSource, string) {
			return jwt.FromOAuth2(oauth2Func(func() (*oauth2.Token, error) {
				_, err := source.Token()
				return &oauth2.Token{AccessToken: opaquePrefix + "a", Expiry: time.Now().Add(2 * time.Minute)}, err
			})), "a"
		},
		"Exchange": func(f *tokenFixture, source oauth2.TokenSource) (acp.TokenSource, string) {
			tokens, err := jwt.Exchange{
				Endpoint: authtest.IssuerName + "/token", Client: &http.Client{Transport: f.services[authtest.IssuerName]},
				ClientID: string(acptest.Principal), ClientSecret: authtest.ClientSecret, Subject: source,
			}.TokenSource()
			require.NoError(f, err)
			return tokens, authtest.Subject
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithTokenServer(t, func(f *tokenFixture) {
				var isFailing atomic.Bool
				tokens, subject := wrap(f, oauth2Func(func() (*oauth2.Token, error) {
					if isFailing.Load() {
						return nil, errors.New("nobody is signed in")
					}
					return &oauth2.Token{AccessToken: authtest.SubjectToken, Expiry: time.Now().Add(2 * time.Minute)}, nil
				}))
				client := f.newClient(nil, tokens)
				d := f.initiateDialog(client)
				synctest.Wait()
				isFailing.Store(true)

				_, err := client.Initiate(newTimeoutContext(f.T), acptest.Address, nil)
				require.ErrorContains(f, err, "nobody is signed in", "a new dialog may be another user's")
				require.Equal(f, "x as "+subject, askText(f.T, d, "x"))
				time.Sleep(2 * time.Minute)
				_, err = d.Ask(newTimeoutContext(f.T), acp.Text("y"))
				require.ErrorContains(f, err, "nobody is signed in")
			})
		})
	}
}
