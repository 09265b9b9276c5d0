package acp

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/fingerprint"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/reconnect"
	"github.com/acp/acp/internal/signature"
	"github.com/acp/acp/internal/succession"
	"github.com/acp/acp/internal/syntax"
)

// maxClientTransfers is how many assets a client moves at once on a connection, well within what a server allows.
const maxClientTransfers = 8

// A clientConn is a connection to a server, as the client sees it.
type clientConn struct {
	connection
	client    *Client
	link      *link
	endpoints Endpoints

	controlQueue, logQueue mailbox.Outbox[*clientRequest]
	userQueues             mailbox.KeyedQueues[string, *clientRequest] // wait for a token, so that a slow one delays no other user
	largeWrites            *semaphore.Weighted
	answeredChallenge      string // the last one; belongs to controlQueue
	authMode               atomic.Int32

	lastControlReceiveTime clock.AtomicTime
	windowBytes            atomic.Int64 // of entries that wait for earlier ones

	exchanges exchangeTable
}

// An exchangeTable has the outstanding requests that belong to no dialog.
type exchangeTable struct {
	lastCSeq  atomic.Uint64
	responses sync.Map // from a CSeq number to its chan *Message
}

// How the server authenticates the client. Only its first responses show that: a proxy may hide the certificate.
const (
	authUnknown int32 = iota
	authByCertificate
	authInBand
)

// A clientRequest is a message that the client sends.
type clientRequest struct {
	message    *Message
	challenge  string // to answer in it
	constraint tokenConstraint
	token      string // unless "", what the constraint has already yielded
	credit     credit // of the server's request, if this is a response
	startTime  time.Time
	writeTime  clock.AtomicTime
	// onResponse takes the response, or nil if there will be none.
	onResponse func(*Message)
}

func newClientConn(client *Client, l *link, conn Conn, endpoints Endpoints) *clientConn {
	c := &clientConn{client: client, link: l, endpoints: endpoints, largeWrites: semaphore.NewWeighted(maxLargeWriteBytes)}
	c.init(conn, &client.dialogs.Pool, maxClientTransfers)
	c.controlQueue.Init(c.pool, 0, func(requests []*clientRequest) { c.writeRequests(ControlChannel, requests...) })
	c.logQueue.Init(c.pool, 0, func(requests []*clientRequest) { c.writeRequests(LogChannel, requests...) })
	return c
}

var errServerExpired = errors.New("the server's credential has expired")

// serve handles the connection until it or ctx ends, and returns the cause.
func (c *clientConn) serve(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { c.close(ErrClosed) })()
	if !c.endpoints.Expires.IsZero() {
		defer time.AfterFunc(time.Until(c.endpoints.Expires), func() { c.close(errServerExpired) }).Stop()
	}
	return c.receiveAll(c)
}

const dialTimeout = 10 * time.Second

// A link keeps the connection to one address.
type link = reconnect.Link[Address, *clientConn]

// connect is reconnect.Host.Connect.
func (c *Client) connect(ctx context.Context, l *link) (wasDialed bool, cause error) {
	conn, cause := c.dial(ctx, l)
	if cause == nil {
		cause = conn.verifyAndServe(ctx)
	}
	c.logger.Debug("no connection", "uri", l.Address.URI, "cause", cause)
	return conn != nil, cause
}

// SetAwaiting implements reconnect.Conn.
func (c *clientConn) SetAwaiting(isAwaiting bool) {
	if observer, ok := c.conn.(AwaitObserver); ok {
		observer.SetAwaiting(isAwaiting)
	}
}

// verifyAndServe gives the dialogs a connection once the server is known to be the agent in the address, and returns why it ended.
func (c *clientConn) verifyAndServe(ctx context.Context) error {
	var verifying errgroup.Group
	verifying.Go(func() error {
		if c.endpoints.Peer == "" && !c.client.opts.TrustOrigin {
			if err := c.verifyServer(ctx); err != nil {
				c.close(err)
				return fmt.Errorf("acp: connecting to %s: %w", c.link.Address.URI, err)
			}
		}
		c.link.SetStatus(c, nil)
		return nil
	})
	cause := c.serve(ctx)
	return cmp.Or(verifying.Wait(), fmt.Errorf("acp: the connection to %s was lost: %w", c.link.Address.URI, cause))
}

