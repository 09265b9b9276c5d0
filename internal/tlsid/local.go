package tlsid

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"io"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/succession"
)

// Local returns the identity in our own certificate, or "".
func Local(conf *tls.Config) acp.Identity {
	id, _ := getLocalCredential(conf)
	return id
}

// getLocalCredential returns the identity in our own certificate and, for a did:key, its key.
func getLocalCredential(conf *tls.Config) (acp.Identity, crypto.Signer) {
	var cert *tls.Certificate
	switch {
	case conf == nil:
	case conf.GetClientCertificate != nil:
		cert, _ = conf.GetClientCertificate(&tls.CertificateRequestInfo{Version: tls.VersionTLS13})
	case len(conf.Certificates) > 0:
		cert = &conf.Certificates[0]
	}
	if cert == nil || len(cert.Certificate) == 0 {
		return "", nil
	}
	leaf := cert.Leaf
	if leaf == nil {
		var err error
		if leaf, err = x509.ParseCertificate(cert.Certificate[0]); err != nil {
			return "", nil
		}
	}
	id := getClaimedIdentity([]*x509.Certificate{leaf})
	if key, ok := cert.PrivateKey.(crypto.Signer); ok && strings.HasPrefix(string(id), didkey.Scheme) {
		return id, &opaqueSigner{func() crypto.Signer { return key }, succession.ReadURIs(leaf.URIs)}
	}
	return id, nil
}

// An opaqueSigner keeps a private key out of a printed [acp.Endpoints].
type opaqueSigner struct {
	getKey     func() crypto.Signer
	succession string
}

func (s *opaqueSigner) Succession() string { return s.succession }

func (s *opaqueSigner) Public() crypto.PublicKey { return s.getKey().Public() }

func (s *opaqueSigner) Sign(random io.Reader, message []byte, opts crypto.SignerOpts) ([]byte, error) {
	return s.getKey().Sign(random, message, opts)
}
