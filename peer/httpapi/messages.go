package httpapi

import (
	"cmp"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/identity"
)

// A messageRequest has the members of every request that carries a message.
type messageRequest struct {
	MessageID string         `json:"message_id"`
	PeerID    string         `json:"peer_id"`
	TaskID    string         `json:"task_id"`
	ContextID string         `json:"context_id"`
	Role      peer.Role      `json:"role"`
	Parts     []peer.Part    `json:"parts"`
	Text      string         `json:"text"`
	Content   jsontext.Value `json:"content"`
}

// read fills whole, which is q or embeds it. The peer may also be named in the query.
func (q *messageRequest) read(w http.ResponseWriter, r *http.Request, whole any) ([]byte, error) {
	body, err := readJSON(w, r, whole)
	q.PeerID = cmp.Or(q.PeerID, r.URL.Query().Get("peer_id"))
	return body, err
}

func (q *messageRequest) message() peer.Message {
	m := peer.Message{ID: q.MessageID, Peer: q.PeerID, TaskID: q.TaskID, ContextID: q.ContextID, Role: q.Role}
	// Whichever forms are given are all sent, so that none is dropped unseen.
	if q.Text != "" {
		m.Parts = append(m.Parts, peer.Text(q.Text))
	}
	if kind := q.Content.Kind(); kind == '"' {
		m.Parts = append(m.Parts, peer.Part{Type: "text", Content: q.Content})
	} else if kind != 0 && kind != 'n' {
		m.Parts = append(m.Parts, peer.Data(q.Content))
	}
	m.Parts = append(m.Parts, q.Parts...)
	return m
}

type sendRequest struct {
	messageRequest
	CreateTask bool           `json:"create_task"`
	Sync       bool           `json:"sync"`
	Timeout    float64        `json:"timeout"`
	Signature  jsontext.Value `json:"signature"`
}

func (a *api) send(w http.ResponseWriter, r *http.Request) error {
	var q sendRequest
	body, err := q.read(w, r, &q)
	if err != nil {
		return err
	}
	if id := r.PathValue("peer"); id != "" {
		q.PeerID, q.Role = id, cmp.Or(q.Role, peer.RoleUser)
	}
	answer, err := a.trySend(r, &q, body)
	if err == nil {
		return ok(w, answer)
	}
	more := object{}
	if q.MessageID != "" {
		more["failed_message_id"] = q.MessageID
	}
	if errors.Is(err, peer.ErrAmbiguous) {
		var ids []string
		for _, p := range a.connected() {
			ids = append(ids, p.ID)
		}
		more["connected_peers"] = ids
	}
	return &failure{error: err, more: more}
}

func (a *api) trySend(r *http.Request, q *sendRequest, body []byte) (_ object, err error) {
	if q.Role == "" {
		return nil, invalid("role is required: user or agent")
	}
	if q.Timeout < 0 {
		return nil, invalid("timeout is negative")
	}
	m, signed := q.message(), q.Signature.Kind() != 0 && q.Signature.Kind() != 'n'
	if signed {
		if m.Peer, err = a.verifyRequest(q, body); err != nil {
			return nil, err
		}
	}
	if q.CreateTask {
		m.TaskID = cmp.Or(m.TaskID, peer.TaskIDFor(m.ID))
		if t, _ := a.node.Task(m.Peer, m.TaskID); t.Peer != "" && len(t.History) > 0 && t.History[0].ID != m.ID {
			return nil, invalid("task %s exists", t.ID)
		}
	}
	ctx, cancel := withTimeout(r, q.Timeout)
	defer cancel()
	var sent peer.Sent
	var reply peer.Message
	if q.Sync {
		reply, sent, err = a.node.Call(ctx, m)
	} else {
		sent, err = a.node.Send(ctx, m)
	}
	if q.MessageID = cmp.Or(q.MessageID, sent.ID); err != nil {
		return nil, err
	}
	if sent.Duplicate && signed {
		return nil, fmt.Errorf("%w: this signed request was made before", identity.ErrStale)
	}
	answer := object{"ok": true, "message_id": sent.ID, "server_seq": sent.Seq, "peer_id": sent.Peer, "task": nil}
	if t, err := a.node.Task(sent.Peer, sent.TaskID); err == nil {
		answer["task"] = taskJSON(t)
	}
	if sent.Duplicate {
		answer["deduplicated"] = true
	} else if q.Sync {
		answer["reply"] = object{"type": "acp.reply", "message_id": reply.ID, "correlation_id": sent.ID, "parts": reply.Parts}
	}
	return answer, nil
}

// verifyRequest checks a signed body, which the protocol does with the key of
// the peer that it goes to, and returns that peer.
func (a *api) verifyRequest(q *sendRequest, body []byte) (peerID string, _ error) {
	if len(q.message().Parts) != len(q.Parts) {
		return "", fmt.Errorf("%w: it covers parts, not text or content", identity.ErrSignature)
	}
	peers := a.connected()
	if q.PeerID == "" && len(peers) > 1 {
		return "", peer.ErrAmbiguous
	}
	for _, p := range peers {
		if q.PeerID == "" || q.PeerID == p.ID {
			return p.ID, identity.VerifyRequest(body, p.Key, time.Now())
		}
	}
	return "", peer.ErrNotConnected
}

func (a *api) reply(w http.ResponseWriter, r *http.Request) error {
	var q struct {
		messageRequest
		CorrelationID string `json:"correlation_id"`
	}
	if _, err := q.read(w, r, &q); err != nil {
		return err
	}
	if q.CorrelationID == "" {
		return invalid("correlation_id is required")
	}
	ctx, cancel := withTimeout(r, 0)
	defer cancel()
	if err := a.node.Reply(ctx, peer.Message{ID: q.CorrelationID, Peer: q.PeerID}, q.message().Parts...); err != nil {
		return err
	}
	return ok(w, object{"ok": true})
}

func (a *api) markRead(w http.ResponseWriter, r *http.Request) error {
	var q messageRequest
	if _, err := q.read(w, r, &q); err != nil {
		return err
	}
	if q.MessageID == "" {
		return invalid("message_id is required")
	}
	if err := a.node.MarkRead(q.message()); err != nil {
		return err
	}
	return ok(w, object{"ok": true})
}

func (a *api) receive(w http.ResponseWriter, r *http.Request) error {
	if r.Method == http.MethodHead {
		return noRoute(w, r) // it would take messages and show none
	}
	limit, err := parseNumber(r, "limit", 50)
	if err != nil {
		return err
	}
	events, remaining, missed := a.node.Receive(int(limit))
	entries := []object{}
	for _, e := range events {
		entry := messageJSON(e.Message)
		entry["id"], entry["received_at"] = e.MessageID, unixSeconds(e.Time)
		entries = append(entries, entry)
	}
	return ok(w, object{"messages": entries, "count": len(entries), "remaining": remaining, "missed": missed})
}

func messageJSON(m *peer.Message) object {
	o := object{
		"message_id": orNull(m.ID),
		"peer_id":    orNull(m.Peer),
		"role":       m.Role,
		"parts":      m.Parts,
		"task_id":    orNull(m.TaskID),
		"context_id": orNull(m.ContextID),
	}
	if m.WantsReply {
		o["correlation_id"] = m.ID
	}
	return o
}
