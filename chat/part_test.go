package chat_test

import (
	"encoding/json/jsontext"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

func newCall(id, name, input string) chat.ToolCall {
	return chat.ToolCall{ID: id, Name: name, Input: jsontext.Value(input)}
}

func newResult(id, output string) chat.ToolResult {
	return chat.ToolResult{CallID: id, Output: jsontext.Value(output)}
}

var asset = acp.Asset{Ref: acp.Digest{1}, Size: 3, ContentType: "image/png", Name: "a.png"}

// partForms has the forms that docs/chat.md documents.
var partForms = []struct {
	part              chat.Part
	mediaType, tagged string
}{
	{chat.Text{Text: "Hi"}, "text/plain", `{"type":"text","text":"Hi"}`},
	{chat.Reasoning{Text: "Hm"}, "text/acp-reasoning", `{"type":"reasoning","text":"Hm"}`},
	{newCall("c", "f", `{"a":1}`), "application/acp-tool-call+json", `{"type":"tool-call","id":"c","name":"f","input":{"a":1}}`},
	{newResult("c", `null`), "application/acp-tool-result+json", `{"type":"tool-result","callId":"c","output":null}`},
	{chat.ToolResult{CallID: "c", Error: "no", Denied: true}, "application/acp-tool-result+json", `{"type":"tool-result","callId":"c","error":"no","denied":true}`},
	{chat.ApprovalRequest{Prompt: "OK?", Call: newCall("c", "f", `{}`)}, "application/acp-approval-request+json", `{"type":"approval-request","prompt":"OK?","call":{"id":"c","name":"f","input":{}}}`},
	{chat.ApprovalResponse{Reason: "r"}, "application/acp-approval-response+json", `{"type":"approval-response","approved":false,"reason":"r"}`},
	{chat.Source{URL: "https://example.org", Title: "T"}, "application/acp-source+json", `{"type":"source","url":"https://example.org","title":"T"}`},
	{chat.Usage{Model: "m", InputTokens: 1, OutputTokens: 2}, "application/acp-usage+json", `{"type":"usage","model":"m","inputTokens":1,"outputTokens":2}`},
	{chat.Usage{}, "application/acp-usage+json", `{"type":"usage"}`},
	{chat.Data{Name: "n", Value: jsontext.Value(`[9007199254740993]`)}, "application/acp-data+json", `{"type":"data","name":"n","value":[9007199254740993]}`},
	{chat.File{ContentType: "image/png", Data: []byte{0xff}}, "image/png", `{"type":"file","contentType":"image/png","data":"/w=="}`},
	{chat.File{ContentType: "text/plain", Data: []byte("a")}, "application/acp-file+json", `{"type":"file","contentType":"text/plain","data":"YQ=="}`},
	{chat.File{ContentType: "image/png; acp-answers=x", Data: []byte("a")}, "application/acp-file+json;", `{"type":"file","contentType":"image/png; acp-answers=x","data":"YQ=="}`},
	{chat.File{ContentType: "image/png", URL: "https://example.org/a"}, "application/acp-file+json", `{"type":"file","contentType":"image/png","url":"https://example.org/a"}`},
	{chat.File{ContentType: "image/png", Name: "a.png", Asset: &asset}, "multipart/mixed", `{"type":"file","contentType":"image/png","name":"a.png","ref":"` + asset.Ref.String() + `","size":3}`},
}

func TestPartsRoundTrip(t *testing.T) {
	var all []chat.Part
	for _, form := range partForms {
		content := form.part.Content()
		assert.True(t, strings.HasPrefix(content.ContentType+";", form.mediaType), content.ContentType)
		parsed, err := chat.Parse(content)
		require.NoError(t, err)
		assert.Equal(t, []chat.Part{form.part}, parsed)

		tagged, err := chat.MarshalPart(form.part)
		require.NoError(t, err)
		assert.Equal(t, form.tagged, string(tagged))
		decoded, err := chat.UnmarshalPart(tagged)
		require.NoError(t, err)
		assert.Equal(t, form.part, decoded)
		all = append(all, form.part)
	}
	parsed, err := chat.Parse(chat.Join(all...))
	require.NoError(t, err)
	assert.Equal(t, all, parsed)
	assert.Equal(t, chat.Join(all...), chat.Join(all...))
}

func TestMalformedPartsAreRejected(t *testing.T) {
	for _, c := range []struct{ contentType, body, expected string }{
		{chat.ToolCallType, `{"id":`, "invalid tool-call part"},
		{chat.ToolCallType, `{"id":"c"}`, `"name" is missing`},
		{chat.ApprovalRequestType, `{}`, `"name" is missing`},
		{chat.ApprovalResponseType, `null`, "got null"},
		{chat.ApprovalResponseType, `{"approved":false,"approved":true}`, "duplicate"},
		{"application/json", `{`, "not valid JSON"},
		{"multipart/mixed; boundary=b", "--b\r\n\r\ntruncated", "multipart"},
	} {
		_, err := chat.Parse(acp.Content{ContentType: c.contentType, Body: []byte(c.body)})
		assert.ErrorContains(t, err, c.expected, c.body)
	}
	_, err := chat.UnmarshalPart([]byte(`{"type":"video"}`))
	assert.ErrorContains(t, err, `unknown part type "video"`)
}

func TestInvalidJSONFromAModelIsKeptAsAString(t *testing.T) {
	parts, err := chat.Parse(newCall("c\xff", "f", `{"a":`).Content())
	require.NoError(t, err)
	assert.Equal(t, []chat.Part{newCall("c\ufffd", "f", `"{\"a\":"`)}, parts)
}

func TestStepNameIdentifiesTheCall(t *testing.T) {
	var counter chat.CallCounter
	first := counter.Assign(newCall("1", "pay", `{"a":1,"b":9007199254740992}`))
	assert.Equal(t, first.StepName(), newCall("2", "pay", `{"b": 9007199254740992, "a": 1}`).StepName())
	names := map[string]bool{first.StepName(): true}
	for _, call := range []chat.ToolCall{
		first, newCall("1", "pay", `{"a":1,"b":9007199254740993}`), newCall("1", "refund", string(first.Input)),
		newCall("", strings.Repeat("é ", 200), ""), newCall("", strings.Repeat("é ", 201), ""),
	} {
		call = counter.Assign(call)
		assert.NotEmpty(t, call.ID)
		assert.NotContains(t, names, call.StepName())
		assert.Regexp(t, `^[!-~]{1,100}$`, call.StepName())
		names[call.StepName()] = true
	}
}
