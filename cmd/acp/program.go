package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/acp/acp"
)

// killTimeout is how long a program has after it is asked to stop, and how long
// its children may keep its output open after it has exited.
const killTimeout = 2 * time.Second

// A program is an agent that runs a command once for each turn.
type program struct {
	args        []string
	contentType string // of replies; "" to tell by their start
	scratch     *scratch
	reaper      *reaper
	histories   *histories
	shutdown    <-chan struct{} // closed when the server starts to shut down
	running     sync.RWMutex    // read-locked by each turn
}

// newProgram returns the agent of a server that shuts down when ctx ends.
func newProgram(ctx context.Context, args []string) (*program, error) {
	if _, err := exec.LookPath(args[0]); err != nil {
		return nil, fmt.Errorf("%w; PROGRAM runs without a shell", err)
	}
	s, err := newScratch()
	if err != nil {
		return nil, err
	}
	r, err := startReaper(s.dir)
	if err != nil {
		s.close()
		return nil, err
	}
	return &program{args: args, scratch: s, reaper: r, histories: newHistories(s.dir), shutdown: ctx.Done()}, nil
}

// Close waits for the commands of turns that have been stopped, and removes their files. Close the server first.
func (p *program) Close() {
	p.running.Lock()
	defer p.running.Unlock()
	p.reaper.close()
	p.scratch.close()
}

// Respond implements [acp.Agent].
func (p *program) Respond(ctx context.Context, t *acp.Turn) error {
	p.running.RLock()
	defer p.running.RUnlock()
	input, assets := splitAssets(t.Input)
	attachments, _, err := p.saveAttachments(ctx, t, assets)
	if err != nil {
		return err
	}
	defer os.RemoveAll(attachments)
	history, err := p.histories.take(ctx, t)
	if err != nil {
		return err
	}
	defer p.histories.release(ctx, history)

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	reply := &replyWriter{turn: t, contentType: p.contentType, stop: stop}
	cmd := exec.Command(p.args[0], p.args[1:]...)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input.Body), os.Stderr
	cmd.Env = append(os.Environ(),
		"ACP_DIALOG="+t.ID().String(),
		"ACP_FROM="+string(t.Input.Author),
		"ACP_ACCOUNT="+t.Account.Subject,
		"ACP_SEQUENCE="+strconv.FormatUint(t.Input.Seq, 10),
		"ACP_ATTEMPT="+strconv.Itoa(t.Attempt),
		"ACP_CONTENT_TYPE="+input.ContentType,
		"ACP_HISTORY="+history.path,
		"ACP_ATTACHMENTS="+attachments,
		"PYTHONUNBUFFERED=1",
	)
	err = p.run(ctx, cmd, reply)
	if exit, ok := errors.AsType[exitError](err); ok {
		if exit.isSIGTERM() {
			p.waitIfShuttingDown(ctx)
		}
		err = &acp.AbortError{Reason: "the program failed: " + exit.Error()}
	}
	return cmp.Or(reply.err, err)
}

// saveAttachments writes assets to a new directory, which the caller removes unless there is an error.
func (p *program) saveAttachments(ctx context.Context, t *acp.Turn, assets []acp.Asset) (directory string, paths []string, err error) {
	if directory, err = os.MkdirTemp(p.scratch.dir, t.ID().String()+"-attachments-"); err != nil {
		return "", nil, err
	}
	if paths, err = saveAssets(ctx, t, assets, directory); err != nil {
		os.RemoveAll(directory)
	}
	if errors.Is(err, acp.ErrNotFound) {
		err = &acp.AbortError{Reason: "an attachment has not arrived"}
	}
	return directory, paths, err
}

// run runs a command until it exits or ctx ends, and then stops the processes that it has left.
func (p *program) run(ctx context.Context, cmd *exec.Cmd, reply io.Writer) error {
	output, childEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer output.Close()
	cmd.Stdout, cmd.WaitDelay = childEnd, killTimeout
	tree, err := startProcessTree(cmd, p.reaper)
	if childEnd.Close(); err != nil {
		return err
	}
	copied, exited := make(chan struct{}), make(chan error, 1)
	go func() {
		defer close(copied)
		_, _ = io.Copy(reply, output) // the reply keeps its own error
	}()
	go func() { exited <- tree.wait() }()

	select {
	case err = <-exited:
		select {
		case <-copied:
		case <-time.After(killTimeout):
		}
		if ctx.Err() != nil {
			tree.kill()
		}
	case <-ctx.Done():
		tree.terminate()
		timeout, cancel := context.WithTimeout(context.Background(), killTimeout)
		defer cancel()
		select {
		case <-copied:
		case <-timeout.Done():
		}
		select {
		case <-exited: //nolint:errcheck // the status of a terminated program is not reported
		case <-timeout.Done():
		}
		tree.kill()
		err = ctx.Err()
	}
	tree.close()
	// What is in the pipe is still read to its end, which only a process that was not killed can delay.
	defer time.AfterFunc(killTimeout, func() { output.Close() }).Stop()
	<-copied
	return err
}

// An exitError is the status of a program that failed.
type exitError syscall.WaitStatus

func (e exitError) Error() string {
	if status := syscall.WaitStatus(e); status.Signaled() {
		return "signal: " + status.Signal().String()
	}
	return "exit status " + strconv.Itoa(syscall.WaitStatus(e).ExitStatus())
}

// isSIGTERM reports whether the program, or a shell's child, was ended by SIGTERM.
func (e exitError) isSIGTERM() bool {
	status := syscall.WaitStatus(e)
	return status.Signaled() && status.Signal() == syscall.SIGTERM || status.ExitStatus() == 128+int(syscall.SIGTERM)
}

// waitIfShuttingDown waits for the end of the turn's ctx if the server has been signalled too, as when a service
// manager signals all its processes. The turn then stays open, and runs again.
func (p *program) waitIfShuttingDown(ctx context.Context) {
	select {
	case <-p.shutdown:
		<-ctx.Done()
	case <-time.After(killTimeout): // the server's signal may come second
	}
}

// A replyWriter begins the reply at the program's first output, which shows whether it is text.
type replyWriter struct {
	turn        *acp.Turn
	contentType string
	stop        func() // ends a program whose reply is refused
	w           io.Writer
	err         error
}

func (r *replyWriter) Write(p []byte) (n int, _ error) {
	if r.w == nil {
		r.w = r.turn.Reply(cmp.Or(r.contentType, detectContentType(trimPartialRune(p))))
	}
	if n, r.err = r.w.Write(p); r.err != nil {
		r.stop()
	}
	return n, r.err
}
