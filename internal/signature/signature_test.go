package signature

import (
	"crypto/ed25519"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSignatureCoversCursorAndTarget(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	keys, base := []ed25519.PublicKey{nil, public}, FormatEntryBase([16]byte{1}, [32]byte{2}, "cursor", 3)
	field, err := Sign(private, base)
	require.NoError(t, err)
	assert.True(t, Verify(keys, base, field))
	assert.False(t, Verify(keys, FormatEntryBase([16]byte{1}, [32]byte{2}, "other", 3), field))
	assert.False(t, Verify(keys, FormatEntryBase([16]byte{1}, [32]byte{2}, "cursor", 0), field))
	assert.False(t, Verify(keys, base, field[len(prefix):]))
}
