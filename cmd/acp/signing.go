package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
)

// signing is the flags for signing and verifying entries.
type signing struct {
	sign, require bool
	signers       []string
}

func (s *signing) define(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&s.sign, "sign", false, "sign every entry with this installation's key")
	s.defineChecks(cmd)
}

func (s *signing) defineChecks(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&s.require, "require-signatures", false, "refuse entries that are not signed")
	cmd.Flags().StringArrayVar(&s.signers, "signer", nil, "the key that a workload signs with, as `SPIFFE-ID=DID`")
}

// checks returns Signatures that check every signature and make none.
func (s *signing) checks() (acp.Signatures, error) {
	signers := auth.Signers{}
	for _, pair := range s.signers {
		author, key, _ := strings.Cut(pair, "=")
		id, err := parseIdentity("--signer", author)
		if err != nil {
			return acp.Signatures{}, err
		}
		if _, err := auth.Keys(acp.Identity(key)); err != nil {
			return acp.Signatures{}, usagef("--signer takes SPIFFE-ID=DID, with the did:key that \"acp id\" prints for that workload")
		}
		signers[id] = append(signers[id], acp.Identity(key))
	}
	return acp.Signatures{Keys: signers.Keys, Require: s.require}, nil
}

// options returns the Signatures for a client or a server. The channel has proved who wrote an
// entry, so signatures are checked only on request: a peer that starts to sign locks nobody out.
func (s *signing) options(me self) (signatures acp.Signatures, err error) {
	if s.require || len(s.signers) > 0 {
		if me.identity != me.key.Identity() {
			s.signers = append(s.signers, string(me.identity+"="+me.key.Identity()))
		}
		signatures, err = s.checks()
	}
	// A side checks its own entries too, so one that requires signatures signs.
	if s.sign || s.require {
		signatures.Signer = me.key
	}
	return signatures, err
}
