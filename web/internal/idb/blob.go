//go:build js

package idb

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"syscall/js"

	"github.com/acp/acp"
	"github.com/acp/acp/web/internal/browser"
)

// A blob is a row for each chunk. The last one is short, and may be empty.
const chunkSize = 1 << 20

var errOffsetBeyondEnd = errors.New("offset must not exceed the size of the blob")

// WriteBlob implements [acp.BlobStore].
func (s *Store) WriteBlob(ctx context.Context, id acp.ADID, name string, offset int64, src io.Reader) (written int64, err error) {
	ctx = context.WithoutCancel(ctx) // data that src has yielded is stored even if ctx ends
	buffer := make([]byte, chunkSize)
	for {
		at := offset + written
		piece, readErr := readChunk(src, buffer[at%chunkSize:])
		// Each chunk is synced, because a later sync does not cover it: see [maxInline].
		if err := s.transact(ctx, strictWrite, []any{blobs}, func(t *transaction) { t.patchChunk(id.String(), name, at, piece) }); err != nil {
			return written, err
		}
		if written += int64(len(piece)); readErr == io.EOF { //nolint:errorlint // a failure may wrap it
			return written, nil
		} else if readErr != nil {
			return written, readErr
		}
	}
}

// readChunk is [io.ReadFull] that leaves the reader's error as it is.
func readChunk(src io.Reader, buffer []byte) (piece []byte, err error) {
	n := 0
	for n < len(buffer) && err == nil {
		var more int
		more, err = src.Read(buffer[n:])
		n += more
	}
	return buffer[:n], err
}

// patchChunk writes a piece that lies within one chunk.
func (t *transaction) patchChunk(id, name string, at int64, piece []byte) {
	table, index, start := t.table(blobs), at/chunkSize, int(at%chunkSize)
	put := func(index int64, chunk []byte) {
		table.Call("put", browser.Object{"index": index, "data": browser.FromBytes(chunk)}, []any{id, name, index})
	}
	t.then(table.Call("get", []any{id, name, index}), func(row js.Value) {
		var stored []byte
		if !row.IsUndefined() {
			stored, _ = decodeData(row)
		}
		if start > len(stored) || row.IsUndefined() && index > 0 {
			t.abort(errOffsetBeyondEnd)
			return
		}
		chunk := piece
		if len(stored) > 0 {
			chunk = slices.Concat(stored[:start], piece, stored[min(len(stored), start+len(piece)):])
		}
		if put(index, chunk); len(chunk) == chunkSize && len(stored) < chunkSize {
			put(index+1, nil)
		}
	})
}

// OpenBlob implements [acp.BlobStore].
func (s *Store) OpenBlob(ctx context.Context, id acp.ADID, name string, offset int64) (io.ReadCloser, error) {
	r := &blobReader{offset: offset, load: func(index int64) ([]byte, error) {
		chunk, err := getOne(ctx, s, blobs, decodeData, []any{id.String(), name, index})
		if err == nil && chunk == nil {
			err = fmt.Errorf("IndexedDB: blob %s: %w", name, fs.ErrNotExist)
		}
		return chunk, err
	}}
	if err := r.next(); err != nil {
		return nil, err
	}
	return io.NopCloser(r), nil
}

type blobReader struct {
	load   func(index int64) ([]byte, error)
	offset int64
	unread []byte
	ended  bool // unread is all that is left
}

func (r *blobReader) next() error {
	chunk, err := r.load(r.offset / chunkSize)
	if err == nil {
		r.unread, r.ended = chunk[min(len(chunk), int(r.offset%chunkSize)):], len(chunk) < chunkSize
	}
	return err
}

func (r *blobReader) Read(p []byte) (int, error) {
	for len(r.unread) == 0 {
		if r.ended {
			return 0, io.EOF
		}
		if err := r.next(); err != nil {
			return 0, err
		}
	}
	n := copy(p, r.unread)
	r.unread, r.offset = r.unread[n:], r.offset+int64(n)
	return n, nil
}

// BlobSize implements [acp.BlobStore].
func (s *Store) BlobSize(ctx context.Context, id acp.ADID, name string) (int64, error) {
	var size int64
	err := s.transact(ctx, readOnly, []any{blobs}, func(t *transaction) {
		t.then(t.table(blobs).Call("openCursor", newPrefixRange(id.String(), name), "prev"), func(cursor js.Value) {
			if !cursor.IsNull() {
				row := cursor.Get("value")
				size = int64(row.Get("index").Int())*chunkSize + int64(row.Get("data").Length())
			}
		})
	})
	return size, err
}

// RemoveBlob implements [acp.BlobStore].
func (s *Store) RemoveBlob(ctx context.Context, id acp.ADID, name string) error {
	return s.transact(ctx, relaxedWrite, []any{blobs}, func(t *transaction) { t.table(blobs).Call("delete", newPrefixRange(id.String(), name)) })
}
