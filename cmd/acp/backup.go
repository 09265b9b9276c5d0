package main

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
)

const (
	postgresDumpFile = "server.dump"
	assetsSuffix     = "-assets"
)

// backupPatterns match what a backup takes from the home, besides the server's store.
var backupPatterns = []string{keyFile, "*.token", "client*.db", acmeCacheDirectory, "peer"}

func backupCommand() *cobra.Command {
	var location storeLocation
	cmd := &cobra.Command{
		Use:   "backup [flags] DIRECTORY",
		Short: "Copy the key and the dialogs to a new directory",
		Long: `Copies this installation's key, tokens, dialogs and attachments to DIRECTORY, also
while they are in use. DIRECTORY must not exist, and appears only when it is complete.
To restore, use a copy of it as ACP_HOME.

A PostgreSQL store is written to DIRECTORY/server.dump by pg_dump, which must be
installed. To restore it, run pg_restore on an empty database.`,
		Example: `  acp backup "backup-$(date +%F)"`,
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return createBackup(cmd.Context(), location, filepath.Clean(args[0]))
		},
	}
	location.define(cmd)
	return cmd
}

func createBackup(ctx context.Context, location storeLocation, target string) error {
	if err := location.validate(); err != nil {
		return err
	}
	if _, err := os.Lstat(target); err == nil {
		return fmt.Errorf("%s exists; a backup needs a new directory", target)
	}
	home, err := getHomeDir()
	if err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(home, keyFile)); err != nil && location == "" {
		return fmt.Errorf("there is nothing to back up; check ACP_HOME: %w", err)
	} else if err != nil { // the store may be that of a server in Go
		printNotice("the backup has no key; check ACP_HOME: %v", err)
	}
	partial, err := os.MkdirTemp(filepath.Dir(target), filepath.Base(target)+".partial-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(partial)

	switch serverCopy := filepath.Join(partial, serverStoreFile); {
	case location.isPostgres():
		err = dumpPostgres(ctx, string(location), filepath.Join(partial, postgresDumpFile))
	case location != "":
		err = copyDatabase(ctx, string(location), serverCopy)
	default:
		err = copyState(ctx, filepath.Join(home, serverStoreFile), serverCopy)
	}
	for _, pattern := range backupPatterns {
		names, _ := fs.Glob(os.DirFS(home), pattern) // the patterns are valid
		for _, name := range names {
			if err == nil {
				err = copyState(ctx, filepath.Join(home, name), filepath.Join(partial, name))
			}
		}
	}
	if err != nil {
		return err
	}
	syncDirectory(partial)
	defer syncDirectory(filepath.Dir(target))
	return os.Rename(partial, target)
}

// copyState copies a file, a SQLite database or a directory. It skips one that is missing, as when its dialog has just been deleted.
func copyState(ctx context.Context, source, target string) error {
	info, err := os.Stat(source)
	switch extension := filepath.Ext(source); {
	case err != nil || ctx.Err() != nil:
	case info.IsDir():
		err = copyDirectory(ctx, source, target)
	case extension == ".db":
		return copyDatabase(ctx, source, target)
	case !strings.HasPrefix(extension, ".db-") && info.Mode().IsRegular(): // a database's copy includes its -wal
		err = copyFile(source, target)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return cmp.Or(err, context.Cause(ctx))
}

func copyDirectory(ctx context.Context, source, target string) error {
	entries, err := os.ReadDir(source)
	if err != nil {
		return err
	}
	err = os.Mkdir(target, 0o700)
	for _, entry := range entries {
		if err == nil && !strings.HasSuffix(entry.Name(), ".db"+assetsSuffix) { // copyDatabase copies those
			err = copyState(ctx, filepath.Join(source, entry.Name()), filepath.Join(target, entry.Name()))
		}
	}
	syncDirectory(target)
	return err
}

func copyFile(source, target string) error {
	in, err := os.Open(source)
	if err != nil {
		return err
	}
	defer in.Close()
	return writeNewFile(target, func(out *os.File) error {
		_, err := io.Copy(out, in)
		return err
	})
}

// writeNewFile creates a private file, and syncs it after write.
func writeNewFile(path string, write func(*os.File) error) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(write(file), file.Sync(), file.Close())
}

func syncDirectory(path string) {
	if directory, err := os.Open(path); err == nil {
		_ = directory.Sync() // Windows cannot sync a directory
		directory.Close()
	}
}

// copyDatabase copies a snapshot of a SQLite store, and then its assets, so that the copy has each that it refers to.
// It does not open the store as one: that would migrate it, and a backup comes before an upgrade.
func copyDatabase(ctx context.Context, source, target string) error {
	source, err := filepath.Abs(source)
	if err == nil {
		source, err = filepath.EvalSymlinks(source)
	}
	if err != nil {
		return err
	}
	uri := url.URL{Scheme: "file", Path: "/" + strings.TrimPrefix(filepath.ToSlash(source), "/"), RawQuery: "mode=rw&_pragma=busy_timeout(10000)"}
	db, err := sql.Open("sqlite", uri.String())
	if err != nil {
		return err
	}
	defer db.Close()
	if target, err = filepath.Abs(target); err != nil {
		return err
	}
	if err := writeNewFile(target, func(*os.File) error {
		_, err := db.ExecContext(ctx, "VACUUM INTO ?", target)
		return err
	}); err != nil {
		return fmt.Errorf("copying %s: %w", source, err)
	}
	return copyState(ctx, source+assetsSuffix, target+assetsSuffix)
}

// dumpPostgres runs pg_dump on the schemas in the URL's search_path, or else on the whole database.
func dumpPostgres(ctx context.Context, location, target string) error {
	u, err := url.Parse(location)
	if err != nil {
		return usagef("--store is not a valid URL") // err quotes the password
	}
	cmd, query := exec.CommandContext(ctx, "pg_dump", "--format=custom", "--no-password"), u.Query()
	if query.Has("sslpassword") {
		return usagef("--store has sslpassword, which pg_dump's command line would show to other users: put it in a connection service file")
	}
	cmd.Env, cmd.Stderr = os.Environ(), os.Stderr
	userPassword, _ := u.User.Password()
	if password := cmp.Or(query.Get("password"), userPassword); password != "" {
		cmd.Env = append(cmd.Env, "PGPASSWORD="+password) // other users can read a command line
	}
	if u.User != nil {
		u.User = url.User(u.User.Username())
	}
	searchPath := query.Get("search_path")
	for schema := range strings.SplitSeq(searchPath, ",") {
		// pg_dump does not expand $user, so with that it gets the whole database.
		if schema = strings.TrimSpace(schema); schema != "" && !strings.Contains(searchPath, "$user") {
			cmd.Args = append(cmd.Args, "--schema="+schema)
		}
	}
	for name := range query {
		// libpq refuses the parameters that only pgx has.
		if name == "password" || name == "search_path" || name == "default_query_exec_mode" || strings.HasPrefix(name, "pool_") || strings.HasSuffix(name, "_cache_capacity") {
			query.Del(name)
		}
	}
	u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	cmd.Args = append(cmd.Args, "--dbname="+u.String())
	if err := writeNewFile(target, func(out *os.File) error {
		cmd.Stdout = out
		return cmd.Run()
	}); err != nil {
		return fmt.Errorf("pg_dump: %w", err)
	}
	return nil
}
