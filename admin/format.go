package admin

import (
	"cmp"
	"fmt"
	"html/template"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/mediatype"
)

func (h *Handler) getTemplateFuncs() template.FuncMap {
	return template.FuncMap{
		"getPrefix":        func() string { return h.opts.Prefix },
		"formatDialogPath": h.formatDialogPath,
		"formatAge":        func(t time.Time) string { return formatAge(h.server.Store().Now().Sub(t)) },
		"formatTime":       func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") },
		"formatClock":      func(t time.Time) string { return t.UTC().Format(time.TimeOnly) },
		"formatDuration":   formatDuration,
		"formatNumber":     formatNumber,
		"formatState":      formatState,
		"formatCount":      formatTurnCount,
		"formatOwner":      func(a acp.Account, owner acp.Identity) string { return cmp.Or(a.Subject, string(owner)) },
		"formatContent":    func(c acp.Content) string { return formatBody(c.ContentType, c.Body) },
		"getFirstLine":     func(s string) string { return strings.SplitN(s, "\n", 2)[0] },
		"listStates": func() []acp.TurnState {
			return []acp.TurnState{acp.TurnStateFailed, acp.TurnStateRunning, acp.TurnStateQueued, acp.TurnStateWaiting, acp.TurnStateTakenOver}
		},
	}
}

func formatNumber(n int) string { return humanize.Comma(int64(n)) }

// formatTurnCount marks a count that may have stopped at its limit.
func formatTurnCount(counts map[acp.TurnState]int, state acp.TurnState) string {
	if counts[state] >= acp.MaxCountedDialogs && state != acp.TurnStateRunning && state != acp.TurnStateQueued {
		return formatNumber(counts[state]) + "+"
	}
	return formatNumber(counts[state])
}

func formatState(state acp.TurnState) string {
	return strings.ToUpper(string(state[:1])) + strings.ReplaceAll(string(state[1:]), "-", " ")
}

func formatDuration(d time.Duration) string {
	switch {
	case d < time.Second:
		return fmt.Sprint(d.Milliseconds(), " ms")
	case d < 2*time.Minute:
		return humanize.FtoaWithDigits(d.Seconds(), 1) + " s"
	case d < 2*time.Hour:
		return fmt.Sprintf("%.0f min", d.Minutes())
	case d < 48*time.Hour:
		return fmt.Sprintf("%.0f h", d.Hours())
	}
	return fmt.Sprintf("%.0f days", d.Hours()/24)
}

func formatAge(age time.Duration) string {
	switch age = age.Truncate(time.Second); {
	case age == 0:
		return "just now"
	case age < 0:
		return "in " + formatDuration(-age)
	}
	return formatDuration(age) + " ago"
}

// maxShownBytes bounds what a page shows of one entry. The export has the rest.
const maxShownBytes = 16 << 10

// formatBody returns a body as text, or describes it if it is none.
func formatBody(contentType string, body []byte) string {
	shown := mediatype.TrimPartialCharacter("text/plain", body[:min(len(body), maxShownBytes)])
	text, size := string(shown), humanize.IBytes(uint64(len(body)))
	switch {
	case !strings.HasPrefix(contentType, "text/") && (!utf8.Valid(shown) || strings.Contains(text, "\x00")):
		return fmt.Sprintf("[%s of binary data]", size)
	case len(body) > maxShownBytes:
		text += fmt.Sprintf("\n[truncated: the export has all %s]", size)
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}
