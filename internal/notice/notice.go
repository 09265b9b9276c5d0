// Package notice has what servers that share a store tell each other through its bus, and decides which of them receive it.
package notice

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"
)

// MaxSize is the size of the largest notice.
const MaxSize = 4096

// A Kind says what a notice means.
type Kind byte

// The kinds of notices.
const (
	Commit    Kind = 'c' // the dialog has changed
	Subscribe Kind = 'w' // send the progress of the running turn; the payload says how much the sender has
	Fragment  Kind = 'f' // the payload is a datagram; an empty one ends the response to Subscribe
	Frame     Kind = 'm' // the payload is a frame from the principal
)

// HeaderSize is the size of what precedes the payload: the sender's address (8 bytes), an ADID (16) and a Kind (1).
const HeaderSize = 8 + 16 + 1

// A Notice is one that was received.
type Notice struct {
	Sender  uint64
	Dialog  [16]byte
	Kind    Kind
	Payload []byte
}

// A Transport is an acp.Bus.
type Transport interface {
	Publish(notice []byte)
	Subscribe(ctx context.Context, handle func(notice []byte))
}

// An addressedTransport is an acp.AddressedBus.
type addressedTransport interface {
	PublishTo(address uint64, notice []byte)
	SubscribeAt(ctx context.Context, address uint64, handle func(notice []byte))
}

// A Bus is one server's use of a Transport. A nil one drops every notice. Its methods may be called concurrently.
type Bus struct {
	transport Transport
	addressed addressedTransport // nil if transport only broadcasts
	address   uint64

	mu     sync.Mutex
	routes map[[16]byte]Watchers // of the dialogs that this server has in memory
}

// NewBus returns the Bus of the server with an address that no other has.
func NewBus(transport Transport, address uint64) *Bus {
	addressed, _ := transport.(addressedTransport)
	return &Bus{transport: transport, addressed: addressed, address: address, routes: map[[16]byte]Watchers{}}
}

// IsAddressed reports whether a server receives only the notices of the dialogs that it watches.
func (b *Bus) IsAddressed() bool { return b != nil && b.addressed != nil }

// Receive passes the notices of other servers to handle, until ctx ends.
func (b *Bus) Receive(ctx context.Context, handle func(Notice)) {
	decode := func(data []byte) {
		if len(data) >= HeaderSize && binary.BigEndian.Uint64(data) != b.address {
			handle(Notice{binary.BigEndian.Uint64(data), [16]byte(data[8:]), Kind(data[HeaderSize-1]), data[HeaderSize:]})
		}
	}
	if b.IsAddressed() {
		b.addressed.SubscribeAt(ctx, b.address, decode)
	} else {
		b.transport.Subscribe(ctx, decode)
	}
}

// SetRoute has a dialog's notices go to its watchers, until RemoveRoute.
func (b *Bus) SetRoute(dialog [16]byte, watchers Watchers) {
	if b.IsAddressed() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.routes[dialog] = watchers
	}
}

// RemoveRoute forgets the watchers of a dialog.
func (b *Bus) RemoveRoute(dialog [16]byte) {
	if b.IsAddressed() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.routes, dialog)
	}
}

// Publish sends a notice to the other servers that watch a dialog, or to all if those are not known.
func (b *Bus) Publish(dialog [16]byte, kind Kind, payload []byte) {
	if b == nil {
		return
	}
	b.mu.Lock()
	watchers, isKnown := b.routes[dialog]
	b.mu.Unlock()
	if !isKnown || watchers.isFull() {
		b.transport.Publish(b.encode(dialog, kind, payload))
		return
	}
	for _, w := range watchers {
		if w.address != b.address {
			b.addressed.PublishTo(w.address, b.encode(dialog, kind, payload))
		}
	}
}

// Respond sends a notice to the sender of another, which need not watch the dialog.
func (b *Bus) Respond(request Notice, kind Kind, payload []byte) {
	if data := b.encode(request.Dialog, kind, payload); b.IsAddressed() {
		b.addressed.PublishTo(request.Sender, data)
	} else {
		b.transport.Publish(data)
	}
}

func (b *Bus) encode(dialog [16]byte, kind Kind, payload []byte) []byte {
	var sender [8]byte
	binary.BigEndian.PutUint64(sender[:], b.address)
	return slices.Concat(sender[:], dialog[:], []byte{byte(kind)}, payload)
}
