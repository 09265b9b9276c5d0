package peer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/acp/acp/peer/identity"
)

// receive checks one frame, acts on it, and answers with a receipt.
func (s *session) receive(text []byte) {
	n := s.node
	f, err := parseFrame(text)
	if f.Type == frameCard {
		return // the first card stands
	}
	var signed time.Time
	if err == nil && !f.isReceipt() {
		signed, err = s.verify(f, text)
	}

	s.remote.receiving.Lock()
	defer s.remote.receiving.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	if s.remote.session != s || n.ctx.Err() != nil {
		return // without a receipt, so it is sent again
	}
	before, isNew := n.events.last, false
	switch {
	case err != nil:
	case f.isReceipt():
		s.handleReceipt(f)
	default:
		isNew, err = s.accept(f, text, signed)
	}
	if n.handler != nil {
		handler, caused := n.handler, n.events.after(before, maxEvents)
		n.mu.Unlock()
		for _, e := range caused {
			handler(e)
		}
		n.mu.Lock()
	}
	card := s.peer.Card
	switch {
	case err != nil:
		n.mu.Unlock()
		n.reportRefusal(s.peer.ID, f.MessageID, fmt.Errorf("frame refused: %w", err))
		n.mu.Lock()
		if card.reliable && f.MessageID != "" {
			s.queueReceipt(frame{Type: frameRefused, MessageID: f.MessageID, Code: Code(err), Error: err.Error()})
		}
	case f.isReceipt() || f.MessageID == "":
	case card.reliable, card.delivered && isNew && f.Type == frameMessage:
		s.queueReceipt(frame{Type: frameDelivered, MessageID: f.MessageID})
	}
}

// verify holds a frame to the key in the peer's card, and returns when it was signed.
func (s *session) verify(f *frame, text []byte) (time.Time, error) {
	if s.peer.Key == nil && f.Identity.Kind() != '{' {
		return time.Time{}, nil
	}
	if f.MessageID == "" {
		return time.Time{}, invalid("a signed frame needs a message_id")
	}
	return identity.VerifyFrame(text, s.peer.Key, s.node.now())
}

// accept acts on a frame unless it is a repeat.
func (s *session) accept(f *frame, text []byte, signed time.Time) (isNew bool, err error) {
	n, r := s.node, s.remote
	record := newIDRecord(f, n.now())
	if !signed.IsZero() {
		record.signedAt = signed.UnixNano()
	}
	if previous, ok := r.seen.get(f.MessageID); ok {
		isDuplicate, err := s.isReceivedDuplicate(f, previous, record)
		// A frame that is dropped now must not be accepted as a replay after the window.
		previous.signedAt = max(previous.signedAt, record.signedAt)
		r.seen.put(f.MessageID, previous, n.now())
		if err != nil {
			return false, err
		}
		if isDuplicate {
			n.stats.Duplicates++
			return false, r.checkRepeat(f)
		}
	}
	if err := s.checkFresh(&r.seen, signed); err != nil {
		return false, err
	}
	switch f.Type {
	case frameUpdate:
		err = n.handleUpdate(r, f)
	case frameReply:
		err = r.handleReply(f)
	default:
		err = n.handleMessage(r, f, text)
	}
	if err != nil {
		return false, err
	}
	if f.MessageID != "" {
		r.seen.put(f.MessageID, record, n.now())
	}
	r.Proven = r.Key != nil
	return true, nil
}

// checkRepeat refuses to start a task again whose end the peer has been told.
// The peer has restarted since, and would wait for that end for ever.
func (r *remote) checkRepeat(f *frame) error {
	t := r.tasks.byID[f.TaskID]
	if t == nil || !t.State.Final() || !t.startedBy(f.MessageID) || !r.Card.reliable ||
		slices.ContainsFunc(r.outbox.frames, func(out outgoing) bool { return out.taskID == t.ID }) {
		return nil
	}
	return t.errEnded()
}

