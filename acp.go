// Package acp implements the IETF Agent Communication Protocol, for both roles.
//
// A dialog between a principal and an agent outlives connections and processes.
// Each side holds a hash-chained [Log] of it, and the two align when they meet
// again, so that nothing is lost and nothing happens twice.
//
// An agent runtime implements [Agent] and runs a [Server]. An application runs a
// [Client] and holds a [Dialog]. Each needs a [Store] for its records, and a
// [Binding] or [Listener] that carries its messages.
//
// Each kind of user needs one part of the package:
//
//   - an agent: [NewServer], [Turn], [Step] and [ServerDialog];
//   - an application: [NewClient], [Dialog], [Outgoing] and [Event];
//   - an auditor: [History], [VerifyTranscript], [Log] and [Alignment];
//   - a new binding: [Conn], [Receiver], [Message] and [Reader];
//   - a new store: [Store], [Head] and [Write].
package acp

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/succession"
	"github.com/acp/acp/internal/syntax"
)

// The protocol's timers.
const (
	// T1 bounds the wait for a response.
	T1 = 5 * time.Second
	// T2 bounds a replay, and the silence in the middle of a message.
	T2 = 60 * time.Second
	// DefaultTTL is how long a suspended dialog is kept unless it asks otherwise.
	DefaultTTL = 72 * time.Hour
)

// DefaultMaxBody is the size of the largest body, unless [Limits] or [ClientOptions] say otherwise.
const DefaultMaxBody = 16 << 20

// maxURI is the size of the longest request URI, identity and subject.
const maxURI = 2048

// applyDefault gives a zero option its default, and refuses a negative one.
func applyDefault[N ~int | ~int64](name string, value *N, defaultValue N) error {
	if *value < 0 {
		return fmt.Errorf("acp: %s must be >= 0, got %v", name, *value)
	}
	*value = cmp.Or(*value, defaultValue)
	return nil
}

// An ADID names a dialog: a version 4 UUID. It grants nothing, but keep it private.
type ADID [16]byte

// NewADID returns a random ADID.
func NewADID() ADID { return ADID(uuid.New()) }

// ParseADID reads an ADID in its one text form, which is lower case.
func ParseADID(s string) (ADID, error) {
	id, ok := syntax.ParseUUID(s)
	if !ok {
		return ADID{}, fmt.Errorf("%s is not an ADID (a version 4 UUID in lower case)", syntax.Quote(s))
	}
	return id, nil
}

// String returns the text form of id.
func (id ADID) String() string { return uuid.UUID(id).String() }

// IsZero reports whether id is the zero value, which names no dialog.
func (id ADID) IsZero() bool { return id == ADID{} }

// MarshalText implements [encoding.TextMarshaler].
func (id ADID) MarshalText() ([]byte, error) { return uuid.UUID(id).MarshalText() }

// UnmarshalText implements [encoding.TextUnmarshaler]. It also reads the zero value.
func (id *ADID) UnmarshalText(text []byte) (err error) {
	*id = ADID{}
	if string(text) == id.String() {
		return nil
	}
	*id, err = ParseADID(string(text))
	return err
}

// An Identity names a participant: a did:key or a SPIFFE ID.
type Identity string

// An Address is an agent's URI and its expected identity. Its text form is the
// URI with the identity as the fragment: https://host:4433/travel#did:key:z6Mk...
type Address struct {
	URI   string
	Agent Identity
}

// ParseAddress reads the text form of an Address.
func ParseAddress(s string) (Address, error) {
	uri, agent, _ := strings.Cut(strings.TrimSpace(s), "#")
	if err := checkURI(uri); err != nil {
		return Address{}, fmt.Errorf("acp: bad address: %w", err)
	}
	if !syntax.IsVisible(agent) {
		return Address{}, fmt.Errorf("acp: address %s does not end in # and the agent's identity", syntax.Quote(s))
	}
	return Address{URI: uri, Agent: Identity(agent)}, nil
}

