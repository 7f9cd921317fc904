//! Handlers for proposals.

use harness_proto::v1::*;

use crate::{
    control::{
        convert::convert_vec_items,
        service::{ControlGrpcService, RpcResult, to_rpc_result},
    },
    domain::proposal::ProposalDecision,
};

impl ControlGrpcService {
    pub async fn handle_list_proposals(&self, _: Empty) -> RpcResult<ProposalList> {
        let proposals = self.daemon.services.proposals.list_proposals().await;
        to_rpc_result(proposals.map(|proposals| ProposalList {
            proposals: convert_vec_items(proposals),
        }))
    }

    pub async fn handle_show_proposal(&self, request: IdRequest) -> RpcResult<Proposal> {
        to_rpc_result(
            self.daemon
                .services
                .proposals
                .find_proposal(&request.id)
                .await,
        )
    }

    pub async fn handle_decide(&self, request: DecideRequest) -> RpcResult<DecideReply> {
        let DecideRequest {
            id,
            approve,
            turn,
            always,
            reason,
        } = request;
        let decision = match (approve, turn, always) {
            (false, _, _) => ProposalDecision::from_rejection_reason(&reason),
            (true, true, _) => ProposalDecision::ApproveTurn,
            (true, false, true) => ProposalDecision::ApproveAlways,
            (true, false, false) => ProposalDecision::Approve,
        };
        let proposal = self.daemon.services.proposals.find_tool_call_proposal(&id);
        let is_shell_command = proposal.is_some_and(|call| call.is_shell_command);
        let message = match decision {
            ProposalDecision::Reject { .. } => format!("Rejected {id}."),
            ProposalDecision::ApproveAlways if !is_shell_command => {
                format!("Approved {id} once. --always applies only to a shell command.")
            }
            _ => format!("Approved {id}."),
        };
        let run = self.daemon.apply_proposal_decision(&id, decision).await;
        to_rpc_result(run.map(|run| DecideReply {
            message,
            run: run.map(Into::into),
        }))
    }
}
