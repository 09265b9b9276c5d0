package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"time"

	"github.com/acp/acp"
)

func (s setup) turns(dialogs, size int) side {
	return newStatelessSide(func(e *env) sample {
		dialogs, size := scaleTurnWorkload(dialogs, size)
		ds := s.serve(e, echo).dialogs(e, dialogs)
		input := acp.Content{ContentType: "text/plain", Body: generateText(size)}
		return measureRate(dialogs, func(i int) { expectEqual(must(ds[i].Ask(e.ctx, input)).Body, input.Body) })
	})
}

func (s setup) appends(dialogs int) side {
	return newStatelessSide(func(e *env) sample {
		ds := s.serve(e, echo).dialogs(e, dialogs)
		meta := acp.Content{ContentType: "text/plain", Body: generateText(bodySize), Meta: true}
		return measureRate(dialogs, func(i int) { must(ds[i].Append(e.ctx, meta)) })
	})
}

// withHistory returns a server that has one dialog, in which the agent has written n entries while the principal was away.
// They are written to memory and copied from there, a few to a write, since a sync for each would take minutes.
func (s setup) withHistory(e *env, n int) (server *testServer, id acp.ADID, tail acp.Position) {
	server = s.serve(e, echo)
	withEnv(func(scratch *env) {
		source := setup{signed: s.signed}.serve(scratch, echo)
		d := source.dialogs(scratch, 1)[0]
		check(d.Close())
		id = d.ID()
		output := acp.Content{ContentType: "text/plain", Body: generateText(bodySize)}
		runParallel(64, func(worker int) {
			for i := worker; i < n; i += 64 {
				must(source.srv.Dialog(id).Append(e.ctx, output))
			}
		})
		check(source.srv.Close())

		tail = must(acp.Inspect(e.ctx, source.store, id)).Tail
		w := acp.Write{Head: must(source.store.Load(e.ctx, id)), Lazy: true}
		for record, err := range source.store.Records(e.ctx, id, acp.Range{From: 1, To: tail.Seq}) {
			check(err)
			// The replay reads records that were committed one by one, as an agent's are.
			if w.Records = append(w.Records, record); n <= 100_000 || len(w.Records) == 1000 || record.Seq == tail.Seq {
				check(server.store.Commit(e.ctx, []acp.Write{w})[0])
				w.Expect, w.Records = w.Head.Version, nil
			}
		}
	})
	return server, id, tail
}

// replay times a new device from its first dial until its application has been handed every entry.
func (s setup) replay(n int) side {
	return func(e *env) func(*env) sample {
		n := scaleCount(n)
		server, id, tail := s.withHistory(e, n)
		expected := generateText(bodySize)
		return func(e *env) sample {
			client := server.newClient(e, server.client(e))
			return measureThroughput(n, func() {
				// Open lets the application read while entries still come, as the rival's does. It needs the replica that Resume makes.
				var resuming sync.WaitGroup
				defer resuming.Wait()
				resuming.Go(func() { must(client.Resume(e.ctx, server.address, id)) })
				d, err := client.Open(e.ctx, id)
				for ; errors.Is(err, acp.ErrNotFound); d, err = client.Open(e.ctx, id) {
					runtime.Gosched()
				}
				seen := 0
				for ev, err := range must(d, err).Events(e.ctx, 0) {
					check(err)
					entry, ok := ev.(acp.Entry)
					if ok && entry.Type == acp.Output {
						expectEqual(entry.Body, expected)
						seen++
					}
					if ok && entry.Position() == tail {
						break
					}
				}
				if seen != n {
					panic(fmt.Sprintf("replayed %d entries of %d", seen, n))
				}
			})
		}
	}
}

// resume reopens a dialog that has missed nothing, on a connection that is open. Suspending it again is not timed.
func (s setup) resume(n int) side {
	return func(e *env) func(*env) sample {
		server, id, _ := s.withHistory(e, scaleCount(n))
		client := server.newClient(e, server.client(e))
		check(must(client.Resume(e.ctx, server.address, id)).Close())
		return func(e *env) sample {
			var latencies []time.Duration
			measureRate(1, func(int) {
				start := time.Now()
				d := must(client.Resume(e.ctx, server.address, id))
				latencies = append(latencies, time.Since(start))
				check(d.Close())
				for d.State() == acp.Active { // or the next Resume would find it still attached
					runtime.Gosched()
				}
			})
			result := withLatencies(0, latencies)
			result.value = 1 / result.p50.Seconds()
			return result
		}
	}
}

const token = "tok "

// tokens times an answer until the application has seen all of it as progress. Only then does the agent return.
func (s setup) tokens(n int) side {
	return newStatelessSide(func(e *env) sample {
		n := scaleCount(n)
		seen := make(chan struct{})
		d := s.serve(e, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			w, one := t.Reply("text/plain"), []byte(token)
			for range n {
				must(w.Write(one))
			}
			<-seen
			return nil
		})).dialogs(e, 1)[0]
		expected := bytes.Repeat([]byte(token), n)
		result := measureRate(1, func(int) {
			w := &progressWriter{size: len(expected), full: seen}
			must(must(d.Send(e.ctx, acp.Text("go"))).Stream(e.ctx, w))
			expectEqual(w.data, expected)
		})
		result.value *= float64(n)
		return result
	})
}

type progressWriter struct {
	data []byte
	size int
	full chan<- struct{}
}

func (w *progressWriter) Write(p []byte) (int, error) {
	if w.data = append(w.data, p...); len(w.data) == w.size {
		w.full <- struct{}{}
	}
	return len(p), nil
}

// newFillerReader yields the same megabyte again and again.
func newFillerReader(size int) io.Reader {
	block := generateText(1 << 20)
	var parts []io.Reader
	for ; size > 0; size -= len(block) {
		parts = append(parts, bytes.NewReader(block[:min(size, len(block))]))
	}
	return io.MultiReader(parts...)
}

// upload times an asset from the moment that the client's store has it, until the server has verified and synced it.
func (s setup) upload(size int) side {
	return newStatelessSide(func(e *env) sample {
		size := scaleCount(size)
		d := s.serve(e, echo).dialogs(e, 1)[0]
		asset := must(d.Attach(e.ctx, newFillerReader(size), acp.Asset{}))
		start := time.Now()
		must(d.Append(e.ctx, acp.Content{Meta: true}.With(asset)))
		return sample{value: float64(size) / 1e6 / time.Since(start).Seconds()}
	})
}

// idle counts both ends and both stores.
func (s setup) idle(n int) side {
	const connections = 4
	return newStatelessSide(func(e *env) sample {
		server, each := s.serve(e, echo), scaleCount(n/connections)
		var dialogs [][]*acp.Dialog
		defer runtime.KeepAlive(&dialogs)
		return measureMemoryPerItem(each*connections, func() {
			for range connections {
				dialogs = append(dialogs, server.dialogs(e, each))
			}
		})
	})
}