func (c *Client) dial(ctx context.Context, l *link) (*clientConn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := c.binding.Dial(ctx, l.Address)
	if err != nil {
		return nil, fmt.Errorf("acp: connecting to %s: %w", l.Address.URI, err)
	}
	endpoints, prover := conn.Endpoints(), c.opts.Prover
	if endpoints.Local == "" && prover != nil {
		endpoints.Local = prover.Identity()
	}
	switch {
	case endpoints.Peer != "" && endpoints.Peer != l.Address.Agent && succession.Resolve(endpoints.PeerSuccession, l.Address.Agent) != endpoints.Peer:
		err = fmt.Errorf("%w: the server is %s, not %s", ErrIdentity, endpoints.Peer, l.Address.Agent)
	case prover != nil && prover.Identity() != endpoints.Local:
		err = fmt.Errorf("%w: ClientOptions.Prover is %s, but the client certificate is %s", ErrIdentity, prover.Identity(), endpoints.Local)
	case endpoints.Local == "":
		err = fmt.Errorf("%w: the client has no identity: give the binding a certificate, or set ClientOptions.Prover", ErrIdentity)
	default:
		return newClientConn(c, l, conn, endpoints), nil
	}
	conn.Close()
	return nil, err
}

// roundTrip sends a request that belongs to no dialog, with a user's token, and retries until it succeeds or is refused for good.
func (c *Client) roundTrip(ctx context.Context, l *link, m *Message, user string) (*Message, error) {
	l.AddAwaiting(1)
	defer l.AddAwaiting(-1)
	var cause error
	for retry := (backoff.Backoff{}); ; {
		conn, changed, err := l.WatchStatus()
		if conn != nil {
			var response *Message
			if response, err = conn.roundTrip(ctx, *m, user); err == nil {
				return response, nil
			}
		}
		if c.isPermanent(err, &retry) || errors.Is(err, ErrIdentity) {
			return nil, err
		}
		var retryDue <-chan time.Time
		if conn != nil {
			retry.Fail()
			retryDue = time.After(time.Until(retry.GetRetryTime()))
		}
		if ctx.Err() == nil {
			cause = err
		}
		select {
		case <-changed:
		case <-retryDue:
		case <-c.ctx.Done():
			return nil, ErrClosed
		case <-ctx.Done():
			return nil, withCause(context.Cause(ctx), cause)
		}
	}
}

// enqueue queues a request, in the client's name.
func (c *clientConn) enqueue(r *clientRequest) {
	m := r.message
	m.URI, m.CSeq.Method = c.link.Address.URI, m.Method
	r.startTime = c.client.opts.Hooks.startRequest()
	if user := r.constraint.User; user == "" || c.client.opts.Token == nil {
		c.queueWrite(r)
	} else if c.userQueues.Put(user, r) {
		go c.fetchTokens(user)
	}
}

// fetchTokens passes on a user's requests in order, each with its token.
func (c *clientConn) fetchTokens(user string) {
	for waiting := c.userQueues.Take(user); waiting != nil && !c.isClosed(); waiting = c.userQueues.Take(user) {
		for _, r := range waiting {
			if err := c.fetchToken(r); err != nil {
				c.refuseLocally(r, err)
			} else {
				c.queueWrite(r)
			}
		}
	}
}

func (c *clientConn) fetchToken(r *clientRequest) (err error) {
	ctx, cancel := context.WithTimeout(c.ctx, dialTimeout)
	defer cancel()
	if r.token, err = r.constraint.getToken(ctx, c.client.opts.Token, c.link.Address); err != nil {
		return fmt.Errorf("the client got no token: %w", err)
	} else if r.token == "" {
		return errBadTokens
	}
	return nil
}

