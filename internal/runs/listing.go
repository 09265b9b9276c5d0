package runs

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"mime/multipart"
	"net/textproto"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/mimepart"
	"github.com/acp/acp/internal/syntax"
)

// How open waits are written in an entry or a response.

// The header fields of a part that describes a wait.
const (
	fieldWaitName     = "Wait-Name"
	fieldWaitRun      = "Wait-Run"
	fieldWaitFor      = "Wait-For" // "principal" or "application"
	fieldWaitDeadline = "Wait-Deadline"
	fieldWaitDevice   = "Wait-Device"
	fieldWaitProblem  = "Wait-Problem"
	fieldWaitEntry    = "Wait-Entry" // a Sequence and a digest, unless the part is in that entry

	waitForPrincipal = "principal"
)

// A ListedWait is an open wait as the principal is told of it.
type ListedWait struct {
	Run             uint64
	Name            string
	Question        Content // without a Type if the wait is not for the principal
	Deadline        time.Time
	Device, Problem string
	// Seq and Hash name the entry that lists the wait. Hash is zero while that entry is being made.
	Seq  uint64
	Hash [32]byte
}

// describe returns what a person needs to read besides the question, or "".
func (w *ListedWait) describe() string {
	switch {
	case w.Problem != "":
		return "The answer could not be used: " + w.Problem + ".\n"
	case w.Question.Type == "" && w.Deadline.IsZero():
		return fmt.Sprintf("Waiting for %s.\n", w.Name)
	case w.Question.Type == "":
		return fmt.Sprintf("Waiting for %s, until %s.\n", w.Name, w.Deadline.UTC().Format(time.RFC3339))
	case !strings.HasPrefix(w.Question.Type, "text/"):
		return fmt.Sprintf("Waiting for an answer to %s.\n", w.Name)
	}
	return ""
}

// FormatListing returns waits as multipart/mixed, which a client without the extension shows as text.
func FormatListing(waits []ListedWait) Content {
	var body bytes.Buffer
	writer := multipart.NewWriter(&body)
	writePart := func(content Content, header textproto.MIMEHeader) {
		header.Set("Content-Type", content.Type)
		mimepart.WritePart(writer, content.Body, header)
	}
	for _, w := range waits {
		question, header := w.Question, textproto.MIMEHeader{fieldWaitFor: {waitForPrincipal}}
		if description := (Content{Type: "text/plain", Body: []byte(w.describe())}); question.Type == "" {
			question, header[fieldWaitFor] = description, []string{"application"}
		} else if len(description.Body) > 0 {
			writePart(description, textproto.MIMEHeader{})
		}
		fields := map[string]string{fieldWaitName: w.Name, fieldWaitRun: strconv.FormatUint(w.Run, 10), fieldWaitDevice: w.Device, fieldWaitProblem: w.Problem}
		if !w.Deadline.IsZero() {
			fields[fieldWaitDeadline] = w.Deadline.UTC().Format(time.RFC3339Nano)
		}
		if w.Hash != [32]byte{} {
			fields[fieldWaitEntry] = fmt.Sprintf("%d %s", w.Seq, syntax.AppendDigest(nil, w.Hash))
		}
		for name, value := range fields {
			if value != "" {
				header.Set(name, value)
			}
		}
		writePart(question, header)
	}
	writer.Close()
	return Content{Type: mediatype.SetParam(mimepart.MixedType, "boundary", writer.Boundary()), Body: body.Bytes()}
}

// ParseListing reads what FormatListing has written. seq and hash name the entry that has the listing.
func ParseListing(listing Content, seq uint64, hash [32]byte) (waits []ListedWait) {
	reader := multipart.NewReader(bytes.NewReader(listing.Body), mediatype.GetParam(listing.Type, "boundary"))
	for {
		part, err := reader.NextRawPart()
		if err != nil {
			return waits
		}
		get := part.Header.Get
		w := ListedWait{Name: get(fieldWaitName), Device: get(fieldWaitDevice), Problem: get(fieldWaitProblem), Seq: seq, Hash: hash}
		w.Run, _ = syntax.ParseNumber(get(fieldWaitRun))
		w.Deadline, _ = time.Parse(time.RFC3339, get(fieldWaitDeadline))
		if seqText, digest, found := strings.Cut(get(fieldWaitEntry), " "); found {
			w.Seq, _ = syntax.ParseNumber(seqText)
			if !syntax.ParseDigest(&w.Hash, []byte(digest)) {
				w.Hash = [32]byte{}
			}
		}
		if get(fieldWaitFor) == waitForPrincipal {
			w.Question.Type = cmp.Or(get("Content-Type"), "text/plain")
			w.Question.Body, err = io.ReadAll(part)
		}
		if w.Name != "" && err == nil {
			waits = append(waits, w)
		}
	}
}
