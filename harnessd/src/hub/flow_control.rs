//! Flow control: tracks the relay's undelivered bytes and throughput. No I/O; the caller supplies
//! the time.
//!
//! The kernel buffers megabytes, so a completed write does not indicate delivery. A pong does: the
//! hub sends one only after reading all earlier frames. Each large frame is therefore followed by a
//! ping whose payload is the total number of bytes sent.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// Up to this many bytes cause no delay, even on a slow connection, and need no ping.
const PING_THRESHOLD_BYTES: u64 = 16 << 10;
/// Above this many bytes in flight, no more turn events are read.
const MAX_UNDELIVERED_BYTES: u64 = 256 << 10;
/// The maximum time for which one text chunk may occupy the connection.
const MAX_CHUNK_DURATION: Duration = Duration::from_secs(2);
/// The chunk size limit until the throughput has been measured.
const INITIAL_CHUNK_BYTES: usize = 64 << 10;
/// A connection with a lower throughput is considered dead.
const MIN_BYTES_PER_SECOND: u64 = 10_000;

#[derive(Default)]
pub(super) struct RelayFlowControl {
    sent_bytes: u64,
    delivered_bytes: u64,
    /// The highest byte count in any pong, including a pong for a ping that is not pending.
    acknowledged_bytes: u64,
    /// The byte count and send time of each ping that has no pong yet.
    pending_pings: VecDeque<(u64, Instant)>,
    last_pong_at: Option<Instant>,
    max_chunk_bytes: usize,
}

impl RelayFlowControl {
    /// Records a frame of `bytes` bytes. Returns the payload of the ping to send next, if required.
    pub fn record_sent_frame(&mut self, bytes: usize, now: Instant) -> Option<[u8; 8]> {
        self.sent_bytes += bytes as u64;
        let pinged_bytes = self
            .pending_pings
            .back()
            .map_or(self.delivered_bytes, |&(count, _)| count);
        (self.sent_bytes - pinged_bytes > PING_THRESHOLD_BYTES).then(|| {
            self.pending_pings.push_back((self.sent_bytes, now));
            self.sent_bytes.to_be_bytes()
        })
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    pub fn acknowledged_bytes(&self) -> u64 {
        self.acknowledged_bytes
    }

    pub fn record_pong(&mut self, payload: &[u8], now: Instant) {
        let Ok(count) = payload.try_into().map(u64::from_be_bytes) else {
            return;
        };
        if count <= self.sent_bytes {
            self.acknowledged_bytes = count.max(self.acknowledged_bytes);
        }
        // The hub may send a pong for only the last of several pings.
        let Some(&(_, sent_at)) = self
            .pending_pings
            .front()
            .filter(|&&(first, _)| (first..=self.sent_bytes).contains(&count))
        else {
            return;
        };
        let elapsed = now - self.last_pong_at.map_or(sent_at, |last| last.max(sent_at));
        let bytes = (count - self.delivered_bytes) as f64;
        self.max_chunk_bytes = (bytes * MAX_CHUNK_DURATION.div_duration_f64(elapsed)) as usize;
        self.pending_pings
            .retain(|&(ping_count, _)| ping_count > count);
        self.delivered_bytes = count;
        self.last_pong_at = Some(now);
    }

    /// The maximum size of the next text chunk, or `None` while an earlier chunk is in flight.
    pub fn get_max_text_chunk_bytes(&self) -> Option<usize> {
        self.pending_pings
            .is_empty()
            .then_some(self.max_chunk_bytes.max(INITIAL_CHUNK_BYTES))
    }

    pub fn has_capacity_for_turn_events(&self) -> bool {
        self.sent_bytes - self.delivered_bytes <= MAX_UNDELIVERED_BYTES
    }

    /// The maximum time that the hub may need to read the bytes in flight before sending a pong.
    pub fn estimate_backlog_drain_time(&self) -> Duration {
        Duration::from_secs(
            self.pending_pings
                .back()
                .map_or(0, |&(count, _)| count - self.delivered_bytes)
                / MIN_BYTES_PER_SECOND,
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn flow_control_at_any_bandwidth_bounds_chunk_duration(
            bytes_per_second in 30_000_u64..50_000_000,
            growth in prop::collection::vec(0_usize..300_000, 1..40),
        ) {
            let mut flow_control = RelayFlowControl::default();
            let mut now = Instant::now();
            let mut text_length = 0;
            let mut unread = 0;
            for increment in growth {
                text_length += increment;
                let bytes = text_length.min(flow_control.get_max_text_chunk_bytes().unwrap());
                unread += bytes;
                if let Some(ping) = flow_control.record_sent_frame(bytes, now) {
                    prop_assert_eq!(flow_control.get_max_text_chunk_bytes(), None);
                    let seconds = std::mem::take(&mut unread) as f64 / bytes_per_second as f64;
                    let elapsed = Duration::from_secs_f64(seconds);
                    prop_assert!(elapsed < 2 * MAX_CHUNK_DURATION);
                    now += elapsed;
                    flow_control.record_pong(&ping, now);
                }
            }
        }
    }
}
