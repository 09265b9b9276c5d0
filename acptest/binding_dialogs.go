package acptest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"iter"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/acp/acp"
	bt "github.com/acp/acp/internal/bindingtest"
)

func (b *bindingTest) testBodies() {
	b.serve(bt.Echo)
	d := b.newDialog()
	for _, size := range []int{1, 256, 32 << 10, 64<<10 + 1, scaleIfShort(4 << 20)} {
		body := bindingBody(size, size)
		answer, err := d.Ask(b.ctx, acp.Content{ContentType: "application/octet-stream", Body: body})
		require.NoError(b, err)
		require.True(b, bytes.Equal(body, answer.Body), "a body of %d bytes changed", size)
	}
}

func (b *bindingTest) testConcurrentDialogs() {
	b.serve(bt.Echo)
	client := b.newClient()
	var dialogs errgroup.Group
	for range 32 {
		dialogs.Go(func() error {
			d, err := client.Initiate(b.ctx, b.address.String(), nil)
			for i := 0; err == nil && i < 10; i++ {
				var answer acp.Entry
				text := fmt.Sprint(d.ID(), i)
				if answer, err = d.Ask(b.ctx, acp.Text(text)); err == nil {
					assert.Equal(b, text, string(answer.Body))
				}
			}
			return err
		})
	}
	require.NoError(b, dialogs.Wait())
}

func (b *bindingTest) testWrongIdentity() {
	b.serve(bt.Echo)
	other := acp.Address{URI: b.address.URI, Agent: "spiffe://example.org/somebody-else"}
	_, err := b.newClient().Initiate(b.ctx, other.String(), nil)
	require.ErrorIs(b, err, acp.ErrIdentity)
	bt.RequireEcho(b, b.newDialog(), "the listener goes on")
}

func (b *bindingTest) testUnresponsiveServer() {
	client := b.newClient()
	ctx, cancel := context.WithTimeout(b.ctx, 200*time.Millisecond)
	defer cancel()
	start := time.Now()
	_, err := client.Initiate(ctx, b.address.String(), nil)
	require.ErrorIs(b, err, context.DeadlineExceeded)
	client.Close()
	assert.Less(b, time.Since(start), acp.T1, "the dial or the connection outlasts its context")
}

func (b *bindingTest) testOversizedEntry() {
	b.serveWith(bt.Echo, acp.Limits{Body: 100 << 10})
	d := b.newDialog()
	_, err := d.Ask(b.ctx, acp.Text(strings.Repeat("x", 1<<20)))
	require.ErrorIs(b, err, acp.ErrTooLarge)
	bt.RequireEcho(b, d, "the dialog goes on")
}

func (b *bindingTest) testMissedEntries() {
	const maxBufferedBytes = 96 << 20 // half of what a full run replays
	entrySize := b.pickSize(256, 4<<10)
	b.store = newCompactStore()
	b.serve(bt.Echo)
	for _, entryCount := range []int{3, b.pickSize(scaleIfShort(5000), 50_000)} {
		var mu sync.Mutex
		var peakHeap int64
		sampler, replica := rate.Sometimes{Interval: 100 * time.Millisecond}, newCompactStore()
		replica.beforeCommit = func() {
			mu.Lock()
			defer mu.Unlock()
			sampler.Do(func() { peakHeap = max(peakHeap, bt.Heap()) })
		}
		d := bt.Initiate(b, bt.Client(b, b, acp.ClientOptions{Store: replica}), b.address)
		b.whileOffline(func() { require.NoError(b, b.writeNotes(d, entryCount, entrySize)) })
		b.expectNotes(d, entryCount, entrySize)
		bt.RequireEcho(b, d, "and the dialog goes on")

		mu.Lock()
		bufferedBytes := peakHeap - bt.Heap()
		mu.Unlock()
		b.Logf("the replay of %d KiB buffered %d KiB", entryCount*entrySize>>10, bufferedBytes>>10)
		assert.Less(b, bufferedBytes, int64(maxBufferedBytes), "peak heap during the replay, less the heap after it")
	}
}

