package auth_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/internal/authtest"
)

// An authFixture is a server with every check on, where Alice has a dialog with an asset and an answer under way.
// Mallory, from a federated domain, is allowed in too.
type authFixture struct {
	*testServer
	a, b    *authtest.Domain
	bundles *spiffebundle.Set
	tokens  *authtest.TokenService
	browser *auth.Key // allowed, and has no certificate

	id       acp.ADID
	input    acp.Entry
	asset    acp.Asset
	progress string // the Event-Cursor of the answer
	before   []any
}

func newAuthFixture(t *testing.T, hide bool) *authFixture {
	s := &authFixture{a: authtest.NewDomain(t, "a.example"), b: authtest.NewDomain(t, "b.example"), tokens: authtest.NewTokenService(t), browser: auth.Generate()}
	s.bundles = spiffebundle.NewSet(s.a.Bundle, s.b.Bundle)
	service := httptest.NewServer(s.tokens)
	t.Cleanup(service.Close)
	verify, err := jwt.TokenVerifier(jwt.Issuer{JWKS: service.URL + "/jwks", TrustDomain: "a.example"})
	require.NoError(t, err)
	blockingAgent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		_, _ = io.WriteString(t.Reply("text/plain"), "private thoughts")
		<-ctx.Done()
		return ctx.Err()
	})
	s.testServer = startServer(t, blockingAgent, s.newTLSConfig(s.a, agentID), func(o *acp.ServerOptions, uri string) {
		o.Authorize, o.HideDialogs = auth.Allow(aliceID, malloryID, s.browser.Identity()), hide
		o.VerifyToken, o.VerifyProof = verify, jwt.ProofVerifier(s.bundles, uri)
	})

	ctx := newTimeoutContext(t)
	d := s.initiateDialog(t, s.newTLSConfig(s.a, aliceID), acp.ClientOptions{Token: func(context.Context, acp.Address) (string, error) { return s.signToken(aliceID, nil), nil }})
	s.id = d.ID()
	s.asset, err = s.Dialog(s.id).Attach(ctx, strings.NewReader("private file"), acp.Asset{})
	require.NoError(t, err)
	s.input, err = d.Append(ctx, acp.Text("private question"))
	require.NoError(t, err)
	for event, err := range d.Events(ctx, 0) {
		require.NoError(t, err)
		if p, ok := event.(acp.Progress); ok {
			s.progress = p.Cursor
			break
		}
	}
	s.before = s.store.getSnapshot(t)
	return s
}

func (s *authFixture) newTLSConfig(d *authtest.Domain, id acp.Identity) *tls.Config {
	return spiffe.TLS(d.SVID(id, time.Hour), s.bundles)
}

func (s *authFixture) signToken(workload acp.Identity, changes authtest.Claims) string {
	return s.tokens.Sign("txntoken+jwt", authtest.TransactionClaims(workload, "a.example").With(changes))
}

func getBearerFields(token string) []string {
	return []string{"Authorization", strings.TrimSpace("Bearer " + token)}
}

// buildRequests returns one of each kind for Alice's dialog, in an order in which she could make them all.
func (s *authFixture) buildRequests(from acp.Identity) []acp.Message {
	request := func(method string, entry acp.Entry, fields ...acp.Field) acp.Message {
		return acp.Message{Method: method, ADID: s.id, From: from, Entry: entry, Fields: fields}
	}
	next := acp.Entry{Seq: s.input.Seq + 1, Prev: s.input.Hash, Type: acp.Meta, Author: from, Timestamp: s.input.Timestamp, Cursor: "c", ContentType: "text/plain", Body: []byte("note")}
	next.Hash = next.Sum()
	resume, probe := request("RESUME", acp.Entry{}), request("PROBE", acp.Entry{}, acp.Field{Name: "Proof", Value: "0=" + acp.Digest{}.String()})
	resume.HasTail, probe.HasTail, probe.Tail = true, true, s.input.Position()
	ref, offset := acp.Field{Name: "Asset-Ref", Value: s.asset.Ref.String()}, acp.Field{Name: "Offset", Value: "0"}
	return []acp.Message{
		resume, probe,
		{Method: "APPEND", ADID: s.id, Entry: next},
		request("RETRIEVE", acp.Entry{}, ref),
		request("RETRIEVE", acp.Entry{}, ref, offset),
		request("RETRIEVE", acp.Entry{}, acp.Field{Name: "Asset-Ref", Value: s.input.Hash.String()}, acp.Field{Name: "Asset-Size", Value: "9"}),
		request("RETRIEVE", acp.Entry{Cursor: s.progress}, offset),
		request("CHECKPOINT", acp.Entry{}),
		request("CANCEL", acp.Entry{Target: s.input.Seq}),
		request("SUSPEND", acp.Entry{}),
		request("TERMINATE", acp.Entry{}),
		request("DELETE", acp.Entry{}),
	}
}

