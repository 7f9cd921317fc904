//! The state of a mock forge, which tests change and both API dialects present.

use std::{collections::HashMap, fs, path::PathBuf, time::Instant};

use super::MockResponse;

/// The number of the one issue, which `outsider` wrote.
pub const ISSUE_NUMBER: &str = "9000";
/// An account's id is the index plus one. The first two accounts have write access.
const ACCOUNTS: [&str; 3] = ["owner", "reviewer", "outsider"];
const COMMENT_ID_BASE: usize = 1000;

#[derive(Default)]
pub struct MockForgeState {
    /// The pull request at index N has the number N + 1.
    pub pulls: Vec<MockPullRequest>,
    pub issue_comments: Vec<MockComment>,
    /// By commit.
    pub checks: HashMap<String, Vec<MockCheck>>,
    /// Whether the repository's plan has no draft pull requests.
    pub lacks_drafts: bool,
    /// Whether the token may not read check runs, as with a fine-grained token.
    pub lacks_check_run_access: bool,
    /// Whether each commit also has a failed job of a workflow run that a later run superseded.
    pub has_superseded_run: bool,
    /// Whether the token has a read-only scope.
    pub lacks_write_scope: bool,
    /// The method and path of each request, and the status of the response.
    pub requests: Vec<(String, u16)>,
    /// The response to the next request whose path has this suffix.
    pub injected_response: Option<(&'static str, MockResponse)>,
    /// The time of the last injected response, and of the request after that response.
    pub injection_times: (Option<Instant>, Option<Instant>),
    pub(super) violations: Vec<String>,
    pub(super) git_directory: PathBuf,
    pub(super) log_server_url: String,
}

#[derive(Clone, Debug, Default)]
pub struct MockPullRequest {
    pub branch: String,
    pub base: String,
    pub title: String,
    pub body: String,
    pub is_draft: bool,
    pub is_closed: bool,
    pub has_conflict: bool,
    /// The head commit at the time of the merge.
    pub merged_commit: Option<String>,
    /// The author of each review, and whether the review approves or else requests changes.
    pub reviews: Vec<(&'static str, bool)>,
    pub comments: Vec<MockComment>,
}

#[derive(Clone, Debug, Default)]
pub struct MockComment {
    pub author: &'static str,
    pub body: String,
    /// The line of `add.sh`, for a line comment.
    pub line: Option<u64>,
    /// The index of the discussion's first comment, for a reply.
    pub parent_index: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct MockCheck {
    pub name: String,
    /// Whether the check passed. `None` while the check runs.
    pub result: Option<bool>,
    /// `None` for the status of an external service, which is not a job of the forge's own CI.
    pub log: Option<String>,
}

impl MockCheck {
    pub fn new(name: &str, result: Option<bool>, log: Option<&str>) -> Self {
        Self {
            name: name.into(),
            result,
            log: log.map(Into::into),
        }
    }

    pub(super) fn get_id(&self) -> u64 {
        let bytes = self
            .name
            .bytes()
            .chain(self.log.iter().flat_map(|log| log.bytes().take(99)));
        bytes.fold(1, |id, byte| (id * 31 + u64::from(byte)) % 1_000_000_007)
    }
}

impl MockComment {
    pub fn new(author: &'static str, body: impl Into<String>, line: Option<u64>) -> Self {
        Self {
            author,
            body: body.into(),
            line,
            parent_index: None,
        }
    }

    /// Returns the id of the comment at `index`.
    pub fn get_id(index: usize) -> usize {
        COMMENT_ID_BASE + index
    }
}

impl MockPullRequest {
    pub(super) fn is_open(&self) -> bool {
        !self.is_closed && self.merged_commit.is_none()
    }

    /// Appends a comment by the token's account, and returns the index. Returns `None` unless
    /// `parent_id` is absent or is the id of a discussion's first comment.
    pub(super) fn add_own_comment(
        &mut self,
        body: String,
        parent_id: Option<&str>,
    ) -> Option<usize> {
        let mut comment = MockComment::new("owner", body, None);
        if let Some(id) = parent_id {
            let index = id.parse::<usize>().ok()?.checked_sub(COMMENT_ID_BASE)?;
            let parent = self
                .comments
                .get(index)
                .filter(|parent| parent.parent_index.is_none())?;
            (comment.line, comment.parent_index) = (parent.line, Some(index));
        }
        self.comments.push(comment);
        Some(self.comments.len() - 1)
    }
}

impl MockForgeState {
    pub(super) fn read_branch_commit(&self, branch: &str) -> Option<String> {
        let text = fs::read_to_string(self.git_directory.join("refs/heads").join(branch));
        Some(text.ok()?.trim().into())
    }

    pub(super) fn get_head_commit(&self, pull: &MockPullRequest) -> Option<String> {
        pull.merged_commit
            .clone()
            .or_else(|| self.read_branch_commit(&pull.branch))
    }

    pub(super) fn find_pull_index(&self, number: &str) -> Option<usize> {
        (1..=self.pulls.len()).position(|other| other.to_string() == number)
    }

    pub(super) fn list_checks<'a>(
        &'a self,
        commit: &str,
    ) -> impl Iterator<Item = &'a MockCheck> + use<'a> {
        self.checks.get(commit).into_iter().flatten()
    }

    pub(super) fn find_log(&self, id: &str) -> Option<String> {
        let mut checks = self.checks.values().flatten();
        checks
            .find(|check| check.get_id().to_string() == id)?
            .log
            .clone()
    }

    pub(super) fn build_log_redirect(&self, id: &str) -> MockResponse {
        match self.find_log(id) {
            Some(_) => MockResponse::new(302, "".into()).with_header(
                "location",
                format!("{}/{id}?signature=1", self.log_server_url),
            ),
            None => MockResponse::from_option(None),
        }
    }

    pub(super) fn take_injected_response(&mut self, path: &str) -> Option<MockResponse> {
        self.injection_times.1.get_or_insert_with(Instant::now);
        let (_, response) = self
            .injected_response
            .take_if(|(suffix, _)| path.ends_with(*suffix))?;
        self.injection_times = (Some(Instant::now()), None);
        Some(response)
    }
}

pub(super) fn get_account_id(login: &str) -> usize {
    ACCOUNTS
        .iter()
        .position(|account| *account == login)
        .unwrap()
        + 1
}

pub(super) fn has_write_access(account_id: usize) -> bool {
    account_id <= 2
}
