package peer

import (
	"bytes"
	"context"
	"fmt"

	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
)

// open exchanges cards, decides who the peer is, and starts the session.
func (s *session) open(ctx context.Context) error {
	n := s.node
	limited, cancel := context.WithTimeout(ctx, cardTimeout)
	defer cancel()
	// A guest of ours gets the card only once it is admitted. Others expect it at once.
	holdCard := s.link == nil && s.conn.PeerKey() != nil
	ourCard := &frame{Type: frameCard, MessageID: newID("card_"), Card: n.card.JSON}
	if !holdCard {
		// If this fails, what the peer said before it hung up is the better error.
		_ = s.sendNow(limited, ourCard)
	}
	first, err := s.readCard(limited)
	if err != nil {
		return err
	}
	if s.needsProof() {
		if first, err = s.awaitProof(ctx); err != nil {
			return err
		}
	}
	var cardFrame []byte
	if holdCard {
		if cardFrame, err = n.encode(ourCard); err != nil {
			return err
		}
	}
	return s.attach(cardFrame, first)
}

func (s *session) sendNow(ctx context.Context, f *frame) error {
	text, err := s.node.encode(f)
	if err != nil {
		return err
	}
	return s.conn.Send(ctx, text)
}

// readCard fills in s.peer. A peer may skip its card; its first frame is then returned.
func (s *session) readCard(ctx context.Context) (first []byte, _ error) {
	text, err := s.conn.Receive(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: no card came: %w", ErrNotConnected, err)
	}
	card := []byte("{}")
	switch f, _ := parseFrame(text); {
	case f.Type == frameError && f.Code == "invalid_token":
		return nil, transport.ErrBadToken
	case f.Type == frameError:
		return nil, refusal{f.Code, f.Error}
	case f.Type == frameCard:
		card = f.Card
	default:
		first = text
	}
	if s.peer.Card, err = parseCard(card); err != nil {
		return nil, err
	}
	signer, err := s.node.opts.Trust.VerifyCard(card, s.node.now())
	if err != nil {
		return nil, err
	}
	return first, s.identify(signer)
}

// identify names the peer by the best evidence that there is. Each kind of
// evidence has ids of its own, so that a weak kind cannot pass for a strong one.
func (s *session) identify(signer identity.Signer) error {
	p, proved := &s.peer, s.conn.PeerKey()
	p.Key, p.Subject, p.Route, p.Encrypted = signer.Key, signer.Subject, s.conn.Route(), proved != nil
	switch {
	case p.Encrypted && proved.Equal(s.node.tlsKey.Public()):
		return invalid("the peer has this node's own key")
	case p.Encrypted && p.Key != nil && !p.Key.Equal(proved):
		return fmt.Errorf("%w: the card is a copy: the peer does not hold its key", identity.ErrSignature)
	case p.Encrypted:
		p.ID, p.Proven = derivedID("peer_", "tls "+string(proved)), p.Key != nil
	case s.link != nil:
		p.ID = derivedID("peer_", "link "+s.link.String())
	case p.Key != nil:
		p.ID = derivedID("peer_", "card "+string(p.Key))
	default:
		p.ID, s.anonymous = newID("peer_"), true
	}
	return nil
}

// needsProof reports whether the guest, who may have copied its card, would get
// anything by it: a place on the list, or what is kept for the card's owner.
func (s *session) needsProof() bool {
	if s.link != nil || s.peer.Key == nil || s.peer.Proven {
		return false
	}
	n := s.node
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.remotes[s.peer.ID] != nil || n.keysGrantAccess()
}

func (n *Node) keysGrantAccess() bool { return n.handler != nil || n.opts.Trust.Strict() }

// awaitProof returns the guest's next frame, if it is signed and new. The
// protocol has no challenge, so there is nothing to do but wait for one.
func (s *session) awaitProof(ctx context.Context) ([]byte, error) {
	n := s.node
	n.opts.Logger.Info("a guest will be admitted when it sends a signed frame", "name", s.peer.Card.Name)
	text, err := s.conn.Receive(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: it left without proving its key", ErrNotConnected)
	}
	f, err := parseFrame(text)
	if err != nil {
		return nil, err
	}
	signed, err := s.verify(f, text)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	var seen idCache
	if r := n.remotes[s.peer.ID]; r != nil {
		seen = r.seen
	}
	if previous, ok := seen.get(f.MessageID); ok && s.isReplay(previous, signed.UnixNano()) {
		return nil, errReplay
	}
	s.peer.Proven = true
	return text, s.checkFresh(&seen, signed)
}

// attach makes s the peer's connection, in place of any other, and starts it.
func (s *session) attach(cardFrame, first []byte) error {
	n := s.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() != nil {
		return ErrClosed
	}
	r, err := n.remote(s.peer.ID)
	if err != nil {
		return err
	}
	if r.Key != nil && !bytes.Equal(r.Key, s.peer.Key) {
		return fmt.Errorf("%w: the peer no longer signs with %s", identity.ErrSignature, identity.DID(r.Key))
	}
	if r.session != nil {
		if s.link == nil && !s.peer.Encrypted && !s.peer.Proven {
			return fmt.Errorf("%w: another guest came with the same card", identity.ErrUntrusted)
		}
		r.session.stop()
	}
	if !r.Since.IsZero() {
		n.stats.Reconnects++
	}
	if s.link != nil {
		r.link = s.link
	}
	r.Peer, r.session, s.remote = s.peer, s, r
	r.Since, r.outbox.written = n.now(), 0
	connected := n.emit(Event{Type: EventConnected, Peer: r.ID})

	ctx, stop := context.WithCancel(n.ctx)
	s.stop = stop
	n.running.Go(func() {
		<-ctx.Done()
		s.conn.Close()
	})
	n.running.Go(func() { s.write(ctx, cardFrame) })
	n.running.Go(func() { s.read(connected, first) })
	return nil
}
