//! Encodes images with a model's vision tower, on the thread that asks.
//!
//! The tower gets a device and its memory when the first image comes. One image is encoded at a time, which also
//! bounds the memory for pixels.

mod cache;
mod live;
mod pixels;
mod runner;

pub(crate) use runner::TowerNeeds;

use crate::{
    cancel::Cancel,
    device::DeviceSet,
    error::{ErrorKind, OrKind, Result},
    image::Image,
    text::size_of_image,
};
use cache::{EncodedImage, ImageCache, Key};
use live::LiveEmbeddings;
use lowbeam_engine::Scope;
use lowbeam_models::vision::Tower;
use lowbeam_plan::{ImageEmbedding, Images};
use runner::TowerRunner;
use sha2::{Digest, Sha256};
use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

pub(crate) struct Vision {
    tower: Tower,
    cache: Mutex<ImageCache>,
    live: Mutex<LiveEmbeddings>,
    runner: Mutex<TowerRunner>,
}

/// The images of a prompt, and the positions of all their tiles in it.
#[derive(Default)]
pub(crate) struct PromptImages<'a> {
    pub images: Vec<&'a Image>,
    pub tiles: &'a [Range<usize>],
}

impl Vision {
    pub fn new(tower: Tower, devices: DeviceSet) -> Self {
        Self { tower, cache: Mutex::default(), live: Mutex::default(), runner: Mutex::new(TowerRunner::new(devices)) }
    }

    /// The embeddings of a prompt's images. It is `None` if it was cancelled.
    pub fn encode(&self, prompt: &PromptImages, scope: &Scope, cancel: &Cancel) -> Result<Option<Images>> {
        let key =
            |image: &Image| Key { image: image.hash(), salt: scope.salt.clone(), end_user: scope.end_user.clone() };
        // All are looked up first, so that encoding one cannot push a later one out of the cache.
        let cached: Vec<_> = prompt.images.iter().map(|image| lock(&self.cache).get(&key(image))).collect();
        if cached.iter().any(Option::is_none) {
            lock(&self.live).check_room()?;
        }
        let mut tiles = Vec::new();
        for (image, mut encoded) in prompt.images.iter().zip(cached) {
            if encoded.is_none() {
                encoded = self.encode_and_cache(image, key(image), cancel)?;
            }
            let Some(encoded) = encoded else { return Ok(None) };
            tiles.extend(encoded);
        }
        let starts = prompt.tiles.iter().map(|tile| tile.start);
        Images::new(starts.zip(tiles).collect()).map(Some).or_kind(ErrorKind::InvalidInput)
    }

    fn encode_and_cache(&self, image: &Image, key: Key, cancel: &Cancel) -> Result<Option<EncodedImage>> {
        let mut runner = lock(&self.runner);
        // Another request may have encoded it while this one waited.
        if let Some(encoded) = lock(&self.cache).get(&key) {
            return Ok(Some(encoded));
        }
        if cancel.is_cancelled() {
            return Ok(None);
        }
        let processor = &self.tower.processor;
        let layout = processor.layout(size_of_image(image));
        let grid = processor.token_grid(layout.tile);
        let mut positions = Vec::new();
        if self.tower.input.mrope_sections.is_some() {
            positions.extend(grid.cells().map(|[row, column]| [0, row as u32, column as u32]));
        }

        let mut encoded = Vec::new();
        for (index, tile) in pixels::tiles(image.decode()?, &layout, processor.filter).iter().enumerate() {
            let patches = pixels::patches(tile, processor, self.tower.channels_last);
            let Some(features) = runner.run(&self.tower, layout.tile, &patches, cancel)? else { return Ok(None) };
            let hash = Sha256::new().chain_update(image.hash()).chain_update(index.to_le_bytes()).finalize().into();
            encoded.push(Arc::new(ImageEmbedding {
                hash,
                tokens: grid.area(),
                features,
                positions: positions.clone(),
            }));
        }
        lock(&self.live).add(&encoded);
        lock(&self.cache).insert(key, encoded.clone());
        Ok(Some(encoded))
    }
}

/// Nothing that is locked here is ever left half changed, so a panic elsewhere does not spoil it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