// requireRefusal checks an answer's status and cause, and that nothing was revealed or stored.
func (s *authFixture) requireRefusal(t *testing.T, c *rawClient, answer *acp.Message, status int, cause string) {
	t.Helper()
	reason := answer.Get("Reason")
	require.Equal(t, status, answer.Status, "%s: %s", answer.CSeq.Method, reason)
	require.Contains(t, reason, cause)
	require.NotContains(t, reason, tokenPrefix, "a token")
	rest := *answer
	rest.Fields = slices.DeleteFunc(slices.Clone(rest.Fields), func(f acp.Field) bool { return f.Name == "Reason" || f.Name == "Challenge" })
	require.Empty(t, rest.Fields)
	require.Equal(t, acp.Message{Status: status, CSeq: answer.CSeq, ADID: answer.ADID, Fields: rest.Fields}, rest)
	require.Zero(t, c.received.Load())
	require.Equal(t, s.before, s.store.getSnapshot(t))
}

func TestRefusals(t *testing.T) {
	s := newAuthFixture(t, false)
	const unauthorizedID acp.Identity = "spiffe://b.example/unauthorized"
	alice, mallory := s.newTLSConfig(s.a, aliceID), s.newTLSConfig(s.b, malloryID)
	claims := authtest.TransactionClaims(aliceID, "a.example")
	for name, c := range map[string]struct {
		conf   *tls.Config
		from   acp.Identity
		token  string
		status int
		cause  string
	}{
		"forged From or Author":       {mallory, aliceID, s.signToken(malloryID, nil), 403, "is not the identity of this connection"},
		"forged, with a stolen token": {mallory, aliceID, s.signToken(aliceID, nil), 403, "is not the identity of this connection"},
		"another's dialog":            {mallory, malloryID, s.signToken(malloryID, nil), 403, "another principal"},
		"an unknown sender":           {s.newTLSConfig(s.b, unauthorizedID), unauthorizedID, s.signToken(unauthorizedID, nil), 404, "does not know the identity"},
		"no certificate":              {spiffe.Trust(nil, s.bundles), aliceID, s.signToken(aliceID, nil), 401, "not authenticated"},
		"no token":                    {alice, aliceID, "", 401, "needs a bearer token"},
		"token: audience":             {alice, aliceID, s.signToken(aliceID, authtest.Claims{"aud": "b.example"}), 401, "audience"},
		"token: type":                 {alice, aliceID, s.tokens.Sign("wit+jwt", claims), 401, "type"},
		"token: algorithm":            {alice, aliceID, authtest.Sign(t, jose.HS256, make([]byte, 32), "txntoken+jwt", claims), 401, "algorithm"},
		"token: issuer":               {alice, aliceID, authtest.NewTokenService(t).Sign("txntoken+jwt", claims), 401, "signature"},
		"token: workload":             {alice, aliceID, s.signToken(malloryID, authtest.Claims{"sub": aliceID}), 403, "the token is not for"},
		"token: no expiry":            {alice, aliceID, s.signToken(aliceID, authtest.Claims{"exp": nil}), 401, "no expiry"},
		"token: expired":              {alice, aliceID, s.signToken(aliceID, authtest.Claims{"exp": 1}), 401, "expired"},
	} {
		t.Run(name, func(t *testing.T) {
			client, requests := s.connectRaw(t, c.conf), s.buildRequests(c.from)
			if c.from != malloryID { // she may do these
				requests = append(requests, newInitiateRequest(c.from), acp.Message{Method: "LIST", From: c.from})
			}
			for _, m := range requests {
				s.requireRefusal(t, client, client.sendRequest(m, getBearerFields(c.token)...), c.status, c.cause)
			}
		})
	}

	t.Run("another's dialog, by other ways", func(t *testing.T) {
		c, token := s.connectRaw(t, mallory), getBearerFields(s.signToken(malloryID, nil))
		require.Empty(t, c.sendRequest(acp.Message{Method: "LIST", From: malloryID}, token...).Body)
		// The write ends only when the server has refused or taken the stream.
		content := make([]byte, 32<<20)
		stream, err := c.OpenAsset(newTimeoutContext(t), s.id, 1)
		require.NoError(t, err)
		fmt.Fprintf(stream, "ADID: %s\r\nAsset-Ref: %s\r\nAsset-Size: %d\r\nOffset: 0\r\n\r\n", s.id, s.asset.Ref, len(content))
		_, err = stream.Write(content)
		require.Error(t, err)
		again := newInitiateRequest(malloryID)
		again.ADID = s.id
		s.requireRefusal(t, c, c.sendRequest(again, token...), 409, "in use")
	})

	t.Run("certificates", func(t *testing.T) {
		resuming := s.newTLSConfig(s.b, malloryID)
		resuming.ClientSessionCache = tls.NewLRUClientSessionCache(1)
		var resumed atomic.Bool
		resuming.VerifyConnection = func(state tls.ConnectionState) error { resumed.Store(state.DidResume); return nil }
		for tries := 0; !resumed.Load(); tries++ { // the response can arrive before the session ticket
			require.Less(t, tries, 20)
			s.connectRaw(t, resuming).sendRequest(acp.Message{Method: "LIST", From: malloryID})
		}
		s.b.Bundle.RemoveX509Authority(s.b.Root)
		defer s.b.Bundle.AddX509Authority(s.b.Root)
		for name, conf := range map[string]*tls.Config{
			"expired":                     spiffe.TLS(s.a.SVID(aliceID, -time.Minute), s.bundles),
			"foreign":                     s.newTLSConfig(authtest.NewDomain(t, "a.example"), aliceID),
			"pathless":                    s.newTLSConfig(s.a, "spiffe://a.example"),
			"resumed, and now distrusted": resuming,
		} {
			_, err := s.dialRaw(t, conf)
			require.ErrorContains(t, err, "bad certificate", name)
		}
		require.Equal(t, s.before, s.store.getSnapshot(t))
	})

	t.Run("proofs", func(t *testing.T) {
		from, token := s.browser.Identity(), s.signToken(s.browser.Identity(), nil)
		list := acp.Message{Method: "LIST", From: from}
		challenged := func() (*rawClient, acp.Challenge) {
			c := s.connectRaw(t, spiffe.Trust(nil, s.bundles))
			return c, acp.Challenge{From: from, Agent: agentID, URI: s.address.URI, Nonce: c.sendRequest(list, getBearerFields(token)...).Get("Challenge"), Token: token}
		}
		prove := func(c acp.Challenge) []string {
			p, err := s.browser.Prover().Prove(t.Context(), c)
			require.NoError(t, err)
			return append(getProofFields(p), getBearerFields(token)...)
		}
		c, challenge := challenged()
		recorded := prove(challenge)
		require.Equal(t, 200, c.sendRequest(list, recorded...).Status)
		s.requireRefusal(t, c, c.sendRequest(newInitiateRequest(from), recorded...), 401, "no open Challenge")
		c, _ = challenged()
		s.requireRefusal(t, c, c.sendRequest(newInitiateRequest(from), recorded...), 401, "nonce")

		// Another server gives our challenge to its own client, and passes the proof on.
		c, challenge = challenged()
		challenge.URI = "https://other.example/travel"
		s.requireRefusal(t, c, c.sendRequest(newInitiateRequest(from), prove(challenge)...), 401, "audience")
		c, challenge = challenged()
		challenge.URI, c.address.URI = "https://other.example/travel", "https://other.example/travel"
		s.requireRefusal(t, c, c.sendRequest(newInitiateRequest(from), prove(challenge)...), 401, "configured URIs")
		c, challenge = challenged()
		challenge.Agent = malloryID
		s.requireRefusal(t, c, c.sendRequest(newInitiateRequest(from), prove(challenge)...), 401, "another identity")
	})

	t.Run("the same requests work for the owner", func(t *testing.T) {
		c := s.connectRaw(t, alice)
		for _, m := range s.buildRequests(aliceID) {
			answer := c.sendRequest(m, getBearerFields(s.signToken(aliceID, nil))...)
			require.Less(t, answer.Status, 300, "%s: %s", m.Method, answer.Get("Reason"))
		}
		authtest.WaitUntil(t, func() bool { return c.received.Load() > 0 })
	})
	require.Contains(t, s.store.getWrittenText(), "private question")
	require.NotContains(t, s.store.getWrittenText(), tokenPrefix, "a token was stored or logged")
}

func TestHiddenDialogsLookLikeNone(t *testing.T) {
	s := newAuthFixture(t, true)
	c, token := s.connectRaw(t, s.newTLSConfig(s.b, malloryID)), getBearerFields(s.signToken(malloryID, nil))
	for _, m := range s.buildRequests(malloryID) {
		answer := c.sendRequest(m, token...)
		m.ADID = acp.NewADID()
		s.requireRefusal(t, c, answer, 404, c.sendRequest(m, token...).Get("Reason"))
	}
}
