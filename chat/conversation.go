package chat

import (
	"cmp"
	"errors"
	"mime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp"
)

// A Conversation folds a dialog's events into messages for a user interface. A reader that follows a dialog live
// and one that reads its log afterwards get the same messages. It keeps every entry that it is given.
// The zero value is empty. It is not safe for concurrent use.
type Conversation struct {
	entries  []acp.Entry     // to fold again after a rollback
	messages []*messageState // in display order
	open     []uint64        // the inputs without a closing entry, in order
	deltas   []Delta         // of the event that is being applied

	runByInput    map[uint64]uint64
	runByClosing  map[uint64]uint64 // by the Sequence of a closing entry
	runByQuestion map[string]uint64 // by the digest of an entry that lists waits
	inputMessages map[uint64]*messageState
	runMessages   map[uint64]*messageState
}

// NewConversation returns the conversation of a log, or of consecutive entries of one.
// A run whose input precedes them has only its later parts.
func NewConversation(entries []acp.Entry) *Conversation {
	c := &Conversation{entries: make([]acp.Entry, 0, len(entries))}
	c.initialize()
	// The first outputs belong to the turns that were open before the first entry.
	for _, e := range entries {
		if e.Target != 0 && e.Target < entries[0].Seq {
			c.openInput(e.Target, e.Target)
		}
	}
	for _, e := range entries {
		c.applyEntry(e)
		c.deltas = c.deltas[:0]
	}
	c.deltas = nil
	return c
}

func (c *Conversation) initialize() {
	if c.runByInput == nil {
		c.runByInput, c.runByClosing, c.runByQuestion = map[uint64]uint64{}, map[uint64]uint64{}, map[string]uint64{}
		c.inputMessages, c.runMessages = map[uint64]*messageState{}, map[uint64]*messageState{}
	}
}

// Messages returns a copy of the messages. Each run's message follows its input,
// and any inputs that it took by steering. Answers, signals, cancels and retries have no message.
func (c *Conversation) Messages() []UIMessage {
	messages := make([]UIMessage, len(c.messages))
	for i, m := range c.messages {
		messages[i] = m.clone()
	}
	return messages
}

// GetMessage returns a copy of the message with an ID.
func (c *Conversation) GetMessage(id string) (message UIMessage, ok bool) {
	for _, m := range slices.Backward(c.messages) {
		if m.ID == id {
			return m.clone(), true
		}
	}
	return UIMessage{}, false
}

// GetRun returns the run that an input started, continued or was taken by. For an unknown input it returns input.
func (c *Conversation) GetRun(input uint64) uint64 { return cmp.Or(c.runByInput[input], input) }

// Apply applies an event from [acp.Dialog.Events], and returns the changes.
// It ignores an entry that it already has, and events that change no message.
func (c *Conversation) Apply(event acp.Event) []Delta {
	c.initialize()
	switch event := event.(type) {
	case acp.Entry:
		c.applyEntry(event)
	case acp.Progress:
		c.applyProgress(event)
	case acp.Discard:
		if m := c.runMessages[c.GetRun(event.Input)]; m != nil {
			m.removeDraft(event.Cursor)
		}
	case acp.Rollback:
		*c = *NewConversation(slices.DeleteFunc(c.entries, func(e acp.Entry) bool { return e.Seq >= event.First }))
		for _, m := range c.messages {
			m.deltas = &c.deltas
		}
		return []Delta{Reset{}}
	case acp.Gap:
		c.closeOpenTurns()
		c.deltas = append(c.deltas, Reset{})
	}
	deltas := c.deltas
	c.deltas = nil
	return deltas
}

func (c *Conversation) applyEntry(e acp.Entry) {
	if len(c.entries) > 0 {
		if lastSeq := c.entries[len(c.entries)-1].Seq; e.Seq <= lastSeq {
			return
		} else if e.Seq > lastSeq+1 {
			c.closeOpenTurns()
		}
	}
	c.entries = append(c.entries, e)
	switch {
	case e.Type == acp.Input:
		c.applyInput(e)
	case e.Target != 0:
		c.applyClosing(e)
	case e.Type == acp.Output && len(c.open) > 0: // turns run one at a time, in order
		c.getRunningMessage(c.open[0]).addOutput(e)
	case e.Type == acp.Output:
		m := UIMessage{ID: outputPrefix + strconv.FormatUint(e.Seq, 10), Role: RoleAssistant, Seq: e.Seq, Time: e.Time(), Status: StatusDone}
		c.insertMessage(len(c.messages), m).addOutput(e)
	}
}

// closeOpenTurns ends the turns whose closing entries may be in a gap of the log.
func (c *Conversation) closeOpenTurns() {
	for _, input := range c.open {
		if m := c.runMessages[c.GetRun(input)]; m != nil {
			m.endTurn(StatusDone, "", nil)
		}
	}
	c.open = nil
}

func (c *Conversation) openInput(input, run uint64) {
	c.runByInput[input] = run
	if index, found := slices.BinarySearch(c.open, input); !found {
		c.open = slices.Insert(c.open, index, input)
	}
}

