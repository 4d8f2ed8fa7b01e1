//! Conversations that the server keeps for its clients: OpenAI's stored responses, and Anthropic's threads.

mod memory;

pub use memory::MemoryStore;
use serde::Deserialize;
use serde_json::Value;
use std::sync::Arc;

/// Where the records are. The replicas of a cluster share one, so a call may block for as long as a network takes.
pub trait Store: Send + Sync {
    fn get(&self, key: &str) -> Option<Arc<[u8]>>;
    /// It may forget any record to make room.
    fn put(&self, key: &str, record: Arc<[u8]>);
    /// Says whether there was one.
    fn remove(&self, key: &str) -> bool;
}

/// A reply and all that led to it. Each record is whole, so forgetting one harms no other.
#[derive(Deserialize)]
pub(crate) struct Record {
    pub request: Value,
    pub reply: Value,
}

/// The part of the store that belongs to one API key.
#[derive(Clone)]
pub(crate) struct Shelf {
    pub store: Arc<dyn Store>,
    pub owner: String,
}

impl Shelf {
    /// `kind` is the prefix that ids of the wanted kind have.
    pub fn get(&self, kind: &str, id: &str) -> Option<Record> {
        id.starts_with(kind).then(|| serde_json::from_slice(&self.store.get(&self.key(id))?).ok())?
    }

    pub fn remove(&self, kind: &str, id: &str) -> bool {
        id.starts_with(kind) && self.store.remove(&self.key(id))
    }

    pub fn keeper(self, request: &Value) -> Keeper {
        Keeper { shelf: self, request: request.to_string() }
    }

    fn key(&self, id: &str) -> String {
        format!("{}/{id}", self.owner)
    }
}

/// A record that waits for its reply.
pub(crate) struct Keeper {
    shelf: Shelf,
    /// As JSON.
    request: String,
}

impl Keeper {
    /// Stores the reply under its `id`. The client must not hear of its end before this returns.
    pub fn keep(&self, reply: &Value) {
        let record = format!(r#"{{"request":{},"reply":{reply}}}"#, self.request);
        let key = self.shelf.key(reply["id"].as_str().unwrap_or_default());
        tokio::task::block_in_place(|| self.shelf.store.put(&key, record.into_bytes().into()));
    }
}
