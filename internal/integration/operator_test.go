package integration

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/store/sqlite"
)

// These tests check what an operator sees of turns, and does to them.

// A scriptedAgent does what the first word of its input says.
type scriptedAgent struct {
	isRepaired           atomic.Bool
	callCount, stepCount atomic.Int64
}

func (a *scriptedAgent) Respond(ctx context.Context, turn *acp.Turn) error {
	a.callCount.Add(1)
	switch verb, _, _ := strings.Cut(string(turn.Input.Body), " "); {
	case verb == "wait":
		_, err := acp.Await[bool](ctx, turn, "approve", acp.WaitOptions{Question: acp.Text("Approve?")})
		return err
	case verb == "hang" && !a.isRepaired.Load():
		<-ctx.Done()
		return context.Cause(ctx)
	case verb == "fail":
		if _, err := acp.Step(ctx, turn, "look-up", func(context.Context, string) (int64, error) { return a.stepCount.Add(1), nil }); err != nil {
			return err
		}
		if !a.isRepaired.Load() {
			return errors.New("the secret database is down")
		}
	}
	return turn.ReplyWith(acp.Text("agent: " + string(turn.Input.Body)))
}

func (f *fixture) listTurns(state acp.TurnState) []acp.TurnInfo {
	f.Helper()
	synctest.Wait()
	page, err := acp.ListTurns(f.ctx, f.options.Store, state, nil)
	require.NoError(f, err)
	counts, err := acp.CountTurns(f.ctx, f.options.Store)
	require.NoError(f, err)
	require.Len(f, page.Turns, counts[state])
	return page.Turns
}

// startReplica starts a second server on the store, without a listener.
func (f *fixture) startReplica() *acp.Server {
	server, err := acp.NewServer(f.agent, &f.options)
	require.NoError(f, err)
	f.Cleanup(func() { server.Close() })
	return server
}

// runOnBothStores runs a test on a store with indexes, and on one without.
func runOnBothStores(t *testing.T, test func(*fixture, *scriptedAgent)) {
	for _, name := range []string{"memory", "sqlite"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var options acp.ServerOptions
				if name == "sqlite" {
					store, err := sqlite.Open(filepath.Join(t.TempDir(), "acp.db"))
					require.NoError(t, err)
					t.Cleanup(func() { store.Close() })
					options.Store = store
				}
				agent := new(scriptedAgent)
				test(newFixture(t, agent, options), agent)
			})
		})
	}
}

func TestOperatorRetriesFailedTurn(t *testing.T) {
	runOnBothStores(t, func(f *fixture, agent *scriptedAgent) {
		d := f.newDialog()
		abort, err := d.Ask(f.ctx, acp.Text("fail now"))
		require.ErrorContains(f, err, "the agent failed")
		assert.NotContains(f, string(abort.Body), "secret")
		turns := f.listTurns(acp.TurnStateFailed)
		require.Len(f, turns, 1)
		assert.WithinDuration(f, time.Now(), turns[0].Since, time.Second)
		assert.Equal(f, acp.TurnInfo{
			Dialog: d.ID(), Owner: principal, State: acp.TurnStateFailed, Input: 1, Run: 1, Preview: "fail now", Attempt: 1,
			Since: turns[0].Since, Cause: "the secret database is down", Reason: "the agent failed",
		}, turns[0])
		require.NoError(f, f.server.Dialog(d.ID()).Schedule(f.ctx, "remind", time.Now().Add(time.Hour), acp.Text("later")))
		report, err := acp.InspectRuns(f.ctx, f.options.Store, d.ID())
		require.NoError(f, err)
		assert.Equal(f, turns, report.Turns)
		require.Len(f, report.Steps, 1)
		assert.Equal(f, acp.StepInfo{Run: 1, Name: "look-up", Time: turns[0].Since, After: 1, Result: "1"}, report.Steps[0])
		require.Len(f, report.Timers, 1)
		assert.Equal(f, "remind", report.Timers[0].Key)
		assert.Equal(f, acp.ServerStats{Connections: 1, ClosedTurns: 1, FailedTurns: 1}, f.server.Stats())

		operator := f.startReplica().DialogForOperator("Zoë", d.ID())
		_, err = operator.Retry(f.ctx, 1)
		require.NoError(f, err)
		turns = f.listTurns(acp.TurnStateFailed)
		require.Len(f, turns, 1, "it has failed again")
		require.NoError(f, operator.Dismiss(f.ctx, turns[0].Input))
		assert.Empty(f, f.listTurns(acp.TurnStateFailed))

		agent.isRepaired.Store(true)
		input, err := operator.Retry(f.ctx, turns[0].Input)
		require.NoError(f, err)
		assert.Equal(f, "Zoë", input.Operator())
		assert.Empty(f, f.listTurns(acp.TurnStateFailed))
		assert.Contains(f, f.getLogTexts(f.options.Store, d.ID()), "output agent: fail now")
		assert.EqualValues(f, 1, agent.stepCount.Load())
		assert.Zero(f, f.countItems(d.ID(), "t/"))
		for _, input := range []uint64{0, 1, input.Seq, 1 << 63} {
			_, err = operator.Retry(f.ctx, input)
			assert.ErrorIs(f, err, acp.ErrInvalid)
		}
	})
}

