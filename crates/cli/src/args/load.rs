//! The options of every command that loads a model.

use super::{
    SetIfGiven,
    placement::PlacementArgs,
    size::{parse_size, parse_tokens},
};
use crate::{
    model::AnnouncedModel,
    terminal::{
        log,
        progress::{download_bars, loading_bar},
    },
};
use anyhow::Result;
use lowbeam::{Codec, CpuIsa, Draft, Model, ModelBuilder};
use std::path::{Path, PathBuf};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadArgs {
    #[command(flatten)]
    pub placement: PlacementArgs,
    /// CPU threads [default: one for each physical performance core]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// The CPU's kernels: amx, avx512, avxvnni, avx2, i8mm, neon or portable [default: the fastest that it runs]
    #[arg(long, value_name = "ISA")]
    pub cpu_isa: Option<CpuIsa>,
    /// The context length: the most tokens in a prompt and its answer, such as 8192 or 8k
    /// [default: what the model was trained for]
    #[arg(short, long, value_name = "TOKENS", value_parser = parse_tokens)]
    pub context: Option<usize>,
    /// Tokens in the KV cache, over all sequences [default: a context for each, or what the free memory holds]
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens)]
    pub cache_tokens: Option<usize>,
    /// Bits for each number in the KV cache: 16, or 8 for nearly twice the tokens [default: 16]
    #[arg(long, value_name = "BITS")]
    pub cache_bits: Option<u32>,
    /// The quantisation type to encode the weights in while loading: q4tp or q8_2f
    #[arg(long)]
    pub codec: Option<Codec>,
    /// Give the same bits whatever the batch, the prefill batch size and the number of threads
    #[arg(long)]
    pub deterministic: bool,
    /// The prefill batch size: prompt tokens in one step [default: what is fastest on the device]
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens)]
    pub chunk: Option<usize>,
    /// The source of draft tokens for speculative decoding: auto, off, lookup, mtp, or a smaller draft model
    /// [default: auto; off in bench]
    #[arg(long, value_name = "WHO")]
    pub draft: Option<Draft>,
    /// The device's memory for skills (LoRA adapters), such as 2GB; more are paged in
    /// [default: an eighth of the KV cache's]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub skill_memory: Option<u64>,
    /// Log the time of each phase of the start, and of each CUDA kernel that is compiled
    #[arg(long)]
    pub debug: bool,
    /// The vision tower of a GGUF [default: an mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Use no vision tower, and so refuse images
    #[arg(long, conflicts_with = "mmproj")]
    pub no_mmproj: bool,
    /// The most tokens of one image; a larger one is scaled down [default: 4096 for Qwen, 280 for Gemma 4]
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens)]
    pub image_max_tokens: Option<usize>,
}

impl LoadArgs {
    /// The ids of all these options, to declare conflicts with. Clap makes no group of a struct that flattens another.
    pub fn ids() -> Vec<clap::Id> {
        let command = <Self as clap::Args>::augment_args(clap::Command::new(""));
        command.get_arguments().map(|argument| argument.get_id().clone()).collect()
    }

    /// A builder with these options and one sequence slot. It also sizes rayon's global pool, and starts any debug log.
    pub fn builder(&self) -> ModelBuilder {
        if self.debug {
            log::show_debug_events();
        }
        let threads = self.threads.map(usize::from);
        if let Some(threads) = threads {
            // Loading and the reference device run on this pool. For a second model it is already there.
            let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
        }
        self.placement
            .apply(Model::builder())
            .deterministic(self.deterministic)
            .sequences(1)
            .set_if_given(threads, ModelBuilder::threads)
            .set_if_given(self.cpu_isa, ModelBuilder::cpu_isa)
            .set_if_given(self.context, ModelBuilder::context)
            .set_if_given(self.cache_tokens, ModelBuilder::cache_tokens)
            .set_if_given(self.cache_bits, ModelBuilder::cache_bits)
            .set_if_given(self.codec, ModelBuilder::codec)
            .set_if_given(self.chunk, ModelBuilder::chunk)
            .set_if_given(self.draft.clone(), ModelBuilder::draft)
            .set_if_given(self.skill_memory.map(|bytes| bytes as usize), ModelBuilder::skill_memory)
            .images(!self.no_mmproj)
            .set_if_given(self.mmproj.clone(), ModelBuilder::mmproj)
            .set_if_given(self.image_max_tokens, ModelBuilder::image_tokens)
            .on_progress(download_bars())
            .on_load_progress(loading_bar())
    }

    /// Loads a model for one sequence at a time.
    pub fn load(&self, source: &Path) -> Result<AnnouncedModel> {
        Ok(AnnouncedModel::new(self.builder().load(source)?))
    }
}
