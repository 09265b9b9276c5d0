package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"strings"
	"sync"

	"golang.org/x/term"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// A style is the parameter of a terminal's "select graphic rendition".
type style string

const faint style = "2"

type label struct {
	text  string
	style style
}

var (
	youLabel       = label{"you> ", "1;36"}
	agentLabel     = label{"agent> ", "1;32"}
	reasoningLabel = label{"reasoning> ", faint}
	serverLabel    = label{"server> ", "1;33"}
)

func getOutputLabel(contentType string) label {
	if hasMediaType(contentType, chat.ReasoningType) {
		return reasoningLabel
	}
	return agentLabel
}

// A screen shows a chat. Its methods may be called concurrently.
type screen struct {
	mu      sync.Mutex
	out     display
	err     error
	editor  *term.Terminal // nil unless a person is at a terminal
	restore func()
	shown   map[string]acp.Progress // the events that are streaming, by Cursor, with all of their Data that was shown
	current string                  // the Cursor of the one that the last line belongs to
}

func newScreen() *screen {
	return &screen{out: display{w: os.Stdout}, shown: map[string]acp.Progress{}}
}

// open takes over the terminal, if there is one, and starts to read what is typed.
func (s *screen) open() (*keyboard, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	k := newKeyboard()
	if isTerminal(os.Stdin) && isTerminal(os.Stdout) {
		fd := int(os.Stdin.Fd())
		originalState, err := term.MakeRaw(fd)
		if err != nil {
			return nil, err
		}
		s.editor = term.NewTerminal(struct {
			io.Reader
			io.Writer
		}{k, os.Stdout}, "")
		s.editor.SetPrompt(s.applyStyle(youLabel.style, youLabel.text))
		s.editor.SetBracketedPasteMode(true)
		s.out.w, k.editor = &wrapper{w: s.editor, columns: getTerminalColumns}, s.editor
		s.restore = func() {
			s.editor.SetBracketedPasteMode(false)
			os.Stdout.WriteString("\r\x1b[K")   // the last prompt
			_ = term.Restore(fd, originalState) // it fails only if the terminal is gone
		}
	}
	go k.readKeys()
	return k, nil
}

func (s *screen) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.out.endLine(); s.restore != nil {
		s.restore()
	}
	s.out.w = io.Discard
}

// failure returns why the output can no longer be written, if so.
func (s *screen) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (s *screen) applyStyle(st style, text string) string {
	if s.editor == nil || os.Getenv("NO_COLOR") != "" {
		return text
	}
	return "\x1b[" + string(st) + "m" + text + "\x1b[0m"
}

// start begins a line. What follows a prompt's redrawing is lost, so a whole line must be one call.
func (s *screen) start(text string) {
	s.out.endLine()
	s.current = ""
	s.err = cmp.Or(s.err, s.out.show(text))
}

// note shows what is not part of the dialog.
func (s *screen) note(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.editor == nil {
		printNotice(format, args...)
	} else {
		s.start(s.applyStyle(faint, indent("  · ", formatNotice(format, args...))) + "\n")
	}
}

// text shows a whole message.
func (s *screen) text(who label, text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.start(s.applyStyle(who.style, who.text) + escapeControls(text) + "\n")
}

// write continues the current line.
func (s *screen) write(data []byte) {
	_, err := s.out.Write(data)
	s.err = cmp.Or(s.err, err)
}

func (s *screen) progress(p acp.Progress) {
	s.mu.Lock()
	defer s.mu.Unlock()
	shown := s.shown[p.Cursor]
	if !strings.HasPrefix(p.ContentType, "text/") || len(p.Data) == 0 || p.Offset != len(shown.Data) {
		return
	}
	if p.Cursor != s.current {
		who := getOutputLabel(p.ContentType)
		s.start(s.applyStyle(who.style, who.text))
	}
	s.current, s.shown[p.Cursor] = p.Cursor, acp.Progress{Input: p.Input, Data: append(shown.Data, p.Data...)}
	s.write(p.Data)
}

// discard marks what a stream has shown as void. A terminal cannot erase lines that have scrolled away.
func (s *screen) discard(cursor string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if shown, ok := s.shown[cursor]; ok {
		delete(s.shown, cursor)
		s.start(s.applyStyle(faint, fmt.Sprintf("[discarded: %.40q]", shown.Data)) + "\n")
	}
}

// entry shows an entry, or the rest of it if its start has streamed.
func (s *screen) entry(who label, e acp.Entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	text, end := formatEntryBody(e)+"\n", ""
	if e.Target != 0 && s.editor != nil {
		end = "\n" // a blank line after each turn
	}
	cursor := e.Cursor
	if e.Type == acp.Abort && s.shown[s.current].Input == e.Target {
		cursor = s.current
	}
	shown, isShownText := decodeText("text/plain", s.shown[cursor].Data)
	maps.DeleteFunc(s.shown, func(other string, p acp.Progress) bool { return other == cursor || p.Input == e.Target })
	switch rest, continues := strings.CutPrefix(text, shown); {
	case shown == "" || !isShownText || !continues:
		s.start(s.applyStyle(who.style, who.text) + escapeControls(text) + end)
	case cursor == s.current:
		s.out.dropPartialRune() // rest has all of that character, or none
		s.current = ""
		s.write([]byte(rest + end))
	case strings.TrimSpace(rest) != "":
		s.start(s.applyStyle(who.style, who.text) + escapeControls(rest) + end)
	}
}
