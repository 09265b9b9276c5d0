//go:build !linux

package main

import (
	"errors"
	"fmt"
	"os/exec"
	"syscall"

	"github.com/spf13/cobra"
)

// A processTree is a running program with the process group that it leads.
type processTree struct {
	cmd    *exec.Cmd
	reaper *reaper
}

func startProcessTree(cmd *exec.Cmd, r *reaper) (*processTree, error) {
	cmd.SysProcAttr = newProcessGroupAttr()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	fmt.Fprintln(r.pipe, cmd.Process.Pid)
	return &processTree{cmd, r}, nil
}

// wait returns when the program has exited. The error of a failed program is an [exitError].
func (t *processTree) wait() error {
	err := t.cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exitError(exit.Sys().(syscall.WaitStatus))
	} else if errors.Is(err, exec.ErrWaitDelay) {
		return nil // a child still holds input that nobody has read
	}
	return err
}

func (t *processTree) terminate() { signalGroup(t.cmd.Process.Pid, syscall.SIGTERM) }

func (t *processTree) kill() { signalGroup(t.cmd.Process.Pid, syscall.SIGKILL) }

// close kills the process group.
func (t *processTree) close() {
	t.kill()
	fmt.Fprintln(t.reaper.pipe, -t.cmd.Process.Pid)
}

func addSupervisorCommand(*cobra.Command) {}
