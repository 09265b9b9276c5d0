package acphttp

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const (
	// The keys of Metadata.Values that this package reserves.
	reservedKeyPrefix = "acphttp."
	nameKey           = reservedKeyPrefix + "name"   // on each dialog of a thread: its own ID, a space and the name
	branchKey         = reservedKeyPrefix + "branch" // on its root: the current fork

	maxNameLength = 128
)

// A thread is the dialogs behind a name that a client has chosen. The root's ID derives from the name.
// An edit or a regeneration forks the current dialog, and the root's metadata then names that fork.
type thread struct {
	x            *exchange
	name         string
	root, dialog *acp.CallerDialog
	info         acp.DialogInfo // of dialog, when the thread was opened; zero if that does not exist
}

func withThread(route func(*exchange, *thread) error) func(*exchange) error {
	return func(x *exchange) error {
		t, err := x.openThread(x.r.PathValue("chat"))
		if err != nil {
			return err
		}
		return route(x, t)
	}
}

func checkName(name string) error {
	if name == "" || len(name) > maxNameLength || !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return r < ' ' }) {
		return newError(http.StatusBadRequest, "the name or ID of a chat must be 1 to %d bytes of UTF-8 without control characters, got %.40q", maxNameLength, name)
	}
	return nil
}

// getName returns the name of a dialog's thread, or "". A fork copies the values of its source, which the ID in them reveals.
func getName(info acp.DialogInfo) string {
	if name, isOwn := strings.CutPrefix(info.Metadata.Values[nameKey], info.ID.String()+" "); isOwn && checkName(name) == nil {
		return name
	}
	return ""
}

// setName makes a dialog part of a thread. branch is the ID of the current fork if d is the root, and otherwise "".
func (x *exchange) setName(d *acp.CallerDialog, name, branch string) error {
	return d.UpdateMetadata(x.ctx, acp.MetadataUpdate{Values: map[string]string{nameKey: d.ID().String() + " " + name, branchKey: branch}})
}

// openThread finds the thread with a name, which need not exist.
func (x *exchange) openThread(name string) (t *thread, err error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	t = &thread{x: x, name: name}
	if err = t.findRoot(); err == nil && getName(t.info) != "" && getName(t.info) != name { // name is the ADID of a dialog in a thread
		t.name = getName(t.info)
		err = t.findRoot()
	}
	t.dialog = t.root
	if branch, parseErr := acp.ParseADID(t.info.Metadata.Values[branchKey]); parseErr == nil && getName(t.info) == t.name {
		t.dialog = x.getDialog(branch)
		if t.info, err = t.dialog.Info(x.ctx); errors.Is(err, acp.ErrNotFound) { // a client can set metadata, so branch is never created
			t.dialog = x.getDialog(x.caller.DeriveADID("\x00" + branch.String()))
			t.info, err = t.dialog.Info(x.ctx)
		}
	}
	if errors.Is(err, acp.ErrNotFound) {
		err = nil
	}
	return t, err
}

// findRoot sets root and info. A name that is the ADID of one of the caller's dialogs means that dialog.
func (t *thread) findRoot() (err error) {
	x := t.x
	t.root = x.getDialog(x.caller.DeriveADID(t.name))
	t.info, err = t.root.Info(x.ctx)
	if id, parseErr := acp.ParseADID(t.name); parseErr == nil && errors.Is(err, acp.ErrNotFound) {
		if info, infoErr := x.getDialog(id).Info(x.ctx); infoErr == nil || acp.IsRetryable(infoErr) {
			t.root, t.info, err = x.getDialog(id), info, infoErr
		}
	}
	return err
}

func (t *thread) exists() bool { return !t.info.ID.IsZero() }

// create makes the thread ready for a message.
func (t *thread) create() error {
	ctx, ttl := t.x.ctx, t.x.opts.TTL
	if t.root.ID() != t.dialog.ID() { // the root must not expire before the fork
		if err := t.root.Create(ctx, ttl); err != nil {
			return err
		}
	}
	if !t.exists() {
		if err := t.dialog.Create(ctx, ttl); err != nil {
			return err
		}
	}
	if getName(t.info) != "" {
		return nil
	}
	return t.x.setName(t.dialog, t.name, "")
}

// send commits content with its uploads, and creates the thread if need be.
func (t *thread) send(content acp.Content, uploads []upload) (acp.Entry, error) {
	if err := t.create(); err != nil {
		return acp.Entry{}, err
	} else if t.exists() {
		return t.x.send(t.dialog, content, uploads)
	}
	return t.x.sendFirst(t.dialog, 0, content, uploads)
}

func (x *exchange) send(d *acp.CallerDialog, content acp.Content, uploads []upload) (acp.Entry, error) {
	if len(uploads) > 0 { // an asset stays as long as its dialog, so a refused message must store none
		if err := d.CheckContent(x.ctx, content); err != nil {
			return acp.Entry{}, err
		} else if err := x.storeUploads(d, uploads); err != nil {
			return acp.Entry{}, err
		}
	}
	return d.Append(x.ctx, content)
}

