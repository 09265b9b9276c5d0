// Package mimepart reads and writes multipart bodies, whose parts may refer to assets.
package mimepart

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/textproto"
	"strconv"
	"strings"
	"unicode"

	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/syntax"
)

const (
	// MixedType is the media type of the bodies that this package writes.
	MixedType = "multipart/mixed"

	maxParts     = 1000
	maxPartDepth = 8
	maxFileName  = 255
	maxExtension = 32

	fieldContentType = "Content-Type"
	fieldLocation    = "Content-Location"
	fieldAssetRef    = "Asset-Ref"
	fieldAssetSize   = "Asset-Size"
)

// A Part is a decoded body, or a reference to an asset.
type Part struct {
	ContentType string
	Body        []byte
	Reference   *Reference
}

// A Reference describes an asset.
type Reference struct {
	Ref                         [32]byte
	Size                        int64
	ContentType, Name, Location string
}

// AddReferences returns a multipart/mixed body with content and references, and its boundary.
// If content is such a body already, it is extended. Otherwise the boundary is newBoundary.
func AddReferences(content Part, references []Reference, newBoundary func() string) (body []byte, boundary string) {
	var buffer bytes.Buffer
	w := multipart.NewWriter(&buffer)
	boundary = mediatype.GetParam(content.ContentType, "boundary")
	existingParts, isClosed := bytes.CutSuffix(bytes.TrimSuffix(content.Body, []byte("\r\n")), []byte("--"+boundary+"--"))
	if isClosed && mediatype.GetBase(content.ContentType) == MixedType && w.SetBoundary(boundary) == nil {
		buffer.Write(existingParts)
	} else {
		_ = w.SetBoundary(newBoundary()) // an invalid one leaves a random boundary
		if len(content.Body) > 0 {
			WritePart(w, content.Body, newHeader(fieldContentType, content.ContentType))
		}
	}
	for _, r := range references {
		disposition := ""
		if name := sanitizeFileName(r.Name); name != "" {
			disposition = mime.FormatMediaType("attachment", map[string]string{"filename": name})
		}
		WritePart(w, nil, newHeader(fieldContentType, r.ContentType, "Content-Disposition", disposition, fieldLocation, r.Location,
			fieldAssetRef, string(syntax.AppendDigest(nil, r.Ref)), fieldAssetSize, strconv.FormatInt(r.Size, 10)))
	}
	w.Close()
	return buffer.Bytes(), w.Boundary()
}

// newHeader returns the fields, given as names and values, that are not empty.
func newHeader(pairs ...string) textproto.MIMEHeader {
	header := textproto.MIMEHeader{}
	for i := 0; i < len(pairs); i += 2 {
		if value := syntax.TrimSpace(removeControlCharacters(pairs[i+1])); value != "" {
			header.Set(pairs[i], value)
		}
	}
	return header
}

// WritePart adds a part to w, which must write to memory.
func WritePart(w *multipart.Writer, body []byte, header textproto.MIMEHeader) {
	part, _ := w.CreatePart(header) // writing to memory cannot fail
	_, _ = part.Write(body)
}

// removeControlCharacters removes what could inject a header field, control a terminal or reverse the text direction.
func removeControlCharacters(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) {
			return -1
		}
		return r
	}, s)
}

// sanitizeFileName returns the last element of a path of any system, or "" if that names no file.
func sanitizeFileName(path string) string {
	name := removeControlCharacters(path[strings.LastIndexAny(path, `/\`)+1:])
	if len(name) > maxFileName {
		extension := ""
		if dot := strings.LastIndexByte(name, '.'); len(name)-dot <= maxExtension {
			extension = name[dot:]
		}
		name = strings.ToValidUTF8(name[:maxFileName-len(extension)], "") + extension
	}
	if strings.Trim(name, ". ") == "" {
		return ""
	}
	return name
}

// VisitLeaves calls visit for each part of content that is not multipart itself, in order.
func VisitLeaves(content Part, visit func(Part)) error {
	return visitLeaves(content, visit, new(int), 0)
}

func visitLeaves(part Part, visit func(Part), leafCount *int, depth int) error {
	switch isLeaf := part.Reference != nil || !mediatype.IsMultipart(part.ContentType); {
	case isLeaf && *leafCount == maxParts:
		return fmt.Errorf("it has more than %d parts", maxParts)
	case isLeaf:
		*leafCount++
		visit(part)
		return nil
	case depth == maxPartDepth:
		return fmt.Errorf("it has more than %d levels of multipart", maxPartDepth)
	}
	r := multipart.NewReader(bytes.NewReader(part.Body), mediatype.GetParam(part.ContentType, "boundary"))
	for {
		raw, err := r.NextPart() // it decodes quoted-printable
		if err == io.EOF {       //nolint:errorlint // a truncated body gives an error that wraps it
			return nil
		}
		var child Part
		if err == nil {
			child, err = readPart(raw)
		}
		if err == nil {
			err = visitLeaves(child, visit, leafCount, depth+1)
		}
		if err != nil {
			return err
		}
	}
}

func readPart(raw *multipart.Part) (part Part, err error) {
	var body io.Reader = raw
	part.ContentType = cmp.Or(raw.Header.Get(fieldContentType), "text/plain")
	switch strings.ToLower(raw.Header.Get("Content-Transfer-Encoding")) {
	case "", "7bit", "8bit", "binary":
	case "base64":
		body = base64.NewDecoder(base64.StdEncoding, raw)
	default:
		part.ContentType = "application/octet-stream" // RFC 2045, section 6.4
	}
	part.Body, err = io.ReadAll(body)
	if err != nil || raw.Header.Get(fieldAssetRef) == "" {
		return part, err
	}
	r := Reference{ContentType: part.ContentType, Name: sanitizeFileName(raw.FileName()), Location: raw.Header.Get(fieldLocation)}
	size, ok := syntax.ParseNumber(raw.Header.Get(fieldAssetSize))
	if !ok || !syntax.ParseDigest(&r.Ref, []byte(raw.Header.Get(fieldAssetRef))) {
		return part, errors.New("a part has a bad Asset-Ref or Asset-Size")
	}
	r.Size, part.Reference = int64(size), &r
	return part, nil
}
