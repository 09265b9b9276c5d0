package main

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/acme"
	"golang.org/x/crypto/acme/autocert"

	"github.com/acp/acp/internal/pemfile"
	"github.com/acp/acp/internal/tlsid"
)

const (
	acmeCacheDirectory = "acme"
	// certificateReloadInterval is the least time between two reads of --tls-cert and --tls-key.
	certificateReloadInterval = time.Second
)

// A certificateSource is a [tls.Config.GetCertificate].
type certificateSource func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// certificateFlags choose the Web PKI certificate that a server shows to browsers and HTTP clients.
type certificateFlags struct {
	certFile, keyFile        string
	useACME                  bool
	acmeDirectory, acmeEmail string
}

func (f *certificateFlags) define(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.certFile, "tls-cert", "", "show browsers and HTTP clients the certificate chain in this `FILE`, which is reloaded when it changes")
	flags.StringVar(&f.keyFile, "tls-key", "", "`FILE` with the private key of --tls-cert, if that is not in the same file")
	flags.BoolVar(&f.useACME, "acme", false, "get and renew a certificate for the host of --public-url, and accept the authority's terms")
	flags.StringVar(&f.acmeDirectory, "acme-directory", autocert.DefaultACMEDirectory, "the `URL` of the authority for --acme")
	flags.StringVar(&f.acmeEmail, "acme-email", "", "the `ADDRESS` at which the authority for --acme can contact you")
	cmd.MarkFlagsMutuallyExclusive("tls-cert", "acme")
}

// newSource returns nil without the flags. publicURL may be nil.
func (f *certificateFlags) newSource(publicURL *url.URL, logger *slog.Logger) (certificateSource, error) {
	switch {
	case f.certFile == "" && f.keyFile != "":
		return nil, usagef("--tls-key needs --tls-cert")
	case !f.useACME && (f.acmeEmail != "" || f.acmeDirectory != autocert.DefaultACMEDirectory):
		return nil, usagef("--acme-directory and --acme-email need --acme")
	case f.useACME:
		return f.newACMESource(publicURL, logger)
	case f.certFile == "":
		return nil, nil
	}
	files := &certificateFiles{certFile: f.certFile, keyFile: cmp.Or(f.keyFile, f.certFile), logFailure: newFailureLog(logger, "the previous certificate stays in use")}
	return files.getCertificate, files.load()
}

func (f *certificateFlags) newACMESource(publicURL *url.URL, logger *slog.Logger) (certificateSource, error) {
	if publicURL == nil || net.ParseIP(publicURL.Hostname()) != nil || !strings.Contains(publicURL.Hostname(), ".") {
		return nil, usagef("--acme needs a --public-url with a domain name, such as https://agent.example.com")
	}
	directory, err := url.Parse(f.acmeDirectory)
	if err != nil || directory.Scheme != "https" || directory.Host == "" {
		return nil, usagef("--acme-directory must be an https URL, got %q", f.acmeDirectory)
	}
	// Each authority has its own cache, or a staging certificate would be served in production.
	cache, err := getHomePath(acmeCacheDirectory + "/" + url.QueryEscape(directory.Host+directory.Path))
	if err != nil {
		return nil, err
	}
	host := publicURL.Hostname()
	manager := &autocert.Manager{
		Prompt: autocert.AcceptTOS, HostPolicy: autocert.HostWhitelist(host), Cache: autocert.DirCache(cache),
		Email: f.acmeEmail, Client: &acme.Client{DirectoryURL: f.acmeDirectory},
	}
	// autocert would order a second, RSA certificate for a hello without cipher suites of TLS 1.2, as in QUIC.
	ecdsaHello := &tls.ClientHelloInfo{ServerName: host, CipherSuites: []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256}}
	logFailure := newFailureLog(logger, "--acme has no certificate")
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if tlsid.IsACMEValidation(hello) {
			return manager.GetCertificate(hello)
		}
		certificate, err := manager.GetCertificate(ecdsaHello)
		logFailure(err)
		return certificate, err
	}, nil
}

// newFailureLog returns a function that logs an error, unless that is nil or repeats the one before it.
func newFailureLog(logger *slog.Logger, message string) func(error) {
	var mu sync.Mutex
	var previous string
	return func(err error) {
		mu.Lock()
		defer mu.Unlock()
		text := fmt.Sprint(err)
		if err != nil && text != previous {
			logger.Error(message, "error", err)
		}
		previous = text
	}
}

// certificateFiles hold the last valid content of --tls-cert and --tls-key.
type certificateFiles struct {
	certFile, keyFile string
	logFailure        func(error)

	mu          sync.Mutex
	certificate *tls.Certificate
	readTime    time.Time
}

func (f *certificateFiles) getCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.readTime) >= certificateReloadInterval {
		f.logFailure(f.load()) // a renewal replaces one file before the other
	}
	return f.certificate, nil
}

func (f *certificateFiles) load() error {
	f.readTime = time.Now()
	chain, chainErr := pemfile.Read(f.certFile)
	key, keyErr := pemfile.Read(f.keyFile)
	certificate, err := tls.X509KeyPair(chain, key)
	if err = cmp.Or(chainErr, keyErr, err); err != nil {
		return fmt.Errorf("--tls-cert %s with the key in %s: %w", f.certFile, f.keyFile, err)
	}
	f.certificate = &certificate
	return nil
}
