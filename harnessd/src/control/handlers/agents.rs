//! Handlers for the daemon and the lifecycle of agents.

use harness_proto::v1::*;

use crate::{
    control::{
        convert::{self, convert_vec_items},
        service::{ControlGrpcService, RpcResult, to_rpc_result},
    },
    doctor,
};

impl ControlGrpcService {
    pub async fn handle_status(&self, request: AgentRequest) -> RpcResult<StatusReply> {
        to_rpc_result(self.daemon.get_daemon_status(request.agent.into()).await)
    }

    pub async fn handle_doctor(&self, request: DoctorRequest) -> RpcResult<DoctorReply> {
        let DoctorRequest {
            agent,
            version,
            variables,
        } = request;
        let checks =
            doctor::run_doctor_checks(&self.daemon, agent.into(), &version, &variables).await;
        to_rpc_result(checks.map(|checks| DoctorReply {
            checks: convert_vec_items(checks),
        }))
    }

    pub async fn handle_report(&self, request: DoctorRequest) -> RpcResult<ReportReply> {
        let DoctorRequest {
            agent,
            version,
            variables,
        } = request;
        let report = async {
            let checks =
                doctor::run_doctor_checks(&self.daemon, agent.into(), &version, &variables).await?;
            doctor::build_bug_report(&self.daemon, checks).await
        };
        to_rpc_result(report.await)
    }

    pub async fn handle_reload(&self, _: Empty) -> RpcResult<Done> {
        to_rpc_result(self.daemon.reload_settings().await)
    }

    pub async fn handle_pair(&self, request: PairRequest) -> RpcResult<PairReply> {
        let PairRequest { url, start } = request;
        to_rpc_result(
            self.daemon
                .pair_agent(
                    url,
                    convert::parse_agent_start_options(start.unwrap_or_default())?,
                )
                .await,
        )
    }

    pub async fn handle_start(&self, request: StartRequest) -> RpcResult<StartReply> {
        to_rpc_result(
            self.daemon
                .start_agent(convert::parse_agent_start_options(request)?)
                .await,
        )
    }

    pub async fn handle_stop(&self, request: AgentRequest) -> RpcResult<Done> {
        to_rpc_result(self.daemon.stop_agent(request.agent.into()).await)
    }

    pub async fn handle_unpair(&self, request: AgentRequest) -> RpcResult<Done> {
        to_rpc_result(self.daemon.unpair_agent(request.agent.into()).await)
    }

    pub async fn handle_policy(&self, request: PolicyRequest) -> RpcResult<PolicyReply> {
        let result = self
            .daemon
            .update_machine_policy(convert::parse_optional_machine_policy(&request.policy)?)
            .await;
        to_rpc_result(result.map(|(policy, unattended)| PolicyReply {
            policy: policy.to_string(),
            unattended,
        }))
    }
}
