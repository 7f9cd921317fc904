//! The API of Gitea and Forgejo, version 1.

use harness_proto::Error;
use hyper::Method;
use serde_json::{Value, json};

use super::{
    ApiFuture, ApiResult, Check, Comment, Forge, ForgeUser, Issue, Mergeability, PullRequest,
    PullRequestDraft, Review, ReviewVerdict, create_access_error, format_title,
    http::{RepositoryApi, create_format_error, ignore_statuses},
    parse_commit_id, parse_common_comment, parse_common_issue, parse_common_pull_request,
    parse_common_status, parse_number, parse_user, to_text,
};
use crate::{domain::pull_request::PullRequestState, forge::target::encode_url_component};

/// A pull request is a draft while the title has this prefix.
const DRAFT_PREFIX: &str = "WIP: ";

pub struct Gitea(pub RepositoryApi);

impl Gitea {
    /// Reads a list from a route that ignores the paging parameters.
    async fn list_unpaged_items(&self, path: &str) -> ApiResult<Vec<Value>> {
        match self.0.get_json(path).await? {
            Value::Array(items) => Ok(items),
            _ => Ok(Vec::new()),
        }
    }

    /// Returns the commit of `refs/NAMESPACE/NAME`.
    async fn find_ref_commit(&self, namespace: &str, name: &str) -> ApiResult<Option<String>> {
        let path = format!("/git/refs/{namespace}/{}", encode_url_component(name));
        let found = ignore_statuses(&[404], self.0.get_json(&path).await)?.unwrap_or_default();
        // The route matches by prefix, and returns an array unless one ref matches exactly.
        let references = found
            .as_array()
            .map_or(std::slice::from_ref(&found), Vec::as_slice);
        let full_name = format!("refs/{namespace}/{name}");
        let reference = references
            .iter()
            .find(|reference| reference["ref"] == full_name);
        reference
            .map(|reference| parse_commit_id(&reference["object"]["sha"]))
            .transpose()
    }

    /// Whether the token's account can see a review that has not been submitted.
    async fn has_pending_review(&self, number: u64) -> ApiResult<bool> {
        let path = format!("/pulls/{number}/reviews");
        let reviews = self.0.list_items(&path, "").await?;
        Ok(reviews.iter().any(|review| review["state"] == "PENDING"))
    }

    async fn list_general_comments(&self, number: u64) -> ApiResult<Vec<Comment>> {
        let comments = self
            .list_unpaged_items(&format!("/issues/{number}/comments"))
            .await?;
        Ok(comments.iter().map(parse_common_comment).collect())
    }

    /// Returns the accounts with write access, for a token that may not query a user's permission.
    /// The assignees are exactly these accounts, unless a team has read-only access.
    async fn list_writers_without_admin_access(&self) -> ApiResult<Vec<ForgeUser>> {
        // A repository of a user has no teams, and Gitea answers 405.
        let teams = ignore_statuses(&[405], self.list_unpaged_items("/teams").await)?;
        let is_read_only = |team: &Value| {
            let units = &team["units_map"];
            !matches!(team["permission"].as_str(), Some("owner" | "admin"))
                && !matches!(
                    units["repo.code"].as_str(),
                    Some("write" | "admin" | "owner")
                )
        };
        if teams.iter().flatten().any(is_read_only) {
            let message = "Only an administrator of this repository can tell who has write access";
            let hint = "The owner can make the token's account an administrator of the repository.";
            return Err(Error::action_required(message).with_hint(hint).into());
        }
        Ok(self
            .list_unpaged_items("/assignees")
            .await?
            .iter()
            .map(parse_user)
            .collect())
    }
}

