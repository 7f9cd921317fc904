//! The operations that harnessd performs on a forge, with a file for each forge.
//!
//! [`Forge`] has no operation that merges, approves, closes or marks as ready.

mod cache;
mod gitea;
mod github;
mod gitlab;
mod http;

use std::sync::{Arc, Mutex};

pub use cache::ApiSessionState;
use futures_util::future::BoxFuture;
use harness_proto::{Error, names::ForgeKind, text};
pub use http::{ApiError, ApiResult};
use http::{RepositoryApi, create_format_error};
use serde::Serialize;
use serde_json::Value;
use url::Url;

use super::ForgeTarget;
use crate::domain::pull_request::PullRequestState;

const MAX_NAME_CHARACTERS: usize = 200;

pub type ApiFuture<'a, T> = BoxFuture<'a, ApiResult<T>>;

/// One repository on a forge.
pub trait Forge: Send + Sync {
    /// Fails if the token cannot open pull requests, as far as the forge reveals that.
    fn check_token_access(&self) -> ApiFuture<'_, ()>;

    /// Returns the commit of `branch`, or `None` if the forge has no such branch.
    fn find_branch_commit<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<String>>;

    /// Finds the open pull request whose head is `branch` of this repository, and not of a fork.
    fn find_open_pull_request<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<PullRequest>>;

    fn create_draft<'a>(&'a self, draft: &'a PullRequestDraft) -> ApiFuture<'a, PullRequest>;

    /// Replaces the title and the body. Does not change whether `pull` is a draft.
    fn update_description<'a>(
        &'a self,
        pull: &'a PullRequest,
        draft: &'a PullRequestDraft,
    ) -> ApiFuture<'a, ()>;

    fn get_pull_request(&self, number: u64) -> ApiFuture<'_, PullRequest>;

    /// Returns the latest result of each check of `commit`.
    fn list_checks<'a>(&'a self, commit: &'a str) -> ApiFuture<'a, Vec<Check>>;

    /// Returns the end of the log of `check`, or `None` if the forge has no such log.
    fn read_check_log<'a>(&'a self, check: &'a Check) -> ApiFuture<'a, Option<String>>;

    /// Returns the submitted reviews that are not dismissed, oldest first.
    fn list_reviews(&self, number: u64) -> ApiFuture<'_, Vec<Review>>;

    /// Returns the line comments and the general comments of a pull request.
    fn list_comments(&self, number: u64) -> ApiFuture<'_, Vec<Comment>>;

    fn post_comment<'a>(
        &'a self,
        number: u64,
        body: &'a str,
        reply_to: Option<&'a Comment>,
    ) -> ApiFuture<'a, ()>;

    fn get_issue(&self, number: u64) -> ApiFuture<'_, Issue>;

    fn has_write_access<'a>(&'a self, user: &'a ForgeUser) -> ApiFuture<'a, bool>;
}

pub fn create_forge(target: ForgeTarget, state: Arc<Mutex<ApiSessionState>>) -> Box<dyn Forge> {
    let kind = target.location.kind;
    let api = RepositoryApi::new(target, state);
    match kind {
        ForgeKind::Github => Box::new(github::Github(api)),
        ForgeKind::Gitlab => Box::new(gitlab::Gitlab(api)),
        ForgeKind::Gitea => Box::new(gitea::Gitea(api)),
    }
}

