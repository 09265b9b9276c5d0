package integration

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// steeredAgent takes the inputs that are queued at its start and at its first notice, and replies with them after a second.
var steeredAgent = acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
	text := string(turn.Input.Body)
	for _, name := range []string{"first", "second"} {
		if name == "second" && turn.Attempt == 1 {
			select {
			case <-turn.InputQueued():
			case <-time.After(time.Minute):
			}
		}
		inputs, err := turn.TakeInputs(ctx, name)
		if err != nil {
			return err
		}
		text += "|"
		for _, input := range inputs {
			text += string(input.Body)
		}
	}
	select {
	case <-time.After(time.Second):
		return turn.ReplyWith(acp.Text(text))
	case <-ctx.Done():
		return ctx.Err()
	}
})

func (f *fixture) sendInOrder(d *acp.Dialog, texts ...string) (outs []*acp.Outgoing) {
	for _, text := range texts {
		outs = append(outs, f.send(d, text))
		synctest.Wait()
	}
	return outs
}

func TestTakenInputsShareTheReplyInEveryAttempt(t *testing.T) {
	for name, restart := range restartKinds {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, steeredAgent, acp.ServerOptions{}, func(f *fixture) {
				d := f.newDialog()
				outs := f.sendInOrder(d, "a", "b", "c")
				restart(f)
				assert.Equal(f, f.waitForAnswer(outs[0]), f.waitForAnswer(outs[1]))
				f.waitForAnswer(outs[2])
				assert.Equal(f, []string{"output a||b", "output The reply in entry 4 answers this too.", "output c||"}, f.getLogTexts(f.options.Store, d.ID())[3:])
			})
		})
	}
}

func TestCancelOfATakenInputCancelsTheTurn(t *testing.T) {
	runWithFixture(t, steeredAgent, acp.ServerOptions{}, func(f *fixture) {
		outs := f.sendInOrder(f.newDialog(), "a", "b", "c")
		require.NoError(f, outs[1].Cancel(f.ctx))
		for _, out := range outs[:2] {
			_, err := out.Answer(f.ctx)
			require.ErrorIs(f, err, acp.ErrCancelled)
		}
		assert.Equal(f, "c||", string(f.waitForAnswer(outs[2]).Body))
	})
}
