package httpapi

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/acp/acp/peer"
)

func taskJSON(t peer.Task) object {
	history := []object{}
	for i := range t.History {
		history = append(history, messageJSON(&t.History[i]))
	}
	o := object{
		"id":         t.ID,
		"status":     t.State,
		"peer_id":    orNull(t.Peer),
		"context_id": orNull(t.ContextID),
		"from_peer":  t.Inbound,
		"created_at": formatTime(t.Created),
		"updated_at": formatTime(t.Updated),
		"artifacts":  t.Artifacts,
		"history":    history,
	}
	if len(t.History) > 0 {
		o["payload"], o["origin_message_id"] = object{"parts": t.History[0].Parts}, orNull(t.History[0].ID)
	}
	if t.Error != "" {
		o["error"] = t.Error
	}
	return o
}

func writeTask(w http.ResponseWriter, status int, t peer.Task) error {
	return writeJSON(w, status, object{"ok": true, "task_id": t.ID, "status": t.State, "task": taskJSON(t)})
}

func (a *api) listTasks(w http.ResponseWriter, r *http.Request) error {
	limit, err := parseNumber(r, "limit", 1000)
	offset, err2 := parseNumber(r, "offset", 0)
	if err := errors.Join(err, err2); err != nil {
		return err
	}
	query := r.URL.Query()
	differs := func(name, value string) bool { return query.Has(name) && query.Get(name) != value }
	tasks := slices.DeleteFunc(a.node.Tasks(), func(t peer.Task) bool {
		return differs("status", string(t.State)) || differs("peer_id", t.Peer) || differs("context_id", t.ContextID)
	})
	rest := tasks[min(int(offset), len(tasks)):]
	page := []object{}
	for _, t := range rest[:min(int(limit), len(rest))] {
		page = append(page, taskJSON(t))
	}
	return ok(w, object{"tasks": page, "count": len(page), "total": len(tasks), "has_more": len(page) < len(rest)})
}

func (a *api) createTask(w http.ResponseWriter, r *http.Request) error {
	var q struct {
		messageRequest
		Delegate bool           `json:"delegate"`
		Payload  jsontext.Value `json:"payload"`
	}
	body, err := q.read(w, r, &q)
	if err != nil {
		return err
	}
	if len(body) == 0 {
		return invalid("describe the task in a JSON body")
	}
	// The protocol leaves a task's shape open: what is no message is sent as data.
	m := q.message()
	var inner messageRequest
	if len(m.Parts) == 0 && json.Unmarshal(q.Payload, &inner) == nil {
		m.Parts = inner.message().Parts
	}
	if len(m.Parts) == 0 && len(q.Payload) > 0 {
		body = q.Payload
	}
	if len(m.Parts) == 0 {
		m.Parts = []peer.Part{peer.Data(body)}
	}
	var t peer.Task
	if q.Delegate {
		ctx, cancel := withTimeout(r, 0)
		defer cancel()
		t, err = a.node.StartTask(ctx, m)
	} else {
		t, err = a.node.CreateTask(m)
	}
	if err != nil {
		return err
	}
	return writeTask(w, http.StatusCreated, t)
}

// task serves /tasks/ID, /tasks/ID:ACTION and /tasks/ID/ACTION.
func (a *api) task(w http.ResponseWriter, r *http.Request) error {
	id, action := r.PathValue("task"), r.PathValue("action")
	for _, name := range []string{"update", "continue", "cancel", "wait", "subscribe"} {
		if rest, found := strings.CutSuffix(id, ":"+name); found && action == "" {
			id, action = rest, name
		}
	}
	var q struct {
		messageRequest
		Status   peer.State     `json:"status"`
		Artifact *peer.Artifact `json:"artifact"`
		Error    string         `json:"error"`
	}
	if _, err := q.read(w, r, &q); err != nil {
		return err
	}
	_, latest := a.node.KeptEvents()
	t, err := a.node.Task(q.PeerID, id)
	if err != nil {
		return err
	}
	ctx, cancel := withTimeout(r, 0)
	defer cancel()
	update := peer.Update{TaskID: t.ID, Peer: t.Peer}
	switch r.Method + " " + action {
	case "GET ":
		return ok(w, taskJSON(t))
	case "GET wait":
		return a.waitTask(w, r, t)
	case "GET subscribe":
		return a.subscribe(w, r, t, latest)
	case "POST continue":
		q.PeerID, q.TaskID = t.Peer, t.ID
		t, err = a.node.ContinueTask(ctx, q.message())
	case "POST update":
		if q.Status == "" && q.Artifact == nil {
			return invalid("an update needs a status or an artifact")
		}
		update.State, update.Artifact, update.Error = q.Status, q.Artifact, q.Error
		t, err = a.node.UpdateTask(ctx, update)
	case "POST cancel":
		update.State = peer.Canceled
		t, err = a.node.UpdateTask(ctx, update)
	case "DELETE ":
		if t.State.Final() {
			return fmt.Errorf("%w: task %s is %s", peer.ErrTransition, t.ID, t.State)
		}
		update.State, update.Error = peer.Failed, "deleted"
		t, err = a.node.UpdateTask(ctx, update)
	default:
		return noRoute(w, r)
	}
	if err != nil {
		return err
	}
	return writeTask(w, http.StatusOK, t)
}

func (a *api) waitTask(w http.ResponseWriter, r *http.Request, t peer.Task) error {
	seconds, err := parseNumber(r, "timeout", defaultTimeout.Seconds())
	if err != nil {
		return err
	}
	ctx, cancel := withTimeout(r, max(seconds, time.Millisecond.Seconds()))
	defer cancel()
	waited := !t.State.Final()
	t, err = a.node.WaitTask(ctx, t.Peer, t.ID, peer.State(r.URL.Query().Get("or")))
	if errors.Is(err, context.DeadlineExceeded) {
		return writeJSON(w, http.StatusAccepted, object{"task": taskJSON(t), "waited": true, "timeout": true})
	} else if err != nil {
		return err
	}
	return ok(w, object{"task": taskJSON(t), "waited": waited})
}
