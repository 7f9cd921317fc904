//! An agent's settings. Each setting is declared once, here. The flag, the key in the settings
//! file, the default and the effect on a running turn are all derived from that declaration.

use strum::VariantNames;

use crate::names::{
    AdapterKind, CredentialMode, ForgeKind, HubAccess, IsolationMode, NetworkAccess,
    PermissionMode, ScopeMode,
};

/// Calls the macro `$then` with every setting.
///
/// Each doc comment is the flag's help text, and must be a single line. The type, the default and
/// `grants` are resolved in the daemon. `grants` names the function in the daemon's
/// `settings::grants` that decides whether a change revokes access.
#[macro_export]
macro_rules! with_agent_settings {
    ($then:ident) => {
        $then! {
            // Each room can override these settings.
            room {
                /// Which tools the agent may use [an agent's default: auto]
                permissions: PermissionMode = PermissionMode::Auto,
                    flag: enum_flag::<PermissionMode>("PERMISSIONS"), grants: by_level;
                /// Under ask, a command that starts with these words does not wait; repeatable
                allow_command: Vec<CommandPrefix> = Vec::new(),
                    flag: repeatable_flag("\"WORDS\"", ValueFormat::Text), grants: each_item;
                /// Under ask, an edit inside the checkout does not wait
                allow_edits: bool = false,
                    flag: SWITCH, grants: by_level;
                /// Hub rooms that a room may act on [default: room; all in the agent's own room]
                hub_access: Option<HubAccess> = None,
                    flag: enum_flag::<HubAccess>("HUB_ACCESS"), grants: by_level;
                /// A Git repository; each room gets a separate clone
                repo: Option<RepoSource> = None,
                    flag: single_value_flag("PATH|URL", ValueFormat::Repo), grants: nothing;
                /// The branch that rooms start from [default: the repository's default branch]
                base: Option<BranchName> = None,
                    flag: single_value_flag("BRANCH", ValueFormat::Text), grants: nothing;
                /// Allow each room to push the branches room/ROOM and room/ROOM--NAME
                push: bool = false,
                    flag: SWITCH, grants: by_level;
                /// What gets a sandbox and a branch [default: thread with --repo, otherwise room]
                scope: Option<ScopeMode> = None,
                    flag: enum_flag::<ScopeMode>("SCOPE"), grants: nothing;
                /// The start of the name of each branch that harnessd creates [default: room/]
                branch_prefix: BranchPrefix = BranchPrefix::default(),
                    flag: single_value_flag("PREFIX", ValueFormat::Text), grants: nothing;
                /// Existing branches that rooms may also push to, never by force; repeatable
                push_branch: Vec<GlobPattern> = Vec::new(),
                    flag: repeatable_flag("GLOB", ValueFormat::Text), grants: each_item;
                /// Files whose push waits for the owner; repeatable [default: CI definitions]
                protect: Vec<GlobPattern> = GlobPattern::list_ci_definitions(),
                    flag: repeatable_flag("GLOB", ValueFormat::Text), grants: by_added_item;
                /// A shell command that runs in each new checkout, before the first turn
                setup: Option<String> = None,
                    flag: single_value_flag("COMMAND", ValueFormat::Text), grants: nothing;
                /// The forge that hosts --repo, for pull requests; Forgejo is gitea
                forge: Option<ForgeKind> = None,
                    flag: enum_flag::<ForgeKind>("FORGE"), grants: by_any_change;
                /// The URL of the forge's API [default: derived from --repo]
                forge_url: Option<ServiceUrl> = None,
                    flag: single_value_flag("URL", ValueFormat::Text), grants: nothing;
                /// Turns that failed checks and reviews may start for a pull request [default: 0]
                follow_up: u16 = 0,
                    flag: single_value_flag("N", ValueFormat::Number), grants: nothing;
                /// HTTP services whose credentials the gateway adds. A room's join the agent's
                services: BTreeMap<String, HttpService> = BTreeMap::new(),
                    flag: None, grants: each_service;
                /// Daily token limit; cache reads count as one tenth [default: no limit]
                daily_tokens: Option<u64> = None,
                    flag: single_value_flag("N", ValueFormat::Number), grants: nothing;
                /// A file with additional instructions for the agent
                instructions: Option<AbsolutePath> = None,
                    flag: single_value_flag("FILE", ValueFormat::Path), grants: nothing;
                /// The model [default: the adapter's default]
                model: Option<String> = None,
                    flag: single_value_flag("MODEL", ValueFormat::Text), grants: nothing;
                /// The reasoning effort, as the adapter names the levels, such as low or high
                effort: Option<String> = None,
                    flag: single_value_flag("EFFORT", ValueFormat::Text), grants: nothing;
                /// MCP servers for each session. A room's servers are added to the agent's
                mcp_servers: BTreeMap<String, McpServer> = BTreeMap::new(),
                    flag: None, grants: each_key;
                /// A path that rooms may read, or also write with :rw; repeatable
                mount: Vec<MountSetting> = Vec::new(),
                    flag: repeatable_flag("PATH[:rw]", ValueFormat::Mount), grants: each_mount;
                /// Network access for rooms [an agent's default: public]
                network: NetworkAccess = NetworkAccess::Public,
                    flag: enum_flag::<NetworkAccess>("NETWORK"), grants: by_level;
                /// A host that rooms may always connect to; repeatable
                allow_host: Vec<NetworkDestination> = Vec::new(),
                    flag: repeatable_flag("HOST[:PORT]", ValueFormat::Text), grants: each_item;
                /// A host in addition to --allow-host, as `rooms allow` stores; repeatable
                extra_host: Vec<NetworkDestination> = Vec::new(),
                    flag: repeatable_flag("HOST[:PORT]", ValueFormat::Text), grants: each_item;
                /// A further host, at public addresses only, as `!allow` stores; repeatable
                public_host: Vec<NetworkDestination> = Vec::new(),
                    flag: repeatable_flag("HOST[:PORT]", ValueFormat::Text), grants: each_item;
            }
            // Shared by all rooms. A change restarts each room's process.
            agent {
                /// The coding agent [default: the hub's choice, otherwise claude]
                adapter: AdapterKind = AdapterKind::Claude,
                    flag: enum_flag::<AdapterKind>("ADAPTER"), grants: nothing;
                /// The adapter's command line, split by shell rules and run without a shell
                command: Option<CommandLine> = None,
                    flag: single_value_flag("\"PROGRAM [ARGS]\"", ValueFormat::Command), grants: nothing;
                /// Declare that a cursor or custom adapter asks first; needed by --permissions ask
                adapter_asks: bool = false,
                    flag: SWITCH, grants: by_level;
                /// An alternative model API endpoint, which rooms may always connect to
                model_url: Option<ServiceUrl> = None,
                    flag: single_value_flag("URL", ValueFormat::Text), grants: nothing;
                /// A further top-level field that model requests may have; repeatable
                allow_model_field: Vec<String> = Vec::new(),
                    flag: repeatable_flag("FIELD", ValueFormat::Text), grants: each_item;
                /// A state directory of a custom adapter, shared by all rooms; repeatable
                state_dir: Vec<AbsolutePath> = Vec::new(),
                    flag: repeatable_flag("DIR", ValueFormat::Path), grants: each_item;
                /// The parent of the room directories [default: ~/privos-harness/AGENT]
                workspace: Option<AbsolutePath> = None,
                    flag: single_value_flag("DIR", ValueFormat::Path), grants: nothing;
                /// Sandbox backend for room processes [default: auto]
                isolation: IsolationMode = IsolationMode::Auto,
                    flag: enum_flag::<IsolationMode>("ISOLATION"), grants: by_weaker_isolation;
                /// The image for --isolation container [default: node:22-bookworm]
                container_image: ContainerImage = ContainerImage::default(),
                    flag: single_value_flag("IMAGE", ValueFormat::Text), grants: nothing;
                /// Whether rooms get proxy tokens or the real credentials [default: gateway]
                credentials: CredentialMode = CredentialMode::Gateway,
                    flag: enum_flag::<CredentialMode>("CREDENTIALS"), grants: by_level;
                /// Memory limit at which a room is stopped, such as 4G [default: half of the RAM]
                room_memory: Option<ByteLimit> = None,
                    flag: single_value_flag("SIZE", ValueFormat::Text), grants: nothing;
                /// Timeout for a turn with no activity [default: 600]
                idle_timeout: NonZeroU32 = const { NonZeroU32::new(600).unwrap() },
                    flag: single_value_flag("SECONDS", ValueFormat::Number), grants: nothing;
                /// Log the messages that the adapter sends
                verbose: bool = false,
                    flag: SWITCH, grants: nothing;
                /// The PATH of the most recent caller of `pair` or `start`
                path: Option<String> = None,
                    flag: None, grants: nothing;
            }
            // For the pool and the hub connection. A change does not restart room processes.
            pool {
                /// An alias for the agent, for use with --agent
                name: Option<String> = None,
                    flag: single_value_flag("NAME", ValueFormat::Text), grants: nothing;
                /// A user who may approve in chat, by id or @username from the history; repeatable
                owner: Vec<String> = Vec::new(),
                    flag: repeatable_flag("USER", ValueFormat::Text), grants: nothing;
                /// A user whose turns are rejected, by id or @username from the history; repeatable
                block_sender: Vec<String> = Vec::new(),
                    flag: repeatable_flag("USER", ValueFormat::Text), grants: nothing;
                /// Daily token limit for each sender [default: no limit]
                sender_daily_tokens: Option<u64> = None,
                    flag: single_value_flag("N", ValueFormat::Number), grants: nothing;
                /// Maximum number of rooms with a running process [default: 8]
                max_rooms: NonZeroU16 = const { NonZeroU16::new(8).unwrap() },
                    flag: single_value_flag("N", ValueFormat::Number), grants: nothing;
                /// Number of recently used rooms whose process is kept running [default: 0]
                keep_warm: u16 = 0,
                    flag: single_value_flag("N", ValueFormat::Number), grants: nothing;
                /// Idle days before a thread with no unpushed work goes to the trash [default: 14]
                thread_days: NonZeroU16 = const { NonZeroU16::new(14).unwrap() },
                    flag: single_value_flag("DAYS", ValueFormat::Number), grants: nothing;
                /// Interval between two polls of an open pull request [default: 30]
                forge_poll: NonZeroU32 = const { NonZeroU32::new(30).unwrap() },
                    flag: single_value_flag("SECONDS", ValueFormat::Number), grants: nothing;
                /// Allow plain HTTP to a hub on another machine
                insecure: bool = false,
                    flag: SWITCH, grants: nothing;
                /// Do not install or update the hub's skills
                no_skills: bool = false,
                    flag: SWITCH, grants: nothing;
            }
        }
    };
}

