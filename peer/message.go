package peer

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
)

// A Role says in what capacity a message is sent.
type Role string

// The roles.
const (
	RoleUser  Role = "user"
	RoleAgent Role = "agent"
)

// A Message is what one peer says to another.
type Message struct {
	// ID is new by default. Choose one to make sending safe to repeat
	// for 30 seconds or, in a task, for as long as the task is kept.
	ID string
	// Peer is the ID of the other end. When sending, it may be left out if
	// the task or the only connection decides it.
	Peer string
	// Role is RoleUser by default.
	Role  Role
	Parts []Part
	// TaskID makes the message part of a task, which it starts if it is new.
	// Once the task has ended, only its worker can send to it.
	TaskID    string
	ContextID string
	// WantsReply is set on a message that was sent with Call.
	WantsReply bool
}

func (m *Message) check() error {
	switch {
	case m.Role != RoleUser && m.Role != RoleAgent:
		return invalid("role is user or agent, not %.40q", m.Role)
	case len(m.Parts) == 0:
		return invalid("a message needs at least one part")
	}
	return cmp.Or(checkIDs(m.ID, m.TaskID, m.ContextID), checkParts(m.Parts))
}

func (m *Message) size() int {
	if m == nil {
		return 0
	}
	return overhead + len(m.ID) + len(m.TaskID) + len(m.ContextID) + partsSize(m.Parts)
}

// Sent describes a message that was queued for its peer.
type Sent struct {
	ID        string
	Peer      string
	TaskID    string
	Seq       uint64 // rises with each message of this node, with gaps
	Duplicate bool   // the ID was sent before, so nothing was queued now
}

// Send queues m for a connected peer, and waits only if that peer is far
// behind. With an error, nothing was queued. EventDelivered tells when the peer
// has the message, if the peer sends receipts; EventError tells if it never will.
func (n *Node) Send(ctx context.Context, m Message) (Sent, error) {
	m.WantsReply = false
	return n.send(ctx, m, nil)
}

// Call sends m and waits for the peer to Reply. It does not wait if m is a duplicate.
func (n *Node) Call(ctx context.Context, m Message) (reply Message, _ Sent, _ error) {
	m.ID, m.WantsReply = cmp.Or(m.ID, newID("msg_")), true
	replies := make(chan Message, 1)
	var callee *remote
	sent, err := n.send(ctx, m, func(r *remote) (undo func(), _ error) {
		callee, r.calls[m.ID] = r, replies
		return func() { delete(r.calls, m.ID) }, nil
	})
	if err != nil || sent.Duplicate {
		return Message{}, sent, err
	}
	select {
	case reply = <-replies:
		return reply, sent, nil
	case <-ctx.Done():
		err = fmt.Errorf("the message was sent, but no reply came: %w", ctx.Err())
	case <-n.ctx.Done():
		err = ErrClosed
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(callee.calls, m.ID)
	return Message{}, sent, err
}

// Reply answers the message to, of which ID is needed and Peer is wise.
func (n *Node) Reply(ctx context.Context, to Message, parts ...Part) error {
	if err := (&Message{ID: to.ID, Role: RoleAgent, Parts: parts}).check(); err != nil {
		return err
	}
	out, err := n.prepare(&frame{Type: frameReply, MessageID: newID("msg_"), CorrelationID: to.ID, Parts: parts})
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	r, err := n.findSender(to)
	if err == nil {
		err = n.awaitCapacity(ctx, r, out, true)
	}
	if err == nil {
		r.enqueue(out)
	}
	return err
}

// MarkRead tells the sender of m that it was read, if the sender is connected
// and takes such receipts.
func (n *Node) MarkRead(m Message) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	r, err := n.findSender(m)
	if err == nil {
		r.markRead(m.ID)
	}
	return err
}

func (r *remote) markRead(id string) {
	if s := r.session; s != nil && r.Card.read && len(s.receipts) < maxReceipts/2 {
		s.queueReceipt(frame{Type: frameRead, MessageID: id})
	}
}

