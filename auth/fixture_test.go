package auth_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/webtransport"
)

const (
	agentID   acp.Identity = "spiffe://a.example/agent"
	aliceID   acp.Identity = "spiffe://a.example/alice"
	malloryID acp.Identity = "spiffe://b.example/mallory"
)

// tokenPrefix is how every JWT of these tests begins.
const tokenPrefix = "eyJhbGciOi"

// newTimeoutContext has a long timeout, which only a failing test waits for.
func newTimeoutContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

var echo = acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
	_, err := t.Reply("text/plain").Write(t.Input.Body)
	return err
})

// A testServer is a server on a QUIC socket.
type testServer struct {
	*acp.Server
	address acp.Address
	store   *recordingStore
}

// startServer lets configure set the options, once the server's URI is known.
func startServer(t *testing.T, agent acp.Agent, conf *tls.Config, configure func(o *acp.ServerOptions, uri string)) *testServer {
	ln, err := webtransport.Listen("127.0.0.1:0", conf)
	require.NoError(t, err)
	h := &testServer{address: ln.Address("/travel"), store: newRecordingStore()}
	opts := &acp.ServerOptions{Store: h.store, Logger: h.store.newLogger()}
	configure(opts, h.address.URI)
	h.Server, err = acp.NewServer(agent, opts)
	require.NoError(t, err)
	go func() { _ = h.Serve(ln) }()
	t.Cleanup(func() { _ = h.Close() })
	return h
}

func newClient(t *testing.T, conf *tls.Config, opts acp.ClientOptions) *acp.Client {
	if opts.Store == nil {
		opts.Store = acp.NewMemoryStore()
	}
	client, err := acp.NewClient(webtransport.New(conf), &opts)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func (h *testServer) initiateDialog(t *testing.T, conf *tls.Config, opts acp.ClientOptions) *acp.Dialog {
	d, err := newClient(t, conf, opts).Initiate(newTimeoutContext(t), h.address.String(), nil)
	require.NoError(t, err)
	return d
}

func askText(t *testing.T, d *acp.Dialog, text string) string {
	answer, err := d.Ask(newTimeoutContext(t), acp.Text(text))
	require.NoError(t, err)
	return string(answer.Body)
}

// A recordingStore keeps a copy of all that is ever written to it, or logged beside it.
type recordingStore struct {
	acp.Store
	acp.BlobStore
	blobWrites atomic.Int32

	mu      sync.Mutex
	written bytes.Buffer
}

func newRecordingStore() *recordingStore {
	store := acp.NewMemoryStore()
	return &recordingStore{Store: store, BlobStore: store.(acp.BlobStore)}
}

func (s *recordingStore) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.written.Write(p)
}

func (s *recordingStore) getWrittenText() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.written.String()
}

func (s *recordingStore) newLogger() *slog.Logger {
	return slog.New(slog.NewTextHandler(s, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (s *recordingStore) Commit(ctx context.Context, writes []acp.Write) []error {
	for _, w := range writes {
		fmt.Fprintf(s, "%s %s", w.Head.State, w.Items)
		for _, record := range w.Records {
			_, _ = s.Write(record.Data)
		}
	}
	return s.Store.Commit(ctx, writes)
}

func (s *recordingStore) WriteBlob(ctx context.Context, id acp.ADID, name string, offset int64, src io.Reader) (int64, error) {
	s.blobWrites.Add(1)
	return s.BlobStore.WriteBlob(ctx, id, name, offset, src)
}

// getSnapshot returns all but the heads' own state, which changes by itself as leases are renewed.
func (s *recordingStore) getSnapshot(t *testing.T) []any {
	all := []any{s.blobWrites.Load()}
	for head, err := range s.List(t.Context(), acp.Filter{}) {
		all = append(all, head.ID, head.Owner, head.Size, err)
		for record, err := range s.Records(t.Context(), head.ID, acp.Range{}) {
			all = append(all, record, err)
		}
		for item, err := range s.Items(t.Context(), head.ID, "") {
			all = append(all, item, err)
		}
	}
	return all
}

// A rawClient speaks to a server message by message, as our own client never would.
type rawClient struct {
	acp.Conn
	t               *testing.T
	address         acp.Address
	cseq            uint64
	controlMessages chan *acp.Message
	disconnected    chan struct{}
	received        atomic.Int32 // entries, datagrams and assets
}

func (h *testServer) dialRaw(t *testing.T, conf *tls.Config) (*rawClient, error) {
	conn, err := webtransport.New(conf).Dial(newTimeoutContext(t), h.address)
	if err != nil {
		return nil, err
	}
	return newRawClient(t, conn, h.address), nil
}

func newRawClient(t *testing.T, conn acp.Conn, address acp.Address) *rawClient {
	c := &rawClient{Conn: conn, t: t, address: address, controlMessages: make(chan *acp.Message, 16), disconnected: make(chan struct{})}
	go func() { _ = conn.Receive(c); close(c.disconnected) }()
	t.Cleanup(func() { _ = conn.Close() })
	return c
}

func (h *testServer) connectRaw(t *testing.T, conf *tls.Config) *rawClient {
	c, err := h.dialRaw(t, conf)
	require.NoError(t, err)
	return c
}

func (c *rawClient) Message(ch acp.Channel, m *acp.Message) {
	if ch == acp.ControlChannel {
		c.controlMessages <- new(*m)
	} else {
		c.received.Add(1)
	}
}

func (c *rawClient) Malformed(_ acp.Channel, err *acp.MessageError) { c.t.Error(err) }
func (c *rawClient) Arriving()                                      {}
func (c *rawClient) Datagram([]byte)                                { c.received.Add(1) }
func (c *rawClient) Asset(stream io.ReadCloser)                     { c.received.Add(1); _ = stream.Close() }
func (c *rawClient) MaxBody() int                                   { return acp.DefaultMaxBody }

// sendRequest sends m with further fields, given as names and values, and returns its response.
func (c *rawClient) sendRequest(m acp.Message, fields ...string) *acp.Message {
	c.cseq++
	m.URI, m.CSeq, m.Fields = c.address.URI, acp.CSeq{Number: c.cseq, Method: m.Method}, slices.Clone(m.Fields)
	for field := range slices.Chunk(fields, 2) {
		m.Set(field[0], field[1])
	}
	ch := acp.ControlChannel
	if m.Method == "APPEND" {
		ch = acp.LogChannel
	}
	require.NoError(c.t, c.Send(ch, &m))
	for {
		if answer := c.receiveMessage(); answer.Method == "" {
			return answer
		}
	}
}

func (c *rawClient) receiveMessage() *acp.Message {
	select {
	case m := <-c.controlMessages:
		return m
	case <-c.disconnected:
	case <-newTimeoutContext(c.t).Done():
	}
	require.FailNow(c.t, "the server sent nothing")
	return nil
}

func newInitiateRequest(from acp.Identity) acp.Message {
	return acp.Message{Method: "INITIATE", ADID: acp.NewADID(), From: from, To: agentID}
}

func getProofFields(p acp.Proof) []string {
	return []string{"Workload-Identity-Token", p.IdentityToken, "Workload-Proof-Token", p.ProofToken}
}
