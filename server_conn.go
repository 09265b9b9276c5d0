package acp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/lease"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/recheck"
	"github.com/acp/acp/internal/succession"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wirejson"
)

const (
	// maxUnauthorizedBody is the largest body from a connection that has made no authorized request.
	maxUnauthorizedBody = 64 << 10
	// maxServerTransfers is how many assets may move at once on one connection.
	maxServerTransfers = 32
)

// A serverConn is a client's connection, as the server sees it.
type serverConn struct {
	connection
	server         *Server
	id             uint64   // names it in a hold
	agent          Identity // who the server is on it
	succession     string   // of the keys of agent, or ""
	rejectionError error    // the response to all its requests, if the server is full

	credential   connCredential
	attachments  recheck.Table[ADID, *attachment] // its passes reauthorize them
	responses    mailbox.Outbox[outboundControl]
	delivery     deliveryScheduler
	requestCount atomic.Uint64 // the CSeq number of the server's last request
}

// An outboundControl is a message for the control channel.
type outboundControl struct {
	message    *Message
	credit     credit // held until it is written, so that a client that does not read is not read either
	closeCause error  // unless nil, closes the connection after it
}

// A request is a message on its way through the server. It is answered or dropped exactly once.
type request struct {
	Message
	conn      *serverConn
	credit    credit
	startTime time.Time
	admission admission
	owner     Identity // of the dialogs that it may use
	hasWaited bool     // for progress from another server

	response *Message // what is sent if its transaction commits
}

func newServerConn(s *Server, conn Conn) *serverConn {
	c := &serverConn{server: s, id: newRandomID(), agent: cmp.Or(conn.Endpoints().Local, s.opts.Identity)}
	c.succession = succession.SelectLongest(c.agent,
		succession.Get(s.opts.IdentityKey), succession.Get(conn.Endpoints().Signer), succession.Get(s.opts.Signatures.Signer))
	c.init(conn, &s.dialogs.Pool, maxServerTransfers)
	c.responses.Init(c.pool, 0, c.sendControl)
	c.delivery.init(c)
	return c
}

var errNeverAuthorized = fmt.Errorf("acp: the connection made no authorized request within %v", T2)

// serve handles the connection until it ends.
func (c *serverConn) serve() {
	endpoints := c.conn.Endpoints()
	c.setCredential(endpoints.Peer, endpoints.Expires)
	authorizationTimer := time.AfterFunc(T2, func() {
		if !c.credential.isAuthorized.Load() {
			c.close(errNeverAuthorized)
		}
	})
	defer authorizationTimer.Stop()
	err := c.receiveAll(c)
	c.server.logger.Debug("connection ended", "peer", c.release(), "cause", err)
}

// release detaches a connection that has ended, and returns its identity.
func (c *serverConn) release() Identity {
	for _, a := range c.attachments.Close() {
		a.requestDetach("", "")
	}
	return c.releaseCredential()
}

// MaxBody implements Receiver.
func (c *serverConn) MaxBody() int {
	if c.credential.isAuthorized.Load() {
		return c.server.opts.Limits.Body
	}
	return min(maxUnauthorizedBody, c.server.opts.Limits.Body)
}

// ReserveBody implements BodyReserver. One body is always accepted, whatever the limits.
func (c *serverConn) ReserveBody(size int) (release func(), err *Error) {
	return c.reserveDialogBody(ADID{}, size)
}

func (c *serverConn) reserveDialogBody(id ADID, size int) (release func(), err *Error) {
	if size <= largeBody {
		return nil, nil
	}
	owner := c.getQuotaOwner(id)
	release = c.countInbound(owner, size)
	inbound, limits := &c.server.inboundBytes, &c.server.opts.Limits
	switch {
	case int64(inbound.Get(owner)) > max(int64(size), limits.IdentityInboundBytes):
		err = c.server.refuseOverLimit("IdentityInboundBytes", "an identity may be sending %d bytes of large entries at once", limits.IdentityInboundBytes)
	case int64(inbound.Get(allOwners)) > max(int64(size), limits.InboundBytes):
		err = c.server.refuseOverLimit("InboundBytes", "the server may be receiving %d bytes of large entries at once", limits.InboundBytes)
	default:
		return release, nil
	}
	release()
	return nil, err
}

