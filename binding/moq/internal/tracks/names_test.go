package tracks

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/moqt/wire"
)

const (
	adid  = "a403998f-2aa6-4262-b5c9-133ca8e3f6a2"
	nonce = "8789c245f9e6a4457bd5f03f988cf4a4"
)

func TestNames(t *testing.T) {
	server, client := wire.Namespace{"h:1", "acp", adid}, wire.Namespace{"h:1", "acp-up", adid, nonce}
	for _, c := range []struct {
		namespace wire.Namespace
		good, bad string
	}{
		{server, "log progress control/N replay/N asset/N.7", "entries entries/N control replay log/N control/N.1 control/abc asset/N asset/N.07 asset/N.-1 Log"},
		{client, "control entries progress asset/N.7", "log replay control/N asset/7 asset/" + strings.Repeat("0", 32) + ".7"},
		{server[:2], "", "log"},
		{wire.Namespace{"h:1", "acp", strings.ToUpper(adid)}, "", "log"},
		{wire.Namespace{"h:1", "other", adid}, "", "log"},
		{wire.Namespace{"h:1", "acp-up", adid, strings.ToUpper(nonce)}, "", "control"},
	} {
		for name := range strings.FieldsSeq(strings.ReplaceAll(c.good, "N", nonce)) {
			track := wire.Track{Namespace: c.namespace, Name: name}
			parsed, err := Parse(track)
			require.NoError(t, err, name)
			assert.Equal(t, track, parsed.Track())
			assert.Equal(t, len(c.namespace) == 3 && !strings.Contains(name, "/"), parsed.Shared(), name)
		}
		for name := range strings.FieldsSeq(strings.ReplaceAll(c.bad, "N", nonce)) {
			_, err := Parse(wire.Track{Namespace: c.namespace, Name: name})
			assert.ErrorIs(t, err, ErrNoTrack, name)
		}
	}
}

func TestAuthority(t *testing.T) {
	for uri, expected := range map[string]string{
		"https://Example.COM:443/a": "example.com", "https://example.com:4443": "example.com:4443", "https://[::1]:443/": "[::1]",
	} {
		assert.Equal(t, expected, Authority(uri))
	}
}
