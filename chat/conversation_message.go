package chat

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/acp/acp"
)

// A messageState is a message of a Conversation. Its Parts are the committed ones, in the order of the log.
type messageState struct {
	UIMessage
	deltas *[]Delta
	drafts []*draft

	// round increases with each tool result and answer. It separates the model calls of a run.
	round       int
	roundByPart map[string]int
	partByWait  map[string]string // the ID of the part that asks each wait
	shownPartID string            // of the text that an abort kept
}

// A draft is a text part that is streaming.
type draft struct {
	id          string
	isReasoning bool
	text        strings.Builder
	byteCount   int // received, which differs from the length of text after invalid UTF-8
}

func (m *messageState) clone() UIMessage {
	message := m.UIMessage
	message.Parts, message.Waits = slices.Clone(m.Parts), slices.Clone(m.Waits)
	for _, d := range m.drafts {
		var part Part = Text{d.text.String()}
		if d.isReasoning {
			part = Reasoning{d.text.String()}
		}
		message.Parts = append(message.Parts, UIPart{ID: d.id, Part: part, IsStreaming: true})
	}
	return message
}

func (m *messageState) emitDelta(delta Delta) { *m.deltas = append(*m.deltas, delta) }

func (m *messageState) findDraft(id string) int {
	return slices.IndexFunc(m.drafts, func(d *draft) bool { return d.id == id })
}

func (m *messageState) findPart(id string) *UIPart {
	for i := range slices.Backward(m.Parts) {
		if m.Parts[i].ID == id {
			return &m.Parts[i]
		}
	}
	return nil
}

func (m *messageState) extendDraft(p acp.Progress, isReasoning bool) {
	index := m.findDraft(p.Cursor)
	if index < 0 {
		if p.Offset != 0 || m.findPart(p.Cursor) != nil {
			return
		}
		index, m.drafts = len(m.drafts), append(m.drafts, &draft{id: p.Cursor, isReasoning: isReasoning})
	}
	d := m.drafts[index]
	if overlap := d.byteCount - p.Offset; overlap >= 0 && overlap < len(p.Data) {
		text := toValidUTF8(string(p.Data[overlap:]))
		m.emitDelta(TextDelta{m.ID, d.id, text, d.isReasoning, d.byteCount == 0})
		d.text.WriteString(text)
		d.byteCount = p.Offset + len(p.Data)
	}
}

func (m *messageState) removeDraft(id string) {
	if index := m.findDraft(id); index >= 0 {
		m.drafts = slices.Delete(m.drafts, index, index+1)
		m.emitDelta(PartRemove{m.ID, id})
	}
}

func (m *messageState) addOutput(e acp.Entry) {
	parts, _ := parseContent(getContent(e))
	m.addParts(e.Cursor, parts)
}

// addParts adds the parts of one entry, and returns the ID of the last.
func (m *messageState) addParts(cursor string, parts Parts) (id string) {
	for i, part := range parts {
		if id = cursor; i > 0 {
			id += "#" + strconv.Itoa(i)
		}
		if result, ok := part.(ToolResult); !ok || !m.setResult(result) {
			id = m.addPart(id, part).ID
		}
	}
	m.removeDraft(cursor)
	return id
}

func (m *messageState) addPart(id string, part Part) *UIPart {
	if m.roundByPart == nil {
		m.roundByPart = map[string]int{}
	}
	// Keys are scoped to a run or to the dialog, so two entries of a message may have one Cursor.
	if _, isUsed := m.roundByPart[id]; isUsed {
		id += "@" + strconv.Itoa(len(m.Parts))
	}
	m.roundByPart[id] = m.round
	added := UIPart{ID: id, Part: part}
	switch part := part.(type) {
	case Text:
		m.completeText(id, part.Text, false)
	case Reasoning:
		m.completeText(id, part.Text, true)
	case ToolCall:
		added.State = ToolInputAvailable
	}
	m.Parts = append(m.Parts, added)
	m.emitDelta(PartUpdate{m.ID, added})
	return &m.Parts[len(m.Parts)-1]
}

// completeText emits the rest of a committed text, and drops its draft.
func (m *messageState) completeText(id, text string, isReasoning bool) {
	rest := text
	if index := m.findDraft(id); index >= 0 {
		var isPrefix bool
		if rest, isPrefix = strings.CutPrefix(text, m.drafts[index].text.String()); isPrefix {
			m.drafts = slices.Delete(m.drafts, index, index+1)
		} else {
			m.removeDraft(id) // progress is not verified
		}
	}
	if rest != "" {
		m.emitDelta(TextDelta{m.ID, id, rest, isReasoning, len(rest) == len(text)})
	}
}

// findPendingCall returns the first call with an ID that has no result and matches, or nil. Some models repeat their IDs.
func (m *messageState) findPendingCall(id string, matches func(*UIPart, ToolCall) bool) *UIPart {
	for i := range m.Parts {
		if call, ok := m.Parts[i].Part.(ToolCall); ok && call.ID == id && m.Parts[i].Result == nil && matches(&m.Parts[i], call) {
			return &m.Parts[i]
		}
	}
	return nil
}

