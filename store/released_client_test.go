//go:build unix

package store_test

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/websocket"
)

func TestFirstReleaseIsRefusedOnlyWhatItCannotVerify(t *testing.T) {
	t.Parallel()
	binary, home, store := buildFirstRelease(t), t.TempDir(), acp.NewMemoryStore()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	ask := func(args ...string) (string, error) {
		cmd := exec.CommandContext(ctx, binary, append([]string{"ask", "--binding", "websocket"}, args...)...)
		cmd.Env = append(os.Environ(), "ACP_HOME="+home)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	serve := func(key *auth.Key, account acp.Account) (address string) {
		ln, err := websocket.Listen("127.0.0.1:0", key.TLS())
		require.NoError(t, err)
		agent := acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
			return turn.ReplyWith(acp.Text(strings.ToUpper(string(turn.Input.Body))))
		})
		server, err := acp.NewServer(agent, &acp.ServerOptions{
			Store: store, Signatures: key.Signatures(), HideDialogs: true,
			Authorize:      func(context.Context, acp.Request) error { return nil },
			ResolveAccount: func(context.Context, acp.Request) (acp.Account, error) { return account, nil },
		})
		require.NoError(t, err)
		t.Cleanup(func() { _ = server.Close() })
		go func() { _ = server.Serve(ln) }()
		return ln.Address("/").String()
	}
	key := auth.Generate()
	output, err := ask(serve(key, acp.Account{}), "hello")
	require.NoError(t, err, output)
	id := listHeads(t, store)[0].ID.String()

	withAccounts := serve(key, acp.Account{Subject: "alice"})
	output, err = ask(withAccounts, "hello")
	require.Error(t, err)
	require.Contains(t, output, `needs the extension "accounts": upgrade the client`)
	require.Len(t, listHeads(t, store), 1)
	output, err = ask("--dialog", id, withAccounts, "earlier dialog")
	require.NoError(t, err, output)
	require.Contains(t, output, "EARLIER DIALOG")

	rotated, err := key.Rotate()
	require.NoError(t, err)
	output, err = ask(serve(rotated, acp.Account{}), "new address")
	require.NoError(t, err, output)
	require.Contains(t, output, "NEW ADDRESS")
}
