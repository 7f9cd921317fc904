//! Classification of a model service's errors, for all vendors. HTTP errors, errors inside a 200
//! response and an adapter's error messages all go through [`ERROR_RULES`]. The status, type and
//! code decide; the wording only refines a class that the service uses for several causes.

use std::time::Duration;

use hyper::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde_json::Value;

/// A 429 with a longer `Retry-After` is a usage limit, not a transient rate limit.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq)]
pub enum ModelError {
    /// A rate limit or an outage, which adapters retry.
    Transient {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    /// A quota or a spend limit is exhausted.
    UsageLimit {
        resets_at: Option<Timestamp>,
    },
    /// The account's balance is empty, or billing is inactive.
    InsufficientCredit,
    Authentication,
    ContextOverflow,
    /// The request body is invalid, with the service's message. The conversation can be the cause.
    InvalidRequest(String),
    /// Any other error, with the service's message. The conversation is not the cause.
    Other(String),
    /// A stream ended before the final event.
    Truncated,
    /// The service ended the response at the limit of output tokens.
    OutputLimit,
    /// The gateway did not forward the request.
    GatewayRefusal {
        reason: String,
        remedy: String,
    },
}

#[derive(Clone, Copy)]
enum ModelErrorClass {
    RateLimit,
    Unavailable,
    UsageLimit,
    InsufficientCredit,
    Authentication,
    ContextOverflow,
    InvalidRequest,
    Other,
}

enum ModelErrorMatchCondition {
    /// A lowercase type, code or reason of the error contains one of the patterns.
    Code(&'static [&'static str]),
    /// The status is in the inclusive range.
    Status(u16, u16),
}

/// Phrases of the lowercase error text, with the class that each implies. Each phrase has several
/// words, so that no phrase matches an identifier that the error quotes from the request.
type PhraseRule = (&'static [&'static str], ModelErrorClass);

const USAGE_LIMIT_PHRASES: PhraseRule = (
    &[
        "usage limit",
        "extra usage",
        "spend limit",
        "spending limit",
        "spending cap",
    ],
    ModelErrorClass::UsageLimit,
);
const CREDIT_PHRASES: PhraseRule = (
    &[
        "credit balance",
        "insufficient balance",
        "insufficient credit",
        "credits are depleted",
        "enable billing",
    ],
    ModelErrorClass::InsufficientCredit,
);
/// A transient 429 also mentions quotas, so only these phrases make a 429 a billing error.
const BILLING_PHRASES: &[PhraseRule] = &[USAGE_LIMIT_PHRASES, CREDIT_PHRASES];
const ALL_PHRASES: &[PhraseRule] = &[
    USAGE_LIMIT_PHRASES,
    CREDIT_PHRASES,
    (
        &[
            "prompt is too long",
            "context window",
            "context length",
            "context size",
            "exceeds the maximum number of tokens",
        ],
        ModelErrorClass::ContextOverflow,
    ),
    (&["rate limit"], ModelErrorClass::RateLimit),
    (
        &["quota exceeded", "current quota"],
        ModelErrorClass::UsageLimit,
    ),
];

