package acpa2a

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/acp/acp"
)

// A taskIndex assigns a dialog's entries to tasks, and tracks their states. It keeps no content but open questions.
// A task is named by the Sequence of its first input. It is one run, or several that [acp.Turn.AskPrincipal] connects.
type taskIndex struct {
	tasks      map[uint64]*taskRecord
	bySeq      map[uint64]*taskRecord // of inputs and closing entries
	byQuestion map[string]*taskRecord // by the digest of a closing entry
	open       []uint64               // the inputs without a closing entry, in order
	last       acp.Position           // of the last entry that was added
}

type taskRecord struct {
	seq      uint64
	inputKey string // identifies the first input, whatever its Sequence
	state    a2a.TaskState
	time     time.Time  // of its last entry
	waits    []acp.Wait // that are open
	question *acp.Entry // of AskPrincipal, while it is open

	cancelInput uint64 // the answer that has cancelled it, or 0
}

func newTaskIndex() *taskIndex {
	return &taskIndex{tasks: map[uint64]*taskRecord{}, bySeq: map[uint64]*taskRecord{}, byQuestion: map[string]*taskRecord{}}
}

// addEntry returns the task that an entry belongs to, or nil.
func (x *taskIndex) addEntry(e acp.Entry) (task *taskRecord) {
	x.last = e.Position()
	switch {
	case e.Type == acp.Input:
		task = x.addInput(e)
	case e.Target != 0:
		task = x.addClosing(e)
	case e.Type == acp.Output:
		task = x.getRunningTask()
	case e.Type == acp.Meta:
		seq, _ := strconv.ParseUint(getParam(e.ContentType, paramCancel), 10, 64)
		if task = x.tasks[seq]; task == nil || task.question == nil {
			return nil
		}
		task.state, task.question = a2a.TaskStateCanceled, nil
	}
	if task != nil {
		task.time = e.Time().UTC().Truncate(time.Millisecond)
	}
	if running := x.getRunningTask(); running != nil && running.state == a2a.TaskStateSubmitted {
		running.state = a2a.TaskStateWorking
	}
	return task
}

// getRunningTask returns the task whose turn runs, or nil. Turns run one at a time, in order.
func (x *taskIndex) getRunningTask() *taskRecord {
	if len(x.open) == 0 {
		return nil
	}
	return x.bySeq[x.open[0]]
}

func (x *taskIndex) listOpenInputs(task *taskRecord) []uint64 {
	return slices.DeleteFunc(slices.Clone(x.open), func(input uint64) bool { return x.bySeq[input] != task })
}

func (x *taskIndex) addInput(e acp.Entry) *taskRecord {
	link := e.Link()
	task := x.bySeq[cmp.Or(link.Run, link.Seq)]
	if link.Kind == acp.LinkAnswer && link.Run == 0 {
		if task = x.byQuestion[getParam(e.ContentType, "acp-answers")]; task != nil && (task.state.Terminal() || !isStopped(task.state)) {
			task = nil
		}
	}
	switch {
	case task != nil && isExecutorWait(link.Wait) && getParam(e.ContentType, paramCancel) != "":
		task.state, task.waits, task.cancelInput = a2a.TaskStateCanceled, nil, e.Seq
	case task != nil:
		task.state, task.question = a2a.TaskStateWorking, nil
		task.waits = slices.DeleteFunc(task.waits, func(wait acp.Wait) bool { return wait.Name == link.Wait })
	case link.Run == 0 && link.Seq == 0: // or else its task began before the first indexed entry
		task = &taskRecord{seq: e.Seq, inputKey: cmp.Or(e.Key(), e.Cursor), state: a2a.TaskStateSubmitted}
		x.tasks[e.Seq] = task
	}
	x.open, x.bySeq[e.Seq] = append(x.open, e.Seq), task
	return task
}

func (x *taskIndex) addClosing(e acp.Entry) *taskRecord {
	x.open = slices.DeleteFunc(x.open, func(input uint64) bool { return input == e.Target })
	task, link := x.bySeq[e.Target], e.Link()
	if task != nil && task.cancelInput == e.Target {
		x.bySeq[e.Seq] = task // for its push notification
	}
	if task == nil || task.state.Terminal() || link.Kind == acp.LinkSharedReply && x.bySeq[link.Seq] == task {
		return nil
	}
	x.bySeq[e.Seq], task.waits = task, e.Waits()
	switch abort, isAbort := errors.AsType[*acp.AbortError](e.Err()); {
	case isAbort:
		task.state = getAbortState(abort)
	case link.Kind == acp.LinkWaiting:
		task.state, x.byQuestion[e.Hash.String()] = a2a.TaskStateWorking, task
		if questions := task.listQuestions(); len(questions) > 0 && strings.HasPrefix(questions[0].Name, authWaitPrefix) {
			task.state = a2a.TaskStateAuthRequired
		} else if len(questions) > 0 {
			task.state = a2a.TaskStateInputRequired
		}
	case e.IsQuestion():
		task.state, task.question, x.byQuestion[e.Hash.String()] = a2a.TaskStateInputRequired, &e, task
	default:
		task.state = a2a.TaskStateCompleted
	}
	return task
}

func getAbortState(abort *acp.AbortError) a2a.TaskState {
	switch {
	case errors.Is(abort, acp.ErrCancelled), strings.HasPrefix(abort.Reason, reasonCanceled):
		return a2a.TaskStateCanceled
	case strings.HasPrefix(abort.Reason, reasonRejected):
		return a2a.TaskStateRejected
	}
	return a2a.TaskStateFailed
}

// endTasks cancels the tasks that still wait, when their dialog is terminated.
func (x *taskIndex) endTasks() {
	for _, task := range x.tasks {
		if !task.state.Terminal() {
			task.state, task.waits, task.question = a2a.TaskStateCanceled, nil, nil
		}
	}
}

// listQuestions returns the open waits that are for the principal.
func (t *taskRecord) listQuestions() []acp.Wait {
	return slices.DeleteFunc(slices.Clone(t.waits), func(wait acp.Wait) bool { return wait.Question.ContentType == "" })
}