pub struct PullRequestDraft {
    pub branch: String,
    pub base: String,
    pub title: String,
    pub body: String,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct PullRequest {
    pub number: u64,
    pub url: String,
    pub title: String,
    pub state: PullRequestState,
    pub is_draft: bool,
    pub mergeability: Mergeability,
    pub base: String,
    /// After a merge, the commit that was merged, even if the branch has moved since.
    pub head_commit: String,
    /// The commit on which the checks run. Differs from `head_commit` if CI tests a merge result.
    #[serde(skip)]
    pub checked_commit: String,
    /// The base's commit, if the forge will not report whether that commit conflicts with the head.
    #[serde(skip)]
    pub unverified_base_commit: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mergeability {
    #[default]
    Unknown,
    NoConflict,
    Conflict,
}

/// An account. The id is 0 for a deleted account.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ForgeUser {
    pub id: u64,
    pub login: String,
}

#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    pub state: CheckState,
    pub description: String,
    pub url: String,
    /// The id with which the forge may have a log.
    pub job_id: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum CheckState {
    Pending,
    Passed,
    Failed,
    Cancelled,
    /// Did not run, or has a result that does not count.
    Skipped,
}

#[derive(Clone, Debug)]
pub struct Review {
    pub id: String,
    pub author: ForgeUser,
    pub verdict: ReviewVerdict,
    pub body: String,
}

impl Review {
    /// Whether the review has no text and no verdict.
    pub fn has_only_line_comments(&self) -> bool {
        self.body.is_empty() && self.verdict == ReviewVerdict::Commented
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReviewVerdict {
    Approved,
    ChangesRequested,
    Commented,
}

#[derive(Clone, Debug, Default)]
pub struct Comment {
    pub id: u64,
    pub author: ForgeUser,
    pub body: String,
    pub created_at: String,
    pub path: Option<String>,
    pub line: Option<u64>,
    /// Whether `line` is a line of the file before the change.
    pub is_on_old_side: bool,
    pub is_resolved: bool,
    /// The id of the discussion to which a reply is added.
    pub discussion_id: Option<String>,
    /// The id of the review that contains this line comment.
    pub review_id: Option<String>,
}

pub struct Issue {
    pub url: String,
    pub title: String,
    pub body: String,
    pub state: String,
    pub is_pull_request: bool,
    pub author: ForgeUser,
    pub comments: Vec<Comment>,
}

/// Returns the string in `value`, or an empty string.
fn to_text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Returns the string in `value` as one line of limited length.
fn to_name(value: &Value) -> String {
    let name = value.as_str().unwrap_or_default();
    text::escape_to_single_line(text::truncate_chars(name, MAX_NAME_CHARACTERS))
}

fn parse_user(user: &Value) -> ForgeUser {
    ForgeUser {
        id: user["id"].as_u64().unwrap_or_default(),
        login: to_name(user.get("login").unwrap_or(&user["username"])),
    }
}

fn parse_number(value: &Value) -> ApiResult<u64> {
    value
        .as_u64()
        .ok_or_else(|| create_format_error("a pull request or an issue"))
}

/// Accepts only a full object id, because the id becomes part of a URL and of a Git command.
fn parse_commit_id(value: &Value) -> ApiResult<String> {
    let id = to_text(value);
    let is_valid = matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid
        .then_some(id)
        .ok_or_else(|| create_format_error("a commit id"))
}

fn parse_web_url(value: &Value) -> ApiResult<String> {
    let url = Url::parse(&to_text(value)).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .map(Into::into)
        .ok_or_else(|| create_format_error("an HTTP URL"))
}

/// Parses the fields of a pull request that GitHub and Gitea have in common.
fn parse_common_pull_request(pull: &Value) -> ApiResult<PullRequest> {
    let head_commit = parse_commit_id(&pull["head"]["sha"])?;
    Ok(PullRequest {
        number: parse_number(&pull["number"])?,
        url: parse_web_url(&pull["html_url"])?,
        title: to_text(&pull["title"]),
        state: match pull["state"].as_str() {
            _ if pull["merged"] == true => PullRequestState::Merged,
            Some("open") => PullRequestState::Open,
            Some("closed") => PullRequestState::Closed,
            _ => return Err(create_format_error("a pull request")),
        },
        is_draft: pull["draft"] == true,
        mergeability: match pull["mergeable"].as_bool() {
            Some(true) => Mergeability::NoConflict,
            Some(false) => Mergeability::Conflict,
            None => Mergeability::Unknown,
        },
        base: to_name(&pull["base"]["ref"]),
        checked_commit: head_commit.clone(),
        head_commit,
        unverified_base_commit: None,
    })
}

/// Parses the fields of a comment that GitHub and Gitea have in common.
fn parse_common_comment(comment: &Value) -> Comment {
    Comment {
        id: comment["id"].as_u64().unwrap_or_default(),
        author: parse_user(&comment["user"]),
        body: to_text(&comment["body"]),
        created_at: to_name(&comment["created_at"]),
        path: comment["path"].as_str().map(Into::into),
        review_id: comment["pull_request_review_id"]
            .as_u64()
            .map(|id| id.to_string()),
        ..Comment::default()
    }
}

/// Parses the fields of an issue that GitHub and Gitea have in common.
fn parse_common_issue(issue: &Value, comments: Vec<Comment>) -> ApiResult<Issue> {
    Ok(Issue {
        url: parse_web_url(&issue["html_url"])?,
        title: to_text(&issue["title"]),
        body: to_text(&issue["body"]),
        state: to_name(&issue["state"]),
        is_pull_request: issue["pull_request"].is_object(),
        author: parse_user(&issue["user"]),
        comments,
    })
}

/// Parses a commit status of GitHub or Gitea, whose result is in `state_field`.
fn parse_common_status(status: &Value, state_field: &str) -> Check {
    Check {
        name: to_name(&status["context"]),
        state: match status[state_field].as_str() {
            Some("success") => CheckState::Passed,
            Some("failure" | "error") => CheckState::Failed,
            Some("warning" | "skipped") => CheckState::Skipped,
            _ => CheckState::Pending,
        },
        description: to_text(&status["description"]),
        url: to_text(&status["target_url"]),
        job_id: None,
    }
}

/// Returns `title` with `prefix`, the forge's marker for a draft, exactly once if `is_draft`.
fn format_title(prefix: &str, title: &str, is_draft: bool) -> String {
    let title = title.strip_prefix(prefix).unwrap_or(title);
    format!("{}{title}", if is_draft { prefix } else { "" })
}

fn create_access_error(api: &RepositoryApi, missing_access: &str) -> ApiError {
    let location = &api.target.location;
    Error::action_required(format!(
        "The token lacks {missing_access} for {}",
        location.repository_path
    ))
    .with_hint(location.format_token_hint())
    .into()
}
