package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/acp/acp/peer/transport"
)

func peerRelayCommand() *cobra.Command {
	var listen string
	var allow []string
	cmd := &cobra.Command{
		Use:   "relay",
		Short: "Connect peers that are behind NATs",
		Long: `Introduces guests to the hosts that were started with --relay, so that they can
punch through their NATs, and carries their traffic if they cannot. It cannot
read that traffic. Run it where both can reach it by UDP. It prints its address.`,
		Example: "  acp peer relay --listen :7800 --allow did:key:z6Mk...",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			hosts, err := parsePeerKeys(allow)
			if err != nil {
				return usagef("%w", err)
			}
			relay, err := transport.ListenRelay(listen, &transport.RelayOptions{Hosts: hosts})
			if err != nil {
				return err
			}
			fmt.Fprintln(cmd.OutOrStdout(), relay.Addr())
			<-cmd.Context().Done()
			return relay.Close()
		},
	}
	cmd.Flags().StringVar(&listen, "listen", "127.0.0.1:7800", "listen on the UDP address `HOST:PORT`")
	cmd.Flags().StringArrayVar(&allow, "allow", nil, "serve only the host with this `DID` (repeatable; default any host)")
	return cmd
}
