// Package streams makes an [acp.Conn] of a session that has streams, and perhaps datagrams.
//
// Control is one two-way stream, which the client opens. Each log entry and each asset
// is a one-way stream, and once both sides have agreed on [acp.LogRun], small entries
// share one. The package imports no transport, so that it also serves in a browser.
package streams

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp"
)

// What one connection may take.
const (
	MaxReading        = 64          // streams that are read at once, not counting assets; more wait while those move
	maxBufferedBodies = 8           // bytes of unfinished log messages, in bodies of the largest size
	maxLargeSends     = 4           // large bodies that are written at once, safely below maxBufferedBodies
	largeBody         = 32 << 10    // a body above this has its own stream, and is not copied
	batchSize         = 64 << 10    // messages are packed until a write has this many bytes
	controlTimeout    = 2 * acp.T1  // for the client to open the control stream
	idleReadTimeout   = time.Second // after this much silence between messages, a stream is left to its IdleReader
	receiveTimeout    = time.Second // for a server to call Receive, which saves a goroutine
	closeTimeout      = 500 * time.Millisecond
)

// A Session is a transport's connection. Its methods are called concurrently.
type Session interface {
	// OpenControl opens a two-way stream.
	OpenControl(ctx context.Context) (Stream, error)
	// Open opens a one-way stream, and waits if the peer allows no more at present.
	Open(ctx context.Context) (Writer, error)
	// Serve passes each stream that the peer opens to accept, a two-way one as a [Stream],
	// until the session ends. It returns the cause. accept may block to slow the peer down.
	Serve(accept func(Reader)) error
	// Close ends the session, and every call that is blocked on it or on its streams.
	Close() error
}

// Datagrams is a Session that has them. In any other they share a stream.
type Datagrams interface {
	SendDatagram([]byte) error
	ReceiveDatagram(context.Context) ([]byte, error)
}

// A Flusher is a Session that can tell when what was written has passed the buffers on the path.
type Flusher interface {
	Flush(ctx context.Context) error
}

// A QueueEstimator is a Session that knows how long what it writes now will wait on the path.
type QueueEstimator interface {
	// WaitForQueue waits for as much of that time as would put a response at risk of T1.
	WaitForQueue(ctx context.Context)
}

// A Reader is the receiving end of a stream. It gives [io.EOF] only if the writer closed it.
type Reader interface {
	io.Reader
	// CancelRead refuses the rest and ends a blocked Read. It is called for every stream.
	CancelRead()
}

// An IdleReader is a Reader whose silence between messages need not hold a buffer, or a goroutine with a large stack.
type IdleReader interface {
	// ReadUnlessIdle is Read, but fails with [os.ErrDeadlineExceeded] if nothing arrives within timeout.
	ReadUnlessIdle(p []byte, timeout time.Duration) (int, error)
	// AfterReadable calls callback on another goroutine, once the stream has data or has ended.
	AfterReadable(callback func())
}

// A Writer is the sending end of a stream.
type Writer interface {
	io.WriteCloser
	// CancelWrite resets the stream and ends a blocked Write.
	CancelWrite()
}

// A Stream is a two-way stream. Close ends only its sending direction.
type Stream interface {
	Reader
	Writer
}

// A Config describes one end of a connection.
type Config struct {
	Endpoints acp.Endpoints
	NoLogRun  bool // do not offer the extension
}

var errPeerClosed = errors.New("acp: the peer closed the connection")

type conn struct {
	session   Session
	datagrams Datagrams      // nil if the session has none
	estimator QueueEstimator // nil if the session is none
	config    Config

	ctx          context.Context // its cause is why the connection ended
	cancel       context.CancelCauseFunc
	isServing    atomic.Bool   // some goroutine runs serve
	receiveTimer *time.Timer   // nil on a client
	sessionEnded chan struct{} // closed once the session has ended

	receiver            acp.Receiver
	receiving           chan struct{} // closed once receiver is set
	reading             *semaphore.Weighted
	unread              budget
	arrivals            atomic.Int64 // counts reads of log streams, from 1
	stalledArrivalCount atomic.Int64 // that count, when the streams being read were last found silent

	hasControl    atomic.Bool
	control       sharedStream // locked until its stream is there
	run           sharedStream
	runAgreed     atomic.Bool
	large         *semaphore.Weighted
	datagramQueue datagramQueue
}

