package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// These tests check runs that wait: for answers, signals and deadlines.

// askForWaits sends content, and returns the waits on which the run suspends.
func (f *fixture) askForWaits(d *acp.Dialog, content acp.Content) []acp.Wait {
	f.Helper()
	reply, err := d.Ask(f.ctx, content)
	require.NoError(f, err)
	require.NotEmpty(f, reply.Waits(), "the reply is %q", reply.Body)
	return reply.Waits()
}

func (f *fixture) settle(d *acp.Dialog, w acp.Wait, text string) string {
	f.Helper()
	reply, err := d.Ask(f.ctx, acp.Text(text).Settling(w))
	require.NoError(f, err)
	return string(reply.Body)
}

func (f *fixture) requireRefusal(d *acp.Dialog, content acp.Content, reason string) {
	f.Helper()
	_, err := d.Ask(f.ctx, content)
	require.ErrorIs(f, err, acp.ErrInvalid)
	require.ErrorContains(f, err, reason)
}

func (f *fixture) countItems(id acp.ADID, prefix string) (count int) {
	for _, err := range f.options.Store.Items(f.ctx, id, prefix) {
		require.NoError(f, err)
		count++
	}
	return count
}

// newApprovalAgent returns an agent that asks for an approval of each word of its input, all at once.
func newApprovalAgent(q acp.WaitOptions) acp.AgentFunc {
	return func(ctx context.Context, turn *acp.Turn) error {
		var errs []error
		var results []string
		for name := range strings.FieldsSeq(string(turn.Input.Body)) {
			q.Question = acp.Text("Approve " + name + "?")
			approved, err := acp.Await[bool](ctx, turn, name, q)
			if errors.Is(err, acp.ErrWaitTimeout) {
				results = append(results, name+"=timeout")
				continue
			}
			errs, results = append(errs, err), append(results, fmt.Sprint(name, "=", approved))
		}
		if err := errors.Join(errs...); err != nil {
			return err
		}
		return turn.ReplyWith(acp.Text(strings.Join(results, " ")))
	}
}

func TestRunContinuesWithItsStepsAndLogsNothingTwice(t *testing.T) {
	for name, restart := range restartKinds {
		t.Run(name, func(t *testing.T) {
			var stepCount atomic.Int32
			var historyLengths []int
			agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
				if string(turn.Input.Body) == "other" {
					return nil
				}
				length := 0
				for _, err := range turn.History(ctx, acp.Range{}) {
					require.NoError(t, err)
					length++
				}
				historyLengths = append(historyLengths, length)
				_, appendErr := turn.Append(ctx, acp.Text("looking"))
				total, stepErr := acp.Step(ctx, turn, "total", func(context.Context, string) (int32, error) { return 40 + stepCount.Add(1), nil })
				require.NoError(t, errors.Join(appendErr, stepErr, writeStream(turn, "thinking")))
				note, err := acp.Await[string](ctx, turn, "note", acp.WaitOptions{Question: acp.Text("A note?")})
				if err != nil {
					return err
				}
				return turn.ReplyWith(acp.Text(fmt.Sprint(string(turn.Input.Body), " ", total, " ", note)))
			})
			runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
				d := f.newDialog()
				waits := f.askForWaits(d, acp.Text("refund"))
				assert.Equal(f, []acp.Wait{{Run: 1, Name: "note", Question: acp.Text("A note?"), Entry: waits[0].Entry}}, waits)
				f.ask(d, "other") // does not void the wait
				restart(f)
				listed, err := d.Waits(f.ctx)
				require.NoError(f, err)
				assert.Equal(f, waits, listed)

				assert.Equal(f, "refund 41 thanks", f.settle(d, waits[0], "thanks"))
				assert.Equal(f, []int{1, 1}, historyLengths)
				texts := f.getLogTexts(f.options.Store, d.ID())
				assert.Equal(f, []string{"input refund", "output looking", "output thinking"}, texts[:3])
				assert.Equal(f, []string{"input other", "output ", "input thanks", "output refund 41 thanks"}, texts[4:])
				assert.Zero(f, f.countItems(d.ID(), "t/"))
				result, err := d.AwaitResult(f.ctx, waits[0])
				require.NoError(f, err)
				assert.EqualValues(f, 8, result.Seq)
			})
		})
	}
}

