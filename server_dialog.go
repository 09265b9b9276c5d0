package acp

import (
	"cmp"
	"context"
	"errors"
	"io"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/syntax"
)

// How the server's application acts for a principal, and follows a dialog. Each call is a
// request on a connection inside the process, so it meets the same handlers and limits as a client's.

// ListForCaller returns a page of the dialogs that a caller may use, as [Client.List] does.
func (s *Server) ListForCaller(ctx context.Context, c Caller, opts *ListOptions) (DialogPage, error) {
	return s.DialogForCaller(c, ADID{}).serve(ctx, MethodList, func(ctx context.Context, r *request) (DialogPage, error) {
		query, err := newDialogQuery(opts)
		if err != nil {
			return DialogPage{}, err
		}
		list, err := s.listByActivity(ctx, query, slices.Compact(slices.Sorted(slices.Values(r.listOwners()))), func(record *serverRecord) bool {
			return r.isFromOwner(record) && r.conn.servesAgent(record.agent) && getURIPath(record.uri) == getURIPath(r.URI)
		})
		return list.toPage(), err
	})
}

// A CallerDialog is the principal's side of a dialog, inside the server's process. Each method asks the [Authorizer],
// and checks the owner, the limits and the quotas as for a client. Its error is an [*Error] that the caller may
// be shown, or the cause that ended the context. The methods may be called from any goroutine.
type CallerDialog struct {
	dialog ServerDialog
	caller Caller
}

// DialogForCaller returns a dialog as a caller sees it. The dialog need not exist.
func (s *Server) DialogForCaller(c Caller, id ADID) *CallerDialog {
	return &CallerDialog{*s.Dialog(id), c}
}

// ID returns the dialog's ADID.
func (d *CallerDialog) ID() ADID { return d.dialog.id }

// Create begins the dialog, with a Session-TTL that is [Limits.TTL] if ttl is 0. If the caller already has the dialog,
// it only restarts its TTL. To start a turn in the agent's name, call [ServerDialog.Start] next.
func (d *CallerDialog) Create(ctx context.Context, ttl time.Duration) error {
	if ttl != 0 && ttl < time.Second {
		return newRefusal(StatusBadRequest, "ttl must be 0 or >= 1s, got %v", ttl)
	}
	return d.transact(ctx, MethodInitiate, func(a *serverActor, tx *serverTransaction, r *request) error {
		if a.exists() && r.isFromOwner(&a.record) && r.conn.servesAgent(a.record.agent) {
			restartTTL(tx)
			return nil
		}
		r.setNumber(fieldTTL, uint64(cmp.Or(ttl, a.server.opts.Limits.TTL)/time.Second))
		return r.fill(a, tx)
	})
}

// Append commits an input or a meta entry, and returns it. If its [Content.Key] has been sent before, it returns
// that entry. After a failure of the store the entry may be committed, so repeat the call with the same key.
func (d *CallerDialog) Append(ctx context.Context, content Content) (Entry, error) {
	result := new(Entry) // belongs to the actor until the transaction has succeeded
	e, invalid := content.toEntry(Input, d.dialog.server.opts.Limits.Body)
	e.Author = d.caller.getSender()
	if err := d.transact(ctx, MethodAppend, func(a *serverActor, tx *serverTransaction, r *request) (err error) {
		if invalid != nil {
			return invalid
		}
		r.Entry = tx.record.log.Next(e)
		if err = r.fill(a, tx); err == nil && r.response.Seq == r.Seq {
			*result = r.cloneForUser(0)
		} else if err == nil {
			*result, err = a.readCommitted(e, r.response.Seq)
		}
		return err
	}); err != nil {
		return Entry{}, err
	}
	return *result, nil
}

// CheckContent returns the error that Append would now return for content's form, its key, its wait or a limit. It stores nothing.
func (d *CallerDialog) CheckContent(ctx context.Context, content Content) error {
	e, invalid := content.toEntry(Input, d.dialog.server.opts.Limits.Body)
	e.Author = d.caller.getSender()
	_, err := d.delegate(ctx, MethodAppend, func(ctx context.Context) (any, error) {
		err := d.dialog.submit(ctx, func(a *serverActor, tx *serverTransaction) error {
			next := tx.record.log.Next(e)
			if err := cmp.Or(invalid, a.checkPrincipalEntry(&next)); err != nil {
				return err
			} else if seq, err := a.lookUpKey(&next); err != nil || seq != 0 {
				return err
			}
			if err := cmp.Or(a.checkOpenTurns(&next), a.server.checkLogQuota(&tx.record, next.estimateSize(), 1)); err != nil {
				return err
			} else if link := next.Link(); next.Type == Input && link.Kind != LinkNone {
				return cmp.Or(a.routeInput(tx, &next, link), errCheckPassed)
			}
			return nil
		})
		if errors.Is(err, errCheckPassed) {
			err = nil
		}
		return nil, err
	})
	return err
}

