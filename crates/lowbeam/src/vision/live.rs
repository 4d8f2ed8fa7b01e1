//! The bound on the memory of embeddings. A request holds those of its images until it ends, also in the queue.

use crate::error::{Error, ErrorKind, Result};
use lowbeam_error::ensure;
use lowbeam_plan::ImageEmbedding;
use std::sync::{Arc, Weak};

/// This is several times what the cache can hold, so a request that is alone is never refused.
const MAX_BYTES: u64 = 8 << 30;

/// The embeddings that a request or the cache still holds.
#[derive(Default)]
pub(super) struct LiveEmbeddings {
    tiles: Vec<Weak<ImageEmbedding>>,
}

impl LiveEmbeddings {
    pub fn add(&mut self, tiles: &[Arc<ImageEmbedding>]) {
        self.tiles.retain(|tile| tile.strong_count() > 0);
        self.tiles.extend(tiles.iter().map(Arc::downgrade));
    }

    /// Fails with [`ErrorKind::Busy`] if a request with new images must wait for others to end.
    pub fn check_room(&self) -> Result<()> {
        let message = format!("the images of other requests take {} GiB; try again later", MAX_BYTES >> 30);
        ensure!(self.bytes() < MAX_BYTES, Error::new(ErrorKind::Busy, message));
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.tiles.iter().filter_map(Weak::upgrade).map(|tile| size_of_val(&tile.features[..]) as u64).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_is_room_again_once_a_request_ends() {
        // The zeros are never touched, so they take no memory.
        let features = vec![0.0; (MAX_BYTES / 64) as usize / size_of::<f32>()];
        let large = Arc::new(ImageEmbedding { features, ..ImageEmbedding::default() });
        let mut live = LiveEmbeddings::default();
        live.add(&vec![large.clone(); 63]);
        live.check_room().unwrap();
        live.add(std::slice::from_ref(&large));
        assert_eq!(live.check_room().unwrap_err().kind(), ErrorKind::Busy);
        drop(large);
        live.check_room().unwrap();
    }
}
