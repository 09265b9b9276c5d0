package tlsid_test

import (
	"crypto"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/internal/authtest"
	"github.com/acp/acp/internal/tlsid"
)

const (
	agentID acp.Identity = "spiffe://a.example/agent"
	aliceID acp.Identity = "spiffe://b.example/alice"
)

type handshakeResult struct {
	state tls.ConnectionState
	err   error
}

// runHandshake connects over loopback TCP. One byte follows the handshake, so that the ticket arrives.
func runHandshake(t *testing.T, clientConf, serverConf *tls.Config) (client, server handshakeResult) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	clientConn, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	defer clientConn.Close()
	serverConn, err := ln.Accept()
	require.NoError(t, err)
	defer serverConn.Close()
	done := make(chan handshakeResult)
	go func() {
		s := tls.Server(serverConn, serverConf)
		_, err := s.Write([]byte{0})
		done <- handshakeResult{s.ConnectionState(), err}
	}()
	c := tls.Client(clientConn, clientConf)
	_, err = c.Read([]byte{0})
	return handshakeResult{c.ConnectionState(), err}, <-done
}

func newClientConfig(conf *tls.Config, agent acp.Identity) *tls.Config {
	return tlsid.Client(conf, acp.Address{URI: "https://localhost:4433/", Agent: agent})
}

func newConfigWithCertificate(cert tls.Certificate) *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{cert}}
}

func TestIdentities(t *testing.T) {
	a, b := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "b.example")
	both := spiffebundle.NewSet(a.Bundle, b.Bundle)
	agent, alice := auth.Generate(), auth.Generate()
	agentSVID, aliceSVID := a.SVID(agentID, time.Hour), b.SVID(aliceID, 72*time.Hour)
	for name, c := range map[string]struct {
		client, server *tls.Config
		dialled        acp.Identity
		expected       acp.Endpoints // as the client sees them
		serverExpires  time.Time
	}{
		"keys":           {alice.TLS(), agent.TLS(), agent.Identity(), acp.Endpoints{Local: alice.Identity(), Peer: agent.Identity()}, time.Time{}},
		"no certificate": {nil, agent.TLS(), agent.Identity(), acp.Endpoints{Peer: agent.Identity()}, time.Time{}},
		"federated SVIDs, one outliving its root": {spiffe.TLS(aliceSVID, both), spiffe.TLS(agentSVID, both), agentID,
			acp.Endpoints{Local: aliceID, Peer: agentID, Expires: agentSVID.Certificates[0].NotAfter}, b.Root.NotAfter},
		"a key dials an SVID": {spiffe.Trust(alice.TLS(), both).Clone(), spiffe.TLS(agentSVID, both), agentID,
			acp.Endpoints{Local: alice.Identity(), Peer: agentID, Expires: agentSVID.Certificates[0].NotAfter}, time.Time{}},
		"Web PKI":                {&tls.Config{RootCAs: a.Pool()}, newConfigWithCertificate(a.WebCertificate("")), agentID, acp.Endpoints{}, time.Time{}},
		"Web PKI with a URI SAN": {&tls.Config{RootCAs: a.Pool()}, newConfigWithCertificate(a.WebCertificate(agentID)), agentID, acp.Endpoints{}, time.Time{}},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := runHandshake(t, newClientConfig(c.client, c.dialled), tlsid.Server(c.server))
			require.NoError(t, errors.Join(client.err, server.err))
			ends := tlsid.Endpoints(c.client, client.state)
			require.Equal(t, ends.Local == alice.Identity(), ends.Signer != nil)
			ends.Signer = nil
			require.Equal(t, c.expected, ends)
			seen := tlsid.Endpoints(c.server, server.state)
			require.Equal(t, c.expected.Local, seen.Peer)
			require.Equal(t, c.serverExpires, seen.Expires)
		})
	}
}

func TestSignerIsTheLocalKey(t *testing.T) {
	key := auth.Generate()
	seed := key.TLS().Certificates[0].PrivateKey.(ed25519.PrivateKey).Seed()
	for _, conf := range []*tls.Config{key.TLS(), auth.ForBrowsers(key.TLS(), key.BrowserCertificate)} {
		ends := tlsid.Endpoints(conf, tls.ConnectionState{})
		signature, err := ends.Signer.Sign(nil, []byte("message"), crypto.Hash(0))
		require.NoError(t, err)
		require.Equal(t, key.Public(), ends.Signer.Public())
		require.True(t, ed25519.Verify(key.Public().(ed25519.PublicKey), []byte("message"), signature))
		require.NotContains(t, fmt.Sprintf("%x %x", ends, ends.Signer), hex.EncodeToString(seed))
	}
}

