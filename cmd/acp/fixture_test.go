//go:build unix

package main

import (
	"bytes"
	"encoding/json/v2"
	"errors"
	"flag"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/quicnet"
)

// asCommand makes the test binary the command, so that tests run real processes.
const asCommand = "ACP_TEST_AS_COMMAND"

// smallBuffers makes that command's UDP buffers small. The system's own cap on them holds for
// all network namespaces at once, so a test must not lower it.
const smallBuffers = "ACP_TEST_SMALL_BUFFERS"

func listenWithSmallBuffers(addr string) (net.PacketConn, error) {
	conn, err := net.ListenPacket("udp", addr)
	if err != nil {
		return nil, err
	}
	udp := conn.(*net.UDPConn)
	withoutSetters := struct{ net.PacketConn }{udp}
	return withoutSetters, errors.Join(udp.SetReadBuffer(16<<10), udp.SetWriteBuffer(16<<10))
}

// raceOptions make a race fatal. The detector zeroes its records of a large buffer in place, which costs less than mapping them anew.
const raceOptions = "halt_on_error=1 atexit_sleep_ms=0 clear_shadow_mmap_threshold=1073741824"

// raceExitCode is the exit code of a process in which the detector has found a race.
const raceExitCode = 66

// deadline is the timeout of a short operation on a loaded machine.
const deadline = 2 * time.Minute

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		if os.Getenv(smallBuffers) != "" {
			quicnet.ListenPacket = listenWithSmallBuffers
		}
		main()
		return
	}
	_ = flag.Set("test.parallel", "8") // these tests mostly wait for other processes
	os.Exit(m.Run())
}

// A home is one installation of the command.
type home struct {
	t   *testing.T
	dir string
	env []string // of its commands
}

func newHome(t *testing.T) *home { return &home{t: t, dir: t.TempDir()} }

// pair returns the homes of a client and a server, and the flag that lets the first into the second.
func pair(t *testing.T) (client, server *home, allow string) {
	client = newHome(t)
	return client, newHome(t), "--allow=" + client.id()
}

func (h *home) key() *auth.Key {
	key, err := auth.LoadOrCreate(h.path(keyFile))
	require.NoError(h.t, err)
	return key
}

func (h *home) id() string { return h.key().String() }

func (h *home) path(name string) string { return filepath.Join(h.dir, name) }

func (h *home) file(name string, data []byte) string {
	require.NoError(h.t, os.WriteFile(h.path(name), data, 0o600))
	return h.path(name)
}

func (h *home) command(args ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), asCommand+"=1", "ACP_HOME="+h.dir, "GORACE="+raceOptions)
	cmd.Env = append(cmd.Env, h.env...)
	cmd.WaitDelay = deadline / 4
	return cmd
}

// A process is a command that has been started. It is killed when its test ends.
type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr capture
	exited         chan struct{}
	draining       bool // its output may still come after it has exited
}

func (h *home) start(stdin io.Reader, args ...string) *process {
	cmd := h.command(args...)
	cmd.Stdin = stdin
	return h.launch(cmd)
}

func (h *home) launch(cmd *exec.Cmd) *process {
	p := &process{t: h.t, cmd: cmd, exited: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	require.NoError(h.t, cmd.Start())
	go func() {
		assert.NotErrorIs(h.t, cmd.Wait(), exec.ErrWaitDelay, "its output was cut short")
		assert.NotEqual(h.t, raceExitCode, cmd.ProcessState.ExitCode(), "%v has a data race:\n%s", cmd.Args[1:], &p.stderr)
		close(p.exited)
	}()
	h.t.Cleanup(func() {
		p.kill()
		if h.t.Failed() { // the cause may lie in another process than the one that the test waited for
			h.t.Logf("%v: %v\n%s", cmd.Args[1:], cmd.ProcessState, &p.stderr)
		}
	})
	return p
}

// run returns the standard output of a command that must succeed.
func (h *home) run(args ...string) string {
	h.t.Helper()
	return h.start(nil, args...).succeeds()
}

// fails returns the standard error of a command that must exit with a code and no result.
func (h *home) fails(code int, args ...string) string {
	h.t.Helper()
	p := h.start(nil, args...)
	require.Equal(h.t, code, p.wait(), "%v: %s", args, &p.stderr)
	require.Empty(h.t, p.stdout.String())
	return p.stderr.String()
}

func (p *process) wait() (code int) {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(deadline):
		p.signal(syscall.SIGQUIT)
		<-p.exited
		p.t.Fatalf("%v did not end: %s", p.cmd.Args[1:], &p.stderr)
	}
	return p.cmd.ProcessState.ExitCode()
}

