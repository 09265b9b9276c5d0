package admin

import (
	"context"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
)

// countLifetime is how long the counts of turns are reused, since each page shows them and many may be open.
const countLifetime = time.Second

type countCache struct {
	isValid atomic.Bool

	mu     sync.Mutex
	counts map[acp.TurnState]int
	expiry time.Time
}

func (c *countCache) get(ctx context.Context, store acp.Store) (map[acp.TurnState]int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isValid.Swap(true) && time.Now().Before(c.expiry) {
		return c.counts, nil
	}
	start := time.Now()
	counts, err := acp.CountTurns(ctx, store)
	if err != nil {
		c.invalidate()
		return nil, err
	}
	// Under a large backlog, counting takes at most a tenth of the time.
	c.counts, c.expiry = counts, time.Now().Add(max(countLifetime, 10*time.Since(start)))
	return counts, nil
}

func (c *countCache) invalidate() { c.isValid.Store(false) }

type overviewView struct {
	Counts map[acp.TurnState]int
	Stats  acp.ServerStats
	Host   string
	Failed []acp.TurnInfo
	Charts []chart `json:"-"`
}

func (h *Handler) serveOverview(r *request) error {
	counts, err := h.counts.get(r.Context(), h.server.Store())
	if err != nil {
		return err
	}
	failed, err := acp.ListTurns(r.Context(), h.server.Store(), acp.TurnStateFailed, &acp.ListOptions{Limit: 5})
	if err != nil {
		return err
	}
	host, _ := os.Hostname() // it only labels the charts
	view := overviewView{counts, h.server.Stats(), host, failed.Turns, h.samples.buildCharts()}
	return h.writePage(r, http.StatusOK, "overview", page{Title: "Overview", Section: "overview", IsLive: true, Data: view})
}

// formatNextLink returns the relative URL of the page at a cursor, or "" for none.
func formatNextLink(query url.Values, cursor string) string {
	if cursor == "" {
		return ""
	}
	query.Set("cursor", cursor)
	return "?" + query.Encode()
}

type turnsView struct {
	acp.TurnPage
	State    acp.TurnState `json:"-"`
	NextLink string        `json:"-"`
}

func (h *Handler) serveTurns(r *request) error {
	state, query := acp.TurnState(r.PathValue("state")), r.URL.Query()
	turns, err := acp.ListTurns(r.Context(), h.server.Store(), state, &acp.ListOptions{Cursor: query.Get("cursor")})
	if err != nil {
		return err
	}
	view := turnsView{turns, state, formatNextLink(query, turns.Next)}
	return h.writePage(r, http.StatusOK, "turns", page{Title: formatState(state) + " turns", Section: "turns", IsLive: true, Data: view})
}

type dialogsView struct {
	acp.DialogPage
	Owner, Issuer string `json:"-"`
	IsArchived    bool   `json:"-"`
	NextLink      string `json:"-"`
}

func (h *Handler) serveDialogs(r *request) (err error) {
	query := r.URL.Query()
	view := dialogsView{Owner: strings.TrimSpace(query.Get("owner")), Issuer: strings.TrimSpace(query.Get("issuer")), IsArchived: query.Has("archived")}
	options := &acp.ListOptions{Archived: view.IsArchived, Cursor: query.Get("cursor")}
	if view.Owner == "" {
		view.DialogPage, err = h.server.ListAll(r.Context(), options)
	} else if id, notID := acp.ParseADID(view.Owner); notID == nil && h.hasDialog(r.Context(), id) { // a subject may be a UUID too
		http.Redirect(r.response, r.Request, h.formatDialogPath(id), http.StatusSeeOther)
		return nil
	} else if view.Issuer == "" && strings.Contains(view.Owner, ":") {
		view.DialogPage, err = h.server.List(r.Context(), acp.Identity(view.Owner), options)
	} else {
		view.DialogPage, err = h.server.List(r.Context(), acp.Account{Issuer: view.Issuer, Subject: view.Owner}.Identity(), options)
	}
	if err != nil {
		return err
	}
	view.NextLink = formatNextLink(query, view.Next)
	return h.writePage(r, http.StatusOK, "dialogs", page{Title: "Dialogs", Section: "dialogs", IsLive: true, Data: view})
}

func (h *Handler) hasDialog(ctx context.Context, id acp.ADID) bool {
	head, err := h.server.Store().Load(ctx, id)
	return err == nil && head.Version != 0
}
