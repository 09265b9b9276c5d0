package jwt_test

import (
	"cmp"
	"context"
	"encoding/base64"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/authtest"
)

var aliceGrant = acp.Grant{Workload: aliceID, Subject: authtest.Subject, Scope: "book"}

func newServiceAndVerifier(t testing.TB) (*authtest.TokenService, acp.TokenVerifier) {
	s := authtest.NewTokenService(t)
	verify, err := jwt.TokenVerifier(jwt.Issuer{
		JWKS: authtest.IssuerName + "/jwks", Name: authtest.IssuerName, Client: &http.Client{Transport: s},
		TrustDomain: "a.example", Audience: string(agentID),
	})
	require.NoError(t, err)
	return s, verify
}

// requireGrant also checks the issuer, and that the grant ends within the 120 s of a test token.
func requireGrant(t *testing.T, expected, actual acp.Grant) {
	t.Helper()
	require.WithinRange(t, actual.Expires, time.Now(), time.Now().Add(120*time.Second))
	require.False(t, actual.Issued.After(time.Now()))
	expected.Issuer, expected.Expires, expected.Issued = authtest.IssuerName, actual.Expires, actual.Issued
	require.Equal(t, expected, actual)
}

func TestTokens(t *testing.T) {
	s, verify := newServiceAndVerifier(t)
	transaction, exchanged := authtest.TransactionClaims(aliceID, "a.example"), authtest.ExchangedClaims(aliceID, string(agentID))
	for token, expected := range map[string]acp.Grant{
		s.Sign("txntoken+jwt", transaction): aliceGrant,
		s.Sign("at+jwt", exchanged.With(claims{"act": claims{"sub": aliceID, "act": claims{"sub": "earlier"}}})):        aliceGrant,
		s.Sign("JWT", exchanged.With(claims{"act": nil, "sub": aliceID, "req_wl": "x", "may_act": claims{"sub": "x"}})): {Workload: aliceID, Subject: string(aliceID), Scope: "book"},
	} {
		grant, err := verify(t.Context(), token)
		require.NoError(t, err)
		requireGrant(t, expected, grant)
	}
	payload := strings.Split(s.Sign("at+jwt", exchanged), ".")[1]
	for _, c := range [][2]string{
		{"audience", s.Sign("txntoken+jwt", transaction.With(claims{"aud": agentID}))},
		{"audience", s.Sign("at+jwt", exchanged.With(claims{"aud": "a.example"}))},
		{"no issuer", s.Sign("at+jwt", exchanged.With(claims{"iss": nil}))},
		{"no issuer", s.Sign("txntoken+jwt", transaction.With(claims{"iss": "other"}))},
		{"type", s.Sign("wit+jwt", exchanged)},
		{"no expiry", s.Sign("at+jwt", exchanged.With(claims{"exp": nil}))},
		{"expired", s.Sign("at+jwt", exchanged.With(claims{"exp": time.Now().Unix() - 1}))},
		{"needs iat, txn", s.Sign("txntoken+jwt", transaction.With(claims{"txn": nil}))},
		{"workload", s.Sign("txntoken+jwt", transaction.With(claims{"req_wl": nil}))},
		{"workload", s.Sign("at+jwt", exchanged.With(claims{"act": claims{}}))},
		{"malformed", s.Sign("at+jwt", exchanged.With(claims{"sub": 7}))},
		{"algorithm", authtest.Sign(t, jose.HS256, make([]byte, 32), "at+jwt", exchanged)},
		{"algorithm", base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + payload + "."},
		{"not by a key", authtest.Sign(t, jose.ES256, authtest.NewKey(t), "at+jwt", exchanged)},
		{"not a signed JWT", "eyJ.opaque"},
	} {
		_, err := verify(t.Context(), c[1])
		require.ErrorContains(t, err, c[0])
		require.NotContains(t, err.Error(), "eyJ")
	}
}

