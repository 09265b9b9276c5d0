package postgres

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/acp/acp/internal/sqlstore"
)

var (
	//go:embed migrations/1.sql
	migration1 string
	//go:embed migrations/2.sql
	migration2 string

	// migrations[n] converts format n to format n+1. Format 0 is a schema without a store.
	// Append to this list, and never change a migration that has been released.
	migrations = [...]string{migration1, migration2}
)

const format = len(migrations)

// findSchema returns the first schema in the search path that has a store, or else the schema for a new one.
func findSchema(ctx context.Context, conn *pgx.Conn) (schema string, exists bool, err error) {
	var first, user, found string
	err = conn.QueryRow(ctx, `SELECT coalesce(current_schema(), ''), current_user, coalesce((
		SELECT schemaname FROM pg_tables WHERE tablename = 'acp_format' AND schemaname = ANY (current_schemas(false))
		ORDER BY array_position(current_schemas(false), schemaname) LIMIT 1), '')`).Scan(&first, &user, &found)
	switch {
	case err != nil:
		return "", false, err
	case first == "":
		return "", false, fmt.Errorf("search_path names no schema that exists and that role %q may use", user)
	case found == "":
		return first, false, nil
	case found != first && first != user: // the default search_path starts with "$user" as soon as that schema exists
		return "", false, fmt.Errorf("search_path starts with schema %q, which has no store, and includes schema %q, which has one: name only one of them", first, found)
	}
	return found, true, nil
}

// readFormat returns the format of the store in a schema, and fails if it is newer than this program's.
func readFormat(ctx context.Context, conn *pgx.Conn, schema string) (found int, err error) {
	err = conn.QueryRow(ctx, "SELECT version FROM "+pgx.Identifier{schema, "acp_format"}.Sanitize()).Scan(&found)
	if errors.Is(err, pgx.ErrNoRows) {
		return 0, fmt.Errorf("row-level security hides the store in schema %q: connect as the owner of its tables, or as a member of that role", schema)
	}
	if err == nil && found > format {
		err = sqlstore.NewFormatError(int64(found), int64(format))
	}
	return found, err
}

// prepareSchema finds or creates the store, migrates it to the current format, and returns its schema.
func prepareSchema(ctx context.Context, conn *pgx.Conn) (string, error) {
	schema, exists, err := findSchema(ctx, conn)
	found := 0
	if exists {
		found, err = readFormat(ctx, conn, schema)
	}
	if err != nil || found == format {
		return schema, err
	}
	if _, err := conn.Exec(ctx, buildMigrationScript(schema)); err != nil {
		return "", fmt.Errorf("migrating schema %q from format %d to %d: %w", schema, found, format, err)
	}
	_, err = readFormat(ctx, conn, schema)
	return schema, err
}

// buildMigrationScript returns statements that apply the missing migrations. Sent as one message, they are one
// transaction, and the advisory lock serializes replicas that start together. They run as the owner of
// the existing tables, so that all tables have one owner.
func buildMigrationScript(schema string) string {
	var script strings.Builder
	fmt.Fprintf(&script, `SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
		SET LOCAL search_path = %s; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = %d;
		SELECT pg_advisory_xact_lock(x'41435053'::int, hashtext(current_schema()));
		DO $migrate$ DECLARE found_format integer := 0; BEGIN
		PERFORM set_config('role', tableowner, true) FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'acp_format';
		IF FOUND THEN found_format := (SELECT version FROM acp_format); END IF;
		`, pgx.Identifier{schema}.Sanitize(), migrationLockTimeout.Milliseconds())
	for from, migration := range migrations {
		fmt.Fprintf(&script, "IF found_format <= %d THEN\n%s\nUPDATE acp_format SET version = %d; END IF;\n", from, migration, from+1)
	}
	return script.String() + "END $migrate$"
}

// migrationLockTimeout bounds the wait for a table lock, during which other replicas' statements wait too.
const migrationLockTimeout = sqlstore.Timeout / 2
