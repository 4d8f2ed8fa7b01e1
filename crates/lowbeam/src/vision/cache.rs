//! The embeddings of recent images, by their content. Each turn of a conversation brings all its images again.

use lowbeam_plan::ImageEmbedding;
use std::{collections::VecDeque, sync::Arc};

const MAX_BYTES: usize = 512 << 20;
const MAX_IMAGES: usize = 1024;

/// The embeddings of an image's tiles.
pub(super) type EncodedImage = Vec<Arc<ImageEmbedding>>;

/// Only requests of one salt and one end user share an image, since the speed would tell what others have sent.
#[derive(PartialEq, Eq)]
pub(super) struct Key {
    pub image: [u8; 32],
    pub salt: Option<Arc<str>>,
    pub end_user: Option<Arc<str>>,
}

#[derive(Default)]
pub(super) struct ImageCache {
    /// The least recently used comes first.
    entries: VecDeque<(Key, EncodedImage)>,
}

impl ImageCache {
    pub fn get(&mut self, key: &Key) -> Option<EncodedImage> {
        let index = self.entries.iter().position(|(known, _)| known == key)?;
        let entry = self.entries.remove(index)?;
        let encoded = entry.1.clone();
        self.entries.push_back(entry);
        Some(encoded)
    }

    /// The new image stays, even if it is over the limit by itself.
    pub fn insert(&mut self, key: Key, encoded: EncodedImage) {
        self.entries.push_back((key, encoded));
        while self.entries.len() > MAX_IMAGES || (self.entries.len() > 1 && self.bytes() > MAX_BYTES) {
            self.entries.pop_front();
        }
    }

    fn bytes(&self) -> usize {
        let tiles = self.entries.iter().flat_map(|(_, encoded)| encoded);
        tiles.map(|tile| size_of_val(&tile.features[..])).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(image: u8, salt: Option<&str>, end_user: Option<&str>) -> Key {
        Key { image: [image; 32], salt: salt.map(Into::into), end_user: end_user.map(Into::into) }
    }

    #[test]
    fn it_serves_only_the_same_scope_and_forgets_the_least_recently_used() {
        // The zeros are never touched, so they take no memory.
        let features = vec![0.0; MAX_BYTES / size_of::<f32>() / 2];
        let half = vec![Arc::new(ImageEmbedding { hash: [0; 32], tokens: 1, features, positions: Vec::new() })];
        let mut cache = ImageCache::default();
        cache.insert(key(1, None, None), half.clone());
        cache.insert(key(2, None, None), half.clone());
        assert!(cache.get(&key(1, Some("a"), None)).is_none() && cache.get(&key(1, None, Some("a"))).is_none());
        assert!(cache.get(&key(1, None, None)).is_some());
        cache.insert(key(3, None, None), half);
        assert_eq!([1, 2, 3].map(|image| cache.get(&key(image, None, None)).is_some()), [true, false, true]);
    }
}
