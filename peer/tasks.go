package peer

import (
	"cmp"
	"context"
	"fmt"
	"slices"
)

// TaskIDFor returns the ID that a task gets by default when the message with
// messageID starts it, so that starting a task is as safe to repeat as sending.
// For an empty messageID it returns a new ID.
func TaskIDFor(messageID string) string {
	if messageID == "" {
		return newID("task_")
	}
	return derivedID("task_", messageID)
}

// StartTask sends m as the first message of a task.
func (n *Node) StartTask(ctx context.Context, m Message) (Task, error) {
	m.TaskID = cmp.Or(m.TaskID, TaskIDFor(m.ID))
	return n.sendToTask(ctx, m, func(t *Task) error {
		if t != nil {
			return invalid("task %s exists", t.ID)
		}
		return nil
	})
}

// ContinueTask sends m as the input that its task requires.
func (n *Node) ContinueTask(ctx context.Context, m Message) (Task, error) {
	t, err := n.Task(m.Peer, m.TaskID)
	if err != nil {
		return Task{}, err
	}
	if t.Peer == "" {
		return Task{}, invalid("task %s has not been sent to a peer", t.ID)
	}
	m.Peer, m.Role = t.Peer, RoleUser
	resumed, err := n.prepare(&frame{Type: frameUpdate, MessageID: newID("msg_"), TaskID: t.ID, Status: Working})
	if err != nil {
		return Task{}, err
	}
	return n.sendToTask(ctx, m, func(t *Task) error {
		if t == nil || t.State != InputRequired {
			return fmt.Errorf("%w: task %s does not require input", ErrTransition, m.TaskID)
		}
		// Our own nodes resume on the message alone. Others have to be told.
		if r := n.remotes[t.Peer]; !r.Card.reliable {
			r.enqueue(resumed)
		}
		return nil
	})
}

func (n *Node) sendToTask(ctx context.Context, m Message, allow func(*Task) error) (Task, error) {
	m.WantsReply = false
	sent, err := n.send(ctx, m, func(r *remote) (func(), error) { return func() {}, allow(r.tasks.byID[m.TaskID]) })
	if err != nil {
		return Task{}, err
	}
	return n.Task(sent.Peer, sent.TaskID)
}

// CreateTask files a submitted task that no peer knows of. To hand it to one,
// send a message with its ID.
func (n *Node) CreateTask(m Message) (Task, error) {
	m.Peer, m.Role, m.TaskID = "", cmp.Or(m.Role, RoleUser), cmp.Or(m.TaskID, newID("task_"))
	if err := m.check(); err != nil {
		return Task{}, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if r, err := n.findPeer("", hasTask(m.TaskID)); r != nil || err != nil || hasTask(m.TaskID)(n.local) {
		return Task{}, invalid("task %s exists", m.TaskID)
	}
	if err := n.startTask(n.local, m, false); err != nil {
		return Task{}, err
	}
	return n.local.tasks.byID[m.TaskID].snapshot(), nil
}

// UpdateTask changes a task and announces that to its peer. If the peer is
// away, the announcement waits for that peer alone. The side that requested
// the task may cancel, fail or resume it; only the worker may report a result.
func (n *Node) UpdateTask(ctx context.Context, u Update) (Task, error) {
	t, err := n.Task(u.Peer, u.TaskID)
	if err != nil {
		return Task{}, err
	}
	u.State, u.MessageID = cmp.Or(u.State, t.State), cmp.Or(u.MessageID, newID("msg_"))
	if err := u.check(); err != nil {
		return Task{}, err
	}
	out, err := n.prepare(&frame{Type: frameUpdate, MessageID: u.MessageID, TaskID: u.TaskID, Status: u.State, Artifact: u.Artifact, Error: u.Error})
	if err != nil {
		return Task{}, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	r, _, err := n.findTask(t.Peer, t.ID)
	if err == nil && r != n.local {
		err = n.awaitCapacity(ctx, r, out, false)
	}
	if err == nil {
		err = n.applyUpdate(r, u, false)
	}
	if err != nil {
		return Task{}, err
	}
	if r != n.local {
		r.enqueue(out)
	}
	return r.tasks.byID[t.ID].snapshot(), nil
}

// WaitTask returns the task once it is final or in one of the states given. If
// ctx ends first, it returns the task as it stands, with the error.
func (n *Node) WaitTask(ctx context.Context, peer, id string, or ...State) (Task, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for {
		_, t, err := n.findTask(peer, id)
		if err != nil {
			return Task{}, err
		}
		if t.State.Final() || slices.Contains(or, t.State) {
			return t.snapshot(), nil
		}
		if err := n.wait(ctx, t.moved); err != nil || t.State.Final() {
			return t.snapshot(), err
		}
	}
}

// Task returns a task. The peer may be empty unless two have a task of that id.
func (n *Node) Task(peer, id string) (Task, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	_, t, err := n.findTask(peer, id)
	if err != nil {
		return Task{}, err
	}
	return t.snapshot(), nil
}

// Tasks returns all the tasks that are kept, the oldest first.
func (n *Node) Tasks() []Task {
	var tasks []Task
	collect := func(r *remote) {
		for _, t := range r.tasks.order {
			tasks = append(tasks, t.snapshot())
		}
	}
	n.mu.Lock()
	collect(n.local)
	for _, r := range n.remotes {
		collect(r)
	}
	n.mu.Unlock()
	slices.SortStableFunc(tasks, func(a, b Task) int { return a.Created.Compare(b.Created) })
	return tasks
}

// RestoreTask puts back a task that the caller kept from an earlier run, unless
// the node has it. Nothing is announced, and its messages count as received.
func (n *Node) RestoreTask(t Task) error {
	if _, known := transitions[t.State]; !known || t.ID == "" || t.Peer == "" {
		return invalid("a task to restore needs an ID, a peer and a state")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	r, err := n.remote(t.Peer)
	if err != nil || hasTask(t.ID)(r) {
		return err
	}
	t = t.snapshot()
	if err := r.tasks.add(&t); err != nil {
		return err
	}
	for _, m := range t.History {
		if _, seen := r.seen.get(m.ID); !seen && m.ID != "" {
			r.seen.put(m.ID, idRecord{task: hashID(t.ID)}, n.now())
		}
	}
	return nil
}

func (n *Node) findTask(peer, id string) (*remote, *Task, error) {
	r := n.local
	// A task of our own comes first, so that no peer can shadow it.
	if peer != "" || !hasTask(id)(r) {
		var err error
		if r, err = n.findPeer(peer, hasTask(id)); err != nil {
			return nil, nil, err
		}
	}
	if r == nil || !hasTask(id)(r) {
		return nil, nil, taskNotFound(id)
	}
	return r, r.tasks.byID[id], nil
}
