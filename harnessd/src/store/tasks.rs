//! Storage of task runs, task proposals and schedules.

use harness_proto::{Error, Result};
use jiff::Timestamp;
use rusqlite::{OptionalExtension, Row, types::Type};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Journal, history};
use crate::domain::{
    proposal::Proposal,
    task_run::{TaskRun, TaskSchedule},
};

const MAX_LISTED_RUNS: u32 = 20;

impl Journal {
    /// Waits until `run` is committed or the write is deferred. The run continues in both cases.
    pub async fn store_task_run(&self, run: &TaskRun) {
        let row = (
            run.id.clone(),
            run.started_ms,
            run.outcome.to_string(),
            json!(run).to_string(),
        );
        self.queue_history_write(move |db| {
            db.execute("REPLACE INTO runs VALUES (?, ?, ?, ?)", row.clone())
        });
        self.flush().await;
    }

    /// Marks and returns the runs that were in progress when the previous daemon exited.
    pub async fn mark_interrupted_task_runs(&self) -> Result<Vec<TaskRun>> {
        let sql = "UPDATE runs SET outcome = 'interrupted' WHERE outcome = 'running' RETURNING \
                    record, outcome";
        self.run_query(move |db| {
            db.prepare(sql)?
                .query_map([], parse_task_run_row)?
                .collect()
        })
        .await
    }

    /// Returns the run with id `name`, or else the newest run of the task `name`. Run ids in
    /// `preferred` take precedence over newer runs.
    pub async fn find_task_run(
        &self,
        name: String,
        preferred: Option<Vec<String>>,
    ) -> Result<TaskRun> {
        let not_found_error = Error::invalid_usage(format!("There is no run or task `{name}`"))
            .with_hint("`harnessctl task list` lists them.");
        let sql = "SELECT record, outcome FROM runs WHERE id = ?1 OR record ->> '$.task' = ?1 \
                    ORDER BY id = ?1 DESC, id IN (SELECT value FROM json_each(?2)) DESC, \
                    started_ms DESC LIMIT 1";
        let preferred = json!(preferred.unwrap_or_default()).to_string();
        let query = self.run_query(move |db| {
            db.query_row(sql, [&name, &preferred], parse_task_run_row)
                .optional()
        });
        query.await?.ok_or(not_found_error)
    }

    /// Returns the newest run of each task.
    pub async fn list_latest_runs_by_task(&self) -> Result<Vec<TaskRun>> {
        let sql = "SELECT record, outcome FROM runs JOIN (SELECT rowid AS newest, \
                      max(started_ms) FROM runs GROUP BY record ->> '$.task') \
                      ON runs.rowid = newest";
        self.run_query(move |db| {
            db.prepare(sql)?
                .query_map([], parse_task_run_row)?
                .collect()
        })
        .await
    }

    /// Returns the newest runs, without `steps`.
    pub async fn list_recent_task_runs(&self) -> Result<Vec<TaskRun>> {
        self.run_query(move |db| {
            db.prepare(
                "SELECT json_remove(record, '$.steps'), outcome FROM runs ORDER BY started_ms DESC \
             LIMIT ?",
            )?
            .query_map([MAX_LISTED_RUNS], parse_task_run_row)?
            .collect()
        })
        .await
    }

    pub async fn store_proposal(
        &self,
        task: String,
        proposal: Proposal,
        payload: String,
    ) -> Result<()> {
        let row = (
            proposal.id.clone(),
            task,
            json!(proposal).to_string(),
            payload,
        );
        self.run_query(move |db| {
            db.execute("REPLACE INTO proposals VALUES (?, ?, ?, ?)", row.clone())
                .map(drop)
        })
        .await
    }

    /// Returns the proposals of tasks and of pushes.
    pub async fn list_stored_proposals(&self) -> Result<Vec<Proposal>> {
        let mut proposals = self.list_task_proposals().await?;
        proposals.extend(self.list_pending_push_proposals().await?);
        Ok(proposals)
    }

    async fn list_task_proposals(&self) -> Result<Vec<Proposal>> {
        self.run_query(move |db| {
            db.prepare_cached("SELECT shown FROM proposals")?
                .query_map([], parse_json_column)?
                .collect()
        })
        .await
    }

    pub async fn take_stored_proposal_payload(&self, id: String) -> Result<Option<String>> {
        self.run_query(move |db| {
            db.query_row(
                "DELETE FROM proposals WHERE id = ? RETURNING payload",
                [&id],
                |row| row.get(0),
            )
            .optional()
        })
        .await
    }

