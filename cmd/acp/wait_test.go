//go:build unix

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestAskAnswersCancelsAndRetriesRuns(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	first := h.start(nil, "ask", s.address, "ask")
	assert.Contains(t, first.succeeds(), "[wait 1:city]\nWhich city?\x1b[2J\n[wait 1:seats]\nHow many seats?\n")
	assert.Contains(t, first.stderr.String(), "\nwait 1:city\nwait 1:seats\n")
	dialog := first.dialog()
	inDialog := func(args ...string) []string { return append([]string{"ask", "--dialog", dialog, s.address}, args...) }
	assert.Equal(t, jsonWait{ID: "1:seats", ContentType: acp.Text("").ContentType, Question: "How many seats?"}, h.log(dialog)[1].Waits[1])

	result := h.start(nil, "answer", "--result", dialog)
	assert.Contains(t, h.run(inDialog("--answer", "1:seats", "many")...), "The last answer could not be used")
	assert.NotContains(t, h.run(inDialog("--answer", "1:seats", "2")...), "seats")
	assert.Contains(t, h.fails(1, inDialog("--answer", "1:seats", "3")...), "is not open")
	assert.Contains(t, h.fails(1, inDialog("--answer", "1:town", "Porto")...), `the log has no wait "1:town"`)
	for range 2 {
		assert.Equal(t, `Thanks: ["Porto", 2]`, h.run(inDialog("--key", "city", "--answer", "1:city", "Porto")...))
	}
	assert.Equal(t, `Thanks: ["Porto", 2]`, result.succeeds())
	assert.Contains(t, h.run("log", dialog), "(settles \"1:city\")\n    Porto\n")

	waiting := h.start(nil, "ask", "--result", s.address, "payment")
	dialog = waiting.dialog()
	waiting.await(&waiting.stderr, "waiting for the result of run 1")
	assert.Empty(t, h.run(inDialog("--cancel", "1")...))
	assert.Equal(t, 1, waiting.wait())

	flaky := h.start(nil, "ask", s.address, "flaky open")
	assert.Equal(t, "2", flaky.await(&flaky.stderr, `the shop is closed\nTo retry: .* --retry (\d+) `))
	dialog = flaky.dialog()
	h.file("open", nil)
	assert.Contains(t, h.fails(1, inDialog("--retry", "1")...), "no abort entry at Sequence 1")
	assert.Equal(t, "done", h.run(inDialog("--retry", "2")...))
	assert.Len(t, h.readLines("charges"), 1)

	assert.Contains(t, h.fails(2, "ask", "--retry", "2", s.address), "--retry needs --dialog")
	assert.Contains(t, h.fails(2, inDialog("--answer", "", "yes")...), "--answer must not be empty")
	assert.Contains(t, h.fails(2, inDialog("--cancel", "1", "text")...), "--cancel takes no TEXT")
}

func TestChatAnswersCancelsAndRetriesRuns(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	c := h.console("chat", s.address)
	c.after(`you> $`, "ask\r")
	c.after(`\[wait 1\]\r\nWhich city\?\\x1b\[2J.*\[wait 2\].*your next line answers wait 1.*you> $`, "/say echo aside\r")
	c.after(`agent> aside.*your next line answers wait 1.*you> $`, "Porto\r")
	c.after(`your next line answers wait 2.*you> $`, "/answer 1 Faro\r")
	c.after(`wait 1 is not open.*you> $`, "2\r")
	c.after(`Thanks: \["Porto", 2\].*you> $`, "payment\r")
	c.after(`\[wait 3: payment, not for you to answer\].*you> $`, "/answer 3 paid\r")
	c.after(`takes no answer.*you> $`, "/cancel 3\r")
	c.after(`\[stopped: .*you> $`, "/waits\r")
	c.after(`no wait is open.*you> $`, "flaky open\r")
	c.await(&c.stdout, `(?s)the shop is closed.*/retry continues`)
	h.file("open", nil)
	c.after(`/retry continues.*you> $`, "/retry\r")
	c.after(`agent> done.*you> $`, "\x04")
	assert.NotContains(t, c.succeeds(), "\x1b[2J")

	log := h.console("log", c.dialog())
	log.await(&log.stdout, `(?s)Which city\?\\x1b\[2J.*done`)
	assert.NotContains(t, log.succeeds(), "\x1b")

	// A line that was written before a question does not answer it. The waits are older than the entries that a chat opens with.
	ahead := h.start(strings.NewReader("ask\n"+strings.Repeat("echo a\n", recentEntries/2)), "chat", s.address)
	assert.Equal(t, recentEntries/2, strings.Count(ahead.succeeds(), "agent> a\n"))
	later := h.start(strings.NewReader("/answer 2 4\n/answer 1 Faro\n"), "chat", "--dialog", ahead.dialog(), s.address)
	assert.Contains(t, later.succeeds(), `Thanks: ["Faro", 4]`)
}

func TestDiscardedStreamAndStreamThatBecomesTheReply(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serveWorker(testWorker)
	chat := h.start(strings.NewReader("streams go\n"), "chat", s.address)
	chat.await(&chat.stdout, "wrong")
	h.file("go", nil)
	chat.await(&chat.stdout, "discarded")
	h.file("go-2", nil)
	chat.await(&chat.stdout, "right")
	chat.await(&chat.stdout, "thinking")
	h.file("go-3", nil)
	// The two streams are independent, so they may arrive in either order.
	assert.Regexp(t, `^agent> wrong\n\[discarded: "wrong"\]\n(reasoning> thinking\nagent> right|agent> right\nreasoning> thinking)\n$`, chat.succeeds())
	assert.Equal(t, "right", h.run("ask", s.address, "streams go"))
}

func TestQueuedTurnIsShown(t *testing.T) {
	t.Parallel()
	h, g := newHome(t), newGate(t)
	s := h.serve("--turns", "1", "--", "sh", "-c", "printf 'got '; "+g.wait()+"cat")
	running := h.start(nil, "ask", s.address, "one")
	running.await(&running.stdout, "got ")
	ask, chat := h.start(nil, "ask", s.address, "two"), h.start(strings.NewReader("three\n"), "chat", s.address)
	ask.await(&ask.stderr, turnQueuedNotice)
	chat.await(&chat.stderr, turnQueuedNotice)
	g.open()
	require.Equal(t, "got one", running.succeeds())
	assert.NotContains(t, running.stderr.String(), turnQueuedNotice)
	assert.Equal(t, "got two", ask.succeeds())
	assert.Equal(t, "agent> got three\n", chat.succeeds())
}