// refuseLocally answers a request for which the client has no credentials.
func (c *clientConn) refuseLocally(r *clientRequest, cause error) {
	c.routeMessage(newErrorResponse(r.message, newRefusal(StatusUnauthenticated, "%v", cause)), credit{})
}

func (c *clientConn) queueWrite(r *clientRequest) {
	switch m := r.message; {
	case m.Method != MethodAppend:
		m.From = c.endpoints.Local
		c.controlQueue.Put(r)
	case len(m.Body) > largeBody:
		go c.writeLargeRequest(r)
	default:
		c.logQueue.Put(r)
	}
}

// maxLargeWriteBytes bounds the large entries that a connection writes at once, below what a server receives from one identity.
const maxLargeWriteBytes = 16 << 20

func (c *clientConn) writeLargeRequest(r *clientRequest) {
	size := int64(min(len(r.message.Body), maxLargeWriteBytes))
	if c.largeWrites.Acquire(c.ctx, size) == nil {
		defer c.largeWrites.Release(size)
		c.writeRequests(LogChannel, r)
	}
}

func (c *clientConn) writeRequests(ch Channel, requests ...*clientRequest) {
	messages := make([]*Message, 0, len(requests))
	for _, r := range requests {
		if m, err := c.addCredentials(r); err != nil {
			c.refuseLocally(r, err)
		} else {
			messages = append(messages, m)
		}
	}
	c.sendMessages(ch, messages...)
	for _, r := range requests {
		r.writeTime.SetNow()
		r.credit.release()
	}
}

// getResponseDeadline returns when T1 ends for r, or zero if r is not written yet. The response may be
// queued behind a large entry on a slow path, so arriving log bytes postpone that, up to T2.
func (c *clientConn) getResponseDeadline(r *clientRequest) time.Time {
	written := r.writeTime.Load()
	if written.IsZero() {
		return written
	}
	return clock.EarlierTime(clock.LaterTime(written, c.lastLogReceiveTime.Load()).Add(T1), written.Add(T2))
}

var errBadTokens = fmt.Errorf("the client's tokens are not 1 to %d visible ASCII characters", maxHead/2)

// addCredentials returns the message of r with its token and its proof.
func (c *clientConn) addCredentials(r *clientRequest) (*Message, error) {
	opts := &c.client.opts
	// Requests that were refused together share a Challenge. The first answers it for all.
	needsProof := r.challenge != "" && r.challenge != c.answeredChallenge
	needsToken := opts.Token != nil && r.message.Method != MethodIdentify
	if r.message.Method == "" || !needsToken && !needsProof {
		return r.message, nil
	}
	if needsToken && r.token == "" {
		if err := c.fetchToken(r); err != nil {
			return nil, err
		}
	}
	m := *r.message
	m.Fields = slices.Clone(m.Fields)
	var proof Proof
	var err error
	if needsToken {
		m.Set(fieldAuthorization, "Bearer "+r.token)
	}
	if needsProof {
		ctx, cancel := context.WithTimeout(c.ctx, dialTimeout)
		defer cancel()
		if proof, err = opts.Prover.Prove(ctx, Challenge{From: m.From, Agent: c.link.Address.Agent, URI: m.URI, Nonce: r.challenge, Token: r.token}); err != nil {
			return nil, fmt.Errorf("the client could not prove its identity: %w", err)
		}
		m.To = c.link.Address.Agent // a server that has rotated its key must know which one the proof names
		m.Set(fieldIdentityToken, proof.IdentityToken)
		m.Set(fieldProofToken, proof.ProofToken)
		c.answeredChallenge = r.challenge
	}
	if all := r.token + proof.IdentityToken + proof.ProofToken; !syntax.IsVisible(all) || len(all) > maxHead/2 {
		return nil, errBadTokens
	}
	return &m, nil
}

