package main

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"sync"
)

// serveHTTPS returns a server on loopback and a client that keeps a connection for each worker.
func serveHTTPS(e *env, handler http.Handler, http2 bool) (url string, client *http.Client) {
	srv := httptest.NewUnstartedServer(handler)
	srv.EnableHTTP2, srv.TLS = http2, &tls.Config{MinVersion: tls.VersionTLS13}
	srv.StartTLS()
	e.addCleanup(func() {
		srv.CloseClientConnections()
		srv.Close()
	})
	client = srv.Client()
	transport := client.Transport.(*http.Transport)
	transport.MaxIdleConnsPerHost, transport.DisableCompression = 10_000, true
	return srv.URL, client
}

// plainTLS returns the two ends of a TLS 1.3 connection to 127.0.0.1, for the rivals.
func plainTLS() (server, client *tls.Config) {
	certificates, roots := getTestCertificates()
	return &tls.Config{Certificates: certificates, MinVersion: tls.VersionTLS13}, &tls.Config{RootCAs: roots}
}

// getTestCertificates returns httptest's certificate, which is the same in every process.
var getTestCertificates = sync.OnceValues(func() ([]tls.Certificate, *x509.CertPool) {
	srv := httptest.NewTLSServer(nil)
	defer srv.Close()
	return srv.TLS.Certificates, srv.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
})
