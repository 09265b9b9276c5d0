package mailbox

import "sync"

// KeyedQueues has a queue for each key that a goroutine of the caller is serving. The zero value is empty.
type KeyedQueues[K comparable, T any] struct {
	mu    sync.Mutex
	byKey map[K][]T // has the keys that are being served
}

// Put adds an item, and reports whether the caller must start the goroutine for its key.
func (q *KeyedQueues[K, T]) Put(key K, item T) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.byKey == nil {
		q.byKey = map[K][]T{}
	}
	waiting, isServed := q.byKey[key]
	q.byKey[key] = append(waiting, item)
	return !isServed
}

// Take removes the items of a key. If there are none, the goroutine must return.
func (q *KeyedQueues[K, T]) Take(key K) []T {
	q.mu.Lock()
	defer q.mu.Unlock()
	waiting := q.byKey[key]
	q.byKey[key] = nil
	if waiting == nil {
		delete(q.byKey, key)
	}
	return waiting
}
