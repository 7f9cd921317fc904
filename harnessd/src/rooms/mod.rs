//! An agent's rooms: the pool, the adapter processes and the turns.
//!
//! One task owns the pool and one owns each room. Turns of a room run in order, rooms never wait
//! for each other, and every accepted turn ends exactly once. The PrivOS-specific code is in
//! [`AgentHubContext`].

mod adapter_probe;
mod conditions;
mod hosts;
mod inspect;
mod isolation;
mod mcp_probe;
mod monitor;
mod pool;
mod process;
mod pull_requests;
mod resolved_isolation;
mod source;
mod spec;
mod turn;

use std::sync::Arc;

pub use adapter_probe::probe_adapter_in_temporary_room;
pub use hosts::RoomHostRegistry;
pub use inspect::{
    DiffFormat, RoomCommandOutput, UnpushedWorkFinder, exec_in_room, stream_room_git_bundle,
    stream_room_git_diff,
};
pub use isolation::{
    SandboxSelfTestReport, resolve_isolation, run_sandbox_self_test, run_script_in_temporary_room,
};
pub use mcp_probe::probe_mcp_servers;
pub use monitor::ResourceMonitor;
pub use pool::{PruneExecution, RemovalMode, RoomPool, RoomRemovalOutcome};
pub use process::{preamble::read_owner_instructions_file, services::list_http_service_errors};
pub use pull_requests::detect_merge_conflict;
pub use resolved_isolation::ResolvedIsolation;
pub use source::{AgentHubContext, HubCredentials};
pub use spec::{AgentConfig, RoomSpec};

use crate::{
    approvals::ProposalRegistry, forge::ForgeRegistry, gateway::GatewayRuntime,
    git::GitMirrorRegistry, sandbox::HostContext, store::Journal,
};

/// The daemon-wide services that the rooms of all agents share.
pub struct SharedRoomServices {
    pub host: Arc<HostContext>,
    pub gateway: Arc<GatewayRuntime>,
    pub journal: Journal,
    pub proposals: ProposalRegistry,
    pub monitor: ResourceMonitor,
    pub room_hosts: Arc<RoomHostRegistry>,
    pub mirrors: Arc<GitMirrorRegistry>,
    pub forges: ForgeRegistry,
}
