package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"iter"
	"net/url"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

// remoteRole marks the dialogs that a server lists.
const remoteRole role = "remote"

func lsCommand() *cobra.Command {
	var flags clientFlags
	var format choice
	var stores storeLocation
	var l listing
	cmd := &cobra.Command{
		Use:   "ls [flags] [ADDRESS]",
		Short: "List dialogs",
		Long: `Lists the dialogs that are stored here: the client's, then the server's.

With ADDRESS it lists those that the server there has with you, as a new device
needs. "acp chat --dialog ADID ADDRESS" then fetches one.`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("last") && l.last < 1 {
				return usagef("--last must be >= 1, got %d", l.last)
			}
			var err error
			if len(args) == 0 {
				err = stores.each(cmd.Context(), &flags.token, func(r role, store acp.Store) (bool, error) {
					return false, l.add(r, acp.Dialogs(cmd.Context(), store))
				})
			} else {
				err = flags.run(cmd.Context(), args[0], func(c *client) error {
					return l.add(remoteRole, c.listDialogs(l.isArchived, l.last))
				})
			}
			return errors.Join(l.print(format.value), err, l.damage)
		},
	}
	format.define(cmd, "format", "how to print them", "text", "json")
	cmd.Flags().BoolVar(&l.isArchived, "archived", false, "list the archived dialogs, and not the others")
	cmd.Flags().IntVar(&l.last, "last", 0, "list only the `N` most recent dialogs of each store")
	stores.define(cmd)
	flags.define(cmd)
	flags.defineTimeout(cmd, 30*time.Second)
	return cmd
}

// maxPageSize is the limit of [acp.ListOptions].
const maxPageSize = 200

// listDialogs yields the server's dialogs. It stops fetching pages once it has yielded count, unless that is 0.
func (c *client) listDialogs(isArchived bool, count int) iter.Seq2[acp.DialogInfo, error] {
	return func(yield func(acp.DialogInfo, error) bool) {
		opts := acp.ListOptions{Archived: isArchived, Limit: min(cmp.Or(count, maxPageSize), maxPageSize)}
		for yielded := 0; count == 0 || yielded < count; {
			page, err := c.List(c.ctx, c.address.String(), &opts)
			if refusal, ok := errors.AsType[*acp.Error](err); ok && refusal.Status == acp.StatusNotImplemented { // a server of the first release
				c.Discover(c.ctx, c.address.String())(yield)
				return
			} else if err != nil {
				yield(acp.DialogInfo{}, err)
				return
			}
			for _, d := range page.Dialogs {
				if yielded++; !yield(d, nil) {
					return
				}
			}
			if opts.Cursor = page.Next; page.Next == "" {
				return
			}
		}
	}
}

type listing struct {
	isArchived bool
	last       int

	rows   []row
	damage error // of dialogs that cannot be read; it hides no others
}

type row struct {
	ADID      acp.ADID     `json:"adid"`
	ServerID  acp.ADID     `json:"server_adid,omitzero"`
	Role      role         `json:"role"`
	State     string       `json:"state"`
	Entries   uint64       `json:"entries"`
	Tail      acp.Digest   `json:"tail"`
	Queued    int          `json:"queued"`
	Updated   time.Time    `json:"updated"`
	Address   string       `json:"address"`
	Principal acp.Identity `json:"principal,omitzero"`
	Account   jsonAccount  `json:"account,omitzero"`
	Title     string       `json:"title,omitzero"`
	Preview   string       `json:"preview,omitzero"`
}

// add lists dialogs, the one that changed last at the end.
func (l *listing) add(r role, dialogs iter.Seq2[acp.DialogInfo, error]) error {
	first := len(l.rows)
	for d, err := range dialogs {
		if errors.Is(err, acp.ErrDamaged) {
			l.damage = errors.Join(l.damage, err)
			continue
		} else if err != nil {
			return err
		} else if d.Metadata.Archived != l.isArchived {
			continue
		}
		l.rows = append(l.rows, row{
			d.ID, d.ServerID, r, getDialogState(d), d.Tail.Seq, d.Tail.Hash, d.Pending, d.Updated, d.Address.String(), d.Principal,
			jsonAccount(d.Account), d.Metadata.Title, d.Preview,
		})
	}
	slices.SortFunc(l.rows[first:], func(a, b row) int { return a.Updated.Compare(b.Updated) })
	if l.last > 0 {
		l.rows = slices.Delete(l.rows, first, max(first, len(l.rows)-l.last))
	}
	return nil
}

func getDialogState(d acp.DialogInfo) string {
	switch {
	case d.Terminated:
		return "ended"
	case d.Expired:
		return "expired"
	case d.Pending > 0:
		return "queued"
	case len(d.Open) > 0:
		return "waiting"
	}
	return "open"
}

func (l *listing) print(format string) (err error) {
	const columns = "%-36s  %-6s  %-7s  %7v  %-16s  %s\n"
	out, done := openStdout()
	defer done()
	w := bufio.NewWriter(out)
	if format == "text" && isTerminal(os.Stdout) && len(l.rows) > 0 {
		fmt.Fprintf(w, columns, "DIALOG", "ROLE", "STATE", "ENTRIES", "UPDATED", "WITH")
	}
	for _, r := range l.rows {
		if format == "json" {
			err = cmp.Or(err, writeJSON(w, r))
			continue
		}
		with := r.Address
		if r.Role == serverRole {
			with = string(r.Principal)
		}
		if r.Role == serverRole && r.Account.Subject != "" {
			with = "account:" + url.PathEscape(r.Account.Subject)
		}
		if r.Title != "" {
			with += "  " + strconv.QuoteToGraphic(r.Title)
		}
		fmt.Fprintf(w, columns, r.ADID, r.Role, r.State, r.Entries, r.Updated.Local().Format("2006-01-02T15:04"), with)
	}
	return cmp.Or(err, w.Flush())
}
