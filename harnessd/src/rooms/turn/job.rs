//! The work item that the pool sends to a room's worker for one turn.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

use super::stop::TurnStopCause;
use crate::domain::{
    token_usage::DailyTokenLimits,
    turn::{SteerTurnRequest, Turn, TurnEvent},
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub struct DispatchedTurn {
    pub turn: Turn,
    pub deadline: Instant,
    pub limits: DailyTokenLimits,
    pub events: mpsc::Sender<TurnEvent>,
    pub stop_receiver: watch::Receiver<Option<TurnStopCause>>,
    pub steers: mpsc::Receiver<SteerTurnRequest>,
    /// Whether the turn accepts steers. Unset until the prompt is sent.
    pub is_steerable: Arc<OnceLock<bool>>,
}

impl DispatchedTurn {
    /// Waits until a turn whose prompt is not yet sent must stop, and returns the cause. Meanwhile
    /// forwards each new `progress` message. Each message, new or not, restarts `idle_timeout`.
    pub async fn wait_for_stop_before_prompt(
        &mut self,
        idle_timeout: Duration,
        mut progress: watch::Receiver<String>,
    ) -> TurnStopCause {
        // Even an expired timer fires only on the next tick.
        if self.deadline <= Instant::now() {
            return TurnStopCause::DeadlineBeforeStart;
        }
        let forward_progress = async {
            // The delay suppresses the progress of steps that finish quickly.
            tokio::time::sleep(PROGRESS_INTERVAL.min(idle_timeout)).await;
            let mut last_message = String::new();
            while let Ok(Ok(())) = tokio::time::timeout(
                idle_timeout.saturating_sub(PROGRESS_INTERVAL),
                progress.changed(),
            )
            .await
            {
                let message = progress.borrow_and_update().clone();
                let event = TurnEvent::from_wait_reason(&message);
                if message != last_message && self.events.try_send(event).is_ok() {
                    last_message = message;
                }
                tokio::time::sleep(PROGRESS_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            stop = self.stop_receiver.wait_for(Option::is_some) => {
                stop.ok().and_then(|stop| *stop).unwrap_or(TurnStopCause::Shutdown)
            }
            () = self.events.closed() => TurnStopCause::Cancelled,
            () = sleep_until(self.deadline) => TurnStopCause::DeadlineBeforeStart,
            () = forward_progress => TurnStopCause::IdleTimeout(idle_timeout),
        }
    }
}
