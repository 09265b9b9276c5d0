package postgres

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"
)

// A poolerMode says what is between the store and the database.
type poolerMode int

const (
	noPooler poolerMode = iota
	sessionPooler
	transactionPooler // it shares backends between connections, so prepared statements and LISTEN do not work
)

func readBackendPID(ctx context.Context, conn *pgx.Conn) (pid uint32, err error) {
	err = conn.QueryRow(ctx, "SELECT pg_backend_pid()").Scan(&pid)
	return pid, err
}

// detectPooler finds the mode from the backends that serve two connections.
func detectPooler(ctx context.Context, conn *pgx.Conn) (poolerMode, error) {
	pid, err := readBackendPID(ctx, conn)
	if err != nil || pid == conn.PgConn().PID() { // a pooler makes up the process ID that it reports
		return noPooler, err
	}
	second, err := pgx.ConnectConfig(ctx, conn.Config())
	if err != nil {
		return noPooler, err
	}
	defer second.Close(ctx)
	// In session mode, each connection keeps a backend of its own.
	var pids []uint32
	for _, c := range slices.Repeat([]*pgx.Conn{second, second, conn, conn}, 3) {
		current, err := readBackendPID(ctx, c)
		if err != nil {
			return noPooler, err
		}
		if pids = append(pids, current); (c == conn) != (current == pid) || c == second && current != pids[0] {
			return transactionPooler, nil
		}
	}
	return sessionPooler, nil
}
