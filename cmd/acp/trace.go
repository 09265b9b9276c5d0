package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

func defineTrace(cmd *cobra.Command, on *bool) {
	cmd.Flags().BoolVar(on, "trace", false, "show the wire on standard error, without tokens and bodies")
}

// A tracer is shown what passes over a connection. It may be called concurrently.
type tracer interface {
	message(sent bool, m *acp.Message)
	// event takes what is no message: a datagram, an asset stream, the connection's start or end.
	event(format string, args ...any)
}

// A wireTrace prints the head of each message.
type wireTrace struct {
	mu sync.Mutex
	w  io.Writer
}

func (t *wireTrace) message(sent bool, m *acp.Message) {
	t.print(indent(arrow(sent)+" ", head(m)))
}

func (t *wireTrace) event(format string, args ...any) { t.print("* " + fmt.Sprintf(format, args...)) }

func (t *wireTrace) print(text string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fmt.Fprintln(t.w, escapeControls(text))
}

func arrow(sent bool) string {
	if sent {
		return ">"
	}
	return "<"
}

// head returns the start line and the fields of a message, without its credentials.
func head(m *acp.Message) string {
	shown := *m
	shown.Fields = slices.Clone(m.Fields)
	for i, f := range shown.Fields {
		if name := strings.ToLower(f.Name); name == "authorization" || strings.HasSuffix(name, "-token") {
			shown.Fields[i].Value = "[hidden]"
		}
	}
	b, err := shown.AppendHead(nil, nil)
	if err != nil {
		return fmt.Sprintf("[a message that cannot be written: %v]", err)
	}
	return strings.ReplaceAll(string(b), "\r\n", "\n")
}

type traceBinding struct {
	acp.Binding
	tracer tracer
}

func (b traceBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := b.Binding.Dial(ctx, address)
	if err != nil {
		b.tracer.event("no connection: %v", err)
		return nil, err
	}
	return traced(conn, b.tracer), nil
}

type traceListener struct {
	acp.Listener
	tracer tracer
}

func (l traceListener) Accept(ctx context.Context) (acp.Conn, error) {
	conn, err := l.Listener.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return traced(conn, l.tracer), nil
}

func (l traceListener) Bind(source acp.LogSource) {
	if p, ok := l.Listener.(acp.LogPublisher); ok {
		p.Bind(source)
	}
}

// A traceConn has every optional interface of a Conn. Where its Conn lacks one, it acts as if it did too.
type traceConn struct {
	acp.Conn
	tracer tracer
}

func traced(conn acp.Conn, t tracer) acp.Conn {
	t.event("connected to %s", conn.Endpoints().Peer)
	return &traceConn{conn, t}
}

func (c *traceConn) Receive(r acp.Receiver) error {
	err := c.Conn.Receive(traceReceiver{r, c.tracer})
	c.tracer.event("the connection has ended: %v", err)
	return err
}

func (c *traceConn) Send(ch acp.Channel, messages ...*acp.Message) error {
	for _, m := range messages {
		c.tracer.message(true, m)
	}
	return c.Conn.Send(ch, messages...)
}

func (c *traceConn) SendDatagram(id acp.ADID, datagram []byte) error {
	traceDatagram(c.tracer, true, datagram)
	return c.Conn.SendDatagram(id, datagram)
}

func (c *traceConn) OpenAsset(ctx context.Context, id acp.ADID, request uint64) (io.WriteCloser, error) {
	c.tracer.event("> an asset stream")
	return c.Conn.OpenAsset(ctx, id, request)
}

func (c *traceConn) Extensions() []string {
	if e, ok := c.Conn.(acp.Extender); ok {
		return e.Extensions()
	}
	return nil
}

func (c *traceConn) Agree(extensions []string) {
	if e, ok := c.Conn.(acp.Extender); ok {
		e.Agree(extensions)
	}
}

func (c *traceConn) Attached(id acp.ADID, from uint64) (push bool) {
	f, ok := c.Conn.(acp.Follower)
	return !ok || f.Attached(id, from)
}

func (c *traceConn) Detached(id acp.ADID) {
	if f, ok := c.Conn.(acp.Follower); ok {
		f.Detached(id)
	}
}

type traceReceiver struct {
	acp.Receiver
	tracer tracer
}

func (r traceReceiver) Message(ch acp.Channel, m *acp.Message) {
	r.tracer.message(false, m)
	r.Receiver.Message(ch, m)
}

func (r traceReceiver) Malformed(ch acp.Channel, err *acp.MessageError) {
	r.tracer.event("< a malformed message on the %s channel: %d", ch, err.Err.Status) // the reason may quote a token
	r.Receiver.Malformed(ch, err)
}

func (r traceReceiver) Datagram(datagram []byte) {
	traceDatagram(r.tracer, false, datagram)
	r.Receiver.Datagram(datagram)
}

func (r traceReceiver) Asset(stream io.ReadCloser) {
	r.tracer.event("< an asset stream")
	r.Receiver.Asset(stream)
}

func traceDatagram(t tracer, sent bool, datagram []byte) {
	line, data, _ := bytes.Cut(datagram, []byte("\n"))
	t.event("%s %s, and %d bytes", arrow(sent), line, len(data))
}