// findSender returns the peer that sent m.
func (n *Node) findSender(m Message) (*remote, error) {
	sentIt := func(r *remote) bool {
		_, ok := r.seen.get(m.ID)
		return ok
	}
	r, err := n.findPeer(m.Peer, sentIt)
	if err == nil && (r == nil || m.ID == "") {
		return nil, fmt.Errorf("message %.60q %w", m.ID, ErrNotFound)
	}
	return r, err
}

// send queues m. If there is a before, it runs under the lock and may veto.
func (n *Node) send(ctx context.Context, m Message, before func(*remote) (undo func(), _ error)) (Sent, error) {
	chosenID := m.ID != ""
	if !chosenID {
		m.ID = newID("msg_")
	}
	m.Role = cmp.Or(m.Role, RoleUser)
	if err := m.check(); err != nil {
		return Sent{}, err
	}
	sent := Sent{ID: m.ID, TaskID: m.TaskID, Seq: n.seq.Add(1)}
	f := &frame{
		Type: frameMessage, MessageID: m.ID, Seq: strconv.AppendUint(nil, sent.Seq, 10),
		Role: m.Role, Parts: m.Parts, TaskID: m.TaskID, ContextID: m.ContextID,
	}
	if m.WantsReply {
		f.CorrelationID = m.ID
	}
	out, err := n.prepare(f)
	if err != nil {
		return Sent{}, err
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	r, err := n.findRecipient(m)
	if err != nil {
		return Sent{}, err
	}
	m.Peer, sent.Peer = r.ID, r.ID
	err = n.awaitCapacity(ctx, r, out, true)
	if previous, isDuplicate, err := r.findSentDuplicate(f, n.now()); err != nil {
		return Sent{}, err
	} else if isDuplicate {
		sent.Seq, sent.Duplicate = previous.seq, true
		return sent, nil
	}
	undo := func() {}
	if err == nil && before != nil {
		undo, err = before(r)
	}
	if err != nil {
		return Sent{}, err
	}
	if err := n.record(r, m, false); err != nil {
		undo()
		return Sent{}, err
	}
	if chosenID {
		r.sent.put(m.ID, newIDRecord(f, n.now()), n.now())
	}
	n.stats.Sent++
	r.enqueue(out)
	return sent, nil
}

// findRecipient returns the peer that m names, or has m's task, or is the only one connected.
func (n *Node) findRecipient(m Message) (r *remote, err error) {
	if m.Peer != "" || m.TaskID != "" {
		if r, err = n.findPeer(m.Peer, hasTask(m.TaskID)); r != nil || err != nil {
			return r, err
		}
	}
	if r, err = n.findPeer("", func(r *remote) bool { return r.session != nil }); r == nil && err == nil {
		return nil, fmt.Errorf("%w: there is no peer, and nothing was queued", ErrNotConnected)
	}
	return r, err
}

func (n *Node) prepare(f *frame) (outgoing, error) {
	text, err := n.encode(f)
	return outgoing{id: f.MessageID, taskID: f.TaskID, text: text, stamped: n.now(), message: f.Type == frameMessage}, err
}

// awaitCapacity returns once out fits in the peer's outbox. It may release n.mu meanwhile.
func (n *Node) awaitCapacity(ctx context.Context, r *remote, out outgoing, mustBeConnected bool) error {
	for {
		switch {
		case n.ctx.Err() != nil:
			return ErrClosed
		case r.session == nil && (mustBeConnected || n.remotes[r.ID] != r):
			return fmt.Errorf("%w: %s is away, and nothing was queued", ErrNotConnected, r.ID)
		case r.outbox.hasCapacity(len(out.text)):
			return nil
		}
		if err := n.wait(ctx, &r.drained); err != nil {
			return fmt.Errorf("the peer is behind, and nothing was queued: %w", err)
		}
	}
}

func (r *remote) enqueue(out outgoing) {
	r.outbox.add(out)
	if r.session != nil {
		r.session.wakeWriter()
	}
}
