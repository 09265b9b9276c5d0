// Command agent serves an agent that shouts back, to the principal whose identity is its argument.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: agent PRINCIPAL")
	}
	principal := acp.Identity(os.Args[1])

	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		return t.ReplyWith(acp.Text(strings.ToUpper(string(t.Input.Body))))
	})
	key := must(auth.LoadOrCreate("agent.key"))
	store := must(sqlite.Open("agent.db"))
	srv := must(acp.NewServer(agent, &acp.ServerOptions{Store: store, Authorize: auth.Allow(principal)}))
	ln := must(webtransport.Listen("127.0.0.1:4433", key.TLS()))
	fmt.Println(ln.Address("/shout"))
	log.Fatal(srv.Serve(ln))
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
