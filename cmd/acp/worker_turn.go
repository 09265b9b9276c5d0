package main

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// A workerTurn applies a worker's messages to one turn, in order.
type workerTurn struct {
	process *workerProcess
	turn    *acp.Turn
	reply   io.Writer
	streams map[string]*acp.Stream // the open ones, by name
	steps   map[string]*workerStep // the running ones, by name
	running sync.WaitGroup
}

// A workerStep is a step whose code runs in the worker.
type workerStep struct {
	ctx     context.Context
	key     string
	output  *acp.StepOutput
	end     chan *workerMessage
	outcome chan stepOutcome
}

type stepOutcome struct {
	value jsontext.Value
	err   error
}

// runTurn gives t to the process, and returns how the worker has ended it.
func (p *workerProcess) runTurn(ctx context.Context, t *acp.Turn) (err error) {
	input := chat.NewInputMessage(t.Input)
	start := turnMessage{
		Type: "turn", Turn: newTurnID(), Dialog: t.ID(), Run: t.Input.Seq, Attempt: t.Attempt, From: t.Input.Author,
		Account: jsonAccount(t.Account), Role: input.Role, Text: input.Parts.Text(), Parts: input.Parts,
	}
	if _, assets := splitAssets(t.Input); len(assets) > 0 {
		var directory string
		if directory, start.Attachments, err = p.saveAttachments(ctx, t, assets); err != nil {
			return err
		}
		defer os.RemoveAll(directory)
	}
	box, remove := p.openInbox(start.Turn)
	defer remove()
	if err := p.send(ctx, start); err != nil {
		return err
	}

	w := &workerTurn{process: p, turn: t, streams: map[string]*acp.Stream{}, steps: map[string]*workerStep{}}
	defer w.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w.running.Go(func() { w.reportQueuedInputs(ctx, start.Turn) })
	end, err := w.handleMessages(ctx, box)
	if err != nil {
		p.cancelTurn(start.Turn, box, ctx.Err() != nil)
		return err
	}
	return w.getOutcome(ctx, end)
}

// cancelTurn tells the worker to stop. With awaitsEnd it gives the worker killTimeout for that, before the dialog's next turn.
func (p *workerProcess) cancelTurn(turnID string, box *inbox, awaitsEnd bool) {
	go func() { _ = p.send(context.Background(), turnNotice{"cancel", turnID}) }() // it cannot fail
	ctx, cancel := context.WithTimeout(context.Background(), killTimeout)
	defer cancel()
	for awaitsEnd {
		m, err := p.receive(ctx, box)
		awaitsEnd = err == nil && m.Type != "end"
	}
}

func (w *workerTurn) reportQueuedInputs(ctx context.Context, turnID string) {
	for {
		select {
		case <-w.turn.InputQueued():
			_ = w.process.send(ctx, turnNotice{"queued", turnID}) // it fails only when ctx has ended
		case <-ctx.Done():
			return
		}
	}
}

// handleMessages returns the message that ends the turn.
func (w *workerTurn) handleMessages(ctx context.Context, box *inbox) (*workerMessage, error) {
	for {
		m, err := w.process.receive(ctx, box)
		switch {
		case err != nil:
			return nil, err
		case m.err != nil:
			return nil, newProtocolError("%v", m.err)
		case m.Type == "end":
			return m, nil
		}
		handle := workerHandlers[m.Type]
		if handle.apply == nil {
			return nil, newProtocolError("the type %.64q is unknown", m.Type)
		} else if handle.needsID && m.ID == nil {
			return nil, newProtocolError(`the type %q needs the member "id"`, m.Type)
		}
		var result workerResult
		if step := w.steps[m.Step]; step != nil {
			result, err = handle.apply(w, step.ctx, m)
		} else if m.Step == "" {
			result, err = handle.apply(w, ctx, m)
		} else {
			err = fmt.Errorf("the step %.128q is not running", m.Step)
		}
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if err = w.process.sendResult(ctx, m, result, err); err != nil {
			return nil, newRequestError(m, err)
		}
	}
}

func newProtocolError(format string, args ...any) error {
	return &acp.AbortError{Reason: "the worker wrote a malformed line: " + fmt.Sprintf(format, args...)}
}

func newRequestError(m *workerMessage, err error) error {
	return &acp.AbortError{Reason: formatNotice("the worker's message %q failed: %v", m.Type, err)}
}

// getOutcome returns what the agent returns for the message "end".
func (w *workerTurn) getOutcome(ctx context.Context, end *workerMessage) error {
	switch {
	case end.Error != nil || end.Reason != "":
		abort := &acp.AbortError{Reason: cmp.Or(end.Reason, "the worker failed")}
		if end.Error == nil {
			return abort
		}
		return fmt.Errorf("%w: %s", abort, *end.Error)
	case end.Suspend: // the AbortError applies if no wait is open
		return fmt.Errorf("%w: %w", acp.ErrSuspended, newProtocolError(`"suspend" is set, and no wait is open`))
	}
	for name := range w.steps {
		return newProtocolError("the turn ends while the step %q is running", name)
	}
	if end.Text != "" || end.Base64 != nil {
		if _, err := w.write(ctx, end); err != nil {
			return newRequestError(end, err)
		}
	}
	return nil
}

