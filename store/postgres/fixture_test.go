//go:build unix

package postgres

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/internal/wait"
)

// The test binary is a replica when it is given a store.
func TestMain(m *testing.M) {
	if url := os.Getenv("REPLICA_STORE"); url == "" {
		m.Run()
	} else if err := serve(url); err != nil {
		fmt.Println("failed", err)
		os.Exit(1)
	}
}

// agent takes inputs such as "2s text". It answers "text by NAME" at once, and closes the turn after that long.
func agent(ctx context.Context, t *acp.Turn) error {
	takes, text, _ := strings.Cut(string(t.Input.Body), " ")
	delay, err := time.ParseDuration(takes)
	if err != nil {
		return err
	}
	fmt.Fprintf(t.Reply("text/plain"), "%s by %s", text, os.Getenv("REPLICA_NAME"))
	fmt.Println("began", text, "attempt", t.Attempt)
	wait.For(ctx, delay)
	go func() {
		<-ctx.Done()
		fmt.Println("ended", text, context.Cause(ctx))
	}()
	return nil
}

// nonPublishingStore is a store that loses every notice.
type nonPublishingStore struct{ *Store }

func (nonPublishingStore) Publish([]byte)           {}
func (nonPublishingStore) PublishTo(uint64, []byte) {}

func serve(url string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1) // the test has died
	}()
	key, err := auth.Parse([]byte(os.Getenv("REPLICA_KEY")))
	if err != nil {
		return err
	}
	store, err := Open(ctx, url)
	if err != nil {
		return err
	}
	defer store.Close()
	opts := &acp.ServerOptions{
		Store:     store,
		Authorize: auth.Allow(acp.Identity(os.Getenv("REPLICA_PRINCIPAL"))),
		Logger:    slog.New(slog.NewTextHandler(os.Stdout, nil)),
	}
	if os.Getenv("REPLICA_NAME") == "non-publishing" {
		opts.Store = nonPublishingStore{store}
	}
	srv, err := acp.NewServer(acp.AgentFunc(agent), opts)
	if err != nil {
		return err
	}
	ln, err := webtransport.Listen(os.Getenv("REPLICA_LISTEN"), key.TLS())
	if err != nil {
		return err
	}
	go func() { _ = srv.Serve(ln) }()
	fmt.Println("listening", ln.Addr())
	<-ctx.Done()
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	_ = srv.Shutdown(ctx) // the turns that are left run elsewhere
	return nil
}

// A replicaFixture is the replicas of one agent, and its one principal.
type replicaFixture struct {
	*testing.T
	ctx              context.Context
	url              string
	agent, principal *auth.Key
}

func newReplicaFixture(t *testing.T, url string) *replicaFixture {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute+*chaosTime)
	t.Cleanup(cancel)
	return &replicaFixture{t, ctx, url, auth.Generate(), auth.Generate()}
}

func (f *replicaFixture) getAddress() string {
	return "https://127.0.0.1/agent#" + string(f.agent.Identity())
}

func (f *replicaFixture) waitUntil(what string, cond func() bool) {
	f.Helper()
	for !cond() {
		require.True(f, wait.For(f.ctx, 10*time.Millisecond), "timeout waiting until %s", what)
	}
}

// A replica is a server process. It keeps its port when it starts again.
type replica struct {
	*replicaFixture
	name string
	cmd  *exec.Cmd

	mu     sync.Mutex
	listen string
	lines  []string
}

func (f *replicaFixture) startReplica(name string) *replica {
	r := &replica{replicaFixture: f, name: name, listen: "127.0.0.1:0"}
	f.Cleanup(func() {
		r.stop(syscall.SIGKILL)
		if f.Failed() {
			lines := r.getOutput("")
			f.Logf("output of %s:\n%s", name, strings.Join(lines[max(0, len(lines)-20):], "\n"))
		}
		require.Empty(f, r.getOutput("WARNING: DATA RACE"))
	})
	r.start()
	return r
}

