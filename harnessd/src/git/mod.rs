//! Git access for rooms: mirrors of the project, and fetches and pushes through the gateway.
//!
//! The host's Git contacts the upstream, outside any sandbox, so that the owner's SSH keys and
//! credential helpers work. Fetched objects go into a [`GitMirror`], from which rooms clone and
//! fetch. A room's Git contacts only [`GitHttpService`] on the room's gateway, and so holds no
//! credential. This module never runs Git on a room's clone.

mod access_check;
mod body;
mod command;
mod conditions;
mod config;
mod identity;
mod lfs;
mod lfs_pointers;
mod mirror;
mod packet;
mod push;
mod remotes;
mod service;
mod upload_pack;
mod upstream;

pub use command::{GitProgressSender, HostGitRunner};
pub use identity::{GitTurnTracker, read_owner_identity_variables};
pub use lfs::LfsObjectPointer;
pub use mirror::{
    GitMirror, GitMirrorRegistry, UpstreamState, store::create_mirror_from_repository,
};
pub use push::{BranchPushPolicy, GitConfigEdit, GitScopeContext, decide_push_proposal};
pub use service::{GitAccessLevel, GitHttpService};
pub use upstream::GitUpstream;
