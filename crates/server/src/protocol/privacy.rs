//! Whose cached prompts a request may start from. `cached_tokens`, and the time to the first token, would otherwise tell
//! one client how much of another's prompt it has guessed.

use super::fields::Object;
use lowbeam::GenerateOptions;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub struct Privacy {
    salt: String,
    end_user: Option<String>,
}

impl Privacy {
    /// `owner` stands for the API key. No salt of a client's can reach the prefixes of another key.
    pub fn read(request: &mut Object, owner: &str) -> Self {
        let salt: Option<String> = request.get("cache_salt");
        let in_metadata = request.peek("metadata").and_then(|metadata| metadata.get("user_id")).cloned();
        let named = ["user", "safety_identifier"].into_iter().filter_map(|name| Some(request.take(name)?.value));
        let mut names: Vec<Value> = named.chain(in_metadata).filter(|name| !name.is_null() && name != "").collect();
        names.dedup();
        Self { salt: digest(&json!([owner, salt])), end_user: (!names.is_empty()).then(|| digest(&json!(names))) }
    }

    pub fn apply(self, options: GenerateOptions) -> GenerateOptions {
        self.end_user.into_iter().fold(options.cache_salt(self.salt), GenerateOptions::end_user)
    }
}

/// The cache keeps these with each prefix, so they must be short whatever the client sent.
fn digest(value: &Value) -> String {
    format!("{:x}", Sha256::digest(value.to_string()))
}
