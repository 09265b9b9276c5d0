// Command support serves the support agent of the directory agent, with a scripted model. It needs no API key.
//
//	go run ./examples/support -allow "$(acp id)"
//	acp chat ADDRESS
//
// Type "Please refund order 1042". Kill the server at any point and start it again: the dialog continues.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/examples/support/agent"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	directory := flag.String("dir", "support-data", "`directory` for the key and the dialogs")
	listen := flag.String("listen", "127.0.0.1:4433", "UDP `address` to listen on")
	allow := flag.String("allow", "", "`identity` of the principal (required)")
	followUpDelay := flag.Duration("follow-up", 48*time.Hour, "`time` from a refund to the follow-up")
	if flag.Parse(); *allow == "" {
		log.Fatal("missing flag: -allow IDENTITY")
	}
	if err := os.MkdirAll(*directory, 0o700); err != nil {
		log.Fatal(err)
	}
	key, keyErr := auth.LoadOrCreate(filepath.Join(*directory, "agent.key"))
	store, storeErr := sqlite.Open(filepath.Join(*directory, "agent.db"))
	if err := errors.Join(keyErr, storeErr); err != nil {
		log.Fatal(err)
	}
	support := &agent.Support{Model: agent.NewScriptedModel(50 * time.Millisecond), Shop: agent.DemoShop{}, FollowUpDelay: *followUpDelay}
	log.Fatal(serveAgent(support, store, key, *listen, acp.Identity(*allow)))
}

// serveAgent prints the agent's address, and serves it to one principal.
func serveAgent(support acp.Agent, store acp.Store, key *auth.Key, listen string, principal acp.Identity) error {
	server, err := acp.NewServer(support, &acp.ServerOptions{Store: store, Authorize: auth.Allow(principal), Logger: slog.Default()})
	if err != nil {
		return err
	}
	defer server.Close()
	listener, err := webtransport.Listen(listen, key.TLS())
	if err != nil {
		return err
	}
	fmt.Println(listener.Address("/support"))
	return server.Serve(listener)
}
