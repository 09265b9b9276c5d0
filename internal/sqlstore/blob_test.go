package sqlstore

import (
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// A slowReader yields a byte after each pause.
type slowReader struct {
	io.Reader
	delay time.Duration
}

func (d slowReader) Read(p []byte) (int, error) {
	time.Sleep(d.delay)
	return d.Reader.Read(p[:1])
}

func TestPiecesAreWholeUnlessTheSourceIsSlow(t *testing.T) {
	for delay, expected := range map[time.Duration]map[int64]string{
		0:           {3: "abcde", 8: "fghijklm", 16: "n"},
		time.Second: {3: "abc", 6: "de", 8: "fgh", 11: "ijk", 14: "lm", 16: "n"},
	} {
		synctest.Test(t, func(t *testing.T) {
			got := map[int64]string{}
			written, err := CopyPieces(t.Context(), slowReader{strings.NewReader("abcdefghijklmn"), delay}, 3, 8, func(piece []byte, at int64) error {
				got[at] = string(piece)
				return nil
			})
			require.NoError(t, err)
			require.EqualValues(t, 14, written)
			require.Equal(t, expected, got)
		})
	}
}
