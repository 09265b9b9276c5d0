package auth_test

import (
	"context"
	"crypto"
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/internal/authtest"
)

func TestServerProvesItsIdentityInBand(t *testing.T) {
	web, agent, alice := authtest.NewDomain(t, "web.example"), auth.Generate(), auth.Generate()
	listed := acp.Signatures{Keys: auth.Signers{agentID: {agent.Identity()}}.Keys}
	for name, c := range map[string]struct {
		identity acp.Identity
		key      crypto.Signer
		client   acp.ClientOptions
		cause    string // of the refusal
	}{
		"the right key":             {identity: agent.Identity(), key: agent},
		"another key":               {identity: agent.Identity(), key: auth.Generate(), cause: "not signed by"},
		"no key":                    {identity: agent.Identity(), cause: "IdentityKey"},
		"no key, TrustOrigin":       {identity: agent.Identity(), client: acp.ClientOptions{TrustOrigin: true}},
		"SPIFFE ID, a listed key":   {identity: agentID, key: agent, client: acp.ClientOptions{Signatures: listed}},
		"SPIFFE ID, another key":    {identity: agentID, key: auth.Generate(), client: acp.ClientOptions{Signatures: listed}, cause: "not signed by"},
		"SPIFFE ID, no key to list": {identity: agentID, key: agent, cause: "Signatures.Keys"},
	} {
		t.Run(name, func(t *testing.T) {
			var requestCount atomic.Int32
			h := startServer(t, echo, &tls.Config{Certificates: []tls.Certificate{web.WebCertificate("")}}, func(o *acp.ServerOptions, _ string) {
				o.Identity, o.IdentityKey, o.Authorize = c.identity, c.key, auth.Allow(alice.Identity())
				o.VerifyToken = func(context.Context, string) (acp.Grant, error) {
					requestCount.Add(1)
					return acp.Grant{Workload: alice.Identity()}, nil
				}
			})
			h.address.Agent, c.client.Token = c.identity, newOpaqueSource("a")
			conf := alice.TLS()
			conf.RootCAs = web.Pool()
			d, err := newClient(t, conf, c.client).Initiate(newTimeoutContext(t), h.address.String(), nil)
			if c.cause == "" {
				require.NoError(t, err)
				require.Equal(t, "hello", askText(t, d, "hello"))
				return
			}
			require.ErrorIs(t, err, acp.ErrIdentity)
			require.ErrorContains(t, err, c.cause)
			require.Zero(t, requestCount.Load(), "an unproved server must get no token")
		})
	}
}

func TestServerProofThroughAProxy(t *testing.T) {
	web, agent, alice := authtest.NewDomain(t, "web.example"), auth.Generate(), auth.Generate()
	ln, err := websocket.Listen("127.0.0.1:0", agent.TLS())
	require.NoError(t, err)
	startProxy := func() string {
		proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: ln.Addr().String()})
		proxy.Transport = &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}
		server := httptest.NewUnstartedServer(proxy)
		server.TLS = &tls.Config{Certificates: []tls.Certificate{web.WebCertificate("")}}
		server.StartTLS()
		t.Cleanup(server.Close)
		return server.URL + "/travel"
	}
	ownURI, otherURI := startProxy(), startProxy()
	server, err := acp.NewServer(echo, &acp.ServerOptions{
		Store: acp.NewMemoryStore(), Authorize: auth.Allow(alice.Identity()), VerifyProof: jwt.ProofVerifier(nil, ownURI),
	})
	require.NoError(t, err)
	defer server.Close()
	go func() { _ = server.Serve(ln) }()

	initiateAt := func(uri string, id acp.Identity) (*acp.Dialog, error) {
		client, err := acp.NewClient(websocket.New(&tls.Config{RootCAs: web.Pool()}), &acp.ClientOptions{Store: acp.NewMemoryStore(), Prover: alice.Prover()})
		require.NoError(t, err)
		t.Cleanup(func() { _ = client.Close() })
		return client.Initiate(newTimeoutContext(t), acp.Address{URI: uri, Agent: id}.String(), nil)
	}
	d, err := initiateAt(ownURI, agent.Identity())
	require.NoError(t, err, "the listener's key is the default IdentityKey")
	require.Equal(t, "hello", askText(t, d, "hello"))

	_, err = initiateAt(ownURI, auth.Generate().Identity())
	require.ErrorIs(t, err, acp.ErrIdentity)
	_, err = initiateAt(otherURI, agent.Identity())
	require.ErrorIs(t, err, acp.ErrIdentity, "a host that relays to the agent is not the agent")
	require.ErrorContains(t, err, "configured URIs")
}

// A relay that connects to the agent in its own name gets a signature, but not one for its client.
func TestServerProofIsForOneClient(t *testing.T) {
	web, agent, alice, relay := authtest.NewDomain(t, "web.example"), auth.Generate(), auth.Generate(), auth.Generate()
	h := startServer(t, echo, agent.TLS(), func(o *acp.ServerOptions, _ string) { o.Authorize = auth.Allow(alice.Identity(), relay.Identity()) })
	upstream := h.connectRaw(t, relay.TLS())
	ln, err := websocket.Listen("127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{web.WebCertificate("")}})
	require.NoError(t, err)
	defer ln.Close()
	address := acp.Address{URI: ln.Address("/travel").URI, Agent: agent.Identity()}

	conf := alice.TLS()
	conf.RootCAs = web.Pool()
	client, err := acp.NewClient(websocket.New(conf), &acp.ClientOptions{Store: acp.NewMemoryStore()})
	require.NoError(t, err)
	defer client.Close()
	ctx, result := newTimeoutContext(t), make(chan error, 1)
	go func() {
		_, err := client.Initiate(ctx, address.String(), nil)
		result <- err
	}()
	conn, err := ln.Accept(ctx)
	require.NoError(t, err)
	request := newRawClient(t, conn, address).receiveMessage()
	require.Equal(t, "IDENTIFY", request.Method)

	upstream.address = address
	require.Equal(t, 403, upstream.sendRequest(*request).Status)
	request.From = relay.Identity()
	response := upstream.sendRequest(*request)
	require.Equal(t, 200, response.Status)
	response.CSeq = request.CSeq
	require.NoError(t, conn.Send(acp.ControlChannel, response))
	err = <-result
	require.ErrorIs(t, err, acp.ErrIdentity)
	require.ErrorContains(t, err, "not signed by")
}

func TestProverBesideAnotherCertificateIsRefused(t *testing.T) {
	alice, other := auth.Generate(), auth.Generate()
	h := startServer(t, echo, auth.Generate().TLS(), func(o *acp.ServerOptions, uri string) {
		o.Authorize, o.VerifyProof = auth.Allow(alice.Identity(), other.Identity()), jwt.ProofVerifier(nil, uri)
	})
	_, err := newClient(t, alice.TLS(), acp.ClientOptions{Prover: other.Prover()}).Initiate(newTimeoutContext(t), h.address.String(), nil)
	require.ErrorIs(t, err, acp.ErrIdentity)
	require.ErrorContains(t, err, string(alice.Identity()))
	require.ErrorContains(t, err, string(other.Identity()))
}