// errCheckPassed rolls back a transaction that has only tested an input.
var errCheckPassed = errors.New("acp: the check has passed")

// Cancel aborts the turn of an input, unless it is closed already. To cancel a run that waits, append [CancelRun].
func (d *CallerDialog) Cancel(ctx context.Context, input uint64) error {
	_, err := d.serve(ctx, MethodCancel, func(ctx context.Context, r *request) (*Message, error) {
		r.Target = input
		return exchangeLocally(ctx, r)
	})
	return err
}

// Delete erases the dialog with its assets, and stops its turns.
func (d *CallerDialog) Delete(ctx context.Context) error {
	return d.transact(ctx, MethodDelete, func(a *serverActor, tx *serverTransaction, r *request) error { return r.fill(a, tx) })
}

// Info describes the dialog.
func (d *CallerDialog) Info(ctx context.Context) (DialogInfo, error) {
	return d.serve(ctx, MethodResume, d.readInfo)
}

// Waits returns the open waits of the dialog's runs, the oldest run first.
func (d *CallerDialog) Waits(ctx context.Context) ([]Wait, error) {
	return d.delegate(ctx, MethodRetrieve, d.dialog.Waits)
}

// History yields the entries in a range, as [History] does.
func (d *CallerDialog) History(ctx context.Context, r Range) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		if _, err := d.delegate(ctx, MethodResume, func(ctx context.Context) (any, error) {
			for e, err := range d.dialog.History(ctx, r) {
				if err = cmp.Or(err, ctx.Err()); err != nil || !yield(e, nil) {
					return nil, err
				}
			}
			return nil, nil
		}); err != nil {
			yield(Entry{}, err)
		}
	}
}

// UpdateMetadata changes the dialog's [Metadata].
func (d *CallerDialog) UpdateMetadata(ctx context.Context, update MetadataUpdate) error {
	_, err := d.delegate(ctx, MethodUpdate, func(ctx context.Context) (any, error) { return nil, d.dialog.UpdateMetadata(ctx, update) })
	return err
}

// Fork is [ServerDialog.Fork] for the caller.
func (d *CallerDialog) Fork(ctx context.Context, id ADID, through uint64) (*CallerDialog, error) {
	return d.serve(ctx, MethodFork, func(ctx context.Context, r *request) (*CallerDialog, error) {
		r.Seq = through
		r.Set(fieldFork, id.String())
		for {
			r.response = newResponse(&r.Message, StatusOK)
			if err := cmp.Or(ctx.Err(), d.dialog.server.handleFork(r)); err != nil || r.response.Status == StatusOK {
				return d.dialog.server.DialogForCaller(d.caller, id), err
			}
		}
	})
}

// Attach is [ServerDialog.Attach] for the caller.
func (d *CallerDialog) Attach(ctx context.Context, src io.Reader, a Asset) (Asset, error) {
	upload := &uploadReader{src: src, server: d.dialog.server, owner: cmp.Or(d.caller.Account.Identity(), d.caller.Device)}
	defer upload.release()
	return d.delegate(ctx, MethodRetrieve, func(ctx context.Context) (Asset, error) { return d.dialog.Attach(ctx, upload, a) })
}

// OpenAsset reads a complete asset of the dialog. Reading fails once the caller would no longer be admitted.
func (d *CallerDialog) OpenAsset(ctx context.Context, ref Digest) (content io.ReadCloser, size int64, err error) {
	r, err := d.admit(ctx, MethodRetrieve)
	if err != nil {
		return nil, 0, err
	}
	store := d.dialog.server.store
	record, err := store.readAsset(d.ID(), ref)
	_, refusal := d.readInfo(ctx, r)
	if err = cmp.Or(refusal, err); err == nil && !record.isComplete {
		err = errNoAsset
	} else if err == nil {
		content, err = store.openAsset(ctx, d.ID(), Asset{Ref: ref, Size: record.size}, record)
	}
	if err != nil {
		defer r.conn.close(ErrClosed)
		return nil, 0, explainLocalError(ctx, r, err)
	}
	return &localAsset{content, r.conn, r.conn.newTransferCheck(r.admission)}, record.size, nil
}

// A localAsset keeps the connection of its request until it is closed.
type localAsset struct {
	content io.ReadCloser
	conn    *serverConn
	check   func(offset int64) error
}

