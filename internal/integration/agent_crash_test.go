package integration

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestAgentCrashRunsTheTurnAgain(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		crash := errors.Join(acp.ErrAgentCrashed, &acp.AbortError{Reason: fmt.Sprint("crash ", turn.Attempt)})
		name := "constant"
		if string(turn.Input.Body) == "new steps" {
			name = fmt.Sprint("step", turn.Attempt)
		}
		stepAttempt, err := acp.Step(ctx, turn, name, func(context.Context, string) (int, error) { return turn.Attempt, nil })
		if err != nil {
			return err
		}
		fmt.Fprintf(turn.Reply("text/plain"), "attempt %d, step of attempt %d", turn.Attempt, stepAttempt)
		if string(turn.Input.Body) == "recover" && turn.Attempt == 3 {
			return nil
		}
		return crash
	})
	runInMemory(t, agent, acp.Limits{}, func(f *meteredFixture) {
		d := f.initiate(f.newClient(nil))
		reply, err := d.Ask(f.ctx, acp.Text("recover"))
		require.NoError(f, err)
		assert.Equal(f, "attempt 3, step of attempt 1", string(reply.Body))
		_, err = d.Ask(f.ctx, acp.Text("crash loop"))
		require.ErrorContains(f, err, "crash 4")
		_, err = d.Ask(f.ctx, acp.Text("new steps"))
		require.ErrorContains(f, err, "crash 100")
	})
}
