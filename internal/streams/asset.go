package streams

import (
	"context"
	"io"

	"github.com/acp/acp"
)

func (c *conn) OpenAsset(ctx context.Context, _ acp.ADID, _ uint64) (io.WriteCloser, error) {
	stream, err := c.session.Open(ctx)
	if err != nil {
		return nil, err
	}
	w := assetWriter{stream, ctx, context.AfterFunc(ctx, stream.CancelWrite)}
	if _, err := io.WriteString(stream, acp.AssetChannel.Preamble()); err != nil {
		w.stopReset()
		stream.CancelWrite()
		return nil, err
	}
	return w, nil
}

type assetWriter struct {
	stream    Writer
	ctx       context.Context
	stopReset func() bool // stops the end of ctx from resetting the stream
}

func (w assetWriter) Write(p []byte) (int, error) { return w.stream.Write(p) }

func (w assetWriter) Close() error {
	if !w.stopReset() {
		return context.Cause(w.ctx) // nil after an earlier Close
	}
	return w.stream.Close()
}

type assetReader struct{ in *inbound }

func (r assetReader) Read(p []byte) (int, error) { return r.in.reader.Read(p) }

func (r assetReader) Close() error {
	r.in.stream.CancelRead()
	return nil
}
