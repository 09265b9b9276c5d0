package integration

import (
	"context"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestAgentsAbortIsNoCancelWhateverItsReason(t *testing.T) {
	agent := acp.AgentFunc(func(context.Context, *acp.Turn) error { return &acp.AbortError{Reason: "cancelled"} })
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		_, err := f.newDialog().Ask(f.ctx, acp.Text("What is the status of my flight?"))
		var abort *acp.AbortError
		require.ErrorAs(f, err, &abort)
		assert.Equal(f, "cancelled", abort.Reason)
		assert.NotErrorIs(f, err, acp.ErrCancelled)
	})
}

func TestCancelWithAnyReasonMatchesErrCancelled(t *testing.T) {
	causes := make(chan error, 1)
	agent := acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error {
		<-ctx.Done()
		causes <- context.Cause(ctx)
		return nil
	})
	runWithRawClient(t, agent, func(f *fixture, c *rawClient) {
		c.expectStatus(acp.StatusOK, c.sendRequest(acp.MethodAppend, newEntryMessage(acp.Position{}, asInput)))
		synctest.Wait()
		c.expectStatus(acp.StatusOK, c.sendRequest(acp.MethodCancel, acp.Message{Entry: acp.Entry{Target: 1}}, "Reason", "wrong city"))
		synctest.Wait()
		require.Len(f, causes, 1)
		require.ErrorIs(f, <-causes, acp.ErrCancelled)

		var closing acp.Entry
		for e, err := range f.server.Dialog(c.id).History(f.ctx, acp.Range{From: 2}) {
			require.NoError(f, err)
			closing = e
		}
		assert.Equal(f, "wrong city", f.getAbort(closing).Reason)
		assert.ErrorIs(f, closing.Err(), acp.ErrCancelled)
	})
}

// askOnce returns the outcome of one turn of an agent.
func askOnce(t *testing.T, options acp.ServerOptions, respond func(*acp.Turn) error) (answer acp.Entry, err error) {
	agent := acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error { return respond(turn) })
	runWithFixture(t, agent, options, func(f *fixture) { answer, err = f.newDialog().Ask(f.ctx, acp.Text("hello")) })
	return answer, err
}

// writeReplies calls Reply for each content type, writes the type to it, and ignores errors.
func writeReplies(contentTypes ...string) func(*acp.Turn) error {
	return func(turn *acp.Turn) error {
		for _, contentType := range contentTypes {
			_, _ = io.WriteString(turn.Reply(contentType), contentType+";")
		}
		return nil
	}
}

func TestSecondReplyCall(t *testing.T) {
	options := acp.ServerOptions{Modalities: []string{"text/*"}}
	t.Run("continues the reply", func(t *testing.T) {
		answer, err := askOnce(t, options, writeReplies("text/plain", "text/plain"))
		require.NoError(t, err)
		assert.Equal(t, "text/plain;text/plain;", string(answer.Body))
	})
	t.Run("with another type aborts the turn", func(t *testing.T) {
		_, err := askOnce(t, options, writeReplies("text/plain", "text/html"))
		require.ErrorAs(t, err, new(*acp.AbortError))
		require.ErrorContains(t, err, "text/plain")
		assert.ErrorContains(t, err, "text/html")
	})
	t.Run("keeps the first error", func(t *testing.T) {
		_, expected := askOnce(t, options, writeReplies("image/png"))
		require.ErrorContains(t, expected, "modalities")
		for _, second := range []string{"image/png", "text/plain"} {
			_, err := askOnce(t, options, writeReplies("image/png", second))
			assert.EqualError(t, err, expected.Error())
		}
	})
}

func TestReplyWithClosesTheTurnWithItsContent(t *testing.T) {
	content := acp.Content{ContentType: "application/json", Body: []byte(`{"gate":12}`)}
	answer, err := askOnce(t, acp.ServerOptions{}, func(turn *acp.Turn) error { return turn.ReplyWith(content) })
	require.NoError(t, err)
	assert.Equal(t, content.ContentType, answer.ContentType)
	assert.Equal(t, content.Body, answer.Body)
	assert.EqualValues(t, 1, answer.Target)
}

func TestReplyWithCarriesAnAsset(t *testing.T) {
	var asset acp.Asset
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) (err error) {
		if asset, err = turn.Attach(ctx, newRandomReader(1, 1000), acp.Asset{Name: "ticket.pdf", ContentType: "application/pdf"}); err != nil {
			return err
		}
		return turn.ReplyWith(acp.Text("Your ticket").With(asset))
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		answer := f.waitForAnswer(f.send(d, "hello"))
		parts, err := answer.Parts()
		require.NoError(f, err)
		require.Len(f, parts, 2)
		assert.Equal(f, &asset, parts[1].Asset)
		assert.NoError(f, readAsset(f.ctx, d, asset))
	})
}

func TestReplyWithReturnsTheRefusal(t *testing.T) {
	options := acp.ServerOptions{Modalities: []string{"text/*"}, Limits: acp.Limits{Body: 1000}}
	for expected, content := range map[error]acp.Content{
		acp.ErrModality: {ContentType: "image/png", Body: []byte("png")},
		acp.ErrTooLarge: acp.Text(strings.Repeat("x", 1001)),
	} {
		var replyErr error
		_, err := askOnce(t, options, func(turn *acp.Turn) error {
			replyErr = turn.ReplyWith(content)
			return replyErr
		})
		require.ErrorIs(t, replyErr, expected)
		assert.ErrorContains(t, err, "the reply was refused")
	}
}
