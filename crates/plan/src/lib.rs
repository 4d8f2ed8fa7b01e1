//! What a model computes, as data, and the contract of the back ends that run it. Internal to lowbeam.
//!
//! A model describes itself once, through a [`Builder`], as a [`Plan`] of coarse [`Op`]s. The builder also records what
//! things are: the [`Section`] of each op, the [`WeightRole`] of each matrix, and the [`State`] that an op keeps. A
//! [`Backend`] compiles the plan into an [`Executor`], which runs [`Step`]s: ragged batches of rows from any number of
//! sequences. Fast back ends first [`fuse`] the ops into [`stage`]s.

mod backend;
mod buffers;
mod builder;
mod cache_layout;
mod compare;
mod cost;
mod cut;
mod experts;
mod fuse;
mod heads;
mod host;
mod images;
mod ngram;
mod op;
mod partition;
mod plan;
mod progress;
pub mod reference;
mod skill;
mod sparse;
pub mod stage;
mod state;
mod step;
mod step_check;
mod streams;
mod value;
mod weight;

pub use backend::{Assistant, Backend, CacheMemory, Capacity, Executor, Interval, MatmulPrecision, RowCosts, Ticket};
pub use buffers::Buffers;
pub use builder::Builder;
pub use cache_layout::{CacheLayout, CacheRegion};
pub use cut::{CUT_INPUT, known_input_name};
pub use experts::{ExpertLayer, ExpertTraffic};
pub use fuse::fuse;
pub use heads::{Regroup, fill_head_route};
pub use host::{HostBudget, available_memory, check_host_memory, host_cache_room};
pub use images::{ImageEmbedding, Images, PlacedImage, RopePosition};
pub use lowbeam_error::{Error, Remedy, Result, ensure};
pub use ngram::{NgramHash, NgramLookups, NgramTable};
pub use op::{
    Activation, Attention, ClampedSwiglu, Conv, Delta, ExpertGroups, HeadOrder, Index, Norm, NormKind, Op, Rope, Route,
    StateUpdate, Temperature, Vector,
};
pub use plan::{MtpHead, Node, Plan, Section};
pub use skill::{Adapter, SKILL_SLOTS, Skill};
pub use sparse::{Indexer, Sparsity};
pub use state::{CacheKind, KvCache, KvCacheId, State};
pub use step::{MAX_DRAFT, NO_SAMPLE, PAGE_TOKENS, SAMPLED, SampleParams, Span, Step, StepOffset};
pub use step_check::StepCheck;
pub use streams::{StreamNorm, stream_gate};
pub use value::{Rows, Shape, Value};
pub use weight::{WeightId, WeightRole};
