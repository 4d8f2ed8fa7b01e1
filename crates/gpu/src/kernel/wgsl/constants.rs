//! The constants that specialise a kernel to one spec and one schedule. The header of each `.wgsl` file says what its
//! own mean.

use crate::kernel::grid_layout::GridLayout;
use crate::kernel::layout::{ScaleKind, low_bits};
use crate::kernel::trellis_layout::TrellisLayout;
use crate::kernel::{
    AttentionSpec, CHUNK_COLUMNS, CooperativeMatrices, DeviceProfile, Layout, MAX_PARTS, MatmulSpec, NARROW_SLOTS,
    OperandFormat, Schedule, Spec, TILE_ROWS, WgslFeatures, WgslGemm, transform_run_cols,
};
use lowbeam_plan::{NormKind, Sparsity};

/// Named whole numbers, where a flag is 0 or 1. The preprocessor reads them, and the kernel sees each as a `u32`.
#[derive(Default)]
pub struct Constants(Vec<(String, usize)>);

impl Constants {
    pub fn of(spec: &Spec, schedule: &Schedule, features: WgslFeatures) -> Self {
        let mut constants = Self::default();
        constants.define("THREADS", schedule.threads);
        constants.define("ALIGNED", has_aligned_rows(spec));
        // FXC compiles only for shader model 5.1, which has no subgroups.
        constants.define("MAY_MEET_FXC", !features.subgroups);
        match *spec {
            Spec::Gemv(ref matmul) => constants.define_gemv(matmul, schedule, features),
            Spec::Gemm(ref matmul) => match matmul.wgsl_gemm(features) {
                WgslGemm::Matrices => constants.define_wide_matrix_gemm(matmul, schedule, features),
                WgslGemm::NarrowMatrices => constants.define_narrow_matrix_gemm(matmul, schedule, features),
                WgslGemm::Tiled => constants.define_tiled_gemm(matmul, schedule, features),
                WgslGemm::Narrow => constants.define_narrow_gemm(matmul, schedule, features),
            },
            Spec::Prepare { format: OperandFormat::Plain, .. } => {}
            Spec::Prepare { format, width, norm, .. } => {
                constants.define_half_operand(format, features);
                constants.define("THREAD_PAIRS", width.next_multiple_of(CHUNK_COLUMNS).div_ceil(8 * schedule.threads));
                constants.define_norm(norm);
            }
            Spec::Attention(ref attention) => constants.define_attention(attention, schedule),
            Spec::StoreKv(ref attention) => constants.define_heads(attention, schedule.threads / schedule.team),
            Spec::Merge { head_dim, gqa_group, segment_keys, has_sinks, sparsity, .. } => {
                constants.define_sparsity(sparsity);
                constants.define("HEAD_DIM", head_dim);
                constants.define("PADDED_DIM", head_dim.next_multiple_of(16));
                constants.define("GQA_GROUP", gqa_group);
                constants.define("SEGMENT_KEYS", segment_keys);
                constants.define("HAS_SINKS", has_sinks);
            }
            Spec::IndexKeys(indexer) | Spec::ScoreBlocks(indexer) | Spec::SelectBlocks(indexer) => {
                for (name, value) in indexer.constants() {
                    constants.define(name, value);
                }
            }
            Spec::Spread { width } => constants.define("STREAM_COLS", width),
            Spec::Conv { taps, has_bias, .. } => {
                constants.define("HAS_BIAS", has_bias);
                constants.define("CONV_TAPS", taps);
                constants.define("BLOCK_ROWS", schedule.tokens);
            }
            Spec::Delta { key_dim, value_dim, is_mamba2, decoding } => {
                constants.define("MAMBA2", is_mamba2);
                constants.define("DECODING", decoding);
                constants.define("KEY_DIM", key_dim);
                constants.define("VALUE_DIM", value_dim);
                constants.define("KEY_VECTORS", key_dim.div_ceil(4));
                constants.define("KEY_SLICES", schedule.splits);
                constants.define("THREAD_VECTORS", key_dim.div_ceil(4 * schedule.splits));
                constants.define("TOKENS", schedule.tokens);
            }
            Spec::Embed(layout) => {
                constants.define("F32_TABLE", layout.is_none());
                constants.define_layout(layout.unwrap_or(Layout::FLOATS));
            }
            Spec::Transform { block_len } => {
                constants.define("BLOCK_LEN", block_len);
                constants.define("RUN_COLS", transform_run_cols(block_len));
            }
            Spec::Route { experts, groups } => {
                constants.define("EXPERTS", experts);
                constants.define("GROUPS", groups.map_or(0, |groups| groups.count));
                constants.define("KEPT_GROUPS", groups.map_or(0, |groups| groups.kept));
            }
            Spec::Sort { experts } => constants.define("EXPERTS", experts),
            Spec::Shrink { .. }
            | Spec::Expand
            | Spec::Rope
            | Spec::RopeTable
            | Spec::DeltaChunks { .. }
            | Spec::DeltaScan { .. }
            | Spec::Elementwise { .. }
            | Spec::Regroup
            | Spec::ImageFeatures
            | Spec::ExpertEpilogue
            | Spec::Combine
            | Spec::Mix
            | Spec::StreamGate
            | Spec::Sample
            | Spec::Timestamp
            | Spec::Bandwidth => {}
        }
        constants
    }

