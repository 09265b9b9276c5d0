package wire

import "fmt"

// A SessionCode says why a session was closed (§3.5).
type SessionCode uint64

// The session codes in use.
const (
	NoError                SessionCode = 0x0
	SessionUnauthorized    SessionCode = 0x2
	ProtocolViolation      SessionCode = 0x3
	InvalidRequestID       SessionCode = 0x4
	DuplicateTrackAlias    SessionCode = 0x5
	KeyValueFormatting     SessionCode = 0x6
	InvalidPath            SessionCode = 0x8
	MalformedPath          SessionCode = 0x9
	ControlMessageTimeout  SessionCode = 0x11
	AuthTokenCacheOverflow SessionCode = 0x13
	UnknownAuthTokenAlias  SessionCode = 0x17
	InvalidAuthority       SessionCode = 0x19
	MalformedAuthority     SessionCode = 0x1A
)

// A SessionError is a fault that ends the session.
type SessionError struct {
	Code   SessionCode
	Reason string
}

// Error returns the code and the reason.
func (e *SessionError) Error() string {
	return fmt.Sprintf("moqt: session closed with code %#x: %q", uint64(e.Code), e.Reason)
}

// Violation returns a PROTOCOL_VIOLATION.
func Violation(reason string) *SessionError { return &SessionError{ProtocolViolation, reason} }

// A RequestCode says why a request was refused (§10.6).
type RequestCode uint64

// The request codes in use.
const (
	InternalError           RequestCode = 0x0
	Unauthorized            RequestCode = 0x1
	NotSupported            RequestCode = 0x3
	ExcessiveLoad           RequestCode = 0x9
	DoesNotExist            RequestCode = 0x10
	InvalidRange            RequestCode = 0x11
	MalformedTrack          RequestCode = 0x12
	DuplicateSubscription   RequestCode = 0x19
	PrefixOverlap           RequestCode = 0x30
	InvalidJoiningRequestID RequestCode = 0x32
	UnsupportedExtension    RequestCode = 0x33
	redirect                RequestCode = 0x34
)

// A DoneCode says why a subscription ended (§10.11).
type DoneCode uint64

// The PUBLISH_DONE codes in use.
const (
	DoneInternalError DoneCode = 0x0
	DoneUnauthorized  DoneCode = 0x1
	DoneTrackEnded    DoneCode = 0x2
	DoneTooFarBehind  DoneCode = 0x5
	DoneUpdateFailed  DoneCode = 0x8
	DoneMalformed     DoneCode = 0x12
)

// Cancelled is the code for resetting a stream, and for STOP_SENDING (§3.3.3).
const Cancelled = 0x1