// countInbound counts a large body until release is called.
func (c *serverConn) countInbound(owner Identity, size int) (release func()) {
	add := func(delta int) {
		c.server.inboundBytes.Add(allOwners, delta)
		if owner != allOwners {
			c.server.inboundBytes.Add(owner, delta)
		}
	}
	add(size)
	return func() { add(-size) }
}

// Message implements Receiver.
func (c *serverConn) Message(ch Channel, m *Message) {
	if m.Method == "" {
		return // the response to a request of the server
	}
	var releaseInbound func()
	if len(m.Body) > largeBody {
		releaseInbound = c.countInbound(c.getQuotaOwner(m.ADID), len(m.Body)) // the reservation for reading it has ended
	}
	credit, ok := c.acquireCredit(ch, m)
	credit.onRelease = releaseInbound
	if !ok {
		credit.release()
		return
	}
	r := &request{Message: *m, conn: c, credit: credit, startTime: c.server.opts.Hooks.startRequest()}
	err := cmp.Or(checkRequestForm(ch, m), c.rejectionError)
	if err == nil {
		err = c.admit(r)
	}
	if err == nil && !r.dispatch() {
		err = errDraining
	}
	if err != nil {
		r.respondError(err)
	}
}

// dispatch hands r to its handler, and reports false if the server has stopped.
func (r *request) dispatch() bool {
	switch s := r.conn.server; r.Method {
	case MethodIdentify:
		r.conn.handleIdentify(r)
		return true
	case MethodList:
		if r.Get(fieldSelection) != "" {
			return s.startWorker(func() { r.respondWith(s.handleListByActivity) })
		}
		return s.startWorker(func() { r.respondWith(s.handleList) })
	case MethodFork:
		return s.startWorker(func() { r.respondWith(s.handleFork) })
	default:
		return s.dialogs.Post(r.ADID, r.handle)
	}
}

// checkRequestForm checks what every request must have.
func checkRequestForm(ch Channel, m *Message) error {
	isAppend, needsDialog := m.Method == MethodAppend, m.Method != MethodList && m.Method != MethodIdentify
	switch {
	case getHandler(m.Method) == nil && needsDialog && m.Method != MethodFork:
		return newRefusal(StatusNotImplemented, "the method %s is not implemented", syntax.Quote(m.Method))
	case isAppend != (ch == LogChannel):
		return newRefusal(StatusBadRequest, "%s does not travel on the %s channel", m.Method, ch)
	case m.CSeq.Number == 0:
		return newRefusal(StatusBadRequest, "CSeq is missing")
	case m.CSeq.Method != m.Method:
		return newRefusal(StatusBadRequest, "CSeq names %s in a %s", syntax.Quote(m.CSeq.Method), m.Method)
	case m.ADID.IsZero() && needsDialog:
		return newRefusal(StatusBadRequest, "ADID is missing")
	case m.From == "" && !isAppend:
		return newRefusal(StatusBadRequest, "From is missing")
	case max(len(m.URI), len(m.From), len(m.Author)) > maxURI:
		return newRefusal(StatusTooLarge, "a request URI and an identity may each have %d bytes", maxURI)
	}
	return nil
}

// Malformed implements Receiver.
func (c *serverConn) Malformed(ch Channel, bad *MessageError) {
	var closeCause error
	if bad.Fatal && ch == ControlChannel {
		closeCause = bad
	}
	if bad.Head.Status != 0 && closeCause == nil {
		return // a response gets no response
	}
	if credit, ok := c.acquireCredit(ControlChannel, bad.Head); ok {
		c.responses.Put(outboundControl{newErrorResponse(bad.Head, bad.Err), credit, closeCause})
	}
}

