//go:build unix

package acphttp_test

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/auth"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/store/sqlite"
)

// TestMain also makes this program the server that the tests in Node.js start and kill.
func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == "serve" {
		log.Fatal(runServer(os.Args[2], os.Args[3]))
	}
	m.Run()
}

func runServer(directory, hostPort string) error {
	store, err := sqlite.Open(filepath.Join(directory, "agent.db"))
	if err != nil {
		return err
	}
	server, err := acp.NewServer(scriptedAgent{directory}, &acp.ServerOptions{Store: store, Authorize: auth.AllowAccounts})
	if err != nil {
		return err
	}
	handler, err := acphttp.NewHandler(server, &acphttp.Options{Address: acp.Address{URI: address.URI, Agent: "spiffe://example.org/agent"}, Authenticate: acphttp.BearerToken(verifyToken)})
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", hostPort)
	if err != nil {
		return err
	}
	fmt.Println(listener.Addr())
	go func() { log.Fatal(http.Serve(listener, http.StripPrefix("/api", handler))) }()
	_, err = io.Copy(io.Discard, os.Stdin) // it ends with its parent
	return err
}

func requireInstalled(t *testing.T, err error) {
	if err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	require.NoError(t, err)
}

func TestStockClientsInNode(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		t.Skip("it waits for a lease to expire")
	}
	_, err := os.Stat("testdata/clients/node_modules")
	requireInstalled(t, err)
	program, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), "npm", "test")
	cmd.Dir, cmd.Env = "testdata/clients", append(os.Environ(), "SERVER_PROGRAM="+program)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// nginxConfig has the defaults for buffering and a short idle timeout.
const nginxConfig = `
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
	access_log off;
	client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
	server {
		listen %s;
		location / { proxy_pass http://%s; proxy_read_timeout %ds; }
	}
}`

func TestStreamsThroughNginx(t *testing.T) {
	const idleTimeout = 3 * time.Second
	program, err := exec.LookPath("nginx")
	requireInstalled(t, err)
	f := startFixture(t, func(f *fixture) { f.options.KeepAlive = 100 * time.Millisecond })
	backend, err := url.Parse(f.url)
	require.NoError(t, err)
	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	directory, hostPort := t.TempDir(), free.Addr().String()
	require.NoError(t, os.WriteFile(filepath.Join(directory, "nginx.conf"), fmt.Appendf(nil, nginxConfig, hostPort, backend.Host, idleTimeout/time.Second), 0o600))
	free.Close()
	cmd := exec.CommandContext(t.Context(), program, "-p", directory, "-c", "nginx.conf", "-e", "stderr")
	cmd.Stderr = t.Output()
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	bt.WaitUntil(t, func() bool {
		conn, err := net.Dial("tcp", hostPort)
		return err == nil && conn.Close() == nil
	})

	f.url = "http://" + hostPort + "/api"
	streams := []*eventReader{
		f.openEvents("POST /dialogs/a/messages", `{"text":"stream gate"}`, "Accept", "text/event-stream"),
		f.openEvents("POST /chat", formatChatRequest("b", `{"type":"text","text":"stream gate"}`)),
		f.openEvents("POST /ag-ui", formatAGUIRequest("c", `"stream gate"`)),
	}
	for _, stream := range streams { // the answer cannot end before its first half has passed the proxy
		for line := ""; !strings.Contains(line, firstHalf); {
			line, err = stream.lines.ReadString('\n')
			require.NoError(t, err)
		}
	}
	time.Sleep(idleTimeout + time.Second)
	f.openGate("gate")
	for _, stream := range streams {
		rest, err := io.ReadAll(stream.lines)
		require.NoError(t, err)
		assert.Contains(t, string(rest), secondHalf)
	}
}