    pub fn define(&mut self, name: &str, value: impl Into<usize>) {
        self.0.push((name.to_owned(), value.into()));
    }

    pub fn get(&self, wanted_name: &str) -> Option<usize> {
        self.0.iter().find(|(name, _)| name == wanted_name).map(|&(_, value)| value)
    }

    /// A line of WGSL for each constant.
    pub fn declarations(&self) -> String {
        self.0.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect()
    }

    fn define_gemv(&mut self, matmul: &MatmulSpec, schedule: &Schedule, features: WgslFeatures) {
        // A one-token kernel has its parts' shapes built in, but an emulated device is better served by few kernels.
        let is_one_token = matmul.tokens == 1 && !features.emulated;
        let first_block = |part: usize| schedule.part_blocks[..part].iter().sum::<usize>();
        self.define_matmul(matmul, schedule, is_one_token);
        if is_one_token {
            for part in 0..matmul.parts.len() {
                self.define(&format!("FIRST_BLOCK_{part}"), first_block(part));
            }
        }
        let cols = matmul.parts[0].cols;
        let are_cols_known = is_one_token && matmul.parts.iter().all(|part| part.cols == cols);
        self.define("KNOWN_COLS", if are_cols_known { cols } else { 0 });
        self.define("SIDES", matmul.parts[0].matrices());
        self.define("INPUT_COPIES", matmul.rounded_inputs());
        self.define("HAS_SECOND_COPY", matmul.rounded_inputs() > 1);
        self.define_norm(matmul.norm);

        self.define("K_SPLITS", schedule.splits);
        self.define("WARP_TILES", schedule.warp_tiles);
        self.define("STAGES", schedule.stages);
        self.define("SLAB_BATCHES", schedule.segment_tiles);
        self.define("ONE_BATCH", schedule.fetches_all_at_once(matmul));
        self.define("LOAD_ROUNDS", schedule.rounds);
        self.define("SUBGROUPS", features.subgroups);
        self.define("INTEGERS", features.integer_dots && matmul.layouts[0].has_integer_codes());

        let main_parts = matmul.main_parts().len();
        let has_co_launched = main_parts < matmul.parts.len();
        self.define("CO_LAUNCHED", has_co_launched);
        if has_co_launched {
            self.define("FIRST_CO_LAUNCHED_BLOCK", first_block(main_parts));
        }
    }

    fn define_norm(&mut self, norm: Option<NormKind>) {
        self.define("DEFERRED_RMS", norm == Some(NormKind::Rms));
        self.define("NORM_FIRST", norm == Some(NormKind::Layer));
    }

    /// Defines the constants of `gemm_operand.wgsl`.
    fn define_half_operand(&mut self, format: OperandFormat, features: WgslFeatures) {
        let side = features.matrix_shape().side;
        self.define("MMA_SIDE", side);
        self.define("PIECE_SLOTS", if format == OperandFormat::NarrowHalves { NARROW_SLOTS } else { side });
    }

