//go:build unix

package main

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

func TestProgramEnvironment(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "sh", "-c", `echo $ACP_DIALOG $ACP_FROM $ACP_SEQUENCE $PYTHONUNBUFFERED "$1"; cat "$ACP_HISTORY"`, "sh", "$HOME; --listen")
	answer, dialog := alice.ask(s.address, "hello")
	first, _, _ := strings.Cut(agent.run("log", "--format", "json", dialog), "\n")
	assert.Equal(t, fmt.Sprintf("%s %s 1 1 $HOME; --listen\n%s\n", dialog, alice.id(), first), answer)
}

func TestLongHistoryIsExtended(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", `echo $ACP_HISTORY $(cksum < "$ACP_HISTORY"); [ "$(cat)" != modify ] || echo junk >> "$ACP_HISTORY"`)
	answer, dialog := h.ask(s.address, "secret "+strings.Repeat("x", minKeptHistorySize))
	file := strings.Fields(answer)[0]
	for _, text := range []string{"second", "modify", "fourth"} {
		answer, _ = h.ask("--dialog", dialog, s.address, text)
		lines := strings.SplitAfter(h.run("log", "--format", "json", dialog), "\n")
		cksum := exec.Command("cksum")
		cksum.Stdin = strings.NewReader(strings.Join(lines[:len(lines)-2], ""))
		sum, err := cksum.Output()
		require.NoError(t, err)
		assert.Equal(t, strings.Fields(string(sum)), strings.Fields(answer)[1:], text)
		assert.Equal(t, text != "fourth", strings.Fields(answer)[0] == file, "only a modified file is written again")
	}
	require.True(t, h.containsText("secret"))
	h.run("rm", dialog)
	assert.False(t, h.containsText("secret"))
}

func TestFailingProgramAbortsTheTurn(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", `printf half; echo private >&2; exit 3`)
	p := h.start(nil, "ask", s.address, "go")
	assert.Equal(t, 1, p.wait())
	assert.Equal(t, "half", p.stdout.String())
	assert.Contains(t, p.stderr.String(), "exit status 3")
	assert.NotContains(t, p.stderr.String(), "private")
	assert.Contains(t, s.stderr.String(), "private")
	assert.Contains(t, h.run("log", p.dialog()), "half\n    [stopped: the program failed: exit status 3]")
	assert.Contains(t, h.fails(1, "serve", "--listen", "127.0.0.1:0", "--", "echo hello"), "without a shell")
	assert.Contains(t, h.fails(1, "serve", "--listen", strings.Split(s.address, "/")[2], "--", "cat"), "in use")
}

// sigtermIgnoringScript prints the process ID of a grandchild that ignores SIGTERM, and waits.
const sigtermIgnoringScript = `(trap "" TERM; exec sleep 600) & echo "child $!"; wait`

func isRunning(pid string) bool {
	if stat, err := os.ReadFile("/proc/" + pid + "/stat"); err == nil {
		return !strings.Contains(string(stat), ") Z") // a container may have no process that reaps it
	}
	return exec.Command("sh", "-c", "kill -0 "+pid).Run() == nil
}

func requireGone(t *testing.T, pid string) {
	t.Helper()
	waitUntil(t, "process "+pid+" ends", func() bool { return !isRunning(pid) })
}

func TestDeletionOnTheServerLeavesNoHistoryFile(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--", "true")
	turnFiles := &home{t: t, dir: agent.path("server-turns")}
	input := "secret " + strings.Repeat("x", minKeptHistorySize)

	_, dialog := alice.ask(s.address, input)
	require.True(t, turnFiles.containsText("secret"))
	agent.run("rm", dialog)
	assert.False(t, turnFiles.containsText("secret"))
}

func TestDeletionOnAnotherMachineLeavesNoHistoryFile(t *testing.T) {
	t.Parallel()
	database := pgtest.URL(t)
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--store", database, "--", "true")
	_, dialog := alice.ask(s.address, "secret "+strings.Repeat("x", minKeptHistorySize))
	require.True(t, agent.containsText("secret"))
	newHome(t).run("rm", "--store", database, dialog)
	waitUntil(t, "the history file is removed", func() bool { return !agent.containsText("secret") })
}

func TestProgramThatCannotStartAbortsTheTurn(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	file := h.file("program", []byte("no interpreter line"))
	require.NoError(t, os.Chmod(file, 0o700))
	s := h.serve("--", file)
	assert.Contains(t, h.fails(exitFailure, "ask", s.address, "go"), "the agent failed")
	s.await(&s.stderr, "exec format error")
}

func TestKilledServerLeavesNothing(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--", "sh", "-c", sigtermIgnoringScript)
	p := alice.start(nil, "ask", s.address, "secret")
	child := p.await(&p.stdout, `child (\d+)\n`)
	require.True(t, agent.containsText("secret"))
	s.kill()
	requireGone(t, child)
	waitUntil(t, "the turn's files go", func() bool { return !agent.containsText("secret") })
}

func TestChildEndsWithItsProgram(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", `sleep 600 & printf $!`)
	child, _ := h.ask(s.address, "go")
	require.Regexp(t, `^\d+$`, child)
	requireGone(t, child)
}