impl Forge for Gitea {
    fn check_token_access(&self) -> ApiFuture<'_, ()> {
        Box::pin(async move {
            let permissions = self.0.get_json("").await?["permissions"].take();
            if permissions["push"] != true {
                return Err(create_access_error(&self.0, "write access"));
            }
            // No route shows a token's scopes. Gitea checks the scope before the body, so an
            // empty body tests the scope and creates nothing.
            for path in ["/pulls", "/issues/0/comments"] {
                let response = self.0.send_json(Method::POST, path, json!({})).await;
                ignore_statuses(&[400, 404, 422], response)?;
            }
            if permissions["admin"] != true {
                self.list_writers_without_admin_access().await?;
            }
            Ok(())
        })
    }

    fn find_branch_commit<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<String>> {
        // `/branches` reads a table that Gitea updates some time after a push.
        Box::pin(self.find_ref_commit("heads", branch))
    }

    fn find_open_pull_request<'a>(&'a self, branch: &'a str) -> ApiFuture<'a, Option<PullRequest>> {
        Box::pin(async move {
            let pulls = self.0.list_items("/pulls?state=open", "").await?;
            let is_own = |pull: &&Value| {
                pull["head"]["ref"] == branch && pull["head"]["repo_id"] == pull["base"]["repo_id"]
            };
            pulls
                .iter()
                .find(is_own)
                .map(parse_pull_request)
                .transpose()
        })
    }

    fn create_draft<'a>(&'a self, draft: &'a PullRequestDraft) -> ApiFuture<'a, PullRequest> {
        Box::pin(async move {
            let body = json!({
                "head": draft.branch,
                "base": draft.base,
                "title": format_title(DRAFT_PREFIX, &draft.title, true),
                "body": draft.body,
            });
            parse_pull_request(&self.0.send_json(Method::POST, "/pulls", body).await?)
        })
    }

    fn update_description<'a>(
        &'a self,
        pull: &'a PullRequest,
        draft: &'a PullRequestDraft,
    ) -> ApiFuture<'a, ()> {
        Box::pin(async move {
            let title = format_title(DRAFT_PREFIX, &draft.title, pull.is_draft);
            let body = json!({"title": title, "body": draft.body});
            let path = format!("/pulls/{}", pull.number);
            self.0.send_json(Method::PATCH, &path, body).await.map(drop)
        })
    }

    fn get_pull_request(&self, number: u64) -> ApiFuture<'_, PullRequest> {
        Box::pin(async move {
            let mut pull =
                parse_pull_request(&self.0.get_json(&format!("/pulls/{number}")).await?)?;
            // `head.sha` follows the branch after a merge too. `refs/pull/NUMBER/head` does not.
            if pull.state == PullRequestState::Merged {
                let commit = self
                    .find_ref_commit("pull", &format!("{number}/head"))
                    .await?;
                pull.head_commit =
                    commit.ok_or_else(|| create_format_error("the merged commit"))?;
                pull.checked_commit = pull.head_commit.clone();
            }
            Ok(pull)
        })
    }

    fn list_checks<'a>(&'a self, commit: &'a str) -> ApiFuture<'a, Vec<Check>> {
        Box::pin(async move {
            let path = format!("/commits/{commit}/status");
            let statuses = self.0.list_items(&path, "/statuses").await?;
            Ok(statuses
                .iter()
                .map(|status| parse_common_status(status, "status"))
                .collect())
        })
    }

    fn read_check_log<'a>(&'a self, check: &'a Check) -> ApiFuture<'a, Option<String>> {
        Box::pin(async move {
            // A status of Gitea Actions has no job id, and links to the page of the job.
            if !check.url.contains("/actions/runs/") {
                return Ok(None);
            }
            let jobs = self
                .0
                .get_json("/actions/jobs?status=failure&limit=50")
                .await;
            let jobs = ignore_statuses(&[400, 404], jobs)?.unwrap_or_default();
            let mut jobs = jobs["jobs"].as_array().into_iter().flatten();
            let Some(job) = jobs.find(|job| to_text(&job["html_url"]).ends_with(&check.url)) else {
                return Ok(None);
            };
            let path = format!("/actions/jobs/{}/logs", parse_number(&job["id"])?);
            ignore_statuses(&[404], self.0.read_log_tail(&path).await)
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
            let path = format!("/pulls/{number}/reviews");
            for review in self.0.list_items(&path, "").await? {
                if review["comments_count"] != 0 && review["state"] != "PENDING" {
                    let path = format!("{path}/{}/comments", parse_number(&review["id"])?);
                    let line_comments = self.list_unpaged_items(&path).await?;
                    comments.extend(line_comments.iter().map(parse_line_comment));
                }
            }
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
            let (path, body) = match reply_to.filter(|comment| comment.path.is_some()) {
                // Gitea shows all comments on one line as one discussion.
                // A reply is a review, which would also submit the account's pending review.
                Some(parent) if !self.has_pending_review(number).await? => {
                    let side = if parent.is_on_old_side {
                        "old_position"
                    } else {
                        "new_position"
                    };
                    let reply = json!({"path": parent.path, side: parent.line, "body": body});
                    let review = json!({"event": "COMMENT", "comments": [reply]});
                    (format!("/pulls/{number}/reviews"), review)
                }
                _ => (format!("/issues/{number}/comments"), json!({"body": body})),
            };
            self.0.send_json(Method::POST, &path, body).await.map(drop)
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
            match ignore_statuses(&[404], self.0.get_json(&path).await) {
                Err(error) if error.status == Some(403) => Ok(self
                    .list_writers_without_admin_access()
                    .await?
                    .contains(user)),
                access => Ok(matches!(
                    access?.unwrap_or_default()["permission"].as_str(),
                    Some("owner" | "admin" | "write")
                )),
            }
        })
    }
}

fn parse_pull_request(value: &Value) -> ApiResult<PullRequest> {
    let mut pull = parse_common_pull_request(value)?;
    // Older versions have no `draft` field.
    pull.is_draft |= value["draft"].is_null() && pull.title.starts_with(DRAFT_PREFIX.trim_end());
    // `mergeable` is also false for each draft, and while Gitea is checking.
    if pull.mergeability == Mergeability::Conflict {
        pull.mergeability = Mergeability::Unknown;
        pull.unverified_base_commit = parse_commit_id(&value["base"]["sha"]).ok();
    }
    Ok(pull)
}

fn parse_review(review: &Value) -> Option<Review> {
    Some(Review {
        id: review["id"].as_u64()?.to_string(),
        author: parse_user(&review["user"]),
        verdict: match review["state"]
            .as_str()
            .filter(|_| review["dismissed"] != true)?
        {
            "APPROVED" => ReviewVerdict::Approved,
            "REQUEST_CHANGES" => ReviewVerdict::ChangesRequested,
            "COMMENT" => ReviewVerdict::Commented,
            _ => return None,
        },
        body: to_text(&review["body"]),
    })
}

fn parse_line_comment(comment: &Value) -> Comment {
    let get_line = |field: &str| comment[field].as_u64().filter(|&line| line > 0);
    Comment {
        line: get_line("position").or(get_line("original_position")),
        is_on_old_side: get_line("position").is_none(),
        is_resolved: comment["resolver"].is_object(),
        ..parse_common_comment(comment)
    }
}
