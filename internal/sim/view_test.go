package sim

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/acp/acp"
)

// A view is what an application would show, having read only Events.
type view struct {
	entries         []acp.Entry
	next            uint64
	chainStartIndex int               // the entries from this index on follow the last Gap
	isDialogGone    bool              // the reader was told that the dialog is no more, and has ended
	drafts          map[string][]byte // by Cursor
	unfinished      map[string]uint64 // the input of each draft that has had neither its Entry nor a Discard
}

// A savedView is a view that an application has stored on its device, to resume reading by Sequence.
type savedView struct {
	view
	powerCutCount int // of the device when the view was begun
}

type viewKey struct {
	processName string
	dialog      *dialog
}

// loadView sets the session's view to an empty one, or to that of the last session of its process.
// It returns a function that saves it.
func (s *session) loadView() (save func()) {
	sim, key := s.sim, viewKey{s.name, s.dialog}
	sim.mu.Lock()
	defer sim.mu.Unlock()
	saved, ok := sim.savedViews[key]
	delete(sim.savedViews, key)
	// A power cut may undo the view as it may the replica, and a deleted dialog has none.
	if !ok || saved.powerCutCount != s.device.powerCutCount || saved.isDialogGone || s.dialog.deleting || sim.random.chance(0.25) {
		saved = savedView{view{next: 1}, s.device.powerCutCount}
	}
	s.view, s.view.entries, s.view.drafts = saved.view, slices.Clone(saved.entries), map[string][]byte{}
	s.view.unfinished = map[string]uint64{}
	return func() { sim.withLock(func() { sim.savedViews[key] = savedView{s.view, saved.powerCutCount} }) }
}

func (s *session) readEvents() {
	defer s.loadView()()
	rollbackKind := "missed rollback" // until the reader has caught up
	s.recordEvent("", "reads after %d", s.view.next-1)
	for ev, err := range s.Events(s.ctx, s.view.next-1) {
		if err != nil && !s.hasEnded() && !errors.Is(err, acp.ErrNotFound) {
			s.sim.fail("events", "the reader of %s ends with %v", s.name, err)
		}
		switch ev := ev.(type) {
		case acp.Refusal:
			var e *event
			s.sim.withLock(func() { e = s.sim.events[string(ev.Content.Body)] })
			s.recordFailure(e, ev.Err)
		case acp.StateChange:
			kind := ""
			rollbackKind = "rollback"
			if ev.Err != nil && strings.Contains(ev.Err.Error(), "replay took") {
				kind = "replay past T2"
			}
			s.recordEvent(kind, "is %v: %v", ev.State, ev.Err)
		case acp.Rollback:
			if s.recordEvent(rollbackKind, "reads %+v", ev); !s.sim.restored.Load() {
				s.sim.fail("rollback", "%s rolls back %+v, though no backup was restored", s.name, ev)
			}
		case acp.Gap:
			s.recordEvent("gap", "reads %+v", ev)
			var isViewEmpty bool // also after a rollback to the start of a partial replica
			s.sim.withLock(func() { isViewEmpty = len(s.view.entries) == 0 })
			if s.sim.RecentCount > 0 && (ev.After == 0 || isViewEmpty && s.sim.restored.Load()) {
				s.recordEvent("partial replica", "begins at %d", ev.Next)
			} else {
				s.sim.checkDiscardIsEnabled(s.name, ev)
			}
		case acp.Discard:
			s.recordEvent("progress discarded", "reads %+v", ev)
		case acp.Progress:
			s.recordEvent("progress", "reads progress of %d from %d", ev.Input, ev.Offset)
		case acp.Entry:
			if s.recordEvent("", "reads %v", entrySummary(ev)); !s.sim.wasCommitted(ev) {
				s.sim.fail("invention", "%s reads %v, which the server never had", s.name, entrySummary(ev))
			}
		}
		s.sim.withLock(func() {
			s.view.isDialogGone = errors.Is(err, acp.ErrNotFound)
			err = s.view.applyEvent(ev)
		})
		if err != nil {
			s.sim.fail("events", "%s: %v", s.name, err)
		}
	}
}

func (v *view) applyEvent(ev acp.Event) error {
	switch ev := ev.(type) {
	case acp.Entry:
		switch n := len(v.entries); {
		case ev.Seq != v.next:
			return fmt.Errorf("%v comes in place of entry %d", entrySummary(ev), v.next)
		case n > v.chainStartIndex && v.entries[n-1].Seq+1 == ev.Seq && v.entries[n-1].Hash != ev.Prev:
			return fmt.Errorf("%v does not follow %v", entrySummary(ev), entrySummary(v.entries[n-1]))
		case !bytes.HasPrefix(ev.Body, v.drafts[ev.Cursor]):
			return fmt.Errorf("%v does not continue its progress %q", entrySummary(ev), v.drafts[ev.Cursor])
		}
		v.entries, v.next = append(v.entries, ev), ev.Seq+1
		delete(v.unfinished, ev.Cursor)
		for cursor, input := range v.unfinished {
			if input == ev.Target && ev.Type != acp.Abort {
				return fmt.Errorf("%v leaves the progress %q shown", entrySummary(ev), v.drafts[cursor])
			}
		}
	case acp.Discard:
		delete(v.drafts, ev.Cursor)
		delete(v.unfinished, ev.Cursor)
	case acp.Gap:
		if ev.After != v.next-1 || ev.Next < v.next {
			return fmt.Errorf("%+v comes in place of entry %d", ev, v.next)
		}
		v.next, v.chainStartIndex = ev.Next, len(v.entries)
	case acp.Rollback:
		if ev.Last != v.next-1 || ev.First > ev.Last {
			return fmt.Errorf("%+v comes in place of entry %d", ev, v.next)
		}
		v.entries = slices.DeleteFunc(v.entries, func(e acp.Entry) bool { return e.Seq >= ev.First })
		clear(v.drafts)
		clear(v.unfinished)
		v.next, v.chainStartIndex = ev.First, min(v.chainStartIndex, len(v.entries))
	case acp.Progress:
		return v.applyProgress(ev)
	}
	return nil
}

func (v *view) applyProgress(p acp.Progress) error {
	if p.Offset != len(v.drafts[p.Cursor]) {
		return fmt.Errorf("progress from %d follows %q", p.Offset, v.drafts[p.Cursor])
	}
	shown := append(v.drafts[p.Cursor], p.Data...)
	v.drafts[p.Cursor], v.unfinished[p.Cursor] = shown, p.Input
	for _, e := range v.entries[v.chainStartIndex:] {
		switch {
		case e.Cursor == p.Cursor || e.Target == p.Input:
			return fmt.Errorf("progress %q comes after %v", shown, entrySummary(e))
		case e.Seq == p.Input && e.Link().Kind == acp.LinkNone && !bytes.HasPrefix(shown, e.Body) && !bytes.HasPrefix(e.Body, shown):
			return fmt.Errorf("progress %q is shown for %v", shown, entrySummary(e))
		}
	}
	return nil
}