func TestWaitsAreSettledOnceInAnyOrder(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{}), acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		first, err := d.Ask(f.ctx, acp.Text("a b c"))
		require.NoError(f, err)
		waits := first.Waits()
		require.Len(f, waits, 3)
		assert.False(f, first.IsQuestion())
		f.requireRefusal(d, acp.Text("yes").Answering(first), "names no wait")

		assert.Len(f, f.askForWaits(d, acp.Text("No.").Settling(waits[2])), 2)
		f.requireRefusal(d, acp.Text("yes").Settling(waits[2]), "settled already")
		foreign := f.askForWaits(f.newDialog(), acp.Text("a"))[0]
		f.requireRefusal(d, acp.Text("yes").Settling(foreign), "no entry of this dialog")

		reopened := f.askForWaits(d, acp.Text("perhaps").Settling(waits[0]))
		assert.Equal(f, "expected yes or no", reopened[0].Problem)
		f.askForWaits(d, acp.Text("yes").Settling(reopened[0]))
		assert.Equal(f, "a=true b=true c=false", f.settle(d, waits[1], "y"))
		f.requireRefusal(d, acp.Text("yes").Settling(waits[1]), "has ended")
	})
}

func TestAnswersSentTogetherShareTheResult(t *testing.T) {

	approvals := newApprovalAgent(acp.WaitOptions{})
	synctest.Test(t, func(t *testing.T) {
		gate := make(chan struct{}, 1)
		f := newFixture(t, acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			err := approvals(ctx, turn)
			<-gate // the second answer comes after the agent has looked for it
			return err
		}), acp.ServerOptions{})
		d := f.newDialog()
		gate <- struct{}{}
		var outs []*acp.Outgoing
		for _, w := range f.askForWaits(d, acp.Text("a b")) {
			out, err := d.Send(f.ctx, acp.Text("yes").Settling(w))
			require.NoError(f, err)
			outs = append(outs, out)
			synctest.Wait()
		}
		close(gate)
		for _, out := range outs {
			assert.Equal(f, "a=true b=true", string(f.waitForAnswer(out).Body))
		}
	})
}

func TestSoleQuestionTakesAnAnswerWithoutAName(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{}), acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		waits := f.askForWaits(d, acp.Text("a"))
		question, ok, err := d.Question(f.ctx)
		require.True(f, ok, err)
		parts, err := question.Parts()
		require.NoError(f, err)
		assert.Equal(f, []acp.Part{{ContentType: "text/plain", Body: []byte("Approve a?")}}, parts)
		_, err = d.Send(f.ctx, acp.Text("yes").Answering(question))
		require.NoError(f, err)
		result, err := d.AwaitResult(f.ctx, waits[0])
		require.NoError(f, err)
		assert.Equal(f, "a=true", string(result.Body))
		f.requireRefusal(d, acp.Text("yes").Answering(question), "has ended")
	})
}

func TestDeadlineContinuesARunAndPostponesExpiry(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{Timeout: 2 * time.Minute}), acp.ServerOptions{}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		d, err := client.Initiate(f.ctx, address, &acp.DialogOptions{TTL: 30 * time.Second})
		require.NoError(f, err)
		waits := f.askForWaits(d, acp.Text("a b"))
		time.Sleep(10 * time.Second)
		assert.Equal(f, waits[1].Deadline, f.askForWaits(d, acp.Text("yes").Settling(waits[0]))[0].Deadline)
		d.Close()
		f.restartServer()

		time.Sleep(time.Until(waits[1].Deadline) + time.Second)
		texts := f.getLogTexts(f.options.Store, d.ID())
		assert.Equal(f, []string{"input The deadline of b has passed.", "output a=true b=timeout"}, texts[len(texts)-2:])
		d, err = client.Resume(f.ctx, address, d.ID())
		require.NoError(f, err)
		f.requireRefusal(d, acp.Text("yes").Settling(waits[1]), "has ended")
	})
}

