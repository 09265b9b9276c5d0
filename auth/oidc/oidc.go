// Package oidc verifies the access tokens of OpenID providers, for a server whose dialogs belong to accounts:
//
//	verify, err := oidc.TokenVerifier(ctx, oidc.Issuer{URL: "https://login.example", Audience: "travel-agent"})
//	options := &acp.ServerOptions{Store: store, VerifyToken: verify, ResolveAccount: acp.TokenAccount, Authorize: auth.AllowAccounts}
//
// A token must be a signed JWT. No error of this package quotes one.
package oidc

import (
	"context"
	"crypto"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	gooidc "github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/loopback"
)

const (
	discoveryTimeout = 10 * time.Second
	maxDiscoverySize = 1 << 20
	maxCachedTokens  = 1 << 14
)

// An Issuer is an OpenID provider whose accounts a server admits.
type Issuer struct {
	// URL is the iss of its tokens, exactly: https, or http on loopback. It is the Issuer of each account.
	URL string
	// Audience must be in a token's aud. Give the agent an audience of its own, which is no client's ID:
	// otherwise an ID token cannot always be told from an access token.
	Audience string
	// Client fetches the provider's configuration and keys. It may be nil.
	Client *http.Client
}

// TokenVerifier accepts the access tokens of the given issuers. It reads their configuration now, and their keys when it needs them.
//
// Any device may present a token, unless it has a cnf claim. Then only the did:key in cnf.jkt or cnf.jwk may, and a
// token with any other binding is refused.
func TokenVerifier(ctx context.Context, issuers ...Issuer) (acp.TokenVerifier, error) {
	if len(issuers) == 0 {
		return nil, errors.New("oidc: a TokenVerifier needs an issuer")
	}
	var discovered []jwt.Issuer
	for _, i := range issuers {
		jwks, err := i.discoverKeys(ctx)
		if err != nil {
			return nil, err
		}
		discovered = append(discovered, jwt.Issuer{JWKS: jwks, Name: i.URL, Audience: i.Audience, WorkloadClaim: "sub", Client: i.Client})
	}
	// Package jwt checks the signatures: unlike go-oidc's key set, its own limits the fetches that unknown keys cause, and drops removed keys.
	verifyJWT, err := jwt.TokenVerifier(discovered...)
	if err != nil {
		return nil, fmt.Errorf("oidc: the provider's jwks_uri: %w", err)
	}
	thumbprints, err := lru.New[[sha256.Size]byte, string](maxCachedTokens)
	return (&verifier{verifyJWT, thumbprints}).verify, err
}

// discoverKeys returns the URL of the issuer's JWKS.
func (i Issuer) discoverKeys(ctx context.Context) (string, error) {
	u, err := url.Parse(i.URL)
	switch {
	case err != nil || u.Host == "" || u.User != nil:
		return "", errors.New("oidc: Issuer.URL must be a URL with a host and without userinfo")
	case u.Scheme != "https" && (u.Scheme != "http" || !loopback.IsHost(u.Hostname())):
		return "", fmt.Errorf("oidc: the issuer %s needs https", i.URL)
	case i.Audience == "":
		return "", fmt.Errorf("oidc: the issuer %s needs an audience", i.URL)
	}
	var client http.Client
	if i.Client != nil {
		client = *i.Client
	}
	client.Transport = limitedTransport{client.Transport}
	client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	ctx, cancel := context.WithTimeout(gooidc.ClientContext(ctx, &client), discoveryTimeout)
	defer cancel()
	var configuration struct {
		JWKS string `json:"jwks_uri"`
	}
	provider, err := gooidc.NewProvider(ctx, i.URL)
	if err == nil {
		err = provider.Claims(&configuration)
	}
	if err != nil {
		return "", fmt.Errorf("oidc: discovery at %s: %.300w", i.URL, err)
	}
	return configuration.JWKS, nil
}

// A limitedTransport bounds the size of a response.
type limitedTransport struct{ next http.RoundTripper }

func (t limitedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	if t.next == nil {
		t.next = http.DefaultTransport
	}
	response, err := t.next.RoundTrip(request)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxDiscoverySize)
	}
	return response, err
}

type verifier struct {
	verifyJWT   acp.TokenVerifier
	thumbprints *lru.Cache[[sha256.Size]byte, string] // of the key that each token is bound to, or ""
}

func (v *verifier) verify(ctx context.Context, token string) (acp.Grant, error) {
	grant, err := v.verifyJWT(ctx, token)
	if err != nil {
		return acp.Grant{}, err
	}
	digest := sha256.Sum256([]byte(token))
	thumbprint, ok := v.thumbprints.Get(digest)
	if !ok {
		if thumbprint, err = checkClaims(token); err != nil {
			return acp.Grant{}, fmt.Errorf("bad bearer token: %w", err)
		}
		v.thumbprints.Add(digest, thumbprint)
	}
	grant.Workload = ""
	if thumbprint == "" {
		return grant, nil
	}
	sender := acp.SenderFromContext(ctx)
	if key, err := didkey.Parse(string(sender)); err != nil || computeThumbprint(&jose.JSONWebKey{Key: key}) != thumbprint {
		return acp.Grant{}, errors.New("bad bearer token: its cnf claim binds it to another key than the sender's")
	}
	grant.Workload = sender
	return grant, nil
}

// checkClaims checks that a verified JWT is an access token, and returns the thumbprint of the key that it is bound to, or "".
func checkClaims(token string) (thumbprint string, err error) {
	var claims struct {
		IssuedAt        float64                   `json:"iat"`
		Confirmation    map[string]jsontext.Value `json:"cnf"`
		AccessTokenHash any                       `json:"at_hash"`
		Type            any                       `json:"typ"`       // Keycloak
		Use             any                       `json:"token_use"` // Cognito
	}
	payload, err := base64.RawURLEncoding.DecodeString(strings.Split(token, ".")[1])
	switch {
	case err != nil || json.Unmarshal(payload, &claims) != nil:
		return "", errors.New("its claims are malformed")
	case claims.IssuedAt <= 0:
		return "", errors.New("it has no iat claim") // Server.Disconnect could not end it
	case claims.AccessTokenHash != nil || claims.Type == "ID" || claims.Use == "id":
		return "", errors.New("it is an ID token, not an access token")
	case claims.Confirmation == nil:
		return "", nil
	}
	var key jose.JSONWebKey
	if json.Unmarshal(claims.Confirmation["jkt"], &thumbprint) != nil && key.UnmarshalJSON(claims.Confirmation["jwk"]) == nil {
		thumbprint = computeThumbprint(&key)
	}
	if thumbprint == "" || len(claims.Confirmation) != 1 {
		return "", errors.New("its cnf claim must have one member, a valid jkt or jwk: this server cannot check another binding")
	}
	return thumbprint, nil
}

// computeThumbprint returns that of RFC 7638, or "" for a key that has none.
func computeThumbprint(key *jose.JSONWebKey) string {
	digest, _ := key.Thumbprint(crypto.SHA256)
	return base64.RawURLEncoding.EncodeToString(digest)
}
