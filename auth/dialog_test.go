package auth_test

import (
	"bytes"
	"context"
	"crypto"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/internal/authtest"
)

// shortLifetime is for credentials that expire during a test. They are cut to whole seconds.
const shortLifetime = 3 * time.Second

type svidFunc func() *x509svid.SVID

func (f svidFunc) GetX509SVID() (*x509svid.SVID, error) { return f(), nil }

func TestCredentialsExpireUnnoticed(t *testing.T) {
	t.Parallel()
	for _, expiring := range []string{"client's SVID", "server's SVID", "client's WIT"} {
		t.Run(expiring, func(t *testing.T) {
			t.Parallel()
			a := authtest.NewDomain(t, "a.example")
			svid := func(id acp.Identity, short bool) *tls.Config {
				lifetime := map[bool]time.Duration{true: shortLifetime, false: time.Hour}[short]
				return spiffe.TLS(svidFunc(func() *x509svid.SVID { return a.SVID(id, lifetime) }), a.Bundle)
			}
			h := startServer(t, echo, svid(agentID, expiring == "server's SVID"), func(o *acp.ServerOptions, uri string) {
				o.Authorize, o.VerifyProof = auth.Allow(aliceID), jwt.ProofVerifier(a.Bundle, uri)
			})
			var authentications atomic.Int32
			conf, opts := svid(aliceID, expiring == "client's SVID"), acp.ClientOptions{}
			conf.VerifyConnection = func(tls.ConnectionState) error { authentications.Add(1); return nil }
			if key := authtest.NewKey(t); expiring == "client's WIT" {
				conf = spiffe.Trust(nil, a.Bundle)
				opts.Prover = jwt.WITProver(aliceID, func(context.Context) (string, crypto.Signer, error) {
					authentications.Add(1)
					return a.WIT(aliceID, key, shortLifetime, nil), key, nil
				})
			}
			d, ctx := h.initiateDialog(t, conf, opts), newTimeoutContext(t)

			// Across one expiry the principal keeps asking.
			var asked []string
			for authentications.Load() < 2 {
				require.NoError(t, ctx.Err())
				asked = append(asked, fmt.Sprint(len(asked)))
				require.Equal(t, asked[len(asked)-1], askText(t, d, asked[len(asked)-1]))
				time.Sleep(10 * time.Millisecond) // only to leave the processor to others
			}
			// Across the next she only listens.
			authtest.WaitUntil(t, func() bool { return authentications.Load() > 2 })
			reminder, err := h.Dialog(d.ID()).Append(ctx, acp.Text("reminder"))
			require.NoError(t, err)
			var inputs []string
			for event, err := range d.Events(ctx, 0) {
				require.NoError(t, err)
				if e, ok := event.(acp.Entry); ok && e.Type == acp.Input {
					inputs = append(inputs, string(e.Body))
				} else if ok && e.Hash == reminder.Hash {
					break
				}
			}
			require.Equal(t, asked, inputs)
		})
	}
}

func TestDeliveryStopsAtExpiry(t *testing.T) {
	t.Parallel()
	a := authtest.NewDomain(t, "a.example")
	h := startServer(t, echo, spiffe.TLS(a.SVID(agentID, time.Hour), a.Bundle), func(o *acp.ServerOptions, _ string) { o.Authorize = auth.Allow(aliceID) })
	longLivedConfig, m := spiffe.TLS(a.SVID(aliceID, time.Hour), a.Bundle), newInitiateRequest(aliceID)
	controlClient := h.connectRaw(t, longLivedConfig)
	c := h.connectRaw(t, spiffe.TLS(a.SVID(aliceID, 2*shortLifetime), a.Bundle))
	require.Equal(t, 200, c.sendRequest(m).Status)
	resume := acp.Message{Method: "RESUME", ADID: m.ADID, From: aliceID, HasTail: true}
	require.Equal(t, 200, controlClient.sendRequest(resume).Status)

	require.Equal(t, "SUSPEND", c.receiveMessage().Method)
	_, err := h.Dialog(m.ADID).Append(newTimeoutContext(t), acp.Text("too late"))
	require.NoError(t, err)
	authtest.WaitUntil(t, func() bool { return controlClient.received.Load() > 0 })
	answer := c.sendRequest(resume)
	require.Equal(t, 401, answer.Status)
	require.Contains(t, answer.Get("Reason"), "expired")
	require.Zero(t, c.received.Load())
}

