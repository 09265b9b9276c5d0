package streams

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
)

var (
	errStalled = fmt.Errorf("acp: a stream was silent for %v in mid-message", acp.T2)
	readers    = sync.Pool{New: func() any { return acp.NewReader(nil) }}
)

func (c *conn) Receive(r acp.Receiver) error {
	c.receiver = r
	close(c.receiving)
	if c.datagrams != nil {
		go c.readDatagrams()
	}
	if c.receiveTimer != nil {
		c.receiveTimer.Stop()
	}
	if c.isServing.CompareAndSwap(false, true) {
		c.serve()
	}
	<-c.ctx.Done()
	return context.Cause(c.ctx)
}

// awaitReceiver reports whether Receive was called before the connection ended.
func (c *conn) awaitReceiver() bool {
	select {
	case <-c.receiving:
		return true
	case <-c.ctx.Done():
		return false
	}
}

var errTooManyStreams = &acp.Error{Status: 429, Reason: fmt.Sprintf("the connection has more than %d unfinished streams", MaxReading)}

// acquireReadSlot acquires c.reading, unless the streams that hold it have fallen silent.
// The bytes of those that wait may fill the connection's window, and then none would ever finish.
func (c *conn) acquireReadSlot() error {
	for !c.reading.TryAcquire(1) {
		if !c.awaitReceiver() {
			return context.Cause(c.ctx)
		}
		seen := c.arrivals.Load()
		if seen == c.stalledArrivalCount.Load() {
			return errTooManyStreams
		}
		ctx, cancel := context.WithTimeout(c.ctx, 2*budgetTimeout)
		err := c.reading.Acquire(ctx, 1)
		if cancel(); err == nil {
			return nil
		}
		if c.ctx.Err() != nil {
			return context.Cause(c.ctx)
		}
		if c.unread.delivering.Load() == 0 {
			c.stalledArrivalCount.Store(seen)
		}
	}
	return nil
}

// readStream serves a stream that the peer opened, and for which c.reading was acquired.
func (c *conn) readStream(r Reader) {
	in := c.newInbound(r)
	ch, _ := in.reader.ReadPreamble()
	stream, twoWay := r.(Stream)
	if ch == acp.ControlChannel && twoWay && c.hasControl.CompareAndSwap(false, true) {
		c.reading.Release(1)
		c.control.stream = stream
		c.control.lock.Release(1)
		c.readControl(in)
		return
	}
	if ch == acp.AssetChannel {
		c.reading.Release(1) // assets last long, and must not keep entries waiting
	}
	finish := func() {
		if twoWay {
			stream.CancelWrite()
		}
		r.CancelRead()
		if ch != acp.AssetChannel {
			in.recycle()
			c.reading.Release(1)
		}
	}
	switch {
	case ch == acp.AssetChannel && c.awaitReceiver():
		c.receiver.Asset(assetReader{in})
	case ch == acp.LogChannel && c.awaitReceiver():
		c.readLog(in, finish)
		return
	case ch == datagramChannel && c.datagrams == nil && c.awaitReceiver():
		c.readDatagramStream(in)
	}
	finish()
}

func (c *conn) readControl(in *inbound) {
	if !c.awaitReceiver() {
		return
	}
	switch err := in.readMessages(acp.ControlChannel); {
	case err == nil: // the receiver answers, and then closes the connection
	case in.isIdle:
		in.idleReader.AfterReadable(func() { c.readControl(in) })
	case errors.Is(err, io.EOF):
		c.fail(errPeerClosed)
	case c.ctx.Err() == nil:
		c.fail(fmt.Errorf("acp: connection lost: %w", err))
	}
}

// readLog calls finish when the stream has ended, perhaps after its own return.
func (c *conn) readLog(in *inbound, finish func()) {
	err := in.readMessages(acp.LogChannel)
	if in.isIdle {
		in.idleReader.AfterReadable(func() { c.readLog(in, finish) })
		return
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = &acp.Error{Status: 400, Reason: "a log stream ends inside a message"}
	}
	c.refuse(err)
	c.unread.release(in)
	finish()
}

