package acphttp_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
)

func TestOpenAPIDocumentIsValidAndServed(t *testing.T) {
	f := startFixture(t)
	document, err := openapi3.NewLoader().LoadFromFile("openapi.json")
	require.NoError(t, err)
	require.NoError(t, document.Validate(t.Context()))
	assert.Contains(t, f.call(200, "GET /openapi.json", ""), `"openapi"`)
	for path, item := range document.Paths.Map() {
		for method := range item.Operations() {
			f.signInAs("invalid").call(401, method+" "+path, "") // a route that is missing gives 404 or 405
		}
	}
}

func TestCreateListUpdateDelete(t *testing.T) {
	f := startFixture(t)
	unnamed := f.callJSON(201, "POST /dialogs", "")
	named := f.callJSON(201, "POST /dialogs", `{"name":"trip"}`)
	assert.Equal(t, named.ID, f.callJSON(200, "POST /dialogs", `{"name":"trip"}`).ID)
	assert.Equal(t, "echo: hello\n", f.askText(named.ID, "hello"))

	page := f.callJSON(200, "GET /dialogs?limit=1", "")
	require.Len(t, page.Dialogs, 1)
	rest := f.callJSON(200, "GET /dialogs?cursor="+page.Next, "")
	require.Len(t, rest.Dialogs, 1)
	assert.ElementsMatch(t, []string{named.ID, unnamed.ID}, []string{page.Dialogs[0].ID, rest.Dialogs[0].ID})

	updated := f.callJSON(200, "PATCH /dialogs/trip", `{"title":"Lisbon","archived":true,"values":{"pin":"1"}}`)
	assert.Equal(t, []any{"trip", "Lisbon", "echo: hello", map[string]string{"pin": "1"}}, []any{updated.Name, updated.Title, updated.Preview, updated.Values})
	assert.Equal(t, named.ID, f.callJSON(200, "GET /dialogs?archived=true", "").Dialogs[0].ID)

	f.call(204, "DELETE /dialogs/trip", "")
	f.call(204, "DELETE /dialogs/"+unnamed.ID, "")
	f.call(404, "GET /dialogs/trip", "")
	f.call(404, "POST /dialogs/"+unnamed.ID+"/messages", `{"text":"hello"}`)
	assert.Zero(t, f.countDialogs())
}

func TestIdempotencyKeyMakesOneTurn(t *testing.T) {
	f := startFixture(t)
	var requests sync.WaitGroup
	for _, replica := range []*fixture{f, f, f.startReplica(), f.startReplica()} {
		requests.Go(func() {
			assert.Equal(t, "echo: once\n", replica.call(200, "POST /dialogs/new/messages", `{"text":"once"}`, "Idempotency-Key", "k", "Accept", "text/plain"))
		})
	}
	requests.Wait()
	assert.Equal(t, []string{"once", "echo: once"}, listTexts(f.callJSON(200, "GET /dialogs/new/entries", "").Entries))
	f.call(422, "POST /dialogs/new/messages", `{"text":"other"}`, "Idempotency-Key", "k")
}

func TestEntriesArePaged(t *testing.T) {
	f := startFixture(t)
	for i := range 5 {
		f.call(201, "POST /dialogs/d/messages", fmt.Sprintf(`{"text":"%d","meta":true}`, i+1))
	}
	for query, expected := range map[string]string{
		"": "12345", "limit=2": "45+", "after=0&limit=2": "12+", "after=3": "45", "before=3": "12", "before=5&limit=1": "4+", "after=1&before=4": "23", "before=1": "", "after=9": "",
	} {
		page := f.callJSON(200, "GET /dialogs/d/entries?"+query, "")
		assert.Equal(t, expected, strings.Join(listTexts(page.Entries), "")+map[bool]string{true: "+"}[page.HasMore], query)
	}
}

