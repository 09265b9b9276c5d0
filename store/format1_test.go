// Package store_test checks both SQL stores against the first release.
package store_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/postgres"
	"github.com/acp/acp/store/sqlite"
)

type sqlStore interface {
	acp.Store
	acp.BlobStore
	io.Closer
}

// openStore opens a PostgreSQL URL or an SQLite path until the test ends.
func openStore(t *testing.T, location string) (store sqlStore) {
	var err error
	if strings.HasPrefix(location, "postgres") {
		store, err = postgres.Open(t.Context(), location)
	} else {
		store, err = sqlite.Open(location)
	}
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

// An offsetClockStore adds an offset to the clock of a store.
type offsetClockStore struct {
	sqlStore
	offset time.Duration
}

func (s offsetClockStore) Now() time.Time { return s.sqlStore.Now().Add(s.offset) }

func copySQLiteFixture(t *testing.T, role string) string {
	directory := t.TempDir()
	require.NoError(t, os.CopyFS(directory, os.DirFS("testdata/format1")))
	return filepath.Join(directory, role+".db")
}

func restorePostgresFixture(t *testing.T, role string) string {
	dump, err := os.ReadFile("testdata/format1/" + role + ".sql")
	require.NoError(t, err)
	url := pgtest.URL(t)
	require.NoError(t, pgtest.Exec(url, "SET check_function_bodies = off;"+string(dump)))
	return url
}

// readAssets returns the contents of an entry's assets, joined.
func readAssets(ctx context.Context, entry acp.Entry, open func(context.Context, acp.Asset) (io.ReadCloser, error)) (string, error) {
	parts, err := entry.Parts()
	if err != nil {
		return "", err
	}
	var contents strings.Builder
	for _, part := range parts {
		if part.Asset == nil {
			continue
		}
		reader, err := open(ctx, *part.Asset)
		if err != nil {
			return "", err
		}
		_, err = io.Copy(&contents, reader)
		if reader.Close(); err != nil {
			return "", err
		}
	}
	return contents.String(), nil
}

// respondAfterUpgrade repeats the fixture agent's step and keyed event, and replies with what it finds.
func respondAfterUpgrade(ctx context.Context, turn *acp.Turn) error {
	payment, err := acp.Step(ctx, turn, "pay", func(context.Context, string) (string, error) { return "paid now", nil })
	if err != nil {
		return err
	}
	if string(turn.Input.Body) == "open" {
		if _, err := turn.Append(ctx, acp.Content{ContentType: "text/plain", Body: []byte("receipt"), Key: "receipt"}); err != nil {
			return err
		}
	}
	assets, err := readAssets(ctx, turn.Input, turn.OpenAsset)
	fmt.Fprintf(turn.Reply("text/plain"), "%s|attempt %d|%s|%s|%s", payment, turn.Attempt, turn.Grant.Subject, turn.Grant.Scope, assets)
	return err
}

// TestFormat1DialogsContinue resumes dialogs that the first release stored. See testdata/format1/generate.go.
func TestFormat1DialogsContinue(t *testing.T) {
	grant := acp.Grant{Workload: acptest.Principal, Subject: "subject-1", Scope: "read pay"}
	for _, fixture := range []struct {
		name         string
		load         func(t *testing.T, role string) string
		id, tailHash string
		grant        acp.Grant
	}{
		{"SQLite", copySQLiteFixture, "f062e894-a6be-4c27-9f4a-236bdd5feb39", "sha256-Xpwbn5NRGm5pCIxDExio-f7csgBolzW45damal8wDpo", acp.Grant{}},
		{"SQLiteWithToken", copySQLiteFixture, "c17fac5f-3ec4-4728-8983-bdddae3a3240", "sha256-r88W8YB1BNFr3-Seaxx6STLolE-IxtWTsZAxX86Ds6E", grant},
		{"Postgres", restorePostgresFixture, "b2ba0dbd-5db3-40f7-81ad-7dbd51951e2d", "sha256-r8udnSS_FlfQAuVH7sneNnk5ldSBMRO_jJz8vvPgMRk", acp.Grant{}},
		{"PostgresWithToken", restorePostgresFixture, "66037aa2-ea4b-4f01-8716-f11983b009fa", "sha256-MJ-2_Vedcgv3Gfgw3mKt16CB4Fh2PQ2B2iI4rLu0jtg", grant},
	} {
		t.Run(fixture.name, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			id, err := acp.ParseADID(fixture.id)
			require.NoError(t, err)
			openFixture := func(role string) acp.Store {
				// One hour after the fixture was written, its leases have expired and its dialogs have not.
				store := offsetClockStore{openStore(t, fixture.load(t, role)), time.Until(time.Date(2020, 1, 1, 1, 0, 0, 0, time.UTC))}
				var wire bytes.Buffer
				require.NoError(t, acp.WriteTranscript(ctx, &wire, store, id))
				transcript, err := acp.VerifyTranscript(&wire, acp.Signatures{})
				require.NoError(t, err)
				assert.Equal(t, fixture.tailHash, transcript.Tail.Hash.String())
				info, err := acp.Inspect(ctx, store, id)
				require.NoError(t, err)
				assert.Equal(t, []uint64{7, 9}, info.Open)
				return store
			}
			serverOptions, clientOptions := acp.ServerOptions{Store: openFixture("server")}, acp.ClientOptions{Store: openFixture("client")}
			if fixture.grant.Subject != "" {
				serverOptions.VerifyToken = func(context.Context, string) (acp.Grant, error) { return fixture.grant, nil }
				clientOptions.Token = func(context.Context, acp.Address) (string, error) { return "token", nil }
			}
			started := acptest.Start(t, acp.AgentFunc(respondAfterUpgrade), &serverOptions)
			client, err := acp.NewClient(started.Network.Binding(acptest.Principal), &clientOptions)
			require.NoError(t, err)
			defer client.Close()
			dialog, err := client.Open(ctx, id)
			require.NoError(t, err)

			keyed, err := dialog.Ask(ctx, acp.Content{ContentType: "text/plain", Body: []byte("keyed"), Key: "k"})
			require.NoError(t, err)
			assert.EqualValues(t, 2, keyed.Seq, "the stored key deduplicates the input")

			var outputs []string
			for event, err := range dialog.Events(ctx, 9) {
				require.NoError(t, err)
				if entry, ok := event.(acp.Entry); ok && entry.Type != acp.Input {
					if outputs = append(outputs, string(entry.Body)); len(outputs) == 3 {
						break
					}
				}
			}
			grantText := fixture.grant.Subject + "|" + fixture.grant.Scope
			assert.Equal(t, []string{
				"paid before|attempt 2|" + grantText + "|",
				"paid now|attempt 1|" + grantText + "|",
				"paid now|attempt 1|" + grantText + "|the queued asset",
			}, outputs)

			for _, open := range []func(context.Context, acp.Asset) (io.ReadCloser, error){dialog.OpenAsset, started.Server.Dialog(id).OpenAsset} {
				var assets []string
				for entry, err := range dialog.History(ctx, acp.Range{From: 3, To: 4}) {
					require.NoError(t, err)
					contents, err := readAssets(ctx, entry, open)
					require.NoError(t, err)
					assets = append(assets, contents)
				}
				assert.Equal(t, []string{"the principal's asset", "the agent's asset"}, assets)
			}
		})
	}
}
