//! The SQLite database and the in-memory cache of the database.
//!
//! Turns never wait for the database: reads come from an in-memory cache, and one thread performs
//! the writes asynchronously. A query sees every earlier write, unless a lock or a full disk has
//! deferred that write. This module redacts turns and events; callers redact runs and proposals.

mod approvals;
mod cache;
mod conditions;
mod database;
mod history;
mod hub_objects;
mod outbox;
mod pull_requests;
mod push_proposals;
mod recovery;
mod schema;
mod serve_state;
mod sessions;
mod tasks;
mod token_usage;

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{
        Thread, {self},
    },
    time::Duration,
};

pub use approvals::RefusedHost;
use cache::DatabaseStateCache;
use database::DatabaseWorker;
use harness_proto::{Error, ErrorContext, Result};
pub use history::TurnRequestSummary;
pub use outbox::{MAX_UPLOAD_BYTES, QueuedPost, SpoolError};
pub use push_proposals::ProposedPush;
use rusqlite::Connection;
pub use serve_state::AgentServeState;
pub use sessions::StoredSession;
use tokio::sync::{mpsc, watch};

use crate::{
    events::EventBus,
    util::{
        log,
        mailbox::{ActorMailbox, ActorOperation},
    },
};

/// Capacity of the database thread's queue of writes and queries. History writes may fill only
/// half.
const QUEUE_CAPACITY: usize = 1 << 16;
/// Time that the database thread waits for more writes to batch into one commit.
const BATCH_DELAY: Duration = Duration::from_millis(5);
const WRITE_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BATCH_SIZE: usize = 1024;

#[derive(Clone)]
pub struct Journal {
    database: ActorMailbox<DatabaseWorker>,
    thread: Thread,
    cache: Arc<Mutex<DatabaseStateCache>>,
    write_error: watch::Receiver<Option<Error>>,
    events: EventBus,
    spool_directory: Arc<Path>,
}

impl Journal {
    pub fn open(path: &Path) -> Result<Self> {
        let (database, cache) = DatabaseWorker::open(path)?;
        let write_error = database.write_error.subscribe();
        let (mailbox, messages) = ActorMailbox::with_capacity(QUEUE_CAPACITY);
        let thread = thread::Builder::new()
            .name("journal".into())
            .spawn(move || run_database_thread(database, messages));
        let journal = Self {
            database: mailbox,
            thread: thread.context("Cannot start the journal")?.thread().clone(),
            cache: Arc::new(Mutex::new(cache)),
            write_error,
            events: EventBus::default(),
            spool_directory: path.with_file_name("outbox").into(),
        };
        // Mark the turns that were running when the previous daemon exited.
        journal.queue_history_write(|db| {
            db.execute(
                "UPDATE turns SET status = 'interrupted' WHERE status = 'running'",
                [],
            )
        });
        Ok(journal)
    }

    /// Returns the bus to which recorded turns and events are also sent.
    pub fn events(&self) -> &EventBus {
        &self.events
    }

    /// Returns the error that is deferring writes, if any.
    pub fn get_database_write_error(&self) -> Option<Error> {
        self.write_error.borrow().clone()
    }

    /// Checks the database for corruption. Reads the whole file.
    pub async fn check_database_integrity(&self) -> Result<()> {
        self.run_on_database_thread(DatabaseWorker::check_database_integrity)
            .await??;
        self.get_database_write_error().map_or(Ok(()), Err)
    }

    /// Waits until every earlier write has been committed or deferred.
    pub async fn flush(&self) {
        self.run_on_database_thread(DatabaseWorker::flush_pending_writes)
            .await
            .ok();
    }

    fn lock_state_cache(&self) -> MutexGuard<'_, DatabaseStateCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn run_query<T: Send + 'static>(
        &self,
        operation: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_on_database_thread(|database| database.run_query(operation))
            .await?
    }

    async fn run_on_database_thread<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut DatabaseWorker) -> T + Send + 'static,
    ) -> Result<T> {
        // `biased` enqueues the message before the thread is unparked.
        tokio::join!(biased; self.database.call_actor(operation), async { self.thread.unpark() }).0
    }

    /// Queues `write`, which persists a change of the cache and is retried until committed.
    fn queue_state_write(
        &self,
        write: impl Fn(&Connection) -> rusqlite::Result<usize> + Send + 'static,
    ) {
        if !self
            .database
            .try_send(|database| database.state_writes.push_back(Box::new(write)))
        {
            log::warn(
                "The database write queue is full, so a state change will be lost at restart",
            );
        }
    }

    /// Queues `write`, or drops the write if the queue is at least half full.
    fn queue_history_write(
        &self,
        write: impl Fn(&Connection) -> rusqlite::Result<usize> + Send + 'static,
    ) {
        if self.database.get_free_queue_capacity() > QUEUE_CAPACITY / 2 {
            self.database
                .try_send(|database| database.history_writes.push_back(Box::new(write)));
        }
    }
}

fn run_database_thread(
    mut database: DatabaseWorker,
    mut messages: mpsc::Receiver<ActorOperation<DatabaseWorker>>,
) {
    while !messages.is_closed() || !messages.is_empty() {
        let first_message = if database.has_pending_writes() {
            None
        } else {
            messages.blocking_recv()
        };
        if messages.len() < MAX_BATCH_SIZE {
            thread::park_timeout(if first_message.is_some() || !messages.is_empty() {
                BATCH_DELAY
            } else {
                WRITE_RETRY_INTERVAL
            });
        }
        let queued_messages = std::iter::from_fn(|| messages.try_recv().ok()).take(MAX_BATCH_SIZE);
        first_message
            .into_iter()
            .chain(queued_messages)
            .for_each(|message| message(&mut database));
        database.flush_pending_writes();
    }
}
