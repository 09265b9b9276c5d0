package acp

import (
	"bytes"
	"encoding/json/v2"
	"errors"
	"fmt"
	"mime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/mimepart"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/syntax"
)

// What the body and the Content-Type of an entry mean: parts, modalities, questions, runs, tracks and previews.

// Content is an event that is not yet in a log.
type Content struct {
	ContentType string
	Body        []byte
	// Meta makes it a [Meta] entry, not an input or an output.
	Meta bool
	// Key, if set, names the event: however often and from whichever device it is appended,
	// it makes one entry. A key has up to 124 visible ASCII characters.
	Key string
}

// Text returns plain text as Content.
func Text(s string) Content { return Content{ContentType: "text/plain", Body: []byte(s)} }

const keyPrefix = "key:"

// toEntry checks c, and makes it an entry that lacks only an author and a position.
// The entry has its own copy of the body.
func (c Content) toEntry(defaultType EntryType, maxBody int) (Entry, error) {
	e := newEntry(defaultType, syntax.TrimSpace(c.ContentType), nil)
	if c.Meta {
		e.Type = Meta
	}
	if c.Key != "" {
		e.Cursor = keyPrefix + c.Key
	}
	switch {
	case mediatype.GetParam(e.ContentType, paramAnswers) == voidAnswer:
		return e, newRefusal(StatusInvalid, "the question is void, as another input was queued when it was asked")
	case !syntax.IsCursor(e.Cursor):
		return e, newRefusal(StatusBadRequest, "the key %s is not 1 to %d visible ASCII characters", syntax.Quote(c.Key), syntax.MaxCursor-len(keyPrefix))
	case len(c.Body) > maxBody:
		return e, newBodyTooLargeError(uint64(len(c.Body)), maxBody)
	}
	if len(c.Body) > 0 {
		e.Body = bytes.Clone(c.Body)
	}
	return e, checkContentType(e.ContentType)
}

func (e *Entry) getContent() Content {
	return Content{ContentType: e.ContentType, Body: e.Body, Meta: e.Type == Meta, Key: e.Key()}
}

func checkContentType(s string) error {
	if !syntax.IsContentType(s) {
		return newRefusal(StatusBadRequest, "the content type %s has a control character or more than %d bytes", syntax.Quote(s), syntax.MaxContentType)
	}
	return nil
}

// An Asset refers to bytes that are transferred outside the log, such as a file. It is valid only in its own dialog.
type Asset struct {
	Ref         Digest // of the bytes
	Size        int64
	ContentType string
	// Name is the file name that its author gave. In an entry's parts it has no
	// directory and no control character; it may still be any other name, such as ".profile".
	Name string
	// Location is a URL at which its author says that the bytes are also available. It is never fetched.
	Location string
}

// A Part is one MIME part of an entry: a body, or a reference to an asset.
type Part struct {
	ContentType string
	Body        []byte
	Asset       *Asset
}

// With returns c along with references to assets, as multipart/mixed. If c is that already, they are added to its parts.
func (c Content) With(assets ...Asset) Content {
	if len(assets) == 0 {
		return c
	}
	references := make([]mimepart.Reference, len(assets))
	for i, a := range assets {
		references[i] = mimepart.Reference{Ref: a.Ref, Size: a.Size, ContentType: a.ContentType, Name: a.Name, Location: a.Location}
	}
	body, boundary := mimepart.AddReferences(mimepart.Part{ContentType: c.ContentType, Body: c.Body}, references, func() string {
		// The same content gives the same bytes, as a Key needs; and no body contains its own digest.
		return strings.TrimPrefix((&Entry{Body: c.Body}).Sum().String(), syntax.DigestPrefix)
	})
	params := map[string]string{"boundary": boundary}
	for _, name := range [...]string{paramQuestion, paramAnswers, paramRun, paramWait} {
		if value := mediatype.GetParam(c.ContentType, name); value != "" {
			params[name] = value
		}
	}
	c.ContentType, c.Body = mime.FormatMediaType(mimepart.MixedType, params), body
	return c
}

