//! Conversations that the server keeps for its clients: OpenAI's stored responses, and Anthropic's threads.

mod memory;

pub use memory::MemoryStore;
use serde::Deserialize;
use serde_json::Value;
use std::sync::Arc;

/// Holds records as bytes by key. The replicas of a cluster share one store, so a call may block for as long as a
/// network takes.
pub trait Store: Send + Sync {
    fn get(&self, key: &str) -> Option<Arc<[u8]>>;
    /// The store may forget any record to make room.
    fn put(&self, key: &str, record: Arc<[u8]>);
    /// Returns whether there was such a record.
    fn remove(&self, key: &str) -> bool;
}

/// A reply and all that led to it. No record refers to another, so forgetting one harms no other.
#[derive(Deserialize)]
pub(crate) struct Record {
    /// What the protocol needs of the request to continue the conversation.
    pub request: Value,
    pub reply: Value,
}

/// The part of the store that belongs to one API key.
#[derive(Clone)]
pub(crate) struct ScopedStore {
    pub store: Arc<dyn Store>,
    /// A digest of the API key.
    pub owner: String,
}

impl ScopedStore {
    /// Finds a record by its reply's id. An id without `id_prefix` belongs to another protocol, and is not found.
    pub fn get(&self, id_prefix: &str, id: &str) -> Option<Record> {
        if !id.starts_with(id_prefix) {
            return None;
        }
        serde_json::from_slice(&self.store.get(&self.key(id))?).ok()
    }

    /// Returns whether there was such a record.
    pub fn remove(&self, id_prefix: &str, id: &str) -> bool {
        id.starts_with(id_prefix) && self.store.remove(&self.key(id))
    }

    pub fn begin_record(self, request: &Value) -> PendingRecord {
        PendingRecord { store: self, request_json: request.to_string() }
    }

    fn key(&self, id: &str) -> String {
        format!("{}/{id}", self.owner)
    }
}

/// A record that waits for its reply.
pub(crate) struct PendingRecord {
    store: ScopedStore,
    request_json: String,
}

impl PendingRecord {
    /// Stores the record under the reply's `id`. The client must not hear of the reply's end before this returns, since
    /// its next request may refer to it.
    pub fn save(&self, reply: &Value) {
        let record = format!(r#"{{"request":{},"reply":{reply}}}"#, self.request_json);
        let key = self.store.key(reply["id"].as_str().unwrap_or_default());
        tokio::task::block_in_place(|| self.store.store.put(&key, record.into_bytes().into()));
    }
}
