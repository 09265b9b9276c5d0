package sqlite

import (
	"errors"
	"fmt"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

const (
	applicationID = 0x41435053 // "ACPS"
	format        = int64(len(migrations))
)

// migrations[n] converts format n to format n+1. Format 0 is an empty database.
// Append to this list, and never change a migration that has been released. A commit does not check
// the format, so each migration renames the column of the head's version, which stops the processes that are running.
var migrations = [...]string{migration1, migration2}

// noKey marks a row of keys that is free.
const noKey = "x'00000000000000000000000000000000'"

// A dialog's latest records are its tail, in the row of its head, so that a usual write changes one
// row on one page. A tail that outgrows the page becomes a chunk, so a replay reads many records a row.
// State, tail, data and value are sealed with the dialog's key.
const migration1 = `
CREATE TABLE keys (n INTEGER PRIMARY KEY, key BLOB NOT NULL) STRICT;
CREATE INDEX free_keys ON keys (n) WHERE key = ` + noKey + `;

CREATE TABLE dialogs (
	n       INTEGER PRIMARY KEY, -- also its row of keys
	id      BLOB NOT NULL UNIQUE,
	owner   TEXT NOT NULL,
	version INTEGER NOT NULL,
	due     INTEGER NOT NULL,    -- Unix milliseconds, or 0
	size    INTEGER NOT NULL,
	state   BLOB NOT NULL,
	tail    BLOB NOT NULL
) STRICT;
CREATE INDEX dialogs_by_owner ON dialogs (owner, id);
CREATE INDEX dialogs_by_due ON dialogs (due, id) WHERE due != 0;

CREATE TABLE chunks (dialog INTEGER NOT NULL, last INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (dialog, last)) STRICT;
CREATE TABLE items (dialog INTEGER NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, UNIQUE (dialog, key)) STRICT;
CREATE TABLE owners (owner TEXT PRIMARY KEY, dialogs INTEGER NOT NULL, size INTEGER NOT NULL) STRICT, WITHOUT ROWID;

-- Purges that are committed but not finished. The id is NULL once the blobs are gone.
CREATE TABLE purges (n INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB) STRICT;
`

const migration2 = `
-- A process of the first release checks the format only when it starts. Without this name it can neither read nor write a head.
ALTER TABLE dialogs RENAME version TO head_version;

-- Rows of keys whose dialog is purged, and whose chunks and items are still being deleted.
CREATE TABLE purged_keys (n INTEGER PRIMARY KEY) STRICT;

-- The schema version at which each key was last known to be stored only once. VACUUM changes that version.
CREATE TABLE key_rewrite (schema_version INTEGER NOT NULL) STRICT;
INSERT INTO key_rewrite VALUES (-1);

CREATE TABLE index_keys (dialog INTEGER NOT NULL, name TEXT NOT NULL, rank INTEGER NOT NULL, id BLOB NOT NULL, PRIMARY KEY (dialog, name)) STRICT, WITHOUT ROWID;
INSERT INTO index_keys SELECT n, '` + acp.MigrationIndex + `', 1, id FROM dialogs;
CREATE INDEX index_keys_by_rank ON index_keys (name, rank, id);
`

// prepareSchema creates a store in an empty database, or migrates one to the current format. It changes no other database.
func prepareSchema(c *conn) error {
	found, err := inspectFormat(c)
	if err != nil {
		return err
	}
	var mode string
	if err := c.scanRow("PRAGMA journal_mode = WAL", nil, &mode); err != nil {
		return err
	}
	if mode != "wal" {
		return errors.New("its file system does not support SQLite's write-ahead log")
	}
	if found == format {
		// A process that was killed before its sync leaves a commit that counts from now on, and may be
		// acknowledged. A checkpoint syncs the log first; the rest of it may fail, as on a full disk.
		_ = c.execScript("PRAGMA wal_checkpoint(PASSIVE)")
		return nil
	}
	return c.transactWrite(func() error {
		found, err := inspectFormat(c) // another process may have come first
		for ; err == nil && found < format; found++ {
			err = c.execScript(fmt.Sprintf("%s; PRAGMA application_id = %d; PRAGMA user_version = %d", migrations[found], applicationID, found+1))
		}
		return err
	})
}

// inspectFormat returns the format of a store, and fails if it is newer than this program's or the database is not a store.
func inspectFormat(c *conn) (int64, error) {
	var application, found, tables int64
	err := c.scanRow("SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version", nil, &application, &found, &tables)
	switch {
	case err != nil:
		return 0, err
	case application == 0 && found == 0 && tables == 0:
		return 0, nil
	case application != applicationID || found < 1:
		return 0, errors.New("it is the database of another program, not a store of dialogs")
	case found > format:
		return 0, sqlstore.NewFormatError(found, format)
	}
	return found, nil
}
