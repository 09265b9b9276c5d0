package main

import (
	"context"
	"errors"
	"log"
	"sync"
	"sync/atomic"

	"github.com/acp/acp"
)

// A view prints a dialog's history, and then what happens in it. Others' text is quoted, so a terminal does not obey it.
type view struct {
	dialog   *acp.Dialog
	question atomic.Pointer[acp.Entry] // the one that the person has been shown
	printing sync.WaitGroup
}

func follow(d *acp.Dialog, out *log.Logger) *view {
	v := &view{dialog: d}
	v.printing.Go(func() {
		for event, err := range d.Events(context.Background(), 0) {
			if err != nil && !errors.Is(err, acp.ErrClosed) {
				out.Printf("* %q", err)
			}
			v.print(out, event)
		}
	})
	return v
}

func (v *view) print(out *log.Logger, event acp.Event) {
	switch ev := event.(type) {
	case acp.Entry:
		v.printEntry(out, ev)
	case acp.StateChange:
		if ev.State == acp.Active || ev.Err != nil {
			out.Printf("* %s", ev.State)
		}
	case acp.Refusal:
		out.Printf("* not sent: %q: %q", ev.Content.Body, ev.Err)
	case acp.Rollback:
		v.question.Store(nil)
		out.Printf("* the agent lost entries %d to %d; yours are sent again", ev.First, ev.Last)
	}
}

func (v *view) printEntry(out *log.Logger, e acp.Entry) {
	switch e.Type {
	case acp.Input:
		v.question.Store(nil)
		out.Printf("you: %q", e.Body)
	case acp.Output:
		out.Printf("agent: %q", e.Body)
	case acp.Abort:
		out.Printf("* %q", e.Err())
	}
	if e.IsQuestion() {
		v.question.Store(&e)
	} else if e.IsVoidQuestion() {
		out.Print("* that question is void: another input was already queued")
	}
}

func (v *view) close() {
	v.dialog.Close()
	v.printing.Wait()
}
