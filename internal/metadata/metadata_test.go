package metadata

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMergedUpdateHasTheEffectOfBoth(t *testing.T) {
	merged, err := Merge("", Update{Title: new("a"), Archived: new(true), Values: map[string]string{"x": "1", "y": ""}})
	require.NoError(t, err)
	merged, err = Merge(merged, Update{Title: new(""), Values: map[string]string{"x": "2"}})
	require.NoError(t, err)
	assert.JSONEq(t, `{"archived":true,"values":{"x":"2","z":"3"}}`, Overlay(`{"title":"old","values":{"y":"0","z":"3"}}`, merged))
}

func TestFormatPreview(t *testing.T) {
	for text, expected := range map[string]string{
		"":                                "",
		"\n  one\r\n\ttwo \x1b[0m ":       "one two [0m",
		"a\xffb\u202ec":                   "abc",
		"a" + strings.Repeat("é", 100):    "a" + strings.Repeat("é", 59),
		strings.Repeat("x", 119) + " end": strings.Repeat("x", 119),
	} {
		assert.Equal(t, expected, FormatPreview([]byte(text)))
	}
}
