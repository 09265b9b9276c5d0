// Command usechat serves the support agent to a stock React page that calls useChat. The page has no ACP code.
//
//	cd examples/usechat
//	npm install && npm run build
//	go run .
//
// Reload the page or kill the server at any point: the answer continues.
package main

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/examples/support/agent"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	directory := flag.String("dir", "usechat-data", "`directory` for the key and the dialogs")
	listen := flag.String("listen", "127.0.0.1:8080", "TCP `address` to listen on")
	site := flag.String("site", "dist", "`directory` of the built page")
	wordDelay := flag.Duration("word-delay", 150*time.Millisecond, "`time` that the scripted model takes for each word")
	flag.Parse()
	log.Fatal(serveSite(*directory, *listen, *site, *wordDelay))
}

func serveSite(directory, listen, site string, wordDelay time.Duration) error {
	if _, err := os.Stat(filepath.Join(site, "index.html")); err != nil {
		return fmt.Errorf("the page is not built: run npm install && npm run build in examples/usechat: %w", err)
	}
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	key, keyErr := auth.LoadOrCreate(filepath.Join(directory, "agent.key"))
	store, storeErr := sqlite.Open(filepath.Join(directory, "agent.db"))
	if err := errors.Join(keyErr, storeErr); err != nil {
		return err
	}
	support := &agent.Support{Model: agent.NewScriptedModel(wordDelay), Shop: agent.DemoShop{}}
	server, err := acp.NewServer(support, &acp.ServerOptions{Store: store, Authorize: auth.AllowAccounts, Logger: slog.Default()})
	if err != nil {
		return err
	}
	defer server.Close()
	api, err := acphttp.NewHandler(server, &acphttp.Options{
		Address:      acp.Address{URI: "https://localhost/support", Agent: key.Identity()},
		Authenticate: authenticateGuest,
	})
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("/api/", http.StripPrefix("/api", api))
	mux.Handle("/", signInGuest(http.FileServer(http.Dir(site))))
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	fmt.Printf("http://%s/\n", listener.Addr())
	return (&http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}).Serve(listener)
}

// These two functions stand for your own login. Here each browser is an account.

const sessionCookie = "session"

func signInGuest(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := r.Cookie(sessionCookie); err != nil {
			http.SetCookie(w, &http.Cookie{Name: sessionCookie, Value: rand.Text(), Path: "/", MaxAge: 365 * 24 * 3600, HttpOnly: true, SameSite: http.SameSiteLaxMode})
		}
		next.ServeHTTP(w, r)
	})
}

func authenticateGuest(r *http.Request) (acp.Caller, error) {
	cookie, err := r.Cookie(sessionCookie)
	if err != nil {
		return acp.Caller{}, err
	}
	return acp.Caller{Account: acp.Account{Subject: fmt.Sprintf("guest-%x", sha256.Sum256([]byte(cookie.Value)))}}, nil
}