func TestExchangedTokenReachesTheTurn(t *testing.T) {
	agent, alice := auth.Generate(), auth.Generate()
	service := httptest.NewTLSServer(authtest.NewTokenService(t))
	defer service.Close()
	verify, err := jwt.TokenVerifier(jwt.Issuer{JWKS: service.URL + "/jwks", Client: service.Client(), Name: authtest.IssuerName, Audience: string(agent.Identity())})
	require.NoError(t, err)
	h := startServer(t, acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		_, err := fmt.Fprint(t.Reply("text/plain"), t.Grant.Subject, " may ", t.Grant.Scope)
		return err
	}), agent.TLS(), func(o *acp.ServerOptions, uri string) {
		o.VerifyToken, o.VerifyProof, o.Signatures = verify, jwt.ProofVerifier(nil, uri), agent.Signatures()
		o.Authorize = func(_ context.Context, r acp.Request) error {
			if r.Grant.Scope != "book" {
				return fmt.Errorf("%s may not book", r.Grant.Subject)
			}
			return nil
		}
	})
	store := newRecordingStore()
	options := func(subject, scope string) acp.ClientOptions {
		tokens, err := jwt.Exchange{
			Endpoint: service.URL + "/token", Client: service.Client(), ClientID: string(alice.Identity()), ClientSecret: authtest.ClientSecret,
			Subject: oauth2.StaticTokenSource(&oauth2.Token{AccessToken: subject}), Scope: scope,
		}.TokenSource()
		require.NoError(t, err)
		return acp.ClientOptions{Store: store, Logger: store.newLogger(), Prover: alice.Prover(), Token: tokens, Signatures: alice.Signatures()}
	}
	for cause, opts := range map[string]acp.ClientOptions{
		"user-7 may not book": options(authtest.SubjectToken, "look"),
		"invalid_request":     options(authtest.SubjectToken+"-wrong", "book"),
	} {
		client := newClient(t, nil, opts)
		d, err := client.Compose(t.Context(), h.address.String(), nil)
		require.NoError(t, err)
		// A call would wait 30 s for a better token; a StateChange has the cause at once.
		for event, err := range d.Events(newTimeoutContext(t), 0) {
			require.NoError(t, err)
			if change, ok := event.(acp.StateChange); ok && change.Err != nil {
				require.ErrorContains(t, change.Err, cause)
				fmt.Fprint(store, change.Err)
				break
			}
		}
		require.NoError(t, client.Close())
	}
	require.Equal(t, "user-7 may book", askText(t, h.initiateDialog(t, nil, options(authtest.SubjectToken, "book")), "who am I?"))

	secrets := []string{tokenPrefix, authtest.SubjectToken, authtest.ClientSecret}
	for _, key := range []*auth.Key{agent, alice} {
		seed := key.TLS().Certificates[0].PrivateKey.(ed25519.PrivateKey).Seed()
		secrets = append(secrets, string(seed), strings.Split(string(key.PEM()), "\n")[1])
	}
	for _, written := range []string{store.getWrittenText(), h.store.getWrittenText()} {
		require.Contains(t, written, "who am I?")
		for _, secret := range secrets {
			require.NotContains(t, written, secret)
		}
	}
}

func TestWebPKIServer(t *testing.T) {
	web, alice := authtest.NewDomain(t, "web.example"), auth.Generate()
	h := startServer(t, echo, &tls.Config{Certificates: []tls.Certificate{web.WebCertificate("")}}, func(o *acp.ServerOptions, _ string) {
		o.Identity, o.Authorize = agentID, auth.Allow(alice.Identity())
	})
	h.address.Agent = agentID
	conf := alice.TLS()
	conf.RootCAs = x509.NewCertPool()
	_, err := newClient(t, conf, acp.ClientOptions{}).Initiate(newTimeoutContext(t), h.address.String(), nil)
	require.ErrorIs(t, err, acp.ErrIdentity)
	conf = alice.TLS()
	conf.RootCAs = web.Pool()
	require.Equal(t, "hello", askText(t, h.initiateDialog(t, conf, acp.ClientOptions{TrustOrigin: true}), "hello"))
}

func TestSignedHistory(t *testing.T) {
	a, agent, alice := authtest.NewDomain(t, "a.example"), auth.Generate(), auth.Generate()
	checks := acp.Signatures{Keys: auth.Signers{agentID: {agent.Identity()}}.Keys, Require: true}
	h := startServer(t, echo, spiffe.TLS(a.SVID(agentID, time.Hour), a.Bundle), func(o *acp.ServerOptions, _ string) {
		o.Authorize, o.Signatures = auth.Allow(alice.Identity()), checks
		o.Signatures.Signer = agent
	})
	conf, signing := spiffe.Trust(alice.TLS(), a.Bundle), checks
	for _, signing.Signer = range []crypto.Signer{nil, auth.Generate()} {
		_, err := h.initiateDialog(t, conf, acp.ClientOptions{Signatures: signing}).Ask(newTimeoutContext(t), acp.Text("pay 10"))
		require.ErrorContains(t, err, "signature")
	}
	signing.Signer = alice
	d := h.initiateDialog(t, conf, acp.ClientOptions{Signatures: signing})
	askText(t, d, "pay 10")
	var transcript bytes.Buffer
	require.NoError(t, acp.WriteTranscript(t.Context(), &transcript, h.store, d.ID()))
	found, err := acp.VerifyTranscript(&transcript, checks)
	require.NoError(t, err)
	require.EqualValues(t, 2, found.Signed)

	var rewritten []byte
	log := acp.NewLog(d.ID())
	for e, err := range d.History(t.Context(), acp.Range{}) {
		require.NoError(t, err)
		signature := e.Signature
		e.Body = []byte("pay 99")
		e = log.Next(e)
		e.Signature = signature
		require.NoError(t, log.Append(e))
		rewritten, err = (&acp.Message{Method: "APPEND", URI: h.address.URI, ADID: d.ID(), Entry: e}).AppendBinary(rewritten)
		require.NoError(t, err)
	}
	_, err = acp.VerifyTranscript(bytes.NewReader(rewritten), acp.Signatures{})
	require.NoError(t, err, "the digests alone hold")
	_, err = acp.VerifyTranscript(bytes.NewReader(rewritten), checks)
	require.ErrorContains(t, err, "its signature is not its author's")
}
