//! The durable queues of the daemon's posts and of the notices for an agent.
//!
//! State writes are committed in the order of the calls. To record a state change and a post
//! safely, enqueue the post first, with a deduplication key, and then write the state. After a
//! crash between the two, the caller detects the change again and the key suppresses the repeat.

mod spool;

use std::collections::{BTreeMap, HashMap};

use harness_proto::{Error, Result};
use jiff::Timestamp;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
pub use spool::{MAX_UPLOAD_BYTES, SpoolError};
use tokio::sync::watch;

use super::Journal;
use crate::{
    domain::{
        ids::AgentId,
        outbox::{self, OutboxPost, PostContent, PostTarget},
        scope::ScopeId,
    },
    secrets,
    util::{log, sha256::compute_sha256_hex},
};

/// Both limits apply separately to approval requests, to held posts and to all other posts.
const MAX_POSTS_PER_AGENT: usize = 5000;
const MAX_POSTS_PER_TARGET: usize = 500;
const MAX_POST_TEXT_BYTES: usize = 256 << 10;
/// Past this count, a scope's oldest notice is dropped.
const MAX_NOTICES_PER_SCOPE: usize = 50;
const MAX_NOTICE_CHARACTERS: usize = 4000;
/// Past this count, the older half of an agent's keys is dropped.
const MAX_KEYS_PER_AGENT: usize = 50_000;
/// The age at which an undelivered post or notice is dropped.
const RETENTION_MS: i64 = 30 * 24 * 3600 * 1000;

/// One message or upload. The serialized form is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueuedPost {
    pub target: PostTarget,
    pub content: PostContent,
    pub proposal_id: Option<String>,
    /// The random id that the message is given on the hub, so that a delivery can be looked up.
    pub message_id: String,
    pub created_ms: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentNotice {
    pub id: i64,
    pub text: String,
    created_ms: i64,
}

#[derive(Default)]
struct AgentOutbox {
    posts: BTreeMap<i64, QueuedPost>,
    /// By scope, oldest first.
    notices: HashMap<String, Vec<AgentNotice>>,
    /// The row id of each deduplication key's digest.
    keys: HashMap<String, i64>,
    /// Signals each new post.
    changes: watch::Sender<()>,
}

#[derive(Default)]
pub struct OutboxCache {
    agents: HashMap<String, AgentOutbox>,
    /// The highest row id of the three tables.
    last_id: i64,
}

/// A statement and the statement's parameters.
type SqlWrite = (&'static str, Vec<rusqlite::types::Value>);

impl OutboxCache {
    pub fn load(db: &Connection) -> rusqlite::Result<Self> {
        let mut cache = Self::default();
        let mut statement = db.prepare(
            "SELECT 'post', id, agent, post, '', 0 FROM outbox_posts
             UNION ALL SELECT 'key', id, agent, digest, '', 0 FROM outbox_keys
             UNION ALL SELECT 'notice', id, agent, text, scope, created_ms FROM agent_notices
             ORDER BY id",
        )?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let (table, id, text): (String, i64, String) = (row.get(0)?, row.get(1)?, row.get(3)?);
            cache.last_id = id;
            let outbox = cache.agents.entry(row.get(2)?).or_default();
            match table.as_str() {
                "post" => outbox.posts.extend(
                    serde_json::from_str(&text)
                        .map(|post| (id, post))
                        .map_err(|error| log::warn(format_args!("Cannot read post {id}: {error}"))),
                ),
                "key" => drop(outbox.keys.insert(text, id)),
                _ => {
                    let created_ms = row.get(5)?;
                    let notices = outbox.notices.entry(row.get(4)?).or_default();
                    notices.push(AgentNotice {
                        id,
                        text,
                        created_ms,
                    });
                }
            }
        }
        Ok(cache)
    }

    fn get_agent_outbox(&mut self, agent: &AgentId) -> &mut AgentOutbox {
        self.agents.entry(agent.to_string()).or_default()
    }

    fn allocate_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    fn insert_key(&mut self, agent: &AgentId, digest: String, writes: &mut Vec<SqlWrite>) {
        let id = self.allocate_id();
        let keys = &mut self.get_agent_outbox(agent).keys;
        if keys.len() >= MAX_KEYS_PER_AGENT {
            let mut ids: Vec<_> = keys.values().copied().collect();
            let median_id = *ids.select_nth_unstable(MAX_KEYS_PER_AGENT / 2).1;
            keys.retain(|_, id| *id >= median_id);
            writes.push((
                "DELETE FROM outbox_keys WHERE agent = ? AND id < ?",
                vec![agent.to_string().into(), median_id.into()],
            ));
        }
        keys.insert(digest.clone(), id);
        writes.push((
            "REPLACE INTO outbox_keys VALUES (?, ?, ?)",
            vec![id.into(), agent.to_string().into(), digest.into()],
        ));
    }

    fn insert_notice(
        &mut self,
        agent: &AgentId,
        scope: &ScopeId,
        text: &str,
        writes: &mut Vec<SqlWrite>,
    ) {
        let notice = AgentNotice {
            id: self.allocate_id(),
            text: secrets::redact_and_truncate(text, MAX_NOTICE_CHARACTERS),
            created_ms: Timestamp::now().as_millisecond(),
        };
        writes.push((
            "REPLACE INTO agent_notices VALUES (?, ?, ?, ?, ?)",
            vec![
                notice.id.into(),
                agent.to_string().into(),
                scope.to_string().into(),
                notice.text.clone().into(),
                notice.created_ms.into(),
            ],
        ));
        let notices_by_scope = &mut self.get_agent_outbox(agent).notices;
        let notices = notices_by_scope.entry(scope.to_string()).or_default();
        notices.push(notice);
        if notices.len() > MAX_NOTICES_PER_SCOPE {
            writes.push(build_notice_deletion(notices.remove(0).id));
        }
    }
}

