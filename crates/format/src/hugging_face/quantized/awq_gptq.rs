//! AWQ and GPTQ, which store their matrices transposed. With N outputs, K inputs and G groups:
//!
//! | Tensor | AWQ | GPTQ |
//! | --- | --- | --- |
//! | `qweight`, i32 | `[K, N / 8]` | `[K · bits / 32, N]` |
//! | `qzeros`, i32 | `[G, N / 8]` | `[G, N · bits / 32]` |
//! | `scales` | `[G, N]` | `[G, N]` |
//! | `g_idx`, i32 | | `[K]` |

use super::{
    config::Section,
    parts::{Parts, codes_in_words},
};
use crate::{Fault, ensure, hugging_face::safetensors::Dtype};
use lowbeam_codec::{BlockValues, CodeLayout, Element, QuantizedParts, ZeroLayout, ZeroPoints, Zeros};
use std::collections::BTreeSet;

pub(super) const CODES: &str = ".qweight";
const AWQ_BITS: usize = 4;
/// GPTQModel stores its other widths in planes.
const GPTQ_WIDTHS: [usize; 4] = [2, 3, 4, 8];
/// The keys that may name the layout.
const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

pub(super) struct Awq {
    group_sizes: BTreeSet<usize>,
}

pub(super) struct Gptq {
    /// The config's own width, and then any that it gives some modules.
    widths: Vec<usize>,
    group_sizes: BTreeSet<usize>,
    zero_layout: ZeroLayout,
    /// Whether all modules are symmetric.
    is_symmetric: bool,
    /// Whether any module may have act-order.
    has_act_order: bool,
}

/// The config, and then GPTQModel's overrides for some modules. The shapes show which of them a matrix follows.
fn with_overrides(config: Section<'_>) -> impl Iterator<Item = Section<'_>> {
    [config].into_iter().chain(config.get("dynamic").children().map(|(_, overrides)| overrides))
}

/// Refuses what GPTQModel may add to either method, and reads the group sizes.
fn read_group_sizes(config: Section) -> Result<BTreeSet<usize>, Fault> {
    let mut sizes = BTreeSet::new();
    for section in with_overrides(config) {
        section.refuse(&["rotation", "adapter", "activation", "is_marlin_format"])?;
        section.expect_one_of("pack_dtype", &["int32"])?;
        sizes.extend(section.group_size("group_size")?.or(section.group_size("q_group_size")?));
    }
    config.required("group_size", sizes.first())?;
    Ok(sizes)
}

impl Awq {
    pub fn read(config: Section) -> Result<Self, Fault> {
        for section in with_overrides(config) {
            for key in FORMAT_KEYS.into_iter().chain(["version"]) {
                section.expect_one_of(key, &["gemm"])?;
            }
            for key in ["bits", "w_bit"] {
                ensure!(section.size(key)?.is_none_or(|bits| bits == AWQ_BITS), section.unsupported(key));
            }
        }
        ensure!(config.text("backend")?.as_deref() != Some("llm-awq"), config.unsupported("backend"));
        Ok(Self { group_sizes: read_group_sizes(config)? })
    }

    pub fn describe(&self, parts: &mut Parts) -> Result<QuantizedParts, Fault> {
        let codes = parts.required(CODES)?.of_type(Dtype::I32)?;
        let [cols, words] = codes.sides()?;
        let shape = [words * (32 / AWQ_BITS), cols];
        let (scales, points) = scales_and_zero_points(parts, shape, AWQ_BITS, &self.group_sizes, ZeroLayout::Awq)?;
        Ok(QuantizedParts {
            shape: shape.to_vec(),
            element: Element::Int { bits: AWQ_BITS },
            layout: CodeLayout::Awq,
            codes: codes.entry.storage.clone(),
            scales: Some(scales),
            zeros: Zeros::Points(points),
            global_scale: None,
            group_indices: None,
        })
    }
}

impl Gptq {
    pub fn read(config: Section) -> Result<Self, Fault> {
        let format = config.text(FORMAT_KEYS[0])?.or(config.text(FORMAT_KEYS[1])?);
        let is_v2 = format.as_deref() == Some("gptq_v2");
        let mut gptq = Self {
            widths: vec![config.required("bits", config.size("bits")?)?],
            group_sizes: read_group_sizes(config)?,
            zero_layout: if is_v2 { ZeroLayout::GptqV2 } else { ZeroLayout::GptqV1 },
            // Reading the zero points is right in any case, so that is what a config that says nothing gets.
            is_symmetric: config.flag("sym")?.is_some(),
            has_act_order: config.flag("desc_act")?.is_none(),
        };
        for section in with_overrides(config) {
            for key in FORMAT_KEYS {
                section.expect_one_of(key, &[if is_v2 { "gptq_v2" } else { "gptq" }])?;
            }
            if let Some(bits) = section.size("bits")? {
                ensure!(GPTQ_WIDTHS.contains(&bits), section.unsupported("bits"));
                if !gptq.widths.contains(&bits) {
                    gptq.widths.push(bits);
                }
            }
            gptq.is_symmetric &= section.flag("sym")? != Some(false);
            gptq.has_act_order |= section.flag("desc_act")? == Some(true);
        }
        Ok(gptq)
    }

    pub fn describe(&self, parts: &mut Parts) -> Result<QuantizedParts, Fault> {
        let codes = parts.required(CODES)?.of_type(Dtype::I32)?;
        let [words, rows] = codes.sides()?;
        // Only the earliest files have no group indices, whose number shows the width.
        let indices = parts.optional(".g_idx");
        let mut readings = self.widths.iter().filter_map(|&bits| Some((bits, codes_in_words(words, bits)?)));
        let reading = readings.find(|&(_, cols)| indices.is_none_or(|indices| indices.entry.shape == [cols]));
        let (bits, cols) = reading.ok_or_else(|| codes.unexpected())?;

        let (scales, points) = scales_and_zero_points(parts, [rows, cols], bits, &self.group_sizes, self.zero_layout)?;
        Ok(QuantizedParts {
            shape: vec![rows, cols],
            element: Element::Int { bits },
            layout: CodeLayout::Gptq,
            codes: codes.entry.storage.clone(),
            scales: Some(scales),
            zeros: if self.is_symmetric { Zeros::Midpoints(points) } else { Zeros::Points(points) },
            global_scale: None,
            group_indices: indices.map(|indices| indices.group_indices(cols, self.has_act_order)).transpose()?,
        })
    }
}

fn scales_and_zero_points(
    parts: &mut Parts,
    [rows, cols]: [usize; 2],
    bits: usize,
    group_sizes: &BTreeSet<usize>,
    layout: ZeroLayout,
) -> Result<(BlockValues, ZeroPoints), Fault> {
    let scales = parts.required(".scales")?;
    let [groups, _] = scales.sides()?;
    scales.of_shape(&[groups, rows])?;
    let mut fitting = group_sizes.iter().filter(|&&size| cols.div_ceil(size) == groups);
    let &group_size = fitting.next().ok_or_else(|| scales.unexpected())?;
    scales.check(groups == 1 || fitting.next().is_none())?;

    let points = parts.required(".qzeros")?.of_type(Dtype::I32)?.of_shape(&[groups, (rows * bits).div_ceil(32)])?;
    let storage = scales.entry.storage.clone();
    let scales = BlockValues { number: scales.number()?, storage, block: [1, group_size], is_transposed: true };
    Ok((scales, ZeroPoints { layout, storage: points.entry.storage.clone() }))
}
