package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/acp/acp"
)

// stdinTimeout is how long "ask" with TEXT waits for the first byte of a pipe, which may be idle for ever.
const stdinTimeout = 2 * time.Second

// The values of --stdin.
const (
	stdinAuto   = "auto"
	stdinAlways = "always"
	stdinNever  = "never"
)

// An inputReader builds the body of an input from the TEXT argument and standard input.
type inputReader struct {
	mode        choice
	hasLateData atomic.Bool // standard input had data after stdinTimeout
}

// readBody returns standard input if args is empty, and otherwise args[0] followed by any piped text.
func (r *inputReader) readBody(args, attachments []string) ([]byte, error) {
	isAttached := slices.ContainsFunc(attachments, isStdin)
	switch {
	case len(args) == 0 && (r.mode.value == stdinNever || isAttached):
		return nil, nil
	case len(args) == 0:
		return readStdin(os.Stdin, acp.DefaultMaxBody)
	case r.mode.value == stdinNever || isAttached || r.mode.value == stdinAuto && isDevice(os.Stdin):
		return []byte(args[0]), nil
	}
	stdin := bufio.NewReader(os.Stdin)
	if r.mode.value == stdinAuto && !r.waitForData(stdin) {
		printNotice("standard input had no data within %v, so only TEXT is sent; --stdin=always waits for it, and --stdin=never does not", stdinTimeout)
		return []byte(args[0]), nil
	}
	prefix := args[0]
	if prefix != "" {
		prefix += "\n\n"
	}
	piped, err := readStdin(decodeByBOM(stdin), acp.DefaultMaxBody-len(prefix))
	switch {
	case err != nil:
		return nil, err
	case len(piped) == 0:
		return []byte(args[0]), nil
	case !isText(piped):
		return nil, errors.New("standard input is not UTF-8 text, so it cannot follow TEXT; convert it, or send it with --attach")
	}
	return append([]byte(prefix), piped...), nil
}

// waitForData reports whether stdin has data, or has ended, within stdinTimeout. After false, stdin must not be used.
func (r *inputReader) waitForData(stdin *bufio.Reader) bool {
	ready, timedOut := make(chan struct{}), make(chan struct{})
	go func() {
		_, err := stdin.Peek(1)
		select {
		case ready <- struct{}{}:
		case <-timedOut:
			r.hasLateData.Store(err == nil)
		}
	}()
	select {
	case <-ready:
		return true
	case <-time.After(stdinTimeout):
		close(timedOut)
		return false
	}
}

// checkLateData returns an error if the answer was computed without data that standard input has by now.
func (r *inputReader) checkLateData() error {
	if r.hasLateData.Load() {
		return fmt.Errorf("the agent did not get the data on standard input, which began after %v; run this again with --stdin=always", stdinTimeout)
	}
	return nil
}

func readStdin(stdin io.Reader, maxBytes int) ([]byte, error) {
	if isTerminal(os.Stdin) {
		printNotice("type the input, and end it with Ctrl-D")
	}
	data, err := io.ReadAll(io.LimitReader(stdin, int64(maxBytes)+1))
	if len(data) > maxBytes {
		return nil, fmt.Errorf("the input is too large: the limit is %s; send it as a file, with --attach", size(acp.DefaultMaxBody))
	}
	return data, err
}

// decodeByBOM converts text with a byte order mark to UTF-8 without one. Other bytes pass unchanged.
func decodeByBOM(r *bufio.Reader) io.Reader {
	// The decoder waits for three bytes, and a line from an interactive pipe may have two.
	if first, err := r.Peek(1); err != nil || first[0] < 0xef {
		return r
	}
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

func isDevice(f *os.File) bool {
	info, err := f.Stat()
	return err != nil || info.Mode()&os.ModeCharDevice != 0
}

// isStdin reports whether path is the file that standard input reads, as /dev/stdin is.
func isStdin(path string) bool {
	file, fileErr := os.Stat(path)
	stdin, stdinErr := os.Stdin.Stat()
	return fileErr == nil && stdinErr == nil && os.SameFile(file, stdin)
}
