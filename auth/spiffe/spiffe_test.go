package spiffe_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/internal/authtest"
)

const agentID acp.Identity = "spiffe://a.example/agent"

func writeFile(t *testing.T, path, content string) string {
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func createFile(t *testing.T, content string) string {
	return writeFile(t, filepath.Join(t.TempDir(), "file"), content)
}

func marshalSVID(t *testing.T, svid *x509svid.SVID) (cert, key string) {
	c, k, err := svid.Marshal()
	require.NoError(t, err)
	return string(c), string(k)
}

func marshalBundle(t *testing.T, bundle interface{ Marshal() ([]byte, error) }) string {
	data, err := bundle.Marshal()
	require.NoError(t, err)
	return string(data)
}

func TestSVIDFilesRotate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := authtest.NewDomain(t, "a.example")
		first, second := a.SVID(agentID, time.Hour), a.SVID(agentID, time.Hour)
		cert, key := marshalSVID(t, first)
		certFile, keyFile := createFile(t, cert), createFile(t, key)
		svid, err := spiffe.LoadSVID(certFile, keyFile)
		require.NoError(t, err)
		require.Equal(t, agentID, svid.Identity())
		requireSVID := func(expected *x509svid.SVID) {
			actual, err := svid.GetX509SVID()
			require.NoError(t, err)
			require.Equal(t, expected.Certificates, actual.Certificates)
		}
		cert, key = marshalSVID(t, second)
		writeFile(t, certFile, cert)
		requireSVID(first) // half way through
		writeFile(t, keyFile, key)
		requireSVID(second)

		cert, key = marshalSVID(t, a.SVID("spiffe://a.example/other", time.Hour))
		writeFile(t, certFile, cert)
		writeFile(t, keyFile, key)
		requireSVID(second)
		time.Sleep(time.Minute)
		_, err = svid.GetX509SVID()
		require.ErrorContains(t, err, "is now for spiffe://a.example/other")
	})
}

func TestBadSVIDFiles(t *testing.T) {
	a := authtest.NewDomain(t, "a.example")
	cert, key := marshalSVID(t, a.SVID(agentID, time.Hour))
	oldCert, oldKey := marshalSVID(t, a.SVID(agentID, -time.Hour))
	rootCert, rootKey := marshalSVID(t, a.SVID("spiffe://a.example", time.Hour))
	for cause, files := range map[string][2]string{
		"no certificate": {key, cert},
		"does not match": {cert, oldKey},
		"expired":        {oldCert, oldKey},
		"path":           {rootCert, rootKey},
		"cut short":      {cert + cert[:200], key},
	} {
		_, err := spiffe.LoadSVID(createFile(t, files[0]), createFile(t, files[1]))
		require.ErrorContains(t, err, cause)
	}
	joined := createFile(t, key+cert)
	_, err := spiffe.LoadSVID(joined, joined)
	require.NoError(t, err)
}

func TestBundleFiles(t *testing.T) {
	a, b := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "b.example")
	aPEM, bPEM := marshalBundle(t, a.Bundle.X509Bundle()), marshalBundle(t, b.Bundle.X509Bundle())
	aFile := createFile(t, "\ufeff"+strings.ReplaceAll(aPEM, "\n", "\r\n"))
	bundles, err := spiffe.LoadBundles(map[string]string{"a.example": aFile, "spiffe://b.example": createFile(t, "\ufeff"+marshalBundle(t, b.Bundle))})
	require.NoError(t, err)
	wit, err := bundles.GetWITBundleForTrustDomain(b.Bundle.TrustDomain())
	require.NoError(t, err)
	require.True(t, wit.Equal(b.Bundle.WITBundle()))

	verify := func(d *authtest.Domain) error {
		_, _, err := x509svid.Verify(d.SVID(agentID, time.Hour).Certificates, bundles)
		return err
	}
	require.NoError(t, verify(a))
	require.Error(t, verify(b))
	next := authtest.NewDomain(t, "a.example")
	writeFile(t, aFile, marshalBundle(t, next.Bundle))
	require.NoError(t, verify(next))
	require.Error(t, verify(a))

	leaf, _ := marshalSVID(t, a.SVID(agentID, time.Hour))
	for cause, content := range map[string]string{
		"has a root of b.example": aPEM + bPEM, "a workload's SVID": leaf, "not PEM": "", "has no key": `{"keys":[]}`, "unable to parse": "{",
	} {
		_, err := spiffe.LoadBundles(map[string]string{"a.example": createFile(t, content)})
		require.ErrorContains(t, err, cause)
	}
}

func TestAllowDomains(t *testing.T) {
	allow, err := spiffe.AllowDomains("a.example")
	require.NoError(t, err)
	require.NoError(t, allow(t.Context(), acp.Request{From: agentID}))
	require.ErrorIs(t, allow(t.Context(), acp.Request{From: "spiffe://a.example.org/agent"}), acp.ErrNotFound)
	_, err = spiffe.AllowDomains(string(agentID))
	require.ErrorContains(t, err, "has a path")
}

func TestBundleWithUnknownKeys(t *testing.T) {
	a := authtest.NewDomain(t, "a.example")
	for _, entry := range []string{`{"kty":"future","use":"x509-svid"}`, `{"kty":"future","use":"future-svid"}`, `{"kty":"EC"}`} {
		content := strings.Replace(marshalBundle(t, a.Bundle), `"keys":[`, `"keys":[`+entry+",", 1)
		require.Contains(t, content, entry)
		bundles, err := spiffe.LoadBundles(map[string]string{"a.example": createFile(t, content)})
		require.NoError(t, err, "the SPIFFE bundle format says to ignore %s", entry)
		_, _, err = x509svid.Verify(a.SVID(agentID, time.Hour).Certificates, bundles)
		require.NoError(t, err)
	}
}
