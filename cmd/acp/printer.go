package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

// A printer gives a script the answer to an input: its body on standard output, and its attachments in a directory.
type printer struct {
	dir          string
	awaitsResult bool
}

func (p *printer) define(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&p.awaitsResult, "result", false, "if the run waits, print its result once it has one, and not its waits")
	cmd.Flags().Func("save", "write the agent's attachments to new files in the directory `DIR`", func(dir string) error {
		if p.dir = dir; dir == "" {
			return errors.New("it is empty")
		}
		return nil
	})
}

// prepare finds a directory that cannot be made before anything is sent.
func (p *printer) prepare() error {
	if p.dir == "" {
		return nil
	}
	return os.MkdirAll(p.dir, 0o700)
}

const turnQueuedNotice = "the server is busy; the turn is queued"

// unfinishedError is the error of a command that has stopped waiting for a turn that continues.
type unfinishedError struct{ error }

// stream prints the answer to an input as it comes, and meanwhile tells how the input's assets are getting on.
func (p *printer) stream(c *client, d *acp.Dialog, out *acp.Outgoing) error {
	ctx := c.ctx
	_, assets := splitAssets(acp.Entry{ContentType: out.Content.ContentType, Body: out.Content.Body})
	stop := reportTransfers(ctx, d, "sending", assets)
	stdout, done := openStdout()
	w := &multipartFilter{w: stdout, contentType: func() string { return getReplyType(ctx, d, out) }}
	toolsCtx, cancelTools := context.WithCancel(ctx)
	defer cancelTools()
	var tools sync.WaitGroup
	tools.Go(func() { reportToolCalls(toolsCtx, d, out) })
	answer, err := out.Stream(ctx, w)
	if answer.Seq == 0 {
		cancelTools()
	}
	done()
	tools.Wait()
	stop()
	if answer.Link().Kind == acp.LinkWaiting {
		return p.print(c, d, answer, w.printed)
	} else if w.withheld && answer.Seq != 0 {
		err = printBody(answer, nil)
	}

	if info, err := d.Info(context.WithoutCancel(ctx)); err == nil && info.ServerID != info.ID {
		printNotice("the server and other devices know it as %s; here both names work", info.ServerID)
	}
	switch {
	case err == nil:
		return p.finish(c, d, answer)
	case errors.Is(err, acp.ErrRewritten):
		return fmt.Errorf("the turn ran again after a crash, and its answer does not continue what was printed\nTo get the final answer: acp answer %s--input %d %s", c.resumeFlags, answer.Target, d.ID())
	case c.hasStoppedWaiting(err):
		return unfinishedError{fmt.Errorf("%w\nThe input is kept. To get its answer: acp answer %s%s", context.Cause(ctx), c.resumeFlags, d.ID())}
	case errors.Is(err, acp.ErrQueued) && errors.Is(err, acp.ErrUnauthenticated) && !isPending(d, out):
		return unfinishedError{fmt.Errorf("%w\nThe turn goes on. To get its answer: acp answer %s%s", unwrapQueued(err), c.resumeFlags, d.ID())}
	case errors.Is(err, acp.ErrQueued):
		// The server has refused for good. A command that has failed must not take effect later.
		return errors.Join(unwrapQueued(err), out.Cancel(context.WithoutCancel(ctx)))
	}
	return c.addRetryAdvice(d, answer, err)
}

// isPending reports whether an input may still be missing from the log.
func isPending(d *acp.Dialog, out *acp.Outgoing) bool {
	pending, err := d.Pending(context.Background())
	return err != nil || slices.ContainsFunc(pending, func(other *acp.Outgoing) bool { return other.Cursor == out.Cursor })
}

// addRetryAdvice adds to the error of an aborted turn the command that continues its run.
func (c *client) addRetryAdvice(d *acp.Dialog, closing acp.Entry, err error) error {
	if err == nil || closing.Type != acp.Abort || errors.Is(err, acp.ErrCancelled) || d.State() == acp.Terminated {
		return err
	}
	return fmt.Errorf("%w\nTo retry: acp ask %s--dialog %s --retry %d %s", err, c.resumeFlags, d.ID(), closing.Seq, quoteShellWord(c.address.String()))
}

// print prints the entry that closed a turn, or with --result the one that ends its run.
// printed is what standard output has of a reply that the run began before it suspended.
func (p *printer) print(c *client, d *acp.Dialog, answer acp.Entry, printed []byte) error {
	if seq := answer.Link().Seq; answer.Link().Kind == acp.LinkSharedReply {
		for shared, err := range d.History(c.ctx, acp.Range{From: seq, To: seq}) {
			if err != nil {
				return err
			}
			answer = shared
		}
	}
	if waits := answer.Waits(); len(waits) > 0 && p.awaitsResult {
		notice := time.AfterFunc(noticeDelay, func() { printNotice("waiting for the result of run %d", waits[0].Run) })
		result, err := d.AwaitResult(c.ctx, waits[0])
		if notice.Stop(); result.Seq == 0 {
			return unfinishedError{fmt.Errorf("%w\nTo get the result: acp answer %s--result --input %d %s", err, c.resumeFlags, answer.Target, d.ID())}
		}
		answer = result
	}
	switch err := printBody(answer, printed); {
	case errors.Is(err, acp.ErrRewritten):
		return fmt.Errorf("the result does not continue what was printed before the run waited\nTo get it: acp answer %s--input %d %s", c.resumeFlags, answer.Target, d.ID())
	case err != nil:
		return c.addRetryAdvice(d, answer, err)
	}
	return p.finish(c, d, answer)
}