// Parts returns the MIME parts of e, decoded, with each nested multipart replaced by its own parts.
// An entry that is not multipart is its own only part.
func (e Entry) Parts() ([]Part, error) {
	var parts []Part
	if err := mimepart.VisitLeaves(mimepart.Part{ContentType: e.ContentType, Body: e.Body}, func(leaf mimepart.Part) {
		part := Part{ContentType: leaf.ContentType, Body: leaf.Body}
		if r := leaf.Reference; r != nil {
			part.Asset = &Asset{r.Ref, r.Size, r.ContentType, r.Name, r.Location}
		}
		parts = append(parts, part)
	}); err != nil {
		return nil, fmt.Errorf("acp: bad multipart body: %w", err)
	}
	return parts, nil
}

const maxModalities = 2048 // bytes in the list

// joinModalities checks a list of modalities, and returns it as a field value.
func joinModalities(list []string) (string, error) {
	names := make([]string, len(list))
	for i, item := range list {
		names[i] = mediatype.GetBase(item)
		if kind, sub, _ := strings.Cut(names[i], "/"); !syntax.IsToken(kind) || !syntax.IsToken(sub) {
			return "", newRefusal(StatusBadRequest, "the modality %s is not a media type such as text/plain or image/*", syntax.Quote(item))
		}
	}
	joined := strings.Join(names, ", ")
	if len(joined) > maxModalities {
		return "", newRefusal(StatusTooLarge, "the list of modalities has %d bytes, and the limit is %d", len(joined), maxModalities)
	}
	return joined, nil
}

// negotiateModalities returns the modalities that both sides support. An empty list means all.
func negotiateModalities(requested, offered string) (string, error) {
	if requested == "" || offered == "" {
		return requested + offered, nil
	}
	common := mediatype.IntersectPatterns(syntax.SplitList(requested), syntax.SplitList(offered))
	if common == nil {
		return "", newRefusal(StatusUnsupportedModality, "no modality in common: this agent supports %s", offered)
	}
	return strings.Join(common, ", "), nil
}

// checkModality refuses an entry of a type that the dialog has not agreed on. A multipart entry counts as its parts.
func checkModality(agreed string, e *Entry) error {
	if agreed == "" || e.Type == Abort || e.Type == System || e.Type == Meta && e.ContentType == trackType || e.isControl() {
		return nil
	}
	parts, err := e.Parts()
	if err != nil {
		return newRefusal(StatusInvalid, "%v", err)
	}
	patterns := syntax.SplitList(agreed)
	for _, part := range parts {
		name := mediatype.GetBase(part.ContentType)
		if name != "" && !slices.ContainsFunc(patterns, func(p string) bool { return mediatype.MatchesPattern(p, name) }) {
			return newRefusal(StatusUnsupportedModality, "%s is not among the modalities of this dialog: %s", syntax.Quote(name), agreed)
		}
	}
	return nil
}

// A question and its answer are marked by parameters of Content-Type, which is inside the digest.
const (
	paramQuestion = "acp-question"      // on a reply
	paramAnswers  = "acp-answers"       // on an input: the Entry-Hash of the question
	paramVoid     = "acp-void-question" // replaces paramQuestion, if it cannot be answered
	voidAnswer    = "void"              // the value of paramAnswers for such a question
)

// markVoid turns the content type of a question into that of a void one.
func markVoid(contentType string) string {
	kind, params, _ := mime.ParseMediaType(contentType)
	delete(params, paramQuestion)
	return mediatype.SetParam(mime.FormatMediaType(kind, params), paramVoid, "1")
}

// IsVoidQuestion reports whether e is a question that cannot be answered, because another input was
// queued when it was asked. IsQuestion is false for it, and sending an answer fails with [ErrInvalid].
func (e Entry) IsVoidQuestion() bool {
	return e.Type == Output && e.Target != 0 && mediatype.GetParam(e.ContentType, paramVoid) != ""
}

