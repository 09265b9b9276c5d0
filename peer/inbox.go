package peer

// Receive removes up to limit messages from the inbox, without waiting, and
// marks them read. A full inbox drops its oldest, which happens if the
// application reads by Events instead, or a peer cannot be made to wait; missed
// counts those since the last call.
func (n *Node) Receive(limit int) (messages []Event, remaining, missed int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for len(n.inbox.queue) > 0 && len(messages) < limit {
		e := n.inbox.pop()
		messages = append(messages, *e)
		n.inbox.shown(e)
		if r := n.remotes[e.Peer]; r != nil {
			r.markRead(e.MessageID)
		}
	}
	n.releaseReceipts()
	missed, n.inbox.missed = n.inbox.missed, 0
	return messages, len(n.inbox.queue), missed
}

// An inbox holds the latest message events.
type inbox struct {
	queue  []*Event
	missed int
	held   messageCounter
	// The messages outside tasks that have come, and those that the application
	// has been shown in any way. A task keeps its own messages.
	outsideTasks, seen messageCounter
}

// A messageCounter measures messages.
type messageCounter struct{ count, size int64 }

func (t *messageCounter) add(m *Message, sign int) {
	t.count += int64(sign)
	t.size += int64(sign * m.size())
}

func (b *inbox) add(e *Event) {
	if e.Type == EventMessage {
		b.queue = append(b.queue, e)
		b.held.add(e.Message, 1)
		if e.TaskID == "" {
			b.outsideTasks.add(e.Message, 1)
		}
	}
	e.outsideTasks = b.outsideTasks
	for b.held.count > maxEvents || b.held.size > maxEventBytes {
		b.pop()
		b.missed++
	}
}

func (b *inbox) pop() *Event {
	e := b.queue[0]
	b.queue[0], b.queue = nil, b.queue[1:]
	b.held.add(e.Message, -1)
	return e
}

func (b *inbox) shown(e *Event) {
	if e.outsideTasks.count > b.seen.count {
		b.seen = e.outsideTasks
	}
}

func (b *inbox) isCongested() bool {
	return b.outsideTasks.count-b.seen.count > maxEvents/2 || b.outsideTasks.size-b.seen.size > maxEventBytes/2
}
