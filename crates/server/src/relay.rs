//! What a proxy before several servers has to know of the protocols.

use crate::{
    error::Error,
    limits,
    protocol::{Events, content::without_stamp},
};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

pub const BODY_BYTES: usize = limits::BODY_BYTES;
/// How much of a raw prompt tells it from others. A shorter one, whose key changes as it grows, is cheap to read again.
const OPENING_BYTES: usize = 2048;
/// The hexadecimal digits of a conversation's route.
const ROUTE_DIGITS: usize = 8;

/// The same for every turn of a conversation. `None` if any server will do, as for a request that will be refused.
pub fn conversation(body: &[u8]) -> Option<String> {
    route(&serde_json::from_slice(body).ok()?)
}

pub(crate) fn route(request: &Map<String, Value>) -> Option<String> {
    let field = |name: &str| request.get(name).unwrap_or(&Value::Null);
    // A request that goes on from a stored reply lacks its opening, but the reply's id begins with its route.
    if let Some(id) = field("previous_response_id").as_str().or(field("thread")["previous_message_id"].as_str()) {
        let route = id.split_once('_')?.1.get(..ROUTE_DIGITS)?;
        return route.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| route.to_owned());
    }
    let mut opening = Vec::new();
    let dialogue = [field("messages"), field("input")].into_iter().find(|part| !part.is_null());
    if let Some(key) = field("prompt_cache_key").as_str() {
        opening.extend(key.bytes());
    } else if let Some(dialogue) = dialogue {
        let messages = dialogue.as_array().map_or(std::slice::from_ref(dialogue), Vec::as_slice);
        let first = messages.iter().position(|message| message["role"] == "user").unwrap_or(0);
        let instructions = [field("system"), field("instructions")];
        instructions.into_iter().chain(messages.iter().take(first + 1)).for_each(|part| text(part, &mut opening));
    } else {
        opening = request.get("prompt")?.to_string().into_bytes();
        opening.truncate(OPENING_BYTES);
    }
    Some(format!("{:x}", Sha256::digest(opening))[..ROUTE_DIGITS].to_owned())
}

/// Clients respell a message from turn to turn, and move their hints for the cache. Its text stays.
fn text(part: &Value, out: &mut Vec<u8>) {
    match part {
        Value::String(text) => out.extend(without_stamp(text).bytes()),
        Value::Array(parts) => parts.iter().for_each(|part| text(part, out)),
        Value::Object(_) => ["content", "text"].iter().for_each(|key| text(&part[key], out)),
        _ => {}
    }
}

/// Why no server answered.
#[derive(Clone, Copy)]
pub enum Failure {
    Lost,
    Full,
}

impl Failure {
    fn error(self) -> Error {
        match self {
            Self::Lost => {
                Error::new(503, "the replica that had this request is gone; send it again").code("replica_lost")
            }
            Self::Full => {
                Error::new(429, "every replica is busy and the queue is full; retry later").code("queue_full")
            }
        }
    }

    /// The status and the JSON, before a reply has begun.
    pub fn reply(self, path: &str) -> (u16, String) {
        let error = self.error();
        (error.status, error.for_path(path).to_string())
    }

    /// The last event of a stream.
    pub fn event(self, path: &str) -> Vec<u8> {
        let (error, mut events) = (self.error(), Events::default());
        match path {
            "/v1/messages" => events.typed(&error.anthropic()),
            "/v1/responses" => events.typed(&error.event(error.code)),
            _ => events.data(&error.openai()),
        }
        events.0
    }
}

/// Joins pages of `/metrics`, which all have the same lines, and labels each sample with its replica.
pub fn metrics(pages: &[(String, String)]) -> String {
    let lines: Vec<Vec<&str>> = pages.iter().map(|(_, page)| page.lines().collect()).collect();
    let mut joined = String::new();
    for at in 0..lines.iter().map(Vec::len).min().unwrap_or(0) {
        let copies = if lines[0][at].starts_with('#') { 1 } else { pages.len() };
        for ((replica, _), own) in pages.iter().zip(&lines).take(copies) {
            joined += &own[at].replacen('{', &format!("{{replica={replica:?},"), 1);
            joined.push('\n');
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn key(request: Value) -> Option<String> {
        conversation(request.to_string().as_bytes())
    }

    #[test]
    fn each_metric_is_described_once_and_followed_by_all_its_samples() {
        let page = |name: &str, value| (name.to_owned(), format!("# a\na{{m=\"x\"}} {value}\n# b\nb{{m=\"x\"}} 0\n"));
        let expected = [
            "# a",
            r#"a{replica="p",m="x"} 1"#,
            r#"a{replica="q",m="x"} 2"#,
            "# b",
            r#"b{replica="p",m="x"} 0"#,
            r#"b{replica="q",m="x"} 0"#,
        ];
        assert_eq!(metrics(&[page("p", 1), page("q", 2)]), expected.join("\n") + "\n");
        assert_eq!(metrics(&[]), "");
    }

    #[test]
    fn a_conversation_keeps_its_key_and_no_other_has_it() {
        let message = |role, content| json!({ "role": role, "content": content });
        let (system, hello) = (message("system", json!("Be brief.")), message("user", json!("Hello")));
        let hinted = message("user", json!([{ "type": "text", "text": "Hello", "cache_control": {} }]));
        let first = key(json!({ "messages": [system, hello] })).unwrap();
        for later in [
            json!({ "messages": [system, hinted, message("assistant", json!("Hi")), hello], "seed": 2 }),
            json!({ "system": "Be brief.", "messages": [hello] }),
            json!({ "instructions": "Be brief.", "input": "Hello" }),
            json!({ "system": ["x-anthropic-billing-header: cch=1;", "Be brief."], "messages": [hello] }),
            json!({ "previous_response_id": format!("resp_{first}abc"), "input": "More" }),
            json!({ "thread": { "previous_message_id": format!("msg_{first}abc") }, "messages": [] }),
        ] {
            assert_eq!(key(later).unwrap(), first);
        }
        assert_ne!(key(json!({ "messages": [system, message("user", json!("Bye"))] })).unwrap(), first);
        assert_ne!(key(json!({ "messages": [system, hello], "prompt_cache_key": "a" })).unwrap(), first);

        let long = "x".repeat(OPENING_BYTES);
        assert_eq!(key(json!({ "prompt": long })), key(json!({ "prompt": long + "more" })));
        assert_eq!([key(json!({ "tokens": [1] })), key(json!([])), conversation(b"{")], [None, None, None]);
    }
}
