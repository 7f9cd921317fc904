//! Token counts and daily token limits.

use std::ops::{AddAssign, Sub};

use harness_proto::{Error, Result};
use jiff::ZonedDateTime;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TokenUsage {
    /// Excludes cache reads and cache writes.
    pub input: i64,
    pub output: i64,
    pub cache_read: i64,
    pub cache_write: i64,
}

impl TokenUsage {
    /// The total that counts against a limit. Cache reads have a weight of one tenth.
    pub fn compute_weighted_token_total(self) -> i64 {
        self.input + self.output + self.cache_write + self.cache_read / 10
    }

    /// The larger value of each field.
    pub fn max_by_field(self, other: Self) -> Self {
        self.combine_token_counts(other, i64::max)
    }

    /// Adds `delta`, whose fields can be negative. No field falls below zero.
    pub fn apply_token_count_delta(&mut self, delta: Self) {
        *self = self.combine_token_counts(delta, |count, change| (count + change).max(0));
    }

    fn combine_token_counts(self, other: Self, combine: fn(i64, i64) -> i64) -> Self {
        Self {
            input: combine(self.input, other.input),
            output: combine(self.output, other.output),
            cache_read: combine(self.cache_read, other.cache_read),
            cache_write: combine(self.cache_write, other.cache_write),
        }
    }
}

impl Sub for TokenUsage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine_token_counts(other, i64::sub)
    }
}

impl AddAssign for TokenUsage {
    fn add_assign(&mut self, other: Self) {
        self.input += other.input;
        self.output += other.output;
        self.cache_read += other.cache_read;
        self.cache_write += other.cache_write;
    }
}

/// One value for each payer that a turn's tokens are charged to.
#[derive(Clone, Copy, Debug, Default)]
pub struct PerAgentRoomAndSender<T> {
    pub agent: T,
    pub room: T,
    pub sender: T,
}

pub type DailyTokenLimits = PerAgentRoomAndSender<Option<u64>>;

impl DailyTokenLimits {
    pub fn is_unlimited(&self) -> bool {
        self.agent.or(self.room).or(self.sender).is_none()
    }

    pub fn check_daily_token_limits(&self, used_today: PerAgentRoomAndSender<i64>) -> Result<()> {
        for (limit, used, subject, flag) in [
            (
                self.agent,
                used_today.agent,
                "This agent's",
                "start --daily-tokens",
            ),
            (
                self.room,
                used_today.room,
                "This room's",
                "rooms set ROOM --daily-tokens",
            ),
            (
                self.sender,
                used_today.sender,
                "Your",
                "start --sender-daily-tokens",
            ),
        ] {
            if let Some(limit) = limit.filter(|&limit| used.unsigned_abs() >= limit) {
                let zone = ZonedDateTime::now().strftime("%Z").to_string();
                let message = format!(
                    "{subject} daily limit of {limit} tokens is used up. It resets at midnight {zone}"
                );
                return Err(Error::action_required(message).with_hint(format!(
                    "The owner can raise it with `harnessctl {flag} N`."
                )));
            }
        }
        Ok(())
    }
}

/// The token usage of one sender, room or day.
#[derive(Default)]
pub struct TokenUsageEntry {
    pub name: String,
    pub tokens: TokenUsage,
    pub open_pull_request_count: u32,
    pub merged_pull_request_count: u32,
}
