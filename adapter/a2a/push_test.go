package acpa2a_test

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"iter"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	acpa2a "github.com/acp/acp/adapter/a2a"
)

type notification struct {
	header http.Header
	task   *a2a.Task
}

// startWebhook returns the URL of a receiver. respond, unless nil, may write a status other than 200.
func startWebhook(t *testing.T, respond http.HandlerFunc) (url string, received chan notification) {
	received = make(chan notification, 100)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body a2a.StreamResponse
		if assert.NoError(t, json.UnmarshalRead(r.Body, &body)) {
			received <- notification{r.Header, body.Event.(*a2a.Task)}
		}
		if respond != nil {
			respond(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL, received
}

func newPushRequest(text string, config *a2a.PushConfig) *a2a.SendMessageRequest {
	request := newRequest(text, a2a.TaskInfo{})
	request.Config = &a2a.SendMessageConfig{PushConfig: config}
	return request
}

func TestPushConfigurationsAndDelivery(t *testing.T) {
	url, received := startWebhook(t, nil)
	server, addresses := startServer(t, scriptedAgent, must(acpa2a.NewPusher(url)), acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, "ada")
		task := client.send(newPushRequest("ask", &a2a.PushConfig{ID: "first", URL: url, Token: "secret", Auth: &a2a.PushAuthInfo{Scheme: "Bearer", Credentials: "secret2"}}))
		first := receive(t, received)
		assert.Equal(t, task.Status, first.task.Status)
		assert.Equal(t, "secret", first.header.Get("A2A-Notification-Token"))
		assert.Equal(t, "Bearer secret2", first.header.Get("Authorization"))

		second := must(client.CreateTaskPushConfig(client.ctx, &a2a.PushConfig{TaskID: task.ID, URL: url + "/second", Token: "other"}))
		require.NoError(t, client.DeleteTaskPushConfig(client.ctx, &a2a.DeleteTaskPushConfigRequest{TaskID: task.ID, ID: "first"}))
		assert.Equal(t, second, must(client.GetTaskPushConfig(client.ctx, &a2a.GetTaskPushConfigRequest{TaskID: task.ID, ID: second.ID})))
		assert.Equal(t, []*a2a.PushConfig{second}, must(client.ListTaskPushConfigs(client.ctx, &a2a.ListTaskPushConfigRequest{TaskID: task.ID})))
		client.sendText("Ada", task.TaskInfo())
		last := receive(t, received)
		assert.Equal(t, "Name? Ada", getArtifactText(last.task))
		assert.Equal(t, "other", last.header.Get("A2A-Notification-Token"))

		for e, err := range server.Dialog(must(acp.ParseADID(task.ContextID))).History(t.Context(), acp.Range{}) {
			require.NoError(t, err)
			assert.NotContains(t, string(e.Body), "secret")
		}
	})
}

func TestPushIsRefusedByDefault(t *testing.T) {
	url, _ := startWebhook(t, nil)
	for pusher, expected := range map[*acpa2a.Pusher]error{nil: a2a.ErrPushNotificationNotSupported, must(acpa2a.NewPusher()): a2a.ErrInvalidParams} {
		_, addresses := startServer(t, scriptedAgent, pusher, acp.ServerOptions{})
		client := addresses.connect(t, protocols[0], "ada")
		_, err := client.SendMessage(client.ctx, newPushRequest("a", &a2a.PushConfig{URL: url}))
		assert.ErrorIs(t, err, expected)
		assert.Empty(t, must(client.ListTasks(client.ctx, &a2a.ListTasksRequest{})).Tasks)
		_, err = client.CreateTaskPushConfig(client.ctx, &a2a.PushConfig{TaskID: client.sendText("a", a2a.TaskInfo{}).ID, URL: url})
		assert.ErrorIs(t, err, expected)
	}
}

