package identity

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/acp/acp/internal/pemfile"
)

const maxChain = 8

// ErrUntrusted is the refusal of a card that a Policy does not admit.
var ErrUntrusted = errors.New("peer is not trusted")

// A Policy says whose cards to admit. The zero value admits any card that is
// unsigned or correctly signed. Every field that is set must be satisfied.
type Policy struct {
	RequireSigned bool                // refuse a card without a key
	Keys          []ed25519.PublicKey // admit only these keys
	Roots         *x509.CertPool      // admit only keys that these authorities certified
}

// Strict reports whether the policy refuses peers without a key.
func (p Policy) Strict() bool { return p.RequireSigned || len(p.Keys) > 0 || p.Roots != nil }

// A Signer is what a verified card says of its author.
type Signer struct {
	Key     ed25519.PublicKey // nil if the card is unsigned
	Subject string            // of its certificate; empty unless Policy.Roots vouch for that
}

// VerifyCard checks the signature of card and applies the policy. Anyone can
// present a copy of a card: only a handshake or a fresh frame proves the key.
func (p Policy) VerifyCard(card []byte, now time.Time) (Signer, error) {
	v, err := parseObject(card)
	if err != nil {
		return Signer{}, fmt.Errorf("card: %w", err)
	}
	block := v.get("identity")
	if block == nil {
		if p.Strict() {
			return Signer{}, fmt.Errorf("%w: its card has no key", ErrUntrusted)
		}
		return Signer{}, nil
	}
	key, err := cardKey(block)
	if err != nil {
		return Signer{}, fmt.Errorf("card: %w: %w", ErrSignature, err)
	}
	sig := block.getText("card_sig")
	block.remove("card_sig")
	if err := verify(key, v, sig); err != nil {
		return Signer{}, fmt.Errorf("card: %w", err)
	}
	if len(p.Keys) > 0 && !slices.ContainsFunc(p.Keys, func(k ed25519.PublicKey) bool { return k.Equal(key) }) {
		return Signer{}, fmt.Errorf("%w: %s is not on the list", ErrUntrusted, DID(key))
	}
	s := Signer{Key: key}
	if p.Roots != nil {
		cert := block.getText("ca_cert")
		if cert == "" {
			return Signer{}, fmt.Errorf("%w: its card has no ca_cert", ErrUntrusted)
		}
		if s.Subject, err = p.verifyChain([]byte(cert), key, now); err != nil {
			return Signer{}, fmt.Errorf("%w: its ca_cert: %w", ErrUntrusted, err)
		}
	}
	return s, nil
}

// cardKey returns the key of an identity block, all of whose names for it must agree.
func cardKey(block *value) (ed25519.PublicKey, error) {
	if s := block.getText("scheme"); s != scheme && s != schemeCA {
		return nil, fmt.Errorf("unknown scheme %.40q", s)
	}
	key, err := ParsePublicKey(block.getText("public_key"))
	if err != nil {
		return nil, err
	}
	for _, name := range []string{"pubkey_b64", "did", "did_key", "did_acp"} {
		if alias, _ := ParsePublicKey(block.getText(name)); block.get(name) != nil && !key.Equal(alias) {
			return nil, fmt.Errorf("%s names another key than public_key", name)
		}
	}
	return key, nil
}

func (p Policy) verifyChain(text []byte, key ed25519.PublicKey, now time.Time) (subject string, err error) {
	chain, err := parseChain(text, key)
	if err != nil {
		return "", err
	}
	opts := x509.VerifyOptions{
		Roots:         p.Roots,
		Intermediates: x509.NewCertPool(),
		CurrentTime:   now,
		KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	}
	for _, c := range chain[1:] {
		opts.Intermediates.AddCert(c)
	}
	if _, err := chain[0].Verify(opts); err != nil {
		return "", err
	}
	return chain[0].Subject.String(), nil
}

// WithCertificate returns a key whose cards carry the PEM certificates in text:
// the one for this key, then any intermediates. Nothing else in text is kept,
// so a private key in the same file is not published.
func (k *Key) WithCertificate(text []byte) (*Key, error) {
	chain, err := parseChain(text, k.Public())
	if err != nil {
		return nil, err
	}
	if end := chain[0].NotAfter; time.Now().After(end) {
		return nil, fmt.Errorf("the certificate expired on %s", end.Format(time.DateOnly))
	}
	certified := &Key{private: k.private, did: k.did}
	for _, c := range chain {
		certified.cert += string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Raw}))
	}
	return certified, nil
}

// ParseRoots returns the PEM certificates in text, for Policy.Roots.
func ParseRoots(text []byte) (*x509.CertPool, error) {
	certs, err := pemfile.Certificates(text)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	for _, c := range certs {
		pool.AddCert(c)
	}
	return pool, nil
}

func parseChain(text []byte, key ed25519.PublicKey) ([]*x509.Certificate, error) {
	chain, err := pemfile.Certificates(text)
	switch {
	case err != nil:
		return nil, err
	case len(chain) > maxChain:
		return nil, fmt.Errorf("a chain has at most %d certificates", maxChain)
	case !key.Equal(chain[0].PublicKey):
		return nil, fmt.Errorf("the first certificate is not for the key %s", DID(key))
	}
	return chain, nil
}
