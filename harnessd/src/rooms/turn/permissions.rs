//! Responds to an adapter's permission requests, by policy, by a rule or with the owner's
//! decision.

mod checkout;
mod decisions;
mod description;
mod rules;

use std::{sync::Arc, time::Duration};

use description::ToolCallSummary;
use harness_proto::names::{EventKind, PermissionMode};
use rules::ApprovalRules;
use tokio::time::Instant;

use super::{
    reply::ReplyBuffer,
    tools::{ToolCallApprovalState, ToolCallTracker, TrackedToolCall},
};
use crate::{
    acp::{
        AcpConnection,
        messages::{PermissionOption, PermissionOptionKind},
    },
    approvals::PendingApprovalHandle,
    domain::{
        history::HistoryEventScope,
        policy::{self, AcpToolKind, ToolPermissionVerdict},
        proposal::{Proposal, ProposalSubject},
        turn::Turn,
    },
    rooms::{SharedRoomServices, spec::RoomSpec},
    secrets::Redactor,
    store::Journal,
    util::{files, jsonrpc, paths},
};

/// The time after which a call with no decision ends the turn.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(600);
/// The maximum number of pending proposals per turn. Further calls are rejected.
const MAX_WAITING_CALLS: usize = 32;
/// The maximum number of changes to a waiting call. Each change notifies the owner, so a further
/// change rejects the call.
const MAX_REVISIONS: usize = 8;
/// Some adapters report a tool call as running shortly before requesting permission.
const PERMISSION_REQUEST_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// A permission request, with the ids of the options that allow and reject the call.
#[derive(Default)]
pub struct ToolPermissionRequest {
    id: jsonrpc::JsonRpcId,
    allow_option_id: Option<String>,
    reject_option_id: Option<String>,
}

impl ToolPermissionRequest {
    pub fn new(id: jsonrpc::JsonRpcId, options: &[PermissionOption]) -> Self {
        Self {
            id,
            allow_option_id: PermissionOption::find_option_id_by_kind(
                options,
                PermissionOptionKind::AllowOnce,
            ),
            reject_option_id: PermissionOption::find_option_id_by_kind(
                options,
                PermissionOptionKind::RejectOnce,
            ),
        }
    }
}

pub struct ToolCallAwaitingApproval {
    request: ToolPermissionRequest,
    tool_id: String,
    summary: ToolCallSummary,
    pending: PendingApprovalHandle,
    /// Identifies the shell command that the current proposal shows, if any.
    command_digest: Option<String>,
    deadline: Instant,
    revision_count: usize,
}

impl ToolCallAwaitingApproval {
    /// Reports the proposal's current id to the chat and the history.
    fn announce_proposal(
        &self,
        journal: &Journal,
        origin: &HistoryEventScope,
        reply: &mut ReplyBuffer,
    ) {
        let id = &self.pending.id;
        reply.queue_approval_notice(id, &self.summary.for_chat);
        journal.record_history_event(
            origin,
            EventKind::Proposal,
            &format!("{id} {}", self.summary.for_owner),
        );
    }
}

pub struct ToolPermissionHandler<'a> {
    services: &'a SharedRoomServices,
    origin: &'a HistoryEventScope,
    spec: Arc<RoomSpec>,
    /// Whether the adapter's own sandbox is the only one, so that calls outside the room must not
    /// be allowed automatically.
    is_prompt_isolation: bool,
    /// The label of the turn's sender.
    sender: String,
    /// An excerpt of the message that started the turn.
    request_excerpt: String,
    rules: ApprovalRules,
    /// Whether the owner has allowed the rest of the turn's calls.
    is_turn_approved: bool,
    waiting_calls: Vec<ToolCallAwaitingApproval>,
    /// The time at which the last proposal was resolved. An adapter may request permission for
    /// concurrent calls sequentially.
    last_decision_time: Instant,
    /// Describes the last rejected tool call, with the reason.
    pub last_rejection: Option<String>,
    /// The owner's reason for a rejection, as a message that the agent has not yet received.
    pub rejection_message: Option<String>,
}

