package mimepart

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestReferencesAreReadBackWithSafeNames(t *testing.T) {
	content := Part{ContentType: "text/plain", Body: []byte("hello")}
	for _, name := range []string{`..\dir/a.txt`, "b\r\n.txt"} { // the second call extends the body
		body, boundary := AddReferences(content, []Reference{{Ref: [32]byte{1}, Size: 2, ContentType: "image/png", Name: name}}, func() string { return "edge" })
		content = Part{ContentType: MixedType + "; boundary=" + boundary, Body: body}
	}
	var leaves []Part
	require.NoError(t, VisitLeaves(content, func(leaf Part) { leaves = append(leaves, leaf) }))
	require.Len(t, leaves, 3)
	assert.Equal(t, "hello", string(leaves[0].Body))
	assert.Equal(t, &Reference{Ref: [32]byte{1}, Size: 2, ContentType: "image/png", Name: "a.txt"}, leaves[1].Reference)
	assert.Equal(t, "b.txt", leaves[2].Reference.Name)
}

func TestPartCountIsLimited(t *testing.T) {
	body, boundary := AddReferences(Part{}, make([]Reference, maxParts+1), func() string { return "edge" })
	err := VisitLeaves(Part{ContentType: MixedType + "; boundary=" + boundary, Body: body}, func(Part) {})
	assert.ErrorContains(t, err, "more than 1000 parts")
}