func TestEventsResumeInMidAnswerOnAnotherReplica(t *testing.T) {
	f := startFixture(t, withPostgres)
	other := f.startReplica()
	first := f.openEvents("POST /dialogs/d/messages", `{"text":"stream gate"}`, "Accept", "text/event-stream")
	first.expectEvent("entry", "stream gate")
	afterInput := first.lastID
	first.expectEvent("progress", firstHalf)

	other.openEvents("GET /dialogs/d/events", "", "Last-Event-ID", afterInput).expectEvent("progress", firstHalf)
	partial := other.openEvents("GET /dialogs/d/events", "", "Last-Event-ID", strings.Replace(first.lastID, fmt.Sprintf(":%d:", len(firstHalf)), ":4:", 1))
	assert.Equal(t, 4, partial.expectEvent("progress", firstHalf[4:]).Offset)

	resumed := other.openEvents("GET /dialogs/d/events?after=0", "", "Last-Event-ID", first.lastID)
	f.openGate("gate")
	for _, events := range []*eventReader{first, resumed} {
		name, data := events.readEvent()
		if name == "progress" { // unless the entry has overtaken it
			assert.Equal(t, []any{len(firstHalf), secondHalf}, []any{data.Offset, data.Text})
			name, data = events.readEvent()
		}
		assert.Equal(t, []any{"entry", firstHalf + secondHalf}, []any{name, data.Text})
	}
	first.expectEvent("", "")
}

func TestResumedProgressOfAnEarlierAttemptIsDiscarded(t *testing.T) {
	f := startFixture(t)
	events := f.openEvents("POST /dialogs/d/messages", `{"text":"stream gate"}`, "Accept", "text/event-stream")
	shown := events.skipTo("progress")
	f.server.Close()
	assert.Equal(t, 503, events.expectEvent("failure", "").Status)

	f = f.startReplica()
	resumed := f.openEvents("GET /dialogs/d/events", "", "Last-Event-ID", events.lastID)
	assert.Equal(t, shown.Cursor, resumed.expectEvent("discard", "").Cursor)
	assert.Zero(t, resumed.expectEvent("progress", firstHalf).Offset)
	f.openGate("gate")
	resumed.skipTo("entry")

	late := f.openEvents("GET /dialogs/d/events", "", "Last-Event-ID", events.lastID)
	assert.Equal(t, shown.Cursor, late.expectEvent("discard", "").Cursor)
	late.expectEvent("entry", firstHalf+secondHalf)
}

func TestDiscardedStream(t *testing.T) {
	f := startFixture(t)
	events := f.openEvents("POST /dialogs/d/messages", `{"text":"discard gate"}`, "Accept", "text/event-stream")
	shown := events.skipTo("progress")
	f.openGate("gate")
	assert.Equal(t, shown.Cursor, events.skipTo("discard").Cursor)
}

func TestEventsAfterALostEntryStartWithARollback(t *testing.T) {
	f := startFixture(t)
	f.askText("d", "one")
	otherHash := acp.Digest{1}.String()
	for _, lastID := range []string{"1:" + otherHash, "2:" + otherHash, "3"} {
		events := f.openEvents("GET /dialogs/d/events?after="+lastID, "")
		assert.EqualValues(t, 1, events.expectEvent("rollback", "").First)
		events.expectEvent("entry", "one")
	}
	f.openEvents("GET /dialogs/d/events?after=1", "").expectEvent("entry", "echo: one")
}

func TestEventsEndWithTheDialog(t *testing.T) {
	f := startFixture(t)
	id, err := acp.ParseADID(f.callJSON(201, "POST /dialogs", `{"name":"d"}`).ID)
	require.NoError(t, err)
	events := f.openEvents("GET /dialogs/d/events", "")
	require.NoError(t, f.server.Dialog(id).Terminate(t.Context(), "done"))
	assert.Equal(t, "system", events.skipTo("entry").Type)
	events.expectEvent("", "")
	f.call(204, "GET /dialogs/d/events", "", "Last-Event-ID", events.lastID)
	f.call(410, "POST /dialogs/d/messages", `{"text":"hello"}`)

	f.askText("deleted", "hello")
	events = f.openEvents("GET /dialogs/deleted/events?after=1", "")
	events.skipTo("entry")
	f.call(204, "DELETE /dialogs/deleted", "")
	assert.Equal(t, 404, events.expectEvent("failure", "").Status)
}

