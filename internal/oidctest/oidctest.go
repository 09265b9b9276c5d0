// Package oidctest runs an OpenID provider on loopback, and signs users in at it.
//
// For tests in other languages, GET <Issuer>/sign-in?subject=NAME returns an access token as text, to any origin.
// A browser that runs the authorization code flow itself names its user in the cookie "subject".
package oidctest

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/oauth2-proxy/mockoidc"
	"golang.org/x/oauth2"
)

// A Provider is an OpenID provider with a signing key of its own. Its access tokens last ten minutes.
type Provider struct {
	Issuer, Audience string
	// ClientSecret is that of its one client, whose ID is Audience.
	ClientSecret string

	server   *httptest.Server
	provider *mockoidc.MockOIDC
	mu       sync.Mutex // the provider's sessions and key ID are not safe for concurrent use
	signInMu sync.Mutex // its queue of users serves one sign-in at a time
}

// Start returns a running provider. Close it when done.
func Start() (*Provider, error) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return nil, err
	}
	provider, err := mockoidc.NewServer(key)
	if err != nil {
		return nil, err
	}
	provider.ClientID = "acp-test"
	p := &Provider{Audience: provider.ClientID, ClientSecret: provider.ClientSecret, provider: provider}
	mux := http.NewServeMux()
	for path, handle := range map[string]http.HandlerFunc{
		mockoidc.AuthorizationEndpoint: p.handleAuthorize, mockoidc.TokenEndpoint: provider.Token, mockoidc.UserinfoEndpoint: provider.Userinfo,
		mockoidc.JWKSEndpoint: provider.JWKS, mockoidc.DiscoveryEndpoint: provider.Discovery,
	} {
		mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			p.mu.Lock()
			defer p.mu.Unlock()
			handle(w, r)
		})
	}
	mux.HandleFunc("GET "+mockoidc.IssuerBase+"/sign-in", p.handleSignIn)
	p.server = httptest.NewUnstartedServer(mux)
	provider.Server = p.server.Config
	provider.Server.Addr = p.server.Listener.Addr().String()
	p.Issuer = provider.Issuer()
	p.server.Start()
	return p, nil
}

// StartForTest is Start for a provider that lasts as long as a test.
func StartForTest(t testing.TB) *Provider {
	t.Helper()
	p, err := Start()
	if err != nil {
		t.Fatalf("starting an OpenID provider: %v", err)
	}
	t.Cleanup(p.Close)
	return p
}

// Close stops the provider.
func (p *Provider) Close() { p.server.Close() }

// SignIn runs the authorization code flow for a subject, and returns the access token.
func (p *Provider) SignIn(subject string) (string, error) {
	p.signInMu.Lock()
	defer p.signInMu.Unlock()
	config := oauth2.Config{
		ClientID: p.provider.ClientID, ClientSecret: p.provider.ClientSecret, Scopes: []string{"openid"}, RedirectURL: p.server.URL + "/callback",
		Endpoint: oauth2.Endpoint{AuthURL: p.provider.AuthorizationEndpoint(), TokenURL: p.provider.TokenEndpoint(), AuthStyle: oauth2.AuthStyleInParams},
	}
	client, verifier := p.server.Client(), oauth2.GenerateVerifier()
	p.provider.QueueUser(&mockoidc.MockUser{Subject: subject})
	response, err := client.Get(config.AuthCodeURL(rand.Text(), oauth2.S256ChallengeOption(verifier)))
	if err != nil {
		return "", fmt.Errorf("signing in %q: %w", subject, err)
	}
	defer response.Body.Close()
	code := response.Request.URL.Query().Get("code") // of the redirect to the callback
	token, err := config.Exchange(context.WithValue(context.Background(), oauth2.HTTPClient, client), code, oauth2.VerifierOption(verifier))
	if err != nil {
		return "", fmt.Errorf("signing in %q: %w", subject, err)
	}
	return token.AccessToken, nil
}

func (p *Provider) handleAuthorize(w http.ResponseWriter, r *http.Request) {
	if cookie, err := r.Cookie("subject"); err == nil {
		p.provider.QueueUser(&mockoidc.MockUser{Subject: cookie.Value})
	}
	p.provider.Authorize(w, r)
}

func (p *Provider) handleSignIn(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Access-Control-Allow-Origin", "*")
	token, err := p.SignIn(r.FormValue("subject"))
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	_, _ = io.WriteString(w, token)
}

// SignToken returns an access token with the provider's signature, in which changes replace claims. A nil value removes one.
func (p *Provider) SignToken(subject string, changes map[string]any) (string, error) {
	now := time.Now()
	claims := jwt.MapClaims{"iss": p.Issuer, "aud": p.Audience, "sub": subject, "iat": now.Unix(), "exp": now.Add(p.provider.AccessTTL).Unix()}
	maps.Copy(claims, changes)
	maps.DeleteFunc(claims, func(_ string, value any) bool { return value == nil })
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.provider.Keypair.SignJWT(claims)
}
