package sqlite

import (
	"os"

	"golang.org/x/sys/unix"
)

// flushIntervalBytes is how many bytes of a blob may arrive before writeback starts.
const flushIntervalBytes = 8 * pieceSize

// writePiece writes part of a blob. The calls around the write are only advice, and neither waits for the disk.
func writePiece(f *os.File, piece []byte, at int64) error {
	fd, end := int(f.Fd()), at+int64(len(piece))
	_ = unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, at, end-at) // finds all its blocks at once
	_, err := f.WriteAt(piece, at)
	if end%flushIntervalBytes == 0 {
		// This starts to write the new pages and frees the written ones, so little is left to sync
		// at the end, and a large blob does not displace the database from memory.
		_ = unix.Fadvise(fd, 0, end, unix.FADV_DONTNEED)
	}
	return err
}

// growFile allocates disk space for a file between two offsets.
func growFile(f *os.File, from, to int64) error {
	if unix.Fallocate(int(f.Fd()), 0, from, to-from) == nil {
		return nil
	}
	return writeZeros(f, from, to) // the file system may lack the call, or have space for only a part
}
