//go:build unix

package store_test

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/websocket"
)

func TestFirstReleaseContinuesAndVerifiesAFork(t *testing.T) {
	t.Parallel()
	binary, home, store, key := buildFirstRelease(t), t.TempDir(), acp.NewMemoryStore(), auth.Generate()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	runCommand := func(args ...string) string {
		cmd := exec.CommandContext(ctx, binary, args...)
		cmd.Env = append(os.Environ(), "ACP_HOME="+home)
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, string(output))
		return string(output)
	}
	ln, err := websocket.Listen("127.0.0.1:0", key.TLS())
	require.NoError(t, err)
	server, err := acp.NewServer(acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
		return turn.ReplyWith(acp.Text(strings.ToUpper(string(turn.Input.Body))))
	}), &acp.ServerOptions{Store: store, Signatures: key.Signatures(), CheckpointEvery: 3, Authorize: func(context.Context, acp.Request) error { return nil }})
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	go func() { _ = server.Serve(ln) }()
	ask := []string{"ask", "--binding", "websocket", "--sign", ln.Address("/").String()}

	runCommand(append(ask, "first")...)
	source := listHeads(t, store)[0].ID
	runCommand(append(ask, "--dialog", source.String(), "second")...)
	fork, err := server.Dialog(source).Fork(ctx, acp.NewADID(), 4) // past a checkpoint, with an open turn
	require.NoError(t, err)
	require.Contains(t, runCommand(append(ask, "--dialog", fork.ID().String(), "edited")...), "EDITED")

	var transcript bytes.Buffer
	require.NoError(t, acp.WriteTranscript(ctx, &transcript, store, fork.ID()))
	require.Contains(t, transcript.String(), "forked")
	path := filepath.Join(home, "fork.acp")
	require.NoError(t, os.WriteFile(path, transcript.Bytes(), 0o600))
	runCommand("verify", path)
}