    /// Defines the constants of `matrix_gemm.wgsl`.
    fn define_matrix_gemm(&mut self, matmul: &MatmulSpec, schedule: &Schedule, features: WgslFeatures) {
        let CooperativeMatrices { min_subgroup_size, max_subgroup_size, .. } = features.matrix_shape();
        let splits_are_even = matmul.parts.iter().all(|part| part.chunks().is_multiple_of(schedule.splits));
        self.define_matmul(matmul, schedule, false);
        self.define_half_operand(matmul.wgsl_gemm(features).operand_format(), features);
        self.define("TEAMS", schedule.threads / schedule.team);
        self.define("TEAMS_ARE_SUBGROUPS", [min_subgroup_size, max_subgroup_size] == [schedule.team; 2]);
        self.define("UNEVEN_SPLITS", features.emulated || !splits_are_even);
        self.define("HALF_ARITHMETIC", matmul.layouts[0].is_whole_levels_times_f16());
    }

    fn define_narrow_matrix_gemm(&mut self, matmul: &MatmulSpec, schedule: &Schedule, features: WgslFeatures) {
        let side = features.matrix_shape().side;
        let sides = matmul.parts[0].matrices();
        self.define_matrix_gemm(matmul, schedule, features);
        self.define("SIDES", sides);
        self.define("WARP_TILES", schedule.warp_tiles);
        self.define("OUTPUT_TILES", schedule.warp_tiles / sides);
        self.define("STAGES", schedule.stages);
        self.define("FOLDS", side / NARROW_SLOTS);
        self.define("INPUT_LOADS", NARROW_SLOTS * CHUNK_COLUMNS / (side * side));
        self.define("ROW_MMAS", TILE_ROWS / side);
    }

    fn define_wide_matrix_gemm(&mut self, matmul: &MatmulSpec, schedule: &Schedule, features: WgslFeatures) {
        let side = features.matrix_shape().side;
        let [row_mmas, slot_mmas] = schedule.team_matrices(matmul, features);
        self.define_matrix_gemm(matmul, schedule, features);
        self.define("K_SPLITS", schedule.splits);
        self.define("SHORT_CODE", features.emulated);
        self.define("MMA_STEPS", if features.emulated { 1 } else { 64 / side });
        self.define("ROW_MMAS", row_mmas);
        self.define("SLOT_MMAS", slot_mmas);
        self.define("EPILOGUE_ROUNDS", if features.emulated { 1 } else { schedule.thread_results(matmul).min(8) });
        self.define("ACTIVATIONS", matmul.activation_mask as usize);
        self.define("HAS_TIMES", matmul.has_times);
        self.define("HAS_PLUS", matmul.has_plus);
    }

    fn define_tiled_gemm(&mut self, matmul: &MatmulSpec, schedule: &Schedule, features: WgslFeatures) {
        let [thread_rows, thread_slots] = schedule.thread_tile(matmul, features);
        self.define_plain_gemm(matmul, schedule, features);
        self.define("THREAD_ROWS", thread_rows);
        self.define("THREAD_SLOTS", thread_slots);
        self.define("THREAD_OUTPUTS", thread_rows / matmul.parts[0].matrices());
        self.define("INPUT_COPIES", matmul.inputs());
        self.define("COPY_ROWS", thread_rows / matmul.inputs());
        self.define("LOAD_ROUNDS", schedule.slab_input_vectors(matmul, features).div_ceil(schedule.threads));
    }

    fn define_narrow_gemm(&mut self, matmul: &MatmulSpec, schedule: &Schedule, features: WgslFeatures) {
        let group_steps: usize = if matmul.multiplies_integers(features) { 1 } else { 8 };
        self.define_plain_gemm(matmul, schedule, features);
        self.define("K_SPLITS", schedule.splits);
        self.define("GROUP_STEPS", group_steps);
        self.define("SUBGROUPS", features.subgroups);
    }

    /// Defines what the GEMMs without cooperative matrices share.
    fn define_plain_gemm(&mut self, matmul: &MatmulSpec, schedule: &Schedule, features: WgslFeatures) {
        self.define_matmul(matmul, schedule, false);
        self.define("INTEGERS", matmul.multiplies_integers(features));
        self.define("SIDES", matmul.parts[0].matrices());
        self.define("WARP_TILES", schedule.warp_tiles);
    }

