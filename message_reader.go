package acp

import (
	"bytes"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"net/url"
	"strings"
	"time"

	"github.com/acp/acp/internal/framing"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wirejson"
)

const (
	maxHead   = framing.MaxHead
	maxFields = framing.MaxFields
)

// A Reader reads messages from a stream of bytes.
// Its memory use depends on the bytes that have arrived, never on a declared length.
type Reader struct {
	// MaxBody returns the size of the largest body to accept. If nil, that is [DefaultMaxBody].
	MaxBody func() int
	// Reserver, unless nil, is asked before each body is read.
	Reserver BodyReserver

	in   framing.Buffer
	skip uint64 // the unread bytes of a refused body
	last previousHeader
}

// NewReader returns a Reader that reads from src.
func NewReader(src io.Reader) *Reader {
	r := new(Reader)
	r.in.Reset(src)
	return r
}

// Reset makes r read from another stream, and keeps its buffer.
func (r *Reader) Reset(src io.Reader) {
	r.in.Reset(src)
	r.skip, r.last.inRun = 0, false
}

// InMessage reports whether r has read part of a message and waits for the rest.
// The source may call it from its Read method, to tell a stalled stream from an idle one.
func (r *Reader) InMessage() bool { return r.skip > 0 || r.in.InMessage() }

// Read reads the bytes that follow what has been parsed, as on an asset stream.
func (r *Reader) Read(p []byte) (int, error) { return r.in.Read(p) }

// ReadPreamble reads the line that starts a stream, and returns the channel that it names.
func (r *Reader) ReadPreamble() (Channel, error) {
	const maxLineLength = 80
	line, err := r.in.ReadLine(maxLineLength)
	if err != nil {
		return "", err
	}
	if name, ok := strings.CutPrefix(line, version+" "); ok && syntax.IsToken(name) {
		return Channel(name), nil
	}
	return "", newFatalError(newRefusal(StatusBadRequest, "a stream must start with %q and its channel", version))
}

// ReadMessage reads the next message. The error is [io.EOF] between messages, the
// source's own, or a [*MessageError], after which reading can continue unless it is Fatal.
// It also can after [os.ErrDeadlineExceeded], unless [Reader.InMessage] was true at that read.
func (r *Reader) ReadMessage() (*Message, error) {
	m := new(Message)
	if err := r.ReadInto(m); err != nil {
		return nil, err
	}
	return m, nil
}

// ReadInto is ReadMessage that overwrites m, so that one Message serves a whole stream. A copy of it stays valid.
func (r *Reader) ReadInto(m *Message) error {
	*m = Message{} // before any wait, or an idle stream would keep its last body
	if r.skip > 0 {
		if err := r.in.Skip(r.skip); err != nil {
			return err
		}
		r.skip = 0
	}
	p := headParser{m: m, last: &r.last}
	err := r.readHead(&p, true)
	if err != nil {
		return err
	}
	limit := DefaultMaxBody
	if r.MaxBody != nil {
		limit = r.MaxBody()
	}
	p.updatePreviousHeader() // a run continues after a body that is too large
	if p.bodyLength > uint64(limit) && !p.isFatal {
		p.setError(newBodyTooLargeError(p.bodyLength, limit))
	}
	if p.err == nil && r.Reserver != nil {
		var release func()
		if release, p.err = reserveBody(r.Reserver, m.ADID, int(p.bodyLength)); release != nil {
			defer release()
		}
	}
	if p.err != nil {
		r.skip = p.bodyLength // not now: the refusal must not wait for the body
		return &MessageError{p.err, new(*m), p.isFatal}
	}
	m.Body, err = r.in.ReadBody(int(p.bodyLength))
	return err
}

// UnmarshalBinary parses b, which holds one whole message, into m. It copies what it keeps.
// The error is a [*MessageError].
func (m *Message) UnmarshalBinary(b []byte) error {
	r := Reader{in: framing.FromBytes(b)}
	r.MaxBody = func() int { return len(b) }
	var parsed Message
	err := r.ReadInto(&parsed)
	if _, malformed := errors.AsType[*MessageError](err); malformed {
		return err
	}
	if err != nil || r.in.InMessage() {
		return newFatalError(newRefusal(StatusBadRequest, "the data is not exactly one message"))
	}
	*m = parsed
	return nil
}

