package integration

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// newChunkAgent returns an agent that writes each chunk, a second apart, and then waits for another second.
func newChunkAgent(contentType string, chunks ...string) acp.Agent {
	return acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		for _, chunk := range chunks {
			if _, err := turn.Reply(contentType).Write([]byte(chunk)); err != nil {
				return err
			}
			select {
			case <-time.After(time.Second):
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	})
}

// A chunkRecorder keeps each write.
type chunkRecorder []string

func (r *chunkRecorder) Write(p []byte) (int, error) {
	*r = append(*r, string(p))
	return len(p), nil
}

// collectProgress returns the Data of each Progress event, until the first turn is closed.
func (f *fixture) collectProgress(d *acp.Dialog) (chunks []string) {
	for event, err := range d.Events(f.ctx, 0) {
		require.NoError(f, err)
		if progress, ok := event.(acp.Progress); ok {
			assert.Len(f, strings.Join(chunks, ""), progress.Offset)
			chunks = append(chunks, string(progress.Data))
		} else if entry, ok := event.(acp.Entry); ok && entry.Target == 1 {
			break
		}
	}
	return chunks
}

func TestTextProgressIsCutBetweenCharacters(t *testing.T) {
	for name, chunks := range map[string][]string{
		"writes that split characters": {"a\xf0", "\x9f", "\x8c", "\x8d\xc3", "\xa9"},
		"a write of several datagrams": {strings.Repeat("語", 2000)},
		"a write of several RETRIEVEs": {strings.Repeat("語", 100_000)},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, newChunkAgent("text/plain", chunks...), acp.ServerOptions{}, func(f *fixture) {
				d := f.newDialog()
				out := f.send(d, "go")
				progress := make(chan []string)
				go func() { progress <- f.collectProgress(d) }()
				var streamed chunkRecorder
				_, err := out.Stream(f.ctx, &streamed)
				require.NoError(f, err)
				for _, received := range [][]string{streamed, <-progress} {
					assert.True(f, strings.Join(chunks, "") == strings.Join(received, ""), "the received text differs")
					for i, chunk := range received {
						assert.True(f, utf8.ValidString(chunk), "chunk %d of %d is not valid UTF-8", i, len(received))
					}
				}
			})
		})
	}
}

func TestBinaryProgressIsNotWithheld(t *testing.T) {
	runWithFixture(t, newChunkAgent("application/octet-stream", "a\xf0", "\x9f"), acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		f.send(d, "go")
		assert.Equal(f, []string{"a\xf0", "\x9f"}, f.collectProgress(d))
	})
}

func TestAbortIsCutBetweenCharacters(t *testing.T) {
	expectValidAbort := func(t *testing.T, bodyLimit int, written string) (shown string) {
		runWithFixture(t, newChunkAgent("text/plain", written), acp.ServerOptions{Limits: acp.Limits{Body: bodyLimit}}, func(f *fixture) {
			d := f.newDialog()
			f.send(d, "go")
			synctest.Wait()
			entry, err := d.Cancel(f.ctx, 1)
			require.NoError(f, err)
			assert.True(f, utf8.Valid(entry.Body), "the entry is not valid UTF-8: %q", entry.Body)
			shown = string(f.getAbort(entry).Shown.Body)
			assert.True(f, utf8.ValidString(shown), "Shown is not valid UTF-8: %q", shown)
		})
		return shown
	}
	t.Run("cancelled inside a character", func(t *testing.T) {
		assert.Equal(t, "日本", expectValidAbort(t, 0, "日本語"[:8]))
	})
	t.Run("truncated to the body limit", func(t *testing.T) {
		for _, bodyLimit := range []int{300, 301, 302} {
			assert.NotEmpty(t, expectValidAbort(t, bodyLimit, strings.Repeat("語", 100)))
		}
	})
}
