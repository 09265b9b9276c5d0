package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"time"

	"github.com/acp/acp"
)

const (
	readyLine          = `{"type":"ready"}`
	workerStartTimeout = 5 * time.Minute
	// maxWorkerLine holds the largest entry in base64.
	maxWorkerLine = 32 << 20
	// maxWorkerBacklog bounds the unhandled lines of one turn. Each counts at least minLineCost.
	maxWorkerBacklog = 64 << 20
	minLineCost      = 256
)

// A workerProcess is one run of a worker's program. It routes lines between the program and the turns.
type workerProcess struct {
	*worker
	stop     func()        // ends the process, and waits for that
	outgoing chan []byte   // lines for its standard input
	ready    chan struct{} // closed at the ready line
	exited   chan struct{} // closed when all its output has been routed
	err      error         // why it exited; never nil after that
	signals  *inbox

	mu      sync.Mutex
	inboxes map[string]*inbox // by turn ID
}

// startProcess returns when the program is ready. ctx bounds only that wait.
func (w *worker) startProcess(ctx context.Context) (*workerProcess, error) {
	stdinReader, stdin, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	lifetime, cancel := context.WithCancel(context.WithoutCancel(ctx))
	p := &workerProcess{
		worker: w, outgoing: make(chan []byte), ready: make(chan struct{}), exited: make(chan struct{}),
		signals: newInbox(), inboxes: map[string]*inbox{},
	}
	p.stop = func() { stdin.Close(); cancel(); <-p.exited }
	cmd := exec.Command(w.args[0], w.args[1:]...)
	cmd.Stdin, cmd.Stderr, cmd.Env = stdinReader, os.Stderr, append(os.Environ(), "PYTHONUNBUFFERED=1")
	stdout, stdoutWriter := io.Pipe()
	go func() {
		err := cmp.Or(w.run(lifetime, cmd, stdoutWriter), error(*new(exitError))) // status 0
		p.err = fmt.Errorf("the worker exited: %w", err)
		stdoutWriter.Close()
	}()
	go func() {
		p.readLines(stdout)
		cancel()
		stdin.Close()
		stdinReader.Close()
		close(p.exited)
	}()
	go p.writeLines(stdin)
	go p.handleSignals(lifetime)

	select {
	case <-p.ready:
		return p, nil
	case <-p.exited:
		err = fmt.Errorf("%w, before it wrote %s", p.err, readyLine)
	case <-time.After(workerStartTimeout):
		err = fmt.Errorf("the worker did not write %s within %v", readyLine, workerStartTimeout)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	p.stop()
	return nil, err
}

func (p *workerProcess) writeLines(stdin io.Writer) {
	for {
		select {
		case line := <-p.outgoing:
			_, _ = stdin.Write(line) // it fails only when the process has exited
		case <-p.exited:
			return
		}
	}
}

// send waits until the process takes a message, or has exited.
func (p *workerProcess) send(ctx context.Context, message any) error {
	var line bytes.Buffer
	if err := writeJSON(&line, message); err != nil {
		return err
	}
	select {
	case p.outgoing <- line.Bytes():
	case <-p.exited: // the receiver of its inbox is told, after the lines that are left
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return nil
}

// readLines never waits for a turn, so a slow turn delays no other.
func (p *workerProcess) readLines(stdout io.Reader) {
	reader, isReady := bufio.NewReaderSize(stdout, 64<<10), false
	for {
		line, err := readWorkerLine(reader)
		if err != nil {
			return // a last line without its newline was cut by the exit
		}
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		switch m := parseWorkerLine(line); {
		case isReady:
			p.route(m, line)
		case m.Type == "ready" && m.err == nil:
			isReady = true
			close(p.ready)
		default:
			p.logIgnoredLine(line, errors.New("it precedes "+readyLine))
		}
	}
}

// readWorkerLine returns the next line, cut shortly after maxWorkerLine bytes.
func readWorkerLine(reader *bufio.Reader) (line []byte, _ error) {
	for {
		chunk, err := reader.ReadSlice('\n')
		if len(line) <= maxWorkerLine {
			line = append(line, chunk...)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return line, err
		}
	}
}

// A turn ID is random, so that it can be found in a malformed line, and no principal's text can contain another turn's.
var turnIDPattern = regexp.MustCompile(`turn-[A-Z2-7]{16}`)

func newTurnID() string { return "turn-" + rand.Text()[:16] }

// parseWorkerLine returns a message, with err set if the line is malformed.
func parseWorkerLine(line []byte) *workerMessage {
	m := &workerMessage{cost: max(len(line), minLineCost)}
	var err error
	if len(line) > maxWorkerLine {
		err = fmt.Errorf("it exceeds %d bytes", maxWorkerLine)
	} else if err = json.Unmarshal(bytes.TrimPrefix(line, []byte("\ufeff")), m, json.RejectUnknownMembers(true)); err != nil {
		err = describeJSONError(err)
	} else if m.Type != "signal" && m.Type != "ready" && !turnIDPattern.MatchString(m.Turn) {
		err = errors.New(`its member "turn" is not the ID of a turn`)
	}
	if err == nil {
		return m
	}
	var header struct {
		Type string         `json:"type"`
		ID   jsontext.Value `json:"id"`
	}
	_ = json.Unmarshal(line[:min(len(line), maxWorkerLine)], &header) // what can be read identifies a signal
	return &workerMessage{Type: header.Type, ID: header.ID, Turn: string(turnIDPattern.Find(line)), err: err, cost: m.cost}
}

// describeJSONError words an error without Go's types.
func describeJSONError(err error) error {
	switch semantic, ok := errors.AsType[*json.SemanticError](err); {
	case !ok:
		return fmt.Errorf("it is not valid JSON (%w)", err)
	case semantic.JSONPointer == "":
		return errors.New("it is not a JSON object")
	case errors.Is(err, json.ErrUnknownName):
		return fmt.Errorf("the member %.64q is unknown", semantic.JSONPointer.LastToken())
	case semantic.Err != nil:
		return fmt.Errorf("the member %.64q is invalid (%w)", semantic.JSONPointer[1:], semantic.Err)
	default:
		return fmt.Errorf("the member %.64q has the wrong JSON type", semantic.JSONPointer[1:])
	}
}

func (p *workerProcess) route(m *workerMessage, line []byte) {
	p.mu.Lock()
	box := p.inboxes[m.Turn]
	if m.Type == "signal" && m.Turn == "" {
		box = p.signals
	} else if m.err != nil && m.Turn == "" && len(p.inboxes) == 1 {
		for _, box = range p.inboxes { // the line can only be from this turn
		}
	}
	p.mu.Unlock()
	if m.err != nil {
		p.logIgnoredLine(line, m.err)
	}
	if box != nil { // or else the turn has ended
		box.put(m)
	}
}

func (p *workerProcess) logIgnoredLine(line []byte, cause error) {
	p.logger.Warn("unusable line on the worker's standard output; write diagnostics to standard error",
		"cause", cause, "line", string(bytes.TrimSpace(line[:min(len(line), 200)])))
}

// openInbox returns the inbox for a turn's lines, and the function that removes it.
func (p *workerProcess) openInbox(turnID string) (_ *inbox, remove func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inboxes[turnID] = newInbox()
	return p.inboxes[turnID], func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.inboxes, turnID)
	}
}

