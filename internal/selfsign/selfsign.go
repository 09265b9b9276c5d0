// Package selfsign creates the self-signed certificates that carry a public key through TLS.
package selfsign

import (
	"crypto"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"net/url"
	"time"

	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/succession"
)

// CreateForDID returns the certificate of a key's did:key, with its key succession unless that is "".
func CreateForDID(key ed25519.PrivateKey, keys string) *tls.Certificate {
	// A did:key never expires, and RFC 5280 has this date for saying so.
	noExpiry := time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)
	return Create(key, didkey.Format(key.Public().(ed25519.PublicKey)), time.Unix(0, 0), noExpiry, succession.FormatURIs(keys)...)
}

// Create returns the same bytes for the same arguments: without a random source, ECDSA follows RFC 6979.
// It panics if key is not a valid Ed25519 or ECDSA key.
func Create(key crypto.Signer, commonName string, notBefore, notAfter time.Time, uris ...*url.URL) *tls.Certificate {
	template := &x509.Certificate{
		SerialNumber: big.NewInt(notAfter.Unix()),
		Subject:      pkix.Name{CommonName: commonName},
		URIs:         uris,
		NotBefore:    notBefore,
		NotAfter:     notAfter,
		KeyUsage:     x509.KeyUsageDigitalSignature,
		ExtKeyUsage:  []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	var leaf *x509.Certificate
	der, err := x509.CreateCertificate(nil, template, template, key.Public(), key)
	if err == nil {
		leaf, err = x509.ParseCertificate(der)
	}
	if err != nil {
		panic("selfsign: " + err.Error())
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}
