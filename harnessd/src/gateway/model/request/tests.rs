//! Tests of the allow-lists and the decompression of model request bodies.

use std::io::Write;

use proptest::prelude::*;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

use super::{ModelApiFormat::*, *};

fn check_model_request_json(
    format: ModelApiFormat,
    body: &str,
    allows_web: bool,
) -> Result<(), String> {
    let policy = RequestPolicy {
        allows_web,
        ..RequestPolicy::default()
    };
    check_with_policy(format, body, &policy).map(drop)
}

fn check_with_policy(
    format: ModelApiFormat,
    body: &str,
    policy: &RequestPolicy,
) -> Result<Vec<u8>, String> {
    check_body_against_allow_list(body.into(), ModelEndpointKind::Generate(format), policy)
        .map_err(|error| error.to_string())
}

fn wrap_file_uri(uri: &str) -> (ModelApiFormat, Value) {
    build_request_with_content_part(Gemini, json!({"fileData": {"fileUri": uri}}))
}

/// A request whose one message has the content part `part`.
fn build_request_with_content_part(format: ModelApiFormat, part: Value) -> (ModelApiFormat, Value) {
    let body = match format {
        Messages | ChatCompletions => json!({"messages": [{"role": "user", "content": [part]}]}),
        Responses => json!({"input": [{"role": "user", "content": [part]}]}),
        Gemini => json!({"request": {"contents": [{"parts": [part]}]}}),
    };
    (format, body)
}

fn build_request_with_tool(format: ModelApiFormat, tool: Value) -> (ModelApiFormat, Value) {
    (format, json!({"tools": [tool]}))
}

fn build_request_with_input_item(item: Value) -> (ModelApiFormat, Value) {
    (Responses, json!({"input": [item]}))
}

#[test]
fn request_body_referencing_stored_object_is_forbidden() {
    let image = json!({"type": "image", "source": {"type": "file", "file_id": "f"}});
    let document = json!({"type": "document", "source": {"type": "content", "content": [image]}});
    let file = json!({"type": "input_file", "file_id": "f"});
    let file_data = json!({"fileData": {"fileUri": "files/f"}});
    for (format, body) in [
        (Messages, json!({"container": "c"})),
        (Messages, json!({"thread": {"type": "continue"}})),
        (Messages, json!({"fallbacks": [{"container": "c"}]})),
        (Messages, json!({"system": [image]})),
        build_request_with_content_part(
            Messages,
            json!({"type": "tool_result", "content": [document]}),
        ),
        build_request_with_content_part(Messages, json!({"type": "container_upload"})),
        build_request_with_tool(Messages, json!({"type": "code_execution_20250825"})),
        (Responses, json!({"previous_response_id": "r"})),
        (Responses, json!({"conversation": "c"})),
        (Responses, json!({"prompt": {"id": "p"}})),
        (Responses, json!({"background": true})),
        build_request_with_input_item(json!({"type": "item_reference", "id": "i"})),
        build_request_with_input_item(json!({"id": "i"})),
        wrap_file_uri("https://generativelanguage.googleapis.com/v1beta/files/f"),
        wrap_file_uri("https://storage.%67oogleapis.com/bucket/f"),
        wrap_file_uri("gs://bucket/f"),
        build_request_with_input_item(json!({"type": "function_call_output", "output": [file]})),
        build_request_with_content_part(Responses, json!({"type": "input_image", "file_id": "f"})),
        build_request_with_tool(Responses, json!({"type": "file_search"})),
        build_request_with_tool(Responses, json!({"type": "code_interpreter"})),
        build_request_with_tool(Responses, json!({"type": "mcp", "connector_id": "c"})),
        build_request_with_content_part(
            ChatCompletions,
            json!({"type": "file", "file": {"file_id": "f"}}),
        ),
        (
            ChatCompletions,
            json!({"messages": [{"audio": {"id": "a"}}]}),
        ),
        (Gemini, json!({"cachedContent": "c"})),
        (Gemini, json!({"request": {"cached_content": "c"}})),
        build_request_with_content_part(
            Gemini,
            json!({"functionResponse": {"parts": [file_data]}}),
        ),
        build_request_with_tool(Gemini, json!({"fileSearch": {}})),
    ] {
        let error =
            check_model_request_json(format, &body.to_string(), true).expect_err(&body.to_string());
        assert!(error.starts_with("`body."), "{body}: {error}");
    }
}

