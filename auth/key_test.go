package auth_test

import (
	"bytes"
	"crypto/ed25519"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/tlsid"
)

func TestLoadOrCreateAtOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "agent.key")
	keys := make([]*auth.Key, 8)
	var wg sync.WaitGroup
	for i := range keys {
		wg.Go(func() {
			var err error
			keys[i], err = auth.LoadOrCreate(path)
			assert.NoError(t, err)
		})
	}
	wg.Wait()
	for _, key := range keys {
		require.Equal(t, keys[0].Identity(), tlsid.Local(key.TLS()))
	}
	files, err := os.ReadDir(filepath.Dir(path))
	require.NoError(t, err)
	require.Len(t, files, 1)
	if info, _ := files[0].Info(); runtime.GOOS != "windows" {
		require.Equal(t, fs.FileMode(0o600), info.Mode())
	}
	require.ErrorIs(t, auth.Generate().Save(path), fs.ErrExist)
}

func TestParseAsPeopleSave(t *testing.T) {
	key := auth.Generate()
	text := string(key.PEM())
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	for _, saved := range []string{
		strings.ReplaceAll(text, "\n", "\r\n"), strings.ReplaceAll(text, "\n", "\r"), "\ufeff" + text, utf16,
		strings.ReplaceAll("\n"+text, "\n", " \n\n\t"), "my key\n" + strings.TrimSpace(text),
	} {
		got, err := auth.Parse([]byte(saved))
		require.NoError(t, err)
		require.Equal(t, key.Identity(), got.Identity())
	}
}

func TestBadKeyFileIsKept(t *testing.T) {
	text := string(auth.Generate().PEM())
	for cause, content := range map[string]string{
		"not PEM":        "",
		"cut short":      text[:80],
		"more than one":  text + text,
		"encrypted":      strings.ReplaceAll(text, "PRIVATE", "ENCRYPTED PRIVATE"),
		"OPENSSH":        strings.ReplaceAll(text, "PRIVATE", "OPENSSH PRIVATE"),
		"no private key": strings.ReplaceAll(text, "PRIVATE", "PUBLIC"),
		"damaged":        strings.Replace(text, "MC4C", "AAAA", 1),
		"larger than":    strings.Repeat(" ", 5<<20),
	} {
		path := filepath.Join(t.TempDir(), "key")
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		_, err := auth.LoadOrCreate(path)
		require.ErrorContains(t, err, cause)
		require.NotContains(t, err.Error(), text[55:75])
		kept, _ := os.ReadFile(path)
		require.True(t, bytes.Equal([]byte(content), kept))
	}
}

func TestPrintingShowsNoSecret(t *testing.T) {
	key := auth.Generate()
	require.Equal(t, string(key.Identity()), fmt.Sprint(key))
	require.Less(t, len(fmt.Sprintf("%#v", key)), 130, "the output holds only the identity and a pointer")
	for _, verb := range []string{"%v", "%+v", "%s", "%q", "%d"} {
		require.Less(t, len(fmt.Sprintf(verb, *key)), 200, verb)
	}
}

func TestKeysCheckSignatures(t *testing.T) {
	key := auth.Generate()
	s := key.Signatures()
	signature, err := s.Signer.Sign(nil, []byte("entry"), &ed25519.Options{})
	require.NoError(t, err)
	keys, err := s.Keys(key.Identity())
	require.NoError(t, err)
	require.True(t, ed25519.Verify(keys[0], []byte("entry"), signature))
	_, err = s.Keys("spiffe://example.org/a")
	require.ErrorContains(t, err, "not the did:key")
}

func TestAllow(t *testing.T) {
	allow := auth.Allow("did:key:alice")
	require.NoError(t, allow(t.Context(), acp.Request{From: "did:key:alice"}))
	err := allow(t.Context(), acp.Request{From: "did:key:bob"})
	require.ErrorIs(t, err, acp.ErrNotFound)
	require.ErrorContains(t, err, "does not know the identity did:key:bob")
}

func TestSigners(t *testing.T) {
	old, current := auth.Generate(), auth.Generate()
	signers := auth.Signers{"spiffe://example.org/a": {old.Identity(), current.Identity()}, old.Identity(): {current.Identity()}}
	keys, err := signers.Keys("spiffe://example.org/a")
	require.NoError(t, err)
	require.Equal(t, []ed25519.PublicKey{old.Public().(ed25519.PublicKey), current.Public().(ed25519.PublicKey)}, keys)
	own, err := signers.Keys(old.Identity())
	require.NoError(t, err)
	require.Equal(t, keys[:1], own, "a did:key signs only with itself")
	_, err = signers.Keys("spiffe://example.org/b")
	require.ErrorContains(t, err, "no signing key is listed")
}