func TestOperatorCancelsRunningQueuedAndWaitingTurns(t *testing.T) {
	runOnBothStores(t, func(f *fixture, _ *scriptedAgent) {
		d := f.newDialog()
		f.askForWaits(d, acp.Text("wait"))
		first, second := f.send(d, "hang 1"), f.send(d, "hang 2")
		time.Sleep(20 * time.Second)
		waiting, running, queued := f.listTurns(acp.TurnStateWaiting), f.listTurns(acp.TurnStateRunning), f.listTurns(acp.TurnStateQueued)
		require.Equal(f, []int{1, 1, 1}, []int{len(waiting), len(running), len(queued)})
		assert.Equal(f, []string{"waits for approve", "hang 1", "behind the turn of input 3"}, []string{waiting[0].Cause, running[0].Preview, queued[0].Cause})
		assert.Equal(f, 1, running[0].Attempt)
		assert.Equal(f, 1, f.server.Stats().RunningTurns)
		replica := f.startReplica()
		for _, turn := range []acp.TurnInfo{waiting[0], queued[0], running[0]} {
			assert.WithinDuration(f, time.Now().Add(-20*time.Second), turn.Since, time.Second)
			require.NoError(f, replica.DialogForOperator("ann", d.ID()).Cancel(f.ctx, turn.Input, "maintenance"))
			assert.ErrorIs(f, replica.DialogForOperator("ann", d.ID()).Cancel(f.ctx, turn.Input, ""), acp.ErrInvalid)
		}
		for _, out := range []*acp.Outgoing{first, second} {
			_, err := out.Answer(f.ctx)
			assert.ErrorContains(f, err, "maintenance")
		}
		for _, state := range []acp.TurnState{acp.TurnStateWaiting, acp.TurnStateRunning, acp.TurnStateQueued, acp.TurnStateFailed} {
			assert.Empty(f, f.listTurns(state), state)
		}
	})
}

func TestListTurnsReturnsPagesInOrder(t *testing.T) {
	runOnBothStores(t, func(f *fixture, _ *scriptedAgent) {
		client := f.newClient(acp.ClientOptions{})
		var d *acp.Dialog
		for i := range 5 {
			d = f.initiate(client)
			for _, verb := range []string{"fail", "wait", "hang"} {
				f.send(d, fmt.Sprint(verb, " ", i))
				time.Sleep(time.Second)
			}
		}
		require.NoError(f, f.server.Dialog(d.ID()).Terminate(f.ctx, "done"))
		for state, expected := range map[acp.TurnState]string{acp.TurnStateFailed: "3210", acp.TurnStateWaiting: "0123", acp.TurnStateRunning: "0123"} {
			actual := ""
			for options := (acp.ListOptions{Limit: 3}); ; {
				page, err := acp.ListTurns(f.ctx, f.options.Store, state, &options)
				require.NoError(f, err)
				require.LessOrEqual(f, len(page.Turns), 3)
				for _, turn := range page.Turns {
					actual += turn.Preview[5:]
				}
				if options.Cursor = page.Next; page.Next == "" {
					break
				}
				time.Sleep(3 * time.Second) // the leases are renewed
			}
			assert.Equal(f, expected, actual, state)
		}
		_, err := acp.ListTurns(f.ctx, f.options.Store, "stuck", nil)
		assert.ErrorContains(f, err, `got "stuck"`)
	})
}

