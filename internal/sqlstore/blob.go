package sqlstore

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/acp/acp"
)

// CheckBlobName refuses a name that an [acp.BlobStore] need not take.
func CheckBlobName(name string) error {
	if name == "" || len(name) > 64 || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789") != "" {
		return fmt.Errorf("the blob name %.80q is not 1 to 64 of the characters a-z and 0-9", name)
	}
	return nil
}

// CheckBlobOffset refuses to write where it would leave a hole in a blob.
func CheckBlobOffset(offset, size int64) error {
	if offset < 0 || offset > size {
		return fmt.Errorf("offset %d is outside a blob of %d bytes", offset, size)
	}
	return nil
}

// pieceTimeout is how long a piece is filled. A blob's size is how other servers see that it is still arriving.
const pieceTimeout = acp.T1 / 2

// CopyPieces passes what src yields to put, for a blob from an offset on. A piece ends at a multiple
// of size, unless src ends, fails or is slow. put must not keep it.
func CopyPieces(ctx context.Context, src io.Reader, offset, size int64, put func(piece []byte, at int64) error) (written int64, err error) {
	var piece []byte // it grows with what arrives, so a small blob takes little
	for err == nil {
		at := offset + written
		pieceLength := int(size - at%size)
		piece = piece[:0]
		for start := time.Now(); len(piece) < pieceLength && err == nil && time.Since(start) < pieceTimeout; {
			piece = slices.Grow(piece, min(pieceLength-len(piece), 32<<10))
			var n int
			n, err = src.Read(piece[len(piece):min(cap(piece), pieceLength)])
			piece = piece[:len(piece)+n]
		}
		if len(piece) > 0 {
			if err := put(piece, at); err != nil {
				return written, err
			}
			written += int64(len(piece))
		}
		err = cmp.Or(err, ctx.Err())
	}
	if err == io.EOF { //nolint:errorlint // a wrapped EOF is a failure of src
		return written, nil
	}
	return written, err
}
