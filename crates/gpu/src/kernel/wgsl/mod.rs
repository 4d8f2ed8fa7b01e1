//! Spec and schedule to WGSL: a block of constants, then the fragments and the template that use them.

mod expand;

use crate::kernel::args::{self, Language};
use crate::kernel::layout::ScaleKind;
use crate::kernel::{
    AttentionSpec, DeviceProfile, Layout, MAX_PARTS, MatmulSpec, Schedule, Source, Spec, WgslFeatures,
};

use lowbeam_plan::NormKind;

type Constants = Vec<(&'static str, usize)>;

/// A template's name, and its text after that of the fragments it needs.
macro_rules! template {
    ($name:literal $(, $fragment:literal)*) => {
        ($name, concat!(include_str!("common.wgsl"), $(include_str!(concat!($fragment, ".wgsl")),)* include_str!(concat!($name, ".wgsl"))))
    };
}

/// Adds whole numbers and flags.
macro_rules! define {
    ($constants:expr, $($name:ident = $value:expr),+) => {
        $constants.extend([$((stringify!($name), usize::from($value))),+])
    };
}

/// `Spec::RopeTable` and `Spec::Timestamp` have no WGSL, and [`Schedule::choose`] refuses them.
pub fn generate(spec: &Spec, schedule: &Schedule, device: WgslFeatures) -> Source {
    let (mut text, mut constants) = (String::new(), Constants::new());
    define!(constants, THREADS = schedule.threads, ALIGNED = is_aligned(spec));
    let (name, template) = match spec {
        Spec::Gemv(product) => {
            let inputs = product.rounded_inputs();
            let one_token = product.tokens == 1 && !product.deterministic && !device.emulated;
            define_product(&mut constants, product, schedule, one_token);
            if one_token {
                for part in 0..product.parts.len() {
                    let first: usize = schedule.part_blocks[..part].iter().sum();
                    text += &format!("const FIRST_BLOCK_{part} = {first}u;\n");
                }
            }
            define!(
                constants,
                SPLITS = schedule.splits,
                STEPS = schedule.stages,
                BATCHES = schedule.segment_tiles,
                TILES = schedule.warp_tiles
            );
            define!(constants, INPUTS = inputs, SECOND_INPUT = inputs > 1, SIDES = product.parts[0].matrices());
            define!(
                constants,
                NORM_WAITS = product.norm == Some(NormKind::Rms),
                NORM_FIRST = product.norm == Some(NormKind::Layer),
                SUBGROUPS = device.subgroups
            );
            define!(constants, INTEGER_DOTS = device.integer_dots, ROUNDS = schedule.rounds);
            let cols = product.parts[0].cols;
            let known = one_token && product.parts.iter().all(|part| part.cols == cols);
            define!(constants, COLS = if known { cols } else { 0 });
            define!(constants, ONE_BATCH = schedule.fetches_all_at_once(product));
            let own = product.main_parts().len();
            define!(constants, RIDERS = own < product.parts.len());
            if own < product.parts.len() {
                define!(constants, FIRST_RIDER = schedule.part_blocks[..own].iter().sum::<usize>());
            }
            template!("gemv", "reduce", "input", "weights", "parts", "riders")
        }
        Spec::Gemm(product) => {
            let side = device.matrix_shape().side;
            let [down, across] = schedule.subgroup_matrices(product, device);
            text += "enable f16;\nenable wgpu_cooperative_matrix;\n";
            for (name, role) in [("Left", "f16, A"), ("Right", "f16, B"), ("Sums", "f32, C")] {
                text += &format!("alias {name} = coop_mat{side}x{side}<{role}>;\n");
            }
            define_product(&mut constants, product, schedule, false);
            define!(constants, SIDE = side, DEPTH = 64 / side, DOWN = down, ACROSS = across);
            define!(
                constants,
                TIMES = product.has_times,
                PLUS = product.has_plus,
                ACTIVATIONS = product.activation_mask as usize
            );
            template!("gemm", "weights", "parts", "operand")
        }
        Spec::Prepare { .. } => {
            define!(constants, SIDE = device.matrix_shape().side);
            template!("prepare", "reduce", "input", "operand")
        }
        Spec::Shrink { .. } => template!("shrink", "reduce", "input", "adapters"),
        Spec::Expand => template!("expand", "adapters"),
        Spec::Attention(layer) => {
            let (dim, queries) = (layer.padded_dim(), schedule.queries);
            define_heads(
                &mut constants,
                layer,
                queries + 2 * usize::from(layer.uses_decode_kernel(&DeviceProfile::WGSL)),
            );
            define!(
                constants,
                GROUP = layer.gqa_group,
                DECODING = layer.uses_decode_kernel(&DeviceProfile::WGSL),
                SOFTCAPPED = layer.softcapped
            );
            define!(constants, QUERIES = queries, SEGMENT = schedule.segment_tiles * schedule.tokens);
            define!(
                constants,
                PIECES = dim.div_ceil(32 << usize::from(layer.int8_kv_cache)),
                WORDS = dim.div_ceil(128),
                OWNED = dim.div_ceil(schedule.threads)
            );
            template!("attention", "heads", "segments")
        }
        &Spec::Merge { head_dim, gqa_group: group, segment_keys: segment, .. } => {
            define!(
                constants,
                HEAD_DIM = head_dim,
                PADDED = head_dim.next_multiple_of(16),
                GROUP = group,
                SEGMENT = segment
            );
            template!("merge", "segments")
        }
        Spec::StoreKv(layer) => {
            define_heads(&mut constants, layer, schedule.threads / schedule.team);
            template!("store", "heads")
        }
        Spec::Conv { taps, .. } => {
            define!(constants, TAPS = *taps, ROWS = schedule.tokens);
            template!("conv")
        }
        &Spec::Delta { key_dim, value_dim, decoding, .. } => {
            define!(
                constants,
                DECODING = decoding,
                SLICES = schedule.splits,
                OWNED = key_dim.div_ceil(4 * schedule.splits)
            );
            define!(
                constants,
                KEY_DIM = key_dim,
                KEY_QUADS = key_dim.div_ceil(4),
                VALUE_DIM = value_dim,
                TOKENS = schedule.tokens
            );
            template!("delta")
        }
        Spec::Embed(layout) => {
            define!(constants, PLAIN = layout.is_none());
            define_layout(&mut constants, layout.unwrap_or(Layout::FLOATS));
            template!("embed", "weights")
        }
        Spec::Route { experts } | Spec::Sort { experts } => {
            define!(constants, EXPERTS = *experts);
            if matches!(spec, Spec::Route { .. }) { template!("route", "reduce") } else { template!("sort") }
        }
        Spec::Elementwise { .. } => template!("map", "reduce", "input"),
        Spec::Combine => template!("combine"),
        Spec::Rope => template!("rope"),
        Spec::Sample => template!("pick", "reduce"),
        Spec::Bandwidth | Spec::RopeTable | Spec::Timestamp => template!("read"),
    };
    text.extend(constants.iter().map(|(name, value)| format!("const {name} = {value}u;\n")));
    text += &args::declarations(spec, Language::Wgsl);
    expand::expand(template, &constants, &mut text);
    Source { name, text }
}

/// Whether every row that the kernel reads by fours is known to be whole, aligned vectors.
fn is_aligned(spec: &Spec) -> bool {
    match spec {
        Spec::Gemv(product) => product.parts.iter().all(|part| part.cols.is_multiple_of(4)),
        Spec::Prepare { width, .. } | Spec::Shrink { width, .. } => width.is_multiple_of(4),
        Spec::Attention(layer) | Spec::StoreKv(layer) => (layer.head_dim | layer.rope_pairs).is_multiple_of(4),
        Spec::Delta { key_dim, value_dim, .. } => (key_dim | value_dim).is_multiple_of(4),
        _ => false,
    }
}

fn define_heads(constants: &mut Constants, layer: &AttentionSpec, items: usize) {
    let dim = layer.padded_dim();
    define!(
        constants,
        HEAD_DIM = layer.head_dim,
        PADDED = dim,
        HALF = layer.rope_pairs,
        ROUNDS = dim.div_ceil(64),
        ITEMS = items
    );
    define!(constants, BYTE_CACHE = layer.int8_kv_cache);
}

fn define_product(constants: &mut Constants, product: &MatmulSpec, schedule: &Schedule, one_token: bool) {
    define!(constants, ONE_TOKEN = one_token, PARTS = if one_token { product.parts.len() } else { MAX_PARTS });
    define!(constants, ROUTED = product.routing.is_some(), PAIRED = product.parts[0].paired);
    define!(constants, TWO_INPUTS = product.two_inputs, TOKENS = schedule.tokens, ADAPTED = product.has_lora);
    define_layout(constants, product.layouts[0]);
}

fn define_layout(constants: &mut Constants, layout: Layout) {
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
    } = layout;
    let ((lane, quad), low) = (layout.scale_bytes(), crate::kernel::layout::low_bits(bits));
    let [t0, t1, t2, t3] = bytemuck::cast::<_, [u32; 4]>(table.unwrap_or_default()).map(|word| word as usize);
    define!(constants, BITS = bits, ODD_BITS = bits % 2, HALF_BITS = bits / 2, LOW = low, HIGH = bits - low);
    define!(
        constants,
        SCALES = scales as usize,
        FLOATS = scales == ScaleKind::Floats,
        MINIMA = minima,
        ZERO_RUNG = zero_rung
    );
    define!(constants, LANE_BYTES = lane, QUAD_BYTES = quad, CHUNK_VECTORS = layout.chunk_bytes() / 16);
    define!(constants, TWICE_OFFSET = twice_offset, TABLED = table.is_some(), T0 = t0, T1 = t1, T2 = t2, T3 = t3);
    define!(constants, COLUMN_FACTORS = column_factors, OUTLIERS = outliers);
}
