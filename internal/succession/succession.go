// Package succession proves that several did:key identities are one participant that has rotated its key.
//
// A succession lists them, oldest first, with a proof between each two:
//
//	did:key *(SP signature "." signature SP did:key)
//
// The old key signs so that nobody else can succeed it, and the new one so that nobody can pose as its predecessor.
package succession

import (
	"crypto"
	"crypto/ed25519"
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/acp/acp/internal/didkey"
)

// MaxRotations bounds a succession, which travels in a certificate and in a header field.
const MaxRotations = 16

var base64URL = base64.RawURLEncoding.Strict()

// A Holder is a signer whose key may have predecessors.
type Holder interface {
	// Succession returns the succession that ends in the signer's key, or "".
	Succession() string
}

// Get returns the succession of a signer, which may be nil, or "".
func Get(signer crypto.Signer) string {
	if holder, ok := signer.(Holder); ok {
		return holder.Succession()
	}
	return ""
}

func formatSignedText(prefix, next string) []byte {
	return fmt.Appendf(nil, "ACP/1.0 succession\n%s\n%s", prefix, next)
}

// Extend returns the succession in which next follows current. text is that of current, or "".
func Extend(text string, current, next ed25519.PrivateKey) (string, error) {
	if text == "" {
		text = didkey.Format(current.Public().(ed25519.PublicKey))
	}
	if strings.Count(text, " ")/2 >= MaxRotations {
		return "", fmt.Errorf("a key may be rotated %d times", MaxRotations)
	}
	nextID := didkey.Format(next.Public().(ed25519.PublicKey))
	signed := formatSignedText(text, nextID)
	return fmt.Sprintf("%s %s.%s %s", text, base64URL.EncodeToString(ed25519.Sign(current, signed)), base64URL.EncodeToString(ed25519.Sign(next, signed)), nextID), nil
}

// Verify checks every proof in a succession.
func Verify(text string) error {
	fields := strings.SplitN(text, " ", 2*MaxRotations+2)
	if len(fields) < 3 || len(fields)%2 == 0 {
		return fmt.Errorf("a key succession must list 2 to %d identities, with a proof between each two", MaxRotations+1)
	}
	for i := 1; i < len(fields); i += 2 {
		signed := formatSignedText(strings.Join(fields[:i], " "), fields[i+1])
		byCurrent, byNext, _ := strings.Cut(fields[i], ".")
		if err := errors.Join(verifySignature(fields[i-1], signed, byCurrent), verifySignature(fields[i+1], signed, byNext)); err != nil {
			return fmt.Errorf("rotation %d of the key succession is not signed by both keys", i/2+1)
		}
	}
	return nil
}

func verifySignature(id string, signed []byte, encoded string) error {
	key, err := didkey.Parse(id)
	if err != nil {
		return err
	}
	if signature, err := base64URL.DecodeString(encoded); err != nil || !ed25519.Verify(key, signed, signature) {
		return errors.New("invalid signature")
	}
	return nil
}

// Contains reports whether a succession, which may be "", lists an identity. It verifies nothing.
func Contains[S ~string](text string, id S) bool {
	if text == "" || !strings.HasPrefix(string(id), didkey.Scheme) {
		return false
	}
	for field := range strings.SplitSeq(text, " ") {
		if field == string(id) {
			return true
		}
	}
	return false
}

// GetLast returns the newest identity of a succession.
func GetLast(text string) string { return text[strings.LastIndexByte(text, ' ')+1:] }

// SelectLongest returns the longest of the successions that list an identity, or "".
func SelectLongest[S ~string](id S, texts ...string) (longest string) {
	for _, text := range texts {
		if len(text) > len(longest) && Contains(text, id) {
			longest = text
		}
	}
	return longest
}

// uriPrefix starts the data: URI that carries a succession among the names of a certificate.
const uriPrefix = "application/acp-key-succession,"

// FormatURIs returns the URI names for a certificate with a succession, which may be "".
func FormatURIs(text string) []*url.URL {
	if text == "" {
		return nil
	}
	return []*url.URL{{Scheme: "data", Opaque: uriPrefix + url.PathEscape(text)}}
}

// ReadURIs returns the succession in the URIs of a certificate, unverified, or "".
func ReadURIs(uris []*url.URL) string {
	for _, uri := range uris {
		if escaped, ok := strings.CutPrefix(uri.Opaque, uriPrefix); ok && uri.Scheme == "data" {
			text, _ := url.PathUnescape(escaped)
			return text
		}
	}
	return ""
}

// Resolve returns the identity that has succeeded id by a valid succession, or else id.
func Resolve[S ~string](text string, id S) S {
	if Contains(text, id) && Verify(text) == nil {
		return S(GetLast(text))
	}
	return id
}
