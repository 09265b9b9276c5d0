package moq

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// noticeDelay lets the server's own SUSPEND, which has the reason, overtake the end of its subscriptions.
const noticeDelay = 250 * time.Millisecond

// A clientLink is the client's end of a link. It is attached at most once: after that the dialog takes a new one.
type clientLink struct {
	link
	conn    *clientConn
	id      acp.ADID // zero on the link for LIST and IDENTIFY, whose name has a made-up one
	entries *outTrack
	media   progressPublisher

	// While the receiver takes an entry, no other is read, so a slow receiver slows the server.
	deliveryMu sync.Mutex

	mu        sync.Mutex
	attached  bool
	replaying bool
	dropLog   context.CancelFunc
}

func newClientLink(c *clientConn, id acp.ADID) *clientLink {
	dialog := tracks.Dialog{Authority: tracks.Authority(c.address.URI), ID: id}
	if id.IsZero() {
		dialog.ID = acp.NewADID()
	}
	l := &clientLink{conn: c, id: id, dropLog: func() {}}
	l.init(c.ctx, tracks.NewLink(dialog), true)
	l.entries = newOutTrack(l.ctx, tracks.Entries)
	go func() {
		c.byName.Add(l.name, l)
		defer c.byName.Remove(l.name, l)
		l.fail(l.run())
		l.suspend(context.Cause(l.ctx))
	}()
	return l
}

var errNoServer = errors.New("acp: the server did not subscribe to the dialog's MoQ tracks")

func (l *clientLink) run() error {
	s, err := l.conn.acquireSession()
	if err != nil {
		return err
	}
	defer s.links.Add(-1)
	if !l.conn.awaitReceiver() {
		return nil
	}
	l.session, l.receiver = s.Session, l.conn.receiver
	defer time.AfterFunc(acp.T1, func() {
		select {
		case <-l.control.ready:
		default:
			l.fail(errNoServer)
		}
	}).Stop()
	go func() { l.failAfterDelay(s.Announce(l.ctx, l.name.Namespace(), nil)) }()
	return l.receiveInOrder(l.ctx, tracks.Control, messageReader{acp.ControlChannel, l.receiver, l.onControl}.readAll)
}

// failAfterDelay loses the link, but gives the server's last answers time to arrive.
func (l *clientLink) failAfterDelay(cause error) {
	if l.ctx.Err() == nil {
		time.AfterFunc(noticeDelay, func() { l.fail(cause) })
	}
}

// suspend retires the link, and tells the receiver unless it knows.
func (l *clientLink) suspend(cause error) {
	if l.retire() {
		l.conn.suspend(l.id, cause)
	}
}

var errRetired = errors.New("acp: the link is no longer used")

// retire leaves the link open only for the answers that are on their way. It reports whether the link was in use.
func (l *clientLink) retire() bool {
	inUse := l.conn.retire(l)
	if inUse && l.ctx.Err() == nil {
		timer := time.AfterFunc(acp.T1, func() { l.fail(errRetired) })
		context.AfterFunc(l.ctx, func() { timer.Stop() })
	}
	return inUse
}

func (l *clientLink) publish(p *moqt.Publication, name tracks.Name) error {
	switch name.Kind {
	case tracks.Control:
		err := l.control.serve(p)
		l.failAfterDelay(err)
		return err
	case tracks.Entries:
		err := l.entries.serve(p)
		l.detached(tracks.ErrDetached)
		return err
	case tracks.Progress:
		tracks.Bound(l.ctx, p.Request, tracks.ErrDetached)
		return l.media.serve(p)
	}
	return l.serveAsset(p, name.Request)
}

func (l *clientLink) detached(cause error) {
	if l.ctx.Err() == nil {
		time.AfterFunc(noticeDelay, func() { l.suspend(cause) })
	}
}

