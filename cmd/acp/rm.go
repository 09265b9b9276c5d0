package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

func rmCommand() *cobra.Command {
	var flags clientFlags
	var stores storeLocation
	cmd := &cobra.Command{
		Use:   "rm [flags] ADID [ADDRESS]",
		Short: "Delete a dialog, here and on its server",
		Long: `Deletes a dialog with its attachments, here at once and then on its server. If
that cannot be reached, the request is queued for a later command that does.

Give ADDRESS if the server has moved, or this device does not have the dialog.
On a server's own installation, it deletes the server's copy.`,
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: completeADID,
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			id, address, err := flags.parseDialogArgs(ctx, args)
			if err != nil {
				return err
			}
			found := address != ""
			if found {
				err = flags.run(ctx, address, func(c *client) (err error) {
					id, err = c.delete(id)
					return err
				})
			}
			var store closingStore
			if err == nil && flags.token.path == "" { // the server's store has the dialogs of other accounts
				store, err = stores.open(ctx, false)
			}
			if err == nil && store != nil {
				defer store.Close()
				var purged bool
				purged, err = purge(ctx, store, id)
				found, err = found || purged, errors.Join(err, removeScratchFiles(id))
			}
			if err == nil && !found {
				return errNotStored(id)
			}
			return err
		},
	}
	stores.define(cmd)
	flags.define(cmd)
	flags.defineTimeout(cmd, acp.T1)
	return cmd
}

// delete deletes a dialog, and returns the ADID that its server knows it by.
func (c *client) delete(id acp.ADID) (acp.ADID, error) {
	d, err := c.open(id)
	if err != nil {
		return id, err
	}
	info, err := d.Info(c.ctx)
	if err != nil {
		return id, err
	}
	if err = d.Delete(c.ctx); c.hasStoppedWaiting(err) {
		printNotice("deleted here; a later command that reaches %s deletes it there", c.address.URI)
		err = nil
	}
	return info.ServerID, err
}

// purge erases a dialog from a server's store. A server that is running notices at its next write or poll.
func purge(ctx context.Context, store acp.Store, id acp.ADID) (found bool, _ error) {
	for {
		head, err := store.Load(ctx, id)
		if err != nil || head.Version == 0 {
			return false, err
		}
		w := acp.Write{Expect: head.Version, Head: acp.Head{ID: id, Owner: head.Owner}, Purge: true}
		if err := store.Commit(ctx, []acp.Write{w})[0]; !errors.Is(err, acp.ErrConflict) {
			return true, err
		}
	}
}
