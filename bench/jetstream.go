package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// startJetStream runs a server with file storage in this process, as ours is, and connects to it over TLS.
func startJetStream(e *env, syncAlways bool) jetstream.JetStream {
	serverTLS, clientTLS := plainTLS()
	srv := must(server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, NoLog: true, NoSigs: true,
		TLSConfig: serverTLS, JetStream: true, StoreDir: e.tempDir(), SyncAlways: syncAlways,
	}))
	srv.Start()
	e.addCleanup(func() {
		srv.Shutdown()
		srv.WaitForShutdown()
	})
	if !srv.ReadyForConnections(time.Minute) {
		panic("the NATS server did not start")
	}
	conn := must(nats.Connect(srv.ClientURL(), nats.Secure(clientTLS)))
	e.addCleanup(conn.Close)
	return must(jetstream.New(conn))
}

func newStream(e *env, js jetstream.JetStream, name string) {
	must(js.CreateStream(e.ctx, jetstream.StreamConfig{Name: name, Subjects: []string{name + ".*"}, Storage: jetstream.FileStorage}))
}

// jetStreamAppends gives each worker a subject. A stream syncs one message at a time, so several
// streams do better than one. It tries eight, and one for each worker, and counts the faster.
func jetStreamAppends(workers int) side {
	return newStatelessSide(func(e *env) (best sample) {
		body := generateText(bodySize)
		for _, streams := range slices.Compact([]int{min(workers, 8), workers}) {
			withEnv(func(e *env) {
				js := startJetStream(e, true)
				subjects := make([]string, workers)
				for i := range subjects {
					name := fmt.Sprint("s", i%streams)
					if subjects[i] = fmt.Sprint(name, ".", i); i < streams {
						newStream(e, js, name)
					}
				}
				if s := measureRate(workers, func(i int) { must(js.Publish(e.ctx, subjects[i], body)) }); s.value > best.value {
					best = s
				}
			})
		}
		return best
	})
}

func jetStreamReplay(n int) side {
	return func(e *env) func(*env) sample {
		n, body := scaleCount(n), generateText(bodySize)
		js := startJetStream(e, false)
		newStream(e, js, "log")
		runParallel(n, func(int) { must(js.Publish(e.ctx, "log.a", body)) })
		return func(e *env) sample {
			return measureThroughput(n, func() {
				done, seen := make(chan struct{}), 0
				// The older API's consumer is pushed to, which is faster than any size of pull.
				consumer := must(must(js.Conn().JetStream()).Subscribe("", func(m *nats.Msg) {
					expectEqual(m.Data, body)
					if seen++; seen == n {
						close(done)
					}
				}, nats.BindStream("log"), nats.OrderedConsumer()))
				e.addCleanup(func() { check(consumer.Unsubscribe()) })
				<-done
			})
		}
	}
}
