//go:build js

package browser

import (
	"context"
	"io"
	"syscall/js"
)

// ReadNext takes one value from the reader of a ReadableStream. The error is [io.EOF] at its end.
func ReadNext(ctx context.Context, reader js.Value) (js.Value, error) {
	result, err := Await(ctx, reader.Call("read"))
	if err != nil {
		return js.Undefined(), err
	}
	if result.Get("done").Bool() {
		return js.Undefined(), io.EOF
	}
	return result.Get("value"), nil
}

// A Reader reads a ReadableStream of bytes.
type Reader struct {
	reader    js.Value
	ctx       context.Context
	cancel    context.CancelCauseFunc
	chunk     js.Value
	remaining int // bytes of chunk
}

// NewReader returns a Reader that fails once ctx has ended.
func NewReader(ctx context.Context, stream js.Value) *Reader {
	r := &Reader{reader: stream.Call("getReader")}
	r.ctx, r.cancel = context.WithCancelCause(ctx)
	return r
}

// Read implements [io.Reader].
func (r *Reader) Read(p []byte) (n int, err error) {
	for r.remaining == 0 {
		r.chunk, err = ReadNext(r.ctx, r.reader)
		if r.ctx.Err() != nil { // to JavaScript, a stream that was cancelled looks complete
			return 0, context.Cause(r.ctx)
		}
		if err != nil {
			return 0, err
		}
		r.remaining = r.chunk.Length()
	}
	n = js.CopyBytesToGo(p, r.chunk)
	if r.remaining -= n; r.remaining > 0 {
		r.chunk = r.chunk.Call("subarray", n)
	}
	return n, nil
}

// CancelRead refuses the rest and ends a blocked Read.
func (r *Reader) CancelRead() {
	r.cancel(io.ErrClosedPipe)
	IgnoreRejection(r.reader.Call("cancel"))
}