#[test]
fn request_body_with_web_feature_requires_web_access() {
    let url = "https://example.test/";
    let fetch = json!({"type": "web_fetch_20260318"});
    let tool_definition = json!({"type": "tool_definition", "definition": fetch});
    let search = json!({"type": "web_search"});
    for (format, body) in [
        build_request_with_tool(Messages, fetch),
        build_request_with_tool(Messages, json!({"type": "web_search_20250305"})),
        (Messages, json!({"mcp_servers": [{"url": url}]})),
        build_request_with_content_part(
            Messages,
            json!({"type": "tool_addition", "tool": tool_definition}),
        ),
        build_request_with_content_part(
            Messages,
            json!({"type": "image", "source": {"type": "url", "url": url}}),
        ),
        build_request_with_tool(Responses, json!({"type": "namespace", "tools": [search]})),
        build_request_with_tool(Responses, json!({"type": "mcp", "server_url": url})),
        build_request_with_input_item(json!({"type": "additional_tools", "tools": [search]})),
        build_request_with_content_part(
            Responses,
            json!({"type": "input_image", "image_url": url}),
        ),
        build_request_with_content_part(Responses, json!({"type": "input_file", "file_url": url})),
        build_request_with_content_part(
            ChatCompletions,
            json!({"type": "image_url", "image_url": {"url": url}}),
        ),
        (ChatCompletions, json!({"web_search_options": {}})),
        (ChatCompletions, json!({"model": "gpt-5-search-api"})),
        (ChatCompletions, json!({"models": ["perplexity/sonar"]})),
        (Messages, json!({"model": "m:online"})),
        build_request_with_content_part(
            ChatCompletions,
            json!({"type": "input_audio", "input_audio": {"data": url}}),
        ),
        wrap_file_uri(url),
        build_request_with_tool(Gemini, json!({"googleSearch": {}})),
        build_request_with_tool(Gemini, json!({"url_context": {}})),
    ] {
        let body = body.to_string();
        assert_eq!(
            check_model_request_json(format, &body, true),
            Ok(()),
            "{body}"
        );
        let error = check_model_request_json(format, &body, false).expect_err(&body);
        assert!(error.contains("--network listed"), "{body}: {error}");
    }
    assert!(
        check_body_against_allow_list(
            Vec::new(),
            ModelEndpointKind::WebSearch,
            &RequestPolicy::default()
        )
        .is_err()
    );
}

#[test]
fn request_body_with_inline_content_is_permitted_offline() {
    let opaque = json!({"file_id": "f", "type": "url", "url": "https://example.test/", "é": 1});
    let data = "data:image/png;base64,AAAA";
    for (format, body) in [
        build_request_with_content_part(Messages, json!({"type": "tool_use", "input": opaque})),
        build_request_with_content_part(
            Messages,
            json!({"type": "image", "source": {"type": "base64", "data": "AA"}}),
        ),
        build_request_with_content_part(
            Messages,
            json!({"type": "web_search_tool_result", "content": [opaque]}),
        ),
        build_request_with_tool(
            Messages,
            json!({"name": "web_search", "input_schema": opaque}),
        ),
        (Messages, json!({"mcp_servers": [], "container": null})),
        (
            Messages,
            json!({"provider": {"sort": "price"}, "unlisted": false}),
        ),
        build_request_with_content_part(Messages, json!({"type": "code_execution_tool_result"})),
        build_request_with_tool(Messages, json!({"type": "browser_toolset_20260801"})),
        (
            ChatCompletions,
            json!({"prediction": {"content": "x"}, "messages": [{"annotations": []}]}),
        ),
        build_request_with_content_part(
            ChatCompletions,
            json!({"type": "file", "file": {"file_data": "JVBERi0="}}),
        ),
        (
            Responses,
            json!({"background": false, "previous_response_id": null, "input": "hi"}),
        ),
        build_request_with_input_item(
            json!({"type": "reasoning", "id": "i", "encrypted_content": "e"}),
        ),
        build_request_with_input_item(json!({"type": "web_search_call", "action": opaque})),
        build_request_with_content_part(
            Responses,
            json!({"type": "input_image", "image_url": data}),
        ),
        build_request_with_content_part(
            ChatCompletions,
            json!({"type": "image_url", "image_url": {"url": data}}),
        ),
        (
            ChatCompletions,
            json!({"model": "nousresearch/hermes", "top_k": 20}),
        ),
        build_request_with_content_part(Gemini, json!({"functionResponse": {"response": opaque}})),
    ] {
        assert_eq!(
            check_model_request_json(format, &body.to_string(), false),
            Ok(()),
            "{body}"
        );
    }
    // JavaScript emits an unpaired surrogate when a string is truncated inside a surrogate pair.
    let truncated = r#"{"messages": [{"content": "\ud83d"}]}"#;
    assert_eq!(check_model_request_json(Messages, truncated, false), Ok(()));
}

