package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/acp/acp"
)

// The agent's part in runs. Its reply lists what it was given, as fields "|name=value", for checkRuns to compare with the log.

var runBehaviors = []string{"await", "await", "await", "steer", "steer", "remind", "overwrite"}

const (
	// stateKey holds the text of each finished run and of each update outside a turn, in order.
	stateKey = "finished"

	stepOutputSuffix, failedTrySuffix = ": step output", ": failed try"
	takenField, timeoutValue          = "taken", "timeout"
	invalidBehavior                   = "invalid" // of an answer that does not decode
)

// A runTurn is one attempt at a turn of a run.
type runTurn struct {
	*acp.Turn
	agent  agent
	event  *event
	fields []string
}

func (a agent) respondInRun(ctx context.Context, t *acp.Turn, e *event) (err error) {
	r := &runTurn{Turn: t, agent: a, event: e}
	switch e.behavior {
	case "await":
		err = r.awaitAll(ctx)
	case "steer":
		err = r.takeInputs(ctx)
	case "remind":
		err = r.scheduleReminder(ctx)
	}
	if err == nil {
		err = r.recordInState(ctx)
	}
	if _, isPlanned := errors.AsType[*acp.AbortError](err); err != nil && !isPlanned && !errors.Is(err, acp.ErrSuspended) {
		a.recordEvent("", "fails in %q: %v", e.Body, err)
		if ctx.Err() == nil && !a.isDead() && !a.sim.restored.Load() && !strings.Contains(err.Error(), "the turn is over") && !errors.Is(err, acp.ErrClosed) {
			a.sim.fail("run", "%q fails in a turn that goes on: %v", e.Body, err)
		}
	}
	if err != nil {
		return err
	}
	return t.ReplyWith(acp.Text(string(e.Body) + ":" + strings.Join(r.fields, "")))
}

func (r *runTurn) addField(name, value string) { r.fields = append(r.fields, "|"+name+"="+value) }

// runStep runs a step, and checks that its key never changes, and that it does not run again once it is stored.
func (r *runTurn) runStep(ctx context.Context, name string, do func(context.Context, *acp.StepOutput) (int, error)) (int, error) {
	sim, step := r.agent.sim, storedStep{r.Input.Hash, name}
	_, wasStored := sim.runs.storedSteps.Load(step)
	result, err := acp.StreamStep(ctx, r.Turn, name, func(ctx context.Context, key string, out *acp.StepOutput) (int, error) {
		if wasStored && !sim.restored.Load() {
			sim.fail("step", "the stored step %s of %q runs again", name, r.Input.Body)
		}
		sim.checkStepKey(string(r.Input.Body), name, key)
		return do(ctx, out)
	}, acp.WithRetry(acp.RetryPolicy{InitialDelay: 50 * time.Millisecond}))
	if err == nil {
		sim.runs.storedSteps.Store(step, true)
	}
	return result, err
}

func (sim *simulation) checkStepKey(input, name, key string) {
	if first, _ := sim.runs.stepKeys.LoadOrStore(input+"/"+name, key); first != key {
		sim.fail("step", "the step %s of %q has the key %s, and had %s", name, input, key, first)
	}
}

// streamStep runs a step that streams, and whose first try may fail. It checks that a read of the state is replayed.
func (r *runTurn) streamStep(ctx context.Context) error {
	sim := r.agent.sim
	state, err := r.GetState[[]string](ctx, stateKey)
	if err != nil {
		return err
	}
	mustFail := sim.random.chance(0.3)
	firstLength, err := r.runStep(ctx, "model", func(ctx context.Context, out *acp.StepOutput) (_ int, err error) {
		suffix := stepOutputSuffix
		if mustFail {
			r.agent.recordEvent("step retried", "fails a try of %q", r.Input.Body)
			suffix, mustFail, err = failedTrySuffix, false, errors.New("as planned")
		}
		fmt.Fprint(out.Stream("text/plain"), string(r.Input.Body)+suffix)
		sleep(ctx, sim.random.pickDuration(100*time.Millisecond))
		return len(state), err
	})
	if err == nil && firstLength != len(state) && !sim.restored.Load() {
		sim.fail("state", "%q reads %d values, and had read %d", r.Input.Body, len(state), firstLength)
	}
	return err
}

// An answerText is the value of a wait.
type answerText string

func (a *answerText) UnmarshalContent(c acp.Content) error {
	if *a = answerText(c.Body); strings.HasSuffix(string(*a), invalidBehavior) {
		return errors.New("the answer is invalid")
	}
	return nil
}

func formatSignalName(e *event) string { return strings.Fields(string(e.Body))[0] + "/signal" }

