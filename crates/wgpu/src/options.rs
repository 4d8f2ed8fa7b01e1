//! How the back end is opened.

use crate::profile::Profile;

/// The fields after `deterministic` let one adapter stand in for lesser or different ones, to check those paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// The adapter's index in [`adapters`](crate::adapters).
    pub ordinal: usize,
    /// Whether a row's bits must depend on neither its batch nor its prefill chunk.
    pub deterministic: bool,
    /// Holds the adapter to the features and limits of another kind of GPU.
    pub profile: Option<Profile>,
    pub without: Without,
    /// Lowers the most bytes of weights that one binding holds.
    pub bank_bytes: Option<usize>,
    /// Gives a software adapter the schedules of a real GPU.
    pub like_hardware: bool,
}

/// The optional features to do without, although the adapter has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Without {
    pub subgroups: bool,
    /// Cooperative matrices, and with them f16 arithmetic.
    pub matrices: bool,
    pub integer_dots: bool,
    /// Writing weights straight into the device's memory, where the host shares that.
    pub mapping: bool,
}
