package identity

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/json/v2"
	"encoding/pem"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/peer/internal/vectors"
)

func TestVectors(t *testing.T) {
	var file struct {
		Vectors []map[string]string `json:"vectors"`
	}
	require.NoError(t, json.Unmarshal(vectors.Read(t, "peer-signatures.json"), &file))
	require.Len(t, file.Vectors, 13)
	now := time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)
	for _, v := range file.Vectors {
		t.Run(v["name"], func(t *testing.T) {
			seed, _ := hex.DecodeString(v["seed_hex"])
			key, message := NewKey(ed25519.NewKeyFromSeed(seed)), []byte(v["message"])
			assert.Equal(t, v["did_key"], DID(key.Public()))
			for _, form := range []string{"did_key", "did_acp", "public_key"} {
				parsed, err := ParsePublicKey(v[form])
				require.NoError(t, err)
				assert.Equal(t, key.Public(), parsed)
			}
			switch v["kind"] {
			case "frame":
				_, err := VerifyFrame(message, key.Public(), now)
				require.NoError(t, err)
				signed, err := key.SignFrame(message)
				require.NoError(t, err)
				expected, _ := Canonical(message)
				assert.Equal(t, string(expected), string(signed), "we sign as the reference does")
			case "card":
				signer, err := Policy{}.VerifyCard(message, now)
				require.NoError(t, err)
				assert.Equal(t, key.Public(), signer.Key)
			default:
				require.NoError(t, VerifyRequest(message, key.Public(), now))
				require.ErrorIs(t, VerifyRequest(message, key.Public(), now.Add(time.Hour)), ErrStale)
				require.ErrorIs(t, VerifyRequest(bytes.Replace(message, []byte("<1>"), []byte("<2>"), 1), key.Public(), now), ErrSignature)
			}
		})
	}
}

func TestCanonical(t *testing.T) {
	for in, expected := range map[string]string{
		` {"b": [1, {"z":null,"a":true}], "a": {}} `:                `{"a":{},"b":[1,{"a":true,"z":null}]}`,
		`{"\ud83d\ude00":1,"\uffff":2}`:                             "{\"\uffff\":2,\"😀\":1}",
		`"<\/\u0026\u007f\u2028\u001F\b\f\n"`:                       "\"</&\x7f\u2028\\u001f\\b\\f\\n\"",
		`[-0,-0.0,1E2,0.0001,0.00001,1.5e-7,1e15,1e16,1e-999,2.50]`: `[0,-0.0,100.0,0.0001,1e-05,1.5e-07,1000000000000000.0,1e+16,0.0,2.5]`,
		`123456789012345678901234567890`:                            `123456789012345678901234567890`,
	} {
		got, err := Canonical([]byte(in))
		require.NoError(t, err, in)
		assert.Equal(t, expected, string(got))
	}
	for _, in := range []string{``, `NaN`, `1e999`, `"\ud800"`, "\"\xff\"", `{"a":1,"\u0061":2}`, `{} {}`, `[1}`, `{"a"}`, `]`, strings.Repeat("[", 300) + strings.Repeat("]", 300)} {
		_, err := Canonical([]byte(in))
		assert.Error(t, err, in)
	}
}

