package acpa2a_test

import (
	"context"
	"iter"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2aclient"
	"github.com/a2aproject/a2a-go/v2/a2aevent"
	a2agrpc "github.com/a2aproject/a2a-go/v2/a2agrpc/v1"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	acpa2a "github.com/acp/acp/adapter/a2a"
)

const testTimeout = 2 * time.Minute

var (
	protocols    = []a2a.TransportProtocol{a2a.TransportProtocolJSONRPC, a2a.TransportProtocolHTTPJSON, a2a.TransportProtocolGRPC}
	agentAddress = must(acp.ParseAddress(acptest.Address))
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newOptions returns options for which a bearer token is the name of its account.
func newOptions(pusher *acpa2a.Pusher) *acpa2a.Options {
	return &acpa2a.Options{
		Address: agentAddress, Pusher: pusher,
		ExtendedCard: &a2a.AgentCard{
			Name: "extended", Description: "A test agent.", Version: "1", DefaultInputModes: []string{"text/plain"}, DefaultOutputModes: []string{"text/plain"},
			SupportedInterfaces: []*a2a.AgentInterface{a2a.NewAgentInterface("http://127.0.0.1:1", protocols[0])},
			Skills:              []a2a.AgentSkill{{ID: "test", Name: "Test", Description: "A test skill.", Tags: []string{"test"}}},
		},
		Card:         &a2a.AgentCard{Capabilities: a2a.AgentCapabilities{Streaming: true, ExtendedAgentCard: true, PushNotifications: pusher != nil}},
		Authenticate: acpa2a.BearerToken(func(_ context.Context, token string) (acp.Grant, error) { return acp.Grant{Subject: token}, nil }),
	}
}

// endpoints are the TCP addresses of a handler.
type endpoints struct{ http, grpc string }

func serveHandler(handler a2asrv.RequestHandler) (_ endpoints, stop func()) {
	httpListener, grpcListener := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	mux := http.NewServeMux()
	mux.Handle("/rpc", a2asrv.NewJSONRPCHandler(handler))
	mux.Handle("/", a2asrv.NewRESTHandler(handler))
	httpServer, grpcServer := &http.Server{Handler: mux}, grpc.NewServer()
	a2agrpc.NewHandler(handler).RegisterWith(grpcServer)
	go func() { _ = httpServer.Serve(httpListener) }()
	go func() { _ = grpcServer.Serve(grpcListener) }()
	return endpoints{httpListener.Addr().String(), grpcListener.Addr().String()}, func() {
		httpServer.Close()
		grpcServer.Stop()
	}
}

// startServer serves an agent in this process. pusher may be nil.
func startServer(t *testing.T, agent acp.Agent, pusher *acpa2a.Pusher, opts acp.ServerOptions) (*acp.Server, endpoints) {
	if pusher != nil {
		opts.OnTurnClosed = pusher.OnTurnClosed
	}
	server := acptest.Start(t, agent, &opts).Server
	addresses, stop := serveHandler(must(acpa2a.NewHandler(server, newOptions(pusher))))
	t.Cleanup(stop)
	return server, addresses
}

// A testClient is a2a-go's client, for one account.
type testClient struct {
	*a2aclient.Client
	t   *testing.T
	ctx context.Context
}

func (e endpoints) connect(t *testing.T, protocol a2a.TransportProtocol, account string) *testClient {
	url := map[a2a.TransportProtocol]string{protocols[0]: "http://" + e.http + "/rpc", protocols[1]: "http://" + e.http, protocols[2]: e.grpc}[protocol]
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	client := must(a2aclient.NewFromEndpoints(ctx, []*a2a.AgentInterface{a2a.NewAgentInterface(url, protocol)},
		a2agrpc.WithGRPCTransport(grpc.WithTransportCredentials(insecure.NewCredentials()))))
	t.Cleanup(func() {
		cancel()
		_ = client.Destroy()
	})
	if account != "" {
		ctx = a2aclient.AttachServiceParams(ctx, a2aclient.ServiceParams{"authorization": {"Bearer " + account}})
	}
	return &testClient{client, t, ctx}
}

func runOnEachProtocol(t *testing.T, test func(*testing.T, a2a.TransportProtocol)) {
	for _, protocol := range protocols {
		t.Run(string(protocol), func(t *testing.T) { test(t, protocol) })
	}
}

// newRequest returns a text message. info may name a task or a context.
func newRequest(text string, info a2a.TaskInfo) *a2a.SendMessageRequest {
	return &a2a.SendMessageRequest{Message: a2a.NewMessageForTask(a2a.MessageRoleUser, info, a2a.NewTextPart(text))}
}

func (c *testClient) send(request *a2a.SendMessageRequest) *a2a.Task {
	c.t.Helper()
	result, err := c.SendMessage(c.ctx, request)
	require.NoError(c.t, err)
	require.IsType(c.t, &a2a.Task{}, result)
	return result.(*a2a.Task)
}

func (c *testClient) sendText(text string, info a2a.TaskInfo) *a2a.Task {
	c.t.Helper()
	return c.send(newRequest(text, info))
}

func (c *testClient) getTask(id a2a.TaskID) *a2a.Task {
	c.t.Helper()
	task, err := c.GetTask(c.ctx, &a2a.GetTaskRequest{ID: id})
	require.NoError(c.t, err)
	return task
}

// A taskStream applies a stream's events to its task, as a client does.
type taskStream struct {
	t    *testing.T
	next func() (a2a.Event, error, bool)
	task *a2a.Task
}

func (c *testClient) openStream(events iter.Seq2[a2a.Event, error]) *taskStream {
	c.t.Helper()
	next, stop := iter.Pull2(events)
	c.t.Cleanup(stop)
	first, err, _ := next()
	require.NoError(c.t, err)
	require.IsType(c.t, &a2a.Task{}, first)
	return &taskStream{c.t, next, first.(*a2a.Task)}
}

func (c *testClient) streamText(text string, info a2a.TaskInfo) *taskStream {
	return c.openStream(c.SendStreamingMessage(c.ctx, newRequest(text, info)))
}

// readEvent reports whether the stream had another event.
func (s *taskStream) readEvent() bool {
	s.t.Helper()
	event, err, ok := s.next()
	require.NoError(s.t, err)
	if ok {
		s.task, err = a2aevent.ApplyShallowUpdate(s.task, event)
		require.NoError(s.t, err)
	}
	return ok
}

func (s *taskStream) readUntilText(expected string) {
	s.t.Helper()
	for getArtifactText(s.task) != expected {
		require.True(s.t, s.readEvent(), "the stream has ended with the text %q", getArtifactText(s.task))
	}
}

func (s *taskStream) readToEnd() *a2a.Task {
	s.t.Helper()
	for s.readEvent() {
	}
	return s.task
}

func joinText(parts a2a.ContentParts) string {
	var text strings.Builder
	for _, part := range parts {
		text.WriteString(part.Text())
	}
	return text.String()
}

func getArtifactText(task *a2a.Task) (text string) {
	for _, artifact := range task.Artifacts {
		text += joinText(artifact.Parts)
	}
	return text
}

func listHistoryTexts(task *a2a.Task) (texts []string) {
	for _, message := range task.History {
		texts = append(texts, joinText(message.Parts))
	}
	return texts
}

// newExecutor returns an executor that announces a new task, and then calls run.
func newExecutor(run func(ctx context.Context, execCtx *a2asrv.ExecutorContext, emit func(a2a.Event))) a2asrv.AgentExecutorFunc {
	return func(ctx context.Context, execCtx *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
		return func(yield func(a2a.Event, error) bool) {
			isOpen := execCtx.StoredTask != nil || yield(a2a.NewSubmittedTask(execCtx, execCtx.Message), nil)
			run(ctx, execCtx, func(event a2a.Event) { isOpen = isOpen && yield(event, nil) })
		}
	}
}

func newStatus(execCtx *a2asrv.ExecutorContext, state a2a.TaskState, text string) a2a.Event {
	return a2a.NewStatusUpdateEvent(execCtx, state, a2a.NewMessageForTask(a2a.MessageRoleAgent, execCtx, a2a.NewTextPart(text)))
}

// newHotel returns an executor that asks twice, and then streams its answer. pause is called between the two chunks.
func newHotel(pause func(context.Context)) a2asrv.AgentExecutorFunc {
	return newExecutor(func(ctx context.Context, execCtx *a2asrv.ExecutorContext, emit func(a2a.Event)) {
		switch task := execCtx.StoredTask; {
		case task == nil:
			emit(a2a.NewArtifactEvent(execCtx, a2a.NewTextPart("Offer. ")))
			emit(newStatus(execCtx, a2a.TaskStateInputRequired, "Nights?"))
		case task.Status.State == a2a.TaskStateInputRequired:
			emit(newStatus(execCtx, a2a.TaskStateAuthRequired, "Sign in."))
		default:
			first := a2a.NewArtifactEvent(execCtx, a2a.NewTextPart(task.History[0].Parts[0].Text()))
			emit(first)
			pause(ctx)
			emit(a2a.NewArtifactUpdateEvent(execCtx, first.Artifact.ID, a2a.NewTextPart(", nights: "+task.History[2].Parts[0].Text())))
			emit(newStatus(execCtx, a2a.TaskStateCompleted, "Booked."))
		}
	})
}

func receive[T any](t *testing.T, values <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-values:
	case <-time.After(testTimeout):
		require.FailNow(t, "timeout while waiting for a value")
	}
	return value
}