/// The first matching rule gives the class, unless the text has one of that rule's phrases.
const ERROR_RULES: &[(ModelErrorMatchCondition, ModelErrorClass, &[PhraseRule])] = {
    use ModelErrorClass::*;
    use ModelErrorMatchCondition::{Code, Status};
    &[
        (
            Code(&[
                "insufficient_quota",
                "quota_exhausted",
                "usage_limit",
                "usage_not_included",
                "spend_limit",
                "hard_limit",
                "budget_exceeded",
                // In the `quotaId` of a Google `QuotaFailure`.
                "perday",
            ]),
            UsageLimit,
            &[],
        ),
        (
            Code(&["credit_balance", "insufficient_balance", "billing_"]),
            InsufficientCredit,
            &[],
        ),
        (Status(402, 402), InsufficientCredit, &[]),
        (Code(&["rate_limit_exceeded"]), RateLimit, &[]),
        (Status(429, 429), RateLimit, BILLING_PHRASES),
        (Code(&["rate_limit"]), RateLimit, BILLING_PHRASES),
        (Status(401, 401), Authentication, &[]),
        (
            Code(&["api_key_invalid", "invalid_api_key", "authentication_error"]),
            Authentication,
            &[],
        ),
        (
            Code(&["context_length", "context_size", "request_too_large"]),
            ContextOverflow,
            &[],
        ),
        (Status(413, 413), ContextOverflow, &[]),
        (Status(408, 408), Unavailable, &[]),
        (Status(500, 599), Unavailable, &[]),
        (Status(400, 400), InvalidRequest, ALL_PHRASES),
        (Status(422, 422), InvalidRequest, ALL_PHRASES),
        (Status(403, 403), Other, BILLING_PHRASES),
        (Status(300, 499), Other, &[]),
        (
            Code(&["overloaded", "server_error", "api_error"]),
            Unavailable,
            ALL_PHRASES,
        ),
    ]
};

/// The keys whose values identify an error for programs.
const CODE_KEYS: [&str; 6] = ["type", "code", "error_code", "status", "reason", "quotaId"];

impl ModelError {
    /// Classifies a response whose `status` is not 2xx.
    pub(super) fn from_response(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        // Google wraps the error of a streaming call in an array.
        let json = json.get(0).unwrap_or(&json);
        let error = json.get("error").or(json.get("detail")).unwrap_or(json);
        classify_model_error(Some(status), headers, &String::from_utf8_lossy(body), error)
    }

    /// Classifies the error in `event`, which is a stream event or the body of a 200 response.
    pub(super) fn from_event(event: &Value) -> Option<Self> {
        if event["response"]["incomplete_details"]["reason"] == "max_output_tokens" {
            return Some(Self::OutputLimit);
        }
        let error = [&event["error"], &event["response"]["error"]]
            .into_iter()
            .find(|error| {
                error.as_object().is_some_and(|fields| !fields.is_empty())
                    || error.as_str().is_some_and(|message| !message.is_empty())
            })
            .or((event["type"] == "error").then_some(event))?;
        let is_invalid_request = error["type"] == "invalid_request_error";
        let status = error["code"]
            .as_u64()
            .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok())
            .or(is_invalid_request.then_some(StatusCode::BAD_REQUEST));
        let text = error.to_string();
        Some(classify_model_error(
            status,
            &HeaderMap::new(),
            &text,
            error,
        ))
    }

    /// Classifies an adapter's error `message`. `None` if no rule matches.
    pub fn from_message(message: &str) -> Option<Self> {
        Some(classify_model_error(
            None,
            &HeaderMap::new(),
            message,
            &Value::Null,
        ))
        .filter(|error| !matches!(error, Self::Other(_)))
    }

    pub fn is_quota_or_credit_error(&self) -> bool {
        matches!(self, Self::UsageLimit { .. } | Self::InsufficientCredit)
    }
}

