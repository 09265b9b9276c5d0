package main

import (
	"cmp"
	"crypto/tls"
	"net/url"
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/accept"
)

// A site is how a server appears to browsers, and to clients that come through a proxy.
type site struct {
	publicURL    *url.URL // nil without the flag
	origins      []string
	certificates certificateFlags

	getCertificate certificateSource // nil without a Web PKI certificate
}

func (s *site) define(cmd *cobra.Command) {
	cmd.Flags().Func("public-url", "the https `URL` that clients dial, if that is not --listen; --http then also takes WebSockets from a proxy", s.setPublicURL)
	cmd.Flags().StringArrayVar(&s.origins, "origin", nil, "let pages of this other `ORIGIN` connect, such as http://localhost:5173")
	s.certificates.define(cmd)
}

// setPublicURL stores the URL as a browser would write it, since a client's proof must name exactly that.
func (s *site) setPublicURL(text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || strings.ContainsAny(text, "?#") {
		return usagef("expected https://HOST[:PORT][/PATH], such as https://agent.example.com")
	}
	u.Host, u.Path = strings.TrimSuffix(strings.ToLower(u.Host), ":443"), cmp.Or(u.Path, "/")
	s.publicURL = u
	return nil
}

// listen opens the port, and lets clients without a certificate, or without the server's, authenticate in band.
func (s *site) listen(hostPort string, me self, opts *acp.ServerOptions) (_ *port, err error) {
	if err := accept.Origins(s.origins).Check(); err != nil {
		return nil, usagef("--origin: %w", err)
	}
	if s.getCertificate, err = s.certificates.newSource(s.publicURL, opts.Logger); err != nil {
		return nil, err
	}
	conf := me.tls
	if s.getCertificate != nil {
		conf = auth.ForBrowsers(conf, s.getCertificate)
	} else if me.identity == me.key.Identity() {
		conf = auth.ForBrowsers(conf, me.key.BrowserCertificate)
	}
	p, err := listen(hostPort, conf, s.origins...)
	if err != nil {
		return nil, err
	}
	if s.publicURL != nil {
		p.address.URI = s.publicURL.String()
	}
	opts.Identity, opts.IdentityKey, opts.VerifyProof = me.identity, me.key, jwt.ProofVerifier(nil, p.localAddress.URI, p.address.URI)
	return p, nil
}

// prefetchCertificate orders a certificate before the first client needs it. The source logs a failure.
func (s *site) prefetchCertificate() {
	if s.certificates.useACME {
		go func() { _, _ = s.getCertificate(new(tls.ClientHelloInfo)) }()
	}
}
