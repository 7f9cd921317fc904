//! The spare checkouts. A spare is a thread directory that no thread has claimed yet.

use harness_proto::Result;

use super::{
    AgentWorkspace,
    threads::{CheckoutStage, ThreadRecord},
};
use crate::domain::scope::ScopeId;

impl AgentWorkspace {
    /// Does no I/O.
    pub fn list_spare_records(&self) -> Vec<ThreadRecord> {
        let records = self.lock_thread_records();
        let spares = records.values().filter(|record| record.key.is_spare());
        spares.cloned().collect()
    }

    /// Gives the thread `scope` the ready spare of the same room that has `fingerprint`. Does
    /// nothing if there is no such spare, or if `scope` already has a directory.
    pub fn claim_spare(&self, scope: &ScopeId, fingerprint: &str) -> Result<()> {
        let guard = self.lock_thread_record_files();
        let spare = (self.list_spare_records().into_iter())
            .find(|spare| spare.room == scope.room && spare.is_ready_spare(fingerprint));
        let is_new =
            self.get_thread_record(scope).is_none() && !self.room_directory(scope).exists();
        if let Some(spare) = spare.filter(|spare| self.room_directory(&spare.get_scope()).is_dir())
            && let (CheckoutStage::ReadySpare(build), Some(key)) = (&spare.stage, &scope.thread)
            && is_new
        {
            let claimed = ThreadRecord {
                key: key.clone(),
                stage: CheckoutStage::ClaimedSpare(build.clone()),
                ..spare.clone()
            };
            self.replace_thread_record(&guard, &spare.get_scope(), claimed)?;
        }
        Ok(())
    }

    /// Deletes the spare `scope`, unless a thread has claimed that spare.
    pub fn delete_unclaimed_spare(&self, scope: &ScopeId) -> Result<()> {
        let guard = self.lock_thread_record_files();
        let Some(mut record) = self.get_thread_record(scope) else {
            return Ok(());
        };
        if record.stage != CheckoutStage::Unfinished {
            record.stage = CheckoutStage::Unfinished;
            self.replace_thread_record(&guard, scope, record)?;
        }
        drop(guard);
        self.delete_room(scope)
    }
}
