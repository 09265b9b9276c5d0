//go:build unix

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// requireProgram skips the test without a program, except in CI.
func requireProgram(t testing.TB, name string) {
	if _, err := exec.LookPath(name); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
}

const (
	pythonExample = "../../examples/python"
	testWorker    = "testdata/worker.py"
)

// serveWorker serves a Python worker, whose argument is the home's directory.
func (h *home) serveWorker(script string, flags ...string) *served {
	requireProgram(h.t, "python3")
	h.env = append(h.env, "PYTHONPATH="+pythonExample, "PYTHONDONTWRITEBYTECODE=1")
	return h.serve(append(flags, "--protocol", "jsonl", "--", "python3", script, h.dir)...)
}

// readLines returns the lines that the worker has recorded in a file.
func (h *home) readLines(name string) []string {
	data, _ := os.ReadFile(h.path(name)) // it may not exist yet
	return slices.Collect(strings.Lines(string(data)))
}

// startHeldTurn starts a turn that finishes when the home has a file with that name.
func (s *served) startHeldTurn(name string) *process {
	p := s.home.start(nil, "ask", s.address, "hold "+name)
	p.await(&p.stdout, "holding ")
	return p
}

const heldTurnReply = `holding {"cents": 9223372036854775809, "note": null}`

func TestWorkerRunsTurnsInOneProcess(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	pid, _ := h.ask(s.address, "pid")
	held := s.startHeldTurn("release")

	assert.Equal(t, "日本\u2028\nfile", h.run("ask", "--attach", h.file("notes", []byte("file")), s.address, "echo 日本\u2028\n"))
	assert.Contains(t, h.run("ask", s.address, "refused"), `the state key "two words" is not 1 to 128`)
	failure := h.fails(1, "ask", s.address, "raise")
	assert.Contains(t, failure, "the worker failed")
	assert.NotContains(t, failure, "secret detail")
	s.await(&s.stderr, "secret detail")

	chat := h.start(strings.NewReader("hold never\n"), "chat", s.address)
	chat.await(&chat.stdout, "holding")
	chat.signal(os.Interrupt)
	assert.Contains(t, chat.succeeds(), "[stopped: ")
	waitUntil(t, "the worker cancels its task", func() bool { return len(h.readLines("cancelled")) == 1 })
	assert.Equal(t, pid, h.run("ask", s.address, "pid"))

	s.signal(syscall.SIGTERM) // a running turn finishes within the grace period
	s.await(&s.stderr, "waiting up to")
	h.file("release", nil)
	assert.Equal(t, heldTurnReply, held.succeeds())
	s.succeeds()
	requireGone(t, pid)
}

func TestWorkerHasStateTimersSignalsAndSteering(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	_, dialog := h.ask(s.address, "count a")
	s.restart()
	assert.JSONEq(t, `[["a", "b"], {"text": "b"}, 3]`, h.run("ask", "--dialog", dialog, s.address, "count b"))

	_, dialog = h.ask(s.address, "remind")
	waitUntil(t, "the timer starts a turn", func() bool { return h.run("answer", dialog) == "system" })
	assert.Equal(t, []string{"remind", "role"}, bodies(h.log(dialog), acp.Input))
	assert.Contains(t, h.run("log", dialog), "(started by the server)\n    role\n")
	assert.Equal(t, "awake", h.run("ask", "--result", s.address, "sleep"))

	waits, dialog := h.ask(s.address, "payment")
	assert.Equal(t, "[wait 1:payment, not for you to answer]\n", waits)
	h.ask(s.address, "signal "+dialog)
	assert.Equal(t, "paid", h.run("answer", "--result", "--input", "1", dialog))

	first := h.start(nil, "ask", s.address, "steer")
	waitUntil(t, "the turn runs", func() bool { return len(h.readLines("steering")) == 1 })
	assert.Equal(t, "also this", h.run("ask", "--dialog", first.dialog(), s.address, "this"))
	assert.Equal(t, "also this", first.succeeds())
	assert.Equal(t, "also this", h.run("answer", first.dialog()))
}

func TestWorkerCrashAbortsOnlyTheTurnThatCausesIt(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	held := s.startHeldTurn("release")
	for range 2 {
		assert.Contains(t, h.fails(1, "ask", s.address, "crash"), "the worker crashed repeatedly: exit status 7")
	}
	assert.Equal(t, strings.Repeat("1\n2\n3\n4\n", 2), strings.Join(h.readLines("crashes"), ""))
	h.file("release", nil)
	assert.Equal(t, heldTurnReply, held.succeeds())
	assert.Len(t, h.readLines("charges"), 2, "a stored step does not run again")
	assert.Equal(t, []string{heldTurnReply}, bodies(h.log(held.dialog()), acp.Output))
}

func TestPythonFailureAbortsOnlyItsTurn(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	held := s.startHeldTurn("release")
	assert.Contains(t, h.fails(1, "ask", s.address, "exit"), "the worker failed")

	_, dialog := h.ask(s.address, "group") // Python refuses to parse an integer with more than 4,300 digits
	assert.Contains(t, h.fails(1, "ask", "--dialog", dialog, "--answer", "1:number", s.address, strings.Repeat("9", 5000)), "cannot parse")
	assert.Equal(t, []string{"release 1\n"}, h.readLines("attempts"))

	h.fails(1, "ask", s.address, "exit_subtask") // it stops the event loop, so the held turn runs again
	h.file("release", nil)
	assert.Equal(t, heldTurnReply, held.succeeds())
}

