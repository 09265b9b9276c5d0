// Package authtest has what tests of identity need: a trust domain's authority, and a token service.
package authtest

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json/v2"
	"maps"
	"net"
	"net/url"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// A Domain issues the credentials of one SPIFFE trust domain.
type Domain struct {
	Bundle *spiffebundle.Bundle
	Root   *x509.Certificate
	t      testing.TB
	key    crypto.Signer
}

// NewDomain returns an authority with a new key.
func NewDomain(t testing.TB, name string) *Domain {
	domain := spiffeid.RequireTrustDomainFromString(name)
	d := &Domain{Bundle: spiffebundle.New(domain), t: t, key: NewKey(t)}
	d.Root = &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, URIs: []*url.URL{domain.ID().URL()},
		NotBefore: time.Now().Add(-48 * time.Hour), NotAfter: time.Now().Add(48 * time.Hour),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	d.Root = d.issue(d.Root, d.key)
	d.Bundle.AddX509Authority(d.Root)
	require.NoError(t, d.Bundle.AddWITAuthority(name, d.key.Public()))
	return d
}

// NewKey returns a P-256 key.
func NewKey(t testing.TB) crypto.Signer {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	return key
}

func (d *Domain) issue(template *x509.Certificate, key crypto.Signer) *x509.Certificate {
	der, err := x509.CreateCertificate(rand.Reader, template, d.Root, key.Public(), d.key)
	require.NoError(d.t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(d.t, err)
	return cert
}

// SVID issues a certificate for any ID, or none, that is valid for lifetime. Edits may make it a wrong one.
func (d *Domain) SVID(id acp.Identity, lifetime time.Duration, edits ...func(*x509.Certificate)) *x509svid.SVID {
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-24 * time.Hour), NotAfter: time.Now().Add(lifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, BasicConstraintsValid: true,
	}
	svid := &x509svid.SVID{PrivateKey: NewKey(d.t)}
	if id != "" {
		svid.ID = spiffeid.RequireFromString(string(id))
		template.URIs = []*url.URL{svid.ID.URL()}
	}
	for _, edit := range edits {
		edit(template)
	}
	svid.Certificates = []*x509.Certificate{d.issue(template, svid.PrivateKey)}
	return svid
}

// WebCertificate issues a certificate for loopback that is valid under [Domain.Pool].
func (d *Domain) WebCertificate(id acp.Identity) tls.Certificate {
	return Certificate(d.SVID(id, time.Hour, func(c *x509.Certificate) { c.DNSNames, c.IPAddresses = []string{"localhost"}, []net.IP{{127, 0, 0, 1}} }))
}

// Pool returns the root as Web PKI would hold it.
func (d *Domain) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(d.Root)
	return pool
}

// Certificate returns an SVID as a tls.Config holds it.
func Certificate(svid *x509svid.SVID) tls.Certificate {
	return tls.Certificate{Certificate: [][]byte{svid.Certificates[0].Raw}, PrivateKey: svid.PrivateKey}
}

// WIT issues a Workload Identity Token that binds key. Changes replace its claims.
func (d *Domain) WIT(id acp.Identity, key crypto.Signer, lifetime time.Duration, changes Claims) string {
	bound := jose.JSONWebKey{Key: key.Public(), Algorithm: string(jose.EdDSA)}
	if _, ok := key.(*ecdsa.PrivateKey); ok {
		bound.Algorithm = string(jose.ES256)
	}
	claims := Claims{"sub": id, "exp": time.Now().Add(lifetime).Unix(), "cnf": Claims{"jwk": bound}}
	return Sign(d.t, jose.ES256, jose.JSONWebKey{Key: d.key, KeyID: d.Bundle.TrustDomain().Name()}, "wit+jwt", claims.With(changes))
}

// Claims are those of a JWT.
type Claims map[string]any

// With returns c with changes. A nil value removes a claim.
func (c Claims) With(changes Claims) Claims {
	result := maps.Clone(c)
	maps.Copy(result, changes)
	maps.DeleteFunc(result, func(_ string, value any) bool { return value == nil })
	return result
}

// Sign returns a JWT.
func Sign(t testing.TB, alg jose.SignatureAlgorithm, key any, typ string, claims Claims) string {
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: alg, Key: key}, new(jose.SignerOptions).WithType(jose.ContentType(typ)))
	require.NoError(t, err)
	payload, err := json.Marshal(claims)
	require.NoError(t, err)
	jws, err := signer.Sign(payload)
	require.NoError(t, err)
	text, err := jws.CompactSerialize()
	require.NoError(t, err)
	return text
}