/// `text` is the whole error as received, and `error` is the parsed JSON error object, or null.
fn classify_model_error(
    status: Option<StatusCode>,
    headers: &HeaderMap,
    text: &str,
    error: &Value,
) -> ModelError {
    let get_header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let retry_after = get_header("retry-after")
        .and_then(|seconds| seconds.parse().ok())
        .map(Duration::from_secs);
    let build_usage_limit = || ModelError::UsageLimit {
        resets_at: get_header("anthropic-ratelimit-unified-reset")
            .and_then(|second| second.parse().ok())
            .or(error["resets_at"].as_i64())
            .filter(|_| status.is_none_or(|status| status == StatusCode::TOO_MANY_REQUESTS))
            .and_then(|second| Timestamp::from_second(second).ok())
            .or_else(|| Timestamp::now().checked_add(retry_after?).ok()),
    };
    let get_message = || match (error["message"].as_str().or(error.as_str()), status) {
        (Some(message), _) => message.into(),
        (None, Some(status)) => status.to_string(),
        (None, None) => text.into(),
    };
    let mut codes = Vec::new();
    collect_codes(error, &mut codes);
    // An adapter's message has no structure, and can quote the service's code anywhere.
    if status.is_none() && !error.is_object() {
        codes.push(text.to_lowercase());
    }
    match find_model_error_class(status, &codes, text) {
        ModelErrorClass::RateLimit
            if get_header("anthropic-ratelimit-unified-status") == Some("rejected")
                || retry_after > Some(MAX_RETRY_DELAY) =>
        {
            build_usage_limit()
        }
        ModelErrorClass::RateLimit => ModelError::Transient {
            status: StatusCode::TOO_MANY_REQUESTS,
            retry_after,
        },
        ModelErrorClass::Unavailable => ModelError::Transient {
            status: status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE),
            retry_after,
        },
        ModelErrorClass::UsageLimit => build_usage_limit(),
        ModelErrorClass::InsufficientCredit => ModelError::InsufficientCredit,
        ModelErrorClass::Authentication => ModelError::Authentication,
        ModelErrorClass::ContextOverflow => ModelError::ContextOverflow,
        ModelErrorClass::InvalidRequest => ModelError::InvalidRequest(get_message()),
        ModelErrorClass::Other => ModelError::Other(get_message()),
    }
}

/// Appends the lowercase value of each of `CODE_KEYS`, at any depth of `value`, to `codes`.
fn collect_codes(value: &Value, codes: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_codes(item, codes)),
        Value::Object(fields) => {
            let strings = CODE_KEYS
                .iter()
                .filter_map(|&key| fields.get(key)?.as_str());
            codes.extend(strings.map(str::to_lowercase));
            fields
                .values()
                .for_each(|field| collect_codes(field, codes));
        }
        _ => {}
    }
}

