package acp

import (
	"crypto/rand"
	"encoding/json/v2"
	"fmt"
	"net/url"
	"strconv"

	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wirejson"
)

const version = syntax.Version

// The methods of a request. Those from RETRIEVE on are extensions.
const (
	MethodInitiate   = "INITIATE"
	MethodAppend     = "APPEND"
	MethodResume     = "RESUME"
	MethodProbe      = "PROBE"
	MethodCheckpoint = "CHECKPOINT"
	MethodCancel     = "CANCEL"
	MethodTerminate  = "TERMINATE"
	MethodRetrieve   = "RETRIEVE"
	MethodSuspend    = "SUSPEND"
	MethodDelete     = "DELETE"
	MethodList       = "LIST"
	MethodIdentify   = "IDENTIFY"
	MethodNotify     = "NOTIFY"
	MethodUpdate     = "UPDATE"
	MethodFork       = "FORK"
)

// A Message is a request or a response. Only those who write a [Binding] handle one.
// The fields on the path of every entry are typed; a zero value means that the field is absent.
type Message struct {
	Method string // of a request
	URI    string // of a request
	Status int    // of a response

	CSeq     CSeq
	ADID     ADID
	From, To Identity

	// Entry is the entry of an APPEND. Other messages use parts of it: Sequence,
	// Entry-Hash, Event-Cursor, Target-Seq, Content-Type and the body.
	Entry

	Tail    Position // Tail-Seq and Tail-Hash, if HasTail
	HasTail bool
	MinSeq  uint64

	// Fields holds all other fields, in order.
	Fields []Field
}

// A CSeq matches a response to its request.
type CSeq struct {
	Number uint64
	Method string
}

// A Field is a header field.
type Field struct{ Name, Value string }

// Get returns the value of a member of m.Fields, or "". Names ignore case.
func (m *Message) Get(name string) string {
	for _, f := range m.Fields {
		if syntax.EqualNames(f.Name, name) {
			return f.Value
		}
	}
	return ""
}

// Set gives a member of m.Fields a value, or removes it if the value is "".
func (m *Message) Set(name, value string) {
	for i, f := range m.Fields {
		if syntax.EqualNames(f.Name, name) {
			m.Fields = append(m.Fields[:i:i], m.Fields[i+1:]...)
			break
		}
	}
	if value != "" {
		m.Fields = append(m.Fields, Field{name, value})
	}
}

// getNumber returns a numeric member of m.Fields, whose form the parser has checked.
func (m *Message) getNumber(name string) (n uint64, present bool) {
	return syntax.ParseNumber(m.Get(name))
}

func (m *Message) setNumber(name string, n uint64) { m.Set(name, strconv.FormatUint(n, 10)) }

// getRefusal returns the failure that a response reports.
func (m *Message) getRefusal() *Error { return &Error{m.Status, m.Get(fieldReason)} }

// AppendBinary appends m as it is on the wire.
// It refuses a value that would read back as something else.
func (m *Message) AppendBinary(b []byte) ([]byte, error) {
	b, err := m.AppendHead(b, nil)
	if err != nil {
		return b, err
	}
	return append(b, m.Body...), nil
}

// AppendHead appends all of m but its body.
//
// On a log stream that may carry a run ([LogRun]), prev is the message written
// before m, and otherwise nil. If both are APPENDs to one URI, the start line
// of m is "+" and it leaves out what follows from prev.
func (m *Message) AppendHead(b []byte, prev *Message) ([]byte, error) {
	w := headWriter{b: b}
	inherited, inRun := prev, m.continuesRun(prev)
	if inRun {
		w.b = append(w.b, "+\r\n"...)
	} else {
		inherited = &emptyMessage
		w.writeStartLine(m)
	}
	w.writeEnvelope(m, inherited.ADID)
	if m.Seq != 0 && (!inRun || m.Seq != prev.Seq+1) {
		w.writeNumber(fieldSequence, m.Seq)
	}
	if (m.Method == MethodAppend || m.Prev != Digest{}) && (!inRun || m.Prev != prev.Hash) {
		w.writeDigest(fieldPrevHash, m.Prev)
	}
	if m.Method == MethodAppend || m.Hash != (Digest{}) {
		w.writeDigest(fieldEntryHash, m.Hash)
	}
	w.writeIfChanged(fieldEntryType, string(m.Type), string(inherited.Type))
	w.writeIfChanged(fieldAuthor, string(m.Author), string(inherited.Author))
	w.writeIfChanged(fieldTimestamp, m.Timestamp, inherited.Timestamp)
	w.writeText(fieldCursor, m.Cursor)
	if m.Target != 0 {
		w.writeNumber(fieldTarget, m.Target)
	}
	w.writeText(fieldSignature, m.Signature)
	if m.HasTail {
		w.writeNumber(fieldTailSeq, m.Tail.Seq)
		w.writeDigest(fieldTailHash, m.Tail.Hash)
	}
	if m.MinSeq != 0 {
		w.writeNumber(fieldMinSeq, m.MinSeq)
	}
	w.writeIfChanged(fieldContentType, m.ContentType, inherited.ContentType)
	w.writeNumber(fieldContentLength, uint64(len(m.Body)))
	w.b = append(w.b, "\r\n"...)
	if len(w.b)-len(b) > maxHead || w.fieldCount > maxFields {
		w.setError(newHeadTooLargeError())
	}
	if w.err != nil {
		return b, w.err
	}
	return w.b, nil
}

