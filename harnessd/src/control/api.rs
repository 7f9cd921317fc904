//! The table that routes each RPC to a method in `handlers`.

use harness_proto::v1::{harness_server::Harness, *};
use tonic::Request;

use super::service::{ControlGrpcService, RpcResult, RpcStream};

macro_rules! route_rpcs {
    ($($rpc:ident($request:ty) -> $response:ty = $handler:ident;)*) => {
        #[tonic::async_trait]
        impl Harness for ControlGrpcService {
            type ChatStream = RpcStream<ChatEvent>;
            type FollowTaskStream = RpcStream<RunEvent>;
            type WatchStream = RpcStream<Event>;
            type ExecInRoomStream = RpcStream<CommandOutput>;
            type BundleRoomStream = RpcStream<CommandOutput>;
            type DiffRoomStream = RpcStream<CommandOutput>;

            $(async fn $rpc(&self, request: Request<$request>) -> RpcResult<$response> {
                self.$handler(request.into_inner()).await
            })*
        }
    };
}

route_rpcs! {
    status(AgentRequest) -> StatusReply = handle_status;
    doctor(DoctorRequest) -> DoctorReply = handle_doctor;
    report(DoctorRequest) -> ReportReply = handle_report;
    reload(Empty) -> Done = handle_reload;
    pair(PairRequest) -> PairReply = handle_pair;
    start(StartRequest) -> StartReply = handle_start;
    stop(AgentRequest) -> Done = handle_stop;
    unpair(AgentRequest) -> Done = handle_unpair;
    policy(PolicyRequest) -> PolicyReply = handle_policy;

    chat(ChatRequest) -> Self::ChatStream = handle_chat;
    watch(RoomRequest) -> Self::WatchStream = handle_watch;
    history(HistoryRequest) -> HistoryReply = handle_history;
    show_turn(TurnRequest) -> TurnDetail = handle_show_turn;
    usage(UsageRequest) -> UsageReply = handle_usage;

    list_rooms(AgentRequest) -> RoomList = handle_list_rooms;
    set_room(SetRoomRequest) -> Done = handle_set_room;
    allow_host(AllowHostRequest) -> Done = handle_allow_host;
    cancel_room(RoomRequest) -> Done = handle_cancel_room;
    reset_room(RoomRequest) -> Done = handle_reset_room;
    exec_in_room(tonic::Streaming<ExecRequest>) -> Self::ExecInRoomStream = handle_exec_in_room;
    diff_room(DiffRequest) -> Self::DiffRoomStream = handle_diff_room;
    bundle_room(BundleRequest) -> Self::BundleRoomStream = handle_bundle_room;
    restore_room(RoomRequest) -> Done = handle_restore_room;
    remove_room(RoomRequest) -> Done = handle_remove_room;
    prune_rooms(PruneRequest) -> Done = handle_prune_rooms;

    set_env(SetEnvRequest) -> Done = handle_set_env;
    unset_env(UnsetEnvRequest) -> Done = handle_unset_env;
    list_env(RoomRequest) -> VariableList = handle_list_env;

    update_skills(UpdateSkillsRequest) -> Done = handle_update_skills;
    list_skills(AgentRequest) -> SkillList = handle_list_skills;

    list_proposals(Empty) -> ProposalList = handle_list_proposals;
    show_proposal(IdRequest) -> Proposal = handle_show_proposal;
    decide(DecideRequest) -> DecideReply = handle_decide;

    task_harness(TaskHarnessRequest) -> TaskHarnessReply = handle_task_harness;
    follow_task(RunTaskRequest) -> Self::FollowTaskStream = handle_follow_task;
    check_task(RunTaskRequest) -> DoctorReply = handle_check_task;
    undo_run(IdRequest) -> Run = handle_undo_run;
    trust_task(IdRequest) -> Done = handle_trust_task;
    list_tasks(Empty) -> TaskList = handle_list_tasks;
    show_run(IdRequest) -> Run = handle_show_run;
    schedule_task(ScheduleRequest) -> Done = handle_schedule_task;
    unschedule_task(IdRequest) -> Done = handle_unschedule_task;
}
