package httpapi_test

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/httpapi"
	"github.com/acp/acp/peer/identity"
)

type object = map[string]any

type client struct {
	*testing.T
	url string
	key *identity.Key
}

func start(t *testing.T) client {
	key := identity.NewKey(nil)
	node, err := peer.New(&peer.Options{Key: key, Skills: []string{"sums"}})
	require.NoError(t, err)
	_, err = node.Listen(t.Context(), "127.0.0.1:0", nil)
	require.NoError(t, err)
	api, err := httpapi.New(node, httpapi.Options{Token: "secret"})
	require.NoError(t, err)
	server := httptest.NewServer(api)
	t.Cleanup(server.Close)
	t.Cleanup(func() { node.Close() })
	return client{t, server.URL, key}
}

func pair(t *testing.T) (host, guest client) {
	host, guest = start(t), start(t)
	guest.join(host)
	return host, guest
}

func (c client) join(host client) {
	c.requireStatus(200, "POST /peers/connect", fmt.Sprintf(`{"link":%q}`, host.requireStatus(200, "GET /link", "")["link"]))
}

// do sends a request such as "GET /status", with headers as pairs of name and value.
func (c client) do(request, body string, headers ...string) *http.Response {
	method, path, _ := strings.Cut(request, " ")
	ctx, cancel := context.WithTimeout(c.Context(), time.Minute)
	c.Cleanup(cancel)
	r, err := http.NewRequestWithContext(ctx, method, c.url+path, strings.NewReader(body))
	require.NoError(c, err)
	r.Header.Set("Authorization", "Bearer secret")
	r.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	r.Host = r.Header.Get("Host")
	resp, err := http.DefaultClient.Do(r)
	require.NoError(c, err)
	c.Cleanup(func() { resp.Body.Close() })
	return resp
}

func (c client) requireStatus(status int, request, body string, headers ...string) (answer object) {
	c.Helper()
	resp := c.do(request, body, headers...)
	require.NoError(c, json.UnmarshalRead(resp.Body, &answer))
	require.Equal(c, status, resp.StatusCode, "%s: %v", request, answer)
	assert.Empty(c, resp.Header.Get("Access-Control-Allow-Origin"))
	if status >= 400 {
		assert.Equal(c, false, answer["ok"])
		assert.NotEmpty(c, answer["error"])
		assert.Regexp(c, "^ERR_", answer["error_code"])
	}
	return answer
}

// stream returns a function that reads on to the next event of a type, or nil
// at the end. The event has its id and event lines as "id:" and "event:".
func (c client) stream(path string, headers ...string) func(kind string) object {
	resp := c.do("GET "+path, "", headers...)
	require.Equal(c, "text/event-stream", resp.Header.Get("Content-Type"))
	lines := bufio.NewScanner(resp.Body)
	return func(kind string) object {
		for e := (object{}); lines.Scan(); {
			if name, value, _ := strings.Cut(lines.Text(), " "); name == "data:" {
				require.NoError(c, json.Unmarshal([]byte(value), &e))
			} else if name != "" {
				e[name] = value
			} else if e["type"] == kind {
				return e
			} else {
				clear(e)
			}
		}
		require.NoError(c, lines.Err())
		return nil
	}
}

func TestGuards(t *testing.T) {
	c := start(t)
	c.requireStatus(401, "GET /link", "", "Authorization", "")
	c.requireStatus(401, "GET /link", "", "Authorization", "Bearer secre")
	c.requireStatus(403, "POST /message:send", "{}", "Origin", "https://page.example")
	c.requireStatus(403, "GET /recv", "", "Sec-Fetch-Site", "cross-site")
	c.requireStatus(403, "GET /link", "", "Host", "rebound.example")
	c.requireStatus(415, "POST /message:send", "{}", "Content-Type", "text/plain")
	c.requireStatus(200, "GET /link", "", "Host", "localhost:1")

	node, err := peer.New(nil)
	require.NoError(t, err)
	_, err = httpapi.New(node, httpapi.Options{})
	require.Error(t, err, "going without a token is a choice")
	open, err := httpapi.New(node, httpapi.Options{NoToken: true})
	require.NoError(t, err)
	for from, expected := range map[string]int{"127.0.0.1:1": 200, "192.0.2.1:1": 403} {
		r, w := httptest.NewRequest("GET", "http://localhost/status", nil), httptest.NewRecorder()
		r.RemoteAddr = from
		open.ServeHTTP(w, r)
		assert.Equal(t, expected, w.Code)
	}
}

