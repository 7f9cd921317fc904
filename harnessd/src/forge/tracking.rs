//! The state machine of a followed pull request: which facts are posted, and which start a follow-up
//! turn. No I/O.

use std::collections::{BTreeSet, HashMap};

use super::{
    api::{Check, CheckState, Mergeability, PullRequest, Review, ReviewVerdict},
    text::format_inline_code,
};
use crate::domain::pull_request::{PullRequestState, ReportedFacts, TrackedPullRequest};

const MAX_LISTED_NAMES: usize = 10;

/// The result of one poll of an open pull request.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub pull: PullRequest,
    pub checks: Vec<Check>,
    /// The names of the checks that fail on the base. `None` if the base was not read.
    pub base_failures: Option<BTreeSet<String>>,
    pub reviews: Vec<Review>,
    /// The new reviews that are an agent's replies, or whose authors have no write access.
    pub ignored_review_ids: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PullRequestEvent {
    ChecksFailed {
        names: BTreeSet<String>,
        base_failures: BTreeSet<String>,
    },
    ChecksPassed,
    /// The reviewer's login, and the verdict.
    Reviewed(String, ReviewVerdict),
    Conflicted,
    StateChanged(PullRequestState),
    FollowUpLimitReached,
    /// The forge refuses to show the pull request, with this HTTP status.
    Unreadable(u16),
}

/// The reasons for a follow-up turn.
#[derive(Debug, PartialEq)]
pub struct FollowUpCauses {
    check_names: BTreeSet<String>,
    review_ids: BTreeSet<String>,
}

pub fn list_failed_check_names(checks: &[Check]) -> BTreeSet<String> {
    let failed = checks
        .iter()
        .filter(|check| check.state == CheckState::Failed);
    failed.map(|check| check.name.clone()).collect()
}

/// Applies the state and the head commit of `pull` to `record`. A merge is final.
pub fn apply_state(
    record: &mut TrackedPullRequest,
    pull: &PullRequest,
    now_ms: i64,
) -> Option<PullRequestEvent> {
    if record.state == PullRequestState::Merged {
        return None;
    }
    let reported = &mut record.reported;
    reported.is_unreadable = false;
    if record.head_commit != pull.head_commit {
        record.head_commit = pull.head_commit.clone();
        reported.failed_checks.clear();
        reported.base_failures.clear();
        reported.followed_up_checks.clear();
        reported.have_checks_passed = false;
    }
    if std::mem::replace(&mut record.state, pull.state) == pull.state {
        return None;
    }
    if pull.state == PullRequestState::Merged {
        record.merged_ms = Some(now_ms);
        record.needs_branch_restart = true;
        record.reported = ReportedFacts::default();
    }
    Some(PullRequestEvent::StateChanged(pull.state))
}

/// Applies `observation` to `record`, and returns the facts that `record` did not have.
pub fn apply_observation(
    record: &mut TrackedPullRequest,
    observation: &Observation,
    now_ms: i64,
) -> Vec<PullRequestEvent> {
    let mut events = Vec::from_iter(apply_state(record, &observation.pull, now_ms));
    if record.state != PullRequestState::Open {
        return events;
    }
    let reported = &mut record.reported;
    events.extend(apply_checks(reported, observation));
    events.extend(apply_reviews(reported, observation));
    match observation.pull.mergeability {
        Mergeability::Conflict if !reported.has_conflict => {
            reported.has_conflict = true;
            events.push(PullRequestEvent::Conflicted);
        }
        Mergeability::NoConflict => reported.has_conflict = false,
        Mergeability::Conflict | Mergeability::Unknown => {}
    }
    events
}

fn apply_checks(
    reported: &mut ReportedFacts,
    observation: &Observation,
) -> Option<PullRequestEvent> {
    let failed = list_failed_check_names(&observation.checks);
    let names = &failed - &reported.failed_checks;
    reported.base_failures = observation
        .base_failures
        .as_ref()
        .unwrap_or(&reported.base_failures)
        & &failed;
    reported.failed_checks = failed;
    if !names.is_empty() {
        reported.have_checks_passed = false;
        let base_failures = &reported.base_failures & &names;
        return Some(PullRequestEvent::ChecksFailed {
            names,
            base_failures,
        });
    }
    let states = observation.checks.iter().map(|check| check.state);
    let mut states = states
        .filter(|state| *state != CheckState::Skipped)
        .peekable();
    let have_passed = states.peek().is_some() && states.all(|state| state == CheckState::Passed);
    (have_passed && !std::mem::replace(&mut reported.have_checks_passed, true))
        .then_some(PullRequestEvent::ChecksPassed)
}

