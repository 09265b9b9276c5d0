package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

type askFlags struct {
	client      clientFlags
	dialog      dialogFlags
	printer     printer
	target      runFlags
	input       inputReader
	key         string
	contentType string
	files       []string
}

func askCommand() *cobra.Command {
	var f askFlags
	cmd := &cobra.Command{
		Use:   "ask [flags] ADDRESS [TEXT]",
		Short: "Send one input, and print the answer",
		Long: `Sends TEXT, standard input, or both, and streams the answer to standard output:
exactly and once, across any loss. It prints "dialog ADID" on standard error.

While the server cannot be reached it keeps trying, until --timeout. If it is
stopped the turn goes on, and "acp answer ADID" prints the answer later.

If the run waits, as for an approval, it prints the questions, and a line
"wait RUN:NAME" for each on standard error. Tool calls go there too.`,
		Example: `  acp ask ADDRESS "Two nights in Lisbon"
  acp ask --dialog ADID --key booking-7 ADDRESS "Book it"
  acp ask --dialog ADID --answer 1:approve ADDRESS yes
  git diff | acp ask ADDRESS "Review this"
  acp ask --attach report.pdf ADDRESS "Sum this up"
  acp ask --save tickets ADDRESS "Send me the ticket"`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) < 1 || len(args) > 2 {
				return errors.New("give the server's ADDRESS, and TEXT as one argument, in quotes")
			}
			return nil
		},
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.key, "key", "", "name the input `KEY`: with --dialog, asking again gives the same answer and no second turn")
	defineContentType(cmd, &f.contentType, "the input's media `TYPE` (default: text, or application/octet-stream if it is not UTF-8)")
	flags.StringArrayVar(&f.files, "attach", nil, "send this `FILE` along; it may be larger than an input")
	f.input.mode.define(cmd, "stdin", "whether standard input follows TEXT; auto waits 2s for a pipe to have data", stdinAuto, stdinAlways, stdinNever)
	f.printer.define(cmd)
	f.target.define(cmd)
	f.dialog.define(cmd)
	f.client.define(cmd)
	f.client.defineTimeout(cmd, 0)
	return cmd
}

func (f *askFlags) run(cmd *cobra.Command, args []string) (err error) {
	_, badAddress := parseAddress(args[0])
	if err := cmp.Or(badAddress, f.dialog.parse(cmd), f.target.check(cmd, len(args) > 1 || len(f.files) > 0)); err != nil {
		return err
	}
	if cmd.Flags().Changed("key") && f.key == "" {
		return usagef("--key is empty")
	}
	if err := cmp.Or(checkFiles(f.files), f.printer.prepare()); err != nil {
		return err
	}
	var body []byte
	if f.target.takesContent() {
		if body, err = f.input.readBody(args[1:], f.files); err != nil {
			return err
		}
	}
	content := acp.Content{ContentType: cmp.Or(f.contentType, detectContentType(body)), Body: body, Key: f.key}
	return f.client.run(newSignalContext(cmd.Context()), args[0], func(c *client) error {
		d, err := f.dialog.open(c)
		if err != nil {
			return err
		}
		if err = f.ask(c, d, content); err != nil && f.dialog.id.IsZero() && !errors.As(err, new(unfinishedError)) {
			dropIfEmpty(d)
		}
		return cmp.Or(err, f.input.checkLateData())
	})
}

func (f *askFlags) ask(c *client, d *acp.Dialog, content acp.Content) error {
	ctx := c.ctx
	assets, err := attach(ctx, d, f.files)
	if err != nil {
		return err
	}
	if content, err = f.target.bind(c, d, content.With(assets...)); err != nil {
		return err
	}
	out, err := d.Send(context.WithoutCancel(ctx), content) // a timeout bounds only waiting
	if err != nil {
		return err
	}
	// Whoever reads this line may rely on the input being stored.
	fmt.Fprintln(os.Stderr, "dialog", d.ID())
	if err = f.printer.stream(c, d, out); f.target.cancel != 0 && errors.Is(err, acp.ErrCancelled) {
		printNotice("run %d is cancelled", f.target.cancel)
		return nil
	}
	return err
}
