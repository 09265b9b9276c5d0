//go:build js

// Package webkey is an Ed25519 key that WebCrypto holds, and will sign with but never reveal.
package webkey

import (
	"context"
	"crypto"
	"crypto/ed25519"
	"fmt"
	"io"
	"syscall/js"

	"github.com/acp/acp/web/internal/browser"
)

const algorithm = "Ed25519"

func callSubtle(method string, args ...any) (js.Value, error) {
	return browser.Await(context.Background(), js.Global().Get("crypto").Get("subtle").Call(method, args...))
}

// Generate returns a new CryptoKeyPair, which IndexedDB can store.
func Generate() (js.Value, error) {
	const extractable = false
	pair, err := callSubtle("generateKey", algorithm, extractable, []any{"sign", "verify"})
	if err != nil {
		return pair, fmt.Errorf("acp: this browser cannot make an Ed25519 key: %w", err)
	}
	return pair, nil
}

// Signer returns the signer for a CryptoKeyPair.
func Signer(pair js.Value) (crypto.Signer, error) {
	raw, err := callSubtle("exportKey", "raw", pair.Get("publicKey"))
	if err != nil {
		return nil, fmt.Errorf("acp: reading the public key: %w", err)
	}
	return signer{browser.BufferBytes(raw), pair.Get("privateKey")}, nil
}

type signer struct {
	public  ed25519.PublicKey
	private js.Value
}

func (s signer) Public() crypto.PublicKey { return s.public }

func (s signer) Sign(_ io.Reader, message []byte, _ crypto.SignerOpts) ([]byte, error) {
	signature, err := callSubtle("sign", algorithm, s.private, browser.FromBytes(message))
	if err != nil {
		return nil, err
	}
	return browser.BufferBytes(signature), nil
}