func TestErrors(t *testing.T) {
	c := start(t)
	for _, body := range []string{
		``, `{`, `[]`, `{"text":"x"}`, `{"role":"boss","text":"x"}`, `{"role":"user"}`, `{"role":"user","text":7}`, "{\"role\":\"user\",\"text\":\"\xff\"}",
		`{"role":"user","parts":[{"type":"text","text":"x"}]}`, `{"role":"user","role":"user","text":"x"}`, `{"role":"user","text":"x","timeout":-1}`,
	} {
		assert.Equal(t, "ERR_INVALID_REQUEST", c.requireStatus(400, "POST /message:send", body)["error_code"], body)
	}
	const good = `{"role":"user","text":"x","message_id":"m"}`
	assert.Equal(t, "m", c.requireStatus(503, "POST /message:send", "\ufeff"+good)["failed_message_id"])
	c.requireStatus(413, "POST /message:send", `{"role":"user","text":"`+strings.Repeat("x", 1<<20)+`"}`)
	c.requireStatus(404, "POST /peer/nobody/send", good)
	c.requireStatus(404, "GET /tasks/none", "")
	c.requireStatus(404, "GET /nothing", "")
	c.requireStatus(404, "POST /reply", `{"correlation_id":"none","text":"x"}`)
	c.requireStatus(400, "GET /recv?limit=NaN", "")
	c.requireStatus(400, "POST /peers/connect", `{"link":"http://x"}`)

	events := c.stream("/stream")
	start(t).join(c)
	start(t).join(c)
	events("peer")
	events("peer")
	assert.Len(t, c.requireStatus(400, "POST /message:send", good)["connected_peers"], 2)
}

func TestMessages(t *testing.T) {
	host, guest := pair(t)
	atHost, atGuest := host.stream("/stream"), guest.stream("/stream")
	const hello = `{"role":"user","message_id":"m1","text":"two\n\nlines"}`
	first := guest.requireStatus(200, "POST /message:send", hello)
	again := guest.requireStatus(200, "POST /message:send", hello)
	assert.Equal(t, []any{true, first["server_seq"]}, []any{again["deduplicated"], again["server_seq"]})
	got := atHost("message")
	assert.Equal(t, []any{object{"type": "text", "content": "two\n\nlines"}}, got["parts"])
	assert.Equal(t, "delivered", atGuest("receipt")["event"])
	assert.EqualValues(t, 1, host.requireStatus(200, "GET /recv", "")["count"])
	assert.EqualValues(t, 0, host.requireStatus(200, "GET /recv", "")["count"])
	assert.Equal(t, "read", atGuest("receipt")["event"])

	replied := make(chan struct{})
	go func() {
		defer close(replied)
		host.requireStatus(200, "POST /reply", fmt.Sprintf(`{"correlation_id":%q,"text":"pong"}`, atHost("message")["correlation_id"]))
	}()
	answer := guest.requireStatus(200, "POST /message:send", `{"role":"user","message_id":"m2","text":"ping","sync":true}`)
	assert.Contains(t, fmt.Sprint(answer["reply"]), "pong")
	<-replied
	guest.requireStatus(408, "POST /message:send", `{"role":"user","text":"ping","sync":true,"timeout":0.01}`)

	assert.Equal(t, "m2", host.stream("/stream", "Last-Event-ID", got["id:"].(string))("message")["message_id"])
	assert.Equal(t, "m2", host.stream(fmt.Sprint("/stream?since=", got["seq"]))("message")["message_id"])
	host.requireStatus(410, "GET /stream?since=999", "")
	host.requireStatus(410, "GET /stream", "", "Last-Event-ID", "1@run_earlier")
	assert.Subset(t, guest.requireStatus(200, "GET /status", ""), object{"connected": true, "messages_sent": 3.0, "messages_read": 1.0, "connection_type": "direct"})
}

func TestTask(t *testing.T) {
	host, guest := pair(t)
	atHost := host.stream("/stream")
	task := guest.requireStatus(200, "POST /message:send", `{"role":"user","text":"add","create_task":true}`)["task"].(object)
	path := "/tasks/" + task["id"].(string)
	follow := guest.stream(path + ":subscribe")
	assert.Equal(t, task["id"], atHost("message")["task_id"])
	guest.requireStatus(409, "POST "+path+":continue", `{"text":"3"}`)
	guest.requireStatus(202, "GET "+path+":wait?timeout=0", "")
	host.requireStatus(400, "POST "+path+":update", `{"status":"dreaming"}`)
	host.requireStatus(200, "POST "+path+":update", `{"status":"input_required"}`)
	guest.requireStatus(200, "GET "+path+":wait?or=input_required", "")
	guest.requireStatus(200, "POST "+path+"/continue", `{"text":"3"}`)
	atHost("message")
	host.requireStatus(200, "POST "+path+":update", `{"status":"completed","artifact":{"name":"sum","parts":[{"type":"data","content":5}]}}`)
	done := guest.requireStatus(200, "GET "+path+":wait", "")["task"].(object)
	assert.Equal(t, []any{object{"name": "sum", "parts": []any{object{"type": "data", "content": 5.0}}}}, done["artifacts"])
	assert.Equal(t, "acp.task.artifact", follow("artifact")["event:"])
	assert.Subset(t, follow("status"), object{"event:": "acp.task.status", "state": "completed"})
	assert.Nil(t, follow("status"), "the stream ends with the task")
	guest.requireStatus(409, "POST "+path+":cancel", "")
	guest.requireStatus(409, "DELETE "+path, "")

	guest.requireStatus(201, "POST /tasks", `{"task_id":"d","delegate":true,"payload":{"n":1}}`)
	assert.Equal(t, []any{object{"type": "data", "content": object{"n": 1.0}}}, atHost("message")["parts"])
	guest.requireStatus(200, "POST /tasks/d:cancel", "")
	assert.Equal(t, "canceled", host.requireStatus(200, "GET /tasks/d:wait", "")["task"].(object)["status"])
	assert.Equal(t, "submitted", guest.requireStatus(201, "POST /tasks", `{"task_id":"local","text":"x"}`)["status"])
	assert.Equal(t, "failed", guest.requireStatus(200, "DELETE /tasks/local", "")["status"])
	assert.Subset(t, guest.requireStatus(200, "GET /tasks?limit=2", ""), object{"count": 2.0, "total": 3.0, "has_more": true})
	assert.EqualValues(t, 1, guest.requireStatus(200, "GET /tasks?status=failed", "")["count"])
}