func FuzzCanonical(f *testing.F) {
	f.Add([]byte(`{"b":[1.0e3,"\u00e9"],"a":null}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if once, err := Canonical(text); err == nil {
			twice, err := Canonical(once)
			require.NoError(t, err)
			require.Equal(t, once, twice)
		}
	})
}

func TestFrames(t *testing.T) {
	key, at := NewKey(nil), time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	plain := []byte(`{"ts":"2030-01-01T00:00:00Z","text":"pay 1"}`)
	frame, err := key.SignFrame(plain)
	require.NoError(t, err)
	verify := func(frame []byte, key ed25519.PublicKey, off time.Duration) error {
		_, err := VerifyFrame(frame, key, at.Add(off))
		return err
	}
	assert.NoError(t, verify(frame, key.Public(), Window))
	assert.NoError(t, verify(frame, key.Public(), -Window))
	assert.ErrorIs(t, verify(frame, key.Public(), Window+time.Second), ErrStale)
	assert.ErrorIs(t, verify(frame, key.Public(), -Window-time.Second), ErrStale)
	assert.ErrorIs(t, verify(frame, NewKey(nil).Public(), 0), ErrSignature)
	assert.ErrorIs(t, verify(frame, nil, 0), ErrSignature)
	assert.ErrorIs(t, verify(plain, key.Public(), 0), ErrSignature)
	assert.ErrorIs(t, verify(bytes.Replace(frame, []byte("pay 1"), []byte("pay 9"), 1), key.Public(), 0), ErrSignature)
}

// certify returns a certificate for subject, signed by parent or else by itself.
func certify(t *testing.T, name string, subject, issuer *Key, parent *x509.Certificate) (*x509.Certificate, []byte) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: strings.HasSuffix(name, "CA"), BasicConstraintsValid: true,
	}
	if parent == nil {
		parent = template
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, subject.Public(), issuer.Private())
	require.NoError(t, err)
	cert, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func TestPolicy(t *testing.T) {
	rootKey, middleKey, alice, mallory := NewKey(nil), NewKey(nil), NewKey(nil), NewKey(nil)
	root, rootPEM := certify(t, "root CA", rootKey, rootKey, nil)
	middle, middlePEM := certify(t, "middle CA", middleKey, rootKey, root)
	_, alicePEM := certify(t, "alice", alice, middleKey, middle)
	_, selfSigned := certify(t, "alice", mallory, mallory, nil)
	roots, err := ParseRoots(rootPEM)
	require.NoError(t, err)
	card := func(k *Key, chain ...[]byte) []byte {
		text, err := (&Key{k.private, k.did, string(bytes.Join(chain, nil))}).SignCard([]byte(`{"name":"alice"}`))
		require.NoError(t, err)
		return text
	}
	unsigned, byCA, now := []byte(`{"name":"x","identity":null}`), Policy{Roots: roots}, time.Now()

	signer, err := byCA.VerifyCard(card(alice, alicePEM, middlePEM), now)
	require.NoError(t, err)
	assert.Equal(t, Signer{alice.Public(), "CN=alice"}, signer)
	signer, err = Policy{}.VerifyCard(card(mallory, selfSigned), now)
	require.NoError(t, err)
	assert.Empty(t, signer.Subject, "nobody vouched for it")
	_, err = byCA.VerifyCard(card(alice), now)
	assert.ErrorContains(t, err, "has no ca_cert")

	for name, c := range map[string]struct {
		policy   Policy
		card     []byte
		at       time.Time
		expected error
	}{
		"unsigned, allowed":     {Policy{}, unsigned, now, nil},
		"unsigned":              {Policy{RequireSigned: true}, unsigned, now, ErrUntrusted},
		"listed":                {Policy{Keys: []ed25519.PublicKey{alice.Public()}}, card(alice), now, nil},
		"not listed":            {Policy{Keys: []ed25519.PublicKey{alice.Public()}}, card(mallory), now, ErrUntrusted},
		"altered":               {Policy{}, bytes.Replace(card(alice), []byte(`"alice"`), []byte(`"bob"`), 1), now, ErrSignature},
		"another's did":         {Policy{}, card(&Key{private: mallory.private, did: alice.did}), now, ErrSignature},
		"no certificate":        {byCA, card(alice), now, ErrUntrusted},
		"no intermediate":       {byCA, card(alice, alicePEM), now, ErrUntrusted},
		"self-signed":           {byCA, card(mallory, selfSigned), now, ErrUntrusted},
		"another's certificate": {byCA, card(mallory, alicePEM, middlePEM), now, ErrUntrusted},
		"expired":               {byCA, card(alice, alicePEM, middlePEM), now.Add(2 * time.Hour), ErrUntrusted},
	} {
		_, err := c.policy.VerifyCard(c.card, c.at)
		assert.ErrorIs(t, err, c.expected, name)
	}

	_, err = mallory.WithCertificate(alicePEM)
	require.ErrorContains(t, err, "not for the key")
	private := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: alice.private})
	saved := "\ufeff" + strings.ReplaceAll(string(alicePEM)+string(private)+string(middlePEM), "\n", "\r\n")
	certified, err := alice.WithCertificate([]byte(saved))
	require.NoError(t, err)
	assert.Equal(t, string(alicePEM)+string(middlePEM), certified.cert)
}

func TestKeyFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "key.json")
	key, err := LoadOrCreate(path)
	require.NoError(t, err)
	if info, _ := os.Stat(path); runtime.GOOS != "windows" {
		assert.Equal(t, os.FileMode(0o600), info.Mode())
	}
	text, _ := os.ReadFile(path)
	require.NoError(t, os.WriteFile(path, []byte("\ufeff"+string(text)+"\r\n"), 0o600))
	again, err := LoadOrCreate(path)
	require.NoError(t, err)
	assert.Equal(t, key, again)

	der, _ := x509.MarshalPKCS8PrivateKey(key.Private())
	require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), 0o600))
	again, err = LoadOrCreate(path)
	require.NoError(t, err)
	assert.Equal(t, key, again)

	for _, damaged := range []string{"", string(text[:70]), `{"private_key":"AAAA"}`, strings.Replace(string(text), encode(key.Public()), encode(NewKey(nil).Public()), 1)} {
		require.NoError(t, os.WriteFile(path, []byte(damaged), 0o600))
		_, err = LoadOrCreate(path)
		require.ErrorContains(t, err, path)
		kept, _ := os.ReadFile(path)
		assert.Equal(t, damaged, string(kept), "a damaged key is never replaced")
	}
}
