package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

func answerCommand() *cobra.Command {
	var flags clientFlags
	var p printer
	var input uint64
	cmd := &cobra.Command{
		Use:   "answer [flags] ADID [ADDRESS]",
		Short: "Print the answer to an input that was sent earlier",
		Long: `Sends what is still queued in a dialog, waits for the answer to its last input,
and prints that. It starts no new turn.

If the run waits, it prints the waits; with --result, the reply that ends the run.

Give ADDRESS if the server has moved, or this device does not have the dialog.`,
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: completeADID,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := p.prepare(); err != nil {
				return err
			}
			return flags.runInDialog(newSignalContext(cmd.Context()), args, func(c *client, d *acp.Dialog) error { return c.answer(d, input, &p) })
		},
	}
	cmd.Flags().Uint64Var(&input, "input", 0, "answer the input with this `SEQUENCE`, not the last")
	p.define(cmd)
	flags.define(cmd)
	flags.defineTimeout(cmd, 0)
	return cmd
}

func (c *client) answer(d *acp.Dialog, seq uint64, p *printer) error {
	ctx := c.ctx
	pending, err := d.Pending(ctx)
	if err != nil {
		return err
	}
	if seq == 0 && len(pending) > 0 {
		return p.stream(c, d, pending[len(pending)-1])
	}
	r := acp.Range{From: seq, To: seq, Reverse: true}
	input, err := findLastInput(ctx, d, r)
	if seq == 0 || err != nil { // the server may have more than this device
		if _, err = c.resumeStored(d.ID()); err == nil {
			input, err = findLastInput(ctx, d, r)
		}
	}
	if err != nil {
		return err
	}
	for ev, err := range d.EventsAfter(ctx, input) {
		if err != nil {
			return err
		}
		switch ev := ev.(type) {
		case acp.Rollback:
			if ev.First <= input.Seq {
				return fmt.Errorf("the server has lost entry %d, as after a restore; run this again", input.Seq)
			}
		case acp.TurnQueued:
			if ev.IsQueued {
				printNotice(turnQueuedNotice)
			}
		case acp.Entry:
			if ev.Target == input.Seq {
				return p.print(c, d, ev, nil)
			} else if line, ok := formatToolSummary(ev); ok {
				printNotice("%s", line)
			}
		}
	}
	return acp.ErrTerminated
}

func findLastInput(ctx context.Context, d *acp.Dialog, r acp.Range) (acp.Position, error) {
	for e, err := range d.History(ctx, r) {
		if err != nil || e.Type == acp.Input {
			return e.Position(), err
		}
	}
	return acp.Position{}, fmt.Errorf("there is no such input; \"acp log %s\" shows the dialog", d.ID())
}
