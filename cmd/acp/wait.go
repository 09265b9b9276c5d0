package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

// formatWaitID names a wait within its dialog.
func formatWaitID(w acp.Wait) string { return fmt.Sprintf("%d:%s", w.Run, w.Name) }

// isAnswerable reports whether a device may answer w.
func isAnswerable(w acp.Wait, device acp.Identity) bool {
	return w.Question.ContentType != "" && (w.Device == "" || w.Device == device)
}

// formatWait returns a wait for a person, under a title.
func formatWait(title string, w acp.Wait) string {
	if w.Question.ContentType == "" {
		title += ", not for you to answer"
	}
	if w.Device != "" {
		title += ", for the device " + string(w.Device)
	}
	if !w.Deadline.IsZero() {
		title += ", until " + w.Deadline.Local().Format(time.RFC3339)
	}
	text := "[" + title + "]"
	if w.Problem != "" {
		text += "\nThe last answer could not be used: " + w.Problem
	}
	if w.Question.ContentType != "" {
		text += "\n" + formatEntryBody(acp.Entry{ContentType: w.Question.ContentType, Body: w.Question.Body})
	}
	return text
}

func formatWaits(waits []acp.Wait) string {
	texts := make([]string, len(waits))
	for i, w := range waits {
		texts[i] = formatWait("wait "+formatWaitID(w), w)
	}
	return strings.Join(texts, "\n")
}

// reportWaits names the waits of a suspended run for a script, and tells a person what to do next.
func (c *client) reportWaits(d *acp.Dialog, suspension acp.Entry) {
	ask, address := fmt.Sprintf("acp ask %s--dialog %s", c.resumeFlags, d.ID()), quoteShellWord(c.address.String())
	advice := "the run is waiting"
	for _, w := range suspension.Waits() {
		fmt.Fprintln(os.Stderr, "wait", escapeControls(formatWaitID(w)))
		if isAnswerable(w, c.me.identity) {
			advice += fmt.Sprintf("\nTo answer: %s --answer %s %s TEXT", ask, quoteShellWord(formatWaitID(w)), address)
		}
	}
	printNotice("%s\nTo cancel: %s --cancel %d %s\nTo get its result: acp answer %s--result --input %d %s",
		advice, ask, suspension.Link().Run, address, c.resumeFlags, suspension.Target, d.ID())
}

// runFlags direct an input at an earlier run.
type runFlags struct {
	answer        string
	cancel, retry uint64
}

func (f *runFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.answer, "answer", "", "send the input as the answer to the wait `RUN:NAME`")
	cmd.Flags().Uint64Var(&f.cancel, "cancel", 0, "cancel the waiting run `RUN`")
	cmd.Flags().Uint64Var(&f.retry, "retry", 0, "continue the run that the abort at `SEQUENCE` ended, with its stored steps")
	cmd.MarkFlagsMutuallyExclusive("answer", "cancel", "retry")
}

// check refuses an empty value too: a script's unset variable must not start a new run.
func (f *runFlags) check(cmd *cobra.Command, hasContent bool) error {
	for name, isSet := range map[string]bool{"answer": f.answer != "", "cancel": f.cancel != 0, "retry": f.retry != 0} {
		switch {
		case !cmd.Flags().Changed(name):
		case !isSet:
			return usagef("--%s must not be empty or 0", name)
		case !cmd.Flags().Changed("dialog"):
			return usagef("--%s needs --dialog", name)
		case name != "answer" && hasContent:
			return usagef("--%s takes no TEXT and no --attach", name)
		}
	}
	return nil
}

func (f *runFlags) takesContent() bool { return f.cancel == 0 && f.retry == 0 }

// bind returns the input to send. It finds the run in the log, so a command with --key can be repeated after the wait is settled.
func (f *runFlags) bind(c *client, d *acp.Dialog, content acp.Content) (acp.Content, error) {
	if *f == (runFlags{}) {
		return content, nil
	}
	bound, err := f.findInLog(c.ctx, d, content)
	if errors.Is(err, errNotInLog) { // the server may have more than this device
		if _, err = c.resumeStored(d.ID()); err == nil {
			bound, err = f.findInLog(c.ctx, d, content)
		}
	}
	if errors.Is(err, errNotInLog) {
		err = fmt.Errorf("%w; \"acp log %s%s\" shows the dialog", err, c.token.formatFlag(), d.ID())
	}
	bound.Key = content.Key
	return bound, err
}

var errNotInLog = errors.New("the log has no")

func (f *runFlags) findInLog(ctx context.Context, d *acp.Dialog, content acp.Content) (acp.Content, error) {
	for e, err := range d.History(ctx, acp.Range{From: max(f.retry, f.cancel), To: f.retry, Reverse: true}) {
		waits := e.Waits()
		switch i := slices.IndexFunc(waits, func(w acp.Wait) bool { return formatWaitID(w) == f.answer || w.Run == f.cancel }); {
		case err != nil:
			return content, err
		case e.Seq == f.retry && e.Type == acp.Abort:
			return acp.RetryRun(e), nil
		case i >= 0 && f.cancel != 0:
			return acp.CancelRun(waits[i]), nil
		case i >= 0 && f.answer != "":
			return content.Settling(waits[i]), nil
		}
	}
	switch {
	case f.retry != 0:
		return content, fmt.Errorf("%w abort entry at Sequence %d", errNotInLog, f.retry)
	case f.cancel != 0:
		return content, fmt.Errorf("%w wait of run %d", errNotInLog, f.cancel)
	}
	return content, fmt.Errorf("%w wait %q", errNotInLog, f.answer)
}
