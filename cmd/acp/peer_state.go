package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp/internal/secretfile"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
)

// peerAPIToken is the file with the token that all of a user's nodes ask for.
const peerAPIToken = "api.token"

func peerTokenCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "token",
		Short:   "Print the token of the nodes' HTTP API",
		Example: `  curl -H "Authorization: Bearer $(acp peer token)" http://127.0.0.1:7901/status`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			token, err := loadPeerSecret(peerAPIToken)
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), token)
			}
			return err
		},
	}
}

// getPeerPath returns the path of a file among the nodes' state.
func getPeerPath(name string) (string, error) {
	dir, err := getHomePath("peer")
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	return filepath.Join(dir, name), err
}

// getPeerStateName starts the names of the files that belong to a key.
func getPeerStateName(key *identity.Key) string {
	return strings.TrimPrefix(identity.DID(key.Public()), "did:key:")
}

// loadPeerSecret returns the token in a file, which it makes on first use.
func loadPeerSecret(name string) (string, error) {
	path, err := getPeerPath(name)
	if err != nil {
		return "", err
	}
	token, err := secretfile.ReadOrCreate(path, func() []byte { return []byte(transport.NewToken()) })
	if err == nil && len(token) < 16 {
		err = fmt.Errorf("%s holds no token of 16 characters or more; delete it to get a new one", path)
	}
	return string(token), err
}
