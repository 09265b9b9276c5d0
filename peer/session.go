package peer

import (
	"context"
	"runtime"

	"github.com/acp/acp/peer/transport"
)

// A session is one connection to a peer. One goroutine reads and another
// writes, so that frames from a peer that reads slowly are still received.
type session struct {
	node      *Node
	conn      *transport.Conn
	link      *transport.Link // that was dialled; nil at the host
	peer      Peer            // fixed once the session is attached
	anonymous bool            // nothing will tell this peer again if it returns
	remote    *remote
	stop      context.CancelFunc
	wake      chan struct{} // there may be something to write

	receipts []frame // queued for the peer
	writing  bool
}

func newSession(n *Node, conn *transport.Conn, link *transport.Link) *session {
	return &session{node: n, conn: conn, link: link, wake: make(chan struct{}, 1)}
}

func (s *session) wakeWriter() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *session) read(connected Event, first []byte) {
	n := s.node
	n.opts.Logger.Info("connected", "peer", s.peer.ID, "name", s.peer.Card.Name, "route", s.peer.Route, "encrypted", s.peer.Encrypted, "signed", s.peer.Key != nil)
	n.mu.Lock()
	handler := n.handler
	n.mu.Unlock()
	if handler != nil {
		handler(connected)
	}
	if first != nil {
		s.receive(first)
	}
	for {
		text, err := s.conn.Receive(context.Background())
		if err != nil {
			s.detach(err)
			return
		}
		s.receive(text)
	}
}

func (s *session) detach(cause error) {
	n, r := s.node, s.remote
	s.stop()
	n.mu.Lock()
	if r.session != s {
		n.mu.Unlock()
		return
	}
	r.session, r.left = nil, n.now()
	n.emit(Event{Type: EventDisconnected, Peer: r.ID})
	n.drained(r)
	closing := n.ctx.Err() != nil
	switch {
	case closing:
	case s.anonymous:
		n.abandon(r, "the peer left, and has no key to be known by again")
	case r.link != nil && !r.redialing:
		r.redialing = true
		n.running.Go(func() { n.redial(r) })
	}
	n.mu.Unlock()
	if !closing {
		n.opts.Logger.Info("disconnected", "peer", s.peer.ID, "cause", cause)
	}
}

// write sends all that is waiting in one go, again and again.
func (s *session) write(ctx context.Context, cardFrame []byte) {
	defer s.stop()
	if cardFrame != nil && s.conn.Send(context.Background(), cardFrame) != nil {
		return
	}
	var texts [][]byte
	for {
		receipts, frames := s.takePending()
		if len(receipts)+len(frames) == 0 {
			select {
			case <-s.wake:
				runtime.Gosched() // an answer that is nearly ready then shares a write with the receipt
				continue
			case <-ctx.Done():
				return
			}
		}
		for i := range receipts {
			if text, err := s.node.encode(&receipts[i]); err == nil {
				texts = append(texts, text)
			}
		}
		for _, out := range frames {
			texts = append(texts, s.node.renewSignature(out))
		}
		if s.conn.Send(context.Background(), texts...) != nil {
			return
		}
		clear(texts)
		texts = texts[:0]
	}
}

// takePending settles the last write, and returns what to write next.
func (s *session) takePending() (receipts []frame, frames []outgoing) {
	n, r := s.node, s.remote
	n.mu.Lock()
	defer n.mu.Unlock()
	if r.session != s {
		return nil, nil
	}
	// A peer that acknowledges nothing is taken to have what was written.
	for !s.peer.Card.reliable && r.outbox.written > 0 {
		r.outbox.remove(0)
	}
	// Withheld receipts make the peer wait for an application that has fallen behind.
	if !n.isCongested() {
		receipts, s.receipts = s.receipts, nil
	}
	frames = r.outbox.takeUnwritten()
	if s.writing {
		n.drained(r)
	}
	s.writing = len(receipts)+len(frames) > 0
	return receipts, frames
}

// queueReceipt queues a receipt. The caller holds n.mu.
func (s *session) queueReceipt(receipt frame) {
	if len(s.receipts) >= maxReceipts {
		s.stop()
		return
	}
	s.receipts = append(s.receipts, receipt)
	s.wakeWriter()
}

// renewSignature signs a frame again if it has waited so long that it might look replayed.
func (n *Node) renewSignature(out outgoing) []byte {
	// By the wall clock, which continues while the machine sleeps.
	if n.opts.Key != nil && n.now().Round(0).Sub(out.stamped).Abs() > signatureRenewalAge {
		f, _ := parseFrame(out.text)
		if text, err := n.encode(f); err == nil {
			return text
		}
	}
	return out.text
}
