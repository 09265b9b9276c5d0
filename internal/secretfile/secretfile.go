// Package secretfile keeps keys and tokens in files.
package secretfile

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/acp/acp/internal/pemfile"
)

// ReadOrCreate returns the text of a file, without what editors put around it.
// If there is none, it first creates one from fresh. Processes that do so at
// once all get the same text.
func ReadOrCreate(path string, fresh func() []byte) ([]byte, error) {
	data, err := pemfile.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = Create(path, append(fresh(), '\n')); err == nil || errors.Is(err, fs.ErrExist) {
			data, err = pemfile.Read(path)
		}
	}
	if err != nil {
		return nil, err
	}
	text, err := pemfile.Text(data)
	return bytes.TrimSpace(text), err
}

// Create makes a file that only its owner can read, and its directory. It links the finished file into
// place, so that nobody sees a part of it and only one writer wins: the others get [fs.ErrExist].
func Create(path string, data []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	f, err := os.CreateTemp(dir, ".key-*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := os.Link(f.Name(), path); err != nil {
		return errors.Unwrap(err) // without the temporary name
	}
	if d, err := os.Open(dir); err == nil {
		_ = d.Sync() // Windows cannot sync a directory
		_ = d.Close()
	}
	return nil
}
