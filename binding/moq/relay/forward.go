package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

var (
	errTooSlow = &wire.PublishDone{Code: wire.DoneTooFarBehind, Reason: "the subscriber is too far behind"}
	errLinkEnd = &wire.PublishDone{Code: wire.DoneInternalError, Reason: "the other end is gone"}

	copyBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}
)

// forward serves a track of one link to p as it arrives. It keeps nothing, so the subscriber sets the pace.
func (p *peer) forward(to *moqt.Publication, kind tracks.Kind, l *link, from *peer) error {
	if kind == tracks.Asset { // a link has one track of each other kind
		release, err := l.term.assets.acquire(l.client.identity)
		if err != nil {
			return err
		}
		defer release()
	}
	tracks.Bound(l.ctx, to.Request, errLinkEnd)
	forwarding := semaphore.NewWeighted(1)
	return from.Subscribe(to.Context(), to.Track, wire.Params{}, moqt.Sink{
		Accepted: func(_ uint64, ok *wire.SubscribeOK) error { return to.Accept(ok.Params.Largest, ok.Properties) },
		Datagram: func(g *wire.Datagram) { p.sendDatagram(to, g) },
		Subgroup: func(ctx context.Context, r *moqt.Reader) error {
			var watchdog *writeWatchdog
			if from == l.client {
				// A track takes one of the agent's streams at a time, however many the client opens.
				if err := forwarding.Acquire(ctx, 1); err != nil {
					return err
				}
				defer forwarding.Release(1)
			} else {
				watchdog = l.term.blocked.newWatchdog(l.client.identity, func() { to.Cancel(errTooSlow) })
			}
			var w *moqt.Writer
			err := watchdog.run(func() (err error) {
				w, err = to.OpenSubgroup(r.Subgroup)
				return err
			})
			if err != nil {
				return err
			}
			if err = copyObjects(w, r, watchdog); err == nil {
				err = watchdog.run(w.Close)
			}
			if err != nil { // a reset in either direction ends this stream alone
				_ = watchdog.run(w.Flush) // without its header, the subscriber could not tell whose it was
				w.Reset()
			}
			if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
				return errTooSlow
			}
			return nil
		},
	})
}

func copyObjects(w *moqt.Writer, r *moqt.Reader, watchdog *writeWatchdog) error {
	for {
		o, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		w.Begin(o)
		if err := copyPayload(w, r, watchdog); err != nil {
			return err
		}
	}
}

func copyPayload(w *moqt.Writer, r *moqt.Reader, watchdog *writeWatchdog) error {
	buffer := copyBuffers.Get().(*[32 << 10]byte)
	defer copyBuffers.Put(buffer)
	for {
		n, err := r.Read(buffer[:])
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		err = watchdog.run(func() error {
			if _, err := w.Write(buffer[:n]); err != nil || r.Buffered() {
				return err
			}
			return w.Flush()
		})
		if err != nil || r.Remaining() == 0 {
			return err
		}
	}
}
