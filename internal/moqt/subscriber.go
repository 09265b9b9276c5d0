package moqt

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/acp/acp/internal/moqt/wire"
)

// ErrCancelled means that the peer ended a request without saying why.
var ErrCancelled = errors.New("moqt: the peer cancelled the request")

var errExtension = &wire.RequestError{Code: wire.UnsupportedExtension, Reason: "the track needs an extension"}

func (s *Session) newID() uint64 { return s.nextID.Add(2) - 2 }

// sendRequest sends a request and returns its acceptance, which must be an OK. A refusal is a [*wire.RequestError].
// The request is cancelled when ctx ends, which the caller sees to.
func sendRequest[OK wire.Message](ctx context.Context, s *Session, m *wire.Request) (x *exchange, ok OK, err error) {
	to, from, err := s.transport.open(ctx)
	if err != nil {
		return nil, ok, err
	}
	x = newExchange(s, to, from)
	context.AfterFunc(ctx, x.abort)
	if err := x.write(m); err != nil {
		return nil, ok, err
	}
	answer, err := x.read()
	if err != nil {
		return nil, ok, err
	}
	switch answer := answer.(type) {
	case OK:
		return x, answer, nil
	case *wire.RequestError:
		return nil, ok, answer
	}
	return nil, ok, x.unexpected()
}

// runRequest runs one of our requests under a context that ends with it and with the session.
// It returns the first cause: what ended ctx, the session or the request.
func (s *Session) runRequest(ctx context.Context, run func(context.Context, context.CancelCauseFunc) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.ctx, func() { cancel(context.Cause(s.ctx)) })()
	switch err := run(ctx, cancel); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, io.EOF):
		return ErrCancelled
	default:
		return err
	}
}

// A Sink takes what a subscription brings. Any of its functions may be nil.
// An error from one cancels the subscription.
type Sink struct {
	// Accepted is called first. id is for a joining fetch.
	Accepted func(id uint64, ok *wire.SubscribeOK) error
	// Subgroup is called for each stream, concurrently and in any order.
	Subgroup func(ctx context.Context, r *Reader) error
	// Datagram must not block.
	Datagram func(*wire.Datagram)
}

type subscription struct {
	Sink
	ctx      context.Context
	cancel   context.CancelCauseFunc
	priority uint8

	mu      sync.Mutex
	streams uint64
	done    *wire.PublishDone
	allSeen chan struct{}
	closed  bool
	reading sync.WaitGroup
}

// Subscribe subscribes to a track, and returns why that ended: a [*wire.RequestError] if it was
// refused, a [*wire.PublishDone] if the publisher ended it. No call of sink.Subgroup outlasts it.
func (s *Session) Subscribe(ctx context.Context, track wire.Track, params wire.Params, sink Sink) error {
	return s.runRequest(ctx, func(ctx context.Context, cancel context.CancelCauseFunc) (err error) {
		s.unanswered.Add(1)
		answered := sync.OnceFunc(func() { s.unanswered.Add(-1) })
		defer answered()
		id := s.newID()
		x, ok, err := sendRequest[*wire.SubscribeOK](ctx, s, &wire.Request{Kind: wire.TypeSubscribe, ID: id, Track: track, Params: params})
		if err != nil {
			return err
		}
		if ok.Properties.Mandatory() {
			return errExtension
		}
		if sink.Accepted != nil {
			if err := sink.Accepted(id, ok); err != nil {
				return err
			}
		}
		sub := &subscription{Sink: sink, ctx: ctx, cancel: cancel, priority: ok.Properties.Priority(), allSeen: make(chan struct{})}
		if err := s.register(ok.Alias, sub); err != nil {
			return err
		}
		defer s.subscriptions.Remove(ok.Alias, sub)
		answered()

		m, err := x.read()
		done, isDone := m.(*wire.PublishDone)
		switch {
		case err != nil:
		case !isDone:
			err = x.unexpected()
		default:
			err = done
		}
		if isDone && done.Code == wire.DoneTrackEnded {
			sub.awaitStreams(done)
		} else if errors.Is(err, io.EOF) {
			cancel(ErrCancelled)
		} else {
			cancel(err)
		}
		sub.mu.Lock()
		sub.closed = true
		sub.mu.Unlock()
		sub.reading.Wait()
		return err
	})
}

// register makes alias stand for sub, and gives it the datagrams that came early.
func (s *Session) register(alias uint64, sub *subscription) error {
	s.mu.Lock()
	held := s.subscriptions.Add(alias, sub)
	if held != sub && held.isEnded() {
		s.subscriptions.Remove(alias, held)
		held = s.subscriptions.Add(alias, sub)
	}
	s.early = slices.DeleteFunc(s.early, func(g *wire.Datagram) bool {
		if g.Alias == alias {
			held.datagram(g)
		}
		return g.Alias == alias
	})
	s.mu.Unlock()
	if held != sub {
		return s.check(&wire.SessionError{Code: wire.DuplicateTrackAlias, Reason: "two tracks have one alias"})
	}
	return nil
}

func (sub *subscription) isEnded() bool {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	return sub.done != nil || sub.ctx.Err() != nil
}

// awaitStreams waits for the streams that PUBLISH_DONE overtook (§10.11).
func (sub *subscription) awaitStreams(done *wire.PublishDone) {
	sub.mu.Lock()
	sub.done = done
	missing := sub.streams < done.Streams
	sub.mu.Unlock()
	if missing {
		select {
		case <-sub.allSeen:
		case <-sub.ctx.Done():
		case <-time.After(ReorderTimeout):
		}
	}
}

