// Package moqt is the session layer of Media over QUIC Transport, draft 18, as far as ACP needs it:
// SUBSCRIBE, FETCH and the two namespace requests, in both directions. It knows nothing of ACP.
//
// Each request is one blocking call that lasts as long as the request, on the side that makes it
// and on the side that serves it. Section numbers are the draft's.
package moqt

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/moqt/wire"
)

const (
	implementation = "acp-go"

	setupTimeout = 10 * time.Second
	// maxPendingRequests bounds the peer's requests that are neither accepted nor refused.
	maxPendingRequests = 2048
	// maxFetches bounds the fetches that are served at once. Others wait their turn.
	maxFetches = 16
	// maxEarlyDatagrams bounds those that are kept because they overtook their SUBSCRIBE_OK.
	maxEarlyDatagrams = 64
	// rememberedIDs is the least number of recent request IDs among which a repeat is noticed.
	rememberedIDs = 4096
)

// Config describes one end of a session.
type Config struct {
	Client bool
	// Authority and Path are those of the URI that was dialled. A server learns them
	// from SETUP on native QUIC, and is given the authority on WebTransport.
	Authority, Path string
	// StallTimeout is how long a stream may stall inside a message or an object, or wait to be opened.
	StallTimeout time.Duration
	// Streams bounds the peer's streams of each kind that are served at once. QUIC's own limit
	// is not enough: it lets the peer open another as soon as the last byte of one has been read.
	Streams int
}

// A Session is a MOQT session. Its methods may be called concurrently.
type Session struct {
	transport Transport
	config    Config
	ctx       context.Context
	cancel    context.CancelCauseFunc
	ready     chan struct{} // closed by the peer's SETUP
	hasSetup  atomic.Bool

	nextID, nextAlias atomic.Uint64

	// What this end asked for.
	subscriptions Table[uint64, *subscription] // by alias
	fetches       Table[uint64, chan *Reader]  // by request ID
	unanswered    atomic.Int64                 // SUBSCRIBEs

	// What the peer asked for.
	joinable        Table[uint64, *Publication] // by request ID
	published       Table[string, *Publication] // by track
	pendingRequests atomic.Int64
	fetching        *semaphore.Weighted

	mu                  sync.Mutex
	recentIDs, olderIDs map[uint64]bool
	watched             []*Request
	early               []*wire.Datagram
}

// Start exchanges SETUP. The context bounds only that. If it fails, the transport is closed.
func Start(ctx context.Context, t Transport, config Config) (*Session, error) {
	s := &Session{transport: t, config: config, ready: make(chan struct{}), fetching: semaphore.NewWeighted(maxFetches)}
	s.ctx, s.cancel = context.WithCancelCause(t.Context())
	setup := &wire.Setup{Implementation: implementation}
	if !config.Client {
		s.nextID.Store(1)
	} else if t.native() {
		setup.Authority, setup.Path = &config.Authority, &config.Path
	}
	defer context.AfterFunc(ctx, func() { s.fail(context.Cause(ctx)) })()
	defer time.AfterFunc(setupTimeout, func() {
		s.fail(&wire.SessionError{Code: wire.ControlMessageTimeout, Reason: "no SETUP came"})
	}).Stop()

	if err := s.sendSetup(setup); err != nil {
		s.fail(err)
	}
	go s.acceptStreams()
	select {
	case <-s.ready:
		go s.receiveDatagrams()
		return s, nil
	case <-s.ctx.Done():
		return nil, context.Cause(s.ctx)
	}
}

// sendSetup opens the control stream. It is our first stream, because some peers rely on that.
func (s *Session) sendSetup(setup *wire.Setup) error {
	b, err := wire.Append(nil, setup)
	if err != nil {
		return err
	}
	control, err := s.transport.openUni(s.ctx)
	if err == nil {
		_, err = control.Write(b)
	}
	return err
}

// Authority returns the authority that the client dialled.
func (s *Session) Authority() string { return s.config.Authority }

// Context ends with the session, and has the cause.
func (s *Session) Context() context.Context { return s.ctx }

// Close ends the session and all its requests.
func (s *Session) Close() { s.fail(&wire.SessionError{Code: wire.NoError, Reason: "closed"}) }

// fail ends the session, with the code of the first error if that has one.
func (s *Session) fail(err error) {
	s.cancel(err)
	fault, ok := errors.AsType[*wire.SessionError](context.Cause(s.ctx))
	if !ok {
		fault = new(wire.SessionError)
	}
	s.transport.close(fault)
}

// check ends the session if err is fatal to it. It returns err.
func (s *Session) check(err error) error {
	if _, fatal := errors.AsType[*wire.SessionError](err); fatal {
		s.fail(err)
	}
	return err
}

// acceptStreams gives each stream a goroutine: the ones that were opened first may arrive last.
func (s *Session) acceptStreams() {
	for slots := semaphore.NewWeighted(int64(s.config.Streams)); slots.Acquire(s.ctx, 1) == nil; {
		stream, err := s.transport.acceptUni(s.ctx)
		if err != nil {
			s.fail(err)
			return
		}
		go func() {
			s.readStream(stream)
			slots.Release(1)
		}()
	}
}

