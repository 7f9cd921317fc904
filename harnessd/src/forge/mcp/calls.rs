//! Authorizes, runs and records the calls of the forge tools.

use std::{sync::Arc, time::Duration};

use harness_proto::{
    Error, ErrorContext, Result,
    names::{EventKind, PermissionMode},
    text,
};
use serde_json::Value;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep_until},
};

use super::{
    ForgeApprovalRequest, ForgeScope, ForgeTool, ForgeTurn,
    tools::{MAX_WAIT_SECONDS, ToolCall},
};
use crate::{
    domain::pull_request::{PullRequestRequester, PullRequestState},
    forge::{
        ScopePullRequests,
        api::{ApiResult, CheckState, PullRequest, PullRequestDraft},
        report,
        text::{ATTRIBUTION_PREFIX, escape_for_forge, format_inline_code},
    },
};

pub const MAX_CALLS_PER_TURN: usize = 500;
pub const MAX_WRITES_PER_TURN: usize = 100;
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// The time after which a commit with no checks is taken to have no CI.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(45);

pub struct ToolExecutor {
    scope: ForgeScope,
    turns: watch::Receiver<Option<Arc<ForgeTurn>>>,
    /// Serializes the calls that change the forge, so that two calls open one pull request.
    write_lock: Semaphore,
}

impl ToolExecutor {
    pub fn new(scope: ForgeScope, turns: watch::Receiver<Option<Arc<ForgeTurn>>>) -> Self {
        Self {
            scope,
            turns,
            write_lock: Semaphore::new(1),
        }
    }

    pub fn offers_tool(&self, tool: ForgeTool) -> bool {
        tool.is_read_only() || self.scope.permissions >= PermissionMode::Ask
    }

    pub async fn call_tool(self: &Arc<Self>, tool: ForgeTool, arguments: &Value) -> Result<String> {
        let turn = self
            .turns
            .borrow()
            .clone()
            .filter(|turn| !turn.approvals.is_closed());
        let turn = turn.ok_or_else(|| Error::failed("The forge tools work only during a turn"))?;
        take_permit(&turn.call_permits, MAX_CALLS_PER_TURN, "forge calls")?;
        let (executor, arguments) = (self.clone(), arguments.clone());
        // A separate task stores and records a change even if the client disconnects meanwhile.
        let (_disconnect_guard, mut disconnect) = mpsc::channel::<()>(1);
        let task = tokio::spawn(async move {
            let interruption = async {
                tokio::select! {
                    _ = disconnect.recv() => {}
                    () = turn.approvals.closed() => {}
                }
            };
            let result = executor
                .run_call(&turn, tool, &arguments, interruption)
                .await;
            let outcome = match &result {
                Ok(output) if !tool.is_read_only() => output.as_str(),
                Ok(_) => "done",
                Err(error) => error.message.as_str(),
            };
            let arguments = arguments.to_string();
            let detail = format!(
                "forge {tool} {}: {outcome}",
                text::truncate_chars(&arguments, 300)
            );
            executor
                .scope
                .journal
                .record_history_event(&turn.origin, EventKind::Call, &detail);
            result
        });
        task.await.context("The call stopped")?
    }

    /// Runs one call. `interruption` ends a read or a wait for approval, and never a write.
    async fn run_call(
        &self,
        turn: &ForgeTurn,
        tool: ForgeTool,
        arguments: &Value,
        interruption: impl Future<Output = ()>,
    ) -> Result<String> {
        let records = self.scope.records.as_ref().map_err(Clone::clone)?;
        let call = ToolCall::parse(tool, arguments)?;
        let mut operation = Box::pin(async {
            let result = self
                .run_authorized_call(records, &turn.requester, &call)
                .await;
            records.update_token_condition(&result);
            result.map_err(Error::from)
        });
        let authorization = self.authorize_write(turn, tool, arguments);
        tokio::select! {
            biased;
            () = interruption => return Err(Error::failed("The call was interrupted")),
            result = &mut operation, if tool.is_read_only() => return result,
            result = authorization, if !tool.is_read_only() => result?,
        }
        let _permit = self.write_lock.acquire().await;
        operation.await
    }

