package main

import (
	"bufio"
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

func logCommand() *cobra.Command {
	var format choice
	var stores storeLocation
	var token tokenFile
	var last uint64
	cmd := &cobra.Command{
		Use:   "log [flags] ADID",
		Short: "Print a stored dialog",
		Long: `Prints a dialog as it is stored here, also while another process uses the store.
The format json is an object a line; wire is a transcript, for "acp verify".`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeADID,
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			id, err := parseADID(args[0])
			if err != nil {
				return err
			}
			if cmd.Flags().Changed("last") && (last == 0 || format.value == "wire") {
				return usagef("--last must be >= 1, and does not apply to --format wire")
			}
			var found bool
			err = stores.each(ctx, &token, func(r role, store acp.Store) (_ bool, err error) {
				var info acp.DialogInfo
				if info, found, err = findDialog(ctx, r, store, id); found {
					err = printLog(ctx, store, info, format.value, last)
				}
				return found, err
			})
			if err == nil && !found {
				return errNotStored(id)
			}
			return err
		},
	}
	format.define(cmd, "format", "how to print it", "text", "json", "wire")
	cmd.Flags().Uint64Var(&last, "last", 0, "print only the last `N` entries")
	stores.define(cmd)
	token.define(cmd)
	return cmd
}

func printLog(ctx context.Context, store acp.Store, info acp.DialogInfo, format string, last uint64) error {
	if info.Pending > 0 {
		defer printNotice("still queued, and not in the log: %d; \"acp answer %s\" sends what is queued", info.Pending, info.ID)
	}
	out, done := openStdout()
	defer done()
	write := writeEntryText
	switch format {
	case "wire":
		return acp.WriteTranscript(ctx, out, store, info.ID)
	case "json":
		write = writeEntryJSON
	}
	var entries acp.Range
	if 0 < last && last < info.Tail.Seq {
		entries.From = info.Tail.Seq - last + 1
	}
	w := bufio.NewWriter(out)
	for e, err := range acp.History(ctx, store, info.ID, entries) {
		if err == nil {
			err = write(w, e)
		}
		if err != nil {
			return cmp.Or(w.Flush(), err)
		}
	}
	return w.Flush()
}
