package main

import (
	"context"
	"errors"
	"log"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp"
)

const help = `new TEXT     begin a dialog, online or not
ls           list the dialogs on this device
sync         fetch those that began on other devices
open N       show dialog N of the list, and follow it
say TEXT     write in the open dialog; after a question, this is its answer
pending      list what the agent does not have yet
undo         withdraw the last message, or stop its turn
delete       erase the open dialog, here and at the agent`

const (
	keepFor = 30 * 24 * time.Hour
	// commandTimeout is how long a command waits for the server. What is queued continues after that.
	commandTimeout = 5 * time.Second
)

type inbox struct {
	client  *acp.Client
	address string
	out     *log.Logger
	view    *view // of the open dialog
	last    *acp.Outgoing
}

func (in *inbox) do(ctx context.Context, line string) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	command, text, _ := strings.Cut(strings.TrimSpace(line), " ")
	var err error
	switch {
	case command == "new":
		err = in.begin(ctx, text)
	case command == "ls":
		err = in.list(ctx)
	case command == "sync":
		err = in.sync(ctx)
	case command == "open":
		err = in.open(ctx, text)
	case in.view == nil:
		in.out.Print(help)
	case command == "say":
		err = in.sendText(ctx, text)
	case command == "pending":
		err = in.pending(ctx)
	case command == "undo":
		err = in.undo(ctx)
	case command == "delete":
		err = in.view.dialog.Delete(ctx)
		in.leave()
	default:
		in.out.Print(help)
	}
	if errors.Is(err, acp.ErrQueued) {
		in.out.Print("* queued until the agent can be reached")
	} else if err != nil {
		in.out.Printf("* %q", err)
	}
}

func (in *inbox) begin(ctx context.Context, text string) error {
	d, err := in.client.Compose(ctx, in.address, &acp.DialogOptions{TTL: keepFor})
	if err != nil {
		return err
	}
	in.show(d)
	return in.sendText(ctx, text)
}

func (in *inbox) sendText(ctx context.Context, text string) (err error) {
	content := acp.Text(text)
	if question := in.view.question.Swap(nil); question != nil {
		content = content.Answering(*question)
	}
	in.last, err = in.view.dialog.Send(ctx, content)
	return err
}

func (in *inbox) pending(ctx context.Context) error {
	pending, err := in.view.dialog.Pending(ctx)
	for _, out := range pending {
		in.out.Printf("pending: %q", out.Content.Body)
	}
	return err
}

func (in *inbox) undo(ctx context.Context) error {
	pending, err := in.view.dialog.Pending(ctx)
	if len(pending) > 0 {
		in.last = pending[len(pending)-1]
	}
	if err != nil || in.last == nil {
		return err
	}
	return in.last.Cancel(ctx)
}

func (in *inbox) dialogs(ctx context.Context) (all []acp.DialogInfo, err error) {
	for info, err := range in.client.Dialogs(ctx) {
		if err != nil {
			return nil, err
		}
		all = append(all, info)
	}
	slices.SortFunc(all, func(a, b acp.DialogInfo) int { return a.Created.Compare(b.Created) })
	return all, nil
}

func (in *inbox) list(ctx context.Context) error {
	all, err := in.dialogs(ctx)
	for i, info := range all {
		in.out.Printf("%d. %d entries, %d pending, last changed %s", i+1, info.Tail.Seq, info.Pending, info.Updated.Format(time.DateTime))
	}
	return err
}

func (in *inbox) sync(ctx context.Context) error {
	for info, err := range in.client.Discover(ctx, in.address) {
		if err != nil {
			return err
		}
		d, err := in.client.Resume(ctx, info.Address.String(), info.ID)
		if err != nil {
			return err
		}
		d.Close()
	}
	return in.list(ctx)
}

func (in *inbox) open(ctx context.Context, number string) error {
	all, err := in.dialogs(ctx)
	if err != nil {
		return err
	}
	n, _ := strconv.Atoi(number)
	if n < 1 || n > len(all) {
		return errors.New("the list has no such number")
	}
	d, err := in.client.Open(ctx, all[n-1].ID)
	if err == nil {
		in.show(d)
	}
	return err
}

func (in *inbox) show(d *acp.Dialog) {
	in.leave()
	in.view = follow(d, in.out)
}

func (in *inbox) leave() {
	if in.view != nil {
		in.view.close()
	}
	in.view, in.last = nil, nil
}
