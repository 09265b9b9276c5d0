// Package admin serves an operator's pages for an [acp.Server]: its dialogs, their turns, and the actions that repair them.
//
// The pages are rendered on the server and embedded in the program. Every replica shows and changes the whole store.
package admin

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"html/template"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp"
)

// Options configure a [Handler]. Exactly one of Authenticate and Tokens is required. Every operator may do everything.
type Options struct {
	// Authenticate says who sends a request, as your own login does.
	Authenticate Authenticator
	// Tokens maps each operator's name to a secret of 16 bytes or more. An operator types it into
	// the sign-in page, which begins a session of 12 hours on all replicas, or sends it as a bearer token.
	Tokens map[string]string
	// Prefix is the path below which the handler is mounted, such as "/admin". Do not strip it from requests.
	Prefix string
	// Origins are other origins whose pages may post actions, such as "https://ops.example.com".
	Origins []string
	// Logger gets each action, with who did it. Default: [slog.Default].
	Logger *slog.Logger
}

// A Handler serves the pages. A request that accepts application/json gets their data.
type Handler struct {
	server      *acp.Server
	opts        Options
	tokens      tokenSet
	mux         *http.ServeMux
	crossOrigin *http.CrossOriginProtection
	templates   *template.Template
	counts      countCache
	samples     sampleHistory
	streams     *semaphore.Weighted

	ctx    context.Context // ends at Close
	cancel context.CancelFunc
}

const (
	maxFormBytes = 1 << 20
	// requestTimeout bounds a page or an action, but not an export or a stream.
	requestTimeout = time.Minute

	contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)

//go:embed templates static
var files embed.FS

var prefixPattern = regexp.MustCompile(`^(/[\w~-][\w.~-]*)*$`)

// NewHandler returns the pages of a server. It samples [acp.Server.Stats] for the charts until [Handler.Close].
func NewHandler(server *acp.Server, opts *Options) (*Handler, error) {
	switch {
	case server == nil:
		return nil, errors.New("admin: NewHandler needs a server")
	case opts == nil || (opts.Authenticate == nil) == (len(opts.Tokens) == 0):
		return nil, errors.New("admin: exactly one of Options.Authenticate and Options.Tokens must be set")
	case !prefixPattern.MatchString(opts.Prefix):
		return nil, fmt.Errorf(`admin: Options.Prefix must be empty or a path without a final slash, such as "/admin", got %q`, opts.Prefix)
	}
	tokens, err := newTokenSet(opts.Tokens)
	if err != nil {
		return nil, err
	}
	h := &Handler{server: server, opts: *opts, tokens: tokens, mux: http.NewServeMux(), crossOrigin: http.NewCrossOriginProtection(), streams: semaphore.NewWeighted(maxStreams)}
	h.opts.Logger = cmp.Or(opts.Logger, slog.Default())
	if opts.Authenticate == nil {
		h.opts.Authenticate = tokens.authenticate
	}
	for _, origin := range opts.Origins {
		if err := h.crossOrigin.AddTrustedOrigin(origin); err != nil {
			return nil, fmt.Errorf("admin: Options.Origins: %w", err)
		}
	}
	h.templates = template.Must(template.New("").Funcs(h.getTemplateFuncs()).ParseFS(files, "templates/*.html"))
	h.addRoutes()
	h.ctx, h.cancel = context.WithCancel(context.Background())
	go h.samples.collect(h.ctx, server)
	return h, nil
}

// Close stops the sampling and ends the live streams. Call it before [http.Server.Shutdown], which waits for them.
func (h *Handler) Close() error {
	h.cancel()
	return nil
}

// A request is an HTTP request with its response.
type request struct {
	*http.Request
	response http.ResponseWriter
	operator string // or "" before authentication
}

func (r *request) acceptsJSON() bool {
	return strings.Contains(r.Header.Get("Accept"), "application/json")
}

type handlerFunc func(*request) error

func (h *Handler) addRoutes() {
	handle := func(method, path string, serve handlerFunc) {
		h.mux.HandleFunc(strings.TrimSpace(method+" "+h.opts.Prefix+path), func(w http.ResponseWriter, httpRequest *http.Request) {
			r := &request{Request: httpRequest, response: w}
			if err := h.checkRequest(r, serve); err != nil {
				h.writeError(r, err)
			}
		})
	}
	handlePage := func(method, path string, serve handlerFunc) {
		handle(method, path, h.requireOperator(func(r *request) error {
			ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
			defer cancel()
			return serve(&request{r.WithContext(ctx), r.response, r.operator})
		}))
	}
	handlePage("GET", "/{$}", h.serveOverview)
	handlePage("GET", "/turns/{state}", h.serveTurns)
	handlePage("GET", "/dialogs", h.serveDialogs)
	handlePage("GET", "/dialogs/{id}", h.serveDialog)
	handlePage("POST", "/dialogs/{id}/{action}", h.serveAction)
	handlePage("", "/", func(r *request) error {
		return newError(http.StatusNotFound, "there is no route for %s %s", r.Method, r.URL.Path)
	})
	handle("GET", "/dialogs/{id}/transcript", h.requireOperator(h.serveTranscript))
	handle("GET", "/dialogs/{id}/events", h.requireOperator(h.serveEvents))
	handle("GET", "/static/{name}", func(r *request) error {
		http.ServeFileFS(r.response, r.Request, files, "static/"+r.PathValue("name"))
		return nil
	})
	if len(h.tokens) > 0 {
		handle("POST", "/sign-in", h.serveSignIn)
		handle("POST", "/sign-out", h.serveSignOut)
	}
}

