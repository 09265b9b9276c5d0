package acp

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/disconnect"
	"github.com/acp/acp/internal/signature"
	"github.com/acp/acp/internal/succession"
	"github.com/acp/acp/internal/syntax"
)

// Who a connection is, and what it may do.

// A connCredential is who a connection has proved to be. Its identity never changes once it is set.
type connCredential struct {
	isAuthorized atomic.Bool // a request has been

	mu          sync.Mutex
	identity    Identity
	expires     time.Time
	expiryTimer *time.Timer
	nonce       string   // the open Challenge
	quotaOwner  Identity // among whose connections it is counted: that of its first authorized request
}

// A challengeError is a 401 that the client can answer in band.
type challengeError struct {
	refusal *Error
	nonce   string
}

func (e *challengeError) Error() string { return e.refusal.Error() }
func (e *challengeError) Unwrap() error { return e.refusal }

// A forgeryError is a 403 for using another's identity. It reveals no dialog, so it is never hidden.
type forgeryError struct{ refusal *Error }

func (e *forgeryError) Error() string { return e.refusal.Error() }
func (e *forgeryError) Unwrap() error { return e.refusal }

func newForgeryError(format string, args ...any) error {
	return &forgeryError{newRefusal(StatusForbidden, format, args...)}
}

var (
	errCredentialExpired = newRefusal(StatusUnauthenticated, "the connection's credential has expired")
	errTokenExpired      = newRefusal(StatusUnauthenticated, "the bearer token has expired")
)

// admit checks that the channel, the request and its token name one sender, who is authorized.
func (c *serverConn) admit(r *request) error {
	token, err := getBearerToken(&r.Message)
	if err != nil {
		return err
	}
	if r.Get(fieldProofToken) != "" && c.server.opts.VerifyProof != nil {
		if err := c.verifyProof(r, token); err != nil {
			return err
		}
	}
	identity, err := c.checkCredential()
	if err != nil {
		return err
	}
	if sender, field := r.getSender(); sender != identity || r.From != "" && r.From != identity {
		return newForgeryError("%s is not the identity of this connection, %s", field, identity)
	}
	if r.Method == MethodIdentify {
		return nil // a client shows its token only to a server that has proved its identity
	}
	r.admission = admission{Request: Request{From: identity, Method: r.Method, URI: r.URI, ADID: r.ADID}, token: token}
	if err := c.server.checkAdmission(c.ctx, &r.admission); err != nil {
		c.handleRefusal(r.ADID)
		return err
	}
	r.owner = r.admission.owner
	return cmp.Or(c.server.checkSubject(r), c.markAuthorized(r.admission.getQuotaOwner()))
}

func getBearerToken(m *Message) (string, error) {
	value := m.Get(fieldAuthorization)
	scheme, token, _ := strings.Cut(value, " ")
	if value != "" && !strings.EqualFold(scheme, "Bearer") {
		return "", newRefusal(StatusUnauthenticated, "Authorization is not a bearer token")
	}
	return syntax.TrimSpace(token), nil
}

// checkCredential returns the connection's identity, or a challenge if it has no valid one.
func (c *serverConn) checkCredential() (Identity, error) {
	credential := &c.credential
	credential.mu.Lock()
	defer credential.mu.Unlock()
	switch {
	case credential.identity == "" && c.server.opts.VerifyProof == nil:
		return "", newRefusal(StatusUnauthenticated, "this server needs a client certificate")
	case credential.identity == "":
		return "", credential.issueChallenge(newRefusal(StatusUnauthenticated, "the connection is not authenticated"))
	case !credential.expires.IsZero() && !time.Now().Before(credential.expires):
		return "", credential.issueChallenge(errCredentialExpired)
	}
	return credential.identity, nil
}

func (c *connCredential) getIdentity() Identity {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.identity
}

// getQuotaOwner returns whose share of the server a dialog's messages on this connection use.
func (c *serverConn) getQuotaOwner(id ADID) Identity {
	if a := c.attachments.Get(id); a != nil {
		return a.quotaOwner
	}
	c.credential.mu.Lock()
	defer c.credential.mu.Unlock()
	return cmp.Or(c.credential.quotaOwner, c.credential.identity)
}

