// Command example makes an a2a-go executor durable, and serves it to ACP and A2A clients. In this directory:
//
//	go run . -allow "$(acp id)"
//
// It prints an address for "acp chat ADDRESS", and the URL and the bearer token for an A2A client.
// Kill it after the agent's question and start it again: the answer still continues the task.
package main

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"flag"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/acp/acp"
	acpa2a "github.com/acp/acp/adapter/a2a"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

func main() {
	allow := flag.String("allow", "", "identity of an ACP principal")
	listen := flag.String("listen", "127.0.0.1:4433", "address to listen on: UDP for ACP, TCP for A2A")
	flag.Parse()

	account, token := acp.Account{Subject: "local"}, rand.Text()
	server := must(acp.NewServer(acpa2a.NewAgent(a2asrv.AgentExecutorFunc(bookHotel)), &acp.ServerOptions{
		Store:     must(sqlite.Open("agent.db")),
		Authorize: auth.Allow(acp.Identity(*allow), account.Identity()),
	}))
	listener := must(webtransport.Listen(*listen, must(auth.LoadOrCreate("agent.key")).TLS()))
	go func() { log.Fatal(server.Serve(listener)) }()

	card := &a2a.AgentCard{
		Name: "Hotel", Description: "Books a room.", Version: "1.0.0",
		SupportedInterfaces: []*a2a.AgentInterface{a2a.NewAgentInterface("http://"+*listen, a2a.TransportProtocolJSONRPC)},
		Capabilities:        a2a.AgentCapabilities{Streaming: true},
	}
	handler := must(acpa2a.NewHandler(server, &acpa2a.Options{
		Address: listener.Address("/hotel"), Card: card,
		Authenticate: acpa2a.BearerToken(func(_ context.Context, presented string) (acp.Grant, error) {
			if subtle.ConstantTimeCompare([]byte(presented), []byte(token)) != 1 {
				return acp.Grant{}, acp.ErrUnauthenticated
			}
			return acp.Grant{Subject: account.Subject}, nil
		}),
	}))
	mux := http.NewServeMux()
	mux.Handle(a2asrv.WellKnownAgentCardPath, a2asrv.NewStaticAgentCardHandler(card, a2asrv.WithAgentCardCacheControl("max-age=300")))
	mux.Handle("/", a2asrv.NewJSONRPCHandler(handler))
	fmt.Printf("ACP: %s\nA2A: http://%s with the token %s\n", listener.Address("/hotel"), *listen, token)
	log.Fatal((&http.Server{Addr: *listen, Handler: http.MaxBytesHandler(mux, 32<<20), ReadHeaderTimeout: time.Minute}).ListenAndServe())
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
