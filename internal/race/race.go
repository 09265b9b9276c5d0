// Package race tries several ways to connect, each a little after the one before,
// and limits the handshakes that a process has in flight.
package race

import (
	"context"
	"errors"
	"io"
	"time"
)

// postponedDelay replaces the delay of [First] once the server has responded to an attempt.
const postponedDelay = maxDialQueueTime

type postponeKey struct{}

// GetPostponeFunc returns the function that an attempt calls when the server has responded to it.
// That postpones the next attempt of every enclosing race. It is nil if no race has another attempt.
func GetPostponeFunc(ctx context.Context) func() {
	postpone, _ := ctx.Value(postponeKey{}).(func())
	return postpone
}

// withPostponeFunc returns a context whose postpone function signals the channel.
func withPostponeFunc(ctx context.Context, postponed chan<- struct{}) context.Context {
	postponeParent := GetPostponeFunc(ctx)
	return context.WithValue(ctx, postponeKey{}, func() {
		select {
		case postponed <- struct{}{}:
		default:
		}
		if postponeParent != nil {
			postponeParent()
		}
	})
}

// First returns the result of the first of n attempts to succeed, and closes any other.
// The next attempt starts after delay, or as soon as one fails. An error for which final
// reports true ends the race; otherwise the error joins those of all attempts.
// An attempt must return when its context ends, and its result must outlive that context.
func First[T io.Closer](ctx context.Context, n int, delay time.Duration, final func(error) bool,
	attempt func(ctx context.Context, i int) (T, error),
) (none T, _ error) {
	type outcome struct {
		result T
		err    error
	}
	outcomes := make(chan outcome)
	over := make(chan struct{})
	defer close(over)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var errs []error
	for started := 0; ; {
		var next <-chan time.Time
		var postponed chan struct{}
		if started < n && (started == 0 || ctx.Err() == nil) {
			attemptCtx := ctx
			if started+1 < n {
				next, postponed = time.After(delay), make(chan struct{}, 1)
				attemptCtx = withPostponeFunc(ctx, postponed)
			}
			go func(i int) {
				result, err := attempt(attemptCtx, i)
				select {
				case outcomes <- outcome{result, err}:
				case <-over:
					if err == nil {
						result.Close()
					}
				}
			}(started)
			started++
		}
		if len(errs) == started {
			return none, join(errs)
		}
		for isWaiting := true; isWaiting; {
			select {
			case <-postponed:
				next, postponed = time.After(postponedDelay), nil
			case <-next:
				isWaiting = false
			case o := <-outcomes:
				if o.err == nil || final(o.err) {
					return o.result, o.err
				}
				errs, isWaiting = append(errs, o.err), false
			}
		}
	}
}

// join is [errors.Join] without repeats.
func join(errs []error) error {
	var distinct []error
	seen := map[string]bool{}
	for _, err := range errs {
		if !seen[err.Error()] {
			seen[err.Error()] = true
			distinct = append(distinct, err)
		}
	}
	return errors.Join(distinct...)
}
