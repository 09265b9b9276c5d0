package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/examples/support/agent"
)

// An invocation is one call to the model or the shop. Its result contains its Marker, so the log shows whose result was committed.
type invocation struct{ Name, Key, Marker string }

// A recordingBackend is the model and the shop of one server.
type recordingBackend struct {
	// record fails if the server is dead.
	record func(invocation) error
}

func (b recordingBackend) newAgent() *agent.Support {
	return &agent.Support{Model: b.callModel, Shop: b, FollowUpDelay: time.Millisecond}
}

func (b recordingBackend) recordInvocation(name, key string) (marker string, err error) {
	marker = acp.NewADID().String()
	return marker, b.record(invocation{name, key, marker})
}

func (b recordingBackend) callModel(ctx context.Context, messages []chat.Message, emit func(chat.Part) error) error {
	marker, err := b.recordInvocation(fmt.Sprint("model with ", len(messages), " messages"), "")
	if err != nil {
		return err
	}
	return errors.Join(agent.NewScriptedModel(0)(ctx, messages, emit), emit(chat.Usage{Model: marker}))
}

func (b recordingBackend) FindOrder(_ context.Context, orderID string) (agent.Order, error) {
	marker, err := b.recordInvocation("find", "")
	return agent.Order{ID: orderID, Item: marker}, err
}

func (b recordingBackend) RefundOrder(_ context.Context, key, orderID string) (agent.Refund, error) {
	marker, err := b.recordInvocation("refund", key)
	return agent.Refund{OrderID: orderID, Receipt: marker}, err
}

// An invocationLog has the invocations of all servers by name, in order.
type invocationLog struct {
	mu     sync.Mutex
	byName map[string][]invocation
}

func (l *invocationLog) addInvocation(call invocation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byName == nil {
		l.byName = map[string][]invocation{}
	}
	l.byName[call.Name] = append(l.byName[call.Name], call)
}

func (l *invocationLog) listInvocations(name string) []invocation {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.byName[name]
}

// runScenario approves a refund, waits for the follow-up, and returns the dialog's entries.
func runScenario(t *testing.T, binding acp.Binding, address string, invocations *invocationLog) (entries []acp.Entry) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	client, err := acp.NewClient(binding, &acp.ClientOptions{Store: acp.NewMemoryStore()})
	require.NoError(t, err)
	defer client.Close()
	dialog, err := client.Initiate(ctx, address, nil)
	require.NoError(t, err)

	question, err := dialog.Ask(ctx, acp.Text("Please refund order 1042"))
	require.NoError(t, err)
	require.Len(t, question.Waits(), 1)
	require.Empty(t, invocations.listInvocations("refund"), "a refund before the approval")
	_, err = dialog.Ask(ctx, chat.ApprovalResponse{Approved: true}.Content().Settling(question.Waits()[0]))
	require.NoError(t, err)

	closedTurnCount := 0
	for event, err := range dialog.Events(ctx, 0) {
		require.NoError(t, err)
		e, isEntry := event.(acp.Entry)
		if isEntry {
			entries = append(entries, e)
		}
		if e.Target == 0 {
			continue
		}
		if closedTurnCount++; closedTurnCount == 4 {
			break
		} else if closedTurnCount == 3 { // a timer that fired again would precede this turn
			_, err = dialog.Send(ctx, acp.Text("Thanks"))
			require.NoError(t, err)
		}
	}
	return entries
}

// checkScenario checks that each call has one result in the log, and that no invocation followed the one that produced it.
func checkScenario(t *testing.T, entries []acp.Entry, invocations *invocationLog) {
	var markers []string
	getCommittedMarker := func(name string) string {
		calls := invocations.listInvocations(name)
		require.NotEmpty(t, calls, name)
		for _, call := range calls {
			assert.Equal(t, calls[0].Key, call.Key, "the idempotency keys of %s", name)
		}
		return calls[len(calls)-1].Marker
	}
	for _, messageCount := range []int{1, 3, 5, 7, 9} {
		markers = append(markers, getCommittedMarker(fmt.Sprint("model with ", messageCount, " messages")))
	}
	item, receipt := getCommittedMarker("find"), getCommittedMarker("refund")

	var lines, usedMarkers []string
	for _, m := range chat.NewConversation(entries).Messages() {
		assert.Equal(t, chat.StatusDone, m.Status, m.Error)
		for _, part := range m.Parts {
			switch typed := part.Part.(type) {
			case chat.Usage:
				usedMarkers = append(usedMarkers, typed.Model)
			case chat.ToolCall:
				lines = append(lines, typed.Name+": "+string(part.State))
			default:
				lines = append(lines, string(m.Role)+": "+string(typed.Content().Body))
			}
		}
	}
	assert.Equal(t, markers, usedMarkers)
	assert.Equal(t, `user: Please refund order 1042
assistant: Let me look that up.
find_order: output-available
assistant: The `+item+` cost 0 €.
refund_order: output-available
assistant: I refunded order 1042, receipt `+receipt+`.
system: Follow up on the refund of order 1042.
assistant: Has the refund for order 1042 arrived?
user: Thanks
assistant: Which order should I refund? Try 1042 or 1043.`, strings.Join(lines, "\n"))
}
