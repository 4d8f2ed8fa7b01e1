//! FP8, ModelOpt and compressed-tensors, which keep a matrix's codes row by row, and name its other parts after it. The
//! type of the codes tells their kind, so one checkpoint may mix kinds.
//!
//! | Tensor | Is |
//! | --- | --- |
//! | `weight` | FP8, signed bytes, or ModelOpt's FP4 as two in each u8 |
//! | `weight_packed` | compressed-tensors' FP4 in u8, or its integers in i32 |
//! | `weight_scale`, `weight_scale_inv` | a scale for the matrix, each row, group or block. Both multiply |
//! | `weight_scale_2`, `weight_global_scale` | NVFP4's scale for the matrix. The first multiplies, the second divides |
//! | `weight_zero_point`, `weight_g_idx` | the zero points and act-order of integers |
//!
//! gpt-oss has the same FP4 codes and scales in tensors named `…_blocks` and `…_scales`.

use super::{
    compressed::{self, Widths},
    config::Section,
    parts::{Part, Parts, WHOLE_MATRIX, WHOLE_ROW, codes_in_words},
};
use crate::{
    Fault,
    hugging_face::safetensors::{Dtype, Entries},
};
use lowbeam_codec::{BlockValues, CodeLayout, Element, GlobalScale, QuantizedParts, ZeroLayout, ZeroPoints, Zeros};

pub(super) const PACKED_WEIGHT: &str = ".weight_packed";
pub(super) const BLOCKS: &str = "_blocks";
const PACKED: &str = "_packed";
const SCALE_ENDINGS: [&str; 2] = ["_scale", "_scale_inv"];
const NVFP4_BLOCK: [usize; 2] = [1, 16];
const MX_BLOCK: [usize; 2] = [1, 32];

/// ModelOpt's recipes that change only the weights' encoding. The others also scale inputs, add low-rank terms or have
/// layouts of their own.
const MODELOPT_ALGORITHMS: &[&str] = &[
    "mixed_precision",
    "fp8",
    "fp8_per_channel_per_token",
    "fp8_pb_wo",
    "nvfp4",
    "w4a16_nvfp4",
    "mxfp4",
    "w4a16_mxfp4",
    "w4a8_mxfp4_fp8",
    "mxfp8",
];

pub(super) struct Scaled {
    /// The blocks of weights that may share a scale. The shape of a matrix's scales shows which it has.
    blocks: Vec<[usize; 2]>,
    /// Only compressed-tensors has integers.
    widths: Widths,
    has_fp4: bool,
}

/// The matrix whose scales a tensor is. Float weights have none, whatever lies beside them.
pub(super) fn matrix_with<'a>(name: &'a str, entries: &'a Entries) -> Option<Parts<'a>> {
    let stem = SCALE_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending))?;
    let codes = entries.get(&format!("{stem}{PACKED}")).or(entries.get(stem))?;
    codes.dtype.codec().is_none().then(|| Parts::new(entries, stem, ""))
}

impl Scaled {
    pub fn read_fp8(config: Section) -> Result<Self, Fault> {
        config.expect_one_of("fmt", &["e4m3"])?;
        config.expect_one_of("expert_dtype", &["fp8"])?;
        // GPTQModel's FP8 has this key, and scales that divide under the same names.
        config.refuse(&["weight_scale_semantics"])?;
        let blocks = [WHOLE_MATRIX, WHOLE_ROW].into_iter().chain(config.block("weight_block_size")?).collect();
        Ok(Self { blocks, widths: Widths::default(), has_fp4: false })
    }

    pub fn read_modelopt(config: Section) -> Result<Self, Fault> {
        // `hf_quant_config.json` has the same keys one level down.
        for section in [config, config.get("quantization")] {
            section.expect_one_of("quant_algo", MODELOPT_ALGORITHMS)?;
            for (_, layer) in section.get("quantized_layers").children() {
                layer.expect_one_of("quant_algo", MODELOPT_ALGORITHMS)?;
            }
        }
        let blocks = vec![WHOLE_MATRIX, WHOLE_ROW, NVFP4_BLOCK, MX_BLOCK, [128, 128]];
        Ok(Self { blocks, widths: Widths::default(), has_fp4: true })
    }

