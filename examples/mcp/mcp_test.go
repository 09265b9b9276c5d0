package main

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
)

func TestTheDemo(t *testing.T) {
	var out strings.Builder
	run(t.Context(), &out)
	assert.Contains(t, out.String(), "booked a room in Lisbon (connections: 2, runs of the tool: 1)")
}

// slow has a session with a server whose one tool takes a minute, and reports progress halfway.
type slow struct {
	*acptest.Rig
	session                 *mcp.ClientSession
	options                 *acp.ServerOptions
	runs, stopped, progress atomic.Int32
}

func (s *slow) agent() acp.Agent {
	server := mcp.NewServer(&mcp.Implementation{Name: "slow"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "slow"}, func(ctx context.Context, r *mcp.CallToolRequest, _ any) (*mcp.CallToolResult, any, error) {
		s.runs.Add(1)
		select {
		case <-ctx.Done():
			s.stopped.Add(1)
			return nil, nil, ctx.Err()
		case <-time.After(30 * time.Second):
		}
		err := r.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: "p", Progress: 1})
		time.Sleep(30 * time.Second)
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: "done"}}}, nil, err
	})
	return agent(server)
}

func withSlow(t *testing.T, test func(*testing.T, *slow)) {
	synctest.Test(t, func(t *testing.T) {
		s := &slow{options: &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.Allow(acptest.Principal)}}
		s.Rig = acptest.Start(t, s.agent(), s.options)
		client := mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
			ProgressNotificationHandler: func(context.Context, *mcp.ProgressNotificationClientRequest) { s.progress.Add(1) },
		})
		var err error
		s.session, err = client.Connect(t.Context(), &transport{s.Client, acptest.Address}, nil)
		require.NoError(t, err)
		defer s.session.Close()
		test(t, s)
	})
}

func (s *slow) requireDone(t *testing.T) {
	result, err := s.session.CallTool(t.Context(), &mcp.CallToolParams{Name: "slow"})
	require.NoError(t, err)
	assert.Equal(t, "done", result.Content[0].(*mcp.TextContent).Text)
	synctest.Wait()
	assert.EqualValues(t, 1, s.progress.Load())
}

func TestACallSurvivesAnHourOffline(t *testing.T) {
	withSlow(t, func(t *testing.T, s *slow) {
		began := time.Now()
		time.AfterFunc(time.Second, func() {
			s.Network.SetFaults(acptest.Faults{Offline: true})
			s.Network.Break()
			time.Sleep(time.Hour)
			s.Network.SetFaults(acptest.Faults{})
		})
		s.requireDone(t)
		assert.Greater(t, time.Since(began), time.Hour)
		assert.EqualValues(t, 1, s.runs.Load())
	})
}

func TestARestartRunsTheToolAgain(t *testing.T) {
	withSlow(t, func(t *testing.T, s *slow) {
		time.AfterFunc(time.Second, func() {
			ln := s.Network.Listen(acptest.Agent)
			s.Server.Close()
			srv := must(acp.NewServer(s.agent(), s.options))
			t.Cleanup(func() { srv.Close() })
			_ = srv.Serve(ln)
		})
		s.requireDone(t)
		assert.EqualValues(t, 2, s.runs.Load())
	})
}

func TestCancelStopsTheTool(t *testing.T) {
	withSlow(t, func(t *testing.T, s *slow) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := s.session.CallTool(ctx, &mcp.CallToolParams{Name: "slow"})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		s.requireDone(t)
		assert.EqualValues(t, 1, s.stopped.Load())
	})
}

func TestWhatIsNotServedIsRefused(t *testing.T) {
	withSlow(t, func(t *testing.T, s *slow) {
		_, err := s.Dialog().Ask(t.Context(), acp.Text("hello"))
		assert.ErrorContains(t, err, "not a JSON-RPC request")
		old := &mcp.ClientSessionOptions{ProtocolVersion: "2025-11-25"}
		_, err = mcp.NewClient(&mcp.Implementation{Name: "old"}, nil).Connect(t.Context(), &transport{s.Client, acptest.Address}, old)
		assert.ErrorContains(t, err, "initialize needs a lasting session")
	})
}

// The SDK repeats a call with the answers to its input requests, so each round is a turn. Its request for list changes is refused.
func TestElicitationNeedsNoSession(t *testing.T) {
	server := mcp.NewServer(&mcp.Implementation{Name: "deployer"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "deploy"}, func(_ context.Context, r *mcp.CallToolRequest, _ any) (*mcp.CallToolResult, any, error) {
		response, isAnswered := r.Params.InputResponses["confirm"].(*mcp.ElicitResult)
		if !isAnswered {
			return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"confirm": &mcp.ElicitParams{Message: "Deploy?"}}}, nil, nil
		}
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: response.Action}}}, nil, nil
	})
	client := mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
		ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			return &mcp.ElicitResult{Action: "decline"}, nil
		},
		ToolListChangedHandler: func(context.Context, *mcp.ToolListChangedRequest) {},
	})
	session, err := client.Connect(t.Context(), &transport{acptest.Start(t, agent(server), nil).Client, acptest.Address}, nil)
	require.NoError(t, err)
	defer session.Close()
	assert.Equal(t, "2026-07-28", session.InitializeResult().ProtocolVersion)
	result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "deploy"})
	require.NoError(t, err)
	assert.Equal(t, "decline", result.Content[0].(*mcp.TextContent).Text)
}
