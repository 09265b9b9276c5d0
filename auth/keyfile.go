package auth

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"

	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/pemfile"
	"github.com/acp/acp/internal/secretfile"
	"github.com/acp/acp/internal/succession"
)

// LoadOrCreate returns the key in a file, which it first creates if there is none.
// Processes that do so at once all get the same key.
func LoadOrCreate(path string) (*Key, error) {
	key, err := Load(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	if err := Generate().Save(path); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return Load(path)
}

// Load returns the key in a file, as [Parse] reads it.
func Load(path string) (*Key, error) {
	data, err := pemfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("auth: reading a key: %w", err)
	}
	key, err := parseKey(data)
	if err != nil {
		return nil, fmt.Errorf("auth: key file %s: %w", path, err)
	}
	return key, nil
}

// Parse reads an Ed25519 key in PKCS #8 PEM, as [Key.PEM] and "openssl genpkey -algorithm ed25519" write it.
func Parse(data []byte) (*Key, error) {
	key, err := parseKey(data)
	if err != nil {
		return nil, fmt.Errorf("auth: bad key: %w", err)
	}
	return key, nil
}

func parseKey(data []byte) (*Key, error) {
	signer, err := pemfile.PrivateKey(data)
	if err != nil {
		return nil, err
	}
	private, ok := signer.(ed25519.PrivateKey)
	if !ok {
		return nil, fmt.Errorf("a did:key needs an Ed25519 key, not %T", signer)
	}
	keys, err := parseSuccession(data, private)
	if err != nil {
		return nil, err
	}
	return newKey(private, keys), nil
}

const successionBlockType = "ACP KEY SUCCESSION"

// parseSuccession returns the key succession in a key file, or "".
func parseSuccession(data []byte, private ed25519.PrivateKey) (string, error) {
	blocks, err := pemfile.Decode(data)
	for _, block := range blocks {
		if block.Type != successionBlockType {
			continue
		}
		keys := string(block.Bytes)
		if succession.GetLast(keys) != didkey.Format(private.Public().(ed25519.PublicKey)) {
			return "", fmt.Errorf("the %s block belongs to another key", successionBlockType)
		}
		return keys, succession.Verify(keys)
	}
	return "", err
}

// PEM returns the private key in PKCS #8 PEM, and then its succession if it has one. Whoever has it has the identity.
func (k *Key) PEM() []byte {
	text := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(k.getPrivateKey()))})
	if k.succession != "" {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: successionBlockType, Bytes: []byte(k.succession)})...)
	}
	return text
}

// Save writes k to a new file that only its owner can read, and makes the directory if need be.
// It never replaces a file: that error matches [fs.ErrExist].
func (k *Key) Save(path string) error {
	if err := secretfile.Create(path, k.PEM()); err != nil {
		return fmt.Errorf("auth: saving a key as %s: %w", path, err)
	}
	return nil
}