fn build_notice_deletion(id: i64) -> SqlWrite {
    ("DELETE FROM agent_notices WHERE id = ?", vec![id.into()])
}

fn build_post_deletion(id: i64) -> SqlWrite {
    ("DELETE FROM outbox_posts WHERE id = ?", vec![id.into()])
}

/// Redacts `content`, and splits a text into messages unless the text will lead a reply.
fn prepare_post_parts(content: PostContent, is_redacted: bool, is_held: bool) -> Vec<PostContent> {
    let PostContent::Text(mut text) = content else {
        return vec![content];
    };
    if !is_redacted {
        text = secrets::redact_all_live_secrets(&text).into_owned();
    }
    if text.len() > MAX_POST_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_POST_TEXT_BYTES));
        text.push_str("\n\n(The rest is omitted: a post has at most 256 KiB.)");
    }
    if is_held {
        return vec![PostContent::Text(outbox::escape_bulk_mentions(&text))];
    }
    let messages = outbox::split_into_messages(&text);
    messages.into_iter().map(PostContent::Text).collect()
}

impl Journal {
    /// Stores `post` for delivery, without waiting. Returns `false` if the deduplication key is
    /// known. Fails, and stores nothing, if the outbox is full.
    pub fn enqueue_post(&self, agent: &AgentId, post: OutboxPost) -> Result<bool> {
        let parts = prepare_post_parts(post.content, post.is_redacted, post.target.is_held());
        let digest = post.deduplication_key.map(|key| compute_sha256_hex(&key));
        let cache = &mut self.lock_state_cache().outbox;
        let outbox = cache.get_agent_outbox(agent);
        if digest
            .as_ref()
            .is_some_and(|key| outbox.keys.contains_key(key))
        {
            return Ok(false);
        }
        let posts_in_quota = outbox.posts.values().filter(|queued| {
            queued.proposal_id.is_some() == post.proposal_id.is_some()
                && queued.target.is_held() == post.target.is_held()
        });
        let has_same_target = |queued: &&QueuedPost| queued.target == post.target;
        let target_count = posts_in_quota.clone().filter(has_same_target).count();
        if posts_in_quota.count() + parts.len() > MAX_POSTS_PER_AGENT
            || target_count + parts.len() > MAX_POSTS_PER_TARGET
        {
            return Err(Error::busy(format!(
                "The outbox is full: the limits are {MAX_POSTS_PER_AGENT} undelivered posts per \
                 agent and {MAX_POSTS_PER_TARGET} per conversation"
            )));
        }
        let mut writes = Vec::new();
        for content in parts {
            let id = cache.allocate_id();
            let queued = QueuedPost {
                target: post.target.clone(),
                content,
                proposal_id: post.proposal_id.clone(),
                message_id: hex::encode(rand::random::<[u8; 12]>()),
                created_ms: Timestamp::now().as_millisecond(),
            };
            let json = serde_json::json!(queued).to_string();
            writes.push((
                "REPLACE INTO outbox_posts VALUES (?, ?, ?)",
                vec![id.into(), agent.to_string().into(), json.into()],
            ));
            cache.get_agent_outbox(agent).posts.insert(id, queued);
        }
        if let Some((scope, text)) = &post.agent_notice {
            cache.insert_notice(agent, scope, text, &mut writes);
        }
        if let Some(digest) = digest {
            cache.insert_key(agent, digest, &mut writes);
        }
        self.queue_outbox_writes(writes);
        cache.get_agent_outbox(agent).changes.send_replace(());
        Ok(true)
    }

