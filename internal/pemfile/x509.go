package pemfile

import (
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
)

// PrivateKey returns the one private key in data. Blocks of other kinds are skipped.
func PrivateKey(data []byte) (crypto.Signer, error) {
	blocks, err := Decode(data)
	if err != nil {
		return nil, err
	}
	var signer crypto.Signer
	for _, block := range blocks {
		var key any
		switch {
		case !strings.HasSuffix(block.Type, "PRIVATE KEY"):
			continue
		case signer != nil:
			return nil, errors.New("it has more than one private key")
		case block.Type == "ENCRYPTED PRIVATE KEY" || block.Headers["DEK-Info"] != "":
			return nil, errors.New(`the key is encrypted; "openssl pkey" removes the passphrase`)
		case block.Type == "PRIVATE KEY":
			key, err = x509.ParsePKCS8PrivateKey(block.Bytes)
		case block.Type == "EC PRIVATE KEY":
			key, err = x509.ParseECPrivateKey(block.Bytes)
		case block.Type == "RSA PRIVATE KEY":
			key, err = x509.ParsePKCS1PrivateKey(block.Bytes)
		default:
			return nil, fmt.Errorf("the key is a %.40q, not a PKCS #8 \"PRIVATE KEY\"", block.Type)
		}
		if signer, _ = key.(crypto.Signer); err != nil || signer == nil {
			return nil, errors.New("the private key is damaged, or of a kind that cannot sign")
		}
	}
	if signer == nil {
		return nil, fmt.Errorf("it has a %.40q, but no private key", blocks[0].Type)
	}
	return signer, nil
}

// Certificates returns the certificates in data, at least one. Blocks of other kinds are skipped.
func Certificates(data []byte) ([]*x509.Certificate, error) {
	blocks, err := Decode(data)
	if err != nil {
		return nil, err
	}
	var certs []*x509.Certificate
	for _, block := range blocks {
		if block.Type != "CERTIFICATE" {
			continue
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("certificate %d: %w", len(certs)+1, err)
		}
		certs = append(certs, cert)
	}
	if certs == nil {
		return nil, fmt.Errorf("it has a %.40q, but no certificate", blocks[0].Type)
	}
	return certs, nil
}
