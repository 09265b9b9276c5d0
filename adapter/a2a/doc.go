// Package acpa2a connects ACP and the Agent2Agent protocol (A2A 1.0), through a2a-go.
//
//   - [NewAgent] runs an a2asrv.AgentExecutor as an ACP agent.
//   - [NewHandler] serves an ACP agent to A2A clients, and a [Pusher] sends their push notifications.
//
// In both directions a context is a dialog, and a task is a run. Together they make an executor's tasks durable.
package acpa2a