// receive returns the next message of an inbox. After the last one of a process that has exited, the error is a crash.
func (p *workerProcess) receive(ctx context.Context, box *inbox) (*workerMessage, error) {
	for hasExited := false; ctx.Err() == nil; {
		if m := box.take(); m != nil {
			return m, nil
		} else if hasExited {
			return nil, newCrashError(p.err)
		}
		select {
		case <-box.changed:
		case <-p.exited:
			hasExited = true
		case <-ctx.Done():
		}
	}
	return nil, context.Cause(ctx)
}

// handleSignals handles the signals that belong to no turn, in order.
func (p *workerProcess) handleSignals(ctx context.Context) {
	for {
		m, err := p.receive(ctx, p.signals)
		if err != nil {
			return
		}
		if err = m.err; err == nil {
			err = p.sendSignal(ctx, m)
		}
		if err = p.sendResult(ctx, m, workerResult{}, err); err != nil && ctx.Err() == nil {
			p.logger.Error("a signal of the worker failed", "dialog", m.Dialog, "name", m.Name, "error", err)
		}
	}
}

func (p *workerProcess) sendSignal(ctx context.Context, m *workerMessage) error {
	server := p.getServer()
	if server == nil {
		return acp.ErrClosed
	}
	return server.Dialog(m.Dialog).Signal(ctx, m.Name, m.getContent())
}

// An inbox queues messages until they are handled. Past maxWorkerBacklog, it replaces them by an error.
type inbox struct {
	changed chan struct{}

	mu       sync.Mutex
	messages []*workerMessage
	cost     int
}

func newInbox() *inbox { return &inbox{changed: make(chan struct{}, 1)} }

func (b *inbox) put(m *workerMessage) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.cost += m.cost; b.cost > maxWorkerBacklog {
		m = &workerMessage{err: fmt.Errorf("the unhandled lines exceed %d bytes", maxWorkerBacklog), cost: maxWorkerBacklog}
		b.messages, b.cost = nil, m.cost // later lines overflow too, until this is taken
	}
	b.messages = append(b.messages, m)
	select {
	case b.changed <- struct{}{}:
	default:
	}
}

func (b *inbox) take() *workerMessage {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.messages) == 0 {
		return nil
	}
	m := b.messages[0]
	b.messages[0], b.messages, b.cost = nil, b.messages[1:], b.cost-m.cost
	return m
}
