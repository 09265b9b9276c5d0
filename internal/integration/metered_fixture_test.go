package integration

import (
	"context"
	"io"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/store/sqlite"
)

// A meteredFixture is a server and its clients, with a count of the asset bytes between them.
type meteredFixture struct {
	*testing.T
	ctx      context.Context
	network  *acptest.Network // nil on real sockets
	binding  acp.Binding
	listen   func() acp.Listener
	newStore func() *blobTrackingStore
	address  string
	agent    acp.Agent
	limits   acp.Limits
	store    *blobTrackingStore
	server   *acp.Server

	sentBytes   atomic.Int64 // bytes on asset streams, both ways
	stallOffset atomic.Int64 // the first write after sentBytes has reached it blocks until its stream ends
	writeDelay  atomic.Int64 // the time that each write takes

	mu    sync.Mutex
	conns []acp.Conn
}

// runInMemory runs a test in virtual time, with stores in memory.
func runInMemory(t *testing.T, a acp.Agent, limits acp.Limits, test func(*meteredFixture)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*acp.T2)
		defer cancel()
		n := acptest.NewNetwork(1)
		f := &meteredFixture{T: t, ctx: ctx, network: n, binding: n.Binding(acptest.Principal), address: acptest.Address, agent: a, limits: limits}
		f.listen = func() acp.Listener { return n.Listen(acptest.Agent) }
		f.newStore = func() *blobTrackingStore { return newBlobTrackingStore(acp.NewMemoryStore()) }
		f.store = f.newStore()
		f.startServer()
		test(f)
	})
}

// runOnSockets runs a test on WebTransport and SQLite.
func runOnSockets(t *testing.T, a acp.Agent, limits acp.Limits, test func(*meteredFixture)) {
	f := &meteredFixture{T: t, ctx: bt.Context(t), binding: webtransport.New(auth.Generate().TLS()), agent: a, limits: limits}
	key := auth.Generate()
	ln, err := webtransport.Listen("127.0.0.1:0", key.TLS())
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	f.address = ln.Address("/").String()
	f.listen = func() acp.Listener { return uncloseableListener{ln} }
	f.newStore = func() *blobTrackingStore {
		store, err := sqlite.Open(filepath.Join(t.TempDir(), "acp.db"))
		require.NoError(t, err)
		t.Cleanup(func() { store.Close() })
		return newBlobTrackingStore(store)
	}
	f.store = f.newStore()
	f.startServer()
	test(f)
}

type uncloseableListener struct{ acp.Listener }

func (uncloseableListener) Close() error { return nil }

func runInMemoryAndOnSockets(t *testing.T, a acp.Agent, limits acp.Limits, test func(*meteredFixture)) {
	t.Run("memory", func(t *testing.T) { runInMemory(t, a, limits, test) })
	t.Run("sockets", func(t *testing.T) { runOnSockets(t, a, limits, test) })
}

func (f *meteredFixture) startServer() {
	f.server = bt.Serve(f, f.agent, acp.ServerOptions{Store: f.store, Limits: f.limits}, meteredListener{f.listen(), f})
}

func (f *meteredFixture) newClient(store acp.Store) *acp.Client {
	return bt.Client(f, f, acp.ClientOptions{Store: store})
}

func (f *meteredFixture) initiate(c *acp.Client) *acp.Dialog {
	f.Helper()
	d, err := c.Initiate(f.ctx, f.address, nil)
	require.NoError(f, err)
	return d
}

func (f *meteredFixture) resume(c *acp.Client, id acp.ADID) *acp.Dialog {
	f.Helper()
	d, err := c.Resume(f.ctx, f.address, id)
	require.NoError(f, err)
	return d
}

func (f *meteredFixture) waitUntil(condition func() bool) {
	f.Helper()
	for !condition() {
		require.NoError(f, f.ctx.Err(), "the condition is still false")
		time.Sleep(5 * time.Millisecond)
	}
}

// closeConnections ends the clients' connections.
func (f *meteredFixture) closeConnections() {
	f.mu.Lock()
	conns := f.conns
	f.conns = nil
	f.mu.Unlock()
	for _, conn := range conns {
		conn.Close()
	}
}

func (f *meteredFixture) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := f.binding.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.conns = append(f.conns, conn)
	return meteredConn{conn, f}, nil
}

type meteredListener struct {
	acp.Listener
	fixture *meteredFixture
}

func (l meteredListener) Accept(ctx context.Context) (acp.Conn, error) {
	conn, err := l.Listener.Accept(ctx)
	return meteredConn{conn, l.fixture}, err
}

type meteredConn struct {
	acp.Conn
	fixture *meteredFixture
}

func (c meteredConn) OpenAsset(ctx context.Context, id acp.ADID, request uint64) (io.WriteCloser, error) {
	w, err := c.Conn.OpenAsset(ctx, id, request)
	return meteredWriter{w, ctx, c.fixture}, err
}

type meteredWriter struct {
	io.WriteCloser
	ctx     context.Context
	fixture *meteredFixture
}

func (w meteredWriter) Write(p []byte) (int, error) {
	f := w.fixture
	if at := f.stallOffset.Load(); at != 0 && f.sentBytes.Load() >= at {
		f.stallOffset.Store(0)
		<-w.ctx.Done()
		return 0, w.ctx.Err()
	}
	select {
	case <-time.After(time.Duration(f.writeDelay.Load())):
	case <-w.ctx.Done():
	}
	f.sentBytes.Add(int64(len(p)))
	return w.WriteCloser.Write(p)
}

// A blobTrackingStore records the blobs that were written to it.
type blobTrackingStore struct {
	acp.Store
	acp.BlobStore
	writtenBytes  atomic.Int64
	names         sync.Map // from a blob to its dialog
	nextOpenError atomic.Pointer[error]
}

func newBlobTrackingStore(store acp.Store) *blobTrackingStore {
	return &blobTrackingStore{Store: store, BlobStore: store.(acp.BlobStore)}
}

func (s *blobTrackingStore) Write(p []byte) (int, error) {
	s.writtenBytes.Add(int64(len(p)))
	return len(p), nil
}

func (s *blobTrackingStore) WriteBlob(ctx context.Context, id acp.ADID, name string, offset int64, src io.Reader) (int64, error) {
	s.names.Store(name, id)
	return s.BlobStore.WriteBlob(ctx, id, name, offset, io.TeeReader(src, s))
}

func (s *blobTrackingStore) OpenBlob(ctx context.Context, id acp.ADID, name string, offset int64) (io.ReadCloser, error) {
	if err := s.nextOpenError.Swap(nil); err != nil {
		return nil, *err
	}
	return s.BlobStore.OpenBlob(ctx, id, name, offset)
}

// listBlobs returns those that exist, with their dialogs.
func (s *blobTrackingStore) listBlobs() map[string]acp.ADID {
	all := map[string]acp.ADID{}
	for name, id := range s.names.Range {
		if r, err := s.BlobStore.OpenBlob(context.Background(), id.(acp.ADID), name.(string), 0); err == nil {
			r.Close()
			all[name.(string)] = id.(acp.ADID)
		}
	}
	return all
}

func newRandomReader(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}
