package main

import (
	"context"
	"crypto/rand"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	openid "github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/oauth2"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/oidc"
)

const (
	stateCookie    = "sign_in_state"
	verifierCookie = "sign_in_verifier"
	accessCookie   = "access_token"
	refreshCookie  = "refresh_token"

	signInTimeout   = 10 * time.Minute
	sessionLifetime = 30 * 24 * time.Hour
	// minTokenLifetime is the remaining lifetime below which an access token is refreshed.
	minTokenLifetime = time.Minute
)

// A sessionHandler signs people in with the authorization code flow, and gives the page their access token.
// The tokens are in HttpOnly cookies, so sessions survive a restart. A real site uses the login that it already has.
type sessionHandler struct {
	oauth       oauth2.Config
	verifyToken acp.TokenVerifier
}

func newSessionHandler(ctx context.Context, c config, origin string) (*sessionHandler, error) {
	if c.audience == "" || c.clientID == "" {
		return nil, errors.New("-oidc-issuer needs -oidc-audience and -oidc-client-id")
	}
	verifyToken, err := oidc.TokenVerifier(ctx, oidc.Issuer{URL: c.issuer, Audience: c.audience})
	if err != nil {
		return nil, err
	}
	provider, err := openid.NewProvider(ctx, c.issuer)
	if err != nil {
		return nil, err
	}
	return &sessionHandler{verifyToken: verifyToken, oauth: oauth2.Config{
		ClientID: c.clientID, ClientSecret: os.Getenv("OIDC_CLIENT_SECRET"), Endpoint: provider.Endpoint(),
		RedirectURL: origin + "/session/callback", Scopes: []string{openid.ScopeOpenID},
	}}, nil
}

func (s *sessionHandler) registerRoutes(mux *http.ServeMux) {
	mux.HandleFunc("GET /session/sign-in", s.startSignIn)
	mux.HandleFunc("GET /session/callback", s.finishSignIn)
	mux.HandleFunc("GET /session", s.getSession)
	mux.HandleFunc("DELETE /session", func(w http.ResponseWriter, _ *http.Request) { setTokenCookies(w, &oauth2.Token{}) })
}

func (s *sessionHandler) startSignIn(w http.ResponseWriter, r *http.Request) {
	state, verifier := rand.Text(), oauth2.GenerateVerifier()
	setCookie(w, stateCookie, state, signInTimeout)
	setCookie(w, verifierCookie, verifier, signInTimeout)
	// Without prompt=login the provider would sign the previous person in again.
	http.Redirect(w, r, s.oauth.AuthCodeURL(state, oauth2.S256ChallengeOption(verifier), oauth2.SetAuthURLParam("prompt", "login")), http.StatusFound)
}

func (s *sessionHandler) finishSignIn(w http.ResponseWriter, r *http.Request) {
	if state := getCookie(r, stateCookie); state == "" || state != r.FormValue("state") {
		http.Error(w, "This sign-in has expired. Go back and sign in again.", http.StatusBadRequest)
		return
	}
	token, err := s.oauth.Exchange(r.Context(), r.FormValue("code"), oauth2.VerifierOption(getCookie(r, verifierCookie)))
	if err == nil {
		_, err = s.verifyToken(r.Context(), token.AccessToken)
	}
	if err != nil {
		http.Error(w, fmt.Sprintf("Signing in has failed: %v", err), http.StatusBadGateway)
		return
	}
	setCookie(w, stateCookie, "", 0)
	setTokenCookies(w, token)
	http.Redirect(w, r, "/", http.StatusFound)
}

// getSession writes the session as JSON, or null if nobody is signed in.
func (s *sessionHandler) getSession(w http.ResponseWriter, r *http.Request) {
	accessToken := getCookie(r, accessCookie)
	grant, err := s.verifyToken(r.Context(), accessToken)
	if refreshToken := getCookie(r, refreshCookie); refreshToken != "" && (err != nil || time.Until(grant.Expires) < minTokenLifetime) {
		if token, refreshErr := s.oauth.TokenSource(r.Context(), &oauth2.Token{RefreshToken: refreshToken}).Token(); refreshErr == nil {
			setTokenCookies(w, token)
			accessToken = token.AccessToken
			grant, err = s.verifyToken(r.Context(), accessToken)
		}
	}
	var session any
	if err == nil {
		session = map[string]any{"user": grant.Issuer + " " + grant.Subject, "name": grant.Subject, "token": accessToken}
	}
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("Content-Type", "application/json")
	_ = json.MarshalWrite(w, session)
}

func setTokenCookies(w http.ResponseWriter, token *oauth2.Token) {
	setCookie(w, accessCookie, token.AccessToken, sessionLifetime)
	setCookie(w, refreshCookie, token.RefreshToken, sessionLifetime)
}

// setCookie deletes the cookie if value is empty. Behind TLS, set Secure as well.
func setCookie(w http.ResponseWriter, name, value string, lifetime time.Duration) {
	cookie := &http.Cookie{Name: name, Value: value, Path: "/session", MaxAge: int(lifetime.Seconds()), HttpOnly: true, SameSite: http.SameSiteLaxMode}
	if value == "" {
		cookie.MaxAge = -1
	}
	http.SetCookie(w, cookie)
}

func getCookie(r *http.Request, name string) string {
	if cookie, err := r.Cookie(name); err == nil {
		return cookie.Value
	}
	return ""
}
