package httpapi

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"

	"github.com/acp/acp/peer"
)

// statuses gives the HTTP status of each code.
var statuses = map[string]int{
	"ERR_INVALID_REQUEST":    http.StatusBadRequest,
	"ERR_AMBIGUOUS_PEER":     http.StatusBadRequest,
	"ERR_INVALID_SIGNATURE":  http.StatusBadRequest,
	"ERR_REPLAY_DETECTED":    http.StatusBadRequest,
	"ERR_INVALID_TOKEN":      http.StatusBadRequest,
	"ERR_UNTRUSTED":          http.StatusForbidden,
	"ERR_NOT_FOUND":          http.StatusNotFound,
	"ERR_TIMEOUT":            http.StatusRequestTimeout,
	"ERR_ILLEGAL_TRANSITION": http.StatusConflict,
	"ERR_EVENTS_LOST":        http.StatusGone,
	"ERR_MSG_TOO_LARGE":      http.StatusRequestEntityTooLarge,
	"ERR_LIMIT":              http.StatusTooManyRequests,
	"ERR_NOT_CONNECTED":      http.StatusServiceUnavailable,
}

// A failure adds to an error, or overrides what its code implies.
type failure struct {
	error
	status int
	code   string
	more   object
}

func (f *failure) Unwrap() error { return f.error }

func errorBody(err error) (status int, body object) {
	f, _ := errors.AsType[*failure](err)
	f = cmp.Or(f, &failure{})
	code := cmp.Or(f.code, peer.Code(err))
	body = object{"ok": false, "error_code": code, "error": err.Error()}
	maps.Copy(body, f.more)
	return cmp.Or(f.status, statuses[code], http.StatusInternalServerError), body
}

func writeError(w http.ResponseWriter, err error) {
	status, body := errorBody(err)
	_ = writeJSON(w, status, body)
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", peer.ErrInvalid, fmt.Sprintf(format, args...))
}