// readHead parses the lines up to an empty one with p. They are usually all buffered, so it parses before it checks that.
func (r *Reader) readHead(p *headParser, hasStartLine bool) error {
	for isRetry := false; ; isRetry = true {
		if len(r.in.GetUnread()) == 0 {
			if err := r.in.Fill(); err != nil {
				return err
			}
		}
		if first := r.in.GetUnread()[0]; isRetry || first == '\r' || first == '\n' {
			if err := r.in.BufferHead(); err != nil {
				return err
			}
		}
		unread := r.in.GetUnread()
		p.text = unread[:min(len(unread), maxHead)]
		if hasStartLine {
			p.parseHead()
		} else {
			p.parseFields()
		}
		if !p.isTruncated {
			r.in.Consume(p.offset)
			return nil
		}
		if len(p.text) == maxHead {
			return &MessageError{newHeadTooLargeError(), new(*p.m), true}
		}
		*p.m, *p = Message{}, headParser{m: p.m, last: p.last}
	}
}

func newFatalError(err *Error) *MessageError { return &MessageError{err, new(Message), true} }

func newBodyTooLargeError(size uint64, limit int) *Error {
	return newRefusal(StatusTooLarge, "the body has %d bytes, and the limit is %d", size, limit)
}

// A MessageError says why a message could not be read.
type MessageError struct {
	// Err is the refusal with which to answer the message.
	Err *Error
	// Head has the fields that could be read, so that the answer can name its request.
	Head *Message
	// Fatal means that the message's end cannot be found, so its stream cannot be read further.
	Fatal bool
}

// Error returns the status and the reason.
func (e *MessageError) Error() string { return e.Err.Error() }

// Unwrap returns e.Err.
func (e *MessageError) Unwrap() error { return e.Err }

func newBadValueError(name, value string) *Error {
	return newRefusal(StatusBadRequest, "bad %s: %s", name, syntax.Quote(value))
}

func newHeadTooLargeError() *Error {
	return newRefusal(StatusTooLarge, "a message may have %d fields and %d bytes before its body", maxFields, maxHead)
}

// A previousHeader holds values of the last message on a stream. The next usually has the same
// fields in the same order and with some of the same values, which saves searches, checks and copies.
type previousHeader struct {
	fieldShapes                         [16]fieldShape
	uri, author, timestamp, contentType string // all valid

	// If it was a valid APPEND, a run can continue from it.
	inRun     bool
	id        ADID
	position  Position
	entryType EntryType
}

// A fieldShape is a field's name, and the length of its value.
type fieldShape struct {
	id     fieldID
	length uint16
}

// A headParser reads the start line and the fields of one message, and copies what it keeps.
// It continues after an invalid value, to find the message's end and the request to answer.
type headParser struct {
	m           *Message
	last        *previousHeader
	text        []byte
	offset      int    // the number of bytes of text that are parsed
	isTruncated bool   // text ends before the head does
	bodyLength  uint64 // of the body
	seenFields  uint64 // a bit for each fieldID
	err         *Error // the first error
	isFatal     bool
}

func (p *headParser) setError(err *Error) {
	if p.err == nil {
		p.err = err
	}
}

func (p *headParser) hasField(id fieldID) bool { return p.seenFields&(1<<id) != 0 }

// readLine returns the next line without its ending, or an empty one if the line is incomplete.
func (p *headParser) readLine() []byte {
	line, size := framing.CutLine(p.text[p.offset:])
	p.offset, p.isTruncated = p.offset+size, size == 0
	return line
}

const requiredAppendFields = 1<<idADID | 1<<idSequence | 1<<idPrevHash | 1<<idEntryHash | 1<<idEntryType | 1<<idAuthor | 1<<idTimestamp

func (p *headParser) parseHead() {
	m, last := p.m, p.last
	line := p.readLine()
	if string(line) == "+" && last.inRun {
		m.Method, m.URI, m.ADID, m.Seq, m.Prev = MethodAppend, last.uri, last.id, last.position.Seq+1, last.position.Hash
		m.Type, m.Author, m.Timestamp, m.ContentType = last.entryType, Identity(last.author), last.timestamp, last.contentType
		p.parseFields()
		p.requireFields(1 << idEntryHash)
	} else if !p.isTruncated {
		p.parseStartLine(line)
		p.parseFields()
		if m.Method == MethodAppend {
			p.requireFields(requiredAppendFields)
		}
	}
}

