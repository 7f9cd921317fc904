//! The mock of GitLab's REST API, written from GitLab's API reference.

use serde_json::{Value, json};

use super::{
    MockRequest, MockResponse,
    state::{
        ISSUE_NUMBER, MockComment, MockForgeState, MockPullRequest, get_account_id,
        has_write_access,
    },
};

const WEB_URL: &str = "https://gitlab.example/owner/site/-";
const QUERY_PARAMETERS: [&str; 4] = ["page", "per_page", "state", "source_branch"];
const BODY_FIELDS: [&str; 5] = [
    "source_branch",
    "target_branch",
    "title",
    "description",
    "body",
];

pub fn serve_request(
    state: &mut MockForgeState,
    request: &MockRequest,
) -> Result<MockResponse, String> {
    if let Some(name) = request
        .query
        .keys()
        .find(|name| !QUERY_PARAMETERS.contains(&name.as_str()))
    {
        return Err(format!("no parameter {name}"));
    }
    for (name, value) in request.body.as_object().into_iter().flatten() {
        let text = value
            .as_str()
            .filter(|_| BODY_FIELDS.contains(&name.as_str()));
        let text = text
            .ok_or(format!("no string field {name}"))?
            .replace('\r', "");
        let is_quick_action = |line: &str| line.starts_with('/') && !line[1..].contains('/');
        if text.lines().any(is_quick_action) {
            return Err(format!("{name} runs a quick action"));
        }
    }
    let segments: Vec<_> = request.segments.iter().map(String::as_str).collect();
    Ok(match (request.method.as_str(), &segments[..]) {
        ("GET", ["personal_access_tokens", "self"]) => {
            let scope = if state.lacks_write_scope {
                "read_api"
            } else {
                "api"
            };
            MockResponse::new(200, json!({"active": true, "scopes": [scope]}))
        }
        ("POST", ["projects", "owner/site", "merge_requests"]) => {
            create_merge_request(state, request)
        }
        (
            _,
            [
                "projects",
                "owner/site",
                "merge_requests",
                number,
                route @ ..,
            ],
        ) => match state.find_pull_index(number) {
            Some(index) => serve_merge_request_route(state, request, index, route)?,
            None => MockResponse::from_option(None),
        },
        ("GET", ["projects", "owner/site", route @ ..]) => {
            serve_project_route(state, request, route)?
        }
        ("GET", ["projects", _]) => MockResponse::from_message(404, "404 Project Not Found"),
        _ => return Err("the mock has no such route".into()),
    })
}

fn serve_project_route(
    state: &MockForgeState,
    request: &MockRequest,
    route: &[&str],
) -> Result<MockResponse, String> {
    Ok(match *route {
        [] => {
            let permissions = json!({"project_access": null, "group_access": {"access_level": 30}});
            MockResponse::new(200, json!({"id": 1, "permissions": permissions}))
        }
        ["repository", "branches", branch] => MockResponse::from_option(
            state
                .read_branch_commit(branch)
                .map(|commit| json!({"commit": {"id": commit}})),
        ),
        ["merge_requests"] => {
            let indexes = (0..state.pulls.len()).filter(|&index| {
                let pull = &state.pulls[index];
                pull.is_open() && pull.branch == request.get_query_value("source_branch")
            });
            request.build_page(indexes.map(|index| build_merge_request(state, index)))
        }
        ["repository", "commits", commit, "statuses"] => {
            request.build_page(state.list_checks(commit).map(|check| {
                let format_result = |has_passed| if has_passed { "success" } else { "failed" };
                json!({
                    "id": check.get_id(),
                    "name": check.name,
                    "status": check.result.map_or("running", format_result),
                    "allow_failure": false,
                    "description": null,
                    "target_url": null,
                })
            }))
        }
        // An instance with object storage can redirect the download.
        ["jobs", id, "trace"] => state.build_log_redirect(id),
        ["members", "all", id] => {
            let is_member = has_write_access(id.parse().map_err(|_| "the user id is no integer")?);
            MockResponse::from_option(is_member.then(|| json!({"access_level": 30})))
        }
        ["issues", number] => MockResponse::from_option((number == ISSUE_NUMBER).then(|| {
            json!({
                "web_url": format!("{WEB_URL}/issues/{number}"),
                "title": "add.sh subtracts",
                "description": "2 and 3 give -1.",
                "state": "opened",
                "author": build_user("outsider"),
            })
        })),
        ["issues", ISSUE_NUMBER, "discussions"] => {
            request.build_page(build_discussions(&state.issue_comments))
        }
        _ => return Err("the mock has no such route".into()),
    })
}

