//! A store in this process, which forgets the records that were least recently used.

use super::Store;
use crate::limits;
use lru::LruCache;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub struct MemoryStore {
    max_bytes: usize,
    contents: Mutex<Contents>,
}

struct Contents {
    records: LruCache<String, Arc<[u8]>>,
    bytes: usize,
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new(limits::STORED_BYTES)
    }
}

impl MemoryStore {
    fn new(max_bytes: usize) -> Self {
        Self { max_bytes, contents: Mutex::new(Contents { records: LruCache::unbounded(), bytes: 0 }) }
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Contents {
    fn remove(&mut self, key: &str) -> bool {
        self.records.pop(key).map(|record| self.bytes -= key.len() + record.len()).is_some()
    }
}

impl Store for MemoryStore {
    fn get(&self, key: &str) -> Option<Arc<[u8]>> {
        self.contents().records.get(key).cloned()
    }

    fn put(&self, key: &str, record: Arc<[u8]>) {
        let size = key.len() + record.len();
        // One record must not push out all others.
        if size > self.max_bytes / 8 {
            return;
        }
        let mut contents = self.contents();
        contents.remove(key);
        while contents.bytes + size > self.max_bytes
            && let Some((oldest, _)) = contents.records.peek_lru()
        {
            let oldest = oldest.clone();
            contents.remove(&oldest);
        }
        contents.bytes += size;
        contents.records.put(key.to_owned(), record);
    }

    fn remove(&self, key: &str) -> bool {
        self.contents().remove(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_records_make_room() {
        let store = MemoryStore::new(800);
        let put = |key: usize, bytes: usize| store.put(&key.to_string(), vec![0; bytes].into());
        (0..8).for_each(|key| put(key, 99));
        assert!(store.get("0").is_some());
        put(8, 99);
        put(9, 100);
        assert!(store.remove("2") && !store.remove("2"));
        let kept: Vec<usize> = (0..10).filter(|key| store.get(&key.to_string()).is_some()).collect();
        assert_eq!(kept, [0, 3, 4, 5, 6, 7, 8]);
        assert_eq!(store.contents().bytes, 700);
    }
}