    /// Defines what the GEMV and the GEMMs share.
    fn define_matmul(&mut self, matmul: &MatmulSpec, schedule: &Schedule, is_one_token: bool) {
        self.define("TOKENS", schedule.tokens);
        self.define("ONE_TOKEN", is_one_token);
        self.define("PARTS", if is_one_token { matmul.parts.len() } else { MAX_PARTS });
        self.define("PAIRED", matmul.parts[0].paired);
        self.define("TWO_INPUTS", matmul.two_inputs);
        self.define("ROUTED", matmul.routing.is_some());
        self.define("HAS_LORA", matmul.has_lora);
        self.define_layout(matmul.layouts[0]);
    }

    /// Defines the constants of `weights.wgsl` and `dequantize.wgsl`.
    fn define_layout(&mut self, layout: Layout) {
        let (lane_scale_bytes, quad_scale_bytes) = layout.scale_bytes();
        self.define("BITS", layout.bits);
        self.define("ODD_BITS", layout.bits % 2);
        self.define("CODE_VECTORS", layout.bits / 2);
        self.define("FRAGMENT_WORDS", layout.fragment_words());
        self.define("SCALES_OFFSET", layout.code_bytes() / 16);
        self.define("CHUNK_VECTORS", layout.chunk_bytes() / 16);
        self.define("LANE_SCALE_BYTES", lane_scale_bytes);
        self.define("QUAD_SCALE_BYTES", quad_scale_bytes);
        self.define("SHARING_LANES", layout.sharing_lanes());
        self.define("ZERO_POINTS", layout.has_zero_point);
        self.define("BIT_PLANES", layout.bit_planes);
        self.define("GRID", layout.grid.is_some());
        self.define("SYMBOL_BITS", layout.trellis.map_or(0, |trellis| trellis.0.symbol_bits() as usize));
        self.define("GRID_VECTORS", layout.table_bytes() / 16);
        self.define("COLUMN_FACTORS", layout.column_factors);
        self.define("OUTLIERS", layout.outliers);

        self.define("F16_WEIGHTS", layout.scales == ScaleKind::Floats);
        self.define("FP8_WEIGHTS", layout.float_codes);
        self.define("SCALES", layout.scales as usize);
        self.define("SUB_BLOCK_SCALES", layout.has_scales_of_16());
        self.define("LOW_BITS", low_bits(layout.bits));
        self.define("HIGH_BITS", layout.bits - low_bits(layout.bits));
        // Codes of 8 bits become signed bytes, and if their offset is not 128, their minimum makes up for that.
        let is_rebased = layout.bits == 8 && layout.has_integer_codes() && layout.twice_offset == 0;
        self.define("REBASED", is_rebased);
        self.define("TWICE_OFFSET", if is_rebased { 2 * 128 } else { layout.twice_offset });
        self.define("MINIMA", layout.has_min || layout.has_zero_point);
        self.define("ZERO_RUNG", layout.zero_rung);
        self.define("TABLED", layout.codebook.is_some());
        let table_words: [u32; 4] = bytemuck::cast(layout.codebook.unwrap_or_default());
        for (index, word) in table_words.into_iter().enumerate() {
            self.define(&format!("TABLE_{index}"), word as usize);
        }
        match (&layout.grid, layout.trellis) {
            (Some(grid), _) => self.define_grid(grid),
            (None, Some(trellis)) => self.define_trellis(trellis),
            (None, None) => self.define_lane_words(0),
        }
    }

    /// Defines the constants with which `weights.wgsl` loads so many words for a lane, in planes of four, two and one.
    fn define_lane_words(&mut self, words: usize) {
        self.define("LANE_WORDS", words);
        self.define("LANE_VECTORS", words / 4);
        self.define("PAIR_WORDS", words & 2);
        self.define("SINGLE_WORDS", words & 1);
    }

    fn define_trellis(&mut self, trellis: TrellisLayout) {
        self.define_lane_words(trellis.middle_len());
        for (name, value) in trellis.hash_constants() {
            self.define(name, value as usize);
        }
    }

