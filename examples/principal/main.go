// Command principal asks the agent at an address one thing. Without an address it prints its identity.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Println(must(auth.LoadOrCreate("principal.key")).Identity())
		return
	}
	ctx, address := context.Background(), os.Args[1]

	key := must(auth.LoadOrCreate("principal.key"))
	store := must(sqlite.Open("principal.db"))
	defer store.Close()
	client := must(acp.NewClient(webtransport.New(key.TLS()), &acp.ClientOptions{Store: store}))
	defer client.Close()
	dialog := must(client.Initiate(ctx, address, nil))
	answer := must(dialog.Ask(ctx, acp.Text("Two nights in Lisbon")))
	fmt.Printf("%s\n", answer.Body)
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
