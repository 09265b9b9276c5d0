//go:build unix

package main

import (
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPipedDataFollowsTheText(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", `cat; for file in "$ACP_ATTACHMENTS"/*; do [ ! -e "$file" ] || { printf ' attached '; cat "$file"; }; done`)
	askWithFile := func(data string, flags ...string) *process {
		file, err := os.Open(newHome(t).file("stdin", []byte(data)))
		require.NoError(t, err)
		defer file.Close()
		return h.start(file, append([]string{"ask", s.address, "review"}, flags...)...)
	}
	assert.Equal(t, "review\n\n+added\n", h.start(strings.NewReader("+added\n"), "ask", s.address, "review").succeeds())
	assert.Equal(t, "review", askWithFile("").succeeds())
	assert.Equal(t, "review\n\né", askWithFile("\xff\xfe\xe9\x00").succeeds(), "UTF-16")
	assert.Equal(t, "review", askWithFile("unread", "--stdin=never").succeeds())
	assert.Equal(t, "review attached \x00data", askWithFile("\x00data", "--attach", "/dev/stdin").succeeds())

	binary := askWithFile("\x89PNG\x00")
	assert.Equal(t, exitFailure, binary.wait())
	assert.Contains(t, binary.stderr.String(), "not UTF-8 text")
}

func TestIdlePipeDoesNotBlock(t *testing.T) {
	t.Parallel()
	h, g := newHome(t), newGate(t)
	s := h.serve("--", "sh", "-c", `cat; `+g.wait())
	askWithPipe := func(flags ...string) (*process, *os.File) {
		r, w, err := os.Pipe()
		require.NoError(t, err)
		defer r.Close()
		t.Cleanup(func() { w.Close() })
		return h.start(r, append([]string{"ask", s.address, "text"}, flags...)...), w
	}
	waiting, waitingPipe := askWithPipe("--stdin=always")
	idle, _ := askWithPipe()
	late, latePipe := askWithPipe()
	late.await(&late.stdout, "text")
	for _, w := range []*os.File{latePipe, waitingPipe} {
		_, err := io.WriteString(w, "data")
		require.NoError(t, errors.Join(err, w.Close()))
	}
	waiting.await(&waiting.stdout, "text")
	g.open()

	assert.Equal(t, "text", idle.succeeds())
	assert.Contains(t, idle.stderr.String(), "only TEXT is sent")
	assert.Equal(t, "text\n\ndata", waiting.succeeds())
	assert.Equal(t, exitFailure, late.wait())
	assert.Contains(t, late.stderr.String(), "the agent did not get the data on standard input")
}

func TestChatDecodesPipedLines(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "cat")
	for _, input := range []string{"é\nb", "é\rb\r", "\ufeffé\r\nb\r\n", "\xff\xfe\xe9\x00\r\x00\n\x00b\x00\r\x00\n\x00"} {
		assert.Equal(t, "agent> é\nagent> b\n", h.start(strings.NewReader(input), "chat", s.address).succeeds(), "%q", input)
	}
	latin1 := h.start(strings.NewReader("caf\xe9\n"), "chat", s.address)
	assert.Equal(t, exitFailure, latin1.wait())
	assert.Contains(t, latin1.stderr.String(), "not UTF-8 text")
}
