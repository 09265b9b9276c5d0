package main

import (
	"encoding/json/v2"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/examples/support/agent"
)

// An exchange is one request to the stand-in endpoint. The test writes the response, and then calls end.
type exchange struct {
	http.ResponseWriter
	messages  []string // without the system prompt
	cancelled <-chan struct{}
	// ended receives true to close the connection in mid-response.
	ended chan bool
}

func (x exchange) sendEvent(data string) {
	fmt.Fprintf(x, "data: %s\n\n", data)
	x.ResponseWriter.(http.Flusher).Flush()
}

func (x exchange) sendDelta(delta string) {
	x.sendEvent(`{"id":"1","model":"stand-in","choices":[{"index":0,"delta":` + delta + `}]}`)
}

func (x exchange) sendText(text string) { x.sendDelta(fmt.Sprintf(`{"content":%q}`, text)) }

// sendToolCall splits the arguments over two chunks, as the API does.
func (x exchange) sendToolCall(id, name string) {
	x.sendDelta(fmt.Sprintf(`{"tool_calls":[{"index":0,"id":%q,"type":"function","function":{"name":%q,"arguments":"{\"orderId\":"}}]}`, id, name))
	x.sendDelta(`{"tool_calls":[{"index":0,"function":{"arguments":"\"1042\"}"}}]}`)
}

func (x exchange) finishStream(reason string) {
	x.sendEvent(`{"id":"1","model":"stand-in","choices":[{"index":0,"delta":{},"finish_reason":"` + reason + `"}]}`)
	x.sendEvent(`{"id":"1","model":"stand-in","choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}`)
	x.sendEvent("[DONE]")
	x.ended <- false
}

func (x exchange) sendStatus(status int) {
	x.Header().Set("Content-Type", "application/json")
	x.WriteHeader(status)
	fmt.Fprint(x, `{"error":{"message":"private detail"}}`)
	x.ended <- false
}

func startDialog(t *testing.T) (dialog *acp.Dialog, acceptRequest func() exchange) {
	t.Setenv("OPENAI_API_KEY", "")
	exchanges := make(chan exchange, 1)
	endpoint := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request struct {
			Tools    []any `json:"tools"`
			Messages []struct {
				Role      string `json:"role"`
				Content   string `json:"content"`
				CallID    string `json:"tool_call_id"`
				ToolCalls []struct {
					ID       string            `json:"id"`
					Function map[string]string `json:"function"`
				} `json:"tool_calls"`
			} `json:"messages"`
		}
		assert.NoError(t, json.UnmarshalRead(r.Body, &request))
		assert.Len(t, request.Tools, 2)
		x := exchange{ResponseWriter: w, cancelled: r.Context().Done(), ended: make(chan bool, 1)}
		for _, m := range request.Messages[1:] {
			line := m.Role + m.CallID + ": " + m.Content
			for _, call := range m.ToolCalls {
				line += call.ID + " " + call.Function["name"] + call.Function["arguments"]
			}
			x.messages = append(x.messages, line)
		}
		w.Header().Set("Content-Type", "text/event-stream")
		exchanges <- x
		select {
		case isInterrupted := <-x.ended:
			if isInterrupted {
				panic(http.ErrAbortHandler)
			}
		case <-t.Context().Done():
		}
	}))
	t.Cleanup(endpoint.Close)
	support := &agent.Support{Model: newModel(endpoint.URL, "stand-in"), Shop: agent.DemoShop{}}
	return acptest.Start(t, support, nil).Dialog(), func() exchange {
		select {
		case x := <-exchanges:
			return x
		case <-time.After(time.Minute):
			require.FailNow(t, "the endpoint received no request")
			return exchange{}
		}
	}
}

func sendContent(t *testing.T, dialog *acp.Dialog, content acp.Content) *acp.Outgoing {
	out, err := dialog.Send(t.Context(), content)
	require.NoError(t, err)
	return out
}

// waitForText returns when the client has received text as progress.
func waitForText(t *testing.T, dialog *acp.Dialog, text string) {
	for event, err := range dialog.Events(t.Context(), 0) {
		require.NoError(t, err)
		if progress, ok := event.(acp.Progress); ok && string(progress.Data) == text {
			return
		}
	}
}

