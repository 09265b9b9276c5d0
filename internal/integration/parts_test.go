package integration

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func getParts(c acp.Content) ([]acp.Part, error) {
	return (&acp.Entry{ContentType: c.ContentType, Body: c.Body}).Parts()
}

func TestWithAddsToItsParts(t *testing.T) {
	a := acp.Asset{Ref: acp.Digest{1}, Size: 1, ContentType: "image/png", Name: "naïve \"one\".png"}
	b := acp.Asset{Ref: acp.Digest{2}, Size: 2, ContentType: "image/png", Location: "https://example.org/" + strings.Repeat("x", 2000)}
	twice := acp.Text("look").With(a).With(b)
	assert.Equal(t, acp.Text("look").With(a, b), twice)
	parts, err := getParts(twice)
	require.NoError(t, err)
	require.Len(t, parts, 3)
	assert.Equal(t, "look", string(parts[0].Body))
	assert.Equal(t, []acp.Asset{a, b}, []acp.Asset{*parts[1].Asset, *parts[2].Asset})
}

func newMultipartContent(fields string) acp.Content {
	return acp.Content{ContentType: "multipart/mixed; boundary=b", Body: []byte("--b\r\n" + fields + "\r\n\r\n\r\n--b--\r\n")}
}

func TestFileNames(t *testing.T) {
	for encoded, expected := range map[string]string{
		"..%2F..%2Fetc%2Fpasswd":      "passwd",
		"C%3A%5CUsers%5Cme%5Ca.txt":   "a.txt",
		"..":                          "",
		"%2F":                         "",
		"a%1B%5B2J%0D%0A%00.txt":      "a[2J.txt",
		"photo%E2%80%AEgpj.exe":       "photogpj.exe",
		strings.Repeat("%C3%A9", 200): strings.Repeat("é", 127),
	} {
		parts, err := getParts(newMultipartContent("Asset-Ref: " + helloRef + "\r\nAsset-Size: 5\r\nContent-Disposition: attachment; filename*=utf-8''" + encoded))
		require.NoError(t, err)
		assert.Equal(t, expected, parts[0].Asset.Name, encoded)
	}
	parts, err := getParts(acp.Content{}.With(acp.Asset{Size: 1, Name: "a\r\nAsset-Size: 9", Location: "x\r\n\r\n", ContentType: "a/b\nAsset-Size: 9"}))
	require.NoError(t, err)
	assert.EqualValues(t, 1, parts[0].Asset.Size, "no value adds a field")
}

func TestBadMultipart(t *testing.T) {
	whole := acp.Text("look").With(acp.Asset{})
	for name, c := range map[string]acp.Content{
		"no boundary":    {ContentType: "multipart/mixed", Body: whole.Body},
		"cut short":      {ContentType: whole.ContentType, Body: whole.Body[:len(whole.Body)-10]},
		"empty":          {ContentType: whole.ContentType},
		"too many parts": acp.Text("look").With(make([]acp.Asset, 1000)...),
		"endless fields": newMultipartContent(strings.Repeat("A: b\r\n", 20_000) + "A: b"),
		"bad digest":     newMultipartContent("Asset-Ref: x\r\nAsset-Size: 5"),
		"negative size":  newMultipartContent("Asset-Ref: " + helloRef + "\r\nAsset-Size: -5"),
	} {
		_, err := getParts(c)
		assert.ErrorContains(t, err, "multipart", name)
	}
}
