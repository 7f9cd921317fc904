//! Enforces that the turns' thread performs no file I/O, which would delay every turn.
//!
//! Only the daemon marks a thread, after start-up. Start-up, the other modes of the program and
//! unit tests therefore pass the assertion.

use std::cell::Cell;

thread_local! {
    static IS_TURN_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Marks the current thread as the turns' thread until dropped.
#[must_use]
pub struct TurnThreadGuard(());

impl TurnThreadGuard {
    pub fn mark_current_thread() -> Self {
        IS_TURN_THREAD.set(true);
        Self(())
    }
}

impl Drop for TurnThreadGuard {
    fn drop(&mut self) {
        IS_TURN_THREAD.set(false);
    }
}

/// In a debug build, panics if called on the turns' thread.
#[track_caller]
pub fn assert_file_io_allowed() {
    debug_assert!(
        !IS_TURN_THREAD.get(),
        "file I/O on the turns' thread: move the call into `files::run_blocking`"
    );
}

#[cfg(test)]
mod tests {
    use std::{panic::catch_unwind, path::Path};

    use super::*;
    use crate::util::{files, paths};

    #[tokio::test]
    async fn file_helpers_on_turn_thread_panic_in_debug_build() {
        let resolve_root = || paths::resolve_path_symlinks(Path::new("/"));
        let guard = TurnThreadGuard::mark_current_thread();
        assert_eq!(catch_unwind(resolve_root).is_err(), cfg!(debug_assertions));
        let resolved = files::run_blocking(move || Ok(resolve_root())).await;
        assert_eq!(resolved.unwrap(), Path::new("/"));
        drop(guard);
        assert_eq!(resolve_root(), Path::new("/"));
    }
}
