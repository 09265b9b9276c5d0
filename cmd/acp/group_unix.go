//go:build unix

package main

import "syscall"

// newProcessGroupAttr makes a process the leader of a new group, which its children join.
func newProcessGroupAttr() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// signalGroup signals the processes of a group, if any are left.
func signalGroup(leader int, sig syscall.Signal) { _ = syscall.Kill(-leader, sig) }