// Datagram implements Receiver.
func (c *serverConn) Datagram(b []byte) {
	if d, ok := datagram.Parse(b); ok && d.IsMedia && c.attachments.Get(d.ID) != nil {
		c.server.frames.Publish(d.ID, d)
		c.server.bus.Publish(d.ID, notice.Frame, b[:min(len(b), MaxNotice-notice.HeaderSize)])
	}
}

// sendRequest sends the client a request about an attachment. Its response changes nothing.
func (c *serverConn) sendRequest(a *attachment, m *Message) {
	m.URI, m.CSeq, m.ADID, m.From = a.admission.URI, CSeq{c.requestCount.Add(1), m.Method}, a.id, c.agent
	c.responses.Put(outboundControl{message: m})
}

func (c *serverConn) sendControl(batch []outboundControl) {
	messages := make([]*Message, len(batch))
	for i, out := range batch {
		messages[i] = out.message
	}
	c.sendMessages(ControlChannel, messages...)
	for _, out := range batch {
		out.credit.release()
		if out.closeCause != nil {
			c.close(out.closeCause)
		}
	}
}

func (r *request) respond(m *Message) {
	method := r.Method
	if m.Status == StatusNotImplemented {
		method = "unknown" // a peer must not choose the labels of a metric
	}
	r.conn.server.opts.Hooks.finishRequest(method, m.Status, r.startTime)
	r.conn.responses.Put(outboundControl{message: m, credit: r.credit})
}

// respondWith runs a handler that needs no actor.
func (r *request) respondWith(handle func(*request) error) {
	r.response = newResponse(&r.Message, StatusOK)
	switch err := handle(r); {
	case r.conn.isClosed():
		r.credit.release()
	case err != nil:
		r.respondError(err)
	default:
		r.respond(r.response)
	}
}

func (r *request) respondError(err error) {
	m := newErrorResponse(&r.Message, r.conn.server.toRefusal(err))
	if challenge, ok := errors.AsType[*challengeError](err); ok {
		m.Set(fieldChallenge, challenge.nonce)
	}
	r.respond(m)
}

var errDiskFull = newRefusal(StatusUnavailable, "the server's disk is full")

// toRefusal turns any error into one that a client may see. The text of a dependency's error may name hosts and files.
func (s *Server) toRefusal(err error) *Error {
	if refusal := asRefusal(err); refusal != nil {
		if refusal.Status == StatusForbidden && s.opts.HideDialogs && !errors.As(err, new(*forgeryError)) {
			return errNoDialog
		}
		return refusal
	}
	s.logger.reportError(err)
	switch {
	case !isDependencyError(err) && errors.Is(err, ErrDamaged):
		return newRefusal(StatusInternalError, "%s", strings.TrimPrefix(err.Error(), "acp: "))
	case !isDependencyError(err):
		return newRefusal(StatusInternalError, "internal error")
	case !isStoreError(err):
		return newRefusal(StatusUnavailable, "the server cannot get the keys to sign or verify an entry")
	case isDiskFull(err):
		return errDiskFull
	case errors.Is(err, fs.ErrPermission):
		return newRefusal(StatusUnavailable, "the server may not write to its store")
	}
	return newRefusal(StatusUnavailable, "the server's store is unavailable")
}

// The response to LIST has a line for each dialog, and an After field if there are more:
//
//	adid SP tail-seq SP tail-hash SP ("open" / "terminated") SP created SP updated SP uri LF
//
// The times are Unix milliseconds.
const (
	listType     = "application/acp-list"
	listPageSize = 100
)

// handleList responds with a page of the sender's dialogs.
func (s *Server) handleList(r *request) error {
	after, _ := ParseADID(r.Get(fieldAfter)) // zero if there is none
	heads, err := s.listHeads(r.conn.ctx, after, r.listOwners())
	if err != nil {
		return err
	}
	response := r.response
	response.ContentType = listType
	for i, head := range heads {
		var record serverRecord
		if err := decodeHead(head, &record); err != nil {
			s.logger.reportError(err)
		} else if r.isFromOwner(&record) && r.conn.servesAgent(record.agent) && !record.summary.isUnfinishedFork && !s.isExpired(&record, s.store.getTime()) {
			response.Body = appendListLine(response.Body, head.ID, &record)
		}
		if i+1 == listPageSize || len(response.Body) > largeBody {
			response.Set(fieldAfter, head.ID.String())
			break
		}
	}
	return nil
}

