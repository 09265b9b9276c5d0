package sqlite

import (
	"bytes"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

var scale = flag.Int("scale", 0, "idle dialogs, and records of one more, that each benchmark's store starts with")

var record = make([]byte, 400)

// newTypicalWrite returns a write such as a server makes for one entry.
func newTypicalWrite(h *acp.Head) acp.Write {
	h.State, h.Due = record[:300], time.Now().Add(time.Hour)
	w := nextWrite(h, record)
	w.Head.Size = 0
	return w
}

func newHeads(n int) []acp.Head {
	heads := make([]acp.Head, n)
	for i := range heads {
		heads[i].ID = acp.NewADID()
	}
	return heads
}

func appendToAll(b testing.TB, s *Store, heads []acp.Head) {
	writes := make([]acp.Write, len(heads))
	for i := range heads {
		writes[i] = newTypicalWrite(&heads[i])
	}
	commit(b, s, writes...)
}

func BenchmarkStore(b *testing.B) {
	s, busy, idle := open(b, newTempPath(b)), newHeads(64), newHeads(1000)
	thousand := slices.Repeat([][]byte{record}, 1000)
	appendToAll(b, s, idle)
	for range *scale / 10_000 {
		appendToAll(b, s, newHeads(10_000))
		commit(b, s, nextWrite(&busy[0], slices.Repeat(thousand, 10)...))
	}
	for range 2000 {
		appendToAll(b, s, busy)
	}
	run := func(name string, each int, unit string, op func(*testing.B)) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				op(b)
			}
			b.ReportMetric(float64(b.N*each)/b.Elapsed().Seconds(), unit+"/s")
		})
	}
	read := func(r acp.Range) func(*testing.B) {
		return func(b *testing.B) {
			n := uint64(0)
			for _, err := range s.Records(b.Context(), busy[0].ID, r) {
				if n++; err != nil {
					b.Fatal(err)
				}
			}
			require.True(b, n == r.To-r.From+1)
		}
	}
	last := uint64(busy[0].Size)
	run("read-2000", 2000, "records", read(acp.Range{From: last - 1999, To: last}))
	run("read-1", 1, "records", read(acp.Range{From: last / 2, To: last / 2}))
	for _, n := range []int{1, 64} {
		run(fmt.Sprint("append-", n), n, "records", func(b *testing.B) { appendToAll(b, s, busy[:n]) })
	}
	run("create-64", 64, "dialogs", func(b *testing.B) { appendToAll(b, s, newHeads(64)) })
	run("lazy-1000", 1000, "records", func(b *testing.B) {
		w := nextWrite(&busy[1], thousand...)
		w.Lazy = true
		commit(b, s, w)
	})
	var ids []acp.ADID
	for _, h := range idle {
		ids = append(ids, h.ID)
	}
	for name, f := range map[string]acp.Filter{"list-1000": {IDs: ids}, "list-none-due": {DueBy: time.Now()}} {
		run(name, 1, "lists", func(b *testing.B) {
			for _, err := range s.List(b.Context(), f) {
				if err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	asset := make([]byte, 256<<20)
	run("blob", len(asset)/1e6, "MB", func(b *testing.B) {
		_, err := s.WriteBlob(b.Context(), busy[0].ID, "a", 0, bytes.NewReader(asset))
		require.NoError(b, err)
		require.NoError(b, s.RemoveBlob(b.Context(), busy[0].ID, "a"))
	})
}
