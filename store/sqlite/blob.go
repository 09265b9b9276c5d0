package sqlite

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// pieceSize is how much of a blob is written at once. Whole pages cost the kernel least.
const pieceSize = 256 << 10

func (s *Store) getBlobDirectory(id acp.ADID) string {
	return filepath.Join(s.path+"-assets", id.String())
}

func (s *Store) getBlobPath(id acp.ADID, name string) (string, error) {
	// The prefix keeps a name such as "nul" from meaning a device on Windows.
	return filepath.Join(s.getBlobDirectory(id), "blob-"+name), sqlstore.CheckBlobName(name)
}

// WriteBlob implements [acp.BlobStore].
func (s *Store) WriteBlob(ctx context.Context, id acp.ADID, name string, offset int64, src io.Reader) (written int64, err error) {
	size, err := s.BlobSize(ctx, id, name)
	if err != nil {
		return 0, err
	}
	path, _ := s.getBlobPath(id, name)
	if err := sqlstore.CheckBlobOffset(offset, size); err != nil {
		return 0, s.wrapError(err)
	}
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return 0, s.wrapError(err)
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return 0, s.wrapError(err)
	}
	written, err = sqlstore.CopyPieces(ctx, src, offset, pieceSize, func(piece []byte, at int64) error { return writePiece(f, piece, at) })
	failed := errors.Join(f.Sync(), f.Close(), syncDirs(dir, filepath.Dir(dir), filepath.Dir(s.path)))
	return written, s.wrapError(cmp.Or(failed, err))
}

// OpenBlob implements [acp.BlobStore].
func (s *Store) OpenBlob(_ context.Context, id acp.ADID, name string, offset int64) (io.ReadCloser, error) {
	path, err := s.getBlobPath(id, name)
	if err != nil {
		return nil, s.wrapError(err)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, s.wrapError(err)
	}
	if _, err := f.Seek(offset, io.SeekStart); err != nil {
		return nil, s.wrapError(errors.Join(err, f.Close()))
	}
	return f, nil
}

// BlobSize implements [acp.BlobStore].
func (s *Store) BlobSize(_ context.Context, id acp.ADID, name string) (int64, error) {
	path, err := s.getBlobPath(id, name)
	if err != nil {
		return 0, s.wrapError(err)
	}
	info, err := os.Stat(path)
	if err != nil {
		return 0, s.wrapError(ignoreNotExist(err))
	}
	return info.Size(), nil
}

// RemoveBlob implements [acp.BlobStore].
func (s *Store) RemoveBlob(_ context.Context, id acp.ADID, name string) error {
	path, err := s.getBlobPath(id, name)
	if err == nil {
		err = os.Remove(path)
	}
	if err == nil {
		err = syncDirs(filepath.Dir(path))
	}
	return s.wrapError(ignoreNotExist(err))
}

func ignoreNotExist(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// syncDirs makes the names in directories durable.
func syncDirs(dirs ...string) error {
	if runtime.GOOS == "windows" { // which has no such call
		return nil
	}
	for _, dir := range dirs {
		f, err := os.Open(dir)
		if err != nil {
			return err
		}
		if err := errors.Join(f.Sync(), f.Close()); err != nil {
			return err
		}
	}
	return nil
}