func (s *Session) readStream(stream receiveStream) {
	r := newReader(s, stream)
	kind, err := wire.ReadVarint(r.in)
	switch {
	case err != nil:
		_ = s.check(err)
	case kind == uint64(wire.TypeSetup):
		s.fail(s.readControl(r))
	case kind == wire.StreamPadding:
		_, _ = io.Copy(io.Discard, r.in)
	case kind == wire.StreamFetch:
		if s.deliverFetch(r) {
			return
		}
	default:
		if r.Subgroup, err = wire.ReadSubgroup(r.in, kind); s.check(err) == nil {
			s.deliverSubgroup(r)
		}
	}
	r.release()
}

var errGoAway = &wire.SessionError{Code: wire.NoError, Reason: "the peer sent GOAWAY"}

// readControl reads the peer's control stream, and returns why the session ends.
func (s *Session) readControl(r *Reader) error {
	if s.hasSetup.Swap(true) {
		return wire.Violation("a second control stream")
	}
	m, err := wire.ReadBody(r.in, wire.TypeSetup)
	if err == nil {
		if err := s.applySetup(m.(*wire.Setup)); err != nil {
			return err
		}
		close(s.ready)
		r.stream.idle()
		m, err = wire.Read(r.in)
	}
	if _, fatal := errors.AsType[*wire.SessionError](err); fatal {
		return err
	}
	if err != nil {
		// When the transport ends, its streams may learn of it first.
		select {
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		case <-time.After(100 * time.Millisecond):
			return wire.Violation("the control stream ended")
		}
	}
	switch bye, ok := m.(*wire.GoAway); {
	case !ok || bye.NextRequest == nil || bye.URI != "" && !s.config.Client:
		return wire.Violation("the control stream has something other than a valid GOAWAY")
	case *bye.NextRequest%2 != s.nextID.Load()%2:
		return &wire.SessionError{Code: wire.InvalidRequestID, Reason: "GOAWAY names a request of its sender"}
	}
	return errGoAway // what runs above us resumes on a new session, so there is nothing to wind down
}

func (s *Session) applySetup(m *wire.Setup) error {
	fault := func(code wire.SessionCode, reason string) error {
		return &wire.SessionError{Code: code, Reason: reason}
	}
	if s.config.Client || !s.transport.native() {
		switch {
		case m.Path != nil:
			return fault(wire.InvalidPath, "only a client on native QUIC sends PATH")
		case m.Authority != nil:
			return fault(wire.InvalidAuthority, "only a client on native QUIC sends AUTHORITY")
		}
		return nil
	}
	if m.Authority == nil {
		return fault(wire.InvalidAuthority, "SETUP has no AUTHORITY")
	}
	if u, err := url.Parse("moqt://" + *m.Authority); err != nil || u.Host == "" || strings.ContainsAny(*m.Authority, "/?#") {
		return fault(wire.MalformedAuthority, "AUTHORITY is not a URI's authority")
	}
	if m.Path != nil && *m.Path != "" {
		if _, err := url.Parse("moqt://host" + *m.Path); err != nil || !strings.ContainsAny((*m.Path)[:1], "/?") {
			return fault(wire.MalformedPath, "PATH is not a URI's path")
		}
	}
	s.config.Authority = *m.Authority
	return nil
}

// recordRequestID notes the ID of a request from the peer.
func (s *Session) recordRequestID(id uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if id%2 == s.nextID.Load()%2 || s.recentIDs[id] || s.olderIDs[id] {
		return &wire.SessionError{Code: wire.InvalidRequestID, Reason: "a request ID is repeated or has the wrong parity"}
	}
	if s.recentIDs == nil || len(s.recentIDs) == rememberedIDs {
		s.olderIDs, s.recentIDs = s.recentIDs, make(map[uint64]bool)
	}
	s.recentIDs[id] = true
	return nil
}

// An exchange is the stream of one request.
type exchange struct {
	session *Session
	in      *bufio.Reader
	from    receiveStream

	mu sync.Mutex
	to sendStream
}

func newExchange(s *Session, to sendStream, from receiveStream) *exchange {
	return &exchange{session: s, in: bufio.NewReaderSize(from, 256), from: from, to: to}
}

func (x *exchange) read() (wire.Message, error) {
	m, err := wire.Read(x.in)
	if bye, ok := m.(*wire.GoAway); ok {
		if err = errors.New("moqt: the peer sent GOAWAY for the request"); bye.NextRequest != nil || bye.URI != "" && !x.session.config.Client {
			err = wire.Violation("a request stream has a GOAWAY that is not valid there")
		}
	}
	return m, x.session.check(err)
}

func (x *exchange) write(m wire.Message) error {
	b, err := wire.Append(nil, m)
	if err != nil {
		return err
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	_ = x.to.SetWriteDeadline(time.Now().Add(x.session.config.StallTimeout))
	_, err = x.to.Write(b)
	return err
}

func (x *exchange) finish() {
	x.mu.Lock()
	defer x.mu.Unlock()
	_ = x.to.Close()
}

// abort cancels the request (§3.3.2).
func (x *exchange) abort() {
	x.to.reset()
	x.from.stop()
}

func (x *exchange) unexpected() error {
	return x.session.check(wire.Violation("a message is not valid on its request stream"))
}
