package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
)

func verifyCommand() *cobra.Command {
	var signatures signing
	var authors []string
	cmd := &cobra.Command{
		Use:   "verify [flags] FILE",
		Short: "Check a transcript",
		Long: `Checks a transcript (- is standard input): every digest, link, checkpoint and
signature, and that it is one dialog. It needs no network and no state.

Digests show only that a transcript is consistent: anyone can compute new ones.
To know who wrote it, name the participants with --author, which also requires
their signatures.`,
		Example: "  acp log --format wire ADID | acp verify -",
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			signatures.require = signatures.require || len(authors) > 0
			checks, err := signatures.checks()
			if err != nil {
				return err
			}
			expected, err := parseIdentities("--author", authors)
			if err != nil {
				return err
			}
			return verify(args[0], checks, expected)
		},
	}
	signatures.defineChecks(cmd)
	cmd.Flags().StringArrayVar(&authors, "author", nil, "fail unless this `ID` signed entries in it")
	return cmd
}

func verify(file string, checks acp.Signatures, authors []acp.Identity) error {
	in, err := openInput(file)
	if err != nil {
		return err
	}
	defer in.Close()
	reader := bufio.NewReader(in)
	start, _ := reader.Peek(256) // VerifyTranscript reports a read error
	if cause := diagnoseFormat(start); cause != "" {
		return fmt.Errorf("this is not a transcript: %s\nSave the output of \"acp log --format wire ADID\" byte for byte, or pipe it to \"acp verify -\"", cause)
	}
	t, err := acp.VerifyTranscript(reader, checks)
	if _, isBroken := errors.AsType[*acp.ChainError](err); isBroken && file != "-" {
		return fmt.Errorf("%w\nThe file has been changed or cut. An editor or a tool that converts line ends does that too", err)
	} else if err != nil {
		return err
	}
	for _, author := range authors {
		if !slices.Contains(t.Authors, author) {
			return fmt.Errorf("%s wrote none of it; its authors are %s", author, t.Authors)
		}
	}
	_, err = fmt.Print(escapeControls(formatSummary(t)))
	return err
}

var textLogPattern = regexp.MustCompile(`^\d+ [a-z]+ \d{4}-`)

// diagnoseFormat returns why a file that starts with these bytes cannot be a transcript, or "".
func diagnoseFormat(start []byte) string {
	hasPrefix := func(prefix string) bool { return bytes.HasPrefix(start, []byte(prefix)) }
	switch {
	case len(start) == 0:
		return "it is empty"
	case hasPrefix("\ufeff"):
		return "it starts with a UTF-8 byte order mark (BOM)"
	case hasPrefix("\xff\xfe"), hasPrefix("\xfe\xff"), hasPrefix("A\x00P\x00"), hasPrefix("\x00A\x00P"):
		return "its encoding is UTF-16"
	case hasPrefix("{"), hasPrefix("["):
		return "it is JSON, as from --format json"
	case textLogPattern.Match(start):
		return "it is a log in the text format"
	case !hasPrefix("APPEND "[:min(len(start), len("APPEND "))]):
		return fmt.Sprintf("it starts with %.16q, expected \"APPEND \"", start)
	}
	if end := bytes.IndexAny(start, "\r\n"); end >= 0 && end+1 < len(start) && string(start[end:end+2]) != "\r\n" {
		return "its line ends were converted, expected CRLF"
	}
	return ""
}

// formatSummary describes what a verified transcript proves.
func formatSummary(t acp.Transcript) string {
	var b strings.Builder
	fmt.Fprintf(&b, "dialog  %s\nentries %d to %d\ntail    %s\n", t.ID, t.First, t.Tail.Seq, t.Tail.Hash)
	if !t.Account.IsZero() {
		fmt.Fprintf(&b, "account %q of %q\n", t.Account.Subject, t.Account.Issuer)
	}
	for _, author := range t.Authors {
		fmt.Fprintf(&b, "author  %s\n", author)
	}
	switch count := t.Tail.Seq - t.First + 1; t.Signed {
	case count:
		b.WriteString("signed: every entry has its author's signature\n")
	case 0:
		b.WriteString("only consistent: no entry has a signature, so anyone could have written it\n")
	default:
		fmt.Fprintf(&b, "only consistent: %d of %d entries have no signature, so anyone could have written those\n", count-t.Signed, count)
	}
	if !t.Terminated {
		b.WriteString("open: the dialog may have later entries\n")
	}
	return b.String()
}
