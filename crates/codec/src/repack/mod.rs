//! Weights as other tools store them, in several tensors, and their repacking into the codecs of
//! `layout/repacked.rs`, or into `mxfp4`.
//!
//! A file's reader says where the parts are, as [`QuantizedParts`]. Their sizes are checked at once. Their contents are
//! read and checked only when some rows are opened, and then only for those rows.

mod codes;
mod rows;
mod scales;
mod tile;
mod zeros;

pub use codes::{CodeLayout, Element};
pub use scales::{BlockValues, Number};
pub use zeros::{ZeroLayout, ZeroPoints, Zeros};

use crate::{
    BLOCK_LEN, Codec, Error, IntCodec, Result, Storage,
    codec::Sides,
    ensure,
    layout::repacked::{FP8_BLOCK_LEN, NVFP4_BLOCK_LEN},
};
use std::sync::Arc;

/// What to do about a layout that is valid, and that no codec holds.
const OTHER_QUANTIZATION: &str = "use another quantisation of the model";

/// The parts of one quantised matrix, or of a stack of them with one for each expert.
#[derive(Clone)]
pub struct QuantizedParts {
    /// The shape of the weights, as `[outputs, inputs]` or `[experts, outputs, inputs]`.
    pub shape: Vec<usize>,
    pub element: Element,
    pub layout: CodeLayout,
    pub codes: Arc<dyn Storage>,
    /// Only [`CodeLayout::GgufNvfp4`] has none, since its scales lie among its codes.
    pub scales: Option<BlockValues>,
    pub zeros: Zeros,
    pub global_scale: Option<GlobalScale>,
    pub group_indices: Option<GroupIndices>,
}

/// NVFP4's second level of scales, with one value for each matrix. That multiplies its weights unless it is a divisor.
#[derive(Clone)]
pub struct GlobalScale {
    pub values: BlockValues,
    pub is_divisor: bool,
    /// This multiplies the weights as well.
    pub multiplier: f32,
}

/// GPTQ's `g_idx`, which has an i32 for each input: the index of its group.
#[derive(Clone)]
pub struct GroupIndices {
    pub storage: Arc<dyn Storage>,
    /// Whether the groups may be scattered over the inputs. If not, the indices are only checked.
    pub is_act_order: bool,
}

impl GroupIndices {
    fn get(&self, input: usize) -> u32 {
        u32::from_le_bytes(self.storage.bytes().as_chunks().0[input])
    }
}

/// A tensor's shape as a stack of matrices. The rows of the tensor run through all of them.
#[derive(Clone, Copy)]
struct Stack {
    matrices: usize,
    /// The rows of one matrix.
    rows: usize,
    cols: usize,
}

/// Parts whose sizes are known to fit their shape, and the codec that holds them.
pub(crate) struct Repacker {
    parts: QuantizedParts,
    stack: Stack,
    pub codec: Codec,
    /// With act-order, the input of each repacked column. It sorts the inputs by their groups.
    pub column_order: Option<Vec<u32>>,
}

impl Repacker {
    pub fn new(parts: QuantizedParts) -> Result<Self> {
        let Sides { rows: all_rows, cols } = Sides::of_shape(&parts.shape)?;
        let is_matrix = parts.shape.len() >= 2 && all_rows * cols > 0;
        ensure!(is_matrix, "the shape {:?} is not that of a matrix; the file is damaged", parts.shape);
        let rows = parts.shape[parts.shape.len() - 2];
        let stack = Stack { matrices: all_rows / rows, rows, cols };

        let codec =
            parts.codec(cols).map_err(|error| error.map_cause(|cause| format!("{cause}; {OTHER_QUANTIZATION}")))?;
        parts.check_sizes(stack)?;
        let column_order = parts.column_order(cols);
        Ok(Self { parts, stack, codec, column_order })
    }

