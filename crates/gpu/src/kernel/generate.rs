//! Spec and schedule to CUDA source: a block of constants, then the fragments and the template that use them.

use crate::kernel::args::{self, Language};
use crate::kernel::layout::FETCH_BYTES;
use crate::kernel::{AttentionSpec, Digest, Isa, Layout, MatmulSpec, PartShape, Schedule, Spec, Target};
use lowbeam_kernels::{Emitted, Platform};
use lowbeam_plan::NormKind;

#[derive(Clone, Debug)]
pub struct Source {
    /// The template's name.
    pub name: &'static str,
    pub text: String,
}

impl Source {
    pub const ENTRY: &std::ffi::CStr = c"main_kernel";

    /// Specs that differ only in what their kernel takes as arguments have the same source.
    pub fn digest(&self) -> Digest {
        Digest::of(&[self.text.as_bytes()])
    }

    /// The kernel in a platform's language. It must have been generated as CUDA for that language, and else as WGSL.
    pub fn emit(&self, name: &str, meaning: Digest, platform: &Platform) -> lowbeam_kernels::Result<Emitted> {
        Emitted::from_source(name, meaning, &self.text, platform)
    }
}

/// A template's name, and its text after that of the fragments it needs.
macro_rules! template {
    ($name:literal $(, $fragment:literal)*) => {
        ($name, concat!(
            include_str!("cuda/common.cuh"),
            $("#line 1 \"", $fragment, ".cuh\"\n", include_str!(concat!("cuda/", $fragment, ".cuh")),)*
            "#line 1 \"", $name, ".cu\"\n", include_str!(concat!("cuda/", $name, ".cu"))
        ))
    };
}

/// Appends `#define`s of whole numbers and flags.
macro_rules! define {
    ($text:expr, $($name:ident = $value:expr),+) => {
        $($text.push_str(&format!("#define {} {}\n", stringify!($name), $value as u64));)+
    };
}

pub fn generate(spec: &Spec, schedule: &Schedule, target: &Target) -> Source {
    let sm_arch = match target.isa {
        Isa::Cuda { sm_arch } => sm_arch,
        Isa::Wgsl(features) => return crate::kernel::wgsl::generate(spec, schedule, features),
    };
    let mut text = String::new();
    let (threads, shared) = (schedule.threads, schedule.shared_bytes(spec, target));
    define!(text, LEVEL = sm_arch, THREADS = threads, RESIDENT = schedule.resident, SHARED_BYTES = shared);
    let (name, body) = match spec {
        Spec::Gemv(product) => {
            define_product(&mut text, product);
            define!(
                text,
                NORM = norm_number(product.norm),
                DECODED = product.dequantizes_to_f16(),
                GROUPS = product.scale_groups()
            );
            define!(
                text,
                MAX_ITEMS = schedule.gemv_block_tiles(product),
                RING_BYTES = schedule.ring_bytes(&product.layouts)
            );
            define!(text, TOKENS = product.tokens, INPUT_CHUNKS = product.input_chunks(), BATCH_BYTES = FETCH_BYTES);
            let (streams, sums) = (schedule.streaming_warps(product), schedule.gemv_partial_sums(product));
            define!(
                text,
                ORDERED = product.deterministic,
                SEGMENTS = product.k_segments,
                STREAMS = streams,
                SUMS = sums
            );
            define!(text, SLICES = product.column_slices, SUMMANDS = product.input_summands, TAPS = product.conv_taps);
            define_shapes(&mut text, product, schedule);
            template!("gemv", "weights", "input", "digits", "ring", "taps")
        }
        Spec::Gemm(product) => {
            define_product(&mut text, product);
            define!(text, TOKENS = schedule.tokens, TILES = schedule.warp_tiles, STAGES = schedule.stages);
            define!(text, PAIRED = product.parts[0].paired);
            let segments = schedule.block_segments(product);
            define!(text, SEGMENTS = segments, KEEPS_TOTALS = segments > 1 && schedule.splits == 1);
            text += &wgmma(schedule.tokens);
            template!("gemm", "weights", "operand")
        }
        Spec::Prepare { width, norm, .. } => {
            define!(text, NORM = norm_number(*norm), HELD = schedule.quads_per_thread(*width));
            template!("prepare", "input", "operand")
        }
        Spec::Shrink { width, norm } => {
            define!(text, NORM = norm_number(*norm), HELD = schedule.quads_per_thread(*width));
            template!("shrink", "input", "adapters")
        }
        Spec::Expand => template!("expand", "adapters"),
        Spec::Attention(layer) => {
            define_heads(&mut text, layer, schedule);
            define!(text, GROUP = layer.gqa_group, DECODING = layer.decoding, SOFTCAPPED = layer.softcapped);
            define!(text, KEYS = schedule.tokens, STAGES = schedule.stages, LEAST_TILES = schedule.segment_tiles);
            define!(text, KEY_WARPS = schedule.key_warps, QUERY_WARPS = schedule.warps() / schedule.key_warps);
            define!(text, FIXED_TILES = if layer.deterministic { schedule.segment_tiles } else { 0 });
            template!("attention", "heads")
        }
        Spec::StoreKv(layer) => {
            define_heads(&mut text, layer, schedule);
            template!("store", "heads")
        }
        Spec::Conv { taps, .. } => {
            define!(text, TAPS = *taps, ROWS = schedule.tokens);
            template!("conv")
        }
        &Spec::Delta { key_dim, value_dim, decoding, deterministic } => {
            define!(text, KEY_DIM = key_dim, VALUE_DIM = value_dim, TOKENS = if decoding { 1 } else { 16 });
            define!(text, CHUNKED = !decoding && !deterministic && sm_arch >= 80);
            template!("delta")
        }
        Spec::Embed(layout) => {
            define!(text, PLAIN = layout.is_none());
            define_layouts(&mut text, layout.as_slice());
            template!("embed", "weights")
        }
        Spec::Route { experts } => {
            define!(text, EXPERTS = *experts);
            template!("route")
        }
        Spec::RopeTable => template!("turns"),
        Spec::Elementwise { .. } => template!("map"),
        Spec::Sort { .. } => template!("sort"),
        Spec::Combine => template!("combine"),
        Spec::Rope => template!("rope"),
        Spec::Sample => template!("pick"),
        Spec::Timestamp | Spec::Merge { .. } => template!("stamp"),
        Spec::Bandwidth => template!("read"),
    };
    text += &args::declarations(spec, Language::Cuda);
    Source { name, text: text + "#line 1 \"common.cuh\"\n" + body }
}

