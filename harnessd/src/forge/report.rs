//! Describes a pull request or an issue, to the agent and to the chat.

use std::collections::{BTreeMap, HashMap};

use harness_proto::{Error, text};
use serde_json::{Value, json};

use super::{
    Forge, ScopePullRequests,
    api::{ApiResult, Check, CheckState, Comment, ForgeUser, Mergeability, PullRequest},
    text::{format_inline_code, frame_as_untrusted, truncate_with_marker},
    tracking,
};
use crate::domain::pull_request::PullRequestState;

const MAX_LOGS: usize = 5;
const MAX_LOG_BYTES: usize = 5000;
const MAX_DESCRIPTION_CHARACTERS: usize = 1000;
const MAX_BODY_CHARACTERS: usize = 8000;
/// The size limit of each list in a report. Adapters reject much larger tool results.
const MAX_LIST_BYTES: usize = 24_000;

/// Decides whose text may reach the agent. Asks the forge once for each author.
pub struct WriteAccessFilter<'a> {
    forge: &'a dyn Forge,
    decisions: HashMap<ForgeUser, Option<bool>>,
    /// The last reason for which an author's access is unknown.
    error: Option<Error>,
    omitted_count: usize,
}

impl<'a> WriteAccessFilter<'a> {
    pub fn new(forge: &'a dyn Forge) -> Self {
        Self {
            forge,
            decisions: HashMap::new(),
            error: None,
            omitted_count: 0,
        }
    }

    /// Returns `None` if the forge refuses to tell whether `user` has write access.
    pub async fn check_write_access(&mut self, user: &ForgeUser) -> ApiResult<Option<bool>> {
        if let Some(&decision) = self.decisions.get(user) {
            return Ok(decision);
        }
        let result = match user.id {
            0 => Ok(false),
            _ => self.forge.has_write_access(user).await,
        };
        let decision = match result {
            Ok(has_access) => Some(has_access),
            Err(failure) if failure.retry_delay.is_some() => return Err(failure),
            Err(failure) => {
                self.error = Some(failure.error);
                None
            }
        };
        self.decisions.insert(user.clone(), decision);
        Ok(decision)
    }

    /// Returns whether a text by `author` may be shown, and counts the text if not.
    async fn admit_author(&mut self, author: &ForgeUser) -> ApiResult<bool> {
        let is_admitted = self.check_write_access(author).await? == Some(true);
        self.omitted_count += usize::from(!is_admitted);
        Ok(is_admitted)
    }

    /// Returns the admitted `comments`, oldest first.
    async fn convert_comments(&mut self, mut comments: Vec<Comment>) -> ApiResult<Value> {
        comments.sort_by(|left, right| right.created_at.cmp(&left.created_at));
        let mut entries = Vec::new();
        for comment in comments {
            if !self.admit_author(&comment.author).await? {
                continue;
            }
            let mut entry = json!({
                "id": comment.id,
                "author": comment.author.login,
                "created_at": comment.created_at,
                "body": truncate_with_marker(&comment.body, MAX_BODY_CHARACTERS),
            });
            if let Some(path) = comment.path {
                entry["path"] = truncate_with_marker(&path, MAX_DESCRIPTION_CHARACTERS).into();
                entry[if comment.is_on_old_side {
                    "old_line"
                } else {
                    "line"
                }] = json!(comment.line);
            }
            if comment.is_resolved {
                entry["is_resolved"] = true.into();
            }
            entries.push(entry);
        }
        Ok(truncate_list(entries).into_iter().rev().collect())
    }

    /// Frames `data`, and appends the number of omitted texts.
    fn format_report(self, data: &Value) -> String {
        let mut report = frame_as_untrusted(data);
        if self.omitted_count > 0 {
            let count = text::format_pluralized_count(self.omitted_count, "comment");
            report += &format!("\nLeft out: {count} by people with no write access.");
        }
        if let Some(error) = self.error {
            report += &format!("\nThe access of some authors is unknown: {error}");
        }
        report
    }
}

/// Keeps the first `entries` within [`MAX_LIST_BYTES`], followed by the number of other entries.
fn truncate_list(mut entries: Vec<Value>) -> Vec<Value> {
    let mut byte_count = 0;
    let kept_count = entries.iter().position(|entry| {
        let is_full = byte_count > MAX_LIST_BYTES;
        byte_count += entry.to_string().len();
        is_full
    });
    if let Some(kept_count) = kept_count {
        let omitted_count = entries.split_off(kept_count).len();
        entries.push(json!({"entries_omitted_for_length": omitted_count}));
    }
    entries
}

