package acpa2a_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	acpa2a "github.com/acp/acp/adapter/a2a"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/store/sqlite"
)

// serverCommand, as the first argument, makes the test binary a server.
const serverCommand = "serve"

func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == serverCommand {
		runServer(os.Args[2], os.Args[3])
		return
	}
	m.Run()
}

// runServer serves until standard input ends. Its agents pause in their answers until it has read a line.
// The account "acp" gets an ACP agent, and any other an executor.
func runServer(database, pushOrigin string) {
	released := make(chan struct{})
	pause := func(ctx context.Context) {
		select {
		case <-released:
		case <-ctx.Done():
		}
	}
	hotel := acpa2a.NewAgent(newHotel(pause))
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		if t.Account.Subject != "acp" {
			return hotel.Respond(ctx, t)
		}
		_ = t.ReplyWith(acp.Text("Hello"))
		pause(ctx)
		return t.ReplyWith(acp.Text(", world"))
	})
	opts := &acp.ServerOptions{Store: must(sqlite.Open(database)), Authorize: auth.AllowAccounts}
	var pusher *acpa2a.Pusher
	if pushOrigin != "" {
		pusher = must(acpa2a.NewPusher(pushOrigin))
		opts.OnTurnClosed = pusher.OnTurnClosed
	}
	server := must(acp.NewServer(agent, opts))
	addresses, _ := serveHandler(must(acpa2a.NewHandler(server, newOptions(pusher))))
	fmt.Println(addresses.http, addresses.grpc)
	_, _ = fmt.Scanln()
	close(released)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func startProcess(t *testing.T, database, pushOrigin string) (addresses endpoints, kill, release func()) {
	command := exec.Command(must(os.Executable()), serverCommand, database, pushOrigin)
	command.Stderr = os.Stderr
	input, output := must(command.StdinPipe()), must(command.StdoutPipe())
	require.NoError(t, command.Start())
	kill = func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	}
	t.Cleanup(kill)
	_, err := fmt.Fscanln(output, &addresses.http, &addresses.grpc)
	require.NoError(t, err)
	return addresses, kill, func() { must(fmt.Fprintln(input)) }
}

func TestTasksSurviveKillsAndMoveBetweenReplicas(t *testing.T) {
	t.Parallel()
	database := filepath.Join(t.TempDir(), "agent.db")
	webhook, received := startWebhook(t, nil)
	tasks := make([]*a2a.Task, len(protocols))

	// Each question is asked by one process, and answered in the next.
	// These two do not push, since a kill during OnTurnClosed would delay the later calls by 30 s.
	addresses, kill, _ := startProcess(t, database, "")
	for i, protocol := range protocols {
		tasks[i] = addresses.connect(t, protocol, "ada").sendText("Lisbon", a2a.TaskInfo{})
		require.Equal(t, a2a.TaskStateInputRequired, tasks[i].Status.State)
	}
	kill()
	addresses, kill, _ = startProcess(t, database, "")
	for i, protocol := range protocols {
		client := addresses.connect(t, protocol, "ada")
		assert.Equal(t, tasks[i], client.getTask(tasks[i].ID))
		require.Equal(t, a2a.TaskStateAuthRequired, client.streamText("2", tasks[i].TaskInfo()).readToEnd().Status.State)
	}
	kill()

	// The third process dies in the middle of its answers, while a replica has subscribers.
	addresses, kill, _ = startProcess(t, database, webhook)
	for i, protocol := range protocols {
		addresses.connect(t, protocol, "ada").streamText("done", tasks[i].TaskInfo()).readUntilText("Offer. Lisbon")
		stream := addresses.connect(t, protocol, "acp").streamText("hi", a2a.TaskInfo{})
		stream.readUntilText("Hello")
		tasks = append(tasks, stream.task)
	}
	replica, _, release := startProcess(t, database, webhook)
	var streams []*taskStream
	var clients []*testClient
	for i, task := range tasks {
		client := replica.connect(t, protocols[i%len(protocols)], []string{"ada", "acp"}[i/len(protocols)])
		must(client.CreateTaskPushConfig(client.ctx, &a2a.PushConfig{TaskID: task.ID, URL: webhook}))
		clients, streams = append(clients, client), append(streams, client.openStream(client.SubscribeToTask(client.ctx, &a2a.SubscribeToTaskRequest{ID: task.ID})))
	}
	kill()
	release()
	for i, stream := range streams {
		expected := []string{"Offer. Lisbon, nights: 2", "Hello, world"}[i/len(protocols)]
		for _, task := range []*a2a.Task{stream.readToEnd(), clients[i].getTask(tasks[i].ID)} {
			assert.Equal(t, a2a.TaskStateCompleted, task.Status.State)
			assert.Equal(t, expected, getArtifactText(task))
		}
	}
	assert.Equal(t, "Lisbon|Nights?|2|Sign in.|done", strings.Join(listHistoryTexts(clients[0].getTask(tasks[0].ID)), "|"))
	for pushed := map[a2a.TaskID]bool{}; len(pushed) < len(tasks); {
		if task := receive(t, received).task; task.Status.State == a2a.TaskStateCompleted {
			pushed[task.ID] = true
		}
	}
}

func TestStreamRetractsTheOutputOfACrashedAttempt(t *testing.T) {
	crash := make(chan struct{})
	_, addresses := startServer(t, acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		err := t.ReplyWith(acp.Text(fmt.Sprint("attempt ", t.Attempt)))
		if t.Attempt == 1 {
			<-crash
			return acp.ErrAgentCrashed
		}
		return err
	}), nil, acp.ServerOptions{})
	stream := addresses.connect(t, protocols[0], "ada").streamText("go", a2a.TaskInfo{})
	stream.readUntilText("attempt 1")
	close(crash)
	assert.Equal(t, "attempt 2", getArtifactText(stream.readToEnd()))
}
