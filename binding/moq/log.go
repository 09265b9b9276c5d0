package moq

import (
	"context"
	"errors"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// The three ways in which a server publishes a log. The caller has checked who is asking.

var logProperties = wire.CacheFor(tracks.CacheFor)

// An entry above largeEntrySize holds a part of Limits.OutboundBytes while it is written, so it has largeEntryTimeout.
const (
	largeEntrySize    = 1 << 20
	largeEntryTimeout = 10 * acp.T2
)

func writeEntry(w *moqt.Writer, o wire.Object, m *acp.Message) error {
	if len(m.Body) > largeEntrySize {
		defer time.AfterFunc(largeEntryTimeout, w.Reset).Stop()
	}
	return writeMessage(w, o, m)
}

// largest returns the location of a log's last entry, or nil if it has none.
func largest(ctx context.Context, source acp.LogSource, id acp.ADID) (*wire.Location, error) {
	held, err := source.Range(ctx, id)
	if errors.Is(err, acp.ErrNotFound) {
		err = tracks.ErrNoTrack
	}
	if err != nil || held.To == 0 {
		return nil, err
	}
	return &wire.Location{Group: held.To}, nil
}

// publishLog sends each new entry as a group of its own.
func publishLog(p *moqt.Publication, source acp.LogSource, id acp.ADID) error {
	tail, err := largest(p.Context(), source, id)
	if err != nil {
		return err
	}
	if err := p.Accept(tail, logProperties); err != nil {
		return err
	}
	var after uint64
	if tail != nil {
		after = tail.Group
	}
	for m, err := range source.Follow(p.Context(), id, after) {
		if errors.Is(err, acp.ErrNotFound) {
			return tracks.ErrDetached
		} else if err != nil {
			return err
		}
		w, err := p.OpenSubgroup(tracks.Subgroup(tracks.Log, m.Seq))
		if err != nil {
			return err
		}
		if err := writeEntry(w, wire.Object{}, m); err != nil {
			return err
		}
		if err := w.Close(); err != nil {
			return err
		}
	}
	return nil
}

// fetchLog sends past entries. Those that were discarded no longer exist, and are skipped.
func fetchLog(f *moqt.Fetch, source acp.LogSource, id acp.ADID) error {
	tail, err := largest(f.Context(), source, id)
	if err != nil {
		return err
	}
	priority := tracks.Log.Priority()
	w, err := f.Accept(tail, priority, logProperties)
	if err != nil {
		return err
	}
	if first, last := tracks.Sequences(f); first <= last {
		for m, err := range source.Entries(f.Context(), id, acp.Range{From: first, To: last}) {
			if err == nil {
				err = writeEntry(w, wire.Object{Location: wire.Location{Group: m.Seq}, Priority: priority}, m)
			}
			if err != nil {
				return err
			}
		}
	}
	return w.Close()
}

// replayLog sends the entries from one on, past and then live, as one group, until ctx ends.
func replayLog(ctx context.Context, p *moqt.Publication, group uint64, source acp.LogSource, id acp.ADID, from uint64) error {
	held, err := source.Range(ctx, id)
	if err != nil {
		return err
	}
	w, err := p.OpenSubgroup(tracks.Subgroup(tracks.Replay, group))
	if err != nil {
		return err
	}
	var o wire.Object
	for m, err := range source.Follow(ctx, id, from-1) {
		if ctx.Err() != nil {
			break
		}
		if err == nil {
			err = writeEntry(w, o, m)
		}
		if err == nil && m.Seq >= held.To {
			err = w.Flush()
		}
		if err != nil {
			w.Reset()
			return err
		}
		o.Object++
	}
	return w.Close()
}