// updatePreviousHeader makes the message, which is complete, the previousHeader for the next.
func (p *headParser) updatePreviousHeader() {
	m, last := p.m, p.last
	last.inRun = p.err == nil && m.Method == MethodAppend
	if last.inRun {
		last.id, last.position, last.entryType = m.ADID, m.Position(), m.Type
		last.author, last.timestamp, last.contentType = string(m.Author), m.Timestamp, m.ContentType
	}
	if p.err == nil && m.Method != "" {
		last.uri = m.URI
	}
}

func (p *headParser) requireFields(ids uint64) {
	if missing := ids &^ p.seenFields; missing != 0 {
		p.setError(newRefusal(StatusBadRequest, "%s is missing", knownFields[bits.TrailingZeros64(missing)].name))
	}
}

func (p *headParser) parseStartLine(line []byte) {
	const prefix, suffix = MethodAppend + " ", " " + version
	if uri, end := p.last.uri, len(line)-len(suffix); uri != "" && end == len(prefix)+len(uri) &&
		string(line[:len(prefix)]) == prefix && string(line[len(prefix):end]) == uri && string(line[end:]) == suffix {
		p.m.Method, p.m.URI = MethodAppend, uri
		return
	}
	if string(line) == version+" 200 OK" {
		p.m.Status = StatusOK
		return
	}
	first, rest, _ := strings.Cut(string(line), " ")
	second, third, _ := strings.Cut(rest, " ")
	peerVersion := third
	switch status, isNumber := syntax.ParseNumber(second); {
	case strings.HasPrefix(first, "ACP/") && isNumber && len(second) == 3 && syntax.IsValue(third):
		p.m.Status, peerVersion = int(status), first
	case isMethod(first) && strings.HasPrefix(third, "ACP/") && syntax.IsVisible(third):
		p.m.Method, p.m.URI = first, second
		if second != p.last.uri || second == "" {
			if err := checkURI(second); err != nil {
				p.setError(newRefusal(StatusBadRequest, "%v", err))
			}
		}
	default:
		p.setError(newRefusal(StatusBadRequest, "bad start line: %s", syntax.Quote(first+" ...")))
		return
	}
	if peerVersion != version {
		p.setError(newRefusal(StatusVersionNotSupported, "this is %s, not %s", version, syntax.Quote(peerVersion)))
	}
}

// parseFields reads lines up to the empty one.
func (p *headParser) parseFields() {
	for count := 0; ; count++ {
		predicted := &p.last.fieldShapes[count%len(p.last.fieldShapes)]
		if count < maxFields && p.parsePredictedField(*predicted) {
			continue
		}
		line := p.readLine()
		if len(line) == 0 {
			break
		}
		if count == maxFields {
			p.err, p.isFatal = newHeadTooLargeError(), true
			return
		}
		rawName := line[:max(bytes.IndexByte(line, ':'), 0)]
		id := lookUpField(rawName)
		name := knownFields[id].name
		if id == idUnknown {
			name = string(rawName)
			if !syntax.IsToken(name) {
				p.setError(newRefusal(StatusBadRequest, "line %d is not a field", count+2))
				// After a corrupt Content-Length the body would be parsed as a message.
				p.isFatal = p.isFatal || bytes.Contains(bytes.ToLower(line), []byte("content-length"))
				continue
			}
		}
		value := syntax.TrimSpace(line[len(name)+1:])
		if id.isTyped() && !p.hasField(id) && p.parseTypedField(id, value) {
			*predicted = fieldShape{id, uint16(len(value))}
		} else if err := p.parseUntypedField(id, name, string(value)); err != nil && usesField(p.m.Method, id) {
			p.setError(err)
		}
		p.seenFields |= 1 << id
	}
	p.m.HasTail = p.hasField(idTailSeq) || p.hasField(idTailHash)
	if p.m.HasTail && usesField(p.m.Method, idTailSeq) {
		p.requireFields(1<<idTailSeq | 1<<idTailHash)
	}
}

// parsePredictedField reads the next line if it is a valid field of the predicted shape, and so need not search
// for its end or its name. No valid typed value contains a line ending.
func (p *headParser) parsePredictedField(s fieldShape) bool {
	name, line := knownFields[s.id].name, p.text[p.offset:]
	start := len(name) + len(": ")
	end := start + int(s.length)
	if !s.id.isTyped() || p.hasField(s.id) || len(line) < end+2 || string(line[end:end+2]) != "\r\n" ||
		string(line[start-2:start]) != ": " || string(line[:len(name)]) != name || !p.parseTypedField(s.id, syntax.TrimSpace(line[start:end])) {
		return false
	}
	p.seenFields, p.offset = p.seenFields|1<<s.id, p.offset+end+2
	return true
}

// parseUntypedField adds a field to Message.Fields. It fails for a typed field, which arrives here only if it is repeated or invalid.
func (p *headParser) parseUntypedField(id fieldID, name, value string) *Error {
	repeated := id != idUnknown && p.hasField(id)
	p.isFatal = p.isFatal || id == idContentLength
	switch {
	case repeated && knownFields[id].form != formList:
		return newRefusal(StatusBadRequest, "%s appears twice", name)
	case id.isTyped():
		return newBadValueError(name, value)
	case !syntax.IsValue(value): // not quoted: it may be a token
		return newRefusal(StatusBadRequest, "%s has a control character or bad UTF-8", syntax.Quote(name))
	case !knownFields[id].form.acceptsValue(value):
		return newBadValueError(name, value)
	case value == "":
	case repeated && p.m.Get(name) != "":
		p.m.Set(name, p.m.Get(name)+", "+value)
	default:
		p.m.Fields = append(p.m.Fields, Field{name, value})
	}
	return nil
}

// internValue returns v as a string, and whether it is a valid value. If v equals previous, it does not allocate.
func internValue[S ~string](v []byte, previous string) (S, bool) {
	if string(v) == previous {
		return S(previous), true
	}
	if !syntax.IsValue(v) {
		return "", false
	}
	return S(v), true
}

// parseTypedField stores a value in its struct field of the message, and reports whether it is well formed.
func (p *headParser) parseTypedField(id fieldID, v []byte) (ok bool) {
	switch m := p.m; id {
	case idADID:
		m.ADID, ok = syntax.ParseUUID(v)
	case idCSeq:
		space := max(bytes.IndexByte(v, ' '), 0)
		n, isNumber := syntax.ParseNumber(v[:space])
		if !isNumber || n == 0 {
			return false
		}
		if method, _ := internValue[string](v[space+1:], MethodAppend); isMethod(method) {
			m.CSeq, ok = CSeq{n, method}, true
		}
	case idFrom:
		m.From, ok = internValue[Identity](v, "")
	case idTo:
		m.To, ok = internValue[Identity](v, "")
	case idAuthor:
		m.Author, ok = internValue[Identity](v, p.last.author)
		return ok && len(v) > 0
	case idSequence:
		m.Seq, ok = syntax.ParseNumber(v)
		return ok && m.Seq > 0
	case idTarget:
		m.Target, ok = syntax.ParseNumber(v)
		return ok && m.Target > 0
	case idMinSeq:
		m.MinSeq, ok = syntax.ParseNumber(v)
		return ok && m.MinSeq > 0
	case idTailSeq:
		m.Tail.Seq, ok = syntax.ParseNumber(v)
	case idContentLength:
		p.bodyLength, ok = syntax.ParseNumber(v)
	case idPrevHash:
		return m.Prev.parseBytes(v)
	case idEntryHash:
		return m.Hash.parseBytes(v)
	case idTailHash:
		return m.Tail.Hash.parseBytes(v)
	case idEntryType:
		for _, entryType := range entryTypes {
			if string(v) == string(entryType) {
				m.Type = entryType
				return true
			}
		}
	case idTimestamp:
		if len(v) > 0 && string(v) == p.last.timestamp {
			m.Timestamp = p.last.timestamp
			return true
		}
		text := string(v)
		if _, err := syntax.ParseTimestamp(text); err == nil {
			m.Timestamp, ok = text, true
		}
	case idCursor:
		if cursor := string(v); syntax.IsCursor(cursor) {
			m.Cursor, ok = cursor, true
		}
	case idSignature:
		m.Signature, ok = internValue[string](v, "")
	case idContentType:
		m.ContentType, ok = internValue[string](v, p.last.contentType)
	}
	return ok
}

