//go:build js

// Package webtransport is a binding on the browser's WebTransport.
package webtransport

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall/js"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/streams"
	"github.com/acp/acp/web/internal/browser"
)

// unclaimedTimeout is how long an established session is kept for the next dial if none is waiting.
const unclaimedTimeout = 3 * time.Second

// A Binding dials with the browser's WebTransport. The browser verifies the server,
// and sends no certificate, so the client needs an [acp.Prover].
type Binding struct {
	// Hashes, unless nil, returns the SHA-256 of each certificate to accept in place of the Web PKI.
	Hashes func(context.Context, acp.Address) ([][]byte, error)

	// handshakes has the result channel of the handshake in flight to each address. Chromium doubles its delay
	// before a handshake for each recent failure or cancellation, so a handshake outlives the dial that started it.
	handshakes sync.Map
}

// A handshakeResult is the end of a handshake.
type handshakeResult struct {
	transport js.Value
	err       error
}

// Dial implements [acp.Binding].
func (b *Binding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	for {
		known, isInFlight := b.handshakes.LoadOrStore(address, make(chan handshakeResult))
		results := known.(chan handshakeResult)
		if !isInFlight {
			go b.runHandshake(address, results)
		}
		select {
		case o, ok := <-results:
			if o.err != nil {
				return nil, fmt.Errorf("over WebTransport: %w", o.err)
			} else if ok {
				return streams.Client(ctx, newSession(o.transport), streams.Config{})
			}
		case <-ctx.Done():
			return nil, fmt.Errorf("over WebTransport: %w", context.Cause(ctx))
		}
	}
}

func (b *Binding) runHandshake(address acp.Address, results chan<- handshakeResult) {
	defer close(results)
	defer b.handshakes.Delete(address)
	transport, err := b.connect(address)
	if err != nil {
		select {
		case results <- handshakeResult{err: err}:
		default: // no dial is waiting, and the next one starts a new handshake
		}
		return
	}
	select {
	case results <- handshakeResult{transport: transport}:
	case <-time.After(unclaimedTimeout):
		transport.Call("close")
	}
}

func (b *Binding) connect(address acp.Address) (transport js.Value, err error) {
	constructor := js.Global().Get("WebTransport")
	if constructor.IsUndefined() {
		return transport, errors.New("this browser does not support WebTransport")
	}
	options, err := b.getOptions(address)
	if err == nil {
		err = browser.Try(func() { transport = constructor.New(address.URI, options) })
	}
	if err == nil {
		browser.IgnoreRejection(transport.Get("closed"))
		_, err = browser.Await(context.Background(), transport.Get("ready"))
	}
	return transport, err
}

func (b *Binding) getOptions(address acp.Address) (browser.Object, error) {
	if b.Hashes == nil {
		return browser.Object{}, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), acp.T1)
	defer cancel()
	hashes, err := b.Hashes(ctx, address)
	if err != nil || len(hashes) == 0 {
		return browser.Object{}, err
	}
	var list []any
	for _, hash := range hashes {
		list = append(list, browser.Object{"algorithm": "sha-256", "value": browser.FromBytes(hash)})
	}
	return browser.Object{"serverCertificateHashes": list}, nil
}
