//! GitLab's REST API, version 4, in which a pull request is a merge request.

use std::collections::BTreeMap;

use hyper::Method;
use serde_json::{Value, json};

use super::{
    ApiFuture, ApiResult, Check, CheckState, Comment, Forge, ForgeUser, Issue, Mergeability,
    PullRequest, PullRequestDraft, Review, ReviewVerdict, create_access_error, format_title,
    http::{RepositoryApi, create_format_error, ignore_statuses, parse_json},
    parse_commit_id, parse_number, parse_user, parse_web_url, to_name, to_text,
};
use crate::{domain::pull_request::PullRequestState, forge::target::encode_url_component};

/// A merge request is a draft while the title has this prefix.
const DRAFT_PREFIX: &str = "Draft: ";
/// The access level of the role Developer, the lowest role that may push.
const DEVELOPER_ACCESS_LEVEL: u64 = 30;

pub struct Gitlab(pub RepositoryApi);

impl Gitlab {
    /// Returns the comments of the issue or merge request at `path`.
    async fn list_notes(&self, path: &str) -> ApiResult<Vec<Comment>> {
        let discussions = self
            .0
            .list_items(&format!("{path}/discussions"), "")
            .await?;
        let notes = discussions.iter().flat_map(|discussion| {
            let notes = discussion["notes"].as_array().into_iter().flatten();
            notes
                .filter(|note| note["system"] != true)
                .map(move |note| parse_note(note, discussion))
        });
        Ok(notes.collect())
    }
}