func TestPythonWaitInsideATaskGroupSuspends(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	waits, dialog := h.ask(s.address, "group")
	assert.Contains(t, waits, "Which number?")
	assert.Equal(t, "7", h.run("ask", "--dialog", dialog, "--answer", "1:number", s.address, "7"))
}

func TestTurnWaitsForAWorkerThatCannotStart(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	pid, err := strconv.Atoi(h.run("ask", s.address, "pid"))
	require.NoError(t, err)
	held := s.startHeldTurn("release")
	h.file("broken", nil)
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	waitUntil(t, "four starts fail", func() bool { return len(h.readLines("starts")) >= 4 })
	assert.Contains(t, h.fails(1, append([]string{"serve", "--listen=127.0.0.1:0"}, s.args[1:]...)...), `exit status 3, before it wrote {"type":"ready"}`)
	require.NoError(t, os.Remove(h.path("broken")))
	h.file("release", nil)
	assert.Equal(t, heldTurnReply, held.succeeds())
	assert.Equal(t, []string{"release 1\n", "release 2\n"}, h.readLines("attempts"))
}

func TestMalformedLineFailsOnlyItsTurn(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	assert.Contains(t, h.fails(1, "ask", s.address, "raw Loading..."), "malformed line: it is not valid JSON", "the only turn is the cause")

	held := s.startHeldTurn("release")
	unattributed := h.start(nil, "ask", s.address, "raw names no turn")
	s.await(&s.stderr, "names no turn")
	asks := map[string]*process{}
	for expected, line := range map[string]string{
		"not valid JSON":                        `{"type":"write","turn":"TURN","text":`,
		"invalid UTF-8":                         `{"type":"write","turn":"TURN","text":"BINARY"}`,
		"exceeds 33554432 bytes":                `{"type":"write","turn":"TURN","text":"HUGE"}`,
		`the type "wirte" is unknown`:           `{"type":"wirte","turn":"TURN"}`,
		`"txet" is unknown`:                     `{"type":"write","turn":"TURN","txet":"a"}`,
		`"text" has the wrong JSON type`:        `{"type":"write","turn":"TURN","text":1}`,
		`unknown part type "picture"`:           `{"type":"append","turn":"TURN","parts":[{"type":"picture"}]}`,
		`needs the member "id"`:                 `{"type":"get_state","turn":"TURN","name":"a"}`,
		`the step "a" is not running`:           `{"type":"write","turn":"TURN","step":"a","text":"a"}`,
		"seconds must be between":               `{"type":"schedule","turn":"TURN","name":"a","text":"a","seconds":-1}`,
		"no wait is open":                       `{"type":"end","turn":"TURN","suspend":true}`,
		`ends while the step "open" is running`: `{"type":"begin_step","turn":"TURN","id":0,"name":"open"}` + "\n" + `{"type":"end","turn":"TURN"}`,
	} {
		asks[expected] = h.start(nil, "ask", s.address, "raw "+line)
	}
	for expected, ask := range asks {
		assert.Equal(t, 1, ask.wait())
		assert.Contains(t, ask.stderr.String(), expected)
	}
	assert.Equal(t, "\x00\xff", h.run("ask", s.address, `raw {"type":"end","turn":"TURN","base64":"AP8="}`+"\r"))
	h.file("release", nil)
	assert.Equal(t, heldTurnReply, held.succeeds())
	assert.Equal(t, []string{"release 1\n"}, h.readLines("attempts"))
	assert.False(t, unattributed.ended())
}

func TestInboxRefusesAnUnboundedBacklog(t *testing.T) {
	box := newInbox()
	for range 5 {
		box.put(&workerMessage{Type: "write", cost: maxWorkerLine})
	}
	require.ErrorContains(t, box.take().err, "the unhandled lines exceed")
	assert.Nil(t, box.take())
	assert.Zero(t, box.cost)
}

func TestPythonExample(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(filepath.Join(pythonExample, "agent.py"))
	ask := h.start(nil, "ask", s.address, "Please refund orders 1042 and 1043")
	assert.Contains(t, ask.succeeds(), "Refund order 1043?\n[yes or no: refund_order {\"order_id\":\"1043\"}]\n")
	assert.Contains(t, ask.stderr.String(), `[tool call refund_order {"order_id":"1042"}]`)
	s.restart()

	c := h.console("chat", "--dialog", ask.dialog(), s.address)
	c.after(`\[wait 1\]\r\nRefund order 1042\?.*\[wait 2\].*yes or no answers wait 1.*you> $`, "Hello\r")
	c.after(`Refunds so far: 0\..*you> $`, "/answer 2 no\r")
	c.after(`tool result The call was denied.*yes or no answers wait 1.*you> $`, "yes\r")
	c.after(`tool result \{"order":"1042".*Order 1042 is refunded\.\r\nOrder 1043 is unchanged\..*you> $`, "Hello\r")
	c.after(`Refunds so far: 1\..*you> $`, "\x04")
	c.succeeds()
	log := h.run("log", ask.dialog())
	assert.Equal(t, 2, strings.Count(log, "[tool call"))
	assert.Equal(t, 2, strings.Count(log, "[tool result"))
	assert.Contains(t, h.verifyDialog(ask.dialog()), "entries 1 to ")
}