    pub fn read_compressed(config: Section) -> Result<Self, Fault> {
        let (blocks, widths) = compressed::read(config)?;
        Ok(Self { blocks, widths, has_fp4: true })
    }

    pub fn describe(&self, parts: &mut Parts) -> Result<QuantizedParts, Fault> {
        let codes = parts.optional(PACKED).map_or_else(|| parts.required(""), Ok)?;
        let (rows, last) = codes.rows_and_last()?;
        let module = parts.stem.strip_suffix(".weight").unwrap_or(parts.stem);
        let integers =
            || Ok::<_, Fault>(Element::Int { bits: self.widths.of(module).ok_or_else(|| codes.unexpected())? });
        let (element, layout, cols) = match codes.entry.dtype {
            Dtype::E4m3 => (Element::E4m3, CodeLayout::Rows, last),
            Dtype::U8 if self.has_fp4 => (Element::E2m1, CodeLayout::Rows, 2 * last),
            Dtype::I8 => (integers()?, CodeLayout::SignedBytes, last),
            Dtype::I32 => {
                let element = integers()?;
                (element, CodeLayout::Rows, codes_in_words(last, element.bits()).ok_or_else(|| codes.unexpected())?)
            }
            _ => return Err(codes.unexpected()),
        };
        let shape = [rows, &[cols]].concat();
        // It repeats the shape that the codes have, which the model checks against its config.
        parts.optional("_shape");

        let scales = parts.optional(SCALE_ENDINGS[0]).map_or_else(|| parts.required(SCALE_ENDINGS[1]), Ok)?;
        let scales = scales.block_values(&shape, &self.blocks)?;
        let zeros = match parts.optional("_zero_point") {
            Some(points) => Zeros::Points(zero_points(points, &shape, &scales, element)?),
            None => Zeros::None,
        };
        let global_scale = match parts.optional("_global_scale") {
            Some(divisor) => Some(GlobalScale { is_divisor: true, ..divisor.global_scale(&shape)? }),
            None => parts.optional("_scale_2").map(|factor| factor.global_scale(&shape)).transpose()?,
        };
        // Only MLX has NVFP4 with one level of scales, so here the second has gone missing.
        let is_nvfp4 = element == Element::E2m1 && scales.block == NVFP4_BLOCK;
        codes.check(global_scale.is_some() || !is_nvfp4)?;
        Ok(QuantizedParts {
            shape,
            element,
            layout,
            codes: codes.entry.storage.clone(),
            scales: Some(scales),
            zeros,
            global_scale,
            group_indices: parts.optional("_g_idx").map(|indices| indices.group_indices(cols, true)).transpose()?,
        })
    }
}

/// They are signed bytes, or packed along the rows.
fn zero_points(points: Part, shape: &[usize], scales: &BlockValues, element: Element) -> Result<ZeroPoints, Fault> {
    let &[rows, cols] = shape else { return Err(points.unexpected()) };
    let groups = cols.div_ceil(scales.block[1]);
    let (layout, first_side) = match points.entry.dtype {
        Dtype::I8 => (ZeroLayout::SignedBytes, rows),
        Dtype::I32 => (ZeroLayout::WordsFirst, (rows * element.bits()).div_ceil(32)),
        _ => return Err(points.unexpected()),
    };
    points.of_shape(&[first_side, groups])?;
    Ok(ZeroPoints { layout, storage: points.entry.storage.clone() })
}

/// gpt-oss's experts, whose codes are `[experts, outputs, blocks, 16]`.
pub(super) fn describe_blocks(parts: &mut Parts) -> Result<QuantizedParts, Fault> {
    let codes = parts.required(BLOCKS)?.of_type(Dtype::U8)?;
    let (outer, block_len) = codes.rows_and_last()?;
    codes.check(2 * block_len == MX_BLOCK[1])?;
    let mut shape = outer.to_vec();
    shape[outer.len() - 1] *= MX_BLOCK[1];
    let scales = parts.required("_scales")?.block_values(&shape, &[MX_BLOCK])?;
    Ok(QuantizedParts {
        shape,
        element: Element::E2m1,
        layout: CodeLayout::Rows,
        codes: codes.entry.storage.clone(),
        scales: Some(scales),
        zeros: Zeros::None,
        global_scale: None,
        group_indices: None,
    })
}