func (c *Conversation) applyInput(e acp.Entry) {
	link := e.Link()
	run := c.findContinuedRun(e, link)
	c.openInput(e.Seq, cmp.Or(run, e.Seq))
	switch m := c.runMessages[run]; {
	case run == 0:
		input := NewInputMessage(e)
		m = c.insertMessage(len(c.messages), UIMessage{ID: getInputID(e), Role: input.Role, Seq: e.Seq, Run: e.Seq, Time: e.Time(), Status: StatusDone})
		c.inputMessages[e.Seq] = m
		m.addParts(e.Cursor, input.Parts)
	case m != nil && link.Kind != acp.LinkCancel:
		m.continueRun(e, link)
	}
}

// findContinuedRun returns the run that an input continues or cancels, or 0 if it starts one.
func (c *Conversation) findContinuedRun(e acp.Entry, link acp.Link) uint64 {
	switch {
	case link.Kind == acp.LinkRetry:
		return cmp.Or(c.runByClosing[link.Seq], link.Seq)
	case link.Kind == acp.LinkAnswer && link.Run == 0:
		_, params, _ := mime.ParseMediaType(e.ContentType)
		return c.runByQuestion[params["acp-answers"]]
	case link.Kind == acp.LinkAnswer, link.Kind == acp.LinkResume, link.Kind == acp.LinkCancel:
		return link.Run
	}
	return 0
}

// getInputID returns the Key of an input, unless it could be the ID of another message.
func getInputID(e acp.Entry) string {
	key := e.Key()
	if key == "" || strings.HasPrefix(key, runPrefix) || strings.HasPrefix(key, inputPrefix) || strings.HasPrefix(key, outputPrefix) {
		return inputPrefix + strconv.FormatUint(e.Seq, 10)
	}
	return key
}

func (c *Conversation) applyClosing(e acp.Entry) {
	c.open = slices.DeleteFunc(c.open, func(input uint64) bool { return input == e.Target })
	link, run := e.Link(), c.GetRun(e.Target)
	switch link.Kind {
	case acp.LinkWaiting:
		run = link.Run
		c.runByQuestion[e.Hash.String()] = run
	case acp.LinkSharedReply:
		run = cmp.Or(c.runByClosing[link.Seq], run)
	}
	c.runByInput[e.Target], c.runByClosing[e.Seq] = run, run
	m := c.getRunMessage(run)
	switch abort, isAbort := errors.AsType[*acp.AbortError](e.Err()); {
	case isAbort:
		m.abortRun(e, abort)
	case link.Kind == acp.LinkWaiting:
		m.endTurn(StatusWaiting, "", e.Waits())
	case link.Kind == acp.LinkSharedReply:
		c.moveTakenInput(e.Target, m)
	default:
		m.addOutput(e)
		m.endTurn(StatusDone, "", nil)
	}
	c.deltas = append(c.deltas, TurnEnd{m.ID, e.Target, m.Status, m.Error, slices.Clone(m.Waits)})
}

// moveTakenInput moves the message of an input before that of the run that took it.
func (c *Conversation) moveTakenInput(input uint64, runMessage *messageState) {
	if m := c.inputMessages[input]; m != nil && m.Run != runMessage.Run {
		m.Run = runMessage.Run
		index := c.findIndex(m)
		c.messages = slices.Delete(c.messages, index, index+1)
		c.messages = slices.Insert(c.messages, c.findIndex(runMessage), m)
		c.deltas = append(c.deltas, Reset{})
	}
}

func (c *Conversation) applyProgress(p acp.Progress) {
	if _, isKnown := c.runByInput[p.Input]; !isKnown {
		c.openInput(p.Input, p.Input)
	}
	mediaType := getMediaType(p.ContentType)
	isText := mediaType == TextType || mediaType == markdownType || mediaType == ReasoningType
	if isText && len(p.Data) > 0 && slices.Contains(c.open, p.Input) {
		c.getRunningMessage(p.Input).extendDraft(p, mediaType == ReasoningType)
	}
}

// getRunningMessage returns the message to which the turn of an input writes.
func (c *Conversation) getRunningMessage(input uint64) *messageState {
	m := c.getRunMessage(c.GetRun(input))
	if m.Status == StatusWaiting { // the input was queued before the run suspended again
		m.Status = StatusRunning
	}
	return m
}

// getRunMessage returns the message of a run, which it creates if necessary.
func (c *Conversation) getRunMessage(run uint64) *messageState {
	if c.runMessages[run] == nil {
		var startTime time.Time
		if input := c.inputMessages[run]; input != nil {
			startTime = input.Time
		}
		index := len(c.messages)
		for index > 0 && cmp.Or(c.messages[index-1].Run, c.messages[index-1].Seq) > run {
			index--
		}
		c.runMessages[run] = c.insertMessage(index, UIMessage{ID: FormatMessageID(run), Role: RoleAssistant, Seq: run, Run: run, Time: startTime, Status: StatusRunning})
	}
	return c.runMessages[run]
}

func (c *Conversation) insertMessage(index int, message UIMessage) *messageState {
	m := &messageState{UIMessage: message, deltas: &c.deltas}
	c.messages = slices.Insert(c.messages, index, m)
	c.deltas = append(c.deltas, MessageStart{m.ID, m.Role, m.Run})
	return m
}

// findIndex returns the index of m, which is usually near the end.
func (c *Conversation) findIndex(m *messageState) int {
	index := len(c.messages) - 1
	for c.messages[index] != m {
		index--
	}
	return index
}
