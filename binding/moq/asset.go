package moq

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

const (
	assetObject = 64 << 10
	// assetTimeout is how long the two ends of an asset's track wait for each other.
	assetTimeout = 2 * acp.T1
	// maxExpected is reached only by requests that get no answer, such as repeated ones. They are then forgotten.
	maxExpected = 1024
)

// assets are the transfers of a link, by the CSeq number of their RETRIEVE.
type assets struct {
	offered moqt.Table[uint64, *assetWriter]

	mu       sync.Mutex
	expected map[uint64]string // the Asset-Size of those that the other end is to send, if the request has one
}

// expect notes a request that the other end's asset may follow.
func (a *assets) expect(request *acp.Message) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.expected == nil || len(a.expected) == maxExpected {
		a.expected = make(map[uint64]string)
	}
	a.expected[request.CSeq.Number] = request.Get("Asset-Size")
}

// follows reports whether an asset follows a response. None does if the server holds all that was offered.
func (a *assets) follows(response *acp.Message) bool {
	if response.CSeq.Method != methodRetrieve {
		return false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	size, expected := a.expected[response.CSeq.Number]
	delete(a.expected, response.CSeq.Number)
	return expected && succeeded(response) && (size == "" || size != response.Get("Offset"))
}

// subscribeToAsset subscribes to the asset, if any, that follows a response.
func (l *link) subscribeToAsset(response *acp.Message) {
	if l.assets.follows(response) {
		go l.receiveAsset(response.CSeq.Number)
	}
}

var errAssetRead = errors.New("acp: the asset has been read")

func (l *link) receiveAsset(request uint64) {
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	// If no stream comes, the receiver's own timer notices.
	waiting := time.AfterFunc(2*assetTimeout, cancel)
	defer waiting.Stop()
	_ = l.session.Subscribe(ctx, l.getPeerTrack(tracks.Asset, request), wire.Params{}, moqt.Sink{Subgroup: func(_ context.Context, r *moqt.Reader) error {
		if waiting.Stop() {
			l.receiver.Asset(&assetReader{objects: r})
		}
		return errAssetRead
	}})
}

// An assetReader joins the payloads of a stream.
type assetReader struct{ objects *moqt.Reader }

func (r *assetReader) Read(p []byte) (int, error) {
	for r.objects.Remaining() == 0 {
		if _, err := r.objects.Next(); err != nil {
			return 0, err
		}
	}
	return r.objects.Read(p)
}

func (r *assetReader) Close() error {
	r.objects.Stop()
	return nil
}

// An assetWriter cuts what is written into objects.
type assetWriter struct {
	ctx        context.Context
	end        context.CancelCauseFunc
	subscribed chan *moqt.Writer
	objects    *moqt.Writer
	next       uint64
}

var (
	errAssetWritten       = &wire.PublishDone{Code: wire.DoneTrackEnded}
	errAssetNotSubscribed = errors.New("acp: the peer did not subscribe to the asset")
)

func (l *link) openAsset(ctx context.Context, request uint64) (io.WriteCloser, error) {
	w := &assetWriter{subscribed: make(chan *moqt.Writer)}
	w.ctx, w.end = context.WithCancelCause(ctx)
	stop := context.AfterFunc(l.ctx, func() { w.end(context.Cause(l.ctx)) })
	context.AfterFunc(w.ctx, func() { stop() })
	l.assets.offered.Add(request, w)
	defer l.assets.offered.Remove(request, w)

	waiting, cancel := context.WithTimeoutCause(w.ctx, assetTimeout, errAssetNotSubscribed)
	defer cancel()
	select {
	case w.objects = <-w.subscribed:
		return w, nil
	case <-waiting.Done():
		w.end(context.Cause(waiting))
		return nil, context.Cause(waiting)
	}
}

func (l *link) serveAsset(p *moqt.Publication, request uint64) error {
	w := l.assets.offered.Await(p.Context(), request, assetTimeout)
	if w == nil {
		return tracks.ErrNoTrack
	}
	if err := p.Accept(nil, nil); err != nil {
		return err
	}
	objects, err := p.OpenSubgroup(tracks.Subgroup(tracks.Asset, 0))
	if err != nil {
		return err
	}
	select {
	case w.subscribed <- objects:
	case <-w.ctx.Done():
	}
	select {
	case <-p.Context().Done():
		return p.Context().Err()
	case <-w.ctx.Done():
		return context.Cause(w.ctx)
	}
}

func (w *assetWriter) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		piece := p[written:min(len(p), written+assetObject)]
		w.objects.Begin(wire.Object{Location: wire.Location{Object: w.next}, Size: uint64(len(piece))})
		w.next++
		if _, err = w.objects.Write(piece); err == nil {
			written += len(piece)
		}
	}
	return written, cmp.Or(err, w.objects.Flush())
}

func (w *assetWriter) Close() error {
	if w.ctx.Err() != nil {
		if cause := context.Cause(w.ctx); !errors.Is(cause, errAssetWritten) {
			return cause
		}
		return nil
	}
	defer w.end(errAssetWritten)
	return w.objects.Close()
}
