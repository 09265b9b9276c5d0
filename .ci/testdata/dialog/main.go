// A newcomer's first program: one dialog over WebTransport, with both sides on SQLite.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	agentKey, principalKey := must(auth.LoadOrCreate("agent.key")), must(auth.LoadOrCreate("principal.key"))

	agent := acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		_, err := t.Reply("text/plain").Write(bytes.ToUpper(t.Input.Body))
		return err
	})
	srv := must(acp.NewServer(agent, &acp.ServerOptions{Store: must(sqlite.Open("agent.db")), Authorize: auth.Allow(principalKey.Identity())}))
	ln := must(webtransport.Listen("127.0.0.1:0", agentKey.TLS()))
	go func() { log.Fatal(srv.Serve(ln)) }()

	client := must(acp.NewClient(webtransport.New(principalKey.TLS()), &acp.ClientOptions{Store: must(sqlite.Open("principal.db"))}))
	d := must(client.Initiate(ctx, ln.Address("/shout").String(), nil))
	fmt.Printf("%s\n", must(d.Ask(ctx, acp.Text("hello"))).Body)
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
