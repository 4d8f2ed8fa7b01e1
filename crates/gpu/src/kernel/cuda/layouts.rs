//! Describes layouts to the templates, as structs of constants. `weights.cuh` says what those mean.

use crate::kernel::grid_layout::GridLayout;
use crate::kernel::layout::Layout;

/// The column of each code among eight of an 8-bit layout.
const BYTE_ORDER: [usize; 8] = [0, 2, 1, 3, 4, 6, 5, 7];
/// What is added to the levels of a small codebook.
const SMALL_OFFSET: u8 = 64;

/// Declares the structs `Layout0`, `Layout1` and so on. `FOR_EACH_LAYOUT(F)` calls `F` with each one's index and name.
pub(super) fn define_layouts(text: &mut String, layouts: &[Layout]) {
    for (index, layout) in layouts.iter().enumerate() {
        let mut constants = constants_of(layout);
        let mut table_name = String::from("nullptr");
        if let Some(grid) = &layout.grid {
            constants.extend(grid_constants(grid));
            table_name = format!("GRID_TABLE_{index}");
            let words: String = grid_table(grid).map(|word| format!("{word:#x},")).collect();
            *text += &format!("__device__ __align__(16) const unsigned {table_name}[] = {{{words}}};\n");
        }
        if let Some(trellis) = layout.trellis {
            constants.extend(trellis.hash_constants().map(|(name, value)| format!("unsigned {name} = {value:#x}")));
        }
        *text += &format!("struct Layout{index} {{\n");
        for constant in constants {
            *text += &format!("    static constexpr {constant};\n");
        }
        *text += &format!("    __device__ static const unsigned* grid_table() {{ return {table_name}; }}\n}};\n");
    }
    let calls: String = (0..layouts.len()).map(|index| format!(" F({index}, Layout{index})")).collect();
    *text += &format!("#define FOR_EACH_LAYOUT(F){calls}\n");
}

fn constants_of(layout: &Layout) -> Vec<String> {
    let (lane_scale_bytes, quad_scale_bytes) = layout.scale_bytes();
    let small_codebook = small_codebook(layout);
    let codebook: [u32; 4] = bytemuck::cast(small_codebook.or(layout.codebook).unwrap_or_default());
    let twice_offset = if small_codebook.is_some() { 2 * u16::from(SMALL_OFFSET) } else { layout.twice_offset };
    vec![
        format!("int BITS = {}", layout.bits),
        format!("bool FLOAT_CODES = {}", layout.float_codes),
        format!("int GRID_ENTRIES = {}", layout.grid.map_or(0, |grid| grid.grid.entries().len())),
        format!("int SYMBOL_BITS = {}", layout.trellis.map_or(0, |trellis| trellis.0.symbol_bits())),
        format!("bool BIT_PLANES = {}", layout.bit_planes),
        format!("int CODE_BYTES = {}", layout.code_bytes()),
        format!("int SCALES = {}", layout.scales as u32),
        format!("int LANE_SCALE_BYTES = {lane_scale_bytes}"),
        format!("int QUAD_SCALE_BYTES = {quad_scale_bytes}"),
        format!("int SHARING_LANES = {}", layout.sharing_lanes()),
        format!("int ZERO_POINT_BYTES = {}", layout.zero_point_bytes()),
        format!("float OFFSET = {twice_offset} / 2.0f"),
        format!("bool HAS_MIN = {}", layout.has_min),
        format!("bool ZERO_RUNG = {}", layout.zero_rung),
        format!("bool HAS_CODEBOOK = {}", layout.codebook.is_some()),
        format!("bool SMALL_CODEBOOK = {}", small_codebook.is_some()),
        format!("unsigned CODEBOOK_0 = {:#x}", codebook[0]),
        format!("unsigned CODEBOOK_1 = {:#x}", codebook[1]),
        format!("unsigned CODEBOOK_2 = {:#x}", codebook[2]),
        format!("unsigned CODEBOOK_3 = {:#x}", codebook[3]),
        format!("bool COLUMN_FACTORS = {}", layout.column_factors),
        format!("bool OUTLIERS = {}", layout.outliers),
    ]
}

/// A codebook whose levels fit 7 bits, as those of MXFP4 and NVFP4 do, with each top bit clear. It is quicker to
/// look up.
fn small_codebook(layout: &Layout) -> Option<[u8; 16]> {
    let entries = layout.codebook?.map(|entry| entry.wrapping_sub(128 - SMALL_OFFSET));
    entries.iter().all(|&entry| entry < 128).then_some(entries)
}

/// The 8-bit code that stands for one of a grid's scalar codes.
fn byte_code(grid: &GridLayout, code: usize) -> u8 {
    grid.levels[code] as u8 ^ 128
}

fn grid_constants(grid: &GridLayout) -> [String; 7] {
    let levels: [u32; 2] = bytemuck::cast(std::array::from_fn::<u8, 8, _>(|code| byte_code(grid, code)));
    [
        format!("int ENTRY_WEIGHTS = {}", grid.entry_len),
        format!("int INDEX_BITS = {}", grid.index_bits),
        format!("int SIGN_BITS = {}", grid.sign_bits),
        format!("int SUB_BITS = {}", grid.sub_bits),
        format!("int SUBS = {}", grid.subs),
        format!("unsigned LEVELS_0 = {:#x}", levels[0]),
        format!("unsigned LEVELS_1 = {:#x}", levels[1]),
    ]
}

/// A word for each entry: the magnitudes of 8 weights as nibbles, or the 8-bit codes of 4.
fn grid_table(grid: &GridLayout) -> impl Iterator<Item = u32> {
    let field_bits = 16 / grid.entry_len;
    grid.grid.entries().iter().map(move |&entry| {
        let mut word = 0;
        for (place, column) in BYTE_ORDER[..grid.entry_len].iter().enumerate() {
            let magnitude = (entry >> (column * field_bits)) & ((1 << field_bits) - 1);
            word |= match grid.entry_len {
                8 => u32::from(magnitude) << (4 * place),
                _ => u32::from(byte_code(grid, magnitude.into())) << (8 * place),
            };
        }
        word
    })
}
