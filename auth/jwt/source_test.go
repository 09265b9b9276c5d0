package jwt_test

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/authtest"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

type oauth2Func func() (*oauth2.Token, error)

func (f oauth2Func) Token() (*oauth2.Token, error) { return f() }

func TestExchangedTokenIsUsedUntilItExpires(t *testing.T) {
	for name, latency := range map[string]time.Duration{"error": 0, "timeout": time.Hour} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := authtest.NewTokenService(t)
				var failureCount atomic.Int32
				source, err := jwt.Exchange{
					Endpoint: authtest.IssuerName + "/token", ClientID: string(aliceID), ClientSecret: authtest.ClientSecret,
					Subject: oauth2.StaticTokenSource(&oauth2.Token{AccessToken: authtest.SubjectToken}),
					Client: &http.Client{Transport: roundTripFunc(func(r *http.Request) (*http.Response, error) {
						if s.Down.Load() {
							failureCount.Add(1)
							select {
							case <-time.After(latency):
							case <-r.Context().Done():
								return nil, r.Context().Err()
							}
						}
						return s.RoundTrip(r)
					})},
				}.TokenSource()
				require.NoError(t, err)
				expires := time.Now().Add(120 * time.Second)
				first, err := source(t.Context(), acp.Address{})
				require.NoError(t, err)

				s.Down.Store(true)
				for time.Now().Before(expires) {
					start := time.Now()
					token, err := source(t.Context(), acp.Address{})
					require.NoError(t, err)
					require.Equal(t, first, token)
					require.LessOrEqual(t, time.Since(start), time.Second)
					time.Sleep(100 * time.Millisecond)
				}
				require.EqualValues(t, 6, failureCount.Load(), "one attempt every 5 s of the last 30")
				_, err = source(t.Context(), acp.Address{})
				require.ErrorContains(t, err, "token exchange")

				s.Down.Store(false)
				token, err := source(t.Context(), acp.Address{})
				require.NoError(t, err)
				require.NotEqual(t, first, token)
			})
		})
	}
}

func TestFromOAuth2FollowsAChangeOfUser(t *testing.T) {
	user, sourceErr := "", error(nil)
	source := jwt.FromOAuth2(oauth2Func(func() (*oauth2.Token, error) {
		return &oauth2.Token{AccessToken: user, Expiry: time.Now().Add(time.Hour)}, sourceErr
	}))
	for _, user = range []string{"a", "b"} {
		token, err := source(t.Context(), acp.Address{})
		require.NoError(t, err)
		require.Equal(t, user, token)
	}
	user, sourceErr = "c", errors.New("not signed in")
	_, err := source(t.Context(), acp.Address{})
	require.ErrorIs(t, err, sourceErr, "a request without a subject must not get the previous user's token")
}

func TestExchangeKeepsSubjectsApart(t *testing.T) {
	s, subjectToken := authtest.NewTokenService(t), authtest.SubjectToken
	source, err := jwt.Exchange{
		Endpoint: authtest.IssuerName + "/token", Client: &http.Client{Transport: s}, ClientID: string(aliceID), ClientSecret: authtest.ClientSecret,
		SubjectFor: func(context.Context, acp.Address) (string, error) { return subjectToken, nil },
	}.TokenSource()
	require.NoError(t, err)
	_, err = source(t.Context(), acp.Address{})
	require.NoError(t, err)
	s.Down.Store(true)
	subjectToken = "another-subject"
	_, err = source(t.Context(), acp.Address{})
	require.ErrorContains(t, err, "HTTP status 502")
}