func (b *bindingTest) testRecentEntries() {
	b.serve(bt.Echo)
	first := b.newDialog()
	require.NoError(b, b.writeNotes(first, 100, 2<<10))
	d, err := b.newClient().ResumeRecent(b.ctx, b.address.String(), first.ID(), 5)
	require.NoError(b, err)
	bt.RequireEcho(b, d, "it is live")
	for entry, err := range d.History(b.ctx, acp.Range{}) {
		require.NoError(b, err)
		require.EqualValues(b, 96, entry.Seq)
		earlier, err := d.ReadBefore(b.ctx, entry, 100)
		require.NoError(b, err)
		assert.Len(b, earlier, 95)
		break
	}
	fork, err := d.Fork(b.ctx, acp.NewADID(), 50)
	require.NoError(b, err)
	bt.RequireEcho(b, fork, "and so is a fork")
}

func (b *bindingTest) testReplayDuringAppends() {
	n := scaleIfShort(3000)
	b.serve(bt.Echo)
	d := b.newDialog()
	var written <-chan error
	b.whileOffline(func() {
		written = bt.Go(func() error { return b.writeNotes(d, n, 64) })
	})
	b.expectNotes(d, 100, 64)
	b.whileOffline(func() {})
	b.expectNotes(d, n, 64)
	require.NoError(b, bt.Next(b, written))
}

func (b *bindingTest) testTwoReplays() {
	b.serve(bt.Echo)
	client := b.newClient()
	one, two := bt.Initiate(b, client, b.address), bt.Initiate(b, client, b.address)
	b.whileOffline(func() {
		require.NoError(b, b.writeNotes(one, 500, 256))
		require.NoError(b, b.writeNotes(two, 500, 256))
	})
	b.expectNotes(one, 500, 256)
	b.expectNotes(two, 500, 256)
}

// A stallingBinding makes connections that, once isStalled is set, receive no entry until stallEnded is closed.
type stallingBinding struct {
	acp.Binding
	isStalled  atomic.Bool
	stallEnded <-chan struct{}
}

type stallingConn struct {
	acp.Conn
	binding *stallingBinding
}

type stallingReceiver struct {
	acp.Receiver
	binding *stallingBinding
}

func (s *stallingBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := s.Binding.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	return stallingConn{conn, s}, nil
}

func (s stallingConn) Receive(r acp.Receiver) error {
	return s.Conn.Receive(stallingReceiver{r, s.binding})
}

func (s stallingReceiver) Message(ch acp.Channel, m *acp.Message) {
	if ch == acp.LogChannel && s.binding.isStalled.Load() {
		<-s.binding.stallEnded
	}
	s.Receiver.Message(ch, m)
}

func (b *bindingTest) testStalledDevice() {
	const entryCount, entrySize = 400, 24 << 10
	b.store = newCompactStore()
	b.serve(bt.Echo)
	d := bt.Initiate(b, bt.Client(b, b, acp.ClientOptions{Store: newCompactStore()}), b.address)
	writtenCount := 0
	measureHeapGrowth := func(entryCount int) int64 {
		before := bt.Heap()
		require.NoError(b, b.writeNoteRange(d, writtenCount, writtenCount+entryCount, entrySize))
		writtenCount += entryCount
		b.waitForTail(d)
		return bt.Heap() - before
	}
	// A binding may cache entries, whether or not a device is stalled.
	baselineGrowth := measureHeapGrowth(entryCount)

	stall, endStall := context.WithCancel(b.ctx)
	defer endStall()
	binding := &stallingBinding{Binding: b, stallEnded: stall.Done()}
	stalled, err := bt.Client(b, binding, acp.ClientOptions{Store: newCompactStore()}).Resume(b.ctx, b.address.String(), d.ID())
	require.NoError(b, err)
	binding.isStalled.Store(true)
	measureHeapGrowth(1000) // more than the buffers of a connection hold
	extraGrowth := measureHeapGrowth(entryCount) - baselineGrowth
	b.Logf("with full buffers, %d KiB more of entries grew the heap by %d KiB", entryCount*entrySize>>10, extraGrowth>>10)
	assert.Less(b, extraGrowth, int64(entryCount*entrySize/2), "the heap grows with the backlog of a stalled device")

	bt.RequireEcho(b, d, "the other device goes on")
	endStall()
	b.expectNotes(d, writtenCount, entrySize)
	b.expectNotes(stalled, writtenCount, entrySize)
}

