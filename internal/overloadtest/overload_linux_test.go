package overloadtest

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
)

func TestLargeInputsOfOnePrincipalStayUnderMemoryLimit(t *testing.T) {
	const limitMebibytes, connectionCount, echoTimeout = 512, 4, 10 * time.Second
	t.Parallel()
	// WebTransport gets fewer inputs, since each costs it about twice the CPU time.
	for bindingName, inputCount := range map[string]int{"websocket": 40, "webtransport": 16} {
		if testing.Short() || isRaceEnabled() {
			inputCount = 4 // still more than Limits.IdentityTurnBytes
		}
		t.Run(bindingName, func(t *testing.T) {
			server := startServer(t, bindingName)
			otherClient := server.newClient(auth.Generate())
			openTurn, err := server.initiateDialog(otherClient, "/slow").Send(server.ctx, acp.Text("open"))
			require.NoError(t, err)
			require.Equal(t, "started 4", server.readLine())
			echoDialog, maxEchoLatency := server.initiateDialog(otherClient, "/echo"), time.Duration(0)
			checkEcho := func() {
				start := time.Now()
				answer, err := echoDialog.Ask(server.ctx, acp.Text("echo"))
				require.NoError(t, err)
				require.Equal(t, "echo", string(answer.Body))
				maxEchoLatency = max(maxEchoLatency, time.Since(start))
			}

			key, clients := auth.Generate(), make([]*acp.Client, connectionCount)
			for i := range clients {
				clients[i] = server.newClient(key)
			}
			input := acp.Content{ContentType: "application/octet-stream", Body: bytes.Repeat([]byte("x"), acp.DefaultMaxBody)}
			largeTurns, start := make([]*acp.Outgoing, inputCount), time.Now()
			var senders errgroup.Group
			for i := range largeTurns {
				dialog := server.initiateDialog(clients[i%connectionCount], "/slow")
				senders.Go(func() (err error) {
					if largeTurns[i], err = dialog.Send(server.ctx, input); err == nil {
						_, err = largeTurns[i].Wait(server.ctx) // the client retries after a 429
					}
					return err
				})
			}
			stored := make(chan error, 1)
			go func() { stored <- senders.Wait() }()
			for len(stored) == 0 {
				checkEcho()
				time.Sleep(50 * time.Millisecond)
			}
			require.NoError(t, <-stored)
			checkEcho()
			t.Logf("%d inputs stored in %v; %d refusals; slowest echo: %v", inputCount, time.Since(start), server.refusalCount.Load(), maxEchoLatency)
			if !isRaceEnabled() {
				assert.Less(t, maxEchoLatency, echoTimeout)
			}
			server.checkPeakMemory("before the restart", limitMebibytes)

			server.killProcess()
			server.startProcess()
			start = time.Now()
			for isOpenTurnStarted, isLargeTurnStarted := false, false; !isOpenTurnStarted || !isLargeTurnStarted; {
				isSmall := server.readLine() == "started 4"
				isOpenTurnStarted, isLargeTurnStarted = isOpenTurnStarted || isSmall, isLargeTurnStarted || !isSmall
			}
			checkEcho()
			require.NoError(t, os.WriteFile(filepath.Join(server.directory, releaseFile), nil, 0o600))
			answer, err := openTurn.Answer(server.ctx)
			require.NoError(t, err)
			assert.Equal(t, "4", string(answer.Body))
			for _, turn := range largeTurns {
				answer, err := turn.Answer(server.ctx)
				require.NoError(t, err)
				assert.Equal(t, fmt.Sprint(acp.DefaultMaxBody), string(answer.Body))
			}
			t.Logf("all turns finished %v after the restart", time.Since(start))
			server.checkPeakMemory("after the restart", limitMebibytes)
		})
	}
}

func TestLargeReplyStaysUnderMemoryLimit(t *testing.T) {
	const limitMebibytes = 160
	for bindingName := range bindings {
		for _, contentType := range []string{"text/plain", "application/octet-stream"} {
			t.Run(bindingName+"/"+contentType, func(t *testing.T) {
				server := startServer(t, bindingName)
				dialog := server.initiateDialog(server.newClient(auth.Generate()), "/large")
				server.checkPeakMemory("before the reply", limitMebibytes)
				answer, err := dialog.Ask(server.ctx, acp.Text(contentType))
				require.NoError(t, err)
				assert.Equal(t, acp.DefaultMaxBody, bytes.Count(answer.Body, []byte("x")))
				server.checkPeakMemory("after the reply", limitMebibytes)
			})
		}
	}
}

func TestTurnThatStoresStepsSurvivesRepeatedKills(t *testing.T) {
	t.Parallel()
	server := startServer(t, "websocket")
	turn, err := server.initiateDialog(server.newClient(auth.Generate()), "/steps").Send(server.ctx, acp.Text("run"))
	require.NoError(t, err)
	for index := range stepCount {
		require.Equal(t, fmt.Sprint("stored ", index), server.readLine())
		server.killProcess()
		server.startProcess()
	}
	answer, err := turn.Answer(server.ctx)
	require.NoError(t, err)
	assert.Equal(t, "[0 1 2 3 4]", string(answer.Body))
	runs, err := os.ReadFile(filepath.Join(server.directory, stepFile))
	require.NoError(t, err)
	assert.Equal(t, "0\n1\n2\n3\n4\n", string(runs), "each step runs once")
}

// A countingStore counts the heads that are read from it.
type countingStore struct {
	acp.Store
	headCount atomic.Int64
}

func (s *countingStore) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	s.headCount.Add(1)
	return s.Store.Load(ctx, id)
}

func (s *countingStore) List(ctx context.Context, f acp.Filter) iter.Seq2[acp.Head, error] {
	return func(yield func(acp.Head, error) bool) {
		for head, err := range s.Store.List(ctx, f) {
			s.headCount.Add(1)
			if !yield(head, err) {
				return
			}
		}
	}
}

func TestDiscoverDoesNotScanClientStore(t *testing.T) {
	t.Parallel()
	dialogCount := 100_000
	if testing.Short() {
		dialogCount = 2_000
	}
	server, key, store := startServer(t, "websocket"), auth.Generate(), &countingStore{Store: acp.NewMemoryStore()}
	client := server.newClientWithStore(key, store)
	dialog := server.initiateDialog(client, "/echo")
	require.NoError(t, dialog.Close())
	require.NoError(t, client.Close())

	// The other dialogs are copies of that one's head, which is faster than initiating each.
	head, err := store.Load(server.ctx, dialog.ID())
	require.NoError(t, err)
	writes := make([]acp.Write, dialogCount-1)
	for i := range writes {
		head.ID = acp.NewADID()
		writes[i].Head = head
	}
	for _, err := range store.Commit(server.ctx, writes) {
		require.NoError(t, err)
	}

	store.headCount.Store(0)
	var discovered []acp.ADID
	for info, err := range server.newClientWithStore(key, store).Discover(server.ctx, server.getAddress("/echo")) {
		require.NoError(t, err)
		discovered = append(discovered, info.ID)
	}
	assert.Equal(t, []acp.ADID{dialog.ID()}, discovered)
	t.Logf("%d of %d heads read", store.headCount.Load(), dialogCount)
	assert.LessOrEqual(t, store.headCount.Load(), int64(100))
}
