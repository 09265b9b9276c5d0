package streams

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"sync"

	"github.com/acp/acp"
)

// In a session without datagrams, they follow each other on one stream of this
// channel, each after its length in two bytes. The sender drops what backs up.
const (
	datagramChannel acp.Channel = "datagram"
	maxBacklog                  = 128 << 10
)

// LivenessProbe is the datagram that a client sends to get an acknowledgement or a stateless reset.
// The receiver discards it.
var LivenessProbe [64]byte

type datagramQueue struct {
	mu       sync.Mutex
	backlog  *[]byte // from buffers; nil while empty
	draining bool
	stream   Writer // belongs to the goroutine that drains
}

// QueuesDatagrams tells the engine that SendDatagram never blocks, so that it needs no queue and goroutine of its own.
func (c *conn) QueuesDatagrams() bool { return c.datagrams == nil }

func (c *conn) SendDatagram(_ acp.ADID, datagram []byte) error {
	switch {
	case len(datagram) > acp.MaxDatagram:
		return fmt.Errorf("acp: a datagram has %d bytes, and the limit is %d", len(datagram), acp.MaxDatagram)
	case c.ctx.Err() != nil:
		return context.Cause(c.ctx)
	case c.datagrams != nil:
		return c.datagrams.SendDatagram(datagram)
	}
	q := &c.datagramQueue
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.backlog == nil {
		q.backlog = buffers.Get().(*[]byte)
		*q.backlog = (*q.backlog)[:0]
	}
	if len(*q.backlog) < maxBacklog {
		*q.backlog = append(binary.BigEndian.AppendUint16(*q.backlog, uint16(len(datagram))), datagram...)
	}
	if !q.draining {
		q.draining = true
		go c.drainDatagrams()
	}
	return nil
}

// drainDatagrams writes the backlog until there is none. After a failure all are dropped.
func (c *conn) drainDatagrams() {
	q := &c.datagramQueue
	if q.stream == nil {
		stream, err := c.session.Open(c.ctx)
		if err != nil {
			return
		}
		if _, err := io.WriteString(stream, datagramChannel.Preamble()); err != nil {
			return
		}
		q.stream = stream
	}
	for {
		q.mu.Lock()
		b := q.backlog
		q.backlog, q.draining = nil, b != nil
		q.mu.Unlock()
		if b == nil {
			return
		}
		if _, err := q.stream.Write(*b); err != nil {
			return
		}
		buffers.Put(b)
	}
}

func (c *conn) readDatagrams() {
	for {
		datagram, err := c.datagrams.ReceiveDatagram(c.ctx)
		if err != nil {
			return
		}
		if !bytes.Equal(datagram, LivenessProbe[:]) {
			c.receiver.Datagram(datagram)
		}
	}
}

func (c *conn) readDatagramStream(in *inbound) {
	var length [2]byte
	for {
		in.channel = datagramChannel // silence is allowed only here, between datagrams
		if _, err := io.ReadFull(in.reader, length[:]); err != nil {
			return
		}
		size := binary.BigEndian.Uint16(length[:])
		if size > acp.MaxDatagram {
			return
		}
		in.channel = ""
		datagram := make([]byte, size)
		if _, err := io.ReadFull(in.reader, datagram); err != nil {
			return
		}
		c.receiver.Datagram(datagram)
	}
}
