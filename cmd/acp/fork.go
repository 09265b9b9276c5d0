package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

func forkCommand() *cobra.Command {
	var flags clientFlags
	var through uint64
	cmd := &cobra.Command{
		Use:   "fork [flags] ADID [ADDRESS]",
		Short: "Copy the start of a dialog to a new one",
		Long: `Has the server copy a dialog's entries, with their attachments, to a new dialog,
and prints its ADID. To edit the input at Sequence N, or to have it answered
again, fork through N-1 and send it to the new dialog.

Give ADDRESS if the server has moved, or this device does not have the dialog.`,
		Example:           `  acp ask --dialog "$(acp fork --through 2 ADID)" ADDRESS "Three nights"`,
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: completeADID,
		RunE: func(cmd *cobra.Command, args []string) error {
			return flags.runInDialog(cmd.Context(), args, func(c *client, d *acp.Dialog) error {
				if !cmd.Flags().Changed("through") {
					info, err := c.readLatestInfo(d)
					if through = info.Tail.Seq; err != nil {
						return err
					}
				}
				fork, err := d.Fork(c.ctx, acp.NewADID(), through)
				if err == nil {
					_, err = fmt.Println(fork.ID())
				}
				return err
			})
		},
	}
	cmd.Flags().Uint64Var(&through, "through", 0, "copy the entries up to this `SEQUENCE` (default: all)")
	flags.define(cmd)
	flags.defineTimeout(cmd, 30*time.Second)
	return cmd
}

// readLatestInfo describes a dialog once it has what the server has.
func (c *client) readLatestInfo(d *acp.Dialog) (acp.DialogInfo, error) {
	if _, err := c.resumeStored(d.ID()); err != nil {
		return acp.DialogInfo{}, err
	}
	return d.Info(c.ctx)
}