// waitForTail returns once the replica of d has the last entry that the server has committed.
func (b *bindingTest) waitForTail(d *acp.Dialog) {
	info, err := acp.Inspect(b.ctx, b.store, d.ID())
	require.NoError(b, err)
	for event, err := range d.Events(b.ctx, info.Tail.Seq-1) {
		require.NoError(b, err)
		if _, ok := event.(acp.Entry); ok {
			return
		}
	}
}

func (b *bindingTest) testServerRestart() {
	b.serve(bt.Echo)
	d := b.newDialog()
	bt.RequireEcho(b, d, "before")
	b.server.Close()
	b.serve(bt.Echo)
	bt.RequireEcho(b, d, "after")
}

// A chunkWriter passes on each write.
type chunkWriter chan string

func (w chunkWriter) Write(p []byte) (int, error) {
	w <- string(p)
	return len(p), nil
}

var firstHalf = strings.Repeat("half ", 1000)

// startHalfAnswer starts a turn whose agent writes half of its answer and then
// waits for finish. It returns once the client has seen that half as progress.
func (b *bindingTest) startHalfAnswer(client *acp.Client, finish <-chan struct{}) (*acp.Dialog, *acp.Outgoing) {
	b.serve(acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		w := t.Reply("text/plain")
		_, _ = io.WriteString(w, firstHalf)
		select {
		case <-finish:
			_, err := io.WriteString(w, "the rest")
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}))
	d := bt.Initiate(b, client, b.address)
	out, err := d.Send(b.ctx, acp.Text("go"))
	require.NoError(b, err)
	chunks := make(chunkWriter, len(firstHalf))
	go func() { _, _ = out.Stream(b.ctx, chunks) }()
	var seen string
	for len(seen) < len(firstHalf) {
		seen += bt.Next(b, chunks)
	}
	require.Equal(b, firstHalf, seen)
	return d, out
}

// waitForClosingEntry returns the entry that closes the first turn.
func (b *bindingTest) waitForClosingEntry(d *acp.Dialog) acp.Entry {
	for event, err := range d.Events(b.ctx, 0) {
		require.NoError(b, err)
		if e, ok := event.(acp.Entry); ok && e.Target == 1 {
			return e
		}
	}
	return acp.Entry{}
}

func (b *bindingTest) testTurnOutlivesClient() {
	client, finish := b.newClient(), make(chan struct{})
	d, _ := b.startHalfAnswer(client, finish)
	client.Close()
	close(finish)
	d, err := b.newClient().Resume(b.ctx, b.address.String(), d.ID())
	require.NoError(b, err)
	answer := b.waitForClosingEntry(d)
	assert.Equal(b, acp.Output, answer.Type)
	assert.True(b, bytes.HasSuffix(answer.Body, []byte("half the rest")))
}

func (b *bindingTest) testProgressAndCancel() {
	options := acp.ClientOptions{Store: acp.NewMemoryStore()}
	client := bt.Client(b, b, options)
	d, out := b.startHalfAnswer(client, nil)
	require.NoError(b, out.Cancel(b.ctx))
	expectCancelledHalf := func(d *acp.Dialog, err error) {
		require.NoError(b, err)
		entry := b.waitForClosingEntry(d)
		var abort *acp.AbortError
		require.ErrorAs(b, entry.Err(), &abort)
		assert.ErrorIs(b, abort, acp.ErrCancelled)
		assert.Equal(b, acp.Text(firstHalf), abort.Shown)
	}
	expectCancelledHalf(d, nil)
	client.Close()
	b.whileOffline(func() { expectCancelledHalf(bt.Client(b, b, options).Open(b.ctx, d.ID())) }) // a reload
	expectCancelledHalf(b.newClient().Resume(b.ctx, b.address.String(), d.ID()))                 // a new device
}

