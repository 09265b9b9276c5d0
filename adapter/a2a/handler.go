package acpa2a

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// Options configure a handler. Address and Card are required.
type Options struct {
	// Address is the agent's. Clients of other bindings reach the same dialogs if they dial the same path and identity.
	Address acp.Address
	// Card describes the agent. A request for a capability or an input mode that it does not declare is refused.
	Card *a2a.AgentCard
	// ExtendedCard is returned to authenticated callers, if Card declares that capability.
	ExtendedCard *a2a.AgentCard
	// Authenticate says who has sent a request. The server's [acp.Authorizer] is then asked too. Default: the account
	// whose Subject is the name of the authenticated a2asrv.User that an interceptor has set. Without one the request is refused.
	Authenticate Authenticator
	// Interceptors run around each request, before Authenticate.
	Interceptors []a2asrv.CallInterceptor
	// Pusher is required if Card declares push notifications. Without it they are refused.
	Pusher *Pusher
	// TTL is how long a new context is kept after its last use. Default: the server's Limits.TTL.
	TTL time.Duration
}

// An Authenticator returns the sender of a request. It sets the Account, and may set Device and Grant.
// The text of its error is not sent, unless that is an [*acp.Error].
type Authenticator func(ctx context.Context, call *a2asrv.CallContext) (acp.Caller, error)

// BearerToken returns an Authenticator for the token in the Authorization header. The account is the token's issuer and subject.
// It refuses a token that is bound to a key, since an A2A request does not prove possession of that key.
func BearerToken(verify acp.TokenVerifier) Authenticator {
	return func(ctx context.Context, call *a2asrv.CallContext) (acp.Caller, error) {
		values, _ := call.ServiceParams().Get("authorization")
		scheme, token, _ := strings.Cut(strings.Join(values, ","), " ")
		if token = strings.TrimSpace(token); len(values) != 1 || !strings.EqualFold(scheme, "Bearer") || token == "" {
			return acp.Caller{}, &acp.Error{Status: acp.StatusUnauthenticated, Reason: "the request needs one bearer token in Authorization"}
		}
		grant, err := verify(ctx, token)
		if err == nil && grant.Workload != "" {
			err = &acp.Error{Status: acp.StatusUnauthenticated, Reason: "the token is bound to a key, so it is not accepted over A2A"}
		}
		return acp.Caller{Account: acp.Account{Issuer: grant.Issuer, Subject: grant.Subject}, Grant: grant}, err
	}
}

func authenticateUser(_ context.Context, call *a2asrv.CallContext) (acp.Caller, error) {
	if call.User == nil || !call.User.Authenticated {
		return acp.Caller{}, a2a.ErrUnauthenticated
	}
	return acp.Caller{Account: acp.Account{Subject: call.User.Name}}, nil
}

type handler struct {
	server    *acp.Server
	opts      Options
	summaries *summaryCache
}

// NewHandler returns a handler that serves the agent of a server to A2A clients. Pass it to a2asrv.NewJSONRPCHandler,
// a2asrv.NewRESTHandler or a2agrpc.NewHandler. It keeps only a cache, so any replica can serve any request.
// Its streams end when the server stops, so shut that down first.
func NewHandler(server *acp.Server, opts *Options) (a2asrv.RequestHandler, error) {
	switch {
	case server == nil || opts == nil || opts.Card == nil:
		return nil, errors.New("acpa2a: NewHandler needs a server and Options.Card")
	case opts.Card.Capabilities.PushNotifications != (opts.Pusher != nil):
		return nil, errors.New("acpa2a: Options.Pusher must be set if and only if Card.Capabilities.PushNotifications is")
	case opts.TTL != 0 && opts.TTL < time.Second:
		return nil, fmt.Errorf("acpa2a: Options.TTL must be 0 or >= 1s, got %v", opts.TTL)
	}
	if _, err := acp.ParseAddress(opts.Address.String()); err != nil {
		return nil, fmt.Errorf("acpa2a: Options.Address needs the agent's https URI and identity: %w", err)
	}
	enforcer, err := a2asrv.NewAgentCardEnforcer(opts.Card)
	if err != nil {
		return nil, fmt.Errorf("acpa2a: Options.Card: %w", err)
	}
	h := &handler{server, *opts, newSummaryCache()}
	if h.opts.Authenticate == nil {
		h.opts.Authenticate = authenticateUser
	}
	if opts.Pusher != nil {
		if err := opts.Pusher.bindServer(server); err != nil {
			return nil, err
		}
	}
	server.RegisterHandler()
	return &a2asrv.InterceptedHandler{Handler: h, Interceptors: append(slices.Clip(opts.Interceptors), enforcer)}, nil
}

