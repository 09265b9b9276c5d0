package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/loopback"
)

// A router keeps a program from the dialogs of other programs, whose servers share its home and so its store.
// A dialog is theirs if it began at a port that they were the last to serve. The home has a file
// for each port, with the host and the digest of the program, and one for each proxy URI, with its port.
type router struct {
	acp.Agent
	dir, port, digest string
	publicURI         string // all servers with this --public-url are replicas, whatever their programs
}

const (
	proxyFilePrefix = "proxy-"
	maxProxyURIs    = 1000
)

var _ acp.Router = (*router)(nil)

// newRouter records that a program now has the port of address, on the host that listen names.
func newRouter(agent acp.Agent, args []string, listen string, address acp.Address) (*router, error) {
	dir, err := getHomePath("server-ports")
	if err != nil {
		return nil, err
	}
	u, err := url.Parse(address.URI)
	if err != nil {
		return nil, err
	}
	// "python3 agent.py" is another program in another directory. Arguments may be secret, hence the digest.
	workingDirectory, _ := os.Getwd()
	file, _ := exec.LookPath(args[0])
	r := &router{Agent: agent, dir: dir, port: u.Port(), digest: fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", workingDirectory, file, args[1:])))}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	host, _, _ := net.SplitHostPort(listen)
	return r, os.WriteFile(filepath.Join(dir, r.port), []byte(r.digest+" "+host), 0o600)
}

// Serves implements [acp.Router].
func (r *router) Serves(uri string) bool {
	if uri == r.publicURI {
		return true
	}
	digest, ok := r.findProgramByPort(uri)
	if !ok {
		if port, err := os.ReadFile(r.getProxyPath(uri)); err == nil {
			digest, _, ok = r.readPortRecord(string(port))
		}
	}
	return !ok || digest == r.digest
}

// findProgramByPort returns the digest of the program that last served uri's port, if this home has served that.
func (r *router) findProgramByPort(uri string) (digest string, ok bool) {
	u, err := url.Parse(uri)
	if err != nil || u.Port() == "" {
		return "", false
	}
	if u.Port() == r.port {
		return r.digest, true
	}
	digest, host, ok := r.readPortRecord(u.Port()) // a port is all digits
	// What listened on loopback was not reached under another name: that is a proxy with the same port number.
	return digest, ok && (!loopback.IsHost(host) || loopback.IsHost(u.Hostname()))
}

func (r *router) readPortRecord(port string) (digest, host string, ok bool) {
	record, _ := os.ReadFile(filepath.Join(r.dir, port))
	return strings.Cut(string(record), " ")
}

func (r *router) getProxyPath(uri string) string {
	return filepath.Join(r.dir, fmt.Sprintf("%s%x", proxyFilePrefix, sha256.Sum256([]byte(uri))))
}

// recordProxyURIs wraps an authorizer, and records that a proxy's URI leads to this server's port when a dialog begins at it.
func (r *router) recordProxyURIs(authorize acp.Authorizer) acp.Authorizer {
	return func(ctx context.Context, request acp.Request) error {
		if err := authorize(ctx, request); err != nil || request.Method != acp.MethodInitiate {
			return err
		}
		if _, ok := r.findProgramByPort(request.URI); ok {
			return nil
		}
		path := r.getProxyPath(request.URI)
		port, err := os.ReadFile(path)
		if string(port) == r.port {
			return nil
		}
		if files, _ := fs.Glob(os.DirFS(r.dir), proxyFilePrefix+"*"); err == nil || len(files) < maxProxyURIs {
			_ = os.WriteFile(path, []byte(r.port), 0o600) // without the record, any server may run the dialog's turns
		}
		return nil
	}
}