func (p *process) succeeds() string {
	p.t.Helper()
	require.Zero(p.t, p.wait(), "%v: %s", p.cmd.Args[1:], &p.stderr)
	return p.stdout.String()
}

func (p *process) signal(s os.Signal) { _ = p.cmd.Process.Signal(s) } // it may have ended

func (p *process) kill() {
	p.signal(os.Kill)
	<-p.exited
}

// await returns the first match of a pattern in an output, or of its group if it has one.
func (p *process) await(output *capture, pattern string) string {
	p.t.Helper()
	re := regexp.MustCompile(pattern)
	for end := time.Now().Add(deadline); ; time.Sleep(2 * time.Millisecond) {
		over := p.ended() && !p.draining || time.Now().After(end)
		if match := re.FindStringSubmatch(output.String()); match != nil {
			return match[len(match)-1]
		}
		if over {
			p.t.Fatalf("%v printed no %q:\n%s\n%s", p.cmd.Args[1:], pattern, &p.stdout, &p.stderr)
		}
	}
}

func (p *process) ended() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

const dialogLine = `(?m)^dialog (\S+)\n`

func (p *process) dialog() string { return p.await(&p.stderr, dialogLine) }

type capture struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (c *capture) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.buf.Write(p)
}

func (c *capture) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.buf.String()
}

// A served is a command that prints an address when it is ready.
type served struct {
	*process
	home    *home
	args    []string
	address string
}

func (h *home) serve(args ...string) *served {
	return h.listen("127.0.0.1:0", append([]string{"serve"}, args...))
}

func (h *home) listen(hostPort string, args []string) *served {
	p := h.start(nil, append([]string{args[0], "--listen", hostPort}, args[1:]...)...)
	return &served{p, h, args, p.await(&p.stdout, `^(.*)\n`)}
}

// restart kills the process, and starts it again on its port.
func (s *served) restart() {
	s.kill()
	*s = *s.home.listen(strings.Split(s.address, "/")[2], s.args)
}

// ask returns an answer, and the dialog that it is in.
func (h *home) ask(args ...string) (answer, dialog string) {
	h.t.Helper()
	p := h.start(nil, append([]string{"ask"}, args...)...)
	return p.succeeds(), p.dialog()
}

func (h *home) log(dialog string) (entries []jsonEntry) {
	h.t.Helper()
	for line := range strings.Lines(h.run("log", "--format", "json", dialog)) {
		var e jsonEntry
		require.NoError(h.t, json.Unmarshal([]byte(line), &e))
		entries = append(entries, e)
	}
	return entries
}

// bodies returns the text of the entries of one type.
func bodies(entries []jsonEntry, t acp.EntryType) (texts []string) {
	for _, e := range entries {
		if e.Type == t && e.Body != nil {
			texts = append(texts, *e.Body)
		}
	}
	return texts
}

// verifyDialog pipes a dialog's transcript into verify.
func (h *home) verifyDialog(dialog string, flags ...string) string {
	h.t.Helper()
	wire := h.run("log", "--format", "wire", dialog)
	return h.start(strings.NewReader(wire), append([]string{"verify", "-"}, flags...)...).succeeds()
}

// containsText reports whether any file in the home has a text in it.
func (h *home) containsText(text string) (found bool) {
	_ = filepath.WalkDir(h.dir, func(path string, _ os.DirEntry, _ error) error {
		data, _ := os.ReadFile(path) // a directory, or a file that has just gone
		found = found || bytes.Contains(data, []byte(text))
		return nil
	})
	return found
}

// A gate holds up a served shell script until the test opens it.
type gate struct{ home *home }

func newGate(t *testing.T) gate { return gate{newHome(t)} }

func (g gate) wait() string { return "until [ -e " + g.home.path("open") + " ]; do sleep 0.02; done; " }
func (g gate) open()        { g.home.file("open", nil) }

func waitUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for end := time.Now().Add(deadline); !done(); time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(end), "timeout: %s", what)
	}
}

// getRoundCount returns how often to repeat a trial: ACP_TEST_ROUNDS, or else a few times.
func getRoundCount(few int) int {
	if n, err := strconv.Atoi(os.Getenv("ACP_TEST_ROUNDS")); err == nil {
		return n
	}
	return few
}
