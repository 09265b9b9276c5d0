package main

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

const stepCount = 5

func init() {
	for _, row := range []struct {
		concurrency int
		goal        float64
	}{{64, 8}, {1, 2}} {
		workloads = append(workloads, workload{
			name: fmt.Sprint("steps-", row.concurrency), unit: "turns/s", goal: row.goal, requiredVariable: pgtest.Variable,
			ours: newStepsSide(row.concurrency), rival: newDBOSSide(row.concurrency), rivalName: "a DBOS workflow",
		})
	}
}

// newStepsSide measures turns in which the input passes through stepCount steps, and is the reply.
func newStepsSide(concurrency int) side {
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) (err error) {
		value := string(t.Input.Body)
		for i := range stepCount {
			if value, err = acp.Step(ctx, t, fmt.Sprint(i), func(context.Context, string) (string, error) { return value, nil }); err != nil {
				return err
			}
		}
		return t.ReplyWith(acp.Text(value))
	})
	return func(e *env) func(*env) sample {
		dialogs := setup{server: func(e *env) acp.Store { return postgresStore(e, newSchema(e)) }}.serve(e, agent).dialogs(e, concurrency)
		input := acp.Text(string(generateText(bodySize)))
		return func(e *env) sample {
			return measureRate(concurrency, func(i int) { expectEqual(must(dialogs[i].Ask(e.ctx, input)).Body, input.Body) })
		}
	}
}

func runEchoWorkflow(ctx dbos.Context, value string) (_ string, err error) {
	for i := range stepCount {
		if value, err = dbos.RunAsStep(ctx, func(context.Context) (string, error) { return value, nil }, dbos.WithStepName(fmt.Sprint(i))); err != nil {
			return "", err
		}
	}
	return value, nil
}

// newDBOSSide calls workflows in the same process and without a queue, so no request crosses a network and no result
// is polled for. With concurrent workflows it tries DBOS's default pool and a smaller one, and the faster counts.
func newDBOSSide(concurrency int) side {
	return func(e *env) func(*env) sample {
		url, input := newSchema(e), generateText(bodySize)
		contexts := []dbos.Context{launchDBOS(e, url, 20)}
		if concurrency > 1 {
			contexts = append(contexts, launchDBOS(e, url, 8))
		}
		return func(*env) (best sample) {
			for _, ctx := range contexts {
				result := measureRate(concurrency, func(int) {
					expectEqual([]byte(must(must(dbos.RunWorkflow(ctx, runEchoWorkflow, string(input))).GetResult())), input)
				})
				if result.value > best.value {
					best = result
				}
			}
			return best
		}
	}
}

func launchDBOS(e *env, url string, poolSize int32) dbos.Context {
	config := must(pgxpool.ParseConfig(url))
	config.MaxConns = poolSize
	pool := must(pgxpool.NewWithConfig(e.ctx, config))
	e.addCleanup(pool.Close)
	ctx := must(dbos.NewContext(e.ctx, dbos.Config{
		AppName: "bench", ApplicationVersion: "1", ExecutorID: fmt.Sprint(poolSize), Logger: slog.New(slog.DiscardHandler),
		SystemDBPool: pool, DatabaseSchema: config.ConnConfig.RuntimeParams["search_path"],
	}))
	dbos.RegisterWorkflow(ctx, runEchoWorkflow)
	check(dbos.Launch(ctx))
	e.addCleanup(func() { check(dbos.Shutdown(ctx, time.Minute)) })
	return ctx
}
