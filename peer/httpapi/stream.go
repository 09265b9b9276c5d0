package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp/peer"
)

const keepAlive = 15 * time.Second

func (a *api) stream(w http.ResponseWriter, r *http.Request) error {
	_, latest := a.node.KeptEvents()
	after, _, err := a.resumePoint(r, latest)
	if err == nil {
		a.follow(r.Context(), newSSE(w), after, func(peer.Event) (show, more bool) { return true, true })
	}
	return err
}

// resumePoint returns the event after which the client asks to continue, or else fallback.
func (a *api) resumePoint(r *http.Request, fallback uint64) (after uint64, resumes bool, _ error) {
	from := cmp.Or(r.Header.Get("Last-Event-ID"), r.URL.Query().Get("since"))
	if from == "" {
		return fallback, false, nil
	}
	// An event's id names the run too, since the numbers start again after a restart.
	seq, run, hasRun := strings.Cut(from, "@")
	after, err := strconv.ParseUint(seq, 10, 64)
	switch oldest, latest := a.node.KeptEvents(); {
	case err != nil:
		return 0, false, invalid("resume from an event's seq or id, not %.60q", from)
	case hasRun && run != a.node.Session():
		return 0, false, fmt.Errorf("%w: the node has restarted; go on with since=0", peer.ErrEventsLost)
	case after < oldest || after > latest:
		return 0, false, fmt.Errorf("%w: since must be from %d to %d", peer.ErrEventsLost, oldest, latest)
	}
	return after, true, nil
}

// subscribe streams the events of a task until it ends. Unless the client
// resumes, it starts with t, which is no older than the event asOf.
func (a *api) subscribe(w http.ResponseWriter, r *http.Request, t peer.Task, asOf uint64) error {
	after, resumes, err := a.resumePoint(r, asOf)
	if err != nil {
		return err
	}
	out := newSSE(w)
	if !resumes {
		present := peer.Event{Seq: after, Time: t.Updated, Type: peer.EventStatus, Peer: t.Peer, TaskID: t.ID, ContextID: t.ContextID, State: t.State}
		if t.Error != "" {
			present.Err = errors.New(t.Error)
		}
		a.writeEvent(out, present)
	}
	_, latest := a.node.KeptEvents()
	if t.State.Final() && (!resumes || after == latest) {
		_ = out.flush()
		return nil
	}
	a.follow(r.Context(), out, after, func(e peer.Event) (show, more bool) {
		show = e.TaskID == t.ID && (e.Peer == t.Peer || t.Peer == "")
		ended := show && e.State.Final() || t.State.Final() && e.Seq >= latest
		return show, !ended
	})
	return nil
}

// follow writes events until ctx ends, the client stalls, or filter ends the stream.
func (a *api) follow(ctx context.Context, out *sse, after uint64, filter func(peer.Event) (show, more bool)) {
	for more := true; more && ctx.Err() == nil; {
		out.WriteString(": keepalive\n\n")
		if out.flush() != nil {
			return
		}
		period, cancel := context.WithTimeout(ctx, keepAlive)
		for e, err := range a.node.Events(period, after) {
			if err != nil {
				if more = period.Err() != nil; !more {
					_, body := errorBody(err)
					body["type"] = "error"
					out.event("", "acp.error", body)
				}
				break
			}
			var show bool
			if show, more = filter(e); show {
				a.writeEvent(out, e)
			}
			// Events that are already waiting go out in the same write.
			after = e.Seq
			if _, latest := a.node.KeptEvents(); after == latest || out.Len() > 32<<10 {
				more = out.flush() == nil && more
			}
			if !more {
				break
			}
		}
		cancel()
	}
	_ = out.flush()
}

func (a *api) writeEvent(out *sse, e peer.Event) {
	o, name := object{}, ""
	kind := string(e.Type)
	switch e.Type {
	case peer.EventMessage:
		o = messageJSON(e.Message)
	case peer.EventStatus:
		name, o["task_id"], o["state"] = "acp.task.status", e.TaskID, e.State
	case peer.EventArtifact:
		name, o["task_id"], o["artifact"] = "acp.task.artifact", e.TaskID, e.Artifact
	case peer.EventDelivered, peer.EventRead:
		kind, o["event"], o["message_id"] = "receipt", e.Type, e.MessageID
	case peer.EventConnected, peer.EventDisconnected:
		kind, o["event"] = "peer", e.Type
	case peer.EventError:
		o["error_code"], o["failed_message_id"] = peer.Code(e.Err), orNull(e.MessageID)
	}
	if e.Err != nil {
		o["error"] = e.Err.Error()
	}
	if e.ContextID != "" {
		o["context_id"] = e.ContextID
	}
	o["type"], o["seq"], o["ts"], o["peer_id"] = kind, e.Seq, formatTime(e.Time), orNull(e.Peer)
	out.event(strconv.FormatUint(e.Seq, 10)+"@"+a.node.Session(), name, o)
}

// An sse gathers server-sent events until it is flushed.
type sse struct {
	bytes.Buffer
	w       http.ResponseWriter
	control *http.ResponseController
}

func newSSE(w http.ResponseWriter) *sse {
	w.Header().Set("Content-Type", "text/event-stream")
	return &sse{w: w, control: http.NewResponseController(w)}
}

func (s *sse) event(id, name string, data object) {
	if id != "" {
		s.WriteString("id: " + id + "\n")
	}
	if name != "" {
		s.WriteString("event: " + name + "\n")
	}
	s.WriteString("data: ")
	_ = json.MarshalWrite(s, data, encoding) // all of it was parsed from JSON or written as JSON before
	s.WriteString("\n\n")
}

func (s *sse) flush() error {
	_ = s.control.SetWriteDeadline(time.Now().Add(ioTimeout))
	if _, err := s.WriteTo(s.w); err != nil {
		return err
	}
	return s.control.Flush()
}
