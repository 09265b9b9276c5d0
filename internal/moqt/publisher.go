package moqt

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/moqt/wire"
)

// A Handler serves the peer's requests, each on its own goroutine. A request without a function
// gets NOT_SUPPORTED, as do PUBLISH, SUBSCRIBE_TRACKS and TRACK_STATUS.
//
// A request ends when its function returns. Before Accept that refuses it, with the error if that is a
// [*wire.RequestError]. After Accept a subscription ends with the error if that is a [*wire.PublishDone],
// and with TRACK_ENDED if it is nil. Other errors are not shown to the peer.
type Handler struct {
	Subscribe func(*Publication) error
	Fetch     func(*Fetch) error
	Announce  func(*Request) error // PUBLISH_NAMESPACE
	Watch     func(*Request) error // SUBSCRIBE_NAMESPACE
}

// Refuse returns a refusal for a [Handler]. The peer may retry one for load.
func Refuse(code wire.RequestCode, reason string) *wire.RequestError {
	e := &wire.RequestError{Code: code, Reason: reason}
	if code == wire.ExcessiveLoad {
		e.Retry = 1001
	}
	return e
}

// Serve serves the peer's requests, and returns why the session ended.
func (s *Session) Serve(h Handler) error {
	for slots := semaphore.NewWeighted(int64(s.config.Streams)); slots.Acquire(s.ctx, 1) == nil; {
		to, from, err := s.transport.accept(s.ctx)
		if err != nil {
			s.fail(err)
			break
		}
		go func() {
			s.serve(newExchange(s, to, from), h)
			slots.Release(1)
		}()
	}
	return context.Cause(s.ctx)
}

// A Request is a request of the peer.
type Request struct {
	// Track has no Name if the request is about a namespace.
	Track wire.Track

	*exchange
	message    *wire.Request
	ctx        context.Context
	cancel     context.CancelCauseFunc
	accepted   chan struct{}
	isAnswered atomic.Bool
}

// Context ends when the request does.
func (r *Request) Context() context.Context { return r.ctx }

// Cancel ends the request's context, as if its handler were about to return cause.
func (r *Request) Cancel(cause error) { r.cancel(cause) }

// Accept accepts a request about a namespace.
func (r *Request) Accept() error { return r.accept(new(wire.RequestOK)) }

// NotifyNamespace reports to a SUBSCRIBE_NAMESPACE that a namespace under its prefix is there, or is done.
func (r *Request) NotifyNamespace(namespace wire.Namespace, done bool) error {
	return r.write(&wire.NamespaceChange{Suffix: namespace[len(r.Track.Namespace):], Done: done})
}

func (r *Request) accept(ok wire.Message) error {
	r.markAnswered()
	defer close(r.accepted)
	return r.write(ok)
}

func (r *Request) markAnswered() (first bool) {
	if first = !r.isAnswered.Swap(true); first {
		r.session.pendingRequests.Add(-1)
	}
	return first
}

func (s *Session) serve(x *exchange, h Handler) {
	_ = x.from.SetReadDeadline(time.Now().Add(s.config.StallTimeout))
	m, err := wire.Read(x.in)
	message, ok := m.(*wire.Request)
	if err == nil && !ok {
		err = wire.Violation("a bidirectional stream does not start with a request")
	} else if err == nil {
		err = s.recordRequestID(message.ID)
	}
	if s.check(err) != nil {
		x.abort()
		return
	}
	_ = x.from.SetReadDeadline(time.Time{})
	r := &Request{Track: message.Track, exchange: x, message: message, accepted: make(chan struct{})}
	r.ctx, r.cancel = context.WithCancelCause(s.ctx)
	defer context.AfterFunc(x.to.Context(), func() { r.cancel(ErrCancelled) })()
	go r.readUpdates()

	var streams uint64
	switch kind := message.Kind; {
	case s.pendingRequests.Add(1) > maxPendingRequests:
		err = Refuse(wire.ExcessiveLoad, "too many requests are waiting")
	case kind == wire.TypeSubscribe && h.Subscribe != nil:
		p := &Publication{Request: r}
		err = p.run(h.Subscribe)
		streams = p.streams.Load()
	case kind == wire.TypeFetch && h.Fetch != nil:
		err = (&Fetch{Request: r}).run(h.Fetch)
	case kind == wire.TypePublishNamespace && h.Announce != nil:
		err = h.Announce(r)
	case kind == wire.TypeSubscribeNamespace && h.Watch != nil:
		err = r.watch(h.Watch)
	default:
		err = Refuse(wire.NotSupported, "this endpoint does not serve such requests")
	}
	r.sendFinalMessage(err, streams)
}

