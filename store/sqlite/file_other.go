//go:build !linux

package sqlite

import "os"

func writePiece(f *os.File, piece []byte, at int64) error {
	_, err := f.WriteAt(piece, at)
	return err
}

func growFile(f *os.File, from, to int64) error { return writeZeros(f, from, to) }
