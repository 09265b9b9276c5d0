package main

import (
	"os/exec"
	"strconv"
	"syscall"
)

// newProcessGroupAttr keeps the console's Ctrl-C from a process.
func newProcessGroupAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

// signalGroup ends a process that is still running, and its descendants. Windows has no signals.
func signalGroup(leader int, _ syscall.Signal) {
	_ = exec.Command("taskkill", "/T", "/F", "/PID", strconv.Itoa(leader)).Run()
}