func (a *localAsset) Read(p []byte) (int, error) {
	if err := cmp.Or(a.check(0), context.Cause(a.conn.ctx)); err != nil {
		return 0, err
	}
	return a.content.Read(p)
}

func (a *localAsset) Close() error {
	a.conn.close(ErrClosed)
	return a.content.Close()
}

// EventsAfter is [ServerDialog.EventsAfter] for the caller, who meanwhile counts as an attached device.
// It also ends with an error when the caller would no longer be admitted, or is disconnected.
func (d *CallerDialog) EventsAfter(ctx context.Context, after Position) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		f := newFollower(&d.dialog, after, yield)
		for {
			_, err := d.serve(ctx, MethodResume, func(ctx context.Context, r *request) (any, error) {
				return nil, f.follow(ctx, func(a *serverActor, tx *serverTransaction) error {
					r.Tail, r.HasTail = tx.record.log.tail, true
					return r.fill(a, tx)
				})
			})
			// Like a client, it attaches again, and so learns whether it still may.
			if !errors.Is(err, errDetached) {
				f.yieldError(err)
				return
			}
		}
	}
}

// serve admits a request, and calls handle with a context that ends with the request's connection.
func (d *CallerDialog) serve[T any](ctx context.Context, method string, handle func(context.Context, *request) (T, error)) (zero T, err error) {
	r, err := d.admit(ctx, method)
	if err != nil {
		return zero, err
	}
	defer r.conn.close(ErrClosed)
	requestCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.conn.ctx, cancel)()
	result, err := handle(requestCtx, r)
	if err != nil {
		return zero, explainLocalError(ctx, r, err)
	}
	return result, nil
}

// admit returns an authorized request on a connection of its own, which the caller of admit closes.
func (d *CallerDialog) admit(ctx context.Context, method string) (*request, error) {
	s, caller := d.dialog.server, &d.caller
	if err := cmp.Or(context.Cause(ctx), caller.validate()); err != nil {
		return nil, err
	} else if _, err := ParseADID(d.ID().String()); err != nil && method != MethodList {
		return nil, withDefaultStatus(StatusBadRequest, err)
	}
	conn := &localConn{endpoints: Endpoints{Local: caller.Address.Agent, Peer: caller.getSender()}, responses: make(chan *Message, 1)}
	c := newServerConn(s, conn)
	conn.close = c.close
	if err := s.acceptLocal(c); err != nil {
		return nil, err
	}
	r := &request{conn: c, startTime: s.opts.Hooks.startRequest()}
	r.Message = Message{Method: method, URI: caller.Address.URI, CSeq: CSeq{1, method}, ADID: d.ID(), From: caller.getSender(), To: caller.Address.Agent}
	r.Set(fieldExtensions, localExtensions)
	r.admission = admission{Request: Request{From: r.From, Method: method, URI: r.URI, ADID: r.ADID, Grant: caller.Grant, Account: caller.Account}, isLocal: true}
	r.owner = cmp.Or(caller.Account.Identity(), s.getDeviceOwner(&r.admission))
	r.admission.owner = r.owner
	var err error = errTokenExpired
	if !r.admission.isExpired() {
		err = s.authorize(ctx, &r.admission)
	}
	if err == nil {
		err = c.markAuthorized(r.admission.getQuotaOwner())
	}
	if err != nil {
		c.close(ErrClosed)
		return nil, s.toRefusal(err)
	}
	return r, nil
}

// localExtensions are those that a localConn offers.
const localExtensions = accountsExtension + ", " + successionExtension

// errDetached ends a request whose attachment the server has ended.
var errDetached = errors.New("acp: the server has detached the dialog")

// explainLocalError returns what a caller may know of the error that has ended a request.
func explainLocalError(ctx context.Context, r *request, err error) error {
	switch s, cause := r.conn.server, context.Cause(r.conn.ctx); {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, ErrClosed) || errors.Is(cause, ErrClosed):
		return errDraining
	case cause == nil:
		return s.toRefusal(err)
	case s.disconnections.check(&r.admission) != nil:
		return s.disconnections.check(&r.admission)
	case r.Method == MethodResume && r.conn.conn.(*localConn).wasAttached.Load():
		return errDetached
	}
	return newRefusal(StatusUnavailable, "the server has interrupted the request, and its outcome is unknown")
}

