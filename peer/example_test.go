package peer_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/acp/acp/peer"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// A guest gives its host a task, and waits for the result.
func Example() {
	ctx := context.Background()
	host := must(peer.New(&peer.Options{Name: "alice"}))
	defer host.Close()
	link := must(host.Listen(ctx, "127.0.0.1:0", nil))
	go func() {
		for e, err := range host.Events(ctx, 0) {
			if err == nil && e.Type == peer.EventMessage && e.TaskID != "" {
				result := peer.Artifact{Parts: []peer.Part{peer.Text(strings.ToUpper(e.Message.Parts[0].Text()))}}
				must(host.UpdateTask(ctx, peer.Update{Peer: e.Peer, TaskID: e.TaskID, State: peer.Completed, Artifact: &result}))
			}
		}
	}()

	guest := must(peer.New(&peer.Options{Name: "bob"}))
	defer guest.Close()
	must(guest.Join(ctx, link))
	task := must(guest.StartTask(ctx, peer.Message{Parts: []peer.Part{peer.Text("hello")}}))
	task = must(guest.WaitTask(ctx, task.Peer, task.ID))
	fmt.Println(task.State, task.Artifacts[0].Parts[0].Text())
	// Output: completed HELLO
}
