//! The work behind the commands `bench`, `convert`, `distill` and `tune`.

mod bench;
mod convert;
mod convert_devices;
mod distill;
mod profile;
mod tune;

pub use bench::{Benchmark, ExpertShares, Measurement};
pub use convert::{Conversion, Converted, ConvertedTensor, Converter, Quality};
pub use distill::Distillation;
pub use profile::OpTime;
pub use tune::{TuneOptions, Tuner};