func (h *handler) authenticate(ctx context.Context) (acp.Caller, error) {
	call, _ := a2asrv.CallContextFrom(ctx) // the InterceptedHandler has set it
	caller, err := h.opts.Authenticate(ctx, call)
	if _, isRefusal := errors.AsType[*acp.Error](err); !isRefusal && (err != nil || caller.Account.IsZero() && caller.Device == "") {
		err = a2a.ErrUnauthenticated
	}
	caller.Address = h.opts.Address
	return caller, err
}

var errorsByStatus = map[int]error{
	acp.StatusBadRequest: a2a.ErrInvalidParams, acp.StatusInvalid: a2a.ErrInvalidParams, acp.StatusTooLarge: a2a.ErrInvalidParams,
	acp.StatusUnauthenticated: a2a.ErrUnauthenticated, acp.StatusForbidden: a2a.ErrUnauthorized, acp.StatusNotFound: a2a.ErrTaskNotFound,
	acp.StatusTerminated: a2a.ErrUnsupportedOperation, acp.StatusUnsupportedModality: a2a.ErrUnsupportedContentType,
}

// toA2AError returns the A2A error for a refusal, and any other error as it is.
func toA2AError(err error) error {
	refusal, ok := errors.AsType[*acp.Error](err)
	if !ok {
		return err
	}
	if mapped := errorsByStatus[refusal.Status]; mapped != nil {
		return a2a.NewError(mapped, refusal.Reason)
	}
	return a2a.NewError(a2a.ErrServerError, refusal.Reason)
}

// convertError replaces a named result with its A2A error.
func convertError(err *error) { *err = toA2AError(*err) }

// isHidden reports whether err means that a dialog is absent or another owner's. A caller is not told which.
func isHidden(err error) bool {
	return errors.Is(err, acp.ErrNotFound) || errors.Is(err, acp.ErrForbidden)
}

// An openedTask is a task that its owner has read.
type openedTask struct {
	*taskView
	dialog *acp.CallerDialog
	info   acp.DialogInfo
}

// loadTask reads the task that begins at seq, as of the entry at through.
func loadTask(ctx context.Context, d *acp.CallerDialog, info acp.DialogInfo, seq, through uint64) (*openedTask, error) {
	view := newTaskView(d, func(asset acp.Asset) (io.ReadCloser, error) {
		content, _, err := d.OpenAsset(ctx, asset.Ref)
		return content, err
	}, info, seq)
	return &openedTask{view, d, info}, view.load(ctx, info, through)
}

// openTask reads a task of the request's sender.
func (h *handler) openTask(ctx context.Context, id a2a.TaskID) (*openedTask, error) {
	caller, err := h.authenticate(ctx)
	if err != nil {
		return nil, err
	}
	dialogID, seq, err := parseTaskID(id)
	if err != nil {
		return nil, err
	}
	return readTask(ctx, h.server.DialogForCaller(caller, dialogID), seq)
}

func readTask(ctx context.Context, d *acp.CallerDialog, seq uint64) (*openedTask, error) {
	info, err := d.Info(ctx)
	if isHidden(err) {
		return nil, a2a.ErrTaskNotFound
	} else if err != nil {
		return nil, err
	}
	return loadTask(ctx, d, info, seq, info.Tail.Seq)
}

