package jwt

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"strings"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/cryptosigner"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/proof"
)

// KeyProver proves the did:key of an Ed25519 signer, which may keep its key anywhere.
func KeyProver(signer crypto.Signer) (acp.Prover, error) { return proof.KeyProver(signer) }

// A WITSource returns a workload's current Workload Identity Token, and the key that it binds.
type WITSource func(ctx context.Context) (wit string, key crypto.Signer, err error)

// WITProver proves a SPIFFE ID. It asks source at each challenge, which comes when a token expires
// and at least every 5 minutes.
func WITProver(id acp.Identity, source WITSource) acp.Prover { return &witProver{id, source} }

type witProver struct {
	id     acp.Identity
	source WITSource
}

func (p *witProver) Identity() acp.Identity { return p.id }

func (p *witProver) Prove(ctx context.Context, c acp.Challenge) (acp.Proof, error) {
	wit, key, err := p.source(ctx)
	if err != nil {
		return acp.Proof{}, fmt.Errorf("jwt: getting a Workload Identity Token: %w", err)
	}
	wit = strings.TrimSpace(wit) // it may come from a file
	_, claims, err := parseWIT(wit, p.id)
	if err != nil {
		return acp.Proof{}, fmt.Errorf("jwt: our own Workload Identity Token: %w", err)
	}
	bound := claims.Confirmation.Key
	if public, ok := bound.Key.(interface{ Equal(crypto.PublicKey) bool }); !ok || key == nil || !public.Equal(key.Public()) {
		return acp.Proof{}, errors.New("jwt: our own Workload Identity Token binds another key than the one given")
	}
	signed, err := signProof(proof.Claims(c, wit), key, jose.SignatureAlgorithm(bound.Algorithm))
	if err != nil {
		return acp.Proof{}, fmt.Errorf("jwt: signing a proof: %w", err)
	}
	return acp.Proof{IdentityToken: wit, ProofToken: signed}, nil
}

func signProof(claims []byte, key crypto.Signer, alg jose.SignatureAlgorithm) (string, error) {
	if alg == algEd25519 {
		return proof.SignEd25519(algEd25519, claims, key.Sign)
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: alg, Key: cryptosigner.Opaque(key)}, new(jose.SignerOptions).WithType(proof.Type))
	if err != nil {
		return "", err
	}
	jws, err := signer.Sign(claims)
	if err != nil {
		return "", err
	}
	return jws.CompactSerialize()
}
