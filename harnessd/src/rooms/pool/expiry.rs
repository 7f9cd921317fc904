//! Moves to the trash each thread that has been idle for `--thread-days` and holds no work.

use std::{collections::HashMap, time::Duration};

use harness_proto::Result;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep};

use super::{
    RoomPool,
    removal::{RemovalAttempt, RemovalCondition, RemovalRequest},
};
use crate::{
    domain::scope::ScopeId,
    rooms::inspect::UnpushedWorkFinder,
    util::{files, log},
};

const SCAN_INTERVAL: Duration = Duration::from_secs(3600);
/// Each check starts a sandbox and contacts the upstream.
const KEPT_THREAD_RECHECK_INTERVAL: Duration = Duration::from_secs(24 * 3600);

impl RoomPool {
    /// Scans at startup, after each change of the settings, and each `SCAN_INTERVAL`.
    pub(super) async fn run_thread_expiry_loop(self) {
        let mut config_receiver = self.config.subscribe();
        let mut kept_threads = HashMap::new();
        loop {
            kept_threads
                .retain(|_, time: &mut Instant| time.elapsed() < KEPT_THREAD_RECHECK_INTERVAL);
            let result = self.remove_expired_threads(&mut kept_threads).await;
            result.unwrap_or_else(log::warn);
            tokio::select! {
                Ok(()) = config_receiver.changed() => {}
                () = sleep(SCAN_INTERVAL) => {}
            }
        }
    }

    /// Skips the threads in `kept_threads`, and adds each expired thread that must be kept.
    async fn remove_expired_threads(
        &self,
        kept_threads: &mut HashMap<ScopeId, Instant>,
    ) -> Result<()> {
        let config = self.get_config();
        let days = config.settings.thread_days.get();
        let now = Timestamp::now();
        let request = RemovalRequest {
            condition: RemovalCondition::HasOnlyPushedWork,
            unused_since: now
                .checked_sub(SignedDuration::from_hours(24 * i64::from(days)))
                .ok(),
            removed_at: now,
        };
        let mut finder = UnpushedWorkFinder::new(&self.services, &config);
        let mut has_removed_thread = false;
        for thread in config.workspace.list_threads() {
            if kept_threads.contains_key(&thread) {
                continue;
            }
            match self
                .try_remove_scopes(vec![thread.clone()], request, &mut finder)
                .await
            {
                Ok(RemovalAttempt::Removed(_)) => {
                    log::info(format_args!(
                        "Removed thread {thread} (--thread-days {days})"
                    ));
                    has_removed_thread = true;
                }
                Ok(RemovalAttempt::Busy(_) | RemovalAttempt::RecentlyUsed) => {}
                Err(error) => {
                    log::info(&error.message);
                    kept_threads.insert(thread, Instant::now());
                }
            }
        }
        if has_removed_thread {
            let workspace = config.workspace.clone();
            files::run_blocking(move || workspace.remove_unused_mirrors()).await?;
        }
        Ok(())
    }
}
