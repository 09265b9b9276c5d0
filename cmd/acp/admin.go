package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/acp/acp"
	"github.com/acp/acp/admin"
	"github.com/acp/acp/internal/pemfile"
	"github.com/acp/acp/otelacp"
)

const (
	adminTokenFile   = "admin.token"
	defaultOperator  = "operator"
	readinessTimeout = 5 * time.Second
	maxScrapeCount   = 4 // at once
)

// adminFlags are the flags for the operator's port.
type adminFlags struct{ hostPort, tokenFile string }

func (f *adminFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.hostPort, "admin-listen", "", "serve /readyz, /metrics and, behind a token, the operator's pages at `HOST:PORT`")
	cmd.Flags().StringVar(&f.tokenFile, "admin-tokens", "", "`FILE` with a line \"NAME TOKEN\" for each operator (default: one token, in $ACP_HOME/"+adminTokenFile+")")
}

// An adminPort serves a server's health, its metrics and the operator's pages.
type adminPort struct {
	*httpServer
	options   admin.Options
	registry  *prometheus.Registry
	telemetry otelacp.Options
}

// listen returns nil without --admin-listen. It sets opts.Hooks.
func (f *adminFlags) listen(opts *acp.ServerOptions) (_ *adminPort, err error) {
	if f.hostPort == "" && f.tokenFile != "" {
		return nil, usagef("--admin-tokens needs --admin-listen")
	} else if f.hostPort == "" {
		return nil, nil
	}
	p := &adminPort{options: admin.Options{Logger: opts.Logger}, registry: prometheus.NewRegistry()}
	if p.options.Tokens, err = f.loadTokens(); err != nil {
		return nil, err
	}
	p.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(p.registry), otelprometheus.WithoutScopeInfo(), otelprometheus.WithoutTargetInfo())
	if err != nil {
		return nil, err
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(newFailureLog(opts.Logger, "a metric is missing")))
	p.telemetry.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))
	opts.Hooks = otelacp.ServerHooks(&p.telemetry)
	p.httpServer, err = listenHTTP("--admin-listen", f.hostPort, nil)
	return p, err
}

// loadTokens returns the token of each operator.
func (f *adminFlags) loadTokens() (map[string]string, error) {
	if f.tokenFile == "" {
		token, err := loadHomeToken(adminTokenFile)
		return map[string]string{defaultOperator: token}, err
	}
	data, err := pemfile.Read(f.tokenFile)
	if err == nil {
		data, err = pemfile.Text(data)
	}
	if err != nil {
		return nil, fmt.Errorf("--admin-tokens: %w", err)
	}
	tokens := map[string]string{}
	for i, line := range strings.Split(string(data), "\n") {
		switch fields := strings.Fields(line); {
		case len(fields) == 0 || strings.HasPrefix(fields[0], "#"):
		case len(fields) != 2 || !isValidToken(fields[1]) || tokens[fields[0]] != "":
			return nil, fmt.Errorf("%s:%d: expected a new NAME, and a TOKEN of at least %d visible ASCII characters", f.tokenFile, i+1, minTokenLength)
		default:
			tokens[fields[0]] = fields[1]
		}
	}
	if len(tokens) == 0 {
		return nil, fmt.Errorf("%s has no line \"NAME TOKEN\"", f.tokenFile)
	}
	return tokens, nil
}

// start serves in the background, and sends why that has ended to failed.
func (p *adminPort) start(server *acp.Server, failed chan<- error) error {
	_, err := otelacp.ObserveServer(server, &p.telemetry)
	pages, pagesErr := admin.NewHandler(server, &p.options)
	if err = errors.Join(err, pagesErr); err != nil {
		return err
	}
	p.server.RegisterOnShutdown(func() { pages.Close() })

	logFailure := newFailureLog(p.options.Logger, "the server is not ready")
	mux := http.NewServeMux()
	mux.Handle("/", pages)
	mux.Handle("GET /metrics", promhttp.HandlerFor(p.registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapeCount}))
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), readinessTimeout)
		defer cancel()
		err := server.Ready(ctx)
		if logFailure(err); err != nil {
			http.Error(w, "not ready", http.StatusServiceUnavailable) // the cause may name the database, and this path is open
			return
		}
		fmt.Fprintln(w, "ready")
	})
	p.serve(mux, failed)
	return nil
}
