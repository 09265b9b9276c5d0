package chat_test

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

func newEntry(seq uint64, entryType acp.EntryType, target uint64, text string) acp.Entry {
	return acp.Entry{Seq: seq, Type: entryType, Target: target, Cursor: fmt.Sprint("e", seq), ContentType: "text/plain", Body: []byte(text)}
}

func formatConversation(c *chat.Conversation) (lines []string) {
	for _, m := range c.Messages() {
		var parts chat.Parts
		for _, part := range m.Parts {
			parts = append(parts, part.Part)
		}
		lines = append(lines, m.ID+" "+formatParts(parts))
	}
	return lines
}

func TestDeltasOfAStreamedReply(t *testing.T) {
	c := chat.NewConversation([]acp.Entry{newEntry(1, acp.Input, 0, "hi")})
	progress := acp.Progress{Cursor: "e2", Input: 1, ContentType: "text/plain", Data: []byte("Hel")}
	assert.Equal(t, []chat.Delta{
		chat.MessageStart{MessageID: "run-1", Role: chat.RoleAssistant, Run: 1},
		chat.TextDelta{MessageID: "run-1", PartID: "e2", Text: "Hel", IsFirst: true},
	}, c.Apply(progress))
	assert.Empty(t, c.Apply(progress), "repeated progress")
	reply := newEntry(2, acp.Output, 1, "Hello")
	assert.Equal(t, []chat.Delta{
		chat.TextDelta{MessageID: "run-1", PartID: "e2", Text: "lo"},
		chat.PartUpdate{MessageID: "run-1", Part: chat.UIPart{ID: "e2", Part: chat.Text{Text: "Hello"}}},
		chat.TurnEnd{MessageID: "run-1", Input: 1, Status: chat.StatusDone},
	}, c.Apply(reply))
	assert.Empty(t, c.Apply(reply), "a repeated entry")
	assert.Empty(t, c.Apply(progress), "late progress")
}

func TestEntryReplacesProgressThatDiffers(t *testing.T) {
	c := chat.NewConversation([]acp.Entry{newEntry(1, acp.Input, 0, "hi")})
	c.Apply(acp.Progress{Cursor: "e2", Input: 1, ContentType: "text/plain", Data: []byte("Bye")})
	assert.Equal(t, []chat.Delta{
		chat.PartRemove{MessageID: "run-1", PartID: "e2"},
		chat.TextDelta{MessageID: "run-1", PartID: "e2", Text: "Hello", IsFirst: true},
	}, c.Apply(newEntry(2, acp.Output, 1, "Hello"))[:2])
}

func TestRollbackAndGap(t *testing.T) {
	c := chat.NewConversation([]acp.Entry{newEntry(1, acp.Input, 0, "a"), newEntry(2, acp.Output, 0, "b"), newEntry(3, acp.Output, 1, "lost"), newEntry(4, acp.Input, 0, "lost")})
	assert.Equal(t, []chat.Delta{chat.Reset{}}, c.Apply(acp.Rollback{First: 3, Last: 4}))
	assert.Len(t, c.Apply(newEntry(3, acp.Output, 0, "c")), 2)
	assert.Contains(t, c.Apply(acp.Gap{After: 3, Next: 9}), chat.Reset{})
	c.Apply(newEntry(9, acp.Output, 0, "d"))
	assert.Equal(t, []string{"input-1 a", "run-1 b,c", "output-9 d"}, formatConversation(c))
}

func TestTailAttributesOutputToAnEarlierInput(t *testing.T) {
	c := chat.NewConversation([]acp.Entry{newEntry(7, acp.Input, 0, "b"), newEntry(8, acp.Output, 0, "a1"), newEntry(9, acp.Output, 5, "a2"), newEntry(10, acp.Output, 7, "b1")})
	assert.Equal(t, []string{"run-5 a1,a2", "input-7 b", "run-7 b1"}, formatConversation(c))
}

func TestKeyNamesAnInputUnlessItIsReserved(t *testing.T) {
	first, second := newEntry(1, acp.Input, 0, "a"), newEntry(2, acp.Input, 0, "b")
	first.Cursor, second.Cursor = "key:m1", "key:run-1"
	assert.Equal(t, []string{"m1 a", "input-2 b"}, formatConversation(chat.NewConversation([]acp.Entry{first, second})))
}

func TestMalformedPartIsKeptAsAFile(t *testing.T) {
	e := newEntry(1, acp.Output, 0, "{")
	e.ContentType = chat.ToolCallType
	m, ok := chat.NewConversation([]acp.Entry{e}).GetMessage("output-1")
	require.True(t, ok)
	assert.Equal(t, []chat.UIPart{{ID: "e1", Part: chat.File{ContentType: chat.ToolCallType, Data: e.Body}}}, m.Parts)
}

func TestApprovalIsShownOnTheCallThatItAllows(t *testing.T) {
	newCall := func(name, input string) chat.ToolCall {
		return chat.ToolCall{ID: "c", Name: name, Input: jsontext.Value(input)}
	}
	read, small, large := newCall("read", `{}`), newCall("pay", `{"sum":1}`), newCall("pay", `{"sum":900}`)
	for name, test := range map[string]struct{ logged, expected []chat.ToolCall }{
		"a repeated ID":       {[]chat.ToolCall{read, small, large}, []chat.ToolCall{read, small, large}},
		"a changed input":     {[]chat.ToolCall{small}, []chat.ToolCall{large}},
		"a call never logged": {[]chat.ToolCall{read}, []chat.ToolCall{read, large}},
	} {
		t.Run(name, func(t *testing.T) {
			server, err := acp.NewServer(acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
				for _, call := range test.logged {
					if err := chat.Append(ctx, turn, call); err != nil {
						return err
					}
				}
				_, err := chat.AskApproval(ctx, turn, large, "Allow?", 0)
				return err
			}), &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: func(context.Context, acp.Request) error { return nil }})
			require.NoError(t, err)
			defer server.Close()
			caller := acp.Caller{Address: acp.Address{URI: "https://localhost/", Agent: "spiffe://example.org/agent"}, Account: acp.Account{Subject: "alice"}}
			dialog, c := server.DialogForCaller(caller, acp.NewADID()), new(chat.Conversation)
			require.NoError(t, dialog.Create(t.Context(), 0))
			runTurn := func(content acp.Content) []chat.UIPart {
				input, err := dialog.Append(t.Context(), content)
				require.NoError(t, err)
				for event, err := range dialog.EventsAfter(t.Context(), acp.Position{}) {
					require.NoError(t, err)
					c.Apply(event)
					if e, ok := event.(acp.Entry); ok && e.Target == input.Seq {
						break
					}
				}
				message, _ := c.GetMessage("run-1")
				require.Len(t, message.Parts, len(test.expected))
				for i, part := range message.Parts {
					require.Equal(t, test.expected[i], part.Part)
				}
				return message.Parts
			}
			asked := runTurn(acp.Text("go"))[len(test.expected)-1]
			require.Equal(t, chat.ToolApprovalRequested, asked.State)
			assert.Equal(t, chat.ToolOutputDenied, runTurn(acp.Text("no").Settling(*asked.Wait))[len(test.expected)-1].State)
		})
	}
}