func TestTakeoverStopsAgentAcrossReplicasAndRestarts(t *testing.T) {
	runOnBothStores(t, func(f *fixture, agent *scriptedAgent) {
		d := f.newDialog()
		first := f.send(d, "hang")
		synctest.Wait()
		operator := f.startReplica().DialogForOperator("ann", d.ID())
		_, err := operator.Reply(f.ctx, 1, acp.Text("too early"))
		require.ErrorContains(f, err, "not taken over")
		require.NoError(f, operator.TakeOver(f.ctx))
		require.NoError(f, operator.TakeOver(f.ctx))
		time.Sleep(time.Second)
		assert.Zero(f, f.server.Stats().RunningTurns)
		second, third := f.send(d, "second"), f.send(d, "third")
		f.restartServer()
		time.Sleep(time.Minute)
		turns := f.listTurns(acp.TurnStateTakenOver)
		require.Len(f, turns, 3)
		assert.Empty(f, f.listTurns(acp.TurnStateQueued))
		assert.EqualValues(f, 1, agent.callCount.Load())
		head, err := f.options.Store.Load(f.ctx, d.ID())
		require.NoError(f, err)
		assert.Zero(f, head.Due, "no server polls the dialog")

		_, err = operator.Reply(f.ctx, turns[1].Input, acp.Text("Ann here."))
		require.NoError(f, err)
		info, err := f.server.Dialog(d.ID()).Info(f.ctx)
		require.NoError(f, err)
		for _, out := range []*acp.Outgoing{first, second} {
			reply := f.waitForAnswer(out)
			assert.Equal(f, []string{"Ann here.", "ann", string(info.Address.Agent)}, []string{string(reply.Body), reply.Operator(), string(reply.Author)})
		}
		_, err = operator.Reply(f.ctx, turns[1].Input, acp.Text("twice"))
		require.ErrorIs(f, err, acp.ErrInvalid)
		require.NoError(f, operator.HandBack(f.ctx))
		reply := f.waitForAnswer(third)
		assert.Equal(f, "agent: third", string(reply.Body))
		assert.Empty(f, reply.Operator())
		assert.Empty(f, f.listTurns(acp.TurnStateTakenOver))
		log := strings.Join(f.getLogTexts(f.options.Store, d.ID()), "|")
		assert.Equal(f, []int{1, 1}, []int{strings.Count(log, "meta State: taken-over"), strings.Count(log, "meta State: handed-back")})
	})
}

func TestHandBackResumesInterruptedTurnWithoutCountingCrash(t *testing.T) {
	agent := new(scriptedAgent)
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		out, operator := f.send(d, "hang"), f.server.DialogForOperator("ann", d.ID())
		for i := range 6 {
			synctest.Wait()
			require.NoError(f, operator.TakeOver(f.ctx))
			synctest.Wait()
			agent.isRepaired.Store(i == 5)
			require.NoError(f, operator.HandBack(f.ctx))
		}
		assert.Equal(f, "agent: hang", string(f.waitForAnswer(out).Body))
	})
}

func TestOnlyOperatorsSetOperatorParameter(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		for _, contentType := range []string{"text/plain; acp-operator=ann", "text/plain; ACP-Operator*=utf-8''ann"} {
			forged := acp.Content{ContentType: contentType, Body: []byte("hello")}
			f.requireRefusal(d, forged, "only the server sets the parameter acp-operator")
			_, err := f.server.Dialog(d.ID()).Append(f.ctx, forged)
			assert.ErrorIs(f, err, acp.ErrInvalid)
		}
		for _, name := range []string{"", "a\nb", "\xff", strings.Repeat("a", 129)} {
			assert.ErrorContains(f, f.server.DialogForOperator(name, d.ID()).TakeOver(f.ctx), "an operator's name must be")
		}
	})
}

// An ambiguousStore applies its next commit, and reports that it has failed.
type ambiguousStore struct {
	acp.Store
	acp.BlobStore
	isArmed atomic.Bool
}

func (s *ambiguousStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if errs := s.Store.Commit(ctx, writes); !s.isArmed.Swap(false) {
		return errs
	}
	return slices.Repeat([]error{errors.New("the connection was reset")}, len(writes))
}

func TestOperatorActionCommitsOnceAfterUnknownOutcome(t *testing.T) {
	memory := acp.NewMemoryStore()
	store := &ambiguousStore{Store: memory, BlobStore: memory.(acp.BlobStore)}
	runWithFixture(t, new(scriptedAgent), acp.ServerOptions{Store: store}, func(f *fixture) {
		d := f.newDialog()
		_, _ = d.Ask(f.ctx, acp.Text("fail"))
		operator := f.server.DialogForOperator("ann", d.ID())
		getError := func(_ acp.Entry, err error) error { return err }
		for _, action := range []func() error{
			func() error { return operator.TakeOver(f.ctx) },
			func() error { return getError(operator.Retry(f.ctx, 1)) },
			func() error { return getError(operator.Reply(f.ctx, 0, acp.Text("note"))) },
			func() error { return operator.Cancel(f.ctx, 4, "") },
		} {
			synctest.Wait()
			store.isArmed.Store(true)
			require.NoError(f, action())
		}
		assert.Equal(f, []string{"meta State: taken-over\n", "input Try again.", "output note", "abort application/acp-abort"}, f.getLogTexts(store, d.ID())[2:])
	})
}