// takeChallenge returns the Challenge in a response, if the request should be repeated with a proof.
// Where the channel's own credential has expired, only a new connection can bring another.
func (c *clientConn) takeChallenge(response *Message) string {
	if response.Status != StatusUnauthenticated || response.Get(fieldChallenge) == "" {
		return ""
	}
	c.authMode.CompareAndSwap(authUnknown, authInBand)
	if c.client.opts.Prover == nil || c.authMode.Load() == authByCertificate {
		c.close(response.getRefusal())
		return ""
	}
	return response.Get(fieldChallenge)
}

var errResponseTimeout = fmt.Errorf("acp: the server did not answer within %v", T1)

// roundTrip sends a request that belongs to no dialog, and waits for a 2xx.
func (c *clientConn) roundTrip(ctx context.Context, m Message, user string) (*Message, error) {
	constraint := tokenConstraint{TokenRequest: TokenRequest{User: user}}
	for challenge := ""; ; {
		response, err := c.exchange(ctx, &clientRequest{message: new(m), challenge: challenge, constraint: constraint})
		if err != nil || response.isSuccess() {
			return response, err
		}
		isRepeat := challenge != ""
		if challenge = c.takeChallenge(response); challenge == "" || isRepeat {
			return nil, response.getRefusal()
		}
	}
}

