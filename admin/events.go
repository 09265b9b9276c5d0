package admin

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/acp/acp"
)

const (
	maxStreams = 256
	// streamLifetime makes a browser connect again, and so authenticate again, within a proxy's usual idle timeout.
	streamLifetime = 50 * time.Second
)

// A progressEvent is the next part of a text that the agent is writing.
type progressEvent struct {
	Cursor string `json:"cursor"`
	Text   string `json:"text"`
}

// serveEvents streams the text that the agent is writing, and tells the page when to refresh.
func (h *Handler) serveEvents(r *request) error {
	id, err := parseDialogID(r)
	if err != nil {
		return err
	}
	if !h.streams.TryAcquire(1) {
		return newError(http.StatusTooManyRequests, "the admin pages may have %d live streams", maxStreams)
	}
	defer h.streams.Release(1)
	ctx, cancel := context.WithTimeout(r.Context(), streamLifetime)
	defer cancel()
	defer context.AfterFunc(h.ctx, cancel)()
	info, err := acp.Inspect(ctx, h.server.Store(), id)
	if err != nil {
		return err
	}

	r.response.Header().Set("Content-Type", "text/event-stream")
	r.response.Header().Set("X-Accel-Buffering", "no")
	controller := http.NewResponseController(r.response)
	_ = controller.SetWriteDeadline(time.Now().Add(streamLifetime + acp.T1)) // a wrapped writer may have no deadlines
	send := func(name string, value any) {
		data, _ := json.Marshal(value, jsontext.AllowInvalidUTF8(true)) // strings always encode
		if _, err := fmt.Fprintf(r.response, "retry: 1000\nevent: %s\ndata: %s\n\n", name, data); err != nil || controller.Flush() != nil {
			cancel()
		}
	}
	send("change", "")
	for event, err := range h.server.Dialog(id).EventsAfter(ctx, info.Tail) {
		if err != nil {
			break // the browser connects again, and its next refresh shows the error
		}
		switch event := event.(type) {
		case acp.Progress:
			if strings.HasPrefix(event.ContentType, "text/") && event.Offset < maxShownBytes {
				send("progress", progressEvent{event.Cursor, string(event.Data[:min(len(event.Data), maxShownBytes)])})
			}
		case acp.Entry:
			send("change", event.Cursor)
		case acp.Discard:
			send("change", event.Cursor)
		default:
			send("change", "")
		}
	}
	return nil
}
