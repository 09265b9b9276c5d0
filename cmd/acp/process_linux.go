package main

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"os"
	"os/exec"
)

// A processTree is a running program with all its descendants. The program's parent is a supervisor process.
type processTree struct {
	supervisor      *exec.Cmd
	control, report *os.File
}

func startProcessTree(cmd *exec.Cmd, _ *reaper) (*processTree, error) {
	controlReader, control, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer controlReader.Close()
	report, reportWriter, err := os.Pipe()
	if err != nil {
		control.Close()
		return nil, err
	}
	defer reportWriter.Close()
	// This path stays valid when the executable is replaced by an upgrade.
	cmd.Path, cmd.Args = "/proc/self/exe", append([]string{os.Args[0], supervisorName}, cmd.Args...)
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{controlReader, reportWriter}, newProcessGroupAttr()
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, control.Close(), report.Close())
	}
	return &processTree{cmd, control, report}, nil
}

// wait returns when the program has exited. The error of a failed program is an [exitError].
func (t *processTree) wait() error {
	defer t.report.Close()
	var report exitReport
	switch err := json.UnmarshalRead(t.report, &report); {
	case err != nil:
		return fmt.Errorf("the program's supervisor exited without a report: %w", err)
	case report.StartError != "":
		return errors.New(report.StartError)
	case report.Status != 0:
		return exitError(report.Status)
	}
	return nil
}

// terminate sends SIGTERM to every descendant.
func (t *processTree) terminate() { _, _ = t.control.Write([]byte{controlTerminate}) } // it fails if none is left

// kill sends SIGKILL to every descendant.
func (t *processTree) kill() { t.control.Close() }

// close kills what is left. After a program that succeeded and was not terminated, that is only its process group.
func (t *processTree) close() {
	_, _ = t.control.Write([]byte{controlRelease})
	t.control.Close()
	_ = t.supervisor.Wait() // wait has returned the program's status
}