func newConn(s Session, config Config) *conn {
	c := &conn{
		session:      s,
		config:       config,
		sessionEnded: make(chan struct{}),
		receiving:    make(chan struct{}),
		reading:      semaphore.NewWeighted(MaxReading),
		control:      sharedStream{lock: semaphore.NewWeighted(1)},
		run:          sharedStream{lock: semaphore.NewWeighted(1), compact: true},
		large:        semaphore.NewWeighted(maxLargeSends),
	}
	c.arrivals.Store(1)
	c.datagrams, _ = s.(Datagrams)
	c.estimator, _ = s.(QueueEstimator)
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	return c
}

// Client opens the control stream of s and returns the connection. If that fails, it closes s.
func Client(ctx context.Context, s Session, config Config) (acp.Conn, error) {
	c := newConn(s, config)
	stop := context.AfterFunc(ctx, func() { c.fail(context.Cause(ctx)) })
	control, err := s.OpenControl(ctx)
	if err == nil {
		_, err = io.WriteString(control, acp.ControlChannel.Preamble())
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		c.fail(err)
		return nil, fmt.Errorf("acp: opening the control stream: %w", err)
	}
	c.hasControl.Store(true)
	c.control.stream = control
	c.startServing()
	go func() { c.readControl(c.newInbound(control)) }()
	return c, nil
}

// Server returns the connection for a session that a client has opened.
func Server(s Session, config Config) acp.Conn {
	c := newConn(s, config)
	c.control.lock.TryAcquire(1)
	c.receiveTimer = time.AfterFunc(receiveTimeout, c.startServing)
	return c
}

// startServing accepts streams on a new goroutine, unless Receive does that on its own.
func (c *conn) startServing() {
	if !c.isServing.Load() && c.isServing.CompareAndSwap(false, true) {
		go c.serve()
	}
}

func (c *conn) serve() {
	if !c.hasControl.Load() {
		defer time.AfterFunc(controlTimeout, func() {
			if !c.hasControl.Load() {
				c.fail(fmt.Errorf("acp: the peer opened no control stream in %v", controlTimeout))
			}
		}).Stop()
	}
	err := c.session.Serve(func(r Reader) {
		if err := c.acquireReadSlot(); err != nil {
			r.CancelRead()
			c.refuse(err)
			return
		}
		go c.readStream(r)
	})
	close(c.sessionEnded)
	c.fail(fmt.Errorf("acp: connection lost: %w", err))
}

// fail ends the connection at once. The first cause is the one that is reported.
func (c *conn) fail(cause error) {
	c.cancel(cause)
	c.session.Close()
}

func (c *conn) Endpoints() acp.Endpoints { return c.config.Endpoints }

// SetAwaiting tells the session, if it has this method, whether the client waits for the server.
func (c *conn) SetAwaiting(awaiting bool) {
	if session, ok := c.session.(interface{ SetAwaiting(bool) }); ok {
		session.SetAwaiting(awaiting)
	}
}

func (c *conn) Extensions() []string {
	if c.config.NoLogRun {
		return nil
	}
	return []string{acp.LogRun}
}

func (c *conn) Agree(extensions []string) {
	if !c.config.NoLogRun && slices.Contains(extensions, acp.LogRun) {
		c.runAgreed.Store(true)
	}
}

// Close gives the last control messages time to arrive, for closing a session drops
// what is under way. The peer ends the session when it has read control to its end.
func (c *conn) Close() error {
	healthy := c.ctx.Err() == nil
	c.cancel(acp.ErrClosed)
	if healthy && c.control.lock.TryAcquire(1) {
		go c.control.stream.Close()
		select {
		case <-c.sessionEnded:
		case <-time.After(closeTimeout):
		}
	}
	c.session.Close()
	return nil
}
