package runs

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"slices"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

type timer struct {
	key string
	due clock.Instant
}

// getCursor returns the Event-Cursor of the timer's input. Step keys derive from it, so it is the same after a restore.
func (t timer) getCursor() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %s", t.due, t.key))
	return "timer:" + base64.RawURLEncoding.EncodeToString(sum[:18])
}

// A timerList is the timers of a dialog, the earliest first. The content of each is an item of its own.
type timerList []timer

const timersItem = "timers"

func (list *timerList) Code(c *codec.Codec) {
	for i := range c.List(list) {
		c.Text(&(*list)[i].key)
		c.Number(&(*list)[i].due)
	}
}

// setTimer replaces the timer with a key, or removes it if content is zero, and returns the content that it had.
func (e Editor) setTimer(next timer, content Content) (previous Content, err error) {
	var list timerList
	if _, err := e.Items.Get(timersItem, &list); err != nil {
		return previous, err
	}
	if previous, err = e.replace(timerItems+next.key, content); err != nil {
		return previous, err
	}
	list = slices.DeleteFunc(list, func(t timer) bool { return t.key == next.key })
	if !content.IsZero() {
		list = append(list, next)
	}
	slices.SortStableFunc(list, func(a, b timer) int { return cmp.Compare(a.due, b.due) })
	switch {
	case len(list) > MaxTimers:
		return previous, newLimitError("a dialog may have %d timers", MaxTimers)
	case len(list) == 0:
		e.Items.Delete(timersItem)
		e.TimerDue = 0
	default:
		e.Items.Put(timersItem, &list)
		e.TimerDue = list[0].due
	}
	return previous, nil
}

// schedule is setTimer for a caller that may repeat itself: a key that has fired at a time does not fire at that time again.
func (e Editor) schedule(next timer, content Content) error {
	hasFired, err := e.Items.Get(markerItems+next.getCursor(), new(Content))
	if err == nil && !hasFired { // a repetition must not remove the timer that has followed it
		_, err = e.setTimer(next, content)
	}
	return err
}

// Fire removes the earliest timer if it is due, and returns the cursor and content of its input. The cursor is "" if none is due.
func (e Editor) Fire() (cursor string, content Content, err error) {
	if e.TimerDue == 0 || e.TimerDue > e.Now {
		return "", content, nil
	}
	var list timerList
	if found, err := e.Items.Get(timersItem, &list); !found || err != nil {
		return "", content, cmp.Or(err, newInvalidError("the dialog has a timer that is due, and no list of timers"))
	}
	cursor = list[0].getCursor()
	e.putIndex(markerItems+cursor, new(Content))
	content, err = e.setTimer(list[0], Content{})
	return cursor, content, err
}

// RemoveTimers removes all timers.
func (e Editor) RemoveTimers() error {
	if e.TimerDue == 0 {
		return nil
	}
	var list timerList
	_, err := e.Items.Get(timersItem, &list)
	for i := 0; i < len(list) && err == nil; i++ {
		_, err = e.replace(timerItems+list[i].key, Content{})
	}
	e.Items.Delete(timersItem)
	e.TimerDue = 0
	return err
}
