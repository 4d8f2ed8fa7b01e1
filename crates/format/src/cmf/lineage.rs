//! How a standalone skill recognises its base.
//!
//! CMF has a skill name its base by the hash of that file's directory. Adding a skill to the base, or removing one,
//! changes the directory but not the model. So such a rewrite records the earlier hashes in the header's `provenance`,
//! with a hash of the model's own weights. The earlier hashes count for as long as those weights stay the same.

use super::hex;
use crate::hash64;
use serde_json::{Value, json};

/// The key in `provenance` under which the earlier hashes are recorded.
const EARLIER_KEY: &str = "lowbeam_earlier";

/// The hashes that identify a CMF model as the base of a skill.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lineage {
    pub(super) directory_hash: u64,
    /// Covers the name and the payload of every tensor that is not a skill's, in any order.
    weights_hash: u64,
}

impl Lineage {
    pub(super) fn add_tensor(&mut self, name: &str, payload_hash: u64) {
        if !name.starts_with("skill.") {
            self.weights_hash ^= hash64(&[name.as_bytes(), &payload_hash.to_le_bytes()].concat());
        }
    }

    /// Every directory hash that the file with this header has had with its present weights, ending with the present
    /// one. They are spelled as in a header.
    pub(super) fn directory_hashes(&self, header: &Value) -> Vec<Value> {
        let earlier = &header["provenance"][EARLIER_KEY];
        let present = Value::from(hex(self.directory_hash));
        let mut hashes = match earlier["directories"].as_array() {
            Some(recorded) if earlier["weights"] == hex(self.weights_hash) => recorded.clone(),
            _ => Vec::new(),
        };
        hashes.retain(|hash| *hash != present);
        hashes.push(present);
        hashes
    }

    /// Records the file's present state in its header, before the file is rewritten with other skills.
    pub(super) fn record_in(&self, header: &mut Value) {
        let directories = self.directory_hashes(header);
        if !header["provenance"].is_object() {
            header["provenance"] = json!({});
        }
        header["provenance"][EARLIER_KEY] = json!({"weights": hex(self.weights_hash), "directories": directories});
    }
}
