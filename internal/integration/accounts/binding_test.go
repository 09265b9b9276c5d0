package accounts

import (
	"context"
	"crypto"
	"encoding/base64"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/auth/oidc"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/relay"
	"github.com/acp/acp/binding/stream"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/internal/oidctest"
)

// An endpoint is a listener on loopback, and the way to it.
type endpoint struct {
	listener   acp.Listener
	address    acp.Address
	newBinding func(device *auth.Key) acp.Binding
}

var listeners = map[string]func(t *testing.T, key *auth.Key) endpoint{
	"WebTransport": func(t *testing.T, key *auth.Key) endpoint {
		ln, err := webtransport.Listen("127.0.0.1:0", key.TLS())
		require.NoError(t, err)
		return endpoint{ln, ln.Address("/agent"), func(device *auth.Key) acp.Binding { return webtransport.New(device.TLS()) }}
	},
	"WebSocket": func(t *testing.T, key *auth.Key) endpoint {
		ln, err := websocket.Listen("127.0.0.1:0", key.TLS())
		require.NoError(t, err)
		return endpoint{ln, ln.Address("/agent"), func(device *auth.Key) acp.Binding { return websocket.New(device.TLS()) }}
	},
	"stream": func(t *testing.T, key *auth.Key) endpoint {
		ln, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		dial := func(ctx context.Context, _ acp.Address) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", ln.Addr().String())
		}
		address := acp.Address{URI: "https://" + ln.Addr().String() + "/agent", Agent: key.Identity()}
		return endpoint{stream.Listen(ln, stream.ServerTLS(key.TLS())), address, func(device *auth.Key) acp.Binding { return stream.ClientTLS(device.TLS(), dial) }}
	},
	"MoQ": func(t *testing.T, key *auth.Key) endpoint {
		ln, err := moq.Listen("127.0.0.1:0", key.TLS())
		require.NoError(t, err)
		return endpoint{ln, ln.Address("/agent"), func(device *auth.Key) acp.Binding { return moq.New(device.TLS()) }}
	},
	"MoQ relay": func(t *testing.T, key *auth.Key) endpoint {
		address := acp.Address{URI: "https://agent.invalid/agent", Agent: key.Identity()}
		r, err := relay.Listen("127.0.0.1:0", auth.Generate().TLS(), &relay.Options{Agents: []acp.Address{address}, Authorize: allowAll})
		require.NoError(t, err)
		t.Cleanup(func() { _ = r.Close() })
		ln, err := moq.ListenAtRelay(r.Address(), address, key.TLS())
		require.NoError(t, err)
		return endpoint{ln, address, func(device *auth.Key) acp.Binding { return moq.New(device.TLS(), moq.ThroughRelay(r.Address())) }}
	},
}

// An oidcFixture is a server for the accounts of a provider. Alice has a dialog there, with an asset and a turn in progress.
type oidcFixture struct {
	*testing.T
	endpoint
	provider *oidctest.Provider
	server   *acp.Server
	store    acp.Store

	device         *auth.Key // on which Alice has begun the dialog
	dialog         *acp.Dialog
	input          acp.Entry
	asset          acp.Asset
	progressCursor string
}

func newOIDCFixture(t *testing.T, provider *oidctest.Provider, bindingName string) *oidcFixture {
	ctx := newTimeoutContext(t)
	f := &oidcFixture{T: t, endpoint: listeners[bindingName](t, auth.Generate()), provider: provider, store: acp.NewMemoryStore(), device: auth.Generate()}
	verify, err := oidc.TokenVerifier(ctx, oidc.Issuer{URL: provider.Issuer, Audience: provider.Audience})
	require.NoError(t, err)
	f.server = startServer(t, acp.ServerOptions{
		Store: f.store, VerifyToken: verify, ResolveAccount: acp.TokenAccount, Authorize: auth.AllowAccounts, VerifyProof: jwt.ProofVerifier(nil, f.address.URI),
	}, f.listener)
	f.dialog = initiateDialog(t, f.newClient(f.device, f.signIn("alice")), f.address.String())
	f.asset, err = f.server.Dialog(f.dialog.ID()).Attach(ctx, strings.NewReader("private file"), acp.Asset{})
	require.NoError(t, err)
	f.input, err = f.dialog.Append(ctx, acp.Text(blockingInput))
	require.NoError(t, err)
	f.progressCursor = awaitEvent(t, f.dialog, func(acp.Progress) bool { return true }).Cursor
	return f
}