func TestEndlessReplyIsCutOff(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	p := h.start(nil, "ask", "--binding", "websocket", h.serve("--", "yes").address, "go")
	assert.Equal(t, 1, p.wait())
	assert.Contains(t, p.stderr.String(), "the reply was refused")
}

func TestShutdown(t *testing.T) {
	t.Parallel()
	t.Run("lets a turn finish", func(t *testing.T) {
		t.Parallel()
		h, g := newHome(t), newGate(t)
		s := h.serve("--", "sh", "-c", "printf 'so far '; "+g.wait()+"cat")
		p := h.start(nil, "ask", s.address, "so good")
		p.await(&p.stdout, "so far ")
		s.signal(syscall.SIGTERM)
		s.await(&s.stderr, "waiting up to")
		g.open()
		assert.Equal(t, s.address+"\n", s.succeeds())
		assert.Equal(t, "so far so good", p.succeeds())
	})
	t.Run("aborts none when the program gets SIGTERM too", func(t *testing.T) {
		t.Parallel()
		h := newHome(t)
		s := h.serve("--grace", "500ms", "--", "sh", "-c", "echo $$; exec sleep 600")
		p := h.start(nil, "ask", s.address, "go")
		pid, err := strconv.Atoi(p.await(&p.stdout, `(\d+)\n`))
		require.NoError(t, err)
		p.kill()
		require.NoError(t, syscall.Kill(pid, syscall.SIGTERM))
		s.signal(syscall.SIGTERM)
		s.succeeds()
		assert.Equal(t, "again\n", h.run("answer", p.dialog(), h.serve("--", "echo", "again").address))
	})
	t.Run("aborts none", func(t *testing.T) {
		t.Parallel()
		h := newHome(t)
		s := h.serve("--grace", "10ms", "--", "sh", "-c", sigtermIgnoringScript)
		p := h.start(nil, "ask", s.address, "go")
		child := p.await(&p.stdout, `child (\d+)\n`)
		p.signal(os.Interrupt)
		assert.Equal(t, 1, p.wait())
		s.signal(syscall.SIGTERM)
		s.succeeds()
		requireGone(t, child)
		s = h.serve("--", "sh", "-c", "echo attempt $ACP_ATTEMPT")
		assert.Equal(t, "attempt 2\n", h.run("answer", p.dialog(), s.address))
	})
}

func TestPostgres(t *testing.T) {
	t.Parallel()
	database := pgtest.URL(t)
	alice, agent, allow := pair(t)
	one, two := agent.serve(allow, "--store", database, "--", "cat"), agent.serve(allow, "--store", database, "--", "cat")
	_, dialog := alice.ask(one.address, "one")
	one.kill()
	alice.ask("--dialog", dialog, two.address, "two")
	assert.Equal(t, alice.run("log", dialog), agent.run("log", "--store", database, dialog))
	assert.Equal(t, []string{"one", "two"}, bodies(alice.log(dialog), acp.Output))
	assert.NoFileExists(t, agent.path("server.db"))

	wrong, err := url.Parse(database)
	require.NoError(t, err)
	wrong.User, wrong.Path = url.UserPassword(wrong.User.Username(), "hunter2"), "/missing"
	assert.NotContains(t, agent.fails(1, "serve", "--store", wrong.String(), "--", "cat"), "hunter2")
}

func TestPasswordIsInNoError(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	const bad = "postgres://me:hunter2@127.0.0.1:bad/db?password=hunter2"
	assert.NotContains(t, h.fails(1, "serve", "--store", bad, "--", "cat"), "hunter2")
	assert.NotContains(t, h.fails(2, "serve", "--store", "my"+bad, "--", "cat"), "hunter2")
	assert.NotContains(t, h.fails(1, "serve", bad, "--", "cat"), "hunter2")
	assert.NotContains(t, h.fails(2, "ls", bad), "hunter2")
}

func TestAttachmentNamesAreSafe(t *testing.T) {
	dir := t.TempDir()
	for name, expected := range map[string]string{
		"Résumé 2.pdf": "Résumé 2.pdf", "../../identity.key": "_.._identity.key", `..\x`: "_x", "-rf": "rf",
		"..": "attachment", "": "attachment", "a\nb\x1b": "a_b_", "a\u202egpj.exe": "a_gpj.exe",
		"A" + strings.Repeat("é", 200) + ".md":     "A" + strings.Repeat("é", 125) + ".md",
		strings.Repeat("e\u0301", 100) + ".tar.gz": strings.Repeat("e\u0301", 82) + ".tar.gz",
	} {
		assert.Equal(t, dir+"/"+expected, findFreePath(dir, name))
	}
}

func TestOrdinaryAttachmentNamesAreKept(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"9.41\u202fAM.png", "a\u00a0b.pdf", "会\u3000議.txt", "نامه\u200cها.txt", "👩\u200d💻.md", strings.Repeat("x", 251) + ".pdf"} {
		require.Equal(t, dir+"/"+name, findFreePath(dir, name))
		require.NoError(t, os.WriteFile(dir+"/"+name, nil, 0o600))
		assert.NoError(t, os.WriteFile(findFreePath(dir, name), nil, 0o600), "the second name fits too")
	}
}
