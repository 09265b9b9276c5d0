package chat

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"strconv"
	"time"

	"github.com/acp/acp"
)

// A Status is the state of a run.
type Status string

// The states of a run. A message that is not a run's is StatusDone.
const (
	StatusRunning   Status = "running"
	StatusWaiting   Status = "waiting"
	StatusDone      Status = "done"
	StatusCancelled Status = "cancelled"
	StatusFailed    Status = "failed"
)

// A ToolState is the state of a tool call.
type ToolState string

// The states of a tool call.
const (
	ToolInputAvailable    ToolState = "input-available"
	ToolApprovalRequested ToolState = "approval-requested"
	ToolApprovalResponded ToolState = "approval-responded"
	ToolOutputAvailable   ToolState = "output-available"
	ToolOutputError       ToolState = "output-error"
	ToolOutputDenied      ToolState = "output-denied"
)

// A UIMessage is an input, all the output of one run, or an output outside any turn.
type UIMessage struct {
	// ID is the same for every reader of the log. For an input it is its Key, or else "input-" and its Sequence.
	// For a run it is [FormatMessageID] of Run. For another output it is "output-" and its Sequence.
	ID   string `json:"id"`
	Role Role   `json:"role"`
	// Seq is the Sequence of the entry, or of the run's input.
	Seq uint64 `json:"seq"`
	// Run is the run that wrote the message, or that answers it. It is 0 for an output outside any turn.
	Run uint64 `json:"run,omitzero"`
	// Time is the timestamp of the entry, or of the run's input if the conversation has it.
	Time   time.Time `json:"time,omitzero"`
	Status Status    `json:"status"`
	// Error is the reason of the abort, if Status is StatusCancelled or StatusFailed.
	Error string   `json:"error,omitzero"`
	Parts []UIPart `json:"parts"`
	// Waits are the run's open waits, including those that have no question.
	Waits []acp.Wait `json:"-"`
}

// FormatMessageID returns the ID of a run's message, such as "run-12".
func FormatMessageID(run uint64) string { return runPrefix + strconv.FormatUint(run, 10) }

const (
	runPrefix    = "run-"
	inputPrefix  = "input-"
	outputPrefix = "output-"
)

// A UIPart is a part with its state. A call's approval and result are fields of its UIPart, and not separate parts.
type UIPart struct {
	// ID is unique in the message, and does not change when a streamed part is committed.
	ID          string `json:"id"`
	Part        Part   `json:"-"`
	IsStreaming bool   `json:"isStreaming,omitzero"`
	// Wait is the open wait whose question this part is. For an approval or a tool on the device, Part is the [ToolCall].
	Wait *acp.Wait `json:"-"`
	// Answer is the principal's answer to any other question.
	Answer Parts `json:"answer,omitzero"`
	// AnswerID names the input with Answer, as the ID of a [UIMessage] does.
	AnswerID string `json:"answerId,omitzero"`

	// These are set only if Part is a ToolCall.
	State    ToolState         `json:"state,omitzero"`
	Prompt   string            `json:"prompt,omitzero"` // of the approval request
	Approval *ApprovalResponse `json:"approval,omitzero"`
	Result   *ToolResult       `json:"result,omitzero"`
}

type waitJSON struct {
	Run      uint64       `json:"run"`
	Name     string       `json:"name"`
	Entry    acp.Digest   `json:"entry"`
	Deadline time.Time    `json:"deadline,omitzero"`
	Device   acp.Identity `json:"device,omitzero"`
	Problem  string       `json:"problem,omitzero"`
}

func newWaitJSON(w acp.Wait) waitJSON {
	return waitJSON{w.Run, w.Name, w.Entry.Hash, w.Deadline, w.Device, w.Problem}
}

// MarshalJSON implements [json.Marshaler].
func (m UIMessage) MarshalJSON() ([]byte, error) {
	type fields UIMessage
	form := struct {
		fields
		Waits []waitJSON `json:"waits,omitzero"`
	}{fields: fields(m)}
	for _, wait := range m.Waits {
		form.Waits = append(form.Waits, newWaitJSON(wait))
	}
	return json.Marshal(form, encodeOptions)
}

// MarshalJSON implements [json.Marshaler].
func (p UIPart) MarshalJSON() (data []byte, err error) {
	type fields UIPart
	form := struct {
		fields
		Part jsontext.Value `json:"part"`
		Wait waitJSON       `json:"wait,omitzero"`
	}{fields: fields(p)}
	if form.Part, err = MarshalPart(p.Part); err != nil {
		return nil, err
	}
	if p.Wait != nil {
		form.Wait = newWaitJSON(*p.Wait)
	}
	return json.Marshal(form, encodeOptions)
}

// A Delta is a change to a [Conversation]: a [MessageStart], [TextDelta], [PartUpdate], [PartRemove], [TurnEnd] or [Reset].
type Delta interface{ isDelta() }

// MessageStart precedes all other deltas of a message. That of a run comes with its first output or closing entry.
type MessageStart struct {
	MessageID string
	Role      Role
	Run       uint64
}

// A TextDelta extends a [Text] or [Reasoning] part. A part's deltas add up to its whole text, whether or not it was streamed.
type TextDelta struct {
	MessageID, PartID, Text string
	IsReasoning             bool
	IsFirst                 bool // it starts the part
}

// A PartUpdate says that a part is committed, or that a tool call or a question has changed its state.
type PartUpdate struct {
	MessageID string
	Part      UIPart
}

// A PartRemove removes a part that was streamed and then discarded, or a tool call that a question replaces.
type PartRemove struct{ MessageID, PartID string }

// A TurnEnd reports the entry that closes the turn of Input, with the state of the run after it.
// For an input that was taken by steering, MessageID is that of the run that took it.
type TurnEnd struct {
	MessageID string
	Input     uint64
	Status    Status
	Error     string
	Waits     []acp.Wait
}

// Reset says that messages were removed or reordered. Render [Conversation.Messages] again.
type Reset struct{}

func (MessageStart) isDelta() {}
func (TextDelta) isDelta()    {}
func (PartUpdate) isDelta()   {}
func (PartRemove) isDelta()   {}
func (TurnEnd) isDelta()      {}
func (Reset) isDelta()        {}
