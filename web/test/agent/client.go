package main

import (
	"context"
	"encoding/json/v2"
	"os"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
)

const metaEntryCount = 100

// runClient is another device of the token's account. Unless text is empty, it starts a long dialog:
// that input, metaEntryCount entries that are no messages, and the input again.
// Then it prints the account's dialogs as JSON: the digests of the entries, by dialog ID.
func runClient(address, token, text string) error {
	ctx, key := context.Background(), auth.Generate()
	client := must(acp.NewClient(webtransport.New(key.TLS()), &acp.ClientOptions{
		Store:      acp.NewMemoryStore(),
		Signatures: key.Signatures(),
		Token:      func(context.Context, acp.Address) (string, error) { return token, nil },
	}))
	defer client.Close()
	if text != "" {
		d := must(client.Initiate(ctx, address, nil))
		must(d.Ask(ctx, acp.Text(text)))
		for range metaEntryCount {
			must(d.Send(ctx, acp.Content{ContentType: "text/plain", Meta: true}))
		}
		must(d.Ask(ctx, acp.Text(text)))
	}
	digestsByID := map[acp.ADID][]acp.Digest{}
	for _, info := range must(client.List(ctx, address, nil)).Dialogs {
		for e, err := range must(client.Resume(ctx, address, info.ID)).History(ctx, acp.Range{}) {
			digestsByID[info.ID] = append(digestsByID[info.ID], must(e, err).Hash)
		}
	}
	return json.MarshalWrite(os.Stdout, digestsByID)
}
