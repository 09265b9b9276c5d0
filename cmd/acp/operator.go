package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/succession"
)

func cancelCommand() *cobra.Command {
	var flags operatorFlags
	var reason string
	cmd := &cobra.Command{
		Use:   "cancel [flags] ADID [INPUT]",
		Short: "Cancel a turn in a server's store",
		Long: `Cancels a running or queued turn, or a run that waits, whichever server has it.
INPUT is its number in "acp turns", and is needed if the dialog has several.`,
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: completeADID,
		RunE: func(cmd *cobra.Command, args []string) error {
			states := []acp.TurnState{acp.TurnStateRunning, acp.TurnStateQueued, acp.TurnStateWaiting, acp.TurnStateTakenOver}
			return flags.run(cmd.Context(), args, "open", states, func(d *acp.OperatorDialog, input uint64) error {
				return d.Cancel(cmd.Context(), input, reason)
			})
		},
	}
	cmd.Flags().StringVar(&reason, "reason", "", "the `TEXT` that the principal is told")
	flags.define(cmd)
	return cmd
}

func retryCommand() *cobra.Command {
	var flags operatorFlags
	cmd := &cobra.Command{
		Use:   "retry [flags] ADID [INPUT]",
		Short: "Retry a failed turn in a server's store",
		Long: `Continues the run of a failed or cancelled turn, with its stored steps, and prints
the number of the input that does so. A server on the store runs it. INPUT is the
turn's number in "acp turns", and is needed unless the dialog has one failed turn.`,
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: completeADID,
		RunE: func(cmd *cobra.Command, args []string) error {
			return flags.run(cmd.Context(), args, "failed", []acp.TurnState{acp.TurnStateFailed}, func(d *acp.OperatorDialog, input uint64) error {
				entry, err := d.Retry(cmd.Context(), input)
				if err == nil {
					_, err = fmt.Println(entry.Seq)
				}
				return err
			})
		},
	}
	flags.define(cmd)
	return cmd
}

// operatorFlags are the flags of the commands that act on a turn in a server's store.
type operatorFlags struct {
	location storeLocation
	operator string
}

func (f *operatorFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.operator, "operator", defaultOperator, "your `NAME` in the dialog's log, which the principal can read")
	f.location.define(cmd)
}

// run calls act for the turn that "ADID [INPUT]" names. Without INPUT that is the dialog's one turn in states, which adjective describes.
func (f *operatorFlags) run(ctx context.Context, args []string, adjective string, states []acp.TurnState, act func(*acp.OperatorDialog, uint64) error) error {
	id, err := parseADID(args[0])
	if err != nil {
		return err
	}
	var input uint64
	if len(args) > 1 {
		if input, err = strconv.ParseUint(args[1], 10, 64); err != nil || input == 0 {
			return usagef("INPUT must be a number >= 1, as \"acp turns\" prints it, got %q", args[1])
		}
	}
	store, err := f.location.openExisting(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	info, err := acp.Inspect(ctx, store, id)
	if errors.Is(err, acp.ErrNotFound) {
		return fmt.Errorf("the server's store has no dialog %s; give the --store that \"acp serve\" has", id)
	} else if err != nil {
		return err
	}
	if input == 0 {
		if input, err = findOnlyTurn(ctx, store, id, adjective, states); err != nil {
			return err
		}
	}
	opts := acp.ServerOptions{Store: store, Authorize: auth.Allow(), Logger: newLogger()}
	if opts.Signatures, err = chooseSignatures(ctx, store, info); err != nil {
		return err
	}
	server, err := acp.NewServer(acp.Mux{}, &opts) // it serves no URI, so it runs no turn
	if err != nil {
		return err
	}
	defer server.Close()
	return act(server.DialogForOperator(f.operator, id), input)
}

func findOnlyTurn(ctx context.Context, store acp.Store, id acp.ADID, adjective string, states []acp.TurnState) (uint64, error) {
	report, err := acp.InspectRuns(ctx, store, id)
	if err != nil {
		return 0, err
	}
	var inputs []uint64
	for _, turn := range report.Turns {
		if turn.Input != 0 && slices.Contains(states, turn.State) {
			inputs = append(inputs, turn.Input)
		}
	}
	switch len(inputs) {
	case 0:
		return 0, fmt.Errorf("dialog %s has no %s turn", id, adjective)
	case 1:
		return inputs[0], nil
	}
	return 0, fmt.Errorf("dialog %s has %d %s turns; give one of these as INPUT: %v", id, len(inputs), adjective, inputs)
}

// signatureScanCount is how many of a dialog's last entries chooseSignatures reads.
const signatureScanCount = 512

// chooseSignatures signs with the home's key if the dialog is signed: a client that requires signatures would stop at an unsigned entry.
func chooseSignatures(ctx context.Context, store acp.Store, info acp.DialogInfo) (acp.Signatures, error) {
	for entry, err := range acp.History(ctx, store, info.ID, acp.Range{From: max(info.Tail.Seq, signatureScanCount) - signatureScanCount + 1}) {
		if err != nil {
			return acp.Signatures{}, err
		} else if entry.Signature == "" {
			continue
		}
		key, err := loadHomeKey()
		if err != nil {
			return acp.Signatures{}, err
		}
		agent := info.Address.Agent
		if strings.HasPrefix(string(agent), didkey.Scheme) && succession.Resolve(key.Succession(), agent) != key.Identity() {
			return acp.Signatures{}, fmt.Errorf("dialog %s is signed, so this command needs the key of %s; set ACP_HOME to the server's", info.ID, agent)
		}
		return acp.Signatures{Signer: key}, nil
	}
	return acp.Signatures{}, nil
}
