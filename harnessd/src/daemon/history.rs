//! The `history` and `watch` commands.

use futures_util::{Stream, StreamExt};
use harness_proto::{
    Result,
    names::{EventKind, UsageGrouping},
};
use tokio_stream::wrappers::{BroadcastStream, errors::BroadcastStreamRecvError::Lagged};

use super::{AgentSelector, Daemon};
use crate::domain::{
    history::{HistoryEvent, HistoryFilter, HistoryListing, HistoryQuery},
    token_usage::TokenUsageEntry,
};

const MAX_HISTORY_ROWS: usize = 10_000;

impl Daemon {
    /// An unspecified `agent` or `room` matches all, here and in [`Self::stream_history_events`].
    pub async fn get_turn_and_event_history(
        &self,
        agent: AgentSelector,
        mut query: HistoryQuery,
    ) -> Result<HistoryListing> {
        query.limit = match query.limit {
            0 => MAX_HISTORY_ROWS,
            limit => limit.min(MAX_HISTORY_ROWS),
        };
        query.scope.agent = self.resolve_agent_filter(agent).await?;
        self.services.journal.query_history(query).await
    }

    pub async fn stream_history_events(
        &self,
        agent: AgentSelector,
        room: Option<String>,
    ) -> Result<impl Stream<Item = HistoryEvent> + use<>> {
        let agent = self.resolve_agent_filter(agent).await?;
        let filter = HistoryFilter { agent, room };
        let events = BroadcastStream::new(self.services.journal.events().subscribe_events());
        Ok(events.filter_map(move |event| {
            std::future::ready(match event {
                Ok(event) => filter.matches_event(&event).then_some(event),
                Err(Lagged(missed_count)) => Some(HistoryEvent::new(
                    EventKind::Missed,
                    format!("{missed_count} events, because this watcher fell behind"),
                )),
            })
        }))
    }

    /// Returns the id of the named agent, or `None` for all agents.
    async fn resolve_agent_filter(&self, selector: AgentSelector) -> Result<Option<String>> {
        let id = self.resolve_optional_agent_id(selector).await?;
        Ok(id.map(|id| id.to_string()))
    }
}

impl Daemon {
    /// Returns token usage by `group`, in whole days, starting with the date of `since_ms`
    /// milliseconds ago.
    pub async fn get_token_usage(
        &self,
        agent: AgentSelector,
        group: UsageGrouping,
        since_ms: i64,
    ) -> Result<Vec<TokenUsageEntry>> {
        let agent = self.resolve_agent_filter(agent).await?;
        let period_start =
            jiff::ZonedDateTime::now().saturating_sub(jiff::SignedDuration::from_millis(since_ms));
        let (journal, first_day) = (&self.services.journal, period_start.date());
        let mut entries = journal
            .query_token_usage(agent.clone(), group, first_day)
            .await?;
        journal.add_pull_request_counts(&mut entries, agent.as_deref(), group, first_day);
        Ok(entries)
    }
}
