//! How each codec lays out its bytes, as the unpacking of one stored row into a [`Row`](crate::Row).
//!
//! Numbers are little-endian, and nothing is aligned. Each unpacking is given a row that has been
//! [reset](crate::Row::reset): it overwrites the codes, and appends the scales. These loops run over every weight of a
//! model while it loads, so they are written to vectorise.

pub(crate) mod bits;
pub(crate) mod blr;
pub(crate) mod cmf;
pub(crate) mod gguf;
pub(crate) mod iq;
pub(crate) mod outliers;
pub(crate) mod repacked;
pub(crate) mod trellis;
pub(crate) mod vbit;
