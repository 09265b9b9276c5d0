// Command web starts an agent and a chat page for it. Run it in the checkout:
//
//	go run ./examples/web
//
// With -oidc-issuer people sign in, and their dialogs belong to their accounts.
package main

import (
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json/v2"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

type config struct {
	listen, front, data, site  string
	turnLimit                  int
	issuer, audience, clientID string
}

func main() {
	var c config
	cache, _ := os.UserCacheDir()
	flag.StringVar(&c.listen, "listen", "127.0.0.1:8080", "the loopback `address` for the page and the agent, on both TCP and UDP")
	flag.StringVar(&c.front, "front", "", "the `address` that browsers use, if a proxy is in front of this server")
	flag.StringVar(&c.data, "data", filepath.Join(cache, "acp-web-example"), "the `directory` for the agent's key and dialogs")
	flag.StringVar(&c.site, "site", "", "serve the page that is already built in this `directory`")
	flag.IntVar(&c.turnLimit, "turns", 0, "how many turns run at once; more are queued (default: that of acp.Limits)")
	flag.StringVar(&c.issuer, "oidc-issuer", "", "the `URL` of the OpenID provider at which people sign in")
	flag.StringVar(&c.audience, "oidc-audience", "", "the audience that access tokens must have")
	flag.StringVar(&c.clientID, "oidc-client-id", "", "this site's client `ID` at the provider; a secret goes in OIDC_CLIENT_SECRET")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, c); err != nil {
		fmt.Fprintln(os.Stderr, "web:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, c config) error {
	if addr, err := netip.ParseAddrPort(c.listen); err != nil || !addr.Addr().IsLoopback() {
		return fmt.Errorf("-listen %q is not a loopback address such as 127.0.0.1:8080: this example's page has no TLS", c.listen)
	}
	tcp, err := net.Listen("tcp", c.listen)
	if err != nil {
		return fmt.Errorf("%w; choose another port with -listen", err)
	}
	host := cmp.Or(c.front, tcp.Addr().String())
	key, err := auth.LoadOrCreate(filepath.Join(c.data, "agent.key"))
	if err != nil {
		return err
	}
	if c.site == "" {
		fmt.Println("Building the page...")
		c.site = filepath.Join(c.data, "site")
		if err := buildPage(ctx, c.site); err != nil {
			return err
		}
	}
	store, err := sqlite.Open(filepath.Join(c.data, "agent.db"))
	if err != nil {
		return err
	}
	defer store.Close()

	// A browser has no client certificate: it proves its key in band, for exactly this URI.
	address := acp.Address{URI: "https://" + host + "/guide", Agent: key.Identity()}
	options := &acp.ServerOptions{
		Store:       store,
		Identity:    key.Identity(),
		IdentityKey: key,
		Signatures:  key.Signatures(),
		VerifyProof: jwt.ProofVerifier(nil, address.URI),
		Authorize:   func(context.Context, acp.Request) error { return nil }, // each sees only its own dialogs
		Limits:      acp.Limits{Turns: c.turnLimit},
	}
	mux := http.NewServeMux()
	if c.issuer != "" {
		sessions, err := newSessionHandler(ctx, c, "http://"+host)
		if err != nil {
			return err
		}
		sessions.registerRoutes(mux)
		options.VerifyToken, options.ResolveAccount, options.Authorize = sessions.verifyToken, acp.TokenAccount, auth.AllowAccounts
	}
	server, err := acp.NewServer(acp.AgentFunc(runTurn), options)
	if err != nil {
		return err
	}
	defer server.Close() // an open turn runs again at the next start
	quic, err := webtransport.Listen(tcp.Addr().String(), auth.ForBrowsers(key.TLS(), key.BrowserCertificate))
	if err != nil {
		return err
	}
	sockets, err := websocket.NewHandler()
	if err != nil {
		return err
	}

	mux.Handle("GET /", http.FileServer(http.Dir(c.site)))
	mux.Handle("GET /guide", sockets)
	mux.HandleFunc("GET /agent.json", func(w http.ResponseWriter, _ *http.Request) {
		var hashes []string
		for _, hash := range key.BrowserHashes() {
			hashes = append(hashes, hex.EncodeToString(hash[:]))
		}
		_ = json.MarshalWrite(w, map[string]any{"address": address.String(), "certificateHashes": hashes, "hasAccounts": c.issuer != ""}, json.Deterministic(true))
	})
	pages := &http.Server{Handler: redirectToHost(host, http.NewCrossOriginProtection().Handler(mux)), ReadHeaderTimeout: 10 * time.Second}
	defer pages.Close()

	failed := make(chan error, 3)
	go func() { failed <- server.Serve(quic) }()
	go func() { failed <- server.Serve(sockets) }()
	go func() { failed <- pages.Serve(tcp) }()
	fmt.Printf("Open http://%s\n", host)
	select {
	case err := <-failed:
		return errors.Join(errors.New("the server has stopped"), err)
	case <-ctx.Done():
		return nil
	}
}

// redirectToHost sends a browser that came by another name, such as localhost, to the one that the agent knows.
func redirectToHost(host string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Host != host {
			http.Redirect(w, r, "http://"+host+"/", http.StatusFound)
			return
		}
		w.Header().Set("Cache-Control", "no-cache")
		w.Header().Set("Content-Security-Policy",
			"default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src 'self' blob:; connect-src 'self' https://"+host)
		next.ServeHTTP(w, r)
	})
}
