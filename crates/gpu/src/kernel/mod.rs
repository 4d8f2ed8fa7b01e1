//! The runtime's own GPU kernels. A [`Spec`] says what a kernel computes and a [`Schedule`] how, and [`generate`] turns
//! the two into source for a [`Target`], as a pure function.
//!
//! | Module | Holds |
//! | --- | --- |
//! | `spec` | what each kernel is specialised to: shapes, layouts and fused ops |
//! | `target`, `profile` | a GPU, and its [`DeviceProfile`]: what its kernels can do, and the fitted constants |
//! | `schedule`, `scheduling` | a schedule; its limits, the cost model and the candidates for tuning |
//! | `layout`, [`pack`] | how weights lie in GPU memory, and the repacking into that |
//! | `grid_layout`, `trellis_layout`, `bit_planes` | what some layouts hold in place of plain codes |
//! | [`args`] | the structs that the host shares with the kernels |
//! | `generate`, `source`, `cuda`, `wgsl` | the generators, their templates and their result |
//!
//! The terms are CUDA's in both languages. A *block* is WGSL's workgroup, a *warp* is 32 consecutive threads, a *lane*
//! is one of those, and an *SM* is a streaming multiprocessor. A *tile* is 16 rows of a weight matrix, and a *chunk* is
//! 128 columns of a tile.

pub mod args;
mod bit_planes;
mod cuda;
mod generate;
mod grid_layout;
mod layout;
pub mod pack;
mod profile;
mod schedule;
mod scheduling;
mod source;
mod spec;
mod target;
mod trellis_layout;
mod wgsl;

pub use generate::generate;
pub(crate) use layout::ROW_HEADER_BYTES;
pub use layout::{CHUNK_COLUMNS, Layout, ScaleKind, TILE_HEADER_BYTES, TILE_ROWS, low_bits};
pub use lowbeam_kernels::{Cache, Digest};
pub use profile::DeviceProfile;
pub use schedule::Schedule;
pub(crate) use scheduling::NARROW_SLOTS;
pub use scheduling::WgslGemm;
pub use source::Source;
pub use spec::{
    AttentionSpec, DELTA_CHUNK_BYTES, DELTA_CHUNK_TOKENS, IndexerSpec, MAX_PARTS, MatmulSpec, OperandFormat, PartShape,
    Routing, Spec, transform_run_cols,
};
pub use target::{CooperativeMatrices, Isa, Target, WgslFeatures};