func (f fieldForm) acceptsValue(value string) bool {
	switch f {
	case formNumber:
		_, ok := syntax.ParseNumber(value)
		return ok
	case formDigest:
		return new(Digest).parse(value)
	case formADID:
		_, err := ParseADID(value)
		return err == nil
	}
	return true
}

func parseState(m *Message) (state wirejson.State, err error) {
	if m.ContentType != wirejson.StateType {
		return state, nil
	}
	if err = json.Unmarshal(m.Body, &state); err == nil && state.Start != nil && !state.Start.IsValid(maxOpenInputs) {
		err = errors.New("start is not the state of a log")
	}
	if err != nil {
		return state, fmt.Errorf("acp: the server's %s is malformed: %w", wirejson.StateType, err)
	}
	return state, nil
}

func toPosition(p wirejson.Position) Position { return Position{p.Seq, Digest(p.Hash)} }

func toForkPoint(o wirejson.Origin) ForkPoint { return ForkPoint{ADID(o.ADID), toPosition(o.Last)} }

func toPartialLog(id ADID, start *wirejson.Start) Log {
	tail := toPosition(start.Tail)
	return Log{id: id, base: tail, tail: tail, checkpoint: start.Checkpoint, open: start.Open, isPartial: true}
}

func parseDialogQuery(m *Message) (dialogQuery, error) {
	count, _ := m.getNumber(fieldCount)
	selection := m.Get(fieldSelection)
	if selection != selectionCurrent && selection != selectionArchived {
		return dialogQuery{}, newBadValueError(fieldSelection, selection)
	}
	return newDialogQuery(&ListOptions{Archived: selection == selectionArchived, Limit: int(min(count, maxListLimit)), Cursor: m.Get(fieldPageCursor)})
}

func toDialogInfo(d *wirejson.Dialog, server Address) (DialogInfo, error) {
	id := ADID(d.ADID)
	if id.IsZero() || checkURI(d.URI) != nil {
		return DialogInfo{}, fmt.Errorf("acp: the server's list has a bad ADID or URI: %s, %s", id, syntax.Quote(d.URI))
	}
	return DialogInfo{
		ID: id, ServerID: id, Address: server.withPathOf(d.URI), Parent: ADID(d.Parent), ForkOf: toForkPoint(d.Origin),
		Created: d.Created.Time(), Updated: d.Updated.Time(), LastActivity: d.Activity.Time(), Preview: metadata.FormatPreview([]byte(d.Preview)),
		Metadata: Metadata(metadata.Decode(d.EncodeMetadata())), Tail: toPosition(d.Tail), MinSeq: d.MinSeq, Open: d.Open, Terminated: d.Terminated,
	}, nil
}

// withPathOf returns the address of a listed dialog, which is reached where the list was: only the path of its valid URI is its own.
func (a Address) withPathOf(uri string) Address {
	location, _ := url.Parse(a.URI)
	original, _ := url.Parse(uri)
	location.Path, location.RawPath = original.Path, original.RawPath
	return Address{location.String(), a.Agent}
}

func parseListLine(line string, server Address) (info DialogInfo, err error) {
	var id, hash, status, uri string
	var created, updated int64
	if _, err = fmt.Sscan(line, &id, &info.Tail.Seq, &hash, &status, &created, &updated, &uri); err == nil {
		info.ID, err = ParseADID(id)
	}
	if err != nil || !info.Tail.Hash.parse(hash) || checkURI(uri) != nil {
		return DialogInfo{}, fmt.Errorf("acp: the server's list has a bad line: %s", syntax.Quote(line))
	}
	info.ServerID, info.Address = info.ID, server.withPathOf(uri)
	info.Created, info.Updated, info.Terminated = time.UnixMilli(created), time.UnixMilli(updated), status == "terminated"
	return info, nil
}