func (s *Session) deliverSubgroup(r *Reader) {
	var timeout time.Duration
	if s.unanswered.Load() > 0 {
		timeout = 2 * ReorderTimeout // dropping the stream would lose a track's first objects
	}
	sub := s.subscriptions.Await(s.ctx, r.Subgroup.Alias, timeout)
	if sub == nil || !sub.admit() {
		return
	}
	defer sub.reading.Done()
	if sub.Subgroup == nil {
		return
	}
	if r.Subgroup.DefaultPriority {
		r.Subgroup.Priority = sub.priority
	}
	defer context.AfterFunc(sub.ctx, r.Stop)()
	if err := sub.Subgroup(sub.ctx, r); err != nil {
		sub.cancel(err)
	}
}

func (sub *subscription) admit() bool {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	if sub.closed {
		return false
	}
	sub.reading.Add(1)
	if sub.streams++; sub.done != nil && sub.streams == sub.done.Streams {
		close(sub.allSeen)
	}
	return true
}

func (s *Session) receiveDatagrams() {
	for {
		b, err := s.transport.ReceiveDatagram(s.ctx)
		if err != nil {
			return
		}
		g, err := wire.ParseDatagram(b)
		if s.check(err) != nil || g == nil {
			continue
		}
		s.mu.Lock()
		sub := s.subscriptions.Get(g.Alias)
		if sub == nil && s.unanswered.Load() > 0 {
			s.early = append(s.early[max(0, len(s.early)+1-maxEarlyDatagrams):], g)
		}
		s.mu.Unlock()
		if sub != nil {
			sub.datagram(g)
		}
	}
}

func (sub *subscription) datagram(g *wire.Datagram) {
	if g.DefaultPriority {
		g.Priority = sub.priority
	}
	if sub.Datagram != nil {
		sub.Datagram(g)
	}
}

// Fetch fetches a range in ascending order, and returns what read does. A joining fetch names no track.
func (s *Session) Fetch(ctx context.Context, track wire.Track, requested wire.Range, read func(*Reader) error) error {
	return s.runRequest(ctx, func(ctx context.Context, cancel context.CancelCauseFunc) error {
		id, stream := s.newID(), make(chan *Reader, 1)
		s.fetches.Add(id, stream)
		defer func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.fetches.Remove(id, stream); len(stream) > 0 {
				(<-stream).release()
			}
		}()
		x, ok, err := sendRequest[*wire.FetchOK](ctx, s, &wire.Request{Kind: wire.TypeFetch, ID: id, Track: track, Range: requested})
		switch {
		case err != nil:
			return err
		case ok.Properties.Mandatory():
			return errExtension
		case requested.Type == wire.Standalone && lastOf(ok.End).Before(requested.Start):
			return s.check(wire.Violation("FETCH_OK ends before the start"))
		}
		go func() {
			if _, err := x.read(); err == nil {
				_ = x.unexpected()
			} else if !errors.Is(err, io.EOF) {
				cancel(err)
			}
		}()
		select {
		case r := <-stream:
			defer r.release()
			defer context.AfterFunc(ctx, r.Stop)()
			return read(r)
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(s.config.StallTimeout):
			return errors.New("moqt: no stream followed FETCH_OK")
		}
	})
}

// deliverFetch reports whether a fetch has taken the stream over.
func (s *Session) deliverFetch(r *Reader) bool {
	id, err := wire.ReadVarint(r.in)
	if s.check(err) != nil {
		return false
	}
	r.framing = new(wire.Fetched)
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case s.fetches.Get(id) <- r:
		return true
	default:
		return false
	}
}

// Announce publishes a namespace until ctx ends, and returns why it is no longer published.
// It calls accepted, unless that is nil, when the peer has agreed.
func (s *Session) Announce(ctx context.Context, namespace wire.Namespace, accepted func()) error {
	return s.runRequest(ctx, func(ctx context.Context, _ context.CancelCauseFunc) error {
		x, _, err := sendRequest[*wire.RequestOK](ctx, s, &wire.Request{Kind: wire.TypePublishNamespace, ID: s.newID(), Track: wire.Track{Namespace: namespace}})
		if err != nil {
			return err
		}
		if accepted != nil {
			accepted()
		}
		if _, err := x.read(); err != nil {
			return err
		}
		return x.unexpected()
	})
}

// maxWatched bounds the namespaces that one Watch follows.
const maxWatched = 1 << 16

// Watch subscribes to the namespaces under a prefix, and returns why that ended. It calls found
// for each one, with a context that ends when that namespace does. found must not block. accepted is as in Announce.
func (s *Session) Watch(ctx context.Context, prefix wire.Namespace, accepted func(), found func(context.Context, wire.Namespace)) error {
	return s.runRequest(ctx, func(ctx context.Context, _ context.CancelCauseFunc) error {
		x, _, err := sendRequest[*wire.RequestOK](ctx, s, &wire.Request{Kind: wire.TypeSubscribeNamespace, ID: s.newID(), Track: wire.Track{Namespace: prefix}})
		if err != nil {
			return err
		}
		if accepted != nil {
			accepted()
		}
		present := make(map[string]context.CancelCauseFunc)
		for {
			m, err := x.read()
			if err != nil {
				return err
			}
			change, ok := m.(*wire.NamespaceChange)
			if !ok {
				return x.unexpected()
			}
			key := change.Suffix.Key()
			switch end := present[key]; {
			case change.Done && end == nil:
				return s.check(wire.Violation("NAMESPACE_DONE without NAMESPACE"))
			case change.Done:
				end(ErrCancelled)
				delete(present, key)
			case end == nil && len(present) == maxWatched:
				return errors.New("moqt: the peer announces too many namespaces")
			case end == nil:
				lasting, end := context.WithCancelCause(ctx)
				present[key] = end
				found(lasting, slices.Concat(prefix, change.Suffix))
			}
		}
	})
}
