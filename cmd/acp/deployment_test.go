//go:build unix

package main

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

// readGuideBlock returns the code block of a language in docs/deployment.md, with the replacements that put it on this machine.
func readGuideBlock(t *testing.T, language string, replacements ...string) string {
	guide, err := os.ReadFile("../../docs/deployment.md")
	require.NoError(t, err)
	block := string(regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindSubmatch(guide)[1])
	for i := 0; i < len(replacements); i += 2 {
		require.Contains(t, block, replacements[i])
	}
	return strings.NewReplacer(replacements...).Replace(block)
}

func (h *home) startNginx(hostPort, httpBlock string) {
	h.file("nginx.conf", fmt.Appendf(nil, `daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
		http {
			access_log off;
			client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
			%s
		}`, httpBlock))
	nginx := h.launch(exec.Command("nginx", "-p", h.dir, "-c", "nginx.conf", "-e", "stderr"))
	waitUntil(h.t, "nginx listens", func() bool {
		require.False(h.t, nginx.ended())
		conn, err := net.Dial("tcp", hostPort)
		return err == nil && conn.Close() == nil
	})
}

func TestDeploymentGuide(t *testing.T) {
	t.Parallel()
	requireProgram(t, "nginx")
	database, alice, proxy, gate := pgtest.URL(t), newHome(t), newHome(t), newGate(t)
	public, backends := reservePort(t), []string{reservePort(t), reservePort(t)}
	roots := proxy.writeCertificate("agent")
	proxy.startNginx(public, readGuideBlock(t, "nginx", "10.0.0.1:8080", backends[0], "10.0.0.2:8080", backends[1], "listen 443", "listen "+public, "/etc/ssl", proxy.dir))

	// An input that starts with "long" stays in mid-answer until the gate opens.
	program := `read input; printf '%s ' "$input"; case $input in long*) touch "` + gate.home.dir + `/$input"; ` + gate.wait() + `esac; echo done`
	replicas := make([]*served, len(backends))
	for i, backend := range backends {
		h := newHome(t)
		h.env = strings.Fields(readGuideBlock(t, "ini", "/var/lib/acp", h.dir, "postgres://acp@db.internal/acp", database,
			"agent.example.com", public, "10.0.0.1:8080", backend, ":9090", ":0", "did:key:z6Mk...", alice.id()) + "ACP_GRACE=300ms")
		if i > 0 {
			for _, name := range []string{"identity.key", "http.token", "admin.token"} {
				h.file(name, []byte(replicas[0].home.readFile(name)))
			}
		}
		replicas[i] = h.serve("--", "sh", "-c", program)
	}
	address, token := replicas[0].address, replicas[0].home.readFile("http.token")
	require.Equal(t, "https://"+public+"/#"+replicas[1].home.id(), address)
	assert.NotContains(t, replicas[0].stdout.String(), token)
	assert.Contains(t, alice.fails(1, "ask", address, "hello"), "--tls-ca")
	alice.env = []string{"ACP_TLS_CA=" + proxy.path("agent.pem")}

	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}, Timeout: deadline}
	defer client.CloseIdleConnections()
	postMessage := func(dialog, text string) error {
		for end := time.Now().Add(deadline); ; time.Sleep(20 * time.Millisecond) {
			status, body, err := sendRequest(t, client, "https://"+public+"/dialogs/"+dialog+"/messages", text,
				"Authorization", "Bearer "+token, "Idempotency-Key", text, "Content-Type", "text/plain", "Accept", "text/plain")
			switch isRepeatable := err != nil || status == http.StatusBadGateway || status == http.StatusServiceUnavailable; {
			case isRepeatable && time.Now().Before(end) && t.Context().Err() == nil:
			case isRepeatable || strings.TrimSpace(body) != text+" done":
				return fmt.Errorf("the answer to %q is %d %q, with the error %v", text, status, body, err) //nolint:errorlint // err may be nil
			default:
				return nil
			}
		}
	}

	// Two turns stay open through both restarts, and a stream of short ones continues beside them.
	var group errgroup.Group
	ask := alice.start(nil, "ask", address, "long-command")
	group.Go(func() error { return postMessage("long", "long-http") })
	ask.await(&ask.stdout, "long-command ")
	waitUntil(t, "the HTTP client's turn runs", func() bool { _, err := os.Stat(gate.home.path("long-http")); return err == nil })
	expectedInputs := []string{"long-command", "long-http"}
	group.Go(func() error {
		for i := 0; ; i++ {
			expectedInputs = append(expectedInputs, fmt.Sprint("short-", i))
			_, gateErr := os.Stat(gate.home.path("open"))
			if err := postMessage("short", fmt.Sprint("short-", i)); err != nil || gateErr == nil {
				return err
			}
			time.Sleep(50 * time.Millisecond)
		}
	})
	for _, replica := range replicas {
		replica.signal(syscall.SIGTERM)
		replica.succeeds()
		*replica = *replica.home.listen("127.0.0.1:0", replica.args)
		replica.waitUntilReady()
	}
	gate.open()
	require.NoError(t, group.Wait())
	assert.Equal(t, "long-command done\n", ask.succeeds())
	assert.Contains(t, ask.stderr.String(), "the connection was lost")

	operator := replicas[1].home
	var inputs, outputs, expectedOutputs []string
	for line := range strings.Lines(operator.run("ls")) {
		log := operator.log(strings.Fields(line)[0])
		inputs, outputs = append(inputs, bodies(log, acp.Input)...), append(outputs, bodies(log, acp.Output)...)
	}
	for _, input := range expectedInputs {
		expectedOutputs = append(expectedOutputs, input+" done\n")
	}
	assert.ElementsMatch(t, expectedInputs, inputs)
	assert.ElementsMatch(t, expectedOutputs, outputs)
	assert.Equal(t, operator.verifyDialog(ask.dialog()), alice.verifyDialog(ask.dialog()))
	assert.Empty(t, operator.run("turns"))
}