fn apply_reviews(reported: &mut ReportedFacts, observation: &Observation) -> Vec<PullRequestEvent> {
    let mut events = Vec::new();
    for review in &observation.reviews {
        if observation.ignored_review_ids.contains(&review.id) {
            reported.followed_up_review_ids.insert(review.id.clone());
        } else if !reported.review_ids.contains(&review.id) {
            let event = PullRequestEvent::Reviewed(review.author.login.clone(), review.verdict);
            if !events.contains(&event) {
                events.push(event);
            }
        }
    }
    reported.review_ids = observation
        .reviews
        .iter()
        .map(|review| review.id.clone())
        .collect();
    reported.followed_up_review_ids = &reported.followed_up_review_ids & &reported.review_ids;
    events
}

/// Returns the failed checks and the requests for changes that have had no follow-up. `record` must
/// have `observation` applied.
pub fn find_follow_up_causes(
    record: &TrackedPullRequest,
    observation: &Observation,
) -> Option<FollowUpCauses> {
    let reported = &record.reported;
    let check_names =
        &(&reported.failed_checks - &reported.base_failures) - &reported.followed_up_checks;
    // An author's later verdict replaces the earlier one.
    let latest_by_author: HashMap<_, _> = observation
        .reviews
        .iter()
        .filter(|review| review.verdict != ReviewVerdict::Commented)
        .map(|review| (&review.author, review))
        .collect();
    let review_ids: BTreeSet<_> = latest_by_author
        .into_values()
        .filter(|review| review.verdict == ReviewVerdict::ChangesRequested)
        .map(|review| review.id.clone())
        .filter(|id| !reported.followed_up_review_ids.contains(id))
        .collect();
    (record.state == PullRequestState::Open && !(check_names.is_empty() && review_ids.is_empty()))
        .then_some(FollowUpCauses {
            check_names,
            review_ids,
        })
}

impl FollowUpCauses {
    pub fn mark_started(&self, record: &mut TrackedPullRequest) {
        record.follow_up_count = record.follow_up_count.saturating_add(1);
        let reported = &mut record.reported;
        reported.followed_up_checks.extend(self.check_names.clone());
        reported
            .followed_up_review_ids
            .extend(self.review_ids.clone());
        reported.is_follow_up_limit_reached = false;
    }

    /// Reverses [`Self::mark_started`], for a turn that was not accepted.
    pub fn mark_not_started(&self, record: &mut TrackedPullRequest) {
        record.follow_up_count = record.follow_up_count.saturating_sub(1);
        let reported = &mut record.reported;
        reported.followed_up_checks = &reported.followed_up_checks - &self.check_names;
        reported.followed_up_review_ids = &reported.followed_up_review_ids - &self.review_ids;
    }

    pub fn format_reason(&self) -> &'static str {
        match (self.check_names.is_empty(), self.review_ids.is_empty()) {
            (false, false) => "a check failed and a reviewer requested changes",
            (false, true) => "a check failed",
            (true, _) => "a reviewer requested changes",
        }
    }
}

impl PullRequestEvent {
    /// Formats the event as sentences. Each name from the forge is inline code.
    pub fn format_sentence(&self, number: u64) -> String {
        let subject = format!("Pull request #{number}");
        match self {
            Self::ChecksFailed {
                names,
                base_failures,
            } if base_failures.is_empty() => {
                format!("{subject} fails {}.", format_names(names))
            }
            Self::ChecksFailed {
                names,
                base_failures,
            } => format!(
                "{subject} fails {}. The base branch fails {} too.",
                format_names(names),
                format_names(base_failures)
            ),
            Self::ChecksPassed => format!("{subject} passed all checks."),
            Self::Reviewed(login, verdict) => {
                let action = match verdict {
                    ReviewVerdict::Approved => "approved",
                    ReviewVerdict::ChangesRequested => "requested changes",
                    ReviewVerdict::Commented => "commented",
                };
                format!(
                    "{subject} has a review: {} {action}.",
                    format_inline_code(login)
                )
            }
            Self::Conflicted => format!("{subject} has a conflict with the base branch."),
            Self::StateChanged(PullRequestState::Open) => format!("{subject} was reopened."),
            Self::StateChanged(state) => format!("{subject} was {state}."),
            Self::FollowUpLimitReached => {
                format!("{subject} has used all of its follow-up turns. Write here to continue.")
            }
            Self::Unreadable(status) => format!(
                "{subject} cannot be read: the forge answered HTTP {status}. The owner can run \
                 `harnessctl doctor`."
            ),
        }
    }
}

