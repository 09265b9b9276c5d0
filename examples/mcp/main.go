// Command mcp runs the official MCP Go SDK over an ACP dialog. It calls a tool, drops the
// connection while the tool is working, and still gets the result. In this directory:
//
//	go run .
//
// client.go is an mcp.Transport, and server.go makes an mcp.Server an acp.Agent. Each request is a
// turn, and its response is the reply. That needs MCP's sessionless version, 2026-07-28, which the
// SDK prefers. A dialog serves one request at a time, and so not subscriptions/listen.
//
// A dropped connection costs nothing: the tool runs once. If the server restarts on the same
// store in the middle of a call, the tool runs again from its start, and the client, which has
// noticed nothing, gets one result. So a tool with side effects must be idempotent.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"sync/atomic"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
)

func main() { run(context.Background(), os.Stdout) }

func run(ctx context.Context, w io.Writer) {
	agentKey, principalKey := auth.Generate(), auth.Generate()
	network := &cuttable{Binding: webtransport.New(principalKey.TLS())}

	type trip struct {
		City string `json:"city"`
	}
	var runs atomic.Int32
	tools := mcp.NewServer(&mcp.Implementation{Name: "hotels", Version: "1"}, nil)
	mcp.AddTool(tools, &mcp.Tool{Name: "book"}, func(_ context.Context, _ *mcp.CallToolRequest, in trip) (*mcp.CallToolResult, any, error) {
		runs.Add(1)
		fmt.Fprintln(w, "the tool is working, and the connection drops")
		network.cut()
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: "booked a room in " + in.City}}}, nil, nil
	})

	// To outlive a restart, the server would use store/sqlite.
	srv := must(acp.NewServer(agent(tools), &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.Allow(principalKey.Identity())}))
	defer srv.Close()
	ln := must(webtransport.Listen("127.0.0.1:0", agentKey.TLS()))
	go func() { _ = srv.Serve(ln) }()

	client := must(acp.NewClient(network, &acp.ClientOptions{Store: acp.NewMemoryStore()}))
	defer client.Close()
	app := mcp.NewClient(&mcp.Implementation{Name: "app", Version: "1"}, nil)
	session := must(app.Connect(ctx, &transport{client, ln.Address("/mcp").String()}, nil))
	defer session.Close()

	result := must(session.CallTool(ctx, &mcp.CallToolParams{Name: "book", Arguments: trip{"Lisbon"}}))
	fmt.Fprintf(w, "%s (connections: %d, runs of the tool: %d)\n", result.Content[0].(*mcp.TextContent).Text, network.dials.Load(), runs.Load())
}

// cuttable is a binding whose latest connection can be cut.
type cuttable struct {
	acp.Binding
	latest atomic.Pointer[acp.Conn]
	dials  atomic.Int32
}

func (c *cuttable) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := c.Binding.Dial(ctx, address)
	if err == nil {
		c.latest.Store(&conn)
		c.dials.Add(1)
	}
	return conn, err
}

func (c *cuttable) cut() { (*c.latest.Load()).Close() }

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
