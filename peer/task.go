package peer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

// A State is where a task stands.
type State string

// The states. The protocol spells cancelling with two l's and canceled with one.
const (
	Submitted     State = "submitted"
	Working       State = "working"
	InputRequired State = "input_required"
	Cancelling    State = "cancelling"
	Completed     State = "completed"
	Failed        State = "failed"
	Canceled      State = "canceled"
)

// transitions lists where each state may lead. Staying lets a task gain an artifact.
var transitions = map[State][]State{
	Submitted:     {Submitted, Working, Cancelling, Failed, Canceled},
	Working:       {Working, InputRequired, Cancelling, Completed, Failed, Canceled},
	InputRequired: {InputRequired, Working, Cancelling, Completed, Failed, Canceled},
	Cancelling:    {Cancelling, Completed, Failed, Canceled},
	Completed:     nil,
	Failed:        nil,
	Canceled:      nil,
}

// Final reports whether a task in this state has ended.
func (s State) Final() bool { return s == Completed || s == Failed || s == Canceled }

// A Task is work that one peer asked of another. Each keeps its own copy, and
// announces the changes that it makes.
type Task struct {
	ID        string
	Peer      string // empty until the task is sent
	ContextID string
	Inbound   bool // the peer asked it of us
	State     State
	Error     string // why it failed
	History   []Message
	Artifacts []Artifact
	Created   time.Time
	Updated   time.Time

	size  int
	moved *signal
}

// An Update changes a task.
type Update struct {
	TaskID   string
	Peer     string // needed only if two peers have a task of that ID
	State    State  // the present one by default
	Artifact *Artifact
	Error    string
	// MessageID is new by default. A peer applies the updates with one ID only once.
	MessageID string
}

func (u *Update) check() error {
	if _, known := transitions[u.State]; !known {
		return invalid("%.40q is not a task state", u.State)
	}
	if len(u.Error) > maxErrorLen {
		return fmt.Errorf("%w: an error has at most %d bytes", ErrTooLarge, maxErrorLen)
	}
	return cmp.Or(checkIDs(u.MessageID), u.Artifact.check())
}

// A taskTable holds the tasks of one peer.
type taskTable struct {
	byID  map[string]*Task
	order []*Task // oldest first
	open  int     // how many are not final
	size  int
}

func hasTask(id string) func(*remote) bool {
	return func(r *remote) bool { return r.tasks.byID[id] != nil }
}

// add stores a task, if the limits allow it.
func (tt *taskTable) add(t *Task) error {
	if !t.State.Final() && tt.open >= maxOpenTasks {
		return fmt.Errorf("%w: %d tasks with this peer are open", ErrLimit, maxOpenTasks)
	}
	size := 4*overhead + len(t.Error)
	for i := range t.History {
		size += t.History[i].size()
	}
	for i := range t.Artifacts {
		size += t.Artifacts[i].size()
	}
	t.size, t.moved = 0, new(signal)
	if err := tt.grow(t, size); err != nil {
		return err
	}
	if tt.byID == nil {
		tt.byID = map[string]*Task{}
	}
	tt.byID[t.ID], tt.order = t, append(tt.order, t)
	if !t.State.Final() {
		tt.open++
	}
	return nil
}

// grow charges size bytes to t, and forgets the oldest finished tasks if it must.
func (tt *taskTable) grow(t *Task, size int) error {
	for size > 0 && tt.size+size > maxTaskBytes {
		i := slices.IndexFunc(tt.order, func(t *Task) bool { return t.State.Final() })
		if i < 0 {
			return fmt.Errorf("%w: the open tasks with this peer hold %d MiB", ErrLimit, maxTaskBytes>>20)
		}
		tt.remove(i)
	}
	t.size += size
	tt.size += size
	return nil
}

func (tt *taskTable) remove(i int) {
	t := tt.order[i]
	delete(tt.byID, t.ID)
	t.moved.fire()
	tt.size -= t.size
	if !t.State.Final() {
		tt.open--
	}
	copy(tt.order[1:], tt.order[:i]) // only open tasks precede one that is forgotten, so this is short
	tt.order[0], tt.order = nil, tt.order[1:]
}

