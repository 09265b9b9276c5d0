package tracks

import (
	"context"
	"sync"

	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// ErrDetached ends the tracks of a dialog for a session that is no longer attached to it.
var ErrDetached = &wire.PublishDone{Code: wire.DoneUnauthorized, Reason: "the dialog was detached"}

// A Gate lets one session read the shared tracks of a dialog, for as long as one of its links is
// attached to that dialog. It keeps a T for that time. The zero value is shut.
type Gate[T any] struct {
	mu   sync.Mutex
	open moqt.Table[Dialog, *opening[T]]
}

type opening[T any] struct {
	holders int
	ctx     context.Context
	shut    context.CancelFunc
	value   T
}

// Hold keeps the gate open for a dialog until release is called.
func (g *Gate[T]) Hold(d Dialog) (value *T, release func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	o := g.open.Get(d)
	if o == nil {
		o = new(opening[T])
		o.ctx, o.shut = context.WithCancel(context.Background())
		g.open.Add(d, o)
	}
	o.holders++
	return &o.value, sync.OnceFunc(func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if o.holders--; o.holders == 0 {
			g.open.Remove(d, o)
			o.shut()
		}
	})
}

// Pass lets a request through, and cancels it when the gate shuts. It fails with [ErrNoTrack].
func (g *Gate[T]) Pass(r *moqt.Request, d Dialog) (*T, error) {
	o := g.open.Await(r.Context(), d, moqt.ReorderTimeout)
	if o == nil {
		return nil, ErrNoTrack
	}
	Bound(o.ctx, r, ErrDetached)
	return &o.value, nil
}

// Bound cancels a request with cause when ctx ends.
func Bound(ctx context.Context, r *moqt.Request, cause error) {
	stop := context.AfterFunc(ctx, func() { r.Cancel(cause) })
	context.AfterFunc(r.Context(), func() { stop() })
}
