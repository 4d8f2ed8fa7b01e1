//! Runs a request on the model, in no protocol's terms.
//!
//! A [`Job`] says what to generate. It becomes a [`StartingJob`] while its generations are submitted, and then a
//! [`Run`], which gathers their output into one [`Answer`] each.

mod answer;
mod job;
mod lines;
mod run;
mod start;

pub use answer::{Answer, Block, BlockKind, Change, EndReason};
pub use job::{Input, Job, ToolName};
pub use lines::LineLimits;
pub use run::Run;
pub use start::StartingJob;
