//! Mutual exclusion between runs with the same task name or overlapping directories.

use std::path::PathBuf;

use harness_proto::{Error, Result};
use tokio::sync::watch;

use crate::util::paths;

/// Each running task's name and real writable paths, in the order of acquisition.
#[derive(Clone, Default)]
pub struct TaskLockTable(watch::Sender<Vec<(String, Vec<PathBuf>)>>);

pub struct TaskLock {
    locks: TaskLockTable,
    name: String,
    roots: Vec<PathBuf>,
}

impl TaskLockTable {
    /// Fails if the task `name` is locked already. See [`TaskLock::wait_for_overlapping_path_locks`] for `roots`.
    pub fn acquire_task_lock(&self, name: &str, roots: Vec<PathBuf>) -> Result<TaskLock> {
        if self.0.borrow().iter().any(|(holder, _)| holder == name) {
            let error = Error::busy(format!("Task {name} is running already"));
            return Err(error.with_hint("Wait for that run."));
        }
        self.0
            .send_modify(|holders| holders.push((name.into(), roots.clone())));
        Ok(TaskLock {
            locks: self.clone(),
            name: name.into(),
            roots,
        })
    }
}

impl TaskLock {
    /// Waits until no earlier lock has a root that overlaps one of this lock's.
    pub async fn wait_for_overlapping_path_locks(&self) {
        let contains_any = |outer: &[PathBuf], inner: &[PathBuf]| {
            inner
                .iter()
                .any(|root| paths::is_path_under_any_root(root, outer))
        };
        let is_first = |holders: &Vec<(String, Vec<PathBuf>)>| {
            let mut earlier = holders.iter().take_while(|(name, _)| *name != self.name);
            !earlier.any(|(_, roots)| {
                contains_any(roots, &self.roots) || contains_any(&self.roots, roots)
            })
        };
        self.locks.0.subscribe().wait_for(is_first).await.ok();
    }
}

impl Drop for TaskLock {
    fn drop(&mut self) {
        let release =
            |holders: &mut Vec<(String, _)>| holders.retain(|(name, _)| *name != self.name);
        self.locks.0.send_modify(release);
    }
}
