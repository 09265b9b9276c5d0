//go:build unix

package pgtest

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Cluster is a PostgreSQL server on loopback that one test may stop, start and restore.
type Cluster struct {
	URL string

	t       testing.TB
	dir     string
	port    int
	user    *syscall.Credential // unless it is this process's
	running bool
}

// NewCluster starts a new server, and removes it when the test ends.
// If PostgreSQL's programs are not on the PATH it skips the test, or under CI fails it.
func NewCluster(t testing.TB) *Cluster {
	t.Helper()
	c := allocateCluster(t, "initdb")
	c.run("initdb", "--auth=trust", "--username=test", "--no-sync", "--no-locale", "data")
	c.Start()
	return c
}

// NewStandby starts a server that replicates c.
func (c *Cluster) NewStandby() *Cluster {
	standby := allocateCluster(c.t, "pg_basebackup")
	standby.run("pg_basebackup", "-d", c.URL, "-D", "data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
	standby.Start()
	return standby
}

// Promote makes a standby a primary.
func (c *Cluster) Promote() { c.run("pg_ctl", "promote", "-D", "data") }

// Configure changes a setting of the running server. Its sessions apply it shortly afterwards.
func (c *Cluster) Configure(name, value string) {
	require.NoError(c.t, Exec(c.URL, fmt.Sprintf("ALTER SYSTEM SET %s = '%s'", name, value)))
	require.NoError(c.t, Exec(c.URL, "SELECT pg_reload_conf()"))
}

// CreateDatabase creates a database whose tables are in an empty directory.
func (c *Cluster) CreateDatabase(name, directory string) {
	if c.user != nil {
		require.NoError(c.t, os.Chown(directory, int(c.user.Uid), int(c.user.Gid)))
	}
	require.NoError(c.t, Exec(c.URL, fmt.Sprintf("CREATE TABLESPACE %s LOCATION '%s'", name, directory)))
	require.NoError(c.t, Exec(c.URL, fmt.Sprintf("CREATE DATABASE %s TABLESPACE %[1]s", name)))
}

// Address returns the server's host and port.
func (c *Cluster) Address() string { return fmt.Sprint("127.0.0.1:", c.port) }

// StartPooler starts PgBouncer in front of the server until the test ends. It returns its URL and the path of its log.
func (c *Cluster) StartPooler(mode string) (url, logPath string) {
	pooler := allocateCluster(c.t, "pgbouncer")
	require.NoError(c.t, os.WriteFile(filepath.Join(pooler.dir, "pgbouncer.ini"), fmt.Appendf(nil,
		"[databases]\npostgres = host=127.0.0.1 port=%d user=test\n"+
			"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %d\nunix_socket_dir =\nauth_type = any\nlogfile = log\npool_mode = %s\n",
		c.port, pooler.port, mode), 0o644))
	cmd := pooler.newCommand("pgbouncer", "pgbouncer.ini")
	require.NoError(c.t, cmd.Start())
	c.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	for deadline := time.Now().Add(time.Minute); Exec(pooler.URL, "SELECT") != nil; time.Sleep(20 * time.Millisecond) {
		require.True(c.t, time.Now().Before(deadline), "timeout waiting for PgBouncer")
	}
	return pooler.URL, filepath.Join(pooler.dir, "log")
}

// allocateCluster chooses a directory, a user and a port for a program.
func allocateCluster(t testing.TB, program string) *Cluster {
	t.Helper()
	if _, err := exec.LookPath(program); err != nil {
		SkipOrFail(t, err.Error())
	}
	dir, err := os.MkdirTemp("", "pgtest") // another user cannot enter t.TempDir
	require.NoError(t, err)
	c := &Cluster{t: t, dir: dir}
	t.Cleanup(func() {
		defer os.RemoveAll(dir)
		if c.running {
			c.Crash()
		}
	})
	if os.Geteuid() == 0 { // PostgreSQL refuses to run as root
		nobody, err := user.Lookup("nobody")
		require.NoError(t, err)
		uid, _ := strconv.Atoi(nobody.Uid)
		gid, _ := strconv.Atoi(nobody.Gid)
		c.user = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
		require.NoError(t, os.Chown(dir, uid, gid))
	}
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	c.port, c.URL = ln.Addr().(*net.TCPAddr).Port, fmt.Sprintf("postgres://test@%s/postgres?sslmode=disable", ln.Addr())
	require.NoError(t, ln.Close())
	return c
}

func (c *Cluster) newCommand(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.SysProcAttr = c.dir, &syscall.SysProcAttr{Credential: c.user}
	return cmd
}

func (c *Cluster) run(program string, args ...string) {
	c.t.Helper()
	cmd := c.newCommand(program, args...)
	if out, err := cmd.CombinedOutput(); err != nil {
		log, _ := os.ReadFile(filepath.Join(c.dir, "log"))
		c.t.Fatalf("%v: %v\n%s\n%s", cmd, err, out, log)
	}
}

// Start starts the server, and waits until it takes connections.
func (c *Cluster) Start() {
	c.run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", fmt.Sprintf("-h 127.0.0.1 -p %d -k ''", c.port))
	c.running = true
}

// Crash stops the server at once. What it had not written to its log is lost.
func (c *Cluster) Crash() {
	c.running = false
	c.run("pg_ctl", "stop", "-D", "data", "-m", "immediate")
}

// Backup copies the running server.
func (c *Cluster) Backup() {
	c.run("pg_basebackup", "-d", c.URL, "-D", "backup", "--checkpoint=fast", "--no-sync")
}

// Restore replaces the server with its backup.
func (c *Cluster) Restore() {
	c.Crash()
	data := filepath.Join(c.dir, "data")
	require.NoError(c.t, os.RemoveAll(data))
	require.NoError(c.t, os.Rename(filepath.Join(c.dir, "backup"), data))
	c.Start()
}