// issueChallenge adds the open nonce to a refusal. The caller holds c.mu.
func (c *connCredential) issueChallenge(refusal *Error) error {
	if c.nonce == "" {
		c.nonce = newNonce()
	}
	return &challengeError{refusal, c.nonce}
}

// verifyProof authenticates the connection by the proof in a request. Valid or not, that consumes the nonce.
func (c *serverConn) verifyProof(r *request, token string) error {
	sender, _ := r.getSender()
	credential := &c.credential
	credential.mu.Lock()
	nonce, identity := credential.nonce, credential.identity
	credential.nonce = ""
	credential.mu.Unlock()

	var expires time.Time
	var err error = newRefusal(StatusUnauthenticated, "the proof answers no open Challenge")
	if identity != "" && identity != sender {
		return newForgeryError("this connection belongs to %s", identity)
	} else if nonce != "" {
		agent := c.agent
		if c.servesAgent(r.To) {
			agent = r.To // the client's address may name an earlier key
		}
		expires, err = c.server.opts.VerifyProof(c.ctx,
			Challenge{From: sender, Agent: agent, URI: r.URI, Nonce: nonce, Token: token},
			Proof{IdentityToken: r.Get(fieldIdentityToken), ProofToken: r.Get(fieldProofToken)})
	}
	if err == nil {
		c.setCredential(sender, expires)
		return nil
	}
	credential.mu.Lock()
	defer credential.mu.Unlock()
	return credential.issueChallenge(withDefaultStatus(StatusUnauthenticated, err))
}

// setCredential sets the connection's identity, and stops delivery when that expires.
func (c *serverConn) setCredential(identity Identity, expires time.Time) {
	credential := &c.credential
	credential.mu.Lock()
	defer credential.mu.Unlock()
	if credential.identity != "" && credential.identity != identity || c.isClosed() {
		return
	}
	stopTimer(credential.expiryTimer)
	credential.identity, credential.expires = identity, expires
	if !expires.IsZero() {
		credential.expiryTimer = time.AfterFunc(time.Until(expires), func() {
			for _, a := range c.attachments.List() {
				a.revoke(errCredentialExpired)
			}
		})
	}
}

func stopTimer(timer *time.Timer) {
	if timer != nil {
		timer.Stop()
	}
}

// markAuthorized counts the connection against an owner, at its first authorized request.
func (c *serverConn) markAuthorized(owner Identity) error {
	credential := &c.credential
	if credential.isAuthorized.Load() {
		return nil
	}
	credential.mu.Lock()
	defer credential.mu.Unlock()
	if credential.quotaOwner == "" && !c.isClosed() {
		limit := c.server.opts.Limits.IdentityConnections
		if !c.server.connectionCounts.TryAdd(owner, 1, limit) {
			return c.server.refuseOverLimit("IdentityConnections", "an identity may have %d connections", limit)
		}
		credential.quotaOwner = owner
	}
	credential.isAuthorized.Store(true)
	return nil
}

// releaseCredential undoes setCredential and markAuthorized when the connection has ended, and returns the identity.
func (c *serverConn) releaseCredential() Identity {
	credential := &c.credential
	credential.mu.Lock()
	defer credential.mu.Unlock()
	stopTimer(credential.expiryTimer)
	if credential.quotaOwner != "" {
		c.server.connectionCounts.Add(credential.quotaOwner, -1)
	}
	return credential.identity
}

// handleIdentify proves the server's identity in band, where its certificate vouches only for a host name.
func (c *serverConn) handleIdentify(r *request) {
	opts := &c.server.opts
	response, nonce := newResponse(&r.Message, StatusOK), r.Get(fieldChallenge)
	var err error
	switch signer := cmp.Or(opts.IdentityKey, c.conn.Endpoints().Signer, opts.Signatures.Signer); {
	case signer == nil:
		err = newRefusal(StatusNotImplemented, "the server has no key for its identity (ServerOptions.IdentityKey)")
	case nonce == "":
		err = newRefusal(StatusBadRequest, "Challenge is missing")
	default:
		response.Signature, err = signText(signer, signature.FormatServerBase(string(r.From), r.URI, nonce))
		response.Set(fieldSuccession, succession.Get(signer))
	}
	if err != nil {
		r.respondError(err)
	} else {
		r.respond(response)
	}
}

