// Package scaletest has the data for benchmarks that time a feature at a usual size and at ten times that.
// Its own benchmarks cover the interfaces of the root module.
package scaletest

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/store/sqlite"
)

// RunSizes runs a benchmark with usualSize and with ten times that.
func RunSizes(b *testing.B, unit string, usualSize int, run func(b *testing.B, size int)) {
	for _, size := range []int{usualSize, 10 * usualSize} {
		b.Run(fmt.Sprint(unit, "=", size), func(b *testing.B) { run(b, size) })
	}
}

// RunOperation times an operation.
func RunOperation(b *testing.B, name string, operation func() error) {
	b.Run(name, func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			require.NoError(b, operation())
		}
	})
}

// GenerateText returns wordCount random words.
func GenerateText(wordCount int) string {
	words := strings.Fields(`the a of order refund customer "quoted" Größe 注文 shipped **yesterday** and because invoice 1042, total.`)
	var text strings.Builder
	for range wordCount {
		text.WriteString(words[rand.N(len(words))] + " ")
	}
	return text.String()
}

// Respond is an agent that writes 100 words, after a tool call for about every third input.
// The input "calls N" sets the number of calls, "words N" that of words, and "context" first loads the model's context.
func Respond(ctx context.Context, t *acp.Turn) error {
	callCount, wordCount, count := rand.N(3)/2, 100, 0
	var verb string
	_, _ = fmt.Sscan(string(t.Input.Body), &verb, &count) // other inputs have no number
	switch verb {
	case "calls":
		callCount = count
	case "words":
		wordCount = count
	case "context":
		if _, err := chat.LoadMessages(ctx, t); err != nil {
			return err
		}
	}
	for i := range callCount {
		call := chat.ToolCall{ID: fmt.Sprint("call-", i), Name: "search", Input: fmt.Appendf(nil, `{"page":%d}`, i)}
		if err := chat.Append(ctx, t, call); err != nil {
			return err
		}
		if _, err := chat.RunTool(ctx, t, call, func(context.Context, string, struct{}) (string, error) { return GenerateText(80), nil }); err != nil {
			return err
		}
	}
	for word := range strings.SplitAfterSeq(GenerateText(wordCount), " ") {
		if _, err := io.WriteString(t.Reply(chat.TextType), word); err != nil {
			return err
		}
	}
	return nil
}

// A Fixture is a server on SQLite, with a client and an in-process caller that both own its dialogs.
type Fixture struct {
	*acptest.Rig
	Caller acp.Caller
}

// Start serves an agent until the end of the benchmark.
func Start(b *testing.B, agent acp.Agent) *Fixture {
	store, err := sqlite.Open(filepath.Join(b.TempDir(), "acp.db"))
	require.NoError(b, err)
	b.Cleanup(func() { store.Close() })
	address, err := acp.ParseAddress(acptest.Address)
	require.NoError(b, err)
	return &Fixture{acptest.Start(b, agent, &acp.ServerOptions{Store: store}), acp.Caller{Address: address, Device: acptest.Principal}}
}

// CreateDialogs returns dialogCount dialogs, in each of which turnCount turns have run.
func (f *Fixture) CreateDialogs(b *testing.B, dialogCount, turnCount int) []*acp.CallerDialog {
	var group errgroup.Group
	group.SetLimit(32)
	dialogs := make([]*acp.CallerDialog, dialogCount)
	for i := range dialogs {
		dialogs[i] = f.Server.DialogForCaller(f.Caller, acp.NewADID())
		group.Go(func() error {
			err := dialogs[i].Create(b.Context(), 0)
			for turn := 0; turn < turnCount && err == nil; turn++ {
				err = Ask(b.Context(), dialogs[i], GenerateText(20))
			}
			return err
		})
	}
	require.NoError(b, group.Wait())
	return dialogs
}

// Ask appends an input, and waits until its turn is closed.
func Ask(ctx context.Context, d *acp.CallerDialog, text string) error {
	input, err := d.Append(ctx, acp.Text(text))
	if err != nil {
		return err
	}
	for event, err := range d.EventsAfter(ctx, input.Position()) {
		if e, isEntry := event.(acp.Entry); err != nil {
			return err
		} else if isEntry && e.Target == input.Seq {
			return e.Err()
		}
	}
	return acp.ErrTerminated
}