// unwrapQueued returns the cause in an error that matches [acp.ErrQueued].
func unwrapQueued(err error) error {
	if both, ok := err.(interface{ Unwrap() []error }); ok && len(both.Unwrap()) == 2 {
		return both.Unwrap()[1]
	}
	return err
}

// printBody prints the entry that closed a turn, without its references to assets, and without the prefix printed.
func printBody(e acp.Entry, printed []byte) error {
	if abort, ok := errors.AsType[*acp.AbortError](e.Err()); ok {
		return errors.Join(abort, printBody(acp.Entry{ContentType: abort.Shown.ContentType, Body: bytes.TrimPrefix(abort.Shown.Body, printed)}, nil))
	}
	rest, _ := splitAssets(e)
	body, isContinuation := bytes.CutPrefix(rest.Body, printed)
	if waits := e.Waits(); len(waits) > 0 {
		if body = []byte(formatWaits(waits) + "\n"); len(printed) > 0 {
			body = append([]byte("\n"), body...)
		}
	} else if !isContinuation {
		return acp.ErrRewritten
	}
	w, done := openStdout()
	defer done()
	_, err := w.Write(body)
	return err
}

// finish deals with what an answer has besides its body.
func (p *printer) finish(c *client, d *acp.Dialog, answer acp.Entry) error {
	ctx := c.ctx
	if answer.Link().Kind == acp.LinkWaiting {
		defer c.reportWaits(d, answer)
	} else if answer.IsVoidQuestion() {
		defer printNotice(voidQuestionNotice)
	} else if question, ok, _ := d.Question(context.WithoutCancel(ctx)); ok && question.Seq == answer.Seq {
		defer printNotice("that is a question; to answer it: acp chat %s--dialog %s %s", c.resumeFlags, d.ID(), quoteShellWord(c.address.String()))
	}
	assets, err := listTurnAssets(ctx, d, answer)
	if err != nil || len(assets) == 0 {
		return err
	}
	if p.dir == "" {
		printNotice("the answer has attachments; to get them: acp answer %s--save DIR --input %d %s", c.resumeFlags, answer.Target, d.ID())
		return nil
	}
	stop := reportTransfers(ctx, d, "fetching", assets)
	paths, err := saveAssets(ctx, d, assets, p.dir)
	stop()
	for _, path := range paths {
		fmt.Fprintln(os.Stderr, "saved", path)
	}
	return err
}

// listTurnAssets returns what the agent attached in the turn that answer closed.
func listTurnAssets(ctx context.Context, d *acp.Dialog, answer acp.Entry) ([]acp.Asset, error) {
	var assets []acp.Asset
	if between := (acp.Range{From: answer.Target + 1, To: answer.Seq - 1}); between.From <= between.To {
		for e, err := range d.History(context.WithoutCancel(ctx), between) {
			switch {
			case err != nil:
				return nil, err
			case e.Target != 0 && e.Target < answer.Target:
				assets = nil // those were of a turn that this one waited behind
			case e.Author == answer.Author:
				_, more := splitAssets(e)
				assets = append(assets, more...)
			}
		}
	}
	_, more := splitAssets(answer)
	return append(assets, more...), nil
}

// multipartFilter passes a reply on, unless it has parts: those can be told apart only when it is whole.
type multipartFilter struct {
	w               io.Writer
	contentType     func() string
	begun, withheld bool
	printed         []byte
}

func (u *multipartFilter) Write(p []byte) (int, error) {
	if !u.begun {
		u.begun, u.withheld = true, strings.HasPrefix(strings.ToLower(u.contentType()), "multipart/")
	}
	if u.withheld {
		return len(p), nil
	}
	u.printed = append(u.printed, p...)
	return u.w.Write(p)
}

// getReplyType returns the media type of a reply that has begun, or "" if that reply is gone.
func getReplyType(ctx context.Context, d *acp.Dialog, out *acp.Outgoing) string {
	input, err := out.Wait(ctx)
	if err != nil {
		return ""
	}
	closingTypes := map[uint64]string{}
	for ev, err := range d.EventsAfter(ctx, input.Position()) {
		if err != nil {
			break // whoever waits for the answer is told too
		}
		switch ev := ev.(type) {
		case acp.Progress:
			if ev.Reply && ev.Input == input.Seq {
				return ev.ContentType
			}
		case acp.Entry:
			// The reply to an input that another turn has taken closes that turn first.
			if ev.Target == input.Seq && ev.Link().Kind == acp.LinkSharedReply {
				return closingTypes[ev.Link().Seq]
			} else if ev.Target != 0 {
				closingTypes[ev.Seq] = ev.ContentType
			}
			if ev.Target == input.Seq {
				return ev.ContentType
			}
		case acp.Gap, acp.Rollback:
			return ""
		}
	}
	return ""
}
