package acphttp_test

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
)

// findSubmatch returns the first group of a pattern that text must match.
func findSubmatch(t *testing.T, pattern, text string) string {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	require.NotNil(t, match, text)
	return match[1]
}

func TestRepeatedApprovalDoesNotSettleTheNextWait(t *testing.T) {
	for name, formatApproval := range map[string]func(t *testing.T, response string) (request, body string){
		"AI SDK": func(t *testing.T, response string) (string, string) {
			return "POST /chat", fmt.Sprintf(`{"id":"c","messages":[{"id":"run-1","role":"assistant","parts":[
				{"type":"tool-delegate","toolCallId":%q,"state":"approval-responded","approval":{"id":%q,"approved":true}}]}]}`,
				findSubmatch(t, `"toolCallId":"(.*?)"`, response), findSubmatch(t, `"approvalId":"(.*?)"`, response))
		},
		"AG-UI": func(t *testing.T, response string) (string, string) {
			return "POST /ag-ui", fmt.Sprintf(`{"threadId":"c","runId":"r","resume":[{"interruptId":%q,"status":"resolved","payload":{"approved":true}}]}`,
				findSubmatch(t, `"interrupts":\[.*?"id":"(.*?)"`, response))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := startFixture(t)
			request, body := "POST /ag-ui", formatAGUIRequest("c", `"twice"`)
			if name == "AI SDK" {
				request, body = "POST /chat", formatChatRequest("c", `{"type":"text","text":"twice"}`)
			}
			request, body = formatApproval(t, f.call(200, request, body))
			f.call(200, request, body)
			response := f.call(200, request, body)
			require.NotContains(t, response, "both are approved")
			request, body = formatApproval(t, response)
			assert.Contains(t, f.call(200, request, body), "both are approved")
		})
	}
}

func TestEditOfAnAnswerAfterAReloadReplacesIt(t *testing.T) {
	f := startFixture(t)
	f.askText("c", "question")
	f.call(200, "POST /chat", `{"id":"c","messages":[{"id":"run-1","role":"assistant","parts":[]},{"id":"a","role":"user","parts":[{"type":"text","text":"Porto"}]}]}`)
	id := findSubmatch(t, `"id":"([^"]*)","role":"user","parts":\[[^\]]*Porto`, f.call(200, "GET /chat/c/messages", ""))
	f.call(200, "POST /chat", fmt.Sprintf(`{"id":"c","messageId":%q,"messages":[{"id":%[1]q,"role":"user","parts":[{"type":"text","text":"Faro"}]}]}`, id))
	history := f.call(200, "GET /chat/c/messages", "")
	assert.Contains(t, history, "Faro")
	assert.NotContains(t, history, "Porto")
}

func TestDataThatReturnsAsTextIsNoEdit(t *testing.T) {
	f := startFixture(t)
	f.call(200, "POST /chat", formatChatRequest("c", `{"type":"data-form","data":{"b":1,"a":2}}`))
	content := findSubmatch(t, `"role":"user","content":(".*?}")`, f.call(200, "POST /ag-ui", `{"threadId":"c","runId":"r"}`))
	f.call(200, "POST /ag-ui", formatAGUIRequest("c", content))
	assert.Equal(t, 1, f.countDialogs())
}

func TestRefusedMessageStoresNoFile(t *testing.T) {
	f := startFixture(t, func(f *fixture) { f.serverOptions.Limits = acp.Limits{Body: 1000, DialogTurns: 1} })
	const file = `{"type":"file","contentType":"image/png","data":"ZGF0YQ=="}`
	f.call(201, "POST /dialogs/d/messages", `{"text":"stream never"}`, "Idempotency-Key", "used")
	f.call(413, "POST /dialogs/d/messages", `{"text":"`+strings.Repeat("x", 2000)+`","parts":[`+file+`]}`)
	f.call(400, "POST /dialogs/d/messages", `{"parts":[`+file+`]}`, "Idempotency-Key", "a b")
	f.call(422, "POST /dialogs/d/messages", `{"parts":[`+file+`]}`, "Idempotency-Key", "used")
	f.call(429, "POST /chat", formatChatRequest("d", `{"type":"file","url":"data:,data"}`))
	f.call(404, "GET /dialogs/d/assets/"+acp.Digest(sha256.Sum256([]byte("data"))).String(), "")
}

func TestAnswerToAClosedWaitStoresNoFile(t *testing.T) {
	f := startFixture(t)
	f.askText("d", "question")
	waitID := f.callJSON(200, "GET /dialogs/d/waits", "").Waits[0].ID
	for i, data := range []string{"first", "second"} {
		file := `{"type":"file","contentType":"image/png","data":"` + base64.StdEncoding.EncodeToString([]byte(data)) + `"}`
		f.call([]int{201, 422}[i], "POST /dialogs/d/messages", `{"wait":"`+waitID+`","parts":[`+file+`]}`)
	}
	f.call(200, "GET /dialogs/d/assets/"+acp.Digest(sha256.Sum256([]byte("first"))).String(), "")
	f.call(404, "GET /dialogs/d/assets/"+acp.Digest(sha256.Sum256([]byte("second"))).String(), "")
}

func TestServerWithOnlyAHandlerIsReady(t *testing.T) {
	server, err := acp.NewServer(acp.Mux{"/": acp.AgentFunc(func(context.Context, *acp.Turn) error { return nil })}, &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.AllowAccounts})
	require.NoError(t, err)
	assert.ErrorContains(t, server.Ready(t.Context()), "no listener")
	_, err = acphttp.NewHandler(server, &acphttp.Options{Address: acp.Address{URI: "https://example.com/", Agent: acptest.Agent}, Authenticate: acphttp.BearerToken(verifyToken)})
	require.NoError(t, err)
	assert.NoError(t, server.Ready(t.Context()))
	require.NoError(t, server.Close())
	assert.ErrorIs(t, server.Ready(t.Context()), acp.ErrUnavailable)
}
