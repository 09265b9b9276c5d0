package syntax

import (
	"strings"
	"sync/atomic"
	"time"
)

// A cachedTimestamp is a millisecond with its text, which the entries of a busy process share.
type cachedTimestamp struct {
	unixMilli int64
	text      string
}

var lastTimestamp atomic.Pointer[cachedTimestamp]

// FormatNow returns the current time as a Timestamp.
func FormatNow() string {
	now, s := time.Now(), lastTimestamp.Load()
	if s == nil || s.unixMilli != now.UnixMilli() {
		s = &cachedTimestamp{now.UnixMilli(), now.UTC().Format("2006-01-02T15:04:05.000Z")}
		lastTimestamp.Store(s)
	}
	return s.text
}

// ParseTimestamp reads RFC 3339, which also allows "t", "z" and a leap second.
func ParseTimestamp(s string) (time.Time, error) {
	t, err := time.Parse(time.RFC3339, s)
	if err != nil && len(s) > 19 && IsVisible(s) {
		if s[16:19] == ":60" {
			s = s[:16] + ":59" + s[19:]
		}
		return time.Parse(time.RFC3339, strings.ToUpper(s))
	}
	return t, err
}
