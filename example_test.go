package acp_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// An agent and its principal, over QUIC. For dialogs that outlive the process, use sqlite.Open for the stores.
func Example() {
	ctx, agentKey, principalKey := context.Background(), auth.Generate(), auth.Generate()

	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		_, err := fmt.Fprintf(t.Reply("text/plain"), "Booked: %s", t.Input.Body)
		return err
	})
	srv := must(acp.NewServer(agent, &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.Allow(principalKey.Identity())}))
	defer srv.Close()
	ln := must(webtransport.Listen("127.0.0.1:0", agentKey.TLS()))
	go func() { _ = srv.Serve(ln) }()

	client := must(acp.NewClient(webtransport.New(principalKey.TLS()), &acp.ClientOptions{Store: acp.NewMemoryStore()}))
	defer client.Close()
	d := must(client.Initiate(ctx, ln.Address("/travel").String(), nil))
	answer := must(d.Ask(ctx, acp.Text("two nights in Lisbon")))
	fmt.Printf("%d %s\n", answer.Seq, answer.Body)
	// Output: 2 Booked: two nights in Lisbon
}

// dialogWith returns a dialog with an agent in this process, and the function that ends both.
func dialogWith(agent acp.AgentFunc) (*acp.Dialog, func()) {
	network := acptest.NewNetwork(1)
	srv := must(acp.NewServer(agent, &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.Allow(acptest.Principal)}))
	ln := network.Listen(acptest.Agent)
	go func() { _ = srv.Serve(ln) }()
	client := must(acp.NewClient(network.Binding(acptest.Principal), &acp.ClientOptions{Store: acp.NewMemoryStore()}))
	return must(client.Initiate(context.Background(), acptest.Address, nil)), func() {
		client.Close()
		srv.Close()
	}
}

func ExampleOutgoing_Stream() {
	ctx := context.Background()
	d, end := dialogWith(func(ctx context.Context, t *acp.Turn) error {
		for _, word := range []string{"Two ", "rooms ", "in ", "Baixa"} {
			fmt.Fprint(t.Reply("text/plain"), word)
		}
		return nil
	})
	defer end()

	out := must(d.Send(ctx, acp.Text("Lisbon")))
	must(out.Stream(ctx, os.Stdout))
	// Output: Two rooms in Baixa
}

func ExampleDialog_Events() {
	ctx := context.Background()
	d, end := dialogWith(func(ctx context.Context, t *acp.Turn) error { return t.Terminate(ctx, "closed for the night") })
	defer end()

	must(d.Send(ctx, acp.Text("Lisbon")))
	for event, err := range d.Events(ctx, 0) {
		if e, ok := must(event, err).(acp.Entry); ok {
			fmt.Println(e.Seq, e.Type)
		}
	}
	// Output:
	// 1 input
	// 2 abort
	// 3 system
}

func ExampleStep() {
	ctx := context.Background()
	d, end := dialogWith(func(ctx context.Context, t *acp.Turn) error {
		question, answered, err := t.Question(ctx)
		if err != nil {
			return err
		}
		if !answered || string(t.Input.Body) != "yes" {
			return t.AskPrincipal(acp.Text("Pay 180 €?"))
		}
		receipt, err := acp.Step(ctx, t, "pay", func(ctx context.Context, key string) (string, error) {
			return "paid", nil // call the bank here, with key as the idempotency key
		})
		fmt.Fprintf(t.Reply("text/plain"), "%s %s", question.Body, receipt)
		return err
	})
	defer end()

	question := must(d.Ask(ctx, acp.Text("Book it")))
	answer := must(d.Ask(ctx, acp.Text("yes").Answering(question)))
	fmt.Printf("%s\n", answer.Body)
	// Output: Pay 180 €? paid
}

func ExampleDialog_Attach() {
	ctx := context.Background()
	d, end := dialogWith(func(ctx context.Context, t *acp.Turn) error {
		for _, part := range must(t.Input.Parts()) {
			if part.Asset != nil {
				file := must(t.OpenAsset(ctx, *part.Asset))
				defer file.Close()
				fmt.Fprintf(t.Reply("text/plain"), "%s says %s", part.Asset.Name, must(io.ReadAll(file)))
			}
		}
		return nil
	})
	defer end()

	notes := must(d.Attach(ctx, strings.NewReader("Lisbon"), acp.Asset{Name: "notes.txt"}))
	fmt.Printf("%s\n", must(d.Ask(ctx, acp.Text("Read this").With(notes))).Body)
	// Output: notes.txt says Lisbon
}

func ExampleLog() {
	id := acp.NewADID()
	writer, reader := acp.NewLog(id), acp.NewLog(id)
	e := writer.Next(acp.Entry{Type: acp.Input, Author: "did:example:a", Timestamp: "2026-11-02T10:00:01Z", Body: []byte("Lisbon")})

	forged := e
	forged.Body = []byte("London")
	fmt.Println(reader.Append(forged))
	fmt.Println(reader.Append(e), reader.Tail().Seq)
	// Output:
	// acp: entry 1: Entry-Hash is not the digest of the entry
	// <nil> 1
}

func ExampleVerifyTranscript() {
	file := must(os.Open("testdata/transcript.acp"))
	defer file.Close()
	t := must(acp.VerifyTranscript(file, acp.Signatures{Keys: auth.Keys}))
	fmt.Println("entries", t.First, "to", t.Tail.Seq, "of which signed:", t.Signed)
	// Output: entries 1 to 8 of which signed: 0
}
