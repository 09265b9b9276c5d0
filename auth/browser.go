package auth

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"time"

	"github.com/acp/acp/internal/selfsign"
	"github.com/acp/acp/internal/tlsid"
)

const (
	day  = 24 * time.Hour
	week = 7 * day
)

// ForBrowsers returns a copy of a server's config that shows browsers another certificate: one from
// the Web PKI, or [Key.BrowserCertificate]. Other clients still get the one that proves the identity.
// certificate also answers ACME's TLS-ALPN-01 challenges, as autocert's GetCertificate does.
func ForBrowsers(conf *tls.Config, certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)) *tls.Config {
	c := conf.Clone()
	own := c.GetCertificate
	if len(c.Certificates) > 0 {
		// Go would use these without asking GetCertificate, if the client dials an IP address.
		cert := &c.Certificates[0]
		c.Certificates = nil
		own = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return cert, nil }
		c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
	}
	c.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if own == nil || tlsid.IsBrowser(hello) || tlsid.IsACMEValidation(hello) {
			return certificate(hello)
		}
		return own(hello)
	}
	return c
}

// BrowserCertificate returns a certificate that WebTransport in a browser accepts by its hash:
// self-signed, P-256, and valid for less than 14 days. It changes every week. It is derived from k,
// so it is the same after a restart and on every replica. Give this method to [ForBrowsers].
func (k *Key) BrowserCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return k.deriveWeeklyCertificate(time.Now()), nil
}

// BrowserHashes returns what a page passes as serverCertificateHashes: the SHA-256 of the
// [Key.BrowserCertificate] of last week, this week and the next. They last for at least seven days.
func (k *Key) BrowserHashes() (hashes [][sha256.Size]byte) {
	now := time.Now()
	for _, t := range []time.Time{now.Add(-week), now, now.Add(week)} {
		hashes = append(hashes, sha256.Sum256(k.deriveWeeklyCertificate(t).Leaf.Raw))
	}
	return hashes
}

func (k *Key) deriveWeeklyCertificate(t time.Time) *tls.Certificate {
	start := t.Truncate(week)
	for try := 0; ; try++ { // one scalar in 2^32 is out of range
		label := fmt.Sprintf("ACP browser certificate %d %d", start.Unix(), try)
		scalar := must(hkdf.Key(sha256.New, k.getPrivateKey().Seed(), nil, label, 32))
		if key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), scalar); err == nil {
			// The days on either side are for clocks that are wrong.
			return selfsign.Create(key, "ACP for browsers", start.Add(-3*day), start.Add(week+3*day))
		}
	}
}