// sendFinalMessage sends the final message of a request.
func (r *Request) sendFinalMessage(err error, streams uint64) {
	if err != nil && r.ctx.Err() != nil {
		err = context.Cause(r.ctx)
	}
	r.cancel(err)
	var last wire.Message
	switch refused := r.markAnswered(); {
	case errors.Is(context.Cause(r.ctx), errWithdrawn):
		r.abort()
		return
	case refused:
		last = Refuse(wire.InternalError, "the request failed")
		if refusal, ok := errors.AsType[*wire.RequestError](err); ok {
			last = refusal
		}
	case r.message.Kind == wire.TypeSubscribe:
		done := wire.PublishDone{Code: wire.DoneTrackEnded}
		if given, ok := errors.AsType[*wire.PublishDone](err); ok {
			done = *given
		} else if err != nil {
			done.Code = wire.DoneInternalError
		}
		done.Streams, last = streams, &done
	case r.message.Kind != wire.TypeFetch || err != nil:
		r.abort()
		return
	}
	if last != nil && r.write(last) != nil {
		r.abort()
		return
	}
	r.finish()
	// STOP_SENDING now would read as a cancellation, so give the peer time to end its half.
	_ = r.from.SetReadDeadline(time.Now().Add(r.session.config.StallTimeout))
}

var errWithdrawn = errors.New("moqt: the peer withdrew the request")

// readUpdates reads what comes after the request itself.
func (r *Request) readUpdates() {
	defer r.from.stop()
	for {
		m, err := r.read()
		aboutTrack := r.message.Kind == wire.TypeSubscribe || r.message.Kind == wire.TypeFetch
		if errors.Is(err, io.EOF) && aboutTrack {
			return // FIN says only that no update will follow
		}
		update, ok := m.(*wire.RequestUpdate)
		if err == nil && !ok && r.ctx.Err() == nil {
			err = r.unexpected()
		} else if ok {
			err = r.session.check(r.session.recordRequestID(update.ID))
		}
		if err != nil {
			r.cancel(errWithdrawn)
			return
		}
		select {
		case <-r.accepted:
			if ok && r.ctx.Err() == nil {
				r.update(update.Params)
			}
		case <-r.ctx.Done():
		}
	}
}

// update answers REQUEST_UPDATE. Priorities and timeouts are hints that we may ignore; nothing else can change.
func (r *Request) update(p wire.Params) {
	if p == (wire.Params{}) {
		_ = r.write(new(wire.RequestOK))
		return
	}
	_ = r.write(Refuse(wire.NotSupported, "a request cannot be changed"))
	r.cancel(&wire.PublishDone{Code: wire.DoneUpdateFailed})
}

func (r *Request) watch(handle func(*Request) error) error {
	s, prefix := r.session, r.Track.Namespace
	s.mu.Lock()
	s.watched = slices.DeleteFunc(s.watched, func(other *Request) bool { return other.ctx.Err() != nil })
	overlaps := slices.ContainsFunc(s.watched, func(other *Request) bool {
		return other.Track.Namespace.HasPrefix(prefix) || prefix.HasPrefix(other.Track.Namespace)
	})
	if !overlaps {
		s.watched = append(s.watched, r)
	}
	s.mu.Unlock()
	if overlaps {
		return Refuse(wire.PrefixOverlap, "the prefix overlaps another of this session")
	}
	return handle(r)
}

// A Publication is the publisher's side of a subscription.
type Publication struct {
	*Request
	alias   uint64
	largest *wire.Location
	streams atomic.Uint64
}

func (p *Publication) run(handle func(*Publication) error) error {
	s, key := p.session, p.Track.Key()
	s.joinable.Add(p.message.ID, p)
	defer s.joinable.Remove(p.message.ID, p)
	if params := p.message.Params; params.Paused || params.Filter.Type == wire.AbsoluteRange {
		return Refuse(wire.NotSupported, "a subscription can be neither paused nor given an end")
	}
	// This SUBSCRIBE may have arrived before the cancellation of the last one.
	for held := s.published.Add(key, p); held != p; held = s.published.Add(key, p) {
		select {
		case <-held.ctx.Done():
			s.published.Remove(key, held)
		case <-p.ctx.Done():
			return p.ctx.Err()
		case <-time.After(ReorderTimeout):
			return Refuse(wire.DuplicateSubscription, "this session already subscribes to the track")
		}
	}
	defer s.published.Remove(key, p)
	return handle(p)
}

