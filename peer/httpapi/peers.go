package httpapi

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"net"
	"net/http"
	"slices"

	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
)

func (a *api) connected() []peer.Peer {
	return slices.DeleteFunc(a.node.Peers(), func(p peer.Peer) bool { return !p.Connected })
}

// newestCard returns the card of the peer that connected last, or nil.
func newestCard(connected []peer.Peer) any {
	if len(connected) == 0 {
		return nil
	}
	return connected[len(connected)-1].Card.JSON
}

// card answers in both shapes that clients expect: the card's members at the
// top, and the card as it was signed under "self".
func (a *api) card(w http.ResponseWriter, _ *http.Request) error {
	own := a.node.Card().JSON
	return ok(w, struct {
		Members jsontext.Value `json:",embed"`
		Self    jsontext.Value `json:"self"`
		Peer    any            `json:"peer"`
	}{own, own, newestCard(a.connected())})
}

func (a *api) skills(w http.ResponseWriter, _ *http.Request) error {
	var card struct {
		Skills jsontext.Value `json:"skills"`
	}
	if err := json.Unmarshal(a.node.Card().JSON, &card); err != nil {
		return err
	}
	return ok(w, card)
}

func (a *api) ownLink() any {
	if link, listening := a.node.Link(); listening {
		return link.String()
	}
	return nil
}

func (a *api) link(w http.ResponseWriter, _ *http.Request) error {
	return ok(w, object{"link": a.ownLink(), "session_id": a.node.Session()})
}

func (a *api) status(w http.ResponseWriter, _ *http.Request) error {
	stats, peers := a.node.Stats(), a.connected()
	var route any
	if len(peers) > 0 {
		route = peers[len(peers)-1].Route
	}
	return ok(w, object{
		"acp_version":        peer.Version,
		"agent_name":         a.node.Card().Name,
		"agent_card":         a.node.Card().JSON,
		"link":               a.ownLink(),
		"session_id":         a.node.Session(),
		"started_at":         unixSeconds(stats.Started),
		"connected":          len(peers) > 0,
		"connection_type":    route,
		"peer_count":         len(peers),
		"peer_card":          newestCard(peers),
		"max_msg_bytes":      transport.MaxFrame,
		"messages_sent":      stats.Sent,
		"messages_received":  stats.Received,
		"messages_delivered": stats.Delivered,
		"messages_read":      stats.Read,
		"messages_deduped":   stats.Duplicates,
		"refused":            stats.Refused,
		"reconnect_count":    stats.Reconnects,
		"tasks_created":      stats.Tasks,
	})
}

func peerJSON(p peer.Peer) object {
	o := object{
		"id":        p.ID,
		"peer_id":   p.ID,
		"name":      p.Card.Name,
		"connected": p.Connected,
		"encrypted": p.Encrypted,
		"route":     orNull(string(p.Route)),
		"queued":    p.Queued,
		"did":       nil,
		"proven":    p.Proven,
		"subject":   orNull(p.Subject),
	}
	if p.Key != nil {
		o["did"] = identity.DID(p.Key)
	}
	if p.Card.JSON != nil {
		o["agent_card"], o["connected_at"] = p.Card.JSON, formatTime(p.Since)
	}
	return o
}

func (a *api) peers(w http.ResponseWriter, _ *http.Request) error {
	list := []object{}
	for _, p := range a.node.Peers() {
		list = append(list, peerJSON(p))
	}
	return ok(w, object{"peers": list, "count": len(list), "active": len(a.connected())})
}

func (a *api) peer(w http.ResponseWriter, r *http.Request) error {
	for _, p := range a.node.Peers() {
		if p.ID == r.PathValue("peer") {
			return ok(w, peerJSON(p))
		}
	}
	return fmt.Errorf("peer %.60q %w", r.PathValue("peer"), peer.ErrNotFound)
}

func (a *api) connect(w http.ResponseWriter, r *http.Request) error {
	var q struct {
		Link string `json:"link"`
	}
	if _, err := readJSON(w, r, &q); err != nil {
		return err
	}
	link, err := transport.ParseLink(q.Link)
	if err != nil {
		return invalid("%v", err)
	}
	p, err := a.node.Join(r.Context(), link)
	if err != nil {
		return err
	}
	return ok(w, object{"ok": true, "peer_id": p.ID, "peer": peerJSON(p)})
}

func (a *api) discover(w http.ResponseWriter, _ *http.Request) error {
	list := []object{}
	if a.opts.Hosts != nil {
		own, _ := a.node.Link()
		for _, h := range a.opts.Hosts() {
			if h.Link.Addr == own.Addr {
				continue
			}
			host, port, _ := net.SplitHostPort(h.Link.Addr)
			o := object{"name": h.Name, "host": host, "port": jsontext.Value(port), "last_seen": unixSeconds(h.Seen), "did": nil, "link": nil}
			if h.Link.Key != nil {
				o["did"] = identity.DID(h.Link.Key)
			}
			if h.Link.Token != "" {
				o["link"] = h.Link.String()
			}
			list = append(list, o)
		}
	}
	return ok(w, object{"lan_peers": list, "count": len(list), "mdns_active": a.opts.Hosts != nil})
}