// sendFirst is send for a dialog that was made for the message. After a refusal
// it deletes that dialog, unless another request has put an input after the Sequence start.
func (x *exchange) sendFirst(d *acp.CallerDialog, start uint64, content acp.Content, uploads []upload) (acp.Entry, error) {
	sent, refusal := x.send(d, content, uploads)
	if refusal == nil {
		return sent, nil
	}
	for e, err := range d.History(x.ctx, acp.Range{From: start + 1}) {
		if err != nil || e.Type == acp.Input || e.Type == acp.Meta {
			return sent, refusal
		}
	}
	_ = d.Delete(x.ctx) // or else it expires
	return sent, refusal
}

// replaceInput sends content to a fork of the entries before an input, and makes that
// the thread's current dialog. Repeating it, as after a crash, gives the same fork.
func (t *thread) replaceInput(input uint64, content acp.Content, uploads []upload) (acp.Entry, error) {
	x, previous := t.x, t.dialog
	forkName := fmt.Sprintf("\x00%s %d %x", previous.ID(), input, sha256.Sum256(content.Body)) // no client's name has a NUL
	fork, err := previous.Fork(x.ctx, x.caller.DeriveADID(forkName), input-1)
	if err != nil {
		return acp.Entry{}, err
	}
	sent, err := x.sendFirst(fork, input-1, content, uploads)
	if err == nil {
		err = x.setName(fork, t.name, "")
	}
	if err == nil {
		err = x.setName(t.root, t.name, fork.ID().String())
	}
	if err == nil {
		err = previous.UpdateMetadata(x.ctx, acp.MetadataUpdate{Archived: new(true)})
	}
	if err == nil {
		t.dialog, err = fork, x.cancelRuns(previous, input)
	}
	return sent, err
}

// cancelRuns aborts the open turns of a dialog, and the waiting runs that began at or after a Sequence.
func (x *exchange) cancelRuns(d *acp.CallerDialog, from uint64) error {
	info, err := d.Info(x.ctx)
	if err != nil {
		return err
	}
	for _, input := range slices.Backward(info.Open) { // or else the queued ones would start
		if err := d.Cancel(x.ctx, input); err != nil {
			return err
		}
	}
	waits, err := d.Waits(x.ctx)
	if err != nil {
		return err
	}
	for _, wait := range slices.CompactFunc(waits, func(a, b acp.Wait) bool { return a.Run == b.Run }) {
		if wait.Run < from {
			continue
		}
		if _, err := d.Append(x.ctx, acp.CancelRun(wait)); err != nil && !errors.Is(err, acp.ErrInvalid) { // it has just ended
			return err
		}
	}
	return nil
}

// stopThread cancels what runs, and the last run if it waits.
func (x *exchange) stopThread(t *thread) error {
	if !t.exists() {
		return errNoThread
	}
	recent, err := x.loadRun(t.dialog, lastRun)
	if err == nil && recent.lastInput.Seq != 0 {
		err = x.cancelRuns(t.dialog, recent.GetRun(recent.lastInput.Seq))
	}
	return x.writeNoContent(err)
}

var errNoThread = newError(http.StatusNotFound, "no such chat: it never began, or it expired or was deleted")

// deleteThread erases all dialogs of a thread, the oldest fork first and the root last, so that it can be repeated after a failure.
func (x *exchange) deleteThread(t *thread) error {
	dialogs := []*acp.CallerDialog{t.root}
	for info := t.info; !info.ID.IsZero() && info.ID != t.root.ID() && getName(info) == t.name; {
		dialogs = append(dialogs, x.getDialog(info.ID))
		origin := info.ForkOf.Dialog
		if origin.IsZero() || slices.ContainsFunc(dialogs, func(d *acp.CallerDialog) bool { return d.ID() == origin }) {
			break
		}
		var err error
		if info, err = x.getDialog(origin).Info(x.ctx); err != nil && !errors.Is(err, acp.ErrNotFound) {
			return err
		}
	}
	var err error
	for _, d := range slices.Backward(dialogs) {
		if err = d.Delete(x.ctx); err != nil && !errors.Is(err, acp.ErrNotFound) {
			break
		}
	}
	return x.writeNoContent(err)
}

// A submission is a user's message from a chat interface.
type submission struct {
	id    string
	parts chat.Parts
	// previousID is that of the message before it, which shows whether the user has seen a question.
	previousID string
	// isEdit makes it replace the stored message with its ID, however old that is.
	isEdit bool
	// isRegeneration asks for another answer to the stored message with its ID.
	isRegeneration bool
}

func (s *submission) matches(e acp.Entry) bool {
	return e.Type == acp.Input && (e.Key() == s.id || s.id == "input-"+strconv.FormatUint(e.Seq, 10))
}

