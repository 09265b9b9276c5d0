package integration

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"encoding/hex"
	"errors"
	"io"
	"strconv"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/internal/selfsign"
)

// The server, the agent and the application that the exchanges in testdata assume. docs/protocol.md describes them.

// exchangeServer is the configuration of the server in an exchange.
type exchangeServer struct {
	Identity     acp.Identity             `json:"identity"`
	SignsEntries bool                     `json:"signsEntries,omitzero"`
	Accounts     bool                     `json:"accounts,omitzero"`
	TurnLimit    int                      `json:"turnLimit,omitzero"`
	Tokens       map[string]exchangeToken `json:"tokens,omitempty"`
}

type exchangeToken struct {
	Issuer   string       `json:"issuer"`
	Subject  string       `json:"subject"`
	Workload acp.Identity `json:"workload,omitzero"`
	Expires  time.Time    `json:"expires,omitzero"`
}

type successorKey struct {
	ed25519.PrivateKey
	succession string
}

func (k successorKey) Succession() string { return k.succession }

func (p *exchangePlayer) getKey(identity acp.Identity) ed25519.PrivateKey {
	seed, err := hex.DecodeString(p.Keys[identity])
	require.NoError(p, err)
	require.Len(p, seed, ed25519.SeedSize, "the key of %s", identity)
	return ed25519.NewKeyFromSeed(seed)
}

func (p *exchangePlayer) buildOptions(succession string) (options acp.ServerOptions) {
	options.Limits.Turns = p.Server.TurnLimit
	options.Authorize = func(context.Context, acp.Request) error { return nil }
	options.VerifyProof = func(ctx context.Context, challenge acp.Challenge, proof acp.Proof) (time.Time, error) {
		for recorded, actual := range p.substitutions {
			if actual == challenge.Nonce {
				challenge.Nonce = recorded // the proof is verified as it was recorded
			}
		}
		return jwt.ProofVerifier(nil, uri)(ctx, challenge, proof)
	}
	if p.Keys[p.Server.Identity] != "" {
		options.IdentityKey = successorKey{p.getKey(p.Server.Identity), succession}
	}
	if p.Server.SignsEntries {
		options.Signatures = acp.Signatures{Signer: options.IdentityKey, Keys: auth.Keys, Require: true}
	}
	if p.Server.Accounts {
		options.ResolveAccount = acp.TokenAccount
	}
	if p.Server.Tokens != nil {
		options.VerifyToken = func(_ context.Context, text string) (acp.Grant, error) {
			token, found := p.Server.Tokens[text]
			if !found {
				return acp.Grant{}, errors.New("unknown token")
			}
			return acp.Grant{Issuer: token.Issuer, Subject: token.Subject, Workload: token.Workload, Expires: token.Expires}, nil
		}
	}
	return options
}

// runAction does what the server's application does in a step.
func (p *exchangePlayer) runAction(action []string) {
	const operator = "Zoë"
	getSeq := func() uint64 {
		seq, err := strconv.ParseUint(action[1], 10, 64)
		require.NoError(p, err)
		return seq
	}
	id, err := acp.ParseADID("9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d")
	require.NoError(p, err)
	switch action[0] {
	case "signal":
		err = p.server.Dialog(id).Signal(p.ctx, action[1], acp.Text("yes"))
	case "start":
		_, err = p.server.Dialog(id).Start(p.ctx, acp.Text(action[1]))
	case "take-over":
		err = p.server.DialogForOperator(operator, id).TakeOver(p.ctx)
	case "reply":
		_, err = p.server.DialogForOperator(operator, id).Reply(p.ctx, getSeq(), acp.Text(action[2]))
	case "hand-back":
		err = p.server.DialogForOperator(operator, id).HandBack(p.ctx)
	case "retry":
		_, err = p.server.DialogForOperator(operator, id).Retry(p.ctx, getSeq())
	case "restart":
		p.restartServer()
	case "rotate":
		store, succession := p.options.Store, action[2]
		p.Server.Identity = acp.Identity(action[1])
		p.options = p.buildOptions(succession)
		p.options.Store = store
		p.restartServer()
		names := selfsign.CreateForDID(p.getKey(p.Server.Identity), succession).Leaf.URIs
		require.Len(p, names, 1)
		require.Equal(p, action[3], names[0].String())
	case "export":
		var transcript bytes.Buffer
		require.NoError(p, acp.WriteTranscript(p.ctx, &transcript, p.options.Store, id))
		p.collectMessages(exchangeRoute{Channel: "transcript"}, bytes.NewReader(transcript.Bytes()))
		_, err = acp.VerifyTranscript(&transcript, acp.Signatures{Keys: auth.Keys, Require: p.Server.SignsEntries})
	default:
		p.Fatalf("unknown action %q", action[0])
	}
	require.NoError(p, err)
}

