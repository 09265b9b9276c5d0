package main

import "strings"

// libraryAdvice pairs each phrase in which the library names its Go API with what that means to a user of the command.
var libraryAdvice = []string{
	"the client has no identity: give the binding a certificate, or set ClientOptions.Prover", "a proxy there ends TLS, so the certificate of --svid does not reach the server; connect to the server itself, or leave out --svid",
	"no key is known to check its proof (Signatures.Keys)", "no key is known to check its proof (give it with --signer SPIFFE-ID=DID)",
	"Signatures.Keys failed", "the author's key is unknown (give it with --signer SPIFFE-ID=DID)",
	"this one has no Signatures.Signer", "this command has no --sign",
	"call Client.Resume if it is this user's", "give the --token-file that it was begun with",
	"apply spiffe.Trust to its tls.Config", "give one with --bundle DOMAIN=FILE",
	"oidc: Issuer.URL", "--oidc-issuer",
	"acphttp: each of Options.Origins", "each --origin",
	"has set ServerOptions.OnTurnClosed, and this one has not", "reports closed turns, and this one does not",
	" (ServerOptions.IdentityKey)", "",
	" (ServerOptions.VerifyToken)", "",
	" (Limits.DialogStateBytes)", "",
	"Limits.DialogStateBytes is", "the limit is",
	"Limits.Body is", "the limit is",
}

var adviceReplacer = strings.NewReplacer(libraryAdvice...)
