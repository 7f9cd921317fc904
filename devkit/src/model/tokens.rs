//! The OAuth tokens of a mock subscription. Each refresh token is single-use, and a refresh revokes
//! the previous access token.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use crate::hub::unix_ms_from_now;

pub(super) const ACCOUNT_ID: &str = "account";
const TOKEN_LIFETIME_MS: u64 = 8 * 3_600_000;

#[derive(Clone)]
pub struct MockOAuthTokens {
    pub access_token: String,
    pub refresh_token: String,
    pub expires_ms: u64,
    pub refresh_count: usize,
    /// The number of refresh requests with an invalid refresh token.
    pub reuse_count: usize,
    /// The ChatGPT plan that the next access token names.
    pub plan_type: &'static str,
}

impl Default for MockOAuthTokens {
    fn default() -> Self {
        let mut tokens = Self {
            access_token: String::new(),
            refresh_token: super::generate_id("refresh"),
            expires_ms: 0,
            refresh_count: 0,
            reuse_count: 0,
            plan_type: "plus",
        };
        tokens.issue_access_token(unix_ms_from_now(TOKEN_LIFETIME_MS));
        tokens
    }
}

impl MockOAuthTokens {
    /// Replaces the access token with one that expired a minute ago.
    pub fn expire_access_token(&mut self) {
        self.issue_access_token(unix_ms_from_now(0) - 60_000);
    }

    /// Revokes the access token by issuing another.
    pub fn rotate_access_token(&mut self) {
        self.issue_access_token(unix_ms_from_now(TOKEN_LIFETIME_MS));
    }

    pub(super) fn handle_oauth_refresh_request(&mut self, request: &str) -> Option<Value> {
        if !request.contains(&self.refresh_token) {
            self.reuse_count += 1;
            return None;
        }
        (self.refresh_token, self.refresh_count) =
            (super::generate_id("refresh"), self.refresh_count + 1);
        self.issue_access_token(unix_ms_from_now(TOKEN_LIFETIME_MS));
        Some(json!({
            "access_token": self.access_token,
            "id_token": self.access_token,
            "refresh_token": self.refresh_token,
            "expires_in": TOKEN_LIFETIME_MS / 1000,
            "scope": "user:inference user:profile",
        }))
    }

    /// Returns the path, relative to the home directory, and the contents of the credential file of
    /// `adapter`.
    pub fn build_credential_file(&self, adapter: &str) -> (&'static str, String) {
        let Self {
            access_token,
            refresh_token,
            expires_ms,
            ..
        } = self;
        if adapter == "claude" {
            let oauth = json!({
                "accessToken": access_token,
                "refreshToken": refresh_token,
                "expiresAt": expires_ms,
                "scopes": ["user:inference", "user:profile", "user:mcp_servers"],
                "subscriptionType": "max",
            });
            return (
                ".claude/.credentials.json",
                json!({"claudeAiOauth": oauth}).to_string(),
            );
        }
        if adapter == "gemini" {
            let file = json!({
                "access_token": access_token,
                "refresh_token": refresh_token,
                "expiry_date": expires_ms,
            });
            return (".gemini/oauth_creds.json", file.to_string());
        }
        let tokens = json!({
            "access_token": access_token,
            "id_token": access_token,
            "refresh_token": refresh_token,
            "account_id": ACCOUNT_ID,
        });
        let file = json!({
            "auth_mode": "chatgpt",
            "tokens": tokens,
            "last_refresh": "2027-01-01T00:00:00Z",
        });
        (".codex/auth.json", file.to_string())
    }

    fn issue_access_token(&mut self, expires_ms: u64) {
        let account = json!({
            "chatgpt_account_id": ACCOUNT_ID,
            "chatgpt_plan_type": self.plan_type,
            "chatgpt_user_id": "user",
        });
        let claims = json!({
            "exp": expires_ms / 1000,
            "jti": super::generate_id("token"),
            "email": "owner@example.test",
            "https://api.openai.com/auth": account,
        });
        let [header, claims] = [json!({"alg": "none"}), claims]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
        self.access_token = format!("{header}.{claims}.c2lnbmVk");
        self.expires_ms = expires_ms;
    }
}
