package peer

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"strconv"

	"github.com/acp/acp/peer/transport"
)

// Types of frame.
const (
	frameCard      = "acp.agent_card"
	frameMessage   = "acp.message"
	frameReply     = "acp.reply"
	frameUpdate    = "task.updated"
	frameDelegate  = "task.delegate"
	frameDelivered = "acp.delivered"
	frameRead      = "acp.read"
	frameRefused   = "acp.refused" // only to peers whose card has the capability "reliable"
	frameError     = "error"       // in place of a card
)

// TimeFormat is how the protocol writes a time, which is in UTC.
const TimeFormat = "2006-01-02T15:04:05.000000Z"

// A frame has the members of every type of frame.
type frame struct {
	Type          string         `json:"type"`
	MessageID     string         `json:"message_id,omitzero"`
	OldID         string         `json:"id,omitzero"` // stands in for message_id
	Seq           jsontext.Value `json:"server_seq,omitzero"`
	Time          jsontext.Value `json:"ts,omitzero"`
	From          string         `json:"from,omitzero"`
	Role          Role           `json:"role,omitzero"`
	Parts         []Part         `json:"parts,omitzero"`
	TaskID        string         `json:"task_id,omitzero"`
	ContextID     string         `json:"context_id,omitzero"`
	CorrelationID string         `json:"correlation_id,omitzero"`
	Status        State          `json:"status,omitzero"`
	Artifact      *Artifact      `json:"artifact,omitzero"`
	Content       jsontext.Value `json:"content,omitzero"`
	Payload       jsontext.Value `json:"payload,omitzero"`
	Card          jsontext.Value `json:"card,omitzero"`
	Code          string         `json:"code,omitzero"`
	Error         string         `json:"error,omitzero"`
	Identity      jsontext.Value `json:"identity,omitzero"`
}

func (f *frame) isReceipt() bool {
	return f.Type == frameDelivered || f.Type == frameRead || f.Type == frameRefused
}

// parseSeq returns server_seq, or 0 if that is not an unsigned integer.
func (f *frame) parseSeq() uint64 {
	seq, _ := strconv.ParseUint(string(f.Seq), 10, 64)
	return seq
}

// parseFrame returns a frame even with an error, so that a refusal can name it.
func parseFrame(text []byte) (*frame, error) {
	f := new(frame)
	err := json.Unmarshal(text, f)
	if f.MessageID == "" {
		f.MessageID = f.OldID
	}
	if len(f.MessageID) > maxName {
		return new(frame), invalid("message_id is longer than %d bytes", maxName)
	}
	if err != nil {
		return &frame{MessageID: f.MessageID}, invalid("bad frame: %.200s", err)
	}
	return f, nil
}

// encode stamps f with the sender and the time, and signs it if the node has a key.
func (n *Node) encode(f *frame) ([]byte, error) {
	f.From, f.Identity = n.opts.Name, nil
	f.Time = n.now().UTC().AppendFormat(make([]byte, 0, 32), `"`+TimeFormat+`"`)
	text, err := json.Marshal(f)
	// The protocol signs neither receipts nor the frame around a card.
	if err == nil && n.opts.Key != nil && !f.isReceipt() && f.Type != frameCard {
		text, err = n.opts.Key.SignFrame(text)
	}
	if err != nil {
		return nil, invalid("%.200s", err)
	}
	if len(text) > transport.MaxFrame {
		return nil, fmt.Errorf("%w: the frame has %d bytes, and the limit is %d", ErrTooLarge, len(text), transport.MaxFrame)
	}
	return text, nil
}

// partsOf finds content in JSON of a shape that the protocol leaves open.
func partsOf(v jsontext.Value) []Part {
	var known struct {
		Parts []Part `json:"parts"`
	}
	switch {
	case len(v) == 0:
		return nil
	case v.Kind() == '"':
		return []Part{{Type: "text", Content: v}}
	case json.Unmarshal(v, &known) == nil && len(known.Parts) > 0:
		return known.Parts
	}
	return []Part{Data(v)}
}

func newID(prefix string) string {
	var b [12]byte
	rand.Read(b[:])
	return prefix + hex.EncodeToString(b[:])
}

// derivedID returns an id that is the same whenever from is.
func derivedID(prefix, from string) string {
	sum := sha256.Sum256([]byte(from))
	return prefix + hex.EncodeToString(sum[:12])
}

func checkIDs(ids ...string) error {
	for _, id := range ids {
		if len(id) > maxName {
			return invalid("an id or name is longer than %d bytes", maxName)
		}
	}
	return nil
}
