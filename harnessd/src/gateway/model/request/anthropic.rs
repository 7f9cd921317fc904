//! The allow-list for Anthropic's Messages API.

use super::{
    openai::ROUTER_FIELDS,
    schema::AllowListSchema::{self, Any, False, ModelName, Object, StringOr, Tagged, Web},
};

pub static REQUEST: AllowListSchema = Object(&[
    (&["messages"], &MESSAGE),
    (&["system"], &CONTENT),
    (&["tools"], &TOOL),
    (&["mcp_servers"], &Web(&Any)),
    // Each fallback overrides fields of the request.
    (&["fallback", "fallbacks"], &StringOr(&Any, &REQUEST)),
    (&["model", "models"], &ModelName),
    (ROUTER_FIELDS, &Any),
    (&["background"], &False),
    (&["max_tokens", "stream", "stop_sequences"], &Any),
    (&["temperature", "top_k", "top_p", "thinking"], &Any),
    (&["tool_choice", "output_config", "output_format"], &Any),
    (&["cache_control", "compaction", "context_management"], &Any),
    (&["context_hint", "diagnostics", "metadata", "betas"], &Any),
    (&["service_tier", "speed", "inference_geo"], &Any),
    (&["resumption", "server_timeout_minutes"], &Any),
    (&["fallback_credit_token", "safeguards"], &Any),
]);

static MESSAGE: AllowListSchema = Object(&[(&["content"], &CONTENT), (&["*"], &Any)]);

static CONTENT: AllowListSchema = StringOr(&Any, &BLOCK);

static BLOCK: AllowListSchema = Tagged(&[
    (&["text", "thinking", "redacted_thinking", "fallback"], &Any),
    (&["tool_use", "tool_reference", "tool_removal"], &Any),
    (
        &["image", "document"],
        &Object(&[(&["source"], &SOURCE), (&["*"], &Any)]),
    ),
    (&["tool_result", "search_result"], &MESSAGE),
    (
        &["tool_addition"],
        &Object(&[(&["tool"], &ADDED_TOOL), (&["*"], &Any)]),
    ),
    (
        &["compaction"],
        &Object(&[(&["tool_changes"], &BLOCK), (&["*"], &Any)]),
    ),
    // A record of an earlier server-side tool call starts no new call.
    (&["server_tool_use", "mcp_tool_use", "connector_text"], &Any),
    (&["web_search_tool_result", "advisor_tool_result"], &Any),
    (&["tool_search_tool_result", "mcp_tool_listing"], &Any),
    (&["web_fetch_tool_result_error"], &Any),
    (&["code_execution_tool_result"], &Any),
    (&["bash_code_execution_tool_result"], &Any),
    (&["text_editor_code_execution_tool_result"], &Any),
    (&["web_fetch_tool_result", "web_fetch_result"], &MESSAGE),
    (&["mcp_tool_result"], &MESSAGE),
]);

static SOURCE: AllowListSchema = Tagged(&[
    (
        &["base64", "text", "content"],
        &Object(&[
            (&["content"], &CONTENT),
            (&["type", "media_type", "data"], &Any),
        ]),
    ),
    (
        &["url"],
        &Object(&[(&["url"], &Web(&AllowListSchema::Url)), (&["type"], &Any)]),
    ),
]);

static TOOL: AllowListSchema = Tagged(&[
    // Client-side tools.
    (&["", "custom", "bash_*", "text_editor_*"], &Any),
    (&["computer_*", "memory_*", "browser_toolset_*"], &Any),
    // Server-side tools that access only the request's content.
    (&["tool_search_tool_*", "advisor_*", "wait_*"], &Any),
    (&["web_search_*", "web_fetch_*", "mcp_toolset"], &Web(&Any)),
]);

static ADDED_TOOL: AllowListSchema = Tagged(&[
    (&["tool_reference"], &Any),
    (
        &["tool_definition"],
        &Object(&[(&["definition"], &TOOL), (&["*"], &Any)]),
    ),
    (&["mcp_tool_reference", "mcp_toolset_reference"], &Web(&Any)),
]);
