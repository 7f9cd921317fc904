//! Receives a gateway's events about signed and denied requests, and deduplicates the denials.

use std::collections::HashSet;

use tokio::sync::mpsc;

use crate::gateway::GatewayEvent;

/// The maximum number of distinct denials that are forwarded between calls of
/// [`GatewayEventReceiver::clear_reported_denials`].
const MAX_DISTINCT_DENIALS: usize = 100;

pub struct GatewayEventReceiver {
    receiver: mpsc::Receiver<GatewayEvent>,
    reported_denials: HashSet<String>,
}

impl GatewayEventReceiver {
    pub(super) fn new(receiver: mpsc::Receiver<GatewayEvent>) -> Self {
        Self {
            receiver,
            reported_denials: HashSet::new(),
        }
    }

    /// Returns the next event, skipping denials that were already reported. Cancel-safe.
    pub async fn receive_event(&mut self) -> Option<GatewayEvent> {
        loop {
            match self.receiver.recv().await? {
                GatewayEvent::Refused { description, .. }
                    if self.reported_denials.len() >= MAX_DISTINCT_DENIALS
                        || self.reported_denials.contains(&description) => {}
                event => {
                    if let GatewayEvent::Refused { description, .. } = &event {
                        self.reported_denials.insert(description.clone());
                    }
                    return Some(event);
                }
            }
        }
    }

    pub fn clear_reported_denials(&mut self) {
        self.reported_denials.clear();
    }
}
