package main

import (
	"bufio"
	"cmp"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

var turnStates = []acp.TurnState{acp.TurnStateRunning, acp.TurnStateQueued, acp.TurnStateWaiting, acp.TurnStateFailed, acp.TurnStateTakenOver}

// A turnRow is a line of "acp turns --format json".
type turnRow struct {
	ADID    acp.ADID      `json:"adid"`
	Input   uint64        `json:"input"`
	State   acp.TurnState `json:"state"`
	Attempt int           `json:"attempt"`
	Since   time.Time     `json:"since"`
	Owner   acp.Identity  `json:"owner"`
	Title   string        `json:"title,omitzero"`
	Preview string        `json:"preview,omitzero"`
	Cause   string        `json:"cause,omitzero"`
}

func turnsCommand() *cobra.Command {
	var location storeLocation
	var format, state choice
	var limit int
	cmd := &cobra.Command{
		Use:   "turns [flags]",
		Short: "List a server's running, queued, waiting and failed turns",
		Long: `Lists the turns in a server's store, also while servers use it: dialog, input,
state, attempt, age and cause. "acp cancel" and "acp retry" take the first two.
Failed turns come newest first, and the others oldest first.`,
		Example: `  acp turns --state failed`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if limit < 1 {
				return usagef("--limit must be >= 1, got %d", limit)
			}
			store, err := location.openExisting(cmd.Context())
			if err != nil {
				return err
			}
			defer store.Close()
			var turns []acp.TurnInfo
			for _, turnState := range turnStates {
				if state.value != "all" && state.value != string(turnState) {
					continue
				}
				for opts, remaining := (acp.ListOptions{}), limit; ; {
					opts.Limit = min(remaining, maxPageSize)
					page, err := acp.ListTurns(cmd.Context(), store, turnState, &opts)
					if err != nil {
						return err
					}
					turns = append(turns, page.Turns[:min(remaining, len(page.Turns))]...)
					if remaining -= len(page.Turns); remaining < 0 || remaining == 0 && page.Next != "" {
						printNotice("only the first %d %s turns are listed; raise --limit for more", limit, turnState)
					}
					if opts.Cursor = page.Next; page.Next == "" || remaining <= 0 {
						break
					}
				}
			}
			return printTurns(turns, format.value, store.Now())
		},
	}
	stateNames := []string{"all"}
	for _, turnState := range turnStates {
		stateNames = append(stateNames, string(turnState))
	}
	state.define(cmd, "state", "which turns to list", stateNames...)
	format.define(cmd, "format", "how to print them", "text", "json")
	cmd.Flags().IntVar(&limit, "limit", 1000, "list at most `N` turns of each state")
	location.define(cmd)
	return cmd
}

func printTurns(turns []acp.TurnInfo, format string, now time.Time) (err error) {
	const columns = "%-36s  %5v  %-10s  %7v  %9v  %s\n"
	out, done := openStdout()
	defer done()
	w := bufio.NewWriter(out)
	if format == "text" && isTerminal(os.Stdout) && len(turns) > 0 {
		fmt.Fprintf(w, columns, "DIALOG", "INPUT", "STATE", "ATTEMPT", "AGE", "CAUSE")
	}
	for _, t := range turns {
		if format == "json" {
			err = cmp.Or(err, writeJSON(w, turnRow{t.Dialog, t.Input, t.State, t.Attempt, t.Since, t.Owner, t.Title, t.Preview, t.Cause}))
			continue
		}
		cause := "-"
		if t.Cause != "" {
			cause = strconv.QuoteToGraphic(fmt.Sprintf("%.200s", t.Cause))
		}
		fmt.Fprintf(w, columns, t.Dialog, t.Input, t.State, t.Attempt, max(0, now.Sub(t.Since)).Round(time.Second), cause)
	}
	return cmp.Or(err, w.Flush())
}
