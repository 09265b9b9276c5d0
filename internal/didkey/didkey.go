// Package didkey names Ed25519 keys: "did:key:z", then the bytes ed 01 and the key in base 58.
// It imports neither TLS nor X.509, because the browser build uses it.
package didkey

import (
	"crypto/ed25519"
	"errors"
	"slices"
	"strings"
	"sync/atomic"

	"filippo.io/edwards25519"
)

const (
	// Scheme starts every did:key.
	Scheme = "did:key:"

	prefix   = Scheme + "z"
	codec    = "\xed\x01"
	alphabet = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
	digits   = 47 // whatever the key, since the codec fixes the leading bytes
)

var errForm = errors.New("not the did:key of an Ed25519 key, which is 56 characters that start with did:key:z6Mk")

// Format returns the name of a key of 32 bytes.
func Format(key ed25519.PublicKey) string {
	var text [digits]byte
	for _, b := range []byte(codec + string(key)) {
		multiplyAdd(text[:], 58, 256, int(b))
	}
	for i, digit := range text {
		text[i] = alphabet[digit]
	}
	return prefix + string(text[:])
}

// recent has the keys that were parsed lately, by their last digit: each signature of an author needs the same one.
var recent [256]atomic.Pointer[namedKey]

type namedKey struct {
	text string
	key  ed25519.PublicKey
}

// Parse returns the key that id names, if it passes [Check]. The error does not quote id.
func Parse(id string) (ed25519.PublicKey, error) {
	text, ok := strings.CutPrefix(id, prefix)
	if !ok || len(text) != digits {
		return nil, errForm
	}
	slot := &recent[text[digits-1]]
	known := slot.Load()
	if known == nil || known.text != text {
		key, err := decode(text)
		if err != nil {
			return nil, err
		}
		known = &namedKey{strings.Clone(text), key}
		slot.Store(known)
	}
	return slices.Clone(known.key), nil
}

func decode(text string) (ed25519.PublicKey, error) {
	decoded := make([]byte, len(codec)+ed25519.PublicKeySize)
	for i := range len(text) {
		digit := strings.IndexByte(alphabet, text[i])
		if digit < 0 || multiplyAdd(decoded, 256, 58, digit) != 0 {
			return nil, errForm
		}
	}
	if string(decoded[:len(codec)]) != codec {
		return nil, errForm
	}
	key := decoded[len(codec):]
	if err := Check(key); err != nil {
		return nil, err
	}
	return key, nil
}

// Check refuses a key that is not on the curve, or for which anybody can sign.
func Check(key ed25519.PublicKey) error {
	point, err := new(edwards25519.Point).SetBytes(key)
	if err != nil {
		return errors.New("the Ed25519 key is not a point on the curve")
	}
	if point.MultByCofactor(point).Equal(edwards25519.NewIdentityPoint()) == 1 {
		return errors.New("the Ed25519 key has low order, so anybody can sign for it")
	}
	return nil
}

// multiplyAdd sets n, whose digits are in base with the highest first, to n*factor + carry.
// It returns what does not fit.
func multiplyAdd(n []byte, base, factor, carry int) int {
	for i := len(n) - 1; i >= 0; i-- {
		carry += int(n[i]) * factor
		n[i], carry = byte(carry%base), carry/base
	}
	return carry
}
