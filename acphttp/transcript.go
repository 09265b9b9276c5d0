package acphttp

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// How the end of a log becomes messages, and how a run is followed for a chat interface.

const (
	// One request reads at most so many entries, or bytes of them, from the end of a log.
	maxTranscriptEntries = 10_000
	maxTranscriptBytes   = 32 << 20
	entryOverhead        = 512 // bytes that an entry counts for, besides its body

	// The arguments of loadRun that name no run.
	lastRun = math.MaxUint64
	allRuns = 0
)

// A transcript is the end of a log, for the duration of one request.
type transcript struct {
	*chat.Conversation
	entries   []acp.Entry
	lastInput acp.Entry
	tail      acp.Position
	open      []uint64
}

// loadRun reads a log backwards, as far as is needed for the whole run of an input and all later runs.
func (x *exchange) loadRun(d *acp.CallerDialog, input uint64) (*transcript, error) {
	info, err := d.Info(x.ctx)
	if err != nil {
		return nil, err
	}
	log, first, size := &transcript{tail: info.Tail, open: info.Open}, input, 0
	if len(info.Open) > 0 {
		first = min(first, info.Open[0])
	}
	if input == allRuns && info.Tail.Seq >= info.MinSeq {
		log.entries = make([]acp.Entry, 0, min(info.Tail.Seq-info.MinSeq+1, maxTranscriptEntries))
	}
	for e, err := range d.History(x.ctx, acp.Range{From: info.MinSeq, To: max(info.Tail.Seq, 1), Reverse: true}) {
		if err != nil {
			return nil, err
		}
		if e.Seq > info.Tail.Seq || e.Seq < first && log.lastInput.Seq != 0 || len(log.entries) == maxTranscriptEntries || size > maxTranscriptBytes {
			break
		}
		if e.Type == acp.Input && log.lastInput.Seq == 0 {
			log.lastInput = e
		}
		link := e.Link()
		first = min(first, cmp.Or(e.Target, link.Run, link.Seq, e.Seq))
		log.entries, size = append(log.entries, e), size+len(e.Body)+entryOverhead
		if err := x.history.grow(size); err != nil {
			return nil, err
		}
	}
	slices.Reverse(log.entries)
	log.Conversation = chat.NewConversation(log.entries)
	return log, nil
}

func (log *transcript) findClosing(input uint64) (closing acp.Entry, ok bool) {
	if i := slices.IndexFunc(log.entries, func(e acp.Entry) bool { return e.Target == input }); i >= 0 {
		return log.entries[i], true
	}
	return acp.Entry{}, false
}

// bindAnswer makes a user's message the answer to the question that ends the log,
// if the message before it shows that question. An approval is never answered in this way.
func (log *transcript) bindAnswer(content acp.Content, previousID string) acp.Content {
	last := log.lastInput.Seq
	closing, isClosed := log.findClosing(last)
	if last == 0 || !isClosed || parseRun(previousID) != log.GetRun(last) {
		return content
	}
	message, _ := log.GetMessage(chat.FormatMessageID(log.GetRun(last)))
	if message.Status != chat.StatusWaiting && closing.IsQuestion() {
		return content.Answering(closing)
	}
	segments := splitAtAnswers(message)
	asked := slices.DeleteFunc(slices.Clone(message.Parts), func(part chat.UIPart) bool { return part.Wait == nil })
	if len(asked) == 1 && asked[0].State == "" && asked[0].Wait.Device == "" && previousID == segments[len(segments)-1].ID {
		return content.Settling(*asked[0].Wait)
	}
	return content
}

// splitAtAnswers returns the message of a run as a chat shows it: each answer to
// a question is a message of the user, and the run continues in a new message after it.
func splitAtAnswers(message chat.UIMessage) (segments []chat.UIMessage) {
	rest := message
	for {
		i := slices.IndexFunc(rest.Parts, func(part chat.UIPart) bool { return len(part.Answer) > 0 })
		if i < 0 {
			return append(segments, rest)
		}
		question := chat.UIMessage{ID: rest.ID, Role: rest.Role, Status: chat.StatusDone, Parts: rest.Parts[:i+1]}
		answer := chat.UIMessage{ID: rest.Parts[i].AnswerID, Role: chat.RoleUser, Status: chat.StatusDone}
		for j, part := range rest.Parts[i].Answer {
			answer.Parts = append(answer.Parts, chat.UIPart{ID: strconv.Itoa(j), Part: part})
		}
		segments = append(segments, question, answer)
		rest.ID, rest.Parts = message.ID+"."+strconv.Itoa(len(segments)), rest.Parts[i+1:]
	}
}

// parseRun returns the run that the ID of a message or a part belongs to, or 0.
func parseRun(id string) uint64 {
	rest, isRun := strings.CutPrefix(id, "run-")
	if end := strings.IndexAny(rest, ".:"); end >= 0 {
		rest = rest[:end]
	}
	if run, err := strconv.ParseUint(rest, 10, 63); isRun && err == nil {
		return run
	}
	return 0
}

// formatPartID returns an ID that is unique in the dialog. A model may repeat the IDs of its tool calls, so those are not used.
func formatPartID(messageID, partID string) string { return messageID + ":" + partID }

