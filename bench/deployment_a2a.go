//go:build unix

package main

import (
	"context"
	"fmt"
	"io"
	"iter"
	"net"
	"strconv"
	"sync"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
	"github.com/a2aproject/a2a-go/v2/a2asrv/taskstore"
)

// a2aSystem streams each token as an update of one artifact, on gRPC.
var a2aSystem = system{serverKind: "a2a", connect: func(e *env, address string) remoteClient {
	client := dialA2AGRPC(e, address)
	streamTokens := func(tokenCount int, w io.Writer) {
		request := &a2a.SendMessageRequest{Message: a2a.NewMessage(a2a.MessageRoleUser, a2a.NewTextPart(strconv.Itoa(tokenCount)))}
		receivedCount := 0
		for event, err := range client.SendStreamingMessage(e.ctx, request) {
			check(err)
			if update, ok := event.(*a2a.TaskArtifactUpdateEvent); ok {
				must(io.WriteString(w, update.Artifact.Parts[0].Text()))
				receivedCount++
			}
		}
		if receivedCount != tokenCount {
			panic(fmt.Sprintf("a2a-go streamed %d tokens, expected %d", receivedCount, tokenCount))
		}
	}
	streamTokens(1, io.Discard)
	return remoteClient{streamTokens: streamTokens}
}}

func startA2AServer(config serverConfig) string {
	executor := a2asrv.AgentExecutorFunc(func(_ context.Context, ec *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
		return func(yield func(a2a.Event, error) bool) {
			if !yield(a2a.NewSubmittedTask(ec, ec.Message), nil) {
				return
			}
			artifactID, isFirst := a2a.NewArtifactID(), true
			for token := range generateTokens(must(strconv.Atoi(ec.Message.Parts[0].Text()))) {
				update := a2a.NewArtifactUpdateEvent(ec, artifactID, a2a.NewTextPart(string(token)))
				if update.Append, isFirst = !isFirst, false; !yield(update, nil) {
					return
				}
			}
			yield(a2a.NewStatusUpdateEvent(ec, a2a.TaskStateCompleted, nil), nil)
		}
	})
	store := &appendOnlyTaskStore{Store: taskstore.NewInMemory(nil), events: map[a2a.TaskID][]a2a.Event{}}
	handler := a2asrv.NewHandler(executor, a2asrv.WithTaskStore(store), a2asrv.WithUpdateMaterializer(taskstore.NewNoOpUpdateMaterializer()))
	listener := must(net.Listen("tcp", config.Listen))
	go func() { check(newA2AGRPCServer(handler).Serve(listener)) }()
	return listener.Addr().String()
}

// An appendOnlyTaskStore keeps each update as an event, in memory. The default store copies the whole task for each token.
type appendOnlyTaskStore struct {
	taskstore.Store
	mu     sync.Mutex
	events map[a2a.TaskID][]a2a.Event
}

func (s *appendOnlyTaskStore) Update(_ context.Context, request *taskstore.UpdateRequest) (taskstore.TaskVersion, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events[request.Task.ID] = append(s.events[request.Task.ID], request.Event)
	return request.PrevVersion + 1, nil
}
