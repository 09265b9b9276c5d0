package sim

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/runs"
)

// A runModel is what the writes to the server's disk say of a dialog's runs. It shares no code with the engine.
type runModel struct {
	sim      *simulation
	dialog   *dialog
	log      []acp.Entry
	exists   bool
	hasEnded bool // terminated

	runIDs    map[uint64]uint64 // by input
	runs      map[uint64]*modelRun
	finished  []string             // the inputs of the runs with runBehaviors that have replied, in order
	fireTimes map[string]time.Time // by the text of the timer
	failures  [][2]string          // rule and text
}

type modelRun struct {
	input         string
	hasEnded      bool
	isAborted     bool
	open          map[string]acp.Wait
	deadlines     map[string]time.Time // of each wait that was listed since the last retry
	lastDeadlines map[string]time.Time // likewise, also before a retry
	answers       map[string]string    // that decode
	taken         []string
}

func (sim *simulation) buildRunModel(d *dialog) *runModel {
	m := &runModel{sim: sim, dialog: d, runIDs: map[uint64]uint64{}, runs: map[uint64]*modelRun{}, fireTimes: map[string]time.Time{}}
	_, journal := sim.disk.getSnapshot()
	id := sim.getServerID(d)
	for _, write := range journal {
		if write.Head.ID == id {
			m.exists = write.Head.Version != 0
			m.applyWrite(write)
		}
	}
	return m
}

func (m *runModel) fail(rule, format string, args ...any) {
	m.failures = append(m.failures, [2]string{rule, fmt.Sprintf(format, args...)})
}

// applyWrite follows one write. The entries that close turns in it belong to one run, unless it ends the dialog.
func (m *runModel) applyWrite(write *journalEntry) {
	var closings []acp.Entry
	for _, e := range write.entries {
		m.log = append(m.log, e)
		switch {
		case e.Type == acp.Input:
			m.applyInput(e, write.at)
		case e.Target != 0:
			closings = append(closings, e)
		case e.ContentType == "application/acp-terminate":
			m.hasEnded = true
		case bytes.HasSuffix(e.Body, []byte(failedTrySuffix)):
			m.fail("step", "%v is the output of a try that failed", entrySummary(e))
		}
	}
	if len(closings) == 0 || m.hasEnded {
		return
	}
	runID := m.runIDs[closings[0].Target]
	for _, e := range closings {
		runID = min(runID, m.runIDs[e.Target])
	}
	run := m.runs[runID]
	if run == nil { // applyInput has reported it
		return
	}
	for i, e := range closings {
		input := m.log[e.Target-1]
		if ownID := m.runIDs[e.Target]; ownID != runID {
			if input.Link().Kind != acp.LinkNone || !strings.HasSuffix(run.input, " steer") {
				m.fail("steering", "%v is closed with the run of %q", entrySummary(input), run.input)
			}
			delete(m.runs, ownID)
			m.runIDs[e.Target], run.taken = runID, append(run.taken, string(input.Body))
		}
		if first := closings[0]; i > 0 && (e.Type != first.Type || e.Type == acp.Output && e.Link() != acp.Link{Kind: acp.LinkSharedReply, Seq: first.Seq}) {
			m.fail("steering", "%v does not share the outcome of %v", entrySummary(e), entrySummary(first))
		}
	}
	m.applyClosing(runID, closings[0], write.at)
}

func (m *runModel) applyInput(e acp.Entry, at time.Time) {
	link := e.Link()
	switch link.Kind {
	case acp.LinkNone, acp.LinkStarted:
		link.Run = e.Seq
		m.runs[e.Seq] = &modelRun{input: string(e.Body), deadlines: map[string]time.Time{}, lastDeadlines: map[string]time.Time{}, answers: map[string]string{}}
		if link.Kind == acp.LinkStarted {
			m.fireTimes[string(e.Body)] = at
		}
	case acp.LinkRetry:
		link.Run = m.runIDs[m.log[link.Seq-1].Target]
	default:
	}
	m.runIDs[e.Seq] = link.Run
	run := m.runs[link.Run]
	if isRetry := link.Kind == acp.LinkRetry; run == nil || isRetry && !run.isAborted || !isRetry && run.hasEnded {
		m.fail("wait", "%v continues run %d, which is %+v", entrySummary(e), link.Run, run)
		return
	}
	run.hasEnded, run.isAborted = false, false
	if link.Kind != acp.LinkAnswer && link.Kind != acp.LinkResume {
		return
	}
	if _, isOpen := run.open[link.Wait]; !isOpen {
		m.fail("wait", "%v settles %s of run %d, which is not open", entrySummary(e), link.Wait, link.Run)
	}
	delete(run.open, link.Wait)
	if link.Kind == acp.LinkAnswer && !bytes.HasSuffix(e.Body, []byte(invalidBehavior)) {
		run.answers[link.Wait] = string(e.Body)
	}
}

