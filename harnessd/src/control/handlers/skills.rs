//! Handlers for skills.

use harness_proto::v1::*;

use crate::{
    control::{
        convert::convert_vec_items,
        service::{ControlGrpcService, RpcResult, to_rpc_result},
    },
    skills::EditedSkillFilePolicy,
};

impl ControlGrpcService {
    pub async fn handle_update_skills(&self, request: UpdateSkillsRequest) -> RpcResult<Done> {
        let UpdateSkillsRequest { agent, force } = request;
        let edited_files = match force {
            true => EditedSkillFilePolicy::Overwrite,
            false => EditedSkillFilePolicy::Refuse,
        };
        to_rpc_result(self.daemon.update_skills(agent.into(), edited_files).await)
    }

    pub async fn handle_list_skills(&self, request: AgentRequest) -> RpcResult<SkillList> {
        let skills = self.daemon.list_skills(request.agent.into()).await;
        to_rpc_result(skills.map(|skills| SkillList {
            skills: convert_vec_items(skills),
        }))
    }
}
