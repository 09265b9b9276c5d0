package main

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// ignoredVariables set no flag; those flags have only ACP_COMMAND_FLAG.
var ignoredVariables = []string{
	// These describe a turn to a served program, which may run a command of its own.
	"ACP_DIALOG", "ACP_CONTENT_TYPE",
	// These flags change what one call does, and a variable with such a name is likely to have another purpose.
	"ACP_KEY", "ACP_RETRY", "ACP_CANCEL", "ACP_ANSWER", "ACP_INPUT", "ACP_THROUGH", "ACP_TITLE", "ACP_ARCHIVED", "ACP_FORCE",
}

// addEnvironmentFlags lets each flag of cmd and of its subcommands come from an environment variable.
func addEnvironmentFlags(cmd *cobra.Command) {
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) (err error) {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) { err = cmp.Or(err, setFromEnvironment(cmd, flag)) })
		return err
	}
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			addEnvironmentFlags(sub)
		}
	}
}

// setFromEnvironment sets a flag that the command line lacks from ACP_COMMAND_FLAG, or else from ACP_FLAG.
// It removes both variables: a served program must not inherit a database's password, or pass our flags to its own commands.
func setFromEnvironment(cmd *cobra.Command, flag *pflag.Flag) error {
	for _, prefix := range []string{cmd.CommandPath(), cmd.Root().Name()} {
		name := strings.ToUpper(strings.NewReplacer(" ", "_", "-", "_").Replace(prefix + " " + flag.Name))
		value := os.Getenv(name)
		if value == "" || slices.Contains(ignoredVariables, name) {
			continue
		}
		if err := os.Unsetenv(name); err != nil {
			return err
		} else if flag.Changed {
			continue
		}
		values := []string{value}
		if _, isRepeatable := flag.Value.(pflag.SliceValue); isRepeatable {
			values = strings.Split(value, ",")
		}
		for _, value := range values {
			if err := cmd.Flags().Set(flag.Name, value); err != nil {
				return usagef("%s: %w", name, err)
			}
		}
	}
	return nil
}
