package acptest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	bt "github.com/acp/acp/internal/bindingtest"
)

// TestConn checks each promise of [acp.Conn] by itself, and so finds a fault sooner than
// [TestBinding]. It is for a binding whose Dial leads to one Accept, and that carries
// any message without looking at it.
func TestConn(t *testing.T, setup BindingSetup) {
	for name, test := range map[string]func(t *testing.T, client, server *connEnd){
		"identities":                   connIdentities,
		"control is ordered":           connControl,
		"the log is whole":             connLog,
		"the log with extensions":      connExtendedLog,
		"a slow log spares control":    connSlowLog,
		"a large entry shows progress": connArriving,
		"a refused body fails alone":   connRefusedBody,
		"a bad message ends Send":      connBadSend,
		"datagrams":                    connDatagrams,
		"assets":                       connAssets,
		"an unread asset blocks none":  connUnreadAsset,
		"a broken asset is not whole":  connBrokenAsset,
		"the client closes":            connClose,
		"the server closes":            func(t *testing.T, client, server *connEnd) { connClose(t, server, client) },
	} {
		t.Run(name, func(t *testing.T) {
			binding, listener, address := setup(t)
			defer listener.Close()
			accepted := bt.Go(func() acp.Conn {
				conn, err := listener.Accept(t.Context())
				assert.NoError(t, err)
				return conn
			})
			ctx, cancel := context.WithCancel(bt.Context(t))
			conn, err := binding.Dial(ctx, address)
			cancel() // must not end the connection
			require.NoError(t, err)
			defer conn.Close()
			hello := &acp.Message{Method: "LIST", URI: address.URI, CSeq: acp.CSeq{Number: 1, Method: "LIST"}}
			sent := bt.Go(func() error { return conn.Send(acp.ControlChannel, hello) })
			client := newConnEnd(t, conn, address)
			server := newConnEnd(t, bt.Next(t, accepted), address)
			defer server.Close()
			require.NoError(t, bt.Next(t, sent))
			require.Equal(t, hello, bt.Next(t, server.control))
			test(t, client, server)
		})
	}
}

// A connEnd is a connection and its receiver, which blocks until the test takes what came.
type connEnd struct {
	acp.Conn
	address      acp.Address
	testDone     <-chan struct{}
	control, log chan *acp.Message
	malformed    chan *acp.MessageError
	datagrams    chan []byte
	assets       chan io.ReadCloser
	lost         <-chan error
	arriving     atomic.Int64
	maxBody      atomic.Int64
}

func newConnEnd(t *testing.T, conn acp.Conn, address acp.Address) *connEnd {
	require.NotNil(t, conn)
	e := &connEnd{
		Conn: conn, address: address, testDone: t.Context().Done(),
		control: make(chan *acp.Message), log: make(chan *acp.Message), malformed: make(chan *acp.MessageError, 8),
		datagrams: make(chan []byte, 8), assets: make(chan io.ReadCloser, 8),
	}
	e.maxBody.Store(acp.DefaultMaxBody)
	e.lost = bt.Go(func() error { return conn.Receive(e) })
	return e
}

func (e *connEnd) Message(ch acp.Channel, m *acp.Message) {
	to := map[acp.Channel]chan *acp.Message{acp.ControlChannel: e.control, acp.LogChannel: e.log}[ch]
	select {
	case to <- new(*m):
	case <-e.testDone:
	}
}

func (e *connEnd) Datagram(datagram []byte) {
	select {
	case e.datagrams <- datagram:
	default:
	}
}

func (e *connEnd) Asset(stream io.ReadCloser) {
	e.assets <- stream
	<-e.testDone
}

func (e *connEnd) Malformed(_ acp.Channel, err *acp.MessageError) { e.malformed <- err }
func (e *connEnd) Arriving()                                      { e.arriving.Add(1) }
func (e *connEnd) MaxBody() int                                   { return int(e.maxBody.Load()) }

func bindingBody(seed, size int) []byte {
	if size == 0 {
		return nil
	}
	return storeData(uint64(seed), size)
}

// newEntries returns a new dialog's deliveries, with bodies of the given sizes.
func (e *connEnd) newEntries(sizes ...int) (messages []*acp.Message) {
	id, prev := acp.NewADID(), acp.Digest{}
	for i, size := range sizes {
		m := &acp.Message{Method: "APPEND", URI: e.address.URI, ADID: id, Entry: acp.Entry{
			Seq: uint64(i + 1), Prev: prev, Hash: acp.Digest(bindingBody(i, len(prev))), Type: acp.Meta, Author: e.address.Agent,
			Timestamp: "2030-01-02T03:04:05.000Z", ContentType: "application/octet-stream", Cursor: fmt.Sprint("c", i), Body: bindingBody(i, size),
		}}
		messages, prev = append(messages, m), m.Hash
	}
	return messages
}