/// Returns `checks`, the failed ones first and with the end of their logs.
async fn convert_checks(forge: &dyn Forge, mut checks: Vec<Check>) -> Value {
    checks.sort_by_key(|check| {
        (
            check.state != CheckState::Failed,
            check.state == CheckState::Passed,
        )
    });
    let mut entries = Vec::new();
    for check in &checks {
        let mut entry = json!({"name": check.name, "state": check.state});
        if !check.description.is_empty() {
            let description = truncate_with_marker(&check.description, MAX_DESCRIPTION_CHARACTERS);
            entry["description"] = description.into();
        }
        if check.state == CheckState::Failed && !check.url.is_empty() {
            entry["url"] = truncate_with_marker(&check.url, MAX_DESCRIPTION_CHARACTERS).into();
        }
        entries.push(entry);
    }
    let mut entries = truncate_list(entries);
    checks.retain(|check| check.state == CheckState::Failed);
    for (check, entry) in checks.iter().zip(&mut entries).take(MAX_LOGS) {
        match forge.read_check_log(check).await {
            Ok(Some(log)) => {
                entry["log_end"] = text::truncate_to_last_bytes(&log, MAX_LOG_BYTES).into()
            }
            Ok(None) => {}
            Err(failure) => entry["log_error"] = failure.error.message.into(),
        }
    }
    entries.into()
}

/// Returns the mergeability of `pull`. Where the forge reports none, uses the poller's result.
fn resolve_mergeability(records: &ScopePullRequests, pull: &PullRequest) -> Mergeability {
    let has_conflict = records
        .get_latest_record()
        .is_some_and(|record| record.reported.has_conflict);
    match pull.mergeability {
        _ if pull.state != PullRequestState::Open => Mergeability::Unknown,
        Mergeability::Unknown if has_conflict && pull.unverified_base_commit.is_some() => {
            Mergeability::Conflict
        }
        mergeability => mergeability,
    }
}

/// Builds the agent's report on `pull`, whose checks are `checks`.
pub async fn build_pull_request_report(
    records: &ScopePullRequests,
    pull: &PullRequest,
    checks: Vec<Check>,
) -> ApiResult<String> {
    let forge = &*records.forge;
    let mut filter = WriteAccessFilter::new(forge);
    let mut reviews = Vec::new();
    for review in forge.list_reviews(pull.number).await?.iter().rev() {
        if !review.has_only_line_comments() && filter.admit_author(&review.author).await? {
            reviews.push(json!({
                "author": review.author.login,
                "verdict": review.verdict,
                "body": truncate_with_marker(&review.body, MAX_BODY_CHARACTERS),
            }));
        }
    }
    let mut data = json!(pull);
    data["mergeability"] = json!(resolve_mergeability(records, pull));
    data["reviews"] = truncate_list(reviews).into_iter().rev().collect();
    data["comments"] = filter
        .convert_comments(forge.list_comments(pull.number).await?)
        .await?;
    data["checks"] = convert_checks(forge, checks).await;
    Ok(records.target.redact_token(&filter.format_report(&data)))
}

/// Builds the agent's report on the issue or pull request `number`.
pub async fn build_issue_report(records: &ScopePullRequests, number: u64) -> ApiResult<String> {
    let issue = records.forge.get_issue(number).await?;
    let mut filter = WriteAccessFilter::new(&*records.forge);
    let has_write_access = filter.check_write_access(&issue.author).await? == Some(true);
    let comments = filter.convert_comments(issue.comments).await?;
    let data = json!({
        "number": number,
        "url": issue.url,
        "is_pull_request": issue.is_pull_request,
        "state": issue.state,
        "author": issue.author.login,
        "author_has_write_access": has_write_access,
        "title": truncate_with_marker(&issue.title, MAX_DESCRIPTION_CHARACTERS),
        "body": truncate_with_marker(&issue.body, 3 * MAX_BODY_CHARACTERS),
        "comments": comments,
    });
    Ok(records.target.redact_token(&filter.format_report(&data)))
}

/// Describes the scope's latest pull request for the chat. Returns `None` if there is none.
pub async fn format_chat_summary(records: &ScopePullRequests) -> ApiResult<Option<String>> {
    let Some(pull) = records.refresh_latest_record().await? else {
        return Ok(None);
    };
    let is_open = pull.state == PullRequestState::Open;
    let mut lines = vec![format!(
        "Pull request #{} is {}{}: {}",
        pull.number,
        pull.state,
        if is_open && pull.is_draft {
            ", as a draft"
        } else {
            ""
        },
        format_inline_code(text::truncate_chars(&pull.title, 300))
    )];
    if is_open {
        let checks = records.forge.list_checks(&pull.checked_commit).await?;
        let mut counts = BTreeMap::<_, usize>::new();
        for check in &checks {
            *counts.entry(check.state.to_string()).or_default() += 1;
        }
        let counts: Vec<_> = counts
            .iter()
            .map(|(state, count)| format!("{count} {state}"))
            .collect();
        let counts = if counts.is_empty() {
            "none".into()
        } else {
            counts.join(", ")
        };
        lines.push(format!("Checks: {counts}"));
        let failed = tracking::list_failed_check_names(&checks);
        if !failed.is_empty() {
            lines.push(format!("Failed: {}", tracking::format_names(&failed)));
        }
        if resolve_mergeability(records, &pull) == Mergeability::Conflict {
            lines.push("The branch has a conflict with the base branch.".into());
        }
    }
    lines.push(pull.url);
    Ok(Some(records.target.redact_token(&lines.join("\n"))))
}
