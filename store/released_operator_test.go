//go:build unix

package store_test

import (
	"context"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/websocket"
)

func TestFirstReleaseAcceptsOperatorsReply(t *testing.T) {
	t.Parallel()
	binary, key, started := buildFirstRelease(t), auth.Generate(), make(chan *acp.Turn, 1)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	ln, err := websocket.Listen("127.0.0.1:0", key.TLS())
	require.NoError(t, err)
	server, err := acp.NewServer(acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		started <- turn
		<-ctx.Done()
		return nil
	}), &acp.ServerOptions{Store: acp.NewMemoryStore(), Signatures: key.Signatures(), Authorize: func(context.Context, acp.Request) error { return nil }})
	require.NoError(t, err)
	defer server.Close()
	go func() { _ = server.Serve(ln) }()
	go func() {
		turn := <-started
		operator := server.DialogForOperator("ann", turn.ID())
		assert.NoError(t, operator.TakeOver(ctx))
		_, _ = operator.Reply(ctx, turn.Input.Seq, acp.Text("Ann here.")) // the output shows the result
	}()

	cmd := exec.CommandContext(ctx, binary, "ask", "--binding", "websocket", ln.Address("/").String(), "hello")
	cmd.Env = append(os.Environ(), "ACP_HOME="+t.TempDir())
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "Ann here.")
}
