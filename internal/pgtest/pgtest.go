// Package pgtest gives tests and benchmarks a schema of their own in a PostgreSQL database.
package pgtest

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

// Variable names the environment variable that holds the URL of a database for tests.
const Variable = "ACP_TEST_POSTGRES"

// URL returns the URL of a new, empty schema, which is dropped when the test ends.
// If there is no database it skips the test, or under CI fails it.
func URL(t testing.TB) string {
	t.Helper()
	database := os.Getenv(Variable)
	if database == "" {
		SkipOrFail(t, Variable+" is not set")
	}
	url, drop, err := Schema(database)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, drop()) })
	return url
}

// SkipOrFail skips a test that lacks a prerequisite, or under CI fails it.
func SkipOrFail(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatal(reason)
	}
	t.Skip(reason)
}

// Schema creates a schema in a database, and returns its URL and the way to drop it.
// Connections through that URL have the schema's name as their application_name.
func Schema(database string) (url string, drop func() error, err error) {
	name, separator := "test_"+strings.ToLower(rand.Text()), "?"
	if strings.Contains(database, "?") {
		separator = "&"
	}
	drop = func() error { return Exec(database, "DROP SCHEMA "+name+" CASCADE") }
	return database + separator + "search_path=" + name + "&application_name=" + name, drop, Exec(database, "CREATE SCHEMA "+name)
}

// Exec runs statements on a connection of their own.
func Exec(url, sql string) error {
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, sql)
	return errors.Join(err, conn.Close(ctx))
}
