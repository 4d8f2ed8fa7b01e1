//! MLX. A module has `weight`, whose u32 words hold each row's codes with no gaps, and `scales`. The affine mode adds
//! `biases`, and the experts of the nvfp4 mode may have a `global_scale`.

use super::{
    config::Section,
    parts::{Parts, codes_in_words},
};
use crate::{Fault, hugging_face::safetensors::Dtype};
use lowbeam_codec::{CodeLayout, Element, GlobalScale, Number, QuantizedParts, Zeros};
use std::collections::BTreeMap;

pub(super) const SCALES: &str = ".scales";
/// MLX's global scale is the largest weight. That stands for the largest E4M3 scale times the largest E2M1 code.
const NVFP4_RANGE: f32 = 448.0 * 6.0;

pub(super) struct Mlx {
    default: Settings,
    by_module: BTreeMap<String, Settings>,
}

#[derive(Clone, Copy)]
struct Settings {
    element: Element,
    group_size: usize,
    /// What the scales are where they are stored as plain bytes.
    byte_scales: Option<Number>,
}

impl Settings {
    fn read(config: Section) -> Result<Self, Fault> {
        let bits = config.required("bits", config.size("bits")?)?;
        let group_size = config.required("group_size", config.size("group_size")?)?;
        // A module's own settings do not inherit the mode.
        let (element, byte_scales) = match config.text("mode")?.as_deref() {
            None | Some("affine") => (Element::Int { bits }, None),
            Some("mxfp4") if bits == 4 => (Element::E2m1, Some(Number::E8m0)),
            Some("nvfp4") if bits == 4 => (Element::E2m1, Some(Number::E4m3)),
            Some("mxfp8") if bits == 8 => (Element::E4m3, Some(Number::E8m0)),
            _ => return Err(config.unsupported("mode")),
        };
        Ok(Self { element, group_size, byte_scales })
    }
}

impl Mlx {
    pub fn read(config: Section) -> Result<Self, Fault> {
        let mut by_module = BTreeMap::new();
        for (module, settings) in config.children().filter(|(_, settings)| settings.0.is_object()) {
            by_module.insert(module.to_owned(), Settings::read(settings)?);
        }
        Ok(Self { default: Settings::read(config)?, by_module })
    }

    pub fn describe(&self, parts: &mut Parts) -> Result<QuantizedParts, Fault> {
        let Settings { element, group_size, byte_scales } = *self.by_module.get(parts.stem).unwrap_or(&self.default);
        let codes = parts.required(".weight")?.of_type(Dtype::U32)?;
        let (rows, words) = codes.rows_and_last()?;
        let cols = codes_in_words(words, element.bits()).ok_or_else(|| codes.unexpected())?;
        let shape = [rows, &[cols]].concat();

        let stored_scales = parts.required(SCALES)?;
        let mut scales = stored_scales.block_values(&shape, &[[1, group_size]])?;
        let mut zeros = Zeros::None;
        match byte_scales {
            Some(number) => {
                stored_scales.of_type(Dtype::U8)?;
                scales.number = number;
            }
            None => {
                let biases = parts.required(".biases")?.of_type(stored_scales.entry.dtype)?;
                zeros = Zeros::Mins(biases.block_values(&shape, &[[1, group_size]])?);
            }
        }
        let largest_weight = parts.optional(".global_scale").map(|part| part.global_scale(&shape)).transpose()?;
        Ok(QuantizedParts {
            shape,
            element,
            layout: CodeLayout::Rows,
            codes: codes.entry.storage.clone(),
            scales: Some(scales),
            zeros,
            global_scale: largest_weight.map(|scale| GlobalScale { multiplier: 1.0 / NVFP4_RANGE, ..scale }),
            group_indices: None,
        })
    }
}
