//! Token usage of one model call, from each vendor's usage object.

use serde_json::Value;

use crate::domain::token_usage::TokenUsage;

/// Far above any model's context size, so that sums cannot overflow.
const MAX_TOKEN_COUNT: i64 = 1 << 32;
const USAGE_POINTERS: [&str; 5] = [
    "/usage",
    "/message/usage",
    "/response/usage",
    "/usageMetadata",
    "/response/usageMetadata",
];
const PROMPT_POINTERS: [&str; 4] = [
    "/input_tokens",
    "/prompt_tokens",
    "/promptTokenCount",
    "/toolUsePromptTokenCount",
];
const TOTAL_POINTERS: [&str; 2] = ["/total_tokens", "/totalTokenCount"];
const CACHED_PROMPT_POINTERS: [&str; 3] = [
    "/input_tokens_details/cached_tokens",
    "/prompt_tokens_details/cached_tokens",
    "/cachedContentTokenCount",
];
const OUTPUT_POINTERS: [&str; 4] = [
    "/output_tokens",
    "/completion_tokens",
    "/candidatesTokenCount",
    "/thoughtsTokenCount",
];

/// The latest usage that a response has reported.
#[derive(Default)]
pub struct ReportedTokenUsage {
    top_level: VendorTokenCounts,
    /// The sum of Anthropic's `usage.iterations`, which includes compactions, unlike `top_level`.
    iterations: TokenUsage,
}

#[derive(Default)]
struct VendorTokenCounts {
    prompt: i64,
    /// Cache reads that `prompt` includes (OpenAI, Google).
    cached_prompt: i64,
    /// Cache reads that `prompt` excludes (Anthropic).
    cache_read: i64,
    cache_write: i64,
    output: i64,
    /// The service's own sum. Any excess over the other counts is output, such as reasoning.
    total: i64,
}

impl ReportedTokenUsage {
    /// Applies the usage object in `event`, if there is one.
    pub fn update_usage_from_event(&mut self, event: &Value) {
        let Some(usage) = USAGE_POINTERS
            .iter()
            .find_map(|pointer| event.pointer(pointer).filter(|usage| usage.is_object()))
        else {
            return;
        };
        self.top_level.update_counts_from_usage_json(usage);
        if let Some(iterations) = usage["iterations"].as_array() {
            self.iterations = TokenUsage::default();
            for iteration in iterations {
                let mut counts = VendorTokenCounts::default();
                counts.update_counts_from_usage_json(iteration);
                self.iterations += counts.to_token_usage();
            }
        }
    }

    pub fn to_token_usage(&self) -> TokenUsage {
        self.top_level
            .to_token_usage()
            .max_by_field(self.iterations)
    }
}

impl VendorTokenCounts {
    /// Each count in `usage` is a total and replaces the earlier total, even with a lower value.
    /// Some providers send zeros for unchanged counts, so an all-zero input or output is ignored.
    fn update_counts_from_usage_json(&mut self, usage: &Value) {
        let sum_counts = |pointers: &[&str]| {
            pointers
                .iter()
                .filter_map(|pointer| usage.pointer(pointer)?.as_i64())
                .map(|count| count.clamp(0, MAX_TOKEN_COUNT))
                .reduce(|sum, count| sum + count)
        };
        let input_counts = [
            (&mut self.prompt, sum_counts(&PROMPT_POINTERS)),
            (&mut self.cached_prompt, sum_counts(&CACHED_PROMPT_POINTERS)),
            (
                &mut self.cache_read,
                sum_counts(&["/cache_read_input_tokens"]),
            ),
            (
                &mut self.cache_write,
                sum_counts(&["/cache_creation_input_tokens"]),
            ),
        ];
        if input_counts.iter().any(|(_, count)| *count > Some(0)) {
            for (field, count) in input_counts {
                *field = count.unwrap_or(*field);
            }
        }
        if let Some(output @ 1..) = sum_counts(&OUTPUT_POINTERS) {
            self.output = output;
        }
        if let Some(total @ 1..) = sum_counts(&TOTAL_POINTERS) {
            self.total = total;
        }
    }

    fn to_token_usage(&self) -> TokenUsage {
        let total_input = self.prompt + self.cache_read + self.cache_write;
        TokenUsage {
            input: (self.prompt - self.cached_prompt).max(0),
            output: self.output.max(self.total - total_input),
            cache_read: self.cached_prompt + self.cache_read,
            cache_write: self.cache_write,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the input, output and cache read counts after all of `usages`.
    fn compute_final_token_counts(usages: &[Value]) -> [i64; 3] {
        let mut reported = ReportedTokenUsage::default();
        for usage in usages {
            reported.update_usage_from_event(&json!({"usage": usage}));
        }
        let tokens = reported.to_token_usage();
        [tokens.input, tokens.output, tokens.cache_read]
    }

    #[test]
    fn usage_with_lower_final_input_takes_the_final_counts() {
        let usages = [
            json!({"input_tokens": 1000, "output_tokens": 1}),
            json!({"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 5}),
        ];
        assert_eq!(compute_final_token_counts(&usages), [100, 5, 900]);
    }

    #[test]
    fn usage_with_zero_or_null_final_input_keeps_the_earlier_counts() {
        for input in [json!(0), Value::Null] {
            let usages = [
                json!({"input_tokens": 100, "cache_read_input_tokens": 900}),
                json!({
                   "input_tokens": input,
                   "cache_read_input_tokens": input,
                   "output_tokens": 5,
                }),
            ];
            assert_eq!(compute_final_token_counts(&usages), [100, 5, 900]);
        }
    }

    #[test]
    fn usage_with_separately_reported_tokens_sums_to_the_total() {
        let chat = json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 5015});
        assert_eq!(compute_final_token_counts(&[chat]), [10, 5005, 0]);
        let gemini = json!({
            "promptTokenCount": 27,
            "toolUsePromptTokenCount": 10309,
            "candidatesTokenCount": 45,
            "thoughtsTokenCount": 31,
            "totalTokenCount": 10412,
        });
        assert_eq!(compute_final_token_counts(&[gemini]), [10336, 76, 0]);
    }

    #[test]
    fn usage_with_iterations_counts_each_iteration_once() {
        let iterations = json!([
            {"type": "compaction", "input_tokens": 1000, "output_tokens": 30},
            {"type": "message", "input_tokens": 10, "output_tokens": 5},
        ]);
        let usage = json!({"input_tokens": 10, "output_tokens": 5, "iterations": iterations});
        assert_eq!(
            compute_final_token_counts(&[usage.clone(), usage]),
            [1010, 35, 0]
        );
    }
}
