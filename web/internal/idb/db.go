//go:build js

// Package idb is an [acp.Store] and [acp.BlobStore] on IndexedDB. The tabs of an origin may share one.
package idb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"syscall/js"
	"time"

	"github.com/acp/acp/web/internal/browser"
)

// The tables. A dialog's id is the text of its ADID, which sorts as the bytes do.
const (
	heads    = "heads"    // id: {id, version, owner, due, size, data}, indexed by owner and by due
	records  = "records"  // [id, seq]: {seq, data}
	items    = "items"    // [id, key]: {key, data}
	blobs    = "blobs"    // [id, name, index]: {index, data}
	settings = "settings" // name: any value

	indexKeys = "index-keys" // [id, name]: {id, name, rank}, indexed by rank
)

// transactionTimeout bounds a transaction, which another tab or a stalled disk could block indefinitely.
const transactionTimeout = 30 * time.Second

var errTransactionTimeout = fmt.Errorf("the transaction did not finish in %v", transactionTimeout)

// waitForResult returns the next value of done, or timeoutErr after timeout.
func waitForResult(ctx context.Context, done <-chan error, timeout time.Duration, timeoutErr error) error {
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(timeout):
		return timeoutErr
	}
}

// Now implements [acp.Store].
func (s *Store) Now() time.Time { return time.UnixMilli(int64(date.Call("now").Float())) }

var date = js.Global().Get("Date")

// LoadOrStore returns the setting of a name, which becomes value if there is none.
// Tabs that do so at once all get the same.
func (s *Store) LoadOrStore(ctx context.Context, name string, value js.Value) (js.Value, error) {
	err := s.transact(ctx, strictWrite, []any{settings}, func(t *transaction) {
		table := t.table(settings)
		t.then(table.Call("get", name), func(stored js.Value) {
			if stored.IsUndefined() {
				table.Call("add", value, name)
			} else {
				value = stored
			}
		})
	})
	if err != nil {
		return js.Undefined(), err
	}
	return value, nil
}

// A mode is how a transaction begins.
type mode struct{ access, options js.Value }

var (
	readOnly     = mode{js.ValueOf("readonly"), js.Undefined()}
	relaxedWrite = mode{js.ValueOf("readwrite"), js.ValueOf(browser.Object{"durability": "relaxed"})}
	strictWrite  = mode{js.ValueOf("readwrite"), js.ValueOf(browser.Object{"durability": "strict"})}
)

// A transaction commits as soon as it has no request under way. So its steps never block:
// each runs in the callback of the request before it.
type transaction struct {
	js.Value
	callbacks []js.Func
	err       error // why we aborted it
	// finishRead ends the wait of a transaction that only reads, a round trip before it is complete.
	finishRead func()
}

// transact runs a transaction, from its first step until it has committed. It reopens a connection that was closed.
func (s *Store) transact(ctx context.Context, m mode, tables []any, first func(*transaction)) error {
	err := runTransaction(ctx, s.db, m, tables, first)
	if errors.Is(err, errNotStarted) {
		if err = s.reconnect(ctx); err == nil {
			err = runTransaction(ctx, s.db, m, tables, first)
		}
	}
	if err != nil {
		return wrapError(err)
	}
	return nil
}

// wrapError makes the error for a full quota match syscall.ENOSPC. The text of a DOMException contains its name.
func wrapError(err error) error {
	if strings.Contains(err.Error(), "QuotaExceededError") {
		return fmt.Errorf("IndexedDB: %w: %w", err, syscall.ENOSPC)
	}
	return fmt.Errorf("IndexedDB: %w", err)
}

// errNotStarted means that the connection refused a new transaction, so that no step has run.
var errNotStarted = errors.New("starting a transaction")

func runTransaction(ctx context.Context, db js.Value, m mode, tables []any, first func(*transaction)) error {
	done := make(chan error, 2)
	t := &transaction{finishRead: func() { done <- nil }}
	if err := browser.Try(func() { t.Value = db.Call("transaction", tables, m.access, m.options) }); err != nil {
		return fmt.Errorf("%w: %w", errNotStarted, err)
	}
	end := t.callback(func(event js.Value) {
		for _, f := range t.callbacks {
			f.Release()
		}
		if event.Get("type").String() == "abort" {
			done <- cmp.Or(t.err, browser.Error(t.Get("error")))
		} else {
			done <- t.err
		}
	})
	t.Set("oncomplete", end)
	t.Set("onabort", end)
	t.step(func() { first(t) })
	err := waitForResult(ctx, done, transactionTimeout, errTransactionTimeout)
	if err != nil {
		t.abort(err) // otherwise it would continue to read slices that the caller owns again
	}
	return err
}

func (t *transaction) table(name string) js.Value { return t.Call("objectStore", name) }

// then makes next the step that takes each result of a request. If that fails, so does the transaction.
func (t *transaction) then(request js.Value, next func(result js.Value)) {
	request.Set("onsuccess", t.callback(func(js.Value) {
		t.step(func() { next(request.Get("result")) })
	}))
}

func (t *transaction) callback(f func(event js.Value)) js.Func {
	callback := js.FuncOf(func(_ js.Value, args []js.Value) any { f(args[0]); return nil })
	t.callbacks = append(t.callbacks, callback)
	return callback
}

func (t *transaction) step(f func()) {
	if err := browser.Try(f); err != nil {
		t.abort(err)
	}
}

func (t *transaction) abort(cause error) {
	t.err = cmp.Or(t.err, cause)
	_ = browser.Try(func() { t.Call("abort") }) // it may be over already
}

var keyRange = js.Global().Get("IDBKeyRange")

// maxKey sorts after every number and string.
var maxKey = []any{}

// newKeyRange returns the keys from one to another, both included.
func newKeyRange(from, to any) js.Value { return keyRange.Call("bound", from, to) }

// newPrefixRange returns the keys that begin with the given parts.
func newPrefixRange(parts ...any) js.Value {
	return newKeyRange(parts, append(parts[:len(parts):len(parts)], maxKey))
}
