package main

import (
	"context"
	"os"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/postgres"
)

func init() {
	add := func(name string, ours side, rival side, goal float64) {
		workloads = append(workloads, workload{
			name: name, unit: "entries/s", ours: ours, rival: rival, rivalName: "plain batched inserts", goal: goal, requiredVariable: pgtest.Variable,
		})
	}
	add("postgres-turn-1x64", replicaTurns(1, 64), plainInserts(1, 64), 0.3)
	add("postgres-turn-2x64", replicaTurns(2, 64), plainInserts(2, 64), 0)
	add("postgres-turn-8x64", replicaTurns(8, 64), plainInserts(8, 64), 0)
	add("postgres-turn-1x1", replicaTurns(1, 1), plainInserts(1, 1), 0)
	add("postgres-turn-1x1024", replicaTurns(1, 1024), plainInserts(1, 1024), 0)
	add("postgres-append-1x64", setup{server: func(e *env) acp.Store { return postgresStore(e, newSchema(e)) }}.appends(64), plainInserts(1, 64), 0)
}

func newSchema(e *env) string {
	url, drop, err := pgtest.Schema(os.Getenv(pgtest.Variable))
	check(err)
	e.addCleanup(func() { check(drop()) })
	return url
}

func postgresStore(e *env, url string) *postgres.Store {
	store := must(postgres.Open(e.ctx, url))
	e.closeAtEnd(store)
	return store
}

// A noticeCounter counts the notices that a server receives.
type noticeCounter struct {
	*postgres.Store
	count *atomic.Int64
}

func (c noticeCounter) SubscribeAt(ctx context.Context, address uint64, handle func([]byte)) {
	c.Store.SubscribeAt(ctx, address, func(notice []byte) {
		c.count.Add(1)
		handle(notice)
	})
}

// replicaTurns runs servers that share nothing but a database, each with a client of its own. A turn is two entries.
func replicaTurns(replicas, dialogsEach int) side {
	return newStatelessSide(func(e *env) sample {
		url := newSchema(e)
		var noticeCount, turnCount atomic.Int64
		replica := setup{server: func(e *env) acp.Store { return noticeCounter{postgresStore(e, url), &noticeCount} }}
		var ds []*acp.Dialog
		for range replicas {
			ds = append(ds, replica.serve(e, echo).dialogs(e, dialogsEach)...)
		}
		input := acp.Content{ContentType: "text/plain", Body: generateText(bodySize)}
		result := measureRate(len(ds), func(i int) {
			expectEqual(must(ds[i].Ask(e.ctx, input)).Body, input.Body)
			turnCount.Add(1)
		})
		result.value *= 2
		result.details = map[string]float64{"notices received per turn": float64(noticeCount.Load()) / float64(turnCount.Load())}
		return result
	})
}

// plainInserts has a connection for each replica, on which one synced statement adds a row for each of its dialogs.
func plainInserts(replicas, dialogsEach int) side {
	return newStatelessSide(func(e *env) sample {
		url := newSchema(e)
		check(pgtest.Exec(url, "CREATE TABLE entries (dialog uuid, seq bigint, data bytea NOT NULL, PRIMARY KEY (dialog, seq))"))
		inserts := make([]func(), replicas)
		for i := range inserts {
			conn := must(pgx.Connect(e.ctx, url))
			e.addCleanup(func() { conn.Close(e.ctx) })
			ids, data, seq := make([][16]byte, dialogsEach), make([][]byte, dialogsEach), 0
			for j := range ids {
				ids[j], data[j] = acp.NewADID(), generateText(bodySize)
			}
			inserts[i] = func() {
				seq++
				must(conn.Exec(e.ctx, "INSERT INTO entries SELECT id, $2, data FROM unnest($1::uuid[], $3::bytea[]) AS u (id, data)", ids, seq, data))
			}
		}
		return sample{value: measureRate(replicas, func(i int) { inserts[i]() }).value * float64(dialogsEach)}
	})
}
