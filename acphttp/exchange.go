package acphttp

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/acp/acp"
)

// How requests are read, and how responses and event streams are written.

const (
	jsonType        = "application/json"
	textType        = "text/plain"
	eventStreamType = "text/event-stream"

	// A peer has stallTimeout to send more of a body, or to receive the next writeChunkSize bytes.
	stallTimeout   = acp.T2
	writeChunkSize = 64 << 10
	// maxWriteTime bounds one large write, whose data counts against a shared budget.
	maxWriteTime = 10 * stallTimeout
)

// lenientUTF8 replaces what is not valid Unicode. JavaScript's strings may have unpaired surrogates.
var lenientUTF8 = jsontext.AllowInvalidUTF8(true)

func newError(status int, format string, args ...any) error {
	return &acp.Error{Status: status, Reason: fmt.Sprintf(format, args...)}
}

// A problem is an error in the form of RFC 9457.
type problem struct {
	Status int    `json:"status"`
	Title  string `json:"title"`
	Detail string `json:"detail"`
}

func newProblem(err error) problem {
	refusal, ok := errors.AsType[*acp.Error](err)
	if !ok || refusal.Status < 400 || refusal.Status > 599 { // the server gives no other error, unless the request's context has ended
		refusal = &acp.Error{Status: http.StatusServiceUnavailable, Reason: "the request was interrupted"}
	}
	return problem{refusal.Status, http.StatusText(refusal.Status), refusal.Reason}
}

func (x *exchange) writeError(err error) {
	p := newProblem(err)
	switch p.Status {
	case http.StatusUnauthorized:
		x.w.Header().Set("WWW-Authenticate", "Bearer")
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		x.w.Header().Set("Retry-After", "1")
	}
	body, _ := json.Marshal(p, lenientUTF8) // strings and a number cannot fail
	x.writeBody(p.Status, "application/problem+json", bytes.NewReader(append(body, '\n')))
}

func (x *exchange) writeJSON(status int, value any) error {
	body, err := appendJSON(nil, value)
	if err != nil {
		return newError(http.StatusInternalServerError, "encoding the response: %v", err)
	}
	x.writeBody(status, jsonType, bytes.NewReader(append(body, '\n')))
	return nil
}

// appendJSON appends the encoding of value to b. Its buffer doubles, where that of json.Marshal would copy a long history many times.
func appendJSON(b []byte, value any) ([]byte, error) {
	buffer := bytes.NewBuffer(b)
	err := json.MarshalWrite(struct{ io.Writer }{buffer}, value, lenientUTF8) // it would append to a bare Buffer itself
	return buffer.Bytes(), err
}

// writeBody sends a response. If reading it fails, the connection is aborted, so that the client takes no prefix for the whole.
func (x *exchange) writeBody(status int, contentType string, body io.Reader) {
	x.w.Header().Set("Content-Type", contentType)
	x.w.WriteHeader(status)
	if _, err := io.Copy(deadlineWriter{x.w}, body); err != nil && x.ctx.Err() == nil {
		panic(http.ErrAbortHandler)
	}
}

// writeNoContent responds with 204, unless there is an error.
func (x *exchange) writeNoContent(err error) error {
	if err == nil {
		x.w.WriteHeader(http.StatusNoContent)
	}
	return err
}

// A deadlineWriter fails if the peer stops reading. A ResponseWriter that has no deadlines is used without them.
type deadlineWriter struct{ w http.ResponseWriter }