// findContext returns the dialog of a context: the caller's dialog with that ADID, or else the one that the ID names.
// Its info is zero if it does not exist.
func (h *handler) findContext(ctx context.Context, caller acp.Caller, contextID string) (*acp.CallerDialog, acp.DialogInfo, error) {
	if id, err := acp.ParseADID(contextID); err == nil && id.String() == contextID && !id.IsZero() {
		d := h.server.DialogForCaller(caller, id)
		if info, err := d.Info(ctx); !isHidden(err) {
			return d, info, err
		}
	}
	d := h.server.DialogForCaller(caller, caller.DeriveADID("\x00a2a "+contextID))
	info, err := d.Info(ctx)
	if errors.Is(err, acp.ErrNotFound) {
		err = nil
	}
	return d, info, err
}

func checkHistoryLength(length *int) error {
	if length != nil && *length < 0 {
		return fmt.Errorf("historyLength must be >= 0, got %d: %w", *length, a2a.ErrInvalidParams)
	}
	return nil
}

// GetTask implements [a2asrv.RequestHandler].
func (h *handler) GetTask(ctx context.Context, request *a2a.GetTaskRequest) (_ *a2a.Task, err error) {
	defer convertError(&err)
	if err := checkHistoryLength(request.HistoryLength); err != nil {
		return nil, err
	}
	t, err := h.openTask(ctx, request.ID)
	if err != nil {
		return nil, err
	}
	return t.getTask(request.HistoryLength), nil
}

// maxCancelAttempts bounds how often CancelTask follows a task that moves between running and waiting.
const maxCancelAttempts = 10

// CancelTask implements [a2asrv.RequestHandler].
func (h *handler) CancelTask(ctx context.Context, request *a2a.CancelTaskRequest) (_ *a2a.Task, err error) {
	defer convertError(&err)
	t, err := h.openTask(ctx, request.ID)
	for attempt := 0; err == nil; attempt++ {
		switch state := t.getRecord().state; {
		case state == a2a.TaskStateCanceled:
			return t.getTask(nil), nil
		case state.Terminal() || attempt == maxCancelAttempts:
			return nil, fmt.Errorf("the task is in the state %s: %w", state, a2a.ErrTaskNotCancelable)
		}
		if err = t.cancel(ctx); err == nil || errors.Is(err, acp.ErrInvalid) { // its wait has just been settled
			t, err = readTask(ctx, t.dialog, t.seq)
		}
	}
	return nil, err
}

func (t *openedTask) cancel(ctx context.Context) (err error) {
	record := t.getRecord()
	if inputs := t.index.listOpenInputs(record); len(inputs) > 0 {
		return t.dialog.Cancel(ctx, inputs[0])
	}
	content := acp.Content{ContentType: addParam(chat.TextType, paramCancel, strconv.FormatUint(t.seq, 10)), Body: []byte("Cancel."), Meta: true}
	if len(record.waits) > 0 && isExecutorWait(record.waits[0].Name) {
		content.Meta = false
		content = content.Settling(record.waits[0])
	} else if len(record.waits) > 0 {
		content = acp.CancelRun(record.waits[0])
	}
	_, err = t.dialog.Append(ctx, content)
	return err
}

// GetExtendedAgentCard implements [a2asrv.RequestHandler].
func (h *handler) GetExtendedAgentCard(ctx context.Context, _ *a2a.GetExtendedAgentCardRequest) (_ *a2a.AgentCard, err error) {
	defer convertError(&err)
	caller, err := h.authenticate(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := h.server.ListForCaller(ctx, caller, &acp.ListOptions{Limit: 1}); err != nil { // it asks the Authorizer
		return nil, err
	}
	if h.opts.ExtendedCard == nil {
		return nil, a2a.ErrExtendedCardNotConfigured
	}
	return h.opts.ExtendedCard, nil
}
