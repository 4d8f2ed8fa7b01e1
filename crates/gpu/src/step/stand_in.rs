//! The keys whose kernels serve all of a model's steps, and how the graph of one can stand in for that of another.
//!
//! Kernels read a step's true counts from the batch metadata, so a step can run in any bucket that has room for it. It
//! only takes longer there.

use super::{Bucket, GraphKey};
use crate::kernel::Target;
use crate::load::DeviceModel;
use lowbeam_plan::Capacity;

impl GraphKey {
    /// The key of decoding one sequence, and keys that can stand in for any step without skills.
    pub fn essential(model: &DeviceModel, capacity: Capacity) -> Vec<Self> {
        let buckets = Bucket::largest(capacity);
        let mut keys = vec![Self::from(buckets[0])];
        keys.extend(Self::variants(buckets[buckets.len() - 1], model).into_iter().filter(|key| key.is_sparse));
        keys
    }

    /// Keys that together have the kernels of every step without skills, from the fewest rows to the most. A kernel
    /// depends on a step's rows or on its outputs, and never on both, so each number of rows has only its most outputs.
    pub fn of_every_size(model: &DeviceModel, capacity: Capacity, target: &Target) -> Vec<Self> {
        let profile = target.profile();
        let max_outputs = Bucket::size(capacity.outputs, target);
        let kv_lens = match profile.buckets_by_context {
            true => vec![profile.short_context_keys, model.context.next_power_of_two()],
            false => vec![0],
        };
        let mut sizes: Vec<usize> = (1..=capacity.rows).map(|rows| Bucket::size(rows, target)).collect();
        sizes.dedup();

        let mut keys = Vec::new();
        for rows in sizes {
            let outputs = rows.min(max_outputs);
            let samples = outputs > 0;
            let prefill = Bucket { rows, outputs, spans: outputs.max(1), decoding: false, samples, max_kv_len: 0 };
            let mut buckets = Vec::new();
            if prefill.spans == rows {
                buckets.extend(kv_lens.iter().map(|&max_kv_len| Bucket { decoding: true, max_kv_len, ..prefill }));
            }
            if rows > 1 {
                buckets.push(prefill);
            }
            keys.extend(buckets.into_iter().flat_map(|bucket| Self::variants(bucket, model)));
        }
        keys
    }

    /// The keys of one bucket: for text, images and an MTP head, and for both ways of sparse attention, as far as the
    /// model has those.
    fn variants(bucket: Bucket, model: &DeviceModel) -> Vec<Self> {
        let variant = |key: &Self, change: fn(&mut Self)| {
            let mut key = key.clone();
            change(&mut key);
            key
        };
        let mut keys = vec![Self::from(bucket)];
        if model.plan.image_width() > 0 && !bucket.decoding {
            keys.push(variant(&keys[0], |key| key.has_images = true));
        }
        if model.plan.mtp_head().is_some() {
            keys.push(variant(&keys[0], |key| key.drafting = true));
        }
        if model.first_sparse_position != usize::MAX {
            keys.extend(keys.clone().iter().map(|key| variant(key, |key| key.is_sparse = false)));
        }
        keys
    }

    /// The key with which the steps of this one run on the kernels of `larger`, if they can.
    pub fn within(&self, larger: &Self) -> Option<Self> {
        let own = self.bucket();
        let room = larger.bucket();
        let has_room = own.rows <= room.rows && own.outputs <= room.outputs && own.spans <= room.spans;
        let has_attention = (!room.decoding || own.decoding && own.max_kv_len == room.max_kv_len)
            && (larger.is_sparse || !self.is_sparse);
        let has_stages = self.drafting == larger.drafting && self.has_images == larger.has_images;
        if !has_room || !has_attention || !has_stages || self.has_skills() {
            return None;
        }
        // A step with no outputs still skips the LM head.
        let outputs = if own.outputs == 0 { 0 } else { room.outputs };
        let mut key = self.clone();
        key.slices[0].bucket = Bucket { outputs, samples: own.samples, ..room };
        key.is_sparse = larger.is_sparse;
        Some(key)
    }

    /// That of the whole step.
    pub fn bucket(&self) -> Bucket {
        self.slices[0].bucket
    }
}
