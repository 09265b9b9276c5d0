package eino

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/schema"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/store/sqlite"
)

// A scenario is one server's agent, which finds an order, and has a hidden sub-agent refund it after an approval.
// Its journal has a line "call STEP NAME KEY" for each model or tool call, and "commit ITEM" for each stored item.
type scenario struct {
	acp.Store
	clockOffset time.Duration
	// writeJournal and atCrashPoint fail once the server is dead.
	writeJournal func(line string) error
	atCrashPoint func(isAfterCommit bool, writes []acp.Write) error
}

func (s *scenario) Unwrap() acp.Store { return s.Store }

// Now is ahead after a restart, so that the leases of the dead server have expired.
func (s *scenario) Now() time.Time { return s.Store.Now().Add(s.clockOffset) }

func (s *scenario) Commit(ctx context.Context, writes []acp.Write) []error {
	errs, err := make([]error, len(writes)), s.atCrashPoint(false, writes)
	if err == nil {
		errs = s.Store.Commit(ctx, writes)
		for i, write := range writes {
			for _, item := range write.Items {
				if errs[i] == nil && len(item.Value) > 0 {
					_ = s.writeJournal("commit " + item.Key)
				}
			}
		}
		err = s.atCrashPoint(true, writes)
	}
	for i := range errs {
		errs[i] = errors.Join(errs[i], err)
	}
	return errs
}

func (s *scenario) recordCall(ctx context.Context, name string) error {
	current := getScope(ctx)
	step := current.name
	if !strings.Contains(name, "-model-") {
		step = fmt.Sprintf("eino/%d/tool/%s/", current.segment.index, step)
	}
	return s.writeJournal(fmt.Sprint("call /", GetTurn(ctx).Input.Seq, "/step/", step, " ", name, " ", GetIdempotencyKey(ctx)))
}

func (s *scenario) newServer(principal acp.Identity) *acp.Server {
	refund := functionTool{"refund", func(ctx context.Context) (string, error) {
		if response, err := AskApproval(ctx, "Refund?"); err != nil || !response.Approved {
			return "denied", err
		}
		order, _ := adk.GetSessionValue(ctx, "order")
		return fmt.Sprint("refunded ", order), s.recordCall(ctx, "refund")
	}}
	audit := functionTool{"audit", func(ctx context.Context) (string, error) {
		return "audited", errors.Join(s.recordCall(ctx, "audit"), GetTurn(ctx).SetState(ctx, "audit", "done"))
	}}
	billing := newChatAgent("billing", scriptedModel(func(ctx context.Context, input []*schema.Message) (*schema.Message, error) {
		message, _ := newCallingModel("audit", "refund")(ctx, input)
		return message, s.recordCall(ctx, fmt.Sprint("billing-model-", len(input)))
	}), audit, refund)
	find := functionTool{"find", func(ctx context.Context) (string, error) {
		adk.AddSessionValue(ctx, "order", 1042)
		return "found", errors.Join(s.recordCall(ctx, "find"), adk.SendEvent(ctx, &adk.AgentEvent{Output: &adk.AgentOutput{CustomizedOutput: "searching"}}))
	}}
	root := newChatAgent("support", scriptedModel(func(ctx context.Context, input []*schema.Message) (*schema.Message, error) {
		err := s.recordCall(ctx, fmt.Sprint("support-model-", len(input)))
		switch len(input) {
		case 2:
			return newCallMessage("Let me look.", "find"), err
		case 4:
			return newCallMessage("", "billing"), err
		case 6:
			return schema.AssistantMessage("Result: "+input[5].Content, nil), err
		}
		audit, stateErr := GetTurn(ctx).GetState[string](ctx, "audit")
		checkpoint, _, checkpointErr := checkpointStore{GetTurn(ctx)}.Get(ctx, "eino/checkpoint/1")
		return schema.AssistantMessage(fmt.Sprintf("Audit %s, %d checkpoint bytes", audit, len(checkpoint)), nil), errors.Join(err, stateErr, checkpointErr)
	}), find, adk.NewAgentTool(context.Background(), billing))
	return requireValue(acp.NewServer(NewAgent(root), &acp.ServerOptions{Store: s, Authorize: auth.Allow(principal)}))
}

