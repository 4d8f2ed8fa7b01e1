//! Decides whose cached prefixes a request may start from. Without that, `cached_tokens` and the time to the first
//! token would tell one client how much of another's prompt it has guessed.

use super::fields::Object;
use lowbeam::GenerateOptions;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// A request's scope in the prefix cache.
pub struct CacheScope {
    /// Requests with different salts share nothing.
    salt: String,
    /// Requests of different end users share only the system prompt.
    end_user: Option<String>,
}

impl CacheScope {
    /// `owner` stands for the API key. It is part of the salt, so no `cache_salt` can reach another key's prefixes.
    pub fn read(request: &mut Object, owner: &str) -> Self {
        let client_salt: Option<String> = request.take_as("cache_salt");
        let mut user_names = Vec::new();
        for field_name in ["user", "safety_identifier"] {
            if let Some(field) = request.take(field_name) {
                user_names.push(field.value);
            }
        }
        if let Some(name) = request.peek("metadata").and_then(|metadata| metadata.get("user_id")) {
            user_names.push(name.clone());
        }
        user_names.retain(|name| !name.is_null() && name != "");
        user_names.dedup();
        let end_user = (!user_names.is_empty()).then(|| digest(&json!(user_names)));
        Self { salt: digest(&json!([owner, client_salt])), end_user }
    }

    pub fn apply(self, options: GenerateOptions) -> GenerateOptions {
        let options = options.cache_salt(self.salt);
        match self.end_user {
            Some(end_user) => options.end_user(end_user),
            None => options,
        }
    }
}

/// The cache keeps a scope with each prefix, so it must be short whatever the client sent.
fn digest(value: &Value) -> String {
    format!("{:x}", Sha256::digest(value.to_string()))
}