func (c *clientConn) exchange(ctx context.Context, r *clientRequest) (*Message, error) {
	cseq, responses := c.exchanges.lastCSeq.Add(1), make(chan *Message, 1)
	r.message.CSeq.Number = cseq
	c.exchanges.responses.Store(cseq, responses)
	defer c.exchanges.responses.Delete(cseq)
	c.enqueue(r)
	for timeout := T1; timeout > 0; {
		select {
		case response := <-responses:
			return response, nil
		case <-time.After(timeout):
			if deadline := c.getResponseDeadline(r); !deadline.IsZero() {
				timeout = time.Until(deadline)
			}
		case <-c.ctx.Done():
			return nil, context.Cause(c.ctx)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return nil, errResponseTimeout
}

// verifyServer has the server prove in band that it is the agent in the address.
func (c *clientConn) verifyServer(ctx context.Context) error {
	address, nonce := c.link.Address, newNonce()
	keys, err := c.getAgentKeys()
	if err != nil {
		return fmt.Errorf("%w: the certificate does not name %s, and no key is known to check its proof (Signatures.Keys): %w", ErrIdentity, address.Agent, err)
	}
	request := Message{Method: MethodIdentify}
	request.Set(fieldChallenge, nonce)
	response, err := c.roundTrip(ctx, request, "")
	if refusal := asRefusal(err); refusal != nil && (refusal.Status == StatusUnauthenticated || !isRetryableStatus(refusal.Status)) {
		return fmt.Errorf("%w: the certificate does not name %s, and the server did not prove that identity: %w", ErrIdentity, address.Agent, err)
	} else if err != nil {
		return err
	}
	if current := succession.Resolve(response.Get(fieldSuccession), address.Agent); current != address.Agent {
		keys[0], _ = didkey.Parse(string(current)) // the succession is verified
	}
	if !signature.Verify(keys, signature.FormatServerBase(string(c.endpoints.Local), address.URI, nonce), response.Signature) {
		return fmt.Errorf("%w: the server's proof is not signed by %s", ErrIdentity, address.Agent)
	}
	return nil
}

func (c *clientConn) getAgentKeys() ([]ed25519.PublicKey, error) {
	agent := c.link.Address.Agent
	if getKeys := c.client.opts.Signatures.Keys; getKeys != nil && !strings.HasPrefix(string(agent), didkey.Scheme) {
		return getKeys(agent)
	}
	key, err := didkey.Parse(string(agent))
	return []ed25519.PublicKey{key}, err
}

// MaxBody implements Receiver.
func (c *clientConn) MaxBody() int { return max(c.client.opts.MaxBody, 2*largeBody) }

// Message implements Receiver.
func (c *clientConn) Message(ch Channel, m *Message) {
	if ch == LogChannel {
		c.lastLogReceiveTime.SetNow()
	} else {
		c.lastControlReceiveTime.SetNow()
	}
	if m.Status/100 == 2 && c.authMode.Load() == authUnknown {
		c.authMode.CompareAndSwap(authUnknown, authByCertificate)
	}
	share, ok := c.acquireCredit(ch, m)
	switch {
	case !ok:
	case m.Method == "" || m.Method == MethodAppend && m.CSeq.Number == 0:
		c.routeMessage(m, share)
	case m.Method == MethodAppend || m.Method == MethodSuspend || m.Method == MethodNotify || m.Method == MethodUpdate:
		c.controlQueue.Put(&clientRequest{message: newResponse(m, StatusOK), credit: share})
		c.routeMessage(m, credit{})
	default:
		refusal := newRefusal(StatusNotImplemented, "a client does not implement %s", syntax.Quote(m.Method))
		c.controlQueue.Put(&clientRequest{message: newErrorResponse(m, refusal), credit: share})
	}
}

// routeMessage passes a copy of a message to its dialog.
func (c *clientConn) routeMessage(m *Message, share credit) {
	if m.Method == MethodAppend {
		c.route(m.ADID, share, &inboundEntry{m.Entry, m.Sum() == m.Hash})
		return
	}
	m = new(*m)
	if m.ADID.IsZero() {
		if responses, ok := c.exchanges.responses.LoadAndDelete(m.CSeq.Number); ok {
			responses.(chan *Message) <- m
		}
	}
	c.route(m.ADID, share, m)
}

// An inboundEntry is a delivery. The connection hashes it, while the actor stores those before it.
type inboundEntry struct {
	Entry
	hasValidDigest bool
}

// route passes an *inboundEntry, *Message, *MessageError or *datagram.Datagram to the dialog
// with an ADID on the wire, if that still uses this connection.
func (c *clientConn) route(wireID ADID, share credit, event any) {
	id, ok := c.link.LookUpDialog(wireID)
	if !ok || !c.client.dialogs.Notify(id, func(a *clientActor) {
		if a.session.conn == c && a.session.wireID == wireID {
			a.handleInbound(event)
		}
		share.release()
	}) {
		share.release()
	}
}

func wrapServerMessageError(bad *MessageError) error {
	return fmt.Errorf("acp: the server sent a bad message: %w", bad.Err)
}

// Malformed implements Receiver.
func (c *clientConn) Malformed(ch Channel, bad *MessageError) {
	if bad.Fatal && ch == ControlChannel {
		c.close(wrapServerMessageError(bad))
	} else if share, ok := c.acquireCredit(ch, bad.Head); ok {
		c.route(bad.Head.ADID, share, bad)
	}
}

// Datagram implements Receiver.
func (c *clientConn) Datagram(b []byte) {
	const cost = 2 * messageCost
	switch d, ok := datagram.Parse(b); {
	case !ok:
	case d.IsMedia:
		if id, ok := c.link.LookUpDialog(d.ID); ok {
			c.client.frames.Publish(id, d)
		}
	case c.logBudget.TryAcquire(cost):
		c.route(d.ID, credit{budget: c.logBudget, cost: cost}, &d)
	}
}

// Clients for different users may share a store, and each finishes what the store has queued. So that an event never
// runs with another user's grant, each request names the dialog's subject, which the server compares with the token's.
// Until the server has named that subject, the client compares fingerprints of tokens.

// fingerprintTimeout bounds the wait for a token in a call that works offline.
const fingerprintTimeout = time.Second

// A tokenConstraint says which tokens may go with a request.
type tokenConstraint struct {
	TokenRequest
	fingerprint string
	isClaimed   bool
}

func (c *tokenConstraint) getToken(ctx context.Context, source TokenSource, address Address) (string, error) {
	token, err := source(context.WithValue(ctx, tokenRequestKey{}, c.TokenRequest), address)
	if err == nil {
		err = fingerprint.Check(c.fingerprint, token, c.isClaimed)
	}
	return token, err
}