// IsQuestion reports whether e is a reply that waits for the principal's answer.
func (e Entry) IsQuestion() bool {
	return e.Type == Output && e.Target != 0 && mediatype.GetParam(e.ContentType, paramQuestion) != ""
}

// Answering returns c bound to the question that the person saw. It can answer no other.
func (c Content) Answering(question Entry) Content {
	answers := question.Hash.String()
	if question.IsVoidQuestion() {
		answers = voidAnswer
	}
	c.ContentType = mediatype.SetParam(c.ContentType, paramAnswers, answers)
	return c
}

// How runs appear in a log. They add no type of entry: the marks are parameters of Content-Type, inside the digest.

const (
	paramWaiting = "acp-waiting" // on the entry with which a run suspends: the run
	paramResume  = "acp-resume"  // on the server's input that continues a run: the run
	paramStarted = "acp-started" // on the server's input that begins a run
	paramReply   = "acp-reply"   // on a closing entry: the Sequence of the reply that it shares
	paramRun     = "acp-run"     // beside paramAnswers: the run
	paramWait    = "acp-wait"    // beside paramAnswers or paramResume: the wait's name
	paramCancel  = "acp-cancel"  // beside paramAnswers: the run to cancel
	paramRetry   = "acp-retry"   // beside paramAnswers: the Sequence of the abort

	paramOperator = "acp-operator" // on an entry in the agent's name: the person who has written it

	discardType = "application/acp-discard"
	jsonType    = "application/json"
	// waitsCursor is the Event-Cursor with which RETRIEVE asks for the open waits.
	waitsCursor = "acp-waits"
)

// A LinkKind says how an entry relates to a run.
type LinkKind int

// The kinds of link.
const (
	LinkNone        LinkKind = iota
	LinkWaiting              // closes a turn of Run, which suspends: see [Entry.Waits]
	LinkAnswer               // an input that answers Wait of Run. Both are zero if it names only a question's digest.
	LinkResume               // the server's input that continues Run, after a signal or the deadline of Wait
	LinkStarted              // an input that the server has begun a run with: see [ServerDialog.Start]
	LinkCancel               // an input that cancels Run
	LinkRetry                // an input that continues the run that the abort at Seq had ended
	LinkSharedReply          // closes the turn of an input that was answered by the entry at Seq
	LinkDiscard              // a meta entry: the stream with its Cursor was discarded
)

// A Link relates an entry to a run, which is named by the Sequence of its first input, or to another entry.
type Link struct {
	Kind LinkKind
	Run  uint64
	Wait string
	Seq  uint64
}

// Link returns how e relates to a run: whether it starts, suspends, answers, cancels or retries one.
func (e Entry) Link() Link {
	if e.Type == Meta && e.ContentType == discardType {
		return Link{Kind: LinkDiscard}
	}
	if !strings.Contains(e.ContentType, "acp-") {
		return Link{}
	}
	_, params, _ := mime.ParseMediaType(e.ContentType)
	getNumber := func(name string) uint64 {
		n, _ := syntax.ParseNumber(params[name])
		return n
	}
	switch isReply := e.Type == Output && e.Target != 0; {
	case isReply && getNumber(paramWaiting) != 0:
		return Link{Kind: LinkWaiting, Run: getNumber(paramWaiting)}
	case isReply && getNumber(paramReply) != 0:
		return Link{Kind: LinkSharedReply, Seq: getNumber(paramReply)}
	case e.Type != Input:
	case params[paramResume] != "":
		return Link{Kind: LinkResume, Run: getNumber(paramResume), Wait: params[paramWait]}
	case params[paramStarted] != "":
		return Link{Kind: LinkStarted}
	case params[paramCancel] != "":
		return Link{Kind: LinkCancel, Run: getNumber(paramCancel)}
	case params[paramRetry] != "":
		return Link{Kind: LinkRetry, Seq: getNumber(paramRetry)}
	case params[paramAnswers] != "":
		return Link{Kind: LinkAnswer, Run: getNumber(paramRun), Wait: params[paramWait]}
	}
	return Link{}
}

