package main

import (
	"errors"
	"fmt"
	"mime"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// A choice is a flag that takes one of a few words.
type choice struct {
	value   string
	options []string
}

// define adds the flag. The first option is its default.
func (c *choice) define(cmd *cobra.Command, name, usage string, options ...string) {
	c.value, c.options = options[0], options
	cmd.Flags().Var(c, name, usage)
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(options, cobra.ShellCompDirectiveNoFileComp)))
}

func (c *choice) String() string { return c.value }
func (c *choice) Type() string   { return strings.Join(c.options, "|") }

func (c *choice) Set(value string) error {
	if !slices.Contains(c.options, value) {
		return fmt.Errorf("choose one of %s", strings.Join(c.options, ", "))
	}
	c.value = value
	return nil
}

func defineContentType(cmd *cobra.Command, contentType *string, usage string) {
	cmd.Flags().Func("content-type", usage, func(s string) error {
		if name, _, err := mime.ParseMediaType(s); err != nil || !strings.Contains(name, "/") {
			return errors.New("it is not a media type, such as application/json")
		}
		*contentType = s
		return nil
	})
}
