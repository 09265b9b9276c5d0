package jwt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/spiffe/go-spiffe/v2/exp/bundle/witbundle"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/proof"
)

const (
	// maxProofLifetime tolerates a client whose clock is ahead.
	maxProofLifetime = 3 * proof.Lifetime
	// maxWITSession is the time until the next challenge, so that removing a key from a bundle reaches open connections.
	maxWITSession = 5 * time.Minute
)

// ProofVerifier lets clients authenticate in band: by a did:key, or by a Workload Identity Token
// that passes bundles, which may be nil. uris are this server's request URIs, exactly as clients dial
// them. A proof for any other is refused, since another server may be passing it on.
func ProofVerifier(bundles witbundle.Source, uris ...string) acp.ProofVerifier {
	uris = slices.Clone(uris)
	return func(_ context.Context, c acp.Challenge, p acp.Proof) (expires time.Time, err error) {
		if !slices.Contains(uris, c.URI) {
			return time.Time{}, fmt.Errorf("%.300q is not one of this server's configured URIs", c.URI)
		}
		var key *jose.JSONWebKey
		if p.IdentityToken != "" {
			wit, err := verifyWIT(p.IdentityToken, c.From, bundles)
			if err != nil {
				return time.Time{}, fmt.Errorf("bad Workload-Identity-Token: %w", err)
			}
			key, expires = wit.Confirmation.Key, wit.Expiry.Time()
			if limit := time.Now().Add(maxWITSession); expires.After(limit) {
				expires = limit
			}
		} else {
			public, err := didkey.Parse(string(c.From))
			if err != nil {
				return time.Time{}, fmt.Errorf("there is no Workload-Identity-Token, and the sender is no key: %w", err)
			}
			key = &jose.JSONWebKey{Key: public, Algorithm: string(jose.EdDSA)}
		}
		if err := verifyProof(c, p, key); err != nil {
			return time.Time{}, fmt.Errorf("bad Workload-Proof-Token: %w", err)
		}
		return expires, nil
	}
}

type proofClaims struct {
	jwt.Claims
	Agent       acp.Identity      `json:"to"`
	Nonce       string            `json:"nonce"`
	WIT         string            `json:"wth"`
	Transaction string            `json:"tth"`
	Others      map[string]string `json:"oth"`
}

func verifyProof(c acp.Challenge, p acp.Proof, key *jose.JSONWebKey) error {
	var claims proofClaims
	switch t, err := parseToken(p.ProofToken, &claims); {
	case err != nil:
		return err
	case t.typ != proof.Type:
		return errors.New("its type is not " + proof.Type)
	case !t.hasAlgorithm(key.Algorithm):
		return errors.New("its algorithm is not that of the sender's key")
	case !t.isSignedBy(key.Key):
		return errors.New("its signature is not by the sender's key")
	case len(claims.Audience) != 1 || claims.Audience[0] != c.URI:
		return errors.New("its audience is not the request URI")
	case claims.Agent != "" && claims.Agent != c.Agent: // two servers can have one URI, such as on localhost
		return errors.New("it was made for a server with another identity")
	case claims.Nonce == "" || claims.Nonce != c.Nonce:
		return errors.New("its nonce is not this connection's challenge")
	case claims.ID == "":
		return errors.New("it has no jti")
	case claims.WIT != hashToken(p.IdentityToken):
		return errors.New("it does not bind the Workload-Identity-Token that came with it")
	case !claims.bindsToken(c.Token):
		return errors.New("it does not bind exactly the bearer token that came with it")
	case time.Until(claims.Expiry.Time()) > maxProofLifetime:
		return errors.New("its expiry is too distant; is the client's clock right?")
	}
	return checkTimes(&claims.Claims)
}

// bindsToken reports whether the claims cover a request's bearer token, or "", and nothing else.
func (c *proofClaims) bindsToken(token string) bool {
	for field, hash := range c.Others {
		if field != "authorization" || hash != proof.Hash("Bearer "+token) {
			return false
		}
	}
	return c.Transaction == hashToken(token) || c.Transaction == "" && len(c.Others) > 0
}

func hashToken(token string) string {
	if token == "" {
		return ""
	}
	return proof.Hash(token)
}
