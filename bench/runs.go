package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

// These rows time one run at a time on PostgreSQL. Each run repeats an operation under 5 names, or 50 with -scale 10.
func init() {
	add := func(name string, operation func(ctx context.Context, t *acp.Turn, name string) error) {
		workloads = append(workloads, workload{name: name, unit: "operations/s", requiredVariable: pgtest.Variable, ours: newRunSide(operation)})
	}
	add("run-state", func(ctx context.Context, t *acp.Turn, name string) error {
		return t.UpdateState(ctx, name, func(count int) int { return count + 1 })
	})
	add("run-timers", func(ctx context.Context, t *acp.Turn, name string) error {
		return t.Schedule(ctx, name, time.Now().Add(time.Hour), acp.Text("reminder"))
	})
	add("run-waits", func(ctx context.Context, t *acp.Turn, name string) error {
		_, err := acp.Await[bool](ctx, t, name, acp.WaitOptions{Question: acp.Text("Continue?")})
		return err
	})
}

func newRunSide(operation func(context.Context, *acp.Turn, string) error) side {
	return func(e *env) func(*env) sample {
		count := scaleCount(5)
		agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) (err error) {
			for i := 0; i < count && err == nil; i++ {
				err = operation(ctx, t, fmt.Sprint(i))
			}
			return errors.Join(err, t.ReplyWith(acp.Text(string(t.Input.Body))))
		})
		d := setup{server: func(e *env) acp.Store { return postgresStore(e, newSchema(e)) }}.serve(e, agent).dialogs(e, 1)[0]
		input := acp.Text("go")
		return func(e *env) sample {
			result := measureRate(1, func(int) {
				reply := must(d.Ask(e.ctx, input))
				for reply.Link().Kind == acp.LinkWaiting {
					reply = must(d.Ask(e.ctx, acp.Text("yes").Settling(must(d.Waits(e.ctx))[0])))
				}
				expectEqual(reply.Body, input.Body)
			})
			result.value *= float64(count)
			return result
		}
	}
}