// ServeHTTP implements [http.Handler].
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", contentSecurityPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")
	http.MaxBytesHandler(h.mux, maxFormBytes).ServeHTTP(w, r)
}

// checkRequest calls serve, unless another site has sent the request to change something.
func (h *Handler) checkRequest(r *request, serve handlerFunc) error {
	if err := h.crossOrigin.Check(r.Request); err != nil {
		h.opts.Logger.Warn("a cross-site request to the admin pages was refused", "path", r.URL.Path, "origin", r.Header.Get("Origin"), "remote", r.RemoteAddr)
		return newError(http.StatusForbidden, "%v", err)
	}
	return serve(r)
}

func parseForm(r *request) error {
	err := r.ParseForm()
	if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
		return newError(http.StatusRequestEntityTooLarge, "a form may have %d bytes", maxFormBytes)
	} else if err != nil {
		return newError(http.StatusBadRequest, "the form is malformed: %v", err)
	}
	return nil
}

// A page is what every template gets.
type page struct {
	Title      string
	Section    string // of the navigation
	IsLive     bool   // the browser refreshes it
	Data       any
	Operator   string
	HasSession bool
	Counts     map[acp.TurnState]int
}

// writePage responds with a template, or with its data as JSON.
func (h *Handler) writePage(r *request, status int, name string, p page) error {
	var body bytes.Buffer
	var err error
	contentType := "text/html; charset=utf-8"
	if r.acceptsJSON() {
		contentType = "application/json"
		err = json.MarshalWrite(&body, p.Data, jsontext.AllowInvalidUTF8(true), jsonv1.FormatDurationAsNano(true), json.Deterministic(true))
	} else {
		if p.Operator, p.HasSession = r.operator, len(h.tokens) > 0; r.operator != "" && status == http.StatusOK {
			p.Counts, _ = h.counts.get(r.Context(), h.server.Store()) // the navigation can do without them
		}
		err = h.templates.ExecuteTemplate(&body, name+".html", p)
	}
	if err != nil {
		return err
	}
	r.response.Header().Set("Content-Type", contentType)
	r.response.WriteHeader(status)
	_, _ = body.WriteTo(r.response) // it fails only if the browser has gone
	return nil
}

func newError(status int, format string, args ...any) error {
	return &acp.Error{Status: status, Reason: fmt.Sprintf(format, args...)}
}

// writeError shows an operator any error in full.
func (h *Handler) writeError(r *request, err error) {
	status, message := http.StatusInternalServerError, err.Error()
	if refusal, ok := errors.AsType[*acp.Error](err); ok {
		status, message = refusal.Status, refusal.Reason
	} else if r.Context().Err() == nil {
		h.opts.Logger.Error("an admin request has failed", "path", r.URL.Path, "error", err)
	}
	if http.StatusText(status) == "" { // ACP has statuses that HTTP lacks
		status = http.StatusConflict
	}
	name, title, back := "error", http.StatusText(status), h.opts.Prefix+"/"
	if status == http.StatusUnauthorized && len(h.tokens) > 0 {
		name, title, back = "sign-in", "Sign in", h.getReturnPath(r)
		r.response.Header().Set("WWW-Authenticate", "Bearer")
	} else if id, err := acp.ParseADID(r.PathValue("id")); err == nil && r.Method == http.MethodPost && status != http.StatusNotFound {
		back = h.formatDialogPath(id)
	}
	_ = h.writePage(r, status, name, page{Title: title, Data: errorView{message, back, r.Method == http.MethodPost}}) // an errorView always renders
}

type errorView struct {
	Error       string
	Back        string `json:"-"`
	IsSubmitted bool   `json:"-"`
}

func (h *Handler) formatDialogPath(id acp.ADID) string {
	return h.opts.Prefix + "/dialogs/" + id.String()
}

func parseDialogID(r *request) (acp.ADID, error) {
	id, err := acp.ParseADID(r.PathValue("id"))
	if err != nil {
		return id, newError(http.StatusBadRequest, "%v", err)
	}
	return id, nil
}
