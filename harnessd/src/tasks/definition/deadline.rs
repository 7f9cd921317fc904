//! A run's time limit and cancellation, for both asynchronous and blocking work.

use std::time::Duration;

use harness_proto::{Error, Result};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Clone)]
pub struct TaskRunDeadline {
    seconds: u32,
    expiry: Instant,
    /// Cancelled when the caller disconnects or the daemon stops.
    interruption: CancellationToken,
    /// Also cancelled when the run's authorization is revoked.
    cancellation: CancellationToken,
}

impl TaskRunDeadline {
    /// Expires after `seconds`, or when `shutdown` is cancelled.
    pub fn new(seconds: u32, shutdown: &CancellationToken) -> Self {
        let interruption = shutdown.child_token();
        Self {
            seconds,
            expiry: Instant::now() + Duration::from_secs(seconds.into()),
            cancellation: interruption.child_token(),
            interruption,
        }
    }

    pub fn create_interrupt_drop_guard(&self) -> DropGuard {
        self.interruption.clone().drop_guard()
    }

    pub fn is_interrupted(&self) -> bool {
        self.interruption.is_cancelled()
    }

    pub fn cancel(&self) {
        self.cancellation.cancel();
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
    }

    pub fn check_deadline_not_expired(&self) -> Result<()> {
        match self.cancellation.is_cancelled() || Instant::now() >= self.expiry {
            true => Err(self.build_deadline_error()),
            false => Ok(()),
        }
    }

    pub async fn wait_for_deadline_or_cancellation(&self) {
        let cancelled = self.cancellation.cancelled();
        timeout_at(self.expiry, cancelled).await.ok();
    }

    /// Awaits `work`. If the deadline expires first, drops `work` and fails.
    pub async fn run_until_deadline<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            output = work => Ok(output),
            () = self.wait_for_deadline_or_cancellation() => Err(self.build_deadline_error()),
        }
    }

    fn build_deadline_error(&self) -> Error {
        if self.cancellation.is_cancelled() {
            return Error::failed("The run was stopped before completion");
        }
        Error::failed(format!("The run went over its limit of {} s", self.seconds))
            .with_hint("Raise `limits.seconds` in the task.")
    }
}
