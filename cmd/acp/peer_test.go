//go:build unix

package main

import (
	"encoding/json/v2"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (h *home) peerHost(args ...string) *served {
	return h.listen("127.0.0.1:0", append([]string{"peer", "--api", "127.0.0.1:0"}, args...))
}

func (h *home) peerGuest(link string, args ...string) *process {
	return h.start(strings.NewReader(link+"\r\n"), append([]string{"peer", "--api", "127.0.0.1:0", "--join", "-"}, args...)...)
}

// callPeer makes a request of a node's API.
func (p *process) callPeer(token, method, path, body string) (status int, answer map[string]any) {
	r, err := http.NewRequest(method, p.await(&p.stderr, `msg=ready api=(\S+)\n`)+path, strings.NewReader(body))
	require.NoError(p.t, err)
	r.Header.Set("Authorization", "Bearer "+token)
	r.Header.Set("Content-Type", "application/json")
	resp, err := http.DefaultClient.Do(r)
	require.NoError(p.t, err)
	defer resp.Body.Close()
	require.NoError(p.t, json.UnmarshalRead(resp.Body, &answer))
	return resp.StatusCode, answer
}

func TestPeerTaskSurvivesAKill(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	host := h.peerHost("--", "sh", "-c", `if [ "$ACP_ATTEMPT" = 1 ]; then echo stuck >&2; sleep 100; fi; tr a-z A-Z`)
	link, token := host.address, strings.TrimSpace(h.run("peer", "token"))
	guest := h.peerGuest(link)
	status, _ := guest.callPeer("", "GET", "/status", "")
	require.Equal(t, http.StatusUnauthorized, status)
	status, _ = guest.callPeer(token, "POST", "/message:send", `{"role":"user","text":"hello","task_id":"t"}`)
	require.Equal(t, http.StatusOK, status)
	host.await(&host.stderr, "stuck")

	host.restart()
	assert.Equal(t, link, host.address)
	_, answer := guest.callPeer(token, "GET", "/tasks/t:wait?timeout=60", "")
	assert.Subset(t, answer["task"], map[string]any{
		"status":    "completed",
		"artifacts": []any{map[string]any{"name": "reply", "parts": []any{map[string]any{"type": "text", "content": "HELLO"}}}},
	})
	for _, p := range []*process{guest, host.process} {
		p.signal(syscall.SIGTERM)
		p.succeeds()
	}
}

func TestPeerAgentsDoNotShareAKey(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	h.peerHost("--", "cat")
	assert.Contains(t, h.fails(exitFailure, "peer", "--api", "127.0.0.1:0", "--listen", "127.0.0.1:0", "--", "cat"), "its own --identity")
	h.peerHost("--identity", h.path("other.json"), "--", "cat")
}

func TestPeerThroughARelay(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	relay := h.start(nil, "peer", "relay", "--listen", "127.0.0.1:0")
	// The link leads to another node, as a private address may in another network.
	otherNode := strings.Split(h.peerHost().address, "/")[2]
	host := h.peerHost("--advertise", otherNode, "--relay", relay.await(&relay.stdout, `^(.*)\n`))
	_, answer := h.peerGuest(host.address, "--no-api-token").callPeer("", "GET", "/status", "")
	assert.Contains(t, []any{"punched", "relayed"}, answer["connection_type"])
	relay.signal(syscall.SIGTERM)
	relay.succeeds()
}

func TestPeerAllowsOnlyWhomItIsTold(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	host := h.peerHost("--allow", h.id())
	unauthorized := h.peerGuest(host.address, "--identity", h.path("other.json"))
	assert.Equal(t, exitFailure, unauthorized.wait())
	assert.Contains(t, unauthorized.stderr.String(), "is not on the list")
	friend := h.peerGuest(host.address, "--identity", h.path(keyFile))
	friend.await(&friend.stderr, "msg=ready")
}

func TestPeerUsage(t *testing.T) {
	t.Parallel()
	for args, expected := range map[string]string{
		"peer --api 0.0.0.0:0":          "not a loopback address",
		"peer --join http://x":          "a link has the form",
		"peer --allow bob":              "not an Ed25519 key",
		"peer --ca-cert c.pem":          "needs --identity",
		"peer --ca-root=":               "is empty",
		"peer acp://127.0.0.1:1/secret": "--join before a link",
	} {
		assert.Contains(t, newHome(t).fails(exitUsage, strings.Fields(args)...), expected)
	}
}
