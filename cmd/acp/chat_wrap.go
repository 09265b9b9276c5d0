package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/clipperhouse/uax29/v2/graphemes"
	"github.com/mattn/go-runewidth"
	"golang.org/x/term"
)

// A wrapper breaks lines between words. It holds nothing back: a word that
// turns out too long for its line is erased, and written again on the next.
type wrapper struct {
	w       io.Writer
	columns func() int

	column   int
	word     []byte // since the last space, with its styles
	start    int    // the word's column
	cluster  string // the last grapheme cluster, which the next character may extend
	inEscape bool   // of a style; all others were made visible before
}

func getTerminalColumns() int {
	columns, _, _ := term.GetSize(int(os.Stdout.Fd())) // 0 if unknown
	return columns
}

// Write takes whole characters.
func (w *wrapper) Write(p []byte) (int, error) {
	var out strings.Builder
	columns := w.columns()
	if columns < 2 {
		return w.w.Write(p)
	}
	for _, r := range string(p) {
		switch {
		case w.inEscape || r == '\x1b':
			w.inEscape, w.word, w.cluster = r != 'm', utf8.AppendRune(w.word, r), ""
		case r == '\n':
			w.column, w.start, w.word, w.cluster = 0, 0, nil, ""
		case r == ' ' || r == '\t':
			if w.column++; r == '\t' {
				w.column += 7 - (w.column-1)%8
			}
			if w.column >= columns {
				r, w.column = '\n', 0
			}
			w.start, w.word, w.cluster = w.column, nil, ""
		default:
			width, extendsCluster := w.addToCluster(r)
			// The last column stays empty, where terminals differ on where the cursor is.
			if w.column+width >= columns && (w.start > 0 || !extendsCluster) {
				w.breakLine(&out)
			}
			w.column, w.word = w.column+width, utf8.AppendRune(w.word, r)
		}
		out.WriteRune(r)
	}
	_, err := io.WriteString(w.w, out.String())
	return len(p), err
}

func (w *wrapper) breakLine(out *strings.Builder) {
	if w.start == 0 { // the word fills a line by itself
		out.WriteByte('\n')
		w.column, w.word = 0, nil
		return
	}
	fmt.Fprintf(out, "\x1b[%dG\x1b[K\n%s", w.start+1, w.word)
	w.column, w.start = w.column-w.start, 0
}

// addToCluster returns how many columns r adds to the line, and whether it is part of the previous grapheme cluster.
func (w *wrapper) addToCluster(r rune) (width int, extendsCluster bool) {
	const maxCluster = 128 // bytes; each character measures the cluster again
	previous, extended := w.cluster, w.cluster+string(r)
	if clusters := graphemes.FromString(extended); previous != "" && len(extended) <= maxCluster && clusters.Next() && clusters.Value() == extended {
		w.cluster = extended
		return runewidth.StringWidth(extended) - runewidth.StringWidth(previous), true
	}
	w.cluster = string(r)
	return runewidth.StringWidth(w.cluster), false
}