    /// Stores `text`, which the agent is told at the start of the next turn in `scope`.
    pub fn enqueue_agent_notice(&self, agent: &AgentId, scope: ScopeId, text: impl AsRef<str>) {
        let mut writes = Vec::new();
        let cache = &mut self.lock_state_cache().outbox;
        cache.insert_notice(agent, &scope, text.as_ref(), &mut writes);
        self.queue_outbox_writes(writes);
    }

    /// Returns the notices for `scope`, oldest first. The notices remain stored.
    pub fn list_agent_notices(&self, agent: &AgentId, scope: &ScopeId) -> Vec<AgentNotice> {
        let cache = &mut self.lock_state_cache().outbox;
        let notices = cache
            .get_agent_outbox(agent)
            .notices
            .get(&scope.to_string());
        notices.cloned().unwrap_or_default()
    }

    /// Deletes the notices for `scope` whose id is at most `last_id`.
    pub fn delete_agent_notices(&self, agent: &AgentId, scope: &ScopeId, last_id: i64) {
        let cache = &mut self.lock_state_cache().outbox;
        let notices_by_scope = &mut cache.get_agent_outbox(agent).notices;
        let notices = notices_by_scope.remove(&scope.to_string());
        let (deleted, kept): (Vec<_>, Vec<_>) = notices
            .into_iter()
            .flatten()
            .partition(|notice| notice.id <= last_id);
        if !kept.is_empty() {
            notices_by_scope.insert(scope.to_string(), kept);
        }
        let deletions = deleted
            .iter()
            .map(|notice| build_notice_deletion(notice.id));
        self.queue_outbox_writes(deletions.collect());
    }

    /// Returns a receiver that is notified of each new post of `agent`.
    pub fn subscribe_to_outbox(&self, agent: &AgentId) -> watch::Receiver<()> {
        let cache = &mut self.lock_state_cache().outbox;
        cache.get_agent_outbox(agent).changes.subscribe()
    }

    /// Returns the posts that `filter` accepts, with the row ids. `filter` sees the oldest first.
    pub fn list_queued_posts(
        &self,
        agent: &AgentId,
        mut filter: impl FnMut(&QueuedPost) -> bool,
    ) -> Vec<(i64, QueuedPost)> {
        let cache = &mut self.lock_state_cache().outbox;
        let posts = cache.get_agent_outbox(agent).posts.iter();
        posts
            .filter(|(_, post)| filter(post))
            .map(|(id, post)| (*id, post.clone()))
            .collect()
    }

    pub fn delete_queued_post(&self, agent: &AgentId, id: i64) {
        let cache = &mut self.lock_state_cache().outbox;
        if cache.get_agent_outbox(agent).posts.remove(&id).is_some() {
            self.queue_outbox_writes(vec![build_post_deletion(id)]);
        }
    }

    /// Deletes the posts and notices that are older than `RETENTION_MS`.
    pub(super) fn delete_expired_outbox_records(&self) {
        let cutoff_ms = Timestamp::now().as_millisecond() - RETENTION_MS;
        let mut writes = Vec::new();
        let cache = &mut self.lock_state_cache().outbox;
        for outbox in cache.agents.values_mut() {
            let posts = outbox
                .posts
                .extract_if(.., |_, post| post.created_ms < cutoff_ms);
            writes.extend(posts.map(|(id, _)| build_post_deletion(id)));
            outbox.notices.retain(|_, notices| {
                let expired = notices.extract_if(.., |notice| notice.created_ms < cutoff_ms);
                writes.extend(expired.map(|notice| build_notice_deletion(notice.id)));
                !notices.is_empty()
            });
        }
        self.queue_outbox_writes(writes);
    }

