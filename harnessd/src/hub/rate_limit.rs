//! The timing of relay connection attempts: exponential backoff, and the hub's rate limit of five
//! upgrades a minute for each token.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use crate::{secrets::Secret, store::Journal, util::sha256};

const MAX_ATTEMPTS_PER_WINDOW: usize = 5;
/// The hub's 60-second window, plus one second for network latency.
const RATE_LIMIT_WINDOW: Duration = Duration::from_secs(61);

/// The delay after `failure_count` consecutive failures. `jitter` is from 0 to 1.
pub fn compute_reconnect_backoff(failure_count: u32, jitter: f64) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(failure_count).min(60)).mul_f64(1.0 - jitter / 5.0)
}

/// The expiry time of each recent attempt, oldest first.
#[derive(Default)]
struct ConnectAttemptWindow(Vec<Instant>);

impl ConnectAttemptWindow {
    fn get_next_allowed_attempt_time(&self, now: Instant) -> Instant {
        self.0
            .iter()
            .rev()
            .nth(MAX_ATTEMPTS_PER_WINDOW - 1)
            .map_or(now, |&expires_at| expires_at.max(now))
    }

    fn try_acquire_connect_attempt(&mut self, now: Instant) -> bool {
        self.0.retain(|&expires_at| expires_at > now);
        let is_allowed = self.0.len() < MAX_ATTEMPTS_PER_WINDOW;
        self.0.extend(is_allowed.then_some(now + RATE_LIMIT_WINDOW));
        is_allowed
    }
}

/// Counts attempts on the monotonic clock. The database preserves the count across a restart.
pub(super) struct ConnectRateLimiter {
    journal: Journal,
    windows: Mutex<HashMap<String, ConnectAttemptWindow>>,
}

impl ConnectRateLimiter {
    pub(super) fn new(journal: Journal) -> Self {
        Self {
            journal,
            windows: Mutex::default(),
        }
    }

    pub(super) fn get_next_allowed_attempt_time(&self, token: &Secret) -> Instant {
        self.with_connect_attempt_window(token, |window| {
            window.get_next_allowed_attempt_time(Instant::now())
        })
    }

    /// Records an attempt with `token` if the rate limit allows one now. Returns `false` otherwise.
    pub(super) async fn try_acquire_connect_attempt(&self, token: &Secret) -> bool {
        let is_acquired = self.with_connect_attempt_window(token, |window| {
            window.try_acquire_connect_attempt(Instant::now())
        });
        if is_acquired {
            let now_ms = Timestamp::now().as_millisecond();
            self.journal.record_connection_attempt(
                hash_token(token),
                now_ms,
                now_ms - RATE_LIMIT_WINDOW.as_millis() as i64,
            );
            self.journal.flush().await;
        }
        is_acquired
    }

    fn with_connect_attempt_window<T>(
        &self,
        token: &Secret,
        operation: impl FnOnce(&mut ConnectAttemptWindow) -> T,
    ) -> T {
        let restore_window = || {
            let now_ms = Timestamp::now().as_millisecond();
            let age = |at_ms: i64| Duration::from_millis((now_ms - at_ms).try_into().unwrap_or(0));
            let stored = self
                .journal
                .list_stored_connection_attempts(&hash_token(token));
            ConnectAttemptWindow(
                stored
                    .into_iter()
                    .map(|at_ms| Instant::now() + RATE_LIMIT_WINDOW.saturating_sub(age(at_ms)))
                    .collect(),
            )
        };
        operation(
            self.windows
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(hash_token(token))
                .or_insert_with(restore_window),
        )
    }
}

fn hash_token(token: &Secret) -> String {
    sha256::compute_sha256_hex(token.expose_plaintext())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn backoff_after_failures_doubles_up_to_one_minute() {
        assert_eq!(
            [0, 1, 5, 6, u32::MAX].map(|failure_count| compute_reconnect_backoff(
                failure_count,
                0.0
            )
            .as_secs()),
            [1, 2, 32, 60, 60]
        );
        assert_eq!(compute_reconnect_backoff(9, 1.0).as_secs(), 48);
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn rate_limit_is_exact(
            gaps in prop::collection::vec(0_u64..20_000, 0..60),
        ) {
            let mut window = ConnectAttemptWindow::default();
            let mut now = Instant::now();
            let mut attempts = Vec::new();
            for gap in gaps {
                now += Duration::from_millis(gap);
                let allowed_at = window.get_next_allowed_attempt_time(now);
                let too_early = allowed_at - Duration::from_millis(1);
                prop_assert!(allowed_at == now || !window.try_acquire_connect_attempt(too_early));
                now = allowed_at;
                prop_assert!(window.try_acquire_connect_attempt(now));
                attempts.push(now);
            }
            let mut spans = attempts.windows(MAX_ATTEMPTS_PER_WINDOW + 1);
            prop_assert!(spans.all(|span| span[MAX_ATTEMPTS_PER_WINDOW] - span[0] >= RATE_LIMIT_WINDOW));
        }
    }
}
