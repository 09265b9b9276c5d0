package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
)

const (
	keyFile    = "identity.key"
	maxKeyFile = 1 << 20
)

func loadHomeKey() (*auth.Key, error) {
	path, err := getHomePath(keyFile)
	if err != nil {
		return nil, err
	}
	return auth.LoadOrCreate(path)
}

func idCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "id",
		Short: "Print this installation's identity",
		Long: `Prints this installation's identity, and makes its key on first use.
The identity is public: give it to those whose agents should allow you.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			key, err := loadHomeKey()
			if err == nil {
				_, err = fmt.Println(key.Identity())
			}
			return err
		},
	}
	cmd.AddCommand(&cobra.Command{
		Use:     "export FILE",
		Short:   "Write the private key to a new file (- is standard output), for a second device",
		Example: "  acp id export - | ssh laptop acp id import -",
		Args:    cobra.ExactArgs(1),
		RunE:    func(_ *cobra.Command, args []string) error { return exportKey(args[0]) },
	}, &cobra.Command{
		Use:   "import FILE",
		Short: "Take the identity in an exported key (- is standard input)",
		Args:  cobra.ExactArgs(1),
		RunE:  func(_ *cobra.Command, args []string) error { return importKey(args[0]) },
	}, &cobra.Command{
		Use:   "hashes",
		Short: "Print the certificateHashes by which a page accepts a server without --tls-cert, for at least 7 days",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			key, err := loadHomeKey()
			if err != nil {
				return err
			}
			for _, hash := range key.BrowserHashes() {
				if _, err := fmt.Printf("%x\n", hash); err != nil {
					return err
				}
			}
			return nil
		},
	}, rotateCommand())
	return cmd
}

func rotateCommand() *cobra.Command {
	var isForced bool
	cmd := &cobra.Command{
		Use:   "rotate",
		Short: "Replace a server's key, and keep its addresses and dialogs",
		Long: `Replaces this installation's key by a successor, and prints the new identity.
After a restart, its servers still answer at their old addresses and continue
their dialogs. As a client, it loses the dialogs that the old key began.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !isForced {
				if err := checkNoClientDialogs(cmd.Context()); err != nil {
					return err
				}
			}
			return rotateKey()
		},
	}
	cmd.Flags().BoolVar(&isForced, "force", false, "rotate although this installation has dialogs as a client")
	return cmd
}

func checkNoClientDialogs(ctx context.Context) error {
	store, err := openClientStore(new(tokenFile), false)
	if err != nil || store == nil {
		return err
	}
	defer store.Close()
	for info, err := range acp.Dialogs(ctx, store) {
		return cmp.Or(err, fmt.Errorf("this installation is the client of dialogs such as %s, which only its current key can continue; add --force to rotate anyway", info.ID))
	}
	return nil
}

func rotateKey() error {
	path, err := getHomePath(keyFile)
	if err != nil {
		return err
	}
	lock := flock.New(path + ".lock") // two successors of one key would not know of each other
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	key, err := auth.Load(path)
	if err != nil {
		return err
	}
	if key, err = key.Rotate(); err != nil {
		return err
	}
	os.Remove(path + ".new") // of a rotation that was interrupted
	if err := key.Save(path + ".new"); err != nil {
		return err
	}
	if err := os.Rename(path+".new", path); err != nil {
		return err
	}
	printNotice("restart the servers of this installation, and copy %s to those that share its identity", path)
	_, err = fmt.Println(key.Identity())
	return err
}

func exportKey(file string) error {
	key, err := loadHomeKey()
	if err != nil {
		return err
	}
	if file == "-" {
		_, err = os.Stdout.Write(key.PEM())
	} else if err = key.Save(file); err == nil {
		printNotice("whoever has %s can speak as you; delete it once it is imported", file)
	}
	return err
}

func importKey(file string) error {
	in, err := openInput(file)
	if err != nil {
		return err
	}
	defer in.Close()
	data, err := io.ReadAll(io.LimitReader(in, maxKeyFile))
	if err != nil {
		return err
	}
	key, err := auth.Parse(data)
	if err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	path, err := getHomePath(keyFile)
	if err != nil {
		return err
	}
	if err = key.Save(path); errors.Is(err, fs.ErrExist) {
		var old *auth.Key
		if old, err = auth.Load(path); err == nil && old.Identity() != key.Identity() {
			return fmt.Errorf("this installation is already %s, and its dialogs need that key; set ACP_HOME to another directory, or move %s away", old, path)
		}
	}
	if err == nil {
		_, err = fmt.Println(key.Identity())
	}
	return err
}