func TestWrongServer(t *testing.T) {
	a, web := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "web.example")
	other := auth.Generate()
	for name, c := range map[string]struct {
		client, server *tls.Config
		cause          string
	}{
		"another key":         {nil, other.TLS(), string(other.Identity())},
		"checks switched off": {&tls.Config{InsecureSkipVerify: true}, other.TLS(), string(other.Identity())},
		"another SVID":        {spiffe.Trust(nil, a.Bundle), spiffe.TLS(a.SVID("spiffe://a.example/other", time.Hour), a.Bundle), "a.example/other"},
		"no bundle":           {&tls.Config{InsecureSkipVerify: true, RootCAs: a.Pool()}, spiffe.TLS(a.SVID(agentID, time.Hour), a.Bundle), "no SPIFFE trust bundle"},
		"an unknown Web root": {&tls.Config{InsecureSkipVerify: true, RootCAs: a.Pool()}, newConfigWithCertificate(web.WebCertificate("")), "unknown authority"},
		"another host":        {&tls.Config{RootCAs: web.Pool(), ServerName: "other"}, newConfigWithCertificate(authtest.Certificate(web.SVID("", time.Hour, func(c *x509.Certificate) { c.DNSNames = []string{"other"} }))), "not valid for localhost"},
		"the user's own check": {&tls.Config{RootCAs: web.Pool(), VerifyPeerCertificate: func(_ [][]byte, chains [][]*x509.Certificate) error {
			return errors.New(chains[0][1].Subject.CommonName)
		}}, newConfigWithCertificate(web.WebCertificate("")), "web.example"},
	} {
		t.Run(name, func(t *testing.T) {
			client, _ := runHandshake(t, newClientConfig(c.client, agentID), tlsid.Server(c.server))
			require.ErrorIs(t, client.err, acp.ErrIdentity)
			require.ErrorContains(t, client.err, string(agentID))
			require.ErrorContains(t, client.err, c.cause)
		})
	}
}

func TestBadSVID(t *testing.T) {
	a, b := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "b.example")
	key := auth.Generate()
	trusting := spiffe.Trust(key.TLS(), spiffebundle.NewSet(a.Bundle, b.Bundle))
	trusting.SetSessionTicketKeys([][32]byte{{1}})
	for cause, svid := range map[string]*x509svid.SVID{
		"expired":           a.SVID(agentID, -time.Minute),
		"no X.509 bundle":   authtest.NewDomain(t, "c.example").SVID("spiffe://c.example/x", time.Hour),
		"unknown authority": b.SVID(agentID, time.Hour),
		"needs a path":      a.SVID("spiffe://a.example", time.Hour),
		"CA flag":           a.SVID(agentID, time.Hour, func(c *x509.Certificate) { c.IsCA = true }),
		"more than one":     a.SVID(agentID, time.Hour, func(c *x509.Certificate) { c.URIs = append(c.URIs, c.URIs[0]) }),
	} {
		t.Run(cause, func(t *testing.T) {
			bad := newConfigWithCertificate(authtest.Certificate(svid))
			client, _ := runHandshake(t, newClientConfig(trusting, acp.Identity(svid.ID.String())), tlsid.Server(bad))
			_, server := runHandshake(t, newClientConfig(bad, key.Identity()), tlsid.Server(trusting))
			for _, err := range []error{client.err, server.err} {
				require.ErrorIs(t, err, acp.ErrIdentity)
				require.ErrorContains(t, err, cause)
			}
			// A listener of the user's own lets it in, and still it proves nothing.
			bad.ClientSessionCache = tls.NewLRUClientSessionCache(1)
			_, server = runHandshake(t, newClientConfig(bad, key.Identity()), trusting)
			require.NoError(t, server.err)
			require.Empty(t, tlsid.Endpoints(trusting, server.state).Peer)
			// Nor does that session's ticket.
			_, server = runHandshake(t, newClientConfig(bad, key.Identity()), tlsid.Server(trusting))
			require.Equal(t, cause != "expired", server.state.DidResume, "Go itself does not resume with an expired certificate")
			require.ErrorContains(t, server.err, cause)
		})
	}
}

func TestClientCAsDoNotProveASPIFFEID(t *testing.T) {
	web, key := authtest.NewDomain(t, "web.example"), auth.Generate()
	conf := key.TLS()
	conf.ClientAuth, conf.ClientCAs = tls.RequireAndVerifyClientCert, web.Pool()
	_, server := runHandshake(t, newClientConfig(newConfigWithCertificate(web.WebCertificate(aliceID)), key.Identity()), conf)
	require.NotEmpty(t, server.state.VerifiedChains)
	require.Empty(t, tlsid.Endpoints(conf, server.state).Peer)
}

func TestResumedSessionsAreChecked(t *testing.T) {
	a, b := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "b.example")
	clientConf := spiffe.TLS(b.SVID(aliceID, time.Hour), a.Bundle)
	clientConf.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	serverConf := tlsid.Server(spiffe.TLS(a.SVID(agentID, time.Hour), b.Bundle))
	resume := func(agent acp.Identity, betweenHandshakes func()) (client, server handshakeResult) {
		client, _ = runHandshake(t, newClientConfig(clientConf, agentID), serverConf)
		require.NoError(t, client.err)
		betweenHandshakes()
		client, server = runHandshake(t, newClientConfig(clientConf, agent), serverConf)
		require.True(t, client.state.DidResume)
		return client, server
	}
	_, server := resume(agentID, func() {})
	require.Equal(t, aliceID, tlsid.Endpoints(serverConf, server.state).Peer)
	client, _ := resume("spiffe://a.example/other", func() {})
	require.ErrorIs(t, client.err, acp.ErrIdentity)
	_, server = resume(agentID, func() { b.Bundle.RemoveX509Authority(b.Root) })
	require.ErrorIs(t, server.err, acp.ErrIdentity)
}

func TestBrowserIsNotAskedOverTCP(t *testing.T) {
	conf := tlsid.Server(auth.Generate().TLS())
	hello := &tls.ClientHelloInfo{SupportedProtos: []string{"http/1.1"}, SignatureSchemes: []tls.SignatureScheme{tls.ECDSAWithP256AndSHA256}}
	chosen, err := conf.GetConfigForClient(hello)
	require.NoError(t, err)
	require.Equal(t, tls.NoClientCert, chosen.ClientAuth)
}
