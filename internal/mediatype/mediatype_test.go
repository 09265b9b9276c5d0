package mediatype

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestMatchesPattern(t *testing.T) {
	for pattern, expected := range map[string]bool{"*/*": true, "image/*": true, "image/png": true, "image/p*": false, "text/*": false, "*": false} {
		assert.Equal(t, expected, MatchesPattern(pattern, "image/png"), pattern)
	}
}

func TestBaseIgnoresCaseAndParameters(t *testing.T) {
	assert.Equal(t, "text/plain", GetBase("Text/Plain ; charset=utf-8"))
	assert.True(t, IsMultipart("Multipart/Mixed; boundary=b"))
	assert.False(t, IsMultipart("multipart/"))
}

func TestSetParamCanBeReadBack(t *testing.T) {
	for contentType, expected := range map[string]string{
		"":                    "text/plain; q=1",
		"text/html; a=b; q=0": "text/html; a=b; q=1",
		`text/html; a="`:      "text/html; q=1",
	} {
		actual := SetParam(contentType, "q", "1")
		assert.Equal(t, expected, actual)
		assert.Equal(t, "1", GetParam(actual, "q"))
	}
}

func TestOnlyUTF8TextIsTrimmed(t *testing.T) {
	const text = "a😀"
	for length := range len(text) {
		prefix := []byte(text[:length])
		for _, contentType := range []string{"text/plain", "application/ld+json", "x/y; charset=UTF-8"} {
			assert.Equal(t, text[:min(length, 1)], string(TrimPartialCharacter(contentType, prefix)), contentType)
		}
		for _, contentType := range []string{"image/png", "text/plain; charset=latin1"} {
			assert.Equal(t, prefix, TrimPartialCharacter(contentType, prefix), contentType)
		}
	}
	assert.Equal(t, text, string(TrimPartialCharacter("text/plain", []byte(text))))
}
