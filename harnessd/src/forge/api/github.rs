//! GitHub's REST API, version 2022-11-28.

use std::{cmp::Reverse, collections::HashSet};

use hyper::Method;
use serde_json::{Value, json};

use super::{
    ApiFuture, ApiResult, Check, CheckState, Comment, Forge, ForgeUser, Issue, PullRequest,
    PullRequestDraft, Review, ReviewVerdict,
    cache::get_header_text,
    create_access_error, format_title,
    http::{RepositoryApi, ignore_statuses, parse_json},
    parse_commit_id, parse_common_comment, parse_common_issue, parse_common_pull_request,
    parse_common_status, parse_number, parse_user, to_name, to_text,
};
use crate::forge::target::encode_url_component;

/// Marks a pull request as unfinished in a repository whose plan has no drafts.
const DRAFT_PREFIX: &str = "WIP: ";

pub struct Github(pub RepositoryApi);

impl Github {
    async fn list_general_comments(&self, number: u64) -> ApiResult<Vec<Comment>> {
        let path = format!("/issues/{number}/comments");
        let comments = self.0.list_items(&path, "").await?;
        Ok(comments.iter().map(parse_common_comment).collect())
    }

    /// Returns the workflow runs of `commit`: first the current ones, and then the ones that a
    /// later run of the same workflow and event has superseded.
    async fn list_workflow_runs(&self, commit: &str) -> ApiResult<(Vec<Value>, Vec<Value>)> {
        let path = format!("/actions/runs?head_sha={commit}");
        let mut runs = self.0.list_items(&path, "/workflow_runs").await?;
        runs.sort_by_key(|run| Reverse(run["id"].as_u64()));
        let mut keys = HashSet::new();
        Ok(runs
            .into_iter()
            .partition(|run| keys.insert((run["workflow_id"].as_u64(), to_text(&run["event"])))))
    }

    /// Removes the check runs of superseded workflow runs, which GitHub keeps on `commit`.
    async fn remove_superseded_runs(&self, commit: &str, runs: &mut Vec<Value>) -> ApiResult<()> {
        let is_unsuccessful = |run: &Value| {
            let state = parse_check_run(run, false).state;
            matches!(state, CheckState::Failed | CheckState::Cancelled)
        };
        if runs.iter().any(is_unsuccessful) {
            let workflow_runs = self.list_workflow_runs(commit).await;
            let (_, superseded) = ignore_statuses(&[403, 404], workflow_runs)?.unwrap_or_default();
            let suite_ids: HashSet<_> = superseded
                .iter()
                .filter_map(|run| run["check_suite_id"].as_u64())
                .collect();
            runs.retain(|run| {
                let suite_id = run["check_suite"]["id"].as_u64();
                suite_id.is_none_or(|id| !suite_ids.contains(&id))
            });
        }
        Ok(())
    }

    /// Returns the check runs of `commit`. A fine-grained token may be unable to read check runs,
    /// and then gets the jobs of GitHub Actions.
    async fn list_check_runs(&self, commit: &str) -> ApiResult<Vec<Check>> {
        let path = format!("/commits/{commit}/check-runs");
        let runs = ignore_statuses(&[403], self.0.list_items(&path, "/check_runs").await)?;
        if let Some(mut runs) = runs {
            self.remove_superseded_runs(commit, &mut runs).await?;
            let parse = |run: &Value| parse_check_run(run, run["app"]["slug"] == "github-actions");
            return Ok(runs.iter().map(parse).collect());
        }
        let mut checks = Vec::new();
        let (current_runs, _) = self.list_workflow_runs(commit).await?;
        for run in current_runs {
            let path = format!("/actions/runs/{}/jobs", parse_number(&run["id"])?);
            let jobs = self.0.list_items(&path, "/jobs").await?;
            checks.extend(jobs.iter().map(|job| parse_check_run(job, true)));
        }
        Ok(checks)
    }
}

