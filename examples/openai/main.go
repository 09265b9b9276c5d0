// Command openai serves the agent of examples/support, with a model behind any OpenAI-compatible endpoint.
//
// In this directory, with a model server on port 11434:
//
//	go run . -url http://127.0.0.1:11434/v1 -model llama3.2 -allow "$(acp id)"
//
// It prints an address for "acp chat ADDRESS". If the endpoint needs a key, set OPENAI_API_KEY.
//
// The model's history comes from the dialog's log. A call that is rate-limited or
// interrupted is repeated; one whose answer was committed is not, even after a restart.
package main

import (
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/examples/support/agent"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	url := flag.String("url", "", "base URL of the endpoint (required)")
	model := flag.String("model", "", "name of the model (required)")
	allow := flag.String("allow", "", "identity of the principal (required)")
	listen := flag.String("listen", "127.0.0.1:4433", "UDP address to listen on")
	if flag.Parse(); *url == "" || *model == "" || *allow == "" {
		flag.Usage()
		os.Exit(2)
	}
	support := &agent.Support{Model: newModel(*url, *model), Shop: agent.DemoShop{}}

	key := must(auth.LoadOrCreate("agent.key"))
	srv := must(acp.NewServer(support, &acp.ServerOptions{
		Store:      must(sqlite.Open("agent.db")),
		Authorize:  auth.Allow(acp.Identity(*allow)),
		Modalities: []string{"text/*", "application/json", chat.ToolCallType, chat.ToolResultType, chat.ApprovalRequestType, chat.ApprovalResponseType, chat.UsageType},
		Logger:     slog.Default(), // the endpoint's errors go here, and not to the principal
	}))
	ln := must(webtransport.Listen(*listen, key.TLS()))
	fmt.Println(ln.Address("/chat"))
	log.Fatal(srv.Serve(ln))
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
