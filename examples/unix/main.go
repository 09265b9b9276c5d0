// Unix shows a custom binding: binding.go carries ACP over a Unix socket, and
// binding_test.go proves it right. The program holds one dialog over it.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func shout(_ context.Context, t *acp.Turn) error {
	return t.ReplyWith(acp.Text(strings.ToUpper(string(t.Input.Body))))
}

func run(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "acp")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "agent.sock")
	agent, principal := auth.Generate(), auth.Generate()

	srv, err := acp.NewServer(acp.AgentFunc(shout), &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.Allow(principal.Identity())})
	if err != nil {
		return err
	}
	defer srv.Close()
	ln, err := listen(socket, agent.TLS())
	if err != nil {
		return err
	}
	go func() { _ = srv.Serve(ln) }()

	client, err := acp.NewClient(newBinding(socket, principal.TLS()), &acp.ClientOptions{Store: acp.NewMemoryStore()})
	if err != nil {
		return err
	}
	defer client.Close()
	d, err := client.Initiate(ctx, "https://localhost/shout#"+string(agent.Identity()), nil)
	if err != nil {
		return err
	}
	answer, err := d.Ask(ctx, acp.Text("hello over a Unix socket"))
	if err != nil {
		return err
	}
	fmt.Printf("%s\n", answer.Body)
	return nil
}
