package runs

import (
	"slices"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
)

// SignalLifetime is how long a signal is kept for its wait. It is kept longer while a run that began before it is unfinished.
const SignalLifetime = 7 * 24 * time.Hour

const earlySignalsItem = "g"

// An earlySignal describes a signal that no wait has taken. Its content is an item of its own.
type earlySignal struct {
	name    string
	expires clock.Instant
	tail    uint64 // the Sequence of the log's tail when it arrived
	size    int64
}

type earlySignals []earlySignal

// Code implements codec.Value.
func (list *earlySignals) Code(c *codec.Codec) {
	for i := range c.List(list) {
		signal := &(*list)[i]
		c.Text(&signal.name)
		c.Number(&signal.expires)
		c.Number(&signal.tail)
		c.Number(&signal.size)
	}
}

func (list earlySignals) contains(name string) bool {
	return slices.ContainsFunc(list, func(s earlySignal) bool { return s.name == name })
}

// keepSignal stores a signal for the next wait with its name.
func (e Editor) keepSignal(name string, content Content) error {
	list, err := e.removeExpiredSignals()
	switch {
	case err != nil:
		return err
	case list.contains(name):
		return newInvalidError("an earlier signal %q has not reached a wait yet", name)
	case len(list) >= MaxSignals:
		return newLimitError("a dialog may have %d signals that no wait has taken; each is kept for at least %v", MaxSignals, SignalLifetime)
	}
	size := content.getStoredSize(name)
	e.Items.Put(signalItems+name, &content)
	e.putSignals(append(list, earlySignal{name, e.Now.Add(SignalLifetime), e.Tail, size}))
	return e.addStateBytes(size)
}

// takeSignal removes and returns the kept signal with a name.
func (e Editor) takeSignal(name string) (content Content, found bool, err error) {
	list, err := e.removeExpiredSignals()
	if err != nil || !list.contains(name) {
		return content, false, err
	}
	if found, err = e.Items.Get(signalItems+name, &content); found && err == nil {
		e.removeSignals(list, func(s earlySignal) bool { return s.name == name })
	}
	return content, found, err
}

// removeExpiredSignals returns those that remain.
func (e Editor) removeExpiredSignals() (list earlySignals, err error) {
	if e.SignalCount == 0 {
		return nil, nil
	} else if _, err := e.Items.Get(earlySignalsItem, &list); err != nil {
		return nil, err
	}
	return e.removeSignals(list, func(s earlySignal) bool {
		hasEarlierRun := e.Needs(s.tail+1) || len(e.OpenInputs) > 0 && e.OpenInputs[0] <= s.tail
		return s.expires <= e.Now && !hasEarlierRun
	}), nil
}

func (e Editor) removeSignals(list earlySignals, isRemoved func(earlySignal) bool) (rest earlySignals) {
	for _, signal := range list {
		if isRemoved(signal) {
			e.Items.Delete(signalItems + signal.name)
			e.StateBytes -= signal.size
		} else {
			rest = append(rest, signal)
		}
	}
	if len(rest) < len(list) {
		e.putSignals(rest)
	}
	return rest
}

func (e Editor) putSignals(list earlySignals) {
	if e.SignalCount = len(list); len(list) == 0 {
		e.Items.Delete(earlySignalsItem)
	} else {
		e.Items.Put(earlySignalsItem, &list)
	}
}