func TestAnswerWaitsAndQuestions(t *testing.T) {
	f := startFixture(t)
	assert.Equal(t, "Which city?\n[waiting for city]\n", f.askText("d", "question"))
	answer := fmt.Sprintf(`{"text":"Porto","wait":%q}`, f.callJSON(200, "GET /dialogs/d/waits", "").Waits[0].ID)
	for range 2 {
		assert.Equal(t, "Which city?\nbooked Porto\n", f.call(200, "POST /dialogs/d/messages", answer, "Accept", "text/plain", "Idempotency-Key", "k"))
	}
	f.call(422, "POST /dialogs/d/messages", answer)

	f.askText("d", "approve a")
	wait := f.callJSON(200, "GET /dialogs/d/entries?limit=1", "").Entries[0].Waits[0]
	answer = fmt.Sprintf(`{"parts":[{"type":"approval-response","approved":true}],"wait":%q}`, wait.ID)
	assert.Equal(t, "refunded\n", f.call(200, "POST /dialogs/d/messages", answer, "Accept", "text/plain"))

	f.askText("d", "ask")
	answer = fmt.Sprintf(`{"text":"yes","question":%q}`, f.callJSON(200, "GET /dialogs/d/entries?limit=1", "").Entries[0].Hash)
	assert.Equal(t, "echo: answered yes\n", f.call(200, "POST /dialogs/d/messages", answer, "Accept", "text/plain"))
}

func TestCancelAndRetry(t *testing.T) {
	f := startFixture(t)
	for _, body := range []string{`{"input":1}`, ""} {
		events := f.openEvents("POST /dialogs/d/messages", `{"text":"stream never"}`, "Accept", "text/event-stream")
		events.skipTo("progress")
		f.startReplica().call(204, "POST /dialogs/d/cancel", body)
		assert.True(t, events.skipTo("entry").Abort.Cancelled)
	}
	f.call(422, "POST /dialogs/d/cancel", `{"input":2}`)

	f.askText("d", "question")
	f.call(204, "POST /dialogs/d/cancel", fmt.Sprintf(`{"wait":%q}`, f.callJSON(200, "GET /dialogs/d/waits", "").Waits[0].ID))
	assert.Empty(t, f.callJSON(200, "GET /dialogs/d/waits", "").Waits)

	assert.Equal(t, "[the model is down]\n", f.askText("failing", "fail model"))
	f.openGate("model")
	f.call(422, "POST /dialogs/failing/retry", `{"abort":1}`)
	for range 2 {
		assert.Contains(t, f.call(200, "POST /dialogs/failing/retry", `{"abort":2}`, "Accept", "text/plain"), "paid")
	}
	payments, err := os.ReadFile(filepath.Join(f.agent.directory, "model.count"))
	require.NoError(t, err)
	assert.Len(t, payments, 1)
}

func TestAssetsAndForks(t *testing.T) {
	f := startFixture(t)
	source := f.callJSON(201, "POST /dialogs", `{"name":"d"}`)
	const page = "<script>alert(1)</script>"
	part := f.call(201, "POST /dialogs/d/assets?name=a.html", page, "Content-Type", "text/html")
	assert.Equal(t, "echo: see [a.html "+page+"]\n", f.call(200, "POST /dialogs/d/messages", `{"text":"see","parts":[`+part+`]}`, "Accept", "text/plain"))
	f.askText("d", "second")

	fork := f.callJSON(201, "POST /dialogs/d/forks", `{"through":2,"name":"copy"}`)
	assert.Equal(t, []any{source.ID, "copy", uint64(3)}, []any{fork.ForkOf, fork.Name, fork.LastSeq})
	assert.Equal(t, fork.ID, f.callJSON(201, "POST /dialogs/d/forks", `{"through":2,"name":"copy"}`).ID)
	f.call(409, "POST /dialogs/d/forks", `{"through":4,"name":"copy"}`)
	f.call(204, "DELETE /dialogs/"+source.ID, "")

	_, ref, _ := strings.Cut(part, `"ref":"`)
	path := "GET /dialogs/copy/assets/" + ref[:50]
	assert.Equal(t, page, f.call(200, path, ""))
	header := f.open(path, "").Header
	assert.Equal(t, []string{"application/octet-stream", "attachment", "nosniff"}, []string{header.Get("Content-Type"), header.Get("Content-Disposition"), header.Get("X-Content-Type-Options")})
	f.call(404, "GET /dialogs/copy/assets/"+acp.Digest{1}.String(), "")

	for content, expectedType := range map[string]string{"GIF89a" + strings.Repeat("x", 100_000): "image/gif", "": "application/octet-stream"} {
		_, ref, _ = strings.Cut(f.call(201, "POST /dialogs/copy/assets", content, "Content-Type", "text/html"), `"ref":"`)
		response := f.open("GET /dialogs/copy/assets/"+ref[:50], "")
		data, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		assert.Equal(t, []string{content, expectedType}, []string{string(data), response.Header.Get("Content-Type")})
	}
}

