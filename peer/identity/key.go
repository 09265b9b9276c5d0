// Package identity is the optional third layer of the peer protocol: Ed25519
// signatures on cards and frames. Its functions take and return JSON text, and
// need neither of the other layers.
package identity

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"strings"

	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/pemfile"
	"github.com/acp/acp/internal/secretfile"
)

// A Key is an agent's private key, with the certificate for it if there is one.
type Key struct {
	private ed25519.PrivateKey
	did     string
	cert    string
}

// NewKey returns the key for private, or a new one if that is nil.
func NewKey(private ed25519.PrivateKey) *Key {
	if private == nil {
		_, private, _ = ed25519.GenerateKey(nil)
	}
	return &Key{private: private, did: DID(private.Public().(ed25519.PublicKey))}
}

type keyFile struct {
	Scheme  string `json:"scheme"`
	Private string `json:"private_key"`
	Public  string `json:"public_key"`
}

// LoadOrCreate reads the key file at path, which is JSON as the Python
// implementation has it, or PKCS #8 PEM as OpenSSL and "acp id" have it. If
// there is none it makes one in JSON, readable by the user alone.
func LoadOrCreate(path string) (*Key, error) {
	text, err := secretfile.ReadOrCreate(path, func() []byte {
		k := NewKey(nil)
		text, _ := json.Marshal(keyFile{scheme, encode(k.private.Seed()), encode(k.Public())})
		return text
	})
	if err != nil {
		return nil, err
	}
	k, err := parseKey(text)
	if err != nil {
		return nil, fmt.Errorf("key file %s: %w", path, err)
	}
	return k, nil
}

func parseKey(text []byte) (*Key, error) {
	if len(text) == 0 {
		return nil, errors.New("it is empty; delete it to get a new key")
	}
	if !bytes.HasPrefix(text, []byte("{")) {
		signer, err := pemfile.PrivateKey(text)
		if err != nil {
			return nil, fmt.Errorf("it is not JSON, and %w", err)
		}
		if private, ok := signer.(ed25519.PrivateKey); ok {
			return NewKey(private), nil
		}
		return nil, errors.New("it is not an Ed25519 key")
	}
	var f keyFile
	err := json.Unmarshal(text, &f) // its text could quote the key
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return nil, fmt.Errorf("its JSON is damaged: syntax error at byte %d", syntax.ByteOffset)
	} else if err != nil {
		return nil, errors.New("its JSON is damaged: scheme, private_key and public_key must be strings")
	}
	seed, ok := decode(f.Private, ed25519.SeedSize)
	if !ok {
		return nil, fmt.Errorf("private_key is not %d bytes in base64url", ed25519.SeedSize)
	}
	k := NewKey(ed25519.NewKeyFromSeed(seed))
	if public, _ := decode(f.Public, ed25519.PublicKeySize); f.Public != "" && !bytes.Equal(public, k.Public()) {
		return nil, errors.New("public_key does not belong to private_key")
	}
	return k, nil
}

// Private returns the private key.
func (k *Key) Private() ed25519.PrivateKey { return k.private }

// Public returns the public key.
func (k *Key) Public() ed25519.PublicKey { return k.private.Public().(ed25519.PublicKey) }

// DID returns the did:key of a public key.
func DID(key ed25519.PublicKey) string { return didkey.Format(key) }

// ParsePublicKey reads a did:key, a did:acp, or a key in base64url.
func ParsePublicKey(s string) (ed25519.PublicKey, error) {
	s = strings.TrimSpace(s)
	if strings.HasPrefix(s, didkey.Scheme) {
		return didkey.Parse(s)
	}
	key, ok := decode(strings.TrimPrefix(s, "did:acp:"), ed25519.PublicKeySize)
	if !ok {
		return nil, fmt.Errorf("%.80q is not an Ed25519 key as did:key, did:acp or base64url", s)
	}
	return key, didkey.Check(key)
}

func encode(b []byte) string { return base64.RawURLEncoding.EncodeToString(b) }

func decode(s string, size int) ([]byte, bool) {
	b, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(s, "="))
	return b, err == nil && len(b) == size
}
