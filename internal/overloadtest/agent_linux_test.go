package overloadtest

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/wait"
)

const (
	// releaseFile, in the server's directory, lets the turns of /slow finish.
	releaseFile = "release"
	// stepFile, in the server's directory, has a line for each run of a step.
	stepFile  = "steps"
	stepCount = 5
)

func newAgent(directory string) acp.Agent {
	return acp.Mux{
		"/echo": acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
			return t.ReplyWith(acp.Text(string(t.Input.Body)))
		}),
		"/slow": acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			fmt.Println("started", len(t.Input.Body))
			for wait.For(ctx, 50*time.Millisecond) {
				if _, err := os.Stat(filepath.Join(directory, releaseFile)); err == nil {
					return t.ReplyWith(acp.Text(fmt.Sprint(len(t.Input.Body))))
				}
			}
			return ctx.Err()
		}),
		"/large": acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
			reply, chunk := t.Reply(string(t.Input.Body)), bytes.Repeat([]byte("x"), 32<<10)
			for range acp.DefaultMaxBody / len(chunk) {
				if _, err := reply.Write(chunk); err != nil {
					return err
				}
			}
			return nil
		}),
		"/steps": acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error { return runSteps(ctx, t, directory) }),
	}
}

// runSteps stores one new step, reports it, and blocks. An attempt that finds all steps stored replies with their results.
func runSteps(ctx context.Context, t *acp.Turn, directory string) error {
	var results []int
	for index := range stepCount {
		isNew := false
		result, err := acp.Step(ctx, t, fmt.Sprint("step-", index), func(context.Context, string) (int, error) {
			isNew = true
			return index, appendLine(filepath.Join(directory, stepFile), index)
		})
		if err != nil {
			return err
		}
		if isNew {
			fmt.Println("stored", index)
			<-ctx.Done()
			return ctx.Err()
		}
		results = append(results, result)
	}
	return t.ReplyWith(acp.Text(fmt.Sprint(results)))
}

func appendLine(path string, value int) error {
	file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = fmt.Fprintln(file, value)
	return err
}
