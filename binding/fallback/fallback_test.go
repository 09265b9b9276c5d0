package fallback_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/fallback"
)

// A fake is a binding that is its own connection.
type fake struct {
	acp.Conn
	takes           time.Duration
	err             error
	ignoresContext  bool // connects even if its context ends
	dialled, closed bool
}

func (f *fake) Dial(ctx context.Context, _ acp.Address) (acp.Conn, error) {
	f.dialled = true
	if f.ignoresContext {
		ctx = context.WithoutCancel(ctx)
	}
	select {
	case <-time.After(f.takes):
		return f, f.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (f *fake) Close() error {
	f.closed = true
	return nil
}

func TestOrder(t *testing.T) {
	const ms = time.Millisecond
	refused, broken := errors.New("refused"), errors.New("broken")
	for name, c := range map[string]struct {
		first, second fake
		took          time.Duration
		winner        int
		errs          []error
		secondUnused  bool
	}{
		"the first is quick":      {first: fake{takes: 100 * ms}, took: 100 * ms, winner: 0, secondUnused: true},
		"the first is silent":     {first: fake{takes: time.Hour}, second: fake{takes: 10 * ms}, took: 310 * ms, winner: 1},
		"the first fails":         {first: fake{takes: ms, err: refused}, second: fake{takes: ms}, took: 2 * ms, winner: 1},
		"the first is only slow":  {first: fake{takes: time.Second}, second: fake{err: refused}, took: time.Second, winner: 0},
		"the loser connects late": {first: fake{takes: time.Second, ignoresContext: true}, took: 300 * ms, winner: 1},
		"both fail":               {first: fake{err: refused}, second: fake{err: broken}, errs: []error{refused, broken}},
		"both are silent":         {first: fake{takes: time.Hour}, second: fake{takes: time.Hour}, took: time.Minute, errs: []error{context.DeadlineExceeded}},
		"an impostor":             {first: fake{err: acp.ErrIdentity}, errs: []error{acp.ErrIdentity}, secondUnused: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				start := time.Now()
				conn, err := fallback.New(&c.first, &c.second).Dial(ctx, acp.Address{})
				assert.Equal(t, c.took, time.Since(start))
				for _, expected := range c.errs {
					assert.ErrorIs(t, err, expected)
				}
				if c.errs == nil {
					require.NoError(t, err)
					assert.Same(t, []*fake{&c.first, &c.second}[c.winner], conn)
				}
				time.Sleep(time.Minute)
				synctest.Wait()
				assert.Equal(t, c.secondUnused, !c.second.dialled)
				assert.Equal(t, c.first.ignoresContext, c.first.closed)
				assert.False(t, c.second.closed)
			})
		})
	}
}
