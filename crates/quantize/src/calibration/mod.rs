//! Runs the model to learn about its matrices' inputs.
//!
//! Everything here goes through a [`BlockRunner`], which keeps only one block of the model in memory. With a
//! [`Dataset`], a [`Prepass`] over the original model comes first, and [`encode_in_running_order`] then does the work.
//! Without one, an [`Imatrix`] is all that is learned.

mod block_run;
mod dataset;
mod imatrix;
mod noise;
mod prepass;
mod resume;
mod runner;
mod sensitivity;
mod sequential;

pub use dataset::{Dataset, Generation};
pub use imatrix::Imatrix;
pub use prepass::{Prepass, Wanted};
pub use resume::Position;
pub use runner::{BlockRunner, NO_OVERRIDES};
pub use sensitivity::Sensitivities;
pub use sequential::encode_in_running_order;
