package authtest

import (
	"crypto/rand"
	"encoding/json/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/acp/acp"
)

// What a [TokenService] knows.
const (
	IssuerName   = "https://sts.example"
	ClientSecret = "the-client-secret"
	SubjectToken = "the-subject-token"
	Subject      = "user-7"
)

// A TokenService exchanges tokens at /token, and has its keys at /jwks.
// It knows a workload by its client ID, with [ClientSecret].
type TokenService struct {
	Fetches, Exchanges atomic.Int32
	Down               atomic.Bool
	t                  testing.TB
	key                atomic.Pointer[jose.JSONWebKey]
}

// NewTokenService returns a service, to be served or used as an [http.RoundTripper].
func NewTokenService(t testing.TB) *TokenService {
	s := &TokenService{t: t}
	s.Rotate()
	return s
}

// Rotate replaces the service's key.
func (s *TokenService) Rotate() {
	s.key.Store(&jose.JSONWebKey{Key: NewKey(s.t), KeyID: rand.Text(), Algorithm: string(jose.ES256)})
}

// Sign returns a token with any type and claims.
func (s *TokenService) Sign(typ string, claims Claims) string {
	return Sign(s.t, jose.ES256, s.key.Load(), typ, claims)
}

// TransactionClaims returns those of a good Transaction Token.
func TransactionClaims(workload acp.Identity, domain string) Claims {
	now := time.Now().Unix()
	return Claims{"iat": now, "exp": now + 120, "aud": domain, "txn": rand.Text(), "scope": "book", "sub": Subject, "req_wl": workload}
}

// ExchangedClaims returns those of a good exchanged token.
func ExchangedClaims(workload acp.Identity, audience string) Claims {
	return Claims{"iss": IssuerName, "exp": time.Now().Unix() + 120, "aud": audience, "scope": "book", "sub": Subject, "act": Claims{"sub": workload}}
}

// RoundTrip answers without a socket, for tests in virtual time.
func (s *TokenService) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	s.ServeHTTP(w, r)
	return w.Result(), nil
}

func (s *TokenService) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	const types = "urn:ietf:params:oauth:token-type:"
	writeResponse := func(status int, body Claims) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_ = json.MarshalWrite(w, body)
	}
	client, secret, _ := r.BasicAuth()
	client, _ = url.QueryUnescape(client)
	workload, audience := acp.Identity(client), r.PostFormValue("audience")
	switch {
	case s.Down.Load():
		writeResponse(http.StatusBadGateway, nil)
	case r.URL.Path == "/jwks":
		s.Fetches.Add(1)
		writeResponse(http.StatusOK, Claims{"keys": []any{Claims{"kty": "a kind of the future"}, s.key.Load().Public()}})
	case secret != ClientSecret:
		writeResponse(http.StatusUnauthorized, Claims{"error": "invalid_client"})
	case r.PostFormValue("grant_type") != "urn:ietf:params:oauth:grant-type:token-exchange",
		r.PostFormValue("subject_token_type") != types+"access_token", r.PostFormValue("subject_token") != SubjectToken:
		writeResponse(http.StatusBadRequest, Claims{"error": "invalid_request", "error_description": "cannot use " + r.PostFormValue("subject_token")})
	case r.PostFormValue("requested_token_type") == types+"txn_token":
		s.Exchanges.Add(1)
		token := s.Sign("txntoken+jwt", TransactionClaims(workload, audience).With(Claims{"scope": r.PostFormValue("scope")}))
		writeResponse(http.StatusOK, Claims{"access_token": token, "token_type": "N_A", "issued_token_type": types + "txn_token"})
	default:
		s.Exchanges.Add(1)
		token := s.Sign("at+jwt", ExchangedClaims(workload, audience).With(Claims{"scope": r.PostFormValue("scope")}))
		writeResponse(http.StatusOK, Claims{"access_token": token, "token_type": "Bearer", "issued_token_type": types + "access_token", "expires_in": 120})
	}
}