func (b *bindingTest) testAssets() {
	// The agent answers with the input's asset and one byte more.
	b.serve(acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		r, err := openLastAsset(ctx, t.Input, t.OpenAsset)
		if err != nil {
			return err
		}
		defer r.Close()
		asset, err := t.Attach(ctx, io.MultiReader(r, strings.NewReader("!")), acp.Asset{ContentType: "application/octet-stream"})
		if err != nil {
			return err
		}
		reply := acp.Text("and back").With(asset)
		_, err = t.Reply(reply.ContentType).Write(reply.Body)
		return err
	}))
	d, data := b.newDialog(), bindingBody(1, 5<<20)
	asset, err := d.Attach(b.ctx, bytes.NewReader(data), acp.Asset{ContentType: "application/octet-stream"})
	require.NoError(b, err)
	answer, err := d.Ask(b.ctx, acp.Text("there").With(asset))
	require.NoError(b, err)
	r, err := openLastAsset(b.ctx, answer, d.OpenAsset)
	require.NoError(b, err)
	defer r.Close()
	start := make([]byte, 1<<20)
	_, err = io.ReadFull(r, start)
	require.NoError(b, err)
	b.whileOffline(func() {})
	rest, err := io.ReadAll(r)
	require.NoError(b, err)
	assert.True(b, bytes.Equal(append(data, '!'), append(start, rest...)), "the asset changed")
}

func openLastAsset(ctx context.Context, e acp.Entry, open func(context.Context, acp.Asset) (io.ReadCloser, error)) (io.ReadCloser, error) {
	parts, err := e.Parts()
	if err != nil {
		return nil, err
	}
	if len(parts) == 0 || parts[len(parts)-1].Asset == nil {
		return nil, fmt.Errorf("entry %d has no asset: %.200q", e.Seq, e.Body)
	}
	return open(ctx, *parts[len(parts)-1].Asset)
}

func (b *bindingTest) testMedia() {
	type end interface {
		StartTrack(ctx context.Context, name, contentType string) (*acp.Track, error)
		Frames(ctx context.Context) iter.Seq2[acp.Frame, error]
	}
	b.serve(bt.Echo)
	d := b.newDialog()
	agent := b.server.Dialog(d.ID())
	for _, ends := range [][2]end{{d, agent}, {agent, d}} {
		track, err := ends[0].StartTrack(b.ctx, "voice", "audio/opus")
		require.NoError(b, err)
		frame := bt.Go(func() []byte {
			for f, err := range ends[1].Frames(b.ctx) {
				assert.NoError(b, err)
				return f.Data
			}
			return nil
		})
		expected := bindingBody(3, 900)
		for len(frame) == 0 {
			require.NoError(b, track.Send(expected))
			time.Sleep(time.Millisecond) // any one may be lost
		}
		assert.Equal(b, expected, <-frame)
	}
}

func (b *bindingTest) testNoLeak() {
	b.serve(bt.Echo)
	connectAndAbandon := func() {
		client, err := acp.NewClient(b.binding, &acp.ClientOptions{Store: acp.NewMemoryStore()})
		require.NoError(b, err)
		defer client.Close()
		for range b.pickSize(4, 1) {
			// A full run waits for its dialogs to expire, or they would hide a leak.
			d, err := client.Initiate(b.ctx, b.address.String(), &acp.DialogOptions{TTL: time.Duration(b.pickSize(3600, 5)) * time.Second})
			require.NoError(b, err)
			_, err = d.Ask(b.ctx, acp.Text("abandoned")) // RequireEcho would leave a cleanup on the heap
			require.NoError(b, err)
		}
	}
	connectionCount := b.pickSize(40, 10_000)
	connectAndAbandon()
	goroutines, heap := runtime.NumGoroutine(), bt.Heap()
	for range connectionCount {
		connectAndAbandon()
	}
	const maxGoroutineGrowth = 20
	maxHeapGrowth := int64(2<<20 + connectionCount*256)
	for ctx := bt.Context(b); sleep(ctx, 50*time.Millisecond); {
		if runtime.NumGoroutine()-goroutines < maxGoroutineGrowth && bt.Heap()-heap < maxHeapGrowth {
			b.Logf("%d connections left %d goroutines and %d KiB", connectionCount, runtime.NumGoroutine()-goroutines, (bt.Heap()-heap)>>10)
			return
		}
	}
	b.Errorf("%d connections left %d goroutines and %d bytes of heap, expected fewer than %d and %d",
		connectionCount, runtime.NumGoroutine()-goroutines, bt.Heap()-heap, maxGoroutineGrowth, maxHeapGrowth)
}
