package moq

import (
	"errors"
	"io"
	"strconv"
	"sync"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// The binding validates no message. It looks into a few, to learn which tracks to subscribe to.
const (
	methodInitiate = "INITIATE"
	methodResume   = "RESUME"
	methodProbe    = "PROBE"
	methodRetrieve = "RETRIEVE"
	methodSuspend  = "SUSPEND"
	methodDelete   = "DELETE"
	methodIdentify = "IDENTIFY"
)

func aligns(method string) bool {
	return method == methodInitiate || method == methodResume || method == methodProbe
}

func succeeded(response *acp.Message) bool { return response.Status/100 == 2 }

// deliveryStart returns the first entry to pull after a response, or 0 if that attaches no dialog.
func deliveryStart(response *acp.Message) (from uint64) {
	switch {
	case !aligns(response.CSeq.Method):
	case response.Status == 206:
		from, _ = strconv.ParseUint(response.Get("Replay-From"), 10, 64)
	case response.Status == 412:
		from, _ = strconv.ParseUint(response.Get("CP-Seq"), 10, 64)
	case succeeded(response):
		from = response.Tail.Seq + 1
	}
	return from
}

func asksForAsset(m *acp.Message) bool {
	return m.Method == methodRetrieve && m.Get("Asset-Ref") != "" && m.Get("Offset") != ""
}

func offersAsset(m *acp.Message) bool {
	return m.Method == methodRetrieve && m.Get("Asset-Size") != "" && m.Get("Offset") == ""
}

var heads = sync.Pool{New: func() any { return new([]byte) }}

// writeMessage writes m as the payload of o.
func writeMessage(w *moqt.Writer, o wire.Object, m *acp.Message) (err error) {
	head := heads.Get().(*[]byte)
	defer heads.Put(head)
	if *head, err = m.AppendHead((*head)[:0], nil); err != nil {
		return err
	}
	o.Size = uint64(len(*head) + len(m.Body))
	w.Begin(o)
	_, _ = w.Write(*head) // an error stays
	_, err = w.Write(m.Body)
	return err
}

// An messageReader passes the messages of one channel to a receiver.
type messageReader struct {
	channel  acp.Channel
	receiver acp.Receiver
	deliver  func(*acp.Message) // borrows the message
}

// readAll reads a stream whose objects are messages, to its end.
func (in messageReader) readAll(objects *moqt.Reader) error {
	maxBody := in.receiver.MaxBody
	for {
		o, err := objects.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if o.Status != wire.Normal {
			continue
		}
		if err := in.readOne(objects, maxBody); err != nil {
			return err
		}
	}
}

// readOne passes on the message in the present object.
func (in messageReader) readOne(objects *moqt.Reader, maxBody func() int) error {
	p := payloads.Get().(*payload)
	p.objects, p.messageReader, p.parser.MaxBody = objects, in, maxBody
	p.parser.Reserver, _ = in.receiver.(acp.BodyReserver)
	defer p.recycle()
	err := p.parse()
	if malformed, ok := errors.AsType[*acp.MessageError](err); ok {
		in.receiver.Malformed(in.channel, malformed)
		return nil
	} else if err == nil {
		in.deliver(&p.message)
	}
	return err
}

// A payload is one object, as the source of its parser.
type payload struct {
	messageReader
	objects *moqt.Reader
	parser  acp.Reader
	message acp.Message
}

var payloads = sync.Pool{New: func() any { return new(payload) }}

func (p *payload) Read(b []byte) (int, error) {
	if p.channel == acp.LogChannel && !p.objects.Buffered() {
		p.receiver.Arriving()
	}
	return p.objects.Read(b)
}

func (p *payload) parse() error {
	p.parser.Reset(p)
	err := p.parser.ReadInto(&p.message)
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return malformed(new(acp.Message), "the object ends inside its message")
	case err == nil && (p.parser.InMessage() || p.objects.Remaining() > 0):
		return malformed(&p.message, "the object holds more than its message")
	}
	return err
}

func (p *payload) recycle() {
	p.objects, p.messageReader, p.parser.MaxBody, p.parser.Reserver, p.message = nil, messageReader{}, nil, nil, acp.Message{}
	payloads.Put(p)
}

func malformed(m *acp.Message, reason string) *acp.MessageError {
	return &acp.MessageError{Err: &acp.Error{Status: 400, Reason: reason}, Head: new(*m)}
}
