// Package pemfile reads keys and certificates as people save and paste them.
package pemfile

import (
	"bytes"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the size of the largest file. All the Web's roots together are a twentieth of it.
const MaxSize = 4 << 20

// Read returns the content of a file of at most [MaxSize].
func Read(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, MaxSize+1))
	if len(data) > MaxSize {
		return nil, fmt.Errorf("%s is larger than %d MiB, so it is no key or certificate file", path, MaxSize>>20)
	}
	return data, err
}

// Text returns data as UTF-8 without a byte order mark.
func Text(data []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	return text, err
}

// Decode returns the PEM blocks of data, of which there is at least one. Line ends, indentation and
// text around the blocks do not matter. A damaged block is an error, and no error quotes the data.
func Decode(data []byte) ([]*pem.Block, error) {
	text, err := Text(data)
	if err != nil {
		return nil, err
	}
	var clean []byte
	for line := range bytes.FieldsFuncSeq(text, func(r rune) bool { return r == '\r' || r == '\n' || r == '\ufeff' }) {
		clean = append(append(clean, bytes.TrimSpace(line)...), '\n')
	}
	var blocks []*pem.Block
	for block, rest := pem.Decode(clean); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	switch marked := max(bytes.Count(clean, []byte("-----BEGIN")), bytes.Count(clean, []byte("-----END"))); {
	case marked == 0:
		return nil, errors.New("it is not PEM: no line starts with -----BEGIN")
	case marked != len(blocks):
		return nil, errors.New("a PEM block is damaged or cut short")
	}
	return blocks, nil
}
