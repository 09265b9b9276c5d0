// Command inbox is a principal's app: it lists its dialogs with an agent, writes offline, and
// catches up on a new device. Type "help" at its prompt.
//
//	go run ./examples/inbox            # prints the identity for the agent to allow
//	go run ./examples/inbox ADDRESS
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	dir := flag.String("dir", "inbox-data", "`directory` of this device; copy principal.key to another to have two")
	flag.Parse()
	if err := run(*dir, flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func run(dir, address string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	key, keyErr := auth.LoadOrCreate(filepath.Join(dir, "principal.key"))
	store, storeErr := sqlite.Open(filepath.Join(dir, "inbox.db"))
	if err := errors.Join(keyErr, storeErr); err != nil {
		return err
	}
	defer store.Close()
	if address == "" {
		fmt.Println(key.Identity())
		return nil
	}
	client, err := acp.NewClient(webtransport.New(key.TLS()), &acp.ClientOptions{Store: store})
	if err != nil {
		return err
	}
	defer client.Close()

	app := &inbox{client: client, address: address, out: log.New(os.Stdout, "", 0)}
	defer app.leave()
	app.do(context.Background(), "help")
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		app.do(context.Background(), lines.Text())
	}
	return lines.Err()
}
