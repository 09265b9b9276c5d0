// Package proof makes the token that answers an in-band challenge.
// It writes its own JSON and imports no JOSE library, because the browser build uses it.
package proof

import (
	"context"
	"crypto"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
)

const (
	// Type is the typ of a proof.
	Type = "wpt+jwt"
	// Lifetime tolerates a client whose clock is behind. It is the nonce that makes a proof fresh.
	Lifetime = 5 * time.Minute
)

var encode = base64.RawURLEncoding.EncodeToString

// Hash is how a proof names another token.
func Hash(token string) string {
	sum := sha256.Sum256([]byte(token))
	return encode(sum[:])
}

// Claims returns the payload of a new proof. wit is "" for a did:key.
func Claims(c acp.Challenge, wit string) []byte {
	claims := `{"aud":` + quote(c.URI) + `,"to":` + quote(string(c.Agent)) + `,"nonce":` + quote(c.Nonce) +
		`,"jti":` + quote(rand.Text()) + `,"exp":` + strconv.FormatInt(time.Now().Add(Lifetime).Unix(), 10)
	if wit != "" {
		claims += `,"wth":` + quote(Hash(wit))
	}
	if isTransactionToken(c.Token) {
		claims += `,"tth":` + quote(Hash(c.Token))
	} else if c.Token != "" {
		claims += `,"oth":{"authorization":` + quote(Hash("Bearer "+c.Token)) + `}`
	}
	return []byte(claims + "}")
}

// isTransactionToken only picks the claim that binds a token, and either one binds it.
func isTransactionToken(token string) bool {
	header, _, _ := strings.Cut(token, ".")
	text, _ := base64.RawURLEncoding.DecodeString(header)
	return strings.Contains(string(text), "txntoken")
}

// quote returns s as a JSON string. The nonce is the server's text, and must not add a claim.
func quote(s string) string {
	b := []byte{'"'}
	for _, r := range s {
		if r < ' ' || r == '"' || r == '\\' {
			b = fmt.Appendf(b, `\u%04x`, r)
		} else {
			b = append(b, string(r)...)
		}
	}
	return string(append(b, '"'))
}

// KeyProver returns the Prover for the did:key of an Ed25519 signer.
func KeyProver(signer crypto.Signer) (acp.Prover, error) {
	key, ok := signer.Public().(ed25519.PublicKey)
	if !ok || len(key) != ed25519.PublicKeySize {
		return nil, fmt.Errorf("a did:key needs an Ed25519 key, not %T", signer.Public())
	}
	return &keyProver{acp.Identity(didkey.Format(key)), signer.Sign}, nil
}

type keyProver struct {
	id   acp.Identity
	sign SignFunc
}

func (p *keyProver) Identity() acp.Identity { return p.id }

func (p *keyProver) Prove(_ context.Context, c acp.Challenge) (acp.Proof, error) {
	signed, err := SignEd25519("EdDSA", Claims(c, ""), p.sign)
	if err != nil {
		return acp.Proof{}, fmt.Errorf("signing a proof: %w", err)
	}
	return acp.Proof{ProofToken: signed}, nil
}

// A SignFunc is the Sign method of a [crypto.Signer]. Unlike a key, it cannot be printed.
type SignFunc func(io.Reader, []byte, crypto.SignerOpts) ([]byte, error)

// SignEd25519 returns a proof with the given claims. alg is either name of the algorithm.
func SignEd25519(alg string, claims []byte, sign SignFunc) (string, error) {
	input := encode([]byte(`{"alg":"`+alg+`","typ":"`+Type+`"}`)) + "." + encode(claims)
	signature, err := sign(rand.Reader, []byte(input), crypto.Hash(0))
	if err != nil {
		return "", err
	}
	return input + "." + encode(signature), nil
}