pub fn format_names(names: &BTreeSet<String>) -> String {
    let listed = names
        .iter()
        .take(MAX_LISTED_NAMES)
        .map(|name| format_inline_code(name));
    let list = listed.collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(MAX_LISTED_NAMES) {
        0 => list,
        other_count => format!("{list} and {other_count} more"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::forge::api::ForgeUser;

    fn build_observation(
        head: u8,
        states: &[CheckState],
        verdicts: &[ReviewVerdict],
    ) -> Observation {
        let build_check = |(index, &state): (usize, &CheckState)| Check {
            name: format!("check{index}"),
            state,
            description: String::new(),
            url: String::new(),
            job_id: None,
        };
        let build_review = |(index, &verdict): (usize, &ReviewVerdict)| Review {
            id: index.to_string(),
            author: ForgeUser {
                id: 1,
                login: "ada".into(),
            },
            verdict,
            body: String::new(),
        };
        Observation {
            pull: PullRequest {
                head_commit: head.to_string(),
                ..PullRequest::default()
            },
            checks: states.iter().enumerate().map(build_check).collect(),
            reviews: verdicts.iter().enumerate().map(build_review).collect(),
            ..Observation::default()
        }
    }

    fn has_follow_up_cause(observation: &Observation) -> bool {
        let mut record = TrackedPullRequest::default();
        apply_observation(&mut record, observation, 0);
        find_follow_up_causes(&record, observation).is_some()
    }

    #[test]
    fn checks_of_each_commit_are_reported_once() {
        use CheckState::{Cancelled, Failed, Passed, Pending, Skipped};
        let mut record = TrackedPullRequest::default();
        for (head, states, expected) in [
            (1, [Skipped, Skipped], ""),
            (1, [Failed, Pending], "Pull request #1 fails `check0`."),
            (1, [Failed, Failed], "Pull request #1 fails `check1`."),
            (2, [Failed, Passed], "Pull request #1 fails `check0`."),
            (2, [Cancelled, Passed], ""),
            (2, [Passed, Skipped], "Pull request #1 passed all checks."),
            (2, [Passed, Pending], ""),
            (2, [Passed, Passed], ""),
        ] {
            let events = apply_observation(&mut record, &build_observation(head, &states, &[]), 0);
            let text: String = events
                .iter()
                .map(|event| event.format_sentence(1))
                .collect();
            assert_eq!(text, expected);
        }
    }

    #[test]
    fn follow_up_ignores_base_failures_outsiders_and_withdrawn_requests() {
        use ReviewVerdict::{Approved, ChangesRequested, Commented};
        let mut failure = build_observation(1, &[CheckState::Failed], &[]);
        assert!(has_follow_up_cause(&failure));
        failure.base_failures = Some(["check0".into()].into());
        assert!(!has_follow_up_cause(&failure));
        let mut request = build_observation(1, &[], &[ChangesRequested, Commented]);
        assert!(has_follow_up_cause(&request));
        request.ignored_review_ids = ["0".into()].into();
        assert!(!has_follow_up_cause(&request));
        assert!(!has_follow_up_cause(&build_observation(
            1,
            &[],
            &[ChangesRequested, Approved]
        )));
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn repeated_observation_has_no_event_and_no_follow_up(
            steps in prop::collection::vec((
                0_u8..3,
                prop::collection::vec(
                    select(vec![CheckState::Pending, CheckState::Passed, CheckState::Failed]),
                    0..3,
                ),
                prop::collection::vec(
                    select(vec![ReviewVerdict::Approved, ReviewVerdict::ChangesRequested]),
                    0..3,
                ),
                select(vec![
                    Mergeability::Unknown, Mergeability::NoConflict, Mergeability::Conflict,
                ]),
                0_u8..12,
            ), 1..12),
        ) {
            let mut record = TrackedPullRequest::default();
            for (head, states, verdicts, mergeability, state_index) in steps {
                let mut observation = build_observation(head, &states, &verdicts);
                observation.pull.mergeability = mergeability;
                observation.pull.state = match state_index {
                    0 => PullRequestState::Merged,
                    1 => PullRequestState::Closed,
                    _ => PullRequestState::Open,
                };
                let was_merged = record.state == PullRequestState::Merged;
                let events = apply_observation(&mut record, &observation, 0);
                prop_assert!(!was_merged || events.is_empty());
                if let Some(causes) = find_follow_up_causes(&record, &observation) {
                    causes.mark_started(&mut record);
                }
                // A restart of the daemon reads the stored form.
                record = serde_json::from_value(serde_json::json!(record)).unwrap();
                prop_assert_eq!(apply_observation(&mut record, &observation, 0), []);
                prop_assert_eq!(find_follow_up_causes(&record, &observation), None);
            }
        }
    }
}
