package sim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/acp/acp"
)

// The agent does what the second word of its input says.
type agent struct{ *process }

var behaviors = []string{"quick", "quick", "quick", "stream", "stream", "vary", "tools", "fail", "hang", "slow"}

func (a agent) Respond(ctx context.Context, t *acp.Turn) error {
	if t.Input.Link().Kind == acp.LinkStarted {
		return a.respondToTimer(ctx, t)
	}
	sim := a.sim
	var e *event
	var run int
	sim.withLock(func() {
		if e = sim.events[string(t.Input.Body)]; e != nil {
			e.runs++
			run = e.runs
		}
	})
	if e == nil {
		sim.fail("invention", "the agent was given %v", entrySummary(t.Input))
		return nil
	}
	kind := ""
	if t.Attempt > 1 {
		kind = "turn run again"
	}
	a.recordEvent(kind, "runs %v, attempt %d", entrySummary(t.Input), t.Attempt)
	if e.hasRunBehavior() {
		return a.respondInRun(ctx, t, e)
	}

	sim.closingCallbacks.Store(turnID{t.ID(), t.Input.Seq}, func() { a.checkFencing(ctx, t) })
	reply := t.Reply("text/plain")
	fmt.Fprintf(reply, "%s:", t.Input.Body)
	switch e.behavior {
	case "vary":
		if err := commitIntermediateOutputs(ctx, t); errors.Is(err, acp.ErrInvalid) {
			sim.fail("turn", "the key %s is refused in the turn of %v: %v", turnKey, entrySummary(t.Input), err)
		} else if err != nil {
			return err
		}
		if err := a.runSteps(ctx, t, e, run); err != nil {
			return err
		}
		fmt.Fprint(reply, "run ", run)
		sleep(ctx, sim.random.pickDuration(3*time.Second)) // for the server to die in
		fallthrough
	case "stream":
		writeInChunks(ctx, sim.random, reply)
	case "tools":
		a.appendUniqueEntry(ctx, &t.ServerDialog, e.dialog)
		thoughts := t.Stream("text/x-thought")
		fmt.Fprintf(thoughts, "%s: thought %d", t.Input.Body, run)
		writeInChunks(ctx, sim.random, thoughts)
		return thoughts.Close()
	case "fail":
		return errors.New("as asked")
	case "slow":
		sleep(ctx, sim.random.pickDuration(7*time.Second)) // may be longer than a lease
	case "hang":
		for !sim.faultsDisabled.Load() || sim.mustBeCancelled(e) {
			if !sleep(ctx, time.Second) {
				break
			}
		}
	}
	return ctx.Err()
}

// The suffixes of the entries that every attempt of a "vary" turn writes, and the key that every such turn uses.
const (
	keyedSuffix, streamedSuffix = ": tool result", ": plan"
	turnKey                     = "call_0"
)

func commitIntermediateOutputs(ctx context.Context, t *acp.Turn) error {
	input := string(t.Input.Body)
	if _, err := t.Append(ctx, acp.Content{ContentType: "text/plain", Body: []byte(input + keyedSuffix), Key: turnKey}); err != nil {
		return err
	}
	stream := t.Stream("text/plain")
	fmt.Fprint(stream, input+streamedSuffix)
	return stream.Close()
}

// runSteps stores one more step in each run, and checks that no stored step runs again.
func (a agent) runSteps(ctx context.Context, t *acp.Turn, e *event, run int) error {
	for index := range run {
		var wasStored, hasRun bool
		a.sim.withLock(func() { wasStored = index < e.stepCounts[t.Input.Hash] })
		time.Sleep(time.Microsecond) // on a clock that stands still, every step would read the lease
		_, err := acp.Step(ctx, t, fmt.Sprint("step-", index), func(context.Context, string) (int, error) { hasRun = true; return run, nil })
		switch {
		case err != nil:
			return err
		case !hasRun:
			a.recordEvent("step reused", "reuses step %d", index)
		case wasStored && !a.sim.restored.Load():
			a.sim.fail("step", "step %d of %v is stored twice", index, entrySummary(t.Input))
		}
		a.sim.withLock(func() {
			if e.stepCounts == nil {
				e.stepCounts = map[acp.Digest]int{}
			}
			e.stepCounts[t.Input.Hash] = max(e.stepCounts[t.Input.Hash], index+1)
		})
	}
	return nil
}

type turnID struct {
	dialog acp.ADID
	input  uint64
}

// checkFencing checks that no step starts in a turn that was closed lease.ConfirmationLifetime ago, on whichever server.
func (a agent) checkFencing(ctx context.Context, t *acp.Turn) {
	if ctx.Err() != nil || a.sim.restored.Load() {
		return
	}
	_, _ = acp.Step(ctx, t, "late", func(context.Context, string) (int, error) {
		if !a.sim.restored.Load() {
			a.sim.fail("fencing", "a step starts after the turn of %v was closed", entrySummary(t.Input))
		}
		return 0, nil
	})
}

// writeInChunks writes a text in which no part repeats, in pieces of any size.
func writeInChunks(ctx context.Context, random *lockedRand, w io.Writer) {
	for i := 0; i < 5 && sleep(ctx, random.pickDuration(80*time.Millisecond)); i++ {
		var piece strings.Builder
		for j := range []int{1, 3, 1, 2, 1}[i] {
			fmt.Fprintf(&piece, " %d.%d", i, j)
		}
		_, _ = io.WriteString(w, piece.String())
	}
}

// mustBeCancelled reports whether the principal was promised that the turn of e stops.
func (sim *simulation) mustBeCancelled(e *event) (must bool) {
	sim.withLock(func() { must = e.cancelled && len(e.sends) == 1 && !sim.restored.Load() })
	return must
}

// appendUniqueEntry appends an event that is like no other.
func (p *process) appendUniqueEntry(ctx context.Context, to *acp.ServerDialog, d *dialog) {
	var text string
	p.sim.withLock(func() {
		p.sim.clock++
		text = fmt.Sprint("note ", p.sim.clock)
	})
	if e, err := to.Append(ctx, acp.Text(text)); err == nil {
		p.sim.serverIDs.LoadOrStore(d, to.ID()) // the first device may delete the dialog before it is asked
		p.sim.withLock(func() { d.acknowledgedAppends = append(d.acknowledgedAppends, e) })
	}
}