impl<'a> ToolPermissionHandler<'a> {
    pub fn new(
        services: &'a SharedRoomServices,
        origin: &'a HistoryEventScope,
        spec: Arc<RoomSpec>,
        is_prompt_isolation: bool,
        turn: &Turn,
        redactor: &Redactor,
    ) -> Self {
        let is_ask = spec.settings.permissions == PermissionMode::Ask;
        let request = if is_ask { turn.user_text.as_str() } else { "" };
        Self {
            sender: turn.sender.format_username_with_id(),
            request_excerpt: description::format_excerpt(request, redactor),
            rules: ApprovalRules::new(services.journal.clone(), spec.clone(), &turn.session_key),
            rejection_message: None,
            is_turn_approved: false,
            services,
            origin,
            spec,
            is_prompt_isolation,
            waiting_calls: Vec::new(),
            last_decision_time: Instant::now(),
            last_rejection: None,
        }
    }

    pub fn has_calls_awaiting_approval(&self) -> bool {
        !self.waiting_calls.is_empty()
    }

    /// Whether `tool` requires an approval that has not been granted.
    pub fn lacks_required_approval(&self, tool: &TrackedToolCall) -> bool {
        tool.approval != ToolCallApprovalState::Granted
            && policy::evaluate_tool_permission(self.spec.settings.permissions, tool.kind.as_ref())
                != ToolPermissionVerdict::Allow
    }

