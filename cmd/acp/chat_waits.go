package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// chatWaits are the open waits of a chat, and its last abort.
type chatWaits struct {
	screen *screen
	device acp.Identity

	open    []acp.Wait        // in the order of their numbers
	numbers map[string]int    // by wait ID; a number is never given to another wait
	abort   acp.Entry         // that /retry continues, if its Seq is not 0
	earlier <-chan []acp.Wait // nil unless requestEarlier is pending

	next        acp.Wait // that a plain line answers, if its Run is not 0
	nextSince   time.Time
	isAnnounced bool // no turn has closed since nextSince
}

// requestEarlier asks the server for the open waits that are listed up to the Sequence last. They come on c.earlier.
func (c *chatWaits) requestEarlier(ctx context.Context, d *acp.Dialog, last uint64) {
	result := make(chan []acp.Wait, 1)
	c.earlier = result
	go func() {
		waits, _ := d.Waits(ctx) // the chat reports a refusal itself
		result <- slices.DeleteFunc(waits, func(w acp.Wait) bool { return w.Entry.Seq > last })
	}()
}

func (c *chatWaits) addEarlier(waits []acp.Wait) {
	c.earlier = nil
	c.add(waits)
}

// earlierWaitsTimeout is how long a line that may be a command waits for requestEarlier.
const earlierWaitsTimeout = 30 * time.Second

func (c *chatWaits) awaitEarlier() {
	if c.earlier != nil {
		select {
		case waits := <-c.earlier:
			c.addEarlier(waits)
		case <-time.After(earlierWaitsTimeout):
		}
	}
}

func (c *chatWaits) getNumber(w acp.Wait) int { return c.numbers[formatWaitID(w)] }

func (c *chatWaits) add(waits []acp.Wait) {
	for _, w := range waits {
		if c.getNumber(w) == 0 {
			c.numbers[formatWaitID(w)] = len(c.numbers) + 1
		}
		c.show(w)
	}
	c.open = append(c.open, waits...)
	slices.SortFunc(c.open, func(a, b acp.Wait) int { return c.getNumber(a) - c.getNumber(b) })
}

func (c *chatWaits) show(w acp.Wait) {
	title := fmt.Sprint("wait ", c.getNumber(w))
	if w.Question.ContentType == "" {
		title += ": " + w.Name
	}
	c.screen.text(agentLabel, formatWait(title, w))
}

// handleEntry shows the waits that e lists. An input that continues a run removes all of its waits, until it suspends again.
func (c *chatWaits) handleEntry(e acp.Entry) {
	link := e.Link()
	c.open = slices.DeleteFunc(c.open, func(w acp.Wait) bool {
		return w.Run == link.Run || link.Kind == acp.LinkAnswer && strings.Contains(e.ContentType, w.Entry.Hash.String())
	})
	c.add(e.Waits())
	c.isAnnounced = c.isAnnounced && e.Target == 0
	if e.Type == acp.Abort {
		c.abort = e
	} else if link.Kind == acp.LinkRetry && link.Seq == c.abort.Seq {
		c.abort = acp.Entry{}
	}
}

func (c *chatWaits) handleRollback(first uint64) {
	c.open = slices.DeleteFunc(c.open, func(w acp.Wait) bool { return w.Entry.Seq >= first })
	if c.abort.Seq >= first {
		c.abort = acp.Entry{}
	}
}

// announceNext says which wait a plain line answers, if that has changed or a turn has closed.
// Otherwise a "yes" to the agent's latest reply would approve an earlier wait without notice.
func (c *chatWaits) announceNext() {
	var next acp.Wait
	if i := slices.IndexFunc(c.open, func(w acp.Wait) bool { return isAnswerable(w, c.device) }); i >= 0 {
		next = c.open[i]
	}
	if c.isAnnounced && next.Name == c.next.Name && next.Entry == c.next.Entry {
		return
	}
	if c.next, c.nextSince, c.isAnnounced = next, time.Now(), true; next.Run == 0 {
		return
	}
	subject := "your next line"
	if isApproval(next) {
		subject = "yes or no"
	}
	c.screen.note("%s answers wait %d; or /answer N TEXT, /cancel N, /waits, /say TEXT", subject, c.getNumber(next))
}

func isApproval(w acp.Wait) bool {
	return hasMediaType(w.Question.ContentType, chat.ApprovalRequestType)
}

// isCommand reports whether a line is for parseCommand. In a dialog that has had no wait, it is a message for the agent.
func (c *chatWaits) isCommand(text string) bool {
	word, _ := cutWord(text)
	if !slices.Contains([]string{"/answer", "/cancel", "/waits", "/say", "/retry"}, word) {
		return false
	} else if word == "/retry" && c.abort.Seq != 0 {
		return true
	}
	c.awaitEarlier()
	return len(c.numbers) > 0
}

func cutWord(text string) (word, rest string) {
	word, rest, _ = strings.Cut(strings.TrimSpace(text), " ")
	return word, strings.TrimSpace(rest)
}

// parseCommand returns the input that a command stands for, or false if it sends nothing.
func (c *chatWaits) parseCommand(text string) (acp.Content, bool) {
	command, rest := cutWord(text)
	argument, answer := cutWord(rest)
	number, _ := strconv.Atoi(argument)
	switch i := slices.IndexFunc(c.open, func(w acp.Wait) bool { return c.getNumber(w) == number }); {
	case command == "/say" && rest != "":
		return acp.Text(rest), true
	case command == "/retry" && c.abort.Seq != 0:
		return acp.RetryRun(c.abort), true
	case command == "/retry":
		c.screen.note("no run was aborted")
	case command == "/waits" && len(c.open) == 0:
		c.screen.note("no wait is open")
	case command == "/waits":
		for _, w := range c.open {
			c.show(w)
		}
	case command == "/say" || number == 0 || command == "/answer" && answer == "":
		c.screen.note("expected /answer N TEXT, /cancel N or /say TEXT, where N is the number of a wait")
	case i < 0:
		c.screen.note("wait %d is not open; /waits lists those that are", number)
	case command == "/cancel":
		return acp.CancelRun(c.open[i]), true
	default:
		return acp.Text(answer).Settling(c.open[i]), true
	}
	return acp.Content{}, false
}

// bindLine returns a plain line as the answer to the announced wait, or else as a new message.
func (c *chatWaits) bindLine(l line) acp.Content {
	content := acp.Text(l.text)
	switch {
	case c.next.Run == 0:
	case isApproval(c.next) && new(chat.ApprovalResponse).UnmarshalContent(content) != nil:
	case l.begun.After(c.nextSince):
		return content.Settling(c.next)
	default:
		c.screen.note(typedAheadNotice)
	}
	return content
}
