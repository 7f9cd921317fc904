//! Gives a thread a directory at the thread's first turn.

use harness_proto::Result;

use super::RoomWorker;
use crate::{domain::turn::Turn, rooms::pool::setup, secrets, util::files};

const MAX_FIRST_MESSAGE_CHARACTERS: usize = 200;

impl RoomWorker {
    /// If `turn` is the first of a thread, claims the room's spare, and stores the `threadId` and
    /// the message.
    pub(super) async fn record_new_thread(&mut self, turn: &Turn) -> Result<()> {
        let (workspace, scope) = (self.spec.workspace.clone(), self.spec.get_scope());
        let record = workspace.get_thread_record(&scope);
        if scope.thread.is_none() || record.is_some_and(|record| record.thread_id.is_some()) {
            return Ok(());
        }
        let fingerprint = setup::compute_spare_fingerprint(&self.spec);
        let thread_id = turn.thread.clone();
        let first_message =
            secrets::redact_and_truncate(&turn.user_text, MAX_FIRST_MESSAGE_CHARACTERS);
        files::run_blocking(move || {
            workspace.claim_spare(&scope, &fingerprint)?;
            workspace.update_thread_record(&scope, |record| {
                record.thread_id = thread_id;
                record.first_message = first_message;
            })
        })
        .await?;
        // A `!new` before the first turn could not know the spare's directory.
        let journal = &self.services.journal;
        journal.update_stored_session(&self.spec.agent, &turn.session_key, |session| {
            if session.is_pending_restart() {
                session.directory = Some(self.spec.get_room_directory().display().to_string());
            }
        });
        self.needs_new_spare = true;
        Ok(())
    }

    /// Called when the session is open or the turn has failed, so that the build does not delay the
    /// thread's start.
    pub(super) fn request_spare_if_needed(&mut self) {
        if std::mem::take(&mut self.needs_new_spare) {
            self.spares.request_spares(vec![self.spec.room.clone()]);
        }
    }
}
