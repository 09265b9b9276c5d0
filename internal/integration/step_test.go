package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// runInTurn runs body as the agent of one turn, which must end with a reply.
func runInTurn(t *testing.T, limits acp.Limits, body func(context.Context, *acp.Turn)) {
	hasRun := false
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		body(ctx, turn)
		hasRun = true
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{Limits: limits}, func(f *fixture) { f.ask(f.newDialog(), "run") })
	require.True(t, hasRun)
}

func TestRepeatedStepNameFails(t *testing.T) {
	runInTurn(t, acp.Limits{}, func(ctx context.Context, turn *acp.Turn) {
		runCount := 0
		for i := range 3 {
			result, err := acp.Step(ctx, turn, "call_0", func(context.Context, string) (string, error) {
				runCount++
				return fmt.Sprint("file ", i), nil
			})
			if i == 0 {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, "call_0")
				assert.Empty(t, result)
			}
		}
		assert.Equal(t, 1, runCount)
	})
}

func TestConcurrentStepsWithOneNameFail(t *testing.T) {
	runInTurn(t, acp.Limits{}, func(ctx context.Context, turn *acp.Turn) {
		var successCount atomic.Int32
		var calls sync.WaitGroup
		for i := range 3 {
			calls.Go(func() {
				result, err := acp.Step(ctx, turn, "call_0", func(context.Context, string) (int, error) {
					time.Sleep(time.Second)
					return i, nil
				})
				if err != nil {
					assert.ErrorContains(t, err, "call_0")
					return
				}
				successCount.Add(1)
				assert.Equal(t, i, result, "the result of another call")
			})
		}
		calls.Wait()
		assert.EqualValues(t, 1, successCount.Load())
	})
}

func TestFailedStepRunsAgainWithTheSameKey(t *testing.T) {
	runInTurn(t, acp.Limits{}, func(ctx context.Context, turn *acp.Turn) {
		var keys []string
		for _, expectedErr := range []error{errors.New("timeout"), nil} {
			_, err := acp.Step(ctx, turn, "pay", func(_ context.Context, key string) (bool, error) {
				keys = append(keys, key)
				return true, expectedErr
			})
			assert.ErrorIs(t, err, expectedErr)
		}
		assert.Equal(t, []string{keys[0], keys[0]}, keys)
	})
}

// expectStoredResult checks that a step runs once, and that two attempts both get its result unchanged.
func expectStoredResult[T any](t *testing.T, name string, expected T) {
	t.Run(name, func(t *testing.T) {
		var attemptCount, runCount atomic.Int32
		agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			result, err := acp.Step(ctx, turn, "tool", func(context.Context, string) (T, error) {
				runCount.Add(1)
				return expected, nil
			})
			assert.NoError(t, err)
			assert.True(t, assert.ObjectsAreEqual(expected, result), "got %.100s", fmt.Sprintf("%#v", result))
			if attemptCount.Add(1) == 1 {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
			out := f.send(f.newDialog(), "run")
			synctest.Wait()
			f.restartServer()
			f.waitForAnswer(out)
		})
		assert.EqualValues(t, 2, attemptCount.Load())
		assert.EqualValues(t, 1, runCount.Load())
	})
}

func TestStepResultIsStoredUnchanged(t *testing.T) {
	const orderID = int64(712345678901234567)
	expectStoredResult(t, "int64", orderID)
	expectStoredResult(t, "int64 in a map", map[string]any{"order_id": orderID})
	expectStoredResult(t, "int64 in a nested slice", []any{map[string]any{"a/b~": []any{-orderID}}})
	expectStoredResult(t, "uint64 in an interface", any(uint64(1<<64-1)))
	expectStoredResult(t, "bytes in an interface", any([]byte{0x89, 'P', 0xff}))
	expectStoredResult(t, "nil slice and map", struct {
		List  []int
		Index map[string]int
	}{})
	expectStoredResult(t, "duration", 1500*time.Millisecond)
	expectStoredResult(t, "time", time.Date(2026, 11, 2, 10, 0, 1, 5, time.UTC))
	expectStoredResult(t, "495 KiB of HTML", strings.Repeat("<td>42</td>", 45<<10))
	expectStoredResult(t, "800 KiB of bytes", make([]byte, 800<<10))
	expectStoredResult(t, "8 MiB of bytes", make([]byte, 8<<20))
}

// expectRejectedResult checks that Step returns an error with its name for a result that JSON would change.
func expectRejectedResult[T any](t *testing.T, name string, value T, expectedRunCount int) {
	t.Run(name, func(t *testing.T) {
		runInTurn(t, acp.Limits{}, func(ctx context.Context, turn *acp.Turn) {
			runCount := 0
			_, err := acp.Step(ctx, turn, "charge", func(context.Context, string) (T, error) {
				runCount++
				return value, nil
			})
			assert.ErrorContains(t, err, "charge")
			assert.Equal(t, expectedRunCount, runCount)
		})
	})
}

func TestStepRejectsLossyResult(t *testing.T) {
	type receipt struct{ cents int }
	expectRejectedResult(t, "no exported field", receipt{180}, 0)
	expectRejectedResult(t, "no exported field, nested", map[string][]*receipt{"a": {{180}}}, 0)
	expectRejectedResult(t, "channel", make(chan int), 0)
	expectRejectedResult(t, "no exported field, in an interface", any(receipt{180}), 1)
	expectRejectedResult(t, "error value", any(errors.New("declined")), 1)
	expectRejectedResult(t, "invalid UTF-8", "caf\xe9", 1)
	expectRejectedResult(t, "invalid UTF-8 in a map key", map[string]int{"caf\xe9": 1}, 1)
}

func TestStepResultLimitIsTheBodyLimit(t *testing.T) {
	runInTurn(t, acp.Limits{Body: 1000}, func(ctx context.Context, turn *acp.Turn) {
		render := func(name string, size int) error {
			_, err := acp.Step(ctx, turn, name, func(context.Context, string) (string, error) { return strings.Repeat("<", size), nil })
			return err
		}
		assert.NoError(t, render("small", 990))
		err := render("large", 1001)
		assert.ErrorIs(t, err, acp.ErrTooLarge)
		assert.ErrorContains(t, err, "large")
		assert.ErrorContains(t, err, "1000")
	})
}
