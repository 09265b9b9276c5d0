//go:build unix

package websocket_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/websocket"
	bt "github.com/acp/acp/internal/bindingtest"
)

const nginxConf = `
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
	access_log off;
	client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
	server {
		listen %s ssl;
		ssl_protocols TLSv1.3; ssl_certificate site.pem; ssl_certificate_key site.pem;
		location /agent {
			proxy_pass %s;
			proxy_http_version 1.1;
			proxy_set_header Host $host;
			proxy_set_header Upgrade $http_upgrade;
			proxy_set_header Connection upgrade;
		}
	}
}`

// program returns the path of a program that a test needs.
func program(t *testing.T, name string) string {
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	require.NoError(t, err)
	return path
}

// siteCertificate writes a certificate for 127.0.0.1 and its key to site.pem, and returns its root.
func siteCertificate(t *testing.T, dir string) *x509.CertPool {
	site := httptest.NewTLSServer(nil)
	defer site.Close()
	key, err := x509.MarshalPKCS8PrivateKey(site.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	data := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: site.Certificate().Raw}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "site.pem"), data, 0o600))
	roots := x509.NewCertPool()
	roots.AddCert(site.Certificate())
	return roots
}

// runNginx starts nginx in dir, and returns a function that kills it.
func runNginx(t *testing.T, dir, addr string) (kill func()) {
	cmd := exec.Command(program(t, "nginx"), "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	cmd.Stderr = t.Output()
	require.NoError(t, cmd.Start())
	kill = func() { _ = cmd.Process.Kill(); _ = cmd.Wait() }
	t.Cleanup(kill)
	bt.WaitUntil(t, func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return kill
}

func TestBehindNginx(t *testing.T) {
	handler, err := websocket.NewHandler()
	require.NoError(t, err)
	mux := http.NewServeMux()
	mux.Handle("/agent", handler)
	backend := httptest.NewServer(mux)
	defer backend.Close()

	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	dir, addr := t.TempDir(), free.Addr().String()
	roots := siteCertificate(t, dir)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConf, addr, backend.URL), 0o600))
	free.Close()
	kill := runNginx(t, dir, addr)

	agentKey := auth.Generate()
	address := acp.Address{URI: "https://" + addr + "/agent", Agent: agentKey.Identity()}
	bt.Serve(t, bt.Echo, acp.ServerOptions{Identity: address.Agent, IdentityKey: agentKey, VerifyProof: jwt.ProofVerifier(nil, address.URI)}, handler)
	key := auth.Generate()
	conf := key.TLS()
	conf.RootCAs = roots
	d := bt.Initiate(t, bt.Client(t, websocket.New(conf), acp.ClientOptions{Prover: key.Prover()}), address)
	bt.RequireEcho(t, d, "through the proxy")
	bt.RequireEcho(t, d, strings.Repeat("more than nginx takes in a body ", 100_000))
	info, err := d.Info(t.Context())
	require.NoError(t, err)
	assert.Equal(t, key.Identity(), info.Principal)

	kill()
	runNginx(t, dir, addr)
	bt.RequireEcho(t, d, "after the proxy has restarted")

	_, err = bt.Client(t, websocket.New(conf), acp.ClientOptions{}).Initiate(bt.Context(t), address.String(), nil)
	assert.ErrorContains(t, err, "Prover", "the certificate ends at the proxy")
	_, err = websocket.New(&tls.Config{}).Dial(bt.Context(t), address)
	assert.ErrorIs(t, err, acp.ErrIdentity, "the site's certificate has an unknown root")
}
