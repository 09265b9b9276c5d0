package integration

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// These tests act as a client that knows the protocol reference and uses no extension that it can avoid.

// runWithRawClient gives a test a raw client that has initiated the guide's dialog, without its modalities.
func runWithRawClient(t *testing.T, agent acp.Agent, test func(*fixture, *rawClient)) {
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.expectStatus(200, c.sendRequest("INITIATE", acp.Message{To: agentIdentity}))
		test(f, c)
	})
}

func (c *rawClient) expectStatus(status int, response *acp.Message) *acp.Message {
	c.Helper()
	require.Equal(c, status, response.Status, response.Get("Reason"))
	return response
}

// reconnect returns a client on a new connection, which continues with the CSeq counter.
func (c *rawClient) reconnect() *rawClient {
	c.conn.Close()
	synctest.Wait()
	next := c.newRawClient(c.identity)
	next.id, next.cseq = c.id, c.cseq
	return next
}

// formatRequest returns the text of a request with the common fields and further lines.
func (c *rawClient) formatRequest(method string, cseq uint64, lines ...string) string {
	head := fmt.Sprintf("%s %s ACP/1.0\nCSeq: %d %s\nADID: %s\nFrom: %s", method, uri, cseq, method, c.id, c.identity)
	return toCRLF(strings.Join(append([]string{head}, lines...), "\n") + "\n\n")
}

func asInput(e *acp.Entry) { e.Type = acp.Input }

func TestRepeatedCheckpointAfterAReconnectionHasNoEffect(t *testing.T) {
	for _, name := range []string{"after RESUME", "before RESUME", "after a server restart"} {
		t.Run(name, func(t *testing.T) {
			runWithRawClient(t, echoAgent, func(f *fixture, c *rawClient) {
				first := c.expectStatus(200, c.sendRequest("CHECKPOINT", acp.Message{}))
				repeated := c.formatRequest("CHECKPOINT", c.cseq)
				tail := c.expectStatus(200, c.sendRequest("APPEND", newEntryMessage(first.Tail))).Tail
				if name == "after a server restart" {
					f.restartServer()
				}
				c = c.reconnect()
				if name != "before RESUME" {
					c.expectStatus(200, c.sendRequest("RESUME", newTailMessage(tail)))
				}
				response := c.expectStatus(200, c.sendText(acp.ControlChannel, repeated))
				assert.Equal(f, tail, response.Tail)
				assert.Equal(f, first.Get("CP-Hash"), response.Get("CP-Hash"))
				assert.Equal(f, "3", c.sendRequest("CHECKPOINT", acp.Message{}).Get("CP-Seq"), "a new CSeq has an effect")
			})
		})
	}
}

func TestCheckpointOfARestartedClientIsNoRepeat(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		id := f.newDialog().ID()
		for i := range uint64(3) { // each client counts from 1
			_, err := f.server.Dialog(id).Append(f.ctx, acp.Text("note"))
			require.NoError(f, err)
			d, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, id)
			require.NoError(f, err)
			checkpoint, err := d.Checkpoint(f.ctx)
			require.NoError(f, err)
			assert.Equal(f, 2*i+2, checkpoint.Seq)
		}
	})
}

func TestAppendWithoutAttachmentIsRefused(t *testing.T) {
	runWithRawClient(t, echoAgent, func(f *fixture, c *rawClient) {
		input := newEntryMessage(acp.Position{}, asInput)
		c = c.reconnect()
		response := c.expectStatus(409, c.sendRequest("APPEND", input))
		assert.Equal(f, "resume", response.Get("Action"))
		assert.Contains(f, response.Get("Reason"), "RESUME")
		assert.Empty(f, f.getLogTexts(f.options.Store, c.id))

		c.expectStatus(200, c.sendRequest("RESUME", newTailMessage(acp.Position{})))
		c.expectStatus(200, c.sendRequest("APPEND", input))
		c.expectStatus(200, c.sendRequest("SUSPEND", acp.Message{}))
		assert.Equal(f, "resume", c.sendRequest("APPEND", input).Get("Action"))
	})
}

func TestBadStartLineFailsItsMessageAlone(t *testing.T) {
	runWithRawClient(t, echoAgent, func(f *fixture, c *rawClient) {
		for _, startLine := range []string{"hello", "TERMINATE  " + uri + " ACP/1.0", "TERMINATE " + uri, "\x00\xff"} {
			c.cseq++
			body := c.formatRequest("TERMINATE", 1000)
			_, fields, _ := strings.Cut(c.formatRequest("TERMINATE", c.cseq, fmt.Sprint("Content-Length: ", len(body))), "\r\n")
			response := c.expectStatus(400, c.sendText(acp.ControlChannel, startLine+"\r\n"+fields+body))
			assert.Equal(f, c.cseq, response.CSeq.Number)
			c.expectStatus(200, c.sendRequest("RESUME", newTailMessage(acp.Position{})))
		}
	})
}

func TestBadContentLengthClosesTheConnection(t *testing.T) {
	runWithRawClient(t, echoAgent, func(f *fixture, c *rawClient) {
		c.expectStatus(400, c.sendText(acp.ControlChannel, c.formatRequest("SUSPEND", 9, "Content-Length: abc")))
		_, err := c.responses.ReadMessage()
		assert.Error(f, err)
	})
}

