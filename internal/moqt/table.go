package moqt

import (
	"context"
	"sync"
	"time"
)

// ReorderTimeout is how long a message waits for an earlier one that travels on another stream.
const ReorderTimeout = 3 * time.Second

// A Table is a map in which one can wait for a key. MOQT needs many, because every
// request has its own stream and streams overtake each other. The zero value is empty.
type Table[K, V comparable] struct {
	mu      sync.Mutex
	values  map[K]V
	waiting map[K]*waiters
}

type waiters struct {
	count int
	added chan struct{}
}

// Add gives key a value unless it has one. It returns the value that key has afterwards.
func (t *Table[K, V]) Add(key K, value V) V {
	t.mu.Lock()
	defer t.mu.Unlock()
	if held, ok := t.values[key]; ok {
		return held
	}
	if t.values == nil {
		t.values = make(map[K]V)
	}
	t.values[key] = value
	if w := t.waiting[key]; w != nil {
		close(w.added)
		delete(t.waiting, key)
	}
	return value
}

// Remove removes key if it has that value.
func (t *Table[K, V]) Remove(key K, value V) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values[key] == value {
		delete(t.values, key)
	}
}

// Get returns the value of key, or the zero value.
func (t *Table[K, V]) Get(key K) V {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.values[key]
}

// Await is Get, but waits for the key until ctx ends or the time is up.
func (t *Table[K, V]) Await(ctx context.Context, key K, timeout time.Duration) V {
	t.mu.Lock()
	defer t.mu.Unlock()
	if value, ok := t.values[key]; ok {
		return value
	}
	w := t.waiting[key]
	if w == nil {
		if t.waiting == nil {
			t.waiting = make(map[K]*waiters)
		}
		w = &waiters{added: make(chan struct{})}
		t.waiting[key] = w
	}
	w.count++
	t.mu.Unlock()
	select {
	case <-w.added:
	case <-ctx.Done():
	case <-time.After(timeout):
	}
	t.mu.Lock()
	if w.count--; w.count == 0 && t.waiting[key] == w {
		delete(t.waiting, key)
	}
	return t.values[key]
}
