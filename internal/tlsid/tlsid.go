// Package tlsid ties TLS to ACP identities. Bindings take any *tls.Config, and pass it through here.
//
// A certificate proves a did:key if it is self-signed with an Ed25519 key, and a SPIFFE ID if it
// passes the verifier that [TrustSVIDs] gave the config. No other setting makes an identity count.
package tlsid

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"slices"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/succession"
)

// Client returns the config for one dial. The server must prove a.Agent, or a key that has succeeded it, or, if its
// certificate proves no identity, the URI's host under conf.RootCAs. A failure matches [acp.ErrIdentity].
// conf may be nil, and is not changed.
func Client(conf *tls.Config, a acp.Address) *tls.Config {
	c := cloneConfig(conf)
	var host string
	if u, err := url.Parse(a.URI); err == nil {
		host = u.Hostname()
	}
	if c.ServerName == "" {
		c.ServerName = host
	}
	// Go's own check knows only host names. Ours replaces it, in the one hook that
	// also runs on resumed sessions, and then calls the user's hooks.
	verifyChains, verifyConnection := c.VerifyPeerCertificate, c.VerifyConnection
	c.InsecureSkipVerify, c.VerifyPeerCertificate = true, nil
	c.VerifyConnection = func(state tls.ConnectionState) (err error) {
		state.VerifiedChains, err = verifyServer(c, state.PeerCertificates, a.Agent, host)
		if err == nil && verifyChains != nil {
			var raw [][]byte
			for _, cert := range state.PeerCertificates {
				raw = append(raw, cert.Raw)
			}
			err = verifyChains(raw, state.VerifiedChains)
		}
		if err == nil && verifyConnection != nil {
			err = verifyConnection(state)
		}
		if err != nil {
			return fmt.Errorf("%w: expected %s, but %w", acp.ErrIdentity, a.Agent, err)
		}
		return nil
	}
	return c
}

// verifyServer returns the Web PKI chains, if it is they that vouch for the server.
func verifyServer(conf *tls.Config, chain []*x509.Certificate, agent acp.Identity, host string) ([][]*x509.Certificate, error) {
	if len(chain) == 0 || host == "" {
		return nil, errors.New("there is no certificate or no host to check")
	}
	claimed := getClaimedIdentity(chain)
	if claimed != "" && claimed != agent && claimed != succession.Resolve(succession.ReadURIs(chain[0].URIs), agent) {
		return nil, fmt.Errorf("the server's certificate names %.300q", claimed)
	}
	id, _, idErr := verifyIdentity(conf, chain)
	if id != "" {
		return nil, nil
	}
	options := x509.VerifyOptions{DNSName: host, Roots: conf.RootCAs, Intermediates: x509.NewCertPool()}
	if conf.Time != nil {
		options.CurrentTime = conf.Time()
	}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	chains, err := chain[0].Verify(options)
	switch {
	case err == nil:
		return chains, nil
	case idErr != nil:
		return nil, idErr
	}
	return nil, fmt.Errorf("the server's certificate holds no identity and is not valid for %s: %w", host, err)
}

// Server returns the config for a listener. It asks clients for a certificate, and refuses one that
// names an identity without proving it. A client without an identity is let in, to authenticate in band.
// conf is not changed.
func Server(conf *tls.Config) *tls.Config {
	c := cloneConfig(conf)
	c.ClientAuth = max(c.ClientAuth, tls.RequestClientCert)
	verifyConnection := c.VerifyConnection
	c.VerifyConnection = func(state tls.ConnectionState) error {
		if _, _, err := verifyIdentity(conf, state.PeerCertificates); err != nil {
			return fmt.Errorf("%w: %w", acp.ErrIdentity, err)
		}
		if verifyConnection != nil {
			return verifyConnection(state)
		}
		return nil
	}
	choose := c.GetConfigForClient
	c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (chosen *tls.Config, err error) {
		if choose != nil {
			if chosen, err = choose(hello); err != nil {
				return nil, err
			} else if chosen != nil {
				return Server(chosen), nil
			}
		}
		if IsACMEValidation(hello) { // the listener's own NextProtos would refuse it
			chosen = c.Clone()
			chosen.NextProtos = []string{acmeProtocol}
			return chosen, nil
		}
		// Chromium gives up on a WebSocket if it is asked for a certificate.
		if c.ClientAuth == tls.RequestClientCert && IsBrowser(hello) && slices.Contains(hello.SupportedProtos, "http/1.1") {
			chosen = c.Clone()
			chosen.ClientAuth = tls.NoClientCert
		}
		return chosen, nil
	}
	return c
}

const acmeProtocol = "acme-tls/1"

// IsACMEValidation reports whether a certificate authority is asking for the answer to a
// TLS-ALPN-01 challenge (RFC 8737).
func IsACMEValidation(hello *tls.ClientHelloInfo) bool {
	return slices.Equal(hello.SupportedProtos, []string{acmeProtocol})
}

// IsBrowser reports whether a client cannot take an Ed25519 certificate, which is the mark of a browser.
func IsBrowser(hello *tls.ClientHelloInfo) bool {
	return !slices.Contains(hello.SignatureSchemes, tls.Ed25519)
}

// Endpoints says who is at the ends of a connection whose handshake is complete. It verifies the
// peer's chain itself, so it is also right for a handshake that [Client] or [Server] did not set up.
func Endpoints(conf *tls.Config, state tls.ConnectionState) acp.Endpoints {
	peer, expires, _ := verifyIdentity(conf, state.PeerCertificates)
	local, signer := getLocalCredential(conf)
	endpoints := acp.Endpoints{Local: local, Peer: peer, Expires: expires, Signer: signer}
	if peer != "" {
		endpoints.PeerSuccession = succession.ReadURIs(state.PeerCertificates[0].URIs)
	}
	return endpoints
}

func cloneConfig(conf *tls.Config) *tls.Config {
	c := conf.Clone()
	if c == nil {
		c = new(tls.Config)
	}
	c.MinVersion = tls.VersionTLS13
	return c
}
