package memstore

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"
)

// WriteBlob writes what src yields to a blob, from an offset.
func (s *Store[ID, Owner]) WriteBlob(_ context.Context, id ID, name string, offset int64, src io.Reader) (int64, error) {
	data, err := io.ReadAll(src)
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.blobs[id][name]
	if offset > int64(len(old)) {
		return 0, fmt.Errorf("acp: offset %d is past the end of blob %s", offset, name)
	}
	if s.blobs[id] == nil {
		s.blobs[id] = map[string][]byte{}
	}
	written := int64(len(data))
	if len(old) > 0 {
		data = slices.Concat(old[:offset], data, old[min(offset+written, int64(len(old))):])
	}
	s.blobs[id][name] = data
	return written, err
}

// OpenBlob reads a blob from an offset.
func (s *Store[ID, Owner]) OpenBlob(_ context.Context, id ID, name string, offset int64) (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	data, ok := s.blobs[id][name]
	if !ok {
		return nil, fmt.Errorf("acp: blob %s: %w", name, fs.ErrNotExist)
	}
	return io.NopCloser(bytes.NewReader(data[min(offset, int64(len(data))):])), nil
}

// BlobSize returns the size of a blob, which is 0 for a missing one.
func (s *Store[ID, Owner]) BlobSize(_ context.Context, id ID, name string) (int64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return int64(len(s.blobs[id][name])), nil
}

// RemoveBlob removes a blob, if it exists.
func (s *Store[ID, Owner]) RemoveBlob(_ context.Context, id ID, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.blobs[id], name)
	return nil
}
