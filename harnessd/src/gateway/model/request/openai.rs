//! The allow-lists for OpenAI's Responses and Chat Completions APIs, which most other services and
//! local model servers also implement.

use super::schema::AllowListSchema::{
    self, Any, Base64OrUrl, False, ModelName, Object, OmittedWithout, StringOr, Tagged, Url, Web,
    WithOneOf,
};

/// Fields with which a router, such as OpenRouter or LiteLLM, selects a provider and logs a call.
pub const ROUTER_FIELDS: &[&str] = &[
    "provider",
    "route",
    "transforms",
    "session_id",
    "trace",
    "user",
];

pub static RESPONSES_REQUEST: AllowListSchema = Object(&[
    (&["model", "models"], &ModelName),
    (ROUTER_FIELDS, &Any),
    (&["input", "instructions"], &INPUT),
    (&["tools"], &TOOL),
    (&["background"], &False),
    (&["stream", "stream_options", "store", "include"], &Any),
    (&["temperature", "top_p", "top_logprobs"], &Any),
    (&["reasoning", "text", "max_output_tokens"], &Any),
    (&["tool_choice", "parallel_tool_calls"], &Any),
    (&["max_tool_calls", "truncation"], &Any),
    (&["context_management", "prompt_cache_*"], &Any),
    (&["metadata", "client_metadata", "access_programs"], &Any),
    (&["safety_identifier", "service_tier"], &Any),
]);

/// The request of Codex's built-in web tool, whose commands are all searches and fetches.
pub static SEARCH_REQUEST: AllowListSchema = Object(&[(&["input"], &INPUT), (&["*"], &Any)]);

static INPUT: AllowListSchema = StringOr(&Any, &INPUT_ITEM);

/// An item that has an `id` and no content is looked up in the owner's account.
static INPUT_ITEM: AllowListSchema = Tagged(&[
    (&["", "message"], &WithOneOf(&["role"], &ITEM)),
    (
        &["reasoning"],
        &OmittedWithout(&["encrypted_content", "content", "summary"], &ITEM),
    ),
    (&["image_generation_call"], &WithOneOf(&["result"], &ITEM)),
    (&["agent_message", "configuration_update"], &ITEM),
    (&["function_call", "function_call_output"], &ITEM),
    (&["custom_tool_call", "custom_tool_call_output"], &ITEM),
    (&["local_shell_call", "local_shell_call_output"], &ITEM),
    (&["apply_patch_call", "apply_patch_call_output"], &ITEM),
    (&["tool_search_call", "tool_search_output"], &ITEM),
    (&["additional_tools", "web_search_call"], &ITEM),
    (&["compaction*", "context_compaction"], &ITEM),
]);

static ITEM: AllowListSchema = Object(&[
    (&["content", "output"], &CONTENT),
    (&["tools"], &TOOL),
    (&["*"], &Any),
]);

static CONTENT: AllowListSchema = StringOr(
    &Any,
    &Tagged(&[
        (&["text", "input_text", "output_text", "refusal"], &Any),
        (&["reasoning_text", "thinking", "encrypted_content"], &Any),
        (&["input_image", "input_audio", "input_file"], &MEDIA),
        (&["image_url", "file"], &MEDIA),
    ]),
);

/// The Responses API has these fields directly in the content part; Chat Completions uses a nested
/// object.
static MEDIA: AllowListSchema = Object(&[
    (&["image_url"], &StringOr(&Url, &MEDIA)),
    (&["url", "file_url", "audio_url"], &Url),
    (&["file", "input_audio"], &MEDIA),
    (&["file_data", "data"], &Base64OrUrl),
    (&["type", "detail", "filename", "format"], &Any),
    (&["cache_control", "prompt_cache_*"], &Any),
]);

static TOOL: AllowListSchema = Tagged(&[
    (&["function", "custom", "tool_search"], &Any),
    (&["local_shell", "apply_patch"], &Any),
    (&["namespace"], &ITEM),
    (&["web_search*"], &Web(&Any)),
    // Without `connector_id`, which names one of the owner's own connectors.
    (
        &["mcp"],
        &Web(&Object(&[
            (&["type", "server_label", "server_description"], &Any),
            (&["server_url", "authorization", "headers"], &Any),
            (&["allowed_tools", "require_approval"], &Any),
        ])),
    ),
]);

pub static CHAT_REQUEST: AllowListSchema = Object(&[
    (&["model", "models"], &ModelName),
    (ROUTER_FIELDS, &Any),
    (&["messages"], &CHAT_MESSAGE),
    (&["tools"], &TOOL),
    (&["web_search_options"], &Web(&Any)),
    (&["enable_search", "search_parameters"], &Web(&Any)),
    (&["background"], &False),
    (&["prediction", "modalities", "audio"], &Any),
    (&["stream", "stream_options", "store", "stop", "n"], &Any),
    (&["max_tokens", "max_completion_tokens", "seed"], &Any),
    (&["temperature", "top_p", "logit_bias"], &Any),
    (&["frequency_penalty", "presence_penalty"], &Any),
    (&["logprobs", "top_logprobs", "response_format"], &Any),
    (&["tool_choice", "parallel_tool_calls"], &Any),
    (&["functions", "function_call", "verbosity"], &Any),
    (&["reasoning*", "prompt_cache_*", "metadata"], &Any),
    (&["safety_identifier", "service_tier"], &Any),
    // Sampling and reasoning options of compatible services and local servers.
    (&["top_k", "min_p", "options", "usage"], &Any),
    (&["repeat_penalty", "repetition_penalty"], &Any),
    (&["think", "thinking*", "enable_thinking"], &Any),
    (&["chat_template_*", "promptCacheKey", "cache_*"], &Any),
    (&["include_reasoning", "tool_stream", "keep_alive"], &Any),
    (&["top_a", "typical_p", "mirostat*", "dry_*", "xtc_*"], &Any),
    (&["grammar", "json_schema", "guided_*", "safe_prompt"], &Any),
]);

static CHAT_MESSAGE: AllowListSchema = Object(&[
    (&["content"], &CONTENT),
    (&["role", "name", "refusal", "reasoning*"], &Any),
    (&["tool_calls", "tool_call_id", "function_call"], &Any),
    (&["cache_control", "extra_content", "annotations"], &Any),
    (&["thinking*", "prefix", "partial"], &Any),
]);
