package oidc_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/oidc"
	"github.com/acp/acp/internal/oidctest"
)

func TestTokensOfTwoProvidersVerify(t *testing.T) {
	first, second := oidctest.StartForTest(t), oidctest.StartForTest(t)
	verify, err := oidc.TokenVerifier(t.Context(), oidc.Issuer{URL: first.Issuer, Audience: first.Audience}, oidc.Issuer{URL: second.Issuer, Audience: second.Audience})
	require.NoError(t, err)
	for _, provider := range []*oidctest.Provider{first, second} {
		response, err := http.Get(provider.Issuer + "/sign-in?subject=alice")
		require.NoError(t, err)
		token, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		grant, err := verify(t.Context(), string(token))
		require.NoError(t, err)
		require.Equal(t, acp.Grant{Issuer: provider.Issuer, Subject: "alice", Issued: grant.Issued, Expires: grant.Issued.Add(10 * time.Minute)}, grant)
	}
}

func TestBadIssuerIsRefusedWithTheCause(t *testing.T) {
	provider := oidctest.StartForTest(t)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch name := strings.Split(r.URL.Path, "/")[1]; name {
		case "redirect":
			http.Redirect(w, r, provider.Issuer+"/.well-known/openid-configuration", http.StatusFound)
		case "large":
			_, _ = w.Write(make([]byte, 2<<20))
		default:
			_, _ = io.WriteString(w, `{"issuer": "http://`+r.Host+"/"+name+`"}`)
		}
	}))
	defer server.Close()
	for cause, issuer := range map[string]oidc.Issuer{
		"with a host":       {URL: "login", Audience: "a"},
		"needs https":       {URL: "http://login.invalid", Audience: "a"},
		"needs an audience": {URL: provider.Issuer},
		"404":               {URL: provider.Issuer + "/other", Audience: "a"},
		"did not match":     {URL: provider.Issuer + "/", Audience: "a"},
		"302":               {URL: server.URL + "/redirect", Audience: "a"},
		"too large":         {URL: server.URL + "/large", Audience: "a"},
		"jwks_uri":          {URL: server.URL + "/no-keys", Audience: "a"},
	} {
		_, err := oidc.TokenVerifier(t.Context(), issuer)
		require.ErrorContains(t, err, cause)
	}
	_, err := oidc.TokenVerifier(t.Context())
	require.ErrorContains(t, err, "needs an issuer")
}
