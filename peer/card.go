package peer

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"

	"github.com/acp/acp/peer/transport"
)

// Version is the version of the protocol that the node follows.
const Version = "2.19.0"

// A Card is a node's description of itself, which it sends first.
type Card struct {
	Name string
	JSON jsontext.Value // all of it, as it was signed

	delivered bool // it takes acp.delivered
	read      bool // it takes acp.read
	reliable  bool // it answers every frame, repeats too, with acp.delivered or acp.refused
}

func newCard(opts *Options) (Card, error) {
	type object = map[string]any
	skills := []object{}
	for _, s := range opts.Skills {
		skills = append(skills, object{"id": s, "name": s})
	}
	signing := "none"
	if opts.Key != nil {
		signing = "ed25519"
	}
	text, err := json.Marshal(object{
		"name":        opts.Name,
		"description": opts.Description,
		"protocol":    "acp",
		"version":     Version,
		"acp_version": Version,
		"skills":      skills,
		"identity":    nil,
		"auth":        object{"schemes": []string{"bearer"}},
		"capabilities": object{
			"part_types":      []string{"text", "file", "data"},
			"max_msg_bytes":   transport.MaxFrame,
			"identity":        signing,
			"streaming":       true,
			"input_required":  true,
			"task_cancelling": true,
			"multi_session":   true,
			"context_id":      true,
			"error_codes":     true,
			"server_seq":      true,
			"sse_seq":         true,
			"event_replay":    true,
			"message_dedup":   true,
			"delivery_ack":    true,
			"read_receipt":    true,
			"reliable":        true,
		},
		"endpoints": object{
			"agent_card":    "/.well-known/acp.json",
			"send":          "/message:send",
			"stream":        "/stream",
			"tasks":         "/tasks",
			"skills":        "/skills",
			"peers":         "/peers",
			"peer_send":     "/peer/{id}/send",
			"peers_connect": "/peers/connect",
			"discover":      "/discover",
		},
	}, json.Deterministic(true))
	if err == nil && opts.Key != nil {
		text, err = opts.Key.SignCard(text)
	}
	if err != nil {
		return Card{}, err
	}
	return parseCard(text)
}

func parseCard(text []byte) (Card, error) {
	if len(text) > maxCard {
		return Card{}, fmt.Errorf("%w: a card has at most %d bytes", ErrTooLarge, maxCard)
	}
	var c struct {
		Name string         `json:"name"`
		Can  map[string]any `json:"capabilities"`
	}
	if err := json.Unmarshal(text, &c); err != nil {
		return Card{}, invalid("bad card: %.200s", err)
	}
	return Card{
		Name:      c.Name,
		JSON:      text,
		delivered: c.Can["delivery_ack"] == true,
		read:      c.Can["read_receipt"] == true,
		reliable:  c.Can["reliable"] == true,
	}, checkIDs(c.Name)
}
