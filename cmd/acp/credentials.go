package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/oidc"
	"github.com/acp/acp/auth/spiffe"
)

// credentials are the flags for this side's identity and trusted certificates.
type credentials struct {
	svid, svidKey string
	bundles       []string
}

// self is this side of a connection.
type self struct {
	identity acp.Identity
	tls      *tls.Config
	key      *auth.Key // the installation's own, which signs even where an SVID authenticates
}

func (c *credentials) define(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&c.svid, "svid", "", "speak as the SPIFFE ID of the X.509-SVID in this `FILE`")
	flags.StringVar(&c.svidKey, "svid-key", "", "`FILE` with the SVID's private key, if that is not in the same file")
	flags.StringArrayVar(&c.bundles, "bundle", nil, "trust the SPIFFE bundle in `[DOMAIN=]FILE`; without DOMAIN, for the SVID's own")
}

func (c *credentials) load() (me self, err error) {
	if c.svid == "" && c.svidKey != "" {
		return me, usagef("--svid-key needs --svid")
	}
	if me.key, err = loadHomeKey(); err != nil {
		return me, err
	}
	me.identity, me.tls = me.key.Identity(), me.key.TLS()
	if c.svid == "" && len(c.bundles) == 0 {
		return me, nil
	}
	if c.svid == "" {
		bundles, err := c.loadBundles("")
		me.tls = spiffe.Trust(me.tls, bundles)
		return me, err
	}
	if len(c.bundles) == 0 {
		return me, usagef("--svid needs --bundle, with the roots of its trust domain")
	}
	svid, err := spiffe.LoadSVID(c.svid, cmp.Or(c.svidKey, c.svid))
	if err != nil {
		return me, err
	}
	bundles, err := c.loadBundles(svid.TrustDomain())
	me.identity, me.tls = svid.Identity(), spiffe.TLS(svid, bundles)
	return me, err
}

func (c *credentials) loadBundles(ownDomain string) (*spiffe.Bundles, error) {
	files := map[string]string{}
	for _, bundle := range c.bundles {
		domain, file, named := strings.Cut(bundle, "=")
		if !named {
			domain, file = ownDomain, bundle
		}
		switch {
		case domain == "":
			return nil, usagef("--bundle needs the trust domain that the file vouches for, as in --bundle example.org=%s", file)
		case files[domain] != "":
			return nil, usagef("--bundle names two files for the trust domain %s", domain)
		}
		files[domain] = file
	}
	return spiffe.LoadBundles(files)
}

// parseIdentity reads the value of a flag. A mistyped identity would otherwise match nobody, silently.
func parseIdentity(flag, s string) (acp.Identity, error) {
	id := acp.Identity(strings.TrimSpace(s))
	if workload, err := spiffeid.FromString(string(id)); err == nil && workload.Path() != "" {
		return id, nil
	}
	if _, err := auth.Keys(id); err != nil {
		return "", usagef("%s %q is neither a did:key, as \"acp id\" prints it, nor a workload's SPIFFE ID", flag, s)
	}
	return id, nil
}

func parseIdentities(flag string, values []string) (ids []acp.Identity, _ error) {
	for _, s := range values {
		id, err := parseIdentity(flag, s)
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, nil
}

// access is the flags that list the identities authorized at a server.
type access struct{ ids, domains []string }

func (a *access) define(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar(&a.ids, "allow", nil, "let this `ID` in: a did:key or a SPIFFE ID")
	cmd.Flags().StringArrayVar(&a.domains, "allow-domain", nil, "let in every workload of this SPIFFE trust `DOMAIN`")
}

func (a *access) authorizer(own acp.Identity) (acp.Authorizer, error) {
	ids, err := parseIdentities("--allow", a.ids)
	if err != nil {
		return nil, err
	}
	listed := auth.Allow(append(ids, own)...)
	if len(a.domains) == 0 {
		return listed, nil
	}
	member, err := spiffe.AllowDomains(a.domains...)
	if err != nil {
		return nil, usagef("--allow-domain: %w", err)
	}
	return func(ctx context.Context, r acp.Request) error {
		if member(ctx, r) == nil {
			return nil
		}
		return listed(ctx, r)
	}, nil
}

// accountFlags name the OpenID provider whose accounts a server admits.
type accountFlags struct{ issuer, audience string }

func (f *accountFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.issuer, "oidc-issuer", "", "let in the accounts of the OpenID provider at this `URL`, and nobody else")
	cmd.Flags().StringVar(&f.audience, "oidc-audience", "", "the `NAME` that access tokens must have in their claim aud")
	cmd.MarkFlagsRequiredTogether("oidc-issuer", "oidc-audience")
	cmd.MarkFlagsMutuallyExclusive("oidc-issuer", "allow")
	cmd.MarkFlagsMutuallyExclusive("oidc-issuer", "allow-domain")
}

// newVerifier reads the provider's configuration. Without the flags it returns nil.
func (f *accountFlags) newVerifier(ctx context.Context) (acp.TokenVerifier, error) {
	switch {
	case f.issuer == "" && f.audience == "":
		return nil, nil
	case f.issuer == "" || f.audience == "":
		return nil, usagef("--oidc-issuer and --oidc-audience must not be empty")
	}
	return oidc.TokenVerifier(ctx, oidc.Issuer{URL: f.issuer, Audience: f.audience})
}
