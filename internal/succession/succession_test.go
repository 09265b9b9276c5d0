package succession_test

import (
	"crypto/ed25519"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/succession"
)

func generateKey(t *testing.T) (ed25519.PrivateKey, string) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	return private, didkey.Format(public)
}

func TestEveryEarlierKeyResolvesToTheLast(t *testing.T) {
	key, id := generateKey(t)
	text, ids := "", []string{id}
	for range succession.MaxRotations {
		next, nextID := generateKey(t)
		var err error
		text, err = succession.Extend(text, key, next)
		require.NoError(t, err)
		key, ids = next, append(ids, nextID)
	}
	for _, id := range ids {
		require.Equal(t, ids[len(ids)-1], succession.Resolve(text, id))
	}
	other, otherID := generateKey(t)
	require.Equal(t, otherID, succession.Resolve(text, otherID))
	_, err := succession.Extend(text, key, other)
	require.ErrorContains(t, err, "16 times")
}

func TestBothKeysMustSign(t *testing.T) {
	first, firstID := generateKey(t)
	second, secondID := generateKey(t)
	_, otherID := generateKey(t)
	text, err := succession.Extend("", first, second)
	require.NoError(t, err)
	require.NoError(t, succession.Verify(text))
	byFirst, bySecond, _ := strings.Cut(strings.Fields(text)[1], ".")
	for name, invalid := range map[string]string{
		"empty":               "",
		"one identity":        firstID,
		"another successor":   strings.Replace(text, secondID, otherID, 1),
		"another predecessor": strings.Replace(text, firstID, otherID, 1),
		"only the old key":    strings.Replace(text, bySecond, byFirst, 1),
		"only the new key":    strings.Replace(text, byFirst, bySecond, 1),
		"a trailing identity": text + " " + otherID,
		"reversed":            secondID + " " + bySecond + "." + byFirst + " " + firstID,
	} {
		require.Error(t, succession.Verify(invalid), name)
		require.Equal(t, firstID, succession.Resolve(invalid, firstID), name)
	}
}