// handleListByActivity responds to a LIST with a Selection.
func (s *Server) handleListByActivity(r *request) error {
	query, err := parseDialogQuery(&r.Message)
	if err != nil {
		return err
	}
	list, err := s.listByActivity(r.conn.ctx, query, r.listOwners(), func(record *serverRecord) bool {
		return r.isFromOwner(record) && r.conn.servesAgent(record.agent)
	})
	if err == nil {
		r.response.ContentType = wirejson.ListType
		r.response.Body, err = formatList(list)
	}
	return err
}

// forkResponseTimeout is how long the server copies for one FORK. Then it responds with 206, well within T1.
const forkResponseTimeout = time.Second

func (s *Server) handleFork(r *request) error {
	id, err := ParseADID(r.Get(fieldFork))
	if err != nil {
		return newRefusal(StatusBadRequest, "Fork-ADID is missing")
	}
	isComplete, err := s.fork(r.conn.ctx, r.ADID, id, r.Position(), time.Now().Add(forkResponseTimeout), func(source *snapshot[serverRecord]) error {
		if err := r.checkAccess(source); err != nil {
			return err
		}
		return cmp.Or(r.checkMayCreate(id), r.authorizeAs(MethodResume, r.ADID, r.URI), r.authorizeAs(MethodInitiate, id, r.URI))
	})
	if !isComplete {
		r.response.Status = StatusReplay
	}
	return err
}

func appendListLine(b []byte, id ADID, record *serverRecord) []byte {
	status := "open"
	if record.log.terminated {
		status = "terminated"
	}
	tail := record.log.tail
	return fmt.Appendf(b, "%s %d %s %s %d %d %s\n", id, tail.Seq, tail.Hash, status, record.created, record.updated, record.uri)
}

// listHeads returns the next page of heads of each owner, merged in order.
func (s *Server) listHeads(ctx context.Context, after ADID, owners []Identity) (heads []Head, err error) {
	for _, owner := range owners {
		end := len(heads) + listPageSize
		for head, err := range s.store.List(ctx, Filter{Owner: owner, After: after}) {
			if err != nil {
				return nil, s.store.wrapReadError(ctx, err)
			}
			heads = append(heads, head)
			if len(heads) == end {
				break
			}
		}
	}
	slices.SortFunc(heads, func(a, b Head) int { return bytes.Compare(a.ID[:], b.ID[:]) })
	return heads, nil
}

// logSource is the LogSource of a server, for bindings on which the client pulls the log.
type logSource struct{ server *Server }

// Range brings the actor up to date with the store. Follow would take a snapshot that is behind the result for a rollback.
func (s logSource) Range(ctx context.Context, id ADID) (Range, error) {
	return s.server.dialogs.Call(ctx, id, func(a *serverActor) (Range, error) {
		if err := a.update(fillNothing); err != nil {
			return Range{}, err
		} else if !a.exists() {
			return Range{}, errNoDialog
		}
		return Range{From: a.record.log.MinSeq(), To: a.record.log.tail.Seq}, nil
	})
}

func (s logSource) Entries(ctx context.Context, id ADID, r Range) iter.Seq2[*Message, error] {
	return func(yield func(*Message, error) bool) {
		if info, err := s.server.store.readInfo(ctx, id); err != nil {
			yield(nil, err)
		} else {
			s.yieldRange(ctx, id, info.Address.URI, cmp.Or(info.Account.Identity(), info.Principal), r, yield)
		}
	}
}