fn find_model_error_class(
    status: Option<StatusCode>,
    codes: &[String],
    text: &str,
) -> ModelErrorClass {
    let contains_any =
        |text: &str, patterns: &[&str]| patterns.iter().any(|pattern| text.contains(pattern));
    let is_match = |condition: &ModelErrorMatchCondition| match *condition {
        ModelErrorMatchCondition::Code(patterns) => {
            codes.iter().any(|code| contains_any(code, patterns))
        }
        ModelErrorMatchCondition::Status(first, last) => {
            status.is_some_and(|status| (first..=last).contains(&status.as_u16()))
        }
    };
    let (class, phrase_rules) = ERROR_RULES
        .iter()
        .find(|(condition, ..)| is_match(condition))
        .map_or((ModelErrorClass::Other, ALL_PHRASES), |rule| {
            (rule.1, rule.2)
        });
    let text = text.to_lowercase();
    phrase_rules
        .iter()
        .find(|(phrases, _)| contains_any(&text, phrases))
        .map_or(class, |&(_, refined_class)| refined_class)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{ModelError::*, *};

    const USAGE_LIMIT: ModelError = UsageLimit { resets_at: None };

    fn classify_error_response(status: u16, error: &Value) -> ModelError {
        let status = StatusCode::from_u16(status).unwrap();
        let body = json!({"error": error}).to_string();
        ModelError::from_response(status, &HeaderMap::new(), body.as_bytes())
    }

    fn build_transient_error(status: u16) -> ModelError {
        Transient {
            status: StatusCode::from_u16(status).unwrap(),
            retry_after: None,
        }
    }

    fn build_google_quota_error(quota_id: &str) -> Value {
        json!({
            "code": 429,
            "message": "You exceeded your current quota, please check your billing details.",
            "details": [{"violations": [{"quotaId": quota_id}]}],
        })
    }

    #[test]
    fn error_in_response_or_stream_has_the_same_class() {
        let build_invalid =
            |message: &str| json!({"type": "invalid_request_error", "message": message});
        let resets_at = Timestamp::from_second(60).ok();
        for (status, error, expected) in [
            (429, json!({"code": "insufficient_quota"}), USAGE_LIMIT),
            (
                429,
                json!({"code": "project_spend_limit_exceeded"}),
                USAGE_LIMIT,
            ),
            (
                429,
                build_google_quota_error("RequestsPerDayPerModel"),
                USAGE_LIMIT,
            ),
            (
                429,
                build_google_quota_error("RequestsPerMinute"),
                build_transient_error(429),
            ),
            (
                429,
                json!({"type": "usage_limit_reached", "resets_at": 60}),
                UsageLimit { resets_at },
            ),
            (
                429,
                json!({"code": "rate_limit_exceeded", "message": "See /billing"}),
                build_transient_error(429),
            ),
            (
                503,
                json!({"type": "overloaded_error"}),
                build_transient_error(503),
            ),
            (
                400,
                build_invalid("You have reached your API usage limits."),
                USAGE_LIMIT,
            ),
            (
                400,
                build_invalid("Your credit balance is too low."),
                InsufficientCredit,
            ),
            (
                400,
                build_invalid("Enable billing on this project."),
                InsufficientCredit,
            ),
            (
                402,
                json!({"code": 402, "message": "Top up."}),
                InsufficientCredit,
            ),
            (401, json!({"type": "authentication_error"}), Authentication),
            (
                400,
                json!({"code": "context_length_exceeded"}),
                ContextOverflow,
            ),
            (
                400,
                build_invalid("Bad block."),
                InvalidRequest("Bad block.".into()),
            ),
            (
                404,
                json!({"message": "No model."}),
                Other("No model.".into()),
            ),
        ] {
            assert_eq!(classify_error_response(status, &error), expected, "{error}");
            for event in [
                json!({"error": error}),
                json!({"response": {"error": error}}),
            ] {
                assert_eq!(
                    ModelError::from_event(&event),
                    Some(expected.clone()),
                    "{event}"
                );
            }
        }
    }

    #[test]
    fn error_with_misleading_wording_is_classified_by_status_and_code() {
        let quoted = "Tool 'create_payment_link' or 'billing' or 'usage_limit' not found";
        for (status, error, expected) in [
            (
                400,
                json!({"message": quoted}),
                InvalidRequest(quoted.into()),
            ),
            (
                413,
                json!({"code": "rate_limit_exceeded", "message": "Raise your usage limit"}),
                build_transient_error(429),
            ),
            (
                400,
                json!({"type": "exceed_context_size_error", "message": "credit balance"}),
                ContextOverflow,
            ),
            (
                402,
                json!({"message": "context window"}),
                InsufficientCredit,
            ),
            (401, json!({"message": "usage limit"}), Authentication),
            (
                403,
                json!({"message": "context window"}),
                Other("context window".into()),
            ),
            (
                404,
                json!({"type": "api_error", "message": "No model."}),
                Other("No model.".into()),
            ),
            (400, json!({"message": "Out of extra usage."}), USAGE_LIMIT),
        ] {
            assert_eq!(classify_error_response(status, &error), expected, "{error}");
        }
    }

    #[test]
    fn event_without_error_is_not_classified() {
        for event in [
            json!({"type": "response.created", "response": {"error": null}}),
            json!({"error": "", "delta": {"text": "insufficient_quota"}}),
        ] {
            assert_eq!(ModelError::from_event(&event), None, "{event}");
        }
    }

    #[test]
    fn rate_limit_with_long_retry_after_is_a_usage_limit() {
        let headers = HeaderMap::from_iter([(hyper::header::RETRY_AFTER, 301.into())]);
        let error = ModelError::from_response(StatusCode::TOO_MANY_REQUESTS, &headers, b"");
        assert!(
            matches!(error, UsageLimit { resets_at: Some(_) }),
            "{error:?}"
        );
    }
}