var emptyMessage Message

// continuesRun reports whether m can follow prev in a run, which cannot express that a field is absent.
func (m *Message) continuesRun(prev *Message) bool {
	return prev != nil && prev.isCompleteAppend() && m.isCompleteAppend() && m.URI == prev.URI && (m.ContentType != "" || prev.ContentType == "")
}

func (m *Message) isCompleteAppend() bool {
	return m.Method == MethodAppend && !m.ADID.IsZero() && m.Seq != 0 && m.Type != "" && m.Author != "" && m.Timestamp != ""
}

// A headWriter appends fields, and keeps the first error.
type headWriter struct {
	b          []byte
	fieldCount int
	err        error
}

func (w *headWriter) setError(err error) {
	if w.err == nil {
		w.err = err
	}
}

func (w *headWriter) writeStartLine(m *Message) {
	switch {
	case m.Method == "" && m.Status >= 100 && m.Status <= 999:
		w.b = strconv.AppendInt(append(w.b, version+" "...), int64(m.Status), 10)
		w.b = append(append(append(w.b, ' '), getStatusPhrase(m.Status)...), "\r\n"...)
	case isMethod(m.Method) && syntax.IsVisible(m.URI):
		w.b = append(append(append(w.b, m.Method...), ' '), m.URI...)
		w.b = append(w.b, " "+version+"\r\n"...)
	default:
		w.setError(newRefusal(StatusBadRequest, "invalid start line: Method %s, URI %s, Status %d", syntax.Quote(m.Method), syntax.Quote(m.URI), m.Status))
	}
}

// writeEnvelope writes the fields that come before the entry's, and omits an ADID that equals inheritedID.
func (w *headWriter) writeEnvelope(m *Message, inheritedID ADID) {
	if m.CSeq.Number != 0 {
		if !isMethod(m.CSeq.Method) || m.CSeq.Number > syntax.MaxNumber {
			w.setError(newBadValueError(fieldCSeq, fmt.Sprint(m.CSeq)))
		}
		w.b = strconv.AppendUint(w.appendName(fieldCSeq), m.CSeq.Number, 10)
		w.b = append(append(append(w.b, ' '), m.CSeq.Method...), "\r\n"...)
	}
	if m.ADID != inheritedID {
		w.b = append(syntax.AppendUUID(w.appendName(fieldADID), m.ADID), "\r\n"...)
	}
	w.writeText(fieldFrom, string(m.From))
	w.writeText(fieldTo, string(m.To))
	for _, f := range m.Fields {
		if !syntax.IsToken(f.Name) || lookUpField(f.Name).isTyped() {
			w.setError(newRefusal(StatusBadRequest, "%s cannot be a member of Fields", syntax.Quote(f.Name)))
		}
		w.writeText(f.Name, f.Value)
	}
}

func (w *headWriter) appendName(name string) []byte {
	w.fieldCount++
	return append(append(w.b, name...), ": "...)
}

func (w *headWriter) writeIfChanged(name, value, inherited string) {
	if value != inherited {
		w.writeText(name, value)
	}
}

func (w *headWriter) writeText(name, value string) {
	if value == "" {
		return
	}
	if !syntax.IsValue(value) || syntax.TrimSpace(value) != value {
		w.setError(newRefusal(StatusBadRequest, "%s has a control character, bad UTF-8 or space at an end", syntax.Quote(name)))
	}
	w.b = append(append(w.appendName(name), value...), "\r\n"...)
}

