//! What an attention kernel is specialised to, and the size of the KV cache that it reads.

use crate::kernel::profile::DeviceProfile;
use lowbeam_plan::Sparsity;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionSpec {
    pub head_dim: usize,
    /// The pairs of a head's numbers that RoPE rotates.
    pub rope_pairs: usize,
    /// The query heads that share one key/value head (GQA).
    pub gqa_group: usize,
    pub kv_heads: usize,
    /// The most tokens in a step.
    pub tokens: usize,
    /// Whether a block's queries are all of one row: because each span is one row, or because each row sees other keys.
    pub decoding: bool,
    /// This is present if each row gathers the keys that it has selected.
    pub sparsity: Option<Sparsity>,
    /// Whether each row is known to see only a few pages.
    pub short_context: bool,
    pub softcapped: bool,
    pub has_sinks: bool,
    /// Whether the KV cache holds only keys, which serve as the values too.
    pub values_are_keys: bool,
    /// Whether a query sees later positions of its span too: all in an encoder, or those of its image.
    pub bidirectional: bool,
    /// Whether the KV cache holds 8-bit integers, and not f16.
    pub int8_kv_cache: bool,
    /// Whether a row's bits must not depend on the rest of the batch.
    pub deterministic: bool,
}

impl AttentionSpec {
    /// Whether the kernel is the one for decoding. Where two kernels may round differently, every deterministic step
    /// of dense attention takes the other.
    pub fn uses_decode_kernel(&self, profile: &DeviceProfile) -> bool {
        self.decoding && (profile.kernels_round_alike || !self.deterministic || self.sparsity.is_some())
    }

    /// Whether the kernel also stores its row's key and value.
    pub fn stores_kv(&self, profile: &DeviceProfile) -> bool {
        self.uses_decode_kernel(profile) && self.sparsity.is_none()
    }

    /// The numbers of a head in the KV cache, which are padded for the tensor cores.
    pub fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(16)
    }

    /// In CUDA, the warps that share out the dimensions of the same queries' results. One warp has the registers for
    /// the sums of 256, and each takes whole steps of 16.
    pub fn value_warps(&self) -> usize {
        let dim = self.padded_dim();
        if dim > 256 && dim.is_multiple_of(32) { 2 } else { 1 }
    }

    /// The bytes of 16 positions of one head in the KV cache.
    pub fn block_bytes(&self) -> usize {
        Self::block_bytes_of(self.head_dim, self.values_are_keys, self.int8_kv_cache)
    }

    /// The same for any head: 16 keys and 16 values, each with a scale of 4 bytes. Values that are the keys have
    /// only that scale.
    pub fn block_bytes_of(head_dim: usize, values_are_keys: bool, int8_kv_cache: bool) -> usize {
        let number_bytes = if int8_kv_cache { 1 } else { 2 };
        let vector_bytes = number_bytes * head_dim.next_multiple_of(16);
        let vectors = if values_are_keys { 1 } else { 2 };
        16 * (vectors * vector_bytes + 2 * 4)
    }
}