// yieldRange yields the entries in a range, and reports whether to continue.
func (s logSource) yieldRange(ctx context.Context, id ADID, uri string, quotaOwner Identity, r Range, yield func(*Message, error) bool) bool {
	lastReport := time.Now()
	yieldEntry := func(e *storedEntry, err error) bool {
		if err != nil {
			yield(nil, err)
			return false
		}
		if time.Since(lastReport) > lease.HoldMargin/2 {
			lastReport = time.Now()
			s.server.dialogs.Notify(id, (*serverActor).recordPull)
		}
		return yield(&Message{Method: MethodAppend, URI: uri, ADID: id, Entry: e.Entry}, nil)
	}
	for {
		var large *storedEntry // ends the read, since the store's iterator would keep it in memory during a wait
		for e, err := range s.server.store.listEntries(ctx, id, r) {
			if err == nil && e.estimateSize() > maxUnbudgetedSend {
				large = e
				break
			} else if !yieldEntry(e, err) {
				return false
			}
		}
		if large == nil {
			return true
		}
		seq := large.Seq
		if !s.yieldBudgeted(ctx, id, quotaOwner, large, yieldEntry) {
			return false
		}
		if r.Reverse {
			r.To = seq - 1
		} else {
			r.From = seq + 1
		}
	}
}

// yieldBudgeted yields an entry that counts against Limits.OutboundBytes, and reports whether to continue.
func (s logSource) yieldBudgeted(ctx context.Context, id ADID, principal Identity, e *storedEntry, yield func(*storedEntry, error) bool) bool {
	seq := e.Seq
	ticket, err := s.server.acquireOutbound(ctx, principal, e.estimateSize(), func() { e = nil })
	defer ticket.Cancel()
	if err != nil || e != nil {
		return yield(e, err)
	}
	for e, err := range s.server.store.listEntries(ctx, id, Range{From: seq, To: seq}) {
		return yield(e, err)
	}
	return true // it was discarded during the wait
}

// recordPull keeps the hold of a client that pulls the log while it catches up, as delivery does for the others.
func (a *serverActor) recordPull() {
	if holder := a.hold.holder; holder != nil {
		holder.mu.Lock()
		defer holder.mu.Unlock()
		if holder.nextSeq == 0 {
			holder.lastProgressTime.SetNow()
		}
	}
}

func (s logSource) Follow(ctx context.Context, id ADID, after uint64) iter.Seq2[*Message, error] {
	type growth struct {
		uri        string
		quotaOwner Identity
		last, tail Position
		isKnown    bool // the digest of last is, since the log has been seen to end there
	}
	return func(yield func(*Message, error) bool) {
		for next := (growth{last: Position{Seq: after}}); ; {
			state := next
			grown, err := s.server.dialogs.Await(ctx, id, nil, func(a *serverActor) (growth, bool, error) {
				state.uri, state.quotaOwner, state.tail = a.record.uri, a.record.getQuotaOwner(), a.record.log.tail
				switch {
				case !a.exists():
					return state, true, errNoDialog
				case state.tail.Seq < state.last.Seq || state.isKnown && state.tail.Seq == state.last.Seq && state.tail != state.last:
					return state, true, ErrRolledBack
				case state.tail.Seq == state.last.Seq:
					state.last, state.isKnown = state.tail, true
					return state, false, nil
				}
				a.recordPull()
				return state, true, nil
			})
			if err != nil {
				yield(nil, err)
				return
			}
			yieldLinked := func(m *Message, err error) bool {
				if err == nil && grown.isKnown && m.Seq == grown.last.Seq+1 && m.Prev != grown.last.Hash {
					m, err = nil, ErrRolledBack
				}
				return yield(m, err) && err == nil
			}
			if !s.yieldRange(ctx, id, grown.uri, grown.quotaOwner, Range{From: grown.last.Seq + 1, To: grown.tail.Seq}, yieldLinked) {
				return
			}
			next = growth{last: grown.tail, isKnown: true}
		}
	}
}

// refuseOverLimit returns the refusal for a limit, and reports it.
func (s *Server) refuseOverLimit(limit, format string, args ...any) *Error {
	if hook := s.opts.Hooks.OverLimit; hook != nil {
		hook(limit)
	}
	return newRefusal(StatusOverLimit, format, args...)
}
