package integration

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// durationAgent works for the duration that its input names, and then repeats the input.
var durationAgent = acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
	duration, _ := time.ParseDuration(string(t.Input.Body))
	select {
	case <-time.After(duration):
		return echoAgent.Respond(ctx, t)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
})

func (f *fixture) newDialogOfOtherOwner() *acp.Dialog {
	client, err := acp.NewClient(dialer{f, principal + "-other"}, &acp.ClientOptions{Store: acp.NewMemoryStore()})
	require.NoError(f, err)
	f.Cleanup(func() { client.Close() })
	return f.initiate(client)
}

// sendToNewDialogs starts turnCount turns of one owner, each in a dialog of its own.
func (f *fixture) sendToNewDialogs(turnCount int, text string) (sent []*acp.Outgoing) {
	client := f.newClient(acp.ClientOptions{})
	for range turnCount {
		sent = append(sent, f.send(f.initiate(client), text))
	}
	synctest.Wait()
	return sent
}

func TestBacklogOfOneOwnerDelaysNoOther(t *testing.T) {
	for duration, turnCount := range map[string]int{"2s": 1000, "2m": 64} {
		t.Run(duration, func(t *testing.T) {
			runWithFixture(t, durationAgent, acp.ServerOptions{Limits: acp.Limits{Turns: 64}}, func(f *fixture) {
				backlog := f.sendToNewDialogs(turnCount, duration)
				start := time.Now()
				assert.Equal(f, "0s", f.ask(f.newDialogOfOtherOwner(), "0s"))
				assert.Less(f, time.Since(start), 100*time.Millisecond)
				for _, out := range backlog {
					f.waitForAnswer(out)
				}
			})
		})
	}
}

func TestClientSeesThatItsTurnIsQueued(t *testing.T) {
	runWithFixture(t, durationAgent, acp.ServerOptions{Limits: acp.Limits{Turns: 1}}, func(f *fixture) {
		f.sendToNewDialogs(1, "10s")
		d, start := f.newDialogOfOtherOwner(), time.Now()
		f.send(d, "1s")
		time.Sleep(time.Second)
		f.setOffline(true) // the state is sent again to a client that returns
		f.setOffline(false)
		time.Sleep(4 * time.Second)
		var seen []string
		for event, err := range d.Events(f.ctx, 0) {
			require.NoError(f, err)
			if queued, ok := event.(acp.TurnQueued); ok {
				seen = append(seen, fmt.Sprintf("%+v at %v", queued, time.Since(start).Round(time.Second)))
			} else if e, ok := event.(acp.Entry); ok && e.Target != 0 {
				break
			}
		}
		assert.Equal(f, []string{"{Input:1 IsQueued:true} at 5s", "{Input:1 IsQueued:false} at 10s"}, seen)
	})
}

func TestUnfinishedRepliesStayWithinTheOwnersBudget(t *testing.T) {
	const replySize, budget = 1 << 20, 4 << 20
	var heldBytes atomic.Int64
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		if string(t.Input.Body) != "large" {
			return echoAgent.Respond(ctx, t)
		}
		if _, err := io.WriteString(t.Reply("text/plain"), strings.Repeat("x", replySize)); err != nil {
			return err
		}
		heldBytes.Add(replySize)
		defer heldBytes.Add(-replySize)
		time.Sleep(10 * time.Second)
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{Limits: acp.Limits{IdentityTurnBytes: budget}}, func(f *fixture) {
		backlog := f.sendToNewDialogs(20, "large")
		time.Sleep(time.Second)
		assert.EqualValues(f, budget+replySize, heldBytes.Load(), "one turn may exceed the budget")
		assert.Equal(f, "small", f.ask(f.newDialogOfOtherOwner(), "small"))
		for _, out := range backlog {
			assert.Len(f, f.waitForAnswer(out).Body, replySize)
		}
	})
}

// fillLog appends meta entries of 64 KiB until one is not accepted within a second, and returns that one.
func (f *fixture) fillLog(d *acp.Dialog) (acceptedBytes int, blocked *acp.Outgoing) {
	for acceptedBytes < 16<<20 {
		out, err := d.Send(f.ctx, acp.Content{ContentType: "text/plain", Body: make([]byte, 64<<10), Meta: true})
		require.NoError(f, err)
		ctx, cancel := context.WithTimeout(f.ctx, time.Second)
		_, err = out.Wait(ctx)
		cancel()
		if err != nil {
			require.ErrorIs(f, err, acp.ErrQueued)
			require.ErrorIs(f, err, acp.ErrLimit)
			return acceptedBytes, out
		}
		acceptedBytes += 64 << 10
	}
	require.Fail(f, "no quota counts the log")
	return 0, nil
}

