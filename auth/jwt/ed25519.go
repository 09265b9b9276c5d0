package jwt

import (
	"crypto/ed25519"

	"github.com/go-jose/go-jose/v4"
)

// algEd25519 is the name that RFC 9864 gives to EdDSA on that curve. go-jose knows only EdDSA.
const algEd25519 = "Ed25519"

// normalizeAlgorithm gives the two names of Ed25519 one spelling.
func normalizeAlgorithm(alg string) string {
	if alg == algEd25519 {
		return string(jose.EdDSA)
	}
	return alg
}

// An ed25519Verifier is a [jose.OpaqueVerifier] for tokens whose alg is algEd25519.
type ed25519Verifier ed25519.PublicKey

func (v ed25519Verifier) VerifyPayload(payload, signature []byte, _ jose.SignatureAlgorithm) error {
	if len(v) != ed25519.PublicKeySize || !ed25519.Verify(ed25519.PublicKey(v), payload, signature) {
		return jose.ErrCryptoFailure
	}
	return nil
}