// String returns the text form of a.
func (a Address) String() string { return a.URI + "#" + string(a.Agent) }

// checkURI reports why uri cannot be a request URI.
func checkURI(uri string) error {
	u, err := url.Parse(uri)
	switch {
	case err != nil || !syntax.IsVisible(uri) || !strings.HasPrefix(uri, "https://") || u.Hostname() == "":
		return fmt.Errorf("%s is not an https URI", syntax.Quote(uri))
	case u.User != nil || strings.ContainsAny(uri, "?#"):
		return fmt.Errorf("the URI for %s has userinfo, a query or a fragment", syntax.Quote(u.Host))
	}
	return nil
}

// getURIPath returns the path of a valid request URI.
func getURIPath(uri string) string {
	if u, err := url.Parse(uri); err == nil && u.Path != "" {
		return u.Path
	}
	return "/"
}

// An Authorizer decides whether an authenticated sender may make a request. It is asked for each one,
// on the goroutine that reads the connection, so it should return quickly. While a dialog is attached it
// is also asked every 20 s, as if for RESUME and from another goroutine; a refusal stops delivery.
//
// It returns [ErrNotFound] for a sender that it does not recognize. Any other error gives 403,
// unless it is an [*Error], which is sent as it is. Whatever it allows, a dialog is open to its owner alone.
type Authorizer func(ctx context.Context, r Request) error

// A Request is what an [Authorizer] decides on.
type Request struct {
	From   Identity // proved by the connection
	Method string
	URI    string
	ADID   ADID  // zero in LIST
	Grant  Grant // zero unless the server verifies tokens
	// Account is what ServerOptions.ResolveAccount has returned for the request.
	Account Account
}

// An Account is a person or a tenant who owns dialogs, on any number of devices. The zero value is none.
// Subject is required, and the two fields together may have 2,048 bytes.
type Account struct{ Issuer, Subject string }

const accountScheme = "account:"

// IsZero reports whether a is no account.
func (a Account) IsZero() bool { return a == Account{} }

// Identity returns the name of a as an owner: "account:" and a digest of its fields. For no account it is "".
func (a Account) Identity() Identity {
	if a.IsZero() {
		return ""
	}
	sum := sha256.Sum256([]byte(a.formatField()))
	return Identity(accountScheme + base64URL.EncodeToString(sum[:]))
}

func (a Account) validate() error {
	if size := len(a.Issuer) + len(a.Subject); a.Subject == "" || size > maxURI {
		return fmt.Errorf("an account needs a Subject, and at most %d bytes with its Issuer: got %d and %d", maxURI, len(a.Subject), size)
	}
	return nil
}

func (a Account) formatField() string {
	return url.QueryEscape(a.Issuer) + "/" + url.QueryEscape(a.Subject)
}

func (m *Message) setAccount(a Account) {
	if !a.IsZero() {
		m.Set(fieldAccount, a.formatField())
	}
}

// getAccount returns the account in the Account field, or zero if there is no valid one.
func (m *Message) getAccount() (a Account) {
	issuer, subject, _ := strings.Cut(m.Get(fieldAccount), "/")
	issuer, badIssuer := url.QueryUnescape(issuer)
	subject, badSubject := url.QueryUnescape(subject)
	if a = (Account{issuer, subject}); subject == "" || errors.Join(badIssuer, badSubject, a.validate()) != nil {
		return Account{}
	}
	return a
}

// An AccountResolver returns the account for which a sender acts. It is asked before the [Authorizer], and as often.
// With the zero Account, the sender's dialogs belong to its own identity. An error is treated as a [TokenVerifier]'s.
type AccountResolver func(ctx context.Context, r Request) (Account, error)