func (m *runModel) applyClosing(runID uint64, e acp.Entry, at time.Time) {
	run := m.runs[runID]
	run.open = map[string]acp.Wait{}
	switch {
	case e.Type == acp.Abort:
		run.hasEnded, run.isAborted = true, true
		clear(run.deadlines)
	case e.Link().Kind == acp.LinkWaiting:
		for _, w := range e.Waits() {
			deadline, wasListed := run.deadlines[w.Name]
			if !m.sim.hasLiveRestore && (w.Run != runID || run.answers[w.Name] != "" || wasListed && !deadline.Equal(w.Deadline)) {
				m.fail("wait", "%v lists %s until %v, and run %d is %+v", entrySummary(e), w.Name, w.Deadline, runID, *run)
			}
			run.open[w.Name], run.deadlines[w.Name], run.lastDeadlines[w.Name] = w, w.Deadline, w.Deadline
		}
	default:
		run.hasEnded = true
		if !bytes.HasPrefix(e.Body, []byte(run.input)) {
			m.fail("turn", "%v does not answer %q", entrySummary(e), run.input)
		}
		if slices.Contains(runBehaviors, strings.Fields(run.input)[1]) {
			m.finished = append(m.finished, run.input)
			if !m.sim.hasLiveRestore { // which a running turn can outlive
				m.checkReply(run, e, at)
			}
		}
	}
}

// checkReply compares what the agent was given with what the log has.
func (m *runModel) checkReply(run *modelRun, reply acp.Entry, at time.Time) {
	var taken []string
	for _, field := range strings.Split(string(reply.Body), "|")[1:] {
		name, value, _ := strings.Cut(field, "=")
		isValid := value == run.answers[name]
		switch {
		case name == takenField:
			taken, isValid = append(taken, value), true
		case run.answers[name] != "":
		case value == timeoutValue:
			deadline := run.lastDeadlines[name]
			isValid = !deadline.IsZero() && (m.sim.ClockJumps || !deadline.After(at))
		default:
			m.sim.withLock(func() {
				isValid = slices.ContainsFunc(m.sim.runs.signals, func(s *outsideCall) bool {
					return s.name == name && s.text == value && (!s.isRefused || m.sim.restored.Load())
				})
			})
		}
		if !isValid {
			m.fail("wait", "%q was given %q for %s, and its run is %+v", run.input, value, name, *run)
		}
	}
	if !slices.Equal(slices.Sorted(slices.Values(taken)), slices.Sorted(slices.Values(run.taken))) {
		m.fail("steering", "%q has answered %q, and its run has closed %q", run.input, taken, run.taken)
	}
	hasOutput := func(e acp.Entry) bool { return string(e.Body) == run.input+stepOutputSuffix }
	if strings.HasSuffix(run.input, " await") && !slices.ContainsFunc(m.log, hasOutput) {
		m.fail("lost", "%q has replied without the output of its step", run.input)
	}
}

func (m *runModel) listOpenWaits() (waits []acp.Wait) {
	for _, run := range m.runs {
		if !m.hasEnded {
			waits = slices.AppendSeq(waits, maps.Values(run.open))
		}
	}
	return waits
}

// listTimers returns copies of the dialog's timers.
func (m *runModel) listTimers() (timers []timer) {
	m.sim.withLock(func() {
		for _, t := range m.sim.runs.timers {
			if t.dialog == m.dialog {
				timers = append(timers, *t)
			}
		}
	})
	return timers
}

// findUnfinishedRunWork returns a deadline, a timer or a callback that is yet to happen, or nil.
func (sim *simulation) findUnfinishedRunWork(d *dialog) error {
	if !sim.Runs {
		return nil
	}
	m := sim.buildRunModel(d)
	var isDeleting bool
	if sim.withLock(func() { isDeleting = d.deleting }); isDeleting || len(m.log) == 0 {
		return nil
	}
	soon := time.Now().Add(time.Minute + time.Duration(sim.disk.clockOffset.Load()))
	for _, w := range m.listOpenWaits() {
		if !w.Deadline.IsZero() && w.Deadline.Before(soon) {
			return fmt.Errorf("the wait %s of run %d is open until %v", w.Name, w.Run, w.Deadline)
		}
	}
	for _, t := range m.listTimers() {
		isSet := t.isAcknowledged && !sim.restored.Load() || slices.Contains(m.finished, t.input)
		if _, hasFired := m.fireTimes[t.getText()]; isSet && !hasFired && !m.hasEnded && t.due.Before(soon) {
			return fmt.Errorf("%q has not fired", t.getText())
		}
	}
	for _, e := range m.log {
		if _, isReported := sim.runs.reportedTurns.Load(e.Hash); e.Target != 0 && !isReported {
			return fmt.Errorf("OnTurnClosed has not been told of %v", entrySummary(e))
		}
	}
	return nil
}