    /// Defines the constants of `grid.wgsl`, and those with which `weights.wgsl` loads a grid's bits.
    fn define_grid(&mut self, grid: &GridLayout) {
        let (words, tail_bits) = grid.words_and_tail_bits();
        self.define_lane_words(words);
        self.define("TAIL_BITS", tail_bits);
        self.define("ROW_BITS", grid.row_bits());
        self.define("SIGN_BITS", grid.sign_bits);
        self.define("ENTRY_WEIGHTS", grid.entry_len);
        self.define("INDEX_BITS", grid.index_bits);
        self.define("SUB_SCALE_BITS", grid.sub_bits);
        self.define("SIGNS_SHIFT", grid.signs_shift());
        if grid.signs_shift() {
            let (step, shift) = grid.step_and_shift();
            self.define("FIRST_CODE", grid.levels[0] as u8 ^ 128);
            self.define("FIELD_STEP", step.unsigned_abs());
            self.define("SIGN_SHIFT", shift.unsigned_abs());
        }
    }

    fn define_attention(&mut self, attention: &AttentionSpec, schedule: &Schedule) {
        let is_decoding = attention.uses_decode_kernel(&DeviceProfile::WGSL);
        let stores_kv = attention.stores_kv(&DeviceProfile::WGSL);
        let new_kv_heads = if stores_kv { 2 } else { 0 };
        let padded_dim = attention.padded_dim();
        // Each of the four quarters of a block takes one piece of 16 bytes at a time.
        let dims_in_four_pieces = if attention.int8_kv_cache { 64 } else { 32 };
        self.define_heads(attention, new_kv_heads + schedule.queries);
        self.define("DECODING", is_decoding);
        self.define("STORES_KV", stores_kv);
        self.define_sparsity(attention.sparsity);
        self.define("BIDIRECTIONAL", attention.bidirectional);
        self.define("SOFTCAPPED", attention.softcapped);
        self.define("HAS_SINKS", attention.has_sinks);
        self.define("GQA_GROUP", attention.gqa_group);
        self.define("QUERIES", schedule.queries);
        self.define("SEGMENT_KEYS", schedule.segment_tiles * schedule.tokens);
        self.define("KEY_PIECES", padded_dim.div_ceil(dims_in_four_pieces));
        self.define("VALUE_PAIRS", padded_dim.div_ceil(128));
        self.define("OUTPUT_DIMS", padded_dim.div_ceil(schedule.threads));
    }

    /// Defines the constants of `sparse.wgsl`.
    fn define_sparsity(&mut self, sparsity: Option<Sparsity>) {
        self.define("SPARSE", sparsity.is_some());
        self.define("BLOCK_LEN", sparsity.map_or(1, |sparsity| sparsity.block_len));
        self.define("KEPT_BLOCKS", sparsity.map_or(0, |sparsity| sparsity.kept_blocks));
    }

    /// Defines the constants of `kv_cache.wgsl` and `head_vector.wgsl`.
    fn define_heads(&mut self, attention: &AttentionSpec, block_heads: usize) {
        self.define("HEAD_DIM", attention.head_dim);
        self.define("PADDED_DIM", attention.padded_dim());
        self.define("KV_INT8", attention.int8_kv_cache);
        self.define("VALUES_ARE_KEYS", attention.values_are_keys);
        self.define("ROPE_PAIRS", attention.rope_pairs);
        self.define("BLOCK_HEADS", block_heads);
        // In one round, each of a team's 16 threads takes 4 dimensions.
        self.define("HEAD_ROUNDS", attention.padded_dim().div_ceil(64));
    }
}

/// Whether each row that the kernel loads four numbers at a time is known to be whole, aligned vectors.
fn has_aligned_rows(spec: &Spec) -> bool {
    match spec {
        Spec::Gemv(matmul) => matmul.parts.iter().all(|part| part.cols.is_multiple_of(4)),
        Spec::Prepare { width, .. } | Spec::Shrink { width, .. } => width.is_multiple_of(4),
        Spec::Attention(attention) | Spec::StoreKv(attention) => {
            attention.head_dim.is_multiple_of(4) && attention.rope_pairs.is_multiple_of(4)
        }
        Spec::Delta { key_dim, value_dim, .. } => key_dim.is_multiple_of(4) && value_dim.is_multiple_of(4),
        _ => false,
    }
}
