package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/acp/acp/internal/sqlstore"
)

// failoverTimeout bounds the wait for one of several hosts, and for a ping of an idle connection.
const failoverTimeout = 3 * time.Second

// newPoolConfig parses a URL, and applies the store's defaults.
func newPoolConfig(url string) (*pgxpool.Config, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	conn := config.ConnConfig
	if slices.ContainsFunc(conn.Fallbacks, func(f *pgconn.FallbackConfig) bool { return f.Host != conn.Host || f.Port != conn.Port }) {
		configureFailover(config)
	}
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, sqlstore.Timeout)
	config.PingTimeout = cmp.Or(config.PingTimeout, failoverTimeout)

	// The other modes do not learn the types of parameters, or need two round trips to one backend.
	if conn.DefaultQueryExecMode != pgx.QueryExecModeCacheStatement || conn.StatementCacheCapacity == 0 {
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	conn.DescriptionCacheCapacity = cmp.Or(conn.DescriptionCacheCapacity, 512)
	// Behind a pooler any connection may get notifications, which pgx would keep for ever.
	conn.OnNotification = func(*pgconn.PgConn, *pgconn.Notification) {}
	return config, configureKeepAlive(&conn.Config)
}

// configureFailover makes connections go to the writable host, and try the last such host first.
func configureFailover(config *pgxpool.Config) {
	conn := config.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, failoverTimeout)
	if conn.ValidateConnect == nil {
		conn.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	}
	var lastHost atomic.Pointer[pgconn.ConnectionInfo]
	conn.AfterConnect = func(_ context.Context, conn *pgconn.PgConn) error {
		lastHost.Store(new(conn.ConnectionInfo()))
		return nil
	}
	config.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
		last := lastHost.Load()
		hosts := append([]*pgconn.FallbackConfig{{Host: conn.Host, Port: conn.Port, TLSConfig: conn.TLSConfig}}, conn.Fallbacks...)
		if i := slices.IndexFunc(hosts, func(h *pgconn.FallbackConfig) bool { return last != nil && h.Host == last.Host && h.Port == last.Port }); i > 0 {
			hosts = slices.Concat(hosts[i:], hosts[:i])
			conn.Host, conn.Port, conn.TLSConfig, conn.Fallbacks = hosts[0].Host, hosts[0].Port, hosts[0].TLSConfig, hosts[1:]
		}
		return nil
	}
}

// configureKeepAlive applies libpq's keepalives parameters, which pgx would send to the server as settings.
func configureKeepAlive(config *pgconn.Config) error {
	values := map[string]int{"keepalives": 1, "keepalives_idle": 0, "keepalives_interval": 0, "keepalives_count": 0}
	for name := range values {
		if text, ok := config.RuntimeParams[name]; ok {
			value, err := strconv.ParseUint(text, 10, 31)
			if err != nil {
				return fmt.Errorf("the parameter %s must be an integer >= 0", name)
			}
			values[name] = int(value)
			delete(config.RuntimeParams, name)
		}
	}
	dialer := net.Dialer{Timeout: config.ConnectTimeout, KeepAlive: -1, KeepAliveConfig: net.KeepAliveConfig{
		Enable:   values["keepalives"] != 0,
		Idle:     time.Duration(values["keepalives_idle"]) * time.Second,
		Interval: time.Duration(values["keepalives_interval"]) * time.Second,
		Count:    values["keepalives_count"],
	}}
	config.DialFunc = dialer.DialContext
	return nil
}

// hostList matches names or bracketed addresses, each with a port or none, and commas between them.
var hostList = regexp.MustCompile(`^((\[[^]]*]|[^:,]*)(:\d*)?(,|$))*$`)

// parseURL keeps the password out of its errors. It refuses a URL in which part of a password
// would be taken for the name of a host or database, for later errors show those.
func parseURL(s string) (*pgxpool.Config, error) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(s), "://")
	if scheme != "postgres" && scheme != "postgresql" {
		return nil, errors.New("the URL does not start with postgres://")
	}
	errEscape := errors.New("the URL is malformed: percent-encode each @ / ? # & % and space in a user name, password or parameter")
	user, public, found := strings.Cut(rest, "@")
	if !found {
		user, public = "", rest
	}
	public, rawQuery, _ := strings.Cut(public, "?")
	query, err := url.ParseQuery(rawQuery)
	if err != nil || strings.Count(rest, "@") > 1 || strings.ContainsAny(user, "/?#") {
		return nil, errEscape
	}
	if hosts, _, _ := strings.Cut(public, "/"); !hostList.MatchString(hosts) {
		return nil, errors.New("the URL is malformed: a port is not a number, or no @ follows the password")
	}
	if strings.Count(strings.ToLower(public+"?"+rawQuery), "password=") > len(query["password"])+len(query["sslpassword"]) {
		return nil, errors.New("the URL is malformed: write password= in lower case, after the one ? or after an & that follows it")
	}
	if config, err := pgxpool.ParseConfig(scheme + "://" + rest); err == nil {
		return config, nil
	}
	query.Del("password")
	query.Del("sslpassword")
	if _, err := pgxpool.ParseConfig(scheme + "://" + public + "?" + query.Encode()); err != nil {
		return nil, err
	}
	return nil, errEscape
}