// checkUnmarked refuses a content type with a mark that only the server sets.
func checkUnmarked(contentType string) error {
	for _, name := range [...]string{paramWaiting, paramResume, paramReply, paramOperator} {
		if mediatype.GetParam(contentType, name) != "" {
			return newRefusal(StatusInvalid, "only the server sets the parameter %s of a content type", name)
		}
	}
	return nil
}

// isControl reports whether e only directs a run. Its content is not the agent's or the principal's, so no modality applies.
func (e *Entry) isControl() bool {
	kind := e.Link().Kind
	return kind != LinkNone && kind != LinkAnswer && kind != LinkStarted
}

// JSON returns a value as Content of the type application/json.
func JSON(value any) (Content, error) {
	body, err := json.Marshal(value, json.Deterministic(true))
	return Content{ContentType: jsonType, Body: body}, err
}

// withParams returns c with parameters, given as names and values, in its content type.
func (c Content) withParams(pairs ...string) Content {
	for i := 0; i < len(pairs); i += 2 {
		c.ContentType = mediatype.SetParam(c.ContentType, pairs[i], pairs[i+1])
	}
	return c
}

func formatNumber(n uint64) string { return strconv.FormatUint(n, 10) }

// A Wait is a point at which a run is suspended.
type Wait struct {
	// Run is the Sequence of the input with which the run began.
	Run  uint64
	Name string
	// Question is what the principal is asked. Without a ContentType the wait is not for
	// the principal: the server's application or the deadline settles it.
	Question Content
	// Deadline is when the run continues without an answer, or zero.
	Deadline time.Time
	// Device, unless empty, is the only device that may answer.
	Device Identity
	// Problem says why the agent could not use the last answer, or is empty.
	Problem string
	// Entry is the entry that lists the wait.
	Entry Position
}

// Settling returns c as the answer to a wait, which [Entry.Waits] or [Dialog.Waits] has listed. Sending it fails with [ErrInvalid] if that wait is not open to this device.
func (c Content) Settling(w Wait) Content {
	return c.withParams(paramAnswers, w.Entry.Hash.String(), paramRun, formatNumber(w.Run), paramWait, w.Name)
}

// CancelRun returns the input that cancels the run of a wait. Its turn is closed at once, by an [Abort].
func CancelRun(w Wait) Content {
	return Text("Cancel.").withParams(paramAnswers, w.Entry.Hash.String(), paramCancel, formatNumber(w.Run))
}

// RetryRun returns the input that continues the run that an [Abort] entry has ended. The run keeps its steps and their keys.
// The last eight aborted runs of a dialog can be retried.
func RetryRun(abort Entry) Content {
	return Text("Try again.").withParams(paramAnswers, abort.Hash.String(), paramRetry, formatNumber(abort.Seq))
}

func listWaits(run uint64, open runs.OpenWaits) (waits []Wait) {
	for _, w := range open.Waits {
		waits = append(waits, Wait{
			Run: run, Name: w.Name, Question: Content{ContentType: w.Question.Type, Body: bytes.Clone(w.Question.Body)},
			Deadline: w.Deadline.Time(), Device: Identity(w.Device), Problem: w.Problem, Entry: Position{open.Seq, open.Hash},
		})
	}
	return waits
}

// formatWaits returns the content that lists waits.
func formatWaits(waits []Wait) Content {
	listed := make([]runs.ListedWait, len(waits))
	for i, w := range waits {
		listed[i] = runs.ListedWait{
			Run: w.Run, Name: w.Name, Question: runs.Content{Type: w.Question.ContentType, Body: w.Question.Body},
			Deadline: w.Deadline, Device: string(w.Device), Problem: w.Problem, Seq: w.Entry.Seq, Hash: w.Entry.Hash,
		}
	}
	listing := runs.FormatListing(listed)
	return Content{ContentType: listing.Type, Body: listing.Body}
}

