package auth_test

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"testing"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/acme"
	"golang.org/x/crypto/acme/autocert"

	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/websocket"
)

// startResolver serves DNS over TCP, with 127.0.0.1 for every name, and returns its address.
func startResolver(t *testing.T) string {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	go func() {
		_ = dns.ActivateAndServe(ln, nil, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			reply := new(dns.Msg).SetReply(query)
			if q := query.Question[0]; q.Qtype == dns.TypeA {
				reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: q.Qclass}, A: net.IP{127, 0, 0, 1}}}
			}
			_ = w.WriteMsg(reply)
		}))
	}()
	return ln.Addr().String()
}

// startACMEServer runs Pebble, which validates challenges at port. It returns a client and the root.
func startACMEServer(t *testing.T, port int) (*acme.Client, *x509.Certificate) {
	t.Setenv("PEBBLE_VA_NOSLEEP", "1")
	t.Setenv("PEBBLE_WFE_NONCEREJECT", "0")
	logger, store := log.New(io.Discard, "", 0), db.NewMemoryStore()
	authority := ca.New(logger, store, "", "ecdsa", 0, 1, map[string]ca.Profile{"default": {}})
	frontEnd := wfe.New(logger, store, va.New(logger, port, port, false, startResolver(t), store), authority, []string{"ca.test"}, false, false, 1, 1)
	server := httptest.NewTLSServer(frontEnd.Handler())
	t.Cleanup(server.Close)
	return &acme.Client{DirectoryURL: server.URL + wfe.DirectoryPath, HTTPClient: server.Client()}, authority.GetRootCert(0).Cert
}

func TestAutocertGetsACertificate(t *testing.T) {
	const hostname = "agent.test"
	key := auth.Generate()
	manager := &autocert.Manager{Prompt: autocert.AcceptTOS, HostPolicy: autocert.HostWhitelist(hostname)}
	ln, err := websocket.Listen("127.0.0.1:0", auth.ForBrowsers(key.TLS(), manager.GetCertificate))
	require.NoError(t, err)
	defer ln.Close()
	client, root := startACMEServer(t, ln.Addr().(*net.TCPAddr).Port)
	manager.Client = client

	// crypto/tls always offers Ed25519, so a browser's hello is given to the manager directly.
	cert, err := manager.GetCertificate(&tls.ClientHelloInfo{
		ServerName:       hostname,
		SignatureSchemes: []tls.SignatureScheme{tls.ECDSAWithP256AndSHA256},
		CipherSuites:     []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256},
	})
	require.NoError(t, err)
	intermediate, err := x509.ParseCertificate(cert.Certificate[1])
	require.NoError(t, err)
	require.NoError(t, intermediate.CheckSignatureFrom(root))
	require.NoError(t, cert.Leaf.CheckSignatureFrom(intermediate))
	require.NoError(t, cert.Leaf.VerifyHostname(hostname))
}
