// Package postgres keeps dialogs and their assets in PostgreSQL, so that any number of
// identical servers can share them.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// A Store is an [acp.Store], an [acp.BlobStore], an [acp.Indexer], an [acp.ChangeLister],
// an [acp.AddressedBus] and an [acp.HealthChecker].
//
// Each transaction takes one round trip. None waits for this process, so
// a process that is paused or disconnected holds no lock that another needs.
type Store struct {
	pool       *pgxpool.Pool
	searchPath string // the schema that Open found, quoted
	pooler     poolerMode
	clock      clock
	bus        bus

	purgeRequests  chan struct{}
	cancelledWaits atomic.Int64 // commits that the database stopped replicating synchronously
	diskFull       atomic.Bool  // a statement failed for lack of space, and no probe has succeeded since

	open       context.Context // ends at Close
	stop       context.CancelFunc
	background sync.WaitGroup
}

var (
	_ acp.Store         = (*Store)(nil)
	_ acp.BlobStore     = (*Store)(nil)
	_ acp.AddressedBus  = (*Store)(nil)
	_ acp.ChangeLister  = (*Store)(nil)
	_ acp.Indexer       = (*Store)(nil)
	_ acp.HealthChecker = (*Store)(nil)
)

// Open connects to the database at a postgres:// URL. It finds the store in the search path and migrates it to
// the current format, or creates one in the path's first schema. The URL may have the parameters of libpq and of
// [pgxpool.ParseConfig]; what it leaves out comes from the PG* variables and the password file.
// The store reconnects by itself, and no error shows the password.
func Open(ctx context.Context, url string) (*Store, error) {
	config, err := newPoolConfig(url)
	if err != nil {
		return nil, wrapError(err)
	}
	s := &Store{purgeRequests: make(chan struct{}, 1)}
	config.ConnConfig.OnNotice = s.countCancelledWait
	if err := s.initialize(ctx, config); err != nil {
		return nil, wrapError(err)
	}
	if s.pool, err = pgxpool.NewWithConfig(context.WithoutCancel(ctx), config); err != nil {
		return nil, wrapError(err)
	}
	s.open, s.stop = context.WithCancel(context.Background())
	if err := s.readClock(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.background.Go(s.syncClock)
	s.background.Go(s.sendNotices)
	s.background.Go(s.finishPurges)
	return s, nil
}

// initialize prepares the schema and the bus, and adapts config to a pooler.
// Its connection prepares no statement, so it works through every pooler.
func (s *Store) initialize(ctx context.Context, config *pgxpool.Config) error {
	connConfig := config.ConnConfig.Copy()
	connConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	conn, err := pgx.ConnectConfig(ctx, connConfig) // ConnectTimeout applies to each host
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	ctx, cancel := context.WithTimeout(ctx, sqlstore.Timeout)
	defer cancel()
	if s.pooler, err = detectPooler(ctx, conn); err != nil {
		return err
	}
	schema, err := prepareSchema(ctx, conn)
	if err != nil {
		return err
	}
	s.searchPath = pgx.Identifier{schema}.Sanitize()
	switch s.pooler {
	case transactionPooler:
		config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	case noPooler:
		config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, sessionSettings, s.searchPath)
			return err
		}
	}
	var secret []byte
	if err := conn.QueryRow(ctx, "SELECT key FROM "+s.searchPath+".acp_notice_key").Scan(&secret); err != nil {
		return err
	}
	return s.bus.initialize(secret, schema)
}

// Close ends subscriptions, waits for the calls that are using the database, and disconnects.
// Later calls fail with [acp.ErrClosed]. Close the client or server first.
func (s *Store) Close() error {
	s.stop()
	s.background.Wait()
	s.pool.Close()
	return nil
}

func wrapError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("postgres store: %w", err)
}