impl Forge for Github {
    fn check_token_access(&self) -> ApiFuture<'_, ()> {
        Box::pin(async move {
            let response = self.0.get_fresh_response(&self.0.format_url("")).await?;
            let repository = parse_json(&response.body)?;
            let is_sufficient = |scope: &str| {
                scope == "repo" || scope == "public_repo" && repository["private"] == false
            };
            // Only the response to a classic token has this header.
            let scopes = get_header_text(&response.headers, "x-oauth-scopes");
            if scopes.is_some_and(|scopes| !scopes.split([',', ' ']).any(is_sufficient)) {
                return Err(create_access_error(&self.0, "the scope repo"));
            }
            if repository["permissions"]["push"] == false {
                return Err(create_access_error(&self.0, "write access"));
            }
            self.0.get_json("/pulls?per_page=1").await.map(drop)
        })
    }

    fn find_branch_commit<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<String>> {
        Box::pin(async move {
            let path = format!("/branches/{}", encode_url_component(branch));
            let branch = ignore_statuses(&[404], self.0.get_json(&path).await)?;
            branch
                .map(|branch| parse_commit_id(&branch["commit"]["sha"]))
                .transpose()
        })
    }

    fn find_open_pull_request<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<PullRequest>> {
        Box::pin(async move {
            let owner = self.0.target.location.repository_path.split('/').next();
            let head = encode_url_component(&format!("{}:{branch}", owner.unwrap_or_default()));
            let pulls = self
                .0
                .list_items(&format!("/pulls?state=open&head={head}"), "")
                .await?;
            let is_own = |pull: &&Value| {
                pull["head"]["ref"] == branch
                    && pull["head"]["repo"]["id"] == pull["base"]["repo"]["id"]
            };
            pulls
                .iter()
                .find(is_own)
                .map(parse_common_pull_request)
                .transpose()
        })
    }

    fn create_draft<'a>(&'a self, draft: &'a PullRequestDraft) -> ApiFuture<'a, PullRequest> {
        Box::pin(async move {
            let create = |is_draft: bool| {
                let body = json!({
                    "head": draft.branch,
                    "base": draft.base,
                    "title": format_title(DRAFT_PREFIX, &draft.title, !is_draft),
                    "body": draft.body,
                    "draft": is_draft,
                });
                self.0.send_json(Method::POST, "/pulls", body)
            };
            let pull = match create(true).await {
                Err(error)
                    if error.status == Some(422)
                        && error
                            .error
                            .message
                            .to_lowercase()
                            .contains("draft pull request") =>
                {
                    create(false).await?
                }
                result => result?,
            };
            parse_common_pull_request(&pull)
        })
    }

    fn update_description<'a>(
        &'a self,
        pull: &'a PullRequest,
        draft: &'a PullRequestDraft,
    ) -> ApiFuture<'a, ()> {
        Box::pin(async move {
            let has_prefix = pull.title.starts_with(DRAFT_PREFIX);
            let title = format_title(DRAFT_PREFIX, &draft.title, has_prefix);
            let body = json!({"title": title, "body": draft.body});
            let path = format!("/pulls/{}", pull.number);
            self.0.send_json(Method::PATCH, &path, body).await.map(drop)
        })
    }

    fn get_pull_request(&self, number: u64) -> ApiFuture<'_, PullRequest> {
        Box::pin(async move {
            parse_common_pull_request(&self.0.get_json(&format!("/pulls/{number}")).await?)
        })
    }

    fn list_checks<'a>(&'a self, commit: &'a str) -> ApiFuture<'a, Vec<Check>> {
        Box::pin(async move {
            let mut checks = self.list_check_runs(commit).await?;
            let path = format!("/commits/{commit}/status");
            let statuses = self.0.list_items(&path, "/statuses").await?;
            checks.extend(
                statuses
                    .iter()
                    .map(|status| parse_common_status(status, "state")),
            );
            Ok(checks)
        })
    }

    fn read_check_log<'a>(&'a self, check: &'a Check) -> ApiFuture<'a, Option<String>> {
        Box::pin(async move {
            let Some(id) = check.job_id else {
                return Ok(None);
            };
            let log = self
                .0
                .read_log_tail(&format!("/actions/jobs/{id}/logs"))
                .await;
            // A job's log ends with the output of the cleanup steps, which hides the failure.
            let remove_cleanup = |log: String| match log.split_once("Post job cleanup.") {
                Some((steps, _)) => steps.into(),
                None => log,
            };
            Ok(ignore_statuses(&[404, 410], log)?.map(remove_cleanup))
        })
    }

    fn list_reviews(&self, number: u64) -> ApiFuture<'_, Vec<Review>> {
        Box::pin(async move {
            let reviews = self
                .0
                .list_items(&format!("/pulls/{number}/reviews"), "")
                .await?;
            Ok(reviews.iter().filter_map(parse_review).collect())
        })
    }

    fn list_comments(&self, number: u64) -> ApiFuture<'_, Vec<Comment>> {
        Box::pin(async move {
            let mut comments = self.list_general_comments(number).await?;
            let path = format!("/pulls/{number}/comments");
            comments.extend(
                self.0
                    .list_items(&path, "")
                    .await?
                    .iter()
                    .map(parse_line_comment),
            );
            Ok(comments)
        })
    }

    fn post_comment<'a>(
        &'a self,
        number: u64,
        body: &'a str,
        reply_to: Option<&'a Comment>,
    ) -> ApiFuture<'a, ()> {
        Box::pin(async move {
            let path = match reply_to.and_then(|comment| comment.discussion_id.as_ref()) {
                Some(id) => format!("/pulls/{number}/comments/{id}/replies"),
                None => format!("/issues/{number}/comments"),
            };
            self.0
                .send_json(Method::POST, &path, json!({"body": body}))
                .await
                .map(drop)
        })
    }

    fn get_issue(&self, number: u64) -> ApiFuture<'_, Issue> {
        Box::pin(async move {
            let issue = self.0.get_json(&format!("/issues/{number}")).await?;
            let comments = if issue["pull_request"].is_object() {
                self.list_comments(number).await?
            } else {
                self.list_general_comments(number).await?
            };
            parse_common_issue(&issue, comments)
        })
    }

    fn has_write_access<'a>(&'a self, user: &'a ForgeUser) -> ApiFuture<'a, bool> {
        Box::pin(async move {
            let path = format!(
                "/collaborators/{}/permission",
                encode_url_component(&user.login)
            );
            let access = ignore_statuses(&[404], self.0.get_json(&path).await)?.unwrap_or_default();
            Ok(matches!(
                access["permission"].as_str(),
                Some("admin" | "write")
            ))
        })
    }
}