    async fn authorize_write(
        &self,
        turn: &ForgeTurn,
        tool: ForgeTool,
        arguments: &Value,
    ) -> Result<()> {
        let permissions = self.scope.permissions;
        if !self.offers_tool(tool) {
            return Err(Error::failed(format!(
                "The permissions {permissions} do not allow {tool}"
            )));
        }
        if tool == ForgeTool::OpenPullRequest && !self.scope.can_push {
            return Err(
                Error::action_required("A pull request needs --push, which is off here")
                    .with_hint("The owner can run `harnessctl start --push`."),
            );
        }
        take_permit(
            &turn.write_permits,
            MAX_WRITES_PER_TURN,
            "changes on the forge",
        )?;
        if permissions == PermissionMode::Auto {
            return Ok(());
        }
        let (response, mut decision) = mpsc::channel(1);
        let request = ForgeApprovalRequest {
            tool,
            arguments: arguments.clone(),
            response,
        };
        turn.approvals.send(request).await.ok();
        match decision.recv().await {
            Some(true) => Ok(()),
            _ => Err(Error::failed("The owner did not approve this call")),
        }
    }

    async fn run_authorized_call(
        &self,
        records: &ScopePullRequests,
        requester: &PullRequestRequester,
        call: &ToolCall,
    ) -> ApiResult<String> {
        match call {
            ToolCall::OpenPullRequest { title, body } => {
                self.open_pull_request(records, requester, title, body)
                    .await
            }
            ToolCall::GetPullRequest { wait_seconds } => {
                let pull = self.require_own_pull_request(records, requester).await?;
                let seconds = wait_seconds.unwrap_or(0).min(MAX_WAIT_SECONDS);
                self.wait_and_build_report(records, pull, Duration::from_secs(seconds))
                    .await
            }
            ToolCall::CommentOnPullRequest { body, reply_to } => {
                let pull = self.require_own_pull_request(records, requester).await?;
                post_comment(records, &pull, &add_attribution(body, requester), *reply_to).await
            }
            ToolCall::GetIssue { number } => report::build_issue_report(records, *number).await,
        }
    }

    /// Returns the branch's open pull request, or else the latest one that the scope had. Starts
    /// following an open one that a person created.
    async fn find_own_pull_request(
        &self,
        records: &ScopePullRequests,
        requester: &PullRequestRequester,
    ) -> ApiResult<Option<PullRequest>> {
        let latest = match records.refresh_latest_record().await {
            // The pull request was deleted.
            Err(failure) if failure.status == Some(404) => None,
            result => result?,
        };
        if latest
            .as_ref()
            .is_some_and(|pull| pull.state == PullRequestState::Open)
        {
            return Ok(latest);
        }
        let Some(pull) = records
            .forge
            .find_open_pull_request(&self.scope.branch)
            .await?
        else {
            return Ok(latest);
        };
        records.add_record(&pull, requester);
        records.refresh_latest_record().await
    }

    async fn require_own_pull_request(
        &self,
        records: &ScopePullRequests,
        requester: &PullRequestRequester,
    ) -> ApiResult<PullRequest> {
        self.find_own_pull_request(records, requester)
            .await?
            .ok_or_else(|| {
                Error::failed(format!(
                    "The branch {} has no pull request",
                    self.scope.branch
                ))
                .with_hint("Push, and call open_pull_request.")
                .into()
            })
    }

