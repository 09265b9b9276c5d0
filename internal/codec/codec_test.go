package codec

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type oldLayout struct{ Count int64 }

func (v *oldLayout) Code(c *Codec) { c.Number(&v.Count) }

type newLayout struct {
	oldLayout
	IsSet bool
	ID    [4]byte
	Body  []byte
	Names []string
}

func (v *newLayout) Code(c *Codec) {
	v.oldLayout.Code(c)
	c.Bool(&v.IsSet)
	c.Fixed(v.ID[:])
	c.Bytes(&v.Body)
	for i := range c.List(&v.Names) {
		c.Text(&v.Names[i])
	}
}

const salt = 7

var sample = newLayout{oldLayout{-300}, true, [4]byte{1, 2, 3, 4}, []byte("body"), []string{"a", ""}}

func TestValuesInOneBufferRoundTrip(t *testing.T) {
	var c Codec
	values := []newLayout{sample, {}}
	for i, data := range [][]byte{c.Encode(salt, &values[0]), c.Encode(salt, &values[1])} {
		var actual newLayout
		require.True(t, Decode(data, salt, &actual))
		assert.Equal(t, values[i], actual)
	}
}

func TestAddedFieldsReadAsZero(t *testing.T) {
	var actual newLayout
	require.True(t, Decode(new(Codec).Encode(salt, &oldLayout{5}), salt, &actual))
	assert.Equal(t, newLayout{oldLayout: oldLayout{5}}, actual)
}

func TestDamageIsDetected(t *testing.T) {
	data := new(Codec).Encode(salt, &sample)
	assert.False(t, Decode(data, salt+1, new(newLayout)), "another salt")
	for i := range data {
		changed := bytes.Clone(data)
		changed[i] ^= 1
		assert.False(t, Decode(changed, salt, new(newLayout)), "changed byte %d", i)
		assert.False(t, Decode(data[:i], salt, new(newLayout)), "length %d", i)
	}
}

func TestLengthPastTheEndIsDamage(t *testing.T) {
	c := NewDecoder(new(Codec).Encode(salt, &oldLayout{1 << 40}), salt)
	assert.Empty(t, c.List(new([]string)))
	assert.True(t, c.IsDamaged())
}
