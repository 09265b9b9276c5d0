package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
)

func setup(t *testing.T) (acp.Binding, acp.Listener, acp.Address) {
	dir, err := os.MkdirTemp("", "acp") // the name that t.TempDir makes can be too long for a socket
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	socket, agent := filepath.Join(dir, "agent.sock"), auth.Generate()
	ln, err := listen(socket, agent.TLS())
	require.NoError(t, err)
	return newBinding(socket, auth.Generate().TLS()), ln, acp.Address{URI: "https://localhost/agent", Agent: agent.Identity()}
}

func TestConn(t *testing.T) { acptest.TestConn(t, setup) }

func TestBinding(t *testing.T) { acptest.TestBinding(t, setup) }

func Example() {
	main()
	// Output: HELLO OVER A UNIX SOCKET
}