func TestSignalSettlesAWaitBeforeOrAfterTheRunReachesIt(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		type payment struct{ Cents int }
		paid, err := acp.Await[payment](ctx, turn, "paid/"+string(turn.Input.Body), acp.WaitOptions{})
		if err == nil {
			err = acp.Sleep(ctx, turn, "pause", time.Minute)
		}
		if err != nil {
			return err
		}
		return turn.ReplyWith(acp.Text(fmt.Sprint(paid.Cents)))
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		serverDialog := f.server.Dialog(d.ID())
		content, err := acp.JSON(map[string]int{"cents": 1234567})
		require.NoError(f, err)

		require.NoError(f, serverDialog.Signal(f.ctx, "paid/early", content))
		require.ErrorContains(f, serverDialog.Signal(f.ctx, "paid/early", content), "has not reached a wait")
		early := f.askForWaits(d, acp.Text("early"))[0]
		assert.Equal(f, "pause", early.Name)

		late := f.askForWaits(d, acp.Text("late"))[0]
		f.requireRefusal(d, content.Settling(late), "takes no answer")
		content.Key = "event-1"
		for range 2 {
			require.NoError(f, serverDialog.Signal(f.ctx, "paid/late", content))
		}
		content.Key = "event-2"
		require.ErrorIs(f, serverDialog.Signal(f.ctx, "paid/late", content), acp.ErrInvalid)

		start := time.Now()
		for _, w := range []acp.Wait{early, late} {
			result, err := d.AwaitResult(f.ctx, w)
			require.NoError(f, err)
			assert.Equal(f, "1234567", string(result.Body))
		}
		assert.WithinRange(f, time.Now(), start.Add(time.Minute-time.Millisecond), start.Add(time.Minute+time.Second))
		assert.NotContains(f, strings.Join(f.getLogTexts(f.options.Store, d.ID()), ""), "cents")
	})
}

func TestWaitOnADeviceRefusesAnotherAuthor(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{OnDevice: true}), acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		w := f.askForWaits(d, acp.Text("a"))[0]
		assert.Equal(f, principal, w.Device)
		_, err := f.server.Dialog(d.ID()).Start(f.ctx, acp.Text("yes").Settling(w))
		require.ErrorContains(f, err, "is for the device")
		assert.Equal(f, "a=true", f.settle(d, w, "yes"))
	})
}

func TestCancelledRunCanBeRetried(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{}), acp.ServerOptions{Modalities: []string{"text/*"}}, func(f *fixture) {
		d := f.newDialog()
		waits := f.askForWaits(d, acp.Text("a b"))
		f.askForWaits(d, acp.Text("no").Settling(waits[0]))
		abort, err := d.Ask(f.ctx, acp.CancelRun(waits[1]))
		require.ErrorIs(f, err, acp.ErrCancelled)
		_, err = d.AwaitResult(f.ctx, waits[1])
		require.ErrorIs(f, err, acp.ErrCancelled)
		listed, err := d.Waits(f.ctx)
		require.NoError(f, err)
		assert.Empty(f, listed)
		f.requireRefusal(d, acp.Text("yes").Settling(waits[1]), "has ended")

		reopened := f.askForWaits(d, acp.RetryRun(abort))
		f.requireRefusal(d, acp.RetryRun(abort), "cannot be retried")
		f.requireRefusal(d, acp.Text("yes").Settling(waits[1]), "has changed")
		assert.Equal(f, "a=false b=true", f.settle(d, reopened[0], "yes"))
	})
}