impl Forge for Gitlab {
    fn check_token_access(&self) -> ApiFuture<'_, ()> {
        Box::pin(async move {
            let project = self.0.get_json("").await?;
            let access_level = ["project_access", "group_access"]
                .iter()
                .filter_map(|source| project["permissions"][source]["access_level"].as_u64())
                .max();
            if access_level.is_some_and(|level| level < DEVELOPER_ACCESS_LEVEL) {
                return Err(create_access_error(&self.0, "the role Developer"));
            }
            let url = format!(
                "{}/personal_access_tokens/self",
                self.0.target.location.api_url
            );
            // The route does not describe an OAuth token.
            let response =
                ignore_statuses(&[400, 401, 404], self.0.get_fresh_response(&url).await)?;
            let token = response
                .map(|response| parse_json(&response.body))
                .transpose()?;
            match token.unwrap_or_default()["scopes"].as_array() {
                Some(scopes) if !scopes.contains(&json!("api")) => {
                    Err(create_access_error(&self.0, "the scope api"))
                }
                _ => Ok(()),
            }
        })
    }

    fn find_branch_commit<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<String>> {
        Box::pin(async move {
            let path = format!("/repository/branches/{}", encode_url_component(branch));
            let branch = ignore_statuses(&[404], self.0.get_json(&path).await)?;
            branch
                .map(|branch| parse_commit_id(&branch["commit"]["id"]))
                .transpose()
        })
    }

    fn find_open_pull_request<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<PullRequest>> {
        Box::pin(async move {
            let source = encode_url_component(branch);
            let path = format!("/merge_requests?state=opened&source_branch={source}");
            let requests = self.0.list_items(&path, "").await?;
            let is_own = |request: &&Value| {
                request["source_branch"] == branch
                    && request["source_project_id"] == request["target_project_id"]
            };
            requests
                .iter()
                .find(is_own)
                .map(parse_merge_request)
                .transpose()
        })
    }

    fn create_draft<'a>(&'a self, draft: &'a PullRequestDraft) -> ApiFuture<'a, PullRequest> {
        Box::pin(async move {
            let body = json!({
                "source_branch": draft.branch,
                "target_branch": draft.base,
                "title": format_title(DRAFT_PREFIX, &draft.title, true),
                "description": draft.body,
            });
            parse_merge_request(
                &self
                    .0
                    .send_json(Method::POST, "/merge_requests", body)
                    .await?,
            )
        })
    }

    fn update_description<'a>(
        &'a self,
        pull: &'a PullRequest,
        draft: &'a PullRequestDraft,
    ) -> ApiFuture<'a, ()> {
        Box::pin(async move {
            let title = format_title(DRAFT_PREFIX, &draft.title, pull.is_draft);
            let body = json!({"title": title, "description": draft.body});
            let path = format!("/merge_requests/{}", pull.number);
            self.0.send_json(Method::PUT, &path, body).await.map(drop)
        })
    }

    fn get_pull_request(&self, number: u64) -> ApiFuture<'_, PullRequest> {
        Box::pin(async move {
            parse_merge_request(
                &self
                    .0
                    .get_json(&format!("/merge_requests/{number}"))
                    .await?,
            )
        })
    }

    fn list_checks<'a>(&'a self, commit: &'a str) -> ApiFuture<'a, Vec<Check>> {
        Box::pin(async move {
            if commit.is_empty() {
                return Ok(Vec::new());
            }
            let path = format!("/repository/commits/{commit}/statuses");
            let mut checks: Vec<_> = self
                .0
                .list_items(&path, "")
                .await?
                .iter()
                .map(parse_status)
                .collect();
            // A commit can have several pipelines. The newest job of each name counts.
            checks.sort_by_key(|check| check.job_id);
            let by_name = checks.into_iter().map(|check| (check.name.clone(), check));
            Ok(BTreeMap::from_iter(by_name).into_values().collect())
        })
    }

    fn read_check_log<'a>(&'a self, check: &'a Check) -> ApiFuture<'a, Option<String>> {
        Box::pin(async move {
            let Some(id) = check.job_id else {
                return Ok(None);
            };
            // A status of an external service is not a job.
            ignore_statuses(
                &[404],
                self.0.read_log_tail(&format!("/jobs/{id}/trace")).await,
            )
        })
    }

    fn list_reviews(&self, number: u64) -> ApiFuture<'_, Vec<Review>> {
        Box::pin(async move {
            let path = format!("/merge_requests/{number}");
            let reviewers = self.0.list_items(&format!("{path}/reviewers"), "").await?;
            let approvals = self.0.get_json(&format!("{path}/approvals")).await?;
            let states = reviewers.iter().filter_map(|reviewer| {
                let verdict = match reviewer["state"].as_str()? {
                    "requested_changes" => ReviewVerdict::ChangesRequested,
                    "reviewed" => ReviewVerdict::Commented,
                    _ => return None,
                };
                Some((reviewer, verdict))
            });
            let approvers = approvals["approved_by"].as_array().into_iter().flatten();
            let approved = approvers.map(|approver| (approver, ReviewVerdict::Approved));
            // GitLab stores one state for each reviewer, with no id and no text.
            let build_review = |(entry, verdict): (&Value, ReviewVerdict)| {
                let author = parse_user(&entry["user"]);
                Review {
                    id: format!("{}:{}", author.id, json!(verdict)),
                    author,
                    verdict,
                    body: String::new(),
                }
            };
            Ok(approved.chain(states).map(build_review).collect())
        })
    }

    fn list_comments(&self, number: u64) -> ApiFuture<'_, Vec<Comment>> {
        Box::pin(async move { self.list_notes(&format!("/merge_requests/{number}")).await })
    }

    fn post_comment<'a>(
        &'a self,
        number: u64,
        body: &'a str,
        reply_to: Option<&'a Comment>,
    ) -> ApiFuture<'a, ()> {
        Box::pin(async move {
            let discussion = reply_to.and_then(|comment| comment.discussion_id.as_deref());
            let path = match discussion.map(encode_url_component) {
                Some(id) => format!("/merge_requests/{number}/discussions/{id}/notes"),
                None => format!("/merge_requests/{number}/notes"),
            };
            self.0
                .send_json(Method::POST, &path, json!({"body": body}))
                .await
                .map(drop)
        })
    }

    /// Issues and merge requests are numbered separately. The issue has precedence.
    fn get_issue(&self, number: u64) -> ApiFuture<'_, Issue> {
        Box::pin(async move {
            let mut path = format!("/issues/{number}");
            let issue = match ignore_statuses(&[404], self.0.get_json(&path).await)? {
                Some(issue) => issue,
                None => {
                    path = format!("/merge_requests/{number}");
                    self.0.get_json(&path).await?
                }
            };
            Ok(Issue {
                url: parse_web_url(&issue["web_url"])?,
                title: to_text(&issue["title"]),
                body: to_text(&issue["description"]),
                state: to_name(&issue["state"]),
                is_pull_request: issue["source_branch"].is_string(),
                author: parse_user(&issue["author"]),
                comments: self.list_notes(&path).await?,
            })
        })
    }

    fn has_write_access<'a>(&'a self, user: &'a ForgeUser) -> ApiFuture<'a, bool> {
        Box::pin(async move {
            let member = self.0.get_json(&format!("/members/all/{}", user.id)).await;
            let member = ignore_statuses(&[404], member)?.unwrap_or_default();
            Ok(member["access_level"].as_u64() >= Some(DEVELOPER_ACCESS_LEVEL))
        })
    }
}

