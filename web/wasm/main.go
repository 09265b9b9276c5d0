//go:build js

// Command wasm is the npm package's engine: the Go client, in a worker, answering the calls of web/src.
package main

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"
	"syscall/js"

	"github.com/acp/acp"
	"github.com/acp/acp/web/internal/browser"
)

// streamWindow is how many values of a stream the page may have yet to take.
const streamWindow = 16

// The page assigns the IDs of calls; the worker assigns those of objects and of its calls to page functions.
// web/src/bridge.ts defines the messages.
var (
	calls           table[*call]
	objects         table[any]
	pageCallResults table[chan js.Value]
)

func main() {
	js.Global().Set("onmessage", js.FuncOf(func(_ js.Value, args []js.Value) any {
		handleMessage(args[0].Get("data"))
		return nil
	}))
	postMessage(browser.Object{"kind": "ready"})
	select {}
}

func postMessage(message browser.Object) { js.Global().Call("postMessage", message) }

func handleMessage(message js.Value) {
	id := message.Get("id").Int()
	switch message.Get("kind").String() {
	case "call":
		c := &call{id: id, args: args{message.Get("args")}, unread: make(chan struct{}, streamWindow)}
		c.ctx, c.cancel = context.WithCancelCause(context.Background())
		c.target, _ = objects.get(message.Get("target").Int())
		calls.put(id, c)
		// It runs until it blocks before the next message comes, so calls begin in the page's order.
		go c.run(message.Get("method").String())
	case "abort":
		if c, ok := calls.get(id); ok {
			c.cancel(errSignal)
		}
	case "taken":
		if c, ok := calls.get(id); ok {
			<-c.unread
		}
	case "release":
		objects.remove(id)
	case "answer":
		if answer, ok := pageCallResults.get(id); ok {
			answer <- message
		}
	}
}

var errSignal = errors.New("acp: the call's signal was aborted")

// A call is a method that the page has called.
type call struct {
	args
	id     int
	target any
	ctx    context.Context
	cancel context.CancelCauseFunc
	unread chan struct{}
}

func (c *call) run(method string) {
	defer calls.remove(c.id)
	defer c.cancel(nil)
	if value, err := c.dispatch(method); err != nil {
		postMessage(browser.Object{"kind": "error", "id": c.id, "error": encodeError(err)})
	} else {
		postMessage(browser.Object{"kind": "return", "id": c.id, "value": value})
	}
}

func (c *call) dispatch(method string) (value any, err error) {
	defer recoverBadArgument(&err)
	switch target := c.target.(type) {
	case *client:
		return target.call(c, method)
	case *dialog:
		return target.call(c, method)
	case *conversation:
		return nil, target.readEarlier(c)
	case *acp.Outgoing:
		return callOutgoing(target, c, method)
	case *acp.Track:
		return callTrack(target, c, method)
	}
	if method == "createClient" {
		return createClient(c)
	}
	return nil, acp.ErrClosed
}

func newUnknownMethodError(method string) error {
	return fmt.Errorf("acp: acp.wasm has no method %s: it is from another version of the package", method)
}

// yield sends the page a value of a stream, once fewer than streamWindow values are unread.
func (c *call) yield(value any) error {
	select {
	case c.unread <- struct{}{}:
		postMessage(browser.Object{"kind": "yield", "id": c.id, "value": value})
		return nil
	case <-c.ctx.Done():
		return context.Cause(c.ctx)
	}
}

// yieldAll yields all of a sequence.
func yieldAll[T any](c *call, values iter.Seq2[T, error], encode func(T) browser.Object) (any, error) {
	for value, err := range values {
		if err == nil {
			err = c.yield(encode(value))
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, nil
}

// callPageFunction calls a function that the page gave as an option.
func callPageFunction(ctx context.Context, option string, arguments ...any) (args, error) {
	answer := make(chan js.Value, 1)
	id := pageCallResults.add(answer)
	defer pageCallResults.remove(id)
	postMessage(browser.Object{"kind": "question", "id": id, "option": option, "args": arguments})
	select {
	case message := <-answer:
		if failure := message.Get("error"); !failure.IsUndefined() {
			return args{}, fmt.Errorf("the option %s failed: %s", option, failure.String())
		}
		return args{message.Get("value")}, nil
	case <-ctx.Done():
		return args{}, fmt.Errorf("waiting for the option %s: %w", option, context.Cause(ctx))
	}
}

// A table holds values by number.
type table[T any] struct {
	mu     sync.Mutex
	values map[int]T
	last   int
}

func (t *table[T]) put(id int, value T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values == nil {
		t.values = map[int]T{}
	}
	t.values[id] = value
}

func (t *table[T]) add(value T) int {
	t.mu.Lock()
	t.last++
	id := t.last
	t.mu.Unlock()
	t.put(id, value)
	return id
}

func (t *table[T]) get(id int) (value T, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	value, ok = t.values[id]
	return value, ok
}

func (t *table[T]) remove(id int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.values, id)
}
