package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// confirm asks before it acts, and never finishes "wait".
func confirm(ctx context.Context, t *acp.Turn) error {
	question, answered, err := t.Question(ctx)
	switch {
	case answered:
		_, err = fmt.Fprintf(t.Reply("text/plain"), "%s to %s", t.Input.Body, question.Body)
	case string(t.Input.Body) == "wait":
		<-ctx.Done()
	case err == nil:
		err = t.AskPrincipal(acp.Text(string(t.Input.Body) + "?"))
	}
	return err
}

// device returns a function that types lines into a new inbox, and returns what that prints.
func device(t *testing.T, fixture *acptest.Rig) func(lines ...string) string {
	client, err := acp.NewClient(fixture.Network.Binding(acptest.Principal), &acp.ClientOptions{Store: acp.NewMemoryStore()})
	require.NoError(t, err)
	var screen bytes.Buffer
	app := &inbox{client: client, address: acptest.Address, out: log.New(&screen, "", 0)}
	t.Cleanup(func() {
		app.leave()
		client.Close()
	})
	return func(lines ...string) string {
		for _, line := range lines {
			app.do(t.Context(), line)
		}
		time.Sleep(2 * time.Second)
		synctest.Wait()
		defer screen.Reset()
		return screen.String()
	}
}

func TestInbox(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := acp.NewMemoryStore()
		fixture := acptest.Start(t, acp.AgentFunc(confirm), &acp.ServerOptions{Store: store})
		stored := func() (all []acp.DialogInfo) {
			for info, err := range acp.Dialogs(t.Context(), store) {
				require.NoError(t, err)
				all = append(all, info)
			}
			return all
		}
		phone, laptop := device(t, fixture), device(t, fixture)

		fixture.Network.SetFaults(acptest.Faults{Offline: true})
		screen := phone("new Lisbon", "say oops", "undo", "pending")
		assert.Contains(t, screen, `pending: "Lisbon"`)
		assert.NotContains(t, screen, "oops")
		fixture.Network.SetFaults(acptest.Faults{})
		assert.Contains(t, phone(), "you: \"Lisbon\"\n")
		assert.Equal(t, keepFor, stored()[0].TTL)

		assert.Contains(t, laptop("sync"), "1. 2 entries, 0 pending")
		assert.Contains(t, laptop("open 1"), `agent: "Lisbon?"`)
		assert.Contains(t, laptop("say yes"), `agent: "yes to Lisbon?"`)
		assert.Contains(t, phone("say wait"), `agent: "yes to Lisbon?"`)
		assert.Contains(t, phone("undo"), "cancelled")

		fixture.Network.SetFaults(acptest.Faults{Offline: true})
		fixture.Network.Break()
		assert.Contains(t, phone("delete"), "queued")
		assert.Empty(t, phone("ls"))
		assert.Len(t, stored(), 1)
		fixture.Network.SetFaults(acptest.Faults{})
		phone()
		assert.Empty(t, stored())
		time.Sleep(30 * time.Second) // an idle client dials less often
		assert.Contains(t, laptop(), "expired")
		assert.Contains(t, laptop("open 1"), `agent: "Lisbon?"`, "its history stays readable")
	})
}
