package peer

import "time"

const (
	maxPeers    = 256      // known at once; past it the longest absent is forgotten
	maxName     = 256      // bytes of a name or an id
	maxCard     = 64 << 10 // bytes
	maxParts    = 1024     // of a message or an artifact
	maxDepth    = 128      // nesting of the JSON in a part
	maxErrorLen = 4096     // bytes of a task's error

	// For each peer.
	maxOutbox      = 1024 // frames not yet acknowledged; past it a sender waits
	maxOutboxBytes = 8 << 20
	maxReceipts    = 16 * maxOutbox // queued for a peer; past it the peer is dropped
	maxOpenTasks   = 1000
	maxTaskBytes   = 32 << 20         // of all its tasks; past it finished ones are forgotten
	minCachedIDs   = 4096             // message ids remembered, however old
	maxCachedIDs   = 1 << 17          // message ids remembered, however young
	dedupWindow    = 30 * time.Second // a message ID may be reused after it

	// Events kept for readers to resume from, and also messages in the inbox.
	maxEvents     = 1 << 16
	maxEventBytes = 64 << 20

	// What a part, an event or an item of a task is charged beyond its contents.
	overhead = 128

	cardTimeout         = 10 * time.Second
	closeTimeout        = 2 * time.Second
	signatureRenewalAge = time.Minute // a queued frame is signed again after this long
)
