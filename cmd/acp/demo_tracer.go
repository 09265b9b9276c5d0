package main

import (
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/acp/acp"
)

// A demoTracer prints the main fields of each message.
type demoTracer struct {
	mu    sync.Mutex
	w     io.Writer
	begun bool
	own   []acp.Digest // entries that the principal has sent
	// Entries may arrive before the response to RESUME. The tracer holds them until then, as the client does.
	resuming bool
	held     []string
}

// mainFields are shown for a method; "" stands for responses.
var mainFields = map[string][]string{
	acp.MethodInitiate: {"ADID", "From", "To", "Supported-Modalities"},
	acp.MethodAppend:   {"Sequence", "Entry-Type", "Prev-Hash", "Entry-Hash"},
	acp.MethodResume:   {"ADID", "Tail-Seq", "Tail-Hash"},
	"":                 {"CSeq", "Session-TTL", "Tail-Seq", "Action", "Replay-From"},
}

var longName = regexp.MustCompile(`((?:sha256-|did:key:)[\w-]{8})[\w-]+`)

func (s *demoTracer) message(sent bool, m *acp.Message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch isEntry := m.Method == acp.MethodAppend; {
	case isEntry && sent:
		s.own = append(s.own, m.Hash)
	case isEntry && slices.Contains(s.own, m.Hash):
		return // it only comes back to its author
	case isEntry && s.resuming:
		s.held = append(s.held, formatBrief(sent, m))
		return
	}
	fmt.Fprintln(s.w, strings.Join(append([]string{formatBrief(sent, m)}, s.held...), "\n"))
	s.resuming, s.held = m.Method == acp.MethodResume, nil
}

// formatBrief returns the start line, the main fields and the body of a message.
func formatBrief(sent bool, m *acp.Message) string {
	lines := strings.Split(longName.ReplaceAllString(head(m), "$1..."), "\n")
	text := fmt.Sprintf("   %s %s", arrow(sent), lines[0])
	var fields []string
	for _, line := range lines[1:] {
		if name, _, _ := strings.Cut(line, ":"); slices.Contains(mainFields[m.Method], name) {
			fields = append(fields, line)
		}
	}
	perLine := 2
	if m.Method == "" {
		perLine = len(mainFields[""])
	}
	for some := range slices.Chunk(fields, perLine) {
		text += "\n       " + strings.Join(some, "   ")
	}
	if len(m.Body) > 0 {
		text += fmt.Sprintf("\n       %q", m.Body)
	}
	return text
}

func (s *demoTracer) event(string, ...any) {}

// printParagraph starts a paragraph.
func (s *demoTracer) printParagraph(text string) {
	if s.begun {
		text = "\n" + text
	}
	s.begun = true
	s.print(text)
}

func (s *demoTracer) print(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	fmt.Fprintln(s.w, text)
}

// end keeps the closing of the connection out of the output.
func (s *demoTracer) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.w = io.Discard
}
