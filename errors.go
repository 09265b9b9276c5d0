package acp

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/acp/acp/internal/syntax"
)

// An Error is a refusal: a status code of the protocol, and the Reason that names its cause.
// Under [errors.Is] it matches any Error with the same status, such as [ErrNotFound].
type Error struct {
	Status int
	Reason string
}

// Error returns the status and the reason.
func (e *Error) Error() string {
	return fmt.Sprintf("acp: %d %s: %s", e.Status, getStatusPhrase(e.Status), e.Reason)
}

// Is reports whether target is an Error with the same status.
func (e *Error) Is(target error) bool {
	t, ok := target.(*Error)
	return ok && t.Status == e.Status
}

// Refusals to compare with.
var (
	ErrUnauthenticated = &Error{StatusUnauthenticated, "no valid credentials"}
	ErrForbidden       = &Error{StatusForbidden, "not allowed"}
	ErrNotFound        = &Error{StatusNotFound, "no such dialog"}
	ErrTerminated      = &Error{StatusTerminated, "the dialog is terminated"}
	ErrTooLarge        = &Error{StatusTooLarge, "too large"}
	ErrModality        = &Error{StatusUnsupportedModality, "the modality was not agreed"}
	ErrInvalid         = &Error{StatusInvalid, "well formed but wrong"}
	ErrLimit           = &Error{StatusOverLimit, "over a limit"}
	ErrUnavailable     = &Error{StatusUnavailable, "the server is unavailable"}
)

// Errors that arise on this side of the connection.
var (
	// ErrClosed means that the Dialog, Client or Server was closed.
	ErrClosed = errors.New("acp: closed")
	// ErrIdentity means that a peer does not have the expected identity. Another binding would not help.
	ErrIdentity = errors.New("acp: identity check failed")
	// ErrQueued means that a call stopped waiting, but its work is stored and will still be sent.
	ErrQueued = errors.New("acp: still queued")
	// ErrWithdrawn means that an event was cancelled before it entered the log.
	ErrWithdrawn = errors.New("acp: withdrawn")
	// ErrOutcomeUnknown means that an event may be in a part of the log that was discarded.
	ErrOutcomeUnknown = errors.New("acp: outcome unknown: the log was discarded where the event may be")
	// ErrRolledBack means that the server lost an entry, as when it is restored from a backup.
	ErrRolledBack = errors.New("acp: the entry was rolled back")
	// ErrRewritten means that a turn ran again, and its answer does not continue what was streamed.
	ErrRewritten = errors.New("acp: the answer does not continue what was streamed")
	// ErrCancelled is the cause that ends the context of a cancelled turn. Its [AbortError] matches it too.
	ErrCancelled = errors.New("acp: cancelled")
	// ErrTurnTimeout is the cause that ends the context of a turn that has exceeded ServerOptions.TurnTimeout.
	ErrTurnTimeout = errors.New("acp: the turn has timed out")
	// ErrLeaseLost is the cause that ends the context of a turn that another server has taken over.
	ErrLeaseLost = errors.New("acp: another server took over the turn")
	// ErrSuspended means that a wait is open. An agent returns it, to be called again when the wait is settled: see [Await].
	ErrSuspended = errors.New("acp: the run is suspended")
	// ErrAgentCrashed is returned by an agent that has lost its work, as when a process that it relies on dies. The turn
	// runs again at once, as after a crash of the server, and with the same limits. Past those, the error aborts it.
	ErrAgentCrashed = errors.New("acp: the agent has crashed")
	// ErrWaitTimeout means that the timeout of a wait has passed without an answer.
	ErrWaitTimeout = errors.New("acp: the wait has timed out")
	// ErrBrokenChain means that a digest, link, checkpoint or signature fails verification.
	ErrBrokenChain = errors.New("acp: broken chain")
	// ErrDamaged means that a stored record is not what was written.
	ErrDamaged = errors.New("acp: damaged record")
)

// IsRetryable reports whether the call that returned err may succeed if it is repeated later: the server was
// unavailable, over a limit or needed fresh credentials, or a store or signer failed. A client and a server retry such
// failures of their own background work. It is false for [ErrQueued], as that work continues in the background.
//
// After a store failure a write may have happened, so repeat it with the same [Content.Key].
func IsRetryable(err error) bool {
	if errors.Is(err, ErrQueued) || errors.Is(err, ErrIdentity) {
		return false
	}
	if isDependencyError(err) {
		return true
	}
	refusal, ok := errors.AsType[*Error](err)
	return ok && isRetryableStatus(refusal.Status)
}

