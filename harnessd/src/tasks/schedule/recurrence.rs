//! Computes the times at which a scheduled task is due.

use std::{fmt, str::FromStr};

use harness_proto::{Error, Result};
use jiff::{SignedDuration, Timestamp, ZonedDateTime, civil::Time, tz::TimeZone};

/// A timer counts from boot, and pauses during suspend. For a longer interval the timer therefore
/// fires at least this often, and the daemon decides whether the task is due.
const MAX_TIMER_PERIOD_SECONDS: u32 = 600;
/// The delay after which a run counts as missed.
const MISSED_RUN_GRACE_PERIOD: SignedDuration = SignedDuration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaskRecurrence {
    Interval(u32),
    Daily(Time),
}

impl TaskRecurrence {
    pub fn new(every_seconds: u64, daily: &str) -> Result<Self> {
        match (u32::try_from(every_seconds), Time::strptime("%H:%M", daily)) {
            (Ok(seconds @ 1..), _) if daily.is_empty() => Ok(Self::Interval(seconds)),
            (Ok(0), Ok(time)) => Ok(Self::Daily(time)),
            _ => Err(Error::invalid_usage("Invalid schedule").with_hint(
                "Give --every with a time such as 1h, or --daily with one such as 03:00.",
            )),
        }
    }

    /// Returns the timer's period in seconds, for a run interval of `seconds`.
    pub(super) fn compute_timer_period(seconds: u32) -> u32 {
        seconds / seconds.div_ceil(MAX_TIMER_PERIOD_SECONDS)
    }

    pub fn compute_next_run_time(self, last_run: Timestamp, zone: TimeZone) -> Option<Timestamp> {
        match self {
            Self::Interval(seconds) => last_run
                .checked_add(SignedDuration::from_secs(seconds.into()))
                .ok(),
            Self::Daily(time) => {
                let day = ZonedDateTime::new(last_run, zone.clone()).date();
                let to_timestamp =
                    |day: jiff::civil::Date| zone.to_timestamp(day.to_datetime(time)).ok();
                to_timestamp(day)
                    .filter(|today| *today > last_run)
                    .or_else(|| to_timestamp(day.tomorrow().ok()?))
            }
        }
    }

    /// Whether a firing of the timer at `now` is the nearest one to the next run.
    pub(super) fn is_scheduled_run_due(self, last_run: Timestamp, now: Timestamp) -> bool {
        let Self::Interval(seconds @ MAX_TIMER_PERIOD_SECONDS..) = self else {
            return true;
        };
        let elapsed_seconds = now.duration_since(last_run).as_secs();
        // A negative value means that the clock was set back, and the wait would be unbounded.
        elapsed_seconds < 0
            || elapsed_seconds >= (seconds - Self::compute_timer_period(seconds) / 2).into()
    }

    /// Whether the timer should by `now` have started the run that was due at `next_run`.
    pub fn is_scheduled_run_missed(self, next_run: Timestamp, now: Timestamp) -> bool {
        let period = match self {
            Self::Interval(seconds) => Self::compute_timer_period(seconds),
            Self::Daily(_) => 0,
        };
        now.duration_since(next_run)
            > MISSED_RUN_GRACE_PERIOD + SignedDuration::from_secs((period / 2).into())
    }
}

impl fmt::Display for TaskRecurrence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Interval(seconds) => {
                write!(f, "every {:#}", SignedDuration::from_secs(seconds.into()))
            }
            Self::Daily(time) => write!(f, "daily at {}", time.strftime("%H:%M")),
        }
    }
}

impl FromStr for TaskRecurrence {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let interval = text
            .strip_prefix("every ")
            .and_then(|time| time.parse::<SignedDuration>().ok());
        Self::new(
            interval.map_or(0, |interval| interval.as_secs().unsigned_abs()),
            text.strip_prefix("daily at ").unwrap_or_default(),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn daily_recurrence_uses_local_time() {
        let daily: TaskRecurrence = "daily at 03:00".parse().unwrap();
        let next_run = |last_run: &str| {
            daily
                .compute_next_run_time(
                    last_run.parse().unwrap(),
                    TimeZone::fixed(jiff::tz::offset(2)),
                )
                .unwrap()
                .to_string()
        };
        assert_eq!(next_run("2027-01-04T00:59:00Z"), "2027-01-04T01:00:00Z");
        assert_eq!(next_run("2027-01-04T01:00:00Z"), "2027-01-05T01:00:00Z");
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn interval_recurrence_holds_for_any_timer_offset(
           seconds in 600_u32..2_000_000,
           offset in 0_i64..600,
        ) {
            let interval = TaskRecurrence::Interval(seconds);
            prop_assert_eq!(interval.to_string().parse(), Ok(interval));
            let period = i64::from(TaskRecurrence::compute_timer_period(seconds));
            let mut firings = (0..)
               .map(|number| Timestamp::from_second(offset % period + number * period).unwrap());
            let run = firings.find(|&now| interval.is_scheduled_run_due(Timestamp::UNIX_EPOCH, now)).unwrap();
            prop_assert!((run.as_second() - i64::from(seconds)).abs() <= period / 2 + 1);
            let due_at = Timestamp::from_second(seconds.into()).unwrap();
            prop_assert!(!interval.is_scheduled_run_missed(due_at, run));
        }
    }
}
