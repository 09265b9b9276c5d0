package jwt

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/acp/acp"
)

// recheckAfter is how long a verified token stays cached, which delays the removal of its key.
const recheckAfter = time.Minute

// An Issuer is a token service that a server believes. Set TrustDomain, Audience or both.
type Issuer struct {
	// JWKS is the URL of its keys: https, or http on loopback.
	JWKS string
	// Name is the iss of its tokens. Audience needs it; Transaction Tokens may leave it out.
	// It is the Issuer of a Grant, and TrustDomain stands in for it: a change hides existing dialogs.
	Name string
	// TrustDomain accepts Transaction Tokens for this domain, which is the server's own.
	TrustDomain string
	// Audience accepts exchanged tokens for this audience, which is usually the server's identity.
	Audience string
	// WorkloadClaim is the top-level claim that holds the identity of the workload that may present
	// a token. The default is described at [TokenVerifier].
	WorkloadClaim string
	// Forwarders may present a Transaction Token that another workload requested, as a call chain
	// passes it on unchanged. An ID without a path, such as spiffe://example.org, lists a whole domain.
	Forwarders []acp.Identity
	// Client fetches the keys. It may be nil.
	Client *http.Client
}

// TokenVerifier accepts the tokens of the given issuers. The workload that may present one is req_wl
// in a Transaction Token; in an exchanged token it is the outermost act.sub, or else azp or
// client_id if that is a SPIFFE ID or a did:key, or else sub.
func TokenVerifier(issuers ...Issuer) (acp.TokenVerifier, error) {
	if len(issuers) == 0 {
		return nil, errors.New("jwt: a TokenVerifier needs an issuer")
	}
	v := new(verifier)
	for _, i := range issuers {
		if err := checkURL(i.JWKS); err != nil {
			return nil, fmt.Errorf("jwt: Issuer.JWKS: %w", err)
		}
		if i.TrustDomain == "" && i.Audience == "" || i.Audience != "" && i.Name == "" {
			return nil, errors.New("jwt: an Issuer needs a TrustDomain, or an Audience and a Name")
		}
		if len(i.Forwarders) > 0 && i.TrustDomain == "" {
			return nil, errors.New("jwt: Issuer.Forwarders applies to Transaction Tokens, so it needs Issuer.TrustDomain")
		}
		i.Forwarders = slices.Clone(i.Forwarders)
		v.issuers = append(v.issuers, &issuer{i, &keySet{url: i.JWKS, client: newNonRedirectingClient(i.Client)}})
	}
	return v.verify, nil
}

type issuer struct {
	Issuer
	keys *keySet
}

type verifier struct {
	issuers  []*issuer
	verified cache[verifiedToken] // every request has a token, and most have the one before's
}

type verifiedToken struct {
	grant      acp.Grant
	forwarders []acp.Identity
}

// getGrant names sender as the workload if it may forward the token.
func (t verifiedToken) getGrant(sender acp.Identity) acp.Grant {
	for _, id := range t.forwarders {
		domain, isSPIFFE := strings.CutPrefix(string(id), "spiffe://")
		isDomain := isSPIFFE && !strings.Contains(domain, "/")
		if sender == id || isDomain && strings.HasPrefix(string(sender), string(id)+"/") {
			t.grant.Workload = sender
		}
	}
	return t.grant
}

func (v *verifier) verify(ctx context.Context, text string) (_ acp.Grant, err error) {
	digest := sha256.Sum256([]byte(text))
	verified, ok := v.verified.get(digest)
	if !ok {
		if verified, err = v.verifyUncached(ctx, text); errors.Is(err, acp.ErrUnavailable) {
			return acp.Grant{}, err
		} else if err != nil {
			return acp.Grant{}, fmt.Errorf("bad bearer token: %w", err)
		}
		v.verified.put(digest, verified, min(time.Until(verified.grant.Expires), recheckAfter))
	}
	return verified.getGrant(acp.SenderFromContext(ctx)), nil
}

func (v *verifier) verifyUncached(ctx context.Context, text string) (verified verifiedToken, err error) {
	t, err := parseBearerToken(text)
	if err != nil {
		return verified, err
	}
	i, err := v.findIssuer(ctx, t)
	if err != nil {
		return verified, err
	}
	workload, err := t.getWorkload(i.WorkloadClaim)
	verified.grant = acp.Grant{
		Workload: workload, Subject: t.registered.Subject, Scope: t.scope, Expires: t.registered.Expiry.Time(), Issued: t.registered.IssuedAt.Time(),
		Issuer: cmp.Or(i.Name, i.TrustDomain), // not iss, or an issuer without a Name could claim another's subjects
	}
	if t.typ == transactionType {
		verified.forwarders = i.Forwarders
	}
	return verified, err
}

// findIssuer returns the issuer that may have made such a token, and did.
func (v *verifier) findIssuer(ctx context.Context, t *bearerToken) (*issuer, error) {
	var failures []error
	cause := "this server has no issuer of that name for that type of token"
	for _, i := range v.issuers {
		audience, named := i.Audience, t.registered.Issuer == i.Name
		if t.typ == transactionType {
			audience, named = i.TrustDomain, named || t.registered.Issuer == "" || i.Name == ""
		}
		if audience == "" || !named {
			continue
		}
		if !slices.Contains(t.registered.Audience, audience) {
			cause = fmt.Sprintf("its audience is not %s", audience)
			continue
		}
		err := i.keys.verify(ctx, t.token)
		if err == nil {
			return i, nil
		}
		failures = append(failures, err)
	}
	return nil, cmp.Or(append(failures, errors.New(cause))...)
}
