package moq

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// maxEarlyDatagrams bounds those kept for the first subscription, which races a dialog's first answer.
const maxEarlyDatagrams = 16

// A progressPublisher publishes a progress track. The zero value is ready.
type progressPublisher struct {
	mu          sync.Mutex
	publication *moqt.Publication
	next        wire.Location
	early       [][]byte
}

var lastGroup atomic.Uint64

// newGroup returns the time in ms, made unique, so that no object's ID returns after a restart.
func newGroup() uint64 {
	for {
		last := lastGroup.Load()
		if group := max(last+1, uint64(time.Now().UnixMilli())); lastGroup.CompareAndSwap(last, group) {
			return group
		}
	}
}

func (f *progressPublisher) send(datagram []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.publication != nil {
		return f.publish(datagram)
	}
	if f.next.Group == 0 && len(f.early) < maxEarlyDatagrams {
		f.early = append(f.early, bytes.Clone(datagram))
	}
	return nil
}

func (f *progressPublisher) publish(datagram []byte) error {
	g := wire.Datagram{Object: wire.Object{Location: f.next, Priority: tracks.Progress.Priority()}, Payload: datagram}
	f.next.Object++
	return f.publication.SendDatagram(g)
}

func (f *progressPublisher) serve(p *moqt.Publication) error {
	if err := p.Accept(nil, nil); err != nil {
		return err
	}
	f.mu.Lock()
	f.publication, f.next = p, wire.Location{Group: newGroup()}
	for _, datagram := range f.early {
		_ = f.publish(datagram) // losing one is no error
	}
	f.early = nil
	f.mu.Unlock()

	<-p.Context().Done()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.publication == p {
		f.publication = nil
	}
	return context.Cause(p.Context())
}
