// Package acphttp serves the dialogs of an [acp.Server] over plain HTTP, behind the application's own authentication:
//
//   - /dialogs is a JSON and Server-Sent Events API, which /openapi.json describes;
//   - /chat is for the default transport of the Vercel AI SDK, and so for useChat;
//   - /ag-ui is for AG-UI clients.
//
// The handler keeps no state, so any replica can serve any request.
package acphttp

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/rs/cors"

	"github.com/acp/acp"
)

// Options configure a handler. Address and Authenticate are required.
type Options struct {
	// Address is the agent's. Clients of other bindings reach the same dialogs if they dial the same path and identity.
	Address acp.Address
	// Authenticate says who has sent a request. The server's [acp.Authorizer] is then asked too.
	Authenticate Authenticator
	// Origins lists the other origins, such as "https://app.example.com", whose pages may call the handler with credentials.
	Origins []string
	// MaxBody is the size of the largest request, except an upload of an asset. Default: 32 MiB.
	MaxBody int64
	// TTL is how long a new dialog is kept after its last use. Default: the server's Limits.TTL.
	TTL time.Duration
	// KeepAlive is the interval of the comments that keep a proxy from closing an event stream. Default: 15 s.
	KeepAlive time.Duration
}

// An Authenticator returns the sender of a request. It sets the Account, and may set Device and Grant.
// An error gives 401, and its text is not sent, unless it is an [*acp.Error], which is sent as it is.
type Authenticator func(r *http.Request) (acp.Caller, error)

// BearerToken returns an Authenticator for the token in the Authorization header. The account is the token's issuer and subject.
// It refuses a token that is bound to a key, since an HTTP request does not prove possession of that key.
func BearerToken(verify acp.TokenVerifier) Authenticator {
	if verify == nil {
		return nil
	}
	return func(r *http.Request) (acp.Caller, error) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if token = strings.TrimSpace(token); !strings.EqualFold(scheme, "Bearer") || token == "" {
			return acp.Caller{}, newError(http.StatusUnauthorized, "the request needs a bearer token in Authorization")
		}
		switch grant, err := verify(r.Context(), token); {
		case errors.As(err, new(*acp.Error)):
			return acp.Caller{}, err
		case err != nil:
			return acp.Caller{}, newError(http.StatusUnauthorized, "%v", err)
		case grant.Workload != "":
			return acp.Caller{}, newError(http.StatusUnauthorized, "the token is bound to a key, so it is not accepted over plain HTTP")
		default:
			return acp.Caller{Account: acp.Account{Issuer: grant.Issuer, Subject: grant.Subject}, Grant: grant}, nil
		}
	}
}

type handler struct {
	server            *acp.Server
	opts              Options
	crossOrigin       http.CrossOriginProtection
	bodies, histories memoryBudget
}

//go:embed openapi.json
var openAPIDocument []byte

var routes = map[string]func(*exchange) error{
	"GET /dialogs":                       (*exchange).listDialogs,
	"POST /dialogs":                      (*exchange).createDialog,
	"GET /dialogs/{dialog}":              withDialog((*exchange).writeDialog),
	"PATCH /dialogs/{dialog}":            withDialog((*exchange).updateDialog),
	"DELETE /dialogs/{dialog}":           (*exchange).deleteDialog,
	"GET /dialogs/{dialog}/entries":      withDialog((*exchange).listEntries),
	"GET /dialogs/{dialog}/events":       withDialog((*exchange).streamEvents),
	"POST /dialogs/{dialog}/messages":    (*exchange).sendMessage,
	"GET /dialogs/{dialog}/waits":        withDialog((*exchange).listWaits),
	"POST /dialogs/{dialog}/cancel":      withDialog((*exchange).cancelTurn),
	"POST /dialogs/{dialog}/retry":       withDialog((*exchange).retryRun),
	"POST /dialogs/{dialog}/forks":       withDialog((*exchange).forkDialog),
	"POST /dialogs/{dialog}/assets":      withDialog((*exchange).uploadAsset),
	"GET /dialogs/{dialog}/assets/{ref}": withDialog((*exchange).downloadAsset),

	"POST /chat":                (*exchange).submitChat,
	"GET /chat/{chat}/stream":   withThread((*exchange).resumeChat),
	"GET /chat/{chat}/messages": withThread((*exchange).listChatMessages),
	"POST /chat/{chat}/stop":    withThread((*exchange).stopThread),
	"DELETE /chat/{chat}":       withThread((*exchange).deleteThread),

	"POST /ag-ui":             (*exchange).runAGUI,
	"POST /ag-ui/{chat}/stop": withThread((*exchange).stopThread),
}

