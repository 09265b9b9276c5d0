package transport

import (
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/acp/acp/internal/selfsign"
)

// newTLS returns the configuration of an end that holds key, or a new key if
// that is nil. Certificates are only wrappers: an end is known by its key.
func newTLS(key ed25519.PrivateKey) (*tls.Config, error) {
	if key == nil {
		_, key, _ = ed25519.GenerateKey(nil)
	}
	if len(key) != ed25519.PrivateKeySize {
		return nil, fmt.Errorf("an Ed25519 private key has %d bytes, not %d", ed25519.PrivateKeySize, len(key))
	}
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{*selfsign.CreateForDID(key, "")},
		ClientAuth:             tls.RequireAnyClientCert,
		SessionTicketsDisabled: true,
		InsecureSkipVerify:     true, // there is no chain; pinned checks the key
		VerifyConnection: func(s tls.ConnectionState) error {
			if getPeerKey(s) == nil {
				return errors.New("the other end has no Ed25519 key")
			}
			return nil
		},
	}, nil
}

// withPinnedKey returns a copy of config that accepts only the holder of key.
func withPinnedKey(config *tls.Config, key ed25519.PublicKey) *tls.Config {
	config = config.Clone()
	config.VerifyConnection = func(s tls.ConnectionState) error {
		if !key.Equal(getPeerKey(s)) {
			return ErrWrongKey
		}
		return nil
	}
	return config
}

// withALPN returns a copy of config for one application protocol.
func withALPN(config *tls.Config, alpn string) *tls.Config {
	config = config.Clone()
	config.NextProtos = []string{alpn}
	return config
}

func getOwnKey(config *tls.Config) ed25519.PublicKey {
	return config.Certificates[0].PrivateKey.(ed25519.PrivateKey).Public().(ed25519.PublicKey)
}

func getPeerKey(s tls.ConnectionState) ed25519.PublicKey {
	if len(s.PeerCertificates) == 0 {
		return nil
	}
	key, _ := s.PeerCertificates[0].PublicKey.(ed25519.PublicKey)
	return key
}
