package main

import (
	"bytes"
	"encoding/json/v2"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
)

// The supervisor runs one program as a child subreaper, so a descendant that changes its
// process group or outlives its parent stays in the supervisor's process tree.
//
// It reads control bytes from descriptor 3, and writes an exitReport to descriptor 4.
// At the end of the control pipe, as when the server dies, it kills every descendant.
const (
	supervisorName = "__supervise"

	controlTerminate = 't' // send SIGTERM to every descendant
	controlRelease   = 'r' // the turn is over
)

type exitReport struct {
	Status     syscall.WaitStatus
	StartError string
}

func addSupervisorCommand(root *cobra.Command) {
	root.AddCommand(&cobra.Command{
		Use:                supervisorName,
		Hidden:             true,
		DisableFlagParsing: true,
		Args:               cobra.MinimumNArgs(1),
		RunE:               func(_ *cobra.Command, args []string) error { return superviseProgram(args) },
	})
}

func superviseProgram(args []string) error {
	syscall.CloseOnExec(3)
	syscall.CloseOnExec(4)
	control, reportFile := os.NewFile(3, "control"), os.NewFile(4, "report")
	// A program would inherit signal.Ignore.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)

	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = os.Stdin, os.Stdout, os.Stderr, newProcessGroupAttr()
	err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return json.MarshalWrite(reportFile, exitReport{StartError: strings.ToValidUTF8(err.Error(), "?")})
	}
	os.Stdin.Close()
	os.Stdout.Close()

	var succeeded atomic.Bool
	allExited := make(chan struct{})
	go func() {
		defer close(allExited)
		reapChildren(func(pid int, status syscall.WaitStatus) {
			if pid == cmd.Process.Pid {
				succeeded.Store(status == 0)
				_ = json.MarshalWrite(reportFile, exitReport{Status: status}) // the server may have died
				reportFile.Close()
			}
		})
	}()
	for request, terminated := make([]byte, 1), false; ; {
		if _, err := control.Read(request); err != nil {
			break
		}
		if request[0] == controlTerminate {
			terminated = true
			signalDescendants(syscall.SIGTERM)
		} else if succeeded.Load() && !terminated {
			signalGroup(cmd.Process.Pid, syscall.SIGKILL) // a daemon that left the group stays
			return nil
		}
	}
	for timeout := time.After(killTimeout); ; {
		signalDescendants(syscall.SIGKILL) // repeated, since a process may fork during the scan
		select {
		case <-allExited:
			return nil
		case <-timeout:
			return fmt.Errorf("descendants of %s are still running %v after SIGKILL", args[0], killTimeout)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// reapChildren calls onExit for each child that exits, and returns when no child is left.
func reapChildren(onExit func(pid int, status syscall.WaitStatus)) {
	for {
		var status syscall.WaitStatus
		if pid, err := syscall.Wait4(-1, &status, 0, nil); err == nil {
			onExit(pid, status)
		} else if !errors.Is(err, syscall.EINTR) {
			return
		}
	}
}

// signalDescendants signals the descendants of this process, parents first.
func signalDescendants(sig syscall.Signal) {
	children := map[int][]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat") // the process may have exited
		// The command name, in parentheses, may contain any byte. The state and the parent follow it.
		if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > 1 {
			parent, _ := strconv.Atoi(string(fields[1]))
			children[parent] = append(children[parent], pid)
		}
	}
	for queue := slices.Clone(children[os.Getpid()]); len(queue) > 0; queue = queue[1:] {
		_ = syscall.Kill(queue[0], sig)
		queue = append(queue, children[queue[0]]...)
	}
}
