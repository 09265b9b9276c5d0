package bridge

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/peer"
)

// Reasons why the work on a task stops.
var (
	errEnded     = errors.New("the task has ended")
	errAbandoned = errors.New("the peer did not come back for the task")
)

// A task joins a node's task to its dialog. It has a client of its own, so that
// the replica, which is in memory, goes when the task ends.
type task struct {
	header
	bridge   *Bridge
	client   *acp.Client
	dialog   *acp.Dialog // nil if it could not be had
	ctx      context.Context
	cancel   context.CancelCauseFunc
	finished sync.Once

	mu        sync.Mutex // never held while waiting for the peer
	lastInput acp.Entry
	question  acp.Entry // that stands
	asked     string    // the ID of the update that carries the question
	answering bool      // the next input answers the question
	closing   bool      // the agent has ended the task
	timer     *time.Timer
}

func (b *Bridge) newTask(h header) *task {
	t := &task{header: h, bridge: b}
	t.ctx, t.cancel = context.WithCancelCause(b.ctx)
	t.timer = time.AfterFunc(peerTimeout, func() { t.cancel(errAbandoned) })
	t.timer.Stop()
	return t
}

func (t *task) connect(principal acp.Identity) (err error) {
	t.client, err = acp.NewClient(t.bridge.pipes.as(principal), &acp.ClientOptions{Store: acp.NewMemoryStore()})
	return err
}

// input stores a message.
func (t *task) input(m *peer.Message) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing || t.ctx.Err() != nil {
		return
	}
	content := contentOf(m)
	if t.answering {
		content = content.Answering(t.question)
	}
	ctx, cancel := context.WithTimeout(t.ctx, storeTimeout)
	defer cancel()
	e, err := t.dialog.Append(ctx, content)
	if err != nil {
		t.cancel(err)
	} else if e.Seq > t.lastInput.Seq {
		t.lastInput, t.question, t.answering = e, acp.Entry{}, false
		t.timer.Stop()
	}
}

// resumed notes that the peer has taken the task out of input_required. Its
// message answers the question, unless the two crossed on the wire.
func (t *task) resumed() {
	now, cancel := context.WithCancel(t.ctx)
	cancel()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.answering = t.question.Seq != 0 && t.bridge.node.WaitSettled(now, t.Peer, t.asked) == nil
}

// watch stops the work if anyone but the agent ends the task.
func (t *task) watch() {
	_, err := t.bridge.node.WaitTask(t.ctx, t.Peer, t.Task, peer.Cancelling)
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil && !t.closing {
		t.cancel(errEnded)
	}
}

func (t *task) run(deliveredSeq uint64) {
	defer func() {
		t.cancel(errEnded)
		t.timer.Stop()
		if t.client != nil {
			t.client.Close()
		}
	}()
	var err error
	if t.ctx.Err() == nil {
		err = t.follow(deliveredSeq)
	}
	if t.ctx.Err() != nil {
		err = context.Cause(t.ctx)
	}
	switch {
	case t.bridge.ctx.Err() != nil, errors.Is(err, peer.ErrClosed), errors.Is(err, peer.ErrNotConnected), errors.Is(err, peer.ErrNotFound):
		return // the next start takes it up
	case err != nil:
		t.failTask(err)
	}
	t.finish()
}

// follow announces the agent's entries, and notes each in the dialog once the
// peer has it. It returns nil when the peer has the last.
func (t *task) follow(deliveredSeq uint64) error {
	for event, err := range t.dialog.Events(t.ctx, deliveredSeq) {
		if err != nil {
			return err
		}
		e, ok := event.(acp.Entry)
		if !ok || e.Type != acp.Output && e.Type != acp.Abort {
			continue
		}
		updates := t.updatesFor(e)
		for _, u := range updates {
			if _, err := t.bridge.node.UpdateTask(t.ctx, u); err != nil {
				return err
			}
		}
		last := updates[len(updates)-1]
		if err := t.bridge.node.WaitSettled(t.ctx, t.Peer, last.MessageID); err != nil {
			return err
		}
		if _, err := t.dialog.Send(t.ctx, newMetaContent(deliveredType, progress{Seq: e.Seq, State: last.State})); err != nil || last.State.Final() {
			return err
		}
	}
	return errors.New("the agent ended the dialog")
}

