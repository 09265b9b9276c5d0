package main

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/binding/websocket"
)

// httpTokenFile outlasts a restart, so that a client can resume.
const httpTokenFile = "http.token"

// An httpPort serves a server's dialogs as HTTP, and takes the WebSockets of a proxy.
type httpPort struct {
	*httpServer
	options    acphttp.Options
	webSockets *websocket.Handler // nil without --public-url
	pathPrefix string
	banner     string // for standard output
}

// newHTTPPort returns nil if hostPort is empty. If verify is nil, the home's token stands for localAccount.
func newHTTPPort(hostPort string, site *site, port *port, verify acp.TokenVerifier) (_ *httpPort, err error) {
	if hostPort == "" {
		return nil, nil
	} else if slices.Contains(site.origins, "*") {
		return nil, usagef("--origin must not be * with --http: name each origin")
	}
	var token string
	if verify == nil {
		if token, err = loadHomeToken(httpTokenFile); err != nil {
			return nil, err
		}
		verify = newLocalVerifier(token)
	}
	p := &httpPort{options: acphttp.Options{Address: port.address, Authenticate: acphttp.BearerToken(verify), Origins: site.origins}}
	if site.publicURL != nil {
		if p.webSockets, err = websocket.NewHandler(websocket.WithOrigins(site.origins...)); err != nil {
			return nil, err
		}
		port.listeners, p.pathPrefix = append(port.listeners, p.webSockets), strings.TrimSuffix(site.publicURL.Path, "/")
	}
	if p.httpServer, err = listenHTTP("--http", hostPort, site.getCertificate); err != nil {
		return nil, err
	}
	if p.banner = p.url + "\n"; token != "" && site.publicURL == nil { // the output of a public server goes to a log
		p.banner += fmt.Sprintf("token %s\ncurl -sSN -H 'Authorization: Bearer %s' -H 'Content-Type: text/plain' -H 'Accept: text/plain' -d Hello %s\n",
			token, token, quoteShellWord(p.url+"/dialogs/demo/messages"))
	}
	return p, nil
}

// localAccount owns the dialogs that are begun with the home's token.
var localAccount = acp.Account{Subject: "local"}

func newLocalVerifier(token string) acp.TokenVerifier {
	return func(_ context.Context, given string) (acp.Grant, error) {
		if subtle.ConstantTimeCompare([]byte(given), []byte(token)) != 1 {
			return acp.Grant{}, errors.New("this is not the token that acp serve has printed")
		}
		return acp.Grant{Subject: localAccount.Subject}, nil
	}
}

// allowLocalAccount wraps an authorizer. Without a provider, only a request with the home's token has an account.
func allowLocalAccount(authorize acp.Authorizer) acp.Authorizer {
	return func(ctx context.Context, r acp.Request) error {
		if r.Account == localAccount {
			return nil
		}
		return authorize(ctx, r)
	}
}

// start serves in the background, and sends why that has ended to failed.
func (p *httpPort) start(server *acp.Server, failed chan<- error) error {
	api, err := acphttp.NewHandler(server, &p.options)
	if err != nil {
		return usagef("%w", err)
	}
	p.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case p.webSockets != nil && strings.EqualFold(r.Header.Get("Upgrade"), "websocket"):
			p.webSockets.ServeHTTP(w, r)
		case strings.HasPrefix(r.URL.Path, p.pathPrefix+"/"):
			http.StripPrefix(p.pathPrefix, api).ServeHTTP(w, r)
		default: // the proxy has stripped the prefix
			api.ServeHTTP(w, r)
		}
	}), failed)
	return nil
}