// newExchangeAgent returns an agent that works for a second, and then does what the text of its input names.
func newExchangeAgent() acp.Agent {
	hasFailed := false
	return acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return ctx.Err()
		}
		var question acp.WaitOptions
		switch string(turn.Input.Body) {
		case "ask":
			return turn.AskPrincipal(acp.Text("Which city?"))
		case "approve":
			question = acp.WaitOptions{Question: acp.Text("Pay 180 EUR?"), OnDevice: true}
		case "wait":
		case "fail":
			if hasFailed = !hasFailed; hasFailed {
				return &acp.AbortError{Reason: "cancelled"}
			}
			return turn.ReplyWith(acp.Text("Done."))
		case "remind":
			return cmp.Or(turn.Schedule(ctx, "reminder", time.Now().Add(10*time.Second), acp.Text("reminder")), turn.ReplyWith(acp.Text("Done.")))
		case "steer":
			_, err := turn.TakeInputs(ctx, "more")
			return cmp.Or(err, turn.ReplyWith(acp.Text("Done.")))
		case "draft":
			return replyAfterDiscard(turn)
		case "tools":
			return replyWithChatParts(ctx, turn)
		default:
			return replyInUpperCase(ctx, turn)
		}
		question.Timeout = 30 * time.Second
		switch _, err := acp.Await[bool](ctx, turn, "payment", question); {
		case errors.Is(err, acp.ErrWaitTimeout):
			return turn.ReplyWith(acp.Text("Timed out."))
		case err != nil:
			return err
		}
		return turn.ReplyWith(acp.Text("Done."))
	})
}

func replyAfterDiscard(turn *acp.Turn) error {
	discarded, reply := turn.Stream("text/plain"), turn.Stream("text/plain")
	_, discardedErr := io.WriteString(discarded, "A first draft")
	_, replyErr := io.WriteString(reply, "Done.")
	return errors.Join(discardedErr, replyErr, discarded.Discard(), reply.MakeReply())
}

func replyWithChatParts(ctx context.Context, turn *acp.Turn) error {
	call := chat.ToolCall{ID: "c1", Name: "book", Input: []byte(`{"nights":2}`)}
	if err := chat.Append(ctx, turn, chat.Reasoning{Text: "A booking needs an approval."}, call); err != nil {
		return err
	}
	if _, err := chat.AskApproval(ctx, turn, call, "Book?", 0); err != nil {
		return err
	}
	return cmp.Or(chat.Append(ctx, turn,
		chat.ToolResult{CallID: call.ID, Output: []byte(`"booked"`)},
		chat.Source{URL: "https://example.com/hotel", Title: "Hotel"},
		chat.Data{Name: "price", Value: []byte("180")},
		chat.File{ContentType: "application/pdf", Name: "receipt.pdf", URL: "https://example.com/receipt.pdf"},
		chat.Usage{Model: "small", InputTokens: 12, OutputTokens: 7},
	), turn.ReplyWith(acp.Text("Done.")))
}

func replyInUpperCase(ctx context.Context, turn *acp.Turn) error {
	parts, err := turn.Input.Parts()
	if err != nil {
		return err
	}
	for _, part := range parts {
		if part.Asset != nil {
			asset, err := turn.OpenAsset(ctx, *part.Asset)
			if err != nil {
				return err
			}
			defer asset.Close()
			if part.Body, err = io.ReadAll(asset); err != nil {
				return err
			}
		}
		if _, err := turn.Reply("text/plain").Write(bytes.ToUpper(part.Body)); err != nil {
			return err
		}
	}
	return nil
}
