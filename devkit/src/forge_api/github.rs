//! The mock of GitHub's REST API. [`super::openapi`] validates each request and response.

use serde_json::{Value, json};

use super::{
    MockRequest, MockResponse,
    openapi::Operation,
    state::{
        ISSUE_NUMBER, MockCheck, MockComment, MockForgeState, MockPullRequest, get_account_id,
        has_write_access,
    },
};

const WEB_URL: &str = "https://github.example/owner/site";
const SUPERSEDED_SUITE_ID: u64 = 77;

pub fn serve_request(
    state: &mut MockForgeState,
    request: &MockRequest,
) -> Result<MockResponse, String> {
    let operation = Operation::from_request(request)?;
    let segments: Vec<_> = request.segments.iter().map(String::as_str).collect();
    let mut response = match (request.method.as_str(), &segments[..]) {
        (
            _,
            [
                "repos",
                "owner",
                "site",
                "pulls" | "issues",
                number,
                route @ ..,
            ],
        ) if *number != ISSUE_NUMBER => match state.find_pull_index(number) {
            Some(index) => serve_pull_route(state, request, index, segments[3], route)?,
            None => MockResponse::from_option(None),
        },
        ("POST", ["repos", "owner", "site", "pulls"]) => create_pull(state, request),
        ("GET", ["repos", "owner", "site", route @ ..]) => {
            serve_repository_route(state, request, route)?
        }
        ("GET", _) => MockResponse::from_option(None),
        _ => return Err("the mock has no such route".into()),
    };
    operation.complete_response(&mut response)?;
    Ok(response)
}

fn serve_repository_route(
    state: &MockForgeState,
    request: &MockRequest,
    route: &[&str],
) -> Result<MockResponse, String> {
    let build_wrapped_page = |field: &str, items: Vec<Value>| {
        let total_count = items.len();
        let mut page = request.build_page(items.into_iter());
        page.body = json!({"total_count": total_count, field: page.body});
        page
    };
    let list_jobs = |commit: &str| {
        state
            .list_checks(commit)
            .filter(|check| check.log.is_some())
    };
    // A workflow run's id is the number of the pull request.
    let get_run_commit = |index: usize| state.get_head_commit(&state.pulls[index]).unwrap();
    Ok(match *route {
        [] => {
            let permissions = json!({"admin": false, "push": true, "pull": true});
            let scopes = if state.lacks_write_scope {
                "read:org, public_repo"
            } else {
                "gist, repo"
            };
            MockResponse::new(200, json!({"private": true, "permissions": permissions}))
                .with_header("x-oauth-scopes", scopes)
        }
        ["branches", branch] => MockResponse::from_option(
            state
                .read_branch_commit(branch)
                .map(|commit| json!({"commit": {"sha": commit}})),
        ),
        ["pulls"] => {
            let head = request.get_query_value("head");
            let indexes = (0..state.pulls.len()).filter(|&index| {
                let pull = &state.pulls[index];
                pull.is_open() && (head.is_empty() || head == format!("owner:{}", pull.branch))
            });
            request.build_page(indexes.map(|index| build_simple_pull(state, index)))
        }
        ["commits", _, "check-runs"] if state.lacks_check_run_access => {
            MockResponse::from_message(403, "Resource not accessible by personal access token")
        }
        ["commits", commit, "check-runs"] => {
            let build_run = |check| {
                let mut run = build_job(check);
                run["app"] = json!({"slug": "github-actions"});
                run
            };
            let superseded_run = state.has_superseded_run.then(|| {
                let mut run = build_job(&MockCheck::new("superseded", Some(false), None));
                run["check_suite"] = json!({"id": SUPERSEDED_SUITE_ID});
                run
            });
            let runs = list_jobs(commit).map(build_run).chain(superseded_run);
            build_wrapped_page("check_runs", runs.collect())
        }
        ["commits", commit, "status"] => {
            let statuses = state
                .list_checks(commit)
                .filter(|check| check.log.is_none());
            let build_status = |check: &MockCheck| {
                let state = check.result.map_or("pending", format_conclusion);
                json!({"context": check.name, "state": state})
            };
            build_wrapped_page("statuses", statuses.map(build_status).collect())
        }
        ["actions", "runs"] => {
            let indexes = (0..state.pulls.len())
                .filter(|&index| get_run_commit(index) == request.get_query_value("head_sha"));
            let superseded_run = state
                .has_superseded_run
                .then(|| json!({"id": 0, "check_suite_id": SUPERSEDED_SUITE_ID}));
            let runs = indexes.map(|index| json!({"id": index + 1}));
            build_wrapped_page("workflow_runs", runs.chain(superseded_run).collect())
        }
        ["actions", "runs", id, "jobs"] => {
            let commit = get_run_commit(state.find_pull_index(id).ok_or("no such run")?);
            build_wrapped_page("jobs", list_jobs(&commit).map(build_job).collect())
        }
        ["actions", "jobs", id, "logs"] => state.build_log_redirect(id),
        ["collaborators", login, "permission"] => {
            let permission = if has_write_access(get_account_id(login)) {
                "write"
            } else {
                "read"
            };
            MockResponse::new(200, json!({"permission": permission}))
        }
        ["issues", ISSUE_NUMBER] => MockResponse::new(200, build_issue(ISSUE_NUMBER, "outsider")),
        ["issues", ISSUE_NUMBER, "comments"] => {
            request.build_page(state.issue_comments.iter().enumerate().map(build_comment))
        }
        _ => return Err("the mock has no such route".into()),
    })
}

