package bridge

import (
	"cmp"
	"encoding/json/v2"
	"errors"
	"slices"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/peer"
)

// The bridge keeps its own records in the dialog, as meta entries of these types.
const (
	headerType    = "application/acp-peer-task+json"
	deliveredType = "application/acp-peer-told+json"
)

// A header is the first entry, and says whose task the dialog is.
type header struct {
	Peer    string `json:"peer"`
	Task    string `json:"task"`
	Context string `json:"context,omitzero"`
	First   string `json:"first"` // the ID of its first message, which may be too long for a key
}

// A progress says that the peer has the entries up to Seq, and the state in which they left the task.
type progress struct {
	Seq   uint64     `json:"seq,omitzero"`
	State peer.State `json:"state"`
	Error string     `json:"error,omitzero"`
}

func newMetaContent(contentType string, v any) acp.Content {
	body, _ := json.Marshal(v) // its strings came from JSON
	return acp.Content{ContentType: contentType, Body: body, Meta: true}
}

// restore gives the node the stored tasks in the state last delivered to their peers,
// and continues with those that are open.
func (b *Bridge) restore() error {
	var dialogs []acp.DialogInfo
	for info, err := range acp.Dialogs(b.ctx, b.store) {
		if errors.Is(err, acp.ErrDamaged) {
			b.log.Error("a stored task is damaged", "error", err)
		} else if err != nil {
			return err
		} else {
			dialogs = append(dialogs, info)
		}
	}
	// If there are more than the node keeps, it keeps the last.
	slices.SortFunc(dialogs, func(x, y acp.DialogInfo) int { return x.Created.Compare(y.Created) })
	for _, info := range dialogs {
		if err := b.restoreTask(info); err != nil && !errors.Is(err, acp.ErrNotFound) {
			b.log.Error("cannot take up a stored task", "dialog", info.ID, "error", err)
		}
	}
	return nil
}

func (b *Bridge) restoreTask(info acp.DialogInfo) error {
	s := stored{task: peer.Task{Inbound: true, State: peer.Working, Created: info.Created, Updated: info.Updated}}
	for e, err := range acp.History(b.ctx, b.store, info.ID, acp.Range{}) {
		if err == nil && e.Author == info.Principal {
			err = s.readOwn(e)
		} else if e.Type == acp.Output || e.Type == acp.Abort {
			s.undelivered = append(s.undelivered, e)
		}
		if err != nil {
			return err
		}
	}
	if s.Task == "" || s.lastInput.Seq == 0 {
		return nil // its message was never acknowledged, and will come again
	}
	s.task.ID, s.task.Peer, s.task.ContextID, s.task.History[0].ID = s.Task, s.Peer, s.Context, s.First
	if err := b.node.RestoreTask(s.task); err != nil || info.Terminated && s.task.State.Final() {
		return err
	}
	t := b.newTask(s.header)
	t.lastInput = s.lastInput
	if s.task.State == peer.InputRequired {
		t.question = s.question
		t.timer.Reset(time.Until(s.question.Time().Add(peerTimeout)))
	}
	err := t.connect(info.Principal)
	if err == nil {
		t.dialog, err = t.client.Resume(b.ctx, address, info.ID)
	}
	if s.task.State.Final() {
		err = errEnded
	}
	if err != nil {
		t.cancel(err)
	}
	b.start(t, s.deliveredSeq)
	return nil
}

// stored is what has been read of a dialog.
type stored struct {
	header
	task                peer.Task
	lastInput, question acp.Entry
	deliveredSeq        uint64
	undelivered         []acp.Entry
}

// readOwn takes in an entry that the bridge wrote.
func (s *stored) readOwn(e acp.Entry) error {
	switch {
	case e.Type == acp.Input:
		m := peer.Message{ID: messageID(e.Key()), Peer: s.Peer, TaskID: s.Task, ContextID: s.Context, Role: peer.RoleUser, Parts: partsOf(e)}
		s.task.History, s.lastInput = append(s.task.History, m), e
		if s.task.State == peer.InputRequired {
			s.task.State = peer.Working
		}
	case e.ContentType == headerType:
		return json.Unmarshal(e.Body, &s.header)
	case e.ContentType == deliveredType:
		var p progress
		if err := json.Unmarshal(e.Body, &p); err != nil {
			return err
		}
		for s.deliveredSeq = max(s.deliveredSeq, p.Seq); len(s.undelivered) > 0 && s.undelivered[0].Seq <= s.deliveredSeq; s.undelivered = s.undelivered[1:] {
			s.task.Artifacts = append(s.task.Artifacts, artifactsOf(s.undelivered[0])...)
			if s.undelivered[0].IsQuestion() {
				s.question = s.undelivered[0]
			}
		}
		// The answer to a question may be stored before the note that it was asked.
		if p.State != peer.InputRequired || s.question.Target == s.lastInput.Seq {
			s.task.State, s.task.Error = p.State, cmp.Or(p.Error, s.task.Error)
		}
	}
	return nil
}
