//go:build js

package main

import (
	"context"
	"encoding/base64"
	"encoding/json/v2"
	"iter"
	"strings"

	"github.com/acp/acp"
)

// A userFilter hides stored dialogs of other accounts from a client that is not a view.
// In Go such a client finds all, but the people who share a browser must not depend on the page calling forUser.
type userFilter struct {
	client          *client
	claimsByAddress map[acp.Address]tokenClaims
}

type tokenClaims struct {
	Issuer  string `json:"iss"`
	Subject string `json:"sub"`
}

func (cl *client) newUserFilter() userFilter {
	return userFilter{cl, map[acp.Address]tokenClaims{}}
}

// isVisible reports whether a stored dialog has no account, or that of the page's current token.
func (f userFilter) isVisible(ctx context.Context, info acp.DialogInfo) bool {
	if f.client.isView || info.Account.IsZero() {
		return true
	}
	claims, isCached := f.claimsByAddress[info.Address]
	if getToken := f.client.options.Token; !isCached && getToken != nil {
		token, _ := getToken(ctx, info.Address) // without a token nobody is signed in
		claims = parseClaims(token)
		f.claimsByAddress[info.Address] = claims
	}
	return acp.Account(claims) == info.Account
}

// parseClaims returns the unverified claims of a JWT, or zero for any other token.
func parseClaims(token string) (claims tokenClaims) {
	if segments := strings.Split(token, "."); len(segments) == 3 {
		payload, _ := base64.RawURLEncoding.DecodeString(segments[1])
		_ = json.Unmarshal(payload, &claims)
	}
	return claims
}

// checkVisible fails if the store has the dialog id, and a userFilter hides it.
func (cl *client) checkVisible(ctx context.Context, id acp.ADID) error {
	if cl.isView {
		return nil
	}
	for info, err := range acp.Dialogs(ctx, singleDialogStore{cl.options.Store, id}) {
		if err == nil && !cl.newUserFilter().isVisible(ctx, info) { // the call that opens the dialog reports err
			return &acp.Error{Status: acp.StatusNotFound, Reason: "the current token does not name the account of dialog " + id.String() +
				"; if tokens are not JWTs, or the server maps them to accounts, use Client.forUser"}
		}
	}
	return nil
}

// A singleDialogStore lists only the dialog id.
type singleDialogStore struct {
	acp.Store
	id acp.ADID
}

func (s singleDialogStore) List(ctx context.Context, filter acp.Filter) iter.Seq2[acp.Head, error] {
	filter.IDs = []acp.ADID{s.id}
	return s.Store.List(ctx, filter)
}
