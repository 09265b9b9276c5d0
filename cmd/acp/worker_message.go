package main

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// A workerMessage is a line from a worker. docs/worker.md says which members each type has.
type workerMessage struct {
	Type string         `json:"type"`
	Turn string         `json:"turn"`
	ID   jsontext.Value `json:"id"` // asks for a workerResult

	Name        string         `json:"name"`
	Step        string         `json:"step"`
	Stream      string         `json:"stream"`
	As          string         `json:"as"`
	ContentType string         `json:"content_type"`
	Text        string         `json:"text"`
	Base64      []byte         `json:"base64"`
	Parts       chat.Parts     `json:"parts"`
	Key         string         `json:"key"`
	Value       jsontext.Value `json:"value"`
	Expect      string         `json:"expect"`
	Seconds     float64        `json:"seconds"`
	At          time.Time      `json:"at"`
	OnDevice    bool           `json:"on_device"`
	Dialog      acp.ADID       `json:"dialog"`
	Suspend     bool           `json:"suspend"`
	Error       *string        `json:"error"`
	Reason      string         `json:"reason"`

	err  error // why the line is malformed
	cost int   // in an inbox
}

// getContent returns Text and Parts as one event, which has no content type if both are missing.
func (m *workerMessage) getContent() (content acp.Content) {
	if m.Text != "" {
		content = chat.Join(append(chat.Parts{chat.Text{Text: m.Text}}, m.Parts...)...)
	} else if len(m.Parts) > 0 {
		content = chat.Join(m.Parts...)
	}
	content.Key = m.Key
	return content
}

// maxSeconds is 100 years, which a time.Duration holds.
const maxSeconds = 100 * 365 * 24 * 3600

func (m *workerMessage) getDuration() (time.Duration, error) {
	if m.Seconds < 0 || m.Seconds > maxSeconds {
		return 0, fmt.Errorf("seconds must be between 0 and %d, got %v", int64(maxSeconds), m.Seconds)
	}
	return time.Duration(m.Seconds * float64(time.Second)), nil
}

// A turnMessage gives a turn to a worker.
type turnMessage struct {
	Type        string       `json:"type"`
	Turn        string       `json:"turn"`
	Dialog      acp.ADID     `json:"dialog"`
	Run         uint64       `json:"run"`
	Attempt     int          `json:"attempt"`
	From        acp.Identity `json:"from"`
	Account     jsonAccount  `json:"account,omitzero"`
	Role        chat.Role    `json:"role"`
	Text        string       `json:"text"`
	Parts       chat.Parts   `json:"parts"`
	Attachments []string     `json:"attachments"`
}

type jsonAccount struct {
	Issuer  string `json:"issuer"`
	Subject string `json:"subject"`
}

// A turnNotice tells a worker that a turn is cancelled, or that inputs are queued behind it.
type turnNotice struct {
	Type string `json:"type"`
	Turn string `json:"turn"`
}

// A workerResult answers a message that has an ID.
type workerResult struct {
	Type   string         `json:"type"`
	Turn   string         `json:"turn,omitzero"`
	ID     jsontext.Value `json:"id"`
	Status string         `json:"status,omitzero"`
	Key    string         `json:"key,omitzero"`
	Value  any            `json:"value,omitzero"`
	Error  string         `json:"error,omitzero"`
}

// sendResult answers m. If m has no ID, nobody can be told of err, so it is returned.
func (p *workerProcess) sendResult(ctx context.Context, m *workerMessage, result workerResult, err error) error {
	if m.ID == nil {
		return err
	}
	if err != nil {
		result = workerResult{Error: formatNotice("%v", err)}
	}
	result.Type, result.Turn, result.ID = "result", m.Turn, m.ID
	return p.send(ctx, result)
}
