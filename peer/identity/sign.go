package identity

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"strconv"
	"time"
)

// Window is how far the time in a signed frame may be from the receiver's clock.
const Window = 300 * time.Second

const (
	scheme   = "ed25519"
	schemeCA = "ed25519+ca"
)

// Reasons why signed JSON is refused.
var (
	ErrSignature = errors.New("invalid signature")
	ErrStale     = errors.New("signed outside the 300 s window: a replay, or a wrong clock")
)

// SignFrame returns the JSON object frame with an identity member that signs the rest.
func (k *Key) SignFrame(frame []byte) ([]byte, error) {
	v, err := parseObject(frame)
	if err != nil {
		return nil, err
	}
	v.remove("identity")
	block := k.block()
	block.setText("did", k.did)
	block.setText("sig", k.sign(v))
	v.set("identity", block)
	return v.append(nil), nil
}

// VerifyFrame checks that key signed frame, within [Window] of now, and returns
// the time at which it did. The frame's own claim to a key counts for nothing.
// To refuse every replay, also refuse a message_id seen within the window.
func VerifyFrame(frame []byte, key ed25519.PublicKey, now time.Time) (time.Time, error) {
	v, err := parseObject(frame)
	if err != nil {
		return time.Time{}, fmt.Errorf("%w: %w", ErrSignature, err)
	}
	sig := v.get("identity").getText("sig")
	v.remove("identity")
	if err := verify(key, v, sig); err != nil {
		return time.Time{}, err
	}
	signed, err := time.Parse(time.RFC3339Nano, v.getText("ts"))
	if err != nil {
		return time.Time{}, fmt.Errorf("%w: ts is not an RFC 3339 time", ErrStale)
	}
	return signed, checkWindow(signed, now)
}

// VerifyRequest checks the signature member that the body of an HTTP send may
// have. It covers message_id, parts and timestamp.
func VerifyRequest(body []byte, key ed25519.PublicKey, now time.Time) error {
	v, err := parseObject(body)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrSignature, err)
	}
	covered := &value{kind: '{'}
	for _, name := range []string{"message_id", "parts", "timestamp"} {
		if v.get(name) == nil {
			return fmt.Errorf("%w: a signed request needs %s", ErrSignature, name)
		}
		covered.set(name, v.get(name))
	}
	if err := verify(key, covered, v.get("signature").getText("value")); err != nil {
		return err
	}
	seconds, err := strconv.ParseInt(v.getText("timestamp"), 10, 40)
	if err != nil {
		return fmt.Errorf("%w: timestamp is not in whole seconds", ErrStale)
	}
	return checkWindow(time.Unix(seconds, 0), now)
}

// SignCard returns the JSON object card with the key in its identity member, signed.
func (k *Key) SignCard(card []byte) ([]byte, error) {
	v, err := parseObject(card)
	if err != nil {
		return nil, err
	}
	block := k.block()
	block.setText("did", "did:acp:"+encode(k.Public()))
	block.setText("did_acp", "did:acp:"+encode(k.Public()))
	block.setText("did_key", k.did)
	if k.cert != "" {
		block.setText("scheme", schemeCA)
		block.setText("ca_cert", k.cert)
	}
	v.set("identity", block)
	block.setText("card_sig", k.sign(v))
	return v.append(nil), nil
}

// block returns the members that the identity of a frame and of a card share.
func (k *Key) block() *value {
	v := &value{kind: '{'}
	v.setText("scheme", scheme)
	v.setText("public_key", encode(k.Public()))
	v.setText("pubkey_b64", encode(k.Public()))
	return v
}

func (k *Key) sign(v *value) string { return encode(ed25519.Sign(k.private, v.append(nil))) }

func verify(key ed25519.PublicKey, v *value, signature string) error {
	sig, ok := decode(signature, ed25519.SignatureSize)
	switch {
	case len(key) != ed25519.PublicKeySize:
		return fmt.Errorf("%w: the peer's card has no key", ErrSignature)
	case signature == "":
		return fmt.Errorf("%w: there is none, though the peer has a key", ErrSignature)
	case !ok || !ed25519.Verify(key, v.append(nil), sig):
		return fmt.Errorf("%w: %s did not sign this", ErrSignature, DID(key))
	}
	return nil
}

func checkWindow(signed, now time.Time) error {
	if off := now.Sub(signed); off.Abs() > Window {
		return fmt.Errorf("%w (off by %v)", ErrStale, off.Round(time.Second))
	}
	return nil
}

func parseObject(text []byte) (*value, error) {
	v, err := parse(text)
	if err == nil && v.kind != '{' {
		return nil, errors.New("not a JSON object")
	}
	return v, err
}