func (w *headWriter) writeNumber(name string, n uint64) {
	if n > syntax.MaxNumber {
		w.setError(newBadValueError(name, strconv.FormatUint(n, 10)))
	}
	w.b = append(strconv.AppendUint(w.appendName(name), n, 10), "\r\n"...)
}

func (w *headWriter) writeDigest(name string, d Digest) {
	w.b = append(d.appendText(w.appendName(name)), "\r\n"...)
}

func isMethod(s string) bool { return s == MethodAppend || syntax.IsToken(s) }

// The header fields. Those from Extensions on are our extensions.
const (
	fieldADID          = "ADID"
	fieldCSeq          = "CSeq"
	fieldFrom          = "From"
	fieldTo            = "To"
	fieldSequence      = "Sequence"
	fieldPrevHash      = "Prev-Hash"
	fieldEntryHash     = "Entry-Hash"
	fieldEntryType     = "Entry-Type"
	fieldAuthor        = "Author"
	fieldTimestamp     = "Timestamp"
	fieldCursor        = "Event-Cursor"
	fieldTailSeq       = "Tail-Seq"
	fieldTailHash      = "Tail-Hash"
	fieldMinSeq        = "Min-Seq"
	fieldCPSeq         = "CP-Seq"
	fieldCPHash        = "CP-Hash"
	fieldReplayFrom    = "Replay-From"
	fieldAction        = "Action"
	fieldProof         = "Proof"
	fieldTTL           = "Session-TTL"
	fieldModalities    = "Supported-Modalities"
	fieldTarget        = "Target-Seq"
	fieldReason        = "Reason"
	fieldAuthorization = "Authorization"
	fieldContentType   = "Content-Type"
	fieldContentLength = "Content-Length"

	fieldExtensions    = "Extensions"
	fieldOffset        = "Offset"
	fieldAssetRef      = "Asset-Ref"
	fieldAssetSize     = "Asset-Size"
	fieldSignature     = "Signature"
	fieldChallenge     = "Challenge"
	fieldIdentityToken = "Workload-Identity-Token"
	fieldProofToken    = "Workload-Proof-Token"
	fieldRetryAfter    = "Retry-After"
	fieldParent        = "Parent-ADID"
	fieldAfter         = "After"
	fieldTraceParent   = "traceparent"
	fieldSubject       = "Subject"
	fieldAccount       = "Account"
	fieldSuccession    = "Key-Succession"
	fieldCount         = "Count"
	fieldSelection     = "Selection"
	fieldPageCursor    = "Page-Cursor"
	fieldPageSize      = "Page-Size"
	fieldFork          = "Fork-ADID"
	fieldParentProof   = "Parent-Proof"
)

// A fieldID indexes knownFields.
type fieldID uint8

// The fields that have a struct field of their own in Message.
const (
	idUnknown fieldID = iota
	idADID
	idCSeq
	idFrom
	idTo
	idSequence
	idPrevHash
	idEntryHash
	idEntryType
	idAuthor
	idTimestamp
	idCursor
	idTarget
	idSignature
	idTailSeq
	idTailHash
	idMinSeq
	idContentType
	idContentLength
)

func (id fieldID) isTyped() bool { return id != idUnknown && id <= idContentLength }

// A fieldForm is the syntax of the value of a member of Message.Fields.
type fieldForm uint8

const (
	formText fieldForm = iota
	formList
	formNumber
	formDigest
	formADID
)