// Accept accepts the subscription. largest is nil if the track has no object yet.
func (p *Publication) Accept(largest *wire.Location, properties wire.Properties) error {
	var next wire.Location
	if largest != nil {
		next.Group = largest.Group + 1
	}
	if next.Before(p.message.Params.Filter.Start) {
		return Refuse(wire.NotSupported, "a subscription cannot start in the future")
	}
	p.alias, p.largest = p.session.nextAlias.Add(1), largest
	return p.accept(&wire.SubscribeOK{Alias: p.alias, Params: wire.Params{Largest: largest}, Properties: properties})
}

// OpenSubgroup opens a stream with that header, whose alias it sets. It fails if the peer allows none within StallTimeout.
func (p *Publication) OpenSubgroup(header wire.Subgroup) (*Writer, error) {
	header.Alias = p.alias
	w, err := p.openWriter(&header, header.Priority)
	if err != nil {
		return nil, err
	}
	p.streams.Add(1)
	b := w.getBuffer()
	*b = header.AppendHeader(*b)
	return w, nil
}

// SendDatagram sends an object as a datagram, whose alias it sets. It may block.
func (p *Publication) SendDatagram(g wire.Datagram) error {
	g.Alias = p.alias
	b := writeBuffers.Get().(*[]byte)
	defer writeBuffers.Put(b)
	datagram := g.Append(*b)
	*b = datagram[:0]
	return p.session.transport.SendDatagram(datagram)
}

// A Fetch is the publisher's side of a FETCH. A joining fetch has been given its track and range.
type Fetch struct {
	*Request
	First, Last wire.Location // inclusive
}

// lastOf returns the last location that the end of a range includes.
func lastOf(end wire.Location) wire.Location {
	end.Object-- // 0, for the whole group, becomes the largest ID
	return end
}

func (f *Fetch) run(handle func(*Fetch) error) error {
	requested := f.message.Range
	f.First, f.Last = requested.Start, lastOf(requested.End)
	if requested.Type != wire.Standalone {
		if err := f.join(requested); err != nil {
			return err
		}
	}
	switch {
	case f.message.Params.Descending:
		return Refuse(wire.NotSupported, "only ascending order is served")
	case f.Last.Before(f.First):
		return errEmptyRange
	}
	if err := f.session.fetching.Acquire(f.ctx, 1); err != nil {
		return err
	}
	defer f.session.fetching.Release(1)
	return handle(f)
}

var errEmptyRange = Refuse(wire.InvalidRange, "the track has no object in that range")

func (f *Fetch) join(requested wire.Range) error {
	unknown := Refuse(wire.InvalidJoiningRequestID, "no such subscription")
	p := f.session.joinable.Await(f.ctx, requested.Joins, ReorderTimeout)
	if p == nil {
		return unknown
	}
	select {
	case <-p.accepted:
	case <-p.ctx.Done():
		return unknown
	}
	if p.largest == nil {
		return errEmptyRange
	}
	f.Track, f.First, f.Last = p.Track, wire.Location{Group: requested.JoiningStart}, *p.largest
	if requested.Type == wire.RelativeJoining {
		f.First.Group = f.Last.Group - min(f.Last.Group, requested.JoiningStart)
	}
	return nil
}

// Accept cuts the range back to the track's largest object, which is nil if it has none, and opens the stream.
// It fails with INVALID_RANGE if nothing is left.
func (f *Fetch) Accept(largest *wire.Location, priority uint8, properties wire.Properties) (*Writer, error) {
	if largest == nil || largest.Before(f.First) {
		return nil, errEmptyRange
	}
	if largest.Before(f.Last) {
		f.Last = *largest
	}
	end := wire.Location{Group: f.Last.Group}
	if f.Last.Object != math.MaxUint64 {
		end.Object = f.Last.Object + 1
	}
	if err := f.accept(&wire.FetchOK{End: end, Properties: properties}); err != nil {
		return nil, err
	}
	w, err := f.openWriter(new(wire.Fetched), priority)
	if err != nil {
		return nil, err
	}
	b := w.getBuffer()
	*b = wire.AppendFetchHeader(*b, f.message.ID)
	return w, w.Flush()
}