// servesAgent reports whether an identity is the server's on this connection, or was before it rotated its key.
func (c *serverConn) servesAgent(id Identity) bool {
	return id == c.agent || succession.Contains(c.succession, id)
}

// getSuccession returns the key succession that a client needs for a dialog, or "". Another server may have stored a longer one.
func (c *serverConn) getSuccession(record *serverRecord) string {
	return succession.SelectLongest(record.agent, c.succession, record.succession)
}

// selectAuthor returns the Author for an entry of the agent. That is the dialog's own name for it, unless
// a later key signs: then the record keeps the succession, so that a transcript can be verified from the store alone.
func (s *Server) selectAuthor(record *serverRecord) Identity {
	keys := succession.Get(s.opts.Signatures.Signer)
	if !succession.Contains(keys, record.agent) || getLastIdentity(keys) == record.agent {
		return record.agent
	}
	record.succession = succession.SelectLongest(record.agent, keys, record.succession)
	return getLastIdentity(keys)
}

// An admission is a request that was authorized, with its token. What depends on it ends when it would be refused.
type admission struct {
	Request
	token   string
	isLocal bool     // the server's application has authenticated the sender, and set Grant, Account and owner
	owner   Identity // the Head.Owner of the dialogs that it begins
	epoch   uint64   // of the disconnections that it was checked against
}

func (a *admission) isExpired() bool {
	return !a.Grant.Expires.IsZero() && !time.Now().Before(a.Grant.Expires)
}

// verifyToken checks the token of a, if the server needs one, and fills in its Grant.
func (s *Server) verifyToken(ctx context.Context, a *admission) (err error) {
	if s.opts.VerifyToken == nil || a.isLocal {
		return nil
	}
	if a.token == "" {
		return newRefusal(StatusUnauthenticated, "this server needs a bearer token in Authorization")
	}
	a.Grant, err = s.opts.VerifyToken(context.WithValue(ctx, senderKey{}, a.From), a.token)
	switch {
	case err != nil:
		return withDefaultStatus(StatusUnauthenticated, err)
	case a.isExpired():
		return errTokenExpired
	case a.Grant.Workload != a.From && (a.Grant.Workload != "" || s.opts.ResolveAccount == nil):
		return newForgeryError("the token is not for %s", a.From)
	}
	return nil
}

// authorize decides a request whose token is verified.
func (s *Server) authorize(ctx context.Context, a *admission) error {
	previousOwner := a.owner
	if err := s.resolveOwner(ctx, a); err != nil {
		return err
	}
	if previousOwner != "" && a.owner != previousOwner {
		return newRefusal(StatusUnauthenticated, "the sender now acts for another account")
	}
	if err := s.checkDisconnections(a); err != nil {
		return err
	}
	if err := s.opts.Authorize(ctx, a.Request); err != nil {
		return withDefaultStatus(StatusForbidden, err)
	}
	return nil
}

// checkSubject refuses a token of another subject than the client expects. That reveals nothing about a dialog.
func (s *Server) checkSubject(r *request) error {
	if s.opts.VerifyToken == nil || r.Get(fieldSubject) == "" || r.getSubject() == r.admission.Grant.Subject {
		return nil
	}
	return newRefusal(StatusUnauthenticated, "the token is for subject %s, and the dialog is for %s", syntax.Quote(r.admission.Grant.Subject), syntax.Quote(r.getSubject()))
}

// newTransferCheck returns a function that fails once an asset transfer that depends on an admission must stop.
func (c *serverConn) newTransferCheck(a admission) func(offset int64) error {
	lastCheck := time.Now()
	return func(int64) error {
		if _, err := c.checkCredential(); err != nil {
			return err
		}
		if err := c.server.disconnections.check(&a); err != nil {
			return err
		}
		if !a.isExpired() && time.Since(lastCheck) < reauthorizationInterval {
			return nil
		}
		lastCheck = time.Now()
		ctx, cancel := context.WithTimeout(c.ctx, reauthorizationTimeout)
		defer cancel()
		return c.server.checkAdmission(ctx, &a)
	}
}

// checkAdmission verifies the token of a, and asks the authorizer.
func (s *Server) checkAdmission(ctx context.Context, a *admission) error {
	if err := s.verifyToken(ctx, a); err != nil {
		return err
	}
	return s.authorize(ctx, a)
}

