package admin

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"
)

// An Authenticator returns the name of the operator who has sent a request. The name has up to 128 bytes, and goes into the dialogs
// that the operator writes to, where principals can read it. An error or an empty name refuses the request with 401.
type Authenticator func(*http.Request) (operator string, err error)

const (
	minTokenBytes   = 16
	sessionLifetime = 12 * time.Hour
	sessionCookie   = "acp_admin"
)

// requireOperator returns a handler that authenticates a request before it calls serve.
func (h *Handler) requireOperator(serve handlerFunc) handlerFunc {
	return func(r *request) error {
		operator, err := h.opts.Authenticate(r.Request)
		if err != nil || operator == "" {
			if r.Method == http.MethodPost || r.Header.Get("Authorization") != "" {
				h.opts.Logger.Warn("an admin request was not authenticated", "path", r.URL.Path, "remote", r.RemoteAddr, "error", err)
			}
			return newError(http.StatusUnauthorized, "the request has no valid credentials of an operator")
		}
		r.operator = operator
		return serve(r)
	}
}

// A tokenSet maps the digest of each token to its operator, so the time of a lookup says nothing about a token.
type tokenSet map[[sha256.Size]byte]string

func newTokenSet(tokens map[string]string) (tokenSet, error) {
	set := tokenSet{}
	for operator, token := range tokens {
		switch digest := sha256.Sum256([]byte(token)); {
		case operator == "":
			return nil, errors.New("admin: each token needs the name of an operator")
		case len(token) < minTokenBytes:
			return nil, fmt.Errorf("admin: the token of %q must have >= %d bytes, got %d", operator, minTokenBytes, len(token))
		case set[digest] != "":
			return nil, fmt.Errorf("admin: %q and %q have the same token", operator, set[digest])
		default:
			set[digest] = operator
		}
	}
	return set, nil
}

// formatSession returns a cookie's value. It needs no stored state, and ends when its token is replaced.
func formatSession(digest [sha256.Size]byte, expiry int64) string {
	mac := hmac.New(sha256.New, digest[:])
	fmt.Fprint(mac, "acp admin session ", expiry)
	return fmt.Sprint(expiry, ".", base64.RawURLEncoding.EncodeToString(mac.Sum(nil)))
}

// authenticate is the Authenticator for a bearer token or a session.
func (set tokenSet) authenticate(r *http.Request) (string, error) {
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return set[sha256.Sum256([]byte(token))], nil
	}
	for _, cookie := range r.CookiesNamed(sessionCookie) {
		expiryText, _, _ := strings.Cut(cookie.Value, ".")
		expiry, _ := strconv.ParseInt(expiryText, 10, 64)
		for digest, operator := range set {
			if time.Now().Unix() < expiry && hmac.Equal([]byte(cookie.Value), []byte(formatSession(digest, expiry))) {
				return operator, nil
			}
		}
	}
	return "", nil
}

func (h *Handler) serveSignIn(r *request) error {
	if err := parseForm(r); err != nil {
		return err
	}
	digest := sha256.Sum256([]byte(r.PostForm.Get("token")))
	if r.operator = h.tokens[digest]; r.operator == "" {
		h.opts.Logger.Warn("an admin sign-in was refused", "remote", r.RemoteAddr)
		return newError(http.StatusUnauthorized, "the token is not valid")
	}
	h.logAction(r, "sign-in", nil)
	h.setSession(r, formatSession(digest, time.Now().Add(sessionLifetime).Unix()), int(sessionLifetime/time.Second))
	http.Redirect(r.response, r.Request, h.getReturnPath(r), http.StatusSeeOther)
	return nil
}

func (h *Handler) serveSignOut(r *request) error {
	h.setSession(r, "", -1)
	http.Redirect(r.response, r.Request, h.opts.Prefix+"/", http.StatusSeeOther)
	return nil
}

func (h *Handler) setSession(r *request, value string, maxAge int) {
	// Behind a proxy that ends TLS, the form's Origin shows that the browser uses it.
	isSecure := r.TLS != nil || strings.HasPrefix(r.Header.Get("Origin"), "https://")
	http.SetCookie(r.response, &http.Cookie{Name: sessionCookie, Value: value, Path: h.opts.Prefix + "/", MaxAge: maxAge, HttpOnly: true, Secure: isSecure, SameSite: http.SameSiteLaxMode})
}

// getReturnPath returns the page to show after a sign-in. It is always below the prefix, on this host.
func (h *Handler) getReturnPath(r *request) string {
	target := r.PostForm.Get("next")
	if r.Method == http.MethodGet {
		target = r.URL.RequestURI()
	}
	if u, err := url.Parse(target); err == nil && strings.HasPrefix(path.Clean(u.Path), h.opts.Prefix+"/") {
		return (&url.URL{Path: path.Clean(u.Path), RawQuery: u.RawQuery}).String()
	}
	return h.opts.Prefix + "/"
}