func TestPushStaysAtAllowedOrigins(t *testing.T) {
	forbidden, leaked := startWebhook(t, nil)
	allowed, received := startWebhook(t, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, forbidden, http.StatusTemporaryRedirect)
	})
	_, addresses := startServer(t, scriptedAgent, must(acpa2a.NewPusher(allowed)), acp.ServerOptions{})
	client := addresses.connect(t, protocols[0], "ada")
	task := client.send(newPushRequest("ask", &a2a.PushConfig{URL: allowed}))
	for _, config := range []a2a.PushConfig{
		{URL: forbidden}, {URL: allowed + "@" + strings.TrimPrefix(forbidden, "http://")}, {URL: forbidden + "/" + allowed},
		{URL: strings.Replace(allowed, "http", "https", 1)}, {}, {URL: allowed, Token: "a\nb"}, {URL: allowed, Token: strings.Repeat("a", 9000)},
	} {
		config.TaskID = task.ID
		_, err := client.CreateTaskPushConfig(client.ctx, &config)
		assert.ErrorIs(t, err, a2a.ErrInvalidParams, config.URL)
	}
	client.sendText("Ada", task.TaskInfo())
	assert.Equal(t, a2a.TaskStateInputRequired, receive(t, received).task.Status.State)
	assert.Equal(t, a2a.TaskStateCompleted, receive(t, received).task.Status.State) // so the first delivery has ended
	assert.Empty(t, leaked)

	for i := 1; i <= 10; i++ {
		_, err := client.CreateTaskPushConfig(client.ctx, &a2a.PushConfig{TaskID: task.ID, URL: fmt.Sprint(allowed, "/", i)})
		assert.Equal(t, i == 10, err != nil, "configuration %d: %v", i+1, err)
	}
	for _, origin := range []string{"example.org", "https://example.org/path", "https://*.example.org", "ftp://example.org", ""} {
		_, err := acpa2a.NewPusher(origin)
		assert.Error(t, err, origin)
	}
}

func TestPushIsRepeatedAfterAFailure(t *testing.T) {
	t.Parallel()
	var requestCount atomic.Int32
	url, received := startWebhook(t, func(w http.ResponseWriter, _ *http.Request) {
		if requestCount.Add(1) == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	_, addresses := startServer(t, scriptedAgent, must(acpa2a.NewPusher(url)), acp.ServerOptions{})
	addresses.connect(t, protocols[0], "ada").send(newPushRequest("a", &a2a.PushConfig{URL: url}))
	assert.Equal(t, receive(t, received).task, receive(t, received).task)
}

// A countingStore counts the records that are read.
type countingStore struct {
	acp.Store
	recordCount atomic.Int64
}

func (s *countingStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return func(yield func(acp.Record, error) bool) {
		for record, err := range s.Store.Records(ctx, id, r) {
			if s.recordCount.Add(1); !yield(record, err) {
				return
			}
		}
	}
}

func TestPushDoesNotReadTheWholeLog(t *testing.T) {
	const entryCount = 1500
	url, received := startWebhook(t, nil)
	store := &countingStore{Store: acp.NewMemoryStore()}
	server, addresses := startServer(t, scriptedAgent, must(acpa2a.NewPusher(url)), acp.ServerOptions{Store: store})
	client := addresses.connect(t, protocols[0], "ada")
	contextID := client.sendText("a", a2a.TaskInfo{}).ContextID
	for range entryCount {
		must(server.Dialog(must(acp.ParseADID(contextID))).Append(t.Context(), acp.Content{ContentType: "text/plain", Meta: true}))
	}
	client.sendText("b", a2a.TaskInfo{ContextID: contextID})
	client.sendText("c", a2a.TaskInfo{ContextID: contextID})

	store.recordCount.Store(0)
	request := newPushRequest("ask", &a2a.PushConfig{URL: url})
	request.Message.ContextID = contextID
	client.sendText("Ada", client.send(request).TaskInfo())
	assert.Equal(t, a2a.TaskStateInputRequired, receive(t, received).task.Status.State)
	assert.Equal(t, a2a.TaskStateCompleted, receive(t, received).task.Status.State)
	assert.Less(t, store.recordCount.Load(), int64(entryCount))
}