var knownFields = [...]struct {
	name string
	form fieldForm
}{
	idADID: {name: fieldADID}, idCSeq: {name: fieldCSeq}, idFrom: {name: fieldFrom}, idTo: {name: fieldTo},
	idSequence: {name: fieldSequence}, idPrevHash: {name: fieldPrevHash}, idEntryHash: {name: fieldEntryHash},
	idEntryType: {name: fieldEntryType}, idAuthor: {name: fieldAuthor}, idTimestamp: {name: fieldTimestamp},
	idCursor: {name: fieldCursor}, idTarget: {name: fieldTarget}, idSignature: {name: fieldSignature},
	idTailSeq: {name: fieldTailSeq}, idTailHash: {name: fieldTailHash}, idMinSeq: {name: fieldMinSeq},
	idContentType: {name: fieldContentType}, idContentLength: {name: fieldContentLength},

	{fieldProof, formList}, {fieldModalities, formList}, {fieldExtensions, formList},
	{fieldCPSeq, formNumber}, {fieldReplayFrom, formNumber}, {fieldTTL, formNumber},
	{fieldOffset, formNumber}, {fieldAssetSize, formNumber}, {fieldRetryAfter, formNumber},
	{fieldCount, formNumber}, {fieldPageSize, formNumber}, {fieldFork, formADID},
	{fieldSelection, formText}, {fieldPageCursor, formText}, {fieldParentProof, formText},
	{fieldCPHash, formDigest}, {fieldAssetRef, formDigest},
	{fieldParent, formADID}, {fieldAfter, formADID},
	{fieldAction, formText}, {fieldReason, formText}, {fieldAuthorization, formText},
	{fieldChallenge, formText}, {fieldIdentityToken, formText}, {fieldProofToken, formText},
	{fieldTraceParent, formText}, {fieldSubject, formText}, {fieldAccount, formText}, {fieldSuccession, formText},
}

// fieldsByLength narrows the search for a name to a few candidates.
var fieldsByLength = func() (table [len(fieldIdentityToken) + 1][]fieldID) {
	for id, f := range knownFields[1:] {
		table[len(f.name)] = append(table[len(f.name)], fieldID(id+1))
	}
	return table
}()

func lookUpField[S syntax.Text](name S) fieldID {
	if len(name) < len(fieldsByLength) {
		for _, id := range fieldsByLength[len(name)] {
			if known := knownFields[id].name; known[0]|0x20 == name[0]|0x20 && syntax.EqualNames(known, string(name)) {
				return id
			}
		}
	}
	return idUnknown
}

// commonFields are used by every request.
var commonFields = makeFieldSet(fieldADID, fieldCSeq, fieldFrom, fieldTo, fieldContentLength,
	fieldAuthorization, fieldIdentityToken, fieldProofToken, fieldSubject)

// methodFields are the other fields that each method uses. An error in any further field is ignored.
var methodFields = map[string]uint64{
	MethodInitiate: makeFieldSet(fieldModalities, fieldTTL, fieldParent, fieldParentProof, fieldExtensions),
	MethodAppend: makeFieldSet(fieldSequence, fieldPrevHash, fieldEntryHash, fieldEntryType, fieldAuthor,
		fieldTimestamp, fieldCursor, fieldTarget, fieldSignature, fieldContentType),
	MethodResume:     makeFieldSet(fieldTailSeq, fieldTailHash, fieldExtensions, fieldCount),
	MethodProbe:      makeFieldSet(fieldTailSeq, fieldTailHash, fieldExtensions, fieldProof),
	MethodCheckpoint: makeFieldSet(fieldTailSeq, fieldTailHash, fieldCPSeq, fieldCPHash),
	MethodCancel:     makeFieldSet(fieldTarget, fieldEntryHash, fieldReason),
	MethodTerminate:  makeFieldSet(fieldReason),
	MethodSuspend:    makeFieldSet(fieldReason, fieldAction),
	MethodRetrieve:   makeFieldSet(fieldCursor, fieldOffset, fieldAssetRef, fieldAssetSize, fieldSequence, fieldEntryHash, fieldCount),
	MethodList:       makeFieldSet(fieldAfter, fieldSelection, fieldCount, fieldPageCursor),
	MethodUpdate:     makeFieldSet(fieldContentType),
	MethodFork:       makeFieldSet(fieldFork, fieldSequence, fieldEntryHash),
	MethodIdentify:   makeFieldSet(fieldChallenge),
	MethodNotify:     makeFieldSet(fieldTarget),
}

func makeFieldSet(names ...string) (set uint64) {
	for _, name := range names {
		set |= 1 << lookUpField(name)
	}
	return set
}

// usesField reports whether a request with a method, or for "" any other message, may depend on a field.
func usesField(method string, id fieldID) bool {
	return id != idUnknown && (method == "" || (commonFields|methodFields[method])&(1<<id) != 0)
}

// newNonce returns a Challenge that nobody can predict.
func newNonce() string {
	var random [24]byte
	rand.Read(random[:])
	return base64URL.EncodeToString(random[:])
}

func newResponse(request *Message, status int) *Message {
	return &Message{Status: status, CSeq: request.CSeq, ADID: request.ADID}
}