func TestADIDNamesAChatAcrossEdits(t *testing.T) {
	f := startFixture(t)
	sendText := func(id, text string) {
		f.call(200, "POST /chat", formatChatRequest(id, fmt.Sprintf(`{"type":"text","text":%q}`, text)))
	}
	for _, name := range []string{"", "named"} {
		root := f.callJSON(201, "POST /dialogs", fmt.Sprintf(`{"name":%q}`, name)).ID
		sendText(root, "first")
		sendText(root, "second") // the same message ID, so an edit
		fork := f.callJSON(200, "GET /dialogs", "").Dialogs[0].ID
		sendText(fork, "third")
		for _, id := range []string{root, fork, cmp.Or(name, root)} {
			assert.Contains(t, f.call(200, "GET /chat/"+id+"/messages", ""), "echo: third")
		}

		copied := f.callJSON(201, "POST /dialogs/"+root+"/forks", `{"through":2}`)
		assert.Empty(t, copied.Name)
		assert.Contains(t, f.call(200, "GET /chat/"+copied.ID+"/messages", ""), "echo: first")
		f.call(204, "DELETE /chat/"+copied.ID, "")
		f.call(409, "DELETE /dialogs/"+root, "")
		f.call(204, "DELETE /dialogs/"+f.callJSON(200, "GET /dialogs", "").Dialogs[0].ID, "")
		assert.Zero(t, f.countDialogs())
	}
}

func TestMessageThatReturnsInAnotherProtocolIsNoEdit(t *testing.T) {
	f := startFixture(t)
	f.call(200, "POST /chat", formatChatRequest("c", `{"type":"file","filename":"a.txt","mediaType":"text/csv","url":"data:,data"},`+helloPart))
	f.call(200, "POST /ag-ui", formatAGUIRequest("c", `[{"type":"document","source":{"type":"data","value":"ZGF0YQ==","mimeType":"text/csv"}},`+helloPart+`]`))
	assert.Equal(t, 1, f.countDialogs())
	assert.EqualValues(t, 2, f.callJSON(200, "GET /dialogs/c", "").LastSeq)
}

func TestDialogContinuesOverWebTransport(t *testing.T) {
	listener, err := webtransport.Listen("127.0.0.1:0", agentKey.TLS())
	require.NoError(t, err)
	f := startFixture(t, func(f *fixture) { f.serverOptions.Signatures.Signer = agentKey })
	go func() { _ = f.server.Serve(listener) }()
	f.call(200, "POST /chat", `{"id":"shared","messages":[{"id":"m","role":"user","parts":[{"type":"text","text":"question"}]}]}`)
	id, err := acp.ParseADID(f.callJSON(200, "GET /dialogs/shared", "").ID)
	require.NoError(t, err)

	store, ctx := acp.NewMemoryStore(), bt.Context(t)
	client := bt.Client(t, webtransport.New(auth.Generate().TLS()), acp.ClientOptions{
		Store: store, Token: func(context.Context, acp.Address) (string, error) { return "alice", nil },
	})
	dialog, err := client.Resume(ctx, listener.Address("/agent").String(), id)
	require.NoError(t, err)
	waits, err := dialog.Waits(ctx)
	require.NoError(t, err)
	reply, err := dialog.Ask(ctx, acp.Text("Porto").Settling(waits[0]))
	require.NoError(t, err)
	assert.Equal(t, "booked Porto", string(reply.Body))
	assert.Equal(t, "echo: back\n", f.askText("shared", "back"))
	_, err = dialog.Ask(ctx, acp.Text("last"))
	require.NoError(t, err)

	var transcript bytes.Buffer
	require.NoError(t, acp.WriteTranscript(ctx, &transcript, store, id))
	verified, err := acp.VerifyTranscript(&transcript, acp.Signatures{})
	require.NoError(t, err)
	assert.EqualValues(t, 8, verified.Tail.Seq)

	begun, err := client.Initiate(ctx, listener.Address("/agent").String(), nil)
	require.NoError(t, err)
	_, err = begun.Ask(ctx, acp.Text("native"))
	require.NoError(t, err)
	assert.Contains(t, f.call(200, "GET /chat/"+begun.ID().String()+"/messages", ""), "echo: native")
}
