package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/acp/acp"
)

// What the principal and the server's application do to runs.

// runRecords is what the agent and the applications have done and been told. The slices are guarded by simulation.mu.
type runRecords struct {
	storedSteps   sync.Map // a set of storedStep
	stepKeys      sync.Map // by input and name
	reportedTurns sync.Map // the digests for which OnTurnClosed has succeeded

	timers  []*timer
	signals []*outsideCall
	updates []*outsideCall
}

type storedStep struct {
	input acp.Digest
	name  string
}

// An outsideCall is a signal or an update of the state.
type outsideCall struct {
	dialog                    *dialog
	name, text                string
	isAcknowledged, isRefused bool
}

type timer struct {
	dialog *dialog
	key    string
	due    time.Time
	input  string // of the run that sets it, or "" outside a turn

	isAcknowledged bool // and nobody has tried to remove it
	isRemoved      bool // before it had fired
}

func (t *timer) getText() string { return "timer " + t.key }

func (t *timer) schedule(ctx context.Context, d *acp.ServerDialog) error {
	return d.Schedule(ctx, t.key, t.due, acp.Text(t.getText()))
}

func (sim *simulation) newTimer(random *lockedRand, d *dialog, input string) *timer {
	t := &timer{dialog: d, input: input, due: time.Now().Add(random.pickDuration(2 * time.Second)).Truncate(time.Millisecond)}
	sim.withLock(func() {
		t.key, sim.runs.timers = fmt.Sprint("t", len(sim.runs.timers), "."), append(sim.runs.timers, t)
	})
	return t
}

func (sim *simulation) getServerDialog(d *dialog) (*process, *acp.ServerDialog) {
	p := sim.pickServer(sim.random)
	return p, p.server.Dialog(sim.getServerID(d))
}

// startRun sends an input with one of runBehaviors.
func (s *session) startRun(random *lockedRand) {
	e := s.sim.newEvent(s.dialog, pickOne(random, runBehaviors...), acp.Content{ContentType: "text/plain"})
	e.variant = random.nextInt(7 * 16) // nobody else has e yet
	switch {
	case e.behavior == "remind":
		e.reminder = s.sim.newTimer(random, s.dialog, string(e.Body))
	case e.behavior == "await" && random.chance(0.5):
		s.sim.goAfterDelay(func() { s.sim.sendSignal(s.dialog, formatSignalName(e)) })
	case e.behavior == "steer":
		s.sim.goAfterDelay(func() { s.sendNew(s.sim.random) })
	}
	s.sendAndCheck(e)
}

func (sim *simulation) goAfterDelay(work func()) {
	sim.goTracked(func() {
		if sleep(sim.ctx, sim.random.pickDuration(pickOne(sim.random, 200*time.Millisecond, time.Second))) {
			work()
		}
	})
}

// followRun reacts to the entry that has closed the turn of an event. Some of what it sends is late or repeated.
func (s *session) followRun(e *event, closing acp.Entry) {
	sim := s.sim
	send := func(behavior string, content acp.Content, w acp.Wait) {
		sim.goAfterDelay(func() {
			next := sim.newEvent(s.dialog, behavior, content)
			sim.withLock(func() { next.wait = w })
			s.sendAndCheck(next)
		})
	}
	if closing.Type == acp.Abort && (e.isLinked() || e.hasRunBehavior()) {
		for range pickOne(sim.random, 0, 0, 0, 1, 1, 2) {
			send("retry", acp.RetryRun(closing), acp.Wait{})
		}
	}
	if waits := closing.Waits(); len(waits) > 0 && e.hasRunBehavior() {
		sim.running.Go(func() { s.checkResult(e, waits[0]) })
	}
	for _, w := range closing.Waits() {
		switch {
		case sim.random.chance(0.08):
			send("cancel", acp.CancelRun(w), w)
		case sim.random.chance(0.2) || w.Name == "pause":
		case w.Question.ContentType == "":
			sim.goAfterDelay(func() { sim.sendSignal(s.dialog, w.Name) })
		default:
			send(pickOne(sim.random, "answer", "answer", "answer", "answer", invalidBehavior), acp.Text("").Settling(w), w)
		}
	}
}

// checkResult checks the entry that ends the run of an event. The run may wait for ever.
func (s *session) checkResult(e *event, w acp.Wait) {
	if result, err := s.AwaitResult(s.ctx, w); err == nil && !bytes.HasPrefix(result.Body, e.Body) && !s.sim.restored.Load() {
		s.sim.fail("answer", "%s waits for the run of %q, and gets %v", s.name, e.Body, entrySummary(result))
	}
}

func (e *event) hasRunBehavior() bool { return slices.Contains(runBehaviors, e.behavior) }

// isLinked reports whether an event answers, cancels or retries a run.
func (e *event) isLinked() bool {
	return (&acp.Entry{Type: acp.Input, ContentType: e.ContentType}).Link().Kind != acp.LinkNone
}

func (sim *simulation) callOutsideTurn(calls *[]*outsideCall, d *dialog, name string, do func(context.Context, *acp.ServerDialog, string) error) {
	call := &outsideCall{dialog: d, name: name}
	sim.withLock(func() { call.text, *calls = fmt.Sprint(name, " ", len(*calls)), append(*calls, call) })
	p, serverDialog := sim.getServerDialog(d)
	err := do(p.ctx, serverDialog, call.text)
	p.recordEvent("", "sends %q: %v", call.text, err)
	sim.withLock(func() { call.isAcknowledged, call.isRefused = err == nil, errors.Is(err, acp.ErrInvalid) })
}

func (sim *simulation) sendSignal(d *dialog, name string) {
	sim.callOutsideTurn(&sim.runs.signals, d, name, func(ctx context.Context, d *acp.ServerDialog, text string) error {
		return d.Signal(ctx, name, acp.Text(text))
	})
}

func (sim *simulation) updateState(random *lockedRand) {
	d := pickOne(random, sim.dialogs...)
	sim.goAfterDelay(func() {
		sim.callOutsideTurn(&sim.runs.updates, d, "update", func(ctx context.Context, d *acp.ServerDialog, text string) error {
			return d.UpdateState(ctx, stateKey, func(state []string) []string { return append(slices.Clip(state), text) })
		})
	})
}

// scheduleTimer sets a timer outside a turn, and later sets it again or removes it.
func (sim *simulation) scheduleTimer(random *lockedRand) {
	t := sim.newTimer(random, pickOne(random, sim.dialogs...), "")
	sim.goTracked(func() {
		p, d := sim.getServerDialog(t.dialog)
		err := t.schedule(p.ctx, d)
		p.recordEvent("", "schedules %q: %v", t.getText(), err)
		sleep(sim.ctx, random.pickDuration(2*time.Second))
		p, d = sim.getServerDialog(t.dialog)
		if random.chance(0.7) {
			isAcknowledged := t.schedule(p.ctx, d) == nil || err == nil
			sim.withLock(func() { t.isAcknowledged = isAcknowledged })
		} else if err == nil && d.Unschedule(p.ctx, t.key) == nil && !sim.wasBodyCommitted([]byte(t.getText())) {
			p.recordEvent("timer removed", "has removed %q", t.getText())
			sim.withLock(func() { t.isRemoved = true })
		}
	})
}