func TestLogQuotaOfAnOwnerSurvivesARestartAndIsFreedByDeleting(t *testing.T) {
	const quota = 1 << 20
	runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{IdentityLogBytes: quota}}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		full, second := f.initiate(client), f.initiate(client)
		acceptedBytes, _ := f.fillLog(full)
		assert.InDelta(f, quota, acceptedBytes, quota/8)
		assert.Equal(f, "hello", f.ask(f.newDialogOfOtherOwner(), "hello"))

		f.restartServer()
		time.Sleep(time.Minute)
		acceptedBytes, blocked := f.fillLog(second)
		assert.Zero(f, acceptedBytes)
		require.NoError(f, full.Delete(f.ctx))
		_, err := blocked.Wait(f.ctx)
		require.NoError(f, err)
	})
}

func TestLogQuotaOfTheServerCountsAllOwners(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{LogBytes: 1 << 20}}, func(f *fixture) {
		f.fillLog(f.newDialog())
		acceptedBytes, _ := f.fillLog(f.newDialogOfOtherOwner())
		assert.Zero(f, acceptedBytes)
	})
}

func TestAgentThatNeverReturnsLosesItsSlotAndIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unblock := make(chan struct{})
		defer close(unblock)
		agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			if string(t.Input.Body) == "block" {
				<-unblock
			}
			return echoAgent.Respond(ctx, t)
		})
		reports := make(chan acp.ADID, 1)
		f := newFixture(t, agent, acp.ServerOptions{
			Limits: acp.Limits{Turns: 1}, Logger: slog.New(slog.DiscardHandler),
			Hooks: acp.Hooks{AgentStuck: func(id acp.ADID, _ uint64) { reports <- id }},
		})
		d := f.newDialog()
		out := f.send(d, "block")
		time.Sleep(time.Second)
		require.NoError(f, out.Cancel(f.ctx))
		require.NoError(f, d.Delete(f.ctx))

		start := time.Now()
		assert.Equal(f, "hello", f.ask(f.newDialogOfOtherOwner(), "hello"))
		assert.LessOrEqual(f, time.Since(start), acp.T1+time.Second)
		assert.Equal(f, d.ID(), <-reports)
	})
}

func TestTurnTimeoutAbortsTheTurnAndKeepsWhatWasShown(t *testing.T) {
	causes := make(chan error, 1)
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		_, _ = io.WriteString(t.Reply("text/plain"), "half")
		<-ctx.Done()
		causes <- context.Cause(ctx)
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{TurnTimeout: time.Minute}, func(f *fixture) {
		start := time.Now()
		_, err := f.newDialog().Ask(f.ctx, acp.Text("work"))
		var abort *acp.AbortError
		require.ErrorAs(f, err, &abort)
		assert.Contains(f, abort.Reason, "timeout of 1m0s")
		assert.Equal(f, "half", string(abort.Shown.Body))
		assert.InDelta(f, time.Minute, time.Since(start), float64(time.Second))
		assert.ErrorIs(f, <-causes, acp.ErrTurnTimeout)
	})
}

func TestNewStepResetsTheCrashCountUpToATotal(t *testing.T) {
	for name, test := range map[string]struct {
		lastNewStep    int // the last attempt that stores a new step
		expectedReason string
	}{
		"no step":               {0, "the server failed 4 times in this turn"},
		"steps in 6 attempts":   {6, "the server failed 9 times in this turn"},
		"steps in all attempts": {1000, "the server failed 100 times in this turn"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				started := make(chan struct{})
				agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
					for index := range min(turn.Attempt, test.lastNewStep) {
						_, err := acp.Step(ctx, turn, fmt.Sprint(index), func(context.Context, string) (int, error) { return index, nil })
						assert.NoError(t, err)
					}
					started <- struct{}{}
					<-ctx.Done()
					return ctx.Err()
				})
				f := newFixture(t, agent, acp.ServerOptions{Logger: slog.New(slog.DiscardHandler)})
				out, results := f.send(f.newDialog(), "work"), make(chan error)
				go func() {
					_, err := out.Answer(t.Context())
					results <- err
				}()
				for {
					select {
					case <-started:
						f.crashServer()
						f.startServer()
					case err := <-results:
						assert.ErrorContains(t, err, test.expectedReason)
						return
					}
				}
			})
		})
	}
}