func (f *oidcFixture) signIn(subject string) string {
	token, err := f.provider.SignIn(subject)
	require.NoError(f, err)
	return token
}

func (f *oidcFixture) newClient(device *auth.Key, token string) *acp.Client {
	return newClient(f.T, f.newBinding(device), acp.ClientOptions{Prover: device.Prover(), Token: newFixedSource(token)})
}

// readStore returns all but the heads' own state, which changes by itself as leases are renewed.
func (f *oidcFixture) readStore() (all []any) {
	for _, head := range collectAll(f.T, f.store.List(f.Context(), acp.Filter{})) {
		all = append(all, head.ID, head.Owner, head.Size,
			collectAll(f.T, f.store.Records(f.Context(), head.ID, acp.Range{From: 1, To: 100})), collectAll(f.T, f.store.Items(f.Context(), head.ID, "")))
	}
	return all
}

// buildRequests returns one of each kind for Alice's dialog.
func (f *oidcFixture) buildRequests(from acp.Identity) []acp.Message {
	build := func(method string, entry acp.Entry, fields ...acp.Field) acp.Message {
		return acp.Message{Method: method, ADID: f.dialog.ID(), From: from, Entry: entry, Fields: fields}
	}
	next := acp.Entry{Seq: f.input.Seq + 1, Prev: f.input.Hash, Type: acp.Meta, Author: from, Timestamp: f.input.Timestamp, Cursor: "c", ContentType: "text/plain"}
	next.Hash = next.Sum()
	extensions := acp.Field{Name: "Extensions", Value: "accounts"}
	resume, probe := build("RESUME", acp.Entry{}, extensions), build("PROBE", acp.Entry{}, extensions, acp.Field{Name: "Proof", Value: "0=" + acp.Digest{}.String()})
	resume.HasTail, probe.HasTail, probe.Tail = true, true, f.input.Position()
	ref, offset := acp.Field{Name: "Asset-Ref", Value: f.asset.Ref.String()}, acp.Field{Name: "Offset", Value: "0"}
	return []acp.Message{
		resume, probe,
		{Method: "APPEND", ADID: f.dialog.ID(), Entry: next},
		build("RETRIEVE", acp.Entry{}, ref),
		build("RETRIEVE", acp.Entry{}, ref, offset),
		build("RETRIEVE", acp.Entry{}, acp.Field{Name: "Asset-Ref", Value: f.input.Hash.String()}, acp.Field{Name: "Asset-Size", Value: "9"}),
		build("RETRIEVE", acp.Entry{Cursor: f.progressCursor}, offset),
		build("CHECKPOINT", acp.Entry{}),
		build("CANCEL", acp.Entry{Target: f.input.Seq}),
		build("SUSPEND", acp.Entry{}),
		build("TERMINATE", acp.Entry{}),
		build("DELETE", acp.Entry{}),
	}
}

// A rawClient sends one message at a time, as our own client never would.
type rawClient struct {
	acp.Conn
	f             *oidcFixture
	device        *auth.Key
	cseq          uint64
	responses     chan *acp.Message
	receivedCount atomic.Int32 // of entries, datagrams and assets
}

func (f *oidcFixture) connectRaw(device *auth.Key) *rawClient {
	conn, err := f.newBinding(device).Dial(newTimeoutContext(f.T), f.address)
	require.NoError(f, err)
	c := &rawClient{Conn: conn, f: f, device: device, responses: make(chan *acp.Message, 16)}
	go func() { _ = conn.Receive(c) }()
	f.Cleanup(func() { _ = conn.Close() })
	return c
}

