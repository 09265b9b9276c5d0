package main

import (
	"context"
	"encoding/json/v2"
	"io"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/acp/acp"
)

// A transport carries an MCP client's session in a new dialog with the agent at an address.
type transport struct {
	client  *acp.Client
	address string
}

func (t *transport) Connect(ctx context.Context) (mcp.Connection, error) {
	d, err := t.client.Initiate(ctx, t.address, nil)
	if err != nil {
		return nil, err
	}
	c := &dialogConn{dialog: d, incoming: make(chan jsonrpc.Message)}
	c.ctx, c.stop = context.WithCancelCause(context.Background())
	go func() { c.stop(c.follow()) }()
	return c, nil
}

// A dialogConn never sees a lost connection: the dialog repairs that underneath.
type dialogConn struct {
	dialog   *acp.Dialog
	incoming chan jsonrpc.Message
	calls    sync.Map // the *acp.Outgoing of each jsonrpc.ID that waits for its response
	ctx      context.Context
	stop     context.CancelCauseFunc
}

func (c *dialogConn) SessionID() string { return "" }

func (c *dialogConn) Close() error {
	c.stop(io.EOF)
	return c.dialog.Close()
}

func (c *dialogConn) Read(ctx context.Context) (jsonrpc.Message, error) {
	select {
	case message := <-c.incoming:
		return message, nil
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Write makes a request an input. Of notifications, only a cancellation means anything without a session.
func (c *dialogConn) Write(ctx context.Context, message jsonrpc.Message) error {
	switch request, ok := message.(*jsonrpc.Request); {
	case ok && request.IsCall():
		return c.call(ctx, request)
	case ok && request.Method == "notifications/cancelled":
		return c.cancel(ctx, request)
	}
	return nil
}

func (c *dialogConn) call(ctx context.Context, request *jsonrpc.Request) error {
	body, err := jsonrpc.EncodeMessage(request)
	if err != nil {
		return err
	}
	out, err := c.dialog.Send(ctx, acp.Content{ContentType: contentType, Body: body})
	if err != nil {
		return err
	}
	c.calls.Store(request.ID, out)
	go func() {
		// A turn that ends without a reply must still end the call.
		defer c.calls.Delete(request.ID)
		if _, err := out.Answer(c.ctx); err != nil {
			c.deliver(&jsonrpc.Response{ID: request.ID, Error: err})
		}
	}()
	return nil
}

func (c *dialogConn) cancel(ctx context.Context, notification *jsonrpc.Request) error {
	var params mcp.CancelledParams
	if err := json.Unmarshal(notification.Params, &params); err != nil {
		return err
	}
	id, err := jsonrpc.MakeID(params.RequestID)
	if out, ok := c.calls.Load(id); ok {
		return out.(*acp.Outgoing).Cancel(ctx)
	}
	return err
}

// follow delivers the server's notifications and responses, in the order of the log.
func (c *dialogConn) follow() error {
	for event, err := range c.dialog.Events(c.ctx, 0) {
		if err != nil {
			return err
		}
		if e, ok := event.(acp.Entry); ok && e.Type == acp.Output {
			message, err := jsonrpc.DecodeMessage(e.Body)
			if err != nil {
				return err
			}
			c.deliver(message)
		}
	}
	return io.EOF
}

func (c *dialogConn) deliver(message jsonrpc.Message) {
	select {
	case c.incoming <- message:
	case <-c.ctx.Done():
	}
}
