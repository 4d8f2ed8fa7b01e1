//! What the server measures of each request, for the log and for the latency histograms.

mod latencies;
mod log;
mod timing;

pub use latencies::Latencies;
pub use log::{GenerationSummary, ReportedFields, RequestLog};
pub use timing::{Timing, unix_seconds};

/// The tokens of a request.
pub struct Usage {
    pub prompt_tokens: usize,
    /// Those of the prompt's tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// Those of the generated tokens that were reasoning.
    pub reasoning_tokens: usize,
}
