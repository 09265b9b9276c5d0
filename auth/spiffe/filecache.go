package spiffe

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/acp/acp/internal/pemfile"
)

// rotationGrace is how long the last good content stands in for files that cannot be used.
// A rotation writes a certificate and its key one after the other, and perhaps not atomically.
const rotationGrace = time.Minute

// fileCache is the parsed content of some files. They are read at each use, which costs far less
// than the handshake that asks, and needs no goroutine and no trust in modification times.
type fileCache[T any] struct {
	paths []string
	parse func(data [][]byte) (T, error)

	mu               sync.Mutex
	data             [][]byte // what value was parsed from; nil until then
	value            T
	firstFailureTime time.Time // when the files were first found unusable, or zero
}

func newFileCache[T any](paths []string, parse func([][]byte) (T, error)) *fileCache[T] {
	return &fileCache[T]{paths: paths, parse: parse}
}

func (w *fileCache[T]) get() (value T, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err = w.reload(); err == nil {
		w.firstFailureTime = time.Time{}
		return w.value, nil
	}
	if w.firstFailureTime.IsZero() {
		w.firstFailureTime = time.Now()
	}
	if w.data != nil && time.Since(w.firstFailureTime) < rotationGrace {
		return w.value, nil
	}
	return value, fmt.Errorf("spiffe: %w", err)
}

func (w *fileCache[T]) reload() (err error) {
	data := make([][]byte, len(w.paths))
	for i, path := range w.paths {
		if data[i], err = pemfile.Read(path); err != nil {
			return err
		}
	}
	if slices.EqualFunc(data, w.data, bytes.Equal) {
		return nil
	}
	value, err := w.parse(data)
	if err == nil {
		w.data, w.value = data, value
	}
	return err
}
