package syntax

import (
	"crypto/sha256"
	"encoding/base64"
)

// DigestPrefix starts the text form of a digest, which continues with 43 base64url characters.
const DigestPrefix = "sha256-"

// Base64URL is the encoding of binary field values.
var Base64URL = base64.RawURLEncoding.Strict()

// ParseDigest reads the text form of a digest into d.
func ParseDigest(d *[sha256.Size]byte, text []byte) bool {
	if len(text) != len(DigestPrefix)+43 || string(text[:len(DigestPrefix)]) != DigestPrefix {
		return false
	}
	// The decoder is fastest with complete groups and a larger buffer. The padding bits decode into one extra byte.
	padded, decoded := [44]byte{43: 'A'}, [len(d) + 8]byte{}
	copy(padded[:], text[len(DigestPrefix):])
	n, err := Base64URL.Decode(decoded[:], padded[:])
	*d = [sha256.Size]byte(decoded[:])
	return err == nil && n == len(d)+1 && decoded[len(d)] == 0
}

// AppendDigest appends the text form of d.
func AppendDigest(b []byte, d [sha256.Size]byte) []byte {
	return Base64URL.AppendEncode(append(b, DigestPrefix...), d[:])
}
