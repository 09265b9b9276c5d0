package main

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

func newLogger() *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		if err, ok := attr.Value.Any().(error); ok {
			return slog.String(attr.Key, adviceReplacer.Replace(err.Error()))
		}
		return attr
	}}))
}

// printNotice writes a diagnostic to standard error.
func printNotice(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "acp: "+formatNotice(format, args...))
}

var (
	urlPassword = regexp.MustCompile(`(://[^/@\s:]*:)\S*(@)|([?&]password=)[^&\s"]*`)
	// libraryPrefix starts an error or its cause. A path that ends in acp is not one.
	libraryPrefix = regexp.MustCompile(`(?m)(^|: |\(|, but )(?:acp: )+`)
)

// formatNotice makes a message fit to be shown. It may quote a peer, or a database URL that was typed in the wrong place.
func formatNotice(format string, args ...any) string {
	text := libraryPrefix.ReplaceAllString(adviceReplacer.Replace(fmt.Sprintf(format, args...)), "$1")
	return escapeControls(urlPassword.ReplaceAllString(text, "$1${3}xxxxx$2"))
}

// escapeControls spells out all that a terminal would obey, except tabs and the ends of lines.
func escapeControls(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case strings.HasPrefix(s, "\r\n"):
		case r == '\n' || r == '\t':
			b.WriteRune(r)
		case size == 1 && (r == utf8.RuneError || unicode.IsControl(r)):
			fmt.Fprintf(&b, `\x%02x`, s[0])
		case unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r):
			fmt.Fprintf(&b, `\u%04x`, r)
		default:
			b.WriteString(s[:size])
		}
		s = s[size:]
	}
	return b.String()
}

// trimPartialRune returns p without a character that is cut off at its end.
func trimPartialRune(p []byte) []byte {
	for i := len(p) - 1; i >= max(0, len(p)-utf8.UTFMax); i-- {
		if utf8.RuneStart(p[i]) && !utf8.FullRune(p[i:]) {
			return p[:i]
		}
	}
	return p
}

// A display writes a stream to a terminal as [escapeControls] text, wherever the stream is cut into writes.
type display struct {
	w       io.Writer
	held    []byte // the next write decides what it means
	midLine bool
}

func (d *display) Write(p []byte) (int, error) {
	all := append(d.held, p...)
	ready := strings.TrimSuffix(string(trimPartialRune(all)), "\r")
	d.held = all[len(ready):]
	return len(p), d.show(escapeControls(ready))
}

func (d *display) show(text string) error {
	if text == "" {
		return nil
	}
	d.midLine = !strings.HasSuffix(text, "\n")
	_, err := io.WriteString(d.w, text)
	return err
}

// dropPartialRune discards the bytes of an incomplete character that the last write ended with.
func (d *display) dropPartialRune() { d.held = trimPartialRune(d.held) }

// endLine leaves the cursor at the start of a line.
func (d *display) endLine() {
	rest := escapeControls(string(d.held))
	if d.held = nil; rest != "" || d.midLine {
		_ = d.show(rest + "\n") // the last Write has told whether the terminal is there
	}
}

// openStdout returns standard output: exact, unless it is a terminal. Call done after the last write.
func openStdout() (w io.Writer, done func()) {
	if !isTerminal(os.Stdout) {
		return os.Stdout, func() {}
	}
	d := &display{w: os.Stdout}
	return d, d.endLine
}
