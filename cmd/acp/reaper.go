package main

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"
)

// A reaper is a small process that cleans up after a server that was killed. Otherwise
// a turn's program would continue beside its next attempt, and its files would stay.
//
// It reads a process group a line: N when that starts, and -N when it has ended. On Linux
// it reads none, since each program has a supervisor.
// The system closes the pipe when the server dies, however it dies.
type reaper struct {
	cmd  *exec.Cmd
	pipe io.WriteCloser
}

const (
	reaperName = "__reaper"
	reaperDir  = "ACP_REAPER_DIR"
)

func startReaper(dir string) (r *reaper, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	r = &reaper{cmd: exec.Command(self, reaperName)}
	r.cmd.Env, r.cmd.SysProcAttr = append(os.Environ(), reaperDir+"="+dir), newProcessGroupAttr()
	if r.pipe, err = r.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	return r, r.cmd.Start()
}

func (r *reaper) close() {
	r.pipe.Close()
	_ = r.cmd.Wait() // it has nothing left to do
}

func reaperCommand() *cobra.Command {
	return &cobra.Command{
		Use:    reaperName,
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			signal.Ignore(os.Interrupt, syscall.SIGTERM, syscall.SIGHUP) // it ends when the server has
			groups := map[int]bool{}
			for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
				if group, _ := strconv.Atoi(lines.Text()); group > 1 {
					groups[group] = true
				} else {
					delete(groups, -group)
				}
			}
			for group := range groups {
				signalGroup(group, syscall.SIGKILL)
			}
			return os.RemoveAll(os.Getenv(reaperDir))
		},
	}
}
