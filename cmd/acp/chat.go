package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// recentEntries is how much history a chat opens with.
const recentEntries = 40

const typedAheadNotice = "that was written before the question, so it does not count as the answer"

func chatCommand() *cobra.Command {
	var flags clientFlags
	var dialog dialogFlags
	cmd := &cobra.Command{
		Use:   "chat [flags] ADDRESS",
		Short: "Talk to an agent",
		Long: `Talks to an agent, a line at a time. Answers stream, and go on after a lost
connection. What you write while offline is sent when the server is back.

Ctrl-C cancels the turn. Ctrl-D leaves, and the dialog is kept for --dialog.

When a run waits, your next line answers its first question. These lines are commands:

  /answer N TEXT  answers wait N
  /cancel N       cancels the run of wait N
  /waits          shows the open waits
  /say TEXT       sends a new message, and leaves the waits open
  /retry          continues the last run that was aborted`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := dialog.parse(cmd); err != nil {
				return err
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGHUP)
			defer stop()
			s := newScreen()
			flags.printNotice = s.note
			return flags.run(ctx, args[0], func(c *client) error {
				d, err := dialog.open(c)
				if err != nil {
					return err
				}
				fmt.Fprintln(os.Stderr, "dialog", d.ID())
				err = (&chatSession{dialog: d, screen: s, waits: chatWaits{screen: s, device: c.me.identity, numbers: map[string]int{}}}).run(c.ctx)
				if cause := context.Cause(c.ctx); errors.Is(cause, acp.ErrUnauthenticated) {
					err = cause
				}
				info, _ := d.Info(context.WithoutCancel(ctx))
				if dialog.id.IsZero() && info.Tail.Seq == 0 && (err != nil || info.Pending == 0) {
					dropIfEmpty(d)
				} else if err == nil && !info.Terminated && s.editor != nil {
					printNotice("to go on: acp chat %s--dialog %s %s", c.resumeFlags, d.ID(), quoteShellWord(c.address.String()))
				}
				return err
			})
		},
	}
	dialog.define(cmd)
	flags.define(cmd)
	return cmd
}

// A chatSession takes turns between a person and an agent. It prompts only while no turn is open.
type chatSession struct {
	dialog *acp.Dialog
	screen *screen
	waits  chatWaits

	seen, awaited uint64   // the last entry that was shown, and one that is due before the next prompt
	open          []uint64 // inputs without an answer
	own           *acp.Outgoing
	typed         map[string]bool // cursors of inputs that are on the screen already
	sendResults   chan sendResult // takes what became of own
	prompting     bool
	cancelling    bool

	question acp.Entry // that waits for an answer, if its Seq is not 0
	askedAt  time.Time
}

type sendResult struct {
	answer acp.Entry
	err    error
}

func (c *chatSession) run(ctx context.Context) error {
	inner, cancel := context.WithCancel(ctx)
	defer cancel()
	keys, err := c.screen.open()
	if err != nil {
		return err
	}
	defer c.screen.close()
	if err := c.begin(inner); err != nil {
		return err
	}
	events, ended := make(chan acp.Event), make(chan error, 1)
	go func(after acp.Position) {
		var last error
		for ev, err := range c.dialog.EventsAfter(inner, after) {
			select {
			case events <- ev:
			case <-inner.Done():
			}
			last = err
		}
		ended <- last
	}(getPosition(inner, c.dialog, c.seen))

	for err == nil {
		if !c.isBusy() && c.question.Seq == 0 { // an open question takes the next line
			c.waits.announceNext()
		}
		if !c.prompting && !c.isBusy() {
			c.prompting, c.cancelling = true, false
			keys.prompt()
		}
		select {
		case ev := <-events:
			err = c.show(ev)
		case l := <-keys.lines:
			c.prompting = false
			err = c.send(inner, l)
		case waits := <-c.waits.earlier:
			c.waits.addEarlier(waits)
		case s := <-c.sendResults:
			err = c.handleSendResult(inner, s)
		case cleared := <-keys.interrupts:
			err = c.interrupt(inner, cleared)
		case <-keys.signals:
			err = c.interrupt(inner, false)
		case err = <-ended:
			err = cmp.Or(err, io.EOF)
		}
		err = cmp.Or(err, c.screen.failure())
	}
	if errors.Is(err, io.EOF) || ctx.Err() != nil {
		return nil
	}
	return err
}