/// Serves `route` under the pull request at `index`. `collection` is `pulls` or `issues`.
fn serve_pull_route(
    state: &mut MockForgeState,
    request: &MockRequest,
    index: usize,
    collection: &str,
    route: &[&str],
) -> Result<MockResponse, String> {
    let pull = &mut state.pulls[index];
    Ok(match (request.method.as_str(), collection, route) {
        ("GET", "pulls", []) => MockResponse::new(200, build_pull(state, index)),
        ("GET", "issues", []) => {
            let mut issue = build_issue(&(index + 1).to_string(), "owner");
            issue["pull_request"] = json!({});
            MockResponse::new(200, issue)
        }
        ("PATCH", "pulls", []) if request.body.as_object().unwrap().len() == 2 => {
            (pull.title, pull.body) = (
                request.get_body_text("title"),
                request.get_body_text("body"),
            );
            MockResponse::new(200, build_pull(state, index))
        }
        ("GET", "pulls", ["reviews"]) => request.build_page(pull.reviews.iter().zip(1..).map(
            |(&(author, is_approval), id)| {
                let verdict = if is_approval {
                    "APPROVED"
                } else {
                    "CHANGES_REQUESTED"
                };
                json!({"id": id, "user": build_user(author), "state": verdict, "body": ""})
            },
        )),
        ("GET", _, ["comments"]) => {
            let comments = pull.comments.iter().enumerate();
            let is_listed = |(_, comment): &(_, &MockComment)| {
                comment.line.is_some() == (collection == "pulls")
            };
            request.build_page(comments.filter(is_listed).map(build_comment))
        }
        ("POST", "issues", ["comments"]) | ("POST", "pulls", ["comments", _, "replies"]) => {
            match pull.add_own_comment(request.get_body_text("body"), route.get(1).copied()) {
                Some(index) => {
                    MockResponse::new(201, build_comment((index, &pull.comments[index])))
                }
                None => MockResponse::from_option(None),
            }
        }
        _ => return Err("the mock has no such route".into()),
    })
}

fn create_pull(state: &mut MockForgeState, request: &MockRequest) -> MockResponse {
    let pull = MockPullRequest {
        branch: request.get_body_text("head"),
        base: request.get_body_text("base"),
        title: request.get_body_text("title"),
        body: request.get_body_text("body"),
        is_draft: request.body["draft"] == true,
        ..MockPullRequest::default()
    };
    let problem = if pull.is_draft && state.lacks_drafts {
        "Draft pull requests are not supported in this repository."
    } else if state
        .pulls
        .iter()
        .any(|other| other.is_open() && other.branch == pull.branch)
    {
        "A pull request already exists."
    } else if state.read_branch_commit(&pull.branch).is_none() {
        "The head is invalid."
    } else {
        state.pulls.push(pull);
        return MockResponse::new(201, build_pull(state, state.pulls.len() - 1));
    };
    let errors = json!([{"resource": "PullRequest", "code": "custom", "message": problem}]);
    MockResponse::new(
        422,
        json!({"message": "Validation Failed", "errors": errors}),
    )
}

fn build_user(login: &str) -> Value {
    json!({"id": get_account_id(login), "login": login})
}

/// Builds a list's form of a pull request, which has neither `merged` nor `mergeable`.
fn build_simple_pull(state: &MockForgeState, index: usize) -> Value {
    let pull = &state.pulls[index];
    json!({
        "number": index + 1,
        "html_url": format!("{WEB_URL}/pull/{}", index + 1),
        "title": pull.title,
        "body": pull.body,
        "state": if pull.is_open() { "open" } else { "closed" },
        "draft": pull.is_draft,
        "user": build_user("owner"),
        "head": {"ref": pull.branch, "sha": state.get_head_commit(pull), "repo": {"id": 1}},
        "base": {"ref": pull.base, "sha": state.read_branch_commit(&pull.base), "repo": {"id": 1}},
    })
}

fn build_pull(state: &MockForgeState, index: usize) -> Value {
    let (pull, mut value) = (&state.pulls[index], build_simple_pull(state, index));
    value["merged"] = pull.merged_commit.is_some().into();
    value["mergeable"] = json!(pull.is_open().then_some(!pull.has_conflict));
    value
}

fn build_issue(number: &str, author: &str) -> Value {
    json!({
        "html_url": format!("{WEB_URL}/issues/{number}"),
        "title": "add.sh subtracts",
        "body": "2 and 3 give -1.",
        "state": "open",
        "user": build_user(author),
    })
}

fn build_comment((index, comment): (usize, &MockComment)) -> Value {
    let id = MockComment::get_id(index);
    let mut value = json!({"id": id, "user": build_user(comment.author), "body": comment.body});
    if let Some(line) = comment.line {
        (value["path"], value["line"], value["side"]) =
            ("add.sh".into(), line.into(), "RIGHT".into());
    }
    if let Some(parent_index) = comment.parent_index {
        value["in_reply_to_id"] = MockComment::get_id(parent_index).into();
    }
    value
}

fn format_conclusion(has_passed: bool) -> &'static str {
    if has_passed { "success" } else { "failure" }
}

/// Builds the fields that a job and a check run have in common.
fn build_job(check: &MockCheck) -> Value {
    json!({
        "id": check.get_id(),
        "name": check.name,
        "status": if check.result.is_some() { "completed" } else { "in_progress" },
        "conclusion": check.result.map(format_conclusion),
    })
}