// findAskedCall returns the part that shows exactly the call of a question, or nil.
// It removes a logged call whose input the agent has changed since.
func (m *messageState) findAskedCall(asked ToolCall) *UIPart {
	part := m.findPendingCall(asked.ID, func(_ *UIPart, call ToolCall) bool {
		call.Occurrence = asked.Occurrence
		return call.StepName() == asked.StepName()
	})
	if part != nil {
		return part
	}
	if outdated := m.findPendingCall(asked.ID, func(part *UIPart, call ToolCall) bool {
		return call.Name == asked.Name && part.State == ToolInputAvailable && part.Wait == nil
	}); outdated != nil {
		m.removePart(outdated.ID)
	}
	return nil
}

func (m *messageState) removePart(id string) {
	m.Parts = slices.DeleteFunc(m.Parts, func(part UIPart) bool { return part.ID == id })
	m.emitDelta(PartRemove{m.ID, id})
}

// setResult reports whether the message has the call of result.
func (m *messageState) setResult(result ToolResult) bool {
	part := cmp.Or(m.findPendingCall(result.CallID, func(part *UIPart, _ ToolCall) bool {
		return part.Wait == nil && result.Denied == (part.Approval != nil && !part.Approval.Approved)
	}), m.findPendingCall(result.CallID, func(*UIPart, ToolCall) bool { return true }))
	if part == nil {
		return false
	}
	part.Result, part.Wait, part.State = &result, nil, ToolOutputAvailable
	if result.Denied {
		part.State = ToolOutputDenied
	} else if result.Error != "" {
		part.State = ToolOutputError
	}
	m.round++
	m.emitDelta(PartUpdate{m.ID, *part})
	return true
}

// endTurn sets the state of the run after one of its turns.
func (m *messageState) endTurn(status Status, reason string, waits []acp.Wait) {
	for len(m.drafts) > 0 {
		m.removeDraft(m.drafts[0].id)
	}
	for _, wait := range slices.Clone(m.Waits) {
		if !slices.ContainsFunc(waits, func(open acp.Wait) bool { return open.Name == wait.Name }) {
			m.closeWait(wait.Name, nil)
		}
	}
	m.Status, m.Error, m.Waits = status, reason, waits
	for _, wait := range waits {
		m.openWait(wait)
	}
}

// openWait attaches a wait to the part that asks it. Each turn of a run lists the waits that are still open.
func (m *messageState) openWait(wait acp.Wait) {
	question, _ := parseContent(wait.Question)
	if len(question) == 0 {
		return
	}
	request, isApproval := question[0].(ApprovalRequest)
	if isApproval {
		question = Parts{request.Call}
	}
	part := m.findPart(m.partByWait[wait.Name])
	if call, ok := question[0].(ToolCall); ok && part == nil {
		part = m.findAskedCall(call)
	}
	if part == nil {
		part = m.findPart(m.addParts("wait:"+wait.Name, question))
	}
	if part == nil { // the question was the result of a call
		return
	}
	if m.partByWait == nil {
		m.partByWait = map[string]string{}
	}
	m.partByWait[wait.Name] = part.ID
	part.Wait, part.Answer, part.AnswerID = &wait, nil, ""
	if isApproval {
		part.State, part.Prompt, part.Approval = ToolApprovalRequested, request.Prompt, nil
	}
	m.emitDelta(PartUpdate{m.ID, *part})
}

// closeWait removes a wait. answer is nil unless the principal settled it.
func (m *messageState) closeWait(name string, answer *acp.Entry) {
	m.Waits = slices.DeleteFunc(m.Waits, func(wait acp.Wait) bool { return wait.Name == name })
	part := m.findPart(m.partByWait[name])
	if part == nil || part.Wait == nil {
		return
	}
	part.Wait = nil
	var response ApprovalResponse
	switch isApproval := part.State == ToolApprovalRequested; {
	case isApproval && answer != nil && response.UnmarshalContent(getContent(*answer)) == nil:
		part.State, part.Approval = ToolApprovalResponded, &response
	case isApproval:
		part.State = ToolInputAvailable
	case part.State == "" && answer != nil:
		part.Answer, part.AnswerID = parseInput(*answer), getInputID(*answer)
		m.round++
	}
	m.emitDelta(PartUpdate{m.ID, *part})
}

// continueRun applies an input that continues the run: an answer, a signal, a deadline or a retry.
func (m *messageState) continueRun(input acp.Entry, link acp.Link) {
	m.Status, m.Error = StatusRunning, ""
	if m.shownPartID != "" { // a retry writes that text again
		m.removePart(m.shownPartID)
		m.shownPartID = ""
	}
	switch {
	case link.Kind == acp.LinkResume:
		m.closeWait(link.Wait, nil)
	case link.Kind == acp.LinkAnswer && link.Wait != "":
		m.closeWait(link.Wait, &input)
	case link.Kind == acp.LinkAnswer: // it settles the only wait that has a question
		if index := slices.IndexFunc(m.Waits, func(wait acp.Wait) bool { return wait.Question.ContentType != "" }); index >= 0 {
			m.closeWait(m.Waits[index].Name, &input)
		}
	}
}

// abortRun ends the run, and keeps the text that the principal was shown.
func (m *messageState) abortRun(e acp.Entry, abort *acp.AbortError) {
	status := StatusFailed
	if errors.Is(abort, acp.ErrCancelled) {
		status = StatusCancelled
	}
	m.endTurn(status, abort.Reason, nil)
	switch shown := parseSinglePart(abort.Shown).(type) {
	case Text, Reasoning:
		m.shownPartID = m.addPart(e.Cursor, shown).ID
	}
}