    async fn open_pull_request(
        &self,
        records: &ScopePullRequests,
        requester: &PullRequestRequester,
        title: &str,
        body: &str,
    ) -> ApiResult<String> {
        let (forge, ForgeScope { branch, base, .. }) = (&records.forge, &self.scope);
        let existing = self.find_own_pull_request(records, requester).await?;
        let record = records.get_latest_record();
        let open_pull = existing.filter(|pull| pull.state == PullRequestState::Open);
        // An update keeps the name of the person who asked for the pull request.
        let first_requester = record.as_ref().filter(|_| open_pull.is_some());
        let draft = PullRequestDraft {
            branch: branch.clone(),
            base: base.clone(),
            title: escape_for_forge(&title.split_whitespace().collect::<Vec<_>>().join(" ")),
            body: add_attribution(
                body,
                first_requester.map_or(requester, |old| &old.requester),
            ),
        };
        if let Some(pull) = open_pull {
            forge.update_description(&pull, &draft).await?;
            return Ok(format!(
                "Updated pull request #{}: {}",
                pull.number, pull.url
            ));
        }
        let merged = record.filter(|record| record.state == PullRequestState::Merged);
        if let Some(merged) = merged.as_ref().filter(|record| record.needs_branch_restart) {
            let message = format!("Pull request #{} was merged", merged.number);
            return Err(Error::failed(message).with_hint(
                "Commit your work and end this turn. The next turn starts with that work on top \
                 of the base, ready for a new pull request.",
            ).into());
        }
        let commit = forge.find_branch_commit(branch).await?;
        let stale_commit =
            merged.map(|record| record.replaced_commit.unwrap_or(record.head_commit));
        if commit.is_none() || commit == stale_commit {
            return Err(
                Error::failed(format!("The branch {branch} has no pushed change"))
                    .with_hint("Commit, run `git push`, and call this tool again.")
                    .into(),
            );
        }
        let pull = forge.create_draft(&draft).await?;
        records.add_record(&pull, requester);
        records.journal.flush().await;
        let kind = if pull.is_draft {
            "as a draft"
        } else {
            "with WIP in the title, since this repository has no drafts"
        };
        Ok(format!(
            "Opened pull request #{} {kind}: {}",
            pull.number, pull.url
        ))
    }

    /// Waits up to `max_wait` for the checks of the branch's newest commit, and reports on `pull`.
    async fn wait_and_build_report(
        &self,
        records: &ScopePullRequests,
        mut pull: PullRequest,
        max_wait: Duration,
    ) -> ApiResult<String> {
        let (forge, started_at) = (&records.forge, Instant::now());
        let mut interval = MIN_CHECK_INTERVAL;
        loop {
            let checks = forge.list_checks(&pull.checked_commit).await?;
            let elapsed = started_at.elapsed();
            let may_wait = elapsed < max_wait && pull.state == PullRequestState::Open;
            // Just after a push, the pull request can still have the previous commit.
            let is_pending = may_wait
                && (checks
                    .iter()
                    .any(|check| check.state == CheckState::Pending)
                    || elapsed < FIRST_CHECK_TIMEOUT
                        && (checks.is_empty()
                            || forge.find_branch_commit(&self.scope.branch).await?.as_ref()
                                != Some(&pull.head_commit)));
            if !is_pending {
                return report::build_pull_request_report(records, &pull, checks).await;
            }
            sleep_until((Instant::now() + interval).min(started_at + max_wait)).await;
            interval = (interval * 2).min(MAX_CHECK_INTERVAL);
            pull = forge.get_pull_request(pull.number).await?;
        }
    }
}

fn take_permit(permits: &Semaphore, limit: usize, noun: &str) -> Result<()> {
    let permit = permits.try_acquire();
    let permit = permit.map_err(|_| Error::failed(format!("A turn may make {limit} {noun}")))?;
    permit.forget();
    Ok(())
}

/// Escapes `body`, and names `requester` before the body, where no unclosed markup hides the name.
fn add_attribution(body: &str, requester: &PullRequestRequester) -> String {
    let sender = requester.to_sender();
    let names = match &sender.name {
        Some(name) => format!("{}, {name}", sender.format_username_with_id()),
        None => sender.format_username_with_id(),
    };
    let names = format_inline_code(text::truncate_chars(&names, 300));
    escape_for_forge(&format!("{ATTRIBUTION_PREFIX} {names}.\n\n{body}"))
}

async fn post_comment(
    records: &ScopePullRequests,
    pull: &PullRequest,
    body: &str,
    reply_to: Option<u64>,
) -> ApiResult<String> {
    let number = pull.number;
    let mut parent = None;
    if let Some(id) = reply_to {
        let mut comments = records.forge.list_comments(number).await?.into_iter();
        parent = Some(comments.rfind(|comment| comment.id == id).ok_or_else(|| {
            Error::invalid_usage(format!(
                "`reply_to` {id} is no comment of pull request #{number}"
            ))
        })?);
    }
    records
        .forge
        .post_comment(number, body, parent.as_ref())
        .await?;
    Ok(format!("Commented on pull request #{number}: {}", pull.url))
}