    /// Returns the first forbidden call that is running without a permission request, and the
    /// deadline for that request.
    pub fn find_running_unapproved_tool_call<'t>(
        &self,
        tools: &'t ToolCallTracker,
    ) -> Option<(&'t TrackedToolCall, Instant)> {
        tools
            .iter_unfinished_tool_calls()
            .find_map(|tool| match tool.approval {
                ToolCallApprovalState::RunningUnapproved(since)
                    if self.lacks_required_approval(tool)
                        && !self.has_calls_awaiting_approval() =>
                {
                    Some((
                        tool,
                        since.max(self.last_decision_time) + PERMISSION_REQUEST_GRACE_PERIOD,
                    ))
                }
                _ => None,
            })
    }

    pub async fn handle_tool_permission_request(
        &mut self,
        request: ToolPermissionRequest,
        tool: &mut TrackedToolCall,
        connection: &mut AcpConnection,
        reply: &mut ReplyBuffer,
    ) {
        tool.approval = ToolCallApprovalState::Requested;
        let permissions = self.spec.settings.permissions;
        let is_outside_room =
            self.is_prompt_isolation && self.accesses_path_outside_room(tool).await;
        let verdict = policy::evaluate_tool_permission(permissions, tool.kind.as_ref());
        let rule = match verdict {
            ToolPermissionVerdict::Propose if !is_outside_room => {
                self.rules.find_matching_rule(tool).await
            }
            _ => None,
        };
        let (is_allowed, reason) = match verdict {
            _ if rule.is_some() => (true, rule.unwrap_or_default()),
            ToolPermissionVerdict::Allow if is_outside_room => {
                (false, "because it needs access outside the room".into())
            }
            ToolPermissionVerdict::Propose if self.is_turn_approved && !is_outside_room => {
                (true, "by the owner, for the whole turn".into())
            }
            ToolPermissionVerdict::Propose if tool.is_truncated => {
                (false, "because it is too large to show to the owner".into())
            }
            ToolPermissionVerdict::Propose if self.waiting_calls.len() >= MAX_WAITING_CALLS => (
                false,
                format!("because {MAX_WAITING_CALLS} calls already await approval"),
            ),
            ToolPermissionVerdict::Propose => {
                return self.create_tool_call_proposal(request, tool, reply);
            }
            verdict => (
                verdict == ToolPermissionVerdict::Allow,
                format!("by permissions {permissions}"),
            ),
        };
        if is_allowed && request.allow_option_id.is_some() {
            tool.approval = ToolCallApprovalState::Granted;
        }
        self.send_permission_response(
            &request,
            &ToolCallSummary::from_tool_call(tool, reply),
            is_allowed,
            &reason,
            connection,
            reply,
        );
    }

    async fn accesses_path_outside_room(&self, tool: &TrackedToolCall) -> bool {
        let spec = &self.spec;
        let kind = tool.kind.as_ref();
        let is_read_only = policy::evaluate_tool_permission(PermissionMode::Safe, kind)
            == ToolPermissionVerdict::Allow;
        let mounts = spec
            .settings
            .mount
            .iter()
            .filter(|mount| is_read_only || mount.writable);
        let mut allowed_paths: Vec<_> = mounts.map(|mount| mount.path.to_path_buf()).collect();
        allowed_paths.push(spec.get_room_directory());
        if is_read_only {
            allowed_paths.extend([
                spec.workspace.shared_skills_directory(),
                spec.workspace.identity_file(),
            ]);
        }
        let room_directory = spec.get_room_directory();
        let tool_paths: Vec<_> = tool
            .paths
            .iter()
            .map(|path| room_directory.join(path))
            .collect();
        let has_outside_path = move || {
            let allowed_paths: Vec<_> = allowed_paths
                .iter()
                .map(|path| paths::resolve_path_symlinks(path))
                .collect();
            let mut real_paths = tool_paths
                .iter()
                .map(|path| paths::resolve_path_symlinks(path));
            Ok(real_paths.any(|path| !paths::is_path_under_any_root(&path, &allowed_paths)))
        };
        kind == Some(&AcpToolKind::Execute)
            && spec.get_adapter_info().asks_only_for_sandbox_escalation
            || tool.has_omitted_paths
            || files::run_blocking(has_outside_path).await.unwrap_or(true)
    }

    fn create_tool_call_proposal(
        &mut self,
        request: ToolPermissionRequest,
        tool: &TrackedToolCall,
        reply: &mut ReplyBuffer,
    ) {
        let summary = ToolCallSummary::from_tool_call(tool, reply);
        let subject = ProposalSubject::ToolCall {
            agent: self.origin.agent.to_string(),
            sender: self.sender.clone(),
            room: self
                .origin
                .room
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
        };
        let command_digest = self.rules.compute_command_digest(tool);
        let pending = self.services.proposals.submit_tool_call_proposal(Proposal {
            for_chat: description::format_post_body(&self.request_excerpt, tool, reply),
            is_shell_command: command_digest.is_some(),
            ..Proposal::new(
                subject,
                summary.for_owner.clone(),
                tool.format_tool_call_detail(&Redactor::for_all_live_secrets()),
            )
        });
        let call = ToolCallAwaitingApproval {
            request,
            tool_id: tool.id.clone(),
            summary,
            pending,
            command_digest,
            deadline: Instant::now() + APPROVAL_TIMEOUT,
            revision_count: 0,
        };
        call.announce_proposal(&self.services.journal, self.origin, reply);
        self.waiting_calls.push(call);
    }

    /// Replaces each proposal for `tool` whose summary or detail has changed.
    pub fn reissue_changed_tool_call_proposals(
        &mut self,
        tool: &TrackedToolCall,
        reply: &mut ReplyBuffer,
    ) {
        for call in self
            .waiting_calls
            .iter_mut()
            .filter(|call| call.tool_id == tool.id)
        {
            let summary = ToolCallSummary::from_tool_call(tool, reply);
            let detail = tool.format_tool_call_detail(&Redactor::for_all_live_secrets());
            if !tool.is_truncated
                && !call
                    .pending
                    .has_proposal_content_changed(&summary.for_owner, &detail)
            {
                continue;
            }
            call.summary = summary;
            if tool.is_truncated || call.revision_count == MAX_REVISIONS {
                call.pending.withdraw_proposal();
                continue;
            }
            call.revision_count += 1;
            // A proposal that was not for a shell command stays a single approval.
            call.command_digest = call
                .command_digest
                .take()
                .and(self.rules.compute_command_digest(tool));
            let for_chat = description::format_post_body(&self.request_excerpt, tool, reply);
            call.pending
                .reissue_proposal_with_new_id(&call.summary.for_owner, &detail, for_chat);
            call.announce_proposal(&self.services.journal, self.origin, reply);
        }
    }

    fn send_permission_response(
        &mut self,
        request: &ToolPermissionRequest,
        summary: &ToolCallSummary,
        is_allowed: bool,
        reason: &str,
        connection: &mut AcpConnection,
        reply: &mut ReplyBuffer,
    ) {
        let (is_allowed, reason) = match request.allow_option_id {
            None if is_allowed => (
                false,
                "because the adapter offered no option to allow only this call",
            ),
            _ => (is_allowed, reason),
        };
        let (option, verb) = if is_allowed {
            (&request.allow_option_id, "allowed")
        } else {
            (&request.reject_option_id, "rejected")
        };
        connection.respond_to_permission(&request.id, option.as_deref());
        self.record_decision(&format!("{verb} {reason}: {}", summary.for_owner));
        if !is_allowed {
            let decision = format!("{verb} {reason}: {}", summary.for_chat);
            reply.queue_tool_activity("failed", &format!("Tool call {decision}"));
            self.last_rejection = Some(decision);
        }
    }
}