// workerHandlers has the types of message besides "end". Their ctx is that of the message's step, if it names one.
var workerHandlers = map[string]struct {
	apply   func(*workerTurn, context.Context, *workerMessage) (workerResult, error)
	needsID bool
}{
	"write":        {apply: (*workerTurn).write},
	"close":        {apply: (*workerTurn).closeStream},
	"append":       {apply: (*workerTurn).appendParts},
	"begin_step":   {apply: (*workerTurn).beginStep, needsID: true},
	"end_step":     {apply: (*workerTurn).endStep},
	"wait":         {apply: (*workerTurn).awaitAnswer, needsID: true},
	"signal":       {apply: (*workerTurn).sendSignal},
	"get_state":    {apply: (*workerTurn).getState, needsID: true},
	"set_state":    {apply: (*workerTurn).setState},
	"add_state":    {apply: (*workerTurn).addState},
	"schedule":     {apply: (*workerTurn).schedule},
	"unschedule":   {apply: (*workerTurn).unschedule},
	"get_messages": {apply: (*workerTurn).getMessages, needsID: true},
	"take_inputs":  {apply: (*workerTurn).takeInputs, needsID: true},
}

func (w *workerTurn) getContentType(m *workerMessage) string {
	if m.Base64 != nil {
		return cmp.Or(m.ContentType, w.process.contentType, "application/octet-stream")
	}
	return cmp.Or(m.ContentType, w.process.contentType, acp.Text("").ContentType)
}

func (w *workerTurn) write(_ context.Context, m *workerMessage) (_ workerResult, err error) {
	var writer io.Writer
	switch step := w.steps[m.Step]; {
	case step != nil:
		writer = step.output.Stream(w.getContentType(m))
	case m.Stream != "":
		if w.streams[m.Stream] == nil {
			w.streams[m.Stream] = w.turn.Stream(w.getContentType(m))
		}
		writer = w.streams[m.Stream]
	default:
		if w.reply == nil || m.ContentType != "" {
			w.reply = w.turn.Reply(w.getContentType(m))
		}
		writer = w.reply
	}
	if _, err = writer.Write(append(m.Base64, m.Text...)); err != nil && m.Step == "" && m.Stream != "" {
		_ = w.streams[m.Stream].Discard() // err is the cause
		delete(w.streams, m.Stream)
	}
	return workerResult{}, err
}

func (w *workerTurn) closeStream(_ context.Context, m *workerMessage) (workerResult, error) {
	end := map[string]func(*acp.Stream) error{"event": (*acp.Stream).Close, "reply": (*acp.Stream).MakeReply, "discard": (*acp.Stream).Discard}[cmp.Or(m.As, "event")]
	switch step, stream := w.steps[m.Step], w.streams[m.Stream]; {
	case end == nil:
		return workerResult{}, fmt.Errorf(`"as" must be event, reply or discard, got %.64q`, m.As)
	case step != nil:
		return workerResult{}, end(step.output.Stream(w.getContentType(m)))
	case stream != nil:
		delete(w.streams, m.Stream)
		return workerResult{}, end(stream)
	case m.Stream == "":
		return workerResult{}, errors.New(`the member "stream" or "step" is missing`)
	}
	return workerResult{}, nil // nothing was written to it
}

func (w *workerTurn) appendParts(ctx context.Context, m *workerMessage) (workerResult, error) {
	if m.Text != "" {
		m.Parts = append(chat.Parts{chat.Text{Text: m.Text}}, m.Parts...)
	}
	step := w.steps[m.Step]
	if step == nil {
		return workerResult{}, chat.Append(ctx, w.turn, m.Parts...)
	}
	for _, part := range m.Parts {
		if err := step.output.Append(part.Content()); err != nil {
			return workerResult{}, err
		}
	}
	return workerResult{}, nil
}

var errStepFailed = errors.New("the step failed in the worker")

// beginStep returns a step's stored value, or else its key. Then the step runs until endStep.
func (w *workerTurn) beginStep(ctx context.Context, m *workerMessage) (workerResult, error) {
	step, started := &workerStep{end: make(chan *workerMessage, 1), outcome: make(chan stepOutcome, 1)}, make(chan struct{})
	w.running.Go(func() {
		value, err := acp.StreamStep(ctx, w.turn, m.Name, func(ctx context.Context, key string, output *acp.StepOutput) (jsontext.Value, error) {
			step.ctx, step.key, step.output = ctx, key, output
			close(started)
			select {
			case end := <-step.end:
				if end.Error != nil {
					return nil, errStepFailed
				}
				return end.Value, nil
			case <-ctx.Done():
				return nil, context.Cause(ctx)
			}
		})
		step.outcome <- stepOutcome{value, err}
	})
	select {
	case <-started:
		w.steps[m.Name] = step
		return workerResult{Status: "run", Key: step.key}, nil
	case outcome := <-step.outcome:
		return workerResult{Status: "stored", Value: outcome.value}, outcome.err
	}
}

