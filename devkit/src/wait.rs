//! Blocking waits for a condition, with a timeout that only a hang exceeds.

use std::{
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// A mutex-protected value whose changes other threads can wait for.
#[derive(Default)]
pub struct WaitableMutex<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> WaitableMutex<T> {
    /// Runs `operation` on the locked value, then wakes all waiting threads.
    pub fn with_lock<R>(&self, operation: impl FnOnce(&mut T) -> R) -> R {
        let result = operation(&mut self.value.lock().unwrap_or_else(PoisonError::into_inner));
        self.changed.notify_all();
        result
    }

    /// Blocks until `find_result` returns `Some`. Panics with `description` after [`WAIT_TIMEOUT`].
    #[track_caller]
    pub fn wait_for<R>(
        &self,
        description: &str,
        mut find_result: impl FnMut(&T) -> Option<R>,
    ) -> R {
        let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            if let Some(result) = find_result(&value) {
                return result;
            }
            assert!(
                Instant::now() < deadline,
                "timed out after {WAIT_TIMEOUT:?} waiting for {description}"
            );
            value = self
                .changed
                .wait_timeout(value, deadline - Instant::now())
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}

/// Polls `condition` until true, for state that has no change event: a file, a process, or another
/// program's output. Panics with `description` after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        assert!(
            Instant::now() < deadline,
            "timed out after {WAIT_TIMEOUT:?} waiting for {description}"
        );
        thread::sleep(Duration::from_millis(5));
    }
}