fn parse_merge_request(request: &Value) -> ApiResult<PullRequest> {
    // `sha` is null until GitLab has prepared a new merge request.
    let head_commit = parse_commit_id(&request["sha"]).unwrap_or_default();
    let pipeline = &request["head_pipeline"];
    let merge_result = parse_commit_id(&pipeline["sha"]).ok().filter(|_| {
        let name = to_text(&pipeline["ref"]);
        name.starts_with("refs/merge-requests/") && !name.ends_with("/head")
    });
    Ok(PullRequest {
        number: parse_number(&request["iid"])?,
        url: parse_web_url(&request["web_url"])?,
        title: to_text(&request["title"]),
        state: match request["state"].as_str() {
            Some("opened" | "locked") => PullRequestState::Open,
            Some("merged") => PullRequestState::Merged,
            Some("closed") => PullRequestState::Closed,
            _ => return Err(create_format_error("a merge request")),
        },
        is_draft: request["draft"] == true,
        mergeability: match request["detailed_merge_status"].as_str() {
            _ if request["has_conflicts"] == true => Mergeability::Conflict,
            // For a draft, only the older field shows that the check is unfinished.
            _ if to_text(&request["merge_status"]).contains("check") => Mergeability::Unknown,
            Some("checking" | "unchecked" | "preparing") => Mergeability::Unknown,
            _ => Mergeability::NoConflict,
        },
        base: to_name(&request["target_branch"]),
        checked_commit: merge_result.unwrap_or_else(|| head_commit.clone()),
        head_commit,
        unverified_base_commit: None,
    })
}

fn parse_status(status: &Value) -> Check {
    Check {
        name: to_name(&status["name"]),
        state: match status["status"].as_str() {
            Some("success") => CheckState::Passed,
            Some("failed" | "manual") if status["allow_failure"] == true => CheckState::Skipped,
            Some("failed") => CheckState::Failed,
            Some("canceled") => CheckState::Cancelled,
            Some("skipped") => CheckState::Skipped,
            _ => CheckState::Pending,
        },
        description: to_text(&status["description"]),
        url: to_text(&status["target_url"]),
        job_id: status["id"].as_u64(),
    }
}

fn parse_note(note: &Value, discussion: &Value) -> Comment {
    let position = &note["position"];
    let (new_line, old_line) = (position["new_line"].as_u64(), position["old_line"].as_u64());
    Comment {
        id: note["id"].as_u64().unwrap_or_default(),
        author: parse_user(&note["author"]),
        body: to_text(&note["body"]),
        created_at: to_name(&note["created_at"]),
        path: position["new_path"].as_str().map(Into::into),
        line: new_line.or(old_line),
        is_on_old_side: new_line.is_none() && old_line.is_some(),
        is_resolved: note["resolved"] == true,
        discussion_id: discussion["id"].as_str().map(Into::into),
        review_id: None,
    }
}
