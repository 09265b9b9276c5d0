package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// These tests check what a turn commits before its reply, when keys repeat and when the turn runs again.

func newKeyedText(text, key string) acp.Content {
	return acp.Content{ContentType: "text/plain", Body: []byte(text), Key: key}
}

func writeStream(turn *acp.Turn, text string) error {
	stream := turn.Stream("text/plain")
	_, err := io.WriteString(stream, text)
	return errors.Join(err, stream.Close())
}

func TestAppendKeyIsScopedToItsTurn(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		content := newKeyedText(fmt.Sprintf("result %s", turn.Input.Body), "call_0")
		first, firstErr := turn.Append(ctx, content)
		repeated, repeatErr := turn.Append(ctx, content)
		assert.Equal(t, turn.Input.Seq+1, first.Seq)
		assert.Equal(t, first.Position(), repeated.Position())
		assert.Equal(t, "call_0", first.Key())
		_, err := turn.Append(ctx, newKeyedText("content", "call_0"))
		assert.ErrorIs(t, err, acp.ErrInvalid)
		return errors.Join(firstErr, repeatErr)
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		replica := acp.NewMemoryStore()
		d := f.initiate(f.newClient(acp.ClientOptions{Store: replica}))
		var expected []string
		for _, input := range []string{"12", "12", "19"} {
			f.ask(d, input)
			expected = append(expected, "input "+input, "output result "+input, "output ")
		}
		assert.Equal(f, expected, f.getLogTexts(replica, d.ID()))
	})
}

func TestKeyOutsideATurnIsScopedToTheDialog(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		_, err := turn.Append(ctx, newKeyedText("in the turn", "k"))
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		for range 2 {
			entry, err := f.server.Dialog(d.ID()).Append(f.ctx, newKeyedText("reminder", "k"))
			require.NoError(f, err)
			assert.EqualValues(f, 1, entry.Seq)
			f.ask(d, "go")
		}
		assert.Len(f, f.getLogTexts(f.options.Store, d.ID()), 7)
	})
}

// runTwoAttempts interrupts a turn after body has returned once, by each kind of restart, and checks the log after the second attempt.
func runTwoAttempts(t *testing.T, body func(context.Context, *acp.Turn) error, expectedOutputs ...string) {
	for name, restart := range restartKinds {
		t.Run(name, func(t *testing.T) {
			var attemptCount atomic.Int32
			agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
				attempt := attemptCount.Add(1)
				assert.EqualValues(t, attempt, turn.Attempt)
				if err := body(ctx, turn); err != nil || attempt > 1 {
					return err
				}
				<-ctx.Done()
				return ctx.Err()
			})
			runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
				d := f.newDialog()
				out := f.send(d, "go")
				synctest.Wait()
				restart(f)
				f.waitForAnswer(out)
				expected := []string{"input go"}
				for _, text := range append(expectedOutputs, "") {
					expected = append(expected, "output "+text)
				}
				assert.Equal(f, expected, f.getLogTexts(f.options.Store, d.ID()))
			})
		})
	}
}

func TestKeyedAppendCommitsOnceAcrossAttempts(t *testing.T) {
	runTwoAttempts(t, func(ctx context.Context, turn *acp.Turn) error {
		_, err := turn.Append(ctx, newKeyedText("result", "call_0"))
		return err
	}, "result")
}

func TestClosedStreamCommitsOnceAcrossAttempts(t *testing.T) {
	runTwoAttempts(t, func(_ context.Context, turn *acp.Turn) error { return writeStream(turn, "plan") }, "plan")
}

func TestEqualStreamsOfOneAttemptAllCommit(t *testing.T) {
	runTwoAttempts(t, func(_ context.Context, turn *acp.Turn) (err error) {
		for range turn.Attempt + 1 {
			err = errors.Join(err, writeStream(turn, "polling"))
		}
		return err
	}, "polling", "polling", "polling")
}

func TestStreamWithNewContentCommitsInALaterAttempt(t *testing.T) {
	runTwoAttempts(t, func(_ context.Context, turn *acp.Turn) error {
		return writeStream(turn, fmt.Sprint("plan ", turn.Attempt))
	}, "plan 1", "plan 2")
}

func TestStreamAfterAStoredStepIsNotTakenForTheStepsOwn(t *testing.T) {
	runTwoAttempts(t, func(ctx context.Context, turn *acp.Turn) error {
		_, err := acp.Step(ctx, turn, "search", func(context.Context, string) (bool, error) { return true, writeStream(turn, "done") })
		if err != nil || turn.Attempt == 1 {
			return err
		}
		return writeStream(turn, "done")
	}, "done", "done")
}
