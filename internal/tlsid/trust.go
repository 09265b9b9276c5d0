package tlsid

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"time"
)

// An SVIDVerifier checks a chain against the bundle of its leaf's trust domain, and says when it expires.
type SVIDVerifier func(chain []*x509.Certificate) (expires time.Time, err error)

// A trustCarrier is the error by which a config's hook returns its SVIDVerifier. No other package
// can make one, so no other hook can make an SVID count.
type trustCarrier struct{ verify SVIDVerifier }

func (*trustCarrier) Error() string { return "the server rejected Encrypted Client Hello" }

// TrustSVIDs returns a copy of conf, which may be nil, under which the SVIDs that pass verify count.
//
// A tls.Config has no field for a trust bundle, and callers replace the usual verification hooks.
// So verify is kept in EncryptedClientHelloRejectionVerify, which Clone copies and which crypto/tls
// calls only in a handshake that is going to fail. If that field is replaced, no SVID is accepted.
func TrustSVIDs(conf *tls.Config, verify SVIDVerifier) *tls.Config {
	c := cloneConfig(conf)
	previous := c.EncryptedClientHelloRejectionVerify
	c.EncryptedClientHelloRejectionVerify = func(state tls.ConnectionState) error {
		if state.Version != 0 && previous != nil { // a handshake is calling, not verifySVID
			return previous(state)
		}
		return &trustCarrier{verify}
	}
	return c
}

// verifySVID checks chain with the verifier that [TrustSVIDs] gave conf.
func verifySVID(conf *tls.Config, chain []*x509.Certificate) (expires time.Time, err error) {
	if conf != nil && conf.EncryptedClientHelloRejectionVerify != nil {
		err := conf.EncryptedClientHelloRejectionVerify(tls.ConnectionState{PeerCertificates: chain})
		if carrier, ok := errors.AsType[*trustCarrier](err); ok {
			return carrier.verify(chain)
		}
	}
	return time.Time{}, errors.New("this side has no SPIFFE trust bundle: apply spiffe.Trust to its tls.Config")
}