func runPrincipal(t *testing.T, binding acp.Binding, address string) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	client := requireValue(acp.NewClient(binding, &acp.ClientOptions{Store: acp.NewMemoryStore()}))
	defer client.Close()
	dialog := requireValue(client.Initiate(ctx, address, nil))
	question, err := dialog.Ask(ctx, acp.Text("Refund"))
	require.NoError(t, err)
	require.Len(t, question.Waits(), 1)
	_, err = dialog.Ask(ctx, chat.ApprovalResponse{Approved: true}.Content().Settling(question.Waits()[0]))
	require.NoError(t, err)
	reply, err := dialog.Ask(ctx, acp.Text("Thanks"))
	require.NoError(t, err)
	assert.Equal(t, []string{
		"Refund", "Let me look.", "find = found", `{"name":"eino.output","value":"searching"}`, "billing = audited,refunded 1042",
		"Result: audited,refunded 1042", "Thanks", "Audit done, 0 checkpoint bytes",
	}, readTranscript(t, dialog, reply))
}

// checkJournal checks that no call follows the commit of its step, and that a repeated call has the same key.
// It returns the number of calls by name.
func checkJournal(t *testing.T, journal string) map[string]int {
	counts, keys, steps := map[string]int{}, map[string]string{}, map[string]string{}
	var committed string
	for line := range strings.Lines(journal) {
		fields := strings.Fields(line)
		if fields[0] == "commit" {
			committed += line
			continue
		}
		step, name, key := fields[1], fields[2], fields[3]
		if counts[name]++; counts[name] > 1 {
			assert.Equal(t, keys[name], key, "the idempotency key of %s", name)
			assert.Equal(t, steps[name], step, "the step of %s", name)
			assert.NotContains(t, committed, step, "%s ran after its commit", name)
		}
		keys[name], steps[name] = key, step
	}
	assert.Len(t, counts, 9)
	for name, step := range steps {
		assert.Contains(t, committed, step, "%s has no commit", name)
	}
	return counts
}

var errDead = errors.New("the server is dead")

// runWithCrash kills the server before or after one commit, and restarts it. It reports false if the scenario ends before crashPoint.
func runWithCrash(t *testing.T, crashPoint int) bool {
	network, store := acptest.NewNetwork(uint64(crashPoint)), acp.NewMemoryStore()
	var mu sync.Mutex
	var journal strings.Builder
	var pointCount int
	var servers sync.WaitGroup
	ctx, stopServers := context.WithCancel(t.Context())
	var runServer func(listener acp.Listener, clockOffset time.Duration)
	runServer = func(listener acp.Listener, clockOffset time.Duration) {
		alive, kill := context.WithCancelCause(ctx)
		defer kill(nil)
		server := (&scenario{store, clockOffset, func(line string) error {
			mu.Lock()
			defer mu.Unlock()
			if alive.Err() == nil || strings.HasPrefix(line, "commit") {
				journal.WriteString(line + "\n")
			}
			return context.Cause(alive)
		}, func(bool, []acp.Write) error {
			mu.Lock()
			defer mu.Unlock()
			if pointCount++; pointCount == crashPoint {
				kill(errDead)
				listener.Close()
			}
			return context.Cause(alive)
		}}).newServer(acptest.Principal)
		defer server.Close()
		servers.Go(func() { _ = server.Serve(listener) })
		if <-alive.Done(); errors.Is(context.Cause(alive), errDead) {
			servers.Go(func() { runServer(network.Listen(acptest.Agent), time.Minute) })
		}
	}
	listener := network.Listen(acptest.Agent)
	servers.Go(func() { runServer(listener, 0) })
	defer servers.Wait()
	defer stopServers()

	runPrincipal(t, network.Binding(acptest.Principal), acptest.Address)
	mu.Lock()
	defer mu.Unlock()
	checkJournal(t, journal.String())
	return pointCount >= crashPoint
}

