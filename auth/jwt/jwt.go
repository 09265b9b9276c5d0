// Package jwt has the credentials that travel in messages.
//
// A proof authenticates a client in band, where TLS cannot: see [KeyProver], [WITProver] and
// [ProofVerifier]. A bearer token says for whom a client acts, and never who it is: see [Exchange],
// [FromOAuth2] and [TokenVerifier]. No error of this package quotes either.
package jwt

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/loopback"
)

const (
	// leeway is how far an issuer's clock may be ahead. Expiry has none.
	leeway = time.Minute
	// httpTimeout leaves time to answer the request that is waiting.
	httpTimeout = acp.T1 - time.Second
)

// algorithms are the asymmetric ones.
var algorithms = []jose.SignatureAlgorithm{
	jose.EdDSA, algEd25519, jose.ES256, jose.ES384, jose.ES512,
	jose.PS256, jose.PS384, jose.PS512, jose.RS256, jose.RS384, jose.RS512,
}

// A token is a parsed JWT. Its methods' errors are ours, because go-jose's can quote their input.
type token struct {
	jws           *jwt.JSONWebToken
	typ, alg, kid string
}

// parseToken reads a JWT and its claims, which mean nothing until isSignedBy says so.
func parseToken(text string, claims ...any) (*token, error) {
	jws, err := jwt.ParseSigned(text, algorithms)
	if _, ok := errors.AsType[*jose.ErrUnexpectedSignatureAlgorithm](err); ok {
		return nil, errors.New("its algorithm is not an asymmetric signature")
	} else if err != nil {
		return nil, errors.New("it is not a signed JWT")
	}
	if jws.UnsafeClaimsWithoutVerification(claims...) != nil {
		return nil, errors.New("its claims are malformed")
	}
	header := jws.Headers[0]
	typ, _ := header.ExtraHeaders[jose.HeaderType].(string)
	return &token{jws, strings.TrimPrefix(strings.ToLower(typ), "application/"), header.Algorithm, header.KeyID}, nil
}

func (t *token) isSignedBy(key any) bool {
	if public, ok := key.(ed25519.PublicKey); ok && t.alg == algEd25519 {
		key = ed25519Verifier(public)
	}
	return t.jws.Claims(key) == nil
}

func (t *token) hasAlgorithm(alg string) bool {
	return normalizeAlgorithm(t.alg) == normalizeAlgorithm(alg)
}

// checkTimes differs from go-jose's check in that it requires an expiry.
func checkTimes(c *jwt.Claims) error {
	switch now := time.Now(); {
	case c.Expiry == nil:
		return errors.New("it has no expiry")
	case !now.Before(c.Expiry.Time()):
		return errors.New("it has expired")
	case c.NotBefore.Time().After(now.Add(leeway)), c.IssuedAt.Time().After(now.Add(leeway)):
		return errors.New("it is not valid yet")
	}
	return nil
}

// checkURL refuses a URL over which a token or a key would cross the network in the clear.
func checkURL(text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Host == "" || u.User != nil {
		return errors.New("it is not a URL with a host and without userinfo")
	}
	if u.Scheme == "https" || u.Scheme == "http" && loopback.IsHost(u.Hostname()) {
		return nil
	}
	return fmt.Errorf("%s needs https", u.Host)
}

// newNonRedirectingClient returns a copy of client, which may be nil, that follows no redirect past checkURL.
func newNonRedirectingClient(client *http.Client) *http.Client {
	var c http.Client
	if client != nil {
		c = *client
	}
	c.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &c
}
