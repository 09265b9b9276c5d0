package main

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/crypto/acme"

	"github.com/acp/acp/internal/secretfile"
)

const (
	httpHeaderTimeout = 10 * time.Second
	httpIdleTimeout   = 2 * time.Minute
	minTokenLength    = 16
)

// An httpServer is the port of --http or of --admin-listen.
type httpServer struct {
	listener net.Listener
	server   http.Server
	url      string // without a path
}

// listenHTTP opens the port that a flag names. It has TLS unless getCertificate is nil.
func listenHTTP(flag, hostPort string, getCertificate certificateSource) (*httpServer, error) {
	if _, _, err := net.SplitHostPort(hostPort); err != nil {
		return nil, usagef("%s takes HOST:PORT, such as 127.0.0.1:8080", flag)
	}
	listener, err := net.Listen("tcp", hostPort)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another with %s", err, flag)
	}
	local, scheme := listener.Addr().(*net.TCPAddr), "http://"
	if getCertificate != nil {
		scheme = "https://"
		listener = tls.NewListener(listener, &tls.Config{GetCertificate: getCertificate, NextProtos: []string{"h2", "http/1.1", acme.ALPNProto}})
	} else if !local.IP.IsLoopback() {
		printNotice("%s %s is not encrypted: let it be reached only through a proxy that ends TLS", flag, hostPort)
	}
	s := &httpServer{listener: listener, url: scheme + local.String()}
	if local.IP.IsUnspecified() {
		s.url = scheme + "localhost:" + strconv.Itoa(local.Port)
	}
	s.server = http.Server{ReadHeaderTimeout: httpHeaderTimeout, IdleTimeout: httpIdleTimeout, ErrorLog: slog.NewLogLogger(newLogger().Handler(), slog.LevelWarn)}
	return s, nil
}

// serve serves in the background, and sends why that has ended to failed.
func (s *httpServer) serve(handler http.Handler, failed chan<- error) {
	s.server.Handler = handler
	go func() {
		if err := s.server.Serve(s.listener); !errors.Is(err, http.ErrServerClosed) {
			failed <- err
		}
	}()
}

// close gives responses killTimeout to finish. Close the ACP server first, which ends the event streams.
func (s *httpServer) close() {
	ctx, cancel := context.WithTimeout(context.Background(), killTimeout)
	defer cancel()
	_ = s.server.Shutdown(ctx) // the process is about to exit
	s.listener.Close()
}

// loadHomeToken returns the token in a file of the home, which it creates on first use.
func loadHomeToken(name string) (string, error) {
	path, err := getHomePath(name)
	if err != nil {
		return "", err
	}
	token, err := secretfile.ReadOrCreate(path, func() []byte { return []byte(rand.Text()) })
	if err == nil && !isValidToken(string(token)) {
		err = fmt.Errorf("%s must hold a token of at least %d visible ASCII characters; remove it to get a new one", path, minTokenLength)
	}
	return string(token), err
}

func isValidToken(token string) bool {
	return len(token) >= minTokenLength && !strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' || r == '\'' })
}
