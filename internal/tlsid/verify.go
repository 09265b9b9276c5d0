package tlsid

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
)

// getClaimedIdentity returns the identity that a chain names, unverified, or "".
func getClaimedIdentity(chain []*x509.Certificate) acp.Identity {
	if len(chain) == 0 {
		return ""
	}
	leaf := chain[0]
	for _, uri := range leaf.URIs {
		if uri.Scheme == "spiffe" {
			return acp.Identity(uri.String())
		}
	}
	// The handshake proves possession of the key, so the certificate's own signature adds nothing.
	if key, ok := leaf.PublicKey.(ed25519.PublicKey); ok && bytes.Equal(leaf.RawIssuer, leaf.RawSubject) {
		return acp.Identity(didkey.Format(key))
	}
	return ""
}

// verifyIdentity returns the identity that a chain proves. It is an error to name one and not prove it.
func verifyIdentity(conf *tls.Config, chain []*x509.Certificate) (id acp.Identity, expires time.Time, err error) {
	switch id = getClaimedIdentity(chain); {
	case id == "":
	case strings.HasPrefix(string(id), didkey.Scheme):
		err = didkey.Check(chain[0].PublicKey.(ed25519.PublicKey))
	default:
		expires, err = verifySVID(conf, chain)
	}
	if err != nil {
		return "", time.Time{}, fmt.Errorf("the certificate does not prove %.300q: %w", id, err)
	}
	return id, expires, nil
}