// TokenAccount is the [AccountResolver] that takes the issuer and the subject of the verified token.
func TokenAccount(_ context.Context, r Request) (Account, error) {
	if r.Grant.Subject == "" {
		return Account{}, errors.New("an account needs a verified token with a subject (ServerOptions.VerifyToken)")
	}
	return Account{r.Grant.Issuer, r.Grant.Subject}, nil
}

// A Grant is what a verified token says.
type Grant struct {
	// Workload may present the token. The server refuses it from anybody else.
	// If it is "", any device may, and the server accepts the token only for an [Account].
	Workload Identity
	// Subject is the party acted for, often a person.
	Subject string
	// Scope is a list, separated by spaces.
	Scope string
	// Issuer asserts Subject. A dialog belongs to the Issuer and Subject of the token that began it.
	Issuer string
	// Expires is when the token ends, or zero for never. Delivery that depends on the token stops then.
	Expires time.Time
	// Issued is when the token was made, or zero if that is unknown. [Server.Disconnect] ends the earlier tokens.
	Issued time.Time
}

// A TokenVerifier checks the bearer token of a request. Its error becomes the Reason of a 401,
// or of its own status if it is an [*Error], so it must not quote the token.
type TokenVerifier func(ctx context.Context, token string) (Grant, error)

type senderKey struct{}

// SenderFromContext returns the authenticated sender of the request for which a server calls its [TokenVerifier] with ctx.
func SenderFromContext(ctx context.Context) Identity {
	sender, _ := ctx.Value(senderKey{}).(Identity)
	return sender
}

// A TokenSource returns the bearer token for a request to an agent. It is asked for each one, so it should cache.
// [TokenRequestFromContext] tells it the dialog and the subject of the request.
type TokenSource func(ctx context.Context, agent Address) (string, error)

// A TokenRequest says what a [TokenSource] is asked for.
type TokenRequest struct {
	// Dialog is the dialog's ID in the client's store, or zero for [Client.Discover].
	Dialog ADID
	// Subject is the subject that the token must have, or "" if it is not known yet.
	Subject string
	// User is whose token is needed, as it was given to [Client.ForUser], or "".
	User string
}

type tokenRequestKey struct{}

// TokenRequestFromContext returns the request for which a client calls its [TokenSource] with ctx.
func TokenRequestFromContext(ctx context.Context) TokenRequest {
	request, _ := ctx.Value(tokenRequestKey{}).(TokenRequest)
	return request
}

// A Challenge is what a client signs to authenticate in band, on a channel that carries no identity for it.
type Challenge struct {
	From  Identity // the client's claimed identity
	Agent Identity // the server's identity
	URI   string   // of the request; the audience of the proof
	Nonce string   // the server's, valid once and on one connection
	Token string   // the request's bearer token, or ""
}

// A Proof answers a [Challenge].
type Proof struct {
	IdentityToken string // a Workload Identity Token; "" for a did:key
	ProofToken    string // a Workload Proof Token
}

// A Prover authenticates a client in band.
type Prover interface {
	Identity() Identity
	Prove(ctx context.Context, c Challenge) (Proof, error)
}

// A ProofVerifier checks that p answers c for c.From, and that c.URI is one of this server's own.
// It returns when the credential ends, or zero for never. Its error is treated as a [TokenVerifier]'s.
type ProofVerifier func(ctx context.Context, c Challenge, p Proof) (expires time.Time, err error)

// getLastIdentity returns the newest identity in a key succession.
func getLastIdentity(keys string) Identity { return Identity(succession.GetLast(keys)) }

// A Caller is a principal that the server's application has authenticated by its own means.
type Caller struct {
	// Address is the agent's, as a client would dial it. New dialogs record it. It is required.
	Address Address
	// Account owns the dialogs.
	Account Account
	// Device is the Author of the caller's entries and, without an Account, the owner. Default: Account.Identity().
	Device Identity
	// Grant is passed to the [Authorizer] and to [Turn.Grant]. Its Issued and Expires apply as those of a token do.
	Grant Grant
}

