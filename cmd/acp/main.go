// Command acp serves agents, talks to them, and reads and verifies the dialogs. "acp help" lists what it does.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

func main() {
	// A write to a closed pipe then fails, and does not end a server whose log has lost its reader.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	cmd, err := rootCommand().ExecuteC()
	if err == nil {
		return
	}
	if !errors.Is(err, syscall.EPIPE) {
		printNotice("%v", err)
	}
	if _, failed := errors.AsType[failure](err); failed {
		os.Exit(exitFailure)
	}
	fmt.Fprintf(os.Stderr, "Usage: %s\nSee \"%s --help\".\n", cmd.UseLine(), cmd.CommandPath())
	os.Exit(exitUsage)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "acp COMMAND",
		Short: "Durable, verifiable dialogs with agents",
		Long: `Holds dialogs with agents over the Agent Communication Protocol. A dialog
outlives connections and processes: nothing in it is lost, and nothing is doubled.

State lives in $ACP_HOME, by default the directory "acp" among your settings.
Every flag can come from the environment: --store of "acp serve" is
$ACP_SERVE_STORE, or else $ACP_STORE.`,
		Example: `  acp demo
  acp serve -- tr a-z A-Z        # prints ADDRESS
  acp ask ADDRESS hello`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(
		cancelOnSignal(demoCommand()),
		idCommand(),
		cancelOnSignal(serveCommand()),
		askCommand(),
		answerCommand(),
		chatCommand(),
		lsCommand(),
		setCommand(),
		forkCommand(),
		rmCommand(),
		logCommand(),
		verifyCommand(),
		turnsCommand(),
		cancelCommand(),
		retryCommand(),
		cancelOnSignal(backupCommand()),
		cancelOnSignal(relayCommand()),
		peerCommand(),
		reaperCommand(),
	)
	addSupervisorCommand(root)
	addEnvironmentFlags(root)
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	// Left to cobra, these two take any word, print their help as the result, and exit 0.
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			cmd.RunE = func(*cobra.Command, []string) error { return usagef("name the shell: bash, zsh, fish or powershell") }
		case "help":
			cmd.Args = func(_ *cobra.Command, topic []string) error {
				_, _, err := root.Find(topic)
				return err
			}
		}
	}
	markFailures(root)
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// A failure is the error of a command that was used rightly. Any other error is wrong usage.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

type usageError struct{ error }

// usagef reports wrong usage that a command finds itself.
func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// markFailures tells the errors of commands from those of cobra, which have no type of their own.
func markFailures(cmd *cobra.Command) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			err := run(cmd, args)
			if _, misused := errors.AsType[usageError](err); err == nil || misused {
				return err
			}
			return failure{err}
		}
	}
	for _, sub := range cmd.Commands() {
		markFailures(sub)
	}
}

// cancelOnSignal makes a signal end the command's context, and not the process.
func cancelOnSignal(cmd *cobra.Command) *cobra.Command {
	cmd.PersistentPreRun = func(cmd *cobra.Command, _ []string) { cmd.SetContext(newSignalContext(cmd.Context())) }
	return cmd
}

// newSignalContext returns a context that ends at the first SIGINT or SIGTERM. A second one ends the process.
func newSignalContext(ctx context.Context) context.Context {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx
}
