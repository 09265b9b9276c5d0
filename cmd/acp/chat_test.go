//go:build unix

package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
)

// A console is a command on a terminal.
type console struct {
	*process
	keys io.Writer
}

func (h *home) console(args ...string) console {
	person, tty, err := pty.Open()
	require.NoError(h.t, err)
	defer tty.Close()
	h.t.Cleanup(func() { person.Close() })
	cmd := h.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Env = tty, tty, append(cmd.Env, "NO_COLOR=1")
	p := h.launch(cmd)
	p.draining = true
	go io.Copy(&p.stdout, person) //nolint:errcheck // it ends with the terminal
	return console{p, person}
}

// after waits for a pattern on the screen, and then types.
func (c console) after(pattern, keys string) {
	c.t.Helper()
	c.await(&c.stdout, "(?s)"+pattern)
	_, err := io.WriteString(c.keys, keys)
	require.NoError(c.t, err)
}

func TestChatOnATerminal(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", `text=$(cat); [ "$text" = slow ] || exec printf '\033[2J%s.' "$text"; `+sigtermIgnoringScript)
	c := h.console("chat", s.address)
	c.after(`you> $`, "mistake\x03hellp\x7fo\r")
	c.after(`agent> \\x1b\[2Jhello\..*you> $`, "slow\r")
	child := c.await(&c.stdout, `agent> child (\d+)\r`)
	c.after(`child`, "\x03")
	requireGone(t, child)
	c.after(`\[stopped: .*you> $`, "\x1b[200~two\rlines\x1b[201~\r")
	c.after(`two\r\nlines\..*you> $`, "\x04")
	assert.NotContains(t, c.succeeds(), "\x1b[2J")
	assert.Equal(t, []string{"hello", "slow", "two\nlines"}, bodies(h.log(c.dialog()), acp.Input))

	resumeFlags := h.console("chat", "--dialog", c.dialog(), s.address)
	resumeFlags.after(`you> slow\r\nagent> child \d+\r\n\[stopped: .*lines\..*you> $`, "\x03")
	resumeFlags.succeeds()

	for _, args := range [][]string{{"ask", s.address, "hello"}, {"log", c.dialog()}} {
		shown := h.console(args...)
		shown.await(&shown.stdout, `\\x1b\[2Jhello\.\r\n`)
		assert.NotContains(t, shown.succeeds(), "\x1b")
	}
}

func TestChatAnswersOnlyTheQuestionThatWasShown(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	address := h.host(func(ctx context.Context, t *acp.Turn) error {
		if string(t.Input.Body) == "book" {
			return t.AskPrincipal(acp.Text("Pay 240?"))
		}
		_, bound, err := t.Question(ctx)
		fmt.Fprint(t.Reply("text/plain"), "approved: ", bound)
		return err
	}, auth.Allow(h.key().Identity()), func(ln acp.Listener) acp.Listener { return ln })

	ahead := h.start(strings.NewReader("book\nyes\n"), "chat", address)
	assert.Equal(t, "agent> Pay 240?\nagent> approved: false\n", ahead.succeeds())

	c := h.console("chat", address)
	c.after(`you> $`, "book\r")
	c.after(`Pay 240\?.*you> $`, "yes\r")
	c.after(`approved: true.*you> $`, "\x04")
	c.succeeds()
}

func TestChatCancelsOnSIGINT(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", "printf half; sleep 600")
	p := h.start(strings.NewReader("go\n"), "chat", s.address)
	p.await(&p.stdout, "half")
	p.signal(os.Interrupt)
	assert.Regexp(t, `^agent> half\n\[stopped: .*\]\n$`, p.succeeds())
}

func TestWrapperBreaksBetweenWords(t *testing.T) {
	var out strings.Builder
	w := wrapper{w: &out, columns: func() int { return 10 }}
	for _, piece := range []string{"\x1b[1ma>\x1b[0m 世界 thr", "ee\n0123456789ab"} {
		_, err := io.WriteString(&w, piece)
		require.NoError(t, err)
	}
	assert.Equal(t, "\x1b[1ma>\x1b[0m 世界 t\x1b[9G\x1b[K\nthree\n012345678\n9ab", out.String())
}

func TestWrapperMeasuresGraphemeClusters(t *testing.T) {
	for _, cluster := range []string{"👩\u200d💻", "👍🏽", "🇵🇹", "❤\ufe0f", "\u1112\u1161\u11ab"} {
		var out strings.Builder
		w := wrapper{w: &out, columns: func() int { return 9 }}
		for _, r := range strings.Repeat(cluster, 5) {
			_, err := io.WriteString(&w, string(r))
			require.NoError(t, err)
		}
		assert.Equal(t, strings.Repeat(cluster, 4)+"\n"+cluster, out.String())
	}
}

func TestTextThatEndsInsideACharacterIsShown(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", `printf '日本\350\252'; exit $(cat)`)
	for exitCode, expected := range map[string]string{"0": "agent> 日本\n", "1": "agent> 日本\n[stopped: the program failed: exit status 1]\n"} {
		chat := h.start(strings.NewReader(exitCode), "chat", s.address)
		assert.Equal(t, expected, chat.succeeds())
		assert.Contains(t, h.run("chat", "--dialog", chat.dialog(), s.address), expected)
		assert.Contains(t, h.run("log", chat.dialog()), "    日本\n")
		assert.Contains(t, h.run("log", "--format", "json", chat.dialog()), "日本")
	}
}

// Earlier servers stored an abort's text as it was cut.
func TestAbortCutInsideACharacterIsShown(t *testing.T) {
	e := acp.Entry{Type: acp.Abort, Target: 1, ContentType: `application/acp-abort`, Body: []byte("Target-Seq: 1\nReason: the program failed: exit status 1\nContent-Type: text/plain\n\n日本\xe8\xaa")}
	assert.Equal(t, "日本\n[stopped: the program failed: exit status 1]", formatEntryBody(e))
	var line strings.Builder
	require.NoError(t, writeEntryJSON(&line, e))
	assert.Contains(t, line.String(), `"text":"日本"`)
}

func TestVoidQuestionIsShownAsSuch(t *testing.T) {
	t.Parallel()
	h, started, queued := newHome(t), make(chan struct{}), make(chan struct{})
	address := h.host(func(_ context.Context, t *acp.Turn) error {
		if string(t.Input.Body) != "book" {
			return nil
		}
		close(started)
		<-queued
		return t.AskPrincipal(acp.Text("Pay 240?"))
	}, auth.Allow(h.key().Identity()), func(ln acp.Listener) acp.Listener { return ln })
	first := h.start(nil, "ask", address, "book")
	<-started
	second := h.start(nil, "ask", "--dialog", first.dialog(), address, "wait")
	waitUntil(t, "the second input is in the log", func() bool { return len(h.log(first.dialog())) == 2 })
	close(queued)
	second.succeeds()

	assert.Equal(t, "Pay 240?", first.succeeds())
	assert.Contains(t, first.stderr.String(), "that question is void")
	assert.NotContains(t, first.stderr.String(), "to answer it")
	assert.Contains(t, h.run("log", first.dialog()), " (void question)\n    Pay 240?")
	chat := h.start(nil, "chat", "--dialog", first.dialog(), address)
	chat.succeeds()
	assert.Contains(t, chat.stderr.String(), "that question is void")
	assert.NotContains(t, chat.stderr.String(), "waits for your answer")
}