func newErrorResponse(request *Message, err *Error) *Message {
	m := newResponse(request, err.Status)
	if m.Status < 400 || m.Status > 599 {
		m.Status = StatusInternalError
	}
	m.Set(fieldReason, syntax.FormatReason(err.Reason))
	return m
}

// isSuccess reports whether a response has a 2xx status.
func (m *Message) isSuccess() bool { return m.Status < 300 }

// getSender returns who a request claims to be from, and the field that says so.
func (m *Message) getSender() (sender Identity, field string) {
	if m.Method == MethodAppend {
		return m.Author, fieldAuthor
	}
	return m.From, fieldFrom
}

func (m *Message) getSubject() string {
	subject, _ := url.PathUnescape(m.Get(fieldSubject))
	return subject
}

// setSubject sets the Subject field, unless the subject is empty or too long for one.
func (m *Message) setSubject(subject string) {
	if subject != "" && len(subject) <= maxURI {
		m.Set(fieldSubject, url.PathEscape(subject))
	}
}

func (m *Message) getCheckpoint() (checkpoint Position, ok bool) {
	checkpoint.Seq, _ = m.getNumber(fieldCPSeq)
	ok = checkpoint.Hash.parse(m.Get(fieldCPHash)) && checkpoint.Seq != 0
	return checkpoint, ok
}

func (m *Message) setCheckpoint(checkpoint Position) {
	m.setNumber(fieldCPSeq, checkpoint.Seq)
	m.Set(fieldCPHash, checkpoint.Hash.String())
}

// The bodies of the extensions for metadata, partial replicas, forks and lists. Package wirejson has their layouts.

const (
	maxRecentCount = 10_000
	maxPageLength  = 1000
	maxPageBytes   = 16 << 20
)

func (p Position) toJSON() wirejson.Position {
	return wirejson.Position{Seq: p.Seq, Hash: wirejson.Digest(p.Hash)}
}

func newWireState(record *dialogRecord) wirejson.State {
	fork := record.summary.getOrigin()
	origin := wirejson.Origin{ADID: wirejson.ID(fork.Dialog), Last: fork.Last.toJSON()}
	return wirejson.State{Metadata: metadata.Decode(record.summary.metadata), Revision: record.summary.revision, Origin: origin}
}

// setState gives m the state of a dialog as its body, unless that is empty. start may be nil.
func (m *Message) setState(record *dialogRecord, start *Log) {
	if record.summary.revision == 0 && record.summary.origin == nil && start == nil {
		return
	}
	state := newWireState(record)
	if start != nil {
		state.Start = &wirejson.Start{Tail: start.tail.toJSON(), Checkpoint: start.checkpoint, Open: start.open}
	}
	m.ContentType = wirejson.StateType
	m.Body, _ = json.Marshal(&state) // its strings are valid UTF-8
}

// The values of the Selection field.
const (
	selectionCurrent  = "current"
	selectionArchived = "archived"
)

func (q *dialogQuery) toRequest() *Message {
	m := &Message{Method: MethodList}
	m.Set(fieldSelection, selectionCurrent)
	if q.archived {
		m.Set(fieldSelection, selectionArchived)
	}
	m.setNumber(fieldCount, uint64(q.limit))
	m.Set(fieldPageCursor, formatPageCursor(q.below))
	return m
}

// formatList returns a page as JSON. It ends the page early, once that exceeds largeBody.
func formatList(list dialogList) ([]byte, error) {
	var page wirejson.List
	size := 0
	for i, dialog := range list.dialogs {
		r := dialog.record.getDialog()
		item := wirejson.Dialog{
			ADID: wirejson.ID(dialog.head.ID), URI: r.uri, Parent: wirejson.ID(r.parent), State: newWireState(r),
			Tail: r.log.tail.toJSON(), MinSeq: r.log.MinSeq(), Open: r.log.open, Terminated: r.log.terminated,
			Created: r.created, Updated: r.updated, Activity: r.getActivity(), Preview: r.summary.formatPreview(),
		}
		encoded, err := json.Marshal(&item)
		if size += len(encoded); err != nil {
			return nil, err
		} else if size > largeBody && i > 0 {
			list.next = list.dialogs[i-1].position
			break
		}
		page.Dialogs = append(page.Dialogs, item)
	}
	page.Next = formatPageCursor(list.next)
	return json.Marshal(&page)
}
