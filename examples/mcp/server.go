package main

import (
	"context"
	"errors"
	"io"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/acp/acp"
)

const contentType = "application/json"

// agent answers each input, a JSON-RPC request, in an MCP session that lasts for that turn alone.
// So nothing is in memory that a restart could lose.
func agent(server *mcp.Server) acp.Agent {
	return acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		message, _ := jsonrpc.DecodeMessage(t.Input.Body)
		request, ok := message.(*jsonrpc.Request)
		switch {
		case !ok || !request.IsCall():
			return &acp.AbortError{Reason: "the input is not a JSON-RPC request"}
		case request.Method == "initialize" || request.Method == "subscriptions/listen":
			return &acp.AbortError{Reason: request.Method + " needs a lasting session, and this agent has none"}
		}
		conn := &turnConn{turn: t, request: request}
		conn.ctx, conn.stop = context.WithCancel(ctx)
		defer conn.stop()
		session, err := server.Connect(ctx, conn, nil)
		if err != nil {
			return err
		}
		return session.Wait()
	})
}

// A turnConn is the server's end of a connection that carries one request.
type turnConn struct {
	turn    *acp.Turn
	request *jsonrpc.Request // until it is read
	ctx     context.Context  // ends with the response, or with the turn
	stop    context.CancelFunc
}

func (c *turnConn) Connect(context.Context) (mcp.Connection, error) { return c, nil }
func (c *turnConn) SessionID() string                               { return "" }
func (c *turnConn) Close() error                                    { c.stop(); return nil }

func (c *turnConn) Read(context.Context) (jsonrpc.Message, error) {
	if request := c.request; request != nil {
		c.request = nil
		return request, nil
	}
	<-c.ctx.Done()
	return nil, io.EOF // which cancels the tool, if it still runs
}

// Write makes the response the reply, and a notification an entry before it.
func (c *turnConn) Write(ctx context.Context, message jsonrpc.Message) error {
	body, err := jsonrpc.EncodeMessage(message)
	if err != nil {
		return err
	}
	switch request, ok := message.(*jsonrpc.Request); {
	case !ok:
		defer c.stop()
		err = c.turn.ReplyWith(acp.Content{ContentType: contentType, Body: body})
	case request.IsCall():
		err = errors.New("a sessionless server cannot call the client")
	default:
		_, err = c.turn.Append(ctx, acp.Content{ContentType: contentType, Body: body})
	}
	return err
}
