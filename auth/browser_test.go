package auth_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/sha256"
	"crypto/tls"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/tlsid"
)

func TestBrowserCertificateOverAMonth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const day = 24 * time.Hour
		key := auth.Generate()
		restarted, err := auth.Parse(key.PEM())
		require.NoError(t, err)
		require.NotEqual(t, key.BrowserHashes(), auth.Generate().BrowserHashes())
		conf := auth.ForBrowsers(restarted.TLS(), restarted.BrowserCertificate)
		var pages [][][32]byte // one loaded each day
		for range 30 {
			pages = append(pages, key.BrowserHashes())
			cert, err := conf.GetCertificate(&tls.ClientHelloInfo{SignatureSchemes: []tls.SignatureScheme{tls.ECDSAWithP256AndSHA256}})
			require.NoError(t, err)
			leaf := cert.Leaf
			require.Equal(t, elliptic.P256(), leaf.PublicKey.(*ecdsa.PublicKey).Curve)
			require.Less(t, leaf.NotAfter.Sub(leaf.NotBefore), 14*day)
			require.WithinRange(t, time.Now(), leaf.NotBefore.Add(day), leaf.NotAfter.Add(-day))
			for _, hashes := range pages[max(0, len(pages)-8):] {
				require.Contains(t, hashes, sha256.Sum256(cert.Certificate[0]))
			}
			time.Sleep(day)
		}
	})
}

func TestOtherClientsStillGetTheIdentity(t *testing.T) {
	key := auth.Generate()
	conf := auth.ForBrowsers(key.TLS(), key.BrowserCertificate)
	cert, err := conf.GetCertificate(&tls.ClientHelloInfo{SignatureSchemes: []tls.SignatureScheme{tls.ECDSAWithP256AndSHA256, tls.Ed25519}})
	require.NoError(t, err)
	require.Equal(t, key.Public(), cert.Leaf.PublicKey)
	require.Equal(t, key.Identity(), tlsid.Local(conf))
}
