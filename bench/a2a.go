package main

import (
	"context"
	"iter"
	"net"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2aclient"
	a2agrpc "github.com/a2aproject/a2a-go/v2/a2agrpc/v1"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

// An a2aTransport serves a handler on loopback under TLS, and returns a client of it.
type a2aTransport func(*env, a2asrv.RequestHandler) *a2aclient.Client

// overJSONRPC uses a pool of HTTP/1.1 connections, which is faster for it than HTTP/2.
func overJSONRPC(e *env, handler a2asrv.RequestHandler) *a2aclient.Client {
	url, httpClient := serveHTTPS(e, a2asrv.NewJSONRPCHandler(handler), false)
	endpoints := []*a2a.AgentInterface{a2a.NewAgentInterface(url, a2a.TransportProtocolJSONRPC)}
	return must(a2aclient.NewFromEndpoints(e.ctx, endpoints, a2aclient.WithJSONRPCTransport(httpClient)))
}

func overGRPC(e *env, handler a2asrv.RequestHandler) *a2aclient.Client {
	srv, ln := newA2AGRPCServer(handler), must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = srv.Serve(ln) }() // it ends with the server
	e.addCleanup(srv.Stop)
	return dialA2AGRPC(e, ln.Addr().String())
}

func newA2AGRPCServer(handler a2asrv.RequestHandler) *grpc.Server {
	serverTLS, _ := plainTLS()
	srv := grpc.NewServer(grpc.Creds(credentials.NewTLS(serverTLS)), grpc.NumStreamWorkers(64))
	a2agrpc.NewHandler(handler).RegisterWith(srv)
	return srv
}

func dialA2AGRPC(e *env, address string) *a2aclient.Client {
	_, clientTLS := plainTLS()
	endpoints := []*a2a.AgentInterface{a2a.NewAgentInterface(address, a2a.TransportProtocolGRPC)}
	transport := a2agrpc.WithGRPCTransport(grpc.WithNoProxy(), grpc.WithTransportCredentials(credentials.NewTLS(clientTLS)))
	client := must(a2aclient.NewFromEndpoints(e.ctx, endpoints, transport))
	e.addCleanup(func() { _ = client.Destroy() })
	return client
}

// a2aTurns echoes a message.
func a2aTurns(transport a2aTransport, workers, size int, withTask bool) side {
	executor := a2asrv.AgentExecutorFunc(func(_ context.Context, ec *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
		return func(yield func(a2a.Event, error) bool) {
			if !withTask {
				yield(a2a.NewMessage(a2a.MessageRoleAgent, ec.Message.Parts...), nil)
			} else if yield(a2a.NewSubmittedTask(ec, ec.Message), nil) {
				yield(a2a.NewStatusUpdateEvent(ec, a2a.TaskStateCompleted, a2a.NewMessageForTask(a2a.MessageRoleAgent, ec, ec.Message.Parts...)), nil)
			}
		}
	})
	return newStatelessSide(func(e *env) sample {
		workers, size := scaleTurnWorkload(workers, size)
		client := transport(e, a2asrv.NewHandler(executor))
		input := string(generateText(size))
		return measureRate(workers, func(int) {
			result := must(client.SendMessage(e.ctx, &a2a.SendMessageRequest{Message: a2a.NewMessage(a2a.MessageRoleUser, a2a.NewTextPart(input))}))
			reply, ok := result.(*a2a.Message)
			if !ok {
				reply = result.(*a2a.Task).Status.Message
			}
			if reply.Parts[0].Text() != input {
				panic("a2a-go gave another answer")
			}
		})
	})
}