// begin picks up where the dialog stands.
func (c *chatSession) begin(ctx context.Context) error {
	pending, err := c.dialog.Pending(ctx)
	if err != nil {
		return err
	}
	info, err := c.dialog.Info(ctx)
	if err != nil {
		return err
	}
	c.typed, c.sendResults = map[string]bool{}, make(chan sendResult, 1)
	c.awaited, c.seen = info.Tail.Seq, info.Tail.Seq-min(info.Tail.Seq, recentEntries)
	c.open = slices.DeleteFunc(info.Open, func(input uint64) bool { return input > c.seen })
	if c.screen.editor != nil {
		c.screen.note("Ctrl-C cancels a turn, Ctrl-D leaves")
	}
	if c.seen > 0 {
		c.screen.note("%d earlier entries are not shown", c.seen)
		c.waits.requestEarlier(ctx, c.dialog, c.seen)
	}
	for _, out := range pending {
		if out.Err != nil {
			c.screen.note("an earlier message was not delivered: %v", out.Err)
			err = cmp.Or(err, out.Cancel(ctx))
		}
	}
	if info.Pending > 0 {
		c.screen.note("messages that are still queued: %d", info.Pending)
	}
	return err
}

func (c *chatSession) isBusy() bool { return c.own != nil || len(c.open) > 0 || c.seen < c.awaited }

func (c *chatSession) send(ctx context.Context, l line) (err error) {
	if l.err != nil || strings.TrimSpace(l.text) == "" {
		return l.err
	}
	content, ok := c.parseLine(l)
	if !ok {
		return nil
	}
	out, err := c.dialog.Send(ctx, content)
	if err != nil {
		return err
	}
	c.own, c.typed[out.Cursor] = out, true
	if c.dialog.State() == acp.Suspended {
		c.screen.note("queued until the server is back; Ctrl-C takes it back")
	}
	go func() {
		answer, err := out.Answer(ctx)
		c.sendResults <- sendResult{answer, err}
	}()
	return nil
}

// parseLine returns the input that a line stands for, or false if it sends nothing.
func (c *chatSession) parseLine(l line) (acp.Content, bool) {
	switch {
	case c.waits.isCommand(l.text):
		return c.waits.parseCommand(l.text)
	case c.question.Seq == 0:
		return c.waits.bindLine(l), true
	case l.begun.After(c.askedAt):
		return acp.Text(l.text).Answering(c.question), true
	}
	c.screen.note(typedAheadNotice)
	return acp.Text(l.text), true
}

func (c *chatSession) handleSendResult(ctx context.Context, s sendResult) error {
	out := c.own
	c.own, c.awaited = nil, s.answer.Seq
	switch {
	case s.answer.Seq != 0:
	case errors.Is(s.err, acp.ErrWithdrawn):
		c.screen.note("taken back")
	case errors.Is(s.err, acp.ErrQueued):
		return errors.Join(unwrapQueued(s.err), out.Cancel(ctx))
	case errors.Is(s.err, acp.ErrInvalid) && (&acp.Entry{Type: acp.Input, ContentType: out.Content.ContentType}).Link().Kind != acp.LinkNone:
		c.screen.note("%v", s.err) // such as a wait that another device has answered
	default:
		return s.err
	}
	return nil
}

// interrupt is Ctrl-C. It cancels the turn; with nothing to cancel or clear, it leaves.
func (c *chatSession) interrupt(ctx context.Context, clearedLine bool) error {
	switch {
	case c.prompting && clearedLine:
		return nil
	case c.prompting || c.cancelling || c.own == nil && len(c.open) == 0:
		return io.EOF
	}
	if c.cancelling = true; c.dialog.State() != acp.Active && len(c.open) > 0 {
		c.screen.note("the turn is cancelled when the server is back; Ctrl-C again leaves")
	}
	if c.own != nil {
		return c.own.Cancel(ctx)
	}
	go func(input uint64) {
		if _, err := c.dialog.Cancel(ctx, input); err != nil && ctx.Err() == nil {
			c.screen.note("%v", err)
		}
	}(c.open[len(c.open)-1])
	return nil
}