func (c *rawClient) Message(_ acp.Channel, m *acp.Message) {
	if m.Method == "" {
		c.responses <- new(*m)
	} else {
		c.receivedCount.Add(1)
	}
}

func (c *rawClient) Malformed(acp.Channel, *acp.MessageError) { c.receivedCount.Add(1) }
func (c *rawClient) Arriving()                                {}
func (c *rawClient) Datagram([]byte)                          { c.receivedCount.Add(1) }
func (c *rawClient) Asset(stream io.ReadCloser)               { c.receivedCount.Add(1); _ = stream.Close() }
func (c *rawClient) MaxBody() int                             { return acp.DefaultMaxBody }

// sendRequest returns the response to m, and authenticates in band if it must.
func (c *rawClient) sendRequest(m acp.Message, token string) *acp.Message {
	c.cseq++
	m.URI, m.CSeq, m.Fields = c.f.address.URI, acp.CSeq{Number: c.cseq, Method: m.Method}, slices.Clone(m.Fields)
	m.Set("Authorization", strings.TrimSpace("Bearer "+token))
	channel := acp.ControlChannel
	if m.Method == "APPEND" {
		channel = acp.LogChannel
	}
	require.NoError(c.f, c.Send(channel, &m))
	select {
	case response := <-c.responses:
		if response.Get("Challenge") == "" || m.Get("Workload-Proof-Token") != "" {
			return response
		}
		proof, err := c.device.Prover().Prove(c.f.Context(), acp.Challenge{From: m.From, Agent: c.f.address.Agent, URI: m.URI, Nonce: response.Get("Challenge"), Token: token})
		require.NoError(c.f, err)
		m.Set("Workload-Proof-Token", proof.ProofToken)
		return c.sendRequest(m, token)
	case <-newTimeoutContext(c.f.T).Done():
		require.FailNow(c.f, "no response", m.Method)
		return nil
	}
}

// requireRefusal checks the status and the cause of the response to m, and that it reveals nothing else.
func (c *rawClient) requireRefusal(m acp.Message, token string, status int, cause string) {
	c.f.Helper()
	response := c.sendRequest(m, token)
	reason := response.Get("Reason")
	require.Equal(c.f, &acp.Message{Status: status, CSeq: response.CSeq, ADID: m.ADID, Fields: []acp.Field{{Name: "Reason", Value: reason}}}, response)
	require.Contains(c.f, reason, cause)
	require.NotContains(c.f, reason, "eyJ", "a token")
	require.Zero(c.f, c.receivedCount.Load())
}

func TestEveryBindingOpensADialogToItsAccountAlone(t *testing.T) {
	t.Parallel()
	provider := oidctest.StartForTest(t)
	for name := range listeners {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, ctx := newOIDCFixture(t, provider, name), newTimeoutContext(t)
			before, tokenOfBob := f.readStore(), f.signIn("bob")
			var refused []*rawClient
			for _, device := range []*auth.Key{auth.Generate(), f.device} { // Bob may sign in on Alice's device
				c := f.connectRaw(device)
				for _, m := range f.buildRequests(device.Identity()) {
					if m.Method == "APPEND" && strings.HasPrefix(name, "MoQ") {
						continue // it has no track until the dialog is attached
					}
					c.requireRefusal(m, tokenOfBob, acp.StatusForbidden, "another principal")
				}
				require.Empty(t, collectIDs(t, f.newClient(device, tokenOfBob).Discover(ctx, f.address.String())))
				refused = append(refused, c)
			}
			require.Equal(t, before, f.readStore())

			second := resumeDialog(t, f.newClient(auth.Generate(), f.signIn("alice")), f.address.String(), f.dialog.ID())
			awaitEvent(t, second, func(p acp.Progress) bool { return p.Cursor == f.progressCursor })
			asset, err := second.OpenAsset(ctx, f.asset)
			require.NoError(t, err)
			content, err := io.ReadAll(asset)
			require.NoError(t, errors.Join(err, asset.Close()))
			require.Equal(t, "private file", string(content))
			_, err = second.Cancel(ctx, f.input.Seq)
			require.NoError(t, err)
			require.Equal(t, "x for alice", askText(t, second, "x"))
			require.Equal(t, "y for alice", askText(t, f.dialog, "y"))
			for _, c := range refused {
				require.Zero(t, c.receivedCount.Load())
			}

			require.NoError(t, f.server.Disconnect(ctx, acp.Account{Issuer: provider.Issuer, Subject: "alice"}.Identity()))
			awaitEvent(t, second, func(change acp.StateChange) bool { return errors.Is(change.Err, acp.ErrUnauthenticated) })
			resumeDialog(t, f.newClient(f.device, f.signIn("alice")), f.address.String(), f.dialog.ID())
		})
	}
}

