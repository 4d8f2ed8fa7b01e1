//! What a model computes, as data, and the contract of the back ends that run it. Internal to lowbeam.
//!
//! A model describes itself once, through a [`Builder`], as a [`Plan`] of coarse ops. A [`Backend`] compiles the plan
//! into an [`Executor`], which runs [`Step`]s: ragged batches of rows from any number of sequences.

mod backend;
mod buffers;
mod builder;
mod cut;
mod fuse;
mod host;
mod op;
mod plan;
pub mod reference;
mod share;
mod skill;
pub mod stage;
mod step;
mod step_check;

pub use backend::{Assistant, Backend, CacheKind, CacheMemory, Capacity, Executor, Interval, Ticket};
pub use buffers::Buffers;
pub use builder::Builder;
pub use fuse::fuse;
pub use host::{HostBudget, available_memory, check_host_memory, host_cache_room};
pub use op::{Activation, Attention, Conv, Delta, HeadOrder, Index, Norm, NormKind, Op, Rope, Route, Vector};
pub use plan::{DraftHead, Node, Plan, Rows, Shape, Value, WeightId};
pub use skill::{Adapter, SKILL_SLOTS, Skill};
pub use step::{MAX_DRAFT, NO_PICK, PAGE_TOKENS, PICKED, Pick, Span, Step};
pub use step_check::StepCheck;

/// One line that names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

impl From<lowbeam_codec::Error> for Error {
    fn from(error: lowbeam_codec::Error) -> Self {
        Self(error.to_string())
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns an [`Error`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error(format!($($message)+)));
        }
    };
}
