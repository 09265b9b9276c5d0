package syntax

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLexicalRules(t *testing.T) {
	const uuid = "3f2b8c1e-5a47-4d09-9b6e-7c1d2e3f4a6d"
	isNumber := func(s string) bool { _, ok := ParseNumber(s); return ok }
	isUUID := func(s string) bool { id, ok := ParseUUID(s); return ok && string(AppendUUID(nil, id)) == s }
	changeUUID := func(old, replacement string) string { return strings.Replace(uuid, old, replacement, 1) }
	for name, c := range map[string]struct {
		accepts        func(string) bool
		valid, invalid []string
	}{
		"value":   {IsValue[string], []string{"", "a b~", "é"}, []string{"a\n", "\t", "\x7f", "é\u0085", "\xff"}},
		"visible": {IsVisible[string], []string{"!~"}, []string{"", "a b", "é"}},
		"token":   {IsToken, []string{"Tail-Seq"}, []string{"", "a:", "a/b"}},
		"cursor":  {IsCursor, []string{strings.Repeat("a", MaxCursor)}, []string{"", strings.Repeat("a", MaxCursor+1)}},
		"number":  {isNumber, []string{"0", "9007199254740991"}, []string{"", "01", "+1", "1 ", "9007199254740992", "18446744073709551617"}},
		"UUID":    {isUUID, []string{uuid}, []string{uuid[1:], strings.ToUpper(uuid), changeUUID("-4d", "-1d"), changeUUID("-9b", "-cb"), changeUUID("-", "0")}},
	} {
		for _, s := range c.valid {
			assert.True(t, c.accepts(s), "%s %q", name, s)
		}
		for _, s := range c.invalid {
			assert.False(t, c.accepts(s), "%s %q", name, s)
		}
	}
}

func TestSplitListSkipsEmptyItems(t *testing.T) {
	assert.Equal(t, []string{"a", "b c"}, SplitList(" a,\t,b c ,"))
}

func TestEqualNamesFoldsOnlyASCII(t *testing.T) {
	assert.True(t, EqualNames("Sequence", "SEQUENCE"))
	assert.False(t, EqualNames("Sequence", "\u017fequence"))
}

func TestUntrustedTextIsEscapedAndTruncated(t *testing.T) {
	assert.Equal(t, "a  b", FormatReason("\ta\r\nb\n"))
	assert.Equal(t, "a"+strings.Repeat("é", maxReason/2-1), FormatReason("a"+strings.Repeat("é", maxReason)))
	assert.Equal(t, `"\n`+strings.Repeat("a", 119)+`"...`, Quote("\n"+strings.Repeat("a", 200)))
}
