// Package fingerprint tells whether two bearer tokens are of the same user, without verifying or storing them.
package fingerprint

import (
	"crypto/sha256"
	"encoding/json/v2"
	"errors"
	"strings"

	"github.com/acp/acp/internal/syntax"
)

const (
	// Unknown matches no token.
	Unknown = "unknown"
	// jwtPrefix starts a fingerprint that all tokens of one issuer and subject share.
	jwtPrefix = "jwt "
)

// Compute returns a digest of a JWT's issuer and subject, unverified, or else of the whole token.
func Compute(token string) string {
	var claims struct {
		Issuer  string `json:"iss"`
		Subject string `json:"sub"`
	}
	prefix := ""
	if segments := strings.Split(token, "."); len(segments) == 3 {
		payload, _ := syntax.Base64URL.DecodeString(segments[1]) // the token is opaque unless it parses
		if json.Unmarshal(payload, &claims) == nil && claims.Subject != "" {
			prefix, token = jwtPrefix, claims.Issuer+"\n"+claims.Subject
		}
	}
	return prefix + string(syntax.AppendDigest(nil, sha256.Sum256([]byte(token))))
}

// IsStable reports whether a fingerprint survives the renewal of its token.
func IsStable(fingerprint string) bool { return strings.HasPrefix(fingerprint, jwtPrefix) }

// Check refuses a token that may be of another user than the one with a fingerprint. An empty fingerprint accepts all.
// An opaque token changes when it is renewed, so only the application knows whether the user is the same: isClaimed says so.
func Check(fingerprint, token string, isClaimed bool) error {
	switch {
	case fingerprint == "" || fingerprint == Compute(token):
	case IsStable(fingerprint):
		return errors.New("the dialog was opened with another user's token")
	case !isClaimed:
		return errors.New("the dialog was opened with another token, or with none: call Client.Resume if it is this user's")
	}
	return nil
}
