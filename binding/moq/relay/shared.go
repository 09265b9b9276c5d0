package relay

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

const (
	// maxEntry is the largest entry that is shared. Readers take a log with a larger one over their own tracks.
	maxEntry = acp.DefaultMaxBody + 64<<10
	// maxQueued bounds the bytes of entries that wait for one session.
	maxQueued = 64 << 20
	// One fetch from the agent brings at most this much. It is read at full speed, whatever the reader's.
	fillEntries, fillSize = 4096, 8 << 20
)

var (
	errMalformed = &wire.PublishDone{Code: wire.DoneMalformed, Reason: "the track contradicts itself or its form"}
	errTooLarge  = &wire.PublishDone{Code: wire.DoneInternalError, Reason: "an entry is too large to share"}
)

// A shared track is one subscription to the agent, for all who read a dialog's log or its progress.
type shared struct {
	name     tracks.Name
	term     *term
	cache    *cache
	ctx      context.Context
	end      context.CancelCauseFunc
	users    int // under term.mu
	filling  *semaphore.Weighted
	checked  chan struct{} // closed once the cache is known to agree with the agent
	accepted chan struct{} // closed once the next two are set

	properties wire.Properties
	keepFor    time.Duration

	mu      sync.Mutex
	largest *wire.Location
	readers map[*reader]struct{}
}

type reader struct {
	peer  *peer
	to    *moqt.Publication
	after uint64 // it fetches what lies before
	ready bool   // its subscription has been answered
	queue []*entry
	wake  chan struct{}
}

// share returns a track, and subscribes to it if nobody else uses it. The caller must leave it.
func (t *term) share(name tracks.Name, c *cache) *shared {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.shared[name]
	if s == nil || s.ctx.Err() != nil {
		s = &shared{name: name, term: t, cache: c, readers: make(map[*reader]struct{}),
			filling: semaphore.NewWeighted(1), checked: make(chan struct{}), accepted: make(chan struct{})}
		s.ctx, s.end = context.WithCancelCause(t.ctx)
		t.shared[name] = s
		go s.run()
	}
	s.users++
	return s
}

func (s *shared) leave() {
	s.term.mu.Lock()
	defer s.term.mu.Unlock()
	if s.users--; s.users == 0 {
		if s.end(nil); s.term.shared[s.name] == s {
			delete(s.term.shared, s.name)
		}
	}
}

func (s *shared) run() {
	sink := moqt.Sink{Accepted: s.onAccepted, Datagram: s.onDatagram}
	if s.name.Kind == tracks.Log {
		sink.Subgroup, sink.Datagram = s.onSubgroup, nil
	}
	s.fail(s.term.agent.Subscribe(s.ctx, s.name.Track(), wire.Params{Filter: wire.Filter{Type: wire.LargestObject}}, sink))
}

// fail ends the track for all its readers. What was cached of a malformed one cannot be trusted (§2.4.2).
func (s *shared) fail(err error) {
	done, _ := errors.AsType[*wire.PublishDone](err)
	refusal, _ := errors.AsType[*wire.RequestError](err)
	if done != nil && done.Code == wire.DoneMalformed || refusal != nil && refusal.Code == wire.MalformedTrack {
		s.cache.purge(s.name.Dialog)
	}
	s.end(err)
}

func (s *shared) onAccepted(_ uint64, ok *wire.SubscribeOK) error {
	s.largest, s.properties, s.keepFor = ok.Params.Largest, ok.Properties, ok.Properties.CacheDuration(tracks.CacheFor)
	if s.name.Kind == tracks.Log {
		go s.check(s.cache.last(s.name.Dialog))
	}
	close(s.accepted)
	return nil
}

// check drops what was cached before this subscription if the agent no longer has it, as after a restore
// from a backup. Each entry holds the digest of the one before, so the last vouches for all.
func (s *shared) check(last *entry) {
	defer close(s.checked)
	if last == nil {
		return
	}
	var same bool
	again := wire.Range{Type: wire.Standalone, Start: last.Location, End: wire.Location{Group: last.Group}}
	_ = s.term.agent.Fetch(s.ctx, s.name.Track(), again, func(objects *moqt.Reader) error {
		e, err := s.readEntry(objects)
		same = e != nil && bytes.Equal(e.payload, last.payload)
		return err
	})
	if !same {
		s.cache.purge(s.name.Dialog)
	}
}

func (s *shared) tail() uint64 {
	if s.largest == nil {
		return 0
	}
	return s.largest.Group
}

func (s *shared) advance(l wire.Location) {
	if s.largest == nil || s.largest.Before(l) {
		s.largest = &l
	}
}

func (s *shared) onDatagram(g *wire.Datagram) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.advance(g.Location)
	for r := range s.readers {
		if r.ready {
			r.peer.sendDatagram(r.to, g)
		}
	}
}