func (c *chatSession) show(ev acp.Event) error {
	switch ev := ev.(type) {
	case acp.Entry:
		c.showEntry(ev)
	case acp.Progress:
		if !c.prompting { // another device's answer is shown when it is whole
			c.screen.progress(ev)
		}
	case acp.Discard:
		c.screen.discard(ev.Cursor)
	case acp.StateChange:
		if isPermanentError(ev.Err) && ev.State != acp.Terminated {
			return ev.Err
		} else if isTransientRefusal(ev.Err) {
			c.screen.note("%v; still trying", ev.Err)
		}
	case acp.TurnQueued:
		if ev.IsQueued {
			c.screen.note(turnQueuedNotice)
		}
	case acp.Rollback:
		c.screen.note("the server has lost entries %d to %d, as after a restore; yours are sent again", ev.First, ev.Last)
		c.seen, c.awaited, c.question = ev.First-1, 0, acp.Entry{}
		c.waits.handleRollback(ev.First)
		c.open = slices.DeleteFunc(c.open, func(input uint64) bool { return input >= ev.First })
	case acp.Gap:
		c.screen.note("the entries before %d were discarded", ev.Next)
		c.open = nil
	}
	return nil
}

func (c *chatSession) showEntry(e acp.Entry) {
	c.seen = e.Seq
	c.open = slices.DeleteFunc(c.open, func(input uint64) bool { return input == e.Target })
	c.waits.handleEntry(e)
	switch kind := e.Link().Kind; e.Type {
	case acp.Input:
		c.open, c.question = append(c.open, e.Seq), acp.Entry{}
		if kind == acp.LinkStarted || kind == acp.LinkResume {
			c.screen.entry(serverLabel, e)
		} else if !c.typed[e.Cursor] {
			c.screen.entry(youLabel, e)
		}
		delete(c.typed, e.Cursor)
	case acp.Output, acp.Abort:
		if kind != acp.LinkWaiting && kind != acp.LinkSharedReply {
			c.showOutput(e)
		}
	case acp.Meta:
		if kind != acp.LinkDiscard {
			c.screen.note("%s", formatEntryBody(e))
		}
	case acp.System:
		if e.ContentType == "application/acp-terminate" {
			c.screen.note("the dialog has ended\n%s", formatEntryBody(e))
		}
	}
}

func (c *chatSession) showOutput(e acp.Entry) {
	if summary, ok := formatToolSummary(e); ok {
		c.screen.text(agentLabel, summary)
	} else if e.Target != 0 || !hasMediaType(e.ContentType, chat.UsageType) {
		c.screen.entry(getOutputLabel(e.ContentType), e)
	}
	switch {
	case e.IsQuestion():
		c.question, c.askedAt = e, time.Now()
		c.screen.note("the agent waits for your answer")
	case e.IsVoidQuestion():
		c.screen.note(voidQuestionNotice)
	case e.Type == acp.Abort && e.Seq >= c.awaited && c.screen.editor != nil && !errors.Is(e.Err(), acp.ErrCancelled):
		c.screen.note("/retry continues that run")
	}
}

// getPosition returns the position of an entry, without a digest if the entry cannot be read.
func getPosition(ctx context.Context, d *acp.Dialog, seq uint64) acp.Position {
	for e, err := range d.History(ctx, acp.Range{From: seq, To: max(seq, 1)}) {
		if err == nil && e.Seq == seq {
			return e.Position()
		}
	}
	return acp.Position{Seq: seq}
}

// isTransientRefusal reports whether err is a refusal that passes, so that the client tries again.
func isTransientRefusal(err error) bool {
	refusal, ok := errors.AsType[*acp.Error](err)
	return ok && (refusal.Status >= acp.StatusInternalError || refusal.Is(acp.ErrLimit))
}

// isPermanentError reports whether err needs the user to change something.
func isPermanentError(err error) bool {
	_, refused := errors.AsType[*acp.Error](err)
	return refused && !isTransientRefusal(err) && !errors.Is(err, acp.ErrUnauthenticated) || errors.Is(err, acp.ErrIdentity) || errors.Is(err, acp.ErrBrokenChain)
}