// resolveOwner fills in the account and the owner of a request whose token is verified.
func (s *Server) resolveOwner(ctx context.Context, a *admission) (err error) {
	if a.isLocal {
		return nil
	}
	if a.Account = (Account{}); s.opts.ResolveAccount != nil {
		if a.Account, err = s.opts.ResolveAccount(ctx, a.Request); err != nil {
			return withDefaultStatus(StatusUnauthenticated, err)
		}
	}
	switch {
	case !a.Account.IsZero():
		a.owner = a.Account.Identity()
		if err := a.Account.validate(); err != nil {
			return newRefusal(StatusUnauthenticated, "%v", err)
		}
	case s.opts.VerifyToken != nil && a.Grant.Workload == "":
		return newForgeryError("the token is not for %s", a.From)
	default:
		a.owner = s.getDeviceOwner(a)
	}
	return nil
}

// getDeviceOwner returns the Head.Owner of the dialogs that a sender has without an account.
func (s *Server) getDeviceOwner(a *admission) Identity {
	if s.opts.VerifyToken == nil {
		return a.From
	}
	sum := sha256.Sum256([]byte(url.QueryEscape(a.Grant.Issuer) + " " + a.Grant.Subject))
	return a.From + " " + Identity(base64URL.EncodeToString(sum[:]))
}

// getQuotaOwner returns whose share of the server's memory and connections a request uses.
func (a *admission) getQuotaOwner() Identity {
	if a.Account.IsZero() {
		return a.From
	}
	return a.owner
}

// isFromOwner reports whether r comes from the dialog's account or, if it has
// none, from its principal with a token of the same issuer and subject.
func (r *request) isFromOwner(record *serverRecord) bool {
	if !record.account.IsZero() {
		return record.account == r.admission.Account
	}
	return r.admission.From == record.principal &&
		(record.owner == "" || record.owner == r.owner || record.owner == r.conn.server.getDeviceOwner(&r.admission))
}

// listOwners returns the Head.Owner of all dialogs that r may use. A device keeps those from before it had an account.
func (r *request) listOwners() []Identity {
	return slices.Compact([]Identity{r.owner, r.conn.server.getDeviceOwner(&r.admission), r.From})
}

// setOwner gives a new dialog to the sender of r. The admission has the connection's copy of that identity, which all its dialogs share.
func (r *request) setOwner(record *serverRecord) {
	record.principal, record.subject, record.account, record.owner = r.admission.From, r.admission.Grant.Subject, r.admission.Account, ""
	if r.owner != record.principal {
		record.owner = r.owner
	}
}

// checkMayRead refuses r unless its sender could resume a dialog.
func (r *request) checkMayRead(id ADID, record *serverRecord) error {
	if !r.isFromOwner(record) {
		return newRefusal(StatusForbidden, "the dialog %s belongs to another principal", id)
	}
	return r.authorizeAs(MethodResume, id, record.uri)
}

// authorizeAs asks the Authorizer about a request that r implies.
func (r *request) authorizeAs(method string, id ADID, uri string) error {
	implied := r.admission
	implied.Method, implied.ADID, implied.URI = method, id, uri
	return r.conn.server.authorize(r.conn.ctx, &implied)
}

// checkMayCreate refuses a client an ADID that another owner's name may derive. It answers as for one in use, so the client picks another.
func (r *request) checkMayCreate(id ADID) error {
	if id.isDerived() && !r.admission.isLocal {
		return newRefusal(StatusConflict, "an ADID that ends in %x is reserved for Caller.DeriveADID", derivedSuffix)
	}
	return nil
}

// checkParent refuses a Parent-ADID that the store has, unless the sender may read that dialog, is its agent, or acts in its running turn.
func (r *request) checkParent(id ADID) error {
	if id.IsZero() {
		return nil
	}
	parent, err := (&snapshot[serverRecord]{store: r.conn.server.store, id: id}).readLatest()
	if err != nil || !parent.exists() {
		return err
	}
	if r.From == cmp.Or(getLastIdentity(r.conn.getSuccession(&parent.record)), parent.record.agent) { // an earlier key may have leaked
		return nil
	}
	if holder := parent.record.turn.lease.Holder; holder != 0 && subtle.ConstantTimeCompare([]byte(r.Get(fieldParentProof)), []byte(signature.FormatParentProof(id, holder))) == 1 {
		return nil
	}
	return r.checkMayRead(id, &parent.record)
}