func TestFieldsThatAMethodDoesNotUseAreIgnored(t *testing.T) {
	runWithRawClient(t, echoAgent, func(f *fixture, c *rawClient) {
		for _, line := range []string{
			"Offset: abc", "X-Note: a\tb", "X-Note: caf\xe9", "X-Note: a\nX-Note: b", "Sequence: -1", "Tail-Seq: 3",
			"Entry-Type: poem", "Asset-Size: 1\nAsset-Size: 2", "Timestamp: today", "After: 0",
		} {
			c.id = acp.NewADID()
			response := c.sendText(acp.ControlChannel, c.formatRequest("INITIATE", 1, "To: "+string(agentIdentity), line))
			assert.Equal(f, 200, response.Status, "%q: %s", line, response.Get("Reason"))
		}
		for method, line := range map[string]string{"INITIATE": "Session-TTL: abc", "RETRIEVE": "Offset: abc", "RESUME": "Tail-Seq: abc"} {
			c.cseq++
			response := c.expectStatus(400, c.sendText(acp.ControlChannel, c.formatRequest(method, c.cseq, line)))
			assert.Contains(f, response.Get("Reason"), strings.TrimSuffix(line, ": abc"), "%s uses the field", method)
		}
	})
}

func TestResumeEndsAHold(t *testing.T) {
	runWithRawClient(t, newChunkAgent("text/plain", "reply"), func(f *fixture, c *rawClient) {
		tail := c.expectStatus(200, c.sendRequest("APPEND", newEntryMessage(acp.Position{}, asInput))).Tail
		require.Equal(f, "rebase", c.sendRequest("APPEND", newEntryMessage(acp.Position{})).Get("Action"))
		time.Sleep(2 * time.Second)
		require.Len(f, f.getLogTexts(f.options.Store, c.id), 1, "the hold delays the reply")
		c.expectStatus(200, c.sendRequest("RESUME", newTailMessage(tail)))
		synctest.Wait()
		assert.Equal(f, []string{"input ", "output reply"}, f.getLogTexts(f.options.Store, c.id))
	})
}

func TestTurnWaitsForALateAssetAndNamesABadOne(t *testing.T) {
	for name, c := range map[string]struct {
		delay          time.Duration
		data           string // "" for no upload
		expectedReason string // "" for a reply
	}{
		"late":    {acp.T2 - time.Second, "hello", ""},
		"corrupt": {time.Second, "jello", "digest"},
		"missing": {acp.T2, "", "asset"},
	} {
		t.Run(name, func(t *testing.T) {
			runWithRawClient(t, assetReadingAgent, func(f *fixture, client *rawClient) {
				ref, err := acp.ParseDigest(helloRef)
				require.NoError(f, err)
				content := acp.Text("read it").With(acp.Asset{Ref: ref, Size: 5, Name: "notes.txt"})
				client.expectStatus(200, client.sendRequest("APPEND", newEntryMessage(acp.Position{}, asInput, func(e *acp.Entry) {
					e.ContentType, e.Body = content.ContentType, content.Body
				})))
				time.Sleep(c.delay)
				if c.data != "" {
					stream, err := client.conn.OpenAsset(f.ctx, client.id, 0)
					require.NoError(f, err)
					fmt.Fprintf(stream, "ADID: %s\r\nAsset-Ref: %s\r\nAsset-Size: 5\r\nOffset: 0\r\n\r\n%s", client.id, helloRef, c.data)
					stream.Close()
				}

				d, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, client.id)
				require.NoError(f, err)
				entry := f.waitForClosingEntry(d)
				if c.expectedReason == "" {
					assert.NoError(f, entry.Err())
					return
				}
				for _, expected := range []string{"notes.txt", helloRef, c.expectedReason} {
					assert.Contains(f, f.getAbort(entry).Reason, expected)
				}
			})
		})
	}
}

func newNestedMultipart(leafType string) acp.Content {
	return acp.Content{ContentType: "multipart/mixed; boundary=outer", Body: []byte(toCRLF(`--outer
Content-Type: multipart/alternative; boundary=inner

--inner
Content-Type: text/plain
Content-Transfer-Encoding: Quoted-Printable

caf=C3=A9 =
au lait
--inner
Content-Type: ` + leafType + `
Content-Transfer-Encoding: BASE64

PGI+Y2Fm
w6k8L2I+
--inner--
--outer
Content-Transfer-Encoding: 8bit

caf=C3
--outer--
`))}
}

func TestPartsAreDecodedLeaves(t *testing.T) {
	parts, err := getParts(newNestedMultipart("text/html"))
	require.NoError(t, err)
	assert.Equal(t, []acp.Part{
		{ContentType: "text/plain", Body: []byte("café au lait")},
		{ContentType: "text/html", Body: []byte("<b>café</b>")},
		{ContentType: "text/plain", Body: []byte("caf=C3")},
	}, parts)
}

func TestModalityIsCheckedOnTheLeaves(t *testing.T) {
	agent := acp.AgentFunc(func(context.Context, *acp.Turn) error { return nil })
	runWithFixture(t, agent, acp.ServerOptions{Modalities: []string{"text/*"}}, func(f *fixture) {
		d := f.newDialog()
		_, err := d.Ask(f.ctx, newNestedMultipart("text/html"))
		assert.NoError(f, err)
		_, err = d.Ask(f.ctx, newNestedMultipart("video/mp4"))
		assert.ErrorIs(f, err, acp.ErrModality)
		assert.ErrorContains(f, err, "video/mp4")
	})
}