func (c *Caller) getSender() Identity { return cmp.Or(c.Device, c.Account.Identity()) }

func (c *Caller) validate() error {
	switch sender := c.getSender(); {
	case checkURI(c.Address.URI) != nil || !syntax.IsVisible(string(c.Address.Agent)):
		return newRefusal(StatusBadRequest, "Caller.Address must have an https URI and an identity, got %s", syntax.Quote(c.Address.String()))
	case !syntax.IsVisible(string(sender)) || len(sender) > maxURI || sender == c.Address.Agent:
		return newRefusal(StatusUnauthenticated, "the caller must have an Account, or a Device that is not the agent, got %s", syntax.Quote(sender))
	case !c.Account.IsZero() && c.Account.validate() != nil:
		return withDefaultStatus(StatusUnauthenticated, c.Account.validate())
	}
	return nil
}

// DeriveADID returns the ID for a name that the caller has chosen, such as a chat's. It depends only on the name, the path
// of the agent's URI and the owner: the Account, or else the Device with the Issuer and Subject of the Grant.
//
// Others can compute it, so a server lets no client create it. Likewise, never pass an ID that a user has chosen
// to [CallerDialog.Create] or as the id of [CallerDialog.Fork]: derive one.
func (c Caller) DeriveADID(name string) ADID {
	owner := string(c.Account.Identity())
	if owner == "" {
		owner = fmt.Sprintf("%q %q %q", c.Device, c.Grant.Issuer, c.Grant.Subject)
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%s name\n%s\n%q\n%s", version, owner, getURIPath(c.Address.URI), name))
	id := ADID(sum[:])
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80 // the version and the variant of the UUID
	copy(id[len(id)-len(derivedSuffix):], derivedSuffix)
	return id
}

// derivedSuffix is the last bytes of every ADID from DeriveADID.
const derivedSuffix = "name"

func (id ADID) isDerived() bool { return string(id[len(id)-len(derivedSuffix):]) == derivedSuffix }

// A parentProver is the running turn in a context. Its proof lets a client of any identity name the turn's dialog as Parent.
type parentProver interface{ proveParent(parent ADID) string }

type parentProverKey struct{}

// A State is the lifecycle state of a dialog. It belongs to the dialog, not to a connection.
type State int

// The states of a dialog.
const (
	Idle       State = iota // stored, and not yet known to the server
	Initiating              // INITIATE is in progress
	Active                  // attached and aligned
	Suspended               // no connection; the client keeps trying
	Aligning                // synchronizing with the server's log
	Terminated              // ended, expired or deleted
)

// String returns the protocol's name for s.
func (s State) String() string {
	names := [...]string{"IDLE", "INITIATING", "ACTIVE", "SUSPENDED", "ALIGNING", "TERMINATED"}
	if s < 0 || int(s) >= len(names) {
		return fmt.Sprintf("State(%d)", int(s))
	}
	return names[s]
}

// An Event is what [Dialog.Events] yields: an [Entry], or a [Progress], [Discard],
// [StateChange], [Refusal], [Transfer], [TurnQueued], [Metadata], [Rollback] or [Gap].
type Event interface{ isEvent() }

// Progress is the next part of an event that the agent is still writing. The parts of one Cursor come
// in order and without holes, and text is cut only between characters. They are not verified: the [Entry] with that Cursor has the whole event.
// If a turn runs again, its reply starts over under another Cursor.
// Progress that gets no Entry ends with a [Discard], or with the [Abort] of its turn.
type Progress struct {
	Cursor      string
	Input       uint64 // whose turn it is
	Reply       bool   // it is the answer, and not an event before that
	ContentType string
	Offset      int
	Data        []byte
}

// A Discard says that the [Progress] with a Cursor will not become an entry, so a view removes it:
// the agent has discarded it, a later attempt writes the turn again, or the turn has closed without it.
type Discard struct {
	Cursor string
	Input  uint64
}

// A Gap says that the entry Next does not follow from the entry After: what lay between was discarded,
// or is left out of a partial replica, for [Dialog.ReadBefore] to fetch.
type Gap struct{ After, Next uint64 }

// A Rollback voids the entries from First to Last, because the server has lost them.
// The next entry is First again. This device's own events among them are sent again.
type Rollback struct{ First, Last uint64 }

func (Entry) isEvent()    {}
func (Progress) isEvent() {}
func (Discard) isEvent()  {}
func (Rollback) isEvent() {}
func (Metadata) isEvent() {}
func (Gap) isEvent()      {}

func trackEntry(tracker *progress.Tracker, e *Entry) []progress.Update {
	return tracker.HandleEntry(e.Cursor, e.Target, e.ContentType == discardType, e.Type == Abort)
}

func appendUpdates(events []Event, updates []progress.Update) []Event {
	for _, u := range updates {
		if u.Draft == nil {
			events = append(events, Discard{u.Cursor, u.Input})
		} else {
			events = append(events, Progress{u.Cursor, u.Input, u.Draft.IsReply(), u.Draft.ContentType, u.Offset, u.Data})
		}
	}
	return events
}

// Hooks let a program observe a client or a server, for traces and metrics. Any may be nil.
// They must return quickly, must not call back into the client or server, and never see a body or a token.
// To observe turns, wrap the [Agent], or each one in a [Mux].
type Hooks struct {
	// Send is called when an application gives a client an event. It returns a W3C traceparent
	// for [Turn.TraceParent], or "". done, unless nil, is called once: when the event has
	// failed, its turn is closed, or, for a meta entry, it is committed.
	Send func(ctx context.Context, id ADID) (traceparent string, done func(error))
	// State is called when a client's dialog changes its state.
	State func(id ADID, s State)
	// Response is called for each response that a server sends or a client gets.
	Response func(method string, status int, took time.Duration)
	// AgentStuck is called when an agent has not returned T1 after its turn ended, and its slot is reclaimed.
	AgentStuck func(id ADID, input uint64)
	// Commit is called for each batch of writes to the store.
	Commit func(writes int, took time.Duration)
	// Step is called before each try of a [Step], and returns the context for it. done is called with the try's error.
	// A step whose result is stored is not tried.
	Step func(ctx context.Context, id ADID, name string) (_ context.Context, done func(error))
	// FirstOutput is called when an attempt at a turn first writes to its reply or a stream, with the time since it began.
	FirstOutput func(delay time.Duration)
	// OverLimit is called when a server refuses something with 429. limit is a field of [Limits], or the name of a fixed limit.
	OverLimit func(limit string)
}

// startRequest returns the start time for finishRequest, if that needs it.
func (h *Hooks) startRequest() (start time.Time) {
	if h.Response != nil {
		start = time.Now()
	}
	return start
}

func (h *Hooks) finishRequest(method string, status int, start time.Time) {
	if h.Response != nil {
		h.Response(method, status, time.Since(start))
	}
}

// cleanTraceParent returns s if it has the length and the characters of a traceparent, and otherwise "".
func cleanTraceParent(s string) string {
	if len(s) != 55 || strings.Trim(s, "0123456789abcdef-") != "" {
		return ""
	}
	return s
}

// An errorLogger is a logger that also reports errors that are likely to repeat, at most once a second.
type errorLogger struct {
	*slog.Logger
	lastReportTime clock.AtomicTime
}

func newErrorLogger(logger *slog.Logger) *errorLogger {
	if logger == nil {
		logger = slog.New(slog.DiscardHandler)
	}
	return &errorLogger{Logger: logger}
}

func (l *errorLogger) reportError(err error) {
	if time.Since(l.lastReportTime.Load()) >= time.Second {
		l.lastReportTime.SetNow()
		l.Error("a dialog cannot be read or written", "error", err)
	}
}
