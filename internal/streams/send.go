package streams

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp"
)

var (
	logPreamble = acp.LogChannel.Preamble()
	buffers     = sync.Pool{New: func() any { return new([]byte) }}
)

// A sharedStream is a stream that stays open and carries many messages: control, or a run of the log.
type sharedStream struct {
	lock    *semaphore.Weighted
	stream  Writer
	compact bool        // a message leaves out what follows from the one before it
	last    acp.Message // that one, without its body
}

func (c *conn) Send(ch acp.Channel, messages ...*acp.Message) error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	c.startServing() // or a server would not find its control stream
	for len(messages) > 0 {
		var err error
		sent := 1
		switch {
		case ch == acp.ControlChannel:
			sent, err = c.sendBatch(&c.control, messages)
		case ch != acp.LogChannel:
			err = errors.New("the channel carries no messages")
		case c.runAgreed.Load() && !isLarge(messages[0]):
			sent, err = c.sendBatch(&c.run, messages)
		default:
			err = c.sendOnOwnStream(messages[0])
		}
		if err != nil {
			if c.ctx.Err() == nil { // otherwise Close may be lingering
				c.fail(fmt.Errorf("acp: sending on %s: %w", ch, err))
			}
			return context.Cause(c.ctx)
		}
		messages = messages[sent:]
	}
	if c.estimator != nil {
		c.estimator.WaitForQueue(c.ctx)
	}
	return nil
}

// sendBatch writes as many of the messages as make one write, and returns how many.
// It holds the stream for no more than that, so that a long replay shares it.
func (c *conn) sendBatch(l *sharedStream, messages []*acp.Message) (sent int, err error) {
	if err := l.lock.Acquire(c.ctx, 1); err != nil {
		return 0, err
	}
	defer l.lock.Release(1)
	buf := buffers.Get().(*[]byte)
	defer buffers.Put(buf)
	b := (*buf)[:0]
	if l.stream == nil {
		if l.stream, err = c.session.Open(c.ctx); err != nil {
			return 0, err
		}
		b = append(b, logPreamble...)
	}
	var prev *acp.Message
	if l.compact {
		prev = &l.last
	}
	var large []byte
	for _, m := range messages {
		if sent > 0 && (len(b) >= batchSize || large != nil || isLarge(m)) {
			break
		}
		if b, large, err = appendMessage(b, m, prev); err != nil {
			return 0, err
		}
		if sent++; l.compact {
			prev = m
		}
	}
	if l.compact {
		l.last = *prev
		l.last.Body, l.last.Fields = nil, nil
	}
	*buf = b
	return sent, write(l.stream, b, large)
}

// sendOnOwnStream gives a log message a stream of its own.
func (c *conn) sendOnOwnStream(m *acp.Message) error {
	if isLarge(m) {
		if err := c.large.Acquire(c.ctx, 1); err != nil {
			return err
		}
		defer c.large.Release(1)
	}
	buf := buffers.Get().(*[]byte)
	defer buffers.Put(buf)
	b, large, err := appendMessage(append((*buf)[:0], logPreamble...), m, nil)
	if err != nil {
		return err
	}
	*buf = b
	w, err := c.session.Open(c.ctx)
	if err != nil {
		return err
	}
	if err := write(w, b, large); err != nil {
		return err
	}
	_ = w.Close() // fails if the peer has read the message and has cancelled the stream
	// The caller's T1 starts on return, so a large body must not be waiting in a buffer by then.
	if flusher, ok := c.session.(Flusher); ok && isLarge(m) {
		return flusher.Flush(c.ctx)
	}
	return nil
}

func isLarge(m *acp.Message) bool { return len(m.Body) > largeBody }

// appendMessage appends m to b, except for a large body, which it returns.
func appendMessage(b []byte, m, prev *acp.Message) (_, large []byte, err error) {
	if b, err = m.AppendHead(b, prev); err != nil || isLarge(m) {
		return b, m.Body, err
	}
	return append(b, m.Body...), nil, nil
}

func write(w Writer, b, large []byte) error {
	_, err := w.Write(b)
	if err == nil && large != nil {
		_, err = w.Write(large)
	}
	return err
}
