//! Makes a checkout ready for the first turn: the `--setup` command, and the spare checkout.

mod command;
mod inputs;
mod spare;

pub use command::run_pending_setup_command;
pub use spare::{build_spare_checkout, compute_spare_fingerprint, finish_spare_claim};
use tokio::sync::watch;

use crate::{
    domain::history::HistoryEventScope, git::GitProgressSender, rooms::SharedRoomServices,
    sandbox::Sandbox,
};

#[derive(Clone, Copy)]
pub struct SetupContext<'a> {
    pub services: &'a SharedRoomServices,
    pub sandbox: &'a Sandbox,
    /// The scope and turn under which events are recorded.
    pub origin: &'a watch::Sender<HistoryEventScope>,
    pub progress: &'a GitProgressSender,
}