func (r *replica) start() {
	r.cmd = exec.Command(os.Args[0])
	r.cmd.Env = append(os.Environ(), "REPLICA_STORE="+r.url, "REPLICA_NAME="+r.name, "REPLICA_LISTEN="+r.getHost(),
		"REPLICA_KEY="+string(r.agent.PEM()), "REPLICA_PRINCIPAL="+string(r.principal.Identity()))
	_, err := r.cmd.StdinPipe()
	require.NoError(r, err)
	out, err := r.cmd.StdoutPipe()
	require.NoError(r, err)
	r.cmd.Stderr = r.cmd.Stdout
	starts := len(r.getOutput("listening"))
	require.NoError(r, r.cmd.Start())
	go func() {
		for lines := bufio.NewScanner(out); lines.Scan(); {
			r.mu.Lock()
			r.lines = append(r.lines, lines.Text())
			if host, ok := strings.CutPrefix(lines.Text(), "listening "); ok {
				r.listen = host
			}
			r.mu.Unlock()
		}
	}()
	r.waitUntil(r.name+" listens", func() bool {
		require.Empty(r, r.getOutput("failed"))
		return len(r.getOutput("listening")) > starts
	})
}

func (r *replica) signal(s syscall.Signal) { require.NoError(r, r.cmd.Process.Signal(s)) }

func (r *replica) stop(s syscall.Signal) {
	if r.cmd.ProcessState == nil {
		r.signal(s)
		if err := r.cmd.Wait(); s == syscall.SIGTERM {
			require.NoError(r, err)
		}
	}
}

func (r *replica) getHost() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.listen
}

// getOutput returns the lines of its output that have a prefix.
func (r *replica) getOutput(prefix string) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.lines), func(line string) bool { return !strings.HasPrefix(line, prefix) })
}

func (r *replica) waitForOutput(prefix string) {
	r.Helper()
	r.waitUntil(r.name+" prints "+prefix, func() bool { return len(r.getOutput(prefix)) > 0 })
}

// A balancer gives each connection to any replica, dead or alive.
type balancer struct {
	acp.Binding
	replicas []*replica
}

func (b balancer) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	address.URI = "https://" + b.replicas[rand.IntN(len(b.replicas))].getHost() + "/agent"
	return b.Binding.Dial(ctx, address)
}

// newClient returns a new client of the principal, whose connections go to some replicas.
func (f *replicaFixture) newClient(hooks acp.Hooks, replicas ...*replica) *acp.Client {
	binding := balancer{webtransport.New(f.principal.TLS()), replicas}
	client, err := acp.NewClient(binding, &acp.ClientOptions{Store: acp.NewMemoryStore(), Hooks: hooks})
	require.NoError(f, err)
	f.Cleanup(func() { client.Close() })
	return client
}

func (f *replicaFixture) initiate(replicas ...*replica) *acp.Dialog {
	d, err := f.newClient(acp.Hooks{}, replicas...).Initiate(f.ctx, f.getAddress(), nil)
	require.NoError(f, err)
	return d
}

func (f *replicaFixture) resume(id acp.ADID, replicas ...*replica) *acp.Dialog {
	d, err := f.newClient(acp.Hooks{}, replicas...).Resume(f.ctx, f.getAddress(), id)
	require.NoError(f, err)
	return d
}

func (f *replicaFixture) send(d *acp.Dialog, text string) *acp.Outgoing {
	out, err := d.Send(f.ctx, acp.Text(text))
	require.NoError(f, err)
	return out
}

func (f *replicaFixture) waitForAnswer(out *acp.Outgoing) string {
	f.Helper()
	e, err := out.Answer(f.ctx)
	require.NoError(f, err)
	return string(e.Body)
}

// readHistory returns a replica's entries, each as its type and body, without checkpoints.
func (f *replicaFixture) readHistory(d *acp.Dialog) (entries []string) {
	for e, err := range d.History(f.ctx, acp.Range{From: 1, To: 1 << 52}) {
		require.NoError(f, err)
		if e.Type != acp.System {
			entries = append(entries, fmt.Sprintf("%s: %s", e.Type, e.Body))
		}
	}
	return entries
}

// waitForEvent waits for the first event of a type after a Sequence.
func waitForEvent[E acp.Event](f *replicaFixture, d *acp.Dialog, after uint64) (found E) {
	f.Helper()
	for event, err := range d.Events(f.ctx, after) {
		require.NoError(f, err)
		if found, ok := event.(E); ok {
			return found
		}
	}
	f.Fatal("the dialog ended")
	return found
}
