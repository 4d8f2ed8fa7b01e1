//! One list of cases that every back end must pass against the reference.
//!
//! A [`Case`] is a small plan with a tolerance. It runs as three sequences, which a script cuts into steps in several
//! ways, over shuffled pages that an earlier sequence has used. Some steps verify draft tokens that are then rejected,
//! and a plan's MTP head follows each step.
//!
//! To add a case, write its plan in the file of its kind under `cases`.

mod case;
mod cases;
mod random_plan;
mod script;
mod skills;
mod steps;

pub use case::{Case, WrongResult, check_each};
pub(crate) use cases::linear_case;
pub use cases::{cases, integer_codec_cases};
pub use steps::check_steps;
