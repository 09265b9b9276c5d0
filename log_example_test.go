package acp_test

import (
	"fmt"
	"log"

	"github.com/acp/acp"
)

// A replica is a Log with its entries, which a Log does not hold.
type replica struct {
	acp.Log
	entries []acp.Entry
}

func (r *replica) appendEntry(e acp.Entry) {
	if err := r.Append(e); err != nil {
		log.Fatal(err)
	}
	r.entries = append(r.entries, e)
}

func (r *replica) appendInput(text string) {
	r.appendEntry(r.Next(acp.Entry{Type: acp.Input, Author: "did:example:a", Timestamp: "2026-11-02T10:00:01Z", Body: []byte(text)}))
}

func (r *replica) getDigest(seq uint64) (acp.Digest, error) { return r.entries[seq-1].Hash, nil }

// A server is restored from a backup. Its client finds their last shared entry, truncates its log, and replays the rest.
func ExampleLog_align() {
	server := &replica{Log: *acp.NewLog(acp.NewADID())}
	client := &replica{Log: server.Log}
	server.appendInput("Lisbon")
	backup := must(server.MarshalBinary())
	server.appendInput("Porto")
	for _, e := range server.entries {
		client.appendEntry(e)
	}

	if err := server.UnmarshalBinary(backup); err != nil {
		log.Fatal(err)
	}
	server.entries = server.entries[:server.Tail().Seq]
	server.appendInput("Faro")

	alignment := must(server.AnswerResume(client.Tail(), server.getDigest))
	fmt.Println("RESUME:", alignment.Status)
	if alignment.Status == acp.StatusConflict {
		proof := must(client.BuildProof(client.getDigest))
		alignment = must(server.AnswerProbe(client.Tail(), proof, server.getDigest))
		fmt.Println("PROBE:", alignment.Status, "from", alignment.From)
	}

	sharedCount := alignment.From - 1
	if err := client.Truncate(client.entries[sharedCount:]...); err != nil {
		log.Fatal(err)
	}
	client.entries = client.entries[:sharedCount]
	for _, e := range server.entries[sharedCount:] {
		client.appendEntry(e)
	}
	fmt.Printf("%s, %s; same tail: %t\n", client.entries[0].Body, client.entries[1].Body, client.Tail() == server.Tail())
	// Output:
	// RESUME: 409
	// PROBE: 206 from 2
	// Lisbon, Faro; same tail: true
}