// awaitAll opens up to three waits at once. After them it may abort, so that a retry finds them settled.
func (r *runTurn) awaitAll(ctx context.Context) error {
	if err := r.streamStep(ctx); err != nil {
		return err
	}
	random := r.agent.sim.random
	var suspension error
	for i, q := range []acp.WaitOptions{
		{Question: acp.Text("Approve?")},
		{Question: acp.Text("Approve soon?"), Timeout: time.Second},
		{Timeout: time.Duration(r.event.variant>>3&1) * 2 * time.Second},
	} {
		if (r.event.variant%7+1)>>i&1 == 0 {
			continue
		}
		name := []string{"approval", "urgent", formatSignalName(r.event)}[i]
		switch value, err := acp.Await[answerText](ctx, r.Turn, name, q); {
		case errors.Is(err, acp.ErrSuspended):
			suspension = err
		case errors.Is(err, acp.ErrWaitTimeout):
			r.agent.recordEvent("wait timed out", "has no answer to %s", name)
			r.addField(name, timeoutValue)
		case err != nil:
			return err
		default:
			r.addField(name, string(value))
		}
	}
	sleep(ctx, random.pickDuration(200*time.Millisecond)) // for a wait to be settled in
	if suspension == nil && random.chance(0.15) {
		return &acp.AbortError{Reason: "as planned"}
	}
	return suspension
}

// takeInputs takes inputs only when it is told of some, and may then suspend, so that it is replayed.
func (r *runTurn) takeInputs(ctx context.Context) error {
	for round := range 3 {
		name := fmt.Sprint("round-", round)
		select {
		case <-r.InputQueued():
			inputs, err := r.TakeInputs(ctx, name)
			if err != nil {
				return err
			}
			for _, input := range inputs {
				r.agent.recordEvent("input taken", "takes %v", entrySummary(input))
				r.addField(takenField, string(input.Body))
			}
		case <-time.After(300 * time.Millisecond):
		}
		if _, err := r.runStep(ctx, name, func(context.Context, *acp.StepOutput) (int, error) { return round, nil }); err != nil {
			return err
		}
	}
	return acp.Sleep(ctx, r.Turn, "pause", time.Duration(r.event.variant%2)*500*time.Millisecond)
}

// scheduleReminder sets a timer, inside a step or outside, and may then suspend or abort.
func (r *runTurn) scheduleReminder(ctx context.Context) (err error) {
	schedule := func(ctx context.Context, _ *acp.StepOutput) (int, error) {
		return 0, r.event.reminder.schedule(ctx, &r.ServerDialog)
	}
	if r.event.variant&1 == 0 {
		_, err = schedule(ctx, nil)
	} else {
		_, err = r.runStep(ctx, "schedule", schedule)
	}
	if err == nil && r.agent.sim.random.chance(0.15) {
		return &acp.AbortError{Reason: "as planned"}
	} else if err != nil {
		return err
	}
	return acp.Sleep(ctx, r.Turn, "pause", time.Duration(r.event.variant&2)*250*time.Millisecond)
}

// recordInState adds the input to the state. If another writer comes first, an update is repeated and a plain write aborts the run.
func (r *runTurn) recordInState(ctx context.Context) (err error) {
	add := func(state []string) []string { return append(slices.Clip(state), string(r.Input.Body)) }
	if r.event.behavior == "overwrite" {
		var state []string
		if state, err = r.GetState[[]string](ctx, stateKey); err == nil {
			err = r.SetState(ctx, stateKey, add(state))
		}
	} else {
		err = r.UpdateState(ctx, stateKey, add)
	}
	sleep(ctx, r.agent.sim.random.pickDuration(300*time.Millisecond)) // for another writer to come in
	return err
}

// respondToTimer answers an input that the server has started.
func (a agent) respondToTimer(ctx context.Context, t *acp.Turn) error {
	a.recordEvent("timer fired", "runs %v", entrySummary(t.Input))
	_, err := acp.Step(ctx, t, "notify", func(_ context.Context, key string) (int, error) {
		a.sim.checkStepKey(string(t.Input.Body), "notify", key)
		return 0, nil
	})
	return errors.Join(err, t.ReplyWith(acp.Text(string(t.Input.Body)+":")))
}

// onTurnClosed is slow, and fails now and then. It checks that the turn before was reported first.
func (p *process) onTurnClosed(ctx context.Context, closed acp.ClosedTurn) error {
	sim, e := p.sim, closed.Entry
	if !sim.wasCommitted(e) || e.Target == 0 {
		sim.fail("callback", "OnTurnClosed is told of %v", entrySummary(e))
	}
	for before, ok := sim.committedEntries.Load(e.Prev); ok && !sim.restored.Load(); before, ok = sim.committedEntries.Load(before.(acp.Entry).Prev) {
		if previous := before.(acp.Entry); previous.Target != 0 {
			if _, isReported := sim.runs.reportedTurns.Load(previous.Hash); !isReported {
				sim.fail("callback", "OnTurnClosed is told of %v before %v", entrySummary(e), entrySummary(previous))
			}
			break
		}
	}
	if !sleep(ctx, sim.random.pickDuration(50*time.Millisecond)) || p.isDead() || !sim.faultsDisabled.Load() && sim.random.chance(0.1) {
		p.recordEvent("callback failed", "fails to report %v", entrySummary(e))
		return errors.New("as planned")
	}
	sim.runs.reportedTurns.Store(e.Hash, true)
	return nil
}
