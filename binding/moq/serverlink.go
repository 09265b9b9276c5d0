package moq

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
)

// unattachedTimeout is how long a link may go without a dialog attached or a request that succeeds.
const unattachedTimeout = 3 * acp.T1

// A serverLink is the server's end of a link, and its [acp.Conn].
type serverLink struct {
	link
	owner    *serverSession
	idle     *time.Timer
	diverged atomic.Bool // the latest alignment began with PROBE

	replayGroups atomic.Uint64

	mu         sync.Mutex
	attachment *attachment
	aligned    chan struct{} // closed when attachment or its alignment changes
	isClosed   bool
}

// An attachment lasts while the client may read the dialog.
type attachment struct {
	ctx    context.Context
	end    context.CancelFunc
	shared *sharedDialog
	from   uint64 // where delivery starts
}

var errUnattached = errors.New("acp: no dialog was attached in time")

func newServerLink(s *serverSession, name tracks.Link) *serverLink {
	l := &serverLink{owner: s, aligned: make(chan struct{})}
	l.init(s.Context(), name, false)
	l.session = s.Session
	if s.relayed {
		l.excessGroups = &s.excessGroups
	}
	l.idle = time.AfterFunc(unattachedTimeout, func() { l.fail(errUnattached) })
	s.linkCount.Add(1)
	s.countUnattached(1)
	context.AfterFunc(l.ctx, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.detach()
		l.isClosed = true
		l.idle.Stop()
		s.links.Remove(name, l)
		s.linkCount.Add(-1)
		s.countUnattached(-1)
	})
	return l
}

func (l *serverLink) Endpoints() acp.Endpoints { return l.owner.endpoints }

func (l *serverLink) Receive(r acp.Receiver) error {
	l.receiver = r
	l.fail(l.receiveMessages(l.ctx, tracks.Control, acp.ControlChannel))
	return context.Cause(l.ctx)
}

func (l *serverLink) receiveMessages(ctx context.Context, kind tracks.Kind, ch acp.Channel) error {
	return l.receiveInOrder(ctx, kind, messageReader{ch, l.receiver, func(m *acp.Message) {
		// Access to tracks follows the namespace, so no other dialog may be attached through it.
		if !m.ADID.IsZero() && m.ADID != l.name.ID {
			l.receiver.Malformed(ch, malformed(m, "ADID is not that of the namespace"))
			return
		}
		if offersAsset(m) {
			l.assets.expect(m)
		} else if aligns(m.Method) {
			l.diverged.Store(m.Method == methodProbe)
		}
		l.receiver.Message(ch, m)
	}}.readAll)
}

func (l *serverLink) Send(ch acp.Channel, messages ...*acp.Message) (err error) {
	if ch == acp.LogChannel {
		err = errors.New("acp: a MoQ client pulls the log; a wrapper must pass Attached and Detached on")
	} else {
		for _, m := range messages {
			if l.subscribeToAsset(m); succeeded(m) {
				l.recordSuccess()
			}
		}
		err = l.control.send(messages)
	}
	if err != nil {
		l.fail(err)
	}
	return err
}

func (l *serverLink) recordSuccess() {
	l.owner.isAuthorized.Store(true)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.attachment == nil && !l.isClosed {
		l.idle.Reset(unattachedTimeout)
	}
}

// Attached implements [acp.Follower].
func (l *serverLink) Attached(_ acp.ADID, from uint64) (push bool) {
	l.owner.isAuthorized.Store(true)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.isClosed {
		return false
	}
	a := l.attachment
	if a == nil {
		a = new(attachment)
		ctx, cancel := context.WithCancel(l.ctx)
		shared, release := l.owner.gate.Hold(l.name.Dialog)
		a.ctx, a.shared, a.end = ctx, shared, func() { cancel(); release() }
		l.attachment = a
		l.idle.Stop()
		l.owner.countUnattached(-1)
		// To a relay, the subscription to entries is what shows that this client may read the dialog.
		go func() {
			if err := l.receiveMessages(ctx, tracks.Entries, acp.LogChannel); ctx.Err() == nil {
				l.fail(err)
			}
		}()
		go l.receiveDatagrams(ctx)
	}
	if l.diverged.Load() { // only a server that lost entries makes a client probe
		l.owner.invalidateCachedLog(l.name.ID, a.shared)
	}
	a.from = from
	a.shared.progressSource.Store(l)
	l.realign()
	return false
}

// Detached implements [acp.Follower].
func (l *serverLink) Detached(acp.ADID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.detach()
}

func (l *serverLink) detach() {
	if a := l.attachment; a != nil {
		l.attachment = nil
		a.shared.progressSource.CompareAndSwap(l, nil)
		a.end()
		l.idle.Reset(unattachedTimeout)
		l.owner.countUnattached(1)
		l.realign()
	}
}

func (l *serverLink) realign() {
	close(l.aligned)
	l.aligned = make(chan struct{})
}

// alignment returns the attachment, or a zero one, and a channel that is closed when that is out of date.
func (l *serverLink) alignment() (a attachment, outdated <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.attachment != nil {
		a = *l.attachment
	}
	return a, l.aligned
}

func (l *serverLink) SendDatagram(_ acp.ADID, datagram []byte) error {
	if a, _ := l.alignment(); a.shared != nil && (a.shared.progressSource.Load() == l || a.shared.progressSource.CompareAndSwap(nil, l)) {
		return a.shared.progress.send(datagram)
	}
	return context.Cause(l.ctx)
}

func (l *serverLink) OpenAsset(ctx context.Context, _ acp.ADID, request uint64) (io.WriteCloser, error) {
	return l.openAsset(ctx, request)
}

func (l *serverLink) Close() error {
	l.fail(net.ErrClosed)
	return nil
}

func (l *serverLink) publish(p *moqt.Publication, name tracks.Name) error {
	switch name.Kind {
	case tracks.Control:
		err := l.control.serve(p)
		l.fail(err)
		return err
	case tracks.Replay:
		return l.publishReplay(p)
	}
	return l.serveAsset(p, name.Request)
}

// publishReplay serves the link's own copy of the log, with a new group for each alignment.
func (l *serverLink) publishReplay(p *moqt.Publication) error {
	a, outdated := l.alignment()
	if a.ctx == nil { // the answer that attaches may have arrived before Attached
		select {
		case <-outdated:
		case <-p.Context().Done():
		case <-time.After(moqt.ReorderTimeout):
		}
		if a, outdated = l.alignment(); a.ctx == nil {
			return tracks.ErrNoTrack
		}
	}
	tracks.Bound(a.ctx, p.Request, tracks.ErrDetached)
	if err := p.Accept(nil, nil); err != nil {
		return err
	}
	for a.ctx != nil {
		ctx, cancel := context.WithCancel(p.Context())
		go func(outdated <-chan struct{}) {
			select {
			case <-outdated:
				cancel()
			case <-ctx.Done():
			}
		}(outdated)
		err := replayLog(ctx, p, l.replayGroups.Add(1)-1, l.owner.listener.logs(), l.name.ID, a.from)
		cancel()
		select {
		case <-outdated:
			a, outdated = l.alignment()
		default:
			return err
		}
	}
	return tracks.ErrDetached
}