func TestRetriedRunKeepsItsStepsAndKeys(t *testing.T) {
	var keys []string
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		for _, name := range []string{"pay", "ship"} {
			if _, err := acp.Step(ctx, turn, name, func(_ context.Context, key string) (bool, error) {
				if keys = append(keys, key); len(keys) == 2 || string(turn.Input.Body) == "fail" && name == "ship" {
					return false, errors.New("the carrier is down")
				}
				return true, nil
			}); err != nil {
				return err
			}
		}
		return turn.ReplyWith(acp.Text("shipped " + string(turn.Input.Body)))
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		abort, err := d.Ask(f.ctx, acp.Text("book"))
		require.Error(f, err)
		f.restartServer()
		_, err = f.server.Dialog(d.ID()).Start(f.ctx, acp.RetryRun(abort))
		require.NoError(f, err)
		synctest.Wait()
		assert.Equal(f, "output shipped book", f.getLogTexts(f.options.Store, d.ID())[3])
		require.Len(f, keys, 3)
		assert.Equal(f, keys[1], keys[2])

		oldest, _ := d.Ask(f.ctx, acp.Text("fail"))
		for range 8 {
			_, err = d.Ask(f.ctx, acp.Text("fail"))
			require.Error(f, err)
		}
		f.requireRefusal(d, acp.RetryRun(oldest), "last 8 aborted runs")
		assert.Equal(f, 2*8, f.countItems(d.ID(), "t/")) // a step and a failure for each run
		require.NoError(f, d.Terminate(f.ctx, ""))
		assert.Zero(f, f.countItems(d.ID(), "t/"))
	})
}

func TestLimitsOfWaitsAreNamed(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{}), acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		var names strings.Builder
		for i := range 65 {
			fmt.Fprint(&names, " w", i)
		}
		_, err := d.Ask(f.ctx, acp.Text(names.String()))
		require.ErrorContains(f, err, "a run may have 64 open waits")
		for range 64 {
			f.askForWaits(d, acp.Text("a"))
		}
		_, err = d.Ask(f.ctx, acp.Text("a"))
		require.ErrorContains(f, err, "a dialog may have 64 runs that wait")
	})
}

func TestPrincipalCannotForgeTheServersMarks(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		for _, mark := range []string{"acp-resume=1", "acp-started=1", "acp-waiting=1", "acp-reply=1"} {
			f.requireRefusal(d, acp.Content{ContentType: "text/plain; " + mark}, "only the server sets")
		}
	})
}

func TestDiscardKeepsWhatAWaitingRunNeeds(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{}), acp.ServerOptions{Discard: true, CheckpointEvery: 4}, func(f *fixture) {
		d := f.newDialog()
		w := f.askForWaits(d, acp.Text("a"))[0]
		getMinSeq := func() uint64 {
			for range 5 {
				f.ask(d, "")
			}
			synctest.Wait()
			info, err := acp.Inspect(f.ctx, f.options.Store, d.ID())
			require.NoError(f, err)
			return info.MinSeq
		}
		assert.EqualValues(f, 1, getMinSeq())
		assert.Equal(f, "a=true", f.settle(d, w, "yes"))
		assert.Greater(f, getMinSeq(), w.Entry.Seq)
	})
}

func TestChildsQuestionIsPassedUpAndACancelReachesIt(t *testing.T) {
	var delegate *acp.Client
	var child acp.ADID
	approvals := newApprovalAgent(acp.WaitOptions{})
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		if !turn.Parent.IsZero() {
			child = turn.ID()
			return approvals(ctx, turn)
		}
		reply, err := turn.Delegate(ctx, delegate, "hotel", address, acp.Text("room"))
		if err != nil {
			return err
		}
		w := reply.Waits()[0]
		answer, err := acp.Await[acp.Content](ctx, turn, "hotel", acp.WaitOptions{Question: w.Question})
		if err != nil {
			return err
		}
		answer.Key = "answer"
		if reply, err = turn.Delegate(ctx, delegate, "hotel", address, answer.Settling(w)); err != nil {
			return err
		}
		return turn.ReplyWith(acp.Text(string(reply.Body)))
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		delegate = f.newClient(acp.ClientOptions{})
		d := f.newDialog()
		w := f.askForWaits(d, acp.Text("trip"))[0]
		assert.Equal(f, "Approve room?", string(w.Question.Body))
		assert.Equal(f, "room=true", f.settle(d, w, "yes"))

		_, err := d.Ask(f.ctx, acp.CancelRun(f.askForWaits(d, acp.Text("trip"))[0]))
		require.ErrorIs(f, err, acp.ErrCancelled)
		time.Sleep(acp.T1)
		info, err := acp.Inspect(f.ctx, f.options.Store, child)
		require.NoError(f, err)
		assert.True(f, info.Terminated)
	})
}

