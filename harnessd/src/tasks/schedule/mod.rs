//! Schedules: timers of the user's service manager that run `harnessctl` on a copy of a task.

pub mod recurrence;
pub mod scheduler;
mod timer;
