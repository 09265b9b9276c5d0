package identity

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// maxDepth is how deeply signed JSON may nest.
const maxDepth = 200

// Canonical returns the form of a JSON text that is signed: what Python's
// json.dumps writes with sorted keys, no spaces and no ASCII escaping. That is
// not RFC 8785. Repeated keys, invalid Unicode and numbers that overflow a
// float64 are refused.
func Canonical(text []byte) ([]byte, error) {
	v, err := parse(text)
	if err != nil {
		return nil, err
	}
	return v.append(nil), nil
}

// A value is parsed JSON that knows its canonical form.
type value struct {
	name    string // if it is a member of an object
	kind    jsontext.Kind
	text    string   // a string's contents, or the canonical text of another scalar
	members []*value // of an array, or of an object in the order of their names
}

func parse(text []byte) (*value, error) {
	dec := jsontext.NewDecoder(bytes.NewBuffer(text))
	v, err := parseValue(dec)
	if err == nil && len(bytes.Trim(text[dec.InputOffset():], " \t\r\n")) > 0 {
		return nil, fmt.Errorf("text follows the JSON value at offset %d", dec.InputOffset())
	}
	return v, err
}

func parseValue(dec *jsontext.Decoder) (*value, error) {
	token, err := dec.ReadToken()
	if err != nil {
		return nil, err
	}
	v := &value{kind: token.Kind()}
	if v.kind != '{' && v.kind != '[' {
		if v.text = token.String(); v.kind == '0' {
			v.text, err = canonicalNumber(v.text)
		}
		return v, err
	}
	if dec.StackDepth() > maxDepth {
		return nil, fmt.Errorf("JSON is nested more than %d deep", maxDepth)
	}
	for dec.PeekKind() != '}' && dec.PeekKind() != ']' {
		var name string
		if v.kind == '{' {
			if token, err = dec.ReadToken(); err != nil {
				return nil, err
			}
			name = token.String()
		}
		member, err := parseValue(dec)
		if err != nil {
			return nil, err
		}
		member.name = name
		v.members = append(v.members, member)
	}
	if v.kind == '{' {
		slices.SortFunc(v.members, byName)
	}
	_, err = dec.ReadToken()
	return v, err
}

func byName(a, b *value) int { return strings.Compare(a.name, b.name) }

// canonicalNumber spells a number as Python does an int or a float.
func canonicalNumber(s string) (string, error) {
	if s == "-0" {
		return "0", nil
	}
	if !strings.ContainsAny(s, ".eE") {
		return s, nil
	}
	f, err := strconv.ParseFloat(s, 64)
	if err != nil {
		return "", fmt.Errorf("the number %.40s is out of range", s)
	}
	if size := math.Abs(f); size != 0 && (size < 1e-4 || size >= 1e16) {
		return strconv.FormatFloat(f, 'e', -1, 64), nil
	}
	if s = strconv.FormatFloat(f, 'f', -1, 64); !strings.Contains(s, ".") {
		s += ".0"
	}
	return s, nil
}

func (v *value) append(b []byte) []byte {
	switch v.kind {
	case '"':
		b, _ = jsontext.AppendQuote(b, v.text) // parse let no invalid UTF-8 in
		return b
	case '{', '[':
		b = append(b, byte(v.kind))
		for i, m := range v.members {
			if i > 0 {
				b = append(b, ',')
			}
			if v.kind == '{' {
				b, _ = jsontext.AppendQuote(b, m.name)
				b = append(b, ':')
			}
			b = m.append(b)
		}
		if v.kind == '{' {
			return append(b, '}')
		}
		return append(b, ']')
	}
	return append(b, v.text...)
}

// The methods below treat a nil value, or one that is no object, as an empty object.

func (v *value) find(name string) (int, bool) {
	if v == nil || v.kind != '{' {
		return 0, false
	}
	return slices.BinarySearchFunc(v.members, &value{name: name}, byName)
}

func (v *value) get(name string) *value {
	if i, ok := v.find(name); ok && v.members[i].kind != 'n' {
		return v.members[i]
	}
	return nil
}

func (v *value) getText(name string) string {
	if m := v.get(name); m != nil {
		return m.text
	}
	return ""
}

func (v *value) remove(name string) {
	if i, ok := v.find(name); ok {
		v.members = slices.Delete(v.members, i, i+1)
	}
}

func (v *value) set(name string, m *value) {
	v.remove(name)
	i, _ := v.find(name)
	m.name = name
	v.members = slices.Insert(v.members, i, m)
}

func (v *value) setText(name, text string) { v.set(name, &value{kind: '"', text: text}) }
