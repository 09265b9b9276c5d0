package stepjson

import (
	"math"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func requireRoundTrip[T any](t *testing.T, expected T) {
	t.Helper()
	require.NoError(t, CheckType(reflect.TypeFor[T]()))
	result, err := Encode(&expected)
	require.NoError(t, err)
	var actual T
	require.NoError(t, result.Decode(&actual))
	require.Equal(t, expected, actual)
}

func TestValuesRoundTrip(t *testing.T) {
	type order struct {
		ID      int64 `json:",string"`
		Timeout time.Duration
		Created time.Time
		Counts  map[int64][]byte
		Extra   any
		cache   string `json:"-"` //nolint:unused // the tag declares that it is not stored
	}
	requireRoundTrip(t, order{ID: math.MaxInt64, Timeout: time.Second, Created: time.Unix(9, 0).UTC(),
		Counts: map[int64][]byte{math.MaxInt64: {1}}, Extra: []any{[]byte{0xff}, "AQ==", 1e18}})
	requireRoundTrip(t, map[string]any{"a/b": int64(712345678901234567), "": uint64(math.MaxUint64), "n": map[string]any{"x": 1.5}})
	requireRoundTrip[any](t, []byte{1, 2})
	requireRoundTrip(t, struct{}{})
}

func TestLargeIntegerInsideAnInterfaceKeepsItsValue(t *testing.T) {
	var actual any
	result, err := Encode(new(any(struct{ IDs []int64 }{[]int64{1, math.MaxInt64}})))
	require.NoError(t, err)
	require.NoError(t, result.Decode(&actual))
	require.Equal(t, map[string]any{"IDs": []any{1.0, int64(math.MaxInt64)}}, actual)
}

func TestLossyValuesAreRefused(t *testing.T) {
	type receipt struct {
		ID    string
		cents int
	}
	for cause, value := range map[string]any{"receipt.cents": []receipt{{"r", 5}}, "UTF-8": "caf\xe9", "NaN": math.NaN()} {
		_, err := Encode(&value)
		require.ErrorContains(t, err, cause)
	}
	require.ErrorContains(t, CheckType(reflect.TypeFor[[]struct{ id int }]()), "no exported field")
	require.ErrorContains(t, CheckType(reflect.TypeFor[struct{ Done chan int }]()), "chan int")
	require.ErrorContains(t, CheckType(reflect.TypeFor[error]()), "interface")
}
