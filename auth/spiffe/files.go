package spiffe

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/exp/bundle/witbundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pemfile"
)

// An SVID is an X.509-SVID in files that something else may rotate. It is an [x509svid.Source].
type SVID struct {
	id    spiffeid.ID
	files *fileCache[*x509svid.SVID]
}

// LoadSVID reads a PEM chain, leaf first, and its PEM key, which may be in the same file.
// The SVID must not have expired, and those that replace it must have the same ID.
func LoadSVID(certFile, keyFile string) (*SVID, error) {
	s := new(SVID)
	s.files = newFileCache([]string{certFile, keyFile}, func(data [][]byte) (*x509svid.SVID, error) {
		certs, err := pemfile.Certificates(data[0])
		if err != nil {
			return nil, fmt.Errorf("SVID file %s: %w", certFile, err)
		}
		key, err := pemfile.PrivateKey(data[1])
		if err != nil {
			return nil, fmt.Errorf("key file %s: %w", keyFile, err)
		}
		var chain []byte
		for _, cert := range certs {
			chain = append(chain, cert.Raw...)
		}
		der, _ := x509.MarshalPKCS8PrivateKey(key) // it takes every kind that can be parsed
		svid, err := x509svid.ParseRaw(chain, der)
		switch {
		case err != nil:
			return nil, fmt.Errorf("SVID file %s with key %s: %w", certFile, keyFile, err)
		case !s.id.IsZero() && svid.ID != s.id:
			return nil, fmt.Errorf("SVID file %s was for %s, and is now for %s", certFile, s.id, svid.ID)
		}
		return svid, nil
	})
	first, err := s.GetX509SVID()
	if err != nil {
		return nil, err
	}
	if end := first.Certificates[0].NotAfter; time.Now().After(end) {
		return nil, fmt.Errorf("spiffe: the SVID in %s expired at %s", certFile, end.Format(time.RFC3339))
	}
	s.id = first.ID
	return s, nil
}

// Identity returns the SPIFFE ID.
func (s *SVID) Identity() acp.Identity { return acp.Identity(s.id.String()) }

// TrustDomain returns the name of the SVID's trust domain.
func (s *SVID) TrustDomain() string { return s.id.TrustDomain().Name() }

// GetX509SVID returns what the files hold now.
func (s *SVID) GetX509SVID() (*x509svid.SVID, error) { return s.files.get() }

// Bundles are trust bundles in files that something else may rotate.
// They are an [x509bundle.Source] and a [witbundle.Source].
type Bundles struct {
	files map[spiffeid.TrustDomain]*fileCache[*spiffebundle.Bundle]
}

// LoadBundles reads a file for each trust domain: one's own, and those that it is federated with.
// A file holds PEM certificates or a SPIFFE bundle in JSON; only the latter can have keys for
// Workload Identity Tokens. A bundle vouches for its own domain alone.
func LoadBundles(files map[string]string) (*Bundles, error) {
	b := &Bundles{map[spiffeid.TrustDomain]*fileCache[*spiffebundle.Bundle]{}}
	for name, path := range files {
		domain, err := parseTrustDomain(name)
		if err != nil {
			return nil, err
		}
		if b.files[domain] != nil {
			return nil, fmt.Errorf("spiffe: there are two bundle files for %s", domain)
		}
		b.files[domain] = newFileCache([]string{path}, func(data [][]byte) (*spiffebundle.Bundle, error) {
			bundle, err := parseBundle(domain, data[0])
			if err != nil {
				return nil, fmt.Errorf("bundle file %s: %w", path, err)
			}
			return bundle, nil
		})
		if bundle, err := b.get(domain); err != nil {
			return nil, err
		} else if bundle.Empty() {
			return nil, fmt.Errorf("spiffe: bundle file %s has no key whose use is x509-svid or wit-svid", path)
		}
	}
	return b, nil
}

func parseBundle(domain spiffeid.TrustDomain, data []byte) (bundle *spiffebundle.Bundle, err error) {
	if data, err = pemfile.Text(data); err != nil {
		return nil, err
	}
	if bytes.HasPrefix(bytes.TrimSpace(data), []byte("{")) {
		bundle, err = spiffebundle.Parse(domain, data)
	} else {
		var roots []*x509.Certificate
		if roots, err = pemfile.Certificates(data); err != nil {
			return nil, fmt.Errorf("it does not start with { as a JSON bundle does, and %w", err)
		}
		bundle = spiffebundle.FromX509Authorities(domain, roots)
	}
	if err != nil {
		return nil, err
	}
	// If several domains' roots were joined in one file, each could issue the others' IDs.
	for _, root := range bundle.X509Authorities() {
		switch id, err := x509svid.IDFromCert(root); {
		case err != nil: // a root need not name a domain
		case !id.MemberOf(domain):
			return nil, fmt.Errorf("it is given for %s but has a root of %s; each domain needs a file of its own", domain, id.TrustDomain())
		case !root.IsCA:
			return nil, errors.New("it has a workload's SVID in place of an authority's certificate")
		}
	}
	return bundle, nil
}

// GetX509BundleForTrustDomain returns the roots that a domain's file holds now.
func (b *Bundles) GetX509BundleForTrustDomain(domain spiffeid.TrustDomain) (*x509bundle.Bundle, error) {
	bundle, err := b.get(domain)
	if err != nil {
		return nil, err
	}
	return bundle.X509Bundle(), nil
}

// GetWITBundleForTrustDomain returns the keys for Workload Identity Tokens that a domain's file holds now.
func (b *Bundles) GetWITBundleForTrustDomain(domain spiffeid.TrustDomain) (*witbundle.Bundle, error) {
	bundle, err := b.get(domain)
	if err != nil {
		return nil, err
	}
	return bundle.WITBundle(), nil
}

func (b *Bundles) get(domain spiffeid.TrustDomain) (*spiffebundle.Bundle, error) {
	if b == nil || b.files[domain] == nil {
		return nil, fmt.Errorf("spiffe: there is no bundle for the trust domain %s", domain)
	}
	return b.files[domain].get()
}