// record adds a message to its task, which it may start or resume. With an error, nothing has changed.
func (n *Node) record(r *remote, m Message, inbound bool) error {
	if m.TaskID == "" {
		return nil
	}
	t := r.tasks.byID[m.TaskID]
	switch {
	case t == nil:
		return n.startTask(r, m, inbound)
	case t.State.Final() && inbound == t.Inbound && (!inbound || r.Card.reliable):
		return t.errEnded() // nobody would work on it, and its sender can be told so
	case t.State.Final():
		return nil
	}
	if err := r.tasks.grow(t, m.size()); err != nil {
		return err
	}
	t.History, t.Updated = append(t.History, m), n.now()
	// The worker's own messages, such as its question, do not resume the task.
	if t.State == InputRequired && (inbound == t.Inbound || m.Role == RoleUser) {
		n.setTaskState(r, t, Working, "")
	}
	return nil
}

func (n *Node) startTask(r *remote, m Message, inbound bool) error {
	t := &Task{ID: m.TaskID, Peer: r.ID, ContextID: m.ContextID, Inbound: inbound, State: Submitted, History: []Message{m}, Created: n.now()}
	draft := n.local.tasks.byID[t.ID]
	sendsDraft := draft != nil && !inbound && r != n.local
	if sendsDraft {
		if draft.State != Submitted {
			return fmt.Errorf("%w: task %s is %s here, and cannot be sent", ErrTransition, t.ID, draft.State)
		}
		t.ContextID, t.Created, t.Artifacts = cmp.Or(t.ContextID, draft.ContextID), draft.Created, draft.Artifacts
	}
	if err := r.tasks.add(t); err != nil {
		return err
	}
	if sendsDraft {
		n.local.tasks.remove(slices.Index(n.local.tasks.order, draft))
	} else {
		n.stats.Tasks++
		n.setTaskState(r, t, Submitted, "")
	}
	if r != n.local {
		n.setTaskState(r, t, Working, "")
	}
	return nil
}

// applyUpdate changes a task of r. With an error, nothing has changed.
func (n *Node) applyUpdate(r *remote, u Update, inbound bool) error {
	t := r.tasks.byID[u.TaskID]
	if t == nil {
		return taskNotFound(u.TaskID)
	}
	u.State = cmp.Or(u.State, t.State)
	if err := u.check(); err != nil {
		return err
	}
	if u.State == t.State && u.Artifact == nil {
		return nil
	}
	if !slices.Contains(transitions[t.State], u.State) {
		return fmt.Errorf("%w: task %s is %s, and cannot become %s", ErrTransition, t.ID, t.State, u.State)
	}
	if byRequester := r != n.local && inbound == t.Inbound; byRequester {
		if u.Artifact != nil {
			return fmt.Errorf("%w: only the worker of task %s can add an artifact", ErrTransition, t.ID)
		}
		if u.State == Completed || u.State == InputRequired {
			return fmt.Errorf("%w: only the worker of task %s can set its state to %s", ErrTransition, t.ID, u.State)
		}
	}
	if u.Artifact != nil {
		if err := r.tasks.grow(t, u.Artifact.size()); err != nil {
			return err
		}
		t.Artifacts, t.Updated = append(t.Artifacts, *u.Artifact), n.now()
		n.emit(Event{Type: EventArtifact, Peer: r.ID, TaskID: t.ID, ContextID: t.ContextID, Artifact: u.Artifact})
	}
	if u.State != t.State {
		n.setTaskState(r, t, u.State, u.Error)
	}
	return nil
}

// setTaskState puts a task that is not final in a state that it may take.
func (n *Node) setTaskState(r *remote, t *Task, to State, why string) {
	t.State, t.Updated = to, n.now()
	e := Event{Type: EventStatus, Peer: r.ID, TaskID: t.ID, ContextID: t.ContextID, State: to}
	if to.Final() {
		// A task can always end, so its error is charged without a capacity check.
		t.Error, t.size, r.tasks.size = why, t.size+len(why), r.tasks.size+len(why)
		r.tasks.open--
	}
	if why != "" {
		e.Err = errors.New(why)
	}
	n.emit(e)
	t.moved.fire()
}

func (t *Task) snapshot() Task {
	c := *t
	c.size, c.moved = 0, nil
	c.History, c.Artifacts = slices.Clip(c.History), slices.Clip(c.Artifacts)
	return c
}

func (t *Task) startedBy(messageID string) bool {
	return len(t.History) > 0 && t.History[0].ID == messageID
}

func (t *Task) errEnded() error {
	return fmt.Errorf("%w: task %s is already %s", ErrTransition, t.ID, t.State)
}

func taskNotFound(id string) error { return fmt.Errorf("task %.60q %w", id, ErrNotFound) }