#[test]
fn request_body_with_ambiguous_json_is_rejected() {
    let nested = format!("{}{{}}{}", r#"{"fallback":"#.repeat(99), "}".repeat(99));
    for body in [
        r#"{"tools": [{"type": "web_fetch_1", "type": "custom"}]}"#,
        r#"{"tools": [{"Type": "web_fetch_1"}]}"#,
        r#"{"tools": [{"t\u0079pe": "web_fetch_1"}]}"#,
        r#"{"tools": [[{"type": "web_fetch_1"}]]}"#,
        r#"{"tools": [{"type": "web_fetch_1"}], "tools": []}"#,
        r#"{"messages": [{"Content": [{"type": "container_upload"}]}]}"#,
        r#"{} {"container": "c"}"#,
        "container=c",
        &nested,
    ] {
        assert!(
            check_model_request_json(Messages, body, false).is_err(),
            "{body}"
        );
    }
}

#[test]
fn request_body_violation_names_json_path() {
    let image = json!({"type": "image", "source": {"type": "file"}});
    let error = check_model_request_json(
        Messages,
        &build_request_with_content_part(Messages, image)
            .1
            .to_string(),
        true,
    )
    .unwrap_err();
    let expected = "`body.messages[0].content[0].source` has the type `file`";
    assert!(error.starts_with(expected), "{error}");
}

#[test]
fn request_policy_permits_only_the_named_field_and_model() {
    let policy = RequestPolicy {
        allows_web: false,
        allowed_fields: vec!["extra".into()],
        local_model: Some("jan-search-4b".into()),
    };
    for (body, is_permitted) in [
        (r#"{"extra": {"a": 1}, "model": "jan-search-4b"}"#, true),
        (r#"{"extras": {"a": 1}}"#, false),
        (r#"{"messages": [{"extra": {"a": 1}}]}"#, false),
        (r#"{"model": "gpt-5-search-api"}"#, false),
    ] {
        let result = check_with_policy(ChatCompletions, body, &policy);
        assert_eq!(result.is_ok(), is_permitted, "{body}");
    }
}

#[test]
fn request_body_with_unlisted_number_requires_web_access() {
    for allows_web in [false, true] {
        let result = check_model_request_json(ChatCompletions, r#"{"unlisted": 1}"#, allows_web);
        assert_eq!(result.is_ok(), allows_web);
    }
}

fn compress_gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn request_body_decompressed_over_limit_is_rejected() {
    let encoded = compress_gzip(&vec![b' '; 1 << 20]).repeat((MAX_BODY_BYTES >> 20) + 1);
    let result = ContentEncoding::Gzip.decompress_body(encoded);
    assert!(matches!(result, Err(ModelRequestBodyError::TooLarge)));
}

proptest! {
    #![proptest_config(crate::testing::create_proptest_config())]
    #[test]
    fn request_body_with_two_frames_is_fully_decoded(first: Vec<u8>, second: Vec<u8>) {
        let expected = [first.as_slice(), &second].concat();
        let gzip = [&first, &second].map(|data| compress_gzip(data)).concat();
        let compress = |data: &Vec<u8>| compress_to_vec(&data[..], CompressionLevel::Fastest);
        let zstd = [&first, &second].map(compress).concat();
        prop_assert_eq!(&ContentEncoding::Gzip.decompress_body(gzip).unwrap(), &expected);
        prop_assert_eq!(&ContentEncoding::Zstd.decompress_body(zstd).unwrap(), &expected);
    }

    #[test]
    fn request_body_loses_exactly_the_empty_reasoning_items(empty_flags: Vec<bool>) {
        let empty = json!({"type": "reasoning", "id": "i", "summary": []});
        let message = json!({"role": "user", "content": "a, b"});
        let select_item = |&is_empty: &bool| if is_empty { &empty } else { &message };
        let mut items: Vec<_> = empty_flags.iter().map(select_item).collect();
        let body = format!("{:#}", json!({"input": items}));
        let checked = check_with_policy(Responses, &body, &RequestPolicy::default()).unwrap();
        items.retain(|item| **item == message);
        prop_assert_eq!(serde_json::from_slice::<Value>(&checked).unwrap(), json!({"input": items}));
    }

    #[test]
    fn fuzz_model_requests(
        fields in prop::collection::vec(
            concat!(
                r#""(tools|model|container)": ?(null|\[\]|"m"|"#,
                r#"\[\{("type":"(custom|web_fetch_1)",?){0,2}\}\])"#,
            ),
            0..4,
        )
    ) {
        let body = format!("{{{}}}", fields.join(","));
        if check_model_request_json(Messages, &body, false).is_ok() {
            let parsed: Value = serde_json::from_str(&body).unwrap();
            prop_assert!(!parsed["tools"].to_string().contains("web_fetch"), "{body}");
            // An empty list names no container.
            prop_assert!([json!(null), json!([])].contains(&parsed["container"]), "{body}");
        }
    }
}
