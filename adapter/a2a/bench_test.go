package acpa2a_test

import (
	"context"
	"fmt"
	"iter"
	"testing"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2aclient"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/acp/acp"
	acpa2a "github.com/acp/acp/adapter/a2a"
	"github.com/acp/acp/internal/scaletest"
)

// startBenchmark returns a fixture, and a JSON-RPC client that owns its dialogs.
func startBenchmark(b *testing.B, agent acp.Agent) (*scaletest.Fixture, *a2aclient.Client) {
	f, opts := scaletest.Start(b, agent), newOptions(nil)
	opts.Authenticate = func(context.Context, *a2asrv.CallContext) (acp.Caller, error) { return f.Caller, nil }
	addresses, stop := serveHandler(must(acpa2a.NewHandler(f.Server, opts)))
	b.Cleanup(stop)
	return f, must(a2aclient.NewFromEndpoints(b.Context(), []*a2a.AgentInterface{a2a.NewAgentInterface("http://"+addresses.http+"/rpc", protocols[0])}))
}

func runListTasks(b *testing.B, client *a2aclient.Client) {
	scaletest.RunOperation(b, "list", func() error {
		page, err := client.ListTasks(b.Context(), &a2a.ListTasksRequest{})
		if err == nil && len(page.Tasks) != page.PageSize {
			err = fmt.Errorf("expected %d tasks, got %d", page.PageSize, len(page.Tasks))
		}
		return err
	})
}

func BenchmarkManyContexts(b *testing.B) {
	scaletest.RunSizes(b, "contexts", 50, func(b *testing.B, contextCount int) {
		f, client := startBenchmark(b, acp.AgentFunc(scaletest.Respond))
		f.CreateDialogs(b, contextCount, 5)
		runListTasks(b, client)
	})
}

func BenchmarkLongContexts(b *testing.B) {
	scaletest.RunSizes(b, "tasks", 50, func(b *testing.B, taskCount int) {
		f, client := startBenchmark(b, acp.AgentFunc(scaletest.Respond))
		info := a2a.TaskInfo{ContextID: f.CreateDialogs(b, 20, taskCount)[0].ID().String()}
		runListTasks(b, client)
		first := must(client.SendMessage(b.Context(), newRequest("first", info))).TaskInfo().TaskID
		scaletest.RunOperation(b, "send", func() error {
			_, err := client.SendMessage(b.Context(), newRequest("next", info))
			return err
		})
		scaletest.RunOperation(b, "get", func() error {
			_, err := client.GetTask(b.Context(), &a2a.GetTaskRequest{ID: first})
			return err
		})
	})
}

func BenchmarkLongTask(b *testing.B) {
	scaletest.RunSizes(b, "calls", 20, func(b *testing.B, callCount int) {
		_, client := startBenchmark(b, acp.AgentFunc(scaletest.Respond))
		scaletest.RunOperation(b, "send", func() error {
			_, err := client.SendMessage(b.Context(), newRequest(fmt.Sprint("calls ", callCount), a2a.TaskInfo{}))
			return err
		})
	})
}

func BenchmarkStreamingExecutor(b *testing.B) {
	scaletest.RunSizes(b, "chunks", 2000, func(b *testing.B, chunkCount int) {
		_, client := startBenchmark(b, acpa2a.NewAgent(a2asrv.AgentExecutorFunc(func(_ context.Context, execCtx *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
			return func(yield func(a2a.Event, error) bool) {
				first := a2a.NewArtifactEvent(execCtx, a2a.NewTextPart("first "))
				isOpen := yield(a2a.NewSubmittedTask(execCtx, execCtx.Message), nil) && yield(first, nil)
				for i := 1; i < chunkCount && isOpen; i++ {
					isOpen = yield(a2a.NewArtifactUpdateEvent(execCtx, first.Artifact.ID, a2a.NewTextPart("next ")), nil)
				}
				_ = isOpen && yield(a2a.NewStatusUpdateEvent(execCtx, a2a.TaskStateCompleted, nil), nil)
			}
		})))
		scaletest.RunOperation(b, "send", func() error {
			result, err := client.SendMessage(b.Context(), newRequest("start", a2a.TaskInfo{}))
			if task, isTask := result.(*a2a.Task); err == nil && (!isTask || len(task.Artifacts) != 1 || len(task.Artifacts[0].Parts) != chunkCount) {
				err = fmt.Errorf("expected a task with %d parts, got %.300v", chunkCount, fmt.Sprint(result))
			}
			return err
		})
	})
}
