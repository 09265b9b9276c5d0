package admin

import (
	"cmp"
	"log/slog"
	"net/http"
	"strconv"
	"strings"

	"github.com/acp/acp"
)

// logAction records what an operator has done, or has tried to do.
func (h *Handler) logAction(r *request, action string, err error, attrs ...any) {
	level, attrs := slog.LevelInfo, append([]any{"operator", r.operator, "action", action, "remote", r.RemoteAddr}, attrs...)
	if err != nil {
		level, attrs = slog.LevelWarn, append(attrs, "error", err)
	}
	h.opts.Logger.Log(r.Context(), level, "operator action", attrs...)
}

// parseSequence reads a parameter, which is 0 if it is absent.
func parseSequence(name, text string) (uint64, error) {
	seq, err := strconv.ParseUint(cmp.Or(text, "0"), 10, 53)
	if err != nil {
		return 0, newError(http.StatusBadRequest, "%s must be a Sequence, got %q", name, text)
	}
	return seq, nil
}

func (h *Handler) serveAction(r *request) error {
	badForm := parseForm(r)
	id, badID := parseDialogID(r)
	input, badInput := parseSequence("input", r.PostForm.Get("input"))
	if err := cmp.Or(badForm, badID, badInput); err != nil {
		return err
	}
	action := r.PathValue("action")
	err := h.applyAction(r, action, id, input)
	h.logAction(r, action, err, "dialog", id, "input", input)
	if err != nil {
		return err
	}
	h.counts.invalidate()
	if r.acceptsJSON() {
		return h.writePage(r, http.StatusOK, "", page{Data: struct{}{}})
	}
	next := h.formatDialogPath(id) + "#latest"
	switch action {
	case "delete":
		next = h.opts.Prefix + "/dialogs"
	case "dismiss":
		next = h.opts.Prefix + "/turns/failed"
	}
	http.Redirect(r.response, r.Request, next, http.StatusSeeOther)
	return nil
}

func (h *Handler) applyAction(r *request, action string, id acp.ADID, input uint64) (err error) {
	ctx, dialog := r.Context(), h.server.DialogForOperator(r.operator, id)
	if input == 0 && (action == "cancel" || action == "retry" || action == "dismiss") {
		return newError(http.StatusBadRequest, "%s needs the form field input", action)
	}
	switch action {
	case "cancel":
		return dialog.Cancel(ctx, input, cmp.Or(r.PostForm.Get("reason"), "cancelled by an operator"))
	case "retry":
		_, err = dialog.Retry(ctx, input)
	case "dismiss":
		return dialog.Dismiss(ctx, input)
	case "take-over":
		return dialog.TakeOver(ctx)
	case "reply":
		text := strings.ReplaceAll(r.PostForm.Get("text"), "\r\n", "\n") // as a browser sends a line break
		if strings.TrimSpace(text) == "" {
			return newError(http.StatusBadRequest, "reply needs the form field text")
		}
		_, err = dialog.Reply(ctx, input, acp.Text(strings.ToValidUTF8(text, "\uFFFD")))
	case "hand-back":
		return dialog.HandBack(ctx)
	case "delete":
		return h.server.Dialog(id).Delete(ctx)
	default:
		return newError(http.StatusNotFound, "there is no action %q", action)
	}
	return err
}

func (h *Handler) serveTranscript(r *request) error {
	id, err := parseDialogID(r)
	if err != nil {
		return err
	}
	_, err = acp.Inspect(r.Context(), h.server.Store(), id)
	if h.logAction(r, "export", err, "dialog", id); err != nil {
		return err
	}
	r.response.Header().Set("Content-Type", "application/octet-stream")
	r.response.Header().Set("Content-Disposition", `attachment; filename="`+id.String()+`.acp"`)
	if err := acp.WriteTranscript(r.Context(), r.response, h.server.Store(), id); err != nil {
		h.opts.Logger.Warn("an export has failed", "dialog", id, "error", err)
		panic(http.ErrAbortHandler) // a prefix of a transcript would verify, so the download must fail
	}
	return nil
}
