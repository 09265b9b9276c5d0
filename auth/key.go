package auth

import (
	"crypto"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/proof"
	"github.com/acp/acp/internal/selfsign"
	"github.com/acp/acp/internal/succession"
)

// A Key is an Ed25519 private key whose identity is its did:key. It is a [crypto.Signer], so it
// also serves as a server's IdentityKey. Printing or logging it shows only the identity.
type Key struct {
	id         acp.Identity
	succession string
	cert       func() *tls.Certificate // holds the private key, where no verb of fmt reaches it
}

// Generate returns a new key. It lasts only as long as the process, unless it is saved.
func Generate() *Key {
	seed := make([]byte, ed25519.SeedSize)
	_, _ = rand.Read(seed) // never fails
	return newKey(ed25519.NewKeyFromSeed(seed), "")
}

func newKey(private ed25519.PrivateKey, keys string) *Key {
	id := didkey.Format(private.Public().(ed25519.PublicKey))
	cert := selfsign.CreateForDID(private, keys)
	return &Key{acp.Identity(id), keys, func() *tls.Certificate { return cert }}
}

// Rotate returns a new key that succeeds k, for a server. Use it wherever k was used. It has a new identity, and also
// answers at the addresses of k and continues its dialogs, so k can be destroyed. A key can be rotated 16 times.
func (k *Key) Rotate() (*Key, error) {
	next := Generate().getPrivateKey()
	keys, err := succession.Extend(k.succession, k.getPrivateKey(), next)
	if err != nil {
		return nil, fmt.Errorf("auth: %w", err)
	}
	return newKey(next, keys), nil
}

// Succession returns the public proof that k has succeeded its earlier keys, or "" if it has none.
// A server takes it from its signers, so one that wraps k must have this method too.
func (k *Key) Succession() string { return k.succession }

// Identity returns the did:key of k.
func (k *Key) Identity() acp.Identity { return k.id }

// String returns the did:key of k.
func (k *Key) String() string { return string(k.id) }

// TLS returns a new config for either role, to give to a binding: mutual TLS 1.3 with a self-signed
// certificate. A server asks for a client's certificate but does not require it, since a browser has none.
func (k *Key) TLS() *tls.Config {
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{*k.cert()},
		ClientAuth:   tls.RequestClientCert,
	}
}

// Signatures signs this side's entries with k, and checks those that a did:key peer has signed.
// Set Require on the result to refuse the unsigned.
func (k *Key) Signatures() acp.Signatures { return acp.Signatures{Signer: k, Keys: Keys} }

// Prover proves the identity in band, for when a proxy ends TLS and the server sees no certificate.
func (k *Key) Prover() acp.Prover { return must(proof.KeyProver(k)) }

// Public returns the [ed25519.PublicKey] of k.
func (k *Key) Public() crypto.PublicKey { return k.getPrivateKey().Public() }

// Sign signs a message as [ed25519.PrivateKey.Sign] does.
func (k *Key) Sign(random io.Reader, message []byte, opts crypto.SignerOpts) ([]byte, error) {
	return k.getPrivateKey().Sign(random, message, opts)
}

func (k *Key) getPrivateKey() ed25519.PrivateKey { return k.cert().PrivateKey.(ed25519.PrivateKey) }

// must is for calls that no input can make fail.
func must[T any](v T, err error) T {
	if err != nil {
		panic("auth: " + err.Error())
	}
	return v
}