// acceptLocal counts c among the server's connections until it is closed.
func (s *Server) acceptLocal(c *serverConn) error {
	if !s.acceptedConnections.TryAcquire(1) {
		return s.refuseOverLimit("Connections", "this server may have %d connections", s.opts.Limits.Connections)
	}
	if s.isDraining.Load() || !s.addWorker(func() { s.conns[c] = struct{}{} }) {
		s.acceptedConnections.Release(1)
		return errDraining
	}
	c.setCredential(c.conn.Endpoints().Peer, time.Time{})
	context.AfterFunc(c.ctx, func() {
		c.release()
		s.acceptedConnections.Release(1)
		s.removeWorker(func() { delete(s.conns, c) })
	})
	return nil
}

// transact commits what fill puts in a transaction for a request.
func (d *CallerDialog) transact(ctx context.Context, method string, fill handler) error {
	_, err := d.serve(ctx, method, func(ctx context.Context, r *request) (any, error) {
		err := d.dialog.submit(ctx, func(a *serverActor, tx *serverTransaction) error { return fill(a, tx, r) })
		status := StatusOK
		if err != nil {
			status = cmp.Or(asRefusal(err), ErrUnavailable).Status
		}
		d.dialog.server.opts.Hooks.finishRequest(method, status, r.startTime)
		return nil, err
	})
	return err
}

// delegate calls a method of the agent's side, if the dialog is the caller's.
func (d *CallerDialog) delegate[T any](ctx context.Context, method string, call func(context.Context) (T, error)) (T, error) {
	return d.serve(ctx, method, func(ctx context.Context, r *request) (result T, err error) {
		if _, err := d.readInfo(ctx, r); err != nil {
			return result, err
		}
		return call(ctx)
	})
}

// readInfo describes the dialog, if r may use it.
func (d *CallerDialog) readInfo(ctx context.Context, r *request) (DialogInfo, error) {
	s := d.dialog.server
	head, err := s.store.Load(ctx, d.ID())
	if err != nil {
		return DialogInfo{}, s.store.wrapReadError(ctx, err)
	} else if head.Version == 0 {
		return DialogInfo{}, errNoDialog
	}
	latest := snapshot[serverRecord]{version: head.Version}
	if err := decodeHead(head, &latest.record); err != nil {
		return DialogInfo{}, err
	}
	return describeDialog(head, &latest.record), r.checkAccess(&latest)
}

// exchangeLocally dispatches a request as if it had arrived, and waits for the response.
func exchangeLocally(ctx context.Context, r *request) (*Message, error) {
	if !r.dispatch() {
		return nil, errDraining
	}
	select {
	case response := <-r.conn.conn.(*localConn).responses:
		if !response.isSuccess() {
			return nil, response.getRefusal()
		}
		return response, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// A localConn is the Conn of one request from inside the process. It is a Follower that pulls the log.
type localConn struct {
	endpoints   Endpoints
	responses   chan *Message
	close       context.CancelCauseFunc
	wasAttached atomic.Bool
}

func (c *localConn) Endpoints() Endpoints            { return c.endpoints }
func (c *localConn) Receive(Receiver) error          { return errors.ErrUnsupported }
func (c *localConn) SendDatagram(ADID, []byte) error { return nil }
func (c *localConn) Close() error                    { return nil }
func (c *localConn) Detached(ADID)                   { c.close(errDetached) }

func (c *localConn) Attached(ADID, uint64) (push bool) {
	c.wasAttached.Store(true)
	return false
}

func (c *localConn) OpenAsset(context.Context, ADID, uint64) (io.WriteCloser, error) {
	return nil, errors.ErrUnsupported
}

func (c *localConn) Send(_ Channel, messages ...*Message) error {
	for _, m := range messages {
		if m.Method == "" {
			c.responses <- new(*m) // a connection has one request
		}
	}
	return nil
}

// EventsAfter yields the entries after a position, and then what happens, whichever server runs the turn: each an [Entry],
// [Progress], [Discard], [Metadata] or [Gap]. An event that is being written comes from its first byte. If the log no longer
// has the reader's last entry, a [Rollback] voids all entries, and the log follows again. A zero after.Hash is not compared.
//
// A slow reader delays nobody, and misses no entry. The sequence ends after a terminated
// dialog's last entry, and with an error when ctx ends, the dialog is gone or the server stops.
func (d *ServerDialog) EventsAfter(ctx context.Context, after Position) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		f := newFollower(d, after, yield)
		f.yieldError(f.follow(ctx, func(*serverActor, *serverTransaction) error { return nil }))
	}
}

// A follower turns views into events. It belongs to the reader's goroutine.
type follower struct {
	dialog    *ServerDialog
	yield     func(Event, error) bool
	isStopped bool // by the reader
	last      Position
	metadata  string
	tracker   progress.Tracker
}

