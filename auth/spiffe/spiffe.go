// Package spiffe authenticates clients and servers by their X.509-SVIDs.
//
// SVIDs and bundles come from any of go-spiffe's sources: files ([LoadSVID], [LoadBundles]), or the
// Workload API (package workload). Sources are asked at each handshake, so rotation needs no restart.
package spiffe

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/tlsid"
)

// TLS returns a config for either role, to give to a binding. It presents svid, and accepts
// peers as [Trust] says.
func TLS(svid x509svid.Source, bundles x509bundle.Source) *tls.Config {
	current := func() (*tls.Certificate, error) {
		s, err := svid.GetX509SVID()
		if err != nil {
			return nil, err
		}
		cert := &tls.Certificate{PrivateKey: s.PrivateKey, Leaf: s.Certificates[0]}
		for _, c := range s.Certificates {
			cert.Certificate = append(cert.Certificate, c.Raw)
		}
		return cert, nil
	}
	return Trust(&tls.Config{
		ClientAuth:           tls.RequestClientCert,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current() },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return current() },
	}, bundles)
}

// Trust returns a copy of conf, which may be nil, under which a binding also accepts peers whose SVID
// passes the bundle of its own trust domain. No other setting of a config makes a SPIFFE ID count.
// The trust survives Clone and changes to every field but EncryptedClientHelloRejectionVerify,
// which must be set before this call.
func Trust(conf *tls.Config, bundles x509bundle.Source) *tls.Config {
	return tlsid.TrustSVIDs(conf, func(chain []*x509.Certificate) (time.Time, error) {
		id, verified, err := x509svid.Verify(chain, bundles)
		if err != nil {
			return time.Time{}, err
		}
		if id.Path() == "" {
			return time.Time{}, errors.New("a workload's SPIFFE ID needs a path")
		}
		expires := chain[0].NotAfter
		for _, cert := range verified[0] {
			if cert.NotAfter.Before(expires) {
				expires = cert.NotAfter
			}
		}
		return expires, nil
	})
}

// AllowDomains admits every workload of the given trust domains, and treats others as [auth.Allow] does.
func AllowDomains(domains ...string) (acp.Authorizer, error) {
	allowed := map[spiffeid.TrustDomain]bool{}
	for _, name := range domains {
		domain, err := parseTrustDomain(name)
		if err != nil {
			return nil, err
		}
		allowed[domain] = true
	}
	refuse := auth.Allow()
	return func(ctx context.Context, r acp.Request) error {
		if id, err := spiffeid.FromString(string(r.From)); err == nil && allowed[id.TrustDomain()] {
			return nil
		}
		return refuse(ctx, r)
	}, nil
}

// parseTrustDomain refuses a workload's ID, which go-spiffe would widen to its whole domain.
func parseTrustDomain(name string) (spiffeid.TrustDomain, error) {
	domain, err := spiffeid.TrustDomainFromString(name)
	if err == nil && name != domain.Name() && name != domain.IDString() {
		err = errors.New("it has a path")
	}
	if err != nil {
		return domain, fmt.Errorf("spiffe: %q is not a trust domain, such as example.org: %w", name, err)
	}
	return domain, nil
}
