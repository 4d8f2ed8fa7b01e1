//! A store in this process, which forgets the records that were least recently used.

use super::Store;
use crate::limits;
use lru::LruCache;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// One record may have at most this fraction of the room, so that it cannot push out all others.
const LARGEST_RECORD_DIVISOR: usize = 8;

/// A [`Store`] of a bounded size.
pub struct MemoryStore {
    max_bytes: usize,
    records: Mutex<Records>,
}

struct Records {
    by_key: LruCache<String, Arc<[u8]>>,
    /// The size of all keys and records together.
    bytes: usize,
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new(limits::STORED_BYTES)
    }
}

impl MemoryStore {
    fn new(max_bytes: usize) -> Self {
        Self { max_bytes, records: Mutex::new(Records { by_key: LruCache::unbounded(), bytes: 0 }) }
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Records {
    fn remove(&mut self, key: &str) -> bool {
        let Some(record) = self.by_key.pop(key) else { return false };
        self.bytes -= key.len() + record.len();
        true
    }
}

impl Store for MemoryStore {
    fn get(&self, key: &str) -> Option<Arc<[u8]>> {
        self.records().by_key.get(key).cloned()
    }

    fn put(&self, key: &str, record: Arc<[u8]>) {
        let size = key.len() + record.len();
        if size > self.max_bytes / LARGEST_RECORD_DIVISOR {
            return;
        }
        let mut records = self.records();
        records.remove(key);
        while records.bytes + size > self.max_bytes
            && let Some((oldest, _)) = records.by_key.peek_lru()
        {
            let oldest = oldest.clone();
            records.remove(&oldest);
        }
        records.bytes += size;
        records.by_key.put(key.to_owned(), record);
    }

    fn remove(&self, key: &str) -> bool {
        self.records().remove(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_records_make_room() {
        let store = MemoryStore::new(800);
        let put = |key: usize, bytes: usize| store.put(&key.to_string(), vec![0; bytes].into());
        for key in 0..8 {
            put(key, 99);
        }
        assert!(store.get("0").is_some());
        put(8, 99);
        put(9, 100);
        assert!(store.remove("2") && !store.remove("2"));
        let kept: Vec<usize> = (0..10).filter(|key| store.get(&key.to_string()).is_some()).collect();
        assert_eq!(kept, [0, 3, 4, 5, 6, 7, 8]);
        assert_eq!(store.records().bytes, 700);
    }
}
