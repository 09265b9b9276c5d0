//go:build js

package idb

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"syscall/js"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/web/internal/browser"
)

// migrations[n] converts a database from format n to format n+1. The format is IndexedDB's version number:
// before it rises every connection is told to close, and afterwards no older build can open the database.
var migrations = []func(upgrade js.Value){createTables, migrateToFormat2}

func createTables(upgrade js.Value) {
	db := upgrade.Get("db")
	table := db.Call("createObjectStore", heads, browser.Object{"keyPath": "id"})
	table.Call("createIndex", "owner", []any{"owner", "id"})
	table.Call("createIndex", "due", []any{"due", "id"}) // omits a head that has no due time
	for _, name := range []string{records, items, blobs, settings} {
		db.Call("createObjectStore", name)
	}
}

// databaseIDSetting names a random string that distinguishes a database from a later one with the same name.
const databaseIDSetting = "database-id"

// migrateToFormat2 begins format 2, whose heads may have fields that a build for format 1 would drop.
func migrateToFormat2(upgrade js.Value) {
	upgrade.Call("objectStore", settings).Call("put", rand.Text(), databaseIDSetting)
	table := upgrade.Get("db").Call("createObjectStore", indexKeys, browser.Object{"keyPath": []any{"id", "name"}})
	table.Call("createIndex", "rank", []any{"name", "rank", "id"})

	t := &transaction{Value: upgrade}
	t.then(t.table(heads).Call("getAllKeys"), func(ids js.Value) {
		for i := range ids.Length() {
			table.Call("put", browser.Object{"id": ids.Index(i), "name": acp.MigrationIndex, "rank": 1})
		}
		t.callbacks[0].Release()
	})
}

// openTimeout bounds an open request, which waits for every connection at an older format to close.
const openTimeout = 10 * time.Second

var (
	// ErrBlocked means that the database did not open in time.
	ErrBlocked = fmt.Errorf("no response in %v: an unresponsive tab may be blocking its upgrade, so close or reload the other tabs of this site", openTimeout)
	// ErrReplaced means that the database was deleted, or upgraded to a newer format.
	ErrReplaced = errors.New("reload the page")

	errDeleted = fmt.Errorf("the database was deleted: %w", ErrReplaced)
)

// A Store is an open database. Its fields need no lock, because WebAssembly switches goroutines only where they block.
type Store struct {
	name        string
	databaseID  string
	db          js.Value
	terminalErr error // unless nil, why the connection is not reopened
}

// Open opens the database with a name, and creates or upgrades it if necessary.
func Open(ctx context.Context, name string) (*Store, error) {
	s := &Store{name: name}
	var err error
	if s.db, s.databaseID, err = s.connect(ctx); err != nil {
		return nil, fmt.Errorf("acp: opening the IndexedDB database %q: %w", name, err)
	}
	return s, nil
}

// Close closes the database, once its transactions are done.
func (s *Store) Close() {
	s.terminalErr = acp.ErrClosed
	s.db.Call("close")
}

// reconnect replaces a closed connection. It never continues on another database than the one that
// Open found, because the client's key would not be stored there, and a deleted key must stay deleted.
func (s *Store) reconnect(ctx context.Context) error {
	if s.terminalErr != nil {
		return s.terminalErr
	}
	db, databaseID, err := s.connect(ctx)
	if errors.Is(err, ErrReplaced) {
		s.terminalErr = err
	}
	if err != nil {
		return err
	}
	if databaseID != s.databaseID {
		s.terminalErr = cmp.Or(s.terminalErr, errDeleted)
	}
	if s.terminalErr == nil {
		s.db, db = db, s.db
	}
	db.Call("close") // the unused one, which a concurrent call may have opened
	return s.terminalErr
}

// connect returns a new connection and the ID of its database.
func (s *Store) connect(ctx context.Context) (db js.Value, databaseID string, err error) {
	mayCreate := s.databaseID == ""
	if db, err = openConnection(ctx, s.name, mayCreate); err != nil {
		return db, "", err
	}
	if err = runTransaction(ctx, db, readOnly, []any{settings}, func(t *transaction) {
		t.then(t.table(settings).Call("get", databaseIDSetting), func(id js.Value) { databaseID = id.String() })
	}); err != nil {
		db.Call("close")
	}
	return db, databaseID, err
}

func openConnection(ctx context.Context, name string, mayCreate bool) (js.Value, error) {
	var request js.Value
	if err := browser.Try(func() { request = js.Global().Get("indexedDB").Call("open", name, len(migrations)) }); err != nil {
		return js.Undefined(), err
	}
	done := make(chan error, 1)
	var upgradeErr error
	var abandoned bool // a request cannot be cancelled
	var onEvent js.Func
	onEvent = js.FuncOf(func(_ js.Value, args []js.Value) any {
		switch event := args[0]; event.Get("type").String() {
		case "upgradeneeded":
			upgradeErr = migrate(request.Get("transaction"), event.Get("oldVersion").Int(), mayCreate)
			return nil
		case "success":
			db := request.Get("result")
			db.Set("onversionchange", db.Get("close").Call("bind", db)) // so that another tab can upgrade or delete it
			if abandoned {
				db.Call("close")
			}
			done <- nil
		default:
			done <- cmp.Or(upgradeErr, convertOpenError(request.Get("error")))
		}
		onEvent.Release()
		return nil
	})
	for _, event := range []string{"onupgradeneeded", "onsuccess", "onerror"} {
		request.Set(event, onEvent)
	}
	if err := waitForResult(ctx, done, openTimeout, ErrBlocked); err != nil {
		abandoned = true
		return js.Undefined(), err
	}
	return request.Get("result"), nil
}

// migrate applies the migrations after oldFormat in the upgrade transaction, or aborts it.
func migrate(upgrade js.Value, oldFormat int, mayCreate bool) error {
	err := errDeleted
	if oldFormat > 0 || mayCreate {
		err = browser.Try(func() {
			for _, apply := range migrations[oldFormat:] {
				apply(upgrade)
			}
		})
	}
	if err != nil {
		_ = browser.Try(func() { upgrade.Call("abort") }) // it may be aborted already
	}
	return err
}

func convertOpenError(thrown js.Value) error {
	if thrown.Get("name").String() == "VersionError" {
		return fmt.Errorf("a newer version of this package has upgraded the database (%w): %w", browser.Error(thrown), ErrReplaced)
	}
	return browser.Error(thrown)
}