pub struct SettingDefinition {
    field: &'static str,
    pub help: &'static str,
    pub is_per_room: bool,
    /// `None` if the setting can be set only in the settings file.
    pub flag: Option<CliFlagDefinition>,
}

#[derive(Clone, Copy)]
pub struct CliFlagDefinition {
    pub value_name: &'static str,
    pub value_format: ValueFormat,
    /// Whether the flag is repeatable.
    pub is_list: bool,
}

/// How a flag's argument is converted to a value in the settings file.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueFormat {
    Text,
    OneOf(&'static [&'static str]),
    Number,
    Switch,
    /// Relative to the caller's working directory, as are the paths in the variants below.
    Path,
    Mount,
    Repo,
    Command,
    /// A path, or a program name that is resolved immediately on the caller's PATH.
    Executable,
    /// A path, or a program name that is stored unresolved.
    Program,
}

pub const SWITCH: Option<CliFlagDefinition> = single_value_flag("", ValueFormat::Switch);

pub const fn single_value_flag(
    value_name: &'static str,
    value_format: ValueFormat,
) -> Option<CliFlagDefinition> {
    Some(CliFlagDefinition {
        value_name,
        value_format,
        is_list: false,
    })
}

pub const fn repeatable_flag(
    value_name: &'static str,
    value_format: ValueFormat,
) -> Option<CliFlagDefinition> {
    Some(CliFlagDefinition {
        value_name,
        value_format,
        is_list: true,
    })
}

const fn enum_flag<T: VariantNames>(value_name: &'static str) -> Option<CliFlagDefinition> {
    single_value_flag(value_name, ValueFormat::OneOf(T::VARIANTS))
}

impl SettingDefinition {
    /// The key in the settings file, which is also the flag's name.
    pub fn key(&self) -> String {
        self.field.replace('_', "-")
    }
}

macro_rules! define_settings_table {
    (@is_per_room room) => { true };
    (@is_per_room $other:ident) => { false };
    ($($scope:ident {
        $(
            #[doc = $help:literal]
            $field:ident: $type:ty = $default:expr, flag: $flag:expr, grants: $grants:ident;
        )*
    })*) => {
        pub const SETTINGS: &[SettingDefinition] = &[$($(SettingDefinition {
            field: stringify!($field),
            help: $help.trim_ascii(),
            is_per_room: define_settings_table!(@is_per_room $scope),
            flag: $flag,
        },)*)*];
    };
}

with_agent_settings!(define_settings_table);