func (s *shared) onSubgroup(_ context.Context, objects *moqt.Reader) error {
	for {
		e, err := s.readEntry(objects)
		if e == nil {
			return err
		}
		s.mu.Lock()
		s.advance(e.Location)
		for r := range s.readers {
			r.offer(e)
		}
		s.mu.Unlock()
	}
}

// readEntry reads and caches the next entry. It returns nil at the end of the stream.
func (s *shared) readEntry(objects *moqt.Reader) (*entry, error) {
	o, err := objects.Next()
	switch {
	case errors.Is(err, io.EOF) || err == nil && o.Status != wire.Normal:
		return nil, nil
	case err != nil:
		return nil, err
	case o.Object != 0 || o.Subgroup != 0:
		return nil, errMalformed
	case o.Size > maxEntry:
		return nil, errTooLarge
	}
	e := &entry{Object: o, payload: make([]byte, o.Size)}
	if _, err := io.ReadFull(objects, e.payload); err != nil {
		return nil, err
	}
	if !s.cache.put(s.name.Dialog, e, s.keepFor) {
		return nil, errMalformed
	}
	return e, nil
}

func (r *reader) offer(e *entry) {
	if e.Group <= r.after {
		return
	}
	if r.peer.queued.Load() > maxQueued {
		r.to.Cancel(errTooSlow)
		return
	}
	r.peer.queued.Add(e.cost())
	r.queue = append(r.queue, e)
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// serve passes on what arrives from now on, until either subscription ends.
func (s *shared) serve(p *peer, to *moqt.Publication) error {
	defer context.AfterFunc(s.ctx, func() { to.Cancel(context.Cause(s.ctx)) })()
	r := &reader{peer: p, to: to, wake: make(chan struct{}, 1)}
	s.mu.Lock()
	largest := s.largest
	r.after, s.readers[r] = s.tail(), struct{}{}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.readers, r)
		for _, e := range r.queue {
			p.queued.Add(-e.cost())
		}
	}()
	if err := to.Accept(largest, s.properties); err != nil {
		return err
	}
	for {
		if e := s.next(r); e != nil {
			err := sendEntry(to, e)
			if p.queued.Add(-e.cost()); err != nil {
				return errTooSlow
			}
			continue
		}
		select {
		case <-r.wake:
		case <-to.Context().Done():
			return to.Context().Err()
		}
	}
}

func (s *shared) next(r *reader) (e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.ready = true; len(r.queue) > 0 {
		e, r.queue[0], r.queue = r.queue[0], nil, r.queue[1:]
	}
	return e
}

func sendEntry(to *moqt.Publication, e *entry) error {
	header := tracks.Subgroup(tracks.Log, e.Group)
	header.Priority, header.HasProperties = e.Priority, len(e.Properties) > 0
	w, err := to.OpenSubgroup(header)
	if err != nil {
		return err
	}
	_ = e.writeTo(w) // Close reports it
	return w.Close()
}

// fetch serves past entries from the cache, and asks the agent for those that it lacks.
func (s *shared) fetch(f *moqt.Fetch) error {
	defer context.AfterFunc(s.ctx, func() { f.Cancel(context.Cause(s.ctx)) })()
	<-s.checked
	s.mu.Lock()
	largest := s.largest
	s.mu.Unlock()
	w, err := f.Accept(largest, tracks.Log.Priority(), s.properties)
	if err != nil {
		return err
	}
	for next, last := tracks.Sequences(f); next <= last; {
		run := s.cache.run(s.name.Dialog, next, last)
		if len(run) > 0 {
			next += uint64(len(run))
		} else if err := w.Flush(); err != nil {
			return err
		} else if run, next, err = s.fill(f.Context(), next, last); err != nil {
			return err
		}
		for _, e := range run {
			if err := e.writeTo(w); err != nil {
				return err
			}
		}
	}
	return w.Close()
}

// fill fetches entries from first on, and returns them and where to continue.
// Readers take turns, so that concurrent cache misses cost the agent one fetch.
func (s *shared) fill(ctx context.Context, first, last uint64) (run []*entry, next uint64, err error) {
	if err := s.filling.Acquire(ctx, 1); err != nil {
		return nil, 0, err
	}
	defer s.filling.Release(1)
	next = s.cache.nextHeld(s.name.Dialog, first, min(last+1, first+fillEntries))
	if next == first {
		return nil, next, nil
	}
	missing := wire.Range{Type: wire.Standalone, Start: wire.Location{Group: first}, End: wire.Location{Group: next - 1}}
	err = s.term.agent.Fetch(ctx, s.name.Track(), missing, func(objects *moqt.Reader) error {
		for size := int64(0); size < fillSize; {
			e, err := s.readEntry(objects)
			if e == nil {
				return err
			}
			if e.Group < first || e.Group >= next {
				return errMalformed
			}
			run, first, size = append(run, e), e.Group+1, size+e.cost()
		}
		next = first
		return nil
	})
	if err != nil && ctx.Err() == nil {
		s.fail(err)
	}
	return run, next, err
}
