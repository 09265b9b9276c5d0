package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestSecondQuestionInATurnFails(t *testing.T) {
	agent := acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
		assert.NoError(t, turn.AskPrincipal(acp.Text("read the file?")))
		assert.ErrorContains(t, turn.AskPrincipal(acp.Text("drop the table?")), "AskPrincipal")
		_, err := io.WriteString(turn.Reply("text/plain"), "and more")
		assert.ErrorContains(t, err, "AskPrincipal")
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		question := f.waitForAnswer(f.send(f.newDialog(), "clean up"))
		assert.True(f, question.IsQuestion())
		assert.Equal(f, "read the file?", string(question.Body))
	})
}

func TestQuestionAfterReplyFailsOnTheServerOnly(t *testing.T) {
	agent := acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
		fmt.Fprint(turn.Reply("text/plain"), "One moment.")
		err := turn.AskPrincipal(acp.Text("Pay?"))
		assert.ErrorContains(t, err, "AskPrincipal")
		assert.ErrorContains(t, err, "Reply")
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		_, err := f.newDialog().Ask(f.ctx, acp.Text("book"))
		assert.Equal(f, &acp.AbortError{Reason: "the agent failed", Shown: acp.Text("One moment.")}, err)
	})
}

// approvalAgent asks about the input "book" after a second, and tells whether any other input answers that question.
var approvalAgent = acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
	if string(turn.Input.Body) == "book" {
		time.Sleep(time.Second)
		return turn.AskPrincipal(acp.Text("Pay?"))
	}
	_, isAnswered, err := turn.Question(ctx)
	_, writeErr := fmt.Fprint(turn.Reply("text/plain"), isAnswered)
	return errors.Join(err, writeErr)
})

func (f *fixture) hasOpenQuestion(d *acp.Dialog) bool {
	f.Helper()
	_, ok, err := d.Question(f.ctx)
	require.NoError(f, err)
	return ok
}

func TestQuestionIsVoidIfAnotherInputIsQueued(t *testing.T) {
	runWithFixture(t, approvalAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		first, second := f.send(d, "book"), f.send(d, "and a car")
		question := f.waitForAnswer(first)
		assert.False(f, question.IsQuestion())
		assert.True(f, question.IsVoidQuestion())
		assert.Equal(f, "Pay?", string(question.Body))
		assert.False(f, f.hasOpenQuestion(d))
		f.waitForAnswer(second)

		_, err := d.Ask(f.ctx, acp.Text("yes").Answering(question))
		assert.ErrorIs(f, err, acp.ErrInvalid)
		assert.ErrorContains(f, err, "void")
		assert.Len(f, f.getLogTexts(f.options.Store, d.ID()), 4)
	})
}

func TestLaterInputEndsAnOpenQuestion(t *testing.T) {
	runWithFixture(t, approvalAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		assert.False(f, f.hasOpenQuestion(d))
		asked := f.waitForAnswer(f.send(d, "book"))
		_, err := f.server.Dialog(d.ID()).Append(f.ctx, acp.Text("a reminder, which is no input"))
		require.NoError(f, err)
		synctest.Wait()
		question, ok, err := d.Question(f.ctx)
		require.NoError(f, err)
		require.True(f, ok)
		assert.Equal(f, asked, question)

		otherDevice, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, d.ID())
		require.NoError(f, err)
		answer, err := otherDevice.Ask(f.ctx, acp.Text("yes").Answering(question))
		require.NoError(f, err)
		assert.Equal(f, "true", string(answer.Body))
		synctest.Wait()
		assert.False(f, f.hasOpenQuestion(d))
	})
}

func TestPendingInputEndsAnOpenQuestion(t *testing.T) {
	runWithFixture(t, approvalAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		f.ask(d, "book")
		f.setOffline(true)
		f.send(d, "and a car") // an answer would be queued behind it, and so approve nothing
		assert.False(f, f.hasOpenQuestion(d))
	})
}
