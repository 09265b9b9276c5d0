package main

import (
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// toolScript prints its process ID, ignores SIGTERM, and sleeps.
const toolScript = `sh -c 'trap "" TERM; echo "child $$"; exec sleep 100 >/dev/null 2>&1'`

func TestEveryDescendantStops(t *testing.T) {
	t.Parallel()
	const script = "timeout 100 " + toolScript + " & setsid -w " + toolScript + " & (env -i setsid " + toolScript + " &); wait"
	for name, stop := range map[string]func(chat *process, server *served){
		"cancel":        func(chat *process, _ *served) { chat.signal(os.Interrupt) },
		"server killed": func(_ *process, server *served) { server.signal(os.Kill) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHome(t)
			s := h.serve("--", "sh", "-c", script)
			chat := h.start(strings.NewReader("go\n"), "chat", s.address)
			output := chat.await(&chat.stdout, `(?:child \d+\n){3}`)
			stop(chat, s)
			for line := range strings.Lines(output) {
				requireGone(t, strings.Fields(line)[1])
			}
		})
	}
}

func TestDaemonOutlivesOnlyASuccessfulProgram(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", "(setsid "+toolScript+" &) | head -1; exit $(cat)")
	failed := h.start(nil, "ask", s.address, "3")
	requireGone(t, failed.await(&failed.stdout, `child (\d+)\n`))

	answer, _ := h.ask(s.address, "0")
	daemon := strings.Fields(answer)[1]
	require.True(t, isRunning(daemon))
	pid, err := strconv.Atoi(daemon)
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
}
