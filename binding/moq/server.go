package moq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// A serverSession is the server's end of a session with a client or a relay.
type serverSession struct {
	*moqt.Session
	listener     *Listener
	relayed      bool
	endpoints    acp.Endpoints
	isAuthorized atomic.Bool

	admitting             sync.Mutex
	links                 moqt.Table[tracks.Link, *serverLink]
	linkCount, unattached atomic.Int32
	excessGroups          atomic.Int32
	gate                  tracks.Gate[sharedDialog]
}

// A sharedDialog is what the attached links of one dialog on one session have in common.
type sharedDialog struct {
	progress progressPublisher
	// The server sends progress to every link, and the track needs it once. The link that attached
	// last is the one to listen to, because only that is told where an unfinished answer stands.
	progressSource atomic.Pointer[serverLink]
	log            atomic.Pointer[moqt.Publication]
}

func (s *serverSession) serve() error {
	return s.Serve(moqt.Handler{Subscribe: s.publish, Fetch: s.fetch, Announce: s.announced})
}

func (s *serverSession) watch(authority string, accepted func()) error {
	return s.Watch(s.listener.queue.Context(), tracks.ClientPrefix(authority), accepted, func(ctx context.Context, n wire.Namespace) {
		_, _ = s.admit(ctx, n) // NAMESPACE cannot be refused, only ignored
	})
}

func (s *serverSession) announced(r *moqt.Request) error {
	l, err := s.admit(r.Context(), r.Track.Namespace)
	if err != nil {
		return err
	}
	if err := r.Accept(); err != nil {
		return err
	}
	<-l.ctx.Done()
	return nil
}

// maxUnattached bounds a listener's links that have no dialog attached, and so may be anybody's.
// Past it each session may still have one, or a few unauthorized peers could keep every client out.
const maxUnattached = 4096

func (s *serverSession) countUnattached(delta int32) {
	s.unattached.Add(delta)
	s.listener.unattached.Add(delta)
}

// admit returns the link of a namespace, which is lost when ctx ends. Both kinds of announcement lead to the same one.
func (s *serverSession) admit(ctx context.Context, n wire.Namespace) (*serverLink, error) {
	name, ok := tracks.ParseLink(n)
	if !ok {
		return nil, moqt.Refuse(wire.NotSupported, "that is not the namespace of an ACP client")
	}
	limit := int32(tracks.MaxLinks)
	if s.relayed {
		limit = tracks.MaxRelayedLinks
	}
	s.admitting.Lock()
	defer s.admitting.Unlock()
	l := s.links.Get(name)
	switch {
	case l != nil:
	case s.linkCount.Load() >= limit:
		return nil, moqt.Refuse(wire.ExcessiveLoad, fmt.Sprintf("a session may have %d namespaces", limit))
	case s.listener.unattached.Load() >= maxUnattached && s.unattached.Load() > 0:
		return nil, moqt.Refuse(wire.ExcessiveLoad, fmt.Sprintf("%d namespaces are waiting to attach", maxUnattached))
	default:
		l = s.links.Add(name, newServerLink(s, name))
		go s.listener.queue.Offer(l)
	}
	stop := context.AfterFunc(ctx, func() { l.fail(errWithdrawn) })
	context.AfterFunc(l.ctx, func() { stop() })
	return l, nil
}

var errWithdrawn = errors.New("acp: the client withdrew its namespace")

func (s *serverSession) publish(p *moqt.Publication) error {
	name, err := tracks.Parse(p.Track)
	if err != nil || name.Up {
		return tracks.ErrNoTrack
	}
	if !name.Shared() {
		l := s.links.Await(p.Context(), name.Link, moqt.ReorderTimeout)
		if l == nil {
			return tracks.ErrNoTrack
		}
		return l.publish(p, name)
	}
	shared, err := s.gate.Pass(p.Request, name.Dialog)
	if err != nil {
		return err
	}
	if name.Kind == tracks.Progress {
		return shared.progress.serve(p)
	}
	shared.log.Store(p)
	if s.isInvalidated(name.ID) {
		return errInvalidated
	}
	err = publishLog(p, s.listener.logs(), name.ID)
	if errors.Is(err, acp.ErrRolledBack) {
		s.invalidateCachedLog(name.ID, shared)
		return errInvalidatedDone
	}
	return err
}

func (s *serverSession) fetch(f *moqt.Fetch) error {
	name, err := tracks.Parse(f.Track)
	if err != nil || name.Kind != tracks.Log {
		return tracks.ErrNoTrack
	}
	if _, err := s.gate.Pass(f.Request, name.Dialog); err != nil {
		return err
	}
	if s.isInvalidated(name.ID) {
		return errInvalidated
	}
	return fetchLog(f, s.listener.logs(), name.ID)
}

const invalidatedReason = "the server lost entries, and has reused their numbers"

var (
	errInvalidated     = moqt.Refuse(wire.MalformedTrack, invalidatedReason)
	errInvalidatedDone = &wire.PublishDone{Code: wire.DoneMalformed, Reason: invalidatedReason}
)

// invalidateCachedLog withdraws a dialog's shared log from a relay, until every cache has forgotten the entries that were lost.
func (s *serverSession) invalidateCachedLog(id acp.ADID, shared *sharedDialog) {
	if !s.relayed {
		return
	}
	if _, already := s.listener.invalidatedLogs.LoadOrStore(id, nil); !already {
		time.AfterFunc(tracks.CacheFor, func() { s.listener.invalidatedLogs.Delete(id) })
	}
	if p := shared.log.Load(); p != nil {
		p.Cancel(errInvalidatedDone)
	}
}

func (s *serverSession) isInvalidated(id acp.ADID) bool {
	_, invalidatedLogs := s.listener.invalidatedLogs.Load(id)
	return invalidatedLogs
}
