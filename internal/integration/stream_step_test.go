package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// These tests check streams that are discarded or made the reply, and steps that stream and retry.

// describeEvents returns what a reader sees, up to the first entry that closes a turn.
func (f *fixture) describeEvents(d *acp.Dialog) (seen []string) {
	texts := map[string]string{}
	for event, err := range d.Events(f.ctx, 1) {
		require.NoError(f, err)
		switch event := event.(type) {
		case acp.Progress:
			texts[event.Cursor] += string(event.Data)
			seen = append(seen, "progress "+string(event.Data))
		case acp.Discard:
			seen = append(seen, "discard "+texts[event.Cursor])
		case acp.Entry:
			if event.Type == acp.Output {
				seen = append(seen, "entry "+string(event.Body))
			}
			if event.Target != 0 {
				return seen
			}
		}
	}
	return seen
}

func writeSlowly(stream *acp.Stream, text string) *acp.Stream {
	time.Sleep(time.Millisecond) // or the datagram could overtake the previous entry, which is on another channel
	_, _ = io.WriteString(stream, text)
	time.Sleep(time.Second)
	return stream
}

func TestStreamIsAnEventTheReplyOrNothing(t *testing.T) {
	agent := acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
		return errors.Join(
			turn.Stream("text/plain").Close(),
			writeSlowly(turn.Stream("text/plain"), "event").Close(),
			writeSlowly(turn.Stream("text/plain"), "wrong").Discard(),
			writeSlowly(turn.Stream("text/plain"), "reply").MakeReply(),
		)
	})
	runWithFixture(t, agent, acp.ServerOptions{Modalities: []string{"text/plain"}}, func(f *fixture) {
		d := f.newDialog()
		out := f.send(d, "go")
		assert.Equal(f, []string{"progress event", "entry event", "progress wrong", "discard wrong", "progress reply", "entry reply"}, f.describeEvents(d))
		assert.Equal(f, "reply", string(f.waitForAnswer(out).Body))
	})
}

func TestLaterAttemptVoidsWhatWasShown(t *testing.T) {
	agent := acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
		return writeSlowly(turn.Stream("text/plain"), fmt.Sprint("attempt ", turn.Attempt)).Close()
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		f.send(d, "go")
		time.AfterFunc(time.Second/2, f.restartServer)
		assert.Equal(f, []string{"progress attempt 1", "discard attempt 1", "progress attempt 2", "entry attempt 2", "entry "}, f.describeEvents(d))
	})
}

type rateLimitError struct{}

func (rateLimitError) Error() string             { return "429" }
func (rateLimitError) RetryAfter() time.Duration { return 20 * time.Second }

func TestStreamStepDiscardsAFailedTryAndIsNotPaidTwice(t *testing.T) {
	var keys []string
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		_, err := acp.StreamStep(ctx, turn, "model", func(_ context.Context, key string, out *acp.StepOutput) (int, error) {
			keys = append(keys, key)
			writeSlowly(out.Stream("text/markdown"), fmt.Sprint("thought ", len(keys)))
			if err := out.Append(acp.Text("call")); err != nil || len(keys) == 1 {
				return 0, errors.Join(err, rateLimitError{})
			}
			return 1, writeSlowly(out.Stream("text/plain"), "reply").MakeReply()
		}, acp.WithRetry(acp.RetryPolicy{}))
		if turn.Attempt == 1 {
			<-ctx.Done()
		}
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		f.send(d, "go")
		time.AfterFunc(30*time.Second, f.restartServer)
		seen := f.describeEvents(d)
		assert.Equal(f, []string{"progress thought 1", "discard thought 1", "progress thought 2", "progress reply", "entry thought 2", "entry call", "discard reply"}, seen[:7])
		assert.Equal(f, "entry reply", seen[len(seen)-1])
		assert.Equal(f, []string{keys[0], keys[0]}, keys)
	})
}

func TestRetryPolicyBoundsTheTries(t *testing.T) {
	errPermanent := errors.New("the card is declined")
	policy := acp.RetryPolicy{MaxAttempts: 4, InitialDelay: time.Second, MaxDelay: 2 * time.Second, IsRetryable: func(err error) bool { return !errors.Is(err, errPermanent) }}
	for _, test := range []struct {
		err                    error
		tryCount               int
		minElapsed, maxElapsed time.Duration
	}{
		{io.ErrUnexpectedEOF, 4, 2500 * time.Millisecond, 5 * time.Second},
		{rateLimitError{}, 4, time.Minute, time.Minute},
		{errPermanent, 1, 0, 0},
	} {
		tryCount := 0
		agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			start := time.Now()
			_, err := acp.Step(ctx, turn, "pay", func(context.Context, string) (int, error) { tryCount++; return 0, test.err }, acp.WithRetry(policy))
			assert.ErrorIs(t, err, test.err)
			assert.WithinRange(t, time.Now(), start.Add(test.minElapsed), start.Add(test.maxElapsed))
			return nil
		})
		runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
			f.ask(f.newDialog(), "go")
			synctest.Wait()
			assert.Equal(f, test.tryCount, tryCount)
		})
	}
}

func TestPreviewShowsAStreamThatBecameTheReply(t *testing.T) {
	agent := acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
		return writeSlowly(turn.Stream("text/plain"), " the\n\nreply ").MakeReply()
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		f.ask(d, "go")
		info, err := d.Info(f.ctx)
		require.NoError(f, err)
		assert.Equal(f, "the reply", info.Preview)
	})
}