// checkRuns checks the runs of a quiescent dialog.
func (sim *simulation) checkRuns(d *dialog) {
	m := sim.buildRunModel(d)
	m.checkTimers()
	if m.exists {
		m.checkOpenWaits()
		m.checkState()
		m.checkItems()
	}
	for _, failure := range m.failures {
		sim.fail(failure[0], "%s", failure[1])
	}
}

func (m *runModel) checkTimers() {
	unknown := maps.Clone(m.fireTimes)
	for _, t := range m.listTimers() {
		at, hasFired := m.fireTimes[t.getText()]
		switch delete(unknown, t.getText()); {
		case !hasFired:
		case at.Before(t.due) && !m.sim.ClockJumps:
			m.fail("timer", "%q has fired %v early", t.getText(), t.due.Sub(at))
		case t.isRemoved && !m.sim.restored.Load() || t.input != "" && !slices.Contains(m.finished, t.input):
			m.fail("timer", "%q has fired, though it was removed or its run has not finished", t.getText())
		}
	}
	if len(unknown) > 0 {
		m.fail("invention", "nobody has set the timers %v", unknown)
	}
}

// checkOpenWaits checks that the server lists the waits that the log leaves open, and that nothing should have settled them.
func (m *runModel) checkOpenWaits() {
	sim, expected := m.sim, m.listOpenWaits()
	p, d := sim.getServerDialog(m.dialog)
	actual, err := d.Waits(p.ctx)
	format := func(waits []acp.Wait) (names []string) {
		for _, w := range waits {
			names = append(names, fmt.Sprint(w.Run, "/", w.Name, "/", w.Entry.Seq))
		}
		return slices.Sorted(slices.Values(names))
	}
	if err == nil && !slices.Equal(format(actual), format(expected)) {
		m.fail("wait", "the server lists the waits %v, and the log leaves %v open", format(actual), format(expected))
	}
	if sim.restored.Load() || sim.ClockJumps {
		return
	}
	sim.mu.Lock()
	defer sim.mu.Unlock()
	for _, w := range expected {
		if slices.ContainsFunc(sim.runs.signals, func(s *outsideCall) bool { return s.name == w.Name && (s.isAcknowledged || s.isRefused) }) {
			m.fail("wait", "%s is open after its signal", w.Name)
		}
		if slices.ContainsFunc(m.dialog.events, func(e *event) bool {
			return e.wait.Entry == w.Entry && e.wait.Name == w.Name && errors.Is(errors.Join(e.reports...), acp.ErrInvalid)
		}) {
			m.fail("wait", "%s of run %d is open, and has refused an input", w.Name, w.Run)
		}
	}
}

// checkState checks that the state has one value for each finished run, in order, and each acknowledged update once.
func (m *runModel) checkState() {
	p, d := m.sim.getServerDialog(m.dialog)
	state, err := d.GetState[[]string](p.ctx, stateKey)
	if err != nil { // the dialog has just expired, or the server has not started again
		return
	}
	ofRuns := slices.DeleteFunc(slices.Clone(state), func(text string) bool { return strings.HasPrefix(text, "update") })
	if !slices.Equal(ofRuns, m.finished) || len(slices.Compact(slices.Sorted(slices.Values(state)))) != len(state) {
		m.fail("state", "it is %q after the runs %q", state, m.finished)
	}
	m.sim.withLock(func() {
		for _, update := range m.sim.runs.updates {
			if update.dialog == m.dialog && update.isAcknowledged && !m.sim.restored.Load() && !slices.Contains(state, update.text) {
				m.fail("state", "%q was acknowledged, and is not in %q", update.text, state)
			}
		}
	})
}

// checkItems checks that only the runs that wait or can be retried have items.
func (m *runModel) checkItems() {
	store, _ := m.sim.disk.getSnapshot()
	for item, err := range store.Items(m.sim.ctx, m.sim.getServerID(m.dialog), runs.RunItems) {
		id := must(strconv.ParseUint(strings.Split(must(item, err).Key, "/")[1], 10, 64))
		if run := m.runs[id]; m.hasEnded || run == nil || run.hasEnded && !run.isAborted {
			m.fail("leak", "the item %s has outlasted its run", item.Key)
		}
	}
}

// isSharedAnswer reports whether the turn of an event was closed by an entry that refers to answer.
func (sim *simulation) isSharedAnswer(e *event, answer acp.Entry) bool {
	for _, v := range sim.committedEntries.Range {
		closing := v.(acp.Entry)
		if closing.Link() == (acp.Link{Kind: acp.LinkSharedReply, Seq: answer.Seq}) && bytes.Equal(sim.findInput(closing).Body, e.Body) {
			return sim.wasCommitted(answer)
		}
	}
	return false
}

// isBookkeeping reports whether the server has written an entry for a run, with a text that may repeat.
func isBookkeeping(e acp.Entry) bool {
	return slices.Contains([]acp.LinkKind{acp.LinkResume, acp.LinkSharedReply, acp.LinkDiscard}, e.Link().Kind)
}
