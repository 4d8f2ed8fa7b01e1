//! Loading a model: the options, and the way from files to a running engine.

mod builder;
mod draft;
mod encoder;
mod load;
mod progress;
mod sizing;

pub use builder::ModelBuilder;
pub use draft::Draft;
pub(crate) use load::WeightRoom;
pub use progress::LoadProgress;
