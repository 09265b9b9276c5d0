package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/examples/support/agent"
)

const (
	wordInterval = 35 * time.Millisecond
	searchDelay  = 2 * time.Second
	maxCount     = 10_000
)

// support is the agent of examples/support, which calls tools and asks for approvals.
var support = &agent.Support{Model: agent.NewScriptedModel(wordInterval), Shop: agent.DemoShop{}}

// runTurn is a script, so that the example needs no model. Call yours instead of selectAnswer and streamWords.
func runTurn(ctx context.Context, t *acp.Turn) error {
	parts, err := t.Input.Parts()
	if err != nil {
		return &acp.AbortError{Reason: err.Error()}
	}
	var input string
	var files []string
	for _, part := range parts {
		if part.Asset == nil {
			input += string(part.Body)
			continue
		}
		description, err := describeAsset(ctx, t, *part.Asset)
		if err != nil {
			return err
		}
		files = append(files, description)
	}
	if len(files) > 0 {
		return streamWords(ctx, t.Reply("text/plain"), strings.Join(files, "\n"))
	}
	input = strings.ToLower(input)
	_, isAnswer, err := t.Question(ctx)
	switch {
	case err != nil:
		return err
	case isAnswer && input == "yes":
		return streamWords(ctx, t.Reply("text/plain"), "You have approved it. A real agent would book the room now, in a step.")
	case isAnswer:
		return streamWords(ctx, t.Reply("text/plain"), "Then I will book nothing.")
	case strings.Contains(input, "book"):
		return requestApproval(ctx, t)
	case refundPattern.MatchString(input):
		return support.Respond(ctx, t)
	}
	return streamWords(ctx, t.Reply("text/plain"), selectAnswer(input))
}

// requestApproval asks after a delay. A message that arrives during the delay makes the question void.
func requestApproval(ctx context.Context, t *acp.Turn) error {
	select {
	case <-time.After(searchDelay):
		return t.AskPrincipal(acp.Text("I have found a room for 120 euros. Shall I book it?"))
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func describeAsset(ctx context.Context, t *acp.Turn, a acp.Asset) (string, error) {
	file, err := t.OpenAsset(ctx, a)
	if err != nil {
		return "", err
	}
	defer file.Close()
	hash := sha256.New()
	size, err := io.Copy(hash, file)
	return fmt.Sprintf("I have read all %d bytes of %s. Its SHA-256 begins with %x.", size, a.Name, hash.Sum(nil)[:6]), err
}

func streamWords(ctx context.Context, w io.Writer, text string) error {
	for word := range strings.SplitAfterSeq(text, " ") {
		if _, err := io.WriteString(w, word); err != nil {
			return err
		}
		select {
		case <-time.After(wordInterval):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

var (
	countTo       = regexp.MustCompile(`count to (\d+)`)
	refundPattern = regexp.MustCompile(`refund|^\d{4}$`)
)

var topics = []struct{ word, answer string }{
	{"reload", "Try it now, while I am talking. This turn belongs to the dialog and not to your connection, so I will carry on. " +
		"When the page is back it asks for the words that it missed, and you will find every one of them here, once."},
	{"offline", "Your message is stored in this browser before anything is sent. Stop my server and write to me: " +
		"the message waits, marked as pending. Start the server again and it arrives, exactly once."},
	{"restart", "Stop my server in the middle of this sentence, and start it again. The log is on disk, so the page reconnects, " +
		"we compare our last hashes, and I take up the turn that was open."},
	{"tab", "Open this page in a second tab. Both use the same key and the same copy of the log, " +
		"and the server decides the order of what they send, so they always agree."},
	{"verif", "Each entry holds the hash of the one before it, and its author's signature. " +
		"Your browser checks both as the entry arrives, so nobody can change a word of our history without breaking the chain."},
}

func selectAnswer(input string) string {
	if match := countTo.FindStringSubmatch(input); match != nil {
		n, err := strconv.Atoi(match[1])
		if err != nil || n < 1 || n > maxCount {
			return fmt.Sprintf("I can count to any number from 1 to %d.", maxCount)
		}
		numbers := make([]string, n)
		for i := range numbers {
			numbers[i] = strconv.Itoa(i + 1)
		}
		return strings.Join(numbers, " ")
	}
	for _, topic := range topics {
		if strings.Contains(input, topic.word) {
			return topic.answer
		}
	}
	return "I am a script and no model, so I know only a few things. Ask me about reloading, going offline, restarts, tabs " +
		"or how our history is verified. Or send me a file, ask me to book a room or to refund order 1042, or have me count to 200 and try to make me lose a number."
}