// newRequest returns a control message with a body of the given size.
func (e *connEnd) newRequest(number, size int) *acp.Message {
	m := &acp.Message{Method: "RETRIEVE", URI: e.address.URI, ADID: acp.NewADID(), CSeq: acp.CSeq{Number: uint64(number), Method: "RETRIEVE"}}
	m.Body = bindingBody(number, size)
	return m
}

func (e *connEnd) send(ch acp.Channel, messages ...*acp.Message) <-chan error {
	return bt.Go(func() error { return e.Send(ch, messages...) })
}

// expectControl shows that control still works from one end to the other.
func expectControl(t *testing.T, from, to *connEnd) {
	t.Helper()
	m := from.newRequest(7, 10)
	sent := from.send(acp.ControlChannel, m)
	require.Equal(t, m, bt.Next(t, to.control))
	require.NoError(t, bt.Next(t, sent))
}

// expectLog takes exactly the given messages, in any order.
func expectLog(t *testing.T, to *connEnd, messages ...*acp.Message) {
	t.Helper()
	missing := map[string]*acp.Message{}
	for _, m := range messages {
		missing[fmt.Sprint(m.ADID, m.Seq)] = m
	}
	for range messages {
		got := bt.Next(t, to.log)
		key := fmt.Sprint(got.ADID, got.Seq)
		require.True(t, assert.ObjectsAreEqual(missing[key], got), "entry %d is changed or repeated", got.Seq)
		delete(missing, key)
	}
}

func runInBothDirections(client, server *connEnd, test func(from, to *connEnd)) {
	test(client, server)
	test(server, client)
}

func connIdentities(t *testing.T, client, server *connEnd) {
	assert.Equal(t, client.address.Agent, client.Endpoints().Peer)
	assert.Equal(t, client.address.Agent, server.Endpoints().Local)
	assert.NotEmpty(t, client.Endpoints().Local)
	assert.Equal(t, client.Endpoints().Local, server.Endpoints().Peer)
}

func connControl(t *testing.T, client, server *connEnd) {
	runInBothDirections(client, server, func(from, to *connEnd) {
		var messages []*acp.Message
		for i, size := range slices.Concat([]int{0, 1, 300 << 10}, slices.Repeat([]int{500}, 300)) {
			messages = append(messages, from.newRequest(i+2, size))
		}
		sent := from.send(acp.ControlChannel, messages...)
		for i, expected := range messages {
			require.True(t, assert.ObjectsAreEqual(expected, bt.Next(t, to.control)), "message %d is changed or out of order", i)
		}
		require.NoError(t, bt.Next(t, sent))
	})
}

func connLog(t *testing.T, client, server *connEnd) {
	runInBothDirections(client, server, func(from, to *connEnd) {
		var all []*acp.Message
		var senders sync.WaitGroup
		for range 4 {
			small := slices.Repeat([]int{256}, 100)
			messages := from.newEntries(slices.Concat(small, []int{0, 1, 32 << 10, 32<<10 + 1, 600 << 10}, small)...)
			all = append(all, messages...)
			senders.Go(func() {
				assert.NoError(t, from.Send(acp.LogChannel, messages[0]))
				assert.NoError(t, from.Send(acp.LogChannel, messages[1:]...))
			})
		}
		expectLog(t, to, all...)
		senders.Wait()

		// The sender may use a message again as soon as Send has returned.
		expected, reused := from.newEntries(100)[0], from.newEntries(100)[0]
		reused.ADID = expected.ADID
		sent := bt.Go(func() error {
			defer func() { clear(reused.Body); reused.Seq++ }()
			return from.Send(acp.LogChannel, reused)
		})
		expectLog(t, to, expected)
		require.NoError(t, bt.Next(t, sent))
	})
}

func connExtendedLog(t *testing.T, client, server *connEnd) {
	runInBothDirections(client, server, func(from, to *connEnd) {
		ours, ok := from.Conn.(acp.Extender)
		candidates, too := to.Conn.(acp.Extender)
		if !ok || !too {
			t.Skip("the binding has no extensions")
		}
		ours.Agree(candidates.Extensions())
	})
	connLog(t, client, server)
}

func connSlowLog(t *testing.T, client, server *connEnd) {
	messages := server.newEntries(slices.Repeat([]int{20 << 10}, 200)...)
	sent := server.send(acp.LogChannel, messages...)
	first := bt.Next(t, client.log)
	runInBothDirections(client, server, func(from, to *connEnd) { expectControl(t, from, to) })
	expectLog(t, client, slices.Delete(slices.Clone(messages), int(first.Seq-1), int(first.Seq))...)
	require.NoError(t, bt.Next(t, sent))
}

