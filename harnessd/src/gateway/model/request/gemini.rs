//! The allow-lists for the Gemini API and for Code Assist. Both accept a field's name in camel case
//! and in snake case.

use super::schema::AllowListSchema::{self, Any, NonGoogleUrl, Object, Web};

pub static REQUEST: AllowListSchema = Object(&[
    // Code Assist and `countTokens` wrap the request in one more object.
    (&["request", "generateContentRequest"], &REQUEST),
    (
        &["contents", "systemInstruction", "system_instruction"],
        &CONTENT,
    ),
    (&["tools"], &TOOL),
    (&["model", "labels", "toolConfig", "tool_config"], &Any),
    (&["generationConfig", "generation_config"], &Any),
    (&["safetySettings", "safety_settings", "serviceTier"], &Any),
    (&["project", "session_id", "user_prompt_id"], &Any),
    (&["enabled_credit_types"], &Any),
]);

/// The calls with which a Code Assist session reads the account's tier, quota and settings.
pub static SESSION_SETUP_REQUEST: AllowListSchema = Object(&[
    (&["project", "cloudaicompanionProject"], &Any),
    (&["metadata", "mode", "userAgent"], &Any),
]);

static CONTENT: AllowListSchema = Object(&[(&["parts"], &PART), (&["role"], &Any)]);

static PART: AllowListSchema = Object(&[
    (&["text", "thought*", "inlineData", "inline_data"], &Any),
    (&["fileData", "file_data"], &FILE_DATA),
    (&["functionCall", "function_call"], &Any),
    (
        &["functionResponse", "function_response"],
        &Object(&[(&["parts"], &PART), (&["*"], &Any)]),
    ),
    (&["executableCode", "codeExecutionResult"], &Any),
    (&["toolCall", "toolResponse", "partMetadata"], &Any),
    (&["mediaResolution", "videoMetadata"], &Any),
]);

static FILE_DATA: AllowListSchema = Object(&[
    (&["fileUri", "file_uri"], &NonGoogleUrl),
    (
        &["mimeType", "mime_type", "displayName", "display_name"],
        &Any,
    ),
]);

static TOOL: AllowListSchema = Object(&[
    (&["functionDeclarations", "function_declarations"], &Any),
    (&["googleSearch*", "google_search*"], &Web(&Any)),
    (&["urlContext", "url_context"], &Web(&Any)),
]);
