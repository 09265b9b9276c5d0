package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// These tests check private state, timers, and the callback for closed turns.

func (f *fixture) getCount(d *acp.Dialog) int {
	f.Helper()
	count, err := f.server.Dialog(d.ID()).GetState[int](f.ctx, "count")
	require.NoError(f, err)
	return count
}

// counterAgent adds 1 to the state, as the first word of its input says, and then does what the second says.
var counterAgent = acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) (err error) {
	increment := func(ctx context.Context, _ string) (bool, error) {
		count, err := turn.GetState[int](ctx, "count")
		return true, errors.Join(err, turn.SetState(ctx, "count", count+1))
	}
	method, action, _ := strings.Cut(string(turn.Input.Body), " ")
	switch method {
	case "set":
		_, err = increment(ctx, "")
	case "step":
		_, err = acp.Step(ctx, turn, "increment", increment)
	case "update":
		err = turn.UpdateState(ctx, "count", func(count int) int { return count + 1 })
	}
	if err == nil && action == "wait" {
		_, err = acp.Await[bool](ctx, turn, "go", acp.WaitOptions{Question: acp.Text("Go?")})
	}
	if err != nil || action == "fail" {
		return errors.Join(err, errors.New("the agent has stopped"))
	}
	count, err := turn.GetState[int](ctx, "count")
	return errors.Join(err, turn.ReplyWith(acp.Text(fmt.Sprint(count))))
})

func TestStateCommitsOnceWithTheEndOfItsRun(t *testing.T) {
	for _, method := range []string{"set", "step", "update"} {
		runWithFixture(t, counterAgent, acp.ServerOptions{}, func(f *fixture) {
			d := f.newDialog()
			assert.Equal(f, "1", f.ask(d, method))
			_, err := d.Ask(f.ctx, acp.Text(method+" fail"))
			require.Error(f, err)
			w := f.askForWaits(d, acp.Text(method+" wait"))[0]
			assert.Equal(f, "1", f.ask(d, "read"), "another run sees a staged write")
			f.restartServer()
			assert.Equal(f, "2", f.settle(d, w, "yes"))
			assert.Equal(f, 2, f.getCount(d))
		})
	}
}

func TestStateWriteNeverReplacesAChangedValue(t *testing.T) {
	runWithFixture(t, counterAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		set, update := f.askForWaits(d, acp.Text("set wait"))[0], f.askForWaits(d, acp.Text("update wait"))[0]
		require.NoError(f, f.server.Dialog(d.ID()).SetState(f.ctx, "count", 10))
		f.settle(d, update, "yes")
		assert.Equal(f, 11, f.getCount(d))

		abort, err := d.Ask(f.ctx, acp.Text("yes").Settling(set))
		require.ErrorContains(f, err, "state was changed")
		assert.Equal(f, 11, f.getCount(d))
		_, err = d.Ask(f.ctx, acp.RetryRun(abort))
		require.NoError(f, err)
		assert.Equal(f, 12, f.getCount(d))
	})
}

func TestStateOutsideATurn(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{DialogStateBytes: 1000, IdentityLogBytes: 1 << 20}}, func(f *fixture) {
		d := f.newDialog()
		serverDialog := f.server.Dialog(d.ID())
		var updates sync.WaitGroup
		for range 20 {
			updates.Go(func() {
				assert.NoError(f, serverDialog.UpdateState(f.ctx, "count", func(count int) int { return count + 1 }))
			})
		}
		updates.Wait()
		assert.Equal(f, 20, f.getCount(d))
		assert.Empty(f, f.getLogTexts(f.options.Store, d.ID()))

		require.NoError(f, serverDialog.SetState(f.ctx, "a", strings.Repeat("x", 600)))
		require.ErrorContains(f, serverDialog.SetState(f.ctx, "b", strings.Repeat("x", 600)), "Limits.DialogStateBytes")
		require.NoError(f, serverDialog.SetState(f.ctx, "a", nil))
		require.NoError(f, serverDialog.SetState(f.ctx, "b", strings.Repeat("x", 600)))
		require.ErrorContains(f, serverDialog.SetState(f.ctx, "bad key", 1), "visible ASCII")
		require.NoError(f, d.Delete(f.ctx))
		assert.Zero(f, f.countItems(d.ID(), ""))
	})
}