func connArriving(t *testing.T, client, server *connEnd) {
	messages := server.newEntries(4 << 20)
	sent := server.send(acp.LogChannel, messages...)
	expectLog(t, client, messages...)
	require.NoError(t, bt.Next(t, sent))
	assert.NotZero(t, client.arriving.Load())
}

func connRefusedBody(t *testing.T, client, server *connEnd) {
	server.maxBody.Store(64 << 10)
	messages := client.newEntries(1<<20, 10)
	sent := client.send(acp.LogChannel, messages...)
	refused := bt.Next(t, server.malformed)
	assert.ErrorIs(t, refused, acp.ErrTooLarge)
	assert.Equal(t, messages[0].ADID, refused.Head.ADID)
	expectLog(t, server, messages[1])
	require.NoError(t, bt.Next(t, sent))
	expectControl(t, client, server)
}

func connBadSend(t *testing.T, client, server *connEnd) {
	m := client.newRequest(2, 0)
	m.Set("Reason", "one\r\nFrom: another")
	require.Error(t, bt.Next(t, client.send(acp.ControlChannel, m)))
	assert.Error(t, bt.Next(t, client.lost))
	assert.Error(t, bt.Next(t, server.lost))
}

func connDatagrams(t *testing.T, client, server *connEnd) {
	runInBothDirections(client, server, func(from, to *connEnd) {
		expected := bindingBody(1, acp.MaxDatagram)
		for ctx := bt.Context(t); len(to.datagrams) == 0 && ctx.Err() == nil; {
			datagram := bytes.Clone(expected)
			require.NoError(t, from.SendDatagram(acp.NewADID(), datagram))
			clear(datagram)
			time.Sleep(time.Millisecond) // any one may be lost
		}
		assert.Equal(t, expected, bt.Next(t, to.datagrams))
	})
}

// sendAsset writes an asset, and closes it.
func (e *connEnd) sendAsset(ctx context.Context, data []byte) <-chan error {
	return bt.Go(func() error {
		w, err := e.OpenAsset(ctx, acp.NewADID(), 2)
		if err != nil {
			return err
		}
		if _, err := w.Write(data); err != nil {
			return err
		}
		return w.Close()
	})
}

func connAssets(t *testing.T, client, server *connEnd) {
	runInBothDirections(client, server, func(from, to *connEnd) {
		for _, size := range []int{1, 3 << 20} {
			expected := bindingBody(2, size)
			sent := from.sendAsset(t.Context(), expected)
			got, err := io.ReadAll(bt.Next(t, to.assets))
			require.NoError(t, err)
			require.True(t, bytes.Equal(expected, got), "the asset changed")
			require.NoError(t, bt.Next(t, sent))
		}
	})
}

func connUnreadAsset(t *testing.T, client, server *connEnd) {
	sent := client.sendAsset(t.Context(), make([]byte, 64<<20))
	unread := bt.Next(t, server.assets)
	connLog(t, client, server)
	expectControl(t, client, server)

	unread.Close()
	assert.Error(t, bt.Next(t, sent), "the writer must learn that the rest is refused")
	expectControl(t, client, server)
}

func connBrokenAsset(t *testing.T, client, server *connEnd) {
	ctx, cancel := context.WithCancel(t.Context())
	sent := server.sendAsset(ctx, make([]byte, 64<<20))
	stream := bt.Next(t, client.assets)
	cancel()
	assert.Error(t, bt.Next(t, sent))
	assert.Error(t, bt.Next(t, bt.Go(func() error {
		_, err := io.Copy(io.Discard, stream)
		return err
	})), "a reset must not look like the end")
	expectControl(t, server, client)
}

func connClose(t *testing.T, closer, peer *connEnd) {
	blocked := closer.sendAsset(t.Context(), make([]byte, 64<<20))
	stream := bt.Next(t, peer.assets)
	last := closer.newRequest(2, 2000)
	closed := bt.Go(func() error {
		defer closer.Close()
		return closer.Send(acp.ControlChannel, last)
	})
	assert.Equal(t, last, bt.Next(t, peer.control), "a refusal that precedes Close must arrive")
	require.NoError(t, bt.Next(t, closed))
	assert.Error(t, bt.Next(t, closer.lost))
	assert.Error(t, bt.Next(t, peer.lost))
	assert.Error(t, bt.Next(t, blocked))
	_, err := io.Copy(io.Discard, stream)
	assert.Error(t, err, "a loss must not look like the end")
	assert.Error(t, closer.Send(acp.ControlChannel, last))
}