    /// Returns when the waiting proposal `id` was stored.
    pub async fn get_proposal_creation_time(&self, id: String) -> Result<Option<Timestamp>> {
        let sql = "SELECT shown ->> '$.created_ms' FROM proposals WHERE id = ?";
        let created_ms =
            self.run_query(move |db| db.query_row(sql, [&id], |row| row.get(0)).optional());
        Ok(created_ms
            .await?
            .and_then(|created_ms| Timestamp::from_millisecond(created_ms).ok()))
    }

    /// Returns the runs in which an agent edited a file or ran a command.
    pub async fn list_runs_with_agent_steps(&self) -> Result<Vec<TaskRun>> {
        let sql = "SELECT record, outcome FROM runs WHERE EXISTS (SELECT 1 FROM \
                    json_each(record, '$.steps') WHERE value ->> '$.kind' IN ('agent', 'edit'))";
        self.run_query(move |db| {
            db.prepare(sql)?
                .query_map([], parse_task_run_row)?
                .collect()
        })
        .await
    }

    /// The id and payload of a task's waiting proposal.
    pub async fn find_proposal_by_task_name(
        &self,
        task: String,
    ) -> Result<Option<(String, String)>> {
        let sql = "SELECT id, payload FROM proposals WHERE task = ?";
        self.run_query(move |db| db.query_row(sql, [&task], |row| row.try_into()).optional())
            .await
    }

    /// Deletes the pending proposal and the recorded rejection of `task`.
    pub fn delete_task_proposal_and_rejection(&self, task: String) {
        self.queue_state_write(move |db| {
            db.execute("DELETE FROM rejections WHERE task = ?", [&task])?;
            db.execute("DELETE FROM proposals WHERE task = ?", [&task])
        });
    }

    pub fn store_task_proposal_rejection(&self, task: String, failure: String) {
        self.queue_state_write(move |db| {
            db.execute("REPLACE INTO rejections VALUES (?, ?)", [&task, &failure])
        });
    }

    /// Returns the proof failure that was recorded when the proposal of `task` was rejected.
    pub async fn find_task_proposal_rejection(&self, task: String) -> Result<Option<String>> {
        let sql = "SELECT failure FROM rejections WHERE task = ?";
        self.run_query(move |db| db.query_row(sql, [&task], |row| row.get(0)).optional())
            .await
    }

    pub fn update_schedule_last_run_time(&self, task: String) {
        let now = Timestamp::now().as_millisecond();
        self.queue_state_write(move |db| {
            db.execute(
                "UPDATE schedules SET last_ms = ? WHERE task = ?",
                (now, &task),
            )
        });
    }

    pub async fn store_task_schedule(&self, schedule: TaskSchedule) -> Result<()> {
        let row = (
            schedule.task,
            schedule.recurrence,
            schedule.file,
            schedule.last_run_at.as_millisecond(),
        );
        self.run_query(move |db| {
            db.execute("REPLACE INTO schedules VALUES (?, ?, ?, ?)", row.clone())
                .map(drop)
        })
        .await
    }

    pub async fn delete_task_schedule(&self, task: String) -> Result<()> {
        self.run_query(move |db| {
            db.execute("DELETE FROM schedules WHERE task = ?", [&task])
                .map(drop)
        })
        .await
    }

    pub async fn list_task_schedules(&self) -> Result<Vec<TaskSchedule>> {
        self.run_query(move |db| {
            db.prepare("SELECT task, recurrence, file, last_ms FROM schedules ORDER BY task")?
                .query_map([], |row| {
                    Ok(TaskSchedule {
                        task: row.get(0)?,
                        recurrence: row.get(1)?,
                        file: row.get(2)?,
                        last_run_at: Timestamp::from_millisecond(row.get(3)?).unwrap_or_default(),
                    })
                })?
                .collect()
        })
        .await
    }
}

/// The `outcome` column overrides the record, because only the column marks a run as interrupted.
fn parse_task_run_row(row: &Row) -> rusqlite::Result<TaskRun> {
    Ok(TaskRun {
        outcome: history::parse_enum_column(row, "outcome")?,
        ..parse_json_column(row)?
    })
}

pub(super) fn parse_json_column<T: DeserializeOwned>(row: &Row) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(0)?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}
