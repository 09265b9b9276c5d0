package main

import (
	"context"
	"fmt"
	"iter"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
)

// bookHotel takes a city, asks for how long, and pretends to book a room.
func bookHotel(_ context.Context, ec *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
	if ec.StoredTask == nil {
		return yieldEvents(a2a.NewSubmittedTask(ec, ec.Message), newStatus(ec, a2a.TaskStateInputRequired, "For how many nights?"))
	}
	city, nights := ec.StoredTask.History[0].Parts[0].Text(), ec.Message.Parts[0].Text()
	return yieldEvents(
		newStatus(ec, a2a.TaskStateWorking, "Looking for a room"),
		a2a.NewArtifactEvent(ec, a2a.NewTextPart(fmt.Sprintf("%s, %s nights", city, nights))),
		newStatus(ec, a2a.TaskStateCompleted, "Booked."),
	)
}

func newStatus(ec *a2asrv.ExecutorContext, state a2a.TaskState, text string) a2a.Event {
	return a2a.NewStatusUpdateEvent(ec, state, a2a.NewMessageForTask(a2a.MessageRoleAgent, ec, a2a.NewTextPart(text)))
}

func yieldEvents(all ...a2a.Event) iter.Seq2[a2a.Event, error] {
	return func(yield func(a2a.Event, error) bool) {
		for _, event := range all {
			if !yield(event, nil) {
				return
			}
		}
	}
}