// parseWaits reads what formatWaits has written in e.
func parseWaits(e *Entry) (waits []Wait) {
	for _, w := range runs.ParseListing(runs.Content{Type: e.ContentType, Body: e.Body}, e.Seq, e.Hash) {
		waits = append(waits, Wait{
			Run: w.Run, Name: w.Name, Question: Content{ContentType: w.Question.Type, Body: w.Question.Body},
			Deadline: w.Deadline, Device: Identity(w.Device), Problem: w.Problem, Entry: Position{w.Seq, w.Hash},
		})
	}
	return waits
}

// Waits returns the waits that e lists, if it is the entry with which a run has suspended. Some may be settled by now.
func (e Entry) Waits() []Wait {
	if e.Link().Kind != LinkWaiting {
		return nil
	}
	return parseWaits(&e)
}

// A TrackChange is what a meta entry says of a track.
type TrackChange struct {
	Name        string
	ContentType string
	Started     bool // or else stopped
}

// TrackChange reads an entry that starts or stops a track.
func (e Entry) TrackChange() (c TrackChange, ok bool) {
	if e.Type != Meta || e.ContentType != trackType {
		return c, false
	}
	return TrackChange{syntax.GetBodyField(e.Body, "Track"), syntax.GetBodyField(e.Body, fieldContentType), syntax.GetBodyField(e.Body, fieldAction) == "start"}, true
}

func (c TrackChange) toContent() Content {
	action := "stop"
	if c.Started {
		action = "start"
	}
	return Content{ContentType: trackType, Meta: true, Body: fmt.Appendf(nil, "Track: %s\nAction: %s\nContent-Type: %s\n", c.Name, action, c.ContentType)}
}

// getShownContent returns what an abort keeps of the drafts of an input.
func getShownContent(drafts progress.Set, input uint64) Content {
	if d := drafts.FindShown(input); d != nil {
		return Content{ContentType: d.ContentType, Body: d.GetShown()}
	}
	return Content{}
}

// Metadata describes a dialog for lists. It is not part of the log. Either side can change it, and for each
// field and key the last update to reach the server wins. As JSON it may have 2 KiB.
type Metadata struct {
	// Title has up to 256 bytes, and no control characters.
	Title string
	// Archived moves the dialog to the other list: see [ListOptions].
	Archived bool
	// Values are the application's own. There may be 32 keys, each of up to 64 visible ASCII characters.
	Values map[string]string
}

// A MetadataUpdate changes the fields of [Metadata] that it sets. An empty member of Values removes its key.
type MetadataUpdate struct {
	Title    *string
	Archived *bool
	Values   map[string]string
}

func toMetadataRefusal(err error) error {
	if errors.Is(err, metadata.ErrTooLarge) {
		return newRefusal(StatusTooLarge, "%v", err)
	} else if err != nil {
		return newRefusal(StatusBadRequest, "%v", err)
	}
	return nil
}

// maxPreviewParse is the size of the largest multipart entry that is parsed for a preview.
const maxPreviewParse = 64 << 10

// getPreview returns the start of the text of an input or an output, or "". A turn's streams, such as reasoning, have none.
func (e *Entry) getPreview() string {
	isText := func(contentType string) bool {
		return strings.HasPrefix(contentType, "text/plain") || strings.HasPrefix(contentType, "text/markdown")
	}
	switch {
	case e.Type != Input && e.Type != Output || e.Target == 0 && strings.HasPrefix(e.Cursor, progress.IntermediatePrefix):
	case e.isControl():
		if waits := e.Waits(); len(waits) > 0 && isText(waits[0].Question.ContentType) {
			return metadata.CutPreview(waits[0].Question.Body)
		}
	case isText(e.ContentType):
		return metadata.CutPreview(e.Body)
	case len(e.Body) <= maxPreviewParse && strings.HasPrefix(e.ContentType, "multipart/"):
		parts, _ := e.Parts() // a malformed body has no text
		if i := slices.IndexFunc(parts, func(p Part) bool { return p.Asset == nil && isText(p.ContentType) }); i >= 0 {
			return metadata.CutPreview(parts[i].Body)
		}
	}
	return ""
}