func (l *clientLink) send(ch acp.Channel, messages []*acp.Message) error {
	if ch == acp.LogChannel {
		return l.entries.send(messages)
	}
	switch m := messages[0]; {
	case asksForAsset(m):
		l.assets.expect(m)
	case m.Method == methodSuspend:
		l.retire()
	case aligns(m.Method):
		l.mu.Lock()
		l.dropLog()
		l.mu.Unlock()
	}
	return l.control.send(messages)
}

func (l *clientLink) onControl(m *acp.Message) {
	if m.Method != "" {
		if m.Method != methodSuspend || l.retire() {
			l.conn.deliver(m)
		}
		return
	}
	l.subscribeToAsset(m)
	from, method := deliveryStart(m), m.CSeq.Method
	if succeeded(m) && (method == methodSuspend || method == methodDelete || method == methodIdentify) {
		l.retire()
		defer l.fail(errRetired)
	}
	if from != 0 {
		l.attach(from, method == methodProbe)
	}
	l.conn.deliver(m)
}

// attach starts pulling the log. The shared track may come from a cache, which a server that lost
// entries leaves wrong. So after any failure the link takes its own track, and stays on it.
func (l *clientLink) attach(from uint64, diverged bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	again := l.attached
	if l.attached = true; !again {
		go l.receiveDatagrams(l.ctx)
	}
	l.dropLog()
	entries := messageReader{acp.LogChannel, l.receiver, l.onEntry}
	switch {
	case !again && !diverged:
		ctx, cancel := context.WithCancel(l.ctx)
		l.dropLog = cancel
		go func() {
			err := l.pullLog(ctx, from, entries)
			if done, ok := errors.AsType[*wire.PublishDone](err); ok && done.Code == wire.DoneUnauthorized {
				l.detached(err)
			} else if ctx.Err() == nil && l.conn.link(l.id, false) == l {
				l.conn.suspend(l.id, err) // the alignment that follows is the second on this link
			}
		}()
	case !l.replaying:
		l.replaying = true
		go func() { l.detached(l.pullReplay(entries)) }()
	}
}

func (l *clientLink) onEntry(m *acp.Message) {
	l.deliveryMu.Lock()
	defer l.deliveryMu.Unlock()
	l.receiver.Message(acp.LogChannel, m)
}

// pullLog subscribes to the shared track, and fetches what lies before the subscription.
func (l *clientLink) pullLog(ctx context.Context, from uint64, entries messageReader) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	live := wire.Params{Filter: wire.Filter{Type: wire.LargestObject}}
	return l.session.Subscribe(ctx, l.getPeerTrack(tracks.Log, 0), live, moqt.Sink{
		Accepted: func(id uint64, ok *wire.SubscribeOK) error {
			if largest := ok.Params.Largest; largest != nil && largest.Group >= from {
				go func() {
					missed := wire.Range{Type: wire.AbsoluteJoining, Joins: id, JoiningStart: from}
					if err := l.session.Fetch(ctx, wire.Track{}, missed, entries.readAll); err != nil {
						fail(err)
					}
				}()
			}
			return nil
		},
		Subgroup: func(_ context.Context, r *moqt.Reader) error {
			l.deliveryMu.Lock()
			l.deliveryMu.Unlock() //nolint:staticcheck // passing through is the point
			return entries.readAll(r)
		},
	})
}

// pullReplay subscribes to the link's own track, on which each alignment starts a group that replaces the last.
func (l *clientLink) pullReplay(entries messageReader) error {
	var mu sync.Mutex
	var newest uint64
	return l.session.Subscribe(l.ctx, l.getPeerTrack(tracks.Replay, 0), wire.Params{}, moqt.Sink{Subgroup: func(_ context.Context, r *moqt.Reader) error {
		current := func() bool {
			mu.Lock()
			defer mu.Unlock()
			newest = max(newest, r.Subgroup.Group)
			return newest == r.Subgroup.Group
		}
		own := entries
		own.deliver = func(m *acp.Message) {
			if current() {
				entries.deliver(m)
			} else {
				r.Stop()
			}
		}
		if err := own.readAll(r); err != nil && current() {
			return err
		}
		return nil
	}})
}
