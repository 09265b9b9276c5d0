// Package reconnect holds the delay policy for reconnecting to a host or a relay.
package reconnect

import (
	"time"

	"github.com/cenkalti/backoff/v5"
)

// MaxDelay is the upper bound of a delay.
const MaxDelay = 10 * time.Second

// NewBackoff returns delays that double from 50-100 ms to 5-10 s, each drawn at random from its range.
func NewBackoff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval:     75 * time.Millisecond,
		MaxInterval:         MaxDelay * 3 / 4,
		Multiplier:          2,
		RandomizationFactor: 1.0 / 3,
	}
}
