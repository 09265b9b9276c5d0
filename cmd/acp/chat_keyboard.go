package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/acp/acp"
)

const (
	ctrlC = 0x03
	ctrlE = 0x05 // to the end of the line
	ctrlU = 0x15 // erase to its start
)

// A keyboard reads standard input all the time, so that Ctrl-C is seen while an answer
// streams. Other keys wait for the next prompt.
type keyboard struct {
	editor     *term.Terminal // nil if the input is not a terminal
	lines      chan line
	interrupts chan bool // Ctrl-C as a key; true if it has cleared a line
	signals    chan os.Signal

	keys  chan keystroke
	begun time.Time // when the first key of the line that is being read was struck
}

type keystroke struct {
	key byte
	at  time.Time
}

type line struct {
	text  string
	begun time.Time
	err   error
}

func newKeyboard() *keyboard {
	k := &keyboard{lines: make(chan line, 1), interrupts: make(chan bool, 1), signals: make(chan os.Signal, 1), keys: make(chan keystroke, 1<<16)}
	signal.Notify(k.signals, os.Interrupt)
	return k
}

func (k *keyboard) readKeys() {
	defer close(k.keys)
	in, midLine := bufio.NewReader(os.Stdin), false
	if k.editor == nil {
		in = bufio.NewReader(decodeByBOM(in))
	}
	for {
		key, err := in.ReadByte()
		switch now := time.Now(); {
		case err != nil:
			return
		case key == ctrlC && k.editor != nil:
			k.keys <- keystroke{ctrlE, now}
			k.keys <- keystroke{ctrlU, now}
			k.interrupts <- midLine
		case key == '\r' && k.editor == nil:
			k.keys <- keystroke{'\n', now} // CRLF adds an empty line, which is not sent
		default:
			k.keys <- keystroke{key, now}
		}
		midLine = key != '\r' && key != ctrlC
	}
}

// Read yields one key, so that no reader takes a part of the next line.
func (k *keyboard) Read(p []byte) (int, error) {
	stroke, ok := <-k.keys
	if !ok {
		return 0, io.EOF
	}
	if p[0] = stroke.key; k.begun.IsZero() && stroke.key >= ' ' {
		k.begun = stroke.at
	}
	return 1, nil
}

// prompt asks for a line, which then comes on k.lines.
func (k *keyboard) prompt() {
	read := k.readPlain
	if k.editor != nil {
		read = k.readEdited
	}
	go func() {
		k.begun = time.Time{}
		text, err := read()
		k.lines <- line{text, k.begun, err}
	}()
}

func (k *keyboard) readPlain() (string, error) {
	text, err := bufio.NewReader(io.LimitReader(k, acp.DefaultMaxBody+1)).ReadString('\n')
	switch {
	case len(text) > acp.DefaultMaxBody:
		return "", fmt.Errorf("the line is too large: the limit is %s", size(acp.DefaultMaxBody))
	case !isText([]byte(text)):
		return "", fmt.Errorf("the line %.60q of standard input is not UTF-8 text; convert the input to UTF-8", text)
	case text == "":
		return "", err
	}
	return strings.TrimSuffix(text, "\n"), nil
}

// readEdited reads up to an Enter that was typed: several pasted lines are one message.
func (k *keyboard) readEdited() (string, error) {
	if width, height, err := term.GetSize(int(os.Stdout.Fd())); err == nil && width > 0 {
		_ = k.editor.SetSize(width, height) // a failed write shows in ReadLine
	}
	var pasted strings.Builder
	for {
		text, err := k.editor.ReadLine()
		if pasted.WriteString(text); !errors.Is(err, term.ErrPasteIndicator) {
			return pasted.String(), err
		}
		pasted.WriteByte('\n')
	}
}