func TestCard(t *testing.T) {
	host, guest := pair(t)
	answer := guest.requireStatus(200, "GET /.well-known/acp.json", "")
	assert.Equal(t, "acp", answer["protocol"])
	for member, key := range map[string]*identity.Key{"self": guest.key, "peer": host.key} {
		card, _ := json.Marshal(answer[member])
		signer, err := identity.Policy{}.VerifyCard(card, time.Now())
		require.NoError(t, err)
		assert.Equal(t, key.Public(), signer.Key)
	}
	assert.Len(t, guest.requireStatus(200, "GET /skills", "")["skills"], 1)
}

func TestSignedRequest(t *testing.T) {
	host, guest := pair(t)
	body := func(key *identity.Key, at time.Time) string {
		covered := fmt.Sprintf(`{"message_id":"m","parts":[{"content":"x","type":"text"}],"timestamp":%d}`, at.Unix())
		sig := base64.RawURLEncoding.EncodeToString(ed25519.Sign(key.Private(), []byte(covered)))
		return `{"role":"user","signature":{"value":"` + sig + `"},` + covered[1:]
	}
	assert.Equal(t, "ERR_INVALID_SIGNATURE", guest.requireStatus(400, "POST /message:send", body(identity.NewKey(nil), time.Now()))["error_code"])
	assert.Equal(t, "ERR_REPLAY_DETECTED", guest.requireStatus(400, "POST /message:send", body(host.key, time.Now().Add(-time.Hour)))["error_code"])
	guest.requireStatus(200, "POST /message:send", body(host.key, time.Now()))
	assert.Equal(t, "ERR_REPLAY_DETECTED", guest.requireStatus(400, "POST /message:send", body(host.key, time.Now()))["error_code"])
}

func TestPeerInTheQueryIsHeeded(t *testing.T) {
	_, guest := pair(t)
	for _, path := range []string{"/message:send", "/message:read", "/reply", "/tasks"} {
		answer := guest.requireStatus(404, "POST "+path+"?peer_id=gone", `{"role":"user","text":"x","message_id":"m","correlation_id":"m","delegate":true}`)
		assert.Contains(t, answer["error"], `peer "gone"`)
	}
}

func TestCreateTaskDoesNotJoinAnother(t *testing.T) {
	_, guest := pair(t)
	const first = `{"role":"user","text":"one","create_task":true,"task_id":"t","message_id":"m"}`
	guest.requireStatus(200, "POST /message:send", first)
	assert.Equal(t, true, guest.requireStatus(200, "POST /message:send", first)["deduplicated"])
	guest.requireStatus(400, "POST /message:send", `{"role":"user","text":"two","create_task":true,"task_id":"t"}`)
}

func TestSubscriptionResumes(t *testing.T) {
	c := start(t)
	c.requireStatus(201, "POST /tasks", `{"task_id":"t","text":"x"}`)
	id := c.stream("/tasks/t:subscribe")("status")["id:"].(string)
	c.requireStatus(200, "POST /tasks/t:update", `{"status":"failed","artifact":{"name":"missed"}}`)

	next := c.stream("/tasks/t:subscribe", "Last-Event-ID", id)
	assert.Equal(t, object{"name": "missed"}, next("artifact")["artifact"])
	end := next("status")
	require.Equal(t, "failed", end["state"])
	c.requireStatus(201, "POST /tasks", `{"text":"another"}`)
	assert.Nil(t, c.stream("/tasks/t:subscribe", "Last-Event-ID", end["id:"].(string))("status"), "nothing follows the end")
	c.requireStatus(410, "GET /tasks/t:subscribe", "", "Last-Event-ID", "1@run_before")
}