func TestStateCountsAgainstTheOwnersQuota(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{IdentityLogBytes: 100_000}}, func(f *fixture) {
		value := strings.Repeat("x", 60_000)
		require.NoError(f, f.server.Dialog(f.newDialog().ID()).SetState(f.ctx, "a", value))
		require.ErrorIs(f, f.server.Dialog(f.newDialog().ID()).SetState(f.ctx, "a", value), acp.ErrLimit)
	})
}

func TestTimerStartsOneTurnInTheAgentsName(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		if turn.Input.Link().Kind == acp.LinkStarted {
			return turn.ReplyWith(acp.Text(fmt.Sprintf("%s from %s", turn.Input.Body, turn.Input.Author)))
		}
		err := turn.Schedule(ctx, string(turn.Input.Body), time.Now().Add(2*time.Minute), acp.Text("follow up"))
		if string(turn.Input.Body) == "fail" {
			return errors.New("the agent has stopped")
		}
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d, err := f.newClient(acp.ClientOptions{}).Initiate(f.ctx, address, &acp.DialogOptions{TTL: 30 * time.Second})
		require.NoError(f, err)
		_, err = d.Ask(f.ctx, acp.Text("fail"))
		require.Error(f, err)
		f.ask(d, "removed")
		f.ask(d, "replaced")
		time.Sleep(time.Minute)
		f.ask(d, "replaced")
		due := time.Now().Add(2 * time.Minute)
		require.NoError(f, f.server.Dialog(d.ID()).Unschedule(f.ctx, "removed"))
		d.Close()
		f.restartServer()

		time.Sleep(time.Until(due) - time.Second)
		assert.Len(f, f.getLogTexts(f.options.Store, d.ID()), 8)
		time.Sleep(2 * time.Second)
		require.NoError(f, f.server.Dialog(d.ID()).Schedule(f.ctx, "replaced", due, acp.Text("follow up")))
		time.Sleep(2 * time.Second)
		assert.Equal(f, []string{"input follow up", "output follow up from " + string(agentIdentity)}, f.getLogTexts(f.options.Store, d.ID())[8:])

		time.Sleep(time.Minute)
		_, err = acp.Inspect(f.ctx, f.options.Store, d.ID())
		assert.ErrorIs(f, err, acp.ErrNotFound, "without a timer the dialog expires")
	})
}

func TestOnTurnClosedIsRepeatedUntilItSucceeds(t *testing.T) {
	for name, restart := range restartKinds {
		t.Run(name, func(t *testing.T) {
			var mu sync.Mutex
			var delivered []string
			callCount := 0
			onTurnClosed := func(_ context.Context, closed acp.ClosedTurn) error {
				mu.Lock()
				defer mu.Unlock()
				switch callCount++; callCount {
				case 2:
					return errors.New("the push service is down")
				case 3:
					panic("a fault in the callback")
				}
				delivered = append(delivered, fmt.Sprintf("%s %v", closed.Entry.Body, closed.IsAttached))
				return nil
			}
			runWithFixture(t, echoAgent, acp.ServerOptions{OnTurnClosed: onTurnClosed}, func(f *fixture) {
				d := f.newDialog()
				for _, text := range []string{"a", "b", "c"} {
					f.ask(d, text)
					synctest.Wait()
				}
				d.Close()
				synctest.Wait()
				restart(f)
				time.Sleep(time.Minute)
				mu.Lock()
				defer mu.Unlock()
				assert.Equal(f, []string{"a true", "b false", "c false"}, delivered)
			})
		})
	}
}