func TestBadTokenIsRefusedWithTheCause(t *testing.T) {
	t.Parallel()
	f, foreign := newOIDCFixture(t, oidctest.StartForTest(t), "WebSocket"), oidctest.StartForTest(t)
	type claims = map[string]any
	sign := func(provider *oidctest.Provider, changes claims) string {
		token, err := provider.SignToken("alice", changes)
		require.NoError(t, err)
		return token
	}
	formatJWK := func(key *auth.Key) *jose.JSONWebKey { return &jose.JSONWebKey{Key: key.Public()} }
	computeThumbprint := func(key *auth.Key) string {
		digest, err := formatJWK(key).Thumbprint(crypto.SHA256)
		require.NoError(t, err)
		return base64.RawURLEncoding.EncodeToString(digest)
	}
	device := auth.Generate()
	c, before := f.connectRaw(device), f.readStore()
	requests := f.buildRequests(device.Identity())
	initiate := acp.Message{Method: "INITIATE", ADID: acp.NewADID(), From: device.Identity(), To: f.address.Agent, Fields: requests[0].Fields}
	for token, cause := range map[string]string{
		"":                 "needs a bearer token",
		"opaque":           "not a signed JWT",
		sign(foreign, nil): "no issuer of that name",
		sign(foreign, claims{"iss": f.provider.Issuer}):                             "signature is not by a key of its issuer",
		sign(f.provider, claims{"exp": time.Now().Unix() - 1}):                      "expired",
		sign(f.provider, claims{"nbf": time.Now().Unix() + 3600}):                   "not valid yet",
		sign(f.provider, claims{"aud": "another-service"}):                          "audience",
		sign(f.provider, claims{"sub": nil}):                                        "no sub claim",
		sign(f.provider, claims{"iat": nil}):                                        "no iat claim",
		sign(f.provider, claims{"at_hash": "x"}):                                    "ID token",
		sign(f.provider, claims{"cnf": claims{"jkt": computeThumbprint(f.device)}}): "another key",
		sign(f.provider, claims{"cnf": claims{"jwk": formatJWK(f.device)}}):         "another key",
		sign(f.provider, claims{"cnf": claims{"x5t#S256": "x"}}):                    "cannot check another binding",
		sign(f.provider, claims{"cnf": claims{}}):                                   "cannot check another binding",
		sign(f.provider, claims{"cnf": "x"}):                                        "malformed",
	} {
		for _, m := range append(requests, initiate, acp.Message{Method: "LIST", From: device.Identity()}) {
			c.requireRefusal(m, token, acp.StatusUnauthenticated, cause)
		}
	}
	for _, m := range []acp.Message{initiate, requests[0]} {
		m.Fields = nil
		c.requireRefusal(m, f.signIn("alice"), acp.StatusBadRequest, `needs the extension "accounts"`)
	}
	require.Equal(t, before, f.readStore())

	for _, confirmation := range []claims{{"jkt": computeThumbprint(device)}, {"jwk": formatJWK(device)}} {
		resumeDialog(t, f.newClient(device, sign(f.provider, claims{"cnf": confirmation})), f.address.String(), f.dialog.ID())
	}
}