// announceTerms adds the account and the key succession of a dialog to a response that attaches.
// It refuses a client that would take the entries of another device, or of another key, for forgeries.
func (r *request) announceTerms(record *serverRecord) error {
	keys := r.conn.getSuccession(record)
	if record.account.IsZero() && keys == "" {
		return nil
	}
	offered := syntax.SplitList(r.Get(fieldExtensions))
	switch {
	case !record.account.IsZero() && !slices.Contains(offered, accountsExtension):
		return newRefusal(StatusBadRequest, "the dialog belongs to an account, which needs the extension %q: upgrade the client", accountsExtension)
	case slices.Contains(offered, successionExtension):
		r.response.Set(fieldSuccession, keys)
	case keys != "" && getLastIdentity(keys) != record.agent:
		return newRefusal(StatusBadRequest, "the dialog began under an earlier key of the server, which needs the extension %q: upgrade the client", successionExtension)
	}
	r.response.setAccount(record.account)
	return nil
}

// disconnectionStorage implements disconnect.Storage under the zero ADID, which names no dialog. Every server polls its head.
type disconnectionStorage struct{ store *storage }

func (s disconnectionStorage) ReadHead(ctx context.Context) ([]byte, uint64, error) {
	head, err := s.store.Load(ctx, ADID{})
	return head.State, head.Version, s.store.wrapReadError(ctx, err)
}

func (s disconnectionStorage) VisitRecords(ctx context.Context, r disconnect.Range, visit func(uint64, []byte) bool) error {
	for record, err := range s.store.Records(ctx, ADID{}, Range{From: r.First, To: r.End - 1}) {
		if err != nil || !visit(record.Seq, record.Data) {
			return s.store.wrapReadError(ctx, err)
		}
	}
	return nil
}

// Write bypasses the committer: concurrent calls must not put two writes to one head in a batch.
func (s disconnectionStorage) Write(expectedVersion uint64, head []byte, r disconnect.Range, record []byte) error {
	w := Write{Expect: expectedVersion, Head: Head{Version: newRandomID(), State: head}, DropBelow: r.First, Records: []Record{{r.End - 1, record}}}
	return s.store.commitBatch([]Write{w})[0]
}

// wrapDisconnectionError gives an error of package disconnect its meaning in this package.
func wrapDisconnectionError(err error) error {
	switch {
	case errors.Is(err, disconnect.ErrDamaged):
		return fmt.Errorf("%w: %w", ErrDamaged, err)
	case errors.Is(err, disconnect.ErrFull):
		return newRefusal(StatusOverLimit, "%v", err)
	}
	return err
}

// A disconnectionCache is a server's copy of the store's log of disconnections.
type disconnectionCache struct {
	disconnect.Cache
	lastRefreshTime clock.AtomicTime
	refreshing      singleflight.Group
	reader          disconnect.Reader // belongs to the refresh
}

var (
	errDisconnected = newRefusal(StatusUnauthenticated, "the server's application has disconnected this account or device")
	errTokenRevoked = newRefusal(StatusUnauthenticated, "the token was issued before this account or device was disconnected: sign in again")
)

// check fails if a disconnection has ended an admission, or its token.
func (c *disconnectionCache) check(a *admission) error {
	switch isAdmissionEnded, isTokenEnded := c.Check(a.epoch, a.Grant.Issued, string(a.From), string(a.owner)); {
	case isTokenEnded:
		return errTokenRevoked
	case isAdmissionEnded:
		return errDisconnected
	}
	return nil
}

// checkDisconnections refuses a token that a disconnection has ended. Without a current cache it admits none that could be.
func (s *Server) checkDisconnections(a *admission) error {
	cache := &s.disconnections
	if !a.Grant.Issued.IsZero() && time.Since(cache.lastRefreshTime.Load()) > disconnect.Delay {
		if err := s.refreshDisconnections(); err != nil {
			return s.toRefusal(err)
		}
	}
	a.epoch = cache.GetEpoch()
	return cache.check(a)
}