func TestToolLoopSurvivesRateLimitsAndInterruptedStreams(t *testing.T) {
	dialog, acceptRequest := startDialog(t)
	out := sendContent(t, dialog, acp.Text("Refund 1042"))
	acceptRequest().sendStatus(http.StatusTooManyRequests)
	x := acceptRequest()
	x.sendToolCall("#1", "find_order")
	x.finishStream("tool_calls")
	x = acceptRequest()
	x.sendToolCall("#lost", "refund_order")
	x.ended <- false // the response ends without a finish_reason
	x = acceptRequest()
	x.sendToolCall("#2", "refund_order")
	x.finishStream("tool_calls")
	question, err := out.Answer(t.Context())
	require.NoError(t, err)
	require.Len(t, question.Waits(), 1)

	out = sendContent(t, dialog, acp.Text("yes").Settling(question.Waits()[0]))
	x = acceptRequest()
	require.Len(t, x.messages, 5, "the first two model calls are not repeated")
	assert.Equal(t, []string{"user: Refund 1042", `assistant: #1 find_order{"orderId":"1042"}`,
		`tool#1: {"orderId":"1042","item":"kettle","euros":40}`, `assistant: #2 refund_order{"orderId":"1042"}`}, x.messages[:4])
	assert.Contains(t, x.messages[4], `tool#2: {"orderId":"1042","receipt":"R-`)
	x.sendText("I have ref")
	waitForText(t, dialog, "I have ref")
	x.ended <- true
	x = acceptRequest()
	x.sendText("Refunded.")
	x.finishStream("stop")
	reply, err := out.Answer(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "Refunded.", string(reply.Body))

	var conversation chat.Conversation
	for e, err := range dialog.History(t.Context(), acp.Range{}) {
		require.NoError(t, err)
		conversation.Apply(e)
	}
	var parts chat.Parts
	for _, part := range conversation.Messages()[1].Parts {
		parts = append(parts, part.Part)
	}
	assert.Equal(t, "Refunded.", parts.Text())
	assert.Len(t, parts.ToolCalls(), 2)
	assert.Contains(t, parts, chat.Usage{Model: "stand-in", InputTokens: 7, OutputTokens: 3})

	history := x.messages
	sendContent(t, dialog, acp.Text("Thanks"))
	assert.Equal(t, append(history, "assistant: Refunded.", "user: Thanks"), acceptRequest().messages)
}

func TestRetryAfterIsPassedToTheStep(t *testing.T) {
	endpoint := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "7")
		exchange{ResponseWriter: w, ended: make(chan bool, 1)}.sendStatus(http.StatusTooManyRequests)
	}))
	defer endpoint.Close()
	t.Setenv("OPENAI_API_KEY", "")
	var temporary temporaryError
	require.ErrorAs(t, newModel(endpoint.URL, "stand-in")(t.Context(), nil, nil), &temporary)
	assert.Equal(t, 7*time.Second, temporary.RetryAfter())
}

func TestCancelReachesTheModel(t *testing.T) {
	dialog, acceptRequest := startDialog(t)
	out := sendContent(t, dialog, acp.Text("hi"))
	x := acceptRequest()
	x.sendText("Well")
	require.NoError(t, out.Cancel(t.Context()))
	select {
	case <-x.cancelled:
	case <-time.After(time.Minute):
		t.Error("the request was not cancelled")
	}
}

func TestPermanentFailuresAreNotRetried(t *testing.T) {
	dialog, acceptRequest := startDialog(t)
	for reason, respond := range map[string]func(exchange){
		"the model's answer is incomplete: length":       func(x exchange) { x.sendText("Hel"); x.finishStream("length") },
		"the model refused: No":                          func(x exchange) { x.sendDelta(`{"refusal":"No"}`); x.finishStream("stop") },
		"the model rejected the request with status 401": func(x exchange) { x.sendStatus(http.StatusUnauthorized) },
	} {
		out := sendContent(t, dialog, acp.Text("hi"))
		respond(acceptRequest())
		_, err := out.Answer(t.Context())
		var abort *acp.AbortError
		require.ErrorAs(t, err, &abort)
		assert.Equal(t, reason, abort.Reason)
	}
}
