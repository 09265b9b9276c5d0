//go:build unix

package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func encodeCertificate(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// writeCertificate writes a new self-signed certificate for 127.0.0.1 to NAME.pem, and its key to NAME.key.
func (h *home) writeCertificate(name string) (roots *x509.CertPool) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(h.t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(h.t, err)
	keyBytes, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(h.t, err)
	h.file(name+".pem", encodeCertificate(certificate))
	h.file(name+".key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyBytes}))
	roots = x509.NewCertPool()
	roots.AppendCertsFromPEM(encodeCertificate(certificate))
	return roots
}

func isCertificateAccepted(hostPort string, conf *tls.Config) bool {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: deadline}, "tcp", hostPort, conf)
	return err == nil && conn.Close() == nil
}

func TestCertificateIsReloaded(t *testing.T) {
	t.Parallel()
	h, hostPort := newHome(t), reservePort(t)
	first := &tls.Config{RootCAs: h.writeCertificate("site")}
	s := h.serve("--tls-cert", h.path("site.pem"), "--tls-key", h.path("site.key"), "--http", hostPort, "--public-url", "https://"+hostPort+"/agent", "--", "cat")
	assert.Equal(t, "hello", h.run("ask", "--tls-ca", h.path("site.pem"), s.address, "hello"))
	assert.Contains(t, h.fails(1, "ask", "--tls-ca", h.path("site.pem"), strings.Replace(s.address, "/agent", "/other", 1), "hello"), "--public-url")
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: first.Clone(), DisableKeepAlives: true}}
	for _, path := range []string{"/agent/dialogs", "/dialogs"} {
		status, _, err := sendRequest(t, client, "https://"+hostPort+path, "", "Authorization", "Bearer "+h.readFile(httpTokenFile))
		require.NoError(t, err)
		assert.Equal(t, http.StatusOK, status, path)
	}

	h.file("site.key", nil)
	waitUntil(t, "the invalid key is reported", func() bool {
		require.True(t, isCertificateAccepted(hostPort, first))
		time.Sleep(50 * time.Millisecond)
		return strings.Contains(s.stderr.String(), "the previous certificate stays in use")
	})
	assert.Contains(t, h.fails(1, "serve", "--listen", "127.0.0.1:0", "--tls-cert", h.path("site.pem"), "--", "cat"), "site.pem")
	second := &tls.Config{RootCAs: h.writeCertificate("site")}
	waitUntil(t, "the new certificate is served", func() bool {
		time.Sleep(50 * time.Millisecond)
		return isCertificateAccepted(hostPort, second)
	})
}

// startLoopbackResolver serves DNS over TCP, with 127.0.0.1 for every name, and returns its address.
func startLoopbackResolver(t *testing.T) string {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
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

func TestACME(t *testing.T) {
	t.Setenv("PEBBLE_VA_NOSLEEP", "1")
	t.Setenv("PEBBLE_WFE_NONCEREJECT", "0")
	h, hostPort := newHome(t), reservePort(t)
	port := int(netip.MustParseAddrPort(hostPort).Port())
	logger, store := log.New(io.Discard, "", 0), db.NewMemoryStore()
	authority := ca.New(logger, store, "", "ecdsa", 0, 1, map[string]ca.Profile{"default": {}})
	frontEnd := wfe.New(logger, store, va.New(logger, port, port, false, startLoopbackResolver(t), store), authority, []string{"ca.test"}, false, false, 1, 1)
	pebble := httptest.NewTLSServer(frontEnd.Handler())
	defer pebble.Close()

	h.env = []string{"SSL_CERT_FILE=" + h.file("pebble.pem", encodeCertificate(pebble.Certificate().Raw))}
	s := h.listen(hostPort, []string{"serve", "--acme", "--acme-directory", pebble.URL + wfe.DirectoryPath, "--public-url", "https://agent.test", "--http", "127.0.0.1:0", "--", "cat"})
	conf := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "agent.test"}
	conf.RootCAs.AddCert(authority.GetRootCert(0).Cert)
	const httpsLine = `(?m)^https://(127\S+)\n`
	require.True(t, isCertificateAccepted(s.await(&s.stdout, httpsLine), conf))

	pebble.Close()
	s.kill()
	s = h.listen(hostPort, s.args)
	assert.True(t, isCertificateAccepted(s.await(&s.stdout, httpsLine), conf), "the certificate is cached")
}
