// Package syntax has the lexical rules of field values.
package syntax

import (
	"bytes"
	"encoding/hex"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Limits of field values.
const (
	MaxNumber = 1<<53 - 1
	MaxCursor = 128
	maxReason = 1024
)

// Text lets a rule apply to a string and to the bytes of a read buffer.
type Text interface{ string | []byte }

// IsValue reports whether s is UTF-8 without control characters.
func IsValue[S Text](s S) bool {
	for i := range len(s) {
		if s[i]-' ' > '~'-' ' {
			rest := string(s[i:])
			return utf8.ValidString(rest) && !strings.ContainsFunc(rest, unicode.IsControl)
		}
	}
	return true
}

// IsVisible reports whether s is one or more visible ASCII characters.
func IsVisible[S Text](s S) bool {
	for i := range len(s) {
		if s[i]-'!' > '~'-'!' {
			return false
		}
	}
	return len(s) > 0
}

// IsToken reports whether s can be a method or a field name.
func IsToken(s string) bool {
	return IsVisible(s) && !strings.ContainsAny(s, `"(),/:;<=>?@[\]{}`)
}

// IsCursor reports whether s can be an Event-Cursor.
func IsCursor(s string) bool { return len(s) <= MaxCursor && IsVisible(s) }

// TrimSpace removes the optional white space around a value.
func TrimSpace[S Text](s S) S {
	for len(s) > 0 && (s[0] == ' ' || s[0] == '\t') {
		s = s[1:]
	}
	for len(s) > 0 && (s[len(s)-1] == ' ' || s[len(s)-1] == '\t') {
		s = s[:len(s)-1]
	}
	return s
}

// ParseNumber reads a decimal number without sign or leading zeros.
func ParseNumber[S Text](s S) (n uint64, ok bool) {
	if len(s) == 0 || len(s) > 16 || s[0] == '0' && len(s) > 1 {
		return 0, false
	}
	for i := range len(s) {
		if s[i]-'0' > 9 {
			return 0, false
		}
		n = n*10 + uint64(s[i]-'0')
	}
	if n > MaxNumber {
		return 0, false
	}
	return n, true
}

// SplitList returns the items of a comma-separated value.
func SplitList(value string) (items []string) {
	for item := range strings.SplitSeq(value, ",") {
		if item = TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// FormatReason turns any text into a Reason.
func FormatReason(s string) string {
	s = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, s)
	return TrimSpace(strings.ToValidUTF8(s[:min(len(s), maxReason)], ""))
}

// AppendUUID appends the text form of id without allocating.
func AppendUUID(b []byte, id [16]byte) []byte {
	for _, group := range [...][]byte{id[:4], id[4:6], id[6:8], id[8:10]} {
		b = append(hex.AppendEncode(b, group), '-')
	}
	return hex.AppendEncode(b, id[10:])
}

// lowerHex has the value of each lower-case hex digit, and 0xff for all else.
var lowerHex = func() (table [256]byte) {
	for c := range table {
		table[c] = byte(strings.IndexByte("0123456789abcdef", byte(c)))
	}
	return table
}()

// ParseUUID reads a version 4 UUID in lower case.
func ParseUUID[S Text](s S) (id [16]byte, ok bool) {
	if len(s) != 36 || s[8] != '-' || s[13] != '-' || s[18] != '-' || s[23] != '-' {
		return id, false
	}
	var digitBits byte
	for i, offset := range [len(id)]uint8{0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34} {
		high, low := lowerHex[s[offset]], lowerHex[s[offset+1]]
		id[i], digitBits = high<<4|low, digitBits|high|low
	}
	if digitBits > 15 || id[6]>>4 != 4 || id[8]>>6 != 2 { // the version and the variant
		return [16]byte{}, false
	}
	return id, true
}

// Quote formats an untrusted value for an error message: escaped, and truncated to 120 bytes.
func Quote[S ~string](s S) string {
	const maxLength = 120
	if len(s) > maxLength {
		return strconv.Quote(string(s[:maxLength])) + "..."
	}
	return strconv.Quote(string(s))
}

// EqualNames compares field names. Equal lengths exclude Unicode case folding.
func EqualNames(a, b string) bool { return a == b || len(a) == len(b) && strings.EqualFold(a, b) }

// Version names the protocol in start lines, preambles and datagrams.
const Version = "ACP/1.0"

// MaxContentType is the size of the longest Content-Type.
const MaxContentType = 512

// IsContentType reports whether s can be a Content-Type.
func IsContentType(s string) bool { return len(s) <= MaxContentType && IsValue(s) }

// GetBodyField returns a value from the "Name: value" lines of a body, before the first empty one.
func GetBodyField(body []byte, name string) string {
	lines, _, _ := bytes.Cut(body, []byte("\n\n"))
	for line := range bytes.Lines(lines) {
		if value, ok := bytes.CutPrefix(line, []byte(name+": ")); ok {
			return strings.TrimSuffix(string(value), "\n")
		}
	}
	return ""
}
