package main

import (
	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

func setCommand() *cobra.Command {
	var flags clientFlags
	var title string
	var isArchived bool
	cmd := &cobra.Command{
		Use:   "set [flags] ADID [ADDRESS]",
		Short: "Rename or archive a dialog",
		Long: `Sets a dialog's title, or whether it is archived, for all of its devices. If the
server cannot be reached, the change is queued for a later command that does.

Give ADDRESS if the server has moved, or this device does not have the dialog.`,
		Example: `  acp set --title "Lisbon in May" ADID
  acp set --archived ADID        # --archived=false undoes it`,
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: completeADID,
		RunE: func(cmd *cobra.Command, args []string) error {
			var update acp.MetadataUpdate
			if cmd.Flags().Changed("title") {
				update.Title = &title
			}
			if cmd.Flags().Changed("archived") {
				update.Archived = &isArchived
			}
			return flags.runInDialog(cmd.Context(), args, func(c *client, d *acp.Dialog) error {
				err := d.UpdateMetadata(c.ctx, update)
				if c.hasStoppedWaiting(err) {
					printNotice("changed here; a later command that reaches %s changes it there", c.address.URI)
					return nil
				}
				return err
			})
		},
	}
	cmd.Flags().StringVar(&title, "title", "", "the dialog's `TITLE`, up to 256 bytes; an empty one removes it")
	cmd.Flags().BoolVar(&isArchived, "archived", false, "list the dialog only with \"acp ls --archived\"")
	cmd.MarkFlagsOneRequired("title", "archived")
	flags.define(cmd)
	flags.defineTimeout(cmd, acp.T1)
	return cmd
}
