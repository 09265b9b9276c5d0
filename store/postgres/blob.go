package postgres

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// pieceSize is the size of each row of a blob but the last. A blob exists while it has piece 0.
const pieceSize = 1 << 20

// putPiece locks piece 0, so that it leaves nothing behind a removal.
const putPiece = `INSERT INTO acp_blobs AS b
	SELECT dialog, name, $3, $5 FROM acp_blobs WHERE dialog = $1 AND name = $2 AND piece_index = 0` + notPurged + ` FOR KEY SHARE
	ON CONFLICT (dialog, name, piece_index) DO UPDATE SET data = overlay(b.data PLACING excluded.data FROM $4::integer + 1)
	RETURNING piece_index`

func newMissingBlobError(name string) error {
	return wrapError(fmt.Errorf("blob %s: %w", name, fs.ErrNotExist))
}

// WriteBlob implements [acp.BlobStore]. It holds no connection while it waits for src.
func (s *Store) WriteBlob(ctx context.Context, id acp.ADID, name string, offset int64, src io.Reader) (written int64, err error) {
	size, err := s.BlobSize(ctx, id, name)
	if err != nil {
		return 0, err
	}
	if err := sqlstore.CheckBlobOffset(offset, size); err != nil {
		return 0, wrapError(err)
	}
	if size == 0 {
		if err := s.finishPurge(ctx, id); err != nil { // which would delete the new blob too
			return 0, err
		}
		if err := s.query(ctx, "INSERT INTO acp_blobs VALUES ($1, $2, 0, '') ON CONFLICT DO NOTHING", []any{toUUID(id), name}, nil, nil); err != nil {
			return 0, err
		}
	}
	return sqlstore.CopyPieces(ctx, src, offset, pieceSize, func(piece []byte, at int64) error {
		stored := false
		args := []any{toUUID(id), name, at / pieceSize, at % pieceSize, piece}
		// What has arrived is kept, also if ctx ended with the sender's connection.
		if err := s.query(context.WithoutCancel(ctx), putPiece, args, []any{nil}, func() { stored = true }); err != nil || !stored {
			return cmp.Or(err, newMissingBlobError(name))
		}
		return nil
	})
}

// OpenBlob implements [acp.BlobStore]. The reader works until ctx ends.
func (s *Store) OpenBlob(ctx context.Context, id acp.ADID, name string, offset int64) (io.ReadCloser, error) {
	size, exists, err := s.statBlob(ctx, id, name)
	if err != nil || !exists {
		return nil, cmp.Or(err, newMissingBlobError(name))
	}
	if offset < 0 {
		return nil, wrapError(fmt.Errorf("offset must be >= 0, got %d", offset))
	}
	return io.NopCloser(&blobReader{fetch: func() (rest []byte, err error) {
		if offset >= size {
			return nil, io.EOF
		}
		err = s.query(ctx, "SELECT substring(data FROM $4::integer + 1) FROM acp_blobs WHERE dialog = $1 AND name = $2 AND piece_index = $3"+notPurged,
			[]any{toUUID(id), name, offset / pieceSize, offset % pieceSize}, []any{&rest}, nil)
		if err != nil || len(rest) == 0 {
			return nil, cmp.Or(err, newMissingBlobError(name))
		}
		offset += int64(len(rest))
		return rest, nil
	}}), nil
}

// A blobReader holds one piece at a time.
type blobReader struct {
	fetch func() ([]byte, error)
	rest  []byte
}

func (r *blobReader) Read(p []byte) (n int, err error) {
	if len(r.rest) == 0 {
		r.rest, err = r.fetch()
	}
	n = copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, err
}

// BlobSize implements [acp.BlobStore].
func (s *Store) BlobSize(ctx context.Context, id acp.ADID, name string) (int64, error) {
	size, _, err := s.statBlob(ctx, id, name)
	return size, err
}

func (s *Store) statBlob(ctx context.Context, id acp.ADID, name string) (size int64, exists bool, err error) {
	if err := sqlstore.CheckBlobName(name); err != nil {
		return 0, false, wrapError(err)
	}
	var piece, length int64
	err = s.query(ctx, "SELECT piece_index, octet_length(data) FROM acp_blobs WHERE dialog = $1 AND name = $2"+notPurged+" ORDER BY piece_index DESC LIMIT 1",
		[]any{toUUID(id), name}, []any{&piece, &length}, func() { exists = true })
	return piece*pieceSize + length, exists, err
}

// RemoveBlob implements [acp.BlobStore].
func (s *Store) RemoveBlob(ctx context.Context, id acp.ADID, name string) error {
	size, err := s.BlobSize(ctx, id, name)
	if err != nil {
		return err
	}
	// A large blob is truncated in steps, so that no statement outlasts its timeout.
	for size -= purgeStepBytes; size > pieceSize; size -= purgeStepBytes {
		args := []any{toUUID(id), name, size / pieceSize}
		if err := s.query(ctx, "DELETE FROM acp_blobs WHERE dialog = $1 AND name = $2 AND piece_index >= $3", args, nil, nil); err != nil {
			return err
		}
	}
	return s.query(ctx, "SELECT acp_delete_blobs($1, $2)", []any{toUUID(id), name}, []any{nil}, nil)
}
