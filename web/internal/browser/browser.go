//go:build js

// Package browser lets Go code wait for JavaScript's promises, and see its exceptions as errors.
package browser

import (
	"context"
	"errors"
	"syscall/js"
)

// Object is the shape that [js.ValueOf] turns into a JavaScript object.
type Object = map[string]any

var uint8Array = js.Global().Get("Uint8Array")

// FromBytes copies b into a new Uint8Array.
func FromBytes(b []byte) js.Value {
	array := uint8Array.New(len(b))
	js.CopyBytesToJS(array, b)
	return array
}

// Bytes copies a Uint8Array.
func Bytes(array js.Value) []byte {
	b := make([]byte, array.Length())
	js.CopyBytesToGo(b, array)
	return b
}

// BufferBytes copies an ArrayBuffer.
func BufferBytes(buffer js.Value) []byte { return Bytes(uint8Array.New(buffer)) }

// Error describes what JavaScript threw, which may be any value.
func Error(thrown js.Value) error { return errors.New(js.Global().Call("String", thrown).String()) }

// Try returns what f makes JavaScript throw, or its use of a value of the wrong type.
func Try(f func()) (err error) {
	defer func() {
		switch thrown := recover().(type) {
		case nil:
		case js.Error:
			err = Error(thrown.Value)
		case *js.ValueError:
			err = thrown
		default:
			panic(thrown)
		}
	}()
	f()
	return nil
}

// Await waits for a promise. Like all that blocks, it must not be called from a [js.Func].
func Await(ctx context.Context, promise js.Value) (js.Value, error) {
	var value js.Value
	var err error
	var fulfilled, rejected js.Func
	done := make(chan struct{})
	settle := func() {
		fulfilled.Release()
		rejected.Release()
		close(done)
	}
	fulfilled = js.FuncOf(func(_ js.Value, args []js.Value) any { value = args[0]; settle(); return nil })
	rejected = js.FuncOf(func(_ js.Value, args []js.Value) any { err = Error(args[0]); settle(); return nil })
	promise.Call("then", fulfilled, rejected)
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		return js.Undefined(), context.Cause(ctx)
	}
}

// QueueTask calls f in a later task of the event loop, after all pending microtasks. f must not block.
// A Go timer does not guarantee that, because it can fire before Go has returned to JavaScript.
func QueueTask(f func()) {
	var callback js.Func
	callback = js.FuncOf(func(js.Value, []js.Value) any {
		callback.Release()
		f()
		return nil
	})
	js.Global().Call("setTimeout", callback)
}

var noop = js.FuncOf(func(js.Value, []js.Value) any { return nil })

// IgnoreRejection keeps a promise that nobody waits for from being reported if it fails.
func IgnoreRejection(promise js.Value) { promise.Call("catch", noop) }