func (w deadlineWriter) Write(p []byte) (written int, err error) {
	start := time.Now()
	for chunk := range slices.Chunk(p, writeChunkSize) {
		_ = http.NewResponseController(w.w).SetWriteDeadline(start.Add(min(time.Since(start)+stallTimeout, maxWriteTime)))
		n, err := w.w.Write(chunk)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// openBody returns the request's body, which fails with a refusal if the peer stops sending.
func (x *exchange) openBody() io.Reader {
	controller := http.NewResponseController(x.w)
	return readerFunc(func(p []byte) (int, error) {
		_ = controller.SetReadDeadline(time.Now().Add(stallTimeout))
		n, err := x.r.Body.Read(p)
		if err == io.EOF { //nolint:errorlint // io.Reader returns it unwrapped
			_ = controller.SetReadDeadline(time.Time{})
		} else if err != nil {
			err = newError(http.StatusBadRequest, "reading the request's body: %v", err)
		}
		return n, err
	})
}

// readBody returns the request's body, which counts against its owner until the response streams or ends.
func (x *exchange) readBody() ([]byte, error) {
	limit := x.opts.MaxBody
	tooLarge := newError(http.StatusRequestEntityTooLarge, "a request's body may have %d bytes", limit)
	if x.r.ContentLength > limit {
		return nil, tooLarge
	}
	body, size := x.openBody(), 0
	return io.ReadAll(readerFunc(func(p []byte) (int, error) {
		n, err := body.Read(p)
		if size += n; int64(size) > limit {
			return 0, tooLarge
		}
		return n, cmp.Or(x.body.grow(size), err)
	}))
}

func (x *exchange) getMediaType() string {
	mediaType, _, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type"))
	return mediaType
}

// readJSON decodes the request's body. An empty one leaves value as it is.
func (x *exchange) readJSON(value any, opts ...json.Options) error {
	body, err := x.readBody()
	switch {
	case err != nil || len(body) == 0:
		return err
	case x.getMediaType() != jsonType:
		return newError(http.StatusUnsupportedMediaType, "Content-Type must be %s, got %.100q", jsonType, x.r.Header.Get("Content-Type"))
	}
	return decodeJSON(body, value, opts...)
}

func decodeJSON(data []byte, value any, opts ...json.Options) error {
	if err := json.Unmarshal(data, value, append(opts, lenientUTF8)...); err != nil {
		return newError(http.StatusBadRequest, "invalid JSON: %.300v", err.Error())
	}
	return nil
}

// getNumber returns a query parameter, or 0 if it is absent.
func (x *exchange) getNumber(name string, maximum uint64) (uint64, error) {
	text := x.r.URL.Query().Get(name)
	n, err := strconv.ParseUint(cmp.Or(text, "0"), 10, 64)
	if err != nil || n > maximum {
		return 0, newError(http.StatusBadRequest, "the parameter %s must be a number from 0 to %d, got %.40q", name, maximum, text)
	}
	return n, nil
}

// A responseStream is a response that is written as things happen.
type responseStream struct {
	buffer            []byte // belongs to the handler's goroutine
	keepAliveInterval time.Duration

	mu         sync.Mutex
	w          http.ResponseWriter
	controller *http.ResponseController
	timer      *time.Timer
	err        error // of the first failed write
}

// startStream sends the header of a response. The caller closes the stream before it returns.
func (x *exchange) startStream(mediaType string) *responseStream {
	x.body.release()
	header := x.w.Header()
	header.Set("Content-Type", mediaType+"; charset=utf-8")
	header.Set("Cache-Control", "no-store, no-transform") // a proxy that compresses also buffers
	header.Set("X-Accel-Buffering", "no")
	s := &responseStream{keepAliveInterval: x.opts.KeepAlive, w: x.w, controller: http.NewResponseController(x.w)}
	var keepAlive []byte
	if mediaType == eventStreamType {
		keepAlive = []byte(":\n\n")
	}
	// The deadline moves with the keep-alive, which a blocked write holds up. That saves a timer operation for each token.
	writeKeepAlive := func(data []byte) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.err == nil {
			_ = s.controller.SetWriteDeadline(time.Now().Add(s.keepAliveInterval + stallTimeout))
			s.write(data)
			s.timer.Reset(s.keepAliveInterval)
		}
	}
	s.mu.Lock()
	s.timer = time.AfterFunc(x.opts.KeepAlive, func() { writeKeepAlive(keepAlive) })
	s.mu.Unlock()
	writeKeepAlive(nil)
	if x.r.Method == http.MethodHead {
		s.close()
	}
	return s
}

// write sends data at once. The caller holds s.mu.
func (s *responseStream) write(data []byte) {
	if len(data) > writeChunkSize {
		_, s.err = deadlineWriter{s.w}.Write(data)
		_ = s.controller.SetWriteDeadline(time.Now().Add(s.keepAliveInterval + stallTimeout))
	} else {
		_, s.err = s.w.Write(data)
	}
	if s.err == nil {
		s.err = s.controller.Flush()
	}
}

// addData buffers the data field of an event, and so ends the event.
func (s *responseStream) addData(value any) {
	data, err := appendJSON(append(s.buffer, "data: "...), value)
	if err != nil {
		panic(fmt.Sprintf("acphttp: encoding an event: %v", err)) // all raw JSON in it has been validated
	}
	s.buffer = append(data, "\n\n"...)
}

// addText is addData without reflection, for an object whose last member is a string. prefix is all that precedes the string.
func (s *responseStream) addText(prefix []byte, text string) {
	s.buffer = appendQuoted(append(append(s.buffer, "data: "...), prefix...), text)
	s.buffer = append(s.buffer, "}\n\n"...)
}

func appendQuoted(b []byte, text string) []byte {
	b, _ = jsontext.AppendQuote(b, text) // it replaces invalid UTF-8, and reports only that
	return b
}

// flush sends what is buffered, and reports whether the stream is still open.
func (s *responseStream) flush() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.buffer) > 0 && s.err == nil {
		s.write(s.buffer)
	}
	if s.buffer = s.buffer[:0]; cap(s.buffer) > 2*writeChunkSize {
		s.buffer = nil
	}
	return s.err == nil
}

func (s *responseStream) close() {
	s.flush()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer.Stop()
	s.err = acp.ErrClosed
}