func TestSignalThatNoWaitTakesExpires(t *testing.T) {
	const lifetime = 7 * 24 * time.Hour
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		if _, err := acp.Await[bool](ctx, turn, "go", acp.WaitOptions{Question: acp.Text("Go?")}); err != nil {
			return err
		}
		value, err := acp.Await[string](ctx, turn, string(turn.Input.Body), acp.WaitOptions{})
		if err != nil {
			return err
		}
		return turn.ReplyWith(acp.Text(value))
	})
	store := newSkewedStore()
	runWithFixture(t, agent, acp.ServerOptions{Store: store}, func(f *fixture) {
		d, err := f.newClient(acp.ClientOptions{}).Initiate(f.ctx, address, &acp.DialogOptions{TTL: 10 * lifetime})
		require.NoError(f, err)
		signal := func(name string) error { return f.server.Dialog(d.ID()).Signal(f.ctx, name, acp.Text("sent")) }
		for i := range 256 {
			require.NoError(f, signal(fmt.Sprint("unused/", i)))
		}
		require.ErrorIs(f, signal("needed"), acp.ErrLimit)
		store.offset.Add(int64(lifetime))

		first := f.askForWaits(d, acp.Text("needed"))[0]
		require.NoError(f, signal("needed"))
		assert.Equal(f, 1, f.countItems(d.ID(), "g/"))
		store.offset.Add(int64(2 * lifetime))
		reply, err := d.Ask(f.ctx, acp.Text("yes").Settling(first))
		require.NoError(f, err)
		assert.Equal(f, "sent", string(reply.Body), "the run began before the signal")
		assert.Zero(f, f.countItems(d.ID(), "g"))

		require.NoError(f, signal("stale"))
		store.offset.Add(int64(lifetime))
		second := f.askForWaits(d, acp.Text("stale"))[0]
		assert.Equal(f, "stale", f.askForWaits(d, acp.Text("yes").Settling(second))[0].Name)
	})
}

func TestSignalOutlastsATurnThatBeganBeforeIt(t *testing.T) {
	store := newSkewedStore()
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		if turn.Attempt == 1 {
			assert.NoError(t, turn.Signal(ctx, "paid", acp.Text("sent")))
			store.offset.Add(int64(8 * 24 * time.Hour))
		}
		value, err := acp.Await[string](ctx, turn, "paid", acp.WaitOptions{})
		if err != nil {
			return err
		}
		return turn.ReplyWith(acp.Text(value))
	})
	runWithFixture(t, agent, acp.ServerOptions{Store: store}, func(f *fixture) {
		d, err := f.newClient(acp.ClientOptions{}).Initiate(f.ctx, address, &acp.DialogOptions{TTL: 30 * 24 * time.Hour})
		require.NoError(f, err)
		reply, err := d.Ask(f.ctx, acp.Text("order"))
		require.NoError(f, err)
		assert.Equal(f, "sent", string(reply.Body))
	})
}

func TestStreamDoesNotWriteTheListOfWaits(t *testing.T) {
	runWithFixture(t, newApprovalAgent(acp.WaitOptions{}), acp.ServerOptions{}, func(f *fixture) {
		out, err := f.newDialog().Send(f.ctx, acp.Text("a b"))
		require.NoError(f, err)
		var written strings.Builder
		reply, err := out.Stream(f.ctx, &written)
		require.NoError(f, err)
		assert.Len(f, reply.Waits(), 2)
		assert.Empty(f, written.String())
	})
}