func (n *Node) handleUpdate(r *remote, f *frame) error {
	err := n.applyUpdate(r, Update{TaskID: f.TaskID, State: f.Status, Artifact: f.Artifact, Error: f.Error}, true)
	if errors.Is(err, ErrLimit) {
		// Otherwise the task could complete with a piece of its result missing.
		n.setTaskState(r, r.tasks.byID[f.TaskID], Failed, err.Error())
	}
	return err
}

func (n *Node) handleMessage(r *remote, f *frame, text []byte) error {
	m := Message{
		ID:         cmp.Or(f.MessageID, newID("msg_")),
		Peer:       r.ID,
		Role:       cmp.Or(f.Role, RoleAgent),
		Parts:      f.Parts,
		TaskID:     f.TaskID,
		ContextID:  f.ContextID,
		WantsReply: f.CorrelationID != "" && f.CorrelationID == f.MessageID,
	}
	switch {
	case len(m.Parts) > 0:
	case f.Type == frameDelegate:
		m.Role, m.Parts = RoleUser, partsOf(f.Payload)
	case f.Type != frameMessage: // of a type that only the application may know
		m.TaskID, m.Parts = "", []Part{Data(text)}
	}
	if err := m.check(); err != nil {
		return err
	}
	if err := n.record(r, m, true); err != nil {
		return err
	}
	n.stats.Received++
	n.emit(Event{Type: EventMessage, Peer: r.ID, MessageID: m.ID, TaskID: m.TaskID, ContextID: m.ContextID, Message: &m})
	return nil
}

func (r *remote) handleReply(f *frame) error {
	waiting := r.calls[f.CorrelationID]
	if waiting == nil {
		return fmt.Errorf("a call that waits for a reply to %.60q was %w", f.CorrelationID, ErrNotFound)
	}
	m := Message{ID: f.MessageID, Peer: r.ID, Role: RoleAgent, Parts: f.Parts}
	if len(m.Parts) == 0 {
		m.Parts = partsOf(f.Content)
	}
	if err := m.check(); err != nil {
		return err
	}
	delete(r.calls, f.CorrelationID)
	waiting <- m
	return nil
}

func (s *session) handleReceipt(f *frame) {
	n, r := s.node, s.remote
	e := Event{Type: EventDelivered, Peer: r.ID, MessageID: f.MessageID}
	message := true
	if s.peer.Card.reliable && f.Type != frameRead {
		out, ok := r.outbox.removeWritten(f.MessageID)
		if !ok {
			return
		}
		message, e.TaskID = out.message, out.taskID
		n.drained(r)
	}
	t := r.tasks.byID[e.TaskID]
	first := t != nil && t.startedBy(f.MessageID)
	// A first message that was sent again can arrive after its task's end; see checkRepeat.
	arrivedAfterEnd := first && t.State.Final() && f.Code == Code(ErrTransition)
	switch {
	case f.Type == frameRefused && !arrivedAfterEnd:
		e.Type, e.Err = EventError, refusal{f.Code[:min(len(f.Code), maxName)], fmt.Sprintf("%.300s", f.Error)}
	case f.Type == frameRead:
		e.Type = EventRead
		n.stats.Read++
	case message:
		n.stats.Delivered++
	}
	n.emit(e)
	if e.Err == nil {
		return
	}
	r.sent.remove(f.MessageID) // so that it may be sent again
	if first && !t.State.Final() {
		n.setTaskState(r, t, Failed, e.Err.Error()) // the peer never had the task
	}
}

// reportRefusal tells the application of a refusal. The caller does not hold n.mu.
func (n *Node) reportRefusal(peer, messageID string, err error) {
	n.opts.Logger.Warn("refused", "peer", peer, "error", err)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stats.Refused++
	n.emit(Event{Type: EventError, Peer: peer, MessageID: messageID, Err: err})
}