fn norm_number(norm: Option<NormKind>) -> u32 {
    norm.map_or(0, |kind| 1 + kind as u32)
}

fn define_heads(text: &mut String, layer: &AttentionSpec, schedule: &Schedule) {
    define!(
        text,
        HEAD_DIM = layer.head_dim,
        HALF = layer.rope_pairs,
        TEAM = schedule.team,
        BYTE_CACHE = layer.int8_kv_cache
    );
}

fn define_product(text: &mut String, product: &MatmulSpec) {
    define!(text, ROUTED = product.routing.is_some(), TWO_INPUTS = product.two_inputs, ADAPTED = product.has_lora);
    define!(text, ACTIVATIONS = product.activation_mask, TIMES = product.has_times, PLUS = product.has_plus);
    define_layouts(text, &product.layouts);
}

/// Neighbouring parts of one shape share their code.
fn define_shapes(text: &mut String, product: &MatmulSpec, schedule: &Schedule) {
    let parts: Vec<_> = product.parts.iter().zip(&schedule.part_blocks).collect();
    let (mut first, mut first_block) = (0, 0);
    *text += "#define EACH_SHAPE(F)";
    for alike in parts.chunk_by(|a, b| a == b) {
        let (count, (PartShape { rows, cols, paired, chunk_bytes }, blocks)) = (alike.len(), alike[0]);
        *text += &format!(" F({first}, {count}, {first_block}, {blocks}, {rows}, {cols}, {paired}, {chunk_bytes})");
        (first, first_block) = (first + count, first_block + count * blocks);
    }
    *text += "\n";
}

fn define_layouts(text: &mut String, layouts: &[Layout]) {
    for (i, layout) in layouts.iter().enumerate() {
        let Layout {
            bits,
            scales,
            has_min: minima,
            zero_rung,
            twice_offset,
            codebook: table,
            column_factors,
            outliers,
            ..
        } = *layout;
        let ((lane, quad), [t0, t1, t2, t3]) =
            (layout.scale_bytes(), bytemuck::cast::<_, [u32; 4]>(table.unwrap_or_default()));
        *text += &format!(
            "struct Layout{i} {{\n    \
             static constexpr int BITS = {bits}, SCALES = {}, LANE_BYTES = {lane}, QUAD_BYTES = {quad};\n    \
             static constexpr bool MINIMA = {minima}, ZERO_RUNG = {zero_rung}, TABLED = {};\n    \
             static constexpr bool COLUMN_FACTORS = {column_factors}, OUTLIERS = {outliers};\n    \
             static constexpr float OFFSET = {twice_offset} / 2.0f;\n    \
             static constexpr unsigned T0 = {t0:#x}, T1 = {t1:#x}, T2 = {t2:#x}, T3 = {t3:#x};\n}};\n",
            scales as u32,
            table.is_some(),
        );
    }
    let each: String = (0..layouts.len()).map(|i| format!(" F({i}, Layout{i})")).collect();
    *text += &format!("#define EACH_LAYOUT(F){each}\n");
}

/// `d += a · b` for a warp group, with `a` in registers. The instruction lists every accumulator by name.
fn wgmma(tokens: usize) -> String {
    let count = tokens / 2;
    let list =
        |range: std::ops::Range<usize>, item: &dyn Fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(", ");
    format!(
        "#define WGMMA(d, a, b) asm volatile(\"{{.reg .pred add; setp.eq.u32 add, 0, 0; \
         wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.f16.f16 {{{}}}, {{{}}}, %{}, add, 1, 1, 0;}}\" : {} : {}, \"l\"(b))\n",
        list(0..count, &|i| format!("%{i}")),
        list(count..count + 4, &|i| format!("%{i}")),
        count + 4,
        list(0..count, &|i| format!("\"+f\"(d[{}][{}])", i / 4, i % 4)),
        list(0..4, &|i| format!("\"r\"(a[{i}])")),
    )
}
