package jwt_test

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ed25519"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/authtest"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/proof"
)

const (
	uri                  = "https://agent.example/travel"
	aliceID acp.Identity = "spiffe://a.example/alice"
	agentID acp.Identity = "spiffe://a.example/agent"
)

type claims = authtest.Claims

func witProver(wit string, key crypto.Signer) acp.Prover {
	return jwt.WITProver(aliceID, func(context.Context) (string, crypto.Signer, error) { return wit, key, nil })
}

func TestProofAnswersOnlyItsChallenge(t *testing.T) {
	a, p256, ed := authtest.NewDomain(t, "a.example"), authtest.NewKey(t), auth.Generate()
	verify := jwt.ProofVerifier(a.Bundle, uri, uri+"/2")
	keyProver, err := jwt.KeyProver(ed)
	require.NoError(t, err)
	transaction := authtest.NewTokenService(t).Sign("txntoken+jwt", claims{})
	for _, prover := range []acp.Prover{keyProver, witProver(a.WIT(aliceID, p256, time.Hour, nil)+"\n", p256), witProver(a.WIT(aliceID, ed, time.Hour, nil), ed)} {
		for _, token := range []string{"", "opaque", transaction} {
			c := acp.Challenge{From: prover.Identity(), Agent: agentID, URI: uri, Nonce: `é","aud":"\`, Token: token}
			p, err := prover.Prove(t.Context(), c)
			require.NoError(t, err)
			expires, err := verify(t.Context(), c, p)
			require.NoError(t, err)
			if prover == keyProver {
				require.Zero(t, expires)
			} else {
				require.WithinDuration(t, time.Now().Add(5*time.Minute), expires, time.Minute)
			}
			for cause, change := range map[string]func(*acp.Challenge){
				"nonce":            func(c *acp.Challenge) { c.Nonce = "another" },
				"another identity": func(c *acp.Challenge) { c.Agent = aliceID },
				"audience":         func(c *acp.Challenge) { c.URI += "/2" },
				"configured URIs":  func(c *acp.Challenge) { c.URI = "https://other.example/" },
				"bearer token":     func(c *acp.Challenge) { c.Token += "x" },
				"bad Workload-":    func(c *acp.Challenge) { c.From = auth.Generate().Identity() },
			} {
				other := c
				change(&other)
				_, err := verify(t.Context(), other, p)
				require.ErrorContains(t, err, cause)
			}
		}
	}
}

func TestBadProofs(t *testing.T) {
	a, b, key := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "b.example"), authtest.NewKey(t)
	verify := jwt.ProofVerifier(spiffebundle.NewSet(a.Bundle, b.Bundle), uri)
	wit := func(changes claims) string { return a.WIT(aliceID, key, time.Hour, changes) }
	now := time.Now().Unix()
	for _, c := range []struct {
		cause, wit, typ string
		from            acp.Identity
		alg             jose.SignatureAlgorithm
		key             any
		changes         claims
	}{
		{cause: ""},
		{cause: "type is not wpt", typ: "JWT"},
		{cause: "not an asymmetric", alg: jose.HS256, key: make([]byte, 32)},
		{cause: "algorithm is not that", alg: jose.EdDSA, key: ed25519.NewKeyFromSeed(make([]byte, 32))},
		{cause: "not by the sender's key", key: authtest.NewKey(t)},
		{cause: "audience", changes: claims{"aud": []string{uri, "https://other.example/"}}},
		{cause: "no expiry", changes: claims{"exp": nil}},
		{cause: "expired", changes: claims{"exp": now - 1}},
		{cause: "too distant", changes: claims{"exp": now + 3600}},
		{cause: "no jti", changes: claims{"jti": nil}},
		{cause: "does not bind the Workload", changes: claims{"wth": nil}},
		{cause: "bearer token", changes: claims{"oth": claims{"cookie": "x"}}},
		{cause: "expired", wit: wit(claims{"exp": now - 1})},
		{cause: "no expiry", wit: wit(claims{"exp": nil})},
		{cause: "not valid yet", wit: wit(claims{"nbf": now + 600})},
		{cause: "has an audience", wit: wit(claims{"aud": uri})},
		{cause: "does not bind a public key", wit: wit(claims{"cnf": nil})},
		{cause: "subject is not", wit: wit(claims{"sub": agentID})},
		{cause: "with a path", from: "spiffe://a.example", wit: wit(claims{"sub": "spiffe://a.example"})},
		{cause: "no bundle", from: "spiffe://c.example/x", wit: wit(claims{"sub": "spiffe://c.example/x"})},
		{cause: "not by an authority", wit: b.WIT(aliceID, key, time.Hour, nil)},
		{cause: "not by an authority", wit: authtest.NewDomain(t, "a.example").WIT(aliceID, key, time.Hour, nil)},
		{cause: "type is not wit", wit: authtest.Sign(t, jose.ES256, key, "JWT", claims{})},
	} {
		p := acp.Proof{IdentityToken: cmp.Or(c.wit, wit(nil))}
		if c.key == nil {
			c.key = key
		}
		good := claims{"aud": uri, "exp": now + 60, "jti": "j", "nonce": "n", "wth": proof.Hash(p.IdentityToken)}
		p.ProofToken = authtest.Sign(t, cmp.Or(c.alg, jose.ES256), c.key, cmp.Or(c.typ, "wpt+jwt"), good.With(c.changes))
		_, err := verify(t.Context(), acp.Challenge{From: cmp.Or(c.from, aliceID), URI: uri, Nonce: "n"}, p)
		if c.cause == "" {
			require.NoError(t, err)
			continue
		}
		require.ErrorContains(t, err, c.cause)
		require.NotContains(t, err.Error(), "eyJ")
	}
}

func TestProofWithoutWITNeedsAValidKey(t *testing.T) {
	lowOrder := acp.Identity(didkey.Format(append([]byte{1}, make([]byte, 31)...)))
	for from, cause := range map[acp.Identity]string{aliceID: "no Workload-Identity-Token", lowOrder: "low order"} {
		c := acp.Challenge{From: from, URI: uri, Nonce: "n"}
		p, err := auth.Generate().Prover().Prove(t.Context(), c)
		require.NoError(t, err)
		_, err = jwt.ProofVerifier(nil, uri)(t.Context(), c, p)
		require.ErrorContains(t, err, cause)
	}
}

func TestProverNamesItsOwnMistake(t *testing.T) {
	a, key := authtest.NewDomain(t, "a.example"), authtest.NewKey(t)
	_, err := witProver(a.WIT(aliceID, key, time.Hour, nil), authtest.NewKey(t)).Prove(t.Context(), acp.Challenge{})
	require.ErrorContains(t, err, "binds another key")
	_, err = jwt.KeyProver(key)
	require.ErrorContains(t, err, "needs an Ed25519 key")
}

func TestWITWithAlgorithmEd25519(t *testing.T) {
	a, key := authtest.NewDomain(t, "a.example"), auth.Generate()
	wit := a.WIT(aliceID, key, time.Hour, claims{"cnf": claims{"jwk": jose.JSONWebKey{Key: key.Public(), Algorithm: "Ed25519"}}})
	c := acp.Challenge{From: aliceID, Agent: agentID, URI: uri, Nonce: "n"}
	p, err := witProver(wit, key).Prove(t.Context(), c)
	require.NoError(t, err)
	_, err = jwt.ProofVerifier(a.Bundle, uri)(t.Context(), c, p)
	require.NoError(t, err)
}