/// Parses a check run or a job. The id of a check run of GitHub Actions is the id of the job.
fn parse_check_run(run: &Value, is_actions_job: bool) -> Check {
    let output = ["title", "summary"].map(|field| to_text(&run["output"][field]));
    Check {
        name: to_name(&run["name"]),
        state: match run["conclusion"].as_str() {
            None => CheckState::Pending,
            Some("success") => CheckState::Passed,
            Some("neutral" | "skipped") => CheckState::Skipped,
            Some("cancelled" | "stale") => CheckState::Cancelled,
            Some(_) => CheckState::Failed,
        },
        description: output.join("\n").trim().into(),
        url: to_text(&run["html_url"]),
        job_id: run["id"].as_u64().filter(|_| is_actions_job),
    }
}

fn parse_review(review: &Value) -> Option<Review> {
    Some(Review {
        id: review["id"].as_u64()?.to_string(),
        author: parse_user(&review["user"]),
        verdict: match review["state"].as_str()? {
            "APPROVED" => ReviewVerdict::Approved,
            "CHANGES_REQUESTED" => ReviewVerdict::ChangesRequested,
            "COMMENTED" => ReviewVerdict::Commented,
            _ => return None,
        },
        body: to_text(&review["body"]),
    })
}

fn parse_line_comment(comment: &Value) -> Comment {
    // GitHub accepts a reply only to the first comment of a discussion.
    let first_id = comment["in_reply_to_id"]
        .as_u64()
        .or(comment["id"].as_u64());
    Comment {
        line: comment["line"]
            .as_u64()
            .or(comment["original_line"].as_u64()),
        is_on_old_side: comment["side"] == "LEFT",
        discussion_id: first_id.map(|id| id.to_string()),
        ..parse_common_comment(comment)
    }
}