// submit applies a submission, and returns the input whose turn answers it. Repeating one starts no second turn.
func (t *thread) submit(s submission) (input uint64, err error) {
	x := t.x
	content, uploads, err := x.joinParts(s.parts, t.dialog)
	if err != nil {
		return 0, err
	}
	recent, stored := new(transcript), acp.Entry{}
	if t.exists() {
		if recent, err = x.loadRun(t.dialog, lastRun); err != nil {
			return 0, err
		}
		if stored, err = t.findInput(&s, recent); err != nil {
			return 0, err
		}
	}
	var sent acp.Entry
	switch {
	case stored.Seq == 0:
		content = recent.bindAnswer(content, s.previousID)
		content.Key = s.id
		sent, err = t.send(content, uploads)
		return sent.Seq, err
	case s.isRegeneration:
		if input, err := t.continueRun(recent, stored.Seq); input != 0 || err != nil {
			return input, err
		}
		parts, _ := chat.ParseEntry(stored)
		content, uploads = acp.Content{ContentType: stored.ContentType, Body: stored.Body}, listAssets(parts, t.dialog)
		if stored.Link().Kind != acp.LinkNone { // a fork has no open wait to settle
			content = chat.Join(parts...)
		}
	case slices.EqualFunc(parseParts(acp.Content{ContentType: stored.ContentType, Body: stored.Body}), parseParts(content), isSamePart):
		return stored.Seq, nil
	}
	content.Key = s.id
	sent, err = t.replaceInput(stored.Seq, content, uploads)
	return sent.Seq, err
}

// isSamePart reports whether a client has sent a stored part back, whichever protocol has carried it.
func isSamePart(stored, sent chat.Part) bool {
	_, isData := stored.(chat.Data)
	if text, isText := sent.(chat.Text); isData && isText { // AG-UI has no data in a user's message
		sent = chat.Data{Value: []byte(text.Text)}
	}
	return getPayload(stored) == getPayload(sent)
}

func getPayload(part chat.Part) string {
	switch part := part.(type) {
	case chat.Text:
		return part.Text
	case chat.Data:
		value := part.Value.Clone()
		_ = value.Canonicalize() // what is not valid stays as it is
		return string(value)
	case chat.File:
		if part.Asset != nil {
			return part.Asset.Ref.String()
		}
		return acp.Digest(sha256.Sum256(part.Data)).String() + part.URL
	}
	return string(part.Content().Body)
}

// findInput returns the stored entry of a submission. Its Seq is 0 if there is none.
func (t *thread) findInput(s *submission, recent *transcript) (acp.Entry, error) {
	if i := slices.IndexFunc(recent.entries, s.matches); i >= 0 {
		return recent.entries[i], nil
	}
	if s.isEdit || s.isRegeneration { // otherwise the server's index of keys finds an older one
		for e, err := range t.dialog.History(t.x.ctx, acp.Range{Reverse: true}) {
			if err != nil || s.matches(e) {
				return e, err
			}
		}
	}
	return acp.Entry{}, nil
}

// continueRun returns the input that continues the last run, if that is an input's and is running or has failed, and otherwise 0.
// Interfaces offer regeneration after any error, and a new run would repeat the side effects of the old one.
func (t *thread) continueRun(recent *transcript, input uint64) (uint64, error) {
	last := recent.lastInput.Seq
	if recent.GetRun(last) != recent.GetRun(input) {
		return 0, nil
	}
	closing, isClosed := recent.findClosing(last)
	if !isClosed {
		return last, nil
	} else if closing.Type != acp.Abort || errors.Is(closing.Err(), acp.ErrCancelled) {
		return 0, nil
	}
	e, err := t.dialog.Append(t.x.ctx, newRetry(closing))
	if errors.Is(err, acp.ErrInvalid) || errors.Is(err, acp.ErrTerminated) { // the server no longer keeps its steps
		return 0, nil
	}
	return e.Seq, err
}

// newRetry returns the input that retries an aborted run once, however often it is sent.
func newRetry(abort acp.Entry) acp.Content {
	retry := acp.RetryRun(abort)
	retry.Key = "retry-" + abort.Hash.String()
	return retry
}

// settleWaits answers those open waits of a run for which getAnswer has content, and returns an input of the run.
// An answer to a wait that is no longer open is dropped: the response then shows what has settled it.
func (t *thread) settleWaits(run uint64, getAnswer func(chat.UIMessage, chat.UIPart) (content acp.Content, ok bool)) (input uint64, err error) {
	if !t.exists() {
		return 0, errNoThread
	}
	log, err := t.x.loadRun(t.dialog, run)
	if err != nil {
		return 0, err
	}
	message, hasOutput := log.GetMessage(chat.FormatMessageID(run))
	if !hasOutput && !slices.Contains(log.open, run) {
		return 0, newError(http.StatusUnprocessableEntity, "the chat has no message %s", chat.FormatMessageID(run))
	}
	input = run
	for _, part := range message.Parts {
		if part.Wait == nil || !t.x.mayAnswer(part.Wait) {
			continue
		}
		if answer, ok := getAnswer(message, part); ok {
			e, err := t.dialog.Append(t.x.ctx, answer)
			if err != nil && !errors.Is(err, acp.ErrInvalid) {
				return 0, err
			}
			input = max(input, e.Seq)
		}
	}
	return input, nil
}

func (x *exchange) mayAnswer(wait *acp.Wait) bool {
	return wait.Device == "" || wait.Device == x.getDevice()
}
