package jwt_test

import (
	"crypto"
	"encoding/base64"
	"encoding/json/v2"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/authtest"
)

func TestScopeForms(t *testing.T) {
	s, verify := newServiceAndVerifier(t)
	base := authtest.ExchangedClaims(aliceID, string(agentID)).With(claims{"scope": nil})
	for _, form := range []claims{{"scope": []string{"book", "pay"}}, {"scp": []string{"book", "pay"}}, {"scp": "book pay"}, {"scope": "book pay", "scp": "admin"}} {
		grant, err := verify(t.Context(), s.Sign("at+jwt", base.With(form)))
		require.NoError(t, err)
		require.Equal(t, "book pay", grant.Scope, form)
	}
	for _, scope := range []any{[]string{"not admin"}, []any{"book", 7}, 7} {
		_, err := verify(t.Context(), s.Sign("at+jwt", base.With(claims{"scope": scope})))
		require.ErrorContains(t, err, "its scope claim")
	}
}

func TestWorkloadWithoutAct(t *testing.T) {
	s, verify := newServiceAndVerifier(t)
	base := authtest.ExchangedClaims(aliceID, string(agentID)).With(claims{"act": nil})
	for _, form := range []claims{
		{"azp": aliceID},
		{"client_id": aliceID},
		{"azp": aliceID, "sub": agentID},
		{"azp": "client-7", "sub": aliceID},
		{"azp": agentID, "act": claims{"sub": aliceID}},
	} {
		grant, err := verify(t.Context(), s.Sign("at+jwt", base.With(form)))
		require.NoError(t, err)
		require.Equal(t, aliceID, grant.Workload, form)
	}
}

func TestWorkloadClaim(t *testing.T) {
	s := authtest.NewTokenService(t)
	verify, err := jwt.TokenVerifier(jwt.Issuer{
		JWKS: authtest.IssuerName + "/jwks", Name: authtest.IssuerName, Client: &http.Client{Transport: s},
		Audience: string(agentID), WorkloadClaim: "https://sts.example/workload",
	})
	require.NoError(t, err)
	base := authtest.ExchangedClaims(agentID, string(agentID))
	grant, err := verify(t.Context(), s.Sign("at+jwt", base.With(claims{"https://sts.example/workload": aliceID})))
	require.NoError(t, err)
	require.Equal(t, aliceID, grant.Workload)
	_, err = verify(t.Context(), s.Sign("at+jwt", base))
	require.ErrorContains(t, err, "its https://sts.example/workload claim does not name a workload")
}

func TestIssuerCannotClaimAnotherName(t *testing.T) {
	s := authtest.NewTokenService(t)
	verify, err := jwt.TokenVerifier(jwt.Issuer{JWKS: authtest.IssuerName + "/jwks", Client: &http.Client{Transport: s}, TrustDomain: "a.example"})
	require.NoError(t, err)
	for _, iss := range []any{nil, "https://other.example"} {
		grant, err := verify(t.Context(), s.Sign("txntoken+jwt", authtest.TransactionClaims(aliceID, "a.example").With(claims{"iss": iss})))
		require.NoError(t, err)
		require.Equal(t, "a.example", grant.Issuer)
	}
}

func TestAlgorithmEd25519(t *testing.T) {
	key, encode := auth.Generate(), base64.RawURLEncoding.EncodeToString
	payload, err := json.Marshal(authtest.ExchangedClaims(aliceID, string(agentID)))
	require.NoError(t, err)
	verifySigned := func(verify acp.TokenVerifier, signer *auth.Key, alg string) error {
		input := encode([]byte(`{"alg":"`+alg+`"}`)) + "." + encode(payload)
		signature, err := signer.Sign(nil, []byte(input), crypto.Hash(0))
		require.NoError(t, err)
		_, err = verify(t.Context(), input+"."+encode(signature))
		return err
	}
	for _, keyAlgorithm := range []string{"", "EdDSA", "Ed25519"} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_ = json.MarshalWrite(w, claims{"keys": []jose.JSONWebKey{{Key: key.Public(), Algorithm: keyAlgorithm}}})
		}))
		defer server.Close()
		verify, err := jwt.TokenVerifier(jwt.Issuer{JWKS: server.URL, Name: authtest.IssuerName, Audience: string(agentID)})
		require.NoError(t, err)
		require.NoError(t, verifySigned(verify, key, "Ed25519"))
		require.NoError(t, verifySigned(verify, key, "EdDSA"))
		require.ErrorContains(t, verifySigned(verify, auth.Generate(), "Ed25519"), "not by a key")
		require.ErrorContains(t, verifySigned(verify, key, "ES256"), "not by a key")
	}
}