fn serve_merge_request_route(
    state: &mut MockForgeState,
    request: &MockRequest,
    index: usize,
    route: &[&str],
) -> Result<MockResponse, String> {
    let pull = &mut state.pulls[index];
    // GitLab keeps only the last verdict of each reviewer.
    let verdicts = std::collections::BTreeMap::from_iter(pull.reviews.clone());
    Ok(match (request.method.as_str(), route) {
        ("GET", []) => MockResponse::new(200, build_merge_request(state, index)),
        ("PUT", []) => {
            set_description(pull, request);
            MockResponse::new(200, build_merge_request(state, index))
        }
        ("GET", ["reviewers"]) => {
            request.build_page(verdicts.iter().map(|(login, &is_approval)| {
                let verdict = if is_approval {
                    "approved"
                } else {
                    "requested_changes"
                };
                json!({"user": build_user(login), "state": verdict})
            }))
        }
        ("GET", ["approvals"]) => {
            let approvers = verdicts.iter().filter(|(_, is_approval)| **is_approval);
            let approvers: Value = approvers
                .map(|(login, _)| json!({"user": build_user(login)}))
                .collect();
            MockResponse::new(200, json!({"approved_by": approvers}))
        }
        ("GET", ["discussions"]) => request.build_page(build_discussions(&pull.comments)),
        ("POST", ["notes"] | ["discussions", _, "notes"]) => {
            match pull.add_own_comment(request.get_body_text("body"), route.get(1).copied()) {
                Some(index) => MockResponse::new(201, build_note((index, &pull.comments[index]))),
                None => MockResponse::from_option(None),
            }
        }
        _ => return Err("the mock has no such route".into()),
    })
}

fn create_merge_request(state: &mut MockForgeState, request: &MockRequest) -> MockResponse {
    let mut pull = MockPullRequest {
        branch: request.get_body_text("source_branch"),
        base: request.get_body_text("target_branch"),
        ..MockPullRequest::default()
    };
    if state
        .pulls
        .iter()
        .any(|other| other.is_open() && other.branch == pull.branch)
    {
        let message = "Another open merge request already exists for this source branch";
        return MockResponse::new(409, json!({"message": [message]}));
    }
    set_description(&mut pull, request);
    state.pulls.push(pull);
    let mut created = build_merge_request(state, state.pulls.len() - 1);
    created["detailed_merge_status"] = "preparing".into();
    MockResponse::new(201, created)
}

fn set_description(pull: &mut MockPullRequest, request: &MockRequest) {
    (pull.title, pull.body) = (
        request.get_body_text("title"),
        request.get_body_text("description"),
    );
    pull.is_draft = pull.title.starts_with("Draft:");
}

fn build_user(login: &str) -> Value {
    json!({"id": get_account_id(login), "username": login})
}

fn build_merge_request(state: &MockForgeState, index: usize) -> Value {
    let pull = &state.pulls[index];
    json!({
        "id": 500 + index,
        "iid": index + 1,
        "web_url": format!("{WEB_URL}/merge_requests/{}", index + 1),
        "title": pull.title,
        "description": pull.body,
        "state": match pull.merged_commit {
            Some(_) => "merged",
            None if pull.is_closed => "closed",
            None => "opened",
        },
        "draft": pull.is_draft,
        "author": build_user("owner"),
        "source_branch": pull.branch,
        "target_branch": pull.base,
        "source_project_id": 1,
        "target_project_id": 1,
        "sha": state.get_head_commit(pull),
        "has_conflicts": pull.has_conflict,
        "merge_status": if pull.has_conflict { "cannot_be_merged" } else { "can_be_merged" },
        "detailed_merge_status": if pull.is_draft { "draft_status" } else { "mergeable" },
        "head_pipeline": null,
    })
}

/// Builds a discussion for each first comment, after one that has a system note.
fn build_discussions(comments: &[MockComment]) -> impl Iterator<Item = Value> {
    let system_note =
        json!({"id": 1, "system": true, "body": "SYSTEM-NOTE", "author": build_user("owner")});
    let first_indexes = (0..comments.len()).filter(|&index| comments[index].parent_index.is_none());
    let discussions = first_indexes.map(move |first_index| {
        let notes = comments
            .iter()
            .enumerate()
            .filter(|(index, comment)| comment.parent_index.unwrap_or(*index) == first_index);
        let notes: Value = notes.map(build_note).collect();
        json!({"id": MockComment::get_id(first_index).to_string(), "notes": notes})
    });
    std::iter::once(json!({"id": "0", "notes": [system_note]})).chain(discussions)
}

fn build_note((index, comment): (usize, &MockComment)) -> Value {
    let mut note = json!({
        "id": MockComment::get_id(index),
        "system": false,
        "author": build_user(comment.author),
        "body": comment.body,
    });
    if let Some(line) = comment.line {
        note["position"] = json!({"new_path": "add.sh", "new_line": line, "old_line": null});
    }
    note
}