    /// Checks that `g_idx` has the groups that the repacked columns will have.
    fn check_group_indices(&self) -> Result<()> {
        let Some(indices) = &self.parts.group_indices else { return Ok(()) };
        let input_of = |col: usize| self.column_order.as_ref().map_or(col, |order| order[col] as usize);
        let group_size = self.parts.group_size();
        let fits = (0..self.stack.cols).all(|col| indices.get(input_of(col)) as usize == col / group_size);
        indices.storage.release(0..indices.storage.bytes().len());
        ensure!(fits, "its g_idx does not fit the config's group size and act-order; download the model again");
        Ok(())
    }
}

impl QuantizedParts {
    /// The columns that share a scale. The last group of a row may have fewer.
    fn group_size(&self) -> usize {
        self.scales.as_ref().map_or(NVFP4_BLOCK_LEN, |scales| scales.block[1])
    }

    /// The codec that holds these weights. Its groups may be smaller, and then repeat their scale.
    fn codec(&self, cols: usize) -> Result<Codec> {
        let group_size = self.group_size();
        let is_one_group = group_size >= cols;
        let splits_into = |len: usize| cols.is_multiple_of(len) && (is_one_group || group_size.is_multiple_of(len));
        let number = self.scales.as_ref().map_or(Number::E4m3, |scales| scales.number);
        let is_symmetric = matches!(self.zeros, Zeros::None);
        let has_one_level = self.global_scale.is_none();

        let codec = match self.element {
            Element::Int { bits } if number.is_wide_float() && has_one_level => {
                let group = [128, 64, 32].into_iter().find(|&len| splits_into(len));
                group.map(|group| IntCodec::new(bits, group, self.zeros.kind())).transpose()?.map(Codec::Int)
            }
            Element::E4m3 if is_symmetric && has_one_level && number != Number::E4m3 => {
                if is_one_group {
                    Some(Codec::Fp8)
                } else if splits_into(FP8_BLOCK_LEN) {
                    Some(Codec::Fp8Block)
                } else {
                    (number == Number::E8m0 && splits_into(BLOCK_LEN)).then_some(Codec::Mxfp8)
                }
            }
            Element::E2m1 if is_symmetric && cols.is_multiple_of(BLOCK_LEN) => match (number, group_size.min(cols)) {
                (Number::E4m3, NVFP4_BLOCK_LEN) => Some(Codec::Nvfp4),
                (Number::E8m0, BLOCK_LEN) if has_one_level => Some(Codec::Mxfp4),
                _ => None,
            },
            _ => None,
        };
        codec.ok_or_else(|| {
            let element = self.element;
            Error::new(format!(
                "{cols} columns of {element} with {number} scales for each {group_size} are not supported"
            ))
        })
    }

    /// After this, no row of any part lies out of bounds.
    fn check_sizes(&self, stack: Stack) -> Result<()> {
        let check = |part: &str, fits: bool| {
            ensure!(fits, "its {part} do not fit the shape {:?}; the file is damaged", self.shape);
            Ok(())
        };
        check("codes", self.layout.len(self.element, stack) == Some(self.codes.bytes().len()))?;
        match &self.scales {
            Some(scales) => {
                check("scales", scales.fits(stack) && self.layout != CodeLayout::GgufNvfp4)?;
                check("zero points", self.zeros.fit(scales, self.element.bits(), stack))?;
            }
            None => check("scales", self.layout == CodeLayout::GgufNvfp4)?,
        }
        if let Some(global) = &self.global_scale {
            check("global scales", global.values.fits(stack) && global.values.block[1] >= stack.cols)?;
        }
        if let Some(indices) = &self.group_indices {
            let has_words = matches!(self.element, Element::Int { .. }) && self.layout != CodeLayout::SignedBytes;
            let fits = indices.storage.bytes().len() == size_of::<u32>() * stack.cols;
            check("group indices", fits && has_words && stack.matrices == 1)?;
        }
        Ok(())
    }

    /// The inputs, sorted by their groups, unless they are in that order already.
    fn column_order(&self, cols: usize) -> Option<Vec<u32>> {
        let indices = self.group_indices.as_ref().filter(|indices| indices.is_act_order)?;
        let mut order: Vec<u32> = (0..cols as u32).collect();
        order.sort_by_cached_key(|&input| indices.get(input as usize));
        (!order.is_sorted()).then_some(order)
    }
}
