//! What a proxy in front of several replicas of the server has to know of the protocols.

use crate::{
    error::Error,
    limits,
    protocol::{Events, affinity},
    sites::AllowedSites,
};

/// The largest body that a replica takes.
pub const BODY_BYTES: usize = limits::BODY_BYTES;

/// A key that is the same for every turn of a conversation, so that all turns can go to the replica whose prefix cache
/// has the earlier ones. It is `None` if any replica will do, as for a request that will be refused.
pub fn affinity_key(body: &[u8]) -> Option<String> {
    affinity::key(&serde_json::from_slice(body).ok()?)
}

/// A response that the proxy sends by itself.
pub struct Refusal {
    pub status: u16,
    /// The error as JSON, in the shape of the path's protocol.
    pub body: String,
}

impl Refusal {
    fn new(error: &Error, path: &str) -> Self {
        Self { status: error.status, body: error.json_for_path(path).to_string() }
    }
}

/// Checks the `Host` and `Origin` headers as a replica would, for a path that the proxy answers by itself.
pub fn site_refusal(allowed: &AllowedSites, path: &str, host: Option<&str>, origin: Option<&str>) -> Option<Refusal> {
    let error = allowed.check(host, origin).err()?;
    Some(Refusal::new(&error, path))
}

/// Why no replica answered.
#[derive(Clone, Copy)]
pub enum Failure {
    ReplicaLost,
    QueueFull,
}

impl Failure {
    fn error(self) -> Error {
        match self {
            Self::ReplicaLost => {
                Error::new(503, "the replica that had this request is gone; send it again").code("replica_lost")
            }
            Self::QueueFull => {
                Error::new(429, "every replica is busy and the queue is full; retry later").code("queue_full")
            }
        }
    }

    /// The response, if no reply has begun.
    pub fn refusal(self, path: &str) -> Refusal {
        Refusal::new(&self.error(), path)
    }

    /// The last event of a stream that has begun.
    pub fn event(self, path: &str) -> Vec<u8> {
        let error = self.error();
        let mut events = Events::default();
        match path {
            "/v1/messages" => events.push_named(&error.anthropic_json()),
            "/v1/responses" => events.push_named(&error.responses_event(error.code)),
            "/api/chat" | "/api/generate" => events.push_line(&error.ollama_json()),
            _ => events.push_data(&error.json_for_path(path)),
        }
        events.take()
    }
}

/// Joins the replicas' pages of `/metrics`, and labels each sample with its replica. Each pair is a replica's name and
/// its page. All pages have the same metrics on the same lines.
pub fn metrics(pages: &[(String, String)]) -> String {
    let page_lines: Vec<Vec<&str>> = pages.iter().map(|(_, page)| page.lines().collect()).collect();
    let line_count = page_lines.iter().map(Vec::len).min().unwrap_or(0);
    let mut joined = String::new();
    for index in 0..line_count {
        // A metric's HELP and TYPE comments must come only once.
        let is_comment = page_lines[0][index].starts_with('#');
        let copies = if is_comment { 1 } else { pages.len() };
        for ((replica, _), lines) in pages.iter().zip(&page_lines).take(copies) {
            joined += &lines[index].replacen('{', &format!("{{replica={replica:?},"), 1);
            joined.push('\n');
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn key(request: Value) -> Option<String> {
        affinity_key(request.to_string().as_bytes())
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
    fn a_lost_stream_ends_in_its_own_protocol() {
        let last_event = |path| String::from_utf8(Failure::ReplicaLost.event(path)).unwrap();
        let message = "the replica that had this request is gone; send it again";
        assert_eq!(last_event("/api/generate"), format!("{}\n", json!({ "error": message })));
        let llama_error = json!({ "error": { "code": 503, "message": message, "type": "unavailable_error" } });
        assert_eq!(last_event("/infill"), format!("data: {llama_error}\n\n"));
    }

    #[test]
    fn an_editor_and_an_ollama_context_keep_their_keys() {
        let gap = |above, line| key(json!({ "input_prefix": above, "prompt": line, "input_extra": [] })).unwrap();
        assert_eq!(gap("import os", "p"), gap("import os", "pr"));
        assert_ne!(gap("import os", "p"), gap("import re", "p"));
        let context: Vec<u32> = r#"{"texts":["Hello","Hi"]}"#.chars().map(u32::from).collect();
        assert_eq!(key(json!({ "prompt": "More", "context": context })), key(json!({ "prompt": "Hello" })));
    }

    #[test]
    fn a_conversation_keeps_its_key_and_no_other_has_it() {
        let message = |role, content| json!({ "role": role, "content": content });
        let system = message("system", json!("Be brief."));
        let hello = message("user", json!("Hello"));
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

        let long = "x".repeat(affinity::PROMPT_OPENING_BYTES);
        assert_eq!(key(json!({ "prompt": long })), key(json!({ "prompt": long + "more" })));
        assert_eq!([key(json!({ "tokens": [1] })), key(json!([])), affinity_key(b"{")], [None, None, None]);
    }
}
