// Package httpapi is the local HTTP API of a peer node, through which a program
// in any language sends, receives and works on tasks. It is a thin user of
// [peer.Node], and keeps the routes and shapes of the Python implementation.
package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"crypto/subtle"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"mime"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/loopback"
	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/lan"
	"github.com/acp/acp/peer/transport"
)

const (
	maxBody        = 6 * transport.MaxFrame // a full frame, with every character escaped
	maxRequests    = 1024                   // at once, streams included
	defaultTimeout = 30 * time.Second
	maxTimeout     = time.Hour
	ioTimeout      = 10 * time.Second // for a client to send a body or take a write
)

// Options configure the API. Set Token or NoToken.
type Options struct {
	// Token is what a client shows in the header "Authorization: Bearer".
	Token string
	// NoToken lets in every program on this machine, though still no web page.
	NoToken bool
	// Hosts lists the hosts on the network, for GET /discover.
	Hosts func() []lan.Host
}

type api struct {
	node  *peer.Node
	opts  Options
	mux   *http.ServeMux
	slots *semaphore.Weighted
}

// New returns the API of node. It answers only clients on this machine.
func New(node *peer.Node, opts Options) (http.Handler, error) {
	if (opts.Token == "") != opts.NoToken {
		return nil, errors.New("the API needs either a token or NoToken")
	}
	a := &api{node: node, opts: opts, mux: http.NewServeMux(), slots: semaphore.NewWeighted(maxRequests)}
	for pattern, h := range map[string]handler{
		"GET /.well-known/acp.json": a.card,
		"GET /card":                 a.card,
		"GET /skills":               a.skills,
		"GET /status":               a.status,
		"GET /link":                 a.link,
		"GET /discover":             a.discover,
		"GET /peers":                a.peers,
		"GET /peer/{peer}":          a.peer,
		"POST /peers/connect":       a.connect,
		"POST /peer/{peer}/send":    a.send,
		"POST /message:send":        a.send,
		"POST /message:read":        a.markRead,
		"POST /reply":               a.reply,
		"GET /recv":                 a.receive,
		"GET /stream":               a.stream,
		"GET /tasks":                a.listTasks,
		"POST /tasks":               a.createTask,
		"POST /tasks/create":        a.createTask,
		"/tasks/{task}":             a.task,
		"/tasks/{task}/{action}":    a.task,
		"/":                         noRoute,
	} {
		a.mux.Handle(pattern, h)
	}
	return a, nil
}

func (a *api) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if err := a.admit(w, r); err != nil {
		writeError(w, err)
		return
	}
	if !a.slots.TryAcquire(1) {
		writeError(w, fmt.Errorf("%w: %d requests are in progress", peer.ErrLimit, maxRequests))
		return
	}
	defer a.slots.Release(1)
	a.mux.ServeHTTP(w, r)
}

func (a *api) admit(w http.ResponseWriter, r *http.Request) error {
	client, _, _ := net.SplitHostPort(r.RemoteAddr)
	// A page that rebinds its own name to 127.0.0.1 is same-origin, but shows that name in Host.
	if !IsLoopback(client) || !IsLoopback((&url.URL{Host: r.Host}).Hostname()) {
		return &failure{status: http.StatusForbidden, code: "ERR_FORBIDDEN", error: errors.New("the API answers only on loopback, by a loopback name")}
	}
	if site := r.Header.Get("Sec-Fetch-Site"); r.Header.Get("Origin") != "" || site != "" && site != "none" {
		return &failure{status: http.StatusForbidden, code: "ERR_FORBIDDEN", error: errors.New("the API is closed to web pages")}
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !a.opts.NoToken && (!strings.EqualFold(scheme, "Bearer") || subtle.ConstantTimeCompare([]byte(token), []byte(a.opts.Token)) != 1) {
		w.Header().Set("WWW-Authenticate", "Bearer")
		return &failure{status: http.StatusUnauthorized, code: "ERR_UNAUTHORIZED", error: errors.New("send the API token as Authorization: Bearer TOKEN")}
	}
	return nil
}

// IsLoopback reports whether host is localhost or a loopback address.
func IsLoopback(host string) bool { return loopback.IsHost(host) }

// A handler writes its answer, or returns an error to be written.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		writeError(w, err)
	}
}

func noRoute(_ http.ResponseWriter, r *http.Request) error {
	return fmt.Errorf("route %s %.80q %w", r.Method, r.URL.Path, peer.ErrNotFound)
}

type object = map[string]any

// encoding spares the reader a failure over a stray byte in an error's text.
var encoding = json.JoinOptions(json.Deterministic(true), jsontext.AllowInvalidUTF8(true))

func writeJSON(w http.ResponseWriter, status int, v any) error {
	text, err := json.Marshal(v, encoding)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write(append(text, '\n'))
	return nil
}

func ok(w http.ResponseWriter, v any) error { return writeJSON(w, http.StatusOK, v) }

// readJSON fills v from the body, which may be empty, and returns the body.
func readJSON(w http.ResponseWriter, r *http.Request, v any) ([]byte, error) {
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(ioTimeout))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, fmt.Errorf("%w: a frame has at most %d bytes", peer.ErrTooLarge, transport.MaxFrame)
	} else if err != nil {
		return nil, invalid("reading the body: %v", err)
	}
	_ = control.SetReadDeadline(time.Time{})
	if len(body) == 0 {
		return nil, nil
	}
	if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
		return nil, &failure{status: http.StatusUnsupportedMediaType, error: invalid("send the header Content-Type: application/json")}
	}
	body = bytes.TrimPrefix(body, []byte("\ufeff"))
	if err := json.Unmarshal(body, v); err != nil {
		if wrong, isType := errors.AsType[*json.SemanticError](err); isType {
			return nil, invalid("%.80s has the wrong type", cmp.Or(strings.TrimPrefix(string(wrong.JSONPointer), "/"), "the body"))
		}
		return nil, invalid("the body is not JSON in UTF-8: %.200s", strings.TrimPrefix(err.Error(), "jsontext: "))
	}
	return body, nil
}

// parseNumber returns a query parameter that may not be negative.
func parseNumber(r *http.Request, name string, fallback float64) (float64, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return fallback, nil
	}
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || !(n >= 0 && n < 1<<31) {
		return 0, invalid("%s is not a number from 0 to 2^31", name)
	}
	return n, nil
}

// withTimeout returns the request's context, ended after so many seconds, or the default if 0.
func withTimeout(r *http.Request, seconds float64) (context.Context, context.CancelFunc) {
	timeout := time.Duration(min(seconds, maxTimeout.Seconds()) * float64(time.Second))
	return context.WithTimeout(r.Context(), cmp.Or(timeout, defaultTimeout))
}

// orNull turns the empty string into JSON's null.
func orNull(s string) any {
	if s == "" {
		return nil
	}
	return s
}

func formatTime(t time.Time) string { return t.UTC().Format(peer.TimeFormat) }

func unixSeconds(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }
