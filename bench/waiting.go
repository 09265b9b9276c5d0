package main

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"time"

	"github.com/acp/acp"
)

func init() {
	workloads = append(workloads, workload{name: "waiting", unit: "waiting runs", ours: newWaitingSide(100_000, 1000), maxRoundCount: 1})
}

// newWaitingSide suspends a run in each of many dialogs on SQLite, and measures what the server keeps of them.
// Then it measures the latency from a timer's due time to the call of the agent.
func newWaitingSide(runCount, timerCount int) side {
	return newStatelessSide(func(e *env) sample {
		runCount, timerCount := scaleCount(runCount), scaleCount(timerCount)
		delays := make(chan time.Duration, timerCount)
		server := durable.serve(e, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			if t.Input.Link().Kind == acp.LinkStarted {
				delays <- time.Since(time.UnixMilli(must(strconv.ParseInt(string(t.Input.Body), 10, 64))))
				return nil
			}
			_, err := acp.Await[bool](ctx, t, "approval", acp.WaitOptions{Question: acp.Text("Continue?"), Timeout: 24 * time.Hour})
			return err
		}))
		ids := make([]acp.ADID, runCount)
		bytesBefore, goroutinesBefore := measureMemory(), runtime.NumGoroutine()
		const batchSize = 5000
		for start := 0; start < runCount; start += batchSize {
			withEnv(func(e *env) {
				dialogs := server.dialogs(e, min(batchSize, runCount-start))
				runParallel(len(dialogs), func(i int) {
					if reply := must(dialogs[i].Ask(e.ctx, acp.Text("start"))); len(reply.Waits()) != 1 {
						panic("the run did not suspend")
					}
					ids[start+i] = dialogs[i].ID()
				})
			})
		}
		time.Sleep(10 * *roundTime) // for the server to unload the last dialogs
		details := map[string]float64{
			"MiB before": bytesBefore / (1 << 20), "MiB after": measureMemory() / (1 << 20),
			"goroutines before": float64(goroutinesBefore), "goroutines after": float64(runtime.NumGoroutine()),
		}

		firstDue := time.Now().Add(5 * *roundTime)
		runParallel(timerCount, func(i int) {
			due := firstDue.Add(10 * *roundTime * time.Duration(i) / time.Duration(timerCount))
			check(server.srv.Dialog(ids[i*runCount/timerCount]).Schedule(e.ctx, "timer", due, acp.Text(fmt.Sprint(due.UnixMilli()))))
		})
		latencies := make([]time.Duration, timerCount)
		for i := range latencies {
			select {
			case latencies[i] = <-delays:
			case <-e.ctx.Done():
				panic(fmt.Sprintf("%d of %d timers fired", i, timerCount))
			}
		}
		result := withLatencies(float64(runCount), latencies)
		details["ms for the latest timer"] = latencies[timerCount-1].Seconds() * 1000
		result.details = details
		return result
	})
}
