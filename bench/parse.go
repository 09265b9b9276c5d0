package main

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net/textproto"
	"strconv"

	"github.com/emiago/sipgo/sip"

	"github.com/acp/acp"
)

const (
	parseCount = 1000
	parseBody  = "Two nights in Lisbon"
)

// generateAppendMessages returns APPENDs of about 450 bytes, as one principal sends them in many dialogs.
// We check and convert each value; the rivals only split the fields.
func generateAppendMessages() (messages [][]byte) {
	for i := range parseCount {
		id := acp.NewADID()
		log := acp.NewLog(id)
		const author = "spiffe://example.org/ns/agent/client-1"
		timestamp := fmt.Sprintf("2026-11-02T10:00:01.%03dZ", i)
		check(log.Append(log.Next(acp.Entry{Type: acp.Meta, Author: author, Timestamp: timestamp, Body: id[:]})))
		e := log.Next(acp.Entry{
			Type: acp.Input, Author: author, Timestamp: timestamp,
			Cursor: rand.Text()[:16], ContentType: "text/plain", Body: []byte(parseBody),
		})
		m := acp.Message{Method: "APPEND", URI: "https://agent.example.com/travel", ADID: id, CSeq: acp.CSeq{Number: uint64(i + 1), Method: "APPEND"}, Entry: e}
		messages = append(messages, must(m.AppendBinary(nil)))
	}
	return messages
}

// parseRate reads a stream of the messages again and again.
func parseRate(messages [][]byte, reader func(io.Reader) (body func(i int) []byte)) sample {
	stream, src := bytes.Join(messages, nil), bytes.NewReader(nil)
	next := reader(src)
	s := measureRate(1, func(int) {
		src.Reset(stream)
		for i := range messages {
			expectEqual(next(i), []byte(parseBody))
		}
	})
	return sample{value: s.value * parseCount}
}

func parseOurs(*env) sample {
	return parseRate(generateAppendMessages(), func(src io.Reader) func(int) []byte {
		r, m := acp.NewReader(src), new(acp.Message)
		return func(int) []byte { // as the WebTransport binding reads
			check(r.ReadInto(m))
			return m.Body
		}
	})
}

func parseRivals(*env) sample {
	messages := generateAppendMessages()
	withTextproto := parseRate(messages, func(src io.Reader) func(int) []byte {
		r := textproto.NewReader(bufio.NewReaderSize(src, 64<<10))
		return func(int) []byte {
			must(r.ReadLine())
			body := make([]byte, must(strconv.Atoi(must(r.ReadMIMEHeader()).Get("Content-Length"))))
			must(io.ReadFull(r.R, body))
			return body
		}
	})

	// sipgo knows only its own start line, and takes whole messages.
	for i, m := range messages {
		_, fields, _ := bytes.Cut(m, []byte("\r\n"))
		messages[i] = append([]byte("APPEND sip:travel@agent.example.com SIP/2.0\r\n"), fields...)
	}
	withSipgo := parseRate(messages, func(io.Reader) func(int) []byte {
		p := sip.NewParser()
		return func(i int) []byte { return must(p.ParseSIP(messages[i])).Body() }
	})
	return sample{value: max(withTextproto.value, withSipgo.value)}
}
