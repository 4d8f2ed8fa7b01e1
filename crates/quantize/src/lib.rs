//! Turns a checkpoint into a quantised CMF or GGUF file. Internal to lowbeam.
//!
//! [`Conversion::new`] gives each matrix a codec (`codec_choice`, or `gguf`), and says what the user should know
//! before the work. [`Conversion::run`] then encodes one matrix at a time (`encode`) and hands it to the file
//! (`output`). Last, the new model is compared with its source (`quality`).
//!
//! How well a matrix can be encoded depends on what is known about its inputs, which `calibration` finds out:
//!
//! - Without a text, one short run on random tokens gives an importance for each column, like llama.cpp's imatrix.
//! - With a text, each matrix gets the Hessian of its inputs, and is rounded with GPTQ's error feedback.
//! - With a size to meet, each matrix's sensitivity is measured first, and `size` chooses the codecs by that.
//!
//! Calibration may use a GPU (`hardware`), and keeps what it has done so that it can resume (`saved_work`).

mod budget;
mod calibration;
mod codec_choice;
mod conversion;
mod encode;
mod error;
mod floats;
mod gguf;
mod hardware;
mod input_stats;
mod knapsack;
mod linalg;
mod options;
mod output;
mod pending;
mod quality;
mod ridge;
mod saved_work;
mod size;
mod skill;
mod target;

pub use conversion::Conversion;
pub use error::{Error, Result};
pub use hardware::Hardware;
pub use options::{Calibration, Options, OutputFormat};
pub use output::{Report, Watch, Written};
pub use quality::Quality;
pub use skill::{Change, changes};

use lowbeam_codec::Tensor;

/// The tokens that calibration runs as one sequence, if the model's context allows so many.
const WINDOW_TOKENS: usize = 512;

fn weight_count(tensor: &Tensor) -> usize {
    tensor.shape().iter().product()
}