// refuse tells the receiver why a stream was given up, if the peer must get a response.
func (c *conn) refuse(err error) {
	if refusal, ok := errors.AsType[*acp.Error](err); ok && c.ctx.Err() == nil {
		c.receiver.Malformed(acp.LogChannel, &acp.MessageError{Err: refusal, Head: new(acp.Message), Fatal: true})
	}
}

// An inbound is a stream that is being read. It is the source of its own reader,
// and so sees each wait for bytes and each arrival.
type inbound struct {
	conn   *conn
	stream Reader
	reader *acp.Reader

	idleReader IdleReader // nil unless the stream is one, and holds messages
	isIdle     bool       // the last read timed out between messages

	channel    acp.Channel // "" unless the stream holds messages or datagrams
	discarding bool        // the body of a refused message
	held       int64       // this stream's part of the connection's budget
	timer      *time.Timer
	stalled    atomic.Bool
}

func (c *conn) newInbound(stream Reader) *inbound {
	in := &inbound{conn: c, stream: stream, reader: readers.Get().(*acp.Reader)}
	in.reader.Reset(in)
	return in
}

func (in *inbound) recycle() {
	in.reader.MaxBody, in.reader.Reserver = nil, nil
	in.reader.Reset(nil)
	readers.Put(in.reader)
}

// readMessages passes on messages until the stream fails or is idle, or until one is
// malformed beyond repair, in which case it returns nil.
func (in *inbound) readMessages(ch acp.Channel) error {
	c := in.conn
	in.channel = ch
	in.idleReader, _ = in.stream.(IdleReader)
	in.reader.Reserver, _ = c.receiver.(acp.BodyReserver)
	in.reader.MaxBody = func() int {
		in.discarding = false // the next head has been read
		return c.receiver.MaxBody()
	}
	for m := new(acp.Message); ; {
		err := in.reader.ReadInto(m)
		if err == nil && c.ctx.Err() == nil {
			in.deliver(m)
			continue
		}
		malformed, ok := errors.AsType[*acp.MessageError](err)
		switch {
		case err == nil: // closing: read on, to see the peer's end
			c.unread.release(in)
		case !ok:
			return err
		default:
			c.unread.release(in)
			in.discarding = true
			if c.receiver.Malformed(ch, malformed); malformed.Fatal {
				return nil
			}
		}
	}
}

func (in *inbound) deliver(m *acp.Message) {
	c := in.conn
	if in.held == 0 {
		c.receiver.Message(in.channel, m)
		return
	}
	c.unread.delivering.Add(1)
	c.receiver.Message(in.channel, m)
	c.unread.release(in)
	c.unread.delivering.Add(-1)
}

func (in *inbound) Read(p []byte) (n int, err error) {
	c := in.conn
	countsTowardBudget := in.channel == acp.LogChannel && !in.discarding
	switch isBetweenMessages := in.channel != "" && !in.reader.InMessage(); { // where silence is no fault
	case isBetweenMessages && in.idleReader != nil:
		n, err = in.idleReader.ReadUnlessIdle(p, idleReadTimeout)
		in.isIdle = err == os.ErrDeadlineExceeded //nolint:errorlint // a wrapped one is a failure of the connection
	case isBetweenMessages:
		n, err = in.stream.Read(p)
	default:
		if countsTowardBudget {
			c.receiver.Arriving()
		}
		n, err = in.readWithTimeout(p)
	}
	if countsTowardBudget && n > 0 {
		c.arrivals.Add(1)
		if err := c.unread.acquire(in, n); err != nil {
			return 0, err
		}
	}
	return n, err
}

// readWithTimeout reads, and resets the stream if it brings nothing for T2.
func (in *inbound) readWithTimeout(p []byte) (int, error) {
	if in.timer == nil {
		in.timer = time.AfterFunc(acp.T2, func() {
			in.stalled.Store(true)
			in.stream.CancelRead()
		})
	} else {
		in.timer.Reset(acp.T2)
	}
	n, err := in.stream.Read(p)
	in.timer.Stop()
	if err != nil && in.stalled.Load() {
		err = errStalled
	}
	return n, err
}