    pub(super) fn delete_agent_outbox(&self, agent: &AgentId) {
        let cache = &mut self.lock_state_cache().outbox;
        let outbox = cache.get_agent_outbox(agent);
        outbox.posts.clear();
        outbox.notices.clear();
        outbox.keys.clear();
        let statements = [
            "DELETE FROM outbox_posts WHERE agent = ?",
            "DELETE FROM outbox_keys WHERE agent = ?",
            "DELETE FROM agent_notices WHERE agent = ?",
        ];
        let writes = statements.map(|sql| (sql, vec![agent.to_string().into()]));
        self.queue_outbox_writes(writes.into());
    }

    /// Queues `writes` for one transaction. Callers hold the cache's lock, so that the database
    /// sees the changes in the cache's order.
    fn queue_outbox_writes(&self, writes: Vec<SqlWrite>) {
        if writes.is_empty() {
            return;
        }
        self.queue_state_write(move |db| {
            writes
                .iter()
                .map(|(sql, parameters)| {
                    db.prepare_cached(sql)?
                        .execute(rusqlite::params_from_iter(parameters))
                })
                .sum()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn outbox_after_reopen_keeps_posts_notices_and_keys() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (agent, scope) = (AgentId::local(), "r/t".parse::<ScopeId>().unwrap());
        let post = OutboxPost::from_text(PostTarget::AgentRoom, "merged")
            .with_deduplication_key("pull/1")
            .with_agent_notice(scope.clone(), "first");
        let journal = Journal::open(file.path()).unwrap();
        assert!(journal.enqueue_post(&agent, post.clone()).unwrap());
        journal.enqueue_agent_notice(&agent, scope.clone(), "second");
        let posts = journal.list_queued_posts(&agent, |_| true);
        journal.flush().await;

        let journal = Journal::open(file.path()).unwrap();
        assert_eq!(journal.list_queued_posts(&agent, |_| true), posts);
        let notices = journal.list_agent_notices(&agent, &scope);
        assert_eq!([&notices[0].text, &notices[1].text], ["first", "second"]);
        journal.delete_queued_post(&agent, posts[0].0);
        journal.delete_agent_notices(&agent, &scope, notices[0].id);
        journal.flush().await;

        let journal = Journal::open(file.path()).unwrap();
        assert!(!journal.enqueue_post(&agent, post).unwrap());
        assert_eq!(journal.list_queued_posts(&agent, |_| true), []);
        assert_eq!(journal.list_agent_notices(&agent, &scope), notices[1..]);
    }

    #[test]
    fn outbox_full_of_approval_requests_and_held_posts_accepts_other_post() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let journal = Journal::open(file.path()).unwrap();
        let try_enqueue = |post| journal.enqueue_post(&AgentId::local(), post).is_ok();
        let owner_post = OutboxPost::from_text(PostTarget::AgentRoom, "text");
        let approval_count = (0..=MAX_POSTS_PER_TARGET)
            .filter(|_| try_enqueue(owner_post.clone().with_proposal_id("p")))
            .count();
        let held_count = (0..=MAX_POSTS_PER_AGENT)
            .filter(|index| {
                let target = PostTarget::Conversation(outbox::Conversation {
                    room: "r".parse().unwrap(),
                    session_key: index.to_string(),
                    thread: None,
                });
                try_enqueue(OutboxPost::from_text(target, "text"))
            })
            .count();
        assert_eq!(approval_count, MAX_POSTS_PER_TARGET);
        assert_eq!(held_count, MAX_POSTS_PER_AGENT);
        assert!(try_enqueue(owner_post));
    }

    #[test]
    fn outbox_with_full_target_refuses_only_that_target() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let journal = Journal::open(file.path()).unwrap();
        let enqueue_text =
            |target| journal.enqueue_post(&AgentId::local(), OutboxPost::from_text(target, "text"));
        assert!((0..MAX_POSTS_PER_TARGET).all(|_| enqueue_text(PostTarget::AgentRoom).is_ok()));
        assert!(enqueue_text(PostTarget::AgentRoom).is_err());
        assert!(enqueue_text(PostTarget::Room("r".parse().unwrap())).is_ok());
    }
}