// NewHandler returns the handler for a server. To mount it under a path, use [http.StripPrefix].
// Its event streams end when the server stops, so shut that down before the [http.Server].
func NewHandler(server *acp.Server, opts *Options) (http.Handler, error) {
	switch {
	case server == nil:
		return nil, errors.New("acphttp: NewHandler needs a server")
	case opts == nil || opts.Authenticate == nil:
		return nil, errors.New("acphttp: a handler needs Options.Authenticate, such as acphttp.BearerToken")
	case opts.MaxBody < 0 || opts.MaxBody > 1<<30 || opts.KeepAlive < 0 || opts.TTL != 0 && opts.TTL < time.Second:
		return nil, fmt.Errorf("acphttp: Options.MaxBody must be 0 to 1 GiB, KeepAlive >= 0, and TTL 0 or >= 1s, got %d, %v and %v", opts.MaxBody, opts.KeepAlive, opts.TTL)
	}
	if _, err := acp.ParseAddress(opts.Address.String()); err != nil {
		return nil, fmt.Errorf("acphttp: Options.Address needs the agent's https URI and identity: %w", err)
	}
	h := &handler{server: server, opts: *opts}
	h.opts.MaxBody, h.opts.KeepAlive = cmp.Or(opts.MaxBody, 32<<20), cmp.Or(opts.KeepAlive, 15*time.Second)
	h.bodies = memoryBudget{subject: "requests", ownerLimit: 2 * h.opts.MaxBody, totalLimit: 8 * h.opts.MaxBody}
	h.histories = memoryBudget{subject: "history", ownerLimit: 4 * maxTranscriptBytes, totalLimit: 16 * maxTranscriptBytes}
	for _, origin := range opts.Origins {
		if err := h.crossOrigin.AddTrustedOrigin(origin); err != nil || strings.Contains(origin, "*") {
			return nil, fmt.Errorf("acphttp: each of Options.Origins must be scheme://host[:port] without a wildcard, got %q", origin)
		}
	}

	server.RegisterHandler()
	mux := http.NewServeMux()
	for pattern, route := range routes {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) { h.serve(w, r, route) })
	}
	mux.HandleFunc("GET /openapi.json", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", jsonType)
		_, _ = w.Write(openAPIDocument)
	})
	if len(opts.Origins) == 0 {
		return mux, nil
	}
	return cors.New(cors.Options{
		AllowedOrigins: opts.Origins, AllowedHeaders: []string{"*"}, AllowCredentials: true, MaxAge: 600,
		AllowedMethods: []string{http.MethodGet, http.MethodPost, http.MethodPatch, http.MethodDelete},
	}).Handler(mux), nil
}

// An exchange is one authenticated request, with its response.
type exchange struct {
	*handler
	w      http.ResponseWriter
	r      *http.Request
	ctx    context.Context
	caller acp.Caller

	body, history reservation
}

func (h *handler) serve(w http.ResponseWriter, r *http.Request, route func(*exchange) error) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	x := &exchange{handler: h, w: w, r: r, ctx: r.Context()}
	defer x.body.release()
	defer x.history.release()
	err := x.authenticate()
	if err == nil {
		err = route(x)
	}
	if err != nil {
		x.writeError(err)
	}
}

func (x *exchange) authenticate() (err error) {
	if x.crossOrigin.Check(x.r) != nil {
		return newError(http.StatusForbidden, "the request comes from the origin %.100q, which is not allowed", x.r.Header.Get("Origin"))
	}
	switch x.caller, err = x.opts.Authenticate(x.r); {
	case errors.As(err, new(*acp.Error)):
		return err
	case err != nil || x.caller.Account.IsZero() && x.caller.Device == "":
		return newError(http.StatusUnauthorized, "the request is not authenticated")
	}
	owner := cmp.Or(x.caller.Account.Identity(), x.caller.Device)
	x.caller.Address, x.body, x.history = x.opts.Address, reservation{budget: &x.bodies, owner: owner}, reservation{budget: &x.histories, owner: owner}
	return nil
}

func (x *exchange) getDialog(id acp.ADID) *acp.CallerDialog {
	return x.server.DialogForCaller(x.caller, id)
}

// getDevice returns the Author of the caller's entries.
func (x *exchange) getDevice() acp.Identity {
	return cmp.Or(x.caller.Device, x.caller.Account.Identity())
}
