package moq

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// A link is one end of a client's namespace: the tracks of one dialog between one client and the server.
type link struct {
	name     tracks.Link
	onClient bool
	ctx      context.Context
	fail     context.CancelCauseFunc

	// These two are set before the link subscribes to anything.
	session  *moqt.Session
	receiver acp.Receiver

	// excessGroups counts, for all links of a relay's session, the groups that are open beyond
	// maxOpenGroups on their track. It is nil on any other session, which one client has to itself.
	excessGroups *atomic.Int32

	control *outTrack
	assets  assets
}

func (l *link) init(parent context.Context, name tracks.Link, onClient bool) {
	l.name, l.onClient = name, onClient
	l.ctx, l.fail = context.WithCancelCause(parent)
	l.control = newOutTrack(l.ctx, tracks.Control)
}

// getPeerTrack returns a track that the other end publishes.
func (l *link) getPeerTrack(kind tracks.Kind, request uint64) wire.Track {
	return tracks.Name{Link: l.name, Up: !l.onClient, Kind: kind, Request: request}.Track()
}

// A group that waits for an earlier one holds a stream, and a relay's clients share those.
const maxOpenGroups, maxExcessGroups = 2, 256

var (
	errGroupMissing  = errors.New("acp: a group of a MoQ track is missing or repeated")
	errTooManyGroups = errors.New("acp: too many groups of a MoQ track wait for an earlier one")
)

// receiveInOrder subscribes to a track that is one group at a time, and returns why that ended.
func (l *link) receiveInOrder(ctx context.Context, kind tracks.Kind, read func(*moqt.Reader) error) error {
	var finished moqt.Table[uint64, chan struct{}]
	var current atomic.Uint64 // the groups before it have left the table
	var openGroups atomic.Int32
	return l.session.Subscribe(ctx, l.getPeerTrack(kind, 0), wire.Params{}, moqt.Sink{Subgroup: func(ctx context.Context, r *moqt.Reader) error {
		defer openGroups.Add(-1)
		if openGroups.Add(1) > maxOpenGroups && l.excessGroups != nil {
			defer l.excessGroups.Add(-1)
			if l.excessGroups.Add(1) > maxExcessGroups {
				return errTooManyGroups
			}
		}
		group, mine := r.Subgroup.Group, make(chan struct{})
		if finished.Add(group, mine) != mine || group < current.Load() {
			return errGroupMissing
		}
		if group > 0 {
			previous := finished.Await(ctx, group-1, moqt.ReorderTimeout)
			if previous == nil {
				return errGroupMissing
			}
			select {
			case <-previous:
				current.Store(group)
				finished.Remove(group-1, previous)
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		if err := read(r); err != nil {
			return err
		}
		close(mine)
		return nil
	}})
}

// receiveDatagrams subscribes to progress. Losing that track loses nothing that must arrive.
func (l *link) receiveDatagrams(ctx context.Context) {
	_ = l.session.Subscribe(ctx, l.getPeerTrack(tracks.Progress, 0), wire.Params{}, moqt.Sink{Datagram: func(g *wire.Datagram) {
		l.receiver.Datagram(g.Payload)
	}})
}

// maxEarly bounds what a track keeps for a subscription that is still to come. Past it, sending waits.
const maxEarly = 64 << 10

// An outTrack publishes messages in order, as the objects of one group, to one subscriber.
type outTrack struct {
	ctx   context.Context
	kind  tracks.Kind
	ready chan struct{} // closed by the subscription

	mu          sync.Mutex // held while writing
	publication *moqt.Publication
	writer      *moqt.Writer
	next        uint64
	early       [][]byte
	earlySize   int
}

func newOutTrack(ctx context.Context, kind tracks.Kind) *outTrack {
	return &outTrack{ctx: ctx, kind: kind, ready: make(chan struct{})}
}

// send does not wait for the subscription if it can help it, because the caller has other dialogs to serve.
func (t *outTrack) send(messages []*acp.Message) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, m := range messages {
		if t.publication == nil && t.earlySize+len(m.Body) < maxEarly {
			b, err := m.AppendBinary(nil)
			if err != nil {
				return err
			}
			t.early, t.earlySize = append(t.early, b), t.earlySize+len(b)
			continue
		}
		if err := t.open(); err != nil {
			return err
		}
		if err := writeMessage(t.writer, t.nextObject(), m); err != nil {
			return err
		}
	}
	if t.writer == nil {
		return context.Cause(t.ctx)
	}
	return t.writer.Flush()
}

func (t *outTrack) nextObject() (o wire.Object) {
	o.Object = t.next
	t.next++
	return o
}

// open waits for the subscription, and starts the stream with what came early. t.mu is held.
func (t *outTrack) open() (err error) {
	if t.publication == nil {
		t.mu.Unlock()
		select {
		case <-t.ready:
		case <-t.ctx.Done():
		}
		t.mu.Lock()
	}
	if t.writer != nil || t.ctx.Err() != nil {
		return context.Cause(t.ctx)
	}
	if t.writer, err = t.publication.OpenSubgroup(tracks.Subgroup(t.kind, 0)); err != nil {
		return err
	}
	for _, b := range t.early {
		o := t.nextObject()
		o.Size = uint64(len(b))
		t.writer.Begin(o)
		_, err = t.writer.Write(b)
	}
	t.early = nil
	return err
}

// serve serves the track's one subscription. When the link ends, what was sent still arrives.
func (t *outTrack) serve(p *moqt.Publication) error {
	// While a write is blocked, only this can end it.
	defer context.AfterFunc(t.ctx, func() {
		if t.mu.TryLock() {
			if t.writer != nil {
				_ = t.writer.Close()
			}
			t.mu.Unlock()
		}
		p.Cancel(&wire.PublishDone{Code: wire.DoneTrackEnded})
	})()
	if err := t.start(p); err != nil {
		return err
	}
	<-p.Context().Done()
	return context.Cause(p.Context())
}

func (t *outTrack) start(p *moqt.Publication) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.publication != nil {
		return tracks.ErrNoTrack
	}
	if err := p.Accept(nil, nil); err != nil {
		return err
	}
	t.publication = p
	if close(t.ready); len(t.early) == 0 {
		return nil
	}
	if err := t.open(); err != nil {
		return err
	}
	return t.writer.Flush()
}