func (w *workerTurn) endStep(_ context.Context, m *workerMessage) (workerResult, error) {
	step := w.steps[m.Name]
	if step == nil {
		return workerResult{}, fmt.Errorf("the step %.128q is not running", m.Name)
	}
	delete(w.steps, m.Name)
	step.end <- m
	if outcome := <-step.outcome; !errors.Is(outcome.err, errStepFailed) {
		return workerResult{Value: outcome.value}, outcome.err
	}
	return workerResult{}, nil
}

// answerParts is an answer as the parts of package chat.
type answerParts chat.Parts

// UnmarshalContent is called by [acp.Await].
func (a *answerParts) UnmarshalContent(c acp.Content) (err error) {
	*a, err = chat.Parse(c)
	return err
}

func (w *workerTurn) awaitAnswer(ctx context.Context, m *workerMessage) (workerResult, error) {
	timeout, err := m.getDuration()
	if err != nil {
		return workerResult{}, err
	}
	waitOptions := acp.WaitOptions{Question: m.getContent(), Timeout: timeout, OnDevice: m.OnDevice}
	var value any
	switch cmp.Or(m.Expect, "text") {
	case "text":
		value, err = acp.Await[string](ctx, w.turn, m.Name, waitOptions)
	case "boolean":
		value, err = acp.Await[bool](ctx, w.turn, m.Name, waitOptions)
	case "json":
		value, err = acp.Await[jsontext.Value](ctx, w.turn, m.Name, waitOptions)
	case "approval":
		value, err = acp.Await[chat.ApprovalResponse](ctx, w.turn, m.Name, waitOptions)
	case "parts":
		var parts answerParts
		parts, err = acp.Await[answerParts](ctx, w.turn, m.Name, waitOptions)
		value = chat.Parts(parts)
	default:
		err = fmt.Errorf(`"expect" must be text, boolean, json, approval or parts, got %.64q`, m.Expect)
	}
	switch {
	case errors.Is(err, acp.ErrSuspended):
		return workerResult{Status: "open"}, nil
	case errors.Is(err, acp.ErrWaitTimeout):
		return workerResult{Status: "timeout"}, nil
	}
	return workerResult{Status: "answered", Value: value}, err
}

func (w *workerTurn) sendSignal(ctx context.Context, m *workerMessage) (workerResult, error) {
	m.Dialog = cmp.Or(m.Dialog, w.turn.ID())
	return workerResult{}, w.process.sendSignal(ctx, m)
}

func (w *workerTurn) getState(ctx context.Context, m *workerMessage) (workerResult, error) {
	value, err := w.turn.GetState[jsontext.Value](ctx, m.Name)
	return workerResult{Value: value}, err
}

func (w *workerTurn) setState(ctx context.Context, m *workerMessage) (workerResult, error) {
	if m.Value == nil || m.Value.Kind() == jsontext.KindNull {
		return workerResult{}, w.turn.SetState(ctx, m.Name, nil)
	}
	return workerResult{}, w.turn.SetState(ctx, m.Name, m.Value)
}

// addState is the atomic update, for a counter or a list. The worker cannot supply a function, which may run after its turn.
func (w *workerTurn) addState(ctx context.Context, m *workerMessage) (workerResult, error) {
	var increment int64
	var items []jsontext.Value
	switch {
	case m.Value.Kind() == jsontext.KindNumber && json.Unmarshal(m.Value, &increment) == nil:
		return workerResult{}, w.turn.UpdateState(ctx, m.Name, func(sum int64) int64 { return sum + increment })
	case m.Value.Kind() == jsontext.KindBeginArray && json.Unmarshal(m.Value, &items) == nil:
		return workerResult{}, w.turn.UpdateState(ctx, m.Name, func(list []jsontext.Value) []jsontext.Value { return append(list, items...) })
	}
	return workerResult{}, errors.New(`"value" must be an integer or an array`)
}

func (w *workerTurn) schedule(ctx context.Context, m *workerMessage) (workerResult, error) {
	delay, err := m.getDuration()
	if err != nil {
		return workerResult{}, err
	}
	content := m.getContent()
	if content.ContentType == "" {
		return workerResult{}, errors.New(`the member "text" or "parts" is missing`)
	}
	return workerResult{}, w.turn.Schedule(ctx, m.Name, cmp.Or(m.At, time.Now()).Add(delay), content)
}

func (w *workerTurn) unschedule(ctx context.Context, m *workerMessage) (workerResult, error) {
	return workerResult{}, w.turn.Unschedule(ctx, m.Name)
}

func (w *workerTurn) getMessages(ctx context.Context, _ *workerMessage) (workerResult, error) {
	messages, err := chat.LoadMessages(ctx, w.turn)
	return workerResult{Value: messages}, err
}

func (w *workerTurn) takeInputs(ctx context.Context, m *workerMessage) (workerResult, error) {
	inputs, err := w.turn.TakeInputs(ctx, m.Name)
	messages := make([]chat.Message, len(inputs))
	for i, input := range inputs {
		messages[i] = chat.NewInputMessage(input)
	}
	return workerResult{Value: messages}, err
}
