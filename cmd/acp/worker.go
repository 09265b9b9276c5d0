package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/wait"
)

const (
	// The delay before a restart doubles from the first to the second. A worker that has run for the second resets it.
	minRestartDelay = 100 * time.Millisecond
	maxRestartDelay = 10 * time.Second
	// From this attempt on, a turn has a process of its own. So a turn that crashes its worker
	// uses only two of the four attempts of the other turns.
	firstIsolatedAttempt = 3
)

// A worker is an agent that gives its turns to one long-lived process of a program. docs/worker.md has the protocol.
type worker struct {
	*program
	logger    *slog.Logger
	getServer func() *acp.Server // waits until the server exists; nil if it never will
	stop      func()

	mu       sync.Mutex
	shared   *workerProcess
	replaced chan struct{} // closed when shared changes
}

// startWorker returns when the program is ready. It restarts the program until stop is called.
func startWorker(ctx context.Context, p *program, getServer func() *acp.Server) (_ *worker, err error) {
	w := &worker{program: p, logger: newLogger(), getServer: getServer, replaced: make(chan struct{})}
	notice := time.AfterFunc(2*noticeDelay, func() { printNotice("waiting for the worker to write %s", readyLine) })
	w.shared, err = w.startProcess(ctx)
	if notice.Stop(); err != nil {
		return nil, err
	}
	// The worker outlives ctx, since turns may finish during a shutdown.
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { w.restartOnExit(ctx, w.shared) })
	w.stop = func() { cancel(); running.Wait() }
	return w, nil
}

func (w *worker) restartOnExit(ctx context.Context, process *workerProcess) {
	for failures := 0; ; {
		startTime := time.Now()
		select {
		case <-ctx.Done():
			process.stop()
			return
		case <-process.exited:
		}
		if time.Since(startTime) >= maxRestartDelay {
			failures = 0
		}
		for err := process.err; err != nil; failures++ {
			delay := backoff.ComputeDelayFrom(minRestartDelay, failures, maxRestartDelay)
			if ctx.Err() == nil {
				w.logger.Error("restarting the worker", "cause", err, "delay", delay.Round(time.Millisecond))
			}
			if !wait.For(ctx, delay) {
				return
			}
			process, err = w.startProcess(ctx)
		}
		w.mu.Lock()
		close(w.replaced)
		w.shared, w.replaced = process, make(chan struct{})
		w.mu.Unlock()
	}
}

// awaitSharedProcess returns the shared process, once one is ready.
func (w *worker) awaitSharedProcess(ctx context.Context) (*workerProcess, error) {
	for {
		w.mu.Lock()
		process, replaced := w.shared, w.replaced
		w.mu.Unlock()
		select {
		case <-process.exited:
		default:
			return process, nil
		}
		select {
		case <-replaced:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// Respond implements [acp.Agent].
func (w *worker) Respond(ctx context.Context, t *acp.Turn) error {
	w.running.RLock()
	defer w.running.RUnlock()
	// An isolated turn waits too: a program that cannot start must not use up its attempts.
	process, err := w.awaitSharedProcess(ctx)
	if err != nil {
		return err
	}
	if t.Attempt >= firstIsolatedAttempt {
		if process, err = w.startProcess(ctx); err != nil {
			return newCrashError(err)
		}
		defer process.stop()
	}
	return process.runTurn(ctx, t)
}

// newCrashError has a turn run again. If it has no attempt left, the principal is told the cause.
func newCrashError(cause error) error {
	if exit, ok := errors.AsType[exitError](cause); ok {
		return fmt.Errorf("%w: %w", acp.ErrAgentCrashed, &acp.AbortError{Reason: "the worker crashed repeatedly: " + exit.Error()})
	}
	return fmt.Errorf("%w: %w: %w", acp.ErrAgentCrashed, &acp.AbortError{Reason: "the worker crashed repeatedly"}, cause)
}
