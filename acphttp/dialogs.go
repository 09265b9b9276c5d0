package acphttp

import (
	"cmp"
	"encoding/json/v2"
	"errors"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// The API under /dialogs, which openapi.json describes.

const (
	defaultPageEntries = 100
	maxPageEntries     = 1000
	maxPageBytes       = 4 << 20
	maxSequence        = math.MaxInt64
)

var rejectUnknownMembers = json.RejectUnknownMembers(true)

// withDialog finds the dialog that the path names, by its ADID or by the name of its thread.
func withDialog(route func(*exchange, *acp.CallerDialog) error) func(*exchange) error {
	return func(x *exchange) error {
		name := x.r.PathValue("dialog")
		if id, err := acp.ParseADID(name); err == nil {
			return route(x, x.getDialog(id))
		}
		t, err := x.openThread(name)
		if err != nil {
			return err
		}
		return route(x, t.dialog)
	}
}

func (x *exchange) listDialogs() error {
	query := x.r.URL.Query()
	limit, err := x.getNumber("limit", 200)
	if err != nil {
		return err
	}
	archived := cmp.Or(query.Get("archived"), "false")
	if archived != "true" && archived != "false" {
		return newError(http.StatusBadRequest, "the parameter archived must be true or false, got %.40q", archived)
	}
	page, err := x.server.ListForCaller(x.ctx, x.caller, &acp.ListOptions{Archived: archived == "true", Limit: int(limit), Cursor: query.Get("cursor")})
	if err != nil {
		return err
	}
	response := struct {
		Dialogs []dialogJSON `json:"dialogs"`
		Next    string       `json:"next,omitzero"`
	}{Next: page.Next}
	for _, info := range page.Dialogs {
		response.Dialogs = append(response.Dialogs, newDialogJSON(info))
	}
	return x.writeJSON(http.StatusOK, response)
}

// deriveID returns the ID for a new dialog, which is random unless it has a name.
func (x *exchange) deriveID(name string) (acp.ADID, error) {
	if name == "" {
		return acp.NewADID(), nil
	}
	if _, err := acp.ParseADID(name); err == nil {
		return acp.ADID{}, newError(http.StatusBadRequest, "a name must not have the form of an ADID, got %q", name)
	}
	return x.caller.DeriveADID(name), checkName(name)
}

func (x *exchange) createDialog() error {
	var request struct {
		Name string `json:"name"`
	}
	if err := x.readJSON(&request, rejectUnknownMembers); err != nil {
		return err
	}
	id, err := x.deriveID(request.Name)
	if err != nil {
		return err
	}
	if request.Name == "" {
		return x.writeCreated(x.getDialog(id), x.getDialog(id).Create(x.ctx, x.opts.TTL))
	}
	t, err := x.openThread(request.Name)
	if err != nil {
		return err
	} else if t.exists() {
		return x.writeJSON(http.StatusOK, newDialogJSON(t.info))
	}
	return x.writeCreated(t.dialog, t.create())
}

// writeCreated responds with a new dialog, unless there is an error.
func (x *exchange) writeCreated(d *acp.CallerDialog, err error) error {
	if err != nil {
		return err
	}
	info, err := d.Info(x.ctx)
	if err != nil {
		return err
	}
	x.w.Header().Set("Location", x.getMountPath()+"/dialogs/"+d.ID().String())
	return x.writeJSON(http.StatusCreated, newDialogJSON(info))
}

func (x *exchange) writeDialog(d *acp.CallerDialog) error {
	info, err := d.Info(x.ctx)
	if err != nil {
		return err
	}
	return x.writeJSON(http.StatusOK, newDialogJSON(info))
}

func (x *exchange) updateDialog(d *acp.CallerDialog) error {
	var request struct {
		Title    *string           `json:"title"`
		Archived *bool             `json:"archived"`
		Values   map[string]string `json:"values"`
	}
	if err := x.readJSON(&request, rejectUnknownMembers); err != nil {
		return err
	}
	if slices.ContainsFunc(slices.Collect(maps.Keys(request.Values)), isReservedKey) {
		return newError(http.StatusBadRequest, "keys that start with %q are reserved", reservedKeyPrefix)
	}
	if err := d.UpdateMetadata(x.ctx, acp.MetadataUpdate{Title: request.Title, Archived: request.Archived, Values: request.Values}); err != nil {
		return err
	}
	return x.writeDialog(d)
}

func isReservedKey(key string) bool { return strings.HasPrefix(key, reservedKeyPrefix) }

// deleteDialog erases a dialog. If that is the current one of a thread, it erases the thread.
func (x *exchange) deleteDialog() error {
	name := x.r.PathValue("dialog")
	id, parseErr := acp.ParseADID(name)
	if parseErr == nil {
		info, err := x.getDialog(id).Info(x.ctx)
		if name = getName(info); err != nil || name == "" {
			return x.writeNoContent(x.getDialog(id).Delete(x.ctx))
		}
	}
	t, err := x.openThread(name)
	if err != nil {
		return err
	} else if parseErr == nil && t.dialog.ID() != id && t.root.ID() == id && t.exists() {
		return newError(http.StatusConflict, "the dialog records which fork has the name %q: delete that name, which erases both", name)
	} else if parseErr == nil && t.dialog.ID() != id {
		return x.writeNoContent(x.getDialog(id).Delete(x.ctx))
	}
	return x.deleteThread(t)
}

func (x *exchange) listEntries(d *acp.CallerDialog) error {
	after, afterErr := x.getNumber("after", maxSequence)
	before, beforeErr := x.getNumber("before", maxSequence)
	limit, limitErr := x.getNumber("limit", maxPageEntries)
	if err := cmp.Or(afterErr, beforeErr, limitErr); err != nil {
		return err
	}
	selected := acp.Range{From: after + 1, To: max(before, 1) - 1, Reverse: !x.r.URL.Query().Has("after")}
	var response struct {
		Entries []entryJSON `json:"entries"`
		HasMore bool        `json:"hasMore"`
	}
	size := 0
	for e, err := range d.History(x.ctx, selected) {
		if err != nil {
			return err
		}
		if before == 1 { // Range.To is 0, which means the tail
			break
		}
		if response.HasMore = uint64(len(response.Entries)) == cmp.Or(limit, defaultPageEntries) || size > maxPageBytes; response.HasMore {
			break
		}
		response.Entries, size = append(response.Entries, newEntryJSON(e)), size+len(e.Body)
		if err := x.history.grow(size); err != nil {
			return err
		}
	}
	if selected.Reverse {
		slices.Reverse(response.Entries)
	}
	return x.writeJSON(http.StatusOK, response)
}

func (x *exchange) listWaits(d *acp.CallerDialog) error {
	waits, err := d.Waits(x.ctx)
	if err != nil {
		return err
	}
	return x.writeJSON(http.StatusOK, map[string]any{"waits": newWaitsJSON(waits)})
}

type messageRequest struct {
	Text     *string    `json:"text"`
	Parts    chat.Parts `json:"parts"`
	Meta     bool       `json:"meta"`
	Wait     waitID     `json:"wait"`
	Question acp.Digest `json:"question"`
}

func (x *exchange) readMessage() (request messageRequest, err error) {
	switch x.getMediaType() {
	case jsonType:
		err = x.readJSON(&request, rejectUnknownMembers)
	case textType:
		var body []byte
		if body, err = x.readBody(); err == nil && !utf8.Valid(body) {
			err = newError(http.StatusBadRequest, "the text is not valid UTF-8")
		}
		request.Text = new(string(body))
	default:
		err = newError(http.StatusUnsupportedMediaType, "Content-Type must be %s or %s, got %.100q", jsonType, textType, x.r.Header.Get("Content-Type"))
	}
	if request.Text != nil {
		request.Parts = slices.Insert(request.Parts, 0, chat.Part(chat.Text{Text: *request.Text}))
	}
	return request, err
}

func (x *exchange) sendMessage() error {
	request, err := x.readMessage()
	if err != nil {
		return err
	}
	name := x.r.PathValue("dialog")
	var t *thread
	var d *acp.CallerDialog
	if id, parseErr := acp.ParseADID(name); parseErr == nil {
		d = x.getDialog(id)
	} else if t, err = x.openThread(name); err != nil {
		return err
	} else {
		d = t.dialog
	}
	content, uploads, err := x.joinParts(request.Parts, d)
	if err != nil {
		return err
	}
	content.Meta, content.Key = request.Meta, strings.Trim(x.r.Header.Get("Idempotency-Key"), `"`)
	if request.Wait.Run != 0 {
		content = content.Settling(request.Wait.Wait)
	} else if request.Question != (acp.Digest{}) {
		content = content.Answering(acp.Entry{Hash: request.Question})
	}
	var e acp.Entry
	if t != nil {
		e, err = t.send(content, uploads)
	} else {
		e, err = x.send(d, content, uploads)
	}
	if err != nil {
		return err
	}
	return x.writeSent(d, e)
}

// writeSent responds with a committed entry or, if the client asks for that, with its turn.
func (x *exchange) writeSent(d *acp.CallerDialog, e acp.Entry) error {
	accepted, _, _ := strings.Cut(x.r.Header.Get("Accept"), ",")
	switch accepted, _, _ = strings.Cut(accepted, ";"); {
	case e.Type == acp.Input && accepted == eventStreamType:
		return x.writeEvents(d, eventCursor{last: acp.Position{Seq: e.Seq - 1, Hash: e.Prev}}, e.Seq)
	case e.Type == acp.Input && accepted == textType:
		return x.streamRun(d, e.Seq, textType, func(stream *responseStream) renderer { return &textRenderer{stream: stream} })
	}
	return x.writeJSON(http.StatusCreated, newEntryJSON(e))
}

func (x *exchange) cancelTurn(d *acp.CallerDialog) error {
	var request struct {
		Input uint64 `json:"input"`
		Wait  waitID `json:"wait"`
	}
	switch err := x.readJSON(&request, rejectUnknownMembers); {
	case err != nil:
		return err
	case request.Input != 0 && request.Wait.Run != 0:
		return newError(http.StatusBadRequest, "the request may have input or wait, not both")
	case request.Input != 0:
		return x.writeNoContent(d.Cancel(x.ctx, request.Input))
	case request.Wait.Run != 0:
		cancel := acp.CancelRun(request.Wait.Wait)
		cancel.Key = "cancel-" + request.Wait.Entry.Hash.String()
		_, err := d.Append(x.ctx, cancel)
		return x.writeNoContent(err)
	}
	return x.writeNoContent(x.cancelRuns(d, lastRun))
}

func (x *exchange) retryRun(d *acp.CallerDialog) error {
	var request struct {
		Abort uint64 `json:"abort"`
	}
	if err := x.readJSON(&request, rejectUnknownMembers); err != nil {
		return err
	}
	var abort acp.Entry
	for e, err := range d.History(x.ctx, acp.Range{From: request.Abort, To: max(request.Abort, 1)}) {
		if abort = e; err != nil {
			return err
		}
	}
	if abort.Type != acp.Abort {
		return newError(http.StatusUnprocessableEntity, "abort must be the seq of an abort entry, got %d", request.Abort)
	}
	e, err := d.Append(x.ctx, newRetry(abort))
	if err != nil {
		return err
	}
	return x.writeSent(d, e)
}

func (x *exchange) forkDialog(d *acp.CallerDialog) error {
	var request struct {
		Through *uint64 `json:"through"`
		Name    string  `json:"name"`
	}
	if err := x.readJSON(&request, rejectUnknownMembers); err != nil {
		return err
	} else if request.Through == nil {
		return newError(http.StatusBadRequest, "the member through is missing")
	}
	id, err := x.deriveID(request.Name)
	if err != nil {
		return err
	}
	fork, err := d.Fork(x.ctx, id, *request.Through)
	if errors.Is(err, &acp.Error{Status: acp.StatusConflict}) {
		return newError(http.StatusConflict, "the name %q is in use", request.Name)
	} else if err != nil {
		return err
	}
	info, err := fork.Info(x.ctx)
	if err == nil && getName(info) != request.Name {
		err = x.setName(fork, request.Name, "")
	}
	return x.writeCreated(fork, err)
}
