// Package signature has the texts that the protocol signs or hashes as a proof, and the form of the Signature field.
package signature

import (
	"crypto"
	"crypto/ed25519"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/acp/acp/internal/syntax"
)

const prefix = "ed25519 "

// FormatEntryBase returns what the Signature of an entry covers:
//
//	"ACP/1.0 entry" LF ADID LF Entry-Hash LF Event-Cursor LF Target-Seq
func FormatEntryBase(id [16]byte, hash [32]byte, cursor string, target uint64) []byte {
	b := append(make([]byte, 0, 160), syntax.Version+" entry\n"...)
	b = append(syntax.AppendUUID(b, id), '\n')
	b = append(syntax.AppendDigest(b, hash), '\n')
	b = append(append(b, cursor...), '\n')
	if target != 0 {
		b = strconv.AppendUint(b, target, 10)
	}
	return b
}

// FormatServerBase returns what a server signs in IDENTIFY. The client is authenticated first, by a certificate or by
// a proof for one of the server's own URIs, so another host cannot obtain the signature for its clients.
func FormatServerBase(client, uri, nonce string) []byte {
	return fmt.Appendf(nil, "%s server\n%s\n%s\n%s", syntax.Version, client, uri, nonce)
}

// FormatParentProof returns a Parent-Proof. Only the store and the attempt know the random ID of a turn's lease.
func FormatParentProof(parent [16]byte, leaseID uint64) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s parent\n%s\n%d", syntax.Version, syntax.AppendUUID(nil, parent), leaseID))
	return string(syntax.AppendDigest(nil, sum))
}

// Sign returns the Signature field for a text.
func Sign(signer crypto.Signer, text []byte) (string, error) {
	signature, err := signer.Sign(nil, text, crypto.Hash(0))
	if err != nil {
		return "", err
	}
	return prefix + syntax.Base64URL.EncodeToString(signature), nil
}

// Parse returns the bytes of a Signature field.
func Parse(field string) (signature []byte, ok bool) {
	text, isEd25519 := strings.CutPrefix(field, prefix)
	signature, err := syntax.Base64URL.DecodeString(text)
	return signature, isEd25519 && err == nil
}

// Verify reports whether one of keys has made the Signature field for a text.
func Verify(keys []ed25519.PublicKey, text []byte, field string) bool {
	signature, ok := Parse(field)
	return ok && slices.ContainsFunc(keys, func(key ed25519.PublicKey) bool {
		return len(key) == ed25519.PublicKeySize && ed25519.Verify(key, text, signature)
	})
}
