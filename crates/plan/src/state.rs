//! What ops remember about a sequence from one step to the next: KV caches and recurrent states.

use crate::Sparsity;

/// The three kinds of unit that the engine allocates for sequences. Each kind is numbered by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// A page of the KV cache: the keys and values of some positions, for all layers of full attention.
    Page,
    /// A page of the KV cache of the layers with a sliding window.
    WindowPage,
    /// The recurrent state of one sequence, for all layers that have one.
    Slot,
}

impl CacheKind {
    /// Every kind, in the order of `kind as usize`.
    pub const ALL: [Self; 3] = [Self::Page, Self::WindowPage, Self::Slot];
}

/// Tells the KV caches of one plan apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KvCacheId(pub usize);

/// The keys and values of one attention layer, or of several layers that share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCache {
    pub id: KvCacheId,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether the keys serve as the values too, which then take no room.
    pub values_are_keys: bool,
    /// The number of positions that a query sees, if the layer has a sliding window.
    pub window: Option<usize>,
}

impl KvCache {
    /// The numbers that a value takes beside its key.
    pub fn stored_value_dim(&self) -> usize {
        if self.values_are_keys { 0 } else { self.value_dim }
    }
}

/// What one op keeps. All estimates and allocations of cache memory start from this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    KvCache(KvCache),
    /// What the indexer of sparse attention keeps in each page: in f32, each block's key, and the keys of all its
    /// tokens but the last. A block that a rollback has cut short is pooled again from those.
    IndexKeys {
        head_dim: usize,
        sparsity: Sparsity,
    },
    /// The last few inputs of each channel of a causal convolution, or the last few tokens of an n-gram embedding.
    ConvHistory {
        channels: usize,
        positions: usize,
    },
    /// The `[value_dim, key_dim]` matrix of each head of a linear attention, such as the gated delta rule.
    LinearAttention {
        heads: usize,
        key_dim: usize,
        value_dim: usize,
    },
}

impl State {
    /// The kind of unit in which it is stored.
    pub fn kind(&self) -> CacheKind {
        match self {
            Self::KvCache(KvCache { window: None, .. }) | Self::IndexKeys { .. } => CacheKind::Page,
            Self::KvCache(KvCache { window: Some(_), .. }) => CacheKind::WindowPage,
            Self::ConvHistory { .. } | Self::LinearAttention { .. } => CacheKind::Slot,
        }
    }

    /// The numbers that it holds, before any padding: for one position of a KV cache, and otherwise for one sequence.
    pub fn number_count(&self) -> usize {
        match *self {
            Self::KvCache(cache) => cache.kv_heads * (cache.key_dim + cache.stored_value_dim()),
            Self::IndexKeys { head_dim, .. } => head_dim,
            Self::ConvHistory { channels, positions } => channels * positions,
            Self::LinearAttention { heads, key_dim, value_dim } => heads * key_dim * value_dim,
        }
    }
}
