// This program wrote the fixtures in this directory, built against the first release (commit 6b55a31).
// It documents their contents. Never generate them again: they stand for the stores of that release's users.
//
// The .sql files are the two PostgreSQL stores, from pg_dump --inserts, without the schema's name.
//
// Usage: generate SERVER_STORE CLIENT_STORE
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/store/postgres"
	"github.com/acp/acp/store/sqlite"
)

var (
	ctx         = context.Background()
	clockOffset = time.Until(time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC))
)

type sqlStore interface {
	acp.Store
	acp.BlobStore
	io.Closer
}

// A crashingStore stops committing once crashed is set, as after kill -9.
type crashingStore struct {
	sqlStore
	crashed atomic.Bool
}

func (s *crashingStore) Now() time.Time { return time.Now().Add(clockOffset) }

func (s *crashingStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if !s.crashed.Load() {
		return s.sqlStore.Commit(ctx, writes)
	}
	errs := make([]error, len(writes))
	for i := range errs {
		errs[i] = errors.New("crashed")
	}
	return errs
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func openStore(location string) sqlStore {
	if strings.HasPrefix(location, "postgres://") {
		return must(postgres.Open(ctx, location))
	}
	return must(sqlite.Open(location))
}

// createDialog leaves a dialog with two closed turns, a checkpoint and two open turns, of which one has a stored step.
func createDialog(serverStore, clientStore sqlStore, token acp.TokenSource, verify acp.TokenVerifier) acp.ADID {
	stepStored, store := make(chan struct{}), &crashingStore{sqlStore: serverStore}
	server := must(acp.NewServer(acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		if string(t.Input.Body) != "open" {
			asset := must(t.Attach(ctx, strings.NewReader("the agent's asset"), acp.Asset{ContentType: "text/plain", Name: "agent.txt"}))
			if t.Input.Key() == "" {
				must(t.Append(ctx, acp.Text("see the attachment").With(asset)))
			}
			must(io.WriteString(t.Reply("text/plain"), strings.Repeat("answer ", 600)))
			return nil
		}
		must(acp.Step(ctx, t, "pay", func(context.Context, string) (string, error) { return "paid before", nil }))
		must(t.Append(ctx, acp.Content{ContentType: "text/plain", Body: []byte("receipt"), Key: "receipt"}))
		close(stepStored)
		<-ctx.Done()
		return ctx.Err()
	}), &acp.ServerOptions{Store: store, VerifyToken: verify, Authorize: func(context.Context, acp.Request) error { return nil }}))
	network := acptest.NewNetwork(1)
	listener := network.Listen(acptest.Agent)
	go server.Serve(listener)
	client := must(acp.NewClient(network.Binding(acptest.Principal), &acp.ClientOptions{Store: &crashingStore{sqlStore: clientStore}, Token: token}))
	dialog := must(client.Initiate(ctx, acptest.Address, nil))
	must(dialog.Ask(ctx, acp.Content{ContentType: "text/plain", Body: []byte("keyed"), Key: "k"}))
	asset := must(dialog.Attach(ctx, strings.NewReader("the principal's asset"), acp.Asset{ContentType: "text/plain", Name: "principal.txt"}))
	must(dialog.Ask(ctx, acp.Text("with an asset").With(asset)))
	must(dialog.Checkpoint(ctx))
	must(dialog.Append(ctx, acp.Text("open")))
	<-stepStored
	must(dialog.Append(ctx, acp.Text("waiting")))
	store.crashed.Store(true)
	client.Close()
	server.Close()
	return dialog.ID()
}

func main() {
	serverStore, clientStore := openStore(os.Args[1]), openStore(os.Args[2])
	defer serverStore.Close()
	defer clientStore.Close()
	token := func(context.Context, acp.Address) (string, error) { return "token", nil }
	verify := func(context.Context, string) (acp.Grant, error) {
		return acp.Grant{Workload: acptest.Principal, Subject: "subject-1", Scope: "read pay"}, nil
	}
	ids := []acp.ADID{createDialog(serverStore, clientStore, nil, nil), createDialog(serverStore, clientStore, token, verify)}

	// Without a server, each dialog gets a queued input with an asset that is not uploaded.
	client := must(acp.NewClient(acptest.NewNetwork(1).Binding(acptest.Principal), &acp.ClientOptions{Store: &crashingStore{sqlStore: clientStore}, Token: token}))
	defer client.Close()
	for _, id := range ids {
		dialog := must(client.Open(ctx, id))
		asset := must(dialog.Attach(ctx, strings.NewReader("the queued asset"), acp.Asset{ContentType: "text/plain", Name: "queued.txt"}))
		must(dialog.Send(ctx, acp.Text("queued").With(asset)))
		for _, store := range []acp.Store{serverStore, clientStore} {
			info := must(acp.Inspect(ctx, store, id))
			fmt.Println(id, info.Tail, info.Open, info.Pending)
		}
	}
}
