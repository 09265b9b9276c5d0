package main

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/acp/acp"
)

// These rows show how far a goal is within reach on this machine.
func init() {
	workloads = append(workloads,
		workload{name: "ceiling-append-1", unit: "entries/s", ours: setup{server: bareSyncs}.appends(1), rival: jetStreamAppends(1), rivalName: jetSynced},
		workload{name: "ceiling-replay", unit: "entries/s", ours: bareReplay(100_000), rival: jetStreamReplay(100_000), rivalName: jetOrdered},
	)
}

// A syncingStore has no database: each commit is the cheapest sync there is, of one block that is overwritten.
type syncingStore struct {
	acp.Store
	file  *os.File
	block []byte
}

func bareSyncs(e *env) acp.Store {
	file := must(os.OpenFile(filepath.Join(e.tempDir(), "block"), os.O_WRONLY|os.O_CREATE|syscall.O_DSYNC, 0o600))
	e.closeAtEnd(file)
	return syncingStore{acp.NewMemoryStore(), file, generateText(4096)}
}

func (s syncingStore) Commit(ctx context.Context, writes []acp.Write) []error {
	must(s.file.WriteAt(s.block, 0))
	return s.Store.Commit(ctx, writes)
}

// bareReplay has no protocol and no dial: SQLite's records cross a raw stream, and are hashed in one piece and kept.
func bareReplay(n int) side {
	return func(e *env) func(*env) sample {
		n := scaleCount(n)
		server, id, tail := durable.withHistory(e, n)
		return func(e *env) sample {
			var kept [][]byte
			var sent, got int
			result := measureThroughput(n, ourSocket.transfer(e, func(stream io.Writer) {
				w := bufio.NewWriterSize(stream, 64<<10)
				for record, err := range server.store.Records(e.ctx, id, acp.Range{From: 1, To: tail.Seq}) {
					check(err)
					sent += must(w.Write(record.Data))
				}
				check(w.Flush())
			}, func(stream io.Reader) {
				for sum := sha256.New(); ; {
					block := make([]byte, 64<<10)
					n, err := io.ReadFull(stream, block)
					got += must(sum.Write(block[:n]))
					if kept = append(kept, block); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
						return
					}
					check(err)
				}
			}))
			if got != sent {
				panic("the raw stream was cut short")
			}
			return result
		}
	}
}
