// Package auth gives clients and servers an identity that needs no infrastructure, and says who may
// talk to an agent.
//
// A [Key] is an Ed25519 key, and its identity is its did:key. Package spiffe has workload identities,
// package jwt has tokens and in-band authentication, and package oidc has the accounts of an OpenID provider.
package auth

import (
	"context"
	"crypto/ed25519"
	"fmt"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
)

// Allow admits the given identities. Any other sender gets 404, which reveals no dialog.
func Allow(ids ...acp.Identity) acp.Authorizer {
	allowed := make(map[acp.Identity]bool, len(ids))
	for _, id := range ids {
		allowed[id] = true
	}
	return func(_ context.Context, r acp.Request) error {
		if allowed[r.From] {
			return nil
		}
		return &acp.Error{Status: acp.ErrNotFound.Status, Reason: fmt.Sprintf("this server does not know the identity %s", r.From)}
	}
}

// AllowAccounts is the [acp.Authorizer] that admits every sender who has an account.
func AllowAccounts(_ context.Context, r acp.Request) error {
	if r.Account.IsZero() {
		return &acp.Error{Status: acp.StatusUnauthenticated, Reason: "this server admits only accounts, and the sender has none"}
	}
	return nil
}

// Keys returns the key that a did:key names. As [acp.Signatures.Keys], it checks such authors' signatures.
func Keys(author acp.Identity) ([]ed25519.PublicKey, error) {
	key, err := didkey.Parse(string(author))
	if err != nil {
		return nil, newNoKeyError("%.300q: %v", author, err)
	}
	return []ed25519.PublicKey{key}, nil
}

// Signers lists, for authors whose identity is no key, the did:keys that they sign entries with.
// An SVID's key changes within hours, and a history must be checked for years; so a workload signs with
// a [Key] of its own. Keep its earlier keys in the list for as long as their entries matter.
type Signers map[acp.Identity][]acp.Identity

// Keys is for [acp.Signatures.Keys]. An author that is a did:key needs no listing.
func (s Signers) Keys(author acp.Identity) (keys []ed25519.PublicKey, err error) {
	if strings.HasPrefix(string(author), didkey.Scheme) {
		return Keys(author)
	}
	for _, signer := range s[author] {
		key, err := Keys(signer)
		if err != nil {
			return nil, err
		}
		keys = append(keys, key...)
	}
	if keys == nil {
		return nil, newNoKeyError("no signing key is listed for %.300q", author)
	}
	return keys, nil
}

// A noKeyError matches acp.ErrInvalid, which makes it a refusal of the entry and not a temporary failure.
type noKeyError struct{ error }

func (noKeyError) Unwrap() error { return acp.ErrInvalid }

func newNoKeyError(format string, args ...any) error { return noKeyError{fmt.Errorf(format, args...)} }