func newFollower(d *ServerDialog, after Position, yield func(Event, error) bool) *follower {
	return &follower{dialog: d, yield: yield, last: Position{min(after.Seq, syntax.MaxNumber), after.Hash}}
}

// yieldEvent reports whether the reader continues.
func (f *follower) yieldEvent(event Event) bool {
	f.isStopped = f.isStopped || !f.yield(event, nil)
	return !f.isStopped
}

func (f *follower) yieldError(err error) {
	if err != nil && !f.isStopped {
		f.yield(nil, err)
	}
}

// follow commits attach, and then yields events until the reader stops, the dialog ends or there is an error.
func (f *follower) follow(ctx context.Context, attach func(*serverActor, *serverTransaction) error) error {
	d, feed := f.dialog, &viewFeed{wakeUp: make(chan struct{}, 1), view: new(dialogView)}
	defer d.server.dialogs.Notify(d.id, func(a *serverActor) {
		a.feeds = slices.DeleteFunc(a.feeds, func(other *viewFeed) bool { return other == feed })
	})
	if err := d.submit(ctx, func(a *serverActor, tx *serverTransaction) error {
		tx.afterCommit(func() {
			if ctx.Err() == nil { // or else the job above may have run
				a.feeds = append(a.feeds, feed)
				feed.publish(&a.snapshot, a.progress.Drafts)
			}
		})
		return attach(a, tx)
	}); err != nil {
		return err
	}
	// With a select, all readers would lock the server's channel for each token.
	defer context.AfterFunc(ctx, feed.wakeReader)()
	defer context.AfterFunc(d.server.ctx, feed.wakeReader)()
	for view := new(dialogView); ; {
		switch <-feed.wakeUp; {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case d.server.ctx.Err() != nil:
			return ErrClosed
		case feed.swapView(&view):
			if err := f.yieldView(ctx, view); err != nil || f.isStopped || view.log.terminated && f.last == view.log.tail {
				return err
			}
		}
	}
}

func (f *follower) yieldView(ctx context.Context, view *dialogView) error {
	if !view.exists {
		return errNoDialog
	}
	if view.metadata != f.metadata {
		f.metadata = view.metadata
		f.yieldEvent(Metadata(metadata.Decode(view.metadata)))
	}
	for tail := view.log.tail; f.last != tail && !f.isStopped; {
		switch {
		case f.last == Position{Seq: tail.Seq}, f.last.Seq == 0 && tail.Seq == 0:
			f.last = tail
		case f.last.Seq >= tail.Seq:
			f.rollBack()
		default:
			if isCurrent, err := f.yieldEntries(ctx, view); !isCurrent {
				return err
			}
		}
	}
	f.yieldUpdates(f.tracker.Advance(view.drafts, view.log.isOpen))
	return nil
}

func (f *follower) rollBack() {
	f.yieldEvent(Rollback{1, f.last.Seq})
	f.last, f.tracker = Position{}, progress.Tracker{}
}

// yieldEntries yields the entries up to the view's tail, or a rollback. It reports whether the store agrees with the view.
func (f *follower) yieldEntries(ctx context.Context, view *dialogView) (isCurrent bool, err error) {
	d, isForked := f.dialog, false
	logSource{d.server}.yieldRange(ctx, d.id, "", view.owner, Range{From: f.last.Seq + 1, To: view.log.tail.Seq}, func(m *Message, readErr error) bool {
		if err = cmp.Or(readErr, context.Cause(ctx)); err != nil {
			return false
		}
		if m.Seq > f.last.Seq+1 {
			f.yieldEvent(Gap{f.last.Seq, m.Seq})
		} else if isForked = f.last.Seq != 0 && f.last.Hash != (Digest{}) && f.last.Hash != m.Prev; isForked {
			return false
		}
		f.yieldUpdates(trackEntry(&f.tracker, &m.Entry))
		f.last = m.Position()
		return f.yieldEvent(m.cloneForUser(0))
	})
	if isForked {
		f.rollBack()
	}
	if err != nil || isForked || f.isStopped || f.last == view.log.tail {
		return err == nil, err
	}
	// Either the dialog has changed, and another view follows, or the log is damaged.
	return false, d.submit(ctx, func(a *serverActor, _ *serverTransaction) error {
		if a.record.log.tail == view.log.tail {
			return newMissingEntryError(d.id, view.log.tail.Seq)
		}
		return nil
	})
}

func (f *follower) yieldUpdates(updates []progress.Update) {
	for _, event := range appendUpdates(make([]Event, 0, 1), updates) {
		f.yieldEvent(event)
	}
}
