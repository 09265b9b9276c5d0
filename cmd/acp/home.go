package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/store/postgres"
	"github.com/acp/acp/store/sqlite"
)

// getHomeDir returns the directory with this installation's state, and makes it if need be.
func getHomeDir() (string, error) {
	dir := os.Getenv("ACP_HOME")
	if dir == "" {
		settings, err := os.UserConfigDir()
		if err != nil {
			return "", fmt.Errorf("%w; set ACP_HOME to a directory for keys and dialogs", err)
		}
		dir = filepath.Join(settings, "acp")
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", fmt.Errorf("ACP_HOME cannot be used: %w", err)
	}
	// An empty directory was made for us; one with other files keeps its mode. Our files are private either way.
	if files, err := os.ReadDir(dir); err == nil && len(files) == 0 {
		_ = os.Chmod(dir, 0o700)
	}
	return filepath.Abs(dir)
}

func getHomePath(name string) (string, error) {
	dir, err := getHomeDir()
	return filepath.Join(dir, name), err
}

// A role is one side of a dialog. Each has its own store.
type role string

const (
	clientRole role = "client"
	serverRole role = "server"
)

type closingStore interface {
	acp.Store
	io.Closer
}

const serverStoreFile = "server.db"

// A storeLocation is the flag that names the server's store. It may hold a password: never print it unless it is a path.
type storeLocation string

func (u *storeLocation) define(cmd *cobra.Command) {
	cmd.Flags().StringVar((*string)(u), "store", "", "the `LOCATION` of the server's dialogs: a postgres:// URL or a SQLite file (default: $ACP_HOME/"+serverStoreFile+")")
}

func (u storeLocation) isPostgres() bool {
	return strings.HasPrefix(string(u), "postgres://") || strings.HasPrefix(string(u), "postgresql://")
}

// connectionString matches a URL, a mistyped one, and libpq's keywords. As a path, it would give each replica a store of its own.
var connectionString = regexp.MustCompile(`^\w[\w+.-]+:|://|(^|\s)\w+=`)

func (u storeLocation) validate() error {
	if !u.isPostgres() && connectionString.MatchString(string(u)) {
		return usagef("--store takes a URL that starts with postgres://, or the path of a SQLite file")
	}
	return nil
}

// open opens the server's store. Unless create is set, a missing file is an error, or nil if it is the home's.
func (u storeLocation) open(ctx context.Context, create bool) (closingStore, error) {
	switch err := u.validate(); {
	case err != nil:
		return nil, err
	case u == "":
		return openHomeStore(serverStoreFile, create)
	case u.isPostgres():
		return postgres.Open(ctx, string(u))
	}
	if _, err := os.Stat(string(u)); err != nil && !create {
		return nil, fmt.Errorf("--store: %w", err)
	}
	return sqlite.Open(string(u))
}

// openExisting opens the server's store, and fails if there is none.
func (u storeLocation) openExisting(ctx context.Context) (closingStore, error) {
	store, err := u.open(ctx, false)
	if err == nil && store == nil {
		err = errors.New(`no server has used this installation; give the ACP_HOME or the --store that "acp serve" has`)
	}
	return store, err
}

// openClientStore opens the store of the token's account, or without a token the installation's own.
func openClientStore(token *tokenFile, create bool) (closingStore, error) {
	name, err := token.getStoreName()
	if err != nil {
		return nil, err
	}
	return openHomeStore(name, create)
}

func openHomeStore(name string, create bool) (closingStore, error) {
	path, err := getHomePath(name)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(path); !create && errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return sqlite.Open(path)
}

// each visits the stores that exist, the client's first, until visit is done or fails.
// With a token it omits the server's, which has the dialogs of other accounts.
func (u storeLocation) each(ctx context.Context, token *tokenFile, visit func(role, acp.Store) (done bool, err error)) error {
	for _, r := range []role{clientRole, serverRole} {
		var store closingStore
		var err error
		if r == clientRole {
			store, err = openClientStore(token, false)
		} else if token.path == "" {
			store, err = u.open(ctx, false)
		}
		if err != nil {
			return err
		}
		if store != nil {
			done, err := visit(r, store)
			if err = errors.Join(err, store.Close()); done || err != nil {
				return err
			}
		}
	}
	return nil
}

// findDialog looks for a dialog by either of its names: a client whose first INITIATE
// was lost keeps the first ADID, while the server and other devices know only the second.
func findDialog(ctx context.Context, r role, store acp.Store, id acp.ADID) (info acp.DialogInfo, found bool, err error) {
	if info, err = acp.Inspect(ctx, store, id); !errors.Is(err, acp.ErrNotFound) {
		return info, err == nil, err
	}
	if r == clientRole {
		for info, err := range acp.Dialogs(ctx, store) {
			if err == nil && info.ServerID == id {
				return info, true, nil
			}
		}
	}
	return acp.DialogInfo{}, false, nil
}

func errNotStored(id acp.ADID) error {
	return fmt.Errorf("there is no dialog %s here; \"acp ls\" lists those that are, and an account's with --token-file", id)
}

func parseADID(s string) (acp.ADID, error) {
	id, err := acp.ParseADID(strings.ToLower(strings.TrimSpace(s)))
	if err != nil {
		return id, usagef("%w", err)
	}
	return id, nil
}

// completeADID offers the stored dialogs to a shell.
func completeADID(cmd *cobra.Command, _ []string, typed string) (ids []cobra.Completion, _ cobra.ShellCompDirective) {
	token := new(tokenFile)
	if flag := cmd.Flags().Lookup(tokenFileFlag); flag != nil {
		token.path = flag.Value.String()
	}
	_ = storeLocation("").each(cmd.Context(), token, func(_ role, store acp.Store) (bool, error) { // a shell has no place for an error
		for info, err := range acp.Dialogs(cmd.Context(), store) {
			if err == nil && strings.HasPrefix(info.ID.String(), typed) {
				ids = append(ids, info.ID.String())
			}
		}
		return false, nil
	})
	return ids, cobra.ShellCompDirectiveNoFileComp
}

// openInput opens a file, or standard input for "-".
func openInput(name string) (io.ReadCloser, error) {
	if name == "-" {
		return io.NopCloser(os.Stdin), nil
	}
	return os.Open(name)
}
