package main

import (
	"context"
	"net/http"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// serveMCP returns a function that opens sessions with srv over streamable HTTP.
func serveMCP(e *env, srv *mcp.Server, opts *mcp.ClientOptions, http2 bool) func() *mcp.ClientSession {
	url, httpClient := serveHTTPS(e, mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return srv }, nil), http2)
	client := mcp.NewClient(&mcp.Implementation{Name: "bench"}, opts)
	return func() *mcp.ClientSession {
		session := must(client.Connect(e.ctx, &mcp.StreamableClientTransport{Endpoint: url, HTTPClient: httpClient}, nil))
		e.closeAtEnd(session)
		return session
	}
}

func mcpTokens(n int) side {
	return newStatelessSide(func(e *env) sample {
		n := scaleCount(n)
		srv := mcp.NewServer(&mcp.Implementation{Name: "bench"}, nil)
		mcp.AddTool(srv, &mcp.Tool{Name: "go"}, func(ctx context.Context, req *mcp.CallToolRequest, _ struct{}) (*mcp.CallToolResult, any, error) {
			for i := range n {
				check(req.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: "t", Progress: float64(i), Message: token}))
			}
			return &mcp.CallToolResult{}, nil, nil
		})
		seen, all := 0, make(chan struct{}, 1)
		session := serveMCP(e, srv, &mcp.ClientOptions{ProgressNotificationHandler: func(context.Context, *mcp.ProgressNotificationClientRequest) {
			if seen++; seen%n == 0 {
				all <- struct{}{}
			}
		}}, false)()
		result := measureRate(1, func(int) {
			must(session.CallTool(e.ctx, &mcp.CallToolParams{Name: "go", Meta: mcp.Meta{"progressToken": "t"}}))
			<-all
		})
		return sample{value: result.value * float64(n)}
	})
}

// mcpIdle holds sessions that share HTTP/2 connections. Each has its stream for the server's messages, as an attached dialog can be sent entries.
func mcpIdle(n int) side {
	return newStatelessSide(func(e *env) sample {
		n := max(scaleCount(n), 100) // fewer would weigh less than what the side before is still freeing
		connect := serveMCP(e, mcp.NewServer(&mcp.Implementation{Name: "bench"}, nil), nil, true)
		connect()
		return measureMemoryPerItem(n, func() {
			for range n {
				connect()
			}
		})
	})
}