// formatWaitID returns the ID by which a client answers a part. One call may need several approvals,
// so that of an approval names its wait: a repeated answer must not settle the next one.
func formatWaitID(messageID string, part chat.UIPart) string {
	id := formatPartID(messageID, part.ID)
	if !isAwaitingApproval(part) {
		return id
	}
	return fmt.Sprintf("%s:%.12x", id, sha256.Sum256([]byte(part.Wait.Name)))
}

// A renderer writes the message of one run in the protocol of a chat interface.
type renderer interface {
	// renderSnapshot replaces all that the client has of the message.
	renderSnapshot(chat.UIMessage) error
	// renderText and renderPart apply a change, after a snapshot.
	renderText(chat.TextDelta)
	renderPart(chat.PartUpdate)
	// renderEnd ends the response. isShown is false if the client lacks changes that only a snapshot can give.
	renderEnd(message chat.UIMessage, isShown bool) error
	renderError(problem)
}

var errRolledBack = newError(http.StatusConflict, "the server has lost entries of this dialog, as after a restore from a backup: load it again")

// streamRun responds with the run of an input, from its beginning until its turn is closed.
func (x *exchange) streamRun(d *acp.CallerDialog, input uint64, mediaType string, newRenderer func(*responseStream) renderer) error {
	log, err := x.loadRun(d, input)
	if err != nil {
		return err
	}
	stream := x.startStream(mediaType)
	defer stream.close()
	r := newRenderer(stream)
	if err := x.followRun(d, log, input, stream, r); err != nil {
		r.renderError(newProblem(err))
		if _, isText := r.(*textRenderer); isText {
			panic(http.ErrAbortHandler) // text has no framing, so a response that ends normally would pass for the whole answer
		}
	}
	return nil
}

func (x *exchange) followRun(d *acp.CallerDialog, log *transcript, input uint64, stream *responseStream, r renderer) error {
	for _, open := range log.open { // the run may have continued
		if log.GetRun(open) == log.GetRun(input) {
			input = open
		}
	}
	getMessage := func() (chat.UIMessage, bool) { return log.GetMessage(chat.FormatMessageID(log.GetRun(input))) }
	message, isShown := getMessage()
	if !slices.Contains(log.open, input) {
		if !isShown {
			return newError(http.StatusGone, "the answer to entry %d is no longer in the end of the log", input)
		}
		return r.renderEnd(message, false)
	}
	if isShown {
		if err := r.renderSnapshot(message); err != nil {
			return err
		}
	}
	if !stream.flush() {
		return nil
	}
	messageID := chat.FormatMessageID(log.GetRun(input))
	for event, err := range d.EventsAfter(x.ctx, log.tail) {
		if _, isRollback := event.(acp.Rollback); err != nil || isRollback {
			return cmp.Or(err, errRolledBack)
		}
		deltas := log.Apply(event)
		isChanged := renderDeltas(r, deltas, messageID, &isShown)
		if e, ok := event.(acp.Entry); ok && e.Target == input {
			message, _ := getMessage()
			return r.renderEnd(message, isShown && message.ID == messageID)
		}
		if isChanged && !isShown {
			message, _ := getMessage()
			if isShown, err = true, r.renderSnapshot(message); err != nil {
				return err
			}
		}
		if !stream.flush() {
			return nil
		}
	}
	return errors.New("acphttp: the dialog has ended with an open turn")
}

// renderDeltas applies the changes to one message while the client has all earlier ones, and reports whether there were any.
func renderDeltas(r renderer, deltas []chat.Delta, messageID string, isShown *bool) (isChanged bool) {
	for _, delta := range deltas {
		switch delta := delta.(type) {
		case chat.TextDelta:
			if delta.MessageID == messageID {
				if isChanged = true; *isShown {
					r.renderText(delta)
				}
			}
		case chat.PartUpdate:
			if delta.MessageID == messageID {
				if isChanged = true; *isShown {
					r.renderPart(delta)
				}
			}
		case chat.PartRemove:
			if delta.MessageID == messageID {
				isChanged, *isShown = true, false
			}
		}
	}
	return isChanged
}

// getText returns the text of a part that is text or reasoning.
func getText(part chat.Part) (text string, isReasoning, ok bool) {
	switch part := part.(type) {
	case chat.Text:
		return part.Text, false, true
	case chat.Reasoning:
		return part.Text, true, true
	}
	return "", false, false
}

// sumUsage returns the tokens that a message has used, or nil if it does not say.
func sumUsage(message chat.UIMessage) (total *chat.Usage) {
	for _, part := range message.Parts {
		if usage, ok := part.Part.(chat.Usage); ok {
			if total != nil {
				usage.InputTokens, usage.OutputTokens = usage.InputTokens+total.InputTokens, usage.OutputTokens+total.OutputTokens
				usage.ReasoningTokens, usage.CachedInputTokens = usage.ReasoningTokens+total.ReasoningTokens, usage.CachedInputTokens+total.CachedInputTokens
			}
			total = &usage
		}
	}
	return total
}