func isRetryableStatus(status int) bool {
	switch status {
	case StatusUnauthenticated, StatusOverLimit:
		return true
	case StatusNotImplemented, StatusVersionNotSupported:
		return false
	}
	return status >= StatusInternalError
}

// A storeError is a failure of the Store, such as a full disk. After one, the outcome of a write is unknown.
type storeError struct{ err error }

func (e *storeError) Error() string { return "the store failed: " + e.err.Error() }
func (e *storeError) Unwrap() error { return e.err }

func isStoreError(err error) bool {
	_, ok := errors.AsType[*storeError](err)
	return ok
}

// A keyError is a failure of a signer, or of Signatures.Keys.
type keyError struct{ err error }

func (e *keyError) Error() string { return e.err.Error() }
func (e *keyError) Unwrap() error { return e.err }

// isDependencyError reports whether err comes from the application's store or keys.
// Whatever such an error wraps, it is not a refusal of this package, and the operation may be retried.
func isDependencyError(err error) bool {
	_, isKeyError := errors.AsType[*keyError](err)
	return isKeyError || isStoreError(err)
}

// asRefusal returns the refusal in err, or nil if there is none.
func asRefusal(err error) *Error {
	if refusal, ok := errors.AsType[*Error](err); ok && !isDependencyError(err) {
		return refusal
	}
	return nil
}

// withDefaultStatus makes a refusal of an error from one of the application's checks.
func withDefaultStatus(status int, err error) *Error {
	if refusal, ok := errors.AsType[*Error](err); ok {
		return refusal
	}
	return newRefusal(status, "%v", err)
}

// withCause appends cause to err, unless cause is nil or err already matches it.
func withCause(err, cause error) error {
	if cause == nil || errors.Is(err, cause) {
		return err
	}
	return fmt.Errorf("%w: %w", err, cause)
}

func isDiskFull(err error) bool { return errors.Is(err, syscall.ENOSPC) }

var errNoDialog = newRefusal(StatusNotFound, "no such dialog: it never began here, or it expired or was deleted")

var errNoTurn = newRefusal(StatusInvalid, "only an input has a turn, and Content.Meta is set")

// newRefusal returns an Error whose reason is a valid field value.
func newRefusal(status int, format string, args ...any) *Error {
	return &Error{status, syntax.FormatReason(fmt.Sprintf(format, args...))}
}

func getStatusPhrase(status int) string {
	if phrase, ok := statusPhrases[status]; ok {
		return phrase
	}
	return "Status"
}

// The status codes of a response.
const (
	StatusOK                  = 200
	StatusReplay              = 206
	StatusBadRequest          = 400
	StatusUnauthenticated     = 401
	StatusForbidden           = 403
	StatusNotFound            = 404
	StatusConflict            = 409
	StatusTerminated          = 410
	StatusResync              = 412
	StatusTooLarge            = 413
	StatusUnsupportedModality = 415
	StatusInvalid             = 422
	StatusOverLimit           = 429
	StatusInternalError       = 500
	StatusNotImplemented      = 501
	StatusUnavailable         = 503
	StatusVersionNotSupported = 505
)

var statusPhrases = map[int]string{
	StatusOK:                  "OK",
	StatusReplay:              "Replay",
	StatusBadRequest:          "Bad Request",
	StatusUnauthenticated:     "Unauthenticated",
	StatusForbidden:           "Forbidden",
	StatusNotFound:            "Not Found",
	StatusConflict:            "Conflict",
	StatusTerminated:          "Terminated",
	StatusResync:              "Resync",
	StatusTooLarge:            "Too Large",
	StatusUnsupportedModality: "Unsupported Modality",
	StatusInvalid:             "Invalid",
	StatusOverLimit:           "Over Limit",
	StatusInternalError:       "Internal Error",
	StatusNotImplemented:      "Not Implemented",
	StatusUnavailable:         "Unavailable",
	StatusVersionNotSupported: "Version Not Supported",
}