// updatesFor returns the updates for an entry, at least one. Their IDs depend
// on the entry alone, so the peer drops those that a restart repeats.
func (t *task) updatesFor(e acp.Entry) []peer.Update {
	var updates []peer.Update
	for _, a := range artifactsOf(e) {
		updates = append(updates, peer.Update{Artifact: &a, State: peer.Working})
	}
	if len(updates) == 0 {
		updates = []peer.Update{{State: peer.Working}}
	}
	last := &updates[len(updates)-1]
	t.mu.Lock()
	defer t.mu.Unlock()
	switch abort, aborted := errors.AsType[*acp.AbortError](e.Err()); {
	case aborted:
		last.State, last.Error = peer.Failed, truncateReason(abort.Reason)
	case e.Target != t.lastInput.Seq: // it closes no turn, or another input waits
	case e.IsQuestion():
		last.State = peer.InputRequired
		t.question, t.asked = e, updateID(e, len(updates)-1)
	default:
		last.State = peer.Completed
	}
	t.closing = last.State.Final()
	if last.State != peer.Working {
		t.timer.Reset(time.Until(e.Time().Add(peerTimeout)))
	} else if t.question.Seq != 0 { // it comes while the question stands
		for i := range updates {
			updates[i].State = peer.InputRequired
		}
	}
	for i := range updates {
		updates[i].Peer, updates[i].TaskID, updates[i].MessageID = t.Peer, t.Task, updateID(e, i)
	}
	return updates
}

func updateID(e acp.Entry, i int) string { return fmt.Sprintf("msg_%x_%d", e.Hash[:12], i) }

// failTask ends the node's task, if it is open, and waits for the peer to acknowledge that.
func (t *task) failTask(cause error) {
	node := t.bridge.node
	present, err := node.Task(t.Peer, t.Task)
	if err != nil || present.State.Final() {
		return
	}
	u := peer.Update{Peer: t.Peer, TaskID: t.Task, State: peer.Canceled, MessageID: "msg_" + acp.NewADID().String()}
	if present.State != peer.Cancelling {
		t.bridge.log.Warn("a task failed", "peer", t.Peer, "task", t.Task, "error", cause)
		u.State, u.Error = peer.Failed, reasonFor(cause)
	}
	ctx, cancel := context.WithTimeout(t.bridge.ctx, storeTimeout)
	defer cancel()
	if _, err := node.UpdateTask(ctx, u); err == nil {
		_ = node.WaitSettled(ctx, t.Peer, u.MessageID) // if the peer is away, the update stays queued
	}
}

// reasonFor says why a task failed, without the internals of this machine.
func reasonFor(cause error) string {
	if refusal, ok := errors.AsType[*acp.Error](cause); ok && refusal.Status < 500 {
		return truncateReason(refusal.Reason)
	}
	if errors.Is(cause, errAbandoned) || errors.Is(cause, peer.ErrLimit) || errors.Is(cause, peer.ErrInvalid) {
		return truncateReason(cause.Error())
	}
	return "the agent could not go on with the task"
}

func truncateReason(reason string) string {
	return strings.ToValidUTF8(reason[:min(len(reason), 1024)], "")
}

// finish notes how the node's task ended, and ends the dialog with any turn in it.
func (t *task) finish() {
	t.finished.Do(func() {
		ended, err := t.bridge.node.Task(t.Peer, t.Task)
		if t.dialog == nil || err != nil || !ended.State.Final() {
			return
		}
		ctx, cancel := context.WithTimeout(t.bridge.ctx, storeTimeout)
		defer cancel()
		if _, err = t.dialog.Send(ctx, newMetaContent(deliveredType, progress{State: ended.State, Error: ended.Error})); err == nil {
			err = t.dialog.Terminate(ctx, "the task is "+string(ended.State))
		}
		if err != nil && !errors.Is(err, acp.ErrTerminated) && t.bridge.ctx.Err() == nil {
			t.bridge.log.Warn("cannot end the dialog of a task", "dialog", t.dialog.ID(), "error", err)
		}
	})
}
