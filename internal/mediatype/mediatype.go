// Package mediatype reads and edits Content-Type values.
package mediatype

import (
	"cmp"
	"mime"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/acp/acp/internal/syntax"
)

// GetBase returns a content type without its parameters, in lower case.
func GetBase(contentType string) string {
	name, _, _ := strings.Cut(contentType, ";")
	return strings.ToLower(syntax.TrimSpace(name))
}

// MatchesPattern reports whether a pattern such as image/* includes a media type or another pattern.
func MatchesPattern(pattern, name string) bool {
	kind, isWildcard := strings.CutSuffix(pattern, "*")
	return pattern == name || pattern == "*/*" || isWildcard && strings.HasSuffix(kind, "/") && strings.HasPrefix(name, kind)
}

// IntersectPatterns returns the media types and patterns that both lists include.
func IntersectPatterns(requested, offered []string) (common []string) {
	for _, a := range requested {
		for _, o := range offered {
			narrower := a
			if MatchesPattern(a, o) {
				narrower = o
			}
			if MatchesPattern(a, narrower) && MatchesPattern(o, narrower) && !slices.Contains(common, narrower) {
				common = append(common, narrower)
			}
		}
	}
	return common
}

// IsMultipart reports whether a content type is multipart/*.
func IsMultipart(contentType string) bool {
	const prefix = "multipart/"
	return len(contentType) > len(prefix) && syntax.EqualNames(contentType[:len(prefix)], prefix)
}

// GetParam returns a parameter of a content type, or "".
func GetParam(contentType, name string) string {
	if !strings.Contains(contentType, ";") {
		return ""
	}
	_, params, _ := mime.ParseMediaType(contentType)
	return params[name]
}

// SetParam sets a parameter of a content type. Parameters that cannot be read are dropped, as they would hide it.
func SetParam(contentType, name, value string) string {
	_, params, _ := mime.ParseMediaType(contentType)
	if params == nil {
		params = map[string]string{}
	}
	params[name] = value
	kind := cmp.Or(GetBase(contentType), "text/plain")
	return cmp.Or(mime.FormatMediaType(kind, params), kind)
}

// TrimPartialCharacter removes an incomplete UTF-8 sequence from the end of a prefix of text.
func TrimPartialCharacter(contentType string, prefix []byte) []byte {
	start := len(prefix) - 1
	for start > 0 && start > len(prefix)-utf8.UTFMax && !utf8.RuneStart(prefix[start]) {
		start--
	}
	if start < 0 || utf8.FullRune(prefix[start:]) || !isUTF8Text(contentType) {
		return prefix
	}
	return prefix[:start]
}

func isUTF8Text(contentType string) bool {
	name, charset := GetBase(contentType), GetParam(contentType, "charset")
	if charset != "" {
		return strings.EqualFold(charset, "utf-8")
	}
	return strings.HasPrefix(name, "text/") || strings.Contains(name, "json") || strings.HasSuffix(name, "xml") || strings.HasSuffix(name, "yaml")
}