// The workers try the crash points in order. They run in real time, since Eino's finalizers close channels outside a synctest bubble.
func TestCrashAtEveryCommit(t *testing.T) {
	t.Parallel()
	const workerCount, minCrashCount = 8, 30
	var nextPoint, crashCount atomic.Int64
	var workers sync.WaitGroup
	for range workerCount {
		workers.Go(func() {
			for hasCrashed := true; hasCrashed; {
				crashPoint := int(nextPoint.Add(1))
				hasCrashed = false
				t.Run(fmt.Sprint(crashPoint), func(t *testing.T) {
					if hasCrashed = runWithCrash(t, crashPoint); hasCrashed {
						crashCount.Add(1)
					}
				})
			}
		})
	}
	workers.Wait()
	assert.GreaterOrEqual(t, crashCount.Load(), int64(minCrashCount))
	t.Log(crashCount.Load(), "crashes")
}

// killVariable makes the test binary a server. If its value is "before" or "after", the server kills itself at that side of the refund's commit.
const killVariable = "EINO_TEST_KILL"

func TestMain(m *testing.M) {
	if killPoint, isServer := os.LookupEnv(killVariable); isServer {
		log.Fatal(runServerProcess(killPoint, os.Args[1], os.Args[2], acp.Identity(os.Args[3])))
	}
	os.Exit(m.Run())
}

func runServerProcess(killPoint, directory, listen string, principal acp.Identity) error {
	key := requireValue(auth.LoadOrCreate(filepath.Join(directory, "agent.key")))
	journal := requireValue(os.OpenFile(filepath.Join(directory, "journal"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600))
	var refundStep atomic.Pointer[string]
	s := &scenario{Store: requireValue(sqlite.Open(filepath.Join(directory, "agent.db")))}
	if killPoint == "" {
		s.clockOffset = time.Minute
	}
	s.writeJournal = func(line string) error {
		if fields := strings.Fields(line); fields[0] == "call" && fields[2] == "refund" {
			refundStep.Store(&fields[1])
		}
		_, err := journal.WriteString(line + "\n")
		return err
	}
	s.atCrashPoint = func(isAfterCommit bool, writes []acp.Write) error {
		if step := refundStep.Load(); step != nil && killPoint != "" && isAfterCommit == (killPoint == "after") {
			for _, write := range writes {
				if slices.ContainsFunc(write.Items, func(item acp.Item) bool { return strings.Contains(item.Key, *step) }) {
					_ = requireValue(os.FindProcess(os.Getpid())).Kill()
					select {}
				}
			}
		}
		return nil
	}
	server, listener := s.newServer(principal), requireValue(webtransport.Listen(listen, key.TLS()))
	fmt.Println(listener.Address("/support"))
	return server.Serve(listener)
}

// findRestartAddress returns a free address below the ephemeral ports, so that no client takes it while the server is down.
func findRestartAddress(t *testing.T) string {
	for range 100 {
		if conn, err := net.ListenPacket("udp", fmt.Sprint("127.0.0.1:", 10000+rand.IntN(10000))); err == nil {
			defer conn.Close()
			return conn.LocalAddr().String()
		}
	}
	t.Fatal("no free UDP port in 100 attempts")
	return ""
}

func TestKillOfTheServerProcess(t *testing.T) {
	t.Parallel()
	for killPoint, expectedRefundCount := range map[string]int{"before": 2, "after": 1} {
		t.Run(killPoint, func(t *testing.T) {
			t.Parallel()
			directory, listen, key := t.TempDir(), findRestartAddress(t), auth.Generate()
			var restart sync.WaitGroup
			defer restart.Wait()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			newCommand := func(killPoint string) *exec.Cmd {
				command := exec.CommandContext(ctx, os.Args[0], directory, listen, string(key.Identity()))
				command.Env, command.Stderr = append(os.Environ(), killVariable+"="+killPoint), os.Stderr
				return command
			}
			first := newCommand(killPoint)
			stdout := requireValue(first.StdoutPipe())
			require.NoError(t, first.Start())
			address, err := bufio.NewReader(stdout).ReadString('\n')
			restart.Go(func() {
				_ = first.Wait()
				if assert.NoError(t, ctx.Err(), "the server did not reach the kill point") {
					_ = newCommand("").Run()
				}
			})
			require.NoError(t, err)
			runPrincipal(t, webtransport.New(key.TLS()), strings.TrimSpace(address))
			counts := checkJournal(t, string(requireValue(os.ReadFile(filepath.Join(directory, "journal")))))
			assert.Equal(t, expectedRefundCount, counts["refund"])
		})
	}
}