func TestKeysAreCachedAndRotate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, verify := newServiceAndVerifier(t)
		issue := func() string {
			return s.Sign("txntoken+jwt", authtest.TransactionClaims(aliceID, "a.example").With(claims{"exp": time.Now().Unix() + 86400}))
		}
		check := func(token string) error {
			defer synctest.Wait()
			_, err := verify(t.Context(), token)
			return err
		}
		old := issue()
		require.NoError(t, check(old))
		require.NoError(t, check(issue()))
		s.Rotate()
		for range 10 {
			require.ErrorContains(t, check(issue()), "not by a key")
		}
		require.EqualValues(t, 1, s.Fetches.Load(), "unknown keys must not flood the service")
		time.Sleep(time.Minute)
		require.NoError(t, check(issue()))
		require.ErrorContains(t, check(old), "not by a key")

		s.Down.Store(true)
		time.Sleep(59 * time.Minute)
		require.NoError(t, check(issue()))
		time.Sleep(time.Minute)
		require.ErrorIs(t, check(issue()), acp.ErrUnavailable)
	})
}

func TestExchange(t *testing.T) {
	for _, domain := range []string{"", "a.example"} {
		synctest.Test(t, func(t *testing.T) {
			s, verify := newServiceAndVerifier(t)
			subject := &oauth2.Token{AccessToken: authtest.SubjectToken}
			source, err := jwt.Exchange{
				Endpoint: authtest.IssuerName + "/token", Client: &http.Client{Transport: s},
				ClientID: string(aliceID), ClientSecret: authtest.ClientSecret,
				Subject: oauth2.StaticTokenSource(subject), TrustDomain: domain, Scope: "book",
			}.TokenSource()
			require.NoError(t, err)
			var first string
			for range 27 {
				token, err := source(t.Context(), acp.Address{Agent: agentID})
				require.NoError(t, err)
				grant, err := verify(t.Context(), token)
				require.NoError(t, err)
				requireGrant(t, aliceGrant, grant)
				first = cmp.Or(first, token)
				time.Sleep(10 * time.Second)
				if time.Now().Minute() == 2 {
					_, err = verify(t.Context(), first)
					require.ErrorContains(t, err, "expired")
				}
			}
			require.EqualValues(t, 3, s.Exchanges.Load(), "a token of 120 s is kept for 90")

			subject.AccessToken = "a-secret-that-the-service-echoes"
			_, err = source(t.Context(), acp.Address{Agent: agentID})
			require.EqualError(t, err, "jwt: token exchange: the token service refused: invalid_request (HTTP status 400)")
		})
	}
}

func TestUnsafeSetUpIsRefused(t *testing.T) {
	for cause, issuer := range map[string]jwt.Issuer{
		"needs https":         {JWKS: "http://sts.example/jwks", TrustDomain: "a.example"},
		"needs a TrustDomain": {JWKS: "https://sts.example/jwks"},
		"and a Name":          {JWKS: "https://sts.example/jwks", Audience: "x"},
	} {
		_, err := jwt.TokenVerifier(issuer)
		require.ErrorContains(t, err, cause)
	}
	_, err := jwt.Exchange{Endpoint: "http://sts.example/token"}.TokenSource()
	require.ErrorContains(t, err, "needs https")
}

func BenchmarkKnownToken(b *testing.B) {
	s, verify := newServiceAndVerifier(b)
	token := s.Sign("txntoken+jwt", authtest.TransactionClaims(aliceID, "a.example"))
	for b.Loop() {
		if _, err := verify(b.Context(), token); err != nil {
			b.Fatal(err)
		}
	}
}

type refusingSource struct{}

func (refusingSource) Token() (*oauth2.Token, error) {
	return nil, &oauth2.RetrieveError{Response: &http.Response{StatusCode: 400}, Body: []byte("bad refresh token s3cret")}
}

func TestFromOAuth2(t *testing.T) {
	token, err := jwt.FromOAuth2(oauth2.StaticTokenSource(&oauth2.Token{AccessToken: "t"}))(t.Context(), acp.Address{})
	require.NoError(t, err)
	require.Equal(t, "t", token)
	_, err = jwt.FromOAuth2(refusingSource{})(t.Context(), acp.Address{})
	require.EqualError(t, err, "the token service refused with HTTP status 400")
}

type blockingSource chan struct{}

func (s blockingSource) Token() (*oauth2.Token, error) {
	<-s
	return nil, http.ErrServerClosed
}

func TestBlockingSourceObeysContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocking := make(blockingSource)
		defer close(blocking)
		exchanged, err := jwt.Exchange{Endpoint: authtest.IssuerName, Subject: blocking}.TokenSource()
		require.NoError(t, err)
		for _, source := range []acp.TokenSource{jwt.FromOAuth2(blocking), exchanged} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			_, err := source(ctx, acp.Address{})
			cancel()
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
	})
}
