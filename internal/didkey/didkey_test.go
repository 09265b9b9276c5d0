package didkey

import (
	"crypto/ed25519"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// From the did:key specification's vectors: the key whose seed is all zeros.
const zeroSeed = "did:key:z6MkiTBz1ymuepAQ4HEHYSF1H8quG5GLVVQR3djdX3mDooWp"

func TestRoundTrip(t *testing.T) {
	seed, random := make([]byte, ed25519.SeedSize), rand.NewChaCha8([32]byte{})
	for i := range 100 {
		key := ed25519.NewKeyFromSeed(seed).Public().(ed25519.PublicKey)
		if i == 0 {
			require.Equal(t, zeroSeed, Format(key))
		}
		for range 2 {
			parsed, err := Parse(Format(key))
			require.NoError(t, err)
			require.Equal(t, key, parsed)
			clear(parsed) // it is the caller's own
		}
		_, _ = random.Read(seed)
	}
}

func TestParseRefuses(t *testing.T) {
	point := func(y byte) string { return Format(append([]byte{y}, make([]byte, 31)...)) }
	for id, cause := range map[string]string{
		"":                                     "56 characters",
		zeroSeed[:55]:                          "56 characters",
		zeroSeed + "1":                         "56 characters",
		zeroSeed[:55] + "0":                    "56 characters",
		prefix + strings.Repeat("z", digits):   "56 characters",
		strings.Replace(zeroSeed, "M", "L", 1): "56 characters",
		point(0):                               "low order",
		point(1):                               "low order",
		point(2):                               "not a point",
	} {
		_, err := Parse(id)
		require.ErrorContains(t, err, cause, id)
	}
}
